//! The open source. It polls each shard in turn, with as many requests at once as the memory allows.
//!
//! **Invariant.** Between two steps, each shard's records up to its sequence number have been emitted or rejected, and
//! none after it. An aggregated record is emitted whole. A page that is being fetched counts for nothing.
//!
//! **Crashes.** Only the checkpoint's sequence numbers count. Iterators are never stored, and nothing is written to AWS.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use pipeline_api::{
    Code, Error, Event, MemoryBudget, Output, Partition, Result, Source, SourceState, Step, TableSchema,
};
use tokio::task::JoinSet;

use crate::api::{Page, Record};
use crate::client::{Client, retry_pause};
use crate::config::KinesisConfig;
use crate::decoder::{Decoder, Place};
use crate::fetch::{Fetch, Fetched};
use crate::state::{Details, Position, State, StreamState};
use crate::stream::{Stream, now_millis};

/// The most records that Kinesis gives in a page.
const PAGE_RECORDS: usize = 10_000;
/// A page has at most this many MiB, and a shard takes in one a second.
const PAGE_MEGABYTES: i64 = 10;
/// The pages that are being fetched may have this much together. Each is in memory about three times over.
const FETCHED_BYTES: usize = 30 << 20;
/// A shard allows five reads a second, to all of its readers together.
const LEAST_POLL_INTERVAL: Duration = Duration::from_millis(200);
const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
/// AWS refuses requests from a clock that is further off than this.
const MAX_CLOCK_SKEW_MILLIS: i64 = 300_000;
/// The rows of this many records are one batch.
const BATCH_RECORDS: usize = 1000;
/// A batch has fewer records if they are large, since an aggregated one may hold thousands of rows.
const BATCH_BYTES: usize = 1 << 20;

/// A shard that event time has known in this run.
struct ShardReader {
    stream: usize,
    id: String,
    /// The index of its partition for the stream's first table. Those of the other tables follow.
    first_partition: usize,
    iterator: Option<String>,
    /// When it may next be asked for a page.
    due: Instant,
    /// How many MiB its page may have, while that is being fetched.
    reserved: Option<i64>,
    /// How far it is behind, in milliseconds. This is `None` before its first page.
    behind: Option<i64>,
    has_caught_up: bool,
    /// How many of its fetches have failed in a row.
    failures: usize,
    looked_at: Instant,
}

pub struct KinesisSource {
    config: Arc<KinesisConfig>,
    client: Arc<Client>,
    streams: Vec<Stream>,
    /// The streams that the file no longer names. One that comes back goes on where it was.
    unread: BTreeMap<String, StreamState>,
    unread_position: Position,
    shards: Vec<ShardReader>,
    partitions: Vec<Partition>,
    paused: Vec<u32>,
    /// Each gives the index of its shard.
    fetches: JoinSet<(usize, Result<Fetched>)>,
    fetched_megabytes: i64,
    decoder: Decoder,
    pages: u64,
    opened_at: i64,
    refreshed_at: Instant,
    /// For a sample, how many more records each stream may give.
    records_left: Option<Vec<usize>>,
}

impl KinesisSource {
    pub async fn open(config: &KinesisConfig, saved: Option<State>, budget: MemoryBudget) -> Result<Self> {
        let config = Arc::new(config.clone());
        let client = Arc::new(Client::new(&config)?);
        let mut saved = saved.unwrap_or_else(|| State { position: Position::new(), details: Details::default() });
        let mut streams = Vec::new();
        for name in config.streams.keys() {
            streams.push(Stream::open(&client, &config, name, &mut saved).await?);
        }

        let State { mut position, details: Details { streams: mut unread, mut origins, pages, .. } } = saved;
        let is_read = |name: &String, stored: &StreamState| {
            streams.iter().any(|stream| stream.name == *name || stream.state.arn == stored.arn)
        };
        unread.retain(|name, stored| !is_read(name, stored));
        position.retain(|name, _| unread.contains_key(name));
        origins.retain(|name, _| config.streams.contains_key(name) || unread.contains_key(name));
        let mut source = Self {
            decoder: Decoder::new(&config, origins)?,
            config,
            client,
            streams,
            shards: Vec::new(),
            partitions: Vec::new(),
            paused: Vec::new(),
            fetches: JoinSet::new(),
            fetched_megabytes: (budget.part(FETCHED_BYTES) >> 20) as i64,
            pages,
            unread,
            unread_position: position,
            opened_at: now_millis(),
            refreshed_at: Instant::now(),
            records_left: None,
        };
        source.add_shards();
        Ok(source)
    }

