//! Reads the last committed marker from the pipeline's own topic.

use std::collections::HashSet;
use std::time::Duration;

use pipeline_api::{Error, Marker, Result};
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::KafkaConfig;
use crate::client::{self, QuickConsumer, REQUEST_TIMEOUT, blocking};

/// Compaction leaves the active segment alone, so it is rolled hourly.
pub const TOPIC_SETTINGS: &[(&str, &str)] = &[("cleanup.policy", "compact"), ("segment.ms", "3600000")];

pub struct Reader {
    pub consumer: QuickConsumer,
    pub topic: String,
}

impl Reader {
    pub fn new(config: &KafkaConfig, isolation: &str) -> Result<Self> {
        // The group is never joined, but a consumer must have one.
        let group = config.cluster.family();
        let fixed = [
            ("group.id", group.as_str()),
            ("isolation.level", isolation),
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("auto.offset.reset", "earliest"),
            ("fetch.wait.max.ms", "10"),
            ("fetch.queue.backoff.ms", "5"),
        ];
        Ok(Self {
            consumer: QuickConsumer(client::create(&config.cluster, &[], &fixed)?),
            topic: config.marker_topic(),
        })
    }

    pub fn failed(&self, error: &KafkaError) -> Error {
        // Complaints wait in the queue until it is polled.
        while self.consumer.poll(Duration::from_millis(1)).is_some_and(|event| event.is_err()) {}
        self.consumer.context().failed(&format!("read topic {}", self.topic), error)
    }

    /// A `read_committed` reader's end is the first offset of any transaction that is still open.
    fn offsets(&self) -> Result<(i64, i64)> {
        self.consumer.fetch_watermarks(&self.topic, 0, REQUEST_TIMEOUT).map_err(|error| self.failed(&error))
    }

    /// Reads ever further back from the end, past aborted transactions.
    fn last_marker(&self) -> Result<Option<Marker>> {
        let (first, end) = self.offsets()?;
        let mut start = end;
        let mut span = 64;
        while start > first {
            start = first.max(end - span);
            span = span.saturating_mul(16);
            let mut assignment = TopicPartitionList::new();
            (assignment.add_partition_offset(&self.topic, 0, Offset::Offset(start)))
                .and_then(|()| self.consumer.assign(&assignment))
                .map_err(|error| self.failed(&error))?;
            let mut last = None;
            loop {
                match self.consumer.poll(REQUEST_TIMEOUT) {
                    Some(Ok(record)) => last = Some(record.payload().unwrap_or_default().to_vec()),
                    Some(Err(KafkaError::PartitionEOF(_))) => break,
                    Some(Err(error)) => return Err(self.failed(&error)),
                    None => return Err(Error::transient(format!("topic {} could not be read in time", self.topic))),
                }
            }
            if let Some(last) = last {
                return Marker::decode(&last).map(Some).map_err(|error| error.within(format!("topic {}", self.topic)));
            }
        }
        Ok(None)
    }
}

/// The topics that exist and a recent marker, for checks.
pub async fn peek(config: &KafkaConfig) -> Result<(HashSet<String>, Option<Marker>)> {
    let reader = Reader::new(config, "read_committed")?;
    let is_wanted = config.is_exactly_once;
    blocking(move || {
        let metadata = reader.consumer.fetch_metadata(None, REQUEST_TIMEOUT / 2).map_err(|error| {
            reader.failed(&error);
            reader.consumer.context().failed("reach any broker", &error)
        })?;
        let topics: HashSet<String> = metadata.topics().iter().map(|topic| topic.name().to_owned()).collect();
        let marker = if is_wanted && topics.contains(&reader.topic) { reader.last_marker()? } else { None };
        Ok((topics, marker))
    })
    .await
}

/// The very last marker. The earlier producer must have been fenced.
pub async fn last(config: &KafkaConfig) -> Result<Option<Marker>> {
    let committed = Reader::new(config, "read_committed")?;
    let config = config.clone();
    blocking(move || {
        super::open_transactions::await_settled(&config, &committed, &[(committed.topic.clone(), 1)])?;
        committed.last_marker()
    })
    .await
}
