//! Applies one message of the log to the captured tables.
//!
//! The future of `apply` is made and moved for each message. What it rarely awaits is boxed, to keep it small.

use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use pipeline_api::{Change, Code, Error, Event, Output, Result};
use tokio::sync::Notify;

use super::capture::Capture;
use super::changes::Transaction;
use super::tracker::TableTracker;
use crate::catalog::Table;
use crate::evolve;
use crate::log::key_digest;
use crate::log::oversized::OversizedRow;
use crate::log::pgoutput::{Message, Relation, Row};
use crate::lsn::Lsn;
use crate::state::LastCommit;

/// What has become of a message.
#[derive(Clone, Copy, PartialEq)]
pub enum Handled {
    Done,
    /// Its table has changed, so it must be given again in the next step.
    Deferred,
}

/// A table that the log has announced right after a partitioned one, and that may be its partition by now.
#[derive(Clone, Copy)]
struct Attachment {
    root: u32,
    partition: u32,
}

pub struct MessageHandler {
    pub tracker: TableTracker,
    /// Notifying this brings the next poll of the catalog forward.
    pub altered: Arc<Notify>,
    /// A Relation message has come since this was last reset.
    pub has_seen_relation: bool,
    /// The Relation messages that have yet to be compared with their tables. That is done when a first row is due.
    relations: AHashMap<u32, Relation>,
    /// The partitioned table that the last message announced. Its partition's message comes next.
    announced_root: Option<u32>,
    attachment: Option<Attachment>,
    /// The [`Change::sequence`] of the last row that has been buffered.
    sequence: u64,
}

impl MessageHandler {
    pub fn new(tracker: TableTracker, altered: Arc<Notify>) -> Self {
        Self {
            tracker,
            altered,
            has_seen_relation: false,
            relations: AHashMap::new(),
            announced_root: None,
            attachment: None,
            sequence: Change::first_sequence(),
        }
    }

    pub async fn apply(
        &mut self,
        message: Message<'_>,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<Handled> {
        match message {
            Message::Row(row) => return self.apply_row(&row, capture, output).await,
            Message::Begin { commit, committed_at, sent_at, transaction } => {
                let lag = Duration::from_micros(sent_at.saturating_sub(committed_at).max(0) as u64);
                capture
                    .begin_transaction(Transaction { commit, id: transaction, time: committed_at, sequence: 0 }, lag);
            }
            Message::Commit { end } => commit(end, capture),
            Message::Relation(relation) => self.note_relation(relation, capture),
            Message::Truncate { tables } => Box::pin(self.truncate(tables, capture, output)).await?,
            Message::Keepalive { position } if capture.transaction().is_none() => {
                capture.position.lsn = capture.position.lsn.max(position);
                capture.note_idle();
            }
            Message::Keepalive { .. } | Message::Other => {}
        }
        Ok(Handled::Done)
    }

    /// Fails if a row that was too large to keep belongs to a captured table.
    pub fn check_oversized_row(&self, row: &OversizedRow, capture: &Capture) -> Result<()> {
        match (capture.table(&row.table_oid), self.tracker.config.server.budget) {
            (Some(table), Some(budget)) => Err(budget.refuse_row(&table.schema.id, row.bytes)),
            _ => Ok(()),
        }
    }

    fn note_relation(&mut self, relation: Relation, capture: &mut Capture) {
        self.has_seen_relation = true;
        let oid = relation.oid;
        let root = self.announced_root.take();
        self.attachment = root
            .filter(|&root| has_been_captured(oid, capture) || has_moved_partition(root, oid, capture))
            .map(|root| Attachment { root, partition: oid });

        if let Some(table) = capture.table(&oid) {
            self.announced_root = table.is_partitioned.then_some(oid);
        } else if let Some(root) = root {
            amend_table(root, capture, |table| {
                table.has_whole_old_rows &= relation.has_full_identity;
                if !table.leaves.contains_key(&oid) {
                    table.new_leaves.insert(oid);
                }
            });
        }
        self.relations.insert(oid, relation);
    }

