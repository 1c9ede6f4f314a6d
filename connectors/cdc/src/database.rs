//! The contract of the reads from which a snapshot is made.

use arrow_array::RecordBatch;
use async_trait::async_trait;
use pipeline_api::{Change, Result, RowSet, TableSchema, UnreadableRecord};
use serde::{Deserialize, Serialize};

/// A key as [`pipeline_api::text::key`] writes it: a string for each column.
pub type Key = Vec<String>;

/// The keys above `after`, up to and including `through`, in the database's own order. `None` is an open end.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct KeyRange {
    pub after: Option<Key>,
    pub through: Option<Key>,
    /// If this is set, the range has only these rows. The set [fits](RowSet::fits) the table.
    pub part: Option<RowSet>,
}

/// Where a read stands in the log. Checkpoints store it for a table with no key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReadEnd {
    /// An offset that lies after every commit which the read saw. [`crate::LogReader::applied_offset`] must reach it
    /// even if nobody writes.
    pub position: u64,
    /// Which transactions the read saw, in any form that [`Database::unseen`] understands.
    pub view: String,
}

/// Takes the rows of a read.
pub trait RowSink: Send {
    /// Takes a batch that is not empty, and returns whether the read is to go on.
    fn accept(&mut self, rows: RecordBatch) -> Result<bool>;

    /// Takes a row that cannot be decoded. It fails like any other row when its range is emitted.
    fn reject(&mut self, _row: UnreadableRecord) -> Result<()> {
        Ok(())
    }
}

/// What the snapshot needs from a database.
///
/// For each table, the snapshot first calls [`Self::await_writers`]. It then cuts the keys into ranges with
/// [`Self::boundary`], and [reads](Self::read) each range. A table with no key is read whole, in one call.
///
/// Those three run on tasks of their own, several at once, while the log is being followed. Any of them may be
/// cancelled, and its result may be thrown away. The log waits for [`Self::locate`] and [`Self::unseen`], so those two
/// must not wait for the log. No call may block the database's writers. An error ends the run.
///
/// A key whose columns are all integers must be ordered by their values, since the snapshot compares those itself.
#[async_trait]
pub trait Database: Send + Sync + 'static {
    /// Returns once every transaction that is writing to the table now has ended and can be seen. That includes each
    /// one that the log has shown so far, in this run or an earlier one.
    async fn await_writers(&self, table: &TableSchema) -> Result<()>;

    /// The key of the range's `rows`th row, counted from 1, if it has one below its upper end. This only sizes ranges,
    /// so any key inside the range is safe, and so is `None`.
    async fn boundary(&self, table: &TableSchema, range: &KeyRange, rows: u64) -> Result<Option<Key>>;

    /// Reads the range in key order, in batches of about a megabyte, all from one view of the table. It stops early,
    /// and still returns its end, when `rows` wants no more.
    ///
    /// The view must include the transactions in `logged`, which the log can show before readers see them. They are
    /// named by [`Change::transaction`].
    ///
    /// Returns `None`, after a pause, if the table is no longer as `table` says, or if the read has given way to another
    /// session. The rows that it gave then do not count, and the range is read again.
    async fn read(
        &self,
        table: &TableSchema,
        range: &KeyRange,
        logged: &[u64],
        rows: &mut dyn RowSink,
    ) -> Result<Option<ReadEnd>>;

    /// For each key, how many of the `boundaries` are less than it. The boundaries are in rising order, and there is at
    /// least one. It is not called for a key of integers.
    async fn locate(&self, table: &TableSchema, boundaries: &[&Key], keys: &[Key]) -> Result<Vec<usize>>;

    /// For each change, whether that read missed it. It is called only for a table with no key, and must be exact, also
    /// for a read of an earlier run.
    fn unseen(&self, read: &ReadEnd, changes: &[Change]) -> Result<Vec<bool>>;
}
