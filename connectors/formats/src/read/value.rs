//! Parses one JSON value into a column. A number may be quoted, and nothing is rounded.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pipeline_api::json::token;
use pipeline_api::number::{parse_scaled, parse_short};
use pipeline_api::special::{DateValue, DecimalValue, TimestampValue};
use pipeline_api::{ColumnBuilder, ColumnType, RowField, Values, calendar};
use serde_json::value::RawValue;
use smallvec::smallvec;

use super::fields::Cells;
use super::members::Members;
use super::scan;

/// Why a value does not fit its column. It never quotes the value.
pub type Cause = &'static str;

/// Returns a string without its quotes and escapes, or any other value as it is written.
#[inline]
pub fn unquote(json: &str) -> Result<Cow<'_, str>, Cause> {
    let Some(inner) = json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) else {
        return Ok(Cow::Borrowed(json));
    };
    // The loop does not stop early, so that the compiler can use vector instructions.
    let has_escape = inner.bytes().fold(false, |found, byte| found | (byte == b'\\'));
    if has_escape {
        serde_json::from_str(json).map(Cow::Owned).map_err(|_| "it is not valid text")
    } else {
        Ok(Cow::Borrowed(inner))
    }
}

/// Appends a value to a column. After an error the column is as it was.
#[inline]
pub fn push(column: &mut ColumnBuilder, ty: &ColumnType, json: &str) -> Result<(), Cause> {
    // The usual form of the usual types comes first, since that is most of the work of reading a topic.
    match (ty, json.as_bytes()) {
        (_, b"null") => {
            column.push_null();
            return Ok(());
        }
        (ColumnType::Text, _) => return column.push(|out| out.push_bytes(unquote(json)?.as_bytes())),
        (ColumnType::Boolean, bytes @ (b"true" | b"false")) => {
            return column.push(|out| out.push_boolean(bytes == b"true"));
        }
        (ColumnType::Int16 | ColumnType::Int32 | ColumnType::Int64, bytes)
            if let Some(number) = parse_short(bytes, 0) =>
        {
            return column.push(|out| out.push_integer(number));
        }
        (ColumnType::Decimal { precision, scale }, bytes) if let Some(number) = parse_short(bytes, *scale) => {
            return column.push(|out| out.push_decimal(number.into(), *precision));
        }
        (ColumnType::Timestamp | ColumnType::TimestampTz, [b'"', inner @ .., b'"'])
            if let Some(micros) = parse_utc_micros(inner) =>
        {
            return column.push(|out| out.push_integer(micros));
        }
        _ => {}
    }
    push_any(column, ty, json)
}

/// Handles every type in every form that is accepted.
fn push_any(column: &mut ColumnBuilder, ty: &ColumnType, json: &str) -> Result<(), Cause> {
    column.push(|out| match (ty, out) {
        (ColumnType::Array(element), Values::Array { elements, .. }) => {
            let items: Vec<&RawValue> = serde_json::from_str(json).map_err(|_| "it is not an array")?;
            items.iter().try_for_each(|item| push(elements, element, item.get()))
        }
        (ColumnType::Map { key, value }, Values::Map { keys, values }) => {
            let members = Members::parse(json)?;
            if members.has_repeated_name() {
                return Err("it has a key twice");
            }
            members.0.iter().try_for_each(|(name, json)| {
                keys.push(|out| {
                    if **key == ColumnType::Text { out.push_bytes(&*name.0) } else { push_scalar(out, key, &name.0) }
                })?;
                push(values, value, json.get())
            })
        }
        (ColumnType::Row(fields), Values::Row(builders)) => {
            let mut cells: Cells = smallvec![None; fields.len()];
            find_row_fields(json, fields, &mut cells)?;
            let mut parts = fields.iter().zip(builders).zip(&cells);
            parts.try_for_each(|((field, builder), cell)| push(builder, &field.ty, cell.unwrap_or("null")))
        }
        (ColumnType::Json, _) if token::is_deeper_than(json, 1000) => Err("the JSON has over 1,000 levels"),
        (ColumnType::Json, out) => out.buffer().map(|buffer| token::compact(json, buffer)),
        (_, out) => push_scalar(out, ty, unquote(json)?.trim()),
    })
}

