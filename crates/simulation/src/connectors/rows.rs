//! Converts between Arrow's rows and those of the fake servers.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use pipeline_api::{ChangeBatch, Result, RowError, TableSchema};

use crate::link::Link;
use crate::servers::{Cells, Definition, KeyType, Row};

pub fn to_batch(definition: &Definition, schema: &TableSchema, rows: &[Row]) -> Result<RecordBatch> {
    let ids = rows.iter().map(|row| row.id);
    let ids: ArrayRef = match definition.key_type {
        KeyType::Text { .. } => Arc::new(StringArray::from_iter_values(ids.map(|id| id.to_string()))),
        KeyType::Integer | KeyType::None => Arc::new(Int64Array::from_iter_values(ids)),
    };
    let mut columns = vec![ids, Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.version)))];
    for extra in &definition.extra_columns {
        columns.push(Arc::new(rows.iter().map(|row| extra.value(*row)).collect::<Int64Array>()));
    }
    Ok(RecordBatch::try_new(schema.arrow(), columns)?)
}

pub fn to_cells(schema: &TableSchema, rows: &RecordBatch, row: usize) -> Cells {
    let mut cells = Cells::new();
    for (column, array) in schema.columns.iter().zip(rows.columns()) {
        if array.is_valid(row) {
            let value = match array.as_string_opt::<i32>() {
                Some(texts) => parse_id(texts.value(row)),
                None => array.as_primitive::<Int64Type>().value(row),
            };
            cells.insert(column.id, value);
        }
    }
    cells
}

pub fn parse_id(text: &str) -> i64 {
    text.parse().expect("every key is a number")
}

/// The first change of a batch of the first table, while the sinks reject that table's rows.
pub fn rejected_rows(link: &Link, batch: &ChangeBatch) -> Vec<RowError> {
    let is_rejected = link.world().rejects_rows && batch.schema.id.name() == "t0";
    let first = batch.iter().next().filter(|_| is_rejected);
    Vec::from_iter(first.map(|change| RowError::new(change.key_row(), "id", "the sinks reject it")))
}
