//! Takes the changes whose rows have errors out of a batch.

use arrow_array::{ArrayRef, BooleanArray, RecordBatch};
use arrow_select::nullif::nullif;
use pipeline_api::{Change, ChangeBatch, Changes, Op, Result, RowError, TableSchema};

use super::failed_change::Failure;

/// Returns the batch without the changes that have a row with an error, and adds those to `failures`.
///
/// If an old row has errors only outside its key, its change stays without those values, since a sink finds the row by
/// that key.
pub fn remove_failed_rows(
    batch: ChangeBatch,
    mut errors: Vec<RowError>,
    failures: &mut Vec<Failure>,
) -> Result<ChangeBatch> {
    if errors.is_empty() {
        return Ok(batch);
    }
    let schema = &batch.schema;
    // Of a row's errors, one in its key comes first, and is the one that counts.
    errors.sort_by_key(|error| (error.row, !is_in_key(schema, error)));

    let mut kept = Vec::new();
    let mut is_key_only = vec![false; batch.rows.num_rows()];
    for change in batch.iter() {
        let old_error = change.old.and_then(|row| first_error(&errors, row));
        let new_error = change.new.and_then(|row| first_error(&errors, row));
        match (old_error, new_error) {
            (None, None) => kept.push(change),
            (Some(error), None) if !is_in_key(schema, error) => {
                if change.new.is_some() {
                    kept.push(Change { old: None, ..change });
                } else {
                    is_key_only[error.row] = true;
                    kept.push(Change { is_partial: true, ..change });
                }
            }
            (Some(_), None) if change.new.is_some() && schema.key.is_empty() => {
                kept.push(Change { op: Op::Insert, old: None, ..change });
            }
            (_, Some(error)) | (Some(error), None) => {
                failures.push(Failure::new(&batch, change, error.clone()));
                // With no key, nothing that comes later could take the old row out.
                if schema.key.is_empty() && change.old.is_some() && old_error.is_none() {
                    kept.push(Change { op: Op::Delete, new: None, ..change });
                }
            }
        }
    }

    let mut arrays = batch.rows.columns().to_vec();
    if is_key_only.contains(&true) {
        null_outside_key(&mut arrays, &schema.key, &BooleanArray::from(is_key_only))?;
    }
    let rows = RecordBatch::try_new(batch.rows.schema(), arrays)?;
    let mut remaining = ChangeBatch::gather(schema, &rows, kept.into_iter())?;
    if matches!(batch.changes, Changes::Read { .. }) {
        remaining.changes = batch.changes;
    }
    Ok(remaining)
}

/// In a table with no key, every column identifies the row.
fn is_in_key(schema: &TableSchema, error: &RowError) -> bool {
    schema.key.is_empty() || schema.key_columns().any(|column| Some(&column.name) == error.column.as_ref())
}

/// `errors` are sorted by their rows.
fn first_error(errors: &[RowError], row: u32) -> Option<&RowError> {
    let row = row as usize;
    errors.get(errors.partition_point(|error| error.row < row)).filter(|error| error.row == row)
}

/// Leaves the marked rows nothing but their keys.
pub fn null_outside_key(arrays: &mut [ArrayRef], key: &[usize], is_key_only: &BooleanArray) -> Result<()> {
    for (index, array) in arrays.iter_mut().enumerate() {
        if !key.contains(&index) {
            *array = nullif(array, is_key_only)?;
        }
    }
    Ok(())
}
