//! One value into a column builder: from a row event's bytes, or from a query's answer. Both end in the same helpers.

use std::net::{Ipv4Addr, Ipv6Addr};

use mysql_async::Value;
use pipeline_api::calendar::{MICROS_PER_DAY, days_from_civil};
use pipeline_api::special::{DateValue, InvalidDate};
use pipeline_api::{Values, text};

use crate::binlog::table_map::Storage;
use crate::types::bytes::{ByteReader, big_endian, little_endian};
use crate::types::charset::Charset;
use crate::types::decimal::{decimal_bytes, decimal_groups, decimal_text};
use crate::types::declared::DeclaredType;
use crate::types::json;
use crate::types::result::{DAMAGED, Outcome};

/// The bytes of the next value in a row.
#[inline]
pub fn split<'a>(storage: &Storage, row: &mut ByteReader<'a>) -> Option<&'a [u8]> {
    let length = match *storage {
        Storage::Integer { bytes, .. } | Storage::Enum { bytes, .. } | Storage::Set { bytes, .. } => bytes,
        Storage::Year => 1,
        Storage::Float => 4,
        Storage::Double => 8,
        Storage::Decimal { precision, scale } => decimal_bytes(precision - scale) + decimal_bytes(scale),
        Storage::Bit { bits } => bits.div_ceil(8),
        Storage::Date => 3,
        Storage::Time { digits } => 3 + usize::from(digits.div_ceil(2)),
        Storage::Timestamp { digits } => 4 + usize::from(digits.div_ceil(2)),
        Storage::Datetime { digits } => 5 + usize::from(digits.div_ceil(2)),
        Storage::String { width, .. } | Storage::Json { width } | Storage::Geometry { width } => {
            return row.counted(width);
        }
    };
    row.take(length)
}

/// `bytes` comes from [`split`].
#[inline]
pub fn push_logged(
    out: &mut Values,
    storage: &Storage,
    charset: &Charset,
    declared: Option<DeclaredType>,
    bytes: &[u8],
) -> Outcome {
    match (storage, out) {
        (Storage::Integer { is_unsigned: true, .. }, out) => return push_integer(out, little_endian(bytes).into()),
        (Storage::Integer { bytes: length, .. }, out) => {
            let unused = 64 - 8 * length;
            return push_integer(out, ((little_endian(bytes) << unused) as i64 >> unused).into());
        }
        (Storage::Year, out) => {
            return push_integer(
                out,
                Some(little_endian(bytes)).filter(|year| *year > 0).map_or(0, |year| year + 1900).into(),
            );
        }
        (Storage::Float, Values::Float32(values)) => values.push(f32::from_bits(little_endian(bytes) as u32)),
        (Storage::Double, Values::Float64(values)) => values.push(f64::from_bits(little_endian(bytes))),
        (&Storage::Decimal { precision, scale }, Values::Decimal { unscaled, .. }) => {
            let mut number = 0i128;
            let is_negative = decimal_groups(bytes, precision, scale, |group, digits| {
                number = number * 10i128.pow(digits) + i128::from(group)
            })?;
            unscaled.push(if is_negative { -number } else { number });
        }
        (&Storage::Decimal { precision, scale }, Values::Text(text)) => decimal_text(bytes, precision, scale, text)?,
        (Storage::Bit { .. } | Storage::Geometry { .. }, out) => return push_bytes(out, None, bytes),
        (Storage::Date, Values::Date(days)) => {
            let packed = little_endian(bytes) as i64;
            days.push(day_number(packed >> 9, packed >> 5 & 15, packed & 31)? as i32);
        }
        (Storage::Time { .. }, Values::Time(micros)) => {
            let (is_negative, clock, fraction) = unpack(bytes, 3);
            let magnitude = seconds(clock >> 12, clock >> 6 & 63, clock & 63) * 1_000_000 + fraction;
            micros.push(if is_negative { -magnitude } else { magnitude });
        }
        (Storage::Datetime { .. }, Values::Timestamp(micros)) => {
            let (_, packed, fraction) = unpack(bytes, 5);
            let day = day_number((packed >> 22) / 13, (packed >> 22) % 13, packed >> 17 & 31)?;
            micros.push(
                day * MICROS_PER_DAY + seconds(packed >> 12 & 31, packed >> 6 & 63, packed & 63) * 1_000_000 + fraction,
            );
        }
        (Storage::Timestamp { .. }, Values::Timestamp(micros)) => {
            let (whole, fraction) = bytes.split_at(4);
            micros.push(
                match big_endian(whole) as i64 * 1_000_000
                    + big_endian(fraction) as i64 * 100i64.pow(3 - fraction.len() as u32)
                {
                    0 => day_number(0, 0, 0)? * MICROS_PER_DAY,
                    instant => instant,
                },
            );
        }
        (Storage::String { fixed: Some(length), .. }, out) if declared.is_some() || matches!(out, Values::Bytes(_)) => {
            let mut padded = bytes.to_vec();
            padded.resize(*length, 0);
            return push_bytes(out, declared, &padded);
        }
        (Storage::String { .. }, Values::Bytes(values)) => values.extend_from_slice(bytes),
        (Storage::String { .. }, Values::Text(text)) => charset.decode(bytes, text)?,
        // 0 is the empty string that stands for an invalid value.
        (Storage::Enum { labels, .. }, Values::Text(text)) => {
            if let Some(index) = (little_endian(bytes) as usize).checked_sub(1) {
                charset.decode(labels.get(index).ok_or(DAMAGED)?, text)?;
            }
        }
        (Storage::Set { labels, .. }, Values::Array { elements, .. }) => {
            for (_, label) in labels.iter().take(64).enumerate().filter(|(bit, _)| little_endian(bytes) >> bit & 1 == 1)
            {
                elements.push(
                    |out| if let Values::Text(text) = out { charset.decode(label, text) } else { Err(DAMAGED) },
                )?;
            }
        }
        (Storage::Json { .. }, Values::Text(text)) => json::write(bytes, text).ok_or(DAMAGED)?,
        _ => return Err(DAMAGED),
    }
    Ok(())
}

