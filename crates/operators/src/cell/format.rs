//! A value as bytes that sort as it does. No cell is the start of another, and its first byte tells how to find its end.

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use arrow_array::{Array, ArrayRef};
use arrow_buffer::NullBuffer;
use pipeline_api::special::DecimalValue;
use pipeline_api::{Column, ColumnBuilder, ColumnType, Values, special};

use pipeline_state::bytes::{Cursor, ordered};

const END_OF_LIST: u8 = 0;
pub const NULL: u8 = 1;
const EIGHT_BYTES: u8 = 2;
const SIXTEEN_BYTES: u8 = 3;
/// A zero byte in it is followed by a one, and two zeros end it.
const TEXT: u8 = 4;
const LIST: u8 = 5;
/// A result that no type holds.
pub const OVERFLOW: u8 = 6;

const TOO_LARGE: &str = "the result does not fit its type";

/// Types of one class have the same cells, so state outlasts a change within it.
pub fn class(ty: &ColumnType) -> String {
    match ty {
        ty if ty.is_integer() => "a whole number".to_owned(),
        ty if ty.is_float() => "a floating-point number".to_owned(),
        ColumnType::Decimal { scale, .. } => format!("a decimal of scale {scale}"),
        ColumnType::Array(element) => format!("an array of {}", class(element)),
        ty => ty.to_string(),
    }
}

#[inline]
pub fn put_integer(number: i64, out: &mut Vec<u8>) {
    out.push(EIGHT_BYTES);
    out.extend_from_slice(&ordered(number));
}

pub fn put_float(number: f64, out: &mut Vec<u8>) {
    let bits = if number.is_nan() { f64::NAN } else { number }.to_bits() as i64;
    put_integer(if bits < 0 { bits ^ i64::MAX } else { bits }, out);
}

#[inline]
pub fn put_wide(number: i128, out: &mut Vec<u8>) {
    out.push(SIXTEEN_BYTES);
    out.extend_from_slice(&(number ^ i128::MIN).to_be_bytes());
}

#[inline]
pub fn put_text(bytes: &[u8], out: &mut Vec<u8>) {
    out.push(TEXT);
    if !bytes.iter().fold(false, |found, byte| found | (*byte == 0)) {
        out.extend_from_slice(bytes);
        return out.extend_from_slice(&[0, 0]);
    }
    for part in bytes.split_inclusive(|byte| *byte == 0) {
        out.extend_from_slice(part);
        out.extend(part.ends_with(&[0]).then_some(1));
    }
    out.extend_from_slice(&[0, 0]);
}

/// An integer's or a decimal's cell.
#[inline]
pub fn as_exact(cell: &[u8]) -> i128 {
    let mut cell = Cursor(cell);
    if cell.byte() == EIGHT_BYTES { cell.ordered().into() } else { i128::from_be_bytes(cell.array()) ^ i128::MIN }
}

pub fn as_float(cell: &[u8]) -> f64 {
    let bits = as_exact(cell) as i64;
    f64::from_bits(if bits < 0 { bits ^ i64::MAX } else { bits } as u64)
}

/// Takes the next cell.
#[inline]
pub fn next<'a>(cells: &mut Cursor<'a>) -> &'a [u8] {
    let length = match cells.0.first() {
        Some(&EIGHT_BYTES) => 9,
        Some(&SIXTEEN_BYTES) => 17,
        Some(&TEXT) => cells.0.windows(2).position(|pair| pair == [0, 0]).map_or(usize::MAX, |end| end + 2),
        Some(&LIST) => list_length(cells.0),
        _ => 1,
    };
    cells.take(length)
}

fn list_length(cells: &[u8]) -> usize {
    let mut rest = Cursor(&cells[1..]);
    while !matches!(next(&mut rest), [] | [END_OF_LIST]) {}
    cells.len() - rest.0.len()
}

type Put<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

