//! One connection of the sink.
//!
//! **Invariant.** A checkpoint's records and its marker are in one transaction, so consumers have both or neither.
//!
//! **Crashes.** librdkafka cannot resume a transaction, so one that is open at a crash is aborted by the next producer, and
//! its checkpoint never happened. The last committed marker tells recovery which did.
//!
//! With `at-least-once` there is neither transaction nor marker. Records are acknowledged before their checkpoint is
//! stored, so a crash between the two repeats them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use futures::future::BoxFuture;
use pipeline_api::{
    ChangeBatch, Changes, Error, Event, Marker, MemoryBudget, Prepared, Result, Sink, SinkTable, SourceName, TableId,
    now_micros,
};
use pipeline_formats::connect::ConnectEncoder;
use tokio::sync::oneshot;
use uuid::Uuid;

use super::buffer::{RecordBuffer, ReorderBuffer};
use super::config::KafkaSinkConfig;
use super::destinations::Destinations;
use super::encoder::Encoder;
use super::producer::{Producer, Record};
use super::sender::Sender;
use super::{admin, markers, open_transactions};
use crate::client::blocking;
use crate::registry::Registry;

/// Past this size, the changes of merged tables are sent without waiting for their order.
const MAX_REORDER_BYTES: usize = 32 << 20;

enum Transaction {
    None,
    Open,
    /// The receiver hears when the commit has succeeded.
    Committing(oneshot::Receiver<()>),
}

pub struct KafkaSink {
    config: Arc<KafkaSinkConfig>,
    source: SourceName,
    registry: Option<Registry>,
    producer: Arc<Producer>,
    sender: Sender,
    transaction: Transaction,
    marker_topic_is_new: bool,
    /// The topics that this connection has found or created.
    ready_topics: HashSet<String>,
    destinations: Destinations,
    /// The tables into which a route merges several.
    merged_tables: HashSet<TableId>,
    reorder_buffers: BTreeMap<TableId, ReorderBuffer>,
    max_reorder_bytes: usize,
    /// This buffer is reused for each batch that is sent at once.
    buffer: RecordBuffer,
    /// How often each table was emptied without a record that says so.
    unsent_truncates: HashMap<TableId, u64>,
}

impl KafkaSink {
    pub async fn connect(config: KafkaSinkConfig, budget: MemoryBudget) -> Result<Self> {
        let producer = Producer::connect(&config).await?;
        let mut marker_topic_is_new = false;
        if config.is_exactly_once {
            let topics = [config.marker_topic()];
            let existing =
                admin::create_missing(&config, &topics, markers::PARTITION_COUNT, markers::TOPIC_SETTINGS).await?;
            marker_topic_is_new = existing.is_empty();
        }

        Ok(Self {
            registry: config.records.registry.as_ref().map(Registry::new).transpose()?,
            config: Arc::new(config),
            source: SourceName::default(),
            sender: Sender::new(producer.clone()),
            producer,
            transaction: Transaction::None,
            marker_topic_is_new,
            ready_topics: HashSet::new(),
            destinations: Destinations::default(),
            merged_tables: HashSet::new(),
            reorder_buffers: BTreeMap::new(),
            max_reorder_bytes: budget.part(MAX_REORDER_BYTES),
            buffer: RecordBuffer::default(),
            unsent_truncates: HashMap::new(),
        })
    }

