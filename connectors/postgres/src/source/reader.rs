//! Follows the log.
//!
//! **Invariant.** Between two steps, everything before `state.position` has gone through the snapshot to the output, and
//! nothing after it has.
//!
//! **Crashes.** The server sends whole transactions from the checkpoint's LSN on. If the checkpoint fell inside one, as many
//! of its changes are skipped as the checkpoint counted. The slot is confirmed no further than that LSN.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use ahash::AHashMap;
use async_trait::async_trait;
use bytes::{Buf, Bytes};
use pipeline_api::{
    Code, CopyProgress, Error, Event, HeldBack, Identities, Output, Resnapshot, Result, Source, SourceState, Step,
    TableId, TableSchema,
};
use pipeline_cdc::{LogHead, Purpose};
use tokio::sync::Notify;

use super::capture::Capture;
use super::changes::Transaction;
use super::heartbeat::Heartbeat;
use super::watch::CatalogWatch;
use crate::catalog::{CatalogTable, Table};
use crate::client::wire::{self, Frame};
use crate::config::Startup;
use crate::log::oversized::{self, OversizedRow};
use crate::log::pgoutput::{self, Message, Relation, Row};
use crate::log::{Replication, key_digest};
use crate::lsn::Lsn;
use crate::state::{LastCommit, PartialTransaction, State};
use crate::toast::Lookahead;
use crate::{evolve, slot};

/// A step ends at the first commit after this much log, or after twice as much inside a transaction.
const STEP_BYTES: usize = 1 << 20;
/// The rest of a transaction is waited for this long, whatever the step's deadline.
const TRANSACTION_PATIENCE: Duration = Duration::from_millis(200);
const CURRENT_LAG: Duration = Duration::from_secs(1);

/// Between two reconnections that advance the slot, while the stream may not confirm it.
const ADVANCE_INTERVAL: Duration = Duration::from_secs(30);

/// What tells the source of the server.
pub struct Feeds {
    pub replication: Replication,
    /// What `replication` confirms.
    pub confirmed: Arc<AtomicU64>,
    pub watch: CatalogWatch,
    pub heartbeat: Heartbeat,
    /// Brings the next survey forward.
    pub altered: Arc<Notify>,
}

pub struct PostgresSource {
    capture: Capture,
    feeds: Feeds,
    /// How far the slot has been advanced by SQL, and when.
    advanced: (Lsn, Instant),
    /// Its tables and copies are in `capture`.
    state: State,
    checkpointed: Lsn,
    unread: Bytes,
    transaction: Option<Transaction>,
    /// How many changes of each table the open transaction has shown.
    counts: AHashMap<u32, u64>,
    /// Layouts that the log has announced, and that are compared when their first row is due.
    relations: AHashMap<u32, Relation>,
    /// The partitioned table that the last message announced. Its partition's message comes next.
    announced_root: Option<u32>,
    /// A table that the log has announced right after a partitioned one, and which may be its partition by now.
    attached: Option<(u32, u32)>,
    /// A survey that differs from the tables, and the mark that the log must pass before it applies.
    review: Option<(Vec<CatalogTable>, Lsn)>,
    /// The mark of the start. `None` once the log and the review of that moment have passed.
    start: Option<Lsn>,
    lag: Duration,
    rows_taken: u64,
}

impl PostgresSource {
    /// `mark` was written after `survey`.
    pub fn new(mut capture: Capture, feeds: Feeds, state: State, survey: Vec<CatalogTable>, mark: Lsn) -> Self {
        Self {
            review: (!capture.differences(&survey).is_empty()).then_some((survey, mark)),
            capture,
            feeds,
            advanced: (Lsn::default(), Instant::now()),
            checkpointed: state.position.lsn,
            state,
            unread: Bytes::new(),
            transaction: None,
            counts: AHashMap::new(),
            relations: AHashMap::new(),
            announced_root: None,
            attached: None,
            start: Some(mark),
            lag: Duration::ZERO,
            rows_taken: 0,
        }
    }

