//! The source's part of a checkpoint, and how it is reconciled with what the brokers hold.

use std::collections::BTreeMap;
use std::time::Duration;

use pipeline_api::{Error, Result, TypedState};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::metadata::Metadata;
use serde::{Deserialize, Serialize};

use super::KafkaSourceConfig;
use super::bounds::Bound;
use crate::client::{self, Context, REQUEST_TIMEOUT};

/// What all partitions together may have fetched ahead.
const PREFETCH_KILOBYTES: usize = 16 << 10;

/// By topic, one for each partition.
pub type Offsets = BTreeMap<String, Vec<i64>>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Details {
    /// Where a bounded run ends, as that was when it first started.
    pub ends: Offsets,
    /// The user has given up the records that retention took.
    pub skips_gaps: bool,
}

/// The position holds each partition's next offset.
pub type State = TypedState<Offsets, Details>;

pub fn consumer(config: &KafkaSourceConfig, partitions: usize) -> Result<BaseConsumer<Context>> {
    // The group is never joined, but a consumer must have one.
    let group = config.group.clone().unwrap_or_else(|| format!("pipeline.{}", config.cluster.pipeline));
    let kilobytes = (PREFETCH_KILOBYTES / partitions.max(1)).max(256).to_string();
    let defaults = [
        ("queued.max.messages.kbytes", kilobytes.as_str()),
        ("fetch.queue.backoff.ms", "5"),
        ("fetch.wait.max.ms", "20"),
    ];
    let fixed = [
        ("group.id", group.as_str()),
        ("isolation.level", "read_committed"),
        ("enable.auto.commit", "false"),
        ("enable.auto.offset.store", "false"),
        ("enable.partition.eof", "true"),
        ("auto.offset.reset", "error"),
        ("allow.auto.create.topics", "false"),
    ];
    client::create(&config.cluster, &defaults, &fixed)
}

/// Of every topic, since asking for one by name could make the broker create it.
pub fn partition_counts(consumer: &BaseConsumer<Context>) -> Result<BTreeMap<String, i32>> {
    let metadata = consumer.fetch_metadata(None, REQUEST_TIMEOUT / 2).map_err(|error| {
        // Complaints wait in the queue until it is polled.
        while consumer.poll(Duration::from_millis(1)).is_some_and(|event| event.is_err()) {}
        consumer.context().failed("reach any broker", &error)
    })?;
    Ok(counts_of(&metadata))
}

pub fn counts_of(metadata: &Metadata) -> BTreeMap<String, i32> {
    metadata.topics().iter().map(|topic| (topic.name().to_owned(), topic.partitions().len() as i32)).collect()
}

/// The state to go on from, and the offsets up to which the topics are committed now.
pub fn plan(
    config: &KafkaSourceConfig,
    consumer: &BaseConsumer<Context>,
    counts: &BTreeMap<String, i32>,
    saved: Option<State>,
) -> Result<(State, Offsets)> {
    let State { mut position, details: Details { mut ends, skips_gaps } } =
        saved.unwrap_or(State { position: Offsets::new(), details: Details::default() });
    let mut heads = Offsets::new();
    for topic in config.topics.iter().map(|topic| &topic.name) {
        let count = counts
            .get(topic)
            .copied()
            .filter(|count| *count > 0)
            .ok_or_else(|| Error::transient(format!("there is no topic {topic}")))?;
        let resolve = |bound: &Bound| bound.resolve(consumer, topic, count, config.reset.as_ref());
        let (firsts, latest) = (resolve(&Bound::Earliest)?, resolve(&Bound::Latest)?);
        let mut nexts = match position.remove(topic) {
            Some(nexts) if nexts.len() > firsts.len() && !skips_gaps => {
                return Err(lost(topic, firsts.len(), "that partition is gone"));
            }
            Some(nexts) => nexts,
            None => resolve(&config.start)?,
        };
        // Every record of a partition that was added since is new.
        nexts.resize(firsts.len(), 0);
        for (partition, (next, first)) in nexts.iter_mut().zip(firsts).enumerate() {
            if !(first..=latest[partition]).contains(next) && skips_gaps {
                tracing::warn!("topic {topic}, partition {partition} goes on from offset {first} in place of {next}");
                *next = first;
            } else if *next < first {
                return Err(lost(topic, partition, &format!("offset {next} is due, and the oldest is {first}")));
            }
        }
        match &config.end {
            Some(end) if !ends.contains_key(topic) => drop(ends.insert(topic.clone(), resolve(end)?)),
            Some(_) => {}
            None => drop(ends.remove(topic)),
        }
        position.insert(topic.clone(), nexts);
        heads.insert(topic.clone(), latest);
    }
    Ok((State { position, details: Details { ends, skips_gaps: false } }, heads))
}

pub fn lost(topic: &str, partition: usize, cause: &str) -> Error {
    Error::fatal(format!(
        "records of topic {topic}, partition {partition} are lost, to retention or with the topic: {cause}. \
         `pipeline resnapshot FILE --skip-log` lets the next run go on from the oldest record"
    ))
}
