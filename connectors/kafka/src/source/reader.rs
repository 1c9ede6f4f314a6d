//! Reads topics, each partition from a queue of its own, so that one can be paused at no cost.
//!
//! **Invariant.** Between two steps, every committed record before a partition's `next` in `emitted` has been emitted or
//! rejected, and none after it. A round that was read ahead counts for nothing until it has been emitted.
//!
//! **Crashes.** The checkpoint's offsets are the only ones that count. Those committed to the group are for lag tools.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use pipeline_api::{Error, Event, Output, Partition, Result, Source, SourceState, Step, TableSchema, lock, now_micros};
use rdkafka::consumer::{CommitMode, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::{Offset, TopicPartitionList};
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::config::KafkaSourceConfig;
use super::decoder::{Decoded, Progress, Round, Turns};
use super::queue::Queue;
use super::resume;
use super::resume::{Offsets, State};
use crate::client::identity;
use crate::client::{QuickConsumer, blocking};

const GROUP_COMMIT_INTERVAL: Duration = Duration::from_secs(1);

pub struct KafkaSource {
    config: Arc<KafkaSourceConfig>,
    turns: Arc<Mutex<Turns>>,
    /// With a backlog, another thread decodes the next round while the engine works on the last.
    ahead: Option<JoinHandle<Result<Round>>>,
    consumer: Arc<QuickConsumer>,
    partitions: Vec<Partition>,
    /// Each has the entry of `partitions` at its index.
    emitted: Vec<Progress>,
    paused: Vec<u32>,
    state: State,
    arrived: Arc<Notify>,
    discovery: Option<JoinHandle<Result<BTreeMap<String, i32>>>>,
    discovered_at: Instant,
    /// Ends with an error when a topic has been replaced.
    identity_check: Option<JoinHandle<Result<()>>>,
    identity_checked_at: Instant,
    /// Offsets of the latest checkpoint, and confirmed ones that the group has yet to be told.
    checkpointed: Offsets,
    uncommitted: Option<Offsets>,
    committed_at: Instant,
}

async fn joined<T>(task: JoinHandle<Result<T>>) -> Result<T> {
    task.await.map_err(|cause| Error::fatal(cause.to_string()))?
}

impl KafkaSource {
    pub fn open(config: Arc<KafkaSourceConfig>, saved: Option<State>) -> Result<Self> {
        let counts = resume::partition_counts(&*resume::consumer(&config, 1)?)?;
        let all = config.topics.iter().filter_map(|topic| counts.get(&topic.name)).flat_map(|count| 0..*count as usize);
        let consumer =
            Arc::new(resume::consumer(&config, all.filter(|partition| config.has_partition(*partition)).count())?);
        let (state, heads) = resume::plan(&config, &consumer, &counts, saved)?;
        let mut source = Self {
            turns: Arc::new(Turns::new(config.clone(), consumer.clone(), &state.position)?.into()),
            config: config.clone(),
            ahead: None,
            consumer,
            partitions: Vec::new(),
            emitted: Vec::new(),
            paused: Vec::new(),
            state,
            arrived: Arc::default(),
            discovery: None,
            identity_check: None,
            identity_checked_at: Instant::now(),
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
        let name = &self.config.topics[topic].name;
        let table = self.config.topics[topic].table;
        let offset_in =
            |offsets: &Offsets| offsets.get(name).map(|offsets| offsets.get(partition as usize).copied().unwrap_or(0));
        let next = offset_in(&self.state.position).unwrap_or(0);
        let end = offset_in(&self.state.details.ends).unwrap_or(i64::MAX);
        let unready = || Error::transient(format!("partition {partition} of topic {name} cannot be read yet"));
        let queue = Queue::split(&self.consumer, name, partition, &self.arrived).ok_or_else(unready)?;
        let mut assignment = TopicPartitionList::new();
        (assignment
            .add_partition_offset(name, partition, Offset::Offset(next))
            .and_then(|()| self.consumer.incremental_assign(&assignment)))
        .map_err(|error| self.consumer.context().failed(&format!("read topic {name}"), &error))?;
        let table = self.config.tables[table].schema.id.clone();
        let name = format!("topic {name}, partition {partition}");
        let has_backlog = next < head.min(end);
        let looked_at = Instant::now();
        let progress = Progress { topic, partition, next, head, end, time: now_micros(), has_backlog, looked_at };
        lock(&self.turns).add(queue, name.clone(), progress);
        self.emitted.push(progress);
        let number = partition as u32;
        let has_ended = next >= end;
        let looked_at = Some(looked_at);
        self.partitions.push(Partition { table, number, name, has_backlog, has_ended, looked_at });
        Ok(())
    }

    pub fn limit_to(&mut self, rows: usize) {
        lock(&self.turns).limit_to(rows);
    }

    /// Emits the next round, and returns whether it had any record.
    async fn emit_round(&mut self, output: &mut dyn Output) -> Result<bool> {
        let round = match self.ahead.take() {
            Some(ahead) => joined(ahead).await?,
            None => lock(&self.turns).read_round(&self.paused)?,
        };
        if round.is_full() {
            let turns = self.turns.clone();
            let paused = self.paused.clone();
            self.ahead = Some(tokio::task::spawn_blocking(move || lock(&turns).read_round(&paused)));
        }
        let has_records = !round.is_empty();
        for decoded in round.decoded {
            match decoded {
                Decoded::Changes(batch) => output.emit(Event::Changes(batch)).await?,
                Decoded::UnreadableRecord(record) => output.reject(*record).await?,
            }
        }
        // A partition that was added after the round was read has no part in it.
        for ((emitted, status), progress) in self.emitted.iter_mut().zip(&mut self.partitions).zip(round.progress) {
            *emitted = progress;
            (status.has_backlog, status.has_ended) = (progress.has_backlog, progress.next >= progress.end);
            status.looked_at = Some(progress.looked_at);
        }
        Ok(has_records)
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
            let counts = joined(discovery).await?;
            for (index, topic) in self.config.clone().topics.iter().enumerate() {
                let name = &topic.name;
                let nexts = self.state.position.entry(topic.name.clone()).or_default();
                let known = nexts.len() as i32;
                let count = counts.get(name).copied().unwrap_or(0);
                if count > known && self.config.is_pinned(topic) {
                    return Err(resume::repartitioned(name, count, known));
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

    /// A consumer goes on at its old offset in a topic that has been made again, and says nothing.
    async fn check_identities(&mut self) -> Result<()> {
        if let Some(check) = self.identity_check.take_if(|check| check.is_finished()) {
            joined(check).await?;
        }
        if self.identity_check.is_none() && self.identity_checked_at.elapsed() >= identity::CHECK_INTERVAL {
            let consumer = self.consumer.clone();
            let mut known = self.state.details.topics.clone();
            known.retain(|name, _| self.config.topics.iter().any(|topic| topic.name == *name));
            self.identity_checked_at = Instant::now();
            self.identity_check = Some(tokio::task::spawn_blocking(move || {
                let found = identity::describe(consumer.client(), known.keys())?;
                let replaced = |(topic, identity): (&String, &identity::TopicIdentity)| {
                    Some(resume::replaced(topic, identity.fate(found.get(topic))?))
                };
                known.iter().find_map(replaced).map_or(Ok(()), Err)
            }));
        }
        Ok(())
    }

    /// A failure costs nothing but what lag tools show.
    fn commit_to_group(&mut self, mode: CommitMode) {
        let Some(offsets) = self.uncommitted.take().filter(|_| !self.emitted.is_empty()) else { return };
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

impl Drop for KafkaSource {
    /// Waits for a round that is being read ahead: it may be asking the schema registry, which needs the runtime.
    fn drop(&mut self) {
        lock(&self.turns).clear();
    }
}

#[async_trait]
impl Source for KafkaSource {
    fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.config.tables.iter().map(|table| table.schema.clone()).collect()
    }

    async fn step(&mut self, output: &mut dyn Output, deadline: Instant) -> Result<Step> {
        self.check_consumer()?;
        self.discover().await?;
        self.check_identities().await?;
        if self.committed_at.elapsed() >= GROUP_COMMIT_INTERVAL {
            self.commit_to_group(CommitMode::Async);
        }
        // A round that was read ahead may have passed over partitions that are no longer paused.
        let is_fresh = self.ahead.is_none();
        if !self.emit_round(output).await? && is_fresh && !self.is_finished() {
            let _ = tokio::time::timeout_at(deadline.into(), self.arrived.notified()).await;
            self.emit_round(output).await?;
        }
        let oldest = self.emitted.iter().filter(|progress| progress.has_backlog).map(|progress| progress.time).min();
        Ok(Step {
            offset: self.emitted.iter().map(|progress| progress.next as u64).sum(),
            lag: Duration::from_micros(oldest.map_or(0, |oldest| now_micros().saturating_sub(oldest).max(0) as u64)),
            caught_up: self.emitted.iter().all(|progress| progress.next >= progress.head || !progress.has_backlog),
            finished: self.is_finished(),
            ..Step::default()
        })
    }

    fn checkpoint(&mut self) -> Result<SourceState> {
        for Progress { topic, partition, next, .. } in &self.emitted {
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

    fn partitions(&self) -> &[Partition] {
        &self.partitions
    }

    fn pause(&mut self, partitions: &[u32]) {
        partitions.clone_into(&mut self.paused);
    }

    async fn close(mut self: Box<Self>) -> Result<()> {
        blocking(move || {
            self.commit_to_group(CommitMode::Sync);
            Ok(())
        })
        .await
    }
}
