//! Time zones, and conversion between instants and local times.

use std::fmt;

use chrono::{DateTime, Offset, TimeZone};
use chrono_tz::Tz;
use pipeline_core::calendar::{self, MICROS_PER_DAY, MICROS_PER_SECOND};

/// A time zone. Its `Display` is part of stored digests, so that text must never change.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Zone {
    Named(Tz),
    /// A zone that is always this many microseconds ahead of UTC.
    Fixed(i64),
}

impl Zone {
    pub const UTC: Self = Self::Fixed(0);
    /// The fix for a zone that does not parse.
    pub const FORMAT_HINT: &str = "write a zone such as UTC, Europe/Rome or GMT+02:00";

    /// Reads an offset such as `GMT+2` or `-05:00`, or a name such as `Europe/Rome`, in any letter case.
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

    /// Returns the zone that `TZ` names, or else the machine's, or else UTC.
    pub fn system() -> Self {
        let name = std::env::var("TZ").ok().or_else(|| iana_time_zone::get_timezone().ok());
        name.and_then(|name| Self::parse(&name.replace("Etc/UTC", "UTC"))).unwrap_or(Self::UTC)
    }

    /// Returns how many microseconds the zone is ahead of UTC at `instant`.
    pub fn offset_at(self, instant: i64) -> i64 {
        match self {
            Self::Fixed(offset) => offset,
            Self::Named(zone) => {
                let Some(time) = DateTime::from_timestamp_micros(instant) else { return 0 };
                let seconds = zone.offset_from_utc_datetime(&time.naive_utc()).fix().local_minus_utc();
                i64::from(seconds) * MICROS_PER_SECOND
            }
        }
    }

    pub fn local_time_at(self, instant: i64) -> i64 {
        instant.saturating_add(self.offset_at(instant))
    }

    /// Returns the instant of a local time. As in Java, a local time that occurs twice means the earlier instant, and
    /// one that the clocks skip moves forward by the length of the gap.
    pub fn instant_of(self, local: i64) -> i64 {
        let offset_before = self.offset_at(local.saturating_sub(MICROS_PER_DAY));
        let offset_after = self.offset_at(local.saturating_add(MICROS_PER_DAY));
        let applies = |offset: i64| self.offset_at(local.saturating_sub(offset)) == offset;
        let offset = if !applies(offset_before) && applies(offset_after) { offset_after } else { offset_before };
        local.saturating_sub(offset)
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
