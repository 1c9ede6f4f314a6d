//! The one loop that follows a database's log.
//!
//! **Invariant.** Between two steps, everything before the position has gone through the snapshot to the output. So have
//! the counted rows of the open transaction, and nothing else has. No row is buffered.
//!
//! **Crashes.** The server sends whole transactions from the checkpoint's position on. If the checkpoint fell inside one,
//! as many of its rows are skipped as the checkpoint counted. The server is told of no later position than the
//! one that every sink holds.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{
    Code, ConstantDefault, CopyProgress, Error, HeldBack, Identities, Notes, Output, Rename, Resnapshot, Result,
    RowSet, Source, SourceState, Step, TableId, TableSchema,
};
use tokio::time::Instant;

use super::position::LogPosition;
use super::reader::{Applied, CaptureOf, LogReader, RunEnd, StoredProgress};
use super::table::CapturedTable;
use crate::snapshot::{Job, LogHead, Purpose, SinkRows};

/// The rest of a transaction is waited for this long, whatever the step's deadline.
const TRANSACTION_TIMEOUT: Duration = Duration::from_millis(200);

/// The [`Source`] of a database: its log, and the snapshot beside it.
pub struct CaptureLoop<L: LogReader> {
    reader: L,
    capture: CaptureOf<L>,
}

impl<L: LogReader> CaptureLoop<L> {
    /// The reader's log must continue at the position of `capture`.
    pub fn new(reader: L, capture: CaptureOf<L>) -> Self {
        Self { reader, capture }
    }

    fn is_between_transactions(&self) -> bool {
        self.capture.transaction().is_none()
    }

    fn is_caught_up(&self) -> bool {
        self.reader.has_caught_up() && self.capture.snapshot.is_done()
    }

    fn is_finished(&self) -> bool {
        self.reader.has_finished_earlier() || (self.is_caught_up() && self.reader.may_finish(&self.capture.position))
    }

    /// Applies a bounded number of records.
    async fn read_log(&mut self, output: &mut dyn Output, deadline: Instant) -> Result<()> {
        let mut step_bytes = 0;
        while !self.must_stop_reading(step_bytes, deadline) {
            if self.reader.has_record() {
                match self.reader.apply_next(&mut self.capture, output).await? {
                    Applied::Done { bytes } => step_bytes += bytes,
                    Applied::Deferred => break,
                }
            } else if !self.wait_for_records(deadline).await? {
                break;
            }
        }
        if step_bytes > 0 {
            tracing::trace!("read {step_bytes} bytes of log, up to offset {}", self.capture.position.offset());
        }
        Ok(())
    }

    /// A step rather ends between two transactions, so that readers of the sinks see whole ones.
    fn must_stop_reading(&self, step_bytes: usize, deadline: Instant) -> bool {
        if step_bytes >= 2 * L::STEP_BYTES || self.capture.needs_replan() {
            return true;
        }
        if !self.is_between_transactions() {
            return false;
        }
        if self.reader.wants_pause() {
            return true;
        }
        step_bytes > 0 && (self.reader.is_drained() || step_bytes >= L::STEP_BYTES || Instant::now() >= deadline)
    }

    /// Returns `false` if the time is up, or the snapshot has work to do, before any record has come.
    async fn wait_for_records(&mut self, deadline: Instant) -> Result<bool> {
        let is_between = self.is_between_transactions();
        let deadline = if !is_between {
            Instant::now() + TRANSACTION_TIMEOUT
        } else if self.reader.is_busy() {
            Instant::now()
        } else {
            deadline
        };
        tokio::select! {
            biased;
            received = self.reader.receive() => received.map(|()| true),
            () = self.capture.snapshot.wakeup(), if is_between => Ok(false),
            () = tokio::time::sleep_until(deadline) => Ok(false),
        }
    }

    async fn flush(&mut self, output: &mut dyn Output) -> Result<()> {
        for table in self.capture.tables_with_rows() {
            self.reader.flush_table(&table, &mut self.capture, output).await?;
        }
        Ok(())
    }

    async fn advance_snapshot(&mut self, output: &mut dyn Output) -> Result<()> {
        let head = LogHead {
            position: self.reader.applied_offset(&self.capture.position),
            is_current: self.capture.lag() < L::CURRENT_LAG,
        };
        self.capture.snapshot.advance(head, output).await
    }

    /// The schema of a table that the engine wants a re-snapshot of.
    fn schema_to_copy(&self, table: &TableId) -> Result<Arc<TableSchema>> {
        if self.reader.has_finished_earlier() {
            let message = "the snapshot has finished; `pipeline resnapshot FILE --skip-log` takes it again";
            return Err(Error::new(Code::InvalidRequest, message));
        }
        tracing::debug!("taking a re-snapshot of {table}, because the engine has asked for one");
        self.capture.schema(table)
    }

    fn status(&self) -> Result<Step> {
        let capture = &self.capture;
        let server_lag = self.reader.server_lag(&capture.position)?;
        // A replan may call for a re-snapshot, so the run must not end before the next step.
        let replan = capture.needs_replan() || capture.snapshot.needs_checkpoint();
        Ok(Step {
            inside_transaction: !self.is_between_transactions(),
            is_resuming: capture.position.has_partial(),
            offset: capture.position.offset(),
            lag: capture.lag().max(server_lag),
            copying: !capture.snapshot.is_done(),
            caught_up: self.is_caught_up() && !replan,
            finished: self.is_finished() && !replan,
            replan,
            ..Step::default()
        })
    }
}

