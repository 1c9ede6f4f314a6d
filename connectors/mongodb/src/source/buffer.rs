//! Turns one collection's events into a batch of changes.

use std::sync::Arc;

use mongodb::bson::RawDocument;
use pipeline_api::{Change, ChangeBatch, Code, Error, Op, Result, TableId, UnreadableRecord};
use pipeline_cdc::{RowBuffer, SKIP_LOG};

use super::event::{ChangeEvent, Operation};
use crate::document::{ID, Misfit, RowDecoder};
use crate::reads::CollectionReader;
use crate::table::Table;

pub struct ChangeBuffer {
    table: Arc<Table>,
    decoder: RowDecoder,
    changes: Vec<Change>,
}

impl ChangeBuffer {
    /// Adds a write, or returns its document if that is no row. `change` says where the write stands in the log.
    pub fn add(&mut self, event: &ChangeEvent, change: Change) -> Result<Option<UnreadableRecord>> {
        let (op, document, outcome) = match (event.operation, event.before, event.after) {
            (Operation::Insert, _, Some(after)) => (Op::Insert, after, self.insert(after, change)),
            (Operation::Update, Some(before), Some(after)) => (Op::Update, after, self.update(before, after, change)),
            (Operation::Delete, Some(before), _) => {
                self.delete(before, change);
                (Op::Delete, before, Ok(()))
            }
            _ => return Err(self.missing_image(event)),
        };
        if self.changes.is_empty() {
            // An empty buffer is never flushed, so the rows of failed documents would pile up in it.
            self.decoder.finish()?;
        }
        Ok(outcome.err().map(|misfit| self.decoder.describe(document, misfit, Change { op, ..change })))
    }

    fn insert(&mut self, document: &RawDocument, change: Change) -> Result<(), Misfit> {
        let new = Some(self.decoder.push(document)?);
        self.changes.push(Change { op: Op::Insert, new, ..change });
        Ok(())
    }

    fn update(&mut self, before: &RawDocument, after: &RawDocument, change: Change) -> Result<(), Misfit> {
        // A replacement may give the `_id` another form that MongoDB takes for the same, such as the decimal 1.0 for 1.
        let has_same_id = before.get(ID).ok() == after.get(ID).ok();
        if !has_same_id && self.decoder.key_of(before) != self.decoder.key_of(after) {
            let change = Change { moves_key: true, ..change };
            self.delete(before, change);
            return self.insert(after, change);
        }

        // If the old version was a dead letter, the sinks have an earlier one or none.
        let old = self.decoder.push(before).ok();
        let new = Some(self.decoder.push(after)?);
        self.changes.push(Change { op: Op::Update, old, new, ..change });
        Ok(())
    }

    fn delete(&mut self, document: &RawDocument, change: Change) {
        let whole = self.decoder.push(document).ok();
        // The sinks may have an earlier version of a dead letter, unless its key is the trouble.
        if let Some(old) = whole.or_else(|| self.decoder.push_key(document).ok()) {
            self.changes.push(Change { op: Op::Delete, old: Some(old), is_partial: whole.is_none(), ..change });
        }
    }

    fn missing_image(&self, event: &ChangeEvent) -> Error {
        let id = self.table.id();
        let message =
            format!("the server no longer has the image of a document of {id} that was changed at {}", event.time);
        let fix = format!("{SKIP_LOG}. To keep images longer, raise `expireAfterSeconds` in `changeStreamOptions`");
        Error::new(Code::LogLost, message).with_fix(fix).of_table(id)
    }
}

impl RowBuffer for ChangeBuffer {
    type TableKey = TableId;
    type Table = Table;
    type Database = CollectionReader;

    fn key_of(table: &Table) -> TableId {
        table.id().clone()
    }

    fn open(table: Arc<Table>, reads: &CollectionReader) -> Self {
        reads.register(table.clone());
        Self { decoder: table.decoder(), table, changes: Vec::new() }
    }

    fn table(&self) -> &Arc<Table> {
        &self.table
    }

    fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    fn take_batch(&mut self, _: &CollectionReader) -> Result<ChangeBatch> {
        ChangeBatch::gather(&self.table.schema, &self.decoder.finish()?, self.changes.drain(..))
    }
}
