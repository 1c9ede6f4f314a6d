//! Values as JSON. One that JSON has no number for, such as NaN, becomes a string.

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use arrow_array::{Array, BinaryArray, BooleanArray, ListArray, StringArray};
use base64::Engine;

use super::token::{self, integer, quoted, string};
use crate::special::DecimalValue;
use crate::{ColumnType, special, text};

/// Writes one column's values. The column is cast to its type once, and not for each row.
pub struct ValueWriter<'a> {
    /// The column, if it has any NULL.
    with_nulls: Option<&'a dyn Array>,
    values: Values<'a>,
}

enum Values<'a> {
    Boolean(&'a BooleanArray),
    Int16(&'a [i16]),
    Int32(&'a [i32]),
    Int64(&'a [i64]),
    Float32(&'a [f32]),
    Float64(&'a [f64]),
    Decimal {
        cells: &'a [i128],
        scale: u8,
    },
    /// Text in which no row needs an escape.
    PlainText(&'a StringArray),
    Text(&'a StringArray),
    Bytes(&'a BinaryArray),
    Date(&'a [i32]),
    Time(&'a [i64]),
    Timestamp {
        micros: &'a [i64],
        is_instant: bool,
        is_iso: bool,
    },
    Array {
        lists: &'a ListArray,
        /// The server's text for each value that is not a plain list, such as one with two dimensions.
        server_texts: &'a StringArray,
        element: Box<ValueWriter<'a>>,
    },
    Json(&'a StringArray),
    Map {
        offsets: &'a [i32],
        key: Box<ValueWriter<'a>>,
        value: Box<ValueWriter<'a>>,
    },
    /// Each field has its `"name":`.
    Row(Vec<(Vec<u8>, ValueWriter<'a>)>),
}

impl<'a> ValueWriter<'a> {
    pub fn new(ty: &ColumnType, array: &'a dyn Array) -> Self {
        let values = match ty {
            ColumnType::Boolean => Values::Boolean(array.as_boolean()),
            ColumnType::Int16 => Values::Int16(array.as_primitive::<Int16Type>().values()),
            ColumnType::Int32 => Values::Int32(array.as_primitive::<Int32Type>().values()),
            ColumnType::Int64 => Values::Int64(array.as_primitive::<Int64Type>().values()),
            ColumnType::Float32 => Values::Float32(array.as_primitive::<Float32Type>().values()),
            ColumnType::Float64 => Values::Float64(array.as_primitive::<Float64Type>().values()),
            ColumnType::Decimal { scale, .. } => {
                Values::Decimal { cells: array.as_primitive::<Decimal128Type>().values(), scale: *scale }
            }
            ColumnType::Text => match array.as_string() {
                strings if needs_escapes(strings.value_data()) => Values::Text(strings),
                strings => Values::PlainText(strings),
            },
            ColumnType::Bytes => Values::Bytes(array.as_binary()),
            ColumnType::Date => Values::Date(array.as_primitive::<Date32Type>().values()),
            ColumnType::Time => Values::Time(array.as_primitive::<Time64MicrosecondType>().values()),
            ColumnType::Timestamp | ColumnType::TimestampTz => Values::Timestamp {
                micros: array.as_primitive::<TimestampMicrosecondType>().values(),
                is_instant: *ty == ColumnType::TimestampTz,
                is_iso: false,
            },
            ColumnType::Array(element) => {
                let (lists, server_texts) = special::array_parts(array);
                Values::Array { lists, server_texts, element: Box::new(Self::new(element, lists.values())) }
            }
            ColumnType::Json => Values::Json(array.as_string()),
            ColumnType::Map { key, value } => {
                let maps = array.as_map();
                let key = Box::new(Self::new(key, maps.keys()));
                Values::Map { offsets: maps.value_offsets(), key, value: Box::new(Self::new(value, maps.values())) }
            }
            ColumnType::Row(fields) => {
                let mut writers = Vec::new();
                for (field, values) in fields.iter().zip(array.as_struct().columns()) {
                    let mut label = Vec::new();
                    token::label(&field.name, &mut label);
                    writers.push((label, Self::new(&field.ty, values)));
                }
                Values::Row(writers)
            }
        };
        Self { with_nulls: (array.null_count() > 0).then_some(array), values }
    }

    /// Puts a `T` between each date and its time, in place of the space.
    pub fn with_iso_timestamps(mut self) -> Self {
        self.use_iso_timestamps();
        self
    }

    fn use_iso_timestamps(&mut self) {
        match &mut self.values {
            Values::Timestamp { is_iso, .. } => *is_iso = true,
            Values::Array { element: inner, .. } | Values::Map { value: inner, .. } => inner.use_iso_timestamps(),
            Values::Row(fields) => fields.iter_mut().for_each(|(_, field)| field.use_iso_timestamps()),
            _ => {}
        }
    }

    pub fn write(&self, row: usize, out: &mut Vec<u8>) {
        if self.with_nulls.is_some_and(|array| array.is_null(row)) {
            return token::null(out);
        }
        match &self.values {
            Values::Boolean(values) => token::boolean(values.value(row), out),
            Values::Int16(values) => integer(values[row], out),
            Values::Int32(values) => integer(values[row], out),
            Values::Int64(values) => integer(values[row], out),
            Values::Float32(values) if values[row].is_finite() => text::float(values[row], out),
            Values::Float32(values) => quoted(out, |out| text::float(values[row], out)),
            Values::Float64(values) if values[row].is_finite() => text::float(values[row], out),
            Values::Float64(values) => quoted(out, |out| text::float(values[row], out)),
            Values::Decimal { cells, scale } if DecimalValue::from_cell(cells[row]).is_nan() => {
                quoted(out, |out| text::decimal(cells[row], *scale, out));
            }
            Values::Decimal { cells, scale } => text::decimal(cells[row], *scale, out),
            Values::PlainText(values) => quoted(out, |out| out.extend_from_slice(values.value(row).as_bytes())),
            Values::Text(values) => string(values.value(row), out),
            Values::Bytes(values) => {
                let encoded = base64::engine::general_purpose::STANDARD.encode(values.value(row));
                quoted(out, |out| out.extend_from_slice(encoded.as_bytes()));
            }
            Values::Date(values) => quoted(out, |out| text::date(values[row], out)),
            Values::Time(values) => quoted(out, |out| text::time(values[row], out)),
            Values::Timestamp { micros, is_instant, is_iso } => {
                let start = out.len();
                quoted(out, |out| text::timestamp(micros[row], *is_instant, out));
                if *is_iso && let Some(space) = out[start..].iter_mut().find(|byte| **byte == b' ') {
                    *space = b'T';
                }
            }
            Values::Array { server_texts, .. } if server_texts.is_valid(row) => string(server_texts.value(row), out),
            Values::Array { lists, element, .. } => {
                let items = lists.value_offsets()[row]..lists.value_offsets()[row + 1];
                token::array(items, out, |index, out| element.write(index as usize, out));
            }
            Values::Json(values) => out.extend_from_slice(values.value(row).as_bytes()),
            Values::Map { offsets, key, value } => token::object(offsets[row]..offsets[row + 1], out, |index, out| {
                key.write_label(index as usize, out);
                value.write(index as usize, out);
            }),
            Values::Row(fields) => token::object(fields, out, |(label, field), out| {
                out.extend_from_slice(label);
                field.write(row, out);
            }),
        }
    }

    /// Writes a value as the name of an object's field, which is always a string.
    pub fn write_label(&self, row: usize, out: &mut Vec<u8>) {
        let start = out.len();
        self.write(row, out);
        if out[start] != b'"' {
            out.insert(start, b'"');
            out.push(b'"');
        }
        out.push(b':');
    }
}

/// The loop does not stop early, so that the compiler can use vector instructions.
fn needs_escapes(bytes: &[u8]) -> bool {
    bytes.iter().fold(false, |found, &byte| found | (byte < 0x20) | (byte == b'"') | (byte == b'\\'))
}
