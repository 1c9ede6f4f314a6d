//! Takes the snapshot of a table that has no key.
//!
//! Such a table has no ranges, so it is read once, from one view, into a spool. Its logged changes go to a second spool
//! from before that read begins. Once the log has passed the read's end, the rows are emitted, and then the changes that
//! the read did not see. The snapshot ends when both spools are used up.
//!
//! **Crashes.** Before the first row is emitted, the spools are dropped and the table is read again. After it, the
//! checkpoint holds each spool's length and the place of its next batch. What lies past that length is cut off, and the
//! log brings it again.

use std::path::Path;

use pipeline_api::{ChangeBatch, Changes, Event, Output, Result};
use serde::{Deserialize, Serialize};

use super::spool::{Extent, Spool};
use super::table::{Purpose, Table};
use super::tasks::{SpooledRead, TaskId, Tasks};
use crate::database::{Database, ReadEnd};

/// A step emits this much. It is more than a step of the log can add, so the spool of changes runs out.
const BYTES_PER_STEP: usize = 8 << 20;

const ROWS_EXTENSION: &str = "rows";
const CHANGES_EXTENSION: &str = "changes";

/// The two spools as a checkpoint stores them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredSpools {
    name: String,
    rows: Extent,
    changes: Extent,
    read: ReadEnd,
}

pub struct KeylessCopy {
    /// `None` until a read has been started. Changes are dropped until then, since that read will see them.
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
}

impl KeylessCopy {
    pub fn resume(folder: &Path, stored: Option<StoredSpools>) -> Result<Self> {
        let Some(stored) = stored else { return Ok(Self { attempt: None }) };
        let rows = Spool::open(folder, &stored.name, ROWS_EXTENSION, stored.rows)?;
        let changes = Spool::open(folder, &stored.name, CHANGES_EXTENSION, stored.changes)?;
        let read = SpooledRead { rows, end: stored.read, rejected: Vec::new() };
        let attempt = Attempt { name: stored.name, task: None, changes, read: Some(read), is_emitting: true };
        Ok(Self { attempt: Some(attempt) })
    }

    pub fn spool_name(&self) -> Option<&str> {
        self.attempt.as_ref().map(|attempt| attempt.name.as_str())
    }

    pub fn is_emitting(&self) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| attempt.is_emitting)
    }

    pub fn absorb(&mut self, batch: &ChangeBatch) -> Result<()> {
        match &mut self.attempt {
            Some(attempt) => attempt.changes.append(batch),
            None => Ok(()),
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
        self.attempt = Some(Attempt { name, task: Some(task), changes, read: None, is_emitting: false });
        Ok(())
    }

    pub fn on_stale_read(&mut self, task: TaskId) {
        self.attempt.take_if(|attempt| attempt.task == Some(task));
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
        let Some(Attempt { changes, read: Some(read), is_emitting, .. }) = &mut self.attempt else { return Ok(false) };
        if position < read.end.position {
            return Ok(false);
        }

        if !*is_emitting {
            *is_emitting = true;
            if table.job.purpose != Purpose::First {
                // With no key to match the old rows by, they all go.
                output.emit(Event::Reset(table.recopy())).await?;
            }
        }
        for row in std::mem::take(&mut read.rejected) {
            output.reject(row).await?;
        }

        let mut bytes = 0;
        while bytes < BYTES_PER_STEP {
            let spool = if read.rows.is_used_up() { &mut *changes } else { &mut read.rows };
            let Some(frame) = spool.next(&table.schema)? else { return Ok(true) };
            bytes += frame.bytes;

            let mut batch = frame.batch;
            if let Changes::Logged(logged) = &batch.changes {
                let is_unseen = database.unseen(&read.end, logged)?;
                batch = batch.filter(|change| is_unseen[change])?;
            } else {
                table.rows += batch.len() as u64;
            }
            if !batch.is_empty() {
                tracing::trace!("emitting {} spooled rows of {}", batch.len(), table.schema.id);
                output.emit(Event::Changes(batch)).await?;
            }
        }
        Ok(false)
    }

    /// `None` until the first row has been emitted. Otherwise the spools are on disk when this returns.
    pub fn checkpoint(&self) -> Result<Option<StoredSpools>> {
        let Some(Attempt { name, changes, read: Some(read), is_emitting: true, .. }) = &self.attempt else {
            return Ok(None);
        };
        changes.sync()?;
        Ok(Some(StoredSpools {
            name: name.clone(),
            rows: read.rows.extent(),
            changes: changes.extent(),
            read: read.end.clone(),
        }))
    }
}
