//! What every part of the snapshot knows of a table that is being read.

use std::collections::VecDeque;
use std::sync::Arc;

use pipeline_api::TableSchema;
use serde::{Deserialize, Serialize};

/// Why a table is read. A later one in this list does the work of an earlier one too.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// The sinks hold no row of the table yet.
    #[default]
    First,
    /// Old rows have gained a column's default, which only sinks that keep rows need.
    Backfill,
    /// Rows have changed in a way that the log does not show.
    Repair,
}

pub struct Table {
    pub schema: Arc<TableSchema>,
    pub purpose: Purpose,
    /// How many rows have been read and emitted.
    pub rows: u64,
    pub unverified: UnverifiedTransactions,
}

/// The transactions that the log has shown for a table and that no read is known to have seen.
#[derive(Default)]
pub struct UnverifiedTransactions {
    transactions: VecDeque<u64>,
    /// How many have been verified and removed.
    removed: usize,
}

impl UnverifiedTransactions {
    pub fn extend(&mut self, transactions: impl Iterator<Item = u64>) {
        for transaction in transactions {
            if self.transactions.back() != Some(&transaction) {
                self.transactions.push_back(transaction);
            }
        }
    }

    /// How many were ever added.
    pub fn total(&self) -> usize {
        self.removed + self.transactions.len()
    }

    /// Notes that a read has seen the first `count` that were ever added.
    pub fn mark_verified(&mut self, count: usize) {
        self.transactions.drain(..count.saturating_sub(self.removed));
        self.removed = self.removed.max(count);
    }

    pub fn to_vec(&self) -> Vec<u64> {
        self.transactions.iter().copied().collect()
    }
}
