//! A database with a log. As in a real one, the log shows a transaction a while before readers see it.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::definition::{Definition, Row};

/// The tables by their names.
pub type Tables = BTreeMap<String, Table>;

#[derive(Debug, Clone)]
pub struct Table {
    pub definition: Definition,
    /// The rows by their ids.
    pub rows: BTreeMap<i64, Row>,
}

#[derive(Debug, Clone)]
pub struct Record {
    /// This rises through the log, and no two records share it.
    pub serial: i64,
    pub table: String,
    pub operation: Operation,
}

#[derive(Debug, Clone)]
pub enum Operation {
    Change {
        old: Option<Row>,
        new: Option<Row>,
    },
    Truncate,
    /// The table appears, with rows that the log does not show.
    Create(Definition),
    Alter(Definition),
    /// The rows with these ids have gone. A reader may use only the fact that something has happened.
    Rewrite {
        removed: Vec<i64>,
    },
}

struct Transaction {
    records: Vec<Record>,
    tables_after: Tables,
    visible_at: Instant,
}

/// Transactions are numbered from 1. An offset in the log is the number of the transaction before it.
#[derive(Default)]
pub struct Database {
    log: Vec<Transaction>,
    /// The log before this offset has been released, and cannot be read.
    pub confirmed: u64,
    /// A savepoint keeps the log from this offset on, whatever is confirmed.
    pub kept_from: Option<u64>,
}

impl Database {
    pub fn commit(&mut self, records: Vec<Record>, tables_after: Tables, visible_at: Instant) {
        let visible_at = self.log.last().map_or(visible_at, |previous| previous.visible_at.max(visible_at));
        self.log.push(Transaction { records, tables_after, visible_at });
    }

    pub fn head(&self) -> u64 {
        self.log.len() as u64
    }

    /// The offset before which readers see every transaction now.
    pub fn visible_head(&self) -> u64 {
        let now = Instant::now();
        self.log.partition_point(|transaction| transaction.visible_at <= now) as u64
    }

    pub fn has_log_from(&self, offset: u64) -> bool {
        offset >= self.kept_from.unwrap_or(self.confirmed)
    }

    pub fn records(&self, transaction: u64) -> &[Record] {
        &self.transaction(transaction).records
    }

    /// Every record, with the number of its transaction.
    pub fn all_records(&self) -> impl Iterator<Item = (u64, &Record)> {
        (1..=self.head()).flat_map(|number| self.records(number).iter().map(move |record| (number, record)))
    }

    pub fn visible_at(&self, transaction: u64) -> Instant {
        self.transaction(transaction).visible_at
    }

    pub fn tables_at(&self, offset: u64) -> &Tables {
        &self.transaction(offset).tables_after
    }

    pub fn tables(&self) -> &Tables {
        self.tables_at(self.head())
    }

    fn transaction(&self, number: u64) -> &Transaction {
        &self.log[number as usize - 1]
    }
}
