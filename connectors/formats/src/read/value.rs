//! One JSON value as a column's. Numbers may be quoted. Nothing is rounded, and no cause quotes the value.

use std::borrow::Cow;

use base64::Engine;
use pipeline_api::number::{parse_scaled, parse_short};
use pipeline_api::special::{DateValue, TimestampValue};
use pipeline_api::{ColumnBuilder, ColumnType, Values, calendar};
use serde_json::value::RawValue;

type Cause = &'static str;

/// A string without its quotes, or any other value as it is written.
#[inline]
pub fn plain(json: &str) -> Result<Cow<'_, str>, Cause> {
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(inner) if inner.bytes().fold(false, |found, byte| found | (byte == b'\\')) => {
            serde_json::from_str(json).map(Cow::Owned).map_err(|_| "it is not valid text")
        }
        inner => Ok(Cow::Borrowed(inner.unwrap_or(json))),
    }
}

/// After an error the column is as it was.
#[inline]
pub fn push(column: &mut ColumnBuilder, ty: &ColumnType, json: &str) -> Result<(), Cause> {
    // The usual spelling of the usual types comes first, since that is most of the work of reading a topic.
    match (ty, json.as_bytes()) {
        (_, b"null") => {
            column.push_null();
            return Ok(());
        }
        (ColumnType::Text, _) => return column.push(|out| out.push_bytes(plain(json)?.as_bytes())),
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
            if let Some((reading, offset)) = calendar::parse_timestamp(inner) =>
        {
            return column.push(|out| out.push_integer(reading - offset.unwrap_or(0)));
        }
        _ => {}
    }
    push_any(column, ty, json)
}

fn push_any(column: &mut ColumnBuilder, ty: &ColumnType, json: &str) -> Result<(), Cause> {
    column.push(|out| match (ty, out) {
        (ColumnType::Array(element), Values::Array { elements, .. }) => {
            let items: Vec<&RawValue> = serde_json::from_str(json).map_err(|_| "it is not an array")?;
            let push_all =
                |column: &mut ColumnBuilder| items.iter().try_for_each(|item| push(column, element, item.get()));
            push_all(&mut ColumnBuilder::new(element)).and_then(|()| push_all(elements))
        }
        (_, out) => push_scalar(out, ty, plain(json)?.trim()),
    })
}

fn push_scalar(out: &mut Values, ty: &ColumnType, text: &str) -> Result<(), Cause> {
    let exactly = |scale| match parse_scaled(text, scale) {
        Some(number) if number.is_exact => Ok(number.unscaled),
        Some(_) => Err("the number has more digits after its point than the column"),
        None => Err("it is not a number that fits"),
    };
    let no_time = |what| match text.parse::<f64>() {
        Ok(_) => "it is a number. Declare the column BIGINT, and let a transform convert it with TO_TIMESTAMP_LTZ",
        Err(_) => what,
    };
    match (ty, text) {
        (ColumnType::Boolean, _) if text.eq_ignore_ascii_case("true") || text == "1" => out.push_boolean(true),
        (ColumnType::Boolean, _) if text.eq_ignore_ascii_case("false") || text == "0" => out.push_boolean(false),
        (ColumnType::Boolean, _) => Err("it is neither true nor false"),
        (ColumnType::Float32 | ColumnType::Float64, _) => out.push_float(text),
        (ColumnType::Decimal { precision, scale }, _) => out.push_decimal(exactly(*scale)?, *precision),
        (ColumnType::Bytes, _) => {
            out.push_bytes(base64::engine::general_purpose::STANDARD.decode(text).map_err(|_| "it is not base64")?)
        }
        (ColumnType::Date, "infinity") => out.push_integer(DateValue::Infinity.to_cell().into()),
        (ColumnType::Date, "-infinity") => out.push_integer(DateValue::NegativeInfinity.to_cell().into()),
        (ColumnType::Date, _) => out.push_integer(
            calendar::parse_date(text.as_bytes()).ok_or_else(|| no_time("it is not a date such as 2031-05-09"))?.into(),
        ),
        (ColumnType::Time, _) => {
            out.push_integer(calendar::parse_time(text.as_bytes()).ok_or("it is not a time such as 08:15:00")?)
        }
        (ColumnType::Timestamp | ColumnType::TimestampTz, "infinity") => {
            out.push_integer(TimestampValue::Infinity.to_cell())
        }
        (ColumnType::Timestamp | ColumnType::TimestampTz, "-infinity") => {
            out.push_integer(TimestampValue::NegativeInfinity.to_cell())
        }
        (ColumnType::Timestamp | ColumnType::TimestampTz, _) => {
            let parsed = calendar::parse_timestamp(text.as_bytes());
            let (reading, offset) =
                parsed.ok_or_else(|| no_time("it is not a timestamp such as 2031-05-09T08:15:00Z"))?;
            out.push_integer(reading - offset.unwrap_or(0))
        }
        _ => out.push_integer(match text.parse() {
            Ok(number) => number,
            Err(_) => exactly(0)?.try_into().map_err(|_| "the number does not fit BIGINT")?,
        }),
    }
}
