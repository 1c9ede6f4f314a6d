//! The changelog mode appends a row for each change. The row has the new values, or for a delete the old ones.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray, UInt32Array, new_null_array,
};
use pipeline_api::{Change, ChangeBatch, Changes, Column, ColumnType, Event, Result, TableSchema, now_micros};

/// The column that numbers a changelog's rows.
pub const SEQUENCE_COLUMN: &str = "_sequence";
/// The columns that a changelog has after the source's.
pub const COLUMNS: [(&str, ColumnType); 4] = [
    ("_op", ColumnType::Text),
    ("_position", ColumnType::Int64),
    ("_time", ColumnType::TimestampTz),
    (SEQUENCE_COLUMN, ColumnType::Int64),
];

/// The rows for one event, before they have the changelog's own columns.
struct Entries {
    values: Vec<ArrayRef>,
    changes: Vec<Entry>,
}

struct Entry {
    /// Debezium's letter for the operation.
    op: u8,
    position: u64,
    time: i64,
}

/// The schema of a table's changelog. It has no key, and the source's columns are all nullable.
pub fn schema(source: &TableSchema) -> TableSchema {
    let mut columns: Vec<Column> =
        source.columns.iter().map(|column| Column { nullable: true, ..column.clone() }).collect();
    for (name, ty) in COLUMNS {
        let id = Column::id_by_name(Column::FIRST_DERIVED_ID, name, &columns);
        columns.push(Column::new(id, name, ty, false));
    }
    TableSchema { id: source.id.clone(), columns, key: Vec::new() }
}

/// The rows to append for an event, if it adds any. They are numbered on from `last_sequence`, which moves past them.
pub fn rows(event: &Event, schema: &Arc<TableSchema>, last_sequence: &mut i64) -> Result<Option<ChangeBatch>> {
    let Entries { mut values, changes } = match event {
        Event::Changes(batch) => Entries::of_batch(batch)?,
        Event::Truncate { schema, time, .. } => Entries::of_truncate(schema, *time),
        Event::Reset(recopy) => Entries::of_truncate(&recopy.schema, now_micros()),
        _ => return Ok(None),
    };
    let first_sequence = *last_sequence + 1;
    *last_sequence += changes.len() as i64;

    let ops = StringArray::from_iter_values(changes.iter().map(|change| char::from(change.op).to_string()));
    let positions = Int64Array::from_iter_values(changes.iter().map(|change| change.position as i64));
    let times = TimestampMicrosecondArray::from_iter_values(changes.iter().map(|change| change.time));
    values.push(Arc::new(ops));
    values.push(Arc::new(positions));
    values.push(Arc::new(times.with_data_type(ColumnType::TimestampTz.arrow())));
    values.push(Arc::new(Int64Array::from_iter_values(first_sequence..=*last_sequence)));

    let rows = RecordBatch::try_new(schema.arrow(), values)?;
    Ok(Some(ChangeBatch { schema: schema.clone(), rows, changes: Changes::Read { time: 0, backfill: false } }))
}

impl Entries {
    fn of_batch(batch: &ChangeBatch) -> Result<Self> {
        let rows = UInt32Array::from_iter_values(batch.iter().map(|change| change.key_row() as u32));
        let values = arrow_select::take::take_arrays(batch.rows.columns(), &rows, None)?;
        let entry = |change: Change| Entry { op: change.op.letter(), position: change.position, time: change.time };
        Ok(Self { values, changes: batch.iter().map(entry).collect() })
    }

    /// A TRUNCATE is one row with no values.
    fn of_truncate(source: &TableSchema, time: i64) -> Self {
        let values = source.columns.iter().map(|column| new_null_array(&column.ty.arrow(), 1)).collect();
        Self { values, changes: vec![Entry { op: b't', position: 0, time }] }
    }
}

/// The same batch, in which every row that would be appended counts as a new row. The checks of values need that.
pub fn as_appended(batch: &ChangeBatch) -> ChangeBatch {
    let changes = batch.iter().map(|change| Change { new: change.new.or(change.old), ..change });
    ChangeBatch { changes: Changes::Logged(changes.collect()), ..batch.clone() }
}
