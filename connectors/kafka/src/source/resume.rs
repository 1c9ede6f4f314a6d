//! Compares the saved offsets with what the brokers hold, and so finds where each partition goes on.
//!
//! Nothing here changes the cluster, so an inspection runs the same code as a start.

use pipeline_api::{Code, Error, Result};
use rdkafka::consumer::Consumer;

use super::bounds::Bound;
use super::config::{KafkaSourceConfig, Topic};
use super::errors;
use super::state::{Details, Offsets, State};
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
    let identities = identity::describe(consumer.client(), config.topics.iter().map(|topic| &topic.name))?;

    let mut finder = StartFinder { config, consumer, counts, state, heads: Offsets::new() };
    for topic in &config.topics {
        finder.add_topic(topic, identities.get(&topic.name))?;
    }

    let StartFinder { mut state, heads, .. } = finder;
    state.details.topics.extend(identities);
    state.details.skips_gaps = false;
    Ok(Start { state, heads })
}

struct StartFinder<'a> {
    config: &'a KafkaSourceConfig,
    consumer: &'a QuickConsumer,
    counts: &'a PartitionCounts,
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
        if self.config.needs_fixed_partitions(topic) {
            self.check_partition_count(topic, count)?;
        }

        let oldest = self.resolve(&Bound::Earliest, name, count)?;
        let heads = self.resolve(&Bound::Latest, name, count)?;
        let mut next_offsets = match self.take_saved_offsets(name, mismatch, &oldest)? {
            Some(saved) => saved,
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

    fn resolve(&self, bound: &Bound, topic: &str, count: i32) -> Result<Vec<i64>> {
        bound.resolve(self.consumer, topic, count, self.config.reset.as_ref())
    }

    /// A key stays in one shard only if the topic has as many partitions as before, and as its table's other topics.
    fn check_partition_count(&self, topic: &Topic, count: i32) -> Result<()> {
        let mut expected_counts = Vec::new();
        for other in self.config.topics.iter().filter(|other| other.table == topic.table) {
            if let Some(count) = self.counts.get(&other.name) {
                expected_counts.push(*count);
            }
        }
        if let Some(saved) = self.state.position.get(&topic.name) {
            expected_counts.push(saved.len() as i32);
        }

        match expected_counts.into_iter().find(|expected| *expected != count) {
            Some(expected) => {
                Err(errors::repartitioned(&topic.name, count, expected).of_table(self.config.table_of(topic).id()))
            }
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
