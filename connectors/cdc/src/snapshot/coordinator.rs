//! Runs the snapshots of all tables beside their log.
//!
//! **Invariant.** Each key's events form one valid history: one read or insert, then each later change once.
//!
//! Every logged event passes through [`Snapshot::absorb`], and the capture loop calls [`Snapshot::advance`] between
//! transactions. Both run on the source's task, so a range opens and is emitted at an exact point of the log.
//! `keyed` and `keyless` say how each kind of table keeps the invariant.
//!
//! **Crashes.** [`Snapshot::checkpoint`] records only what has been emitted. Reads under way are forgotten, and the
//! changes that were dropped or buffered for them are in the next read, because each start waits for the table's writers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{CopyProgress, Event, Output, Result, RowSet, TableId, TableSchema, counted};

use super::copy::{Method, Progress, Stage, TableCopy};
use super::keyed::KeyedCopy;
use super::keyless::KeylessCopy;
use super::leftover::Leftover;
use super::settings::Settings;
use super::spool;
use super::table::{Job, Purpose};
use super::tasks::Tasks;
use crate::database::Database;

/// Tables are started in order, this many at a time, so that one with a long-running writer holds up no other.
const MAX_STARTED_TABLES: usize = 16;

/// Where the log stands, between two transactions.
#[derive(Debug, Clone, Copy)]
pub struct LogHead {
    /// Every transaction that committed before this offset has been absorbed.
    pub position: u64,
    /// A read that starts now will not wait long for the log to pass its end.
    pub is_current: bool,
}

/// Whether the sinks hold rows of a table from earlier.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SinkRows {
    Absent,
    Present,
}

/// Whether ranges of keys mean the same after a change of schema as before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyOrder {
    Same,
    Changed,
}

/// The snapshots that have not ended.
pub struct Snapshot {
    settings: Settings,
    tasks: Tasks,
    copies: BTreeMap<TableId, TableCopy>,
    /// These are emitted before any other event.
    leftovers: Vec<Leftover>,
    /// No read of these tables starts, since a sink is behind with them.
    held: BTreeSet<TableId>,
    /// No read of these tables starts, since the reader could not yet tell all their changes.
    postponed: BTreeSet<TableId>,
    /// The spools that the latest checkpoint names.
    checkpointed_spools: Vec<String>,
    /// A re-snapshot has ended since the latest checkpoint.
    has_ended_resnapshot: bool,
}

/// What a [`crate::LogReader`] may call.
impl Snapshot {
    /// Takes the next logged event, and emits what is neither dropped nor buffered for a read. The event is a batch of
    /// changes, a truncation, or the drop or rename of a table that has been retired.
    pub async fn absorb(&mut self, event: Event, output: &mut dyn Output) -> Result<()> {
        let id = event.schema().id.clone();
        let is_truncate = matches!(event, Event::Truncate { .. });
        if is_truncate {
            self.give_up_spools(&id);
        }
        self.emit_leftovers(output).await?;

        match (event, self.copies.get_mut(&id)) {
            (Event::Changes(batch), Some(copy)) => copy.absorb(batch, self.tasks.database(), output).await?,
            (event, _) => output.emit(event).await?,
        }
        // After a TRUNCATE every row comes through the log, so there is nothing left to read.
        if is_truncate {
            self.finish(&id, output).await?;
        }
        Ok(())
    }

    /// Starts a table's reads under way again, with this schema. If the key order has changed, or spooled rows have been
    /// emitted, its whole snapshot starts again. It does nothing for a table whose snapshot has ended.
    pub fn change_schema(&mut self, schema: Arc<TableSchema>, key_order: KeyOrder) -> Result<()> {
        let Some(copy) = self.copies.get_mut(&schema.id) else { return Ok(()) };
        let progress = copy.progress()?;
        if key_order == KeyOrder::Same && !progress.has_spools() && copy.table.job.fits(&schema) {
            tracing::debug!("reading the open ranges of {} again, because it has been altered", schema.id);
            self.insert(schema, progress)
        } else {
            tracing::debug!("starting the snapshot of {} again, because what was read no longer fits it", schema.id);
            self.restart(schema, Job::whole(Purpose::Repair))
        }
    }