#[async_trait]
impl<L: LogReader> Source for CaptureLoop<L> {
    fn tables(&self) -> Vec<Arc<TableSchema>> {
        let tables = self.capture.tables_by_id();
        tables.values().map(|table| table.declared_schema(&self.capture.type_mapping)).collect()
    }

    async fn step(&mut self, output: &mut dyn Output, deadline: std::time::Instant) -> Result<Step> {
        // The reads of a new re-snapshot start after the log has been read, so an idle log must not be waited for.
        let has_announced = self.capture.snapshot.announce(output).await?;
        let deadline = if has_announced { Instant::now() } else { Instant::from_std(deadline) };
        if !self.reader.has_finished_earlier() {
            self.read_log(output, deadline).await?;
            self.flush(output).await?;
        }

        // After a change of the tables, no event may come before the checkpoint that stores it.
        if self.is_between_transactions() && !self.capture.needs_replan() {
            self.reader.between_transactions(&mut self.capture, output).await?;
            if !self.capture.needs_replan() {
                self.advance_snapshot(output).await?;
            }
        }
        self.capture.snapshot.emit_leftovers(output).await?;
        self.status()
    }

    fn checkpoint(&mut self) -> Result<SourceState> {
        let copies = self.capture.snapshot.checkpoint()?.into_iter().collect();
        let progress = StoredProgress { copies, finished: self.is_finished() };
        self.reader.prepare_checkpoint()?;
        let mut details = serde_json::to_value(self.reader.details(progress))?;
        let [tables, retired] = self.capture.sections()?;
        details["tables"] = tables.reference();
        if !self.capture.retired().is_empty() {
            details["retired"] = retired.reference();
        }
        let position = serde_json::to_value(self.capture.checkpoint())?;
        Ok(SourceState { position, details, sections: vec![tables, retired], ..SourceState::default() })
    }

    fn confirm(&mut self) -> Result<()> {
        self.reader.confirm();
        self.capture.snapshot.confirm()
    }

    fn release(&mut self, position: &serde_json::Value) -> Result<()> {
        self.reader.release(&serde_json::from_value(position.clone())?);
        Ok(())
    }

    async fn close(self: Box<Self>) -> Result<()> {
        let end = if self.is_finished() { RunEnd::Finished } else { RunEnd::Stopped };
        self.reader.close(end).await
    }

    fn as_resnapshot(&mut self) -> Option<&mut dyn Resnapshot> {
        Some(self)
    }

    fn copies(&self) -> Vec<CopyProgress> {
        self.capture.copies()
    }

    fn identities(&self) -> Identities {
        self.capture.tables().map(|table| (table.schema().id.clone(), table.identities())).collect()
    }

    fn notes(&self) -> Notes {
        self.capture.tables().map(|table| (table.schema().id.clone(), table.notes())).collect()
    }

    fn held_back(&self) -> Vec<HeldBack> {
        self.reader.held_back(&self.capture)
    }

    fn obstacle(&self) -> Option<String> {
        self.reader.obstacle()
    }
}

impl<L: LogReader> Resnapshot for CaptureLoop<L> {
    fn copy_again(&mut self, table: &TableId) -> Result<()> {
        let schema = self.schema_to_copy(table)?;
        self.capture.snapshot.copy_again(schema, Job::whole(Purpose::Request))
    }

    fn repair(&mut self, table: &TableId, rows: &RowSet) -> Result<()> {
        let schema = self.schema_to_copy(table)?;
        self.capture.snapshot.repair(schema, rows)
    }

    fn parts(&mut self) -> Vec<(TableId, RowSet)> {
        self.capture.snapshot.parts()
    }

    fn backfills(&mut self) -> Vec<TableId> {
        self.capture.snapshot.backfills()
    }

    fn hold(&mut self, tables: BTreeSet<TableId>) {
        self.capture.snapshot.hold(tables);
    }

    fn backfill(&mut self, table: &TableId) -> Result<()> {
        let schema = self.schema_to_copy(table)?;
        self.capture.snapshot.backfill(schema)
    }

    fn unfinished(&mut self) -> BTreeSet<TableId> {
        let due = self.capture.tables().filter(|table| table.awaits_resnapshot()).map(|table| &table.schema().id);
        due.chain(self.capture.snapshot.resnapshots()).cloned().collect()
    }

    fn copy_anew(&mut self, table: &TableId, is_known: bool) -> Result<()> {
        let schema = self.capture.schema(table)?;
        let sink_rows = if is_known { SinkRows::Present } else { SinkRows::Absent };
        self.capture.snapshot.start(schema, sink_rows)
    }

    fn cancel_copy(&mut self, table: &TableId) {
        self.capture.snapshot.cancel(table);
    }

    fn take_defaults(&mut self) -> Vec<ConstantDefault> {
        self.capture.take_defaults()
    }

    fn take_altered(&mut self) -> BTreeSet<TableId> {
        self.capture.take_altered()
    }

    fn take_renames(&mut self) -> Vec<Rename> {
        self.capture.take_renames()
    }

    fn read_default(&mut self, table: &TableId) -> Result<()> {
        let schema = self.capture.schema(table)?;
        self.capture.snapshot.recopy(schema, Purpose::Backfill, "a column was added with a default")
    }
}
