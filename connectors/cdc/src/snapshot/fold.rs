//! Brings a range's rows up to the log's position.
//!
//! The read saw some of the kept changes, and it does not matter which: a key that changed ends as its last change left
//! it, and any other key is as it was read.

use ahash::AHashMap;
use arrow_array::{BooleanArray, RecordBatch};
use arrow_row::{RowConverter, SortField};
use arrow_select::filter::filter_record_batch;
use arrow_select::interleave::interleave_record_batch;
use pipeline_api::{ChangeBatch, Result, TableSchema};

/// No batch of the result is empty.
pub fn fold(schema: &TableSchema, read: Vec<RecordBatch>, kept: &[ChangeBatch]) -> Result<Vec<RecordBatch>> {
    if kept.is_empty() {
        return Ok(read);
    }
    let converter = RowConverter::new(schema.key_columns().map(|column| SortField::new(column.ty.arrow())).collect())?;
    let keys_of = |rows: &RecordBatch| {
        converter.convert_columns(&schema.key.iter().map(|&index| rows.column(index).clone()).collect::<Vec<_>>())
    };
    let kept_keys = kept.iter().map(|batch| keys_of(&batch.rows)).collect::<Result<Vec<_>, _>>()?;
    let mut latest = AHashMap::new();
    for (index, (batch, keys)) in kept.iter().zip(&kept_keys).enumerate() {
        for change in batch.iter() {
            latest.insert(keys.row(change.key_row()).data(), change.new.map(|row| (index, row as usize)));
        }
    }

    let mut folded = Vec::new();
    for rows in &read {
        let keys = keys_of(rows)?;
        let unchanged: Vec<bool> = keys.iter().map(|key| !latest.contains_key(key.data())).collect();
        folded.push(filter_record_batch(rows, &BooleanArray::from(unchanged))?);
    }
    let mut changed: Vec<_> = latest.into_values().flatten().collect();
    changed.sort_unstable();
    folded.push(interleave_record_batch(&kept.iter().map(|batch| &batch.rows).collect::<Vec<_>>(), &changed)?);
    folded.retain(|rows| rows.num_rows() > 0);
    Ok(folded)
}
