//! Looks through the log that has not been taken yet, for later changes of the rows whose large values have been read.

use std::collections::BTreeSet;
use std::time::Duration;

use ahash::AHashMap;
use bytes::Bytes;
use pipeline_api::Result;
use tokio::time::{Instant, timeout_at};

use crate::catalog::Table;
use crate::client::split_message;
use crate::evolve;
use crate::log::Replication;
use crate::log::pgoutput::{self, Field, Message};
use crate::lsn::Lsn;
use crate::source::changes::key_digest;

const MOST_BYTES: usize = 8 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(2);

pub struct Lookahead<'a> {
    /// What is left of the chunk that is being taken.
    pub unread: Bytes,
    pub replication: &'a mut Replication,
    /// The transaction that `unread` begins in.
    pub transaction: Option<u32>,
}

/// What follows for one key.
#[derive(Default)]
pub struct LaterChanges {
    /// The columns that are written, or all if the row goes.
    pub written: BTreeSet<usize>,
    pub last_transaction: Option<u32>,
}

#[derive(Default)]
pub struct Outlook {
    /// By the digest of the key. One that is absent has no change in what was looked through.
    pub keys: AHashMap<u64, LaterChanges>,
    /// The log was looked through as far as the mark.
    pub is_complete: bool,
}

impl Lookahead<'_> {
    pub async fn scan(&mut self, table: &Table, keys: &BTreeSet<u64>, mark: Lsn) -> Result<Outlook> {
        let deadline = Instant::now() + LONGEST_WAIT;
        let mut scan = Scan { table, keys, mark, transaction: self.transaction, outlook: Outlook::default() };
        let mut chunk = self.unread.clone();
        let mut bytes = 0;
        for index in 0.. {
            bytes += chunk.len();
            if !scan.take(&chunk)? || bytes >= MOST_BYTES {
                break;
            }
            let Ok(Some(next)) = timeout_at(deadline, self.replication.peek(index)).await else { break };
            chunk = next;
        }
        Ok(scan.outlook)
    }
}

struct Scan<'a> {
    table: &'a Table,
    keys: &'a BTreeSet<u64>,
    mark: Lsn,
    transaction: Option<u32>,
    outlook: Outlook,
}

impl Scan<'_> {
    /// Returns whether it wants more.
    fn take(&mut self, mut unread: &[u8]) -> Result<bool> {
        let every_column = 0..self.table.attributes.len();
        while let Some((tag, body, rest)) = split_message(unread) {
            unread = rest;
            if tag != b'd' {
                return Ok(false);
            }
            match pgoutput::parse(body)? {
                Message::Begin { commit: position, .. } | Message::Keepalive { position }
                    if self.transaction.is_none() && position >= self.mark =>
                {
                    self.outlook.is_complete = true;
                    return Ok(false);
                }
                Message::Begin { transaction, .. } => self.transaction = Some(transaction),
                Message::Commit { .. } => self.transaction = None,
                Message::Relation(relation)
                    if relation.oid == self.table.oid && !evolve::fits(self.table, &relation) =>
                {
                    return Ok(false);
                }
                Message::Truncate { tables } if tables.contains(&self.table.oid) => {
                    for key in self.keys {
                        self.outlook.keys.entry(*key).or_default().written.extend(every_column.clone());
                    }
                    return Ok(false);
                }
                Message::Row(row) if row.table == self.table.oid => {
                    let key = key_digest(&self.table.schema, row.old.or(row.new));
                    if !self.keys.contains(&key) {
                        continue;
                    }
                    let later = self.outlook.keys.entry(key).or_default();
                    later.last_transaction = self.transaction;
                    match row.new.filter(|new| row.is_update && key_digest(&self.table.schema, Some(*new)) == key) {
                        Some(new) => {
                            let written = new.fields().enumerate().filter(|(_, field)| *field != Field::Unchanged);
                            later.written.extend(written.map(|(column, _)| column));
                        }
                        None => later.written.extend(every_column.clone()),
                    }
                }
                _ => {}
            }
        }
        Ok(true)
    }
}