    /// Begins a transaction unless one is open, after the previous one has been committed.
    async fn open_transaction(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.transaction, Transaction::Open) {
            Transaction::Open => return Ok(()),
            Transaction::Committing(committed) => {
                if committed.await.is_err() {
                    // The commit reports its own failure, and this sink is then dropped.
                    std::future::pending::<()>().await;
                }
            }
            Transaction::None => {}
        }
        if self.config.is_exactly_once { self.producer.begin() } else { Ok(()) }
    }

    /// Creates the topics that are missing, and waits for the transactions that others have left open on the rest.
    async fn prepare_topics(&mut self, topics: BTreeSet<&str>) -> Result<()> {
        let unchecked: Vec<String> =
            topics.into_iter().filter(|topic| !self.ready_topics.contains(*topic)).map(str::to_owned).collect();
        if unchecked.is_empty() {
            return Ok(());
        }
        let mut existing = admin::create_missing(&self.config, &unchecked, self.config.partitions, &[]).await?;
        existing.retain(|_, partitions| *partitions > 0);

        // With a transaction open, two shards could wait for each other.
        let can_wait = self.config.is_exactly_once && !matches!(self.transaction, Transaction::Open);
        if can_wait && !existing.is_empty() {
            let config = self.config.clone();
            blocking(move || {
                open_transactions::wait_until_ended(&config.cluster, &markers::reader(&config)?, &existing)
            })
            .await?;
        }
        self.ready_topics.extend(unchecked);
        Ok(())
    }

    async fn write_changes(&mut self, batch: &ChangeBatch, origin: &TableId) -> Result<()> {
        let table = &batch.schema.id;
        let config = self.config.clone();
        let source = self.source.clone();
        let mut encoder = Encoder::new(&config.records, batch, &source, origin);
        if let Some(registry) = &mut self.registry
            && let Some(connect) = &mut encoder.connect
        {
            let topic = config.records.topic(table);
            register_schemas(registry, &topic, connect).await.map_err(|error| error.of_table(table))?;
        }

        if self.merged_tables.contains(table) && matches!(batch.changes, Changes::Logged(_)) {
            return self.buffer_for_reordering(&encoder, origin).await;
        }
        if self.reorder_buffers.contains_key(table) {
            self.align().await?;
        }

        // Encoding comes first, because it can go on while the previous transaction commits.
        let mut buffer = std::mem::take(&mut self.buffer);
        buffer.fill(&encoder);
        self.send(table, &buffer).await?;
        self.buffer = buffer;
        Ok(())
    }

    async fn buffer_for_reordering(&mut self, encoder: &Encoder<'_>, origin: &TableId) -> Result<()> {
        self.reorder_buffers.entry(encoder.batch.schema.id.clone()).or_default().add(encoder, origin);

        let bytes: usize = self.reorder_buffers.values().map(ReorderBuffer::bytes).sum();
        if bytes > self.max_reorder_bytes {
            tracing::debug!("sending {bytes} bytes of merged tables early, since they are too many to keep in order");
            self.align().await?;
        }
        Ok(())
    }

    async fn send(&mut self, table: &TableId, buffer: &RecordBuffer) -> Result<()> {
        if self.config.records.topic_column.is_some() {
            let topics = buffer.records().filter_map(|record| record.extras?.topic.as_deref()).collect();
            self.prepare_topics(topics).await?;
        }
        self.open_transaction().await?;
        self.sender.send_buffer(&self.config.records, table, buffer).await
    }

    async fn write_truncate(&mut self, table: &TableId, origin: &TableId, time: i64) -> Result<()> {
        if self.merged_tables.contains(table) || self.config.records.shares_topic(table) {
            tracing::warn!(
                "{origin} was emptied, and consumers of {table} are not told, since a record would empty all of it"
            );
            return Ok(());
        }
        let value = if self.config.sends_truncates { self.config.records.format.truncate(table, time) } else { None };
        let Some(value) = value else {
            self.warn_of_unsent_truncate(table);
            return Ok(());
        };

        self.open_transaction().await?;
        let topic = self.config.records.topic(table);
        tracing::debug!("sending a TRUNCATE record to topic {topic}");
        // Each partition gets one, so that it is in order with every key.
        for partition in 0..self.producer.partition_count(&topic).await? {
            self.sender.send(Record::to(&topic).partition(partition).payload(&value)).await?;
        }
        Ok(())
    }

    fn warn_of_unsent_truncate(&mut self, table: &TableId) {
        let count = self.unsent_truncates.entry(table.clone()).or_default();
        *count += 1;
        tracing::warn!(
            "{table} was emptied ({count} so far in this run), and its Kafka consumers are not told. \
             `debezium-json.truncate-records.enabled: true` sends them a record"
        );
    }

    async fn send_marker(&mut self, marker: &Marker) -> Result<()> {
        self.open_transaction().await?;
        let topic = self.config.marker_topic();
        let key = marker.pipeline.as_bytes();
        let value = marker.encode();
        self.sender.send(Record::to(&topic).partition(markers::PARTITION).key(key).payload(value.as_bytes())).await
    }

    async fn flush(&mut self, checkpoint: u64) -> Result<()> {
        let started = Instant::now();
        self.sender.flush().await?;
        tracing::debug!("Kafka acknowledged the last records of checkpoint {checkpoint} in {:?}", started.elapsed());
        Ok(())
    }

    /// Returns the commit of the open transaction. The next transaction cannot begin until that has run.
    fn prepare_commit(&mut self, checkpoint: u64) -> BoxFuture<'static, Result<()>> {
        let (on_success, committed) = oneshot::channel();
        self.transaction = Transaction::Committing(committed);
        let producer = self.producer.clone();
        Box::pin(async move {
            let started = Instant::now();
            if let Err(error) = producer.commit().await {
                tracing::debug!("the commit of checkpoint {checkpoint} to Kafka failed after {:?}", started.elapsed());
                return Err(error);
            }
            tracing::debug!("committed the Kafka transaction of checkpoint {checkpoint} in {:?}", started.elapsed());
            let _ = on_success.send(());
            Ok(())
        })
    }
}

