//! Keeps the ids of rows that move to another file, as format version 3 demands.
//!
//! A new file does not store `_row_id` or `_last_updated_sequence_number`: its rows inherit them from its entry in a
//! manifest. A copy has another entry, so it stores both, as its last two columns.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{ArrayRef, Int64Array};
use iceberg::metadata_columns::{last_updated_sequence_number_field, row_id_field};
use iceberg::spec::{FormatVersion, Schema, SchemaRef, TableMetadata};
use pipeline_api::{Code, Result};
use roaring::RoaringTreemap;
use roaring::treemap::IntoIter;

use crate::error::OrCode;

/// The current schema with the two lineage columns at its end. Returns `None` if the table's version has no row ids, or
/// if one of its own columns has taken either name.
pub fn schema_with_lineage(metadata: &TableMetadata) -> Result<Option<SchemaRef>> {
    let current = metadata.current_schema();
    let lineage = [row_id_field().clone(), last_updated_sequence_number_field().clone()];
    let is_name_taken = lineage.iter().any(|field| current.field_by_name_case_insensitive(&field.name).is_some());
    if metadata.format_version() < FormatVersion::V3 || is_name_taken {
        return Ok(None);
    }
    let fields = current.as_struct().fields().iter().cloned().chain(lineage);
    Ok(Some(Arc::new(Schema::builder().with_fields(fields).build().or_code(Code::Internal)?)))
}

/// What the rows of one file inherit where the file stores no value.
pub struct InheritedLineage {
    /// A file from before its table's upgrade to version 3 has none until the next commit.
    first_row_id: Option<i64>,
    sequence: i64,
    /// The positions of the rows that are still to come.
    positions: IntoIter,
}

impl InheritedLineage {
    /// `positions` are those of the rows that are read from the file.
    pub fn new(first_row_id: Option<i64>, sequence: i64, positions: RoaringTreemap) -> Self {
        Self { first_row_id, sequence, positions: positions.into_iter() }
    }

    /// Replaces the NULLs in the lineage columns of the next rows, which have been read with [`schema_with_lineage`].
    pub fn fill(&mut self, columns: &mut [ArrayRef]) {
        let [.., row_ids, sequences] = columns else {
            return;
        };

        let mut ids = Vec::new();
        for stored in row_ids.as_primitive::<Int64Type>().iter() {
            let position = self.positions.next();
            let inherited = self.first_row_id.zip(position).map(|(first, position)| first + position as i64);
            ids.push(stored.or(inherited));
        }
        *row_ids = Arc::new(Int64Array::from(ids));

        let stored = sequences.as_primitive::<Int64Type>();
        let filled = Int64Array::from_iter_values(stored.iter().map(|stored| stored.unwrap_or(self.sequence)));
        *sequences = Arc::new(filled);
    }
}
