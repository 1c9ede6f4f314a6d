//! Takes the snapshot of a table that has no key.
//!
//! Such a table has no ranges, so it is read once, from one view, into a spool. Its logged changes go to a second spool
//! from before that read begins. Once the log has passed the read's end, the rows are emitted, and then the changes that
//! the read did not see. The snapshot ends when both spools are used up.
//!
//! **Invariant.** A re-snapshot emits each logged change once. Those that the read saw come before the old rows are
//! reset, and are marked as preceding the read.
//!
//! **Crashes.** Before anything is emitted from the spools, the table is read again, and a re-snapshot's changes become
//! a [`Leftover`]. After that, the checkpoint holds each spool's length and the place of its next batch. What lies past
//! that length is cut off, and the log brings it again.

use std::path::Path;

use pipeline_api::{ChangeBatch, Event, Output, Result};
use serde::{Deserialize, Serialize};

use super::leftover::{Emitted, Leftover, StoredLeftover, ViewedChanges, emit_before_read};
use super::spool::{CHANGES_EXTENSION, Extent, ROWS_EXTENSION, Spool};
use super::table::{Purpose, Table};
use super::tasks::{SpooledRead, TaskId, Tasks};
use crate::database::{Database, ReadEnd};

/// A step emits this much. It is more than a step of the log can add, so the spool of changes runs out.
const BYTES_PER_STEP: usize = 8 << 20;

/// The two spools as a checkpoint stores them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredSpools {
    name: String,
    rows: Extent,
    changes: Extent,
    read: ReadEnd,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    seen_until: Option<u64>,
}

pub struct KeylessCopy {
    /// `None` until a read has been started. That read will see every change until then.
    attempt: Option<Attempt>,
}

/// One read of the table, and the changes since it began.
struct Attempt {
    /// The name of both spools.
    name: String,
    /// `None` if an earlier run has made the read.
    task: Option<TaskId>,
    changes: Spool,
    /// `None` while the task runs.
    read: Option<SpooledRead>,
    is_emitting: bool,
    /// A re-snapshot has this until it resets the old rows. It has emitted the changes before this offset that the read saw.
    seen_until: Option<u64>,
}

impl KeylessCopy {
    pub fn resume(folder: &Path, stored: Option<StoredSpools>) -> Result<Self> {
        let Some(stored) = stored else { return Ok(Self { attempt: None }) };
        let rows = Spool::open(folder, &stored.name, ROWS_EXTENSION, stored.rows)?;
        let changes = Spool::open(folder, &stored.name, CHANGES_EXTENSION, stored.changes)?;
        let read = SpooledRead { rows, end: stored.read, rejected: Vec::new() };
        let StoredSpools { name, seen_until, .. } = stored;
        let attempt = Attempt { name, task: None, changes, read: Some(read), is_emitting: true, seen_until };
        Ok(Self { attempt: Some(attempt) })
    }

    pub fn spool_name(&self) -> Option<&str> {
        self.attempt.as_ref().map(|attempt| attempt.name.as_str())
    }

