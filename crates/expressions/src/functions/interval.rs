//! Functions that add units to times, round times to them, and count them between two times.

use pipeline_core::ColumnType::{Date, Int32, Timestamp, TimestampTz};
use pipeline_core::calendar::{MICROS_PER_DAY, MICROS_PER_SECOND, civil_from_days, days_from_civil};
use pipeline_options::{Warning, did_you_mean};

use super::arguments::{as_bigint, as_date_or_timestamp};
use super::context::Context;
use crate::error::SqlError;
use crate::eval::cast::cast;
use crate::eval::failure::OVERFLOW;
use crate::eval::kernel::per_row;
use crate::eval::term::{Term, TermResult};
use crate::time::Zone;
use crate::time::local::{in_range, push_local_time};

/// Days and months follow the wall clock, so a day has 23 or 25 hours when the clocks change.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Unit {
    ElapsedMicros(i64),
    Days(i64),
    Months(i64),
}

const UNITS: &[(&str, Unit)] = &[
    ("SECOND", Unit::ElapsedMicros(MICROS_PER_SECOND)),
    ("MINUTE", Unit::ElapsedMicros(60 * MICROS_PER_SECOND)),
    ("HOUR", Unit::ElapsedMicros(3600 * MICROS_PER_SECOND)),
    ("DAY", Unit::Days(1)),
    ("WEEK", Unit::Days(7)),
    ("MONTH", Unit::Months(1)),
    ("QUARTER", Unit::Months(3)),
    ("YEAR", Unit::Months(12)),
];

fn unit_argument(term: &Term) -> Result<Unit, SqlError> {
    parse_unit(term.constant_text().unwrap_or_default())
}

fn parse_unit(written: &str) -> Result<Unit, SqlError> {
    if let Some((_, unit)) = UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(written)) {
        return Ok(*unit);
    }
    let fix = did_you_mean(written, UNITS.iter().map(|(name, _)| name));
    Err(SqlError::new("unknown unit of time", fix).about(written))
}

pub fn timestamp_add(context: &mut Context, terms: Vec<Term>) -> TermResult {
    let zone = context.zone;
    let unit = unit_argument(&terms[0])?;
    let time = as_date_or_timestamp(terms[2].clone(), zone)?;
    let count = as_bigint(terms[1].clone())?;
    let ty = match (&time.ty, unit) {
        (Some(Date), Unit::ElapsedMicros(_)) | (None, _) => Timestamp,
        (Some(ty), _) => ty.clone(),
    };

    per_row(&[count, time], ty.clone(), move |row, out| {
        let count = row.integer(0);
        let time = row.local_time(1, zone)?;
        let shift =
            |start: i64, step: i64| count.checked_mul(step).and_then(|by| by.checked_add(start)).ok_or(OVERFLOW);
        match unit {
            Unit::ElapsedMicros(micros) => out.push_integer(in_range(shift(time.instant(), micros)?)?),
            Unit::Days(days) => push_local_time(shift(time.micros, days * MICROS_PER_DAY)?, &ty, zone, out),
            Unit::Months(months) => {
                let shifted = count.checked_mul(months).and_then(|months| add_months(time.micros, months));
                push_local_time(shifted.ok_or(OVERFLOW)?, &ty, zone, out)
            }
        }
    })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Down,
    Up,
}

/// Builds `FLOOR(time TO unit)` or `CEIL(time TO unit)`. A week starts on Monday.
pub fn round(time: Term, unit: &str, rounding: Rounding, zone: Zone) -> TermResult {
    const A_MONDAY: i64 = 4;

    let unit = parse_unit(unit)?;
    if time.ty.is_none() {
        return Ok(time);
    }
    let time = as_date_or_timestamp(time, zone)?;
    let ty = time.ty.clone().unwrap_or(Timestamp);
    per_row(&[time], ty.clone(), move |row, out| {
        let time = row.local_time(0, zone)?;
        let choose = |start: i64, next: i64| if rounding == Rounding::Up && start < time.micros { next } else { start };
        let local = match unit {
            Unit::ElapsedMicros(micros) => {
                let start = time.micros - time.micros.rem_euclid(micros);
                let local = choose(start, start + micros);
                // An hour that the clocks repeat is told from its twin only by the offset.
                if ty == TimestampTz {
                    return out.push_integer(in_range(local - time.offset)?);
                }
                local
            }
            Unit::Days(days) => {
                let day = time.micros.div_euclid(MICROS_PER_DAY);
                let start = day - (day - A_MONDAY).rem_euclid(days);
                choose(start * MICROS_PER_DAY, (start + days) * MICROS_PER_DAY)
            }
            Unit::Months(months) => {
                let start = MonthAndOffset::of(time.micros).month / months * months;
                choose(first_day(start) * MICROS_PER_DAY, first_day(start + months) * MICROS_PER_DAY)
            }
        };
        push_local_time(local, &ty, zone, out)
    })
}

