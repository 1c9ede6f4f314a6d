//! Rows as JSON objects. A value that JSON has no number for, such as NaN, becomes a string.

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use arrow_array::{Array, BinaryArray, BooleanArray, ListArray, StringArray};
use base64::Engine;
use pipeline_api::special::DecimalValue;
use pipeline_api::{ChangeBatch, ColumnType, special, text};

/// Writes chosen columns of a batch's rows.
pub struct ObjectWriter<'a> {
    /// Each value's `"name":`, with a comma before all but the first.
    members: Vec<(Vec<u8>, ValueWriter<'a>)>,
}

impl<'a> ObjectWriter<'a> {
    pub fn new(batch: &'a ChangeBatch, columns: impl Iterator<Item = usize>) -> Self {
        let member = |(ordinal, index): (usize, usize)| {
            let column = &batch.schema.columns[index];
            let mut label = if ordinal == 0 { Vec::new() } else { vec![b','] };
            string(&column.name, &mut label);
            label.push(b':');
            (label, ValueWriter::new(&column.ty, batch.rows.column(index)))
        };
        Self { members: columns.enumerate().map(member).collect() }
    }

    /// Writes `null` for no row.
    pub fn write(&self, row: Option<u32>, out: &mut Vec<u8>) {
        let Some(row) = row else { return out.extend_from_slice(b"null") };
        out.push(b'{');
        for (label, value) in &self.members {
            out.extend_from_slice(label);
            value.write(row as usize, out);
        }
        out.push(b'}');
    }
}

struct ValueWriter<'a> {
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
    Decimal(&'a [i128], u8),
    /// Text in which no row needs an escape.
    PlainText(&'a StringArray),
    Text(&'a StringArray),
    Bytes(&'a BinaryArray),
    Date(&'a [i32]),
    Time(&'a [i64]),
    Timestamp {
        micros: &'a [i64],
        is_instant: bool,
    },
    Array(&'a ListArray, &'a StringArray, Box<ValueWriter<'a>>),
}

impl<'a> ValueWriter<'a> {
    fn new(ty: &ColumnType, array: &'a dyn Array) -> Self {
        let values = match ty {
            ColumnType::Boolean => Values::Boolean(array.as_boolean()),
            ColumnType::Int16 => Values::Int16(array.as_primitive::<Int16Type>().values()),
            ColumnType::Int32 => Values::Int32(array.as_primitive::<Int32Type>().values()),
            ColumnType::Int64 => Values::Int64(array.as_primitive::<Int64Type>().values()),
            ColumnType::Float32 => Values::Float32(array.as_primitive::<Float32Type>().values()),
            ColumnType::Float64 => Values::Float64(array.as_primitive::<Float64Type>().values()),
            ColumnType::Decimal { scale, .. } => {
                Values::Decimal(array.as_primitive::<Decimal128Type>().values(), *scale)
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
            },
            ColumnType::Array(element) => {
                let (lists, spellings) = special::array_parts(array);
                Values::Array(lists, spellings, Box::new(Self::new(element, lists.values())))
            }
        };
        Self { with_nulls: (array.null_count() > 0).then_some(array), values }
    }

    fn write(&self, row: usize, out: &mut Vec<u8>) {
        if self.with_nulls.is_some_and(|array| array.is_null(row)) {
            return out.extend_from_slice(b"null");
        }
        match &self.values {
            Values::Boolean(values) => out.extend_from_slice(if values.value(row) { b"true" } else { b"false" }),
            Values::Int16(values) => integer(values[row], out),
            Values::Int32(values) => integer(values[row], out),
            Values::Int64(values) => integer(values[row], out),
            Values::Float32(values) => quoted_if(!values[row].is_finite(), out, |out| text::float(values[row], out)),
            Values::Float64(values) => quoted_if(!values[row].is_finite(), out, |out| text::float(values[row], out)),
            Values::Decimal(values, scale) => {
                quoted_if(DecimalValue::from_cell(values[row]).is_nan(), out, |out| {
                    text::decimal(values[row], *scale, out)
                });
            }
            Values::PlainText(values) => quoted(out, |out| out.extend_from_slice(values.value(row).as_bytes())),
            Values::Text(values) => string(values.value(row), out),
            Values::Bytes(values) => {
                let encoded = base64::engine::general_purpose::STANDARD.encode(values.value(row));
                quoted(out, |out| out.extend_from_slice(encoded.as_bytes()));
            }
            Values::Date(values) => quoted(out, |out| text::date(values[row], out)),
            Values::Time(values) => quoted(out, |out| text::time(values[row], out)),
            Values::Timestamp { micros, is_instant } => {
                quoted(out, |out| text::timestamp(micros[row], *is_instant, out))
            }
            Values::Array(_, spellings, _) if spellings.is_valid(row) => string(spellings.value(row), out),
            Values::Array(lists, _, element) => {
                let start = lists.value_offsets()[row];
                let end = lists.value_offsets()[row + 1];
                out.push(b'[');
                for index in start..end {
                    if index > start {
                        out.push(b',');
                    }
                    element.write(index as usize, out);
                }
                out.push(b']');
            }
        }
    }
}

/// It does not stop early, so that the compiler can use vector instructions.
fn needs_escapes(bytes: &[u8]) -> bool {
    bytes.iter().fold(false, |found, &byte| found | (byte < 0x20) | (byte == b'"') | (byte == b'\\'))
}

pub fn string(value: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("writing a string to memory cannot fail");
}

pub fn integer(value: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

fn quoted(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.push(b'"');
    write(out);
    out.push(b'"');
}

fn quoted_if(condition: bool, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    if condition { quoted(out, write) } else { write(out) }
}
