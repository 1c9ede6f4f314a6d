//! What Kafka Connect's JSON converter writes.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pipeline_api::text;

use super::{Datum, Kind, Type};
use crate::json::{integer, string};

/// The members come in the converter's order, since a key's bytes choose its partition.
pub fn schema(ty: &Type, field: Option<&str>, out: &mut Vec<u8>) {
    out.extend_from_slice(br#"{"type":"#);
    match &ty.kind {
        Kind::Plain(name) => string(name, out),
        Kind::Array(item) => {
            out.extend_from_slice(br#""array","items":"#);
            schema(item, None, out);
        }
        Kind::Struct(fields) => {
            out.extend_from_slice(br#""struct","fields":"#);
            list(*b"[]", fields, out, |(name, ty), out| schema(ty, Some(name), out));
        }
    }
    out.extend_from_slice(if ty.is_optional { br#","optional":true"# } else { br#","optional":false"# });
    if let Some(name) = &ty.name {
        out.extend_from_slice(br#","name":"#);
        string(name, out);
    }
    if let Some(version) = ty.version {
        out.extend_from_slice(br#","version":"#);
        integer(version, out);
    }
    if !ty.parameters.is_empty() {
        out.extend_from_slice(br#","parameters":"#);
        list(*b"{}", &ty.parameters, out, |(name, value), out| {
            label(name, out);
            string(value, out);
        });
    }
    if let Some(field) = field {
        out.extend_from_slice(br#","field":"#);
        string(field, out);
    }
    out.push(b'}');
}

fn label(name: &str, out: &mut Vec<u8>) {
    string(name, out);
    out.push(b':');
}

fn list<T>(
    [open, close]: [u8; 2],
    items: impl IntoIterator<Item = T>,
    out: &mut Vec<u8>,
    write: impl Fn(T, &mut Vec<u8>),
) {
    out.push(open);
    for (index, item) in items.into_iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        write(item, out);
    }
    out.push(close);
}

/// A whole number keeps a point, as in Java, so that a reader with no schema takes it for a float.
fn float(is_finite: bool, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    write(out);
    if !is_finite {
        out.insert(start, b'"');
        out.push(b'"');
    } else if !out[start..].iter().any(|byte| matches!(byte, b'.' | b'e')) {
        out.extend_from_slice(b".0");
    }
}

pub fn value(ty: &Type, datum: &Datum, out: &mut Vec<u8>) {
    match (datum, &ty.kind) {
        (Datum::Boolean(value), _) => out.extend_from_slice(if *value { b"true" } else { b"false" }),
        (Datum::Integer(number), _) => integer(*number, out),
        (Datum::Float(number), _) => float(number.is_finite(), out, |out| text::float(*number, out)),
        (Datum::Double(number), _) => float(number.is_finite(), out, |out| text::float(*number, out)),
        (Datum::Text(text), _) => string(text, out),
        (Datum::Bytes(bytes), _) => string(&STANDARD.encode(bytes), out),
        (Datum::List(items), Kind::Array(item)) => list(*b"[]", items, out, |datum, out| value(item, datum, out)),
        (Datum::List(values), Kind::Struct(fields)) => {
            list(*b"{}", fields.iter().zip(values), out, |((name, ty), datum), out| {
                label(name, out);
                value(ty, datum, out);
            })
        }
        (Datum::Null | Datum::List(_), _) => out.extend_from_slice(b"null"),
    }
}
