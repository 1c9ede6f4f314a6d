//! The open source. It reads each partition from a queue of its own, so that one can be paused at no cost.
//!
//! **Invariant.** Between two steps, every committed record before a partition's `next` in `emitted` has been emitted or
//! rejected, and none after it. A round that was read ahead counts for nothing until it has been emitted.
//!
//! **Crashes.** The checkpoint's offsets are the only ones that count. Those committed to the group are for lag tools.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use pipeline_api::{
    Code, Error, Event, Output, Partition, Result, Source, SourceState, Step, TableSchema, lock, now_micros,
};
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::{Offset, TopicPartitionList};
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::config::KafkaSourceConfig;
use super::decoder::{Decoded, Decoder, PartitionReader, Progress, Round};
use super::group::GroupOffsets;
use super::periodic::Periodic;
use super::queue::Queue;
use super::resume::{self, Start};
use super::state::{State, offset_of};
use super::topics::Topic;
use super::{consumer, errors, sample};
use crate::client::identity::{self, TopicIdentities};
use crate::client::{PartitionCounts, QuickConsumer, REQUEST_TIMEOUT, blocking, join, list_topics};

pub struct KafkaSource {
    config: Arc<KafkaSourceConfig>,
    decoder: Arc<Mutex<Decoder>>,
    /// With a backlog, another thread decodes the next round while the engine works on the last.
    read_ahead: Option<JoinHandle<Result<Round>>>,
    consumer: Arc<QuickConsumer>,
    partitions: Vec<Partition>,
    /// How far each partition of each topic has been emitted.
    emitted: Vec<Progress>,
    paused: Vec<u32>,
    /// The topics that are being read, by their indexes.
    topics: BTreeMap<usize, Topic>,
    /// The tables with the columns that the emitted records have. The decoder may be ahead of them.
    tables: Vec<Arc<TableSchema>>,
    /// A table has got other columns since the last step.
    needs_replan: bool,
    state: State,
    /// It is notified when a partition's queue stops being empty.
    arrived: Arc<Notify>,
    discovery: Periodic<PartitionCounts>,
    /// It ends with an error when a topic has been replaced.
    identity_check: Periodic<()>,
    group: GroupOffsets,
}

impl KafkaSource {
    /// It blocks.
    pub fn open(config: Arc<KafkaSourceConfig>, saved: Option<State>) -> Result<Self> {
        // A consumer's buffers are sized when it is made, so another one must count the partitions first.
        let counts = consumer::for_requests(&config)?.reach_brokers()?;
        sample::find_schemas(&config, &counts, saved.as_ref())?;
        let topics = config.topics.discover(&counts);
        let consumer = Arc::new(consumer::for_partitions(&config, own_partition_count(&config, &topics, &counts))?);
        let Start { state, heads } = resume::find_start(&config, &consumer, &counts, saved)?;
        let decoder = Decoder::new(&config, consumer.clone(), state.details.origins.clone())?;

        let mut source = Self {
            config: config.clone(),
            decoder: Arc::new(Mutex::new(decoder)),
            read_ahead: None,
            consumer,
            partitions: Vec::new(),
            emitted: Vec::new(),
            paused: Vec::new(),
            topics: topics.iter().cloned().collect(),
            tables: config.current_tables().map(|table| table.schema).collect(),
            needs_replan: false,
            state,
            arrived: Arc::default(),
            discovery: Periodic::new(config.discovery_interval),
            identity_check: Periodic::new(identity::CHECK_INTERVAL),
            group: GroupOffsets::new(),
        };
        for (index, topic) in &topics {
            for (partition, head) in (0..).zip(&heads[&topic.name]) {
                source.add_partition(*index, partition, *head)?;
            }
        }
        Ok(source)
    }

    /// Ends each partition after its share of `rows` offsets.
    pub fn limit_to(&mut self, rows: usize) {
        lock(&self.decoder).limit_to(rows);
    }

