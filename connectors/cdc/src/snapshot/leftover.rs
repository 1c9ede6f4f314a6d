//! The logged changes that were waiting for a read of a table with no key, when that read was given up.
//!
//! The next read holds what they did. They are emitted all the same, for the sinks that keep every change.
//!
//! **Crashes.** A checkpoint stores them until they have been emitted.

use std::path::Path;
use std::sync::Arc;

use arrow_array::{RecordBatch, new_null_array};
use pipeline_api::{ChangeBatch, Changes, Code, Error, Event, Output, Result, TableSchema, cast};
use serde::{Deserialize, Serialize};

use super::spool::{CHANGES_EXTENSION, Extent, Spool};
use crate::database::{Database, ReadEnd};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredLeftover {
    pub name: String,
    pub changes: Extent,
    pub emitted: Option<Emitted>,
    /// The schema of the spool's rows, if it is not the one that the table has in the same checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spooled_as: Option<Arc<TableSchema>>,
}

/// The changes that are left out: those that `read` saw, among the frames before the offset `until`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Emitted {
    pub read: ReadEnd,
    pub until: u64,
}

pub struct Leftover {
    /// The schema that the changes are emitted with.
    pub schema: Arc<TableSchema>,
    pub spooled_as: Option<Arc<TableSchema>>,
    pub name: String,
    pub changes: Spool,
    pub emitted: Option<Emitted>,
}

impl Leftover {
    pub fn resume(folder: &Path, schema: Arc<TableSchema>, stored: StoredLeftover) -> Result<Self> {
        let changes = Spool::open(folder, &stored.name, CHANGES_EXTENSION, stored.changes)?;
        Ok(Self { schema, spooled_as: stored.spooled_as, name: stored.name, changes, emitted: stored.emitted })
    }

    /// An edit of the file changes a table between two steps, so no plan takes the changes as they were spooled.
    pub fn follow_edit(&mut self, schema: &Arc<TableSchema>) {
        if self.schema != *schema {
            self.spooled_as.get_or_insert(std::mem::replace(&mut self.schema, schema.clone()));
        }
    }

    pub fn checkpoint(&self) -> Result<StoredLeftover> {
        self.changes.sync()?;
        Ok(StoredLeftover {
            name: self.name.clone(),
            changes: self.changes.extent(),
            emitted: self.emitted.clone(),
            spooled_as: self.spooled_as.clone(),
        })
    }

    pub async fn emit(mut self, database: &dyn Database, output: &mut dyn Output) -> Result<()> {
        while let Some(frame) = self.changes.next(self.spooled_as.as_ref().unwrap_or(&self.schema))? {
            let mut batch = match self.emitted.as_ref().filter(|emitted| frame.start < emitted.until) {
                Some(emitted) => ViewedChanges::of(frame.batch, &emitted.read, database)?.unseen()?,
                None => frame.batch,
            };
            if self.spooled_as.is_some() {
                batch = convert(batch, &self.schema)?;
            }
            emit_before_read(batch, output).await?;
        }
        Ok(())
    }
}

/// A column that the batch lacks is NULL.
fn convert(batch: ChangeBatch, schema: &Arc<TableSchema>) -> Result<ChangeBatch> {
    let mut arrays = Vec::new();
    for column in &schema.columns {
        let mut spooled = batch.schema.columns.iter().zip(batch.rows.columns());
        let values = match spooled.find(|(old, _)| old.id == column.id) {
            Some((old, values)) if old.ty == column.ty => Some(values.clone()),
            Some((old, values)) => cast::convert(values, &old.ty, &column.ty),
            None => Some(new_null_array(&column.ty.arrow(), batch.rows.num_rows())),
        };
        arrays.push(values.ok_or_else(|| {
            let message = format!("a waiting change of {} does not fit the new type of {}", schema.id, column.name);
            let fix = "put the column's former type back until the table has been copied";
            Error::new(Code::FileEdited, message).with_fix(fix)
        })?);
    }
    Ok(ChangeBatch { schema: schema.clone(), rows: RecordBatch::try_new(schema.arrow(), arrays)?, ..batch })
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
