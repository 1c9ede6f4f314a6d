//! One connection of the sink.
//!
//! **Invariant.** A checkpoint's records and its marker are in one transaction, so consumers have both or neither.
//!
//! **Crashes.** librdkafka cannot resume a transaction, so one that is open at a crash is aborted by the next producer, and
//! its checkpoint never happened. The last committed marker tells recovery which did.
//!
//! With `at-least-once` there is neither transaction nor marker. Records are acknowledged before their checkpoint is
//! stored, so a crash between the two repeats them.

mod notices;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use pipeline_api::{
    Backlog, ChangeBatch, Changes, Error, Event, Marker, Prepared, Result, Sink, SinkContext, SinkFiles, SinkTable,
    SourceName, TableId,
};
use tokio::sync::{Semaphore, oneshot};
use uuid::Uuid;

use super::buffer::{RecordBuffer, ReorderBuffer};
use super::config::KafkaSinkConfig;
use super::destinations::Destinations;
use super::encoder::Encoder;
use super::producer::{Producer, Record};
use super::repair::{Item, Kind, Outgoing, Repairs, Stream, Workshop};
use super::sender::Sender;
use super::state::State;
use super::{admin, markers, open_transactions};
use crate::client::blocking;
use pipeline_registry::Registry;

/// Past this size, the changes of merged tables are sent without waiting for their order.
const MAX_REORDER_BYTES: usize = 32 << 20;
/// Each repair's index has this much in memory, and the rest on disk.
const INDEX_BYTES: usize = 8 << 20;
const MAX_TOPIC_READERS: usize = 2;
/// The repairs get this long at a time, and then the other tables have their turn.
const WORK_TIME: Duration = Duration::from_millis(50);

enum Transaction {
    None,
    Open,
    /// The receiver hears when the commit has succeeded.
    Committing(oneshot::Receiver<()>),
}

pub struct KafkaSink {
    config: Arc<KafkaSinkConfig>,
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
    tables: HashMap<TableId, Arc<SinkTable>>,
    repairs: Repairs,
    /// The checkpoint of the marker that was committed before this connection.
    marked_checkpoint: Option<u64>,
}