#[inline]
fn find_row_fields<'a>(object: &'a str, fields: &[RowField], cells: &mut [Option<&'a str>]) -> Result<(), Cause> {
    let read_label = |start, expected| scan::label(object, start, expected, fields);
    if scan::fields(object, cells, read_label).is_none() {
        let members = Members::parse(object)?;
        for (cell, field) in cells.iter_mut().zip(fields) {
            *cell = members.get_beside(&field.name, |name| fields.iter().any(|other| other.name == name))?;
        }
    }
    Ok(())
}

/// Appends the value that a text stands for. The type is neither nested nor text.
pub fn push_scalar(out: &mut Values, ty: &ColumnType, text: &str) -> Result<(), Cause> {
    match ty {
        ColumnType::Boolean => out.push_boolean(parse_boolean(text)?),
        ColumnType::Float32 | ColumnType::Float64 => out.push_float(text),
        ColumnType::Decimal { .. } if text.eq_ignore_ascii_case("NaN") => {
            out.push_decimal(DecimalValue::NaN.to_cell(), u8::MAX)
        }
        ColumnType::Decimal { precision, scale } => out.push_decimal(parse_exactly(text, *scale)?, *precision),
        ColumnType::Bytes => out.push_bytes(STANDARD.decode(text).map_err(|_| "it is not base64")?),
        ColumnType::Date => out.push_integer(parse_date(text)?.into()),
        ColumnType::Time => {
            out.push_integer(calendar::parse_time(text.as_bytes()).ok_or("it is not a time such as 08:15:00")?)
        }
        ColumnType::Timestamp | ColumnType::TimestampTz => out.push_integer(parse_timestamp(text)?),
        _ => out.push_integer(parse_integer(text)?),
    }
}

fn parse_boolean(text: &str) -> Result<bool, Cause> {
    if text.eq_ignore_ascii_case("true") || text == "1" {
        Ok(true)
    } else if text.eq_ignore_ascii_case("false") || text == "0" {
        Ok(false)
    } else {
        Err("it is neither true nor false")
    }
}

/// A whole number may also be written as `1.0` or `1e3`.
fn parse_integer(text: &str) -> Result<i64, Cause> {
    match text.parse() {
        Ok(number) => Ok(number),
        Err(_) => parse_exactly(text, 0)?.try_into().map_err(|_| "the number does not fit BIGINT"),
    }
}

/// Returns the number's digits without their point.
fn parse_exactly(text: &str, scale: u8) -> Result<i128, Cause> {
    match parse_scaled(text, scale) {
        Some(number) if number.is_exact => Ok(number.unscaled),
        Some(_) => Err("the number has more digits after its point than the column"),
        None => Err("it is not a number that fits"),
    }
}

fn parse_date(text: &str) -> Result<i32, Cause> {
    match text {
        "infinity" => Ok(DateValue::Infinity.to_cell()),
        "-infinity" => Ok(DateValue::NegativeInfinity.to_cell()),
        _ => calendar::parse_date(text.as_bytes())
            .ok_or_else(|| explain_bad_time(text, "it is not a date such as 2031-05-09")),
    }
}

fn parse_timestamp(text: &str) -> Result<i64, Cause> {
    match text {
        "infinity" => Ok(TimestampValue::Infinity.to_cell()),
        "-infinity" => Ok(TimestampValue::NegativeInfinity.to_cell()),
        _ => parse_utc_micros(text.as_bytes())
            .ok_or_else(|| explain_bad_time(text, "it is not a timestamp such as 2031-05-09T08:15:00Z")),
    }
}

/// A timestamp that has no offset is taken to be in UTC.
#[inline]
fn parse_utc_micros(text: &[u8]) -> Option<i64> {
    let (local, offset) = calendar::parse_timestamp(text)?;
    Some(local - offset.unwrap_or(0))
}

/// A number is not read as a time, since its unit is unknown. It gets a cause of its own, which says what to do.
fn explain_bad_time(text: &str, usual_cause: Cause) -> Cause {
    match text.parse::<f64>() {
        Ok(_) => "it is a number. Declare the column BIGINT, and let a transform convert it with TO_TIMESTAMP_LTZ",
        Err(_) => usual_cause,
    }
}
