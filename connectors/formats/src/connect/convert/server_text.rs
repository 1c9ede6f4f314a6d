//! Parses the values that reach a sink as PostgreSQL's text, and to which Debezium gives another form.

use pipeline_api::calendar::{self, MICROS_PER_DAY};
use pipeline_api::text;

use super::converter::to_text;

const MICROS_PER_HOUR: i64 = 3_600_000_000;
/// Debezium takes a year to have 365.25 days, and so a month to have 30.4375.
const MICROS_PER_YEAR: i64 = MICROS_PER_DAY * 1461 / 4;

/// Gives an interval such as `1 year 2 mons -3 days +04:05:06.5` in microseconds.
pub fn interval(text: &str) -> Option<i64> {
    let mut words = text.split(' ');
    let mut micros = 0i64;
    while let Some(word) = words.next() {
        let part = if word.contains(':') { clock_part(word)? } else { calendar_part(word, words.next()?)? };
        micros = micros.checked_add(part)?;
    }
    Some(micros)
}

/// Parses a part such as `-104:05:06.5`, whose hours may be more than a day's.
fn clock_part(text: &str) -> Option<i64> {
    let (hours, rest) = text.split_once(':')?;
    let whole_hours: i64 = hours.trim_start_matches(['+', '-']).parse().ok()?;
    let rest_micros = calendar::parse_time(format!("00:{rest}").as_bytes())?;
    let micros = whole_hours.checked_mul(MICROS_PER_HOUR)?.checked_add(rest_micros)?;
    Some(if hours.starts_with('-') { -micros } else { micros })
}

/// Parses a part such as `2 mons`.
fn calendar_part(count: &str, unit: &str) -> Option<i64> {
    let unit_micros = match unit.trim_end_matches('s') {
        "year" => MICROS_PER_YEAR,
        "mon" => MICROS_PER_YEAR / 12,
        "day" => MICROS_PER_DAY,
        _ => return None,
    };
    count.parse::<i64>().ok()?.checked_mul(unit_micros)
}

/// Gives a time such as `10:20:30.5+02` in UTC, as `08:20:30.5Z`.
pub fn zoned_time(text: &str) -> Option<String> {
    let (time, offset) = text.split_at(text.find(['+', '-'])?);
    let micros = calendar::parse_time(time.as_bytes())? - calendar::parse_offset(offset.as_bytes())?;
    Some(to_text(|out| text::time(micros.rem_euclid(MICROS_PER_DAY), out)) + "Z")
}

/// Gives bits such as `1000000001` with their low byte first, and with no zero bytes at the end.
pub fn bits(text: &str) -> Vec<u8> {
    let to_byte = |digits: &[u8]| digits.iter().fold(0, |byte, digit| (byte << 1) | (digit & 1));
    let mut bytes: Vec<u8> = text.as_bytes().rchunks(8).map(to_byte).collect();
    while bytes.last() == Some(&0) {
        bytes.pop();
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_of_an_interval_has_its_own_sign() {
        assert_eq!(interval("1 day -00:00:01.5"), Some(MICROS_PER_DAY - 1_500_000));
        assert_eq!(interval("-1 years +100:00:00"), Some(360_000_000_000 - 31_557_600_000_000));
        assert_eq!(interval("178000000 years"), None);
        assert_eq!(interval("infinity"), None);
    }
}