/// The subjects are named after the topic, as Confluent's serializers name them.
async fn register_schemas(registry: &mut Registry, topic: &str, encoder: &mut ConnectEncoder<'_>) -> Result<()> {
    if encoder.has_key() {
        let id = registry.register(format!("{topic}-key"), encoder.avro_key_schema()).await?;
        encoder.set_key_schema_id(id);
    }
    let id = registry.register(format!("{topic}-value"), encoder.avro_value_schema()).await?;
    encoder.set_value_schema_id(id);
    Ok(())
}

#[async_trait]
impl Sink for KafkaSink {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        if self.marker_topic_is_new { Ok(None) } else { markers::last(&self.config).await }
    }

    /// The checkpoint that counts is the one whose transaction was committed, so nothing is left to finish.
    async fn recover(&mut self, _saved: &serde_json::Value) -> Result<()> {
        Ok(())
    }

    async fn start(&mut self, tables: &[SinkTable], _lineage: Uuid) -> Result<()> {
        self.source = tables.first().map(|table| table.source.clone()).unwrap_or_default();
        let mut topics = BTreeMap::new();
        for table in tables {
            let id = &table.schema.id;
            if table.origins.len() > 1 {
                self.merged_tables.insert(id.clone());
            }
            if self.config.records.topic_column.is_none() {
                topics.insert(id.clone(), self.config.records.topic(id));
            }
        }

        self.prepare_topics(topics.values().map(String::as_str).collect()).await?;
        self.destinations.update(&self.producer, topics).await
    }

    async fn write(&mut self, event: &Event, origin: &TableId) -> Result<()> {
        match event {
            Event::Changes(batch) if !batch.is_backfill() => self.write_changes(batch, origin).await,
            Event::Truncate { schema, time } => self.write_truncate(&schema.id, origin, *time).await,
            Event::Reset(schema) => self.write_truncate(&schema.id, origin, now_micros()).await,
            // A topic keeps what it has been given.
            _ => Ok(()),
        }
    }

    async fn align(&mut self) -> Result<()> {
        for (table, buffer) in std::mem::take(&mut self.reorder_buffers) {
            self.send(&table, &buffer.into_log_order()).await?;
        }
        Ok(())
    }

    async fn prepare(&mut self, marker: &Marker, _mark_idle: bool) -> Result<Prepared> {
        self.align().await?;
        let state = self.destinations.store()?;
        if !self.config.is_exactly_once {
            self.flush(marker.checkpoint).await?;
            return Ok(Prepared { state, ..Prepared::delivered() });
        }

        self.send_marker(marker).await?;
        self.flush(marker.checkpoint).await?;
        Ok(Prepared { state, commit: self.prepare_commit(marker.checkpoint) })
    }

    fn watch(&self) -> BoxFuture<'static, Error> {
        Box::pin(self.destinations.clone().watch(Arc::downgrade(&self.producer)))
    }
}
