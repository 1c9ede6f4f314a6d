//! Splits a batch of changes into the rows that it adds and the rows that it removes.
//!
//! Every change is an optional removal followed by an optional new row. An update is both.

use arrow_array::{RecordBatch, UInt32Array};
use arrow_select::take::take_record_batch;
use pipeline_api::{ChangeBatch, Changes, Op, Result, SinkTable};

/// Which rows a removal takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Matching {
    /// The table has a key. A removal takes every earlier row with that key, and need not find any.
    ByKey,
    /// The table has no key, so several rows may be equal. A removal takes one earlier row that equals its old row.
    ByRow,
}

/// What an insert, or a row that a snapshot has read, does to the rows that are there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InsertMode {
    /// It only adds its row.
    Append,
    /// It first removes any row with its key.
    Upsert,
}

/// A row of a batch that stands for an earlier row which must go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RemovedRow {
    /// The row's number in [`ChangeBatch::rows`]. Only its [`identity_columns`] are sure to have their values.
    pub row: usize,
    /// How many of the batch's [`new_rows`] come before the removal.
    pub rows_before: u64,
    /// No new row takes its place.
    pub is_delete: bool,
}

/// The indexes of the columns that tell a table's rows apart. They are its key, in the key's order. In a table without
/// a key, they are all columns whose value in an old row is the one that was delivered.
pub fn identity_columns(table: &SinkTable) -> Vec<usize> {
    let schema = &table.schema;
    if !schema.key.is_empty() {
        return schema.key.clone();
    }

    let is_stable = |&index: &usize| {
        let column = &schema.columns[index];
        !column.is_leftover && !table.unstable_columns.contains(&column.name)
    };
    (0..schema.columns.len()).filter(is_stable).collect()
}

/// The rows that a batch adds, in order. `rows` are the batch's own rows, or a copy in which values have been replaced.
/// A batch without old rows costs no copy.
pub fn new_rows(batch: &ChangeBatch, rows: RecordBatch) -> Result<RecordBatch> {
    match &batch.changes {
        Changes::Logged(changes) if changes.iter().any(|change| change.old.is_some()) => {
            let numbers = UInt32Array::from_iter_values(changes.iter().filter_map(|change| change.new));
            Ok(take_record_batch(&rows, &numbers)?)
        }
        Changes::Logged(_) | Changes::Read { .. } => Ok(rows),
    }
}

/// The removals of a batch, in order. A snapshot's batch that is appended costs no work for each row.
pub fn removed_rows(batch: &ChangeBatch, mode: InsertMode) -> Vec<RemovedRow> {
    let mut removed = Vec::new();
    if mode == InsertMode::Append && matches!(batch.changes, Changes::Read { .. }) {
        return removed;
    }

    let mut rows_before = 0;
    for change in batch.iter() {
        if mode == InsertMode::Upsert || matches!(change.op, Op::Update | Op::Delete) {
            // An update without its old row has the same key as its new row.
            let row = change.old.map_or(change.key_row(), |old| old as usize);
            removed.push(RemovedRow { row, rows_before, is_delete: change.new.is_none() });
        }
        rows_before += u64::from(change.new.is_some());
    }
    removed
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::Int64Array;
    use pipeline_api::{Change, Column, ColumnType, TableId, TableSchema};

    use super::*;

    #[test]
    fn an_update_is_a_removal_and_then_a_new_row() {
        let columns = vec![Column::new(1, "id", ColumnType::Int64, false)];
        let schema = Arc::new(TableSchema { id: TableId::new(["t"]), columns, key: vec![0] });
        let rows = RecordBatch::try_new(schema.arrow(), vec![Arc::new(Int64Array::from(vec![1, 2, 3]))]).unwrap();
        let changes = vec![
            Change { op: Op::Insert, new: Some(0), ..Change::default() },
            Change { op: Op::Update, new: Some(1), ..Change::default() },
            Change { op: Op::Delete, old: Some(2), ..Change::default() },
        ];
        let batch = ChangeBatch { schema, rows: rows.clone(), changes: Changes::Logged(changes) };

        assert_eq!(new_rows(&batch, rows.clone()).unwrap(), rows.slice(0, 2));
        let expected = [
            RemovedRow { row: 1, rows_before: 1, is_delete: false },
            RemovedRow { row: 2, rows_before: 2, is_delete: true },
        ];
        assert_eq!(removed_rows(&batch, InsertMode::Append), expected);
        assert_eq!(removed_rows(&batch, InsertMode::Upsert).len(), 3);
    }
}
