//! Avro records as the JSON that the other formats have, with dates, times and decimals spelt out.
//!
//! Debezium marks those types with `connect.name`, which the Avro crate drops when it parses a schema.

use std::collections::HashMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use num_bigint::BigInt;
use pipeline_api::text;
use serde_json::Value;

use crate::json::{integer, string};

const DEEPEST: usize = 64;
/// An array of nulls takes no bytes, so a short record could ask for any amount.
const LONGEST_JSON: usize = 64 << 20;
const LONGEST_DECIMAL: usize = 4096;

pub struct AvroSchema {
    root: Value,
    /// By their full names, which is how the schema refers to them once it has been parsed.
    named: HashMap<String, Value>,
}

struct Reader<'a> {
    named: &'a HashMap<String, Value>,
    rest: &'a [u8],
    out: Vec<u8>,
}

/// Collects the named types, and gives each reference its full name. A short one is in the enclosing namespace.
fn resolve_names(schema: &mut Value, enclosing: &str, named: &mut HashMap<String, Value>) {
    let object = match schema {
        Value::String(name) => {
            let full_name = format!("{enclosing}.{name}");
            // Java also finds a type with no namespace from within one.
            let found = [full_name, format!(".{name}")].into_iter().find(|full_name| named.contains_key(full_name));
            return found.filter(|_| !name.contains('.')).into_iter().for_each(|full_name| name.clone_from(&full_name));
        }
        Value::Array(items) => return items.iter_mut().for_each(|item| resolve_names(item, enclosing, named)),
        Value::Object(object) => object,
        _ => return,
    };
    let text = |key: &str| object.get(key).and_then(Value::as_str);
    let name = text("name").filter(|_| matches!(text("type"), Some("record" | "enum" | "fixed")));
    let parts = name.map(|name| name.rsplit_once('.').unwrap_or((text("namespace").unwrap_or(enclosing), name)));
    let namespace = parts.map_or(enclosing, |(namespace, _)| namespace).to_owned();
    let full_name = parts.map(|(namespace, short)| format!("{namespace}.{short}"));
    // It is known before its fields are, since they may refer to it.
    named.extend(full_name.clone().map(|name| (name, Value::Null)));
    for key in ["type", "fields", "items", "values"] {
        if let Some(inner) = object.get_mut(key).filter(|_| key != "type" || full_name.is_none()) {
            resolve_names(inner, &namespace, named);
        }
    }
    named.extend(full_name.map(|name| (name, schema.clone())));
}

impl AvroSchema {
    pub fn parse(text: &str) -> Option<Self> {
        let mut root = serde_json::from_str(text).ok()?;
        let mut named = HashMap::new();
        resolve_names(&mut root, "", &mut named);
        Some(Self { root, named })
    }

    /// Debezium's envelope: the record's own, or one that inserts it if it is a plain row. `None` if it does not fit.
    pub fn envelope(&self, record: &[u8]) -> Option<Vec<u8>> {
        let has = |name: &str| {
            self.root["fields"].as_array().is_some_and(|fields| fields.iter().any(|field| field["name"] == name))
        };
        let is_row = !(has("op") && has("after"));
        let mut reader = Reader {
            named: &self.named,
            rest: record,
            out: if is_row { br#"{"op":"c","after":"#.into() } else { Vec::new() },
        };
        reader.value(&self.root, 0)?;
        reader.out.extend(is_row.then_some(b'}'));
        reader.rest.is_empty().then_some(reader.out)
    }
}

impl<'a> Reader<'a> {
    fn long(&mut self) -> Option<i64> {
        let mut bits = 0u64;
        for shift in (0..64).step_by(7) {
            let byte = *self.rest.split_off_first()?;
            bits |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some((bits >> 1) as i64 ^ -((bits & 1) as i64));
            }
        }
        None
    }