    async fn read_log(&mut self, output: &mut dyn Output, deadline: Instant) -> Result<()> {
        let mut bytes = 0;
        let mut unread = std::mem::take(&mut self.unread);
        loop {
            let is_between = self.transaction.is_none();
            let is_drained = unread.is_empty() && self.feeds.replication.is_drained();
            if bytes >= 2 * STEP_BYTES
                || (is_between && bytes > 0 && (is_drained || bytes >= STEP_BYTES || Instant::now() >= deadline))
            {
                break;
            }
            if unread.is_empty() {
                let deadline = if is_between { deadline } else { Instant::now() + TRANSACTION_PATIENCE };
                tokio::select! {
                    biased;
                    chunk = self.feeds.replication.next() => unread = chunk?,
                    () = self.capture.snapshot.wakeup(), if is_between => break,
                    () = tokio::time::sleep_until(deadline.into()) => break,
                }
            }
            let Some(Frame { tag, body, rest }) = wire::split_frame(&unread) else { break };
            let length = unread.len() - rest.len();
            if tag == oversized::TAG {
                self.refuse_oversized_row(body)?;
            }
            if tag == wire::COPY_DATA && !self.take(pgoutput::parse(body)?, output).await? {
                break;
            }
            unread.advance(length);
            bytes += length;
        }
        self.unread = unread;
        let collected: Vec<u32> =
            self.capture.tables.iter().filter(|(_, rows)| !rows.is_empty()).map(|(oid, _)| *oid).collect();
        for oid in collected {
            let lookahead = Lookahead {
                unread: self.unread.clone(),
                replication: &mut self.feeds.replication,
                transaction: self.capture.open_transaction,
            };
            self.capture.flush_looking_ahead(oid, Some(lookahead), output).await?;
        }
        Ok(())
    }

    fn refuse_oversized_row(&self, body: &[u8]) -> Result<()> {
        let Some(OversizedRow { table_oid: oid, bytes }) = OversizedRow::parse(body) else { return Ok(()) };
        match (self.capture.tables.get(&oid), self.capture.config.server.budget) {
            (Some(collector), Some(budget)) => Err(budget.refuse_row(&collector.table.schema.id, bytes)),
            _ => Ok(()),
        }
    }

    /// Asks for the log anew from the position. The slot is advanced in between if the stream may not confirm it.
    async fn reconnect(&mut self) -> Result<()> {
        self.disconnect().await?;
        let config = &self.capture.config;
        let from = self.state.position.lsn;
        self.feeds.replication = Replication::start(config, &self.state, from, self.feeds.confirmed.clone()).await?;
        self.unread = Bytes::new();
        Ok(())
    }

    async fn disconnect(&mut self) -> Result<()> {
        self.feeds.replication.close().await;
        if let Some(position) = self.feeds.heartbeat.position_to_advance_by_sql() {
            slot::advance(&self.capture.session, &self.capture.config.slot, position).await?;
            self.advanced = (position, Instant::now());
        }
        Ok(())
    }

    fn is_advance_due(&self) -> bool {
        let (position, at) = self.advanced;
        at.elapsed() >= ADVANCE_INTERVAL && self.feeds.heartbeat.position_to_advance_by_sql() > Some(position)
    }

    /// Asks for the log anew, once it has been read as far as a leg goes.
    async fn change_leg(&mut self) -> Result<()> {
        let legs = &mut self.state.details.inherited_spans;
        let position = self.state.position.lsn;
        if legs.first().is_some_and(|leg| leg.until <= position) {
            legs.retain(|leg| leg.until > position);
            // Other publications make the server send other transactions.
            self.state.position.last_commit = None;
            self.reconnect().await?;
        }
        Ok(())
    }

    /// Returns `false` if the message must be given again, after a checkpoint or in the next leg.
    async fn take(&mut self, message: Message<'_>, output: &mut dyn Output) -> Result<bool> {
        match message {
            Message::Keepalive { position } | Message::Begin { commit: position, .. }
                if self.transaction.is_none()
                    && let Some(leg) =
                        self.state.details.inherited_spans.first().filter(|leg| leg.until <= position) =>
            {
                self.state.position.lsn = self.state.position.lsn.max(leg.until);
                return Ok(false);
            }
            Message::Keepalive { position } if self.transaction.is_none() => {
                self.state.position.lsn = self.state.position.lsn.max(position);
                self.lag = Duration::ZERO;
            }
            Message::Begin { commit, committed_at, sent_at, transaction } => {
                self.transaction = Some(Transaction { commit, id: transaction, time: committed_at, sequence: 0 });
                self.capture.open_transaction = Some(transaction);
                self.lag = Duration::from_micros(sent_at.saturating_sub(committed_at).max(0) as u64);
            }
            Message::Commit { end } => {
                let witness = |ended: Transaction| LastCommit { commit: ended.commit, time: ended.time };
                self.state.position.last_commit = self.transaction.take().map(witness);
                self.capture.open_transaction = None;
                self.counts.clear();
                self.state.position.lsn = end;
                self.state.position.partial.take_if(|partial| partial.commit < end);
            }
            Message::Relation(relation) => self.announce(relation),
            Message::Row(row) => return self.take_row(&row, output).await,
            Message::Truncate { tables } => self.truncate(tables, output).await?,
            Message::Keepalive { .. } | Message::Other => {}
        }
        Ok(true)
    }

