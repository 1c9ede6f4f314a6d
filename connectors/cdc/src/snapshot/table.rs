//! What every part of the snapshot knows of a table that is being read.

use std::collections::VecDeque;
use std::sync::Arc;

use pipeline_api::{Recopy, RecopyCause, RowSet, TableSchema};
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
    /// The user has asked for every row.
    Request,
}

/// Which rows of a table are read, and why.
#[derive(Debug, Clone, Default)]
pub struct Job {
    pub purpose: Purpose,
    /// Only a repair may read less than the whole table.
    pub part: Option<RowSet>,
}

impl Job {
    pub fn whole(purpose: Purpose) -> Self {
        Self { purpose, part: None }
    }

    pub fn repair(rows: &RowSet) -> Self {
        Self { purpose: Purpose::Repair, part: (!rows.is_all()).then(|| rows.clone()) }
    }

    /// A job that does the work of both.
    pub fn and(mut self, other: Option<&Self>) -> Self {
        let Some(other) = other else { return self };
        self.purpose = self.purpose.max(other.purpose);
        match (&mut self.part, &other.part) {
            (Some(part), Some(other)) => part.add(other),
            _ => self.part = None,
        }
        self
    }

    /// Whether the reads and the logged changes of this table can be kept to the job's part.
    pub fn fits(&self, schema: &TableSchema) -> bool {
        self.part.as_ref().is_none_or(|part| part.fits(schema) && (schema.key.is_empty() || part.goes_by_key(schema)))
    }
}

pub struct Table {
    pub schema: Arc<TableSchema>,
    pub job: Job,
    /// How many rows have been read and emitted.
    pub rows: u64,
    pub unverified: UnverifiedTransactions,
}

impl Table {
    /// What the sinks are told of a re-snapshot.
    pub fn recopy(&self) -> Recopy {
        let cause = match self.job.purpose {
            Purpose::Backfill => RecopyCause::Backfill,
            Purpose::Repair => RecopyCause::Repair,
            Purpose::First | Purpose::Request => RecopyCause::Request,
        };
        Recopy { schema: self.schema.clone(), cause, rows: self.job.part.clone().unwrap_or_else(RowSet::all) }
    }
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