    /// Takes a re-snapshot because old rows have changed in a way that the log does not show, if the settings allow one.
    /// The user is told either way, in a sentence that ends in "because" and the `reason`.
    pub fn recopy(&mut self, schema: Arc<TableSchema>, purpose: Purpose, reason: &str) -> Result<()> {
        self.recopy_if_allowed(schema, Job::whole(purpose), reason)
    }

    /// Does as [`Self::recopy`] for a repair of only these rows.
    pub fn recopy_rows(&mut self, schema: Arc<TableSchema>, rows: &RowSet, reason: &str) -> Result<()> {
        self.recopy_if_allowed(schema, Job::repair(rows), reason)
    }

    /// Does as [`Self::recopy`] for a repair, unless a snapshot that has emitted nothing will deliver every row anyway.
    pub fn repair_unless_unread(&mut self, schema: Arc<TableSchema>, reason: &str) -> Result<()> {
        let is_whole = |job: &Job| job.part.is_none() && job.purpose != Purpose::Backfill;
        match self.copies.get(&schema.id) {
            Some(copy) if is_whole(&copy.table.job) && !copy.has_emitted() => {
                let job = copy.table.job.clone();
                self.restart(schema, job)
            }
            _ => self.recopy(schema, Purpose::Repair, reason),
        }
    }

    /// Starts no further read of these tables, until the next call.
    pub fn postpone(&mut self, tables: BTreeSet<TableId>) {
        self.postponed = tables;
    }

    fn recopy_if_allowed(&mut self, schema: Arc<TableSchema>, job: Job, reason: &str) -> Result<()> {
        let id = &schema.id;
        if job.purpose == Purpose::Backfill && !self.settings.backfills {
            tracing::debug!("{id} needs no re-snapshot although {reason}, since no sink keeps its rows");
            return Ok(());
        }
        if !self.settings.copies {
            tracing::warn!(
                "old rows of {id} may differ from the source, because {reason}. `pipeline resnapshot FILE {id}` copies it"
            );
            return Ok(());
        }
        if job.part.is_some() && job.fits(&schema) {
            tracing::info!("reading a part of {id} again, because {reason}");
        } else {
            tracing::warn!("copying {id} again, because {reason}");
        }
        self.copy_again(schema, job)
    }

    /// Whether no table is being read or waits to be.
    pub fn is_done(&self) -> bool {
        self.copies.is_empty()
    }
}

/// What the capture loop calls.
impl Snapshot {
    pub(crate) fn new(database: Arc<dyn Database>, settings: Settings) -> Self {
        let tasks = Tasks::new(database, &settings);
        Self {
            settings,
            tasks,
            copies: BTreeMap::new(),
            leftovers: Vec::new(),
            held: BTreeSet::new(),
            postponed: BTreeSet::new(),
            checkpointed_spools: Vec::new(),
            has_ended_resnapshot: false,
        }
    }

    /// Continues a table's snapshot from a checkpoint.
    pub(crate) fn resume(&mut self, schema: Arc<TableSchema>, mut progress: Progress) -> Result<()> {
        tracing::debug!("continuing the snapshot of {}, because an earlier run has not finished it", schema.id);
        for stored in std::mem::take(&mut progress.leftovers) {
            self.leftovers.push(Leftover::resume(&self.settings.folder, schema.clone(), stored)?);
        }
        self.insert(schema, progress)
    }

