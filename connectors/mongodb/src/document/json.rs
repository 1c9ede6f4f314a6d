//! Writes MongoDB's Extended JSON, version 2, with the fields in their stored order.
//!
//! The `bson` crate writes it only through a tree of JSON values, which sorts the fields and is many times slower.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use mongodb::bson::oid::ObjectId;
use mongodb::bson::{RawArray, RawBsonRef, RawDocument};
use pipeline_api::json::token;
use pipeline_api::{ColumnType, text};
use serde::{Deserialize, Serialize};

use super::{Cause, MALFORMED};

/// The server stores at most 200 levels.
const MAX_DEPTH: usize = 256;
/// The relaxed form has ISO 8601 for the years 1970 to 9999.
const ISO_MILLIS: std::ops::Range<i64> = 0..253_402_300_800_000;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JsonMode {
    Relaxed,
    Canonical,
}

pub fn write(value: RawBsonRef, mode: JsonMode, out: &mut Vec<u8>) -> Result<(), Cause> {
    Writer { mode, out, depth: 0 }.value(value)
}

/// Writes only what columns of these types would show of a document. `type_of` gives the type for a field's name.
pub fn write_declared<'t>(
    document: &RawDocument,
    type_of: impl Fn(&str) -> Option<&'t ColumnType>,
    mode: JsonMode,
    out: &mut Vec<u8>,
) -> Result<(), Cause> {
    Writer { mode, out, depth: 0 }.declared_fields(document, &type_of)
}

pub fn write_hex(id: ObjectId, out: &mut Vec<u8>) {
    let mut digits = [0; 24];
    hex::encode_to_slice(id.bytes(), &mut digits).expect("twelve bytes have 24 digits");
    out.extend_from_slice(&digits);
}

/// Writes `2031-05-09T08:15:00.250Z`, and returns `false` for a time that has no such form.
pub fn write_iso_time(millis: i64, out: &mut Vec<u8>) -> bool {
    if !ISO_MILLIS.contains(&millis) {
        return false;
    }
    let start = out.len();
    text::timestamp(millis / 1000 * 1_000_000, false, out);
    out[start + "2031-05-09".len()] = b'T';
    let fraction = millis % 1000;
    if fraction != 0 {
        out.push(b'.');
        out.extend([100, 10, 1].map(|unit| b'0' + (fraction / unit % 10) as u8));
    }
    out.push(b'Z');
    true
}

struct Writer<'a> {
    mode: JsonMode,
    out: &'a mut Vec<u8>,
    depth: usize,
}

