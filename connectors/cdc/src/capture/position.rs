//! The contract of a source's own position type.

use std::collections::BTreeMap;
use std::hash::Hash;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A number of rows for each table.
pub type RowCounts<TableKey> = BTreeMap<TableKey, u64>;

/// Where a log continues. Its JSON is [`pipeline_api::SourceState::position`], so it is small and never null, and every
/// later release must be able to read it.
///
/// A position lies between two transactions, since a server sends only whole ones. It may also name one *partial*
/// transaction after it, with how many rows of each table have been emitted. The reader moves the position, and the
/// loop keeps the partial transaction.
pub trait LogPosition: Clone + Serialize + DeserializeOwned + Send + 'static {
    /// What the reader knows of an open transaction. It must identify the transaction also after a restart.
    type Transaction: Send;

    /// How the log names a table. Tables are flushed in this order.
    type TableKey: Clone + Ord + Hash + Send + Sync;

    /// The position as a number that never falls within a run. It is in the unit of [`crate::ReadEnd::position`].
    fn offset(&self) -> u64;

    /// The counts that [`Self::set_partial`] was given, if it was given this transaction. Every transaction is asked
    /// about, so the answer `None` must be cheap.
    fn partial_rows(&self, transaction: &Self::Transaction) -> Option<RowCounts<Self::TableKey>>;

    /// Records that the first `rows` of this transaction have been emitted. It replaces any earlier such record.
    fn set_partial(&mut self, transaction: &Self::Transaction, rows: RowCounts<Self::TableKey>);

    fn has_partial(&self) -> bool;

    /// Forgets the partial transaction, since it has ended.
    fn clear_partial(&mut self);
}