    /// Starts to read a partition, unless another shard has it.
    fn add_partition(&mut self, topic_index: usize, partition: i32, head: i64) -> Result<()> {
        if !self.config.has_partition(partition as usize) {
            return Ok(());
        }
        let topic = self.topics[&topic_index].clone();
        let offsets = self.state.position.get(&topic.name).map_or(&[][..], Vec::as_slice);
        let next = offset_of(offsets, partition as usize);
        let fixed_count = self.config.windowed_table(&topic).map(|_| offsets.len() as i32);
        let end = self.state.details.ends.get(&topic.name).map_or(i64::MAX, |ends| offset_of(ends, partition as usize));
        let queue = self.open_queue(&topic.name, partition, next)?;

        let name = format!("topic {}, partition {partition}", topic.name);
        let progress = Progress {
            topic: topic_index,
            first_partition: self.partitions.len(),
            table_count: topic.tables.len(),
            partition,
            next,
            head,
            end,
            time: now_micros(),
            has_backlog: next < head.min(end),
            looked_at: Instant::now(),
        };
        self.emitted.push(progress);
        self.partitions.extend(topic.tables.iter().map(|&table| Partition {
            table: self.tables[table].id.clone(),
            number: partition as u32,
            name: name.clone(),
            has_backlog: progress.has_backlog,
            has_ended: progress.has_ended(),
            looked_at: Some(progress.looked_at),
        }));
        lock(&self.decoder).add_partition(PartitionReader { queue, name, topic, fixed_count, progress });
        Ok(())
    }

    /// The queue is split off before the partition is assigned, so that no record goes to the consumer's own queue.
    fn open_queue(&self, topic: &str, partition: i32, offset: i64) -> Result<Queue> {
        let Some(queue) = Queue::split(&self.consumer, topic, partition, &self.arrived) else {
            return Err(Error::new(Code::Busy, format!("partition {partition} of topic {topic} cannot be read yet")));
        };
        tracing::debug!("reading topic {topic}, partition {partition} from offset {offset}");
        assign(&self.consumer, topic, partition, offset)
            .map_err(|error| self.consumer.context().failed(&format!("read topic {topic}"), &error))?;
        Ok(queue)
    }

    /// Emits the next round, and returns whether it had any record.
    async fn emit_round(&mut self, output: &mut dyn Output) -> Result<bool> {
        let round = match self.read_ahead.take() {
            Some(task) => join(task).await?,
            None => lock(&self.decoder).read_round(&self.paused)?,
        };
        if round.is_full() {
            let decoder = self.decoder.clone();
            let paused = self.paused.clone();
            self.read_ahead = Some(tokio::task::spawn_blocking(move || lock(&decoder).read_round(&paused)));
        }

        let has_records = !round.is_empty();
        for decoded in round.decoded {
            match decoded {
                Decoded::Changes(batch) => output.emit(Event::Changes(batch)).await?,
                Decoded::Unreadable(record) => output.reject(*record).await?,
            }
        }

        // A partition that was added after the round was read has no part in it.
        for (index, progress) in round.progress.into_iter().enumerate() {
            self.emitted[index] = progress;
            for partition in &mut self.partitions[progress.partitions()] {
                partition.has_backlog = progress.has_backlog;
                partition.has_ended = progress.has_ended();
                partition.looked_at = Some(progress.looked_at);
            }
        }
        self.state.details.origins.extend(round.new_origins);
        if let Some(schema) = round.new_schema {
            self.tables.iter_mut().filter(|table| table.id == schema.id).for_each(|table| *table = schema.clone());
            self.needs_replan = true;
        }
        Ok(has_records)
    }

    /// A shard with no partition idles, unless the source is bounded.
    fn is_finished(&self) -> bool {
        self.config.end.is_some() && self.partitions.iter().all(|partition| partition.has_ended)
    }

    /// How long ago the latest record of the partition that is furthest behind was written.
    fn lag(&self) -> Duration {
        let oldest = self.emitted.iter().filter(|progress| progress.has_backlog).map(|progress| progress.time).min();
        match oldest {
            Some(time) => Duration::from_micros(now_micros().saturating_sub(time).max(0) as u64),
            None => Duration::ZERO,
        }
    }

