//! Commits offsets to the consumer group, for the tools that show a group's lag.
//!
//! **Invariant.** The group gets only offsets of a checkpoint that every sink has committed.
//!
//! **Crashes.** A run resumes from its checkpoint and never from these, so a lost commit costs nothing but what lag
//! tools show.

use std::time::{Duration, Instant};

use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};

use super::config::KafkaSourceConfig;
use super::state::Offsets;
use crate::client::QuickConsumer;

const COMMIT_INTERVAL: Duration = Duration::from_secs(1);

pub struct GroupOffsets {
    /// Confirmed offsets that the group has yet to be told.
    uncommitted: Option<Offsets>,
    committed_at: Instant,
}

impl GroupOffsets {
    pub fn new() -> Self {
        Self { uncommitted: None, committed_at: Instant::now() }
    }

    pub fn release(&mut self, position: Offsets) {
        self.uncommitted = Some(position);
    }

    pub fn is_due(&self) -> bool {
        self.committed_at.elapsed() >= COMMIT_INTERVAL
    }

    /// Commits the confirmed offsets, if there are new ones. A failure is only a warning.
    pub fn commit(&mut self, config: &KafkaSourceConfig, consumer: &QuickConsumer, mode: CommitMode) {
        let Some(offsets) = self.uncommitted.take() else { return };
        if let Err(error) = commit_offsets(config, consumer, &offsets, mode) {
            tracing::warn!("cannot commit offsets to `properties.group.id`: {error}");
        }
        self.committed_at = Instant::now();
    }
}

fn commit_offsets(
    config: &KafkaSourceConfig,
    consumer: &QuickConsumer,
    offsets: &Offsets,
    mode: CommitMode,
) -> KafkaResult<()> {
    let mut list = TopicPartitionList::new();
    for topic in config.topics.all() {
        let Some(next_offsets) = offsets.get(&topic.name) else { continue };
        for (partition, next) in next_offsets.iter().enumerate() {
            if config.has_partition(partition) {
                list.add_partition_offset(&topic.name, partition as i32, Offset::Offset(*next))?;
            }
        }
    }
    tracing::debug!("committing the offsets of {} partitions to the consumer group", list.count());
    consumer.commit(&list, mode)
}
