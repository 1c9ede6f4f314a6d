//! The snapshot's queries, which run beside the log. Each has a ticket, by which a result that is no longer wanted is told.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;

use arrow_array::RecordBatch;
use pipeline_api::{ChangeBatch, Changes, Error, Result, TableId, TableSchema, UnreadableRecord, now_micros};
use tokio::task::{JoinError, JoinSet};

use crate::pace::{Pace, Paced};
use crate::spool::Spool;
use crate::{Database, Key, KeyRange, ReadEnd, RowSink, Settings, Table};

/// The transactions that the log has shown for a table and that no read is known to have seen.
#[derive(Default)]
pub struct Unverified {
    transactions: VecDeque<u64>,
    /// How many have been verified and removed.
    removed: usize,
}

impl Unverified {
    pub fn extend(&mut self, transactions: impl Iterator<Item = u64>) {
        for transaction in transactions {
            if self.transactions.back() != Some(&transaction) {
                self.transactions.push_back(transaction);
            }
        }
    }

    /// A read has seen the first `count` that were ever added.
    pub fn verified(&mut self, count: usize) {
        self.transactions.drain(..count.saturating_sub(self.removed));
        self.removed = self.removed.max(count);
    }

    fn count(&self) -> usize {
        self.removed + self.transactions.len()
    }

    fn to_vec(&self) -> Vec<u64> {
        self.transactions.iter().copied().collect()
    }
}

pub struct RangeRead {
    pub batches: Vec<RecordBatch>,
    pub rejected: Vec<UnreadableRecord>,
    pub bytes: usize,
    /// It stops here, and the rest of its range is read later.
    most_bytes: usize,
    /// It stopped at its last row, before the range's end.
    pub overflowed: bool,
    pub end: u64,
    /// For [`Unverified::verified`].
    pub verified: usize,
}

impl RowSink for RangeRead {
    fn accept(&mut self, rows: RecordBatch) -> Result<bool> {
        self.bytes += rows.get_array_memory_size();
        self.batches.push(rows);
        self.overflowed = self.bytes > self.most_bytes;
        Ok(!self.overflowed)
    }

    fn reject(&mut self, row: UnreadableRecord) -> Result<()> {
        self.rejected.push(row);
        Ok(())
    }
}

struct SpoolSink {
    schema: Arc<TableSchema>,
    spool: Spool,
    rejected: Vec<UnreadableRecord>,
}

/// Those of a table with no key wait in memory until its read has ended.
const MOST_REJECTED_ROWS: usize = 100_000;

impl RowSink for SpoolSink {
    fn accept(&mut self, rows: RecordBatch) -> Result<bool> {
        let changes = Changes::Read { time: now_micros(), backfill: false };
        self.spool.append(&ChangeBatch { schema: self.schema.clone(), rows, changes })?;
        Ok(true)
    }

    fn reject(&mut self, row: UnreadableRecord) -> Result<()> {
        if self.rejected.len() == MOST_REJECTED_ROWS {
            return Err(Error::fatal(format!(
                "over {MOST_REJECTED_ROWS} rows of {} fail, since {}\n  fix: correct them, or give the table a key",
                row.table, row.cause
            )));
        }
        self.rejected.push(row);
        Ok(())
    }
}

pub enum Outcome {
    WritersEnded,
    Boundary(Option<Key>),
    Range(RangeRead),
    Spooled(Spool, ReadEnd, Vec<UnreadableRecord>),
    /// The table has been altered, so nothing was read.
    Stale,
}

type Finished = (TableId, u64, Result<Outcome>);

pub struct Tasks {
    database: Arc<dyn Database>,
    parallelism: usize,
    queries: JoinSet<Finished>,
    /// These mostly sleep, and do not count against `parallelism`.
    waits: JoinSet<Finished>,
    finished: VecDeque<Result<Finished, JoinError>>,
    tickets: u64,
    most_range_bytes: usize,
    pace: Option<Arc<Pace>>,
}

