//! Reads topics, each partition from a queue of its own, so that one can be paused at no cost.
//!
//! **Invariant.** Between two steps, every committed record before a partition's `next` has been emitted or rejected, and
//! none after it.
//!
//! **Crashes.** The checkpoint's offsets are the only ones that count. Those committed to the group are for lag tools.

mod bounds;
mod config;
mod offsets;
mod queue;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use pipeline_api::{
    Change, CopyProgress, Error, Event, Output, Partition, Result, Source, SourceState, Step, TableId, TableSchema,
    Unreadable, now_micros,
};
use pipeline_formats::RecordReader;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{Offset, TopicPartitionList};
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use crate::client::{Context, blocking};
use crate::registry::Registry;
pub use config::KafkaSourceConfig;
use offsets::{Offsets, State};
use queue::{Entry, Queue};

/// What one partition gives before the next has its turn, and all of them in a step.
const TURN_BYTES: usize = 512 << 10;
const STEP_BYTES: usize = 4 << 20;
/// What a record counts for beside its value.
const RECORD_BYTES: usize = 64;
const GROUP_COMMIT_INTERVAL: Duration = Duration::from_secs(1);

struct Reader {
    queue: Queue,
    /// An index of the file's topics.
    topic: usize,
    partition: i32,
    next: i64,
    /// What was committed when the source was opened.
    head: i64,
    end: i64,
    is_paused: bool,
    /// Of its latest record, in microseconds since 1970.
    time: i64,
}

pub struct KafkaSource {
    config: Arc<KafkaSourceConfig>,
    /// Each has the entry of `partitions` at its index.
    readers: Vec<Reader>,
    consumer: Arc<BaseConsumer<Context>>,
    partitions: Vec<Partition>,
    /// One for each table.
    records: Vec<RecordReader>,
    registry: Option<Registry>,
    state: State,
    arrived: Arc<Notify>,
    /// The reader whose turn is next.
    turn: usize,
    sequence: u64,
    discovery: Option<JoinHandle<Result<BTreeMap<String, i32>>>>,
    discovered_at: Instant,
    /// Offsets of the latest checkpoint, and confirmed ones that the group has yet to be told.
    checkpointed: Offsets,
    uncommitted: Option<Offsets>,
    committed_at: Instant,
}

impl KafkaSource {
    fn open(config: Arc<KafkaSourceConfig>, saved: Option<State>) -> Result<Self> {
        let counts = offsets::partition_counts(&offsets::consumer(&config, 1)?)?;
        let all = config.topics.iter().filter_map(|topic| counts.get(&topic.name)).flat_map(|count| 0..*count as usize);
        let consumer =
            Arc::new(offsets::consumer(&config, all.filter(|partition| config.has_partition(*partition)).count())?);
        let (state, heads) = offsets::plan(&config, &consumer, &counts, saved)?;
        let mut source = Self {
            records: config
                .tables
                .iter()
                .map(|table| RecordReader::new(&table.schema, table.format).keyed_by(&table.key_fields))
                .collect(),
            registry: config.registry.as_ref().map(Registry::new).transpose()?,
            config: config.clone(),
            readers: Vec::new(),
            consumer,
            partitions: Vec::new(),
            state,
            arrived: Arc::default(),
            turn: 0,
            sequence: 0,
            discovery: None,
            discovered_at: Instant::now(),
            checkpointed: Offsets::new(),
            uncommitted: None,
            committed_at: Instant::now(),
        };
        for (topic, name) in config.topics.iter().map(|topic| &topic.name).enumerate() {
            for (partition, head) in (0..).zip(&heads[name]) {
                source.add(topic, partition, *head)?;
            }
        }
        Ok(source)
    }