    pub fn is_emitting(&self) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| attempt.is_emitting)
    }

    pub async fn absorb(&mut self, table: &Table, batch: ChangeBatch, output: &mut dyn Output) -> Result<()> {
        match &mut self.attempt {
            Some(attempt) => attempt.changes.append(&batch),
            None if table.job.purpose == Purpose::First => Ok(()),
            None => emit_before_read(batch, output).await,
        }
    }

    pub fn start_read(&mut self, table: &Table, tasks: &mut Tasks, folder: &Path) -> Result<()> {
        if self.attempt.is_some() || !tasks.may_start_query() {
            return Ok(());
        }
        let name = uuid::Uuid::new_v4().to_string();
        let changes = Spool::create(folder, &name, CHANGES_EXTENSION)?;
        let rows = Spool::create(folder, &name, ROWS_EXTENSION)?;

        tracing::debug!("reading {} whole into spool {name}, since it has no key", table.schema.id);
        let task = tasks.read_to_spool(table, rows);
        let seen_until = (table.job.purpose != Purpose::First).then_some(0);
        self.attempt = Some(Attempt { name, task: Some(task), changes, read: None, is_emitting: false, seen_until });
        Ok(())
    }

    pub fn is_read_by(&self, task: TaskId) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| attempt.task == Some(task))
    }

    /// Gives up the read, and returns the changes that must still be emitted.
    pub fn give_up(&mut self, table: &Table) -> Option<Leftover> {
        let Attempt { name, changes, read, is_emitting, seen_until, .. } = self.attempt.take()?;
        if table.job.purpose == Purpose::First && !is_emitting {
            return None;
        }
        let emitted = read.map(|read| Emitted { read: read.end, until: seen_until.unwrap_or(u64::MAX) });
        Some(Leftover { schema: table.schema.clone(), spooled_as: None, name, changes, emitted })
    }

    pub fn on_read(&mut self, task: TaskId, read: SpooledRead) {
        if let Some(attempt) = &mut self.attempt
            && attempt.task == Some(task)
        {
            attempt.read = Some(read);
        }
    }

    /// Emits the next few batches, if the log has reached the read's end. Returns whether the table is done.
    pub async fn emit(
        &mut self,
        table: &mut Table,
        position: u64,
        database: &dyn Database,
        output: &mut dyn Output,
    ) -> Result<bool> {
        let Some(Attempt { changes, read: Some(read), is_emitting, seen_until, .. }) = &mut self.attempt else {
            return Ok(false);
        };
        if position < read.end.position {
            return Ok(false);
        }
        *is_emitting = true;
        for row in std::mem::take(&mut read.rejected) {
            output.reject(row).await?;
        }

        let mut bytes = 0;
        while bytes < BYTES_PER_STEP {
            if let Some(offset) = seen_until {
                if let Some(frame) = changes.frame_at(*offset, &table.schema)? {
                    *offset += frame.bytes as u64;
                    bytes += frame.bytes;
                    emit_before_read(ViewedChanges::of(frame.batch, &read.end, database)?.seen()?, output).await?;
                } else {
                    // With no key to match the old rows by, they all go.
                    *seen_until = None;
                    output.emit(Event::Reset(table.recopy())).await?;
                }
            } else if let Some(frame) = read.rows.next(&table.schema)? {
                bytes += frame.bytes;
                table.rows += frame.batch.len() as u64;
                emit_unless_empty(frame.batch, output).await?;
            } else if let Some(frame) = changes.next(&table.schema)? {
                bytes += frame.bytes;
                emit_unless_empty(ViewedChanges::of(frame.batch, &read.end, database)?.unseen()?, output).await?;
            } else {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// `None` until something has been emitted from the spools. Otherwise they are on disk when this returns.
    pub fn checkpoint(&self) -> Result<Option<StoredSpools>> {
        let Some(Attempt { name, changes, read: Some(read), is_emitting: true, seen_until, .. }) = &self.attempt else {
            return Ok(None);
        };
        changes.sync()?;
        Ok(Some(StoredSpools {
            name: name.clone(),
            rows: read.rows.extent(),
            changes: changes.extent(),
            read: read.end.clone(),
            seen_until: *seen_until,
        }))
    }

    /// The changes that a crash would leave over, since it would give up the read.
    pub fn checkpoint_leftover(&self) -> Result<Option<StoredLeftover>> {
        let Some(Attempt { name, changes, is_emitting: false, seen_until: Some(_), .. }) = &self.attempt else {
            return Ok(None);
        };
        changes.sync()?;
        Ok(Some(StoredLeftover { name: name.clone(), changes: changes.extent(), emitted: None, spooled_as: None }))
    }
}

async fn emit_unless_empty(batch: ChangeBatch, output: &mut dyn Output) -> Result<()> {
    if batch.is_empty() {
        return Ok(());
    }
    tracing::trace!("emitting {} spooled rows of {}", batch.len(), batch.schema.id);
    output.emit(Event::Changes(batch)).await
}
