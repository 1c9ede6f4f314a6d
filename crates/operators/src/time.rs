//! Times and lengths of time, all in microseconds.

use std::ops::Range;

use pipeline_api::calendar::MICROS_PER_DAY;
use pipeline_api::{KeyKind, Options, parse_duration};

/// The watermark before any row. It is also the time of a row that has none.
pub const BEGINNING: i64 = i64::MIN;
/// The watermark at the end of a bounded source.
pub const END: i64 = i64::MAX - 1;
/// The years 1 to 9999. With these and the longest lengths that a file may give, no sum of times overflows.
pub const EVENT_TIMES: Range<i64> = -62_135_596_800_000_000..253_402_300_800_000_000;

const MAX_LENGTH: i64 = 36_500 * MICROS_PER_DAY;
const MILLISECOND: i64 = 1000;
const LENGTH_FIX: &str = "write a whole number and a unit, such as 30s, 10m or 1d, from 1ms to 36500d";

/// Which time an operator goes by.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TimeDomain {
    /// A row's time is in one of its columns, and the table's watermark says how far time has come.
    Event,
    /// A row's time is that of the clock when it arrives.
    Processing,
}

/// A change's place in event time.
#[derive(Debug, Clone, Copy)]
pub struct ChangeTime {
    /// That of the new row.
    pub time: i64,
    pub old_time: i64,
    /// The table's watermark before the change.
    pub watermark: i64,
}

impl ChangeTime {
    /// For a change whose rows have one time.
    pub fn new(time: i64, watermark: i64) -> Self {
        Self { time, old_time: time, watermark }
    }
}

/// A column whose value tells the event time of its row, as the bounds of a window do.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TimeMark {
    pub column: usize,
    /// How long before the end of the row's window the value is. This is `None` where a calendar decides that.
    pub lead: Option<i64>,
}

/// A batch's place in event time.
pub struct BatchTime<'a> {
    /// The column that has each row's event time. Without one, [`ChangeTime::time`] has it.
    pub column: Option<usize>,
    /// There is one for each change, if the table has an event time.
    pub changes: &'a [ChangeTime],
    pub watermark_after: i64,
    /// A row with a later time is too far ahead of the clock.
    pub horizon: i64,
}

impl<'a> BatchTime<'a> {
    /// For changes that have their times beside their rows, as an operator's results do.
    pub fn of_changes(changes: &'a [ChangeTime]) -> Self {
        Self { changes, watermark_after: changes.last().map_or(BEGINNING, |time| time.watermark), ..Self::NONE }
    }

    /// For a table that has no event time.
    pub const NONE: Self = Self { column: None, changes: &[], watermark_after: BEGINNING, horizon: i64::MAX };
}

/// Reads an option that is a length of at least a millisecond.
pub fn read_length(options: &mut Options, key: &'static str) -> Option<i64> {
    options.parsed(key, KeyKind::Duration, |text| parse_length(text, MILLISECOND))
}

pub fn read_length_or_zero(options: &mut Options, key: &'static str) -> Option<i64> {
    options.parsed(key, KeyKind::Duration, |text| parse_length(text, 0))
}

/// The error is the fix to show.
pub fn parse_length(text: &str, least: i64) -> Result<i64, String> {
    // A bare number is milliseconds in Flink's options, and nobody means that here.
    let has_unit = text.trim() == "0" || !text.trim().ends_with(|character: char| character.is_ascii_digit());
    match parse_duration(text).and_then(|duration| i64::try_from(duration.as_micros()).ok()) {
        Some(micros) if has_unit && (least..=MAX_LENGTH).contains(&micros) => Ok(micros),
        _ => Err(LENGTH_FIX.to_owned()),
    }
}
