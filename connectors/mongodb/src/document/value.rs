//! Appends one BSON value to a declared column. A number may be quoted, as in the other formats.

use std::collections::HashSet;

use mongodb::bson::{DateTime, RawBsonRef, RawDocument};
use pipeline_api::special::TimestampValue;
use pipeline_api::{ColumnBuilder, ColumnType, Values, text};
use pipeline_formats::push_scalar;

use super::id::as_uuid;
use super::json::{self, JsonMode};
use super::{Cause, MALFORMED};

const MILLIS_PER_DAY: i64 = 86_400_000;
const OTHER_TYPE: Cause = "the value is of another type than its column. A column of STRING or JSON takes any";

/// A field that is absent is NULL. After an error the column is as it was.
pub fn push(
    column: &mut ColumnBuilder,
    ty: &ColumnType,
    value: Option<RawBsonRef>,
    mode: JsonMode,
) -> Result<(), Cause> {
    let Some(value) = value.filter(|value| !matches!(value, RawBsonRef::Null | RawBsonRef::Undefined)) else {
        column.push_null();
        return Ok(());
    };
    column.push(|out| match (ty, value, out) {
        (ColumnType::Json, value, out) => json::write(value, mode, out.buffer()?),
        (ColumnType::Text, value, out) => write_text(value, out.buffer()?),
        (ColumnType::Array(element), RawBsonRef::Array(items), Values::Array { elements, .. }) => {
            items.into_iter().try_for_each(|item| push(elements, element, Some(item.map_err(|_| MALFORMED)?), mode))
        }
        (ColumnType::Row(fields), RawBsonRef::Document(document), Values::Row(builders)) => {
            fields.iter().zip(builders).try_for_each(|(field, builder)| {
                push(builder, &field.ty, document.get(&field.name).map_err(|_| MALFORMED)?, mode)
            })
        }
        (ColumnType::Map { key, value }, RawBsonRef::Document(document), Values::Map { keys, values }) => {
            for_each_entry(document, |name, entry| {
                push(keys, key, Some(RawBsonRef::String(name)), mode)?;
                push(values, value, Some(entry), mode)
            })
        }
        (ty, _, _) if ty.is_nested() => Err(OTHER_TYPE),
        (ty, value, out) => push_plain(out, ty, value),
    })
}

fn for_each_entry<'a>(
    document: &'a RawDocument,
    mut visit: impl FnMut(&'a str, RawBsonRef<'a>) -> Result<(), Cause>,
) -> Result<(), Cause> {
    let mut names = HashSet::new();
    for field in document {
        let (name, value) = field.map_err(|_| MALFORMED)?;
        if !names.insert(name.as_str()) {
            return Err("it has a key twice");
        }
        visit(name.as_str(), value)?;
    }
    Ok(())
}

fn push_plain(out: &mut Values, ty: &ColumnType, value: RawBsonRef) -> Result<(), Cause> {
    match (ty, value) {
        (ColumnType::Boolean, RawBsonRef::Boolean(boolean)) => out.push_boolean(boolean),
        (_, RawBsonRef::Int32(number)) if ty.is_integer() => out.push_integer(number.into()),
        (_, RawBsonRef::Int64(number)) if ty.is_integer() => out.push_integer(number),
        (_, RawBsonRef::Double(number)) if let Values::Float64(values) = out => {
            values.push(number);
            Ok(())
        }
        (ColumnType::Bytes, RawBsonRef::Binary(binary)) => out.push_bytes(binary.bytes),
        (ColumnType::Bytes, RawBsonRef::ObjectId(id)) => out.push_bytes(id.bytes()),
        (ColumnType::Bytes, _) => Err(OTHER_TYPE),
        (ColumnType::Timestamp | ColumnType::TimestampTz, RawBsonRef::DateTime(time)) => {
            out.push_integer(timestamp_micros(time).ok_or("the time is out of a timestamp's range")?)
        }
        (ColumnType::Date, RawBsonRef::DateTime(time)) => {
            if time.timestamp_millis() % MILLIS_PER_DAY != 0 {
                return Err("the date has a time of day in UTC. Declare it TIMESTAMP_LTZ");
            }
            let days =
                i32::try_from(time.timestamp_millis() / MILLIS_PER_DAY).map_err(|_| "the date is out of range")?;
            push_as_text(out, ty, |written| text::date(days, written))
        }
        (_, RawBsonRef::String(string)) => push_scalar(out, ty, string.trim()),
        (_, RawBsonRef::Int32(number)) => push_scalar(out, ty, &number.to_string()),
        (_, RawBsonRef::Int64(number)) => push_scalar(out, ty, &number.to_string()),
        (_, RawBsonRef::Decimal128(number)) => push_scalar(out, ty, &number.to_string()),
        (_, RawBsonRef::Double(number)) => push_as_text(out, ty, |written| text::float(number, written)),
        _ => Err(OTHER_TYPE),
    }
}

/// The parser of text knows each type's range, and refuses what a DECIMAL or an integer would round.
fn push_as_text(out: &mut Values, ty: &ColumnType, write: impl FnOnce(&mut Vec<u8>)) -> Result<(), Cause> {
    let mut written = Vec::new();
    write(&mut written);
    push_scalar(out, ty, &String::from_utf8_lossy(&written))
}

/// A value that has a usual text gets that, and any other its Extended JSON.
fn write_text(value: RawBsonRef, out: &mut Vec<u8>) -> Result<(), Cause> {
    match value {
        RawBsonRef::String(string) | RawBsonRef::Symbol(string) => out.extend_from_slice(string.as_bytes()),
        RawBsonRef::ObjectId(id) => json::write_hex(id, out),
        RawBsonRef::Decimal128(number) => out.extend(number.to_string().bytes()),
        RawBsonRef::Double(number) => text::float(number, out),
        RawBsonRef::DateTime(time) if json::write_iso_time(time.timestamp_millis(), out) => {}
        _ if let Some(uuid) = as_uuid(value) => out.extend(uuid.to_string().bytes()),
        _ => json::write(value, JsonMode::Relaxed, out)?,
    }
    Ok(())
}

/// `None` for a time that no timestamp column holds.
pub fn timestamp_micros(time: DateTime) -> Option<i64> {
    let micros = time.timestamp_millis().checked_mul(1000)?;
    matches!(TimestampValue::from_cell(micros), TimestampValue::Micros(_)).then_some(micros)
}