    /// Starts the snapshot of a table whose changes have not been delivered until now.
    pub(crate) fn start(&mut self, schema: Arc<TableSchema>, sink_rows: SinkRows) -> Result<()> {
        match sink_rows {
            SinkRows::Absent => {
                tracing::debug!("taking a snapshot of {}, because the sinks hold no row of it", schema.id);
                self.insert(schema, Progress::default())
            }
            SinkRows::Present => {
                tracing::debug!("taking a re-snapshot of {}, because the sinks have missed changes of it", schema.id);
                self.restart(schema, Job::whole(Purpose::Repair))
            }
        }
    }

    /// Takes a re-snapshot. A first snapshot that has emitted rows ends before that. So does any that would otherwise
    /// start again for the sake of a part, since a partition a day could keep a long one from ever ending.
    pub(crate) fn copy_again(&mut self, schema: Arc<TableSchema>, job: Job) -> Result<()> {
        if let Some(running) = self.copies.get_mut(&schema.id)
            && running.has_emitted()
            && (running.table.job.purpose == Purpose::First || job.part.is_some())
        {
            running.next = Some(job.and(running.next.as_ref()));
            return Ok(());
        }
        self.restart(schema, job)
    }

    pub(crate) fn repair(&mut self, schema: Arc<TableSchema>, rows: &RowSet) -> Result<()> {
        self.copy_again(schema, Job::repair(rows))
    }

    /// The re-snapshots under way that read only a part of their table.
    pub(crate) fn parts(&self) -> Vec<(TableId, RowSet)> {
        self.copies.iter().filter_map(|(id, copy)| Some((id.clone(), copy.table.job.part.clone()?))).collect()
    }

    pub(crate) fn backfills(&self) -> Vec<TableId> {
        let backfills = self.copies.iter().filter(|(_, copy)| copy.table.job.purpose == Purpose::Backfill);
        backfills.map(|(id, _)| id.clone()).collect()
    }

    pub(crate) fn hold(&mut self, tables: BTreeSet<TableId>) {
        self.held = tables;
    }

    /// Takes a backfill, even after a first snapshot that has emitted nothing. The engine waits for its end.
    pub(crate) fn backfill(&mut self, schema: Arc<TableSchema>) -> Result<()> {
        if let Some(first) = self.copies.get_mut(&schema.id).filter(|copy| copy.table.job.purpose == Purpose::First) {
            first.next = Some(Job::whole(Purpose::Backfill).and(first.next.as_ref()));
            return Ok(());
        }
        self.copy_again(schema, Job::whole(Purpose::Backfill))
    }

    /// Gives up a table's snapshot.
    pub(crate) fn cancel(&mut self, id: &TableId) {
        self.give_up_spools(id);
        self.copies.remove(id);
    }

    /// Each step must call this after it has read the log, since only that step's plan has a changed table's old schema.
    pub(crate) async fn emit_leftovers(&mut self, output: &mut dyn Output) -> Result<()> {
        for leftover in std::mem::take(&mut self.leftovers) {
            leftover.emit(self.tasks.database(), output).await?;
        }
        Ok(())
    }

    /// Whether the table's first snapshot is under way.
    pub(crate) fn is_first(&self, id: &TableId) -> bool {
        self.copies.get(id).is_some_and(|copy| copy.table.job.purpose == Purpose::First)
    }

    /// The tables that are being read again, or will be after their first snapshot.
    pub(crate) fn resnapshots(&self) -> impl Iterator<Item = &TableId> {
        self.copies.iter().filter(|(_, copy)| copy.is_resnapshot()).map(|(id, _)| id)
    }

    /// Whether a re-snapshot waits for a checkpoint, or has ended since the last one.
    pub(crate) fn needs_checkpoint(&self) -> bool {
        self.has_ended_resnapshot || self.copies.values().any(|copy| copy.stage == Stage::AwaitingCheckpoint)
    }