    fn announce(&mut self, relation: Relation) {
        let is_known = self.capture.tables.contains_key(&relation.oid)
            || self.capture.retired.values().any(|table| table.oid == relation.oid)
            || self.announced_root.is_some_and(|root| self.capture.has_moved_partition(root, relation.oid));
        self.attached = self.announced_root.filter(|_| is_known).map(|root| (root, relation.oid));
        match (self.capture.tables.get(&relation.oid), self.announced_root.take()) {
            (Some(collector), _) => self.announced_root = collector.table.is_partitioned.then_some(relation.oid),
            (None, Some(root)) => self.capture.amend(root, |table| {
                table.has_whole_old_rows &= relation.has_full_identity;
                table.new_leaves.extend((!table.leaves.contains_key(&relation.oid)).then_some(relation.oid));
            }),
            (None, None) => {}
        }
        self.relations.insert(relation.oid, relation);
    }

    /// The open transaction, unless its next change of this table is not wanted or has been emitted before a restart.
    fn wanted(&self, oid: u32) -> Result<Option<Transaction>> {
        let transaction = self
            .transaction
            .ok_or_else(|| Error::new(Code::BadReply, "the log holds a change outside any transaction"))?;
        let partial = self.state.position.partial.as_ref().filter(|partial| partial.commit == transaction.commit);
        let is_repeat = partial
            .is_some_and(|partial| self.counts.get(&oid).unwrap_or(&0) < partial.changes.get(&oid).unwrap_or(&0));
        let is_captured =
            self.capture.tables.get(&oid).is_some_and(|collector| collector.table.since <= transaction.commit);
        Ok((is_captured && !is_repeat).then_some(transaction))
    }

    async fn take_row(&mut self, row: &Row<'_>, output: &mut dyn Output) -> Result<bool> {
        self.announced_root = None;
        if let Some((root, partition)) = self.attached.take().filter(|(root, _)| *root == row.table) {
            // The rows of a table with rules of its own now come under its parent's name, which calls for a new plan.
            self.capture.flush(root, output).await?;
            self.capture.amend(root, |table| table.new_leaves.extend([partition]));
            self.capture.has_changed = true;
            return Ok(false);
        }
        if let (Some(transaction), Some(collector)) = (self.wanted(row.table)?, self.capture.tables.get_mut(&row.table))
        {
            let relation =
                self.relations.remove(&row.table).filter(|relation| !evolve::fits(&collector.table, relation));
            let nulls = collector.unexpected_nulls(row);
            if relation.is_some() || !nulls.is_empty() {
                let old = collector.table.clone();
                self.capture.flush(row.table, output).await?;
                match relation {
                    Some(relation) => self.capture.follow(&old, &relation).await?,
                    None => self.capture.apply(&old, evolve::with_nullable_columns(&old, &nulls))?,
                }
                self.feeds.altered.notify_one();
                return Ok(false);
            }
            self.rows_taken += 1;
            if let Some(rereads) = self.capture.rereads.get_mut(&row.table) {
                rereads.rows.remove(&key_digest(&collector.table.schema, row.old.or(row.new)));
            }
            let transaction = Transaction { sequence: self.rows_taken, ..transaction };
            if let Some(unreadable) = collector.push(row, transaction, self.capture.session.encoding)? {
                output.reject(unreadable).await?;
            }
        }
        *self.counts.entry(row.table).or_default() += 1;
        Ok(true)
    }

    async fn truncate(&mut self, tables: Vec<u32>, output: &mut dyn Output) -> Result<()> {
        self.attached = None;
        self.announced_root = None;
        for oid in tables {
            if let (Some(transaction), Some(collector)) = (self.wanted(oid)?, self.capture.tables.get(&oid)) {
                let event = Event::Truncate { schema: collector.table.schema.clone(), time: transaction.time };
                self.capture.flush(oid, output).await?;
                self.capture.rereads.remove(&oid);
                self.capture.amend(oid, |table| table.truncated_by = Some(transaction.id));
                self.capture.snapshot.absorb(event, output).await?;
                self.feeds.altered.notify_one();
            }
            *self.counts.entry(oid).or_default() += 1;
        }
        Ok(())
    }

    /// Applies a survey once the log has passed it. It runs between transactions, with no rows collected.
    async fn follow_catalog(&mut self, output: &mut dyn Output) -> Result<()> {
        let position = self.state.position.lsn;
        if self.review.is_none()
            && let Some(survey) = self.feeds.watch.take()?
        {
            if self.capture.snapshot.is_done() {
                self.capture.reads.close_idle_connections();
            }
            if !self.capture.differences(&survey).is_empty() {
                self.review = Some((survey, self.capture.session.mark_log().await?));
            }
        }
        if let Some((survey, mark)) = self.review.take_if(|(_, mark)| *mark <= position)
            && !self.capture.review(&survey, mark, output).await?
        {
            self.feeds.altered.notify_one();
            if self.start.is_some() {
                // Catching up includes what was altered before the start, so it waits for a survey that holds.
                self.review = Some((self.feeds.watch.next().await?, self.capture.session.mark_log().await?));
            }
        }
        self.start.take_if(|mark| *mark <= position && self.review.is_none());
        Ok(())
    }

