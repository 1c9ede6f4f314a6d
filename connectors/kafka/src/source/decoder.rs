//! Decodes what has arrived, a partition at a time. It may be a round ahead of what the source has emitted.

use std::sync::Arc;
use std::time::Instant;

use pipeline_api::{Change, ChangeBatch, Error, Result, UnreadableRecord, now_micros};
use pipeline_formats::RecordReader;
use rdkafka::consumer::Consumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};

use super::queue::{Entry, Queue};
use super::{KafkaSourceConfig, resume};
use crate::client::QuickConsumer;
use crate::registry::Registry;

/// What one partition gives before the next has its turn, and all of them in a round.
const TURN_BYTES: usize = 512 << 10;
const ROUND_BYTES: usize = 4 << 20;
/// What a record counts for beside its value.
const RECORD_BYTES: usize = 64;

/// How far a partition has been read.
#[derive(Clone, Copy)]
pub struct Progress {
    /// An index of the file's topics.
    pub topic: usize,
    pub partition: i32,
    pub next: i64,
    /// What was committed when the source was opened.
    pub head: i64,
    pub end: i64,
    /// Of its latest record, in microseconds since 1970.
    pub time: i64,
    pub has_backlog: bool,
    pub looked_at: Instant,
}

struct Reader {
    queue: Queue,
    name: String,
    progress: Progress,
}

pub enum Decoded {
    Changes(ChangeBatch),
    UnreadableRecord(Box<UnreadableRecord>),
}

#[derive(Default)]
pub struct Round {
    pub decoded: Vec<Decoded>,
    /// Of each partition, once all of `decoded` has been emitted.
    pub progress: Vec<Progress>,
    bytes: usize,
}

impl Round {
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// More is likely to be waiting.
    pub fn is_full(&self) -> bool {
        self.bytes >= TURN_BYTES
    }
}

pub struct Turns {
    config: Arc<KafkaSourceConfig>,
    readers: Vec<Reader>,
    consumer: Arc<QuickConsumer>,
    /// One for each table.
    records: Vec<RecordReader>,
    registry: Option<Registry>,
    /// For each of the file's topics, its number of partitions if keys must stay in theirs.
    pinned_counts: Vec<Option<i32>>,
    /// The reader whose turn is next.
    turn: usize,
    sequence: u64,
}

impl Turns {
    pub fn new(config: Arc<KafkaSourceConfig>, consumer: Arc<QuickConsumer>, nexts: &resume::Offsets) -> Result<Self> {
        let pinned_counts =
            config.topics.iter().map(|topic| config.is_pinned(topic).then(|| nexts[&topic.name].len() as i32));
        let records = config
            .tables
            .iter()
            .map(|table| RecordReader::new(&table.schema, table.input_format()).keyed_by(&table.key_fields));
        Ok(Self {
            records: records.collect(),
            registry: config.registry.as_ref().map(Registry::new).transpose()?,
            pinned_counts: pinned_counts.collect(),
            config,
            readers: Vec::new(),
            consumer,
            turn: 0,
            sequence: 0,
        })
    }

    pub fn add(&mut self, queue: Queue, name: String, progress: Progress) {
        self.readers.push(Reader { queue, name, progress });
    }

    pub fn clear(&mut self) {
        self.readers.clear();
    }

    /// Ends each partition after its share of `rows` offsets.
    pub fn limit_to(&mut self, rows: usize) {
        let share = rows.div_ceil(self.readers.len().max(1)) as i64;
        for Reader { progress, .. } in &mut self.readers {
            progress.end = progress.end.min(progress.next + share);
        }
    }

    /// `paused` holds indexes of partitions, in the order in which they were added.
    pub fn read_round(&mut self, paused: &[u32]) -> Result<Round> {
        let mut round = Round::default();
        for _ in 0..self.readers.len() {
            let index = self.turn;
            self.turn = (index + 1) % self.readers.len();
            if !paused.contains(&(index as u32)) {
                self.read_turn(index, &mut round)?;
            }
            if self.pinned_counts[self.readers[index].progress.topic].is_some() {
                self.finish_batches(&mut round)?;
            }
            if round.bytes >= ROUND_BYTES {
                break;
            }
        }
        self.finish_batches(&mut round)?;
        Ok(Round { progress: self.readers.iter().map(|reader| reader.progress).collect(), ..round })
    }