    /// Tells the sinks of the re-snapshots that the latest checkpoint has stored. Each step begins with this.
    /// Returns whether there was one.
    pub(crate) async fn announce(&mut self, output: &mut dyn Output) -> Result<bool> {
        let mut has_announced = false;
        for copy in self.copies.values_mut().filter(|copy| copy.stage == Stage::Announcing) {
            // A table with no key is reset just before its rows instead.
            if copy.keyed().is_some() {
                output.emit(Event::RecopyStarted(copy.table.recopy())).await?;
            }
            copy.stage = Stage::Queued;
            has_announced = true;
        }
        Ok(has_announced)
    }

    /// Returns when [`Self::advance`] has something to do although the log has not moved. It is safe to cancel.
    pub(crate) async fn wakeup(&mut self) {
        let free = self.copies.iter().filter(|(id, _)| !self.held.contains(id));
        let has_spooled_rows = free.filter_map(|(_, copy)| copy.keyless()).any(KeylessCopy::is_emitting);
        let has_passed_range = self.copies.values().filter_map(TableCopy::keyed).any(KeyedCopy::has_passed_range);
        if !has_spooled_rows && !has_passed_range {
            self.tasks.wait().await;
        }
    }

    /// Starts reads, and emits those whose end the log has passed.
    pub(crate) async fn advance(&mut self, log: LogHead, output: &mut dyn Output) -> Result<()> {
        while let Some(task) = self.tasks.take_finished()? {
            if let Some(copy) = self.copies.get_mut(&task.table) {
                self.leftovers.extend(copy.on_task_finished(task.id, task.outcome?));
            }
        }
        self.emit_leftovers(output).await?;

        // Reads start first, so that the database works while the sinks take what is emitted.
        self.start_reads(log)?;
        let mut done = Vec::new();
        for (id, copy) in &mut self.copies {
            let is_held = copy.keyless().is_some() && self.held.contains(id);
            if !is_held && copy.emit(log.position, self.tasks.database(), output).await? {
                done.push(id.clone());
            }
        }

        for id in done {
            if let Some(TableCopy { table, next: Some(job), .. }) = self.finish(&id, output).await? {
                tracing::debug!("starting the re-snapshot of {id} that has waited for the snapshot before it");
                self.restart(table.schema, job)?;
            }
        }
        self.start_reads(log)
    }

    /// The progress of each unfinished table. Whatever it refers to is on disk when this returns.
    pub(crate) fn checkpoint(&mut self) -> Result<BTreeMap<TableId, Progress>> {
        self.has_ended_resnapshot = false;
        // The engine drops the events of a table whose snapshot it has cancelled.
        self.leftovers.retain(|leftover| self.copies.contains_key(&leftover.schema.id));
        self.checkpointed_spools = self.spool_names().map(str::to_owned).collect();

        let mut stored = BTreeMap::new();
        for (id, copy) in &mut self.copies {
            if copy.stage == Stage::AwaitingCheckpoint {
                copy.stage = Stage::Announcing;
            }
            let mut progress = copy.progress()?;
            for leftover in self.leftovers.iter_mut().filter(|leftover| leftover.schema.id == *id) {
                leftover.follow_edit(&copy.table.schema);
                progress.leftovers.push(leftover.checkpoint()?);
            }
            progress.leftovers.extend(copy.keyless().map(KeylessCopy::checkpoint_leftover).transpose()?.flatten());
            stored.insert(id.clone(), progress);
        }
        Ok(stored)
    }

    fn spool_names(&self) -> impl Iterator<Item = &str> {
        let leftovers = self.leftovers.iter().map(|leftover| leftover.name.as_str());
        self.copies.values().filter_map(TableCopy::spool_name).chain(leftovers)
    }

    /// Removes the spools that neither a running snapshot nor the latest checkpoint needs, now that it is committed.
    pub(crate) fn confirm(&self) -> Result<()> {
        let mut needed: Vec<&str> = self.spool_names().collect();
        needed.extend(self.checkpointed_spools.iter().map(String::as_str));
        spool::remove_others(&self.settings.folder, &needed)
    }

