//! Brings a range's rows up to the log's position.
//!
//! The read saw some of the buffered changes, and it does not matter which: a key that changed ends as its last change
//! left it, and any other key is as it was read.

use ahash::AHashMap;
use arrow_array::{BooleanArray, RecordBatch};
use arrow_row::{RowConverter, SortField};
use arrow_select::filter::filter_record_batch;
use arrow_select::interleave::interleave_record_batch;
use pipeline_api::{ChangeBatch, Result, TableSchema};

/// Returns the rows of `read` as they are after `changes`. No batch of the result is empty.
pub fn fold(schema: &TableSchema, read: Vec<RecordBatch>, changes: &[ChangeBatch]) -> Result<Vec<RecordBatch>> {
    if changes.is_empty() {
        return Ok(read);
    }
    let key_fields = schema.key_columns().map(|column| SortField::new(column.ty.arrow())).collect();
    let converter = RowConverter::new(key_fields)?;
    let keys_of = |rows: &RecordBatch| {
        let key_columns: Vec<_> = schema.key.iter().map(|&index| rows.column(index).clone()).collect();
        converter.convert_columns(&key_columns)
    };

    // For each changed key, this has the batch and the row of its last version, or `None` if it was deleted.
    let mut last_versions = AHashMap::new();
    let changed_keys = changes.iter().map(|batch| keys_of(&batch.rows)).collect::<Result<Vec<_>, _>>()?;
    for (batch_index, (batch, keys)) in changes.iter().zip(&changed_keys).enumerate() {
        for change in batch.iter() {
            let version = change.new.map(|row| (batch_index, row as usize));
            last_versions.insert(keys.row(change.key_row()).data(), version);
        }
    }

    let mut folded = Vec::new();
    for rows in &read {
        let keys = keys_of(rows)?;
        let is_unchanged: Vec<bool> = keys.iter().map(|key| !last_versions.contains_key(key.data())).collect();
        folded.push(filter_record_batch(rows, &BooleanArray::from(is_unchanged))?);
    }

    // The sort puts the rows in the log's order, whatever order the map has.
    let mut changed_rows: Vec<_> = last_versions.into_values().flatten().collect();
    changed_rows.sort_unstable();
    let batches: Vec<_> = changes.iter().map(|batch| &batch.rows).collect();
    folded.push(interleave_record_batch(&batches, &changed_rows)?);

    folded.retain(|rows| rows.num_rows() > 0);
    Ok(folded)
}
