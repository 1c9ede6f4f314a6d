//! Dates and times, and the binary forms that row events give them.
//!
//! The `decode_` functions take the bytes that [`super::Storage::take_value`] has given for their type.

use pipeline_api::calendar::{MICROS_PER_DAY, days_from_civil};
use pipeline_api::special::{DateValue, InvalidDate};

use super::bytes::{big_endian, little_endian};
use super::result::{DAMAGED, DecodeResult};

const MICROS_PER_SECOND: i64 = 1_000_000;

/// Days since 1970, or the number that stands for a date which is in no calendar, such as 0000-00-00.
pub fn day_number(year: i64, month: i64, day: i64) -> DecodeResult<i64> {
    let is_storable = (0..=9999).contains(&year) && (0..=12).contains(&month) && (0..=31).contains(&day);
    if !is_storable {
        return Err(DAMAGED);
    }

    let days = days_from_civil(year, month, day);
    let is_in_month = day <= 28 || days < days_from_civil(year + month / 12, month % 12 + 1, 1);
    if year > 0 && month > 0 && day > 0 && is_in_month {
        return Ok(days);
    }
    Ok(DateValue::Invalid(InvalidDate { year, month, day }).to_cell().into())
}

/// A time of day, or the length of a TIME, in microseconds.
#[inline]
pub fn clock_micros(hours: i64, minutes: i64, seconds: i64, micros: i64) -> i64 {
    (hours * 3600 + minutes * 60 + seconds) * MICROS_PER_SECOND + micros
}

/// Returns the day number. From the lowest bit up, a DATE has 5 bits of day, 4 of month, and then the year.
#[inline]
pub fn decode_date(bytes: &[u8]) -> DecodeResult<i64> {
    let packed = little_endian(bytes) as i64;
    day_number(packed >> 9, (packed >> 5) & 15, packed & 31)
}

/// Returns microseconds. From the lowest bit up, a TIME has 6 bits of seconds, 6 of minutes, and then the hours.
#[inline]
pub fn decode_time(bytes: &[u8]) -> i64 {
    let Unpacked { is_negative, whole, micros } = unpack(bytes, 3);
    let magnitude = clock_micros(whole >> 12, (whole >> 6) & 63, whole & 63, micros);
    if is_negative { -magnitude } else { magnitude }
}

/// Returns microseconds since 1970. From the lowest bit up, a DATETIME has 6 bits of seconds, 6 of minutes, 5 of hours,
/// 5 of day, and then 13 times the year plus the month.
#[inline]
pub fn decode_datetime(bytes: &[u8]) -> DecodeResult<i64> {
    let Unpacked { whole, micros, .. } = unpack(bytes, 5);
    let year_and_month = whole >> 22;
    let day = day_number(year_and_month / 13, year_and_month % 13, (whole >> 17) & 31)?;
    Ok(day * MICROS_PER_DAY + clock_micros((whole >> 12) & 31, (whole >> 6) & 63, whole & 63, micros))
}

/// Returns microseconds since 1970. A TIMESTAMP has four bytes of seconds, and then its fraction.
#[inline]
pub fn decode_timestamp(bytes: &[u8]) -> DecodeResult<i64> {
    let (seconds, fraction) = bytes.split_at(4);
    let instant = big_endian(seconds) as i64 * MICROS_PER_SECOND + to_micros(big_endian(fraction), fraction.len());
    if instant == 0 {
        // Zero stands for 0000-00-00 00:00:00.
        return Ok(day_number(0, 0, 0)? * MICROS_PER_DAY);
    }
    Ok(instant)
}

struct Unpacked {
    is_negative: bool,
    /// The fields from the seconds up, still packed into bits.
    whole: i64,
    micros: i64,
}

/// A TIME or a DATETIME is one big-endian number with a bias. Its bytes after the first `whole_bytes` are the fraction.
#[inline]
fn unpack(bytes: &[u8], whole_bytes: usize) -> Unpacked {
    let bias = 1 << (8 * bytes.len() - 1);
    let number = big_endian(bytes).wrapping_sub(bias) as i64;
    let magnitude = number.unsigned_abs();

    let fraction_bytes = bytes.len() - whole_bytes;
    let fraction_bits = 8 * fraction_bytes;
    let fraction = magnitude & ((1 << fraction_bits) - 1);
    Unpacked {
        is_negative: number < 0,
        whole: (magnitude >> fraction_bits) as i64,
        micros: to_micros(fraction, fraction_bytes),
    }
}

/// A fraction of a second has two decimal digits for each of its bytes.
#[inline]
fn to_micros(fraction: u64, fraction_bytes: usize) -> i64 {
    fraction as i64 * 100i64.pow(3 - fraction_bytes as u32)
}
