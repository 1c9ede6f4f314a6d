//! Decodes what has arrived, in rounds that take some records from each partition in turn.
//!
//! **Invariant.** Every committed record before a partition's `next` is in a round that has been returned. The decoder
//! may be one round ahead of what the source has emitted.
//!
//! **Crashes.** Nothing here is stored. After an error the decoder must be dropped, since records have been lost from
//! its queues.

use std::sync::Arc;
use std::time::Instant;

use pipeline_api::{Change, ChangeBatch, Code, Error, Result, TableId, UnreadableRecord, now_micros};
use pipeline_formats::RecordReader;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use super::config::KafkaSourceConfig;
use super::errors;
use super::queue::{Entry, Queue};
use super::state::Offsets;
use crate::client::QuickConsumer;
use crate::registry::Registry;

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
}

pub struct PartitionReader {
    pub queue: Queue,
    /// How messages name the partition.
    pub name: String,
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
    bytes: usize,
}

impl Round {
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Whether more records are likely to be waiting.
    pub fn is_full(&self) -> bool {
        self.bytes >= PARTITION_BYTES
    }
}

pub struct Decoder {
    config: Arc<KafkaSourceConfig>,
    partitions: Vec<PartitionReader>,
    consumer: Arc<QuickConsumer>,
    /// There is one for each of the file's tables.
    tables: Vec<RecordReader>,
    registry: Option<Registry>,
    /// For each of the file's topics, its number of partitions if keys must stay in theirs.
    fixed_counts: Vec<Option<i32>>,
    /// The index of the partition that is read next.
    next_partition: usize,
    /// The latest [`Change::sequence`].
    sequence: u64,
}

impl Decoder {
    /// `position` must have every topic of the file.
    pub fn new(config: Arc<KafkaSourceConfig>, consumer: Arc<QuickConsumer>, position: &Offsets) -> Result<Self> {
        let mut tables = Vec::new();
        for table in &config.tables {
            tables.push(RecordReader::new(&table.schema, table.input_format()).keyed_by(&table.key_fields));
        }
        let mut fixed_counts = Vec::new();
        for topic in &config.topics {
            let count = position[&topic.name].len() as i32;
            fixed_counts.push(config.needs_fixed_partitions(topic).then_some(count));
        }

        let registry = config.registry.as_ref().map(Registry::new).transpose()?;
        let partitions = Vec::new();
        Ok(Self { config, partitions, consumer, tables, registry, fixed_counts, next_partition: 0, sequence: 0 })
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

    /// `paused` holds indexes of partitions, which count in the order in which those were added.
    pub fn read_round(&mut self, paused: &[u32]) -> Result<Round> {
        let mut round = Round::default();
        for _ in 0..self.partitions.len() {
            let index = self.next_partition;
            self.next_partition = (index + 1) % self.partitions.len();
            if !paused.contains(&(index as u32)) {
                self.read_partition(index, &mut round)?;
            }
            // Where keys must stay in their partitions, a batch holds the records of one partition alone.
            if self.fixed_counts[self.partitions[index].progress.topic].is_some() {
                self.finish_batches(&mut round)?;
            }
            if round.bytes >= ROUND_BYTES {
                break;
            }
        }

        self.finish_batches(&mut round)?;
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
        let PartitionReader { queue, name, progress } = &mut self.partitions[index];
        let topic = &self.config.topics[progress.topic];
        let table = self.config.table_of(topic);
        let byte_limit = round.bytes + PARTITION_BYTES;
        progress.looked_at = Instant::now();

        let mut handler = EntryHandler {
            name,
            topic: &topic.name,
            table: table.id(),
            index: index as u32,
            fixed_count: self.fixed_counts[progress.topic],
            now: now_micros(),
            consumer: &self.consumer,
            registry: if table.is_avro() { self.registry.as_mut() } else { None },
            records: &mut self.tables[topic.table],
            sequence: &mut self.sequence,
            progress,
            round,
        };
        while handler.round.bytes < byte_limit && !handler.progress.has_ended() {
            let had_entries = queue.take(|entry| handler.handle(&entry))?;
            if !had_entries {
                break;
            }
        }

        if progress.has_ended() {
            progress.has_backlog = false;
        }
        Ok(())
    }
}

/// Adds the entries of one partition's queue to a round.
struct EntryHandler<'a> {
    name: &'a str,
    topic: &'a str,
    table: &'a TableId,
    /// The partition's index among all that the source reads.
    index: u32,
    fixed_count: Option<i32>,
    /// The time of a record that has no timestamp.
    now: i64,
    consumer: &'a QuickConsumer,
    /// It is absent unless the records are Avro.
    registry: Option<&'a mut Registry>,
    records: &'a mut RecordReader,
    sequence: &'a mut u64,
    progress: &'a mut Progress,
    round: &'a mut Round,
}

