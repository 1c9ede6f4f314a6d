//! Tells which old rows a re-snapshot finds again, in a table with soft deletes and no key.
//!
//! Such a re-snapshot first marks every old row as deleted, all with one time. Each row that it reads then removes one
//! equal row with that time. The rows that stay marked are those that the source has lost.
//!
//! A `USING` clause may have given a retyped column other values. So rows are compared with such columns where that finds
//! one, and otherwise without them.
//!
//! **Crashes.** The time is in the checkpoint, and each commit's removals are stored as its others are.

use arrow_array::{ArrayRef, RecordBatch};
use iceberg::spec::Schema;
use pipeline_api::{Column, Result, SinkTable};
use pipeline_tables::{Removal, identity_columns};

use crate::commit::FoundAgain;
use crate::format::{FileFactory, RemovalsWriter, RowIdentity};
use crate::table::fills::Fill;
use crate::table::{Table, soft_delete};

pub struct Finder {
    /// The first compares the most columns.
    searches: Vec<Search>,
}

struct Search {
    /// The columns that rows are compared by, beside the marks.
    columns: Vec<usize>,
    identity: RowIdentity,
    removals: RemovalsWriter,
}

impl Finder {
    /// `schema` has a field for each planned column.
    pub fn new(planned: &SinkTable, table: &Table, schema: &Schema, seed: u64) -> Self {
        let fields = schema.as_struct().fields();
        let first_mark = fields.len() - soft_delete::COLUMNS.len();
        let published = |index: usize| table.stored_metadata().current_schema().field_by_id(fields[index].id);
        let fill = |index: usize| table.fills()?.get(&fields[index].id);

        // The re-snapshot may be there to fill a new column, or to compute one anew.
        let mut with_retyped = identity_columns(planned);
        with_retyped.retain(|&index| {
            index < first_mark && (published(index).is_some() || matches!(fill(index), Some(Fill::Converted { .. })))
        });
        let is_copied = |index: &usize| planned.schema.columns[*index].id < Column::FIRST_DERIVED_ID;
        if with_retyped.iter().any(is_copied) {
            with_retyped.retain(is_copied);
        }
        let mut unchanged = with_retyped.clone();
        unchanged.retain(|&index| published(index).is_some_and(|old| old.field_type == fields[index].field_type));

        let mut choices = vec![with_retyped, unchanged];
        choices.dedup();
        let search = |columns: Vec<usize>| {
            let ids = columns.iter().copied().chain(first_mark..fields.len()).map(|index| fields[index].id).collect();
            let identity = RowIdentity { fields: ids, is_key: false, seed };
            Search { columns, identity, removals: RemovalsWriter::default() }
        };
        Self { searches: choices.into_iter().map(search).collect() }
    }

    /// Takes rows that the re-snapshot has read. It has marked the old ones with the time `reset_at`.
    pub fn add(&mut self, rows: &RecordBatch, reset_at: i64) -> Result<()> {
        for Search { columns, identity, removals } in &mut self.searches {
            let mut values: Vec<ArrayRef> = columns.iter().map(|&index| rows.column(index).clone()).collect();
            values.extend(soft_delete::marks(vec![true; rows.num_rows()], reset_at));
            identity.digests(&values)?.into_iter().for_each(|key| removals.push(Removal { key, rows_before: 0 }));
        }
        Ok(())
    }

    pub fn writers(&mut self) -> impl Iterator<Item = &mut RemovalsWriter> {
        self.searches.iter_mut().map(|search| &mut search.removals)
    }

    /// Makes the removals so far durable, and starts afresh.
    pub async fn finish(&mut self, factory: &FileFactory) -> Result<Vec<FoundAgain>> {
        let mut found = Vec::new();
        for search in &mut self.searches {
            let removals = std::mem::take(&mut search.removals).finish(factory).await?;
            found.extend(removals.map(|removals| FoundAgain { removals, identity: search.identity.clone() }));
        }
        Ok(found)
    }
}
