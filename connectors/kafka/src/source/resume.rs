//! The source's part of a checkpoint, and how it is reconciled with what the brokers hold.

use std::collections::BTreeMap;
use std::time::Duration;

use pipeline_api::{Error, Result, SourceState, TypedState};
use rdkafka::consumer::{BaseConsumer, Consumer};
use serde::{Deserialize, Serialize};

use super::KafkaSourceConfig;
use super::bounds::Bound;
use crate::client::identity::{self, Identities};
use crate::client::{self, Context, QuickConsumer, REQUEST_TIMEOUT};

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
    /// The topics that the offsets are of.
    #[serde(default, skip_serializing_if = "Identities::is_empty")]
    pub topics: Identities,
}

/// The position holds each partition's next offset.
pub type State = TypedState<Offsets, Details>;

pub fn consumer(config: &KafkaSourceConfig, partitions: usize) -> Result<QuickConsumer> {
    // The group is never joined, but a consumer must have one.
    let group = config.group.clone().unwrap_or_else(|| config.cluster.family());
    let kilobytes = (config.budget.part(PREFETCH_KILOBYTES) / partitions.max(1)).max(256);
    // A fetch counts compressed bytes, and the client adds some 400 to each record.
    let [kilobytes, fetched_bytes, records] =
        [kilobytes, (kilobytes << 7).min(1 << 20), 2 * kilobytes].map(|n| n.to_string());
    let defaults = [
        ("queued.max.messages.kbytes", kilobytes.as_str()),
        ("max.partition.fetch.bytes", &fetched_bytes),
        ("queued.min.messages", &records),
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
    client::create(&config.cluster, &defaults, &fixed).map(QuickConsumer)
}

/// Of every topic, since asking for one by name could make the broker create it.
pub fn partition_counts(consumer: &BaseConsumer<Context>) -> Result<BTreeMap<String, i32>> {
    let metadata = consumer.fetch_metadata(None, REQUEST_TIMEOUT / 2).map_err(|error| {
        // Complaints wait in the queue until it is polled.
        while consumer.poll(Duration::from_millis(1)).is_some_and(|event| event.is_err()) {}
        consumer.context().failed("reach any broker", &error)
    })?;
    Ok(client::partition_counts(&metadata))
}

/// The state to go on from, and the offsets up to which the topics are committed now.
pub fn plan(
    config: &KafkaSourceConfig,
    consumer: &BaseConsumer<Context>,
    counts: &BTreeMap<String, i32>,
    saved: Option<State>,
) -> Result<(State, Offsets)> {
    let State { mut position, details: Details { mut ends, skips_gaps, mut topics } } =
        saved.unwrap_or(State { position: Offsets::new(), details: Details::default() });
    let mut heads = Offsets::new();
    let found = identity::describe(consumer.client(), config.topics.iter().map(|topic| &topic.name))?;
    for (declared, topic) in config.topics.iter().map(|topic| (topic, &topic.name)) {
        let count = counts
            .get(topic)
            .copied()
            .filter(|count| *count > 0)
            .ok_or_else(|| Error::transient(format!("there is no topic {topic}")))?;
        let fate = topics.get(topic).and_then(|known| known.fate(found.get(topic)));
        if let Some(fate) = fate.filter(|_| !skips_gaps) {
            return Err(replaced(topic, fate));
        }
        if config.is_pinned(declared) {
            let twins = config
                .topics
                .iter()
                .filter(|other| other.table == declared.table)
                .filter_map(|other| counts.get(&other.name));
            let other =
                twins.copied().chain(position.get(topic).map(|nexts| nexts.len() as i32)).find(|other| *other != count);
            other.map_or(Ok(()), |other| Err(repartitioned(topic, count, other)))?;
        }
        let resolve = |bound: &Bound| bound.resolve(consumer, topic, count, config.reset.as_ref());
        let firsts = resolve(&Bound::Earliest)?;
        let latest = resolve(&Bound::Latest)?;
        let mut nexts = match position.remove(topic) {
            Some(_) if let Some(fate) = fate => {
                tracing::warn!("topic {topic} {fate}, and is read from its oldest record");
                ends.remove(topic);
                firsts.clone()
            }
            Some(nexts) if nexts.len() > firsts.len() && !skips_gaps => {
                return Err(lost(topic, firsts.len(), "that partition is gone"));
            }
            Some(nexts) => nexts,
            None => resolve(&config.start)?,
        };
        // Every record of a partition that was added since is new.
        nexts.resize(firsts.len(), 0);
        for (partition, (next, first)) in
            nexts.iter_mut().zip(firsts).enumerate().filter(|(partition, _)| config.has_partition(*partition))
        {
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
    topics.extend(found);
    Ok((State { position, details: Details { ends, skips_gaps: false, topics } }, heads))
}

/// Each partition's offsets are those of the former shard that had it.
pub fn inherit(saved: &[SourceState]) -> Result<SourceState> {
    let unstarted =
        || Error::fatal("a shard had not started at its savepoint. Run every shard, and take the savepoints again");
    let formers = saved.iter().map(|saved| State::load(saved)?.ok_or_else(unstarted)).collect::<Result<Vec<_>>>()?;
    let merge = |offsets_of: fn(&State) -> &Offsets| {
        let mut merged = Offsets::new();
        for (topic, known) in formers.iter().flat_map(offsets_of) {
            let of_owner = |partition| {
                let offsets = offsets_of(&formers[partition % formers.len()]).get(topic).ok_or_else(unstarted)?;
                // The owner had yet to find this partition.
                Ok(offsets.get(partition).copied().unwrap_or(0))
            };
            if merged.get(topic).is_none_or(|longest| longest.len() < known.len()) {
                merged.insert(topic.clone(), (0..known.len()).map(of_owner).collect::<Result<_>>()?);
            }
        }
        Ok::<_, Error>(merged)
    };
    let topics = formers.iter().flat_map(|state| state.details.topics.clone()).collect();
    let details = Details { ends: merge(|state| &state.details.ends)?, skips_gaps: false, topics };
    State { position: merge(|state| &state.position)?, details }.store()
}

pub fn repartitioned(topic: &str, count: i32, expected: i32) -> Error {
    Error::fatal(format!(
        "topic {topic} has {count} partitions in place of {expected}, so one key's rows may be in two of them, and its windows \
         would be counted apart. Start a new pipeline on a topic whose partitions stay as they are"
    ))
}

pub fn replaced(topic: &str, fate: &str) -> Error {
    Error::fatal(format!(
        "topic {topic} {fate}, so the saved offsets mean nothing there. Point the file at the right cluster; or \
         `pipeline resnapshot FILE --skip-log` lets the next run read it from its oldest record"
    ))
}

pub fn lost(topic: &str, partition: usize, cause: &str) -> Error {
    Error::fatal(format!(
        "records of topic {topic}, partition {partition} are lost, to retention or with the topic: {cause}. \
         `pipeline resnapshot FILE --skip-log` lets the next run go on from the oldest record"
    ))
}
