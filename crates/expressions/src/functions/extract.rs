//! EXTRACT, and its short forms such as YEAR.

use chrono::{DateTime, Datelike, NaiveDateTime, Timelike};
use pipeline_core::ColumnType::{Int64, Time};
use pipeline_options::did_you_mean;

use super::arguments::as_date_or_timestamp;
use crate::error::SqlError;
use crate::eval::failure::OVERFLOW;
use crate::eval::kernel::per_row;
use crate::eval::term::{Term, TermResult};
use crate::time::Zone;

type Read = fn(NaiveDateTime) -> i64;

const OF_DATE: &[(&str, Read)] = &[
    ("YEAR", |time| time.year().into()),
    ("QUARTER", |time| time.quarter().into()),
    ("MONTH", |time| time.month().into()),
    ("WEEK", |time| time.iso_week().week().into()),
    ("DAY", |time| time.day().into()),
    ("DOY", |time| time.ordinal().into()),
    ("DOW", |time| time.weekday().number_from_sunday().into()),
];
const OF_TIME: &[(&str, Read)] = &[
    ("HOUR", |time| time.hour().into()),
    ("MINUTE", |time| time.minute().into()),
    ("SECOND", |time| time.second().into()),
];

pub fn extract(unit: &str, time: Term, zone: Zone) -> TermResult {
    let parts = || OF_DATE.iter().chain(OF_TIME);
    let Some(&(_, read)) = parts().find(|(name, _)| *name == unit) else {
        let fix = did_you_mean(unit, parts().map(|(name, _)| name));
        return Err(SqlError::new("unknown part of a time", fix).about(unit));
    };
    let is_time_of_day = time.is(|ty| *ty == Time) && OF_TIME.iter().any(|(name, _)| *name == unit);
    let time = if is_time_of_day { time } else { as_date_or_timestamp(time, zone)? };
    per_row(&[time], Int64, move |row, out| {
        let local = DateTime::from_timestamp_micros(row.local_time(0, zone)?.micros).ok_or(OVERFLOW)?;
        out.push_integer(read(local.naive_utc()))
    })
}
