//! Converts dates, times and timestamps as `time.precision.mode` says.

use arrow_array::Array;
use arrow_array::cast::AsArray;
use arrow_array::types::{Date32Type, Time64MicrosecondType, TimestampMicrosecondType};
use pipeline_api::calendar::MICROS_PER_DAY;
use pipeline_api::special::{DateValue, TimestampValue};
use pipeline_api::text;

use super::converter::{Converted, Converter, debezium_time, to_text};
use crate::connect::format::TimeMode;
use crate::connect::schema::{Datum, Schema, Type, ZONED_TIMESTAMP};

/// PostgreSQL's JDBC driver has this number for `infinity`. Debezium passes it on unchanged, whatever the unit.
pub const INFINITY_MILLIS: i64 = 9_223_372_036_825_200_000;
/// The driver has this number for `-infinity`.
pub const NEGATIVE_INFINITY_MILLIS: i64 = -9_223_372_036_832_400_000;

const INVALID_DATE: &str = "it is in no calendar";
const TOO_FAR: &str = "it is too far ahead";

#[derive(Clone, Copy)]
enum Unit {
    Millis,
    Micros,
    Nanos,
}

impl Unit {
    /// The unit of a column that has `fraction_digits` digits of a second.
    fn of(mode: TimeMode, fraction_digits: u8) -> Self {
        match mode {
            TimeMode::Adaptive | TimeMode::AdaptiveMicroseconds if fraction_digits <= 3 => Self::Millis,
            TimeMode::Connect => Self::Millis,
            TimeMode::Nanoseconds => Self::Nanos,
            _ => Self::Micros,
        }
    }

    fn convert(self, micros: i64) -> Converted<'static> {
        match self {
            Self::Millis => Ok(Datum::Integer(micros.div_euclid(1000))),
            Self::Micros => Ok(Datum::Integer(micros)),
            Self::Nanos => micros.checked_mul(1000).map(Datum::Integer).ok_or("it has too many nanoseconds"),
        }
    }
}

/// `name` is `Date`, `Time` or `Timestamp`. `base_type` is its type unless a mode or a finer unit asks for another.
fn schema(name: &str, base_type: Type, mode: TimeMode, unit: Unit) -> Schema {
    match (mode, unit) {
        (TimeMode::Connect, _) => Schema::logical(base_type, format!("org.apache.kafka.connect.data.{name}")),
        (TimeMode::IsoString, _) => debezium_time(Type::String, &format!("Iso{name}")),
        (_, Unit::Millis) => debezium_time(base_type, name),
        (_, Unit::Micros) => debezium_time(Type::Int64, &format!("Micro{name}")),
        (_, Unit::Nanos) => debezium_time(Type::Int64, &format!("Nano{name}")),
    }
}

pub fn date(array: &dyn Array, mode: TimeMode) -> Converter<'_> {
    // A date counts days in every mode, so its type's name never has the prefix of a finer unit.
    let schema = schema("Date", Type::Int32, mode, Unit::Millis);
    Converter::fallible(array, schema, move |row| {
        let days = array.as_primitive::<Date32Type>().value(row);
        if DateValue::from_cell(days).is_invalid() {
            Err(INVALID_DATE)
        } else if mode == TimeMode::IsoString {
            Ok(in_utc(to_text(|out| text::date(days, out))))
        } else {
            Ok(Datum::Integer(days.into()))
        }
    })
}

pub fn time(array: &dyn Array, fraction_digits: u8, mode: TimeMode) -> Converter<'_> {
    let unit = if mode == TimeMode::AdaptiveMicroseconds { Unit::Micros } else { Unit::of(mode, fraction_digits) };
    Converter::fallible(array, schema("Time", Type::Int32, mode, unit), move |row| {
        let micros = array.as_primitive::<Time64MicrosecondType>().value(row);
        match mode {
            TimeMode::Connect if !(0..=MICROS_PER_DAY).contains(&micros) => Err("it is no time of day"),
            TimeMode::IsoString => Ok(in_utc(to_text(|out| text::time(micros, out)))),
            _ => unit.convert(micros),
        }
    })
}

pub fn timestamp(array: &dyn Array, fraction_digits: u8, mode: TimeMode) -> Converter<'_> {
    let unit = Unit::of(mode, fraction_digits);
    Converter::fallible(array, schema("Timestamp", Type::Int64, mode, unit), move |row| {
        let value = timestamp_at(array, row);
        if mode == TimeMode::IsoString { timestamp_as_text(value, 0) } else { timestamp_as_number(value, unit) }
    })
}

/// A timestamp with a time zone is text in every mode.
pub fn zoned_timestamp(array: &dyn Array, fraction_digits: u8) -> Converter<'_> {
    let convert = move |row| timestamp_as_text(timestamp_at(array, row), fraction_digits.into());
    Converter::fallible(array, Schema::logical(Type::String, ZONED_TIMESTAMP), convert)
}

fn timestamp_at(array: &dyn Array, row: usize) -> TimestampValue {
    TimestampValue::from_cell(array.as_primitive::<TimestampMicrosecondType>().value(row))
}

fn timestamp_as_number(value: TimestampValue, unit: Unit) -> Converted<'static> {
    match value {
        TimestampValue::Micros(micros) => unit.convert(micros),
        TimestampValue::NegativeInfinity => Ok(Datum::Integer(NEGATIVE_INFINITY_MILLIS)),
        TimestampValue::Infinity => Ok(Datum::Integer(INFINITY_MILLIS)),
        TimestampValue::Far { .. } => Err(TOO_FAR),
        TimestampValue::Invalid { .. } => Err(INVALID_DATE),
    }
}

fn timestamp_as_text(value: TimestampValue, min_digits: usize) -> Converted<'static> {
    match value {
        TimestampValue::Micros(micros) => iso_timestamp(micros, min_digits),
        TimestampValue::NegativeInfinity => Ok(Datum::Text("-infinity".into())),
        TimestampValue::Infinity => Ok(Datum::Text("infinity".into())),
        TimestampValue::Far { .. } => Err(TOO_FAR),
        TimestampValue::Invalid { .. } => Err(INVALID_DATE),
    }
}

/// Gives a time such as `2024-03-05T10:20:30.5Z`, with at least `min_digits` digits of a second.
fn iso_timestamp(micros: i64, min_digits: usize) -> Converted<'static> {
    let sql_text = to_text(|out| text::timestamp(micros, false, out));
    if sql_text.ends_with("BC") {
        return Err("it is before the year 1");
    }

    let (whole, fraction) = sql_text.split_once('.').unwrap_or((&sql_text, ""));
    // ISO 8601 puts a sign before a year of more than four digits.
    let sign = if whole.len() > "2024-03-05 10:20:30".len() { "+" } else { "" };
    let point = if min_digits > 0 || !fraction.is_empty() { "." } else { "" };
    let whole = whole.replace(' ', "T");
    Ok(Datum::Text(format!("{sign}{whole}{point}{fraction:0<min_digits$}Z").into()))
}

fn in_utc(text: String) -> Datum<'static> {
    Datum::Text((text + "Z").into())
}
