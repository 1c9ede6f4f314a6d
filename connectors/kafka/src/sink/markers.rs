//! Reads the last committed marker from the pipeline's own topic, which has one partition.

use pipeline_api::{Marker, Result};
use rdkafka::Message;
use rdkafka::consumer::Consumer;

use super::admin::TopicLayout;
use super::config::KafkaSinkConfig;
use super::open_transactions;
use crate::client::topic_reader::{Isolation, TopicReader};
use crate::client::{PartitionCounts, REQUEST_TIMEOUT, blocking};

pub const PARTITION: i32 = 0;
pub const PARTITION_COUNT: i32 = 1;
/// No run can start without its marker, so it should outlive a broker, as Kafka's own record of transactions does.
pub const REPLICAS: usize = 3;
pub const TOPIC_LAYOUT: TopicLayout = TopicLayout {
    partitions: PARTITION_COUNT,
    // Compaction leaves the active segment alone, so it is rolled hourly.
    settings: &[("cleanup.policy", "compact"), ("segment.ms", "3600000")],
    min_replicas: Some(REPLICAS as i32),
};

/// What the cluster holds, as far as can be seen without fencing a run.
pub struct Peek {
    pub topics: PartitionCounts,
    /// A later marker may be about to become visible.
    pub marker: Option<Marker>,
    /// The marker topic has one replica, although the cluster has enough brokers for [`REPLICAS`].
    pub lacks_replicas: bool,
}

/// A reader of what is committed to the marker topic.
pub fn reader(config: &KafkaSinkConfig) -> Result<TopicReader> {
    TopicReader::new(&config.cluster, config.marker_topic(), Isolation::ReadCommitted)
}

pub async fn peek(config: &KafkaSinkConfig) -> Result<Peek> {
    let reader = reader(config)?;
    let uses_markers = config.is_exactly_once;
    blocking(move || {
        let topics = reader.consumer.reach_brokers()?;
        if !uses_markers || !topics.contains_key(&reader.topic) {
            return Ok(Peek { topics, marker: None, lacks_replicas: false });
        }
        Ok(Peek { topics, marker: last_visible(&reader)?, lacks_replicas: lacks_replicas(&reader) })
    })
    .await
}

/// It only leads to a warning, so a request that fails counts as a no.
fn lacks_replicas(reader: &TopicReader) -> bool {
    let Ok(metadata) = reader.consumer.fetch_metadata(Some(reader.topic.as_str()), REQUEST_TIMEOUT) else {
        return false;
    };
    let partition = metadata.topics().first().and_then(|topic| topic.partitions().first());
    metadata.brokers().len() >= REPLICAS && partition.is_some_and(|partition| partition.replicas().len() == 1)
}

/// The very last marker. The earlier producer must have been fenced.
pub async fn last(config: &KafkaSinkConfig) -> Result<Option<Marker>> {
    let reader = reader(config)?;
    let cluster = config.cluster.clone();
    blocking(move || {
        let topics = PartitionCounts::from([(reader.topic.clone(), PARTITION_COUNT)]);
        open_transactions::wait_until_ended(&cluster, &reader, &topics)?;
        last_visible(&reader)
    })
    .await
}

/// Reads ever further back from the end, past aborted transactions.
fn last_visible(reader: &TopicReader) -> Result<Option<Marker>> {
    let offsets = reader.offsets(PARTITION)?;
    let mut start = offsets.end;
    let mut distance: i64 = 64;
    while start > offsets.start {
        start = offsets.start.max(offsets.end - distance);
        distance = distance.saturating_mul(16);

        let mut last = None;
        reader.read(PARTITION, start..i64::MAX, REQUEST_TIMEOUT, |record| {
            last = Some(record.payload().unwrap_or_default().to_vec());
            Ok(())
        })?;
        if let Some(bytes) = last {
            let marker = Marker::decode(&bytes).map_err(|error| error.within(format!("topic {}", reader.topic)))?;
            tracing::debug!("the last marker in topic {} is that of checkpoint {}", reader.topic, marker.checkpoint);
            return Ok(Some(marker));
        }
    }
    tracing::debug!("topic {} has no marker", reader.topic);
    Ok(None)
}
