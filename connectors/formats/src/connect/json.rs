//! Writes schemas and values as Kafka Connect's JSON converter does.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pipeline_api::json::token;
use pipeline_api::text;

use super::schema::{Datum, Schema, Type};

/// Writes a schema, with the name of the field that has it, if any does.
///
/// The parts come in the converter's order, since the bytes of a key choose its partition.
pub fn write_schema(schema: &Schema, field_name: Option<&str>, out: &mut Vec<u8>) {
    out.extend_from_slice(br#"{"type":"#);
    token::string(schema.ty.name(), out);
    match &schema.ty {
        Type::Array(item) => {
            out.extend_from_slice(br#","items":"#);
            write_schema(item, None, out);
        }
        Type::Map(value) => {
            out.extend_from_slice(br#","keys":{"type":"string","optional":false},"values":"#);
            write_schema(value, None, out);
        }
        Type::Struct(fields) => {
            out.extend_from_slice(br#","fields":"#);
            token::array(fields, out, |field, out| write_schema(&field.schema, Some(&field.name), out));
        }
        _ => {}
    }

    out.extend_from_slice(br#","optional":"#);
    token::boolean(schema.is_optional, out);
    if let Some(name) = &schema.name {
        out.extend_from_slice(br#","name":"#);
        token::string(name, out);
    }
    if let Some(version) = schema.version {
        out.extend_from_slice(br#","version":"#);
        token::integer(version, out);
    }
    if !schema.parameters.is_empty() {
        out.extend_from_slice(br#","parameters":"#);
        token::object(&schema.parameters, out, |parameter, out| {
            token::label(parameter.name, out);
            token::string(&parameter.value, out);
        });
    }
    if let Some(field_name) = field_name {
        out.extend_from_slice(br#","field":"#);
        token::string(field_name, out);
    }
    out.push(b'}');
}

pub fn write_value(schema: &Schema, datum: &Datum, out: &mut Vec<u8>) {
    match (datum, &schema.ty) {
        (Datum::Boolean(value), _) => token::boolean(*value, out),
        (Datum::Integer(number), _) => token::integer(*number, out),
        (Datum::Float(number), _) if number.is_finite() => with_point(out, |out| text::float(*number, out)),
        (Datum::Float(number), _) => token::quoted(out, |out| text::float(*number, out)),
        (Datum::Double(number), _) if number.is_finite() => with_point(out, |out| text::float(*number, out)),
        (Datum::Double(number), _) => token::quoted(out, |out| text::float(*number, out)),
        (Datum::Text(text), _) => token::string(text, out),
        (Datum::Bytes(bytes), _) => token::string(&STANDARD.encode(bytes), out),
        (Datum::List(items), Type::Array(item_schema)) => {
            token::array(items, out, |item, out| write_value(item_schema, item, out));
        }
        (Datum::List(values), Type::Struct(fields)) => {
            token::object(fields.iter().zip(values), out, |(field, value), out| {
                token::label(&field.name, out);
                write_value(&field.schema, value, out);
            })
        }
        (Datum::Map(entries), Type::Map(value_schema)) => token::object(entries, out, |(key, value), out| {
            token::label(key, out);
            write_value(value_schema, value, out);
        }),
        (Datum::Null | Datum::List(_) | Datum::Map(_), _) => token::null(out),
    }
}

/// Gives a whole number a point, as Java does, so that a reader with no schema takes it for a float.
fn with_point(out: &mut Vec<u8>, write_number: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    write_number(out);
    if !out[start..].iter().any(|byte| matches!(byte, b'.' | b'e')) {
        out.extend_from_slice(b".0");
    }
}
