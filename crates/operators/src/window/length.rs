//! The lengths of windows, which may also be weeks and months.

use pipeline_api::calendar::{MICROS_PER_DAY, civil_from_days, days_from_civil};
use pipeline_api::{KeyKind, Options};

use crate::time::parse_length;

/// On the scale of [`to_even_months`], every month is this long.
const MONTH: i64 = 31 * MICROS_PER_DAY;
const MAX_COUNT: i64 = 1200;

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Plain,
    Weeks,
    Months,
}

#[derive(Clone, Copy)]
pub struct Length {
    pub micros: i64,
    pub unit: Unit,
}

impl Unit {
    /// A time at which a window of this unit starts. Weeks start on Monday, and 1970 did on a Thursday.
    pub fn origin(self) -> i64 {
        if self == Self::Weeks { 4 * MICROS_PER_DAY } else { 0 }
    }
}

impl Length {
    pub fn read(options: &mut Options, key: &'static str) -> Option<Self> {
        options.parsed(key, KeyKind::Text, |text| {
            let plain = || parse_length(text, 1000).map(|micros| Self { micros, unit: Unit::Plain });
            Self::parse_calendar(text).map_or_else(plain, Ok).map_err(|fix| format!("{fix}; or 1w, or 1 month"))
        })
    }

    fn parse_calendar(text: &str) -> Option<Self> {
        let text = text.trim().to_lowercase();
        let (count, unit) = text.split_at(text.find(|character: char| !character.is_ascii_digit())?);
        let count = count.parse().ok().filter(|count| (1..=MAX_COUNT).contains(count))?;
        let (micros, unit) = match unit.trim_start().trim_end_matches('s') {
            "w" | "week" => (7 * MICROS_PER_DAY, Unit::Weeks),
            "mo" | "month" => (MONTH, Unit::Months),
            _ => return None,
        };
        Some(Self { micros: count * micros, unit })
    }
}

pub fn read_offset(options: &mut Options) -> Option<i64> {
    options.parsed("offset", KeyKind::Text, |text| match text.trim().strip_prefix('-') {
        Some(length) => parse_length(length, 0).map(|micros| -micros),
        None => parse_length(text, 0),
    })
}

/// Maps a time to a scale that starts with the year 0, and on which each month has 31 days. Windows of months then have
/// a fixed length there.
pub fn to_even_months(time: i64) -> i64 {
    let (year, month, day) = civil_from_days(time.div_euclid(MICROS_PER_DAY));
    (year * 12 + month - 1) * MONTH + (day - 1) * MICROS_PER_DAY + time.rem_euclid(MICROS_PER_DAY)
}

/// The reverse. A day that its month lacks becomes the start of the next month.
pub fn from_even_months(time: i64) -> i64 {
    let start_of = |month: i64| days_from_civil(month.div_euclid(12), month.rem_euclid(12) + 1, 1) * MICROS_PER_DAY;
    let month = time.div_euclid(MONTH);
    (start_of(month) + time.rem_euclid(MONTH)).min(start_of(month + 1))
}
