//! Makes cells of an Arrow column.

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use arrow_array::{Array, ArrayRef};
use arrow_buffer::NullBuffer;
use pipeline_api::{ColumnType, RowField, special};

use super::format::{END_OF_LIST, LIST, NULL, put_float, put_integer, put_text, put_wide};

/// Adds the cell of a row that is not NULL.
type PutCell<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum CellUse {
    /// The cells tell rows apart, so -0.0 becomes 0.0, which it equals.
    Key,
    /// The cells must give back the very values.
    Value,
}

pub struct CellWriter<'a> {
    nulls: Option<&'a NullBuffer>,
    put: PutCell<'a>,
}

impl<'a> CellWriter<'a> {
    pub fn new(ty: &ColumnType, array: &'a ArrayRef, cell_use: CellUse) -> Self {
        let put: PutCell = match ty {
            ColumnType::Boolean => Box::new(|row, out| put_integer(array.as_boolean().value(row).into(), out)),
            ColumnType::Int16 => integers(array.as_primitive::<Int16Type>().values()),
            ColumnType::Int32 => integers(array.as_primitive::<Int32Type>().values()),
            ColumnType::Int64 => integers(array.as_primitive::<Int64Type>().values()),
            ColumnType::Date => integers(array.as_primitive::<Date32Type>().values()),
            ColumnType::Time => integers(array.as_primitive::<Time64MicrosecondType>().values()),
            ColumnType::Timestamp | ColumnType::TimestampTz => {
                integers(array.as_primitive::<TimestampMicrosecondType>().values())
            }
            ColumnType::Float32 => floats(array.as_primitive::<Float32Type>().values(), cell_use),
            ColumnType::Float64 => floats(array.as_primitive::<Float64Type>().values(), cell_use),
            ColumnType::Decimal { .. } => {
                let values: &[i128] = array.as_primitive::<Decimal128Type>().values();
                Box::new(move |row, out| put_wide(values[row], out))
            }
            ColumnType::Text | ColumnType::Json => {
                let texts = array.as_string::<i32>();
                Box::new(|row, out| put_text(texts.value(row).as_bytes(), out))
            }
            ColumnType::Bytes => Box::new(|row, out| put_text(array.as_binary::<i32>().value(row), out)),
            ColumnType::Array(element) => lists(element, array, cell_use),
            ColumnType::Map { key, value } => maps(key, value, array, cell_use),
            ColumnType::Row(fields) => rows(fields, array, cell_use),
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

fn integers<T: Copy + Into<i64>>(values: &[T]) -> PutCell<'_> {
    Box::new(move |row, out| put_integer(values[row].into(), out))
}

fn floats<T: Copy + Into<f64>>(values: &[T], cell_use: CellUse) -> PutCell<'_> {
    // Adding 0.0 turns -0.0 into 0.0. Adding -0.0 changes no value.
    let zero = match cell_use {
        CellUse::Key => 0.0,
        CellUse::Value => -0.0,
    };
    Box::new(move |row, out| put_float(values[row].into() + zero, out))
}

fn lists<'a>(element: &ColumnType, array: &'a ArrayRef, cell_use: CellUse) -> PutCell<'a> {
    let (lists, server_texts) = special::array_parts(array);
    let elements = CellWriter::new(element, lists.values(), cell_use);
    Box::new(move |row, out| {
        if server_texts.is_valid(row) {
            return put_text(server_texts.value(row).as_bytes(), out);
        }
        out.push(LIST);
        for item in lists.offsets()[row]..lists.offsets()[row + 1] {
            elements.write(item as usize, out);
        }
        out.push(END_OF_LIST);
    })
}

fn maps<'a>(key: &ColumnType, value: &ColumnType, array: &'a ArrayRef, cell_use: CellUse) -> PutCell<'a> {
    let maps = array.as_map();
    let keys = CellWriter::new(key, maps.keys(), cell_use);
    let values = CellWriter::new(value, maps.values(), cell_use);
    Box::new(move |row, out| {
        let cells = |entry: i32| {
            let mut cells = Vec::new();
            keys.write(entry as usize, &mut cells);
            values.write(entry as usize, &mut cells);
            cells
        };
        let mut entries: Vec<Vec<u8>> = (maps.offsets()[row]..maps.offsets()[row + 1]).map(cells).collect();
        if cell_use == CellUse::Key {
            // Maps are equal whatever the order of their entries.
            entries.sort();
        }
        out.push(LIST);
        out.extend(entries.into_iter().flatten());
        out.push(END_OF_LIST);
    })
}

fn rows<'a>(fields: &[RowField], array: &'a ArrayRef, cell_use: CellUse) -> PutCell<'a> {
    let arrays = fields.iter().zip(array.as_struct().columns());
    let writers: Vec<_> = arrays.map(|(field, values)| CellWriter::new(&field.ty, values, cell_use)).collect();
    Box::new(move |row, out| {
        out.push(LIST);
        writers.iter().for_each(|field| field.write(row, out));
        out.push(END_OF_LIST);
    })
}
