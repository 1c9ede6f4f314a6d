//! Creates topics, and reads their settings.

use std::sync::Arc;
use std::time::Instant;

use pipeline_api::{Code, Error, Result};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use super::config::{BROKER_DEFAULT, KafkaSinkConfig};
use crate::client::{self, Context, LoggedIn, PartitionCounts, REQUEST_TIMEOUT, Setting, blocking, list_topics};

type Admin = LoggedIn<AdminClient<Context>>;

/// How a new topic is made.
pub struct TopicLayout {
    pub partitions: i32,
    pub settings: &'static [Setting<'static>],
    /// Unless the file gives a number, the topic gets at least this many replicas on a cluster with as many brokers.
    pub min_replicas: Option<i32>,
}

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
    layout: &TopicLayout,
) -> Result<PartitionCounts> {
    let admin: Arc<Admin> = Arc::new(client::create(&config.cluster, &[], &[])?);
    let counts = all_topics(admin.clone()).await?;

    let mut existing = PartitionCounts::new();
    let mut missing = Vec::new();
    for name in topics {
        if let Some(count) = counts.get(name) {
            existing.insert(name.clone(), *count);
        } else {
            missing.push(name);
        }
    }
    if missing.is_empty() {
        return Ok(existing);
    }

    let replicas = replica_count(config, &admin, layout).await?;
    let mut new_topics = Vec::new();
    for name in missing {
        let mut topic = NewTopic::new(name, layout.partitions, TopicReplication::Fixed(replicas));
        for (name, value) in layout.settings {
            topic = topic.set(name, value);
        }
        new_topics.push(topic);
    }

    let context = admin.inner().context();
    let options =
        AdminOptions::new().request_timeout(Some(3 * REQUEST_TIMEOUT)).operation_timeout(Some(REQUEST_TIMEOUT));
    let started = Instant::now();
    let results =
        admin.create_topics(&new_topics, &options).await.map_err(|error| context.failed("create topics", &error))?;
    tracing::debug!("the request to create {} topics was answered in {:?}", new_topics.len(), started.elapsed());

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

async fn replica_count(config: &KafkaSinkConfig, admin: &Arc<Admin>, layout: &TopicLayout) -> Result<i32> {
    let Some(least) = layout.min_replicas.filter(|_| config.replication == BROKER_DEFAULT) else {
        return Ok(config.replication);
    };
    let brokers = broker_ids(admin.clone()).await?;
    let Some(&broker) = brokers.first().filter(|_| brokers.len() >= least as usize) else { return Ok(BROKER_DEFAULT) };
    let default = default_replica_count(admin, broker).await;
    Ok(if default.is_some_and(|count| count >= least) { BROKER_DEFAULT } else { least })
}

/// A broker's `default.replication.factor`, if it tells it. That takes a right which a run does not need.
async fn default_replica_count(admin: &Admin, broker: i32) -> Option<i32> {
    let options = AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT));
    let described = admin.describe_configs(&[ResourceSpecifier::Broker(broker)], &options).await;
    let settings = described.ok()?.pop()?.ok()?;
    settings.get("default.replication.factor")?.value.as_ref()?.parse().ok()
}

async fn broker_ids(admin: Arc<Admin>) -> Result<Vec<i32>> {
    blocking(move || {
        let client = admin.inner();
        let metadata = client.fetch_metadata(None, REQUEST_TIMEOUT);
        let metadata = metadata.map_err(|error| client.context().failed("list brokers", &error))?;
        Ok(metadata.brokers().iter().map(|broker| broker.id()).collect())
    })
    .await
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
