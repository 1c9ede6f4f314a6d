//! The soft-delete mode keeps each table's current rows, and marks a deleted row instead of removing it.
//!
//! A delete need hold only its key, so the commit takes the row's values from the table's own files. In a table with no
//! key it holds the whole row, and becomes an update here. Before a re-snapshot it stays a delete: DDL may have given
//! the row other values, and its old form is then marked by the reset.

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, RecordBatch, TimestampMicrosecondArray, UInt32Array};
use pipeline_api::{Change, ChangeBatch, Changes, Column, ColumnType, Op, Result, TableSchema, now_micros};

pub const DELETED: &str = "_deleted";
pub const SYNCED_AT: &str = "_synced_at";
/// The columns that the table has after the source's.
pub const COLUMNS: [(&str, ColumnType); 2] = [(DELETED, ColumnType::Boolean), (SYNCED_AT, ColumnType::TimestampTz)];

pub fn schema(source: &TableSchema) -> TableSchema {
    let mut schema = source.clone();
    for (name, ty) in COLUMNS {
        let id = Column::id_by_name(Column::FIRST_DERIVED_ID, name, &schema.columns);
        schema.columns.push(Column::new(id, name, ty, false));
    }
    schema
}

/// The values of [`COLUMNS`] for rows that are written at `time`.
pub fn marks(is_deleted: Vec<bool>, time: i64) -> [ArrayRef; 2] {
    let times = TimestampMicrosecondArray::from_value(time, is_deleted.len());
    [Arc::new(BooleanArray::from(is_deleted)), Arc::new(times.with_data_type(ColumnType::TimestampTz.arrow()))]
}

/// A batch of the source with the columns of `schema`.
pub fn with_marks(batch: &ChangeBatch, schema: &Arc<TableSchema>) -> Result<ChangeBatch> {
    let mut values = batch.rows.columns().to_vec();
    let mut is_deleted = vec![false; batch.rows.num_rows()];
    let mut changes = batch.changes.clone();

    if schema.key.is_empty() && has_delete(batch) {
        let mut rows: Vec<u32> = (0..is_deleted.len() as u32).collect();
        let as_update = |change: Change| {
            let Some(old) = change.old.filter(|_| change.op == Op::Delete && !change.precedes_read) else {
                return change;
            };
            rows.push(old);
            Change { op: Op::Update, new: Some(rows.len() as u32 - 1), ..change }
        };
        changes = Changes::Logged(batch.iter().map(as_update).collect());
        is_deleted.resize(rows.len(), true);
        values = arrow_select::take::take_arrays(&values, &UInt32Array::from(rows), None)?;
    }

    values.extend(marks(is_deleted, now_micros()));
    Ok(ChangeBatch { schema: schema.clone(), rows: RecordBatch::try_new(schema.arrow(), values)?, changes })
}

pub fn has_delete(batch: &ChangeBatch) -> bool {
    matches!(&batch.changes, Changes::Logged(changes) if changes.iter().any(|change| change.op == Op::Delete))
}
