//! Copies tables without locks while their log is being followed. It is written once, for every [`Database`].
//!
//! **Invariant.** Each key's events form one valid history: one read or insert, then each later change once.
//!
//! A source passes every logged event through [`Snapshot::absorb`], and calls [`Snapshot::advance`] between
//! transactions. Both run on the source's task, so a range opens and is emitted at an exact point of the log.
//! `keyed` and `keyless` say how each kind of table keeps the invariant.
//!
//! **Crashes.** [`Snapshot::checkpoint`] records only what has been emitted. Reads under way are forgotten, and the
//! changes that were dropped or kept for them are in the next read, because each start waits for the table's writers.

mod database;
mod fold;
mod keyed;
mod keyless;
mod options;
mod pace;
mod ranges;
mod scan;
mod spool;
mod tasks;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use pipeline_api::{CopyProgress, Event, Output, Result, SourceContext, TableId, TableSchema};
use serde::{Deserialize, Serialize};

pub use database::{Database, Key, KeyRange, ReadEnd, RowSink};
use keyed::KeyedCopy;
use keyless::KeylessCopy;
pub use options::{CaptureOptions, SKIP_LOG, unsettled};
pub use scan::scan;
use tasks::{Outcome, Tasks, Unverified};

/// Tables are started in order, this many at a time, so that one with a long-running writer holds up no other.
const STARTED_TABLES: usize = 16;

const RANGE_BYTES: usize = 10 << 20;
/// What all open ranges aim at. Each may take twice its part for rows, and as much for changes.
const OPEN_RANGES_BYTES: usize = 3 * RANGE_BYTES;

/// A range aims at the smaller of the two.
#[derive(Debug, Clone, Copy)]
pub struct RangeSize {
    rows: u64,
    bytes: usize,
}

pub struct Settings {
    /// For the spools of tables with no key.
    pub folder: PathBuf,
    pub parallelism: usize,
    pub range_size: RangeSize,
    pub rows_per_second: Option<u64>,
    /// Whether the startup mode lets a table be copied without being asked to.
    pub copies: bool,
    /// Whether a sink holds rows that would lack a new column's default.
    pub backfills: bool,
}

impl Settings {
    pub fn new(context: &SourceContext, options: &CaptureOptions, copies: bool) -> Self {
        let (&SourceContext { folder, parallelism, budget, backfills, .. }, rows_per_second) =
            (context, options.rows_per_second);
        let range_size = RangeSize {
            // A quarter of a second's worth, so that the pace is even.
            rows: rows_per_second.map_or(options.range_rows, |rate| rate.div_ceil(4).min(options.range_rows)),
            bytes: ((budget.part(OPEN_RANGES_BYTES) + budget.surplus() / 16) / (parallelism + 1)).min(RANGE_BYTES),
        };
        Self { folder: folder.to_owned(), parallelism, range_size, rows_per_second, copies, backfills }
    }
}

/// Why a table is copied. A later one in this list does the work of an earlier one too.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    #[default]
    First,
    /// Old rows have gained a column's default, which only sinks that keep rows need.
    Backfill,
    /// Rows have changed in a way that the log does not show.
    Repair,
}

/// How far one table's copy has come, as a checkpoint stores it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    purpose: Purpose,
    /// The sinks have yet to be told that the table is being copied again.
    unannounced: bool,
    /// A further copy, to start when this one ends.
    next: Option<Purpose>,
    rows: u64,
    emitted: Vec<ranges::StoredRange>,
    spooled: Option<keyless::Spooled>,
}

/// Where the log stands, between two transactions.
#[derive(Debug, Clone, Copy)]
pub struct LogHead {
    /// Every transaction that committed before it has been absorbed.
    pub position: u64,
    /// A read that starts now will not wait long for the log to pass its end.
    pub is_current: bool,
}

enum Method {
    Keyed(KeyedCopy),
    Keyless(KeylessCopy),
}

#[derive(PartialEq)]
enum Stage {
    AwaitingCheckpoint,
    Announcing,
    Queued,
    AwaitingWriters(u64),
    Reading,
}

/// What both methods need to know of a table.
struct Table {
    schema: Arc<TableSchema>,
    purpose: Purpose,
    rows: u64,
    unverified: Unverified,
}