    fn take(&mut self, length: i64) -> Option<&'a [u8]> {
        self.rest.split_off(..usize::try_from(length).ok()?)
    }

    fn sized(&mut self) -> Option<&'a [u8]> {
        self.long().and_then(|length| self.take(length))
    }

    fn quoted(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.out.push(b'"');
        write(&mut self.out);
        self.out.push(b'"');
    }

    fn label(&mut self, name: &str) {
        string(name, &mut self.out);
        self.out.push(b':');
    }

    fn comma(&mut self) {
        let is_first = matches!(self.out.last(), Some(b'[' | b'{'));
        self.out.extend((!is_first).then_some(b','));
    }

    fn decimal(&mut self, bytes: &[u8], scale: i64) -> Option<()> {
        let digits = BigInt::from_signed_bytes_be(Some(bytes).filter(|bytes| bytes.len() <= LONGEST_DECIMAL)?);
        let size = digits.magnitude().to_string();
        let places = usize::try_from(scale.unsigned_abs()).ok().filter(|places| *places <= LONGEST_DECIMAL)?;
        let sign = if digits < BigInt::ZERO { "-" } else { "" };
        let padded = format!("{size:0>width$}", width = places + 1);
        let (whole, fraction) = padded.split_at(padded.len() - places);
        let spelt =
            if scale > 0 { format!("{sign}{whole}.{fraction}") } else { format!("{sign}{size}{}", "0".repeat(places)) };
        string(&spelt, &mut self.out);
        Some(())
    }

    fn number(&mut self, meaning: &str) -> Option<()> {
        let number = self.long()?;
        let micros = match meaning.to_lowercase() {
            unit if unit.contains("micro") => Some(number),
            unit if unit.contains("nano") => (number % 1000 == 0).then_some(number / 1000),
            _ => number.checked_mul(1000),
        };
        match meaning {
            "date" | "Date" => i32::try_from(number).ok().map(|days| self.quoted(|out| text::date(days, out)))?,
            "time-millis" | "time-micros" | "Time" | "MicroTime" | "NanoTime" => {
                micros.map(|micros| self.quoted(|out| text::time(micros, out)))?
            }
            _ if meaning.to_lowercase().contains("timestamp") => match number {
                9_223_372_036_825_200_000 => string("infinity", &mut self.out),
                -9_223_372_036_832_400_000 => string("-infinity", &mut self.out),
                _ => micros.map(|micros| self.quoted(|out| text::timestamp(micros, false, out)))?,
            },
            _ => integer(number, &mut self.out),
        }
        Some(())
    }

    fn blocks(&mut self, [open, close]: [u8; 2], mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.out.push(open);
        while let count @ (..=-1 | 1..) = self.long()? {
            if count < 0 {
                self.long()?;
            }
            for _ in 0..count.unsigned_abs() {
                self.comma();
                item(self)?;
            }
        }
        self.out.push(close);
        Some(())
    }

    fn value(&mut self, schema: &Value, depth: usize) -> Option<()> {
        if depth > DEEPEST || self.out.len() > LONGEST_JSON {
            return None;
        }
        if let Some(branches) = schema.as_array() {
            let branch = branches.get(usize::try_from(self.long()?).ok()?)?;
            return self.value(branch, depth + 1);
        }
        let Some(kind) = schema.as_str().or(schema["type"].as_str()) else {
            return self.value(schema.get("type")?, depth + 1);
        };
        let meaning = schema["logicalType"]
            .as_str()
            .or(schema["connect.name"].as_str().and_then(|name| name.rsplit('.').next()))
            .unwrap_or_default();
        match kind {
            "null" => self.out.extend_from_slice(b"null"),
            "boolean" => {
                self.take(1).map(|byte| self.out.extend_from_slice(if byte == [0] { b"false" } else { b"true" }))?
            }
            "int" | "long" => self.number(meaning)?,
            "float" => self
                .take(4)?
                .try_into()
                .ok()
                .map(|bytes| self.quoted(|out| text::float(f32::from_le_bytes(bytes), out)))?,
            "double" => self
                .take(8)?
                .try_into()
                .ok()
                .map(|bytes| self.quoted(|out| text::float(f64::from_le_bytes(bytes), out)))?,
            "string" => string(std::str::from_utf8(self.sized()?).ok()?, &mut self.out),
            "enum" => string(schema["symbols"].get(usize::try_from(self.long()?).ok()?)?.as_str()?, &mut self.out),
            "bytes" | "fixed" => {
                let bytes = if kind == "fixed" { self.take(schema["size"].as_i64()?) } else { self.sized() }?;
                if meaning == "decimal" {
                    self.decimal(bytes, schema["scale"].as_i64().unwrap_or(0))?
                } else {
                    string(&STANDARD.encode(bytes), &mut self.out)
                }
            }
            "array" => self.blocks(*b"[]", |reader| reader.value(&schema["items"], depth + 1))?,
            "map" => self.blocks(*b"{}", |reader| {
                let name = std::str::from_utf8(reader.sized()?).ok()?;
                reader.label(name);
                reader.value(&schema["values"], depth + 1)
            })?,
            "record" if meaning == "VariableScaleDecimal" => {
                let scale = self.long()?;
                let bytes = self.sized()?;
                self.decimal(bytes, scale)?;
            }
            "record" => {
                self.out.push(b'{');
                for field in schema["fields"].as_array()? {
                    self.comma();
                    self.label(field["name"].as_str()?);
                    self.value(&field["type"], depth + 1)?;
                }
                self.out.push(b'}');
            }
            name => self.value(self.named.get(name)?, depth + 1)?,
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_give_json_or_nothing() {
        let schema = r#"{"type":"record","name":"r","fields":[{"name":"next","type":["null","r"]},
            {"name":"at","type":{"type":"long","logicalType":"timestamp-micros"}},{"name":"t","type":{"type":"long","logicalType":"time-micros"}},
            {"name":"d","type":{"type":"array","items":{"type":"bytes","logicalType":"decimal","scale":2}}}]}"#;
        let schema = AvroSchema::parse(schema).unwrap();
        let read = schema.envelope(&[0, 2, 0, 2, 2, 0xfb, 0]).unwrap();
        assert_eq!(
            String::from_utf8(read).unwrap(),
            r#"{"op":"c","after":{"next":null,"at":"1970-01-01 00:00:00.000001","t":"00:00:00","d":["-0.05"]}}"#
        );
        let extreme = [&[0xff; 9][..], &[1]].concat();
        for bytes in [vec![2; 500], vec![0xff; 50], vec![], [&[0][..], &extreme, &extreme, &[0]].concat()] {
            assert!(schema.envelope(&bytes).is_none_or(|json| serde_json::from_slice::<Value>(&json).is_ok()));
        }
    }
}
