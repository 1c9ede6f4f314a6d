//! A cell is a value as bytes that sort as it does. Operators keep keys, arguments and rows as cells.
//!
//! `format` defines the bytes. `from_arrow` makes cells of a column, and `to_arrow` makes a column of cells. `row` stores
//! a row so that it outlasts a change of the table's columns.

mod format;
mod from_arrow;
mod row;
mod to_arrow;

pub use format::{
    END_OF_LIST, LIST, NULL, OVERFLOW, as_exact, as_float, class, has_null, items, next, put_float, put_integer,
    put_text, put_wide, split_after, unescape_text,
};
pub use from_arrow::{CellUse, CellWriter};
pub use row::{RowWriter, put_row_cells, put_stored_cell};
pub use to_arrow::push;

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{Array, ArrayRef, Decimal128Array, Float64Array, Int32Array, StringArray};
    use pipeline_api::special::DecimalValue;
    use pipeline_api::{ColumnBuilder, ColumnType};
    use pipeline_state::bytes::Cursor;

    use super::*;

    #[test]
    fn cells_sort_as_their_values_and_come_back_the_same() {
        let integers = Int32Array::from(vec![None, Some(i32::MIN), Some(-1), Some(0), Some(256)]);
        let floats = Float64Array::from(vec![f64::NEG_INFINITY, -2.5, -0.0, 0.0, 1e-300, f64::NAN]);
        let texts = StringArray::from(vec!["", "\0", "\0\0", "\0\u{1}", "a", "a\0", "ab", "é"]);
        let decimals = Decimal128Array::from(vec![-999, 0, 1, DecimalValue::NaN.to_cell()]);
        let ascending: [(ColumnType, ArrayRef); 4] = [
            (ColumnType::Int32, Arc::new(integers)),
            (ColumnType::Float64, Arc::new(floats)),
            (ColumnType::Text, Arc::new(texts)),
            (
                ColumnType::Decimal { precision: 3, scale: 1 },
                Arc::new(decimals.with_precision_and_scale(3, 1).unwrap()),
            ),
        ];

        for (ty, array) in ascending {
            let writer = CellWriter::new(&ty, &array, CellUse::Value);
            let mut bytes = Vec::new();
            for row in 0..array.len() {
                writer.write(row, &mut bytes);
            }
            let mut cursor = Cursor::new(&bytes);
            let cells: Vec<&[u8]> = (0..array.len()).map(|_| next(&mut cursor)).collect();
            assert!(cells.is_sorted_by(|a, b| a < b), "{ty}");

            let mut builder = ColumnBuilder::new(&ty);
            for cell in cells {
                push(&mut builder, &ty, cell).unwrap();
            }
            assert_eq!(builder.finish().unwrap().to_data(), array.to_data());
        }
    }
}
