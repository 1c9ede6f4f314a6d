//! The topic that each table has been written to. It is the sink's part of a checkpoint.
//!
//! **Invariant.** A session takes a topic as it finds it only after the checks before it have compared it with the last
//! checkpoint's. From then on its identity stays as it was noted, so a topic that is replaced shows in every later check.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use pipeline_api::{Error, Loss, Result, TableId, lock};
use rdkafka::consumer::Consumer;
use serde::{Deserialize, Serialize};

use super::KafkaConfig;
use super::markers::Reader;
use super::producer::Producer;
use crate::client::identity::{self, Identities, TopicIdentity};
use crate::client::{REQUEST_TIMEOUT, blocking};

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Destination {
    table: TableId,
    topic: String,
    identity: TopicIdentity,
}

#[derive(Clone, Default)]
pub struct Destinations(Arc<Mutex<BTreeMap<TableId, Destination>>>);

impl Destinations {
    /// Notes the topics of the tables that are new, and forgets the tables that are not among these.
    pub async fn update(&self, producer: &Arc<Producer>, mut topics: BTreeMap<TableId, String>) -> Result<()> {
        lock(&self.0).retain(|table, _| topics.remove(table).is_some());
        let started = Instant::now();
        while !topics.is_empty() {
            let found = producer.describe(topics.values().cloned().collect()).await?;
            topics.retain(|table, topic| {
                let Some(identity) = found.get(topic).cloned() else { return true };
                lock(&self.0)
                    .insert(table.clone(), Destination { table: table.clone(), topic: topic.clone(), identity });
                false
            });
            // A broker hears of a new topic a moment after it has been created.
            if let Some(topic) = topics.values().next() {
                if started.elapsed() > REQUEST_TIMEOUT {
                    return Err(Error::transient(format!("topic {topic} has been created, and is not there")));
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        Ok(())
    }

    pub fn store(&self) -> Result<serde_json::Value> {
        Ok(serde_json::to_value(lock(&self.0).values().collect::<Vec<_>>())?)
    }

    /// Ends when a topic has been replaced. The next session's checks then say what to do.
    pub async fn watch(self, producer: Weak<Producer>) -> Error {
        loop {
            tokio::time::sleep(identity::CHECK_INTERVAL).await;
            let known: Vec<Destination> = lock(&self.0).values().cloned().collect();
            let Some(producer) = producer.upgrade() else { continue };
            // Whatever keeps this from being answered also keeps records from being sent, which is reported there.
            let Ok(found) = producer.describe(known.iter().map(|known| known.topic.clone()).collect()).await else {
                continue;
            };
            for Destination { topic, identity, .. } in known {
                if let Some(fate) = identity.fate(found.get(&topic)) {
                    return Error::transient(format!("topic {topic} {fate}"));
                }
            }
        }
    }
}

async fn compare(config: &KafkaConfig, saved: &serde_json::Value) -> Result<(Vec<Destination>, Identities)> {
    let known = Vec::<Destination>::deserialize(saved)?;
    let reader = Reader::new(config, "read_committed")?;
    blocking(move || {
        let found = identity::describe(reader.consumer.client(), known.iter().map(|known| &known.topic))?;
        Ok((known, found))
    })
    .await
}

pub async fn recognizes(config: &KafkaConfig, saved: &serde_json::Value) -> Result<bool> {
    let (known, found) = compare(config, saved).await?;
    let is_own = |Destination { table, topic, identity }: &Destination| {
        config.layout.topic(table) == *topic && identity.fate(found.get(topic)).is_none()
    };
    Ok(known.iter().any(is_own))
}

pub async fn losses(config: &KafkaConfig, saved: &serde_json::Value) -> Result<Vec<Loss>> {
    let (known, found) = compare(config, saved).await?;
    let loss = |Destination { table, topic, identity }: Destination| {
        let now = config.layout.topic(&table);
        let is_edit = now != topic || config.layout.topic_column.is_some();
        let cause = if is_edit {
            format!("{table} would go to another topic than {topic}, without its earlier rows")
        } else {
            format!("topic {topic} {}, so it lacks the earlier rows of {table}", identity.fate(found.get(&topic))?)
        };
        Some(Loss { table, cause, is_edit })
    };
    Ok(known.into_iter().filter_map(loss).collect())
}
