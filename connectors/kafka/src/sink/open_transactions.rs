//! Waits for the transactions that are open on topics, before the first record is written there.
//!
//! A commit returns before readers see it. And Kafka 4.4 does not end a transaction on a partition that has no leader at
//! that moment. Its records stay open, and our next commit there would commit them too, although they were aborted.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use pipeline_api::{Code, Error, Result};
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};

use crate::client::topic_reader::{Isolation, TopicReader};
use crate::client::{Cluster, PartitionCounts, QuickConsumer, REQUEST_TIMEOUT};

/// This is longer than the usual timeout of a transaction, such as one that another shard has left.
const MAX_WAIT: Duration = Duration::from_secs(75);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TopicPartition {
    topic: String,
    partition: i32,
}

type EndOffsets = BTreeMap<TopicPartition, i64>;

/// Waits until `committed` sees everything that the topics hold now. The earlier producer must have been fenced.
///
/// `committed` must have [`Isolation::ReadCommitted`]. The call blocks.
pub fn wait_until_ended(cluster: &Cluster, committed: &TopicReader, topics: &PartitionCounts) -> Result<()> {
    let true_ends =
        end_offsets(&TopicReader::new(cluster, committed.topic.clone(), Isolation::ReadUncommitted)?, topics)?;
    let started = Instant::now();
    let mut has_warned = false;
    loop {
        let visible_ends = end_offsets(committed, topics)?;
        let Some(TopicPartition { topic, partition }) = first_open(&true_ends, &visible_ends) else {
            tracing::debug!("no earlier transaction is open on {} topics, after {:?}", topics.len(), started.elapsed());
            return Ok(());
        };

        let cause = format!("another producer has a transaction open on topic {topic}, partition {partition}");
        if started.elapsed() > MAX_WAIT {
            let advice = "If `kafka-transactions.sh find-hanging` names it, abort it there, and then verify";
            return Err(Error::new(Code::Busy, format!("{cause}. {advice}")));
        }
        if started.elapsed() > REQUEST_TIMEOUT / 4 && !has_warned {
            tracing::warn!("waiting, because {cause}");
            has_warned = true;
        }
        std::thread::sleep((started.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(250)));
    }
}

fn first_open<'a>(true_ends: &'a EndOffsets, visible_ends: &EndOffsets) -> Option<&'a TopicPartition> {
    for (partition, true_end) in true_ends {
        if visible_ends.get(partition).is_none_or(|visible_end| visible_end < true_end) {
            return Some(partition);
        }
    }
    None
}

fn end_offsets(reader: &TopicReader, topics: &PartitionCounts) -> Result<EndOffsets> {
    request_end_offsets(&reader.consumer, topics).map_err(|error| reader.failed(&error))
}

fn request_end_offsets(consumer: &QuickConsumer, topics: &PartitionCounts) -> KafkaResult<EndOffsets> {
    let mut list = TopicPartitionList::new();
    for (topic, count) in topics {
        list.add_partition_range(topic, 0, count - 1);
    }
    list.set_all_offsets(Offset::End)?;
    let found = consumer.offsets_for_times(list, REQUEST_TIMEOUT)?;

    let mut ends = EndOffsets::new();
    for element in found.elements() {
        element.error()?;
        if let Some(end) = element.offset().to_raw() {
            ends.insert(TopicPartition { topic: element.topic().to_owned(), partition: element.partition() }, end);
        }
    }
    Ok(ends)
}