pub fn date_add(context: &mut Context, terms: Vec<Term>) -> TermResult {
    let fix = "CAST it AS STRING for the same, or use TIMESTAMPADD";
    context.warn(Warning::FlinkFunction, "this is a DATE, and in Flink CDC a STRING", fix);

    let time = as_date_or_timestamp(terms[0].clone(), context.zone)?;
    let date = cast(time, &Date, context.zone)?;
    timestamp_add(context, vec![Term::text("DAY"), terms[1].clone(), date])
}

/// Counts the whole units from the first time to the second.
pub fn timestamp_diff(context: &mut Context, terms: Vec<Term>) -> TermResult {
    let zone = context.zone;
    let unit = unit_argument(&terms[0])?;
    if matches!(unit, Unit::Months(_)) {
        let message = "this counts whole months or years, and Flink CDC ignores the day";
        context.warn(Warning::FlinkFunction, message, "check that whole ones are what you want");
    }

    let from = as_date_or_timestamp(terms[1].clone(), zone)?;
    let to = as_date_or_timestamp(terms[2].clone(), zone)?;
    let has_instant = from.ty == Some(TimestampTz) || to.ty == Some(TimestampTz);
    let ty = if has_instant { TimestampTz } else { Timestamp };
    per_row(&[cast(from, &ty, zone)?, cast(to, &ty, zone)?], Int32, move |row, out| {
        let from = row.local_time(0, zone)?;
        let to = row.local_time(1, zone)?;
        out.push_integer(match unit {
            Unit::ElapsedMicros(micros) => (to.instant() - from.instant()) / micros,
            Unit::Days(days) => (to.micros - from.micros) / (days * MICROS_PER_DAY),
            Unit::Months(months) => whole_months_between(from.micros, to.micros) / months,
        })
    })
}

/// A local time, split at the start of its month.
struct MonthAndOffset {
    /// Months count from the start of the year 0.
    month: i64,
    micros_into_month: i64,
}

impl MonthAndOffset {
    fn of(local: i64) -> Self {
        let (year, month, _) = civil_from_days(local.div_euclid(MICROS_PER_DAY));
        let start = days_from_civil(year, month, 1) * MICROS_PER_DAY;
        Self { month: year * 12 + month - 1, micros_into_month: local - start }
    }
}

fn first_day(month: i64) -> i64 {
    days_from_civil(month / 12, month % 12 + 1, 1)
}

/// A day that the new month lacks becomes that month's last day.
fn add_months(local: i64, count: i64) -> Option<i64> {
    const MONTHS_UP_TO_YEAR_10000: i64 = 10_001 * 12;

    let start = MonthAndOffset::of(local);
    let month = start.month.checked_add(count).filter(|month| (0..MONTHS_UP_TO_YEAR_10000).contains(month))?;
    let last_day = first_day(month + 1) - 1;
    let day = (first_day(month) + start.micros_into_month / MICROS_PER_DAY).min(last_day);
    Some(day * MICROS_PER_DAY + start.micros_into_month % MICROS_PER_DAY)
}

fn whole_months_between(from: i64, to: i64) -> i64 {
    let from = MonthAndOffset::of(from);
    let to = MonthAndOffset::of(to);
    let months = to.month - from.month;
    let last_is_partial = (to.micros_into_month - from.micros_into_month).signum() == -months.signum();
    if last_is_partial { months - months.signum() } else { months }
}
