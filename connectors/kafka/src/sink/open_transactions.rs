//! Waits for the transactions that are open on topics, before the first record is written there.
//!
//! A commit returns before readers see it. And Kafka 4.4 does not end a transaction on a partition that has no leader at
//! that moment. Its records stay open, and our next commit there would commit them too, although they were aborted.

use std::time::{Duration, Instant};

use pipeline_api::{Error, Result};
use rdkafka::consumer::Consumer;
use rdkafka::{Offset, TopicPartitionList};

use super::KafkaConfig;
use super::markers::Reader;
use crate::client::REQUEST_TIMEOUT;

/// Longer than the usual timeout of a transaction, such as one that another shard has left.
const PATIENCE: Duration = Duration::from_secs(75);

/// Each topic, with its number of partitions.
pub type Counts = [(String, i32)];

fn ends(reader: &Reader, topics: &Counts) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    topics.iter().for_each(|(topic, count)| list.add_partition_range(topic, 0, count - 1));
    let ends =
        list.set_all_offsets(Offset::End).and_then(|()| reader.consumer.offsets_for_times(list, REQUEST_TIMEOUT));
    let ends = ends.and_then(|ends| ends.elements().iter().try_for_each(|end| end.error()).map(|()| ends.clone()));
    ends.map_err(|error| reader.failed(&error))
}

/// `committed` reads as `read_committed`. The earlier producer must have been fenced. It blocks.
pub fn await_settled(config: &KafkaConfig, committed: &Reader, topics: &Counts) -> Result<()> {
    let true_ends = ends(&Reader::new(config, "read_uncommitted")?, topics)?;
    let started = Instant::now();
    let true_ends = true_ends.to_topic_map();
    let mut is_mentioned = false;
    loop {
        let visible = ends(committed, topics)?.to_topic_map();
        let is_open = |(partition, end): &(&(String, i32), &Offset)| {
            visible.get(*partition).and_then(|end| end.to_raw()) < end.to_raw()
        };
        let Some((topic, partition)) = true_ends.iter().filter(is_open).map(|(partition, _)| partition).min() else {
            return Ok(());
        };
        let cause = format!("another producer has a transaction open on topic {topic}, partition {partition}");
        if started.elapsed() > PATIENCE {
            return Err(Error::transient(format!(
                "{cause}. If `kafka-transactions.sh find-hanging` names it, abort it there, and then verify"
            )));
        }
        if started.elapsed() > REQUEST_TIMEOUT / 4 && !std::mem::replace(&mut is_mentioned, true) {
            tracing::warn!("waiting, because {cause}");
        }
        std::thread::sleep((started.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(250)));
    }
}
