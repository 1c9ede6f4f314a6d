//! A source that is open.

use std::collections::BTreeMap;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow_array::ArrayRef;
use async_trait::async_trait;

use super::{HeldBack, Lookup, Notes, SourceCondition, SourceProgress, SourceState};
use crate::{Event, Result, RowSet, TableId, TableSchema, UnreadableRecord};

/// For each table, a number that stays through a rename and differs once another table has its name. The numbers of its
/// partitions follow.
pub type Identities = BTreeMap<TableId, Vec<u64>>;

/// Emits a source's events, a step at a time.
///
/// The engine calls one method at a time. It repeats [`Self::step`], and between two steps it may take a
/// [`Self::checkpoint`]. Steps go on while the sinks commit that checkpoint, and then [`Self::confirm`] follows. The next
/// checkpoint comes only after that.
///
/// After any error the source is dropped, and opened again from the checkpoint that counts. The process may also be killed
/// at any moment. That checkpoint may be the last that was confirmed, or the one after it.
#[async_trait]
pub trait Source: Send {
    /// The tables that events are about. They change only after a step that has asked for a [replan](Step::replan).
    /// The engine converts a batch whose columns have other types than these.
    fn tables(&self) -> Vec<Arc<TableSchema>>;

    /// Emits a bounded amount of what is ready. If nothing is, it waits until `deadline` at most.
    async fn step(&mut self, output: &mut dyn Output, deadline: Instant) -> Result<Step>;

    /// The state from which [`crate::SourceConfig::open`] gives exactly the events that have not been emitted yet. It holds
    /// no secret, and every later release must be able to read it.
    fn checkpoint(&mut self) -> Result<SourceState>;

    /// The latest [`Self::checkpoint`] counts, so the source's own files need serve no earlier one.
    fn confirm(&mut self) -> Result<()> {
        Ok(())
    }

    /// Every sink has committed the checkpoint with this [position](SourceState::position), so the log before it may go.
    /// With a slow sink it lies before the checkpoint that was last confirmed, and may be of an earlier run.
    fn release(&mut self, _position: &serde_json::Value) -> Result<()> {
        Ok(())
    }

    /// Ends a run whose last checkpoint has been confirmed.
    async fn close(self: Box<Self>) -> Result<()>;

    /// A source with [`crate::Rereading::Snapshots`] has this. Without it, a re-snapshot is refused.
    fn as_resnapshot(&mut self) -> Option<&mut dyn Resnapshot> {
        None
    }

    /// The tables whose snapshot has not ended.
    fn copies(&self) -> Vec<CopyProgress> {
        Vec::new()
    }

    /// The tables that have yet to give some of the rows that they hold. A join waits once for those, so that it does not
    /// take a row for one that has no match.
    fn unloaded_tables(&self) -> BTreeSet<TableId> {
        let behind = self.partitions().iter().filter(|partition| partition.has_backlog && !partition.has_ended);
        self.copies().into_iter().map(|copy| copy.table).chain(behind.map(|behind| behind.table.clone())).collect()
    }

    /// When an identity changes, a step asks for a replan before that table's next event.
    fn identities(&self) -> Identities {
        Identities::new()
    }

    /// When a note changes, a step asks for a replan.
    fn notes(&self) -> Notes {
        Notes::new()
    }

    /// The tables that the file selects and that cannot be captured just now.
    fn held_back(&self) -> Vec<HeldBack> {
        Vec::new()
    }

    /// What keeps the server from sending its log, if that is known.
    fn obstacle(&self) -> Option<String> {
        None
    }

    /// The logs of the tables that have several. [`crate::Change::partition`] is an index into this list, which only grows.
    fn partitions(&self) -> &[Partition] {
        &[]
    }

    /// Stops reading these partitions, and reads all others. This only bounds the state of windows; rows are right without it.
    fn pause(&mut self, _partitions: &[u32]) {}

    /// Only a list of sources has this method and the following ones. It fails if two of them may give one table.
    fn check_tables(&self) -> Result<()> {
        Ok(())
    }

    /// The engine has made its plan from [`Self::tables`], and that plan has these lookups.
    fn planned(&mut self, _lookups: &[Lookup]) -> Result<()> {
        Ok(())
    }

    fn condition(&self, _table: &TableId) -> SourceCondition {
        SourceCondition::Flowing
    }

    fn progress(&self) -> Vec<SourceProgress> {
        Vec::new()
    }
}

/// Starts and stops snapshots beside the log. A checkpoint follows each call before the next step.
pub trait Resnapshot {
    /// Takes a re-snapshot of a table that the sinks hold, since the user wants every row again.
    fn copy_again(&mut self, table: &TableId) -> Result<()>;

