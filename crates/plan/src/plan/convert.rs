//! Gives a batch other columns. A value that does not fit is reported, and never becomes NULL or another value.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch, new_null_array};
use pipeline_api::{ChangeBatch, Column, ColumnType, Result, RowError, TableSchema, cast, nested};
use pipeline_expressions::isolate;

/// A batch in another schema.
pub struct Converted {
    /// The batch still has the rows that `errors` name.
    pub batch: ChangeBatch,
    /// The values that do not fit their new types.
    pub errors: Vec<RowError>,
}

impl Converted {
    /// For a schema that has the batch's very columns.
    pub(super) fn unchanged(batch: &ChangeBatch, schema: &Arc<TableSchema>) -> Self {
        Self { batch: ChangeBatch { schema: schema.clone(), ..batch.clone() }, errors: Vec::new() }
    }
}

/// Which conversions a value may go through.
#[derive(Clone, Copy, PartialEq)]
pub enum Casts {
    /// Those of [`cast::convert`].
    Requested,
    /// Any value may become text. Otherwise as [`Self::Exact`].
    AnyToText,
    /// Only one that can be undone without loss.
    Exact,
}

/// `positions` has, for each column of `schema`, the position of the batch's column that fills it.
pub fn convert(
    batch: &ChangeBatch,
    schema: &Arc<TableSchema>,
    positions: impl Iterator<Item = Option<usize>>,
    casts: Casts,
) -> Result<Converted> {
    let mut arrays = Vec::new();
    let mut errors = Vec::new();
    for (column, position) in schema.columns.iter().zip(positions) {
        let Some(position) = position else {
            arrays.push(new_null_array(&column.ty.arrow(), batch.rows.num_rows()));
            continue;
        };
        let ty = &batch.schema.columns[position].ty;
        let values = batch.rows.column(position);
        let array = if *ty == column.ty {
            values.clone()
        } else if casts == Casts::AnyToText && column.ty == ColumnType::Text {
            cast::to_text(ty, values)
        } else if casts == Casts::Requested {
            cast_column(values, column, |values| cast::convert(values, ty, &column.ty), &mut errors)?
        } else {
            let exactly = |part: &ArrayRef, _: &ColumnType, to: &ColumnType| match to {
                ColumnType::Json | ColumnType::Map { .. } | ColumnType::Row(_) => None,
                _ => cast::exactly(part, to),
            };
            let is_plain_array = matches!(&column.ty, ColumnType::Array(element) if !element.is_nested());
            let cast = |values: &ArrayRef| match is_plain_array {
                // Arrow's own cast keeps the server's text of an array that is no plain list.
                true => cast::exactly(values, &column.ty),
                false => nested::convert(values, ty, &column.ty, &exactly),
            };
            cast_column(values, column, cast, &mut errors)?
        };
        arrays.push(array);
    }

    let rows = RecordBatch::try_new(schema.arrow(), arrays)?;
    Ok(Converted { batch: ChangeBatch { schema: schema.clone(), rows, changes: batch.changes.clone() }, errors })
}

/// Casts values to the column's type, and adds an error for each that does not fit.
fn cast_column(
    values: &ArrayRef,
    column: &Column,
    cast: impl Fn(&ArrayRef) -> Option<ArrayRef>,
    errors: &mut Vec<RowError>,
) -> Result<ArrayRef> {
    let cast = isolate(&column.ty, values.len(), &|start, length| cast(&values.slice(start, length)).ok_or(""))?;
    for (row, _) in &cast.failures {
        errors.push(RowError::new(*row, &column.name, format!("the value does not fit {}", column.ty)));
    }
    Ok(cast.values)
}
