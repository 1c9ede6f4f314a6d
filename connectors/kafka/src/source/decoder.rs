//! Decodes what has arrived, in rounds that take some records from each partition in turn.
//!
//! **Invariant.** Every committed record before a partition's `next` is in a round that has been returned. The decoder
//! may be one round ahead of what the source has emitted.
//!
//! **Crashes.** Nothing here is stored. After an error the decoder must be dropped, since its round is lost.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Instant;

use pipeline_api::{Change, ChangeBatch, Code, Error, Result, TableSchema, UnreadableRecord, now_micros};
use pipeline_formats::{Record, RecordReader, Rejection, WriterSchema};
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use super::config::KafkaSourceConfig;
use super::errors;
use super::queue::{Entry, Queue};
use super::topics::Topic;
use crate::client::QuickConsumer;
use pipeline_registry::Registry;

/// How much one partition gives before the next is read.
const PARTITION_BYTES: usize = 512 << 10;
/// How much all partitions give in one round.
const ROUND_BYTES: usize = 4 << 20;
/// What a record counts for beside its value.
const RECORD_BYTES: usize = 64;
/// [`Change::transaction`] has the partition's number in this many low bits, and the topic's index above them.
const PARTITION_BITS: u32 = 32;

/// How far a partition has been read.
#[derive(Clone, Copy)]
pub struct Progress {
    /// The index of its topic in [`KafkaSourceConfig::topics`].
    pub topic: usize,
    /// It counts as a [`pipeline_api::Partition`] of each of its topic's tables. This is the index of the first of those.
    pub first_partition: usize,
    pub table_count: usize,
    pub partition: i32,
    /// The offset that is due next.
    pub next: i64,
    /// The offset up to which the partition was committed when the source was opened.
    pub head: i64,
    /// The offset before which reading stops.
    pub end: i64,
    /// The time of its latest record, in microseconds since 1970.
    pub time: i64,
    pub has_backlog: bool,
    pub looked_at: Instant,
}

impl Progress {
    pub fn has_ended(&self) -> bool {
        self.next >= self.end
    }

    pub fn partitions(&self) -> Range<usize> {
        self.first_partition..self.first_partition + self.table_count
    }
}

pub struct PartitionReader {
    pub queue: Queue,
    /// How messages name the partition.
    pub name: String,
    pub topic: Topic,
    /// The number of its topic's partitions, if keys must stay in theirs.
    pub fixed_count: Option<i32>,
    pub progress: Progress,
}

pub enum Decoded {
    Changes(ChangeBatch),
    Unreadable(Box<UnreadableRecord>),
}

#[derive(Default)]
pub struct Round {
    pub decoded: Vec<Decoded>,
    /// Where each partition stands once all of `decoded` has been emitted.
    pub progress: Vec<Progress>,
    /// The next record needs its table to have these columns, so the round has ended before it.
    pub new_schema: Option<Arc<TableSchema>>,
    /// The topics whose change records have first named a table, each with that table.
    pub new_origins: Vec<(String, String)>,
    bytes: usize,
}

impl Round {
    pub fn is_empty(&self) -> bool {
        self.bytes == 0 && self.new_schema.is_none()
    }

    /// Whether more records are likely to be waiting.
    pub fn is_full(&self) -> bool {
        self.bytes >= PARTITION_BYTES
    }
}

pub struct Decoder {
    partitions: Vec<PartitionReader>,
    consumer: Arc<QuickConsumer>,
    /// There is one for each of the file's tables.
    tables: Vec<RecordReader>,
    registry: Option<Registry>,
    /// See [`super::state::Details::origins`].
    origins: BTreeMap<String, String>,
    /// The index of the partition that is read next.
    next_partition: usize,
    /// The latest [`Change::sequence`].
    sequence: u64,
}

impl Decoder {
    pub fn new(
        config: &KafkaSourceConfig,
        consumer: Arc<QuickConsumer>,
        origins: BTreeMap<String, String>,
    ) -> Result<Self> {
        let tables = config.current_tables().map(|table| RecordReader::new(&table)).collect();
        let registry = config.registry.as_ref().map(Registry::new).transpose()?;
        Ok(Self { partitions: Vec::new(), consumer, tables, registry, origins, next_partition: 0, sequence: 0 })
    }

    pub fn add_partition(&mut self, reader: PartitionReader) {
        self.partitions.push(reader);
    }

    pub fn close_queues(&mut self) {
        self.partitions.clear();
    }

    /// Ends each partition after its share of `rows` offsets.
    pub fn limit_to(&mut self, rows: usize) {
        let share = rows.div_ceil(self.partitions.len().max(1)) as i64;
        for PartitionReader { progress, .. } in &mut self.partitions {
            progress.end = progress.end.min(progress.next + share);
        }
    }

