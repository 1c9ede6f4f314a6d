//! The changelog mode: a row for each change, appended, with the new values or for a delete the old ones.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, Int64Array, RecordBatch, StringArray, TimestampMicrosecondArray, UInt32Array, new_null_array,
};
use pipeline_api::{Change, ChangeBatch, Changes, Column, ColumnType, Event, Result, TableSchema, now_micros};

use crate::catalog::Table;
use crate::keys::Identity;
use crate::listing::{self, Listing};

/// On the tables that have this mode.
pub const PROPERTY: &str = "pipeline.changelog";
pub const COLUMNS: [(&str, ColumnType); 4] = [
    ("_op", ColumnType::Text),
    ("_position", ColumnType::Int64),
    ("_time", ColumnType::TimestampTz),
    ("_sequence", ColumnType::Int64),
];

pub fn schema(source: &TableSchema) -> TableSchema {
    let mut columns: Vec<Column> =
        source.columns.iter().map(|column| Column { nullable: true, ..column.clone() }).collect();
    for (name, ty) in COLUMNS {
        columns.push(Column::new(Column::id_by_name(Column::FIRST_DERIVED_ID, name, &columns), name, ty, false));
    }
    TableSchema { id: source.id.clone(), columns, key: Vec::new() }
}

/// The highest `_sequence` in the table, from the bounds of its files.
pub async fn last_sequence(table: &Table) -> Result<i64> {
    let fields = Vec::from_iter(table.metadata().current_schema().field_id_by_name("_sequence"));
    let identity = Identity { fields, is_key: true, seed: 0 };
    let mut listing = Listing::default();
    let files = listing.live_files(table, &listing::manifests(table).await?, Some(&identity)).await?;
    let bounded = files.iter().map(|file| file.orders.1).filter(|order| *order != u64::MAX);
    Ok(bounded.max().map_or(0, |order| (order ^ (1 << 63)) as i64))
}

/// `None` for an event that adds no row. A TRUNCATE is a row with no values.
pub fn rows(event: &Event, schema: &Arc<TableSchema>, sequence: &mut i64) -> Result<Option<ChangeBatch>> {
    let truncate = |time| {
        let nulls = event.schema().columns.iter().map(|column| new_null_array(&column.ty.arrow(), 1));
        (nulls.collect(), vec![(b't', Change { time, ..Change::default() })])
    };
    let (mut arrays, changes): (Vec<ArrayRef>, Vec<(u8, Change)>) = match event {
        Event::Changes(batch) => {
            let rows = UInt32Array::from_iter_values(batch.iter().map(|change| change.key_row() as u32));
            (
                arrow_select::take::take_arrays(batch.rows.columns(), &rows, None)?,
                batch.iter().map(|change| (change.op.letter(), change)).collect(),
            )
        }
        Event::Truncate { time, .. } => truncate(*time),
        Event::Reset(_) => truncate(now_micros()),
        _ => return Ok(None),
    };
    let first = std::mem::replace(sequence, *sequence + changes.len() as i64) + 1;
    let times = TimestampMicrosecondArray::from_iter_values(changes.iter().map(|(_, change)| change.time));
    arrays.extend([
        Arc::new(StringArray::from_iter_values(changes.iter().map(|(op, _)| char::from(*op).to_string()))) as ArrayRef,
        Arc::new(Int64Array::from_iter_values(changes.iter().map(|(_, change)| change.position as i64))),
        Arc::new(times.with_data_type(ColumnType::TimestampTz.arrow())),
        Arc::new(Int64Array::from_iter_values(first..=*sequence)),
    ]);
    let rows = RecordBatch::try_new(schema.arrow(), arrays)?;
    Ok(Some(ChangeBatch { schema: schema.clone(), rows, changes: Changes::Read { time: 0, backfill: false } }))
}

/// The batch with every row that would be appended as a new one, for the checks of values.
pub fn as_appended(batch: &ChangeBatch) -> ChangeBatch {
    let changes = batch.iter().map(|change| Change { new: change.new.or(change.old), ..change });
    ChangeBatch { changes: Changes::Logged(changes.collect()), ..batch.clone() }
}