    /// What is not a partition's own, such as the loss of a broker, comes through the consumer's queue.
    fn check_consumer(&self) -> Result<()> {
        match self.consumer.poll(Duration::ZERO) {
            None | Some(Err(KafkaError::PartitionEOF(_))) => Ok(()),
            // One broker is out of reach. The client tries it again, and says so separately if all of them are.
            Some(Err(KafkaError::MessageConsumption(
                RDKafkaErrorCode::BrokerTransportFailure | RDKafkaErrorCode::Resolve,
            ))) => Ok(()),
            // The poll has taken the record, so its partition must be read again from the checkpoint.
            Some(Ok(_)) => Err(Error::new(Code::Conflict, "a record came from Kafka outside its partition's queue")),
            Some(Err(error)) => Err(self.consumer.context().failed("read", &error)),
        }
    }

    async fn discover_partitions(&mut self) -> Result<()> {
        if let Some(counts) = self.discovery.take_result().await? {
            self.add_new_partitions(&counts)?;
        }
        if self.discovery.is_due() {
            let consumer = self.consumer.clone();
            self.discovery.start(move || {
                list_topics(consumer.client(), REQUEST_TIMEOUT)
                    .map_err(|error| consumer.context().failed("list topics", &error))
            });
        }
        Ok(())
    }

    fn add_new_partitions(&mut self, counts: &PartitionCounts) -> Result<()> {
        let config = self.config.clone();
        for (index, topic) in config.topics.discover(counts) {
            if !self.topics.contains_key(&index) {
                self.add_topic(index, &topic, counts)?;
                continue;
            }
            let name = &topic.name;
            let next_offsets = self.state.position.entry(name.clone()).or_default();
            let known = next_offsets.len() as i32;
            let count = counts.get(name).copied().unwrap_or(0);
            if count <= known {
                continue;
            }
            if let Some(table) = config.windowed_table(&topic) {
                return Err(errors::repartitioned(name, count, known).of_table(table));
            }

            next_offsets.resize(count as usize, 0);
            for partition in known..count {
                tracing::info!("topic {name} has the new partition {partition}");
                // With this head, the partition counts as having a backlog until it has been read to its end.
                let head = 1;
                self.add_partition(index, partition, head)?;
            }
        }
        Ok(())
    }

    /// Starts to read a topic that a pattern has matched since the source was opened.
    fn add_topic(&mut self, index: usize, topic: &Topic, counts: &PartitionCounts) -> Result<()> {
        // A bounded run has found its end. Only a start checks a topic's partitions, and that it has not been replaced.
        if self.config.end.is_some() {
            return Ok(());
        }
        if self.config.windowed_table(topic).is_some() || self.state.position.contains_key(&topic.name) {
            return Err(Error::new(Code::Busy, format!("topic {} has appeared", topic.name)));
        }
        tracing::info!("topic {} is new, and is read from its start", topic.name);
        let count = counts.get(&topic.name).copied().unwrap_or(0);
        let identities = tokio::task::block_in_place(|| identity::describe(self.consumer.client(), [&topic.name]))?;
        self.state.details.topics.extend(identities);
        self.state.position.insert(topic.name.clone(), vec![0; count as usize]);
        self.topics.insert(index, topic.clone());
        // With this head, a partition counts as having a backlog until it has been read to its end.
        (0..count).try_for_each(|partition| self.add_partition(index, partition, 1))
    }

    /// A consumer goes on at its old offset in a topic that has been made again, and says nothing.
    async fn check_identities(&mut self) -> Result<()> {
        self.identity_check.take_result().await?;
        if self.identity_check.is_due() {
            let consumer = self.consumer.clone();
            let mut known = self.state.details.topics.clone();
            known.retain(|name, _| self.topics.values().any(|topic| topic.name == *name));
            let matched = self.topics.values().filter(|topic| !topic.is_named).map(|topic| topic.name.clone());
            let matched: Vec<String> = matched.collect();
            self.identity_check.start(move || compare_identities(&consumer, &known, &matched));
        }
        Ok(())
    }
}

