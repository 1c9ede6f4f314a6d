//! Values as text, written so that both people and SQL read them back exactly.

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type, Int32Type, Int64Type, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use arrow_array::{Array, RecordBatch};

use crate::calendar::{MICROS_PER_DAY, civil_from_days};
use crate::json::ValueWriter;
use crate::special::{self, DateValue, DecimalValue, InvalidDate, TimestampValue};
use crate::{ColumnType, TableSchema, nested};

pub use ryu::Float;

const LONGEST_KEY_SHOWN: usize = 200;
/// A row or a key of more bytes is left out of its dead letter, which must not be too large itself.
pub const LONGEST_DEAD_LETTER_ROW: usize = 64 << 10;
pub const LONGEST_DEAD_LETTER_KEY: usize = 1 << 10;

/// The key of a row, a string for each key column.
pub fn key(schema: &TableSchema, rows: &RecordBatch, row: usize) -> Vec<String> {
    schema.key.iter().map(|&index| value(&schema.columns[index].ty, rows.column(index), row)).collect()
}

/// Names a row for an error message, as in `table public.orders, key id=7`.
pub fn describe_row(schema: &TableSchema, key: Vec<String>) -> String {
    if schema.key.is_empty() {
        return format!("table {}, which has no key", schema.id);
    }
    let pairs: Vec<_> = (schema.key_columns().zip(key))
        .map(|(column, value)| format!("{}={value:.LONGEST_KEY_SHOWN$}", column.name))
        .collect();
    format!("table {}, key {}", schema.id, pairs.join(", "))
}

/// A [`key`] as a dead letter has it.
pub fn key_as_json(schema: &TableSchema, key: Vec<String>) -> Option<String> {
    let mut members = serde_json::Map::new();
    for (column, text) in schema.key_columns().zip(key) {
        let value = match text.parse::<i64>() {
            Ok(number) if column.ty.is_integer() => number.into(),
            _ => text.into(),
        };
        members.insert(column.name.clone(), value);
    }
    let json = serde_json::Value::Object(members).to_string();
    (!schema.key.is_empty() && json.len() <= LONGEST_DEAD_LETTER_KEY).then_some(json)
}

/// Writes a value for people. NULL is written as that word, which the text `NULL` gives too.
pub fn value(ty: &ColumnType, array: &dyn Array, row: usize) -> String {
    if array.is_null(row) {
        return "NULL".to_owned();
    }
    let mut out = Vec::new();
    match ty {
        ColumnType::Boolean => return array.as_boolean().value(row).to_string(),
        ColumnType::Int16 => return array.as_primitive::<Int16Type>().value(row).to_string(),
        ColumnType::Int32 => return array.as_primitive::<Int32Type>().value(row).to_string(),
        ColumnType::Int64 => return array.as_primitive::<Int64Type>().value(row).to_string(),
        ColumnType::Text | ColumnType::Json => return array.as_string::<i32>().value(row).to_owned(),
        ColumnType::Bytes => return format!("\\x{}", hex::encode(array.as_binary::<i32>().value(row))),
        ColumnType::Array(element) if element.is_nested() => return json(ty, array, row),
        ColumnType::Map { .. } | ColumnType::Row(_) => return json(ty, array, row),
        ColumnType::Array(element) => {
            let (lists, server_texts) = special::array_parts(array);
            return if server_texts.is_valid(row) {
                server_texts.value(row).to_owned()
            } else {
                list(element, &lists.value(row))
            };
        }
        ColumnType::Float32 => float(array.as_primitive::<Float32Type>().value(row), &mut out),
        ColumnType::Float64 => float(array.as_primitive::<Float64Type>().value(row), &mut out),
        ColumnType::Decimal { scale, .. } => {
            decimal(array.as_primitive::<Decimal128Type>().value(row), *scale, &mut out)
        }
        ColumnType::Date => date(array.as_primitive::<Date32Type>().value(row), &mut out),
        ColumnType::Time => time(array.as_primitive::<Time64MicrosecondType>().value(row), &mut out),
        ColumnType::Timestamp | ColumnType::TimestampTz => {
            let micros = array.as_primitive::<TimestampMicrosecondType>().value(row);
            timestamp(micros, *ty == ColumnType::TimestampTz, &mut out);
        }
    }
    String::from_utf8_lossy(&out).into_owned()
}