    /// The tables of one stream share its sequence numbers, so one that joins them later lacks its earlier records.
    pub fn note_new_readers(&mut self) {
        for Stream { name, state, .. } in &mut self.streams {
            let earlier = std::mem::replace(&mut state.readers, self.config.readers(name));
            for id in state.readers.iter().filter(|id| !earlier.contains(id)) {
                tracing::warn!(
                    "{id} gets stream {name} from now on. `pipeline resnapshot FILE {id}` gives it the earlier records"
                );
            }
        }
    }

    pub async fn check_access(&self) -> Result<()> {
        for stream in &self.streams {
            stream.check_access(&self.client).await?;
        }
        Ok(())
    }

    /// Makes each stream count as caught up after this many records.
    pub fn limit_to(&mut self, records: usize) {
        self.records_left = Some(vec![records; self.streams.len()]);
    }

    /// A shard that waits for its parents is no partition yet. Its backlog would make the engine pause them.
    fn add_shards(&mut self) {
        let now = Instant::now();
        for (index, stream) in self.streams.iter().enumerate() {
            for (id, shard) in &stream.shards {
                let is_known = || self.shards.iter().any(|known| known.stream == index && known.id == *id);
                if !stream.holds_watermark(id) || is_known() {
                    continue;
                }
                self.shards.push(ShardReader {
                    stream: index,
                    id: id.clone(),
                    first_partition: self.partitions.len(),
                    iterator: None,
                    due: now,
                    reserved: None,
                    behind: None,
                    has_caught_up: false,
                    failures: 0,
                    looked_at: now,
                });
                self.partitions.extend(self.config.readers(&stream.name).into_iter().map(|table| Partition {
                    table,
                    number: shard.number(),
                    name: format!("stream {}, {id}", stream.name),
                    ..Partition::default()
                }));
            }
        }
        (0..self.shards.len()).for_each(|index| self.update_partitions(index));
    }

    fn partitions_of(&self, shard: &ShardReader) -> std::ops::Range<usize> {
        shard.first_partition..shard.first_partition + self.config.streams[&self.streams[shard.stream].name].len()
    }

    fn update_partitions(&mut self, index: usize) {
        let shard = &self.shards[index];
        let stream = &self.streams[shard.stream];
        let is_readable = stream.is_readable(&shard.id);
        let indexes = self.partitions_of(shard);
        for partition in &mut self.partitions[indexes] {
            partition.has_backlog = is_readable && shard.behind != Some(0);
            partition.has_ended = !stream.holds_watermark(&shard.id);
            partition.looked_at = is_readable.then_some(shard.looked_at);
        }
    }

    /// How many records the stream's next page may have.
    fn page_limit(&self, stream: usize) -> usize {
        self.records_left.as_ref().map_or(PAGE_RECORDS, |left| left[stream].min(PAGE_RECORDS))
    }

    fn is_active(&self, shard: &ShardReader) -> bool {
        self.streams[shard.stream].is_readable(&shard.id) && self.page_limit(shard.stream) > 0
    }