impl Writer<'_> {
    fn raw(&mut self, text: &str) {
        self.out.extend_from_slice(text.as_bytes());
    }

    fn value(&mut self, value: RawBsonRef) -> Result<(), Cause> {
        let is_relaxed = self.mode == JsonMode::Relaxed;
        match value {
            RawBsonRef::String(string) => token::string(string, self.out),
            RawBsonRef::Boolean(boolean) => token::boolean(boolean, self.out),
            RawBsonRef::Null => token::null(self.out),
            RawBsonRef::Int32(number) if is_relaxed => token::integer(number, self.out),
            RawBsonRef::Int64(number) if is_relaxed => token::integer(number, self.out),
            RawBsonRef::Double(number) if is_relaxed && number.is_finite() => text::float(number, self.out),
            RawBsonRef::Int32(number) => self.wrapped("$numberInt", |out| token::integer(number, out)),
            RawBsonRef::Int64(number) => self.wrapped("$numberLong", |out| token::integer(number, out)),
            RawBsonRef::Double(number) => self.wrapped("$numberDouble", |out| text::float(number, out)),
            RawBsonRef::Decimal128(number) => {
                self.wrapped("$numberDecimal", |out| out.extend(number.to_string().bytes()))
            }
            RawBsonRef::ObjectId(id) => self.wrapped("$oid", |out| write_hex(id, out)),
            RawBsonRef::DateTime(time) => self.date(time.timestamp_millis()),
            RawBsonRef::Document(document) => self.document(document)?,
            RawBsonRef::Array(items) => self.array(items, &ColumnType::Json)?,
            rare => self.rare_value(rare)?,
        }
        Ok(())
    }

    fn rare_value(&mut self, value: RawBsonRef) -> Result<(), Cause> {
        let quoted = |text: &str| serde_json::Value::from(text);
        let json = match value {
            RawBsonRef::Binary(binary) => {
                let base64 = STANDARD.encode(binary.bytes);
                format!(r#"{{"$binary":{{"base64":"{base64}","subType":"{:02x}"}}}}"#, u8::from(binary.subtype))
            }
            RawBsonRef::Timestamp(time) => format!(r#"{{"$timestamp":{{"t":{},"i":{}}}}}"#, time.time, time.increment),
            RawBsonRef::RegularExpression(regex) => {
                let pattern = quoted(regex.pattern.as_str());
                let options = quoted(regex.options.as_str());
                format!(r#"{{"$regularExpression":{{"pattern":{pattern},"options":{options}}}}}"#)
            }
            RawBsonRef::JavaScriptCode(code) => format!(r#"{{"$code":{}}}"#, quoted(code)),
            RawBsonRef::JavaScriptCodeWithScope(script) => {
                self.raw(&format!(r#"{{"$code":{},"$scope":"#, quoted(script.code)));
                self.document(script.scope)?;
                "}".to_owned()
            }
            RawBsonRef::Symbol(symbol) => format!(r#"{{"$symbol":{}}}"#, quoted(symbol)),
            RawBsonRef::Undefined => r#"{"$undefined":true}"#.to_owned(),
            RawBsonRef::MinKey => r#"{"$minKey":1}"#.to_owned(),
            RawBsonRef::MaxKey => r#"{"$maxKey":1}"#.to_owned(),
            // The crate shows the parts of a DBPointer only to a serializer, which it gives this very form.
            pointer => serde_json::to_string(&pointer).map_err(|_| MALFORMED)?,
        };
        self.raw(&json);
        Ok(())
    }

    /// Writes `{"NAME":"TEXT"}` for a text that needs no escapes.
    fn wrapped(&mut self, name: &str, write: impl FnOnce(&mut Vec<u8>)) {
        self.raw("{\"");
        self.raw(name);
        self.raw("\":");
        token::quoted(self.out, write);
        self.raw("}");
    }

    fn date(&mut self, millis: i64) {
        if self.mode == JsonMode::Relaxed && ISO_MILLIS.contains(&millis) {
            return self.wrapped("$date", |out| {
                write_iso_time(millis, out);
            });
        }
        self.raw(r#"{"$date":"#);
        self.wrapped("$numberLong", |out| token::integer(millis, out));
        self.raw("}");
    }

    fn document(&mut self, document: &RawDocument) -> Result<(), Cause> {
        self.declared_fields(document, &|_| Some(&ColumnType::Json))
    }

    fn declared_fields<'t>(
        &mut self,
        document: &RawDocument,
        type_of: &impl Fn(&str) -> Option<&'t ColumnType>,
    ) -> Result<(), Cause> {
        self.enter(b'{')?;
        for field in document.iter_elements() {
            let field = field.map_err(|_| MALFORMED)?;
            let name = field.key().as_str();
            if let Some(ty) = type_of(name) {
                token::label(name, self.out);
                self.declared_value(field.value().map_err(|_| MALFORMED)?, ty)?;
                self.out.push(b',');
            }
        }
        self.leave(b'}');
        Ok(())
    }

    fn declared_value(&mut self, value: RawBsonRef, ty: &ColumnType) -> Result<(), Cause> {
        match (value, ty) {
            (_, ColumnType::Json) => self.value(value),
            (RawBsonRef::Document(document), ColumnType::Row(fields)) => self.declared_fields(document, &|name| {
                fields.iter().find(|field| field.name == name).map(|field| &field.ty)
            }),
            (RawBsonRef::Document(document), ColumnType::Map { value, .. }) => {
                self.declared_fields(document, &|_| Some(value))
            }
            (RawBsonRef::Array(items), ColumnType::Array(item_type)) => self.array(items, item_type),
            // The type does not say which of its fields may be shown.
            (RawBsonRef::Document(_) | RawBsonRef::Array(_), _) => self.value(RawBsonRef::Null),
            _ => self.value(value),
        }
    }

    fn array(&mut self, items: &RawArray, item_type: &ColumnType) -> Result<(), Cause> {
        self.enter(b'[')?;
        for item in items {
            self.declared_value(item.map_err(|_| MALFORMED)?, item_type)?;
            self.out.push(b',');
        }
        self.leave(b']');
        Ok(())
    }

    fn enter(&mut self, bracket: u8) -> Result<(), Cause> {
        self.depth += 1;
        self.out.push(bracket);
        if self.depth > MAX_DEPTH { Err("the document has over 256 levels") } else { Ok(()) }
    }

    fn leave(&mut self, bracket: u8) {
        self.depth -= 1;
        self.out.pop_if(|last| *last == b',');
        self.out.push(bracket);
    }
}