/// Writes one value as JSON. A [`ValueWriter`] is quicker for many.
pub fn json(ty: &ColumnType, array: &dyn Array, row: usize) -> String {
    let mut out = Vec::new();
    // The writer looks through a whole column before its first row.
    match nested::compact(&array.slice(row, 1)) {
        Ok(single) => ValueWriter::new(ty, &single).write(0, &mut out),
        Err(_) => ValueWriter::new(ty, array).write(row, &mut out),
    }
    String::from_utf8_lossy(&out).into_owned()
}

fn list(element: &ColumnType, values: &dyn Array) -> String {
    let item = |index| match value(element, values, index) {
        null if values.is_null(index) => null,
        text => format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")),
    };
    format!("{{{}}}", (0..values.len()).map(item).collect::<Vec<_>>().join(","))
}

/// The shortest digits that read back as the same number, or `NaN`, `Infinity` or `-Infinity`.
pub fn float<F: Float>(value: F, out: &mut Vec<u8>) {
    let mut buffer = ryu::Buffer::new();
    out.extend_from_slice(match buffer.format(value) {
        "inf" => b"Infinity",
        "-inf" => b"-Infinity",
        digits => digits.as_bytes(),
    });
}

pub fn decimal(unscaled: i128, scale: u8, out: &mut Vec<u8>) {
    if DecimalValue::from_cell(unscaled).is_nan() {
        return out.extend_from_slice(b"NaN");
    }
    if unscaled < 0 {
        out.push(b'-');
    }
    let mut buffer = itoa::Buffer::new();
    let digits = match u64::try_from(unscaled.unsigned_abs()) {
        Ok(small) => buffer.format(small),
        Err(_) => buffer.format(unscaled.unsigned_abs()),
    };
    let (whole, fraction) = digits.as_bytes().split_at(digits.len().saturating_sub(scale.into()));
    out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
    if scale > 0 {
        out.push(b'.');
        out.resize(out.len() + usize::from(scale) - fraction.len(), b'0');
        out.extend_from_slice(fraction);
    }
}

/// The reverse of [`decimal`]. `None` unless the text is a number that fits the scale exactly.
#[inline]
pub fn parse_decimal(text: &[u8], scale: u8) -> Option<i128> {
    crate::number::parse_short(text, scale).map(i128::from).or_else(|| parse_long_decimal(text, scale))
}

fn parse_long_decimal(text: &[u8], scale: u8) -> Option<i128> {
    let (is_negative, text) = text.strip_prefix(b"-").map_or((false, text), |rest| (true, rest));
    let point = text.iter().position(|&byte| byte == b'.').unwrap_or(text.len());
    let whole = &text[..point];
    let fraction = text.get(point + 1..).unwrap_or_default();
    let padding = usize::from(scale).checked_sub(fraction.len())?;
    // A 0 before the point does not count as a digit.
    if whole.is_empty() || usize::from(whole != b"0") * whole.len() + usize::from(scale) > 38 {
        return None;
    }
    let add = |number: i128, &digit: &u8| digit.is_ascii_digit().then(|| number * 10 + i128::from(digit - b'0'));
    let unscaled = whole.iter().chain(fraction).try_fold(0, add)? * 10i128.pow(padding as u32);
    Some(if is_negative { -unscaled } else { unscaled })
}

pub fn date(cell: i32, out: &mut Vec<u8>) {
    let era = match DateValue::from_cell(cell) {
        DateValue::Days(days) => calendar_day(days.into(), out),
        DateValue::Invalid(date) => invalid_day(date, out),
        DateValue::Infinity => return out.extend_from_slice(b"infinity"),
        DateValue::NegativeInfinity => return out.extend_from_slice(b"-infinity"),
    };
    out.extend_from_slice(era);
}

/// `08:15:00`, with as many digits of a fraction as it needs. MySQL's may be negative, and have hundreds of hours.
pub fn time(micros: i64, out: &mut Vec<u8>) {
    let seconds = (micros / 1_000_000).abs();
    let fraction = (micros % 1_000_000).abs();
    if micros < 0 {
        out.push(b'-');
    }
    if seconds >= 360_000 {
        out.extend_from_slice(itoa::Buffer::new().format(seconds / 360_000).as_bytes());
    }
    let [hour, minute, second] = [seconds / 3600, seconds / 60 % 60, seconds % 60].map(two_digits);
    out.extend_from_slice(&[hour[0], hour[1], b':', minute[0], minute[1], b':', second[0], second[1]]);
    if fraction != 0 {
        let [a, b, c] = [fraction / 10_000, fraction / 100 % 100, fraction % 100].map(two_digits);
        out.extend_from_slice(&[b'.', a[0], a[1], b[0], b[1], c[0], c[1]]);
        while out.last() == Some(&b'0') {
            out.pop();
        }
    }
}

