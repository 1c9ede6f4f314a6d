//! The proleptic Gregorian calendar, in which 1 BC is year 0, and its dates and times as ISO and SQL write them.
//!
//! The conversions are Howard Hinnant's public-domain algorithms. Date crates end at year 262,143 or sooner; PostgreSQL's
//! dates go on to year 5,874,897.

pub const MICROS_PER_SECOND: i64 = 1_000_000;
pub const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;
/// By the length of a fraction of a second, what its last digit counts.
const NANOS_PER_DIGIT: [i64; 10] = [0, 100_000_000, 10_000_000, 1_000_000, 100_000, 10_000, 1000, 100, 10, 1];
const DAYS_PER_400_YEARS: i64 = 146_097;
const DAYS_FROM_YEAR_0_MARCH_TO_1970: i64 = 719_468;

/// Year, month and day of a number of days since 1970.
#[inline]
pub fn civil_from_days(days: i64) -> (i64, i64, i64) {
    let days = days + DAYS_FROM_YEAR_0_MARCH_TO_1970;
    let cycle = days.div_euclid(DAYS_PER_400_YEARS);
    let day_of_cycle = days.rem_euclid(DAYS_PER_400_YEARS);
    let year_of_cycle = (day_of_cycle - day_of_cycle / 1460 + day_of_cycle / 36_524 - day_of_cycle / 146_096) / 365;
    let day_of_year = day_of_cycle - (365 * year_of_cycle + year_of_cycle / 4 - year_of_cycle / 100);
    let months_since_march = (5 * day_of_year + 2) / 153;
    let month = (months_since_march + 2) % 12 + 1;
    let day = day_of_year - (153 * months_since_march + 2) / 5 + 1;
    (cycle * 400 + year_of_cycle + i64::from(month <= 2), month, day)
}

#[inline]
pub fn days_from_civil(year: i64, month: i64, day: i64) -> i64 {
    let year = year - i64::from(month <= 2);
    let cycle = year.div_euclid(400);
    let year_of_cycle = year.rem_euclid(400);
    let day_of_year = (153 * ((month + 9) % 12) + 2) / 5 + day - 1;
    let day_of_cycle = year_of_cycle * 365 + year_of_cycle / 4 - year_of_cycle / 100 + day_of_year;
    cycle * DAYS_PER_400_YEARS + day_of_cycle - DAYS_FROM_YEAR_0_MARCH_TO_1970
}

#[inline]
fn number(digits: &[u8]) -> Option<i64> {
    digits.iter().try_fold(0, |number, digit| digit.is_ascii_digit().then(|| number * 10 + i64::from(digit - b'0')))
}

/// `2031-05-09`, as days since 1970.
pub fn parse_date(text: &[u8]) -> Option<i32> {
    let [year @ .., b'-', m, n, b'-', d, e] = text else { return None };
    if year.len() != 4 {
        return None;
    }
    let year = number(year)?;
    let month = number(&[*m, *n])?;
    let day = number(&[*d, *e])?;

    let days = days_from_civil(year, month, day);
    // Every month has 28 days, so only a later day needs the slower check.
    let is_in_month = (1..=28).contains(&day) || civil_from_days(days) == (year, month, day);
    ((1..=12).contains(&month) && is_in_month).then_some(days as i32)
}

/// `08:15`, `08:15:00` or `08:15:00.25`, as microseconds. Digits past those are cut.
pub fn parse_time(text: &[u8]) -> Option<i64> {
    let [g, h, b':', m, n, rest @ ..] = text else { return None };
    let (second, fraction) = match rest {
        [] => (0, rest),
        [b':', s, t] => (number(&[*s, *t])?, &[][..]),
        [b':', s, t, b'.', fraction @ ..] if (1..=9).contains(&fraction.len()) => (number(&[*s, *t])?, fraction),
        _ => return None,
    };
    let hour = number(&[*g, *h])?;
    let minute = number(&[*m, *n])?;
    let micros = number(fraction)? * NANOS_PER_DIGIT[fraction.len()] / 1000;
    (hour < 24 && minute < 60 && second < 60)
        .then_some(((hour * 60 + minute) * 60 + second) * MICROS_PER_SECOND + micros)
}

/// `Z`, `+02`, `+0200` or `+02:00`, as microseconds ahead of UTC.
pub fn parse_offset(text: &[u8]) -> Option<i64> {
    let (sign, hours, minutes) = match *text {
        [b'Z' | b'z'] => return Some(0),
        [sign, g, h] => (sign, [g, h], *b"00"),
        [sign, g, h, m, n] | [sign, g, h, b':', m, n] => (sign, [g, h], [m, n]),
        _ => return None,
    };
    let hours = number(&hours).filter(|hours| *hours <= 18)?;
    let minutes = number(&minutes).filter(|minutes| *minutes < 60)?;
    let micros = (hours * 60 + minutes) * 60 * MICROS_PER_SECOND;
    match sign {
        b'+' => Some(micros),
        b'-' => Some(-micros),
        _ => None,
    }
}

/// A date, perhaps followed by `T` or a space, a time and an offset. Gives the clock's reading, and the offset if it has one.
pub fn parse_timestamp(text: &[u8]) -> Option<(i64, Option<i64>)> {
    let (date, rest) = text.split_at_checked(10)?;
    let midnight = i64::from(parse_date(date)?) * MICROS_PER_DAY;
    let rest = match rest {
        [] => return Some((midnight, None)),
        [b'T' | b't' | b' ', rest @ ..] => rest,
        _ => return None,
    };
    let (time, offset) =
        rest.split_at(rest.iter().position(|byte| !matches!(byte, b'0'..=b':' | b'.')).unwrap_or(rest.len()));
    let offset = if offset.is_empty() { None } else { Some(parse_offset(offset.trim_ascii_start())?) };
    Some((midnight + parse_time(time)?, offset))
}

#[cfg(test)]
mod tests {
    use chrono::{Datelike, NaiveDate};

    use super::*;

    #[test]
    fn the_calendar_agrees_with_chrono() {
        for days in (-2_500_000..4_000_000).step_by(13) {
            let expected = NaiveDate::from_epoch_days(days).unwrap();
            let year = expected.year().into();
            let month = expected.month().into();
            let day = expected.day().into();
            assert_eq!(civil_from_days(days.into()), (year, month, day));
            assert_eq!(days_from_civil(year, month, day), i64::from(days));
        }
    }

    #[test]
    fn timestamps_are_read_in_iso_and_sql_spellings() {
        let parse = |text: &str| parse_timestamp(text.as_bytes());
        assert_eq!(parse("1970-01-02"), Some((MICROS_PER_DAY, None)));
        assert_eq!(parse("1970-01-01 00:01"), Some((60_000_000, None)));
        assert_eq!(parse("1970-01-01T00:00:01.25Z"), Some((1_250_000, Some(0))));
        assert_eq!(parse("1970-01-01 00:00:00.123456789 -01:30"), Some((123_456, Some(-5_400_000_000))));
        for text in ["2023-02-29", "2024-13-01", "2024-01-00", "2024-01-01T24:00:00", "2024-01-01T10", "1767225600000"]
        {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
