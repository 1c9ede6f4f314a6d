//! The open source. It reads each partition from a queue of its own, so that one can be paused at no cost.
//!
//! **Invariant.** Between two steps, every committed record before a partition's `next` in `emitted` has been emitted or
//! rejected, and none after it. A round that was read ahead counts for nothing until it has been emitted.
//!
//! **Crashes.** The checkpoint's offsets are the only ones that count. Those committed to the group are for lag tools.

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
use super::{consumer, errors};
use crate::client::identity::{self, TopicIdentities};
use crate::client::{PartitionCounts, QuickConsumer, REQUEST_TIMEOUT, blocking, join, list_topics};

pub struct KafkaSource {
    config: Arc<KafkaSourceConfig>,
    decoder: Arc<Mutex<Decoder>>,
    /// With a backlog, another thread decodes the next round while the engine works on the last.
    read_ahead: Option<JoinHandle<Result<Round>>>,
    consumer: Arc<QuickConsumer>,
    partitions: Vec<Partition>,
    /// How far each of `partitions` has been emitted, in the same order.
    emitted: Vec<Progress>,
    paused: Vec<u32>,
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
        let consumer = Arc::new(consumer::for_partitions(&config, own_partition_count(&config, &counts))?);
        let Start { state, heads } = resume::find_start(&config, &consumer, &counts, saved)?;
        let decoder = Decoder::new(config.clone(), consumer.clone(), &state.position)?;

        let mut source = Self {
            config: config.clone(),
            decoder: Arc::new(Mutex::new(decoder)),
            read_ahead: None,
            consumer,
            partitions: Vec::new(),
            emitted: Vec::new(),
            paused: Vec::new(),
            state,
            arrived: Arc::default(),
            discovery: Periodic::new(config.discovery_interval),
            identity_check: Periodic::new(identity::CHECK_INTERVAL),
            group: GroupOffsets::new(),
        };
        for (index, topic) in config.topics.iter().enumerate() {
            for (partition, head) in (0..).zip(&heads[&topic.name]) {
                source.add_partition(index, partition, *head)?;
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
        let topic = &self.config.topics[topic_index];
        let next = self.state.position.get(&topic.name).map_or(0, |offsets| offset_of(offsets, partition as usize));
        let end = self.state.details.ends.get(&topic.name).map_or(i64::MAX, |ends| offset_of(ends, partition as usize));
        let queue = self.open_queue(&topic.name, partition, next)?;

        let name = format!("topic {}, partition {partition}", topic.name);
        let progress = Progress {
            topic: topic_index,
            partition,
            next,
            head,
            end,
            time: now_micros(),
            has_backlog: next < head.min(end),
            looked_at: Instant::now(),
        };
        lock(&self.decoder).add_partition(PartitionReader { queue, name: name.clone(), progress });
        self.emitted.push(progress);
        self.partitions.push(Partition {
            table: self.config.table_of(topic).id().clone(),
            number: partition as u32,
            name,
            has_backlog: progress.has_backlog,
            has_ended: progress.has_ended(),
            looked_at: Some(progress.looked_at),
        });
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
            let partition = &mut self.partitions[index];
            partition.has_backlog = progress.has_backlog;
            partition.has_ended = progress.has_ended();
            partition.looked_at = Some(progress.looked_at);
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
        for (index, topic) in config.topics.iter().enumerate() {
            let name = &topic.name;
            let next_offsets = self.state.position.entry(name.clone()).or_default();
            let known = next_offsets.len() as i32;
            let count = counts.get(name).copied().unwrap_or(0);
            if count <= known {
                continue;
            }
            if config.needs_fixed_partitions(topic) {
                return Err(errors::repartitioned(name, count, known).of_table(config.table_of(topic).id()));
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

    /// A consumer goes on at its old offset in a topic that has been made again, and says nothing.
    async fn check_identities(&mut self) -> Result<()> {
        self.identity_check.take_result().await?;
        if self.identity_check.is_due() {
            let consumer = self.consumer.clone();
            let mut known = self.state.details.topics.clone();
            known.retain(|name, _| self.config.topics.iter().any(|topic| topic.name == *name));
            self.identity_check.start(move || compare_identities(&consumer, &known));
        }
        Ok(())
    }
}

fn own_partition_count(config: &KafkaSourceConfig, counts: &PartitionCounts) -> usize {
    let mut total = 0;
    for topic in &config.topics {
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

fn compare_identities(consumer: &QuickConsumer, known: &TopicIdentities) -> Result<()> {
    let current = identity::describe(consumer.client(), known.keys())?;
    for (topic, identity) in known {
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
        self.config.tables.iter().map(|table| table.schema.clone()).collect()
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

        Ok(Step {
            offset: self.emitted.iter().map(|progress| progress.next as u64).sum(),
            lag: self.lag(),
            caught_up: self.emitted.iter().all(|progress| progress.next >= progress.head || !progress.has_backlog),
            finished: self.is_finished(),
            ..Step::default()
        })
    }

    fn checkpoint(&mut self) -> Result<SourceState> {
        for progress in &self.emitted {
            if let Some(next_offsets) = self.state.position.get_mut(&self.config.topics[progress.topic].name)
                && let Some(next) = next_offsets.get_mut(progress.partition as usize)
            {
                *next = progress.next;
            }
        }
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
