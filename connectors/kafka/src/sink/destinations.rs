//! The topic that each table has been written to.
//!
//! **Invariant.** A session takes a topic as it finds it only after the checks before it have compared it with the last
//! checkpoint's. From then on its identity stays as it was noted, so a topic that is replaced shows in every later check.
//!
//! **Crashes.** Each checkpoint stores all that has been noted, and the next session notes the topics anew.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use pipeline_api::section::Section;
use pipeline_api::{Code, Error, Loss, Result, SinkIdentity, TableId, lock};
use rdkafka::consumer::Consumer;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::config::KafkaSinkConfig;
use super::markers;
use super::producer::Producer;
use super::state::State;
use crate::client::identity::{self, Mismatch, TopicIdentities, TopicIdentity};
use crate::client::{REQUEST_TIMEOUT, blocking};

/// More topics than this are checked less often, so that an idle pipeline costs the same however many it has.
const TOPICS_PER_INTERVAL: usize = 500;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Destination {
    table: TableId,
    topic: String,
    identity: TopicIdentity,
}

impl Destination {
    fn mismatch(&self, current: &TopicIdentities) -> Option<Mismatch> {
        self.identity.mismatch(current.get(&self.topic))
    }
}

/// A clone shares the known topics with the original.
#[derive(Clone, Default)]
pub struct Destinations {
    known: Arc<Mutex<BTreeMap<TableId, Destination>>>,
    /// What a checkpoint last stored, unless there has been an update since.
    stored: Option<Section>,
}

impl Destinations {
    /// Notes the topics of the tables that are new, and forgets the tables that are not among these.
    pub async fn update(&mut self, producer: &Arc<Producer>, topics: BTreeMap<TableId, String>) -> Result<()> {
        self.stored = None;
        lock(&self.known).retain(|table, _| topics.contains_key(table));
        let mut pending = topics;
        pending.retain(|table, _| !lock(&self.known).contains_key(table));

        let started = Instant::now();
        while !pending.is_empty() {
            let found = producer.describe(pending.values().cloned().collect()).await?;
            pending = self.note(pending, &found);

            // A broker hears of a new topic a moment after it has been created.
            if let Some(topic) = pending.values().next() {
                if started.elapsed() > REQUEST_TIMEOUT {
                    return Err(Error::new(Code::Busy, format!("topic {topic} has been created, and is not there")));
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        Ok(())
    }

    /// Notes those of the topics that have been found, and returns the others.
    fn note(&self, topics: BTreeMap<TableId, String>, found: &TopicIdentities) -> BTreeMap<TableId, String> {
        let mut missing = BTreeMap::new();
        for (table, topic) in topics {
            if let Some(identity) = found.get(&topic).cloned() {
                tracing::debug!("{table} is written to topic {topic}");
                lock(&self.known).insert(table.clone(), Destination { table, topic, identity });
            } else {
                missing.insert(table, topic);
            }
        }
        missing
    }

    pub fn section(&mut self) -> Result<Section> {
        let section = match self.stored.take() {
            Some(section) => section,
            None => Section::new(&Vec::from_iter(lock(&self.known).values()))?,
        };
        Ok(self.stored.insert(section).clone())
    }

    pub fn identity(&self, table: &TableId) -> Option<TopicIdentity> {
        lock(&self.known).get(table).map(|destination| destination.identity.clone())
    }

    /// Ends when a topic has been replaced. The error is one that is retried, since the next session's checks say what to do.
    pub async fn watch(self, producer: Weak<Producer>) -> Error {
        loop {
            let intervals = 1 + lock(&self.known).len() / TOPICS_PER_INTERVAL;
            tokio::time::sleep(identity::CHECK_INTERVAL * intervals as u32).await;
            let known: Vec<Destination> = lock(&self.known).values().cloned().collect();
            let Some(producer) = producer.upgrade() else { continue };
            // Whatever keeps this from being answered also keeps records from being sent, which is reported there.
            let Ok(current) = producer.describe(topic_names(&known)).await else { continue };

            for destination in known {
                if let Some(mismatch) = destination.mismatch(&current) {
                    return Error::new(Code::Conflict, format!("topic {} {mismatch}", destination.topic));
                }
            }
        }
    }
}

#[async_trait]
impl SinkIdentity for KafkaSinkConfig {
    async fn recognizes(&self, saved: &Value) -> Result<bool> {
        let known = State::read(saved)?.destinations;
        let current = current_identities(self, &known).await?;
        let is_unchanged = |destination: &Destination| {
            self.records.topic(&destination.table) == destination.topic && destination.mismatch(&current).is_none()
        };
        Ok(known.iter().any(is_unchanged))
    }

    async fn losses(&self, saved: &Value) -> Result<Vec<Loss>> {
        let known = State::read(saved)?.destinations;
        let current = current_identities(self, &known).await?;

        let mut losses = Vec::new();
        for destination in known {
            let mismatch = destination.mismatch(&current);
            let Destination { table, topic, .. } = destination;
            if self.records.topic(&table) != topic || self.records.topic_column.is_some() {
                let cause = format!("{table} would go to another topic than {topic}, without its earlier rows");
                losses.push(Loss { table, cause, is_edit: true });
            } else if let Some(mismatch) = mismatch {
                let cause = format!("topic {topic} {mismatch}, so it lacks the earlier rows of {table}");
                losses.push(Loss { table, cause, is_edit: false });
            }
        }
        Ok(losses)
    }
}

/// This asks through a consumer, because a producer would fence a run.
async fn current_identities(config: &KafkaSinkConfig, known: &[Destination]) -> Result<TopicIdentities> {
    let consumer = markers::reader(config)?.consumer;
    let topics = topic_names(known);
    blocking(move || identity::describe(consumer.client(), &topics)).await
}

fn topic_names(destinations: &[Destination]) -> Vec<String> {
    destinations.iter().map(|destination| destination.topic.clone()).collect()
}
