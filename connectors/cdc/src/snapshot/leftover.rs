//! The logged changes that were waiting for a read of a table with no key, when that read was given up.
//!
//! The next read holds what they did. They are emitted all the same, for the sinks that keep every change.
//!
//! **Crashes.** A checkpoint stores them until they have been emitted.

use std::path::Path;
use std::sync::Arc;

use pipeline_api::{ChangeBatch, Changes, Event, Output, Result, TableSchema};
use serde::{Deserialize, Serialize};

use super::spool::{CHANGES_EXTENSION, Extent, Spool};
use crate::database::{Database, ReadEnd};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredLeftover {
    pub name: String,
    pub changes: Extent,
    pub emitted: Option<Emitted>,
}

/// The changes that are left out: those that `read` saw, among the frames before the offset `until`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Emitted {
    pub read: ReadEnd,
    pub until: u64,
}

pub struct Leftover {
    pub schema: Arc<TableSchema>,
    pub name: String,
    pub changes: Spool,
    pub emitted: Option<Emitted>,
}

impl Leftover {
    pub fn resume(folder: &Path, schema: Arc<TableSchema>, stored: StoredLeftover) -> Result<Self> {
        let changes = Spool::open(folder, &stored.name, CHANGES_EXTENSION, stored.changes)?;
        Ok(Self { schema, name: stored.name, changes, emitted: stored.emitted })
    }

    pub fn checkpoint(&self) -> Result<StoredLeftover> {
        self.changes.sync()?;
        Ok(StoredLeftover { name: self.name.clone(), changes: self.changes.extent(), emitted: self.emitted.clone() })
    }

    pub async fn emit(mut self, database: &dyn Database, output: &mut dyn Output) -> Result<()> {
        while let Some(frame) = self.changes.next(&self.schema)? {
            let batch = match self.emitted.as_ref().filter(|emitted| frame.start < emitted.until) {
                Some(emitted) => ViewedChanges::of(frame.batch, &emitted.read, database)?.unseen()?,
                None => frame.batch,
            };
            emit_before_read(batch, output).await?;
        }
        Ok(())
    }
}

/// A batch of logged changes, and which of them a read has missed.
pub struct ViewedChanges {
    batch: ChangeBatch,
    is_unseen: Vec<bool>,
}

impl ViewedChanges {
    pub fn of(batch: ChangeBatch, read: &ReadEnd, database: &dyn Database) -> Result<Self> {
        let is_unseen = database.unseen(read, &Vec::from_iter(batch.iter()))?;
        Ok(Self { batch, is_unseen })
    }

    pub fn seen(&self) -> Result<ChangeBatch> {
        self.batch.filter(|change| !self.is_unseen[change])
    }

    pub fn unseen(&self) -> Result<ChangeBatch> {
        self.batch.filter(|change| self.is_unseen[change])
    }
}

/// Emits logged changes whose effect a later read holds too.
pub async fn emit_before_read(mut batch: ChangeBatch, output: &mut dyn Output) -> Result<()> {
    if let Changes::Logged(changes) = &mut batch.changes {
        changes.iter_mut().for_each(|change| change.precedes_read = true);
    }
    if batch.is_empty() { Ok(()) } else { output.emit(Event::Changes(batch)).await }
}