/// Makes cells of one Arrow column.
pub struct Writer<'a> {
    nulls: Option<&'a NullBuffer>,
    put: Put<'a>,
}

impl<'a> Writer<'a> {
    /// In a key, -0.0 is 0.0.
    pub fn new(ty: &ColumnType, array: &'a ArrayRef, is_key: bool) -> Self {
        fn each<'a, T: Copy>(values: &'a [T], put: impl Fn(T, &mut Vec<u8>) + 'a) -> Put<'a> {
            Box::new(move |row, out| put(values[row], out))
        }
        fn integers<T: Copy + Into<i64>>(values: &[T]) -> Put<'_> {
            each(values, |value, out| put_integer(value.into(), out))
        }
        let zero = if is_key { 0.0 } else { -0.0 };
        let put: Put = match ty {
            ColumnType::Boolean => Box::new(|row, out| put_integer(array.as_boolean().value(row).into(), out)),
            ColumnType::Int16 => integers(array.as_primitive::<Int16Type>().values()),
            ColumnType::Int32 => integers(array.as_primitive::<Int32Type>().values()),
            ColumnType::Int64 => integers(array.as_primitive::<Int64Type>().values()),
            ColumnType::Date => integers(array.as_primitive::<Date32Type>().values()),
            ColumnType::Time => integers(array.as_primitive::<Time64MicrosecondType>().values()),
            ColumnType::Timestamp | ColumnType::TimestampTz => {
                integers(array.as_primitive::<TimestampMicrosecondType>().values())
            }
            ColumnType::Float32 => each(array.as_primitive::<Float32Type>().values(), move |value, out| {
                put_float(f64::from(value) + zero, out)
            }),
            ColumnType::Float64 => {
                each(array.as_primitive::<Float64Type>().values(), move |value, out| put_float(value + zero, out))
            }
            ColumnType::Decimal { .. } => each(array.as_primitive::<Decimal128Type>().values(), put_wide),
            ColumnType::Text => {
                let texts = array.as_string::<i32>();
                Box::new(|row, out| put_text(texts.value(row).as_bytes(), out))
            }
            ColumnType::Bytes => Box::new(|row, out| put_text(array.as_binary::<i32>().value(row), out)),
            ColumnType::Array(element) => {
                let (lists, server_texts) = special::array_parts(array);
                let elements = Self::new(element, lists.values(), is_key);
                Box::new(move |row, out| {
                    if server_texts.is_valid(row) {
                        return put_text(server_texts.value(row).as_bytes(), out);
                    }
                    out.push(LIST);
                    (lists.offsets()[row]..lists.offsets()[row + 1])
                        .for_each(|item| elements.write(item as usize, out));
                    out.push(END_OF_LIST);
                })
            }
        };
        Self { nulls: array.nulls(), put }
    }

    #[inline]
    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.is_some_and(|nulls| nulls.is_null(row))
    }

    #[inline]
    pub fn write(&self, row: usize, out: &mut Vec<u8>) {
        if self.is_null(row) { out.push(NULL) } else { (self.put)(row, out) }
    }
}

/// Adds a row to a column. After an error, that row is NULL.
pub fn push(builder: &mut ColumnBuilder, ty: &ColumnType, cell: &[u8]) -> Result<(), &'static str> {
    let outcome = match cell {
        [] | [NULL] => Err(None),
        [OVERFLOW] => Err(Some(TOO_LARGE)),
        cell => builder.push(|values| append(values, ty, cell)).map_err(Some),
    };
    outcome.or_else(|cause| {
        builder.push_null();
        cause.map_or(Ok(()), Err)
    })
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
        (Values::Text(bytes) | Values::Bytes(bytes), _) => {
            let mut parts =
                cell.get(1..cell.len().saturating_sub(2)).unwrap_or_default().split_inclusive(|byte| *byte == 0);
            bytes.extend_from_slice(parts.next().unwrap_or_default());
            parts.for_each(|part| bytes.extend_from_slice(&part[1..]));
        }
        (Values::Array { server_texts, .. }, _) if cell[0] == TEXT => push(server_texts, &ColumnType::Text, cell)?,
        (Values::Array { elements, .. }, ColumnType::Array(element)) => {
            let mut items = Cursor(&cell[1..]);
            while items.0.len() > 1 {
                push(elements, element, next(&mut items))?;
            }
        }
        (values, _) => values.push_integer(as_exact(cell) as i64)?,
    }
    Ok(())
}