struct TableCopy {
    table: Table,
    next: Option<Purpose>,
    stage: Stage,
    method: Method,
}

impl TableCopy {
    fn progress(&self) -> Result<Progress> {
        let (emitted, spooled) = match &self.method {
            Method::Keyed(keyed) => (keyed.emitted(), None),
            Method::Keyless(keyless) => (Vec::new(), keyless.checkpoint()?),
        };
        let unannounced = matches!(self.stage, Stage::AwaitingCheckpoint | Stage::Announcing);
        Ok(Progress {
            purpose: self.table.purpose,
            unannounced,
            next: self.next,
            rows: self.table.rows,
            emitted,
            spooled,
        })
    }

    fn has_emitted(&self) -> bool {
        match &self.method {
            Method::Keyed(keyed) => keyed.has_emitted(),
            Method::Keyless(keyless) => keyless.is_emitting(),
        }
    }

    fn spool_name(&self) -> Option<&str> {
        if let Method::Keyless(keyless) = &self.method { keyless.spool_name() } else { None }
    }
}

pub struct Snapshot {
    settings: Settings,
    tasks: Tasks,
    copies: BTreeMap<TableId, TableCopy>,
    /// Spools that the latest checkpoint names.
    checkpointed_spools: Vec<String>,
}

impl Snapshot {
    pub fn new(database: Arc<dyn Database>, settings: Settings) -> Self {
        let tasks = Tasks::new(database, &settings);
        Self { settings, tasks, copies: BTreeMap::new(), checkpointed_spools: Vec::new() }
    }

    /// Starts a table's first copy, or continues any copy from a checkpoint.
    pub fn copy(&mut self, schema: Arc<TableSchema>, progress: Progress) -> Result<()> {
        let method = if schema.key.is_empty() {
            Method::Keyless(KeylessCopy::resume(&self.settings.folder, progress.spooled)?)
        } else {
            Method::Keyed(KeyedCopy::resume(progress.emitted, self.settings.range_size))
        };
        let stage = if progress.unannounced { Stage::AwaitingCheckpoint } else { Stage::Queued };
        let table = Table { schema, purpose: progress.purpose, rows: progress.rows, unverified: Unverified::default() };
        self.copies.insert(table.schema.id.clone(), TableCopy { table, next: progress.next, stage, method });
        Ok(())
    }

    /// Copies a table of which the sinks hold rows already. An unfinished first copy ends before that.
    pub fn copy_again(&mut self, schema: Arc<TableSchema>, purpose: Purpose) -> Result<()> {
        match self.copies.get_mut(&schema.id) {
            Some(copy) if copy.table.purpose == Purpose::First && copy.has_emitted() => {
                copy.next = copy.next.max(Some(purpose));
                Ok(())
            }
            running => {
                let purpose = running.map_or(purpose, |copy| purpose.max(copy.table.purpose));
                self.restart(schema, purpose)
            }
        }
    }

    /// Acts on a change to old rows that the log does not show, as far as the settings allow, and says so.
    pub fn recopy(&mut self, schema: Arc<TableSchema>, purpose: Purpose, reason: &str) -> Result<()> {
        let id = &schema.id;
        if purpose == Purpose::Backfill && !self.settings.backfills {
            return Ok(());
        }
        if !self.settings.copies {
            tracing::warn!(
                "old rows of {id} may differ from the source, because {reason}. `pipeline resnapshot FILE {id}` copies it"
            );
            return Ok(());
        }
        tracing::warn!("copying {id} again, because {reason}");
        self.copy_again(schema, purpose)
    }

    /// Starts on a table that is not being captured. With `is_known`, the sinks hold rows of it from earlier.
    pub fn begin(&mut self, schema: Arc<TableSchema>, is_known: bool) -> Result<()> {
        if is_known { self.restart(schema, Purpose::Repair) } else { self.copy(schema, Progress::default()) }
    }