    fn is_finished(&self) -> bool {
        self.capture.config.startup == Startup::Snapshot
            && self.is_caught_up()
            && self.capture.after_placeholders <= self.state.position.lsn
    }

    fn is_caught_up(&self) -> bool {
        self.start.is_none() && self.capture.snapshot.is_done() && self.capture.rereads.is_empty()
    }
}

#[async_trait]
impl Source for PostgresSource {
    fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.capture.sorted().values().map(|table| table.schema.with_logical_types(table.logical_types())).collect()
    }

    async fn step(&mut self, output: &mut dyn Output, deadline: Instant) -> Result<Step> {
        self.capture.snapshot.announce(output).await?;
        self.read_log(output, deadline).await?;
        if self.transaction.is_none() {
            self.change_leg().await?;
            if self.is_advance_due() {
                self.reconnect().await?;
            }
            self.capture.repair_placeholders(self.state.position.lsn, output).await?;
            self.follow_catalog(output).await?;
            if !self.capture.has_changed {
                let head = LogHead { position: self.state.position.lsn.0, is_current: self.lag < CURRENT_LAG };
                self.capture.snapshot.advance(head, output).await?;
            }
        }
        let snapshot = &self.capture.snapshot;
        Ok(Step {
            inside_transaction: self.transaction.is_some(),
            offset: self.state.position.lsn.0,
            lag: self.lag.max(self.feeds.heartbeat.lag(self.state.position.lsn)?),
            copying: !snapshot.is_done(),
            caught_up: self.is_caught_up(),
            finished: self.is_finished(),
            replan: self.capture.has_changed || snapshot.needs_checkpoint(),
        })
    }

    fn checkpoint(&mut self) -> Result<SourceState> {
        let mut state = self.state.clone();
        if let Some(transaction) = self.transaction.filter(|_| !self.counts.is_empty()) {
            let partial = state
                .position
                .partial
                .get_or_insert(PartialTransaction { commit: transaction.commit, changes: BTreeMap::new() });
            for (oid, count) in &self.counts {
                let emitted = partial.changes.entry(*oid).or_default();
                *emitted = (*emitted).max(*count);
            }
        }
        state.details.finished = self.is_finished();
        state.details.tables = self.capture.sorted().into_values().map(Arc::unwrap_or_clone).collect();
        state.details.retired = self.capture.retired.values().cloned().collect();
        state.details.copies = self.capture.snapshot.checkpoint()?.into_iter().collect();
        state.details.rereads = self.capture.rereads.clone();
        self.capture.has_changed = false;
        self.checkpointed = state.position.lsn;
        state.store()
    }

    fn confirm(&mut self) -> Result<()> {
        self.feeds.heartbeat.confirm(self.checkpointed);
        self.capture.snapshot.confirm()
    }

    fn as_resnapshot(&mut self) -> Option<&mut dyn Resnapshot> {
        Some(self)
    }

    fn identities(&self) -> Identities {
        self.capture.sorted().into_iter().map(|(id, table)| (id, table.identities())).collect()
    }

    fn obstacle(&self) -> Option<String> {
        self.feeds.heartbeat.obstacle()
    }

    fn held_back(&self) -> Vec<HeldBack> {
        let options = &self.capture.config.capture;
        let lost = |(id, table): (&TableId, &Table)| options.lost_by_rename(id, table.renamed_to.as_ref()?);
        self.feeds.watch.held_back().into_iter().chain(self.capture.retired.iter().filter_map(lost)).collect()
    }

    fn copies(&self) -> Vec<CopyProgress> {
        self.capture.snapshot.copies(|id| self.capture.estimates.get(id).copied().unwrap_or(0))
    }

    async fn close(mut self: Box<Self>) -> Result<()> {
        let is_finished = self.is_finished();
        // The next run confirms the slot if this one cannot.
        let confirm = async {
            self.feeds.heartbeat.beat().await?;
            self.disconnect().await
        };
        let _ = tokio::time::timeout(Duration::from_secs(5), confirm).await;
        drop(self.feeds);
        if is_finished && self.state.details.made_slot {
            slot::teardown::drop_after_snapshot(&self.capture.config).await?;
        }
        Ok(())
    }
}

impl Resnapshot for PostgresSource {
    fn copy_again(&mut self, id: &TableId) -> Result<()> {
        self.capture.snapshot.copy_again(self.capture.schema(id)?, Purpose::Repair)
    }

    fn copy_anew(&mut self, id: &TableId, is_known: bool) -> Result<()> {
        self.capture.snapshot.begin(self.capture.schema(id)?, is_known)
    }

    fn cancel_copy(&mut self, id: &TableId) {
        self.capture.snapshot.forget(id);
    }
}
