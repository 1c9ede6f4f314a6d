//! Runs the snapshot's queries beside the log.
//!
//! A task is not cancelled when its result is no longer wanted. Whoever wants the result keeps the task's id, and a result
//! whose id nobody has is dropped.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow_array::RecordBatch;
use futures::future::OptionFuture;
use pipeline_api::{ChangeBatch, Changes, Code, Error, Result, TableId, TableSchema, UnreadableRecord, now_micros};
use tokio::task::{JoinError, JoinSet};

use super::settings::Settings;
use super::spool::Spool;
use super::table::Table;
use super::throttle::{Throttle, ThrottledSink};
use crate::database::{Database, Key, KeyRange, ReadEnd, RowSink};

/// The rejected rows of a table with no key wait in memory until its read has ended.
const MAX_REJECTED_ROWS: usize = 100_000;

/// Numbers the tasks of a run from 1. The log calls a range by the number of the task that reads it.
pub type TaskId = u64;

pub struct FinishedTask {
    pub id: TaskId,
    pub table: TableId,
    pub outcome: Result<Outcome>,
}

pub enum Outcome {
    WritersEnded,
    Boundary(Option<Key>),
    Range(RangeRead),
    Spooled(SpooledRead),
    /// The table has been altered, or the read has given way to another session, so nothing was read.
    Stale,
}

/// The rows of one range, in memory.
pub struct RangeRead {
    pub batches: Vec<RecordBatch>,
    pub rejected: Vec<UnreadableRecord>,
    pub bytes: usize,
    /// The read stops past this size, and the rest of its range is read later.
    max_bytes: usize,
    /// The read has stopped at its last row, before the range's end.
    pub overflowed: bool,
    /// The rows may be emitted once the log has reached this offset.
    pub end: u64,
    /// How many of the table's logged transactions the read is known to have seen.
    pub verified_transactions: usize,
}

impl RangeRead {
    pub fn rows(&self) -> u64 {
        self.batches.iter().map(|batch| batch.num_rows() as u64).sum()
    }
}

impl RowSink for RangeRead {
    fn accept(&mut self, rows: RecordBatch) -> Result<bool> {
        self.bytes += rows.get_array_memory_size();
        self.batches.push(rows);
        self.overflowed = self.bytes > self.max_bytes;
        Ok(!self.overflowed)
    }

    fn reject(&mut self, row: UnreadableRecord) -> Result<()> {
        self.rejected.push(row);
        Ok(())
    }
}

/// The rows of a whole table, on disk.
pub struct SpooledRead {
    pub rows: Spool,
    pub end: ReadEnd,
    /// These are emitted before the first row, so no checkpoint has to hold them.
    pub rejected: Vec<UnreadableRecord>,
}

struct SpoolSink {
    schema: Arc<TableSchema>,
    spool: Spool,
    rejected: Vec<UnreadableRecord>,
}

impl RowSink for SpoolSink {
    fn accept(&mut self, rows: RecordBatch) -> Result<bool> {
        let changes = Changes::Read { time: now_micros(), backfill: false };
        self.spool.append(&ChangeBatch { schema: self.schema.clone(), rows, changes })?;
        Ok(true)
    }

    fn reject(&mut self, row: UnreadableRecord) -> Result<()> {
        if self.rejected.len() == MAX_REJECTED_ROWS {
            let message = format!("over {MAX_REJECTED_ROWS} rows of {} fail, since {}", row.table, row.cause);
            let error = Error::new(Code::BadValue, message).with_fix("correct them, or give the table a key");
            return Err(error.of_table(&self.schema.id));
        }
        self.rejected.push(row);
        Ok(())
    }
}

pub struct Tasks {
    database: Arc<dyn Database>,
    parallelism: usize,
    queries: JoinSet<FinishedTask>,
    /// These mostly sleep, and do not count against `parallelism`.
    waits: JoinSet<FinishedTask>,
    /// A task that [`Self::wait`] has taken from its set.
    finished: VecDeque<Result<FinishedTask, JoinError>>,
    last_id: TaskId,
    max_range_bytes: usize,
    throttle: Option<Arc<Throttle>>,
}

impl Tasks {
    pub fn new(database: Arc<dyn Database>, settings: &Settings) -> Self {
        Self {
            database,
            parallelism: settings.parallelism,
            queries: JoinSet::new(),
            waits: JoinSet::new(),
            finished: VecDeque::new(),
            last_id: 0,
            max_range_bytes: 2 * settings.range_size.bytes,
            throttle: settings.rows_per_second.map(|rate| Arc::new(Throttle::new(rate))),
        }
    }

    pub fn database(&self) -> &dyn Database {
        &*self.database
    }

