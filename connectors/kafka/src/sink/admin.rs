//! Creates topics, and reads their settings.

use std::sync::Arc;
use std::time::Instant;

use pipeline_api::{Code, Error, Result};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use super::config::{BROKER_DEFAULT, KafkaSinkConfig};
use crate::client::{self, Context, PartitionCounts, REQUEST_TIMEOUT, Setting, blocking, list_topics};

type Admin = AdminClient<Context>;

/// A topic's `cleanup.policy`, if the broker tells it. That takes a right which a run does not need.
pub async fn cleanup_policy(config: &KafkaSinkConfig, topic: &str) -> Option<String> {
    tracing::debug!("asking for the settings of topic {topic}");
    let admin: Admin = client::create(&config.cluster, &[], &[]).ok()?;
    let options = AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT));
    let described = admin.describe_configs(&[ResourceSpecifier::Topic(topic)], &options).await;
    // Closing the client waits for its thread, which nothing else has to.
    tokio::task::spawn_blocking(move || drop(admin));

    let settings = described.ok()?.pop()?.ok()?;
    settings.get("cleanup.policy")?.value.clone()
}

/// Creates those of the topics that are missing, and returns the others.
///
/// A topic that someone else has created in the meantime is returned with no partitions, since their number is not known.
pub async fn create_missing(
    config: &KafkaSinkConfig,
    topics: &[String],
    partitions: i32,
    settings: &[Setting<'_>],
) -> Result<PartitionCounts> {
    let admin: Arc<Admin> = Arc::new(client::create(&config.cluster, &[], &[])?);
    let counts = all_topics(admin.clone()).await?;

    let mut existing = PartitionCounts::new();
    let mut missing = Vec::new();
    for name in topics {
        if let Some(count) = counts.get(name) {
            existing.insert(name.clone(), *count);
        } else {
            let mut topic = NewTopic::new(name, partitions, TopicReplication::Fixed(config.replication));
            for (name, value) in settings {
                topic = topic.set(name, value);
            }
            missing.push(topic);
        }
    }
    if missing.is_empty() {
        return Ok(existing);
    }

    let context = admin.inner().context();
    let options =
        AdminOptions::new().request_timeout(Some(3 * REQUEST_TIMEOUT)).operation_timeout(Some(REQUEST_TIMEOUT));
    let started = Instant::now();
    let results =
        admin.create_topics(&missing, &options).await.map_err(|error| context.failed("create topics", &error))?;
    tracing::debug!("the request to create {} topics was answered in {:?}", missing.len(), started.elapsed());

    for result in results {
        match result {
            Ok(name) => tracing::info!("created topic {name}"),
            Err((name, RDKafkaErrorCode::TopicAlreadyExists)) => {
                existing.insert(name, 0);
            }
            Err((name, code)) => return Err(creation_error(config, context, &name, code)),
        }
    }
    Ok(existing)
}

async fn all_topics(admin: Arc<Admin>) -> Result<PartitionCounts> {
    blocking(move || {
        let client = admin.inner();
        list_topics(client, REQUEST_TIMEOUT).map_err(|error| client.context().failed("list topics", &error))
    })
    .await
}

fn creation_error(config: &KafkaSinkConfig, context: &Context, topic: &str, code: RDKafkaErrorCode) -> Error {
    // With the broker's own default, this code only means that brokers are down.
    if code == RDKafkaErrorCode::InvalidReplicationFactor && config.replication != BROKER_DEFAULT {
        let message = format!(
            "topic {topic} cannot have that replication factor. Lower `topic.creation.replication-factor`, or add brokers"
        );
        return Error::new(Code::ServerSetting, message);
    }
    context.failed(&format!("create topic {topic}"), &KafkaError::AdminOp(code))
}