    fn add(&mut self, topic: usize, partition: i32, head: i64) -> Result<()> {
        if !self.config.has_partition(partition as usize) {
            return Ok(());
        }
        let (name, table) = (&self.config.topics[topic].name, self.config.topics[topic].table);
        let offset_in =
            |offsets: &Offsets| offsets.get(name).map(|offsets| offsets.get(partition as usize).copied().unwrap_or(0));
        let (next, end) =
            (offset_in(&self.state.position).unwrap_or(0), offset_in(&self.state.details.ends).unwrap_or(i64::MAX));
        let unready = || Error::transient(format!("partition {partition} of topic {name} cannot be read yet"));
        let queue = Queue::split(&self.consumer, name, partition, &self.arrived).ok_or_else(unready)?;
        let mut assignment = TopicPartitionList::new();
        (assignment
            .add_partition_offset(name, partition, Offset::Offset(next))
            .and_then(|()| self.consumer.incremental_assign(&assignment)))
        .map_err(|error| self.consumer.context().failed(&format!("read topic {name}"), &error))?;
        let (table, name) =
            (self.config.tables[table].schema.id.clone(), format!("topic {name}, partition {partition}"));
        self.partitions.push(Partition {
            table,
            number: partition as u32,
            name,
            has_backlog: next < head.min(end),
            has_ended: next >= end,
            was_passed_over: true,
        });
        self.readers.push(Reader { queue, topic, partition, next, head, end, is_paused: false, time: now_micros() });
        Ok(())
    }

    /// Ends each partition after its share of `rows` offsets.
    fn limit_to(&mut self, rows: usize) {
        let share = rows.div_ceil(self.readers.len().max(1)) as i64;
        self.readers.iter_mut().for_each(|reader| reader.end = reader.end.min(reader.next + share));
    }

    /// Takes one partition's turn, and returns how many bytes it gave.
    fn read(&mut self, index: usize, rejected: &mut Vec<Unreadable>) -> Result<usize> {
        let (Reader { queue, topic, partition, next, end, time, .. }, status) =
            (&mut self.readers[index], &mut self.partitions[index]);
        let (transaction, topic, now) =
            ((*topic as u64) << 32 | *partition as u64, &self.config.topics[*topic], now_micros());
        let (records, mut bytes) = (&mut self.records[topic.table], 0);
        let mut registry = self.registry.as_mut().filter(|_| self.config.tables[topic.table].is_avro);
        let lost = |cause: &str| offsets::lost(&topic.name, *partition as usize, cause);
        let pinned_count = self.config.is_pinned(topic).then(|| self.state.position[&topic.name].len() as i32);
        while bytes < TURN_BYTES && *next < *end {
            let take = |entry: Entry| {
                match entry.event() {
                    None if entry.offset() >= *end => *next = *end,
                    None if entry.offset() < *next => return Err(lost("its offsets have gone back")),
                    None if pinned_count.is_some_and(|count| entry.hashed_partition(count) != *partition) => {
                        return Err(Error::fatal(format!(
                            "the record at offset {} of {} belongs in another partition by its key, so its window would be counted apart. \
                             Windows are split only over topics that are partitioned by Java's murmur2; a pipeline with `key-column` writes one",
                            entry.offset(),
                            status.name
                        )));
                    }
                    None => {
                        (*next, status.has_backlog) = (entry.offset() + 1, true);
                        *time = entry.time().map_or(now, |millis| millis.saturating_mul(1000));
                        self.sequence += 1;
                        let (position, partition, sequence) = (entry.offset() as u64, index as u32, self.sequence);
                        let origin =
                            Change { position, transaction, time: *time, sequence, partition, ..Change::default() };
                        rejected.extend(
                            decode(&entry, origin, records, registry.as_deref_mut())?
                                .err()
                                .map(|unreadable| *unreadable),
                        );
                        bytes += RECORD_BYTES + entry.value().map_or(0, <[u8]>::len);
                    }
                    // A transaction's end and aborted records take offsets too.
                    Some(RDKafkaErrorCode::PartitionEOF) => {
                        (*next, status.has_backlog) = (entry.offset().min(*end).max(*next), false)
                    }
                    Some(RDKafkaErrorCode::AutoOffsetReset) => return Err(lost(&format!("it has no offset {next}"))),
                    Some(code) => {
                        let error = KafkaError::MessageConsumption(code);
                        return Err(self.consumer.context().failed(&format!("read {}", status.name), &error));
                    }
                }
                Ok(())
            };
            if !queue.take(take)? {
                break;
            }
        }
        (status.has_ended, status.was_passed_over) = (*next >= *end, false);
        status.has_backlog &= !status.has_ended;
        Ok(bytes)
    }

