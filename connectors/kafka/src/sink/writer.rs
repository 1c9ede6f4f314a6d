//! **Invariant.** A checkpoint's records and its marker are in one transaction, so consumers have both or neither.
//!
//! **Crashes.** librdkafka cannot resume a transaction, so one that is open at a crash is aborted by the next producer, and
//! its checkpoint never happened. The last committed marker tells recovery which did.
//!
//! With `at-least-once` there is neither transaction nor marker. Records are acknowledged before their checkpoint is
//! stored, so a crash between the two repeats them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, Changes, Event, Marker, MemoryBudget, Prepared, Result, Sink, SinkTable, SourceName, TableId,
};
use tokio::sync::oneshot;
use uuid::Uuid;

use super::buffer::Encoded;
use super::config::KafkaConfig;
use super::destinations::Destinations;
use super::encoder::Encoder;
use super::producer::{Feeder, Producer, Record};
use super::{admin, markers, open_transactions};
use crate::client::blocking;
use crate::registry::Registry;
use rdkafka::message::{Header, OwnedHeaders};

/// Past this, changes of merged tables are sent without waiting for their order.
const MOST_HELD_BYTES: usize = 32 << 20;
const SENT_AT_ONCE: usize = 512;

/// Logged changes for a topic that several tables are merged into. A source emits them table by table.
#[derive(Default)]
struct Held {
    records: Encoded,
    /// The sequence number of each origin's last.
    latest: HashMap<TableId, u64>,
}

enum Transaction {
    None,
    Open,
    /// Hears when the commit has succeeded.
    Committing(oneshot::Receiver<()>),
}

pub struct KafkaSink {
    config: Arc<KafkaConfig>,
    source: SourceName,
    registry: Option<Registry>,
    producer: Arc<Producer>,
    feeder: Feeder,
    transaction: Transaction,
    marker_topic_is_new: bool,
    topics: HashSet<String>,
    destinations: Destinations,
    merged: HashSet<TableId>,
    held: BTreeMap<TableId, Held>,
    most_held_bytes: usize,
    encoded: Encoded,
    unsent_truncates: HashMap<TableId, u64>,
}

impl KafkaSink {
    pub async fn connect(config: KafkaConfig, budget: MemoryBudget) -> Result<Self> {
        let producer = Producer::connect(&config).await?;
        let marker_topic_is_new = config.is_exactly_once
            && admin::create_missing(&config, &[config.marker_topic()], 1, markers::TOPIC_SETTINGS).await?.is_empty();
        Ok(Self {
            registry: config.layout.registry.as_ref().map(Registry::new).transpose()?,
            config: config.into(),
            source: SourceName::default(),
            feeder: Feeder::new(producer.clone()),
            producer,
            transaction: Transaction::None,
            marker_topic_is_new,
            topics: HashSet::new(),
            destinations: Destinations::default(),
            merged: HashSet::new(),
            held: BTreeMap::new(),
            most_held_bytes: budget.part(MOST_HELD_BYTES),
            encoded: Encoded::default(),
            unsent_truncates: HashMap::new(),
        })
    }