/// `2031-05-09 08:15:00`, followed by `Z` if it is an instant.
pub fn timestamp(cell: i64, is_instant: bool, out: &mut Vec<u8>) {
    let (era, clock) = match TimestampValue::from_cell(cell) {
        TimestampValue::Micros(micros) => {
            (calendar_day(micros.div_euclid(MICROS_PER_DAY), out), micros.rem_euclid(MICROS_PER_DAY))
        }
        TimestampValue::Far { excess } => {
            let micros = TimestampValue::far_micros(excess);
            let per_day = i128::from(MICROS_PER_DAY);
            (calendar_day((micros / per_day) as i64, out), (micros % per_day) as i64)
        }
        TimestampValue::Invalid { date, micros_of_day } => (invalid_day(date, out), micros_of_day),
        TimestampValue::Infinity => return out.extend_from_slice(b"infinity"),
        TimestampValue::NegativeInfinity => return out.extend_from_slice(b"-infinity"),
    };
    out.push(b' ');
    time(clock, out);
    if is_instant {
        out.push(b'Z');
    }
    out.extend_from_slice(era);
}

#[inline]
fn two_digits(number: i64) -> [u8; 2] {
    let rest = (number.unsigned_abs() % 100) as u8;
    [b'0' + rest / 10, b'0' + rest % 10]
}

/// Writes `2031-05-09`, and returns the era to put at the value's end.
fn calendar_day(days: i64, out: &mut Vec<u8>) -> &'static [u8] {
    let (year, month, day) = civil_from_days(days);
    let is_bc = year < 1;
    year_month_day(if is_bc { 1 - year } else { year }, month, day, out);
    if is_bc { b" BC" } else { b"" }
}

/// Like [`calendar_day`]. A date that is in no calendar has no era.
fn invalid_day(date: InvalidDate, out: &mut Vec<u8>) -> &'static [u8] {
    year_month_day(date.year, date.month, date.day, out);
    b""
}

fn year_month_day(year: i64, month: i64, day: i64, out: &mut Vec<u8>) {
    if year > 9999 {
        out.extend_from_slice(itoa::Buffer::new().format(year / 10_000).as_bytes());
    }
    let [century, year_of_century, month, day] = [year / 100, year, month, day].map(two_digits);
    out.extend_from_slice(&[century[0], century[1], year_of_century[0], year_of_century[1]]);
    out.extend_from_slice(&[b'-', month[0], month[1], b'-', day[0], day[1]]);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::calendar::days_from_civil;

    fn written(write: impl FnOnce(&mut Vec<u8>)) -> String {
        let mut out = Vec::new();
        write(&mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn decimals_keep_their_scale() {
        for (unscaled, scale, expected) in
            [(1990, 2, "19.90"), (-5, 3, "-0.005"), (0, 2, "0.00"), (200, 0, "200"), (i128::MAX, 2, "NaN")]
        {
            assert_eq!(written(|out| decimal(unscaled, scale, out)), expected);
        }
    }

    #[test]
    fn timestamps_keep_fraction_and_era() {
        assert_eq!(written(|out| timestamp(-500_000, true, out)), "1969-12-31 23:59:59.5Z");
        assert_eq!(written(|out| timestamp(10_000_000, false, out)), "1970-01-01 00:00:10");
        assert_eq!(written(|out| date(days_from_civil(-43, 3, 15) as i32, out)), "0044-03-15 BC");
        assert_eq!(written(|out| date(days_from_civil(120_001, 1, 2) as i32, out)), "120001-01-02");
        assert_eq!(written(|out| timestamp(-i64::MAX, true, out)), "-infinity");
        assert_eq!(
            written(|out| date(DateValue::Invalid(InvalidDate { year: 0, month: 0, day: 9 }).to_cell(), out)),
            "0000-00-09"
        );
        assert_eq!(written(|out| time(-2_520_620_250_000, out)), "-700:10:20.25");
    }
}