    /// Takes a re-snapshot of at least these rows, of which the sinks need only those that differ.
    fn repair(&mut self, table: &TableId, rows: &RowSet) -> Result<()>;

    /// The re-snapshots that read only a part of their table, each with that part.
    fn parts(&mut self) -> Vec<(TableId, RowSet)>;

    /// The tables whose re-snapshot only fills a column.
    fn backfills(&mut self) -> Vec<TableId>;

    /// Starts no further read of these tables, until the next call. This may be called between any two steps.
    fn hold(&mut self, tables: BTreeSet<TableId>);

    /// Takes a snapshot of a table whose events the engine has been dropping. With `is_known`, the sinks hold earlier rows of it.
    fn copy_anew(&mut self, table: &TableId, is_known: bool) -> Result<()>;

    /// Takes a re-snapshot from the first row, of which only the sinks that keep rows need to hear.
    fn backfill(&mut self, table: &TableId) -> Result<()>;

    /// The tables whose re-snapshot is under way, or is likely to begin once the source has looked at its catalog. A
    /// step asks for a replan when a re-snapshot begins, and when a table leaves this set.
    fn unfinished(&mut self) -> BTreeSet<TableId>;

    /// Those of the [unfinished](Self::unfinished) tables whose old rows DDL has changed all at once. Readers should never
    /// see some of those rows changed and others not. A table may be told of only once.
    fn take_altered(&mut self) -> BTreeSet<TableId>;

    /// Gives up a table's snapshot, since the engine drops its events.
    fn cancel_copy(&mut self, table: &TableId);

    /// The columns that have been added with a constant default since the last call. The source reads nothing for them,
    /// unless [`Self::read_default`] is called.
    fn take_defaults(&mut self) -> Vec<ConstantDefault>;

    /// The tables that have gone on under a new name since the last call, with the same column ids and no gap in their
    /// changes. Each has a snapshot as a new table, which a sink that keeps its earlier rows does not need.
    fn take_renames(&mut self) -> Vec<Rename>;

    /// Does as [`Self::backfill`] for a default that cannot be given to every sink, if the source's settings allow that.
    fn read_default(&mut self, table: &TableId) -> Result<()>;
}

#[derive(Debug, Clone)]
pub struct Rename {
    pub from: TableId,
    pub to: TableId,
}

/// A new column in which every older row has the same value.
#[derive(Debug, Clone)]
pub struct ConstantDefault {
    pub table: TableId,
    pub column: u32,
    /// An array of that one value. It is `None` if the source cannot be sure of it.
    pub value: Option<ArrayRef>,
}

/// Where a source sends its events. A call waits while the sinks are behind.
#[async_trait]
pub trait Output: Send {
    async fn emit(&mut self, event: Event) -> Result<()>;

    /// Hands over a record that is not a row. This fails, unless the file has a dead-letter table.
    async fn reject(&mut self, record: UnreadableRecord) -> Result<()>;
}

/// How a source stands after a step.
#[derive(Debug, Clone, Copy, Default)]
pub struct Step {
    /// Only part of a transaction has been emitted. A checkpoint here is safe, but shows readers that part.
    pub inside_transaction: bool,
    /// An earlier run has emitted part of a transaction, which has yet to come again.
    pub is_resuming: bool,
    /// The position in the log, as a number that never falls.
    pub offset: u64,
    /// How far the log has been read behind the present. It is zero only on evidence that the source has nothing more.
    pub lag: Duration,
    /// A snapshot is under way.
    pub copying: bool,
    /// Everything that was committed before the source was opened has been emitted.
    pub caught_up: bool,
    /// The source will emit nothing more.
    pub finished: bool,
    /// The next step must wait for a checkpoint, because [`Source::tables`] may have changed. Every event before that
    /// checkpoint has the old schemas, and every event after it the new ones.
    pub replan: bool,
    /// Some source of a list is not being read, so `lag` is only that of the others.
    pub is_partial: bool,
    /// A source of a list is back, and the next session can open it.
    pub restart: bool,
}

/// How far a table's snapshot has come.
#[derive(Debug, Clone)]
pub struct CopyProgress {
    pub table: TableId,
    pub rows: u64,
    pub estimated_rows: u64,
}

/// One of the logs of a table that has several, such as a Kafka partition.
#[derive(Debug, Clone, Default)]
pub struct Partition {
    pub table: TableId,
    pub number: u32,
    /// People see this name, and window state stores it.
    pub name: String,
    /// The partition may hold records that have not been read.
    pub has_backlog: bool,
    pub has_ended: bool,
    /// When the source last looked for records, if that may be a while ago. Nothing is known of the time since.
    pub looked_at: Option<Instant>,
}
