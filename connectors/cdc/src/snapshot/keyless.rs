//! Copies a table that has no key.
//!
//! Such a table has no ranges, so it is read once, from one view, into a spool. Its logged changes go to a second spool
//! from before that read begins. Once the log has passed the read's end, the rows are emitted, and then the changes that
//! the read did not see. The copy ends when both spools are used up.
//!
//! **Crashes.** Before the first row is emitted, the spools are dropped and the table is read again. After it, the
//! checkpoint holds each spool's length and the place of its next batch. What lies past that length is cut off, and the
//! log brings it again.

use std::path::Path;

use pipeline_api::{ChangeBatch, Changes, Event, Output, Result, UnreadableRecord};
use serde::{Deserialize, Serialize};

use crate::spool::{Extent, Spool};
use crate::tasks::Tasks;
use crate::{Database, Purpose, ReadEnd, Table};

/// More than one step of the log can add, so that the spool of changes runs out.
const BYTES_PER_TURN: usize = 8 << 20;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spooled {
    name: String,
    rows: Extent,
    changes: Extent,
    read: ReadEnd,
}

pub struct KeylessCopy(Option<Attempt>);

struct Attempt {
    name: String,
    ticket: u64,
    changes: Spool,
    read: Option<(Spool, ReadEnd)>,
    is_emitting: bool,
    /// They are emitted before the first row, so no checkpoint has to hold them.
    rejected: Vec<UnreadableRecord>,
}

impl KeylessCopy {
    pub fn resume(folder: &Path, spooled: Option<Spooled>) -> Result<Self> {
        let Some(Spooled { name, rows, changes, read }) = spooled else { return Ok(Self(None)) };
        let read = Some((Spool::open(folder, &name, "rows", rows)?, read));
        let changes = Spool::open(folder, &name, "changes", changes)?;
        Ok(Self(Some(Attempt { name, ticket: 0, changes, read, is_emitting: true, rejected: Vec::new() })))
    }

    pub fn spool_name(&self) -> Option<&str> {
        self.0.as_ref().map(|attempt| attempt.name.as_str())
    }

    pub fn is_emitting(&self) -> bool {
        self.0.as_ref().is_some_and(|attempt| attempt.is_emitting)
    }

    pub fn absorb(&mut self, batch: &ChangeBatch) -> Result<()> {
        self.0.as_mut().map_or(Ok(()), |attempt| attempt.changes.append(batch))
    }

    pub fn start_read(&mut self, table: &Table, tasks: &mut Tasks, folder: &Path) -> Result<()> {
        if self.0.is_none() && tasks.has_room() {
            let name = uuid::Uuid::new_v4().to_string();
            let changes = Spool::create(folder, &name, "changes")?;
            let ticket = tasks.read_to_spool(table, Spool::create(folder, &name, "rows")?);
            self.0 = Some(Attempt { name, ticket, changes, read: None, is_emitting: false, rejected: Vec::new() });
        }
        Ok(())
    }

    pub fn abandon(&mut self, ticket: u64) {
        self.0.take_if(|attempt| attempt.ticket == ticket);
    }

    pub fn read(&mut self, ticket: u64, rows: Spool, end: ReadEnd, rejected: Vec<UnreadableRecord>) {
        if let Some(attempt) = self.0.as_mut().filter(|attempt| attempt.ticket == ticket) {
            attempt.read = Some((rows, end));
            attempt.rejected = rejected;
        }
    }

    /// Emits the next few batches. Returns whether the table is done.
    pub async fn emit(
        &mut self,
        table: &mut Table,
        position: u64,
        database: &dyn Database,
        output: &mut dyn Output,
    ) -> Result<bool> {
        let Some(Attempt { changes, read: Some((rows, read)), is_emitting, rejected, .. }) = &mut self.0 else {
            return Ok(false);
        };
        if position < read.position {
            return Ok(false);
        }
        if !std::mem::replace(is_emitting, true) && table.purpose != Purpose::First {
            // With no key to match the old rows by, they all go.
            output.emit(Event::Reset(table.schema.clone())).await?;
        }
        for row in std::mem::take(rejected) {
            output.reject(row).await?;
        }
        let mut bytes = 0;
        while bytes < BYTES_PER_TURN {
            let spool = if rows.is_used_up() { &mut *changes } else { &mut *rows };
            let Some((mut batch, stored_bytes)) = spool.next(&table.schema)? else { return Ok(true) };
            bytes += stored_bytes;
            if let Changes::Logged(logged) = &batch.changes {
                let unseen = database.unseen(read, logged)?;
                batch = batch.filter(|change| unseen[change])?;
            } else {
                table.rows += batch.len() as u64;
            }
            if !batch.is_empty() {
                output.emit(Event::Changes(batch)).await?;
            }
        }
        Ok(false)
    }

    pub fn checkpoint(&self) -> Result<Option<Spooled>> {
        let Some(Attempt { name, changes, read: Some((rows, read)), is_emitting: true, .. }) = &self.0 else {
            return Ok(None);
        };
        changes.sync()?;
        Ok(Some(Spooled { name: name.clone(), rows: rows.extent(), changes: changes.extent(), read: read.clone() }))
    }
}
