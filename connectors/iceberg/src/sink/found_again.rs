//! Tells which old rows a re-snapshot finds again, in a table with soft deletes and no key.
//!
//! Such a re-snapshot first marks every old row as deleted, all with one time. Each row that it reads then removes one
//! equal row with that time. The rows that stay marked are those that the source has lost.
//!
//! **Crashes.** The time is in the checkpoint, and each commit's removals are stored as its others are.

use arrow_array::{ArrayRef, RecordBatch};
use iceberg::spec::Schema;
use pipeline_api::{Column, Result, SinkTable};
use pipeline_tables::{Removal, identity_columns};

use crate::commit::FoundAgain;
use crate::format::{FileFactory, RemovalsWriter, RowIdentity};
use crate::table::{Table, soft_delete};

pub struct Finder {
    /// The columns that rows are compared by, beside the marks.
    columns: Vec<usize>,
    identity: RowIdentity,
    pub removals: RemovalsWriter,
}

impl Finder {
    /// `schema` has a field for each planned column.
    pub fn new(planned: &SinkTable, table: &Table, schema: &Schema, seed: u64) -> Self {
        let fields = schema.as_struct().fields();
        let first_mark = fields.len() - soft_delete::COLUMNS.len();
        // The re-snapshot may be there to give a new, retyped or computed column other values than the old rows have.
        let published = table.stored_metadata().current_schema();
        let is_unchanged = |index: &usize| {
            let field = &fields[*index];
            *index < first_mark && published.field_by_id(field.id).is_some_and(|old| old.field_type == field.field_type)
        };
        let mut columns: Vec<usize> = identity_columns(planned).into_iter().filter(is_unchanged).collect();
        let is_copied = |index: &usize| planned.schema.columns[*index].id < Column::FIRST_DERIVED_ID;
        if columns.iter().any(is_copied) {
            columns.retain(is_copied);
        }

        let ids = columns.iter().copied().chain(first_mark..fields.len()).map(|index| fields[index].id).collect();
        Self {
            columns,
            identity: RowIdentity { fields: ids, is_key: false, seed },
            removals: RemovalsWriter::default(),
        }
    }

    /// Takes rows that the re-snapshot has read. It has marked the old ones with the time `reset_at`.
    pub fn add(&mut self, rows: &RecordBatch, reset_at: i64) -> Result<()> {
        let mut columns: Vec<ArrayRef> = self.columns.iter().map(|&index| rows.column(index).clone()).collect();
        columns.extend(soft_delete::marks(vec![true; rows.num_rows()], reset_at));
        for key in self.identity.digests(&columns)? {
            self.removals.push(Removal { key, rows_before: 0 });
        }
        Ok(())
    }

    /// Makes the removals so far durable, and starts afresh.
    pub async fn finish(&mut self, factory: &FileFactory) -> Result<Option<FoundAgain>> {
        let removals = std::mem::take(&mut self.removals).finish(factory).await?;
        Ok(removals.map(|removals| FoundAgain { removals, identity: self.identity.clone() }))
    }
}