    /// Starts the fetches that are due, oldest first. Returns when the next one will be, if only time keeps it.
    fn start_fetches(&mut self) -> Option<Instant> {
        let is_paused =
            |shard: &ShardReader| self.partitions_of(shard).all(|index| self.paused.contains(&(index as u32)));
        let is_waiting = |shard: &ShardReader| shard.reserved.is_none() && self.is_active(shard) && !is_paused(shard);
        let mut waiting: Vec<usize> = (0..self.shards.len()).filter(|&index| is_waiting(&self.shards[index])).collect();
        waiting.sort_by_key(|&index| self.shards[index].due);

        let mut reserved: i64 = self.shards.iter().filter_map(|shard| shard.reserved).sum();
        for index in waiting {
            let shard = &self.shards[index];
            if shard.due > Instant::now() {
                return Some(shard.due);
            }
            let unread_seconds = shard.behind.map(|behind| behind / 1000 + shard.looked_at.elapsed().as_secs() as i64);
            let megabytes = unread_seconds.map_or(PAGE_MEGABYTES, |seconds| (seconds + 1).min(PAGE_MEGABYTES));
            if reserved > 0 && reserved + megabytes > self.fetched_megabytes {
                return None;
            }
            reserved += megabytes;
            self.start_fetch(index, megabytes);
        }
        None
    }

    fn start_fetch(&mut self, index: usize, megabytes: i64) {
        let limit = self.page_limit(self.shards[index].stream);
        let shard = &mut self.shards[index];
        let stream = &self.streams[shard.stream];
        let fetch = Fetch {
            stream: stream.name.clone(),
            shard: shard.id.clone(),
            iterator: shard.iterator.clone(),
            start: stream.start_of(&shard.id),
            limit,
            retention: stream.retention_check(&shard.id),
        };
        shard.reserved = Some(megabytes);
        shard.due = Instant::now();
        let client = self.client.clone();
        self.fetches.spawn(async move { (index, fetch.run(&client).await) });
    }

    async fn emit(&mut self, index: usize, page: &mut Page, output: &mut dyn Output) -> Result<()> {
        let shard = &self.shards[index];
        let stream = &mut self.streams[shard.stream];
        if let Some(left) = self.records_left.as_mut().map(|left| &mut left[shard.stream]) {
            page.records.truncate(*left);
            *left -= page.records.len();
        }
        let Some(listed) = stream.shards.get(&shard.id) else { return Ok(()) };

        let place = Place { stream: &stream.name, shard: listed, first_partition: shard.first_partition as u32 };
        let mut rest = &page.records[..];
        while !rest.is_empty() {
            let records;
            (records, rest) = rest.split_at(batch_length(rest));
            let decoded = tokio::task::block_in_place(|| self.decoder.decode(&place, records))?;
            for unreadable in decoded.unreadable {
                output.reject(unreadable).await?;
            }
            for batch in decoded.batches {
                output.emit(Event::Changes(batch)).await?;
            }
        }
        if let Some(last) = page.records.last() {
            stream.sequences.insert(shard.id.clone(), last.sequence_number.clone());
        }
        Ok(())
    }

    /// Moves a shard past a page that has been emitted.
    async fn advance(&mut self, index: usize, Fetched { page, asked_at }: Fetched) -> Result<()> {
        let shard = &mut self.shards[index];
        let stream = &mut self.streams[shard.stream];
        let behind = page.millis_behind_latest.max(0);
        let last_arrival = page.records.last().map(|record| record.arrived);
        // A shard that has ended is never behind, however long ago that was.
        let reached = last_arrival.or(page.next_shard_iterator.as_ref().map(|_| asked_at - behind));
        if let (Some(state), Some(reached)) = (stream.state.shards.get_mut(&shard.id), reached)
            && (!state.is_new || last_arrival.is_some() || behind == 0)
        {
            state.read_until = if state.is_new { reached } else { state.read_until.max(reached) };
            state.is_new = false;
        }

        let skew = if behind == 0 { 0 } else { MAX_CLOCK_SKEW_MILLIS };
        shard.has_caught_up |= last_arrival.map_or(behind == 0, |arrived| arrived >= self.opened_at + skew);
        shard.behind = Some(behind);
        shard.looked_at = shard.due;
        shard.reserved = None;
        shard.failures = 0;
        let is_current = shard.has_caught_up && behind == 0;
        shard.due += if is_current { self.config.poll_interval.max(LEAST_POLL_INTERVAL) } else { LEAST_POLL_INTERVAL };
        shard.iterator = page.next_shard_iterator;
        self.pages += 1;

        if shard.iterator.is_none() {
            stream.end(&self.client, &shard.id).await?;
            self.add_shards();
        }
        self.update_partitions(index);
        Ok(())
    }

