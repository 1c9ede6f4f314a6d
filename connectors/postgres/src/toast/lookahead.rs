//! Looks through the log that has not been taken yet, for later changes of the rows whose TOAST values have been fetched.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::time::Duration;

use ahash::AHashMap;
use bytes::Bytes;
use pipeline_api::Result;
use tokio::time::{Instant, timeout_at};

use crate::catalog::Table;
use crate::client::wire;
use crate::evolve;
use crate::log::pgoutput::{self, Field, Message, Row};
use crate::log::{Replication, key_digest};
use crate::lsn::Lsn;

/// A scan gives up after this much log, or after this long.
const MAX_BYTES: usize = 8 << 20;
const MAX_WAIT: Duration = Duration::from_secs(2);

/// The log from the source's position on. A scan takes nothing from it.
pub struct Lookahead<'a> {
    /// What is left of the chunk that the source is in.
    pub unread: Bytes,
    pub replication: &'a mut Replication,
    /// The transaction that `unread` begins in.
    pub transaction: Option<u32>,
}

/// What a scan has found.
#[derive(Default)]
pub struct LogAhead {
    /// The later changes, by the digest of their key. An absent key has none in the part that was scanned.
    pub keys: AHashMap<u64, LaterChanges>,
    /// The scan has reached the mark.
    pub is_complete: bool,
}

/// What the log ahead does to one key.
#[derive(Default)]
pub struct LaterChanges {
    /// The columns that are written. If the row is deleted or replaced, that is all of them.
    pub written: BTreeSet<usize>,
    pub last_transaction: Option<u32>,
}

impl Lookahead<'_> {
    /// Looks for changes of these keys, as far as `mark` if it can.
    pub async fn scan(&mut self, table: &Table, keys: &BTreeSet<u64>, mark: Lsn) -> Result<LogAhead> {
        let deadline = Instant::now() + MAX_WAIT;
        let mut scan = Scan { table, keys, mark, transaction: self.transaction, found: LogAhead::default() };
        let mut chunk = self.unread.clone();
        let mut bytes = 0;
        for index in 0.. {
            bytes += chunk.len();
            if scan.visit_chunk(&chunk)?.is_break() || bytes >= MAX_BYTES {
                break;
            }
            let Ok(Some(next)) = timeout_at(deadline, self.replication.peek(index)).await else { break };
            chunk = next;
        }
        Ok(scan.found)
    }
}

struct Scan<'a> {
    table: &'a Table,
    keys: &'a BTreeSet<u64>,
    mark: Lsn,
    /// The transaction that the scan is in.
    transaction: Option<u32>,
    found: LogAhead,
}

impl Scan<'_> {
    fn visit_chunk(&mut self, mut unread: &[u8]) -> Result<ControlFlow<()>> {
        while let Some(frame) = wire::split_frame(unread) {
            unread = frame.rest;
            // Any other message may stand in for a row that was too large, whose key we cannot see.
            if frame.tag != wire::COPY_DATA || self.visit_message(pgoutput::parse(frame.body)?).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn visit_message(&mut self, message: Message) -> ControlFlow<()> {
        let table = self.table;
        match message {
            Message::Begin { commit: position, .. } | Message::Keepalive { position }
                if self.transaction.is_none() && position >= self.mark =>
            {
                self.found.is_complete = true;
                return ControlFlow::Break(());
            }
            Message::Begin { transaction, .. } => self.transaction = Some(transaction),
            Message::Commit { .. } => self.transaction = None,
            // The rows after a change of schema cannot be read with the table as it is.
            Message::Relation(relation) if relation.oid == table.oid && !evolve::fits(table, &relation) => {
                return ControlFlow::Break(());
            }
            Message::Truncate { tables } if tables.contains(&table.oid) => {
                for key in self.keys {
                    self.found.keys.entry(*key).or_default().written.extend(0..table.attributes.len());
                }
                return ControlFlow::Break(());
            }
            Message::Row(row) if row.table == table.oid => self.visit_row(&row.without(&table.excluded_fields())),
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn visit_row(&mut self, row: &Row) {
        let schema = &self.table.schema;
        let key = key_digest(schema, row.old.or(row.new));
        if !self.keys.contains(&key) {
            return;
        }

        let later = self.found.keys.entry(key).or_default();
        later.last_transaction = self.transaction;
        match row.new {
            Some(new) if row.is_update && key_digest(schema, Some(new)) == key => {
                let written = new.fields().enumerate().filter(|(_, field)| *field != Field::Unchanged);
                later.written.extend(written.map(|(column, _)| column));
            }
            _ => later.written.extend(0..self.table.attributes.len()),
        }
    }
}
