//! Reads a part of one topic, outside any checkpoint. Every call blocks.

use std::ops::Range;
use std::time::Duration;

use pipeline_api::{Code, Error, Result};
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};

use super::{Cluster, QuickConsumer, REQUEST_TIMEOUT};

/// How long a read of a whole topic waits for a record.
pub const READ_TIMEOUT: Duration = REQUEST_TIMEOUT.saturating_mul(3);

#[derive(Debug, Clone, Copy)]
pub enum Isolation {
    /// A partition ends at the first offset of any transaction that is still open, and aborted records are left out.
    ReadCommitted,
    ReadUncommitted,
}

pub struct TopicReader {
    pub consumer: QuickConsumer,
    pub topic: String,
}

impl TopicReader {
    pub fn new(cluster: &Cluster, topic: String, isolation: Isolation) -> Result<Self> {
        // The group is never joined, but a consumer must have one.
        let group = cluster.base_name();
        let isolation = match isolation {
            Isolation::ReadCommitted => "read_committed",
            Isolation::ReadUncommitted => "read_uncommitted",
        };
        let fixed = [
            ("group.id", group.as_str()),
            ("isolation.level", isolation),
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("auto.offset.reset", "earliest"),
            ("fetch.wait.max.ms", "10"),
            ("fetch.queue.backoff.ms", "5"),
        ];
        Ok(Self { consumer: QuickConsumer::new(cluster, &[("queued.max.messages.kbytes", "8192")], &fixed)?, topic })
    }

    pub fn partition_count(&self) -> Result<i32> {
        let metadata = self.consumer.fetch_metadata(Some(&self.topic), REQUEST_TIMEOUT);
        let metadata = metadata.map_err(|error| self.failed(&error))?;
        match metadata.topics().first() {
            Some(topic) if topic.error().is_none() => Ok(topic.partitions().len() as i32),
            _ => Err(Error::new(Code::Busy, format!("topic {} cannot be described just now", self.topic))),
        }
    }

    /// The offsets that a partition has, as far as this reader's isolation shows them.
    pub fn offsets(&self, partition: i32) -> Result<Range<i64>> {
        let watermarks = self.consumer.fetch_watermarks(&self.topic, partition, REQUEST_TIMEOUT);
        let (start, end) = watermarks.map_err(|error| self.failed(&error))?;
        Ok(start..end)
    }

    /// Visits a partition's records within `offsets`, or up to its end. It waits for each for `timeout` at most.
    pub fn read(
        &self,
        partition: i32,
        offsets: Range<i64>,
        timeout: Duration,
        mut visit: impl FnMut(&BorrowedMessage) -> Result<()>,
    ) -> Result<()> {
        tracing::debug!("reading topic {}, partition {partition} from offset {}", self.topic, offsets.start);
        self.assign(partition, offsets.start).map_err(|error| self.failed(&error))?;
        loop {
            match self.consumer.poll(timeout) {
                Some(Ok(record)) if record.offset() < offsets.end => visit(&record)?,
                Some(Ok(_) | Err(KafkaError::PartitionEOF(_))) => return Ok(()),
                Some(Err(error)) => return Err(self.failed(&error)),
                None => {
                    let message = format!("topic {} could not be read in time", self.topic);
                    return Err(Error::new(Code::Unreachable, message));
                }
            }
        }
    }

    pub fn failed(&self, error: &KafkaError) -> Error {
        self.consumer.explain(&format!("read topic {}", self.topic), error)
    }

    fn assign(&self, partition: i32, offset: i64) -> KafkaResult<()> {
        let mut assignment = TopicPartitionList::new();
        assignment.add_partition_offset(&self.topic, partition, Offset::Offset(offset))?;
        self.consumer.assign(&assignment)
    }
}
