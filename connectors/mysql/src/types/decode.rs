//! Adds one value to a column, from a row event's bytes or from a query's answer.
//!
//! Both ways end in the same helpers, so that the log and the snapshot give the same value.

use std::net::{Ipv4Addr, Ipv6Addr};

use mysql_async::Value;
use pipeline_api::calendar::MICROS_PER_DAY;
use pipeline_api::{ColumnBuilder, Values, text};

use super::bytes::little_endian;
use super::charset::Charset;
use super::declared::DeclaredType;
use super::result::{DAMAGED, DecodeResult};
use super::storage::Storage;
use super::temporal::{self, clock_micros, day_number};
use super::{decimal, json};

/// Only a dry run shows this.
pub const NOT_A_BOOLEAN: &str = "a TINYINT(1) holds neither 0 nor 1. A run then delivers that column as an integer";

/// Adds a value of a row event. `bytes` must come from [`Storage::take_value`].
#[inline]
pub fn push_logged(
    out: &mut Values,
    storage: &Storage,
    charset: &Charset,
    declared: Option<DeclaredType>,
    bytes: &[u8],
) -> DecodeResult {
    match (storage, out) {
        (Storage::Integer { is_unsigned: true, .. }, out) => push_integer(out, little_endian(bytes).into())?,
        (Storage::Integer { .. }, out) => push_integer(out, signed_integer(bytes).into())?,
        (Storage::Year, out) => push_integer(out, year(bytes).into())?,
        (Storage::Float, Values::Float32(values)) => values.push(f32::from_bits(little_endian(bytes) as u32)),
        (Storage::Double, Values::Float64(values)) => values.push(f64::from_bits(little_endian(bytes))),
        (&Storage::Decimal { precision, scale }, Values::Decimal { unscaled, .. }) => {
            unscaled.push(decimal::unscaled(bytes, precision, scale)?);
        }
        (&Storage::Decimal { precision, scale }, Values::Text(text)) => {
            decimal::write_text(bytes, precision, scale, text)?
        }
        (Storage::Bit { .. } | Storage::Geometry { .. }, out) => push_bytes(out, None, bytes)?,

        (Storage::Date, Values::Date(days)) => days.push(temporal::decode_date(bytes)? as i32),
        (Storage::Time { .. }, Values::Time(micros)) => micros.push(temporal::decode_time(bytes)),
        (Storage::Datetime { .. }, Values::Timestamp(micros)) => micros.push(temporal::decode_datetime(bytes)?),
        (Storage::Timestamp { .. }, Values::Timestamp(micros)) => micros.push(temporal::decode_timestamp(bytes)?),

        (Storage::String { fixed_length: Some(length), .. }, out)
            if declared.is_some() || matches!(out, Values::Bytes(_)) =>
        {
            let mut padded = bytes.to_vec();
            padded.resize(*length, 0);
            push_bytes(out, declared, &padded)?;
        }
        (Storage::String { .. }, Values::Bytes(values)) => values.extend_from_slice(bytes),
        (Storage::String { .. }, out @ Values::Array { .. }) => push_bytes(out, declared, bytes)?,
        (Storage::String { .. }, Values::Text(text)) => charset.decode(bytes, text)?,
        (Storage::Enum { labels, .. }, Values::Text(text)) => push_enum(text, labels, charset, little_endian(bytes))?,
        (Storage::Set { labels, .. }, Values::Array { elements, .. }) => {
            push_set(elements, labels, charset, little_endian(bytes))?;
        }
        (Storage::Json { .. }, Values::Text(text)) => json::write(bytes, text).ok_or(DAMAGED)?,
        _ => return Err(DAMAGED),
    }
    Ok(())
}