    fn finish_batches(&mut self, round: &mut Round) -> Result<()> {
        for records in self.records.iter_mut().filter(|records| !records.is_empty()) {
            round.decoded.push(Decoded::Changes(records.finish()?));
        }
        Ok(())
    }

    fn read_turn(&mut self, index: usize, round: &mut Round) -> Result<()> {
        let Reader { queue, name, progress } = &mut self.readers[index];
        let Progress { topic, partition, next, end, time, has_backlog, looked_at, .. } = progress;
        let transaction = (*topic as u64) << 32 | *partition as u64;
        let pinned_count = self.pinned_counts[*topic];
        let topic = &self.config.topics[*topic];
        let now = now_micros();
        let most_bytes = round.bytes + TURN_BYTES;
        let records = &mut self.records[topic.table];
        let mut registry = self.registry.as_mut().filter(|_| self.config.tables[topic.table].is_avro());
        let lost = |cause: &str| resume::lost(&topic.name, *partition as usize, cause);
        *looked_at = Instant::now();
        while round.bytes < most_bytes && *next < *end {
            let take = |entry: Entry| {
                match entry.event() {
                    None if entry.offset() >= *end => *next = *end,
                    None if entry.offset() < *next => return Err(lost("its offsets have gone back")),
                    None if pinned_count.is_some_and(|count| entry.hashed_partition(count) != *partition) => {
                        return Err(Error::fatal(format!(
                            "the record at offset {} of {name} belongs in another partition by its key, so its window would be counted apart. \
                             Windows are split only over topics that are partitioned by Java's murmur2; a pipeline with `key-column` writes one",
                            entry.offset(),
                        )));
                    }
                    None => {
                        (*next, *has_backlog) = (entry.offset() + 1, true);
                        *time = entry.time().map_or(now, |millis| millis.saturating_mul(1000));
                        self.sequence += 1;
                        let position = entry.offset() as u64;
                        let partition = index as u32;
                        let sequence = self.sequence;
                        let origin =
                            Change { position, transaction, time: *time, sequence, partition, ..Change::default() };
                        if let Err(unreadable) = decode(&entry, origin, records, registry.as_deref_mut())? {
                            round.decoded.push(Decoded::UnreadableRecord(unreadable));
                        }
                        round.bytes += RECORD_BYTES + entry.value().map_or(0, <[u8]>::len);
                    }
                    // A transaction's end and aborted records take offsets too.
                    Some(RDKafkaErrorCode::PartitionEOF) => {
                        (*next, *has_backlog) = (entry.offset().min(*end).max(*next), false)
                    }
                    Some(RDKafkaErrorCode::AutoOffsetReset) => return Err(lost(&format!("it has no offset {next}"))),
                    Some(code) => {
                        let error = KafkaError::MessageConsumption(code);
                        return Err(self.consumer.context().failed(&format!("read {name}"), &error));
                    }
                }
                Ok(())
            };
            if !queue.take(take)? {
                break;
            }
        }
        *has_backlog &= *next < *end;
        Ok(())
    }
}

/// The outer error is the registry's.
fn decode(
    entry: &Entry,
    origin: Change,
    records: &mut RecordReader,
    registry: Option<&mut Registry>,
) -> Result<Result<(), Box<UnreadableRecord>>> {
    records.expect_key(entry.key());
    Ok(match (entry.value(), registry) {
        (Some(value), Some(registry)) => match registry.decode(value)? {
            Ok(envelope) => records.push(&envelope, origin),
            Err(cause) => Err(records.unreadable_binary(value, origin, cause)),
        },
        (Some(value), None) => records.push(value, origin),
        (None, _) => records.push_tombstone(entry.key().unwrap_or_default(), origin),
    })
}