impl KafkaSink {
    pub async fn connect(config: KafkaSinkConfig, context: SinkContext<'_>) -> Result<Self> {
        let config = Arc::new(config);
        let producer = Producer::connect(&config).await?;
        let mut marker_topic_is_new = false;
        if config.is_exactly_once {
            let topics = [config.marker_topic()];
            let existing = admin::create_missing(&config, &topics, &markers::TOPIC_LAYOUT).await?;
            marker_topic_is_new = existing.is_empty();
        }

        let workshop = Workshop {
            config: config.clone(),
            sources: Default::default(),
            folder: context.folder.to_owned(),
            cache: context.cache.to_owned(),
            index_memory: context.budget.part(INDEX_BYTES),
            readers: Arc::new(Semaphore::new(MAX_TOPIC_READERS)),
        };
        Ok(Self {
            registry: config.records.registry.as_ref().map(Registry::new).transpose()?,
            config,
            sender: Sender::new(producer.clone()),
            producer,
            transaction: Transaction::None,
            marker_topic_is_new,
            ready_topics: HashSet::new(),
            destinations: Destinations::default(),
            merged_tables: HashSet::new(),
            reorder_buffers: BTreeMap::new(),
            max_reorder_bytes: context.budget.part(MAX_REORDER_BYTES),
            buffer: RecordBuffer::default(),
            tables: HashMap::new(),
            repairs: Repairs::new(workshop),
            marked_checkpoint: None,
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
        let layout = admin::TopicLayout { partitions: self.config.partitions, settings: &[], min_replicas: None };
        let mut existing = admin::create_missing(&self.config, &unchecked, &layout).await?;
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

    /// The subjects are named after the topic, as Confluent's serializers name them.
    async fn register_schemas(&mut self, encoder: &mut Encoder<'_>) -> Result<()> {
        let (Some(registry), Some(connect)) = (&mut self.registry, &mut encoder.connect) else { return Ok(()) };
        let table = &encoder.batch.schema.id;
        let topic = self.config.records.topic(table);
        let refused = |error: Error| error.of_table(table);
        if connect.has_key() {
            let id = registry.register(format!("{topic}-key"), connect.avro_key_schema()).await.map_err(refused)?;
            connect.set_key_schema_id(id);
        }
        let id = registry.register(format!("{topic}-value"), connect.avro_value_schema()).await.map_err(refused)?;
        connect.set_value_schema_id(id);
        Ok(())
    }

    async fn write_changes(&mut self, batch: &ChangeBatch, origin: &TableId) -> Result<()> {
        let Some(queue) = self.repairs.queue(&batch.schema.id, origin) else {
            return self.send_changes(batch, origin).await;
        };
        let (Some(part), Changes::Logged(changes)) = (queue.part(), &batch.changes) else {
            return self.queue_changes(batch, origin).await;
        };
        let is_inside = |index: usize| part.may_contain(&batch.schema, &batch.rows, changes[index].key_row());
        let inside = batch.filter(is_inside)?;
        let outside = batch.filter(|index| !is_inside(index))?;
        if !outside.is_empty() {
            self.send_changes(&outside, origin).await?;
        }
        if !inside.is_empty() {
            self.queue_changes(&inside, origin).await?;
        }
        Ok(())
    }

    fn source_of(&self, table: &TableId) -> SourceName {
        self.tables.get(table).map(|table| table.source.clone()).unwrap_or_default()
    }

    async fn queue_changes(&mut self, batch: &ChangeBatch, origin: &TableId) -> Result<()> {
        let config = self.config.clone();
        let source = self.source_of(&batch.schema.id);
        let mut encoder = Encoder::new(&config.records, batch, &source, origin);
        self.register_schemas(&mut encoder).await?;

        let mut item = Item::notice(match batch.changes {
            Changes::Read { .. } => Kind::Reads { columns: batch.schema.names().map(str::to_owned).collect() },
            Changes::Logged(_) => Kind::Changes,
        });
        item.records.fill(&encoder);
        self.enqueue(&Stream { table: batch.schema.id.clone(), origin: origin.clone() }, item).await
    }

    async fn enqueue(&mut self, stream: &Stream, item: Item) -> Result<()> {
        match self.repairs.push(stream, item)? {
            Some(outgoing) => self.send_outgoing(&stream.table, outgoing).await,
            None => Ok(()),
        }
    }

    async fn send_outgoing(&mut self, table: &TableId, outgoing: Outgoing) -> Result<()> {
        match outgoing {
            Outgoing::Records(records) => self.send(table, &records).await,
            Outgoing::TruncateRecord { time } => self.send_truncate(table, time).await,
        }
    }

    async fn send_changes(&mut self, batch: &ChangeBatch, origin: &TableId) -> Result<()> {
        let table = &batch.schema.id;
        let config = self.config.clone();
        let source = self.source_of(&batch.schema.id);
        let mut encoder = Encoder::new(&config.records, batch, &source, origin);
        self.register_schemas(&mut encoder).await?;

        if self.merged_tables.contains(table) && matches!(batch.changes, Changes::Logged(_)) {
            return self.buffer_for_reordering(&encoder, origin).await;
        }
        if self.reorder_buffers.contains_key(table) {
            self.send_reordered().await?;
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
            self.send_reordered().await?;
        }
        Ok(())
    }

    async fn send_reordered(&mut self) -> Result<()> {
        for (table, buffer) in std::mem::take(&mut self.reorder_buffers) {
            self.send(&table, &buffer.into_log_order()).await?;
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

#[async_trait]
impl Sink for KafkaSink {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        let marker = if self.marker_topic_is_new { None } else { markers::last(&self.config).await? };
        self.marked_checkpoint = marker.as_ref().map(|marker| marker.checkpoint);
        Ok(marker)
    }

    /// The checkpoint that counts is the one whose transaction was committed, so only repairs are left to finish.
    async fn recover(&mut self, saved: &serde_json::Value) -> Result<()> {
        let state = State::read(saved)?;
        self.repairs.has_unknown_past = state.checkpoint.is_none() || state.checkpoint < self.marked_checkpoint;
        self.repairs.recover(state.origins);
        Ok(())
    }

    async fn start(&mut self, tables: &[SinkTable], _lineage: Uuid) -> Result<()> {
        self.tables = tables.iter().map(|table| (table.schema.id.clone(), Arc::new(table.clone()))).collect();
        self.repairs.start(tables)?;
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
            Event::Changes(batch) => self.write_changes(batch, origin).await,
            notice => self.write_notice(notice, origin).await,
        }
    }

    async fn align(&mut self) -> Result<()> {
        self.send_reordered().await
    }

    fn backlogs(&self) -> Vec<Backlog> {
        self.repairs.backlogs()
    }

    async fn work(&mut self) -> Result<()> {
        let deadline = Instant::now() + WORK_TIME;
        let mut streams = self.repairs.waiting();
        while !streams.is_empty() && Instant::now() < deadline {
            for stream in std::mem::take(&mut streams) {
                if let Some(outgoing) = self.repairs.advance(&stream, &self.destinations)? {
                    self.send_outgoing(&stream.table, outgoing).await?;
                    streams.push(stream);
                }
            }
        }
        Ok(())
    }

    async fn prepare(&mut self, marker: &Marker, _mark_idle: bool) -> Result<Prepared> {
        self.send_reordered().await?;
        let (on_success, committed) = oneshot::channel();
        let mut files = SinkFiles::default();
        let origins = self.repairs.checkpoint(&committed.shared(), &self.destinations, &mut files)?;
        let state = State { checkpoint: Some(marker.checkpoint), destinations: Vec::new(), origins };

        let mut commit = Prepared::delivered().commit;
        if self.config.is_exactly_once {
            // No run can go on from the marker alone while a repair is under way.
            let basis = marker.basis.clone().filter(|_| !state.has_repairs());
            self.send_marker(&Marker { basis, ..marker.clone() }).await?;
            commit = self.prepare_commit(marker.checkpoint);
        }
        self.flush(marker.checkpoint).await?;

        let commit = async move {
            commit.await?;
            let _ = on_success.send(());
            Ok(())
        };
        let is_settled = !state.has_repairs();
        let destinations = self.destinations.section()?;
        let mut state = serde_json::to_value(state)?;
        state["destinations"] = destinations.reference();
        Ok(Prepared {
            state,
            sections: vec![destinations],
            is_settled,
            files,
            rejected: Vec::new(),
            commit: Box::pin(commit),
        })
    }

    fn watch(&self) -> BoxFuture<'static, Error> {
        Box::pin(self.destinations.clone().watch(Arc::downgrade(&self.producer)))
    }
}
