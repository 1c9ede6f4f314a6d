//! Writes Connect's schemas and values as Confluent's Avro converter does.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::schema::{DECIMAL, Datum, Field, Schema, Type};

/// The converter gives this precision to a decimal that states none.
const DEFAULT_PRECISION: i64 = 64;

/// Makes a name valid in Avro. As with Debezium's `avro` adjustment, `_` stands for each character that is not allowed.
pub fn adjust_name(name: &str) -> String {
    let adjusted: String =
        name.chars().map(|character| if character.is_ascii_alphanumeric() { character } else { '_' }).collect();
    if adjusted.starts_with(|first: char| !first.is_ascii_digit()) { adjusted } else { format!("_{adjusted}") }
}

/// The text of the Avro schema, as a registry takes it.
pub fn schema_text(schema: &Schema) -> String {
    translate(schema, &mut HashSet::new()).to_string()
}

/// `defined` has the full names of the records so far, since Avro defines each only once.
fn translate(schema: &Schema, defined: &mut HashSet<String>) -> Value {
    let required = translate_required(schema, defined);
    if schema.is_optional { json!(["null", required]) } else { required }
}

fn translate_required(schema: &Schema, defined: &mut HashSet<String>) -> Value {
    let mut full_name = schema.name.clone().unwrap_or_default();
    let mut avro = match &schema.ty {
        Type::Int8 | Type::Int16 => json!({"type": "int", "connect.type": schema.ty.name()}),
        Type::Int32 => json!({"type": "int"}),
        Type::Int64 => json!({"type": "long"}),
        Type::Boolean | Type::Float | Type::Double | Type::String | Type::Bytes => json!({"type": schema.ty.name()}),
        Type::Array(item) => json!({"type": "array", "items": translate(item, defined)}),
        Type::Map(value) => json!({"type": "map", "values": translate(value, defined)}),
        Type::Struct(fields) => {
            full_name = full_name.split('.').map(adjust_name).collect::<Vec<_>>().join(".");
            if !defined.insert(full_name.clone()) {
                return json!(full_name);
            }
            let (namespace, name) = full_name.rsplit_once('.').unwrap_or(("", &full_name));
            let fields: Vec<Value> = fields.iter().map(|field| translate_field(field, defined)).collect();
            json!({"type": "record", "name": name, "namespace": namespace, "fields": fields})
        }
    };

    add_logical_type(schema, &mut avro);
    if schema.name.is_some() {
        avro["connect.name"] = json!(full_name);
    }
    if let Some(version) = schema.version {
        avro["connect.version"] = json!(version);
    }
    for parameter in &schema.parameters {
        avro["connect.parameters"][parameter.name] = json!(parameter.value);
    }

    // A type that has no attributes is given by its bare name.
    let is_bare = avro.as_object().is_some_and(|attributes| attributes.len() == 1);
    if is_bare { avro["type"].take() } else { avro }
}

fn translate_field(field: &Field, defined: &mut HashSet<String>) -> Value {
    let mut avro = json!({"name": adjust_name(&field.name), "type": translate(&field.schema, defined)});
    if field.schema.is_optional {
        avro["default"] = Value::Null;
    }
    avro
}

/// Only Connect's own types have a counterpart in Avro. Debezium's are known by their `connect.name`.
fn add_logical_type(schema: &Schema, avro: &mut Value) {
    let number = |name: &str| schema.parameter(name)?.parse::<i64>().ok();
    match schema.name.as_deref() {
        Some(DECIMAL) => {
            avro["logicalType"] = json!("decimal");
            avro["precision"] = json!(number("connect.decimal.precision").unwrap_or(DEFAULT_PRECISION));
            avro["scale"] = json!(number("scale"));
        }
        Some("org.apache.kafka.connect.data.Date") => avro["logicalType"] = json!("date"),
        Some("org.apache.kafka.connect.data.Time") => avro["logicalType"] = json!("time-millis"),
        Some("org.apache.kafka.connect.data.Timestamp") => avro["logicalType"] = json!("timestamp-millis"),
        _ => {}
    }
}

pub fn write_value(schema: &Schema, datum: &Datum, out: &mut Vec<u8>) {
    if schema.is_optional {
        // An optional value is a union, whose first branch is null.
        let branch = if *datum == Datum::Null { 0 } else { 1 };
        write_long(branch, out);
    }
    match (datum, &schema.ty) {
        (Datum::Boolean(value), _) => out.push((*value).into()),
        (Datum::Integer(number), _) => write_long(*number, out),
        (Datum::Float(number), _) => out.extend(number.to_le_bytes()),
        (Datum::Double(number), _) => out.extend(number.to_le_bytes()),
        (Datum::Text(text), _) => write_bytes(text.as_bytes(), out),
        (Datum::Bytes(bytes), _) => write_bytes(bytes, out),
        (Datum::List(items), Type::Array(item_schema)) => {
            // The items form one block, and an empty block ends the array.
            if !items.is_empty() {
                write_long(items.len() as i64, out);
                for item in items {
                    write_value(item_schema, item, out);
                }
            }
            write_long(0, out);
        }
        (Datum::List(values), Type::Struct(fields)) => {
            for (field, value) in fields.iter().zip(values) {
                write_value(&field.schema, value, out);
            }
        }
        (Datum::Map(entries), Type::Map(value_schema)) => {
            if !entries.is_empty() {
                write_long(entries.len() as i64, out);
                for (key, value) in entries {
                    write_bytes(key.as_bytes(), out);
                    write_value(value_schema, value, out);
                }
            }
            write_long(0, out);
        }
        (Datum::Null | Datum::List(_) | Datum::Map(_), _) => {}
    }
}

/// Writes a zigzag number of variable length.
fn write_long(number: i64, out: &mut Vec<u8>) {
    let mut rest = ((number << 1) ^ (number >> 63)) as u64;
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

fn write_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    write_long(bytes.len() as i64, out);
    out.extend_from_slice(bytes);
}
