use std::fmt;

use chrono::{DateTime, Offset, TimeZone};
use chrono_tz::Tz;
use pipeline_core::calendar::{self, MICROS_PER_DAY, MICROS_PER_SECOND};

/// A time zone. Instants and clock readings are both microseconds since 1970.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Zone {
    Named(Tz),
    /// Microseconds ahead of UTC.
    Fixed(i64),
}

impl Zone {
    pub const UTC: Self = Self::Fixed(0);
    pub const SPELLING: &str = "write a zone such as UTC, Europe/Rome or GMT+02:00";

    pub fn parse(text: &str) -> Option<Self> {
        let upper = text.trim().to_uppercase();
        let offset = ["GMT", "UTC"].iter().find_map(|prefix| upper.strip_prefix(prefix)).unwrap_or(&upper);
        let fixed = match offset.as_bytes() {
            [] => (!upper.is_empty()).then_some(0),
            [sign, hour] => calendar::parse_offset(&[*sign, b'0', *hour]),
            offset => calendar::parse_offset(offset),
        };
        let named = || chrono_tz::TZ_VARIANTS.iter().find(|zone| zone.name().eq_ignore_ascii_case(&upper));
        fixed.map(Self::Fixed).or_else(|| named().copied().map(Self::Named))
    }

    /// That of `TZ` or of the machine, and UTC where there is none.
    pub fn system() -> Self {
        let name = std::env::var("TZ").ok().or_else(|| iana_time_zone::get_timezone().ok());
        name.and_then(|name| Self::parse(&name.replace("Etc/UTC", "UTC"))).unwrap_or(Self::UTC)
    }

    pub fn offset_at(self, instant: i64) -> i64 {
        match self {
            Self::Fixed(offset) => offset,
            Self::Named(zone) => DateTime::from_timestamp_micros(instant).map_or(0, |time| {
                i64::from(zone.offset_from_utc_datetime(&time.naive_utc()).fix().local_minus_utc()) * MICROS_PER_SECOND
            }),
        }
    }

    pub fn reading_at(self, instant: i64) -> i64 {
        instant.saturating_add(self.offset_at(instant))
    }

    /// As in Java, a reading that comes twice is the first, and one that is skipped moves on by the gap.
    pub fn instant_of(self, reading: i64) -> i64 {
        let [before, after] =
            [-MICROS_PER_DAY, MICROS_PER_DAY].map(|away| self.offset_at(reading.saturating_add(away)));
        let fits = |offset: &i64| self.offset_at(reading.saturating_sub(*offset)) == *offset;
        reading.saturating_sub([before, after].into_iter().find(fits).unwrap_or(before))
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Named(zone) => f.write_str(zone.name()),
            Self::Fixed(0) => f.write_str("UTC"),
            Self::Fixed(offset) => {
                let sign = if offset < 0 { '-' } else { '+' };
                let minutes = offset.abs() / MICROS_PER_SECOND / 60;
                write!(f, "GMT{sign}{:02}:{:02}", minutes / 60, minutes % 60)
            }
        }
    }
}