    /// Lets a shard try again later, if that may help. The other shards go on meanwhile.
    async fn handle_failure(&mut self, index: usize, error: Error) -> Result<()> {
        let shard = &mut self.shards[index];
        if error.code() == Code::NotFound {
            // The listing tells whether the shard has expired, or the stream is gone.
            self.streams[shard.stream].refresh(&self.client).await?;
        }
        let Some(pause) = retry_pause(shard.failures).filter(|_| error.is_transient()) else { return Err(error) };
        tracing::debug!("{} is asked again in {pause:?}: {error}", shard.id);
        shard.failures += 1;
        shard.reserved = None;
        shard.due = Instant::now() + pause;
        Ok(())
    }

    async fn refresh_if_due(&mut self) -> Result<()> {
        if self.refreshed_at.elapsed() >= REFRESH_INTERVAL {
            for stream in &mut self.streams {
                stream.refresh(&self.client).await?;
            }
            self.add_shards();
            self.refreshed_at = Instant::now();
        }
        Ok(())
    }

    fn status(&self) -> Step {
        let active = || self.shards.iter().filter(|shard| self.is_active(shard));
        // A shard that is throttled, or has not answered, falls behind without saying so.
        let silence = |shard: &ShardReader| {
            shard.looked_at.elapsed().saturating_sub(self.config.poll_interval + Duration::from_secs(1))
        };
        let lag = |shard: &ShardReader| Duration::from_millis(shard.behind.unwrap_or(1) as u64) + silence(shard);
        Step {
            offset: self.pages,
            lag: active().map(lag).max().unwrap_or_default(),
            caught_up: active().all(|shard| shard.has_caught_up),
            ..Step::default()
        }
    }
}

/// How many of these records the next batch takes.
fn batch_length(records: &[Record]) -> usize {
    let mut bytes = 0;
    let fits = |record: &&Record| {
        let had_room = bytes < BATCH_BYTES;
        bytes += record.data.len();
        had_room
    };
    records.iter().take(BATCH_RECORDS).take_while(fits).count()
}

#[async_trait]
impl Source for KinesisSource {
    fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.config.tables.iter().map(|table| table.schema.clone()).collect()
    }

    async fn step(&mut self, output: &mut dyn Output, deadline: Instant) -> Result<Step> {
        self.refresh_if_due().await?;
        let wake_at = self.start_fetches().map_or(deadline, |due| due.min(deadline));
        let finished = tokio::select! {
            biased;
            Some(finished) = self.fetches.join_next() => Some(finished),
            () = tokio::time::sleep_until(wake_at.into()) => None,
        };
        if let Some(finished) = finished {
            match finished.map_err(Error::task_failed)? {
                (index, Ok(mut fetched)) => {
                    self.emit(index, &mut fetched.page, output).await?;
                    self.advance(index, fetched).await?;
                }
                (index, Err(error)) => self.handle_failure(index, error).await?,
            }
        }
        Ok(self.status())
    }

    fn checkpoint(&mut self) -> Result<SourceState> {
        let mut position = self.unread_position.clone();
        let mut streams = self.unread.clone();
        for stream in &self.streams {
            position.insert(stream.name.clone(), stream.sequences.clone());
            streams.insert(stream.name.clone(), stream.state.clone());
        }
        let details =
            Details { streams, pages: self.pages, origins: self.decoder.origins.clone(), ..Details::default() };
        State { position, details }.store()
    }

    async fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }

    fn partitions(&self) -> &[Partition] {
        &self.partitions
    }

    fn pause(&mut self, partitions: &[u32]) {
        partitions.clone_into(&mut self.paused);
    }
}