/// A value as a prepared statement gives it.
#[inline]
pub fn push_selected(out: &mut Values, declared: Option<DeclaredType>, value: &Value) -> Outcome {
    match (value, out) {
        (Value::Int(number), out) => return push_integer(out, (*number).into()),
        (Value::UInt(number), out) => return push_integer(out, (*number).into()),
        (Value::Float(number), Values::Float32(values)) => values.push(*number),
        (Value::Double(number), Values::Float64(values)) => values.push(*number),
        (Value::Bytes(digits), Values::Decimal { unscaled, scale }) => {
            unscaled.push(text::parse_decimal(digits, *scale).ok_or(DAMAGED)?)
        }
        (Value::Bytes(list), Values::Array { elements, .. }) => {
            for label in list.split(|byte| *byte == b',').filter(|_| !list.is_empty()) {
                elements.push(|out| push_bytes(out, None, label))?;
            }
        }
        (Value::Bytes(bytes), out) => return push_bytes(out, declared, bytes),
        (&Value::Date(year, month, day, ..), Values::Date(days)) => {
            days.push(day_number(year.into(), month.into(), day.into())? as i32)
        }
        (&Value::Date(year, month, day, hour, minute, second, fraction), Values::Timestamp(micros)) => {
            let clock = seconds(hour.into(), minute.into(), second.into()) * 1_000_000 + i64::from(fraction);
            micros.push(day_number(year.into(), month.into(), day.into())? * MICROS_PER_DAY + clock);
        }
        (&Value::Time(is_negative, days @ ..100, hour, minute, second, fraction), Values::Time(micros)) => {
            let magnitude = seconds(i64::from(days) * 24 + i64::from(hour), minute.into(), second.into()) * 1_000_000
                + i64::from(fraction);
            micros.push(if is_negative { -magnitude } else { magnitude });
        }
        _ => return Err(DAMAGED),
    }
    Ok(())
}

#[inline]
fn push_integer(out: &mut Values, number: i128) -> Outcome {
    match out {
        Values::Int16(values) => values.push(number.try_into().map_err(|_| DAMAGED)?),
        Values::Int32(values) => values.push(number.try_into().map_err(|_| DAMAGED)?),
        Values::Int64(values) => values.push(number.try_into().map_err(|_| DAMAGED)?),
        Values::Decimal { unscaled, scale: 0 } => unscaled.push(number),
        Values::Boolean(values) if matches!(number, 0 | 1) => values.push(number == 1),
        Values::Boolean(_) => {
            return Err(
                "a TINYINT(1) holds neither 0 nor 1. Set `treat-tinyint1-as-boolean.enabled: false`, and resnapshot the table",
            );
        }
        _ => return Err(DAMAGED),
    }
    Ok(())
}

fn push_bytes(out: &mut Values, declared: Option<DeclaredType>, bytes: &[u8]) -> Outcome {
    match (out, declared) {
        (Values::Boolean(values), _) => values.push(bytes != [0]),
        (Values::Text(text), Some(declared)) => {
            let shown = match declared {
                DeclaredType::Uuid => uuid::Uuid::from_slice(bytes).ok().map(|uuid| uuid.to_string()),
                DeclaredType::Inet6 => <[u8; 16]>::try_from(bytes).ok().map(|bytes| Ipv6Addr::from(bytes).to_string()),
                DeclaredType::Inet4 => <[u8; 4]>::try_from(bytes).ok().map(|bytes| Ipv4Addr::from(bytes).to_string()),
                DeclaredType::Boolean => None,
            };
            text.extend_from_slice(shown.ok_or(DAMAGED)?.as_bytes());
        }
        (Values::Text(values) | Values::Bytes(values), _) => values.extend_from_slice(bytes),
        _ => return Err(DAMAGED),
    }
    Ok(())
}

fn seconds(hours: i64, minutes: i64, seconds: i64) -> i64 {
    hours * 3600 + minutes * 60 + seconds
}

/// Days since 1970, or the number that stands for a date which is in no calendar, such as 0000-00-00.
fn day_number(year: i64, month: i64, day: i64) -> Result<i64, &'static str> {
    if !((0..=9999).contains(&year) && (0..=12).contains(&month) && (0..=31).contains(&day)) {
        return Err(DAMAGED);
    }
    let days = days_from_civil(year, month, day);
    let is_in_month = day <= 28 || days < days_from_civil(year + month / 12, month % 12 + 1, 1);
    if year > 0 && month > 0 && day > 0 && is_in_month {
        return Ok(days);
    }
    Ok(DateValue::Invalid(InvalidDate { year, month, day }).to_cell().into())
}

/// TIME and DATETIME are one big-endian number with a bias: its sign, its first `whole` bytes, and the rest as microseconds.
fn unpack(bytes: &[u8], whole: usize) -> (bool, i64, i64) {
    let number = big_endian(bytes).wrapping_sub(1 << (8 * bytes.len() - 1)) as i64;
    let magnitude = number.unsigned_abs();
    let fraction_bytes = (bytes.len() - whole) as u32;
    let fraction = (magnitude & ((1 << (8 * fraction_bytes)) - 1)) * 100u64.pow(3 - fraction_bytes);
    (number < 0, (magnitude >> (8 * fraction_bytes)) as i64, fraction as i64)
}
