//! Counts the rows of the open transaction, so that a checkpoint can fall inside it.
//!
//! **Invariant.** A table's rows of one transaction come in the same order each time the log is read. So a count tells
//! which of them have been emitted, even where they share one position.
//!
//! **Crashes.** A checkpoint may come while a resumed transaction is still skipping rows. It then stores the earlier
//! count, which is the higher one.

use ahash::AHashMap;

use super::position::{LogPosition, RowCounts};

pub struct TransactionTracker<P: LogPosition> {
    pub open: Option<P::Transaction>,
    /// How many rows of each table the open transaction has shown. The map is reused, so a transaction allocates nothing.
    shown: AHashMap<P::TableKey, u64>,
    /// How many of its rows were emitted before a restart, if any were.
    emitted_earlier: Option<RowCounts<P::TableKey>>,
}

impl<P: LogPosition> TransactionTracker<P> {
    pub fn new() -> Self {
        Self { open: None, shown: AHashMap::new(), emitted_earlier: None }
    }

    pub fn begin(&mut self, transaction: P::Transaction, position: &P) {
        self.emitted_earlier = position.partial_rows(&transaction);
        if self.emitted_earlier.is_some() {
            tracing::debug!("resuming inside a transaction, and skipping the rows of it that were emitted");
        }
        self.open = Some(transaction);
    }

    pub fn end(&mut self, position: &mut P) -> Option<P::Transaction> {
        if self.emitted_earlier.take().is_some() {
            position.clear_partial();
        }
        self.shown.clear();
        self.open.take()
    }

    pub fn rows_to_skip(&self, table: &P::TableKey) -> u64 {
        let Some(emitted) = self.emitted_earlier.as_ref().and_then(|counts| counts.get(table)) else { return 0 };
        let shown = self.shown.get(table).copied().unwrap_or(0);
        emitted.saturating_sub(shown)
    }

    pub fn count_rows(&mut self, table: &P::TableKey, rows: u64) {
        if let Some(shown) = self.shown.get_mut(table) {
            *shown += rows;
        } else {
            self.shown.insert(table.clone(), rows);
        }
    }

    pub fn counted_tables(&self) -> Vec<P::TableKey> {
        let mut tables: Vec<_> = self.shown.keys().cloned().collect();
        tables.sort_unstable();
        tables
    }

    /// Writes into a checkpoint's `position` how much of the open transaction has been emitted.
    pub fn record_partial(&self, position: &mut P) {
        let Some(transaction) = &self.open else { return };
        if self.shown.values().all(|rows| *rows == 0) {
            return;
        }

        let mut counts = self.emitted_earlier.clone().unwrap_or_default();
        for (table, shown) in &self.shown {
            let emitted = counts.entry(table.clone()).or_default();
            *emitted = (*emitted).max(*shown);
        }
        position.set_partial(transaction, counts);
    }
}
