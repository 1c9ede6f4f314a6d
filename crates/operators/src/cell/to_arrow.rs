//! Makes an Arrow column of cells.

use pipeline_api::special::DecimalValue;
use pipeline_api::{ColumnBuilder, ColumnType, Values};

use super::format::{NULL, OVERFLOW, TEXT, as_exact, as_float, items, unescape_text};

/// Adds a row to a column. After an error, which is its cause, that row is NULL.
pub fn push(builder: &mut ColumnBuilder, ty: &ColumnType, cell: &[u8]) -> Result<(), &'static str> {
    let outcome = match cell {
        [] | [NULL] => {
            builder.push_null();
            Ok(())
        }
        [OVERFLOW] => Err("the result does not fit its type"),
        cell => builder.push(|values| append(values, ty, cell)),
    };
    if outcome.is_err() {
        builder.push_null();
    }
    outcome
}

fn append(values: &mut Values, ty: &ColumnType, cell: &[u8]) -> Result<(), &'static str> {
    match (values, ty) {
        (Values::Boolean(values), _) => values.push(as_exact(cell) != 0),
        (Values::Float32(values), _) => values.push(as_float(cell) as f32),
        (Values::Float64(values), _) => values.push(as_float(cell)),
        (Values::Decimal { unscaled, .. }, _) if DecimalValue::from_cell(as_exact(cell)).is_nan() => {
            unscaled.push(DecimalValue::NaN.to_cell())
        }
        (values, ColumnType::Decimal { precision, .. }) => values.push_decimal(as_exact(cell), *precision)?,
        (Values::Text(bytes) | Values::Bytes(bytes), _) => unescape_text(cell, bytes),
        (Values::Array { server_texts, .. }, _) if cell[0] == TEXT => push(server_texts, &ColumnType::Text, cell)?,
        (Values::Array { elements, .. }, ColumnType::Array(element)) => {
            items(cell).try_for_each(|item| push(elements, element, item))?;
        }
        (Values::Map { keys, values }, ColumnType::Map { key, value }) => {
            let mut items = items(cell);
            while let Some((key_cell, value_cell)) = items.next().zip(items.next()) {
                push(keys, key, key_cell)?;
                push(values, value, value_cell)?;
            }
        }
        (Values::Row(builders), ColumnType::Row(fields)) => {
            let mut items = items(cell);
            for (builder, field) in builders.iter_mut().zip(fields) {
                push(builder, &field.ty, items.next().unwrap_or_default())?;
            }
        }
        (values, _) => values.push_integer(as_exact(cell) as i64)?,
    }
    Ok(())
}
