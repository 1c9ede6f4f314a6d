//! Gives a batch other columns. A value that does not fit is reported, and never becomes NULL or another value.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, StringArray, new_null_array};
use arrow_cast::CastOptions;
use base64::prelude::{BASE64_STANDARD, Engine};
use pipeline_api::{ChangeBatch, Column, ColumnType, Result, RowError, TableSchema, text};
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

/// Which values of other types may become text.
#[derive(Clone, Copy, PartialEq)]
pub enum TextCasts {
    AnyValue,
    /// Only a value that can be cast back without loss may.
    Exact,
}

/// `positions` has, for each column of `schema`, the position of the batch's column that fills it.
pub fn convert(
    batch: &ChangeBatch,
    schema: &Arc<TableSchema>,
    positions: impl Iterator<Item = Option<usize>>,
    text_casts: TextCasts,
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
        } else if text_casts == TextCasts::AnyValue && column.ty == ColumnType::Text {
            to_text(ty, values)
        } else {
            cast_column(values, column, &mut errors)?
        };
        arrays.push(array);
    }

    let rows = RecordBatch::try_new(schema.arrow(), arrays)?;
    Ok(Converted { batch: ChangeBatch { schema: schema.clone(), rows, changes: batch.changes.clone() }, errors })
}

fn to_text(ty: &ColumnType, values: &ArrayRef) -> ArrayRef {
    let text_of = |row| match ty {
        ColumnType::Bytes => BASE64_STANDARD.encode(values.as_binary::<i32>().value(row)),
        ty => text::value(ty, values, row),
    };
    let texts: StringArray = (0..values.len()).map(|row| values.is_valid(row).then(|| text_of(row))).collect();
    Arc::new(texts)
}

/// Casts values to the column's type, and adds an error for each that does not fit.
fn cast_column(values: &ArrayRef, column: &Column, errors: &mut Vec<RowError>) -> Result<ArrayRef> {
    let cast = isolate(&column.ty, values.len(), &|start, length| {
        cast_exactly(&values.slice(start, length), &column.ty).ok_or("")
    })?;
    for (row, _) in &cast.failures {
        errors.push(RowError::new(*row, &column.name, format!("the value does not fit {}", column.ty)));
    }
    Ok(cast.values)
}

/// Returns `None` unless every value comes back the same from the other type, because Arrow's casts round and truncate.
fn cast_exactly(values: &ArrayRef, ty: &ColumnType) -> Option<ArrayRef> {
    let options = CastOptions { safe: false, ..CastOptions::default() };
    let cast = arrow_cast::cast_with_options(values, &ty.arrow(), &options).ok()?;
    if cast.data_type() == values.data_type() {
        return Some(cast);
    }
    let cast_back = arrow_cast::cast_with_options(&cast, values.data_type(), &options).ok()?;
    (cast_back == values.clone()).then_some(cast)
}

#[cfg(test)]
mod tests {
    use arrow_array::{Float64Array, Int64Array};

    use super::*;

    #[test]
    fn a_cast_that_would_alter_a_value_fails() {
        let cast = |values: ArrayRef| cast_exactly(&values, &ColumnType::Int32).is_some();
        assert!(cast(Arc::new(Int64Array::from(vec![Some(7), None]))));
        assert!(!cast(Arc::new(Int64Array::from(vec![1 << 40]))));
        assert!(!cast(Arc::new(Float64Array::from(vec![2.5]))));
    }
}