    /// `paused` holds [`Change::partition`]s. A partition is read unless it is paused for each of its tables.
    pub fn read_round(&mut self, paused: &[u32]) -> Result<Round> {
        let mut round = Round::default();
        for _ in 0..self.partitions.len() {
            let index = self.next_partition;
            self.next_partition = (index + 1) % self.partitions.len();
            if !self.partitions[index].progress.partitions().all(|partition| paused.contains(&(partition as u32))) {
                self.read_partition(index, &mut round)?;
            }
            // Where keys must stay in their partitions, a batch holds the records of one partition alone.
            if self.partitions[index].fixed_count.is_some() {
                self.finish_batches(&mut round)?;
            }
            if round.bytes >= ROUND_BYTES || round.new_schema.is_some() {
                break;
            }
        }

        self.finish_batches(&mut round)?;
        if let Some(schema) = &round.new_schema {
            for records in self.tables.iter_mut().filter(|records| *records.table().id() == schema.id) {
                let mut table = records.table().clone();
                table.schema = schema.clone();
                *records = RecordReader::new(&table);
            }
        }
        round.progress = self.partitions.iter().map(|reader| reader.progress).collect();
        if !round.is_empty() {
            tracing::trace!("decoded a round of {} bytes", round.bytes);
        }
        Ok(round)
    }

    fn finish_batches(&mut self, round: &mut Round) -> Result<()> {
        for records in self.tables.iter_mut().filter(|records| !records.is_empty()) {
            round.decoded.push(Decoded::Changes(records.finish()?));
        }
        Ok(())
    }

    fn read_partition(&mut self, index: usize, round: &mut Round) -> Result<()> {
        let PartitionReader { queue, name, topic, fixed_count, progress } = &mut self.partitions[index];
        let byte_limit = round.bytes + PARTITION_BYTES;
        progress.looked_at = Instant::now();

        let mut handler = EntryHandler {
            name,
            topic,
            fixed_count: *fixed_count,
            now: now_micros(),
            consumer: &self.consumer,
            registry: self.registry.as_mut(),
            tables: &mut self.tables,
            origin: self.origins.get(&topic.name).cloned(),
            sequence: &mut self.sequence,
            progress,
            round,
        };
        while handler.round.bytes < byte_limit && !handler.progress.has_ended() {
            if queue.take(|entry| handler.handle(&entry))?.is_break() {
                break;
            }
        }
        self.origins.extend(handler.origin.map(|origin| (topic.name.clone(), origin)));

        if progress.has_ended() {
            progress.has_backlog = false;
        }
        Ok(())
    }
}

/// Adds the entries of one partition's queue to a round.
struct EntryHandler<'a> {
    name: &'a str,
    topic: &'a Topic,
    fixed_count: Option<i32>,
    /// The time of a record that has no timestamp.
    now: i64,
    consumer: &'a QuickConsumer,
    registry: Option<&'a mut Registry>,
    tables: &'a mut [RecordReader],
    /// The table that the topic's change records have named.
    origin: Option<String>,
    sequence: &'a mut u64,
    progress: &'a mut Progress,
    round: &'a mut Round,
}