    async fn read_turns(&mut self, output: &mut dyn Output) -> Result<usize> {
        let (mut bytes, mut rejected) = (0, Vec::new());
        self.partitions.iter_mut().for_each(|partition| partition.was_passed_over = true);
        for _ in 0..self.readers.len() {
            let index = self.turn;
            self.turn = (index + 1) % self.readers.len();
            bytes += if self.readers[index].is_paused { 0 } else { self.read(index, &mut rejected)? };
            if self.config.is_pinned(&self.config.topics[self.readers[index].topic]) {
                self.emit(&mut rejected, output).await?;
            }
            if bytes >= STEP_BYTES {
                break;
            }
        }
        self.emit(&mut rejected, output).await.map(|()| bytes)
    }

    async fn emit(&mut self, rejected: &mut Vec<Unreadable>, output: &mut dyn Output) -> Result<()> {
        for record in rejected.drain(..) {
            output.reject(record).await?;
        }
        for records in self.records.iter_mut().filter(|records| !records.is_empty()) {
            output.emit(Event::Changes(records.finish()?)).await?;
        }
        Ok(())
    }

    /// A shard with no partition idles, unless the source is bounded.
    fn is_finished(&self) -> bool {
        self.config.end.is_some() && self.partitions.iter().all(|partition| partition.has_ended)
    }

    /// What is not a partition's own, such as the loss of a broker, comes through the consumer's queue.
    fn check_consumer(&self) -> Result<()> {
        match self.consumer.poll(Duration::ZERO) {
            None | Some(Err(KafkaError::PartitionEOF(_))) => Ok(()),
            Some(Ok(_)) => Err(Error::transient("a record came from Kafka outside its partition's queue")),
            Some(Err(error)) => Err(self.consumer.context().failed("read", &error)),
        }
    }

    async fn discover(&mut self) -> Result<()> {
        if let Some(discovery) = self.discovery.take_if(|discovery| discovery.is_finished()) {
            let counts = discovery.await.map_err(|cause| Error::fatal(cause.to_string()))??;
            for (index, topic) in self.config.clone().topics.iter().enumerate() {
                let (name, nexts) = (&topic.name, self.state.position.entry(topic.name.clone()).or_default());
                let (known, count) = (nexts.len() as i32, counts.get(name).copied().unwrap_or(0));
                if count > known && self.config.is_pinned(topic) {
                    return Err(offsets::repartitioned(name, count, known));
                }
                nexts.resize(count.max(known) as usize, 0);
                for partition in known..count {
                    tracing::info!("topic {name} has the new partition {partition}");
                    self.add(index, partition, 1)?;
                }
            }
        }
        if self.discovery.is_none() && self.discovered_at.elapsed() >= self.config.discovery_interval {
            let consumer = self.consumer.clone();
            self.discovered_at = Instant::now();
            self.discovery = Some(tokio::task::spawn_blocking(move || {
                let metadata = consumer.fetch_metadata(None, crate::client::REQUEST_TIMEOUT);
                let metadata = metadata.map_err(|error| consumer.context().failed("list topics", &error))?;
                Ok(crate::client::partition_counts(&metadata))
            }));
        }
        Ok(())
    }

