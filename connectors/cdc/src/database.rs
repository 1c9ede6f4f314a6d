use arrow_array::RecordBatch;
use async_trait::async_trait;
use pipeline_api::{Change, Result, TableSchema, UnreadableRecord};
use serde::{Deserialize, Serialize};

/// A key as text, a string for each column.
pub type Key = Vec<String>;

/// Keys in the database's own order. `None` is an open end.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct KeyRange {
    pub after: Option<Key>,
    pub through: Option<Key>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReadEnd {
    /// A position that the log will reach, and that lies after every commit which the read saw.
    pub position: u64,
    /// Which transactions it saw, for [`Database::unseen`].
    pub view: String,
}

pub trait RowSink: Send {
    /// Returns whether it wants more.
    fn accept(&mut self, rows: RecordBatch) -> Result<bool>;

    /// Takes a row that cannot be decoded. It fails like any other row when its range is emitted.
    fn reject(&mut self, _row: UnreadableRecord) -> Result<()> {
        Ok(())
    }
}

/// What the snapshot needs from a database. No call may block the database's writers.
#[async_trait]
pub trait Database: Send + Sync + 'static {
    /// Returns once every transaction that is writing to the table now has ended and can be seen.
    async fn await_writers(&self, table: &TableSchema) -> Result<()>;

    /// The key of the range's `rows`th row, if it has one below its upper end.
    async fn boundary(&self, table: &TableSchema, range: &KeyRange, rows: u64) -> Result<Option<Key>>;

    /// Reads the range in key order, in batches of about a megabyte, all from one view of the table.
    /// That view must include the transactions in `logged`, which the log can show before readers see them.
    /// Returns `None`, after a pause, if the table is no longer as `table` says: the log has yet to show that change.
    /// Also if the read has given way to another session, and then the rows that it gave do not count.
    async fn read(
        &self,
        table: &TableSchema,
        range: &KeyRange,
        logged: &[u64],
        rows: &mut dyn RowSink,
    ) -> Result<Option<ReadEnd>>;

    /// For each key, how many of the `boundaries` are less than it.
    async fn locate(&self, table: &TableSchema, boundaries: &[&Key], keys: &[Key]) -> Result<Vec<usize>>;

    /// For each change, whether that read missed it.
    fn unseen(&self, read: &ReadEnd, changes: &[Change]) -> Result<Vec<bool>>;
}