/// Adds a value as a prepared statement gives it.
#[inline]
pub fn push_selected(out: &mut Values, declared: Option<DeclaredType>, value: &Value) -> DecodeResult {
    match (value, out) {
        (Value::Int(number), out) => push_integer(out, (*number).into())?,
        (Value::UInt(number), out) => push_integer(out, (*number).into())?,
        (Value::Float(number), Values::Float32(values)) => values.push(*number),
        (Value::Double(number), Values::Float64(values)) => values.push(*number),
        (Value::Bytes(digits), Values::Decimal { unscaled, scale }) => {
            unscaled.push(text::parse_decimal(digits, *scale).ok_or(DAMAGED)?);
        }

        (Value::Bytes(bytes), out) if declared == Some(DeclaredType::Vector) => push_bytes(out, declared, bytes)?,

        // A SET comes as its labels, with commas between them.
        (Value::Bytes(list), Values::Array { .. }) if list.is_empty() => {}
        (Value::Bytes(list), Values::Array { elements, .. }) => {
            for label in list.split(|byte| *byte == b',') {
                elements.push(|out| push_bytes(out, None, label))?;
            }
        }
        (Value::Bytes(bytes), out) => push_bytes(out, declared, bytes)?,

        (&Value::Date(year, month, day, ..), Values::Date(days)) => {
            days.push(day_number(year.into(), month.into(), day.into())? as i32);
        }
        (&Value::Date(year, month, day, hour, minute, second, fraction), Values::Timestamp(micros)) => {
            let midnight = day_number(year.into(), month.into(), day.into())? * MICROS_PER_DAY;
            micros.push(midnight + clock_micros(hour.into(), minute.into(), second.into(), fraction.into()));
        }
        (&Value::Time(is_negative, days @ ..100, hour, minute, second, fraction), Values::Time(micros)) => {
            let hours = i64::from(days) * 24 + i64::from(hour);
            let magnitude = clock_micros(hours, minute.into(), second.into(), fraction.into());
            micros.push(if is_negative { -magnitude } else { magnitude });
        }
        _ => return Err(DAMAGED),
    }
    Ok(())
}

/// Reads a two's complement number of 1 to 8 bytes.
#[inline]
fn signed_integer(bytes: &[u8]) -> i64 {
    let unused_bits = 64 - 8 * bytes.len();
    ((little_endian(bytes) << unused_bits) as i64) >> unused_bits
}

/// A YEAR counts from 1900, except that 0 is the year 0000.
fn year(bytes: &[u8]) -> u64 {
    match little_endian(bytes) {
        0 => 0,
        years => 1900 + years,
    }
}

#[inline]
fn push_integer(out: &mut Values, number: i128) -> DecodeResult {
    match out {
        Values::Int16(values) => values.push(number.try_into().map_err(|_| DAMAGED)?),
        Values::Int32(values) => values.push(number.try_into().map_err(|_| DAMAGED)?),
        Values::Int64(values) => values.push(number.try_into().map_err(|_| DAMAGED)?),
        Values::Decimal { unscaled, scale: 0 } => unscaled.push(number),
        Values::Boolean(values) if matches!(number, 0 | 1) => values.push(number == 1),
        Values::Boolean(_) => return Err(NOT_A_BOOLEAN),
        _ => return Err(DAMAGED),
    }
    Ok(())
}

pub(super) fn push_bytes(out: &mut Values, declared: Option<DeclaredType>, bytes: &[u8]) -> DecodeResult {
    match (out, declared) {
        (Values::Boolean(values), _) => values.push(bytes != [0]),
        (Values::Array { elements, .. }, Some(DeclaredType::Vector)) => {
            for float in bytes.as_chunks().0 {
                elements.push(|out| push_logged(out, &Storage::Float, &Charset::Utf8, None, float as &[u8; 4]))?;
            }
        }
        (Values::Text(text), Some(declared)) => {
            text.extend_from_slice(declared_to_text(declared, bytes).ok_or(DAMAGED)?.as_bytes());
        }
        (Values::Text(values) | Values::Bytes(values), _) => values.extend_from_slice(bytes),
        _ => return Err(DAMAGED),
    }
    Ok(())
}

/// The text of a UUID or an address, or `None` if the bytes are not one.
fn declared_to_text(declared: DeclaredType, bytes: &[u8]) -> Option<String> {
    match declared {
        DeclaredType::Uuid => Some(uuid::Uuid::from_slice(bytes).ok()?.to_string()),
        DeclaredType::Inet6 => Some(Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_string()),
        DeclaredType::Inet4 => Some(Ipv4Addr::from(<[u8; 4]>::try_from(bytes).ok()?).to_string()),
        DeclaredType::Boolean | DeclaredType::Vector => None,
    }
}

/// An ENUM's labels are numbered from 1. The number 0 is the empty string that stands for an invalid value.
fn push_enum(text: &mut Vec<u8>, labels: &[Vec<u8>], charset: &Charset, number: u64) -> DecodeResult {
    let Some(index) = (number as usize).checked_sub(1) else { return Ok(()) };
    charset.decode(labels.get(index).ok_or(DAMAGED)?, text)
}

/// A SET has one bit for each of its labels.
fn push_set(elements: &mut ColumnBuilder, labels: &[Vec<u8>], charset: &Charset, bits: u64) -> DecodeResult {
    for (bit, label) in labels.iter().take(64).enumerate() {
        if (bits >> bit) & 1 == 1 {
            elements.push(|out| match out {
                Values::Text(text) => charset.decode(label, text),
                _ => Err(DAMAGED),
            })?;
        }
    }
    Ok(())
}
