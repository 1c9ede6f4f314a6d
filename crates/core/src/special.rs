//! Legal source values that Arrow's types lack: NaN, infinity, and dates that are in no calendar.
//!
//! A batch holds each of them as a number that no ordinary value has. Only this module knows those numbers. Everything
//! else reads a cell with `from_cell` and writes one with `to_cell`. Window state stores the numbers, so they never change.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ListArray, StringArray};

use crate::calendar::MICROS_PER_DAY;

const DECIMAL_NAN: i128 = i128::MAX;
const DATE_INFINITY: i32 = i32::MAX;
const TIMESTAMP_INFINITY: i64 = i64::MAX;
/// Timestamps that 64 bits cannot hold, in PostgreSQL's last 30 years, are numbered from here on.
const FIRST_FAR_TIMESTAMP: i64 = -9_000_000_000_000_000_000;
const FAR_TIMESTAMPS: i64 = 1_000_000_000_000_000;
/// This day is further back than any database's dates, and still within a timestamp's range.
const FIRST_INVALID_DAY: i64 = -100_000_000;

/// A value of a decimal column.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DecimalValue {
    /// The digits without their point.
    Unscaled(i128),
    NaN,
}

impl DecimalValue {
    #[inline]
    pub fn from_cell(cell: i128) -> Self {
        if cell == DECIMAL_NAN { Self::NaN } else { Self::Unscaled(cell) }
    }

    #[inline]
    pub fn to_cell(self) -> i128 {
        match self {
            Self::Unscaled(unscaled) => unscaled,
            Self::NaN => DECIMAL_NAN,
        }
    }

    #[inline]
    pub fn is_nan(self) -> bool {
        self == Self::NaN
    }
}

/// A date that is in no calendar, such as MySQL's 0000-00-00 or 2023-00-09. Its year is below 10,000.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct InvalidDate {
    pub year: i64,
    pub month: i64,
    pub day: i64,
}

impl InvalidDate {
    /// MySQL's way to say that there is no date.
    pub const ZERO: Self = Self { year: 0, month: 0, day: 0 };

    #[inline]
    fn from_days(days: i64) -> Option<Self> {
        let packed = days - FIRST_INVALID_DAY;
        (0..10_000 << 9).contains(&packed).then_some(Self {
            year: packed >> 9,
            month: packed >> 5 & 15,
            day: packed & 31,
        })
    }

    fn to_days(self) -> i64 {
        FIRST_INVALID_DAY + (self.year << 9 | self.month << 5 | self.day)
    }
}

/// A value of a date column.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DateValue {
    /// Days since 1970.
    Days(i32),
    Infinity,
    NegativeInfinity,
    Invalid(InvalidDate),
}

impl DateValue {
    #[inline]
    pub fn from_cell(cell: i32) -> Self {
        if cell == DATE_INFINITY {
            Self::Infinity
        } else if cell == -DATE_INFINITY {
            Self::NegativeInfinity
        } else {
            InvalidDate::from_days(cell.into()).map_or(Self::Days(cell), Self::Invalid)
        }
    }

    #[inline]
    pub fn to_cell(self) -> i32 {
        match self {
            Self::Days(days) => days,
            Self::Infinity => DATE_INFINITY,
            Self::NegativeInfinity => -DATE_INFINITY,
            Self::Invalid(date) => date.to_days() as i32,
        }
    }

    #[inline]
    pub fn is_invalid(self) -> bool {
        matches!(self, Self::Invalid(_))
    }
}

/// A value of a timestamp column, with or without a time zone.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TimestampValue {
    /// Microseconds since 1970.
    Micros(i64),
    /// A time too far ahead for [`Self::Micros`]. It counts on from where that ends.
    Far {
        excess: i64,
    },
    Infinity,
    NegativeInfinity,
    Invalid {
        date: InvalidDate,
        micros_of_day: i64,
    },
}

impl TimestampValue {
    /// Returns `None` for a time that is outside every database's range.
    #[inline]
    pub fn from_micros(micros: i128) -> Option<Self> {
        match micros - i128::from(TIMESTAMP_INFINITY) {
            excess @ 0.. => (excess < FAR_TIMESTAMPS.into()).then_some(Self::Far { excess: excess as i64 }),
            _ => micros.try_into().ok().map(Self::Micros),
        }
    }

    #[inline]
    pub fn from_cell(cell: i64) -> Self {
        if cell == TIMESTAMP_INFINITY {
            Self::Infinity
        } else if cell == -TIMESTAMP_INFINITY {
            Self::NegativeInfinity
        } else if (FIRST_FAR_TIMESTAMP..FIRST_FAR_TIMESTAMP + FAR_TIMESTAMPS).contains(&cell) {
            Self::Far { excess: cell - FIRST_FAR_TIMESTAMP }
        } else if let Some(date) = InvalidDate::from_days(cell.div_euclid(MICROS_PER_DAY)) {
            Self::Invalid { date, micros_of_day: cell.rem_euclid(MICROS_PER_DAY) }
        } else {
            Self::Micros(cell)
        }
    }

    #[inline]
    pub fn to_cell(self) -> i64 {
        match self {
            Self::Micros(micros) => micros,
            Self::Far { excess } => FIRST_FAR_TIMESTAMP + excess,
            Self::Infinity => TIMESTAMP_INFINITY,
            Self::NegativeInfinity => -TIMESTAMP_INFINITY,
            Self::Invalid { date, micros_of_day } => date.to_days() * MICROS_PER_DAY + micros_of_day,
        }
    }

    /// The microseconds since 1970 of a [`Self::Far`] time.
    pub fn far_micros(excess: i64) -> i128 {
        i128::from(TIMESTAMP_INFINITY) + i128::from(excess)
    }

    #[inline]
    pub fn is_invalid(self) -> bool {
        matches!(self, Self::Invalid { .. })
    }
}

/// An array column's lists, and the server's text for each value that is not a list, such as one with two dimensions.
pub fn array_parts(array: &dyn Array) -> (&ListArray, &StringArray) {
    (array.as_struct().column(0).as_list(), array.as_struct().column(1).as_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn special_values_keep_the_numbers_that_released_state_holds() {
        let zero_date = InvalidDate { year: 0, month: 0, day: 0 };
        let timestamps = [
            (TimestampValue::Micros(-1), -1),
            (TimestampValue::Infinity, i64::MAX),
            (TimestampValue::NegativeInfinity, -i64::MAX),
            (TimestampValue::Far { excess: 5 }, -8_999_999_999_999_999_995),
            (TimestampValue::Invalid { date: zero_date, micros_of_day: 7 }, -8_639_999_999_999_999_993),
        ];
        for (value, cell) in timestamps {
            assert_eq!((value.to_cell(), TimestampValue::from_cell(cell)), (cell, value));
        }
        let dates = [(DateValue::NegativeInfinity, -i32::MAX), (DateValue::Invalid(zero_date), -100_000_000)];
        for (value, cell) in dates {
            assert_eq!((value.to_cell(), DateValue::from_cell(cell)), (cell, value));
        }
        assert_eq!(DecimalValue::from_cell(i128::MAX), DecimalValue::NaN);
    }
}