impl EntryHandler<'_> {
    #[inline]
    fn handle(&mut self, entry: &Entry) -> Result<()> {
        match entry.event() {
            None => self.add_record(entry),
            Some(RDKafkaErrorCode::PartitionEOF) => {
                // A transaction's end and aborted records take offsets too.
                self.progress.next = entry.offset().min(self.progress.end).max(self.progress.next);
                self.progress.has_backlog = false;
                Ok(())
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
    fn add_record(&mut self, entry: &Entry) -> Result<()> {
        let offset = entry.offset();
        if offset >= self.progress.end {
            self.progress.next = self.progress.end;
            return Ok(());
        }
        if offset < self.progress.next {
            return Err(self.records_lost("its offsets have gone back"));
        }
        if self.fixed_count.is_some_and(|count| entry.hashed_partition(count) != self.progress.partition) {
            return Err(self.wrong_partition(offset));
        }

        self.progress.next = offset + 1;
        self.progress.has_backlog = true;
        self.progress.time = entry.time().map_or(self.now, |millis| millis.saturating_mul(1000));
        *self.sequence += 1;
        self.round.bytes += RECORD_BYTES + entry.value().map_or(0, <[u8]>::len);

        let metadata = Change {
            position: offset as u64,
            transaction: ((self.progress.topic as u64) << PARTITION_BITS) | self.progress.partition as u64,
            time: self.progress.time,
            sequence: *self.sequence,
            partition: self.index,
            ..Change::default()
        };
        self.decode(entry, metadata)
    }

    /// A record that cannot be read joins the round as such. Only a failure of the registry is an error.
    #[inline]
    fn decode(&mut self, entry: &Entry, metadata: Change) -> Result<()> {
        self.records.expect_key(entry.key());
        let outcome = match (entry.value(), &mut self.registry) {
            (Some(avro), Some(registry)) => match registry.decode(avro)? {
                Ok(json) => self.records.push(&json, metadata),
                Err(cause) => Err(self.records.unreadable_binary(avro, metadata, cause)),
            },
            (Some(json), None) => self.records.push(json, metadata),
            (None, _) => self.records.push_tombstone(entry.key().unwrap_or_default(), metadata),
        };
        if let Err(unreadable) = outcome {
            self.round.decoded.push(Decoded::Unreadable(unreadable));
        }
        Ok(())
    }

    fn records_lost(&self, cause: &str) -> Error {
        errors::records_lost(self.topic, self.progress.partition as usize, cause)
    }

    fn wrong_partition(&self, offset: i64) -> Error {
        let message = format!(
            "the record at offset {offset} of {} belongs in another partition by its key, so its window would be counted apart. \
             Windows are split only over topics that are partitioned by Java's murmur2; a pipeline with `key-column` writes one",
            self.name,
        );
        Error::new(Code::UnsupportedTable, message).of_table(self.table)
    }
}

/// Says for people which record a change was decoded from.
pub fn locate(config: &KafkaSourceConfig, change: &Change) -> String {
    let topic = config.topics.get((change.transaction >> PARTITION_BITS) as usize).map_or("", |topic| &topic.name);
    let partition = change.transaction as u32;
    format!("topic {topic}, partition {partition}, offset {}", change.position)
}
