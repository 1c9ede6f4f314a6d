//! What Confluent's Avro converter makes of Connect's schemas and values.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::converter::DECIMAL;
use super::{Datum, Kind, Type};

/// As with Debezium's `avro` adjustment, `_` stands for each character that a name cannot have.
pub fn adjusted(name: &str) -> String {
    let plain: String =
        name.chars().map(|character| if character.is_ascii_alphanumeric() { character } else { '_' }).collect();
    if plain.starts_with(|first: char| !first.is_ascii_digit()) { plain } else { format!("_{plain}") }
}

/// A record that is `defined` already is given by its name.
pub fn schema(ty: &Type, defined: &mut HashSet<String>) -> Value {
    let name = ty.name.as_deref().unwrap_or_default();
    let mut members = Map::new();
    let mut set = |key: &str, value: Value| drop(members.insert(key.to_owned(), value));
    let mut full_name = name.to_owned();
    match &ty.kind {
        Kind::Plain(kind @ ("int8" | "int16")) => {
            set("type", json!("int"));
            set("connect.type", json!(kind));
        }
        Kind::Plain("int32") => set("type", json!("int")),
        Kind::Plain("int64") => set("type", json!("long")),
        Kind::Plain(kind) => set("type", json!(kind)),
        Kind::Array(item) => {
            set("type", json!("array"));
            set("items", schema(item, defined));
        }
        Kind::Struct(fields) => {
            full_name = name.split('.').map(adjusted).collect::<Vec<_>>().join(".");
            if !defined.insert(full_name.clone()) {
                return with_null(ty, json!(full_name));
            }
            let (namespace, name) = full_name.rsplit_once('.').unwrap_or(("", &full_name));
            let field = |(name, ty): &(String, Type)| match ty.is_optional {
                true => json!({"name": adjusted(name), "type": schema(ty, defined), "default": null}),
                false => json!({"name": adjusted(name), "type": schema(ty, defined)}),
            };
            for (key, value) in [
                ("type", json!("record")),
                ("name", json!(name)),
                ("namespace", json!(namespace)),
                ("fields", fields.iter().map(field).collect()),
            ] {
                set(key, value);
            }
        }
    }
    let parameter = |name: &str| {
        ty.parameters.iter().find(|(key, _)| *key == name).and_then(|(_, value)| value.parse::<i64>().ok())
    };
    match name.strip_prefix("org.apache.kafka.connect.data.") {
        _ if name == DECIMAL => {
            set("logicalType", json!("decimal"));
            set("precision", json!(parameter("connect.decimal.precision").unwrap_or(64)));
            set("scale", json!(parameter("scale")));
        }
        Some("Date") => set("logicalType", json!("date")),
        Some("Time") => set("logicalType", json!("time-millis")),
        Some("Timestamp") => set("logicalType", json!("timestamp-millis")),
        _ => {}
    }
    ty.name.iter().for_each(|_| set("connect.name", json!(full_name)));
    ty.version.iter().for_each(|version| set("connect.version", json!(version)));
    if !ty.parameters.is_empty() {
        set("connect.parameters", ty.parameters.iter().map(|(name, value)| (*name, value.as_str())).collect());
    }
    with_null(ty, if members.len() == 1 { members["type"].clone() } else { members.into() })
}

fn with_null(ty: &Type, schema: Value) -> Value {
    if ty.is_optional { json!(["null", schema]) } else { schema }
}

fn long(number: i64, out: &mut Vec<u8>) {
    let mut rest = (number << 1 ^ number >> 63) as u64;
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

fn sized(bytes: &[u8], out: &mut Vec<u8>) {
    long(bytes.len() as i64, out);
    out.extend_from_slice(bytes);
}

pub fn value(ty: &Type, datum: &Datum, out: &mut Vec<u8>) {
    if ty.is_optional {
        long((*datum != Datum::Null).into(), out);
    }
    match (datum, &ty.kind) {
        (Datum::Boolean(value), _) => out.push((*value).into()),
        (Datum::Integer(number), _) => long(*number, out),
        (Datum::Float(number), _) => out.extend(number.to_le_bytes()),
        (Datum::Double(number), _) => out.extend(number.to_le_bytes()),
        (Datum::Text(text), _) => sized(text.as_bytes(), out),
        (Datum::Bytes(bytes), _) => sized(bytes, out),
        (Datum::List(items), Kind::Array(item)) => {
            long(items.len() as i64, out);
            items.iter().for_each(|datum| value(item, datum, out));
            out.extend((!items.is_empty()).then_some(0));
        }
        (Datum::List(values), Kind::Struct(fields)) => {
            fields.iter().zip(values).for_each(|((_, ty), datum)| value(ty, datum, out))
        }
        (Datum::Null | Datum::List(_), _) => {}
    }
}
