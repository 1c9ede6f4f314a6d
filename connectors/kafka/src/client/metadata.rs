//! Lists the cluster's topics.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdkafka::client::Client;
use rdkafka::error::KafkaResult;

use super::context::Context;

/// How many partitions each topic has, by its name.
pub type PartitionCounts = BTreeMap<String, i32>;

/// Lists every topic, since asking for one by name could make the broker create it, with other settings. It blocks.
pub fn list_topics(client: &Client<Context>, timeout: Duration) -> KafkaResult<PartitionCounts> {
    let started = Instant::now();
    let metadata = client.fetch_metadata(None, timeout)?;
    tracing::debug!("listed {} topics in {:?}", metadata.topics().len(), started.elapsed());

    Ok(metadata.topics().iter().map(|topic| (topic.name().to_owned(), topic.partitions().len() as i32)).collect())
}
