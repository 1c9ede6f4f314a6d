//! The dead-letter table: its columns, and failures as its rows.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StringArray, TimestampMicrosecondArray};
use pipeline_api::{Change, ChangeBatch, Changes, Column, ColumnType, Op, Result, TableId, TableSchema, now_micros};

use super::failed_change::Failure;

const TEXT_COLUMNS: [&str; 7] = ["table", "op", "key", "position", "column", "cause", "row"];

pub struct DeadLetter {
    pub failure: Failure,
    /// Where the change stands in its source, as people read it.
    pub position: String,
}

impl DeadLetter {
    pub fn message(&self) -> String {
        self.failure.message(&self.position)
    }

    /// The values of [`TEXT_COLUMNS`].
    fn texts(&self) -> [Option<String>; TEXT_COLUMNS.len()] {
        let Failure { table, change, key, column, cause, row, is_unreadable, .. } = self.failure.clone();
        let op = (!is_unreadable).then(|| char::from(change.op.letter()).to_string());
        [Some(table.to_string()), op, key, Some(self.position.clone()), column, Some(cause), row]
    }
}

pub fn dead_letter_schema(id: &TableId) -> Arc<TableSchema> {
    let mut columns = Vec::new();
    for (column_id, name) in (1..).zip(TEXT_COLUMNS) {
        columns.push(Column::new(column_id, name, ColumnType::Text, true));
    }
    columns.push(Column::new(columns.len() as u32 + 1, "failed_at", ColumnType::TimestampTz, true));
    Arc::new(TableSchema { id: id.clone(), columns, key: Vec::new() })
}

/// A batch that inserts one row for each letter, in order.
pub fn dead_letter_batch(schema: &Arc<TableSchema>, letters: &[DeadLetter]) -> Result<ChangeBatch> {
    let time = now_micros();
    let rows: Vec<_> = letters.iter().map(DeadLetter::texts).collect();
    let mut arrays = Vec::<ArrayRef>::new();
    for index in 0..TEXT_COLUMNS.len() {
        let texts: StringArray = rows.iter().map(|row| row[index].as_deref()).collect();
        arrays.push(Arc::new(texts));
    }
    arrays.push(Arc::new(TimestampMicrosecondArray::from_value(time, rows.len()).with_timezone("+00:00")));

    let insert = |(letter, row): (&DeadLetter, u32)| {
        let position = letter.failure.change.position;
        Change { op: Op::Insert, new: Some(row), time, position, ..Change::default() }
    };
    Ok(ChangeBatch {
        schema: schema.clone(),
        rows: RecordBatch::try_new(schema.arrow(), arrays)?,
        changes: Changes::Logged(letters.iter().zip(0..).map(insert).collect()),
    })
}