impl Tasks {
    pub fn new(database: Arc<dyn Database>, settings: &Settings) -> Self {
        Self {
            database,
            parallelism: settings.parallelism,
            queries: JoinSet::new(),
            waits: JoinSet::new(),
            finished: VecDeque::new(),
            tickets: 0,
            most_range_bytes: 2 * settings.range_size.bytes,
            pace: settings.rows_per_second.map(|rate| Arc::new(Pace::new(rate))),
        }
    }

    pub fn database(&self) -> &dyn Database {
        &*self.database
    }

    pub fn has_room(&self) -> bool {
        self.queries.len() < self.parallelism && self.pace.as_ref().is_none_or(|pace| pace.allows_read())
    }

    /// Returns when a task has finished. Safe to cancel.
    pub async fn wait(&mut self) {
        if self.finished.is_empty() {
            tokio::select! {
                Some(finished) = self.queries.join_next() => self.finished.push_back(finished),
                Some(finished) = self.waits.join_next() => self.finished.push_back(finished),
                else => std::future::pending().await,
            }
        }
    }

    pub fn take_finished(&mut self) -> Result<Option<Finished>> {
        let next = self.finished.pop_front().or_else(|| self.queries.try_join_next());
        let next = next.or_else(|| self.waits.try_join_next());
        next.transpose().map_err(|cause| Error::fatal(format!("a snapshot read failed: {cause}")))
    }

    fn ticketed<Work: Future<Output = Result<Outcome>> + Send + 'static>(
        &mut self,
        table: &Table,
        work: impl FnOnce(Arc<dyn Database>, Arc<TableSchema>) -> Work,
    ) -> Pin<Box<dyn Future<Output = Finished> + Send>> {
        self.tickets += 1;
        let id = table.schema.id.clone();
        let ticket = self.tickets;
        let work = work(self.database.clone(), table.schema.clone());
        Box::pin(async move { (id, ticket, work.await) })
    }

    pub fn await_writers(&mut self, table: &Table) -> u64 {
        let task = self.ticketed(table, |database, schema| async move {
            database.await_writers(&schema).await.map(|()| Outcome::WritersEnded)
        });
        self.waits.spawn(task);
        self.tickets
    }

    pub fn measure(&mut self, table: &Table, range: KeyRange, rows: u64) -> u64 {
        let task = self.ticketed(table, |database, schema| async move {
            database.boundary(&schema, &range, rows).await.map(Outcome::Boundary)
        });
        self.queries.spawn(task);
        self.tickets
    }

    pub fn read_range(&mut self, table: &Table, range: KeyRange) -> u64 {
        let logged = table.unverified.to_vec();
        let verified = table.unverified.count();
        let most_bytes = self.most_range_bytes;
        let pace = self.pace.clone();
        let task = self.ticketed(table, |database, schema| async move {
            let mut read = RangeRead {
                batches: Vec::new(),
                rejected: Vec::new(),
                bytes: 0,
                most_bytes,
                overflowed: false,
                end: 0,
                verified,
            };
            let end = database.read(&schema, &range, &logged, &mut Paced(&mut read, pace)).await?;
            Ok(end.map_or(Outcome::Stale, |end| Outcome::Range(RangeRead { end: end.position, ..read })))
        });
        self.queries.spawn(task);
        self.tickets
    }

    pub fn read_to_spool(&mut self, table: &Table, spool: Spool) -> u64 {
        let logged = table.unverified.to_vec();
        let pace = self.pace.clone();
        let task = self.ticketed(table, |database, schema| async move {
            let mut sink = SpoolSink { schema: schema.clone(), spool, rejected: Vec::new() };
            let end = database.read(&schema, &KeyRange::default(), &logged, &mut Paced(&mut sink, pace)).await?;
            sink.spool.sync()?;
            Ok(end.map_or(Outcome::Stale, |end| Outcome::Spooled(sink.spool, end, sink.rejected)))
        });
        self.queries.spawn(task);
        self.tickets
    }
}