    async fn open_transaction(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.transaction, Transaction::Open) {
            Transaction::Open => return Ok(()),
            // The commit reports its own failure, and this sink is then dropped.
            Transaction::Committing(committed) => {
                if committed.await.is_err() {
                    std::future::pending::<()>().await;
                }
            }
            Transaction::None => {}
        }
        if self.config.is_exactly_once { self.producer.begin() } else { Ok(()) }
    }

    async fn write_changes(&mut self, batch: &ChangeBatch, origin: &TableId) -> Result<()> {
        let id = &batch.schema.id;
        let config = self.config.clone();
        let source = self.source.clone();
        let mut encoder = Encoder::new(&config.layout, batch, &source, origin);
        if let (Some(registry), Some(records)) = (&mut self.registry, &mut encoder.connect) {
            let topic = config.layout.topic(id);
            if records.has_key() {
                let id = registry.register(format!("{topic}-key"), records.avro_key_schema()).await?;
                records.set_key_schema_id(id);
            }
            let id = registry.register(format!("{topic}-value"), records.avro_value_schema()).await?;
            records.set_value_schema_id(id);
        }
        if self.merged.contains(id) && matches!(batch.changes, Changes::Logged(_)) {
            let held = self.held.entry(id.clone()).or_default();
            let latest = held.latest.entry(origin.clone()).or_default();
            *latest = held.records.add(&encoder, *latest);
            let bytes: usize = self.held.values().map(|held| held.records.size()).sum();
            return if bytes > self.most_held_bytes { self.align().await } else { Ok(()) };
        }
        if self.held.contains_key(id) {
            self.align().await?;
        }
        // Encoding comes first, because it can go on while the previous transaction commits.
        let mut encoded = std::mem::take(&mut self.encoded);
        encoded.clear();
        encoded.add(&encoder, 0);
        self.send(id, &encoded).await?;
        self.encoded = encoded;
        Ok(())
    }

    async fn create_topics(&mut self, topics: BTreeSet<&str>) -> Result<()> {
        let unchecked: Vec<String> =
            topics.into_iter().filter(|topic| !self.topics.contains(*topic)).map(str::to_owned).collect();
        if !unchecked.is_empty() {
            let config = self.config.clone();
            let mut older = admin::create_missing(&self.config, &unchecked, self.config.partitions, &[]).await?;
            // With a transaction open, two shards could wait for each other.
            let can_wait = config.is_exactly_once && !matches!(self.transaction, Transaction::Open);
            older.retain(|(_, partitions)| *partitions > 0 && can_wait);
            if !older.is_empty() {
                blocking(move || {
                    open_transactions::await_settled(&config, &markers::Reader::new(&config, "read_committed")?, &older)
                })
                .await?;
            }
            self.topics.extend(unchecked);
        }
        Ok(())
    }

    async fn send(&mut self, table: &TableId, records: &Encoded) -> Result<()> {
        if self.config.layout.topic_column.is_some() {
            let topics = records.records().filter_map(|(.., address)| address?.topic.as_deref()).collect();
            self.create_topics(topics).await?;
        }
        self.open_transaction().await?;
        let layout = &self.config.layout;
        let topic = layout.topic(table);
        let fixed = layout.headers(table);
        // Without a key, only a single partition keeps the changes in order.
        let partition_of = |key: Option<&[u8]>| (key.is_none() || layout.is_all_to_zero).then_some(0);
        if fixed.is_empty() && records.records().all(|(.., address)| address.is_none()) {
            let pairs: Vec<_> = records.records().map(|(key, value, _)| (key, value)).collect();
            for alike in
                pairs.chunk_by(|a, b| a.0.is_some() == b.0.is_some()).flat_map(|alike| alike.chunks(SENT_AT_ONCE))
            {
                self.feeder.send_all(&topic, partition_of(alike[0].0), alike).await?;
            }
            return self.producer.poll();
        }
        for (key, payload, address) in records.records() {
            let own = address
                .iter()
                .flat_map(|address| &address.headers)
                .map(|(name, value)| (name.as_str(), value.as_deref()));
            let all = fixed.iter().map(|(name, value)| (*name, Some(value.as_bytes()))).chain(own);
            let headers =
                Some(all.fold(OwnedHeaders::new(), |headers, (key, value)| headers.insert(Header { key, value })));
            let topic = address.and_then(|address| address.topic.as_ref()).unwrap_or(&topic);
            self.feeder
                .send(Record { key, payload, partition: partition_of(key), headers, ..Record::to(topic) })
                .await?;
        }
        self.producer.poll()
    }

    async fn write_truncate(&mut self, table: &TableId, origin: &TableId, time: i64) -> Result<()> {
        if self.merged.contains(table) || self.config.layout.is_shared(table) {
            tracing::warn!(
                "{origin} was emptied, and consumers of {table} are not told, since a record would empty all of it"
            );
            return Ok(());
        }
        let Some(value) = self.config.layout.format.truncate(table, time).filter(|_| self.config.sends_truncates)
        else {
            let count = self.unsent_truncates.entry(table.clone()).or_default();
            *count += 1;
            tracing::warn!(
                "{table} was emptied ({count} so far in this run), and its Kafka consumers are not told. \
                 `debezium-json.truncate-records.enabled: true` sends them a record"
            );
            return Ok(());
        };
        self.open_transaction().await?;
        let topic = self.config.layout.topic(table);
        // One for each partition, so that it is in order with every key.
        for partition in 0..self.producer.partitions(&topic).await? {
            self.feeder.send(Record::to(&topic).partition(partition).payload(&value)).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Sink for KafkaSink {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        if self.marker_topic_is_new { Ok(None) } else { markers::last(&self.config).await }
    }

    async fn recover(&mut self, _: &serde_json::Value) -> Result<()> {
        Ok(())
    }

    async fn start(&mut self, tables: &[SinkTable], _: Uuid) -> Result<()> {
        self.source = tables.first().map(|table| table.source.clone()).unwrap_or_default();
        self.merged.extend(tables.iter().filter(|table| table.origins.len() > 1).map(|table| table.schema.id.clone()));
        let layout = &self.config.layout;
        let topics: BTreeMap<TableId, String> = tables
            .iter()
            .filter(|_| layout.topic_column.is_none())
            .map(|table| (table.schema.id.clone(), layout.topic(&table.schema.id)))
            .collect();
        self.create_topics(topics.values().map(String::as_str).collect()).await?;
        self.destinations.update(&self.producer, topics).await
    }

    fn watch(&self) -> futures::future::BoxFuture<'static, pipeline_api::Error> {
        Box::pin(self.destinations.clone().watch(Arc::downgrade(&self.producer)))
    }

    async fn write(&mut self, event: &Event, origin: &TableId) -> Result<()> {
        match event {
            Event::Changes(batch) if !batch.is_backfill() => self.write_changes(batch, origin).await,
            Event::Truncate { schema, time } => self.write_truncate(&schema.id, origin, *time).await,
            Event::Reset(schema) => self.write_truncate(&schema.id, origin, pipeline_api::now_micros()).await,
            // A topic keeps what it has been given.
            _ => Ok(()),
        }
    }

    async fn align(&mut self) -> Result<()> {
        for (table, Held { mut records, .. }) in std::mem::take(&mut self.held) {
            records.sort();
            self.send(&table, &records).await?;
        }
        Ok(())
    }

    async fn prepare(&mut self, marker: &Marker, _: bool) -> Result<Prepared> {
        self.align().await?;
        let state = self.destinations.store()?;
        if !self.config.is_exactly_once {
            return self.feeder.flush().await.map(|()| Prepared { state, ..Prepared::delivered() });
        }
        self.open_transaction().await?;
        let topic = self.config.marker_topic();
        let value = marker.encode();
        let record = Record::to(&topic).partition(0).key(marker.pipeline.as_bytes()).payload(value.as_bytes());
        self.feeder.send(record).await?;
        self.feeder.flush().await?;

        let (producer, (tell, committed)) = (self.producer.clone(), oneshot::channel());
        self.transaction = Transaction::Committing(committed);
        let commit = async move {
            producer.commit().await?;
            let _ = tell.send(());
            Ok(())
        };
        Ok(Prepared { state, commit: Box::pin(commit) })
    }
}