    async fn apply_row(&mut self, row: &Row<'_>, capture: &mut Capture, output: &mut dyn Output) -> Result<Handled> {
        let oid = row.table;
        self.announced_root = None;
        if let Some(attachment) = self.attachment.take()
            && attachment.root == oid
        {
            // The rows of a table with rules of its own now come under its parent's name, which calls for a new plan.
            Box::pin(self.tracker.flush(oid, None, capture, output)).await?;
            amend_table(oid, capture, |table| {
                table.new_leaves.insert(attachment.partition);
            });
            capture.request_replan();
            return Ok(Handled::Deferred);
        }

        if let Some(transaction) = transaction_if_wanted(oid, capture)?
            && let Some(buffer) = capture.buffer_mut(&oid)
        {
            let excluded_fields = buffer.table.excluded_fields();
            let row = &row.without(&excluded_fields);
            let new_relation = self.relations.remove(&oid).filter(|relation| !evolve::fits(&buffer.table, relation));
            let nulls = buffer.unexpected_nulls(row);
            if new_relation.is_some() || !nulls.is_empty() || buffer.shows_new_label(row) {
                let old = buffer.table.clone();
                Box::pin(self.tracker.flush(oid, None, capture, output)).await?;
                match new_relation {
                    Some(relation) => Box::pin(self.tracker.follow_relation(&old, &relation, capture)).await?,
                    None if nulls.is_empty() => {
                        capture.replace_table(&old, Table { may_have_new_values: true, ..(*old).clone() })
                    }
                    None => self.tracker.replace(&old, evolve::with_nullable_columns(&old, &nulls), capture)?,
                }
                self.altered.notify_one();
                return Ok(Handled::Deferred);
            }

            if let Some(rereads) = self.tracker.rereads.get_mut(&oid) {
                rereads.rows.remove(&key_digest(&buffer.table.schema, row.old.or(row.new)));
            }
            self.sequence += 1;
            let transaction = Transaction { sequence: self.sequence, ..transaction };
            if let Some(unreadable) = buffer.push(row, transaction, self.tracker.session.encoding)? {
                output.reject(unreadable).await?;
            }
        }
        capture.count_rows(&oid, 1);
        Ok(Handled::Done)
    }

    async fn truncate(&mut self, oids: Vec<u32>, capture: &mut Capture, output: &mut dyn Output) -> Result<()> {
        self.attachment = None;
        self.announced_root = None;
        for oid in oids {
            if let Some(transaction) = transaction_if_wanted(oid, capture)?
                && let Some(table) = capture.table(&oid)
            {
                let position = transaction.commit.0;
                let event = Event::Truncate { schema: table.schema.clone(), time: transaction.time, position };
                self.tracker.flush(oid, None, capture, output).await?;
                self.tracker.rereads.remove(&oid);
                amend_table(oid, capture, |table| table.truncated_by = Some(transaction.id));
                capture.snapshot.absorb(event, output).await?;
                self.altered.notify_one();
            }
            capture.count_rows(&oid, 1);
        }
        Ok(())
    }
}

fn commit(end: Lsn, capture: &mut Capture) {
    let ended = capture.end_transaction();
    let position = &mut capture.position;
    position.last_commit = ended.map(|ended| LastCommit { commit: ended.commit, time: ended.time });
    position.lsn = end;
    // The server does not send a partial transaction again if none of its tables is published any more.
    position.partial.take_if(|partial| partial.commit < end);
}

/// The open transaction, unless its next change of this table is not captured or was emitted before a restart.
fn transaction_if_wanted(oid: u32, capture: &Capture) -> Result<Option<Transaction>> {
    let Some(&transaction) = capture.transaction() else {
        return Err(Error::new(Code::BadReply, "the log holds a change outside any transaction"));
    };
    let is_captured = capture.table(&oid).is_some_and(|table| table.since <= transaction.commit);
    Ok((is_captured && capture.rows_to_skip(&oid) == 0).then_some(transaction))
}

fn has_been_captured(oid: u32, capture: &Capture) -> bool {
    capture.table(&oid).is_some() || capture.retired().values().any(|table| table.oid == oid)
}

/// Whether a partition is new to the table `root`, which may have taken it from one with rules of its own.
fn has_moved_partition(root: u32, partition: u32, capture: &Capture) -> bool {
    let has_it = |table: &Table| table.leaves.contains_key(&partition) || table.new_leaves.contains(&partition);
    let is_new = capture.table(&root).is_some_and(|table| !has_it(table));
    let mut all_tables = capture.tables().map(Arc::as_ref).chain(capture.retired().values());
    is_new && all_tables.any(has_it)
}

/// Changes what is known of a table beside its schema. Its buffered rows stay.
fn amend_table(oid: u32, capture: &mut Capture, change: impl FnOnce(&mut Table)) {
    if let Some(buffer) = capture.buffer_mut(&oid) {
        change(Arc::make_mut(&mut buffer.table));
    }
}