    pub fn may_start_query(&self) -> bool {
        let Some(throttle) = &self.throttle else { return self.queries.len() < self.parallelism };
        let most_queries = if throttle.is_behind() { self.parallelism } else { 1 };
        self.queries.len() < most_queries && throttle.allows_read()
    }

    /// The most rows that the next range should have.
    pub fn most_range_rows(&self) -> u64 {
        self.throttle.as_ref().map_or(u64::MAX, |throttle| throttle.rows_to_read())
    }

    /// Returns when a task has finished, or the throttle allows a read again. It is safe to cancel.
    pub async fn wait(&mut self) {
        if !self.finished.is_empty() {
            return;
        }
        let opens_at = self.throttle.as_ref().and_then(|throttle| throttle.opens_at());
        let opening = OptionFuture::from(opens_at.map(tokio::time::sleep_until));
        tokio::select! {
            // A fixed order lets a simulation replay a run.
            biased;
            Some(task) = self.queries.join_next() => self.finished.push_back(task),
            Some(task) = self.waits.join_next() => self.finished.push_back(task),
            Some(()) = opening => {}
            else => std::future::pending().await,
        }
    }

    pub fn take_finished(&mut self) -> Result<Option<FinishedTask>> {
        let next =
            self.finished.pop_front().or_else(|| self.queries.try_join_next()).or_else(|| self.waits.try_join_next());
        next.transpose().map_err(|cause| Error::new(Code::Internal, format!("a snapshot read failed: {cause}")))
    }

    pub fn await_writers(&mut self, table: &Table) -> TaskId {
        let id = self.next_id();
        let database = self.database.clone();
        let schema = table.schema.clone();
        self.waits.spawn(async move {
            let outcome = database.await_writers(&schema).await.map(|()| Outcome::WritersEnded);
            FinishedTask { id, table: schema.id.clone(), outcome }
        });
        id
    }

    pub fn find_boundary(&mut self, table: &Table, range: KeyRange, rows: u64) -> TaskId {
        let database = self.database.clone();
        let schema = table.schema.clone();
        let range = KeyRange { part: table.job.part.clone(), ..range };
        self.spawn_query(table, async move { database.boundary(&schema, &range, rows).await.map(Outcome::Boundary) })
    }

    pub fn read_range(&mut self, table: &Table, range: KeyRange) -> TaskId {
        let query = self.read_query(table, range);
        let mut read = RangeRead {
            batches: Vec::new(),
            rejected: Vec::new(),
            bytes: 0,
            max_bytes: self.max_range_bytes,
            overflowed: false,
            end: 0,
            verified_transactions: table.unverified.total(),
        };
        self.spawn_query(table, async move {
            let Some(end) = query.run(&mut read).await? else { return Ok(Outcome::Stale) };
            read.end = end.position;
            Ok(Outcome::Range(read))
        })
    }

    pub fn read_to_spool(&mut self, table: &Table, spool: Spool) -> TaskId {
        let query = self.read_query(table, KeyRange::default());
        let mut sink = SpoolSink { schema: table.schema.clone(), spool, rejected: Vec::new() };
        self.spawn_query(table, async move {
            let end = query.run(&mut sink).await?;
            sink.spool.sync()?;
            let Some(end) = end else { return Ok(Outcome::Stale) };
            Ok(Outcome::Spooled(SpooledRead { rows: sink.spool, end, rejected: sink.rejected }))
        })
    }

    fn read_query(&self, table: &Table, range: KeyRange) -> ReadQuery {
        ReadQuery {
            database: self.database.clone(),
            schema: table.schema.clone(),
            range: KeyRange { part: table.job.part.clone(), ..range },
            logged: table.unverified.to_vec(),
            throttle: self.throttle.clone(),
        }
    }

    fn spawn_query(&mut self, table: &Table, query: impl Future<Output = Result<Outcome>> + Send + 'static) -> TaskId {
        let id = self.next_id();
        let table = table.schema.id.clone();
        self.queries.spawn(async move { FinishedTask { id, table, outcome: query.await } });
        id
    }

    fn next_id(&mut self) -> TaskId {
        self.last_id += 1;
        self.last_id
    }
}

/// A call of [`Database::read`] that owns its arguments.
struct ReadQuery {
    database: Arc<dyn Database>,
    schema: Arc<TableSchema>,
    range: KeyRange,
    logged: Vec<u64>,
    throttle: Option<Arc<Throttle>>,
}

impl ReadQuery {
    async fn run(self, sink: &mut dyn RowSink) -> Result<Option<ReadEnd>> {
        let mut sink = ThrottledSink { sink, throttle: self.throttle };
        self.database.read(&self.schema, &self.range, &self.logged, &mut sink).await
    }
}