impl EntryHandler<'_> {
    #[inline]
    fn handle(&mut self, entry: &Entry) -> Result<ControlFlow<()>> {
        match entry.event() {
            None => self.add_record(entry),
            Some(RDKafkaErrorCode::PartitionEOF) => {
                // A transaction's end and aborted records take offsets too.
                self.progress.next = entry.offset().min(self.progress.end).max(self.progress.next);
                self.progress.has_backlog = false;
                Ok(ControlFlow::Continue(()))
            }
            Some(RDKafkaErrorCode::AutoOffsetReset) => {
                Err(self.records_lost(&format!("it has no offset {}", self.progress.next)))
            }
            Some(code) => {
                let error = KafkaError::MessageConsumption(code);
                Err(self.consumer.context().failed(&format!("read {}", self.name), &error))
            }
        }
    }

    #[inline]
    fn add_record(&mut self, entry: &Entry) -> Result<ControlFlow<()>> {
        let offset = entry.offset();
        if offset >= self.progress.end {
            self.progress.next = self.progress.end;
            return Ok(ControlFlow::Continue(()));
        }
        if offset < self.progress.next {
            return Err(self.records_lost("its offsets have gone back"));
        }
        if self.fixed_count.is_some_and(|count| entry.hashed_partition(count) != self.progress.partition) {
            return Err(self.wrong_partition(offset));
        }

        self.progress.has_backlog = true;
        self.progress.time = entry.time().map_or(self.now, |millis| millis.saturating_mul(1000));
        *self.sequence += 1;
        if self.add_to_tables(entry)?.is_break() {
            return Ok(ControlFlow::Break(()));
        }
        self.progress.next = offset + 1;
        self.round.bytes += RECORD_BYTES + entry.value().map_or(0, <[u8]>::len);
        Ok(ControlFlow::Continue(()))
    }

    /// Adds the record to all of its topic's tables, or to none if one of them needs other columns first.
    #[inline]
    fn add_to_tables(&mut self, entry: &Entry) -> Result<ControlFlow<()>> {
        if let [table] = self.topic.tables[..] {
            return self.decode(entry, table, self.progress.first_partition);
        }
        let lengths: Vec<usize> = self.topic.tables.iter().map(|&table| self.tables[table].len()).collect();
        let decoded = self.round.decoded.len();
        for (&table, partition) in self.topic.tables.iter().zip(self.progress.partitions()) {
            if self.decode(entry, table, partition)?.is_break() {
                self.topic.tables.iter().zip(lengths).for_each(|(&table, length)| self.tables[table].truncate(length));
                self.round.decoded.truncate(decoded);
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// A record that cannot be read joins the round as such. It breaks if the table needs other columns first.
    #[inline]
    fn decode(&mut self, entry: &Entry, table: usize, partition: usize) -> Result<ControlFlow<()>> {
        let records = &mut self.tables[table];
        let (value, key) = (entry.value(), entry.key());
        let mut value_schema = None;
        let mut key_schema = None;
        if let Some(registry) = &mut self.registry {
            if let Some(value) = value.filter(|_| records.table().needs_registry()) {
                value_schema = Some(registry.schema_of(value)?);
            }
            let has_schema = |key: &&[u8]| {
                records.table().reads_key_schema(value.is_none()) && WriterSchema::split_frame(key).is_some()
            };
            if let Some(key) = key.filter(has_schema) {
                key_schema = Some(registry.schema_of(key)?);
            }
        }

        let record = Record {
            value,
            key,
            value_schema: value_schema.as_ref().and_then(|found| found.as_ref().ok()),
            key_schema: key_schema.as_ref().and_then(|found| found.as_ref().ok()),
            topic: &self.topic.name,
            partition: self.progress.partition,
            timestamp: entry.time(),
            headers: Some(&|name| entry.header(name)),
            origin: self.origin.as_deref(),
            change: Change {
                position: entry.offset() as u64,
                transaction: ((self.progress.topic as u64) << PARTITION_BITS) | self.progress.partition as u64,
                time: self.progress.time,
                sequence: *self.sequence,
                partition: partition as u32,
                ..Change::default()
            },
        };
        let outcome = match value_schema.iter().chain(&key_schema).find_map(|found| found.as_ref().err()) {
            Some(cause) => Err(Rejection::Unreadable(records.unreadable(&record, cause))),
            None => records.push(&record),
        };
        match outcome {
            Ok(()) => {}
            Err(Rejection::Unreadable(unreadable)) => self.round.decoded.push(Decoded::Unreadable(unreadable)),
            Err(Rejection::Schema(schema)) => {
                self.round.new_schema = Some(schema);
                return Ok(ControlFlow::Break(()));
            }
            Err(Rejection::Origin(name)) => {
                self.learn_origin(name)?;
                return self.decode(entry, table, partition);
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn learn_origin(&mut self, name: String) -> Result<()> {
        if let Some(first) = &self.origin {
            return Err(pipeline_formats::second_origin(&format!("topic {}", self.topic.name), first, &name));
        }
        self.round.new_origins.push((self.topic.name.clone(), name.clone()));
        self.origin = Some(name);
        Ok(())
    }

    fn records_lost(&self, cause: &str) -> Error {
        errors::records_lost(&self.topic.name, self.progress.partition as usize, cause)
    }

    fn wrong_partition(&self, offset: i64) -> Error {
        let message = format!(
            "the record at offset {offset} of {} belongs in another partition by its key, so its window would be counted apart. \
             Windows are split only over topics that are partitioned by Java's murmur2; a pipeline with `key-column` writes one",
            self.name,
        );
        Error::new(Code::UnsupportedTable, message).of_table(self.tables[self.topic.tables[0]].table().id())
    }
}

/// Says for people which record a change was decoded from.
pub fn locate(config: &KafkaSourceConfig, change: &Change) -> String {
    let topic = config.topics.name((change.transaction >> PARTITION_BITS) as usize);
    let partition = change.transaction as u32;
    format!("topic {topic}, partition {partition}, offset {}", change.position)
}
