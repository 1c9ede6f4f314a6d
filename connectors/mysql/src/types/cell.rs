//! Values as plain bytes, for rows that the source keeps. The log and a query give the same bytes for the same value.
//!
//! The index of cascades stores these bytes, so their form must not change.

use pipeline_api::{ColumnBuilder, ColumnType, Values};
use pipeline_state::bytes::{Cursor, put_sized};

use super::declared::DeclaredType;
use super::decode;
use super::result::{DAMAGED, DecodeResult};

/// One value. `None` is NULL.
pub type Cell = Option<Vec<u8>>;
pub type Row = Vec<Cell>;

/// The length that stands for NULL in a stored row.
const NULL_LENGTH: u32 = u32::MAX;

/// Makes the cells of one column, whose type is the one that its table map gives.
pub struct CellWriter {
    ty: ColumnType,
    scratch: ColumnBuilder,
}

impl CellWriter {
    pub fn new(ty: &ColumnType) -> Self {
        Self { ty: ty.clone(), scratch: ColumnBuilder::new(ty) }
    }

    /// The cell of the value that `write` adds.
    pub fn cell(&mut self, write: impl FnOnce(&mut Values) -> DecodeResult) -> DecodeResult<Vec<u8>> {
        let values = self.scratch.values_mut();
        write(values)?;
        let cell = match values {
            Values::Boolean(values) => values.pop().map(|value| vec![value.into()]),
            Values::Int16(values) => values.pop().map(integer),
            Values::Int32(values) | Values::Date(values) => values.pop().map(integer),
            Values::Int64(values) | Values::Time(values) | Values::Timestamp(values) => values.pop().map(integer),
            Values::Decimal { unscaled, .. } => unscaled.pop().map(integer),
            Values::Float32(values) => values.pop().map(|value| integer(value.to_bits())),
            Values::Float64(values) => values.pop().map(|value| integer(value.to_bits())),
            Values::Text(bytes) | Values::Bytes(bytes) => Some(std::mem::take(bytes)),
            Values::Array { elements, .. } => {
                let labels = labels_of_set(elements);
                self.scratch = ColumnBuilder::new(&self.ty);
                labels
            }
            Values::Map { .. } | Values::Row(_) => None,
        };
        cell.ok_or(DAMAGED)
    }
}

/// The only list that a table map shows is a SET.
fn labels_of_set(elements: &mut ColumnBuilder) -> Option<Vec<u8>> {
    let labels = elements.finish().ok()?;
    let mut cell = Vec::new();
    for label in arrow_array::cast::AsArray::as_string_opt::<i32>(&labels)?.iter().flatten() {
        put_sized(&mut cell, label.as_bytes());
    }
    Some(cell)
}

/// A number is big-endian, and has no leading byte that only repeats its sign. So its cell is the same in every type.
fn integer(number: impl Into<i128>) -> Vec<u8> {
    let number = number.into();
    let sign_bits = if number < 0 { number.leading_ones() } else { number.leading_zeros() };
    number.to_be_bytes()[(sign_bits as usize - 1) / 8..].to_vec()
}

pub fn to_integer(cell: &[u8]) -> i128 {
    let sign = cell.first().map_or(0, |first| i128::from(*first as i8 >> 7));
    cell.iter().fold(sign, |number, byte| (number << 8) | i128::from(*byte))
}

/// Adds a cell's value to a column that has the type which it is decoded to.
pub fn push(out: &mut Values, declared: Option<DeclaredType>, cell: &[u8]) -> DecodeResult {
    match out {
        Values::Text(_) | Values::Bytes(_) => decode::push_bytes(out, declared, cell)?,
        Values::Array { .. } if declared.is_some() => decode::push_bytes(out, declared, cell)?,
        Values::Array { elements, .. } => {
            let mut labels = Cursor::new(cell);
            while !labels.is_empty() {
                elements.push(|out| out.push_bytes(labels.sized()))?;
            }
        }
        Values::Boolean(values) => values.push(to_integer(cell) != 0),
        Values::Decimal { unscaled, .. } => unscaled.push(to_integer(cell)),
        Values::Float32(values) => values.push(f32::from_bits(to_integer(cell) as u32)),
        Values::Float64(values) => values.push(f64::from_bits(to_integer(cell) as u64)),
        _ => out.push_integer(to_integer(cell) as i64)?,
    }
    Ok(())
}

pub fn write_row(out: &mut Vec<u8>, row: &[Cell]) {
    out.extend_from_slice(&(row.len() as u16).to_be_bytes());
    for cell in row {
        match cell {
            Some(bytes) => put_sized(out, bytes),
            None => out.extend_from_slice(&NULL_LENGTH.to_be_bytes()),
        }
    }
}

pub fn read_row(cursor: &mut Cursor) -> Row {
    let cells = u16::from_be_bytes(cursor.array());
    let read_cell = |_| match u32::from_be_bytes(cursor.array()) {
        NULL_LENGTH => None,
        length => Some(cursor.take(length as usize).to_vec()),
    };
    (0..cells).map(read_cell).collect()
}

/// About how much memory a row takes.
pub fn size(row: &[Cell]) -> usize {
    row.iter().map(|cell| 32 + cell.as_ref().map_or(0, Vec::len)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_come_back_from_their_shortest_bytes() {
        for number in [0, 1, -1, 127, 128, -128, -129, 255, 1 << 63, i128::MAX, i128::MIN] {
            assert_eq!(to_integer(&integer(number)), number);
        }
        assert_eq!([integer(127), integer(128), integer(-128)], [vec![127], vec![0, 128], vec![128]]);
    }
}