    /// A failure costs nothing but what lag tools show.
    fn commit_to_group(&mut self, mode: CommitMode) {
        let Some(offsets) = self.uncommitted.take().filter(|_| !self.readers.is_empty()) else { return };
        let mut list = TopicPartitionList::new();
        let mut nexts = self
            .config
            .topics
            .iter()
            .flat_map(|topic| (0..).zip(&offsets[&topic.name]).map(|(partition, next)| (&topic.name, partition, *next)))
            .filter(|(_, partition, _)| self.config.has_partition(*partition as usize));
        let listed = nexts
            .try_for_each(|(topic, partition, next)| list.add_partition_offset(topic, partition, Offset::Offset(next)));
        if let Err(error) = listed.and_then(|()| self.consumer.commit(&list, mode)) {
            tracing::warn!("cannot commit offsets to `properties.group.id`: {error}");
        }
        self.committed_at = Instant::now();
    }
}

/// The outer error is the registry's.
fn decode(
    entry: &Entry,
    origin: Change,
    records: &mut RecordReader,
    registry: Option<&mut Registry>,
) -> Result<Result<(), Box<Unreadable>>> {
    records.expect_key(entry.key());
    Ok(match (entry.value(), registry) {
        (Some(value), Some(registry)) => match registry.decode(value)? {
            Ok(envelope) => records.push(&envelope, origin),
            Err(cause) => Err(records.refuse(value, origin, cause)),
        },
        (Some(value), None) => records.push(value, origin),
        (None, _) => records.push_tombstone(entry.key().unwrap_or_default(), origin),
    })
}

#[async_trait]
impl Source for KafkaSource {
    fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.config.tables.iter().map(|table| table.schema.clone()).collect()
    }

    async fn step(&mut self, output: &mut dyn Output, deadline: Instant) -> Result<Step> {
        self.check_consumer()?;
        self.discover().await?;
        if self.committed_at.elapsed() >= GROUP_COMMIT_INTERVAL {
            self.commit_to_group(CommitMode::Async);
        }
        if self.read_turns(output).await? == 0 && !self.is_finished() {
            let _ = tokio::time::timeout_at(deadline.into(), self.arrived.notified()).await;
            self.read_turns(output).await?;
        }
        let readers = || self.readers.iter().zip(&self.partitions);
        let oldest = readers().filter(|(_, status)| status.has_backlog).map(|(reader, _)| reader.time).min();
        Ok(Step {
            offset: self.readers.iter().map(|reader| reader.next as u64).sum(),
            lag: Duration::from_micros(oldest.map_or(0, |oldest| now_micros().saturating_sub(oldest).max(0) as u64)),
            caught_up: readers().all(|(reader, status)| reader.next >= reader.head || !status.has_backlog),
            finished: self.is_finished(),
            ..Step::default()
        })
    }

    fn checkpoint(&mut self) -> Result<SourceState> {
        for Reader { topic, partition, next, .. } in &self.readers {
            let nexts = self.state.position.get_mut(&self.config.topics[*topic].name);
            nexts.and_then(|nexts| nexts.get_mut(*partition as usize)).into_iter().for_each(|stored| *stored = *next);
        }
        self.checkpointed.clone_from(&self.state.position);
        self.state.store()
    }

    fn confirm(&mut self) -> Result<()> {
        self.uncommitted = self.config.group.as_ref().map(|_| self.checkpointed.clone());
        Ok(())
    }

    fn copy_again(&mut self, _: &TableId) -> Result<()> {
        Ok(())
    }

    fn copies(&self) -> Vec<CopyProgress> {
        Vec::new()
    }

    fn partitions(&self) -> &[Partition] {
        &self.partitions
    }

    fn pause(&mut self, partitions: &[u32]) {
        (0..).zip(&mut self.readers).for_each(|(index, reader)| reader.is_paused = partitions.contains(&index));
    }

    async fn close(mut self: Box<Self>) -> Result<()> {
        blocking(move || {
            self.commit_to_group(CommitMode::Sync);
            Ok(())
        })
        .await
    }
}