    /// Copies a table again from its first row, whatever is under way.
    fn restart(&mut self, schema: Arc<TableSchema>, purpose: Purpose) -> Result<()> {
        let is_keyed = !schema.key.is_empty();
        let purpose = match self.copies.get(&schema.id) {
            Some(copy) if copy.table.purpose == Purpose::First && !copy.has_emitted() => Purpose::First,
            // Without a key, changes are dropped until the read, so every sink needs its rows.
            _ if !is_keyed => Purpose::Repair,
            _ => purpose,
        };
        let unannounced = is_keyed && purpose != Purpose::First;
        self.copy(schema, Progress { purpose, unannounced, ..Progress::default() })
    }

    /// The table has been altered, so reads under way start again. Unless it `keeps_key_order`, the whole copy does.
    pub fn reshape(&mut self, schema: Arc<TableSchema>, keeps_key_order: bool) -> Result<()> {
        let Some(copy) = self.copies.get(&schema.id) else { return Ok(()) };
        match copy.progress()? {
            progress @ Progress { spooled: None, .. } if keeps_key_order => self.copy(schema, progress),
            _ => self.restart(schema, Purpose::Repair),
        }
    }

    /// The table is no longer captured.
    pub fn forget(&mut self, id: &TableId) {
        self.copies.remove(id);
    }

    pub fn is_done(&self) -> bool {
        self.copies.is_empty()
    }

    /// Whether a table waits for a checkpoint before it is copied again.
    pub fn needs_checkpoint(&self) -> bool {
        self.copies.values().any(|copy| copy.stage == Stage::AwaitingCheckpoint)
    }

    /// Emits what must come first after a checkpoint. A source calls it at the start of each step.
    pub async fn announce(&mut self, output: &mut dyn Output) -> Result<()> {
        for copy in self.copies.values_mut().filter(|copy| copy.stage == Stage::Announcing) {
            let started =
                if copy.table.purpose == Purpose::Backfill { Event::BackfillStarted } else { Event::RecopyStarted };
            output.emit(started(copy.table.schema.clone())).await?;
            copy.stage = Stage::Queued;
        }
        Ok(())
    }

    /// Takes the next logged event, and emits what is neither dropped nor kept for a read.
    pub async fn absorb(&mut self, event: Event, output: &mut dyn Output) -> Result<()> {
        let id = event.schema().id.clone();
        let Some(copy) = self.copies.get_mut(&id) else { return output.emit(event).await };
        let Event::Changes(batch) = event else {
            // After a TRUNCATE every row comes through the log, so there is nothing left to read.
            output.emit(event).await?;
            return self.finish(&id, output).await.map(drop);
        };
        // Waiting for the writers takes care of the transactions before it.
        if matches!(copy.stage, Stage::AwaitingWriters(_) | Stage::Reading) {
            copy.table.unverified.extend(batch.iter().map(|change| change.transaction));
        }
        match &mut copy.method {
            Method::Keyed(keyed) => keyed.absorb(&copy.table, batch, self.tasks.database(), output).await,
            Method::Keyless(keyless) => keyless.absorb(&batch),
        }
    }

    /// Returns when [`Snapshot::advance`] has something to do although the log has not moved. Safe to cancel.
    pub async fn wakeup(&mut self) {
        let is_emitting = |copy: &TableCopy| matches!(&copy.method, Method::Keyless(keyless) if keyless.is_emitting());
        if !self.copies.values().any(is_emitting) {
            self.tasks.wait().await;
        }
    }

