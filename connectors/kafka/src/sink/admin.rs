use std::sync::Arc;

use pipeline_api::Result;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use super::KafkaConfig;
use crate::client::{self, Context, REQUEST_TIMEOUT, blocking};

/// As many as the broker's default.
pub const DEFAULT_COUNT: i32 = -1;

/// A topic's `cleanup.policy`, if the broker tells it. That takes a right which a run does not need.
pub async fn cleanup_policy(config: &KafkaConfig, topic: &str) -> Option<String> {
    let admin: AdminClient<Context> = client::create(&config.cluster, &[], &[]).ok()?;
    let options = AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT));
    let described = admin.describe_configs(&[ResourceSpecifier::Topic(topic)], &options).await;
    // Closing the client waits for its thread, which nothing else has to.
    tokio::task::spawn_blocking(move || drop(admin));
    described.ok()?.pop()?.ok()?.get("cleanup.policy")?.value.clone()
}

/// Creates those of the topics that are missing. Returns the others, each with its number of partitions.
pub async fn create_missing(
    config: &KafkaConfig,
    topics: &[String],
    partitions: i32,
    settings: &[(&str, &str)],
) -> Result<Vec<(String, i32)>> {
    let admin: Arc<AdminClient<Context>> = Arc::new(client::create(&config.cluster, &[], &[])?);
    let lister = admin.clone();
    // Asking for one topic by name could make the broker create it, with other settings.
    let existing = blocking(move || {
        let metadata = lister.inner().fetch_metadata(None, REQUEST_TIMEOUT);
        let metadata = metadata.map_err(|error| lister.inner().context().failed("list topics", &error))?;
        Ok(client::partition_counts(&metadata))
    })
    .await?;
    let new_topic = |name| {
        let topic = NewTopic::new(name, partitions, TopicReplication::Fixed(config.replication));
        settings.iter().fold(topic, |topic, (name, value)| topic.set(name, value))
    };
    let missing: Vec<_> =
        topics.iter().filter(|name| !existing.contains_key(*name)).map(|name| new_topic(name)).collect();
    let mut found: Vec<_> = topics.iter().filter_map(|name| Some((name.clone(), *existing.get(name)?))).collect();
    if missing.is_empty() {
        return Ok(found);
    }
    let context = admin.inner().context();
    let options =
        AdminOptions::new().request_timeout(Some(3 * REQUEST_TIMEOUT)).operation_timeout(Some(REQUEST_TIMEOUT));
    for result in
        admin.create_topics(&missing, &options).await.map_err(|error| context.failed("create topics", &error))?
    {
        match result {
            Ok(name) => tracing::info!("created topic {name}"),
            Err((name, RDKafkaErrorCode::TopicAlreadyExists)) => found.push((name, 0)),
            // With the broker's own default, it only means that brokers are down.
            Err((name, RDKafkaErrorCode::InvalidReplicationFactor)) if config.replication != DEFAULT_COUNT => {
                return Err(pipeline_api::Error::fatal(format!(
                    "topic {name} cannot have that replication factor. Lower `topic.creation.replication-factor`, or add brokers"
                )));
            }
            Err((name, code)) => {
                return Err(context.failed(&format!("create topic {name}"), &KafkaError::AdminOp(code)));
            }
        }
    }
    Ok(found)
}
