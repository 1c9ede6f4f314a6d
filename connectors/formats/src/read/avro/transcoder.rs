//! Reads Avro's binary encoding and writes JSON as it goes.
//!
//! A record may hold any bytes at all. Every method returns `None` if they do not fit, and the limits below bound the
//! work that a record can ask for.

use std::collections::HashMap;

use pipeline_api::json::token;
use pipeline_api::text;
use serde_json::Value;

use crate::connect::{INFINITY_MILLIS, NEGATIVE_INFINITY_MILLIS};
use crate::read::spelling::{write_bytes, write_decimal};

const MAX_DEPTH: usize = 64;
/// An array of nulls takes no bytes, so a short record could ask for any amount of JSON.
const MAX_JSON_BYTES: usize = 64 << 20;

/// The definitions of a schema's named types, by their full names.
pub type NamedTypes = HashMap<String, Value>;

/// One value of a record.
pub struct AvroField {
    pub json: Vec<u8>,
    /// How many bytes it takes in Avro.
    pub encoded_bytes: usize,
}

pub struct Transcoder<'a> {
    named_types: &'a NamedTypes,
    unread: &'a [u8],
    out: Vec<u8>,
}

impl<'a> Transcoder<'a> {
    /// The record must have no bytes left over.
    pub fn record_to_json(schema: &Value, named_types: &'a NamedTypes, record: &'a [u8]) -> Option<Vec<u8>> {
        let mut transcoder = Self { named_types, unread: record, out: Vec::with_capacity(4 * record.len()) };
        transcoder.value(schema, 0)?;
        transcoder.unread.is_empty().then_some(transcoder.out)
    }

    /// Reads the value that `bytes` start with.
    pub fn first_value(schema: &Value, named_types: &'a NamedTypes, bytes: &'a [u8]) -> Option<AvroField> {
        let mut transcoder = Self { named_types, unread: bytes, out: Vec::new() };
        transcoder.value(schema, 0)?;
        Some(AvroField { encoded_bytes: bytes.len() - transcoder.unread.len(), json: transcoder.out })
    }

    fn value(&mut self, schema: &Value, depth: usize) -> Option<()> {
        if depth > MAX_DEPTH || self.out.len() > MAX_JSON_BYTES {
            return None;
        }
        let depth = depth + 1;
        if let Some(union_branches) = schema.as_array() {
            let branch = union_branches.get(self.read_index()?)?;
            return self.value(branch, depth);
        }
        let Some(type_name) = schema.as_str().or(schema["type"].as_str()) else {
            return self.value(schema.get("type")?, depth);
        };

        let logical_type = logical_type(schema);
        match type_name {
            "null" => token::null(&mut self.out),
            "boolean" => {
                let [byte] = self.read_array()?;
                token::boolean(byte != 0, &mut self.out);
            }
            "int" | "long" => {
                let number = self.read_long()?;
                write_number(number, logical_type, &mut self.out)?;
            }
            "float" => {
                let number = f32::from_le_bytes(self.read_array()?);
                write_float(number, number.is_finite(), &mut self.out);
            }
            "double" => {
                let number = f64::from_le_bytes(self.read_array()?);
                write_float(number, number.is_finite(), &mut self.out);
            }
            "string" => token::string(self.read_string()?, &mut self.out),
            "enum" => {
                let symbol = schema["symbols"].get(self.read_index()?)?;
                token::string(symbol.as_str()?, &mut self.out);
            }
            "bytes" => write_binary(self.read_bytes()?, schema, &mut self.out)?,
            "fixed" => write_binary(self.read_exactly(schema["size"].as_i64()?)?, schema, &mut self.out)?,
            "array" => self.array(&schema["items"], depth)?,
            "map" => self.map(&schema["values"], depth)?,
            "record" if logical_type == "VariableScaleDecimal" => {
                let scale = self.read_long()?;
                write_decimal(self.read_bytes()?, scale, &mut self.out).ok()?;
            }
            "record" => self.record(schema["fields"].as_array()?, depth)?,
            name => self.value(self.named_types.get(name)?, depth)?,
        }
        Some(())
    }

    fn record(&mut self, fields: &[Value], depth: usize) -> Option<()> {
        self.out.push(b'{');
        for field in fields {
            self.separate();
            token::label(field["name"].as_str()?, &mut self.out);
            self.value(&field["type"], depth)?;
        }
        self.out.push(b'}');
        Some(())
    }

    fn array(&mut self, item_schema: &Value, depth: usize) -> Option<()> {
        self.out.push(b'[');
        self.each_item(|transcoder| transcoder.value(item_schema, depth))?;
        self.out.push(b']');
        Some(())
    }