/// Writes whole rows, each cell after its column's id and NULL as nothing, so that they outlast a change of columns.
pub struct RowWriter<'a>(Vec<(u32, Writer<'a>)>);

impl<'a> RowWriter<'a> {
    pub fn new(columns: &[Column], arrays: &'a [ArrayRef], chosen: impl Iterator<Item = usize>) -> Self {
        Self(chosen.map(|index| (columns[index].id, Writer::new(&columns[index].ty, &arrays[index], false))).collect())
    }

    pub fn write(&self, row: usize, out: &mut Vec<u8>) {
        for (id, writer) in self.0.iter().filter(|(_, writer)| !writer.is_null(row)) {
            out.extend_from_slice(&id.to_be_bytes());
            writer.write(row, out);
        }
    }
}

/// Turns what a [`RowWriter`] wrote into a cell for each of `columns`.
pub fn spread_row(row: &[u8], columns: &[Column], out: &mut Vec<u8>) {
    let find = |cells: &mut Cursor<'_>, id: u32| {
        while !cells.0.is_empty() {
            let found = u32::from_be_bytes(cells.array());
            let cell = next(cells);
            if found == id {
                return Some(row.len() - cells.0.len() - cell.len()..row.len() - cells.0.len());
            }
        }
        None
    };
    let mut after = 0;
    for column in columns {
        let cell = find(&mut Cursor(&row[after..]), column.id).or_else(|| find(&mut Cursor(row), column.id));
        after = cell.as_ref().map_or(after, |cell| cell.end);
        out.extend_from_slice(cell.map_or(&[NULL], |cell| &row[cell]));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{Decimal128Array, Float64Array, Int32Array, StringArray};

    use super::*;

    #[test]
    fn cells_sort_as_their_values_and_come_back_the_same() {
        let decimals = Decimal128Array::from(vec![-999, 0, 1, DecimalValue::NaN.to_cell()])
            .with_precision_and_scale(3, 1)
            .unwrap();
        let ascending: [(ColumnType, ArrayRef); 4] = [
            (ColumnType::Int32, Arc::new(Int32Array::from(vec![None, Some(i32::MIN), Some(-1), Some(0), Some(256)]))),
            (
                ColumnType::Float64,
                Arc::new(Float64Array::from(vec![f64::NEG_INFINITY, -2.5, -0.0, 0.0, 1e-300, f64::NAN])),
            ),
            (ColumnType::Text, Arc::new(StringArray::from(vec!["", "\0", "\0\0", "\0\u{1}", "a", "a\0", "ab", "é"]))),
            (ColumnType::Decimal { precision: 3, scale: 1 }, Arc::new(decimals)),
        ];
        for (ty, array) in ascending {
            let writer = Writer::new(&ty, &array, false);
            let mut bytes = Vec::new();
            let mut builder = ColumnBuilder::new(&ty);
            (0..array.len()).for_each(|row| writer.write(row, &mut bytes));
            let mut cursor = Cursor(&bytes);
            let cells: Vec<&[u8]> = (0..array.len()).map(|_| next(&mut cursor)).collect();
            assert!(cells.is_sorted_by(|a, b| a < b), "{ty}");
            cells.iter().for_each(|cell| push(&mut builder, &ty, cell).unwrap());
            assert_eq!(builder.finish().unwrap().to_data(), array.to_data());
        }
    }
}