fn own_partition_count(config: &KafkaSourceConfig, topics: &[(usize, Topic)], counts: &PartitionCounts) -> usize {
    let mut total = 0;
    for (_, topic) in topics {
        let count = counts.get(&topic.name).copied().unwrap_or(0) as usize;
        total += (0..count).filter(|partition| config.has_partition(*partition)).count();
    }
    total
}

fn assign(consumer: &QuickConsumer, topic: &str, partition: i32, offset: i64) -> KafkaResult<()> {
    let mut assignment = TopicPartitionList::new();
    assignment.add_partition_offset(topic, partition, Offset::Offset(offset))?;
    consumer.incremental_assign(&assignment)
}

/// `matched` are the topics that only a pattern asks for. The source is opened again without one that is gone.
fn compare_identities(consumer: &QuickConsumer, known: &TopicIdentities, matched: &[String]) -> Result<()> {
    let current = identity::describe(consumer.client(), known.keys())?;
    for (topic, identity) in known {
        if matched.contains(topic) && !current.contains_key(topic) {
            return Err(Error::new(
                Code::Busy,
                format!("topic {topic} is gone, with any records that had not been read"),
            ));
        }
        if let Some(mismatch) = identity.mismatch(current.get(topic)) {
            return Err(errors::topic_replaced(topic, mismatch));
        }
    }
    Ok(())
}

impl Drop for KafkaSource {
    /// Waits for a round that is being read ahead: it may be asking the schema registry, which needs the runtime.
    fn drop(&mut self) {
        lock(&self.decoder).close_queues();
    }
}

#[async_trait]
impl Source for KafkaSource {
    fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.tables.clone()
    }

    async fn step(&mut self, output: &mut dyn Output, deadline: Instant) -> Result<Step> {
        self.check_consumer()?;
        self.discover_partitions().await?;
        self.check_identities().await?;
        if self.group.is_due() {
            self.group.commit(&self.config, &self.consumer, CommitMode::Async);
        }

        // A round that was read ahead may have passed over partitions that are no longer paused. So even if it is
        // empty, that is no reason to wait.
        let was_read_ahead = self.read_ahead.is_some();
        let had_records = self.emit_round(output).await?;
        if !had_records && !was_read_ahead && !self.is_finished() {
            let _ = tokio::time::timeout_at(deadline.into(), self.arrived.notified()).await;
            self.emit_round(output).await?;
        }

        let replan = std::mem::take(&mut self.needs_replan);
        Ok(Step {
            replan,
            offset: self.emitted.iter().map(|progress| progress.next as u64).sum(),
            lag: self.lag(),
            caught_up: self.emitted.iter().all(|progress| progress.next >= progress.head || !progress.has_backlog),
            finished: self.is_finished(),
            ..Step::default()
        })
    }

    fn checkpoint(&mut self) -> Result<SourceState> {
        for progress in &self.emitted {
            if let Some(next_offsets) = self.state.position.get_mut(&self.topics[&progress.topic].name)
                && let Some(next) = next_offsets.get_mut(progress.partition as usize)
            {
                *next = progress.next;
            }
        }
        let followers = self.tables.iter().zip(&self.config.tables).filter(|(_, table)| table.follows_records);
        self.state.details.schemas = followers.map(|(schema, _)| schema.clone()).collect();
        self.state.store()
    }

    fn release(&mut self, position: &serde_json::Value) -> Result<()> {
        // A shard with no partition has nothing to commit.
        if self.config.group.is_some() && !self.partitions.is_empty() {
            self.group.release(serde_json::from_value(position.clone())?);
        }
        Ok(())
    }

    async fn close(mut self: Box<Self>) -> Result<()> {
        blocking(move || {
            // The closure takes the whole source, so that it is also dropped off the runtime's threads.
            let source = &mut *self;
            source.group.commit(&source.config, &source.consumer, CommitMode::Sync);
            Ok(())
        })
        .await
    }

    fn partitions(&self) -> &[Partition] {
        &self.partitions
    }

    fn pause(&mut self, partitions: &[u32]) {
        partitions.clone_into(&mut self.paused);
    }
}