    fn map(&mut self, value_schema: &Value, depth: usize) -> Option<()> {
        self.out.push(b'{');
        self.each_item(|transcoder| {
            token::label(transcoder.read_string()?, &mut transcoder.out);
            transcoder.value(value_schema, depth)
        })?;
        self.out.push(b'}');
        Some(())
    }

    /// Arrays and maps come in blocks. Each starts with its number of items, and an empty one is the last.
    fn each_item(&mut self, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        loop {
            let count = self.read_long()?;
            if count == 0 {
                return Some(());
            }
            if count < 0 {
                // A negative count is followed by the block's size in bytes, which is of no use here.
                self.read_long()?;
            }
            for _ in 0..count.unsigned_abs() {
                self.separate();
                item(self)?;
            }
        }
    }

    /// Writes a comma, unless an array or an object has just been opened.
    fn separate(&mut self) {
        if !matches!(self.out.last(), Some(b'[' | b'{')) {
            self.out.push(b',');
        }
    }

    /// Reads a zigzag number of variable length.
    fn read_long(&mut self) -> Option<i64> {
        let mut bits = 0u64;
        for shift in (0..64).step_by(7) {
            let byte = *self.unread.split_off_first()?;
            bits |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some((bits >> 1) as i64 ^ -((bits & 1) as i64));
            }
        }
        None
    }

    fn read_index(&mut self) -> Option<usize> {
        self.read_long()?.try_into().ok()
    }

    fn read_exactly(&mut self, length: i64) -> Option<&'a [u8]> {
        self.unread.split_off(..usize::try_from(length).ok()?)
    }

    fn read_array<const LENGTH: usize>(&mut self) -> Option<[u8; LENGTH]> {
        self.unread.split_off(..LENGTH)?.try_into().ok()
    }

    fn read_bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.read_long()?;
        self.read_exactly(length)
    }

    fn read_string(&mut self) -> Option<&'a str> {
        std::str::from_utf8(self.read_bytes()?).ok()
    }
}

/// Avro's `logicalType`, or else the last part of Connect's name for the type, such as `MicroTime`. It may be empty.
fn logical_type(schema: &Value) -> &str {
    let connect_name = || schema["connect.name"].as_str()?.rsplit('.').next();
    schema["logicalType"].as_str().or_else(connect_name).unwrap_or_default()
}

fn write_number(number: i64, logical_type: &str, out: &mut Vec<u8>) -> Option<()> {
    if logical_type.is_empty() {
        token::integer(number, out);
        return Some(());
    }
    let lowercase = logical_type.to_lowercase();
    match logical_type {
        "date" | "Date" => {
            let days = i32::try_from(number).ok()?;
            token::quoted(out, |out| text::date(days, out));
        }
        "time-millis" | "time-micros" | "Time" | "MicroTime" | "NanoTime" => {
            write_time(number, &lowercase, text::time, out)?;
        }
        _ if !lowercase.contains("timestamp") => token::integer(number, out),
        _ if number == INFINITY_MILLIS => token::string("infinity", out),
        _ if number == NEGATIVE_INFINITY_MILLIS => token::string("-infinity", out),
        _ => write_time(number, &lowercase, |micros, out| text::timestamp(micros, false, out), out)?,
    }
    Some(())
}

/// The type's name tells the unit, which is milliseconds unless it says otherwise. Nothing is rounded.
fn write_time(number: i64, lowercase_type: &str, write_micros: fn(i64, &mut Vec<u8>), out: &mut Vec<u8>) -> Option<()> {
    let (micros, nanos) = if lowercase_type.contains("micro") {
        (number, 0)
    } else if lowercase_type.contains("nano") {
        (number.div_euclid(1000), number.rem_euclid(1_000_000_000))
    } else {
        (number.checked_mul(1000)?, 0)
    };
    token::quoted(out, |out| {
        if nanos % 1000 == 0 {
            return write_micros(micros, out);
        }
        write_micros(micros - nanos / 1000, out);
        out.extend_from_slice(format!(".{nanos:09}").as_bytes());
    });
    Some(())
}

fn write_float(number: impl text::Float, is_finite: bool, out: &mut Vec<u8>) {
    if is_finite { text::float(number, out) } else { token::quoted(out, |out| text::float(number, out)) }
}

fn write_binary(bytes: &[u8], schema: &Value, out: &mut Vec<u8>) -> Option<()> {
    if logical_type(schema) == "decimal" {
        return write_decimal(bytes, schema["scale"].as_i64().unwrap_or(0), out).ok();
    }
    write_bytes(bytes, out);
    Some(())
}