    pub(crate) fn copies(&self, estimated_rows: impl Fn(&TableId) -> u64) -> Vec<CopyProgress> {
        let progress = |(id, copy): (&TableId, &TableCopy)| CopyProgress {
            table: id.clone(),
            rows: copy.table.rows,
            estimated_rows: estimated_rows(id),
        };
        self.copies.iter().map(progress).collect()
    }

    /// Replaces whatever is under way for the table.
    fn insert(&mut self, schema: Arc<TableSchema>, progress: Progress) -> Result<()> {
        let id = schema.id.clone();
        self.give_up_spools(&id);
        self.copies.insert(id, TableCopy::resume(schema, progress, &self.settings)?);
        Ok(())
    }

    fn give_up_spools(&mut self, id: &TableId) {
        self.leftovers.extend(self.copies.get_mut(id).and_then(TableCopy::give_up_spools));
    }

    /// Reads a table again from its first row. The job takes in whatever was under way or waiting.
    fn restart(&mut self, schema: Arc<TableSchema>, mut job: Job) -> Result<()> {
        if let Some(running) = self.copies.get(&schema.id) {
            if running.table.job.purpose == Purpose::First && !running.has_emitted() {
                // The engine may be waiting for the end of the re-snapshot that was to follow a first snapshot.
                return self.insert(schema, Progress::at_start(Job::default(), running.next.clone()));
            }
            job = job.and(Some(&running.table.job)).and(running.next.as_ref());
        }
        if schema.key.is_empty() {
            // Without a key, most sinks get no change until the read, so every sink needs its rows.
            job.purpose = job.purpose.max(Purpose::Repair);
        }
        if !job.fits(&schema) {
            job.part = None;
        }
        self.insert(schema, Progress::at_start(job, None))
    }

    fn start_reads(&mut self, log: LogHead) -> Result<()> {
        let mut ranges_left = self.ranges_to_open(log);
        let started = self.copies.iter_mut().filter(|(id, _)| !self.postponed.contains(id)).take(MAX_STARTED_TABLES);
        for (_, copy) in started.filter(|(id, _)| !self.held.contains(id)) {
            match (copy.stage, &mut copy.method) {
                (Stage::AwaitingCheckpoint | Stage::Announcing | Stage::AwaitingWriters(_), _) => {}
                (Stage::Queued, _) => {
                    tracing::debug!("waiting for the open transactions that write to {}", copy.table.schema.id);
                    copy.stage = Stage::AwaitingWriters(self.tasks.await_writers(&copy.table));
                }
                (Stage::Reading, Method::Keyed(keyed)) => {
                    ranges_left -= keyed.start_reads(&copy.table, &mut self.tasks, ranges_left);
                }
                (Stage::Reading, Method::Keyless(keyless)) => {
                    keyless.start_read(&copy.table, &mut self.tasks, &self.settings.folder)?;
                }
            }
        }
        Ok(())
    }

    /// How many more ranges may be opened now. Each stays in memory until the log passes its end, so while the log is far
    /// behind, only one is open. That is enough to make progress.
    fn ranges_to_open(&self, log: LogHead) -> usize {
        let keyed_copies = || self.copies.values().filter_map(TableCopy::keyed);
        let has_large_rows = keyed_copies().any(KeyedCopy::has_large_rows);
        let max_open = if log.is_current && !has_large_rows { self.settings.parallelism + 1 } else { 1 };
        max_open.saturating_sub(keyed_copies().map(KeyedCopy::open_ranges).sum())
    }

    async fn finish(&mut self, id: &TableId, output: &mut dyn Output) -> Result<Option<TableCopy>> {
        let Some(copy) = self.copies.remove(id) else { return Ok(None) };
        self.has_ended_resnapshot |= copy.is_resnapshot();
        tracing::info!("copied {id}: {}", counted(copy.table.rows, "row"));
        if copy.table.job.purpose != Purpose::First {
            output.emit(Event::RecopyEnded(copy.table.schema.clone())).await?;
        }
        Ok(Some(copy))
    }
}
