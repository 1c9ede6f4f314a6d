//! Gives a batch other columns. A value that does not fit is reported, and never becomes NULL or another value.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, StringArray, new_null_array};
use arrow_cast::CastOptions;
use base64::prelude::{BASE64_STANDARD, Engine};
use pipeline_api::{ChangeBatch, ColumnType, Result, RowError, TableSchema, text};
use pipeline_expressions::isolate;

/// `feeds` has the batch's column for each of `schema`. With `spells_out`, any value can become text.
pub fn fit(
    batch: &ChangeBatch,
    schema: &Arc<TableSchema>,
    feeds: impl Iterator<Item = Option<usize>>,
    spells_out: bool,
) -> Result<(ChangeBatch, Vec<RowError>)> {
    let mut arrays = Vec::new();
    let mut unfit = Vec::new();
    let rows = batch.rows.num_rows();
    for (column, feed) in schema.columns.iter().zip(feeds) {
        arrays.push(match feed.map(|index| (&batch.schema.columns[index].ty, batch.rows.column(index))) {
            None => new_null_array(&column.ty.arrow(), rows),
            Some((ty, values)) if *ty == column.ty => values.clone(),
            Some((ty, values)) if spells_out && column.ty == ColumnType::Text => spell_out(ty, values),
            Some((_, values)) => {
                let cast = isolate(&column.ty, rows, &|start, length| {
                    cast_exactly(&values.slice(start, length), &column.ty).ok_or("")
                })?;
                unfit.extend(cast.failures.iter().map(|(row, _)| {
                    RowError::new(*row, &column.name, format!("the value does not fit {}", column.ty))
                }));
                cast.values
            }
        });
    }
    Ok((
        ChangeBatch {
            schema: schema.clone(),
            rows: RecordBatch::try_new(schema.arrow(), arrays)?,
            changes: batch.changes.clone(),
        },
        unfit,
    ))
}

fn spell_out(ty: &ColumnType, values: &ArrayRef) -> ArrayRef {
    let spell = |row| match ty {
        ColumnType::Bytes => BASE64_STANDARD.encode(values.as_binary::<i32>().value(row)),
        ty => text::value(ty, values, row),
    };
    Arc::new((0..values.len()).map(|row| values.is_valid(row).then(|| spell(row))).collect::<StringArray>())
}

/// `None` unless every value comes back the same from the other type. Arrow's casts round and truncate.
fn cast_exactly(values: &ArrayRef, ty: &ColumnType) -> Option<ArrayRef> {
    let options = CastOptions { safe: false, ..CastOptions::default() };
    let cast = arrow_cast::cast_with_options(values, &ty.arrow(), &options).ok()?;
    let is_exact = cast.data_type() == values.data_type()
        || arrow_cast::cast_with_options(&cast, values.data_type(), &options).ok()? == values.clone();
    is_exact.then_some(cast)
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