    /// Starts reads, and emits those whose end the log has passed.
    pub async fn advance(&mut self, log: LogHead, output: &mut dyn Output) -> Result<()> {
        while let Some((id, ticket, outcome)) = self.tasks.take_finished()? {
            let Some(copy) = self.copies.get_mut(&id) else { continue };
            match (outcome?, &mut copy.method) {
                (Outcome::WritersEnded, _) if copy.stage == Stage::AwaitingWriters(ticket) => {
                    copy.stage = Stage::Reading
                }
                (Outcome::Boundary(key), Method::Keyed(keyed)) => keyed.measured(ticket, key),
                (Outcome::Range(read), Method::Keyed(keyed)) => keyed.read(&mut copy.table, ticket, read),
                (Outcome::Spooled(rows, end, rejected), Method::Keyless(keyless)) => {
                    keyless.read(ticket, rows, end, rejected)
                }
                (Outcome::Stale, Method::Keyed(keyed)) => keyed.abandon(ticket),
                (Outcome::Stale, Method::Keyless(keyless)) => keyless.abandon(ticket),
                _ => {}
            }
        }
        // Reads start first, so that the database works while the sinks take what is emitted.
        self.start_reads(log)?;
        let mut finished = Vec::new();
        for (id, copy) in &mut self.copies {
            let table = &mut copy.table;
            let database = self.tasks.database();
            let is_done = match &mut copy.method {
                Method::Keyed(keyed) => keyed.emit(table, log.position, database, output).await?,
                Method::Keyless(keyless) => keyless.emit(table, log.position, database, output).await?,
            };
            finished.extend(is_done.then(|| id.clone()));
        }
        for id in finished {
            if let Some(TableCopy { table, next: Some(purpose), .. }) = self.finish(&id, output).await? {
                self.restart(table.schema, purpose)?;
            }
        }
        self.start_reads(log)
    }

    fn start_reads(&mut self, log: LogHead) -> Result<()> {
        let open_ranges =
            |copy: &TableCopy| if let Method::Keyed(keyed) = &copy.method { keyed.open_ranges() } else { 0 };
        // An open range stays in memory until the log passes its end. Far behind, one is enough to make progress.
        let has_large_rows = |copy: &TableCopy| matches!(&copy.method, Method::Keyed(keyed) if keyed.has_large_rows);
        let most_open =
            if log.is_current && !self.copies.values().any(has_large_rows) { self.settings.parallelism + 1 } else { 1 };
        let mut room = most_open.saturating_sub(self.copies.values().map(open_ranges).sum());
        for copy in self.copies.values_mut().take(STARTED_TABLES) {
            match (&copy.stage, &mut copy.method) {
                (Stage::Queued, _) => copy.stage = Stage::AwaitingWriters(self.tasks.await_writers(&copy.table)),
                (Stage::AwaitingCheckpoint | Stage::Announcing | Stage::AwaitingWriters(_), _) => {}
                (Stage::Reading, Method::Keyed(keyed)) => keyed.start_reads(&copy.table, &mut self.tasks, &mut room),
                (Stage::Reading, Method::Keyless(keyless)) => {
                    keyless.start_read(&copy.table, &mut self.tasks, &self.settings.folder)?;
                }
            }
        }
        Ok(())
    }

    async fn finish(&mut self, id: &TableId, output: &mut dyn Output) -> Result<Option<TableCopy>> {
        let Some(copy) = self.copies.remove(id) else { return Ok(None) };
        tracing::info!("copied {id}: {} rows", copy.table.rows);
        if copy.table.purpose != Purpose::First && matches!(copy.method, Method::Keyed(_)) {
            output.emit(Event::RecopyEnded(copy.table.schema.clone())).await?;
        }
        Ok(Some(copy))
    }

    /// The progress of each unfinished table. Whatever it refers to is on disk when this returns.
    pub fn checkpoint(&mut self) -> Result<BTreeMap<TableId, Progress>> {
        self.checkpointed_spools = self.copies.values().filter_map(TableCopy::spool_name).map(str::to_owned).collect();
        for copy in self.copies.values_mut().filter(|copy| copy.stage == Stage::AwaitingCheckpoint) {
            copy.stage = Stage::Announcing;
        }
        self.copies.iter().map(|(id, copy)| Ok((id.clone(), copy.progress()?))).collect()
    }

    /// The latest checkpoint is committed: removes the spools that neither it nor a running copy needs.
    pub fn confirm(&self) -> Result<()> {
        let running = self.copies.values().filter_map(TableCopy::spool_name);
        let needed: Vec<&str> = running.chain(self.checkpointed_spools.iter().map(String::as_str)).collect();
        spool::remove_others(&self.settings.folder, &needed)
    }

    pub fn copies(&self, estimated_rows: impl Fn(&TableId) -> u64) -> Vec<CopyProgress> {
        let progress = |(id, copy): (&TableId, &TableCopy)| CopyProgress {
            table: id.clone(),
            rows: copy.table.rows,
            estimated_rows: estimated_rows(id),
        };
        self.copies.iter().map(progress).collect()
    }
}
