//! Compares the saved offsets with what the brokers hold, and so finds where each partition goes on.
//!
//! Nothing here changes the cluster, so an inspection runs the same code as a start.

use pipeline_api::{Code, Error, Result, TableId};
use rdkafka::consumer::Consumer;

use super::bounds::Bound;
use super::config::KafkaSourceConfig;
use super::errors;
use super::state::{Details, Offsets, State};
use super::topics::Topic;
use crate::client::identity::{self, Mismatch, TopicIdentity};
use crate::client::{PartitionCounts, QuickConsumer};

pub struct Start {
    /// It has a position for every topic of the file.
    pub state: State,
    /// The offsets up to which the topics are committed now.
    pub heads: Offsets,
}

/// Fails if the saved offsets no longer fit a topic, unless the user has given up the records in between. It blocks.
pub fn find_start(
    config: &KafkaSourceConfig,
    consumer: &QuickConsumer,
    counts: &PartitionCounts,
    saved: Option<State>,
) -> Result<Start> {
    let state = saved.unwrap_or(State { position: Offsets::new(), details: Details::default() });
    let topics: Vec<Topic> = config.topics.discover(counts).into_iter().map(|(_, topic)| topic).collect();
    let identities = identity::describe(consumer.client(), topics.iter().map(|topic| &topic.name))?;

    let has_run = !state.position.is_empty();
    let mut finder = StartFinder { config, consumer, counts, topics: &topics, has_run, state, heads: Offsets::new() };
    for topic in &topics {
        finder.add_topic(topic, identities.get(&topic.name))?;
    }

    let StartFinder { mut state, heads, .. } = finder;
    state.details.topics.extend(identities);
    state.details.skips_gaps = false;
    state.details.replayed.clear();
    Ok(Start { state, heads })
}

struct StartFinder<'a> {
    config: &'a KafkaSourceConfig,
    consumer: &'a QuickConsumer,
    counts: &'a PartitionCounts,
    topics: &'a [Topic],
    has_run: bool,
    /// The saved state, which is brought up to date topic by topic.
    state: State,
    heads: Offsets,
}

impl StartFinder<'_> {
    fn add_topic(&mut self, topic: &Topic, identity: Option<&TopicIdentity>) -> Result<()> {
        let name = &topic.name;
        let count = self.counts.get(name).copied().unwrap_or(0);
        if count == 0 {
            // A broker may have yet to hear of the topic. If it is really missing, the next inspection says so.
            return Err(Error::new(Code::Busy, format!("there is no topic {name}")));
        }

        let mismatch = self.state.details.topics.get(name).and_then(|known| known.mismatch(identity));
        if let Some(mismatch) = mismatch
            && !self.state.details.skips_gaps
        {
            return Err(errors::topic_replaced(name, mismatch));
        }
        if let Some(table) = self.config.windowed_table(topic) {
            self.check_partition_count(topic, count).map_err(|error| error.of_table(table))?;
        }
        self.note_readers(topic);

        let oldest = self.resolve(&Bound::Earliest, name, count)?;
        let heads = self.resolve(&Bound::Latest, name, count)?;
        let mut next_offsets = match self.take_saved_offsets(name, mismatch, &oldest)? {
            Some(saved) => saved,
            None if self.state.details.replayed.contains(name) => {
                self.resolve(self.config.replay_start(), name, count)?
            }
            // It has been made since the last run, so all of its records are new.
            None if self.has_run && !topic.is_named => oldest.clone(),
            None => self.resolve(&self.config.start, name, count)?,
        };
        // Every record of a partition that was added since is new.
        next_offsets.resize(oldest.len(), 0);
        self.check_gaps(name, &mut next_offsets, &oldest, &heads)?;
        self.update_ends(name, count)?;

        tracing::debug!("topic {name} goes on from the offsets {next_offsets:?}");
        self.state.position.insert(name.clone(), next_offsets);
        self.heads.insert(name.clone(), heads);
        Ok(())
    }

    /// The tables of one topic share its offsets, so one that joins them later lacks its earlier records.
    fn note_readers(&mut self, topic: &Topic) {
        let tables = || topic.tables.iter().map(|&index| &self.config.tables[index]);
        if tables().all(|table| table.origin.is_none()) {
            return;
        }
        let ids: Vec<TableId> = tables().map(|table| table.id().clone()).collect();
        let earlier = self.state.details.readers.insert(topic.name.clone(), ids.clone());
        for id in ids.iter().filter(|id| earlier.as_ref().is_some_and(|earlier| !earlier.contains(id))) {
            let name = &topic.name;
            tracing::warn!(
                "{id} gets topic {name} from now on. `pipeline resnapshot FILE {id}` gives it the earlier records"
            );
        }
    }

    fn resolve(&self, bound: &Bound, topic: &str, count: i32) -> Result<Vec<i64>> {
        bound.resolve(self.consumer, topic, count, self.config.reset.as_ref())
    }

    /// A key stays in one shard only if the topic has as many partitions as before, and as its table's other topics.
    fn check_partition_count(&self, topic: &Topic, count: i32) -> Result<()> {
        let mut expected_counts = Vec::new();
        for other in self.topics.iter().filter(|other| other.tables.iter().any(|table| topic.tables.contains(table))) {
            if let Some(count) = self.counts.get(&other.name) {
                expected_counts.push(*count);
            }
        }
        if let Some(saved) = self.state.position.get(&topic.name) {
            expected_counts.push(saved.len() as i32);
        }

        match expected_counts.into_iter().find(|expected| *expected != count) {
            Some(expected) => Err(errors::repartitioned(&topic.name, count, expected)),
            None => Ok(()),
        }
    }

    /// Returns `None` for a topic that has not been read before.
    fn take_saved_offsets(
        &mut self,
        topic: &str,
        mismatch: Option<Mismatch>,
        oldest: &[i64],
    ) -> Result<Option<Vec<i64>>> {
        let Some(saved) = self.state.position.remove(topic) else { return Ok(None) };
        if let Some(mismatch) = mismatch {
            tracing::warn!("topic {topic} {mismatch}, and is read from its oldest record");
            self.state.details.ends.remove(topic);
            return Ok(Some(oldest.to_vec()));
        }
        if saved.len() > oldest.len() && !self.state.details.skips_gaps {
            return Err(errors::records_lost(topic, oldest.len(), "that partition is gone"));
        }
        Ok(Some(saved))
    }

    /// Fails for an offset that retention has passed. If the user has given up those records, it moves the offset instead.
    fn check_gaps(&self, topic: &str, next_offsets: &mut [i64], oldest: &[i64], heads: &[i64]) -> Result<()> {
        for (partition, next) in next_offsets.iter_mut().enumerate() {
            if !self.config.has_partition(partition) {
                continue;
            }
            let first = oldest[partition];
            if self.state.details.skips_gaps && !(first..=heads[partition]).contains(next) {
                tracing::warn!("topic {topic}, partition {partition} goes on from offset {first} in place of {next}");
                *next = first;
            } else if *next < first {
                let cause = format!("offset {next} is due, and the oldest is {first}");
                return Err(errors::records_lost(topic, partition, &cause));
            }
        }
        Ok(())
    }

    /// A bounded run keeps the end that it found at its first start.
    fn update_ends(&mut self, topic: &str, count: i32) -> Result<()> {
        let Some(end) = &self.config.end else {
            self.state.details.ends.remove(topic);
            return Ok(());
        };
        if !self.state.details.ends.contains_key(topic) {
            let ends = self.resolve(end, topic, count)?;
            self.state.details.ends.insert(topic.to_owned(), ends);
        }
        Ok(())
    }
}
