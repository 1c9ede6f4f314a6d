//! Dates and times. A *reading* is what a clock shows, as microseconds since it showed the start of 1970.

use std::ops::Range;

use arrow_schema::DataType;
use pipeline_core::ColumnType::{self, Date, Decimal, Int32, Int64, Text, Time, Timestamp, TimestampTz};
use pipeline_core::Values;
use pipeline_core::calendar::{MICROS_PER_DAY, MICROS_PER_SECOND, civil_from_days, days_from_civil};
use pipeline_options::{Warning, did_you_mean};

use super::{constant_integer, texts, whole};
use crate::bind::Binder;
use crate::cast::cast;
use crate::kernel::{Cause, OVERFLOW, Parsed, Row, per_row};
use crate::pattern::Pattern;
use crate::term::{Bound, Term};
use crate::{SqlError, Zone};

const SECONDS: &str = "yyyy-MM-dd HH:mm:ss";
/// Years 1 to 9999. Infinities and MySQL's zero dates lie outside.
const READINGS: Range<i64> = -62_135_596_800 * MICROS_PER_SECOND..253_402_300_800 * MICROS_PER_SECOND;

#[derive(Debug, Clone, Copy)]
pub struct Moment {
    pub reading: i64,
    /// Of an instant.
    pub zone: Option<(Zone, i64)>,
}

fn in_range(reading: i64) -> Result<i64, Cause> {
    if READINGS.contains(&reading) { Ok(reading) } else { Err("the date is not within the years 1 to 9999") }
}

impl Moment {
    /// Of a date, a time or a timestamp. An instant is read in `zone`.
    pub fn of(row: Row, argument: usize, zone: Zone) -> Result<Self, Cause> {
        let plain = |reading| in_range(reading).map(|reading| Self { reading, zone: None });
        match (row.cell(argument).0.data_type(), row.integer(argument)) {
            (DataType::Date32, days) => plain(days.saturating_mul(MICROS_PER_DAY)),
            (DataType::Timestamp(_, Some(_)), instant) => Self::at(instant, zone),
            (DataType::Time64(_), time) if !(0..MICROS_PER_DAY).contains(&time) => Err("the time is not within a day"),
            (_, reading) => plain(reading),
        }
    }

    fn at(instant: i64, zone: Zone) -> Result<Self, Cause> {
        let offset = zone.offset_at(instant);
        Ok(Self { reading: in_range(instant.saturating_add(offset))?, zone: Some((zone, offset)) })
    }

    fn instant(self) -> i64 {
        self.reading - self.zone.map_or(0, |(_, offset)| offset)
    }
}

/// Writes a reading as a date, a time or a timestamp.
pub fn push_reading(reading: i64, ty: &ColumnType, zone: Zone, out: &mut Values) -> Result<(), Cause> {
    let reading = in_range(reading)?;
    out.push_integer(match ty {
        Date => reading.div_euclid(MICROS_PER_DAY),
        Time => reading.rem_euclid(MICROS_PER_DAY),
        TimestampTz => zone.instant_of(reading),
        _ => reading,
    })
}

/// A date or a timestamp, or text that spells one.
fn temporal(term: Term, zone: Zone) -> Bound {
    match term.ty {
        Some(Date | Timestamp | TimestampTz) => Ok(term),
        Some(Text) | None => cast(term, &Timestamp, zone),
        Some(_) => Err(term.wrong_type("a date or a timestamp")),
    }
}

fn pattern(terms: &[Term], argument: usize) -> Result<Parsed<Pattern>, SqlError> {
    Parsed::new(
        terms,
        argument,
        Pattern::parse,
        "write a Java pattern such as 'yyyy-MM-dd HH:mm:ss', with other letters in ''quotes''",
    )
}

fn zone_argument(terms: &[Term], argument: usize) -> Result<Parsed<Zone>, SqlError> {
    Parsed::new(terms, argument, |text| Zone::parse(text).ok_or("there is no such time zone"), Zone::SPELLING)
}

pub fn now(binder: &mut Binder, ty: ColumnType) -> Bound {
    binder.is_volatile = true;
    let clock = binder.scope.clock.clone();
    cast(per_row(&[], TimestampTz, move |_, out| out.push_integer(clock.read()))?, &ty, binder.scope.zone)
}

pub fn date_format(binder: &mut Binder, mut terms: Vec<Term>) -> Bound {
    terms.push(Term::text(&binder.scope.zone.to_string()));
    date_format_tz(binder, terms)
}

pub fn date_format_tz(binder: &mut Binder, mut terms: Vec<Term>) -> Bound {
    if terms.len() == 2 {
        terms.insert(1, Term::text(SECONDS));
    }
    let time = terms.remove(0);
    let time = if time.is(|ty| *ty == Time) { time } else { temporal(time, binder.scope.zone)? };
    let terms = [vec![time], texts(terms)?].concat();
    let pattern = pattern(&terms, 1)?;
    let zone = zone_argument(&terms, 2)?;
    per_row(&terms, Text, move |row, out| {
        let moment = zone.with(row, |zone| Moment::of(row, 0, *zone))?;
        pattern.with(row, |pattern| pattern.format(moment, out.buffer()?))
    })
}

pub fn from_unixtime(binder: &mut Binder, mut terms: Vec<Term>) -> Bound {
    terms.resize(2, Term::text(SECONDS));
    terms[0] = from_epoch(terms[0].clone(), 0)?;
    date_format(binder, terms)
}

/// Takes text, a pattern and a zone.
fn parse(terms: Vec<Term>, ty: ColumnType) -> Bound {
    let terms = texts(terms)?;
    let pattern = pattern(&terms, 1)?;
    let zone = zone_argument(&terms, 2)?;
    per_row(&terms, ty.clone(), move |row, out| {
        match pattern.with(row, |pattern| pattern.read(row.text(0).trim()))? {
            (reading, Some(own)) if ty == TimestampTz => push_reading(reading, &ty, own, out),
            (reading, _) => zone.with(row, |zone| push_reading(reading, &ty, *zone, out)),
        }
    })
}

fn parse_locally(binder: &Binder, mut terms: Vec<Term>, default: &str, ty: ColumnType) -> Bound {
    terms.resize(terms.len().max(2), Term::text(default));
    terms.resize(3, Term::text(&binder.scope.zone.to_string()));
    parse(terms, ty)
}

pub fn to_date(binder: &mut Binder, terms: Vec<Term>) -> Bound {
    match &terms[..] {
        // Text may go on with a time.
        [only] if only.constant_text().is_none_or(|text| text.len() >= 10) => {
            cast(temporal(only.clone(), binder.scope.zone)?, &Date, binder.scope.zone)
        }
        _ => parse_locally(binder, terms, "yyyy-MM-dd", Date),
    }
}

pub fn to_timestamp(binder: &mut Binder, terms: Vec<Term>) -> Bound {
    parse_locally(binder, terms, "yyyy-MM-dd HH:mm:ss[.S]", Timestamp)
}

pub fn to_timestamp_ltz(binder: &mut Binder, terms: Vec<Term>) -> Bound {
    let is_epoch = terms.len() < 3 && terms.iter().any(|term| term.is(ColumnType::is_number));
    if is_epoch {
        return from_epoch(terms[0].clone(), terms.get(1).cloned().map_or(Ok(3), constant_integer)?);
    }
    if terms.len() < 3 && terms[0].ty.is_some() && binder.scope.zone != Zone::UTC {
        let message = "this reads the text in `local-time-zone`, and Flink CDC in UTC";
        binder.warn(Warning::FlinkFunction, message, "give the zone as the third argument");
    }
    parse_locally(binder, terms, "yyyy-MM-dd HH:mm:ss[.S]", TimestampTz)
}

fn from_epoch(number: Term, precision: i64) -> Bound {
    if number.is(|ty| !ty.is_number()) {
        return Err(number.wrong_type("a number"));
    }
    let Ok(scale @ 0..=6) = u8::try_from(6i64.saturating_sub(precision)) else {
        return Err(SqlError::new(
            "the precision is out of range:",
            "write 0 for seconds, 3 for milliseconds or 6 for microseconds",
        ));
    };
    per_row(&[cast(number, &Decimal { precision: 38, scale }, Zone::UTC)?], TimestampTz, |row, out| {
        out.push_integer(in_range(row.unscaled(0).try_into().map_err(|_| OVERFLOW)?)?)
    })
}

pub fn unix_timestamp(binder: &mut Binder, terms: Vec<Term>) -> Bound {
    let instant = match &terms[..] {
        [] => now(binder, TimestampTz),
        [time] if time.is(|ty| matches!(ty, Date | Timestamp | TimestampTz)) => {
            cast(time.clone(), &TimestampTz, binder.scope.zone)
        }
        _ => parse_locally(binder, terms, "yyyy-MM-dd HH:mm:ss[.S]", TimestampTz),
    };
    per_row(&[instant?], Int64, |row, out| out.push_integer(in_range(row.integer(0))?.div_euclid(MICROS_PER_SECOND)))
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Unit {
    /// Time that passes, in microseconds.
    Elapsed(i64),
    Days(i64),
    Months(i64),
}

fn unit(term: &Term) -> Result<Unit, SqlError> {
    const UNITS: &[(&str, Unit)] = &[
        ("SECOND", Unit::Elapsed(MICROS_PER_SECOND)),
        ("MINUTE", Unit::Elapsed(60 * MICROS_PER_SECOND)),
        ("HOUR", Unit::Elapsed(3600 * MICROS_PER_SECOND)),
        ("DAY", Unit::Days(1)),
        ("WEEK", Unit::Days(7)),
        ("MONTH", Unit::Months(1)),
        ("QUARTER", Unit::Months(3)),
        ("YEAR", Unit::Months(12)),
    ];
    let name = term.constant_text().unwrap_or_default();
    let found = UNITS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, unit)| *unit);
    found.ok_or_else(|| {
        SqlError::new("unknown unit of time", did_you_mean(name, UNITS.iter().map(|(known, _)| known))).about(name)
    })
}

/// Months since year 0, and the time since that month began.
fn month_of(reading: i64) -> (i64, i64) {
    let (year, month, _) = civil_from_days(reading.div_euclid(MICROS_PER_DAY));
    (year * 12 + month - 1, reading - days_from_civil(year, month, 1) * MICROS_PER_DAY)
}

/// A day that the month lacks becomes its last.
fn add_months(reading: i64, count: i64) -> Option<i64> {
    let (month, within) = month_of(reading);
    let month = month.checked_add(count).filter(|month| (0..120_012).contains(month))?;
    let [first, next] = [month, month + 1].map(|month| days_from_civil(month / 12, month % 12 + 1, 1));
    Some((first + within / MICROS_PER_DAY).min(next - 1) * MICROS_PER_DAY + within % MICROS_PER_DAY)
}

pub fn add(binder: &mut Binder, terms: Vec<Term>) -> Bound {
    let unit = unit(&terms[0])?;
    let zone = binder.scope.zone;
    let time = temporal(terms[2].clone(), zone)?;
    let ty = time.ty.clone().filter(|ty| *ty != Date || !matches!(unit, Unit::Elapsed(_))).unwrap_or(Timestamp);
    per_row(&[whole(terms[1].clone())?, time], ty.clone(), move |row, out| {
        let count = row.integer(0);
        let moment = Moment::of(row, 1, zone)?;
        let shifted = |start: i64, micros: i64| {
            count.checked_mul(micros).and_then(|shift| shift.checked_add(start)).ok_or(OVERFLOW)
        };
        match unit {
            Unit::Elapsed(micros) => out.push_integer(in_range(shifted(moment.instant(), micros)?)?),
            Unit::Days(days) => push_reading(shifted(moment.reading, days * MICROS_PER_DAY)?, &ty, zone, out),
            Unit::Months(months) => {
                push_reading(add_months(moment.reading, shifted(0, months)?).ok_or(OVERFLOW)?, &ty, zone, out)
            }
        }
    })
}

pub fn date_add(binder: &mut Binder, terms: Vec<Term>) -> Bound {
    binder.warn(
        Warning::FlinkFunction,
        "this is a DATE, and in Flink CDC a STRING",
        "CAST it AS STRING for the same, or use TIMESTAMPADD",
    );
    let date = cast(temporal(terms[0].clone(), binder.scope.zone)?, &Date, binder.scope.zone)?;
    add(binder, vec![Term::text("DAY"), terms[1].clone(), date])
}

/// Whole units from the first to the second.
pub fn difference(binder: &mut Binder, terms: Vec<Term>) -> Bound {
    let unit = unit(&terms[0])?;
    let zone = binder.scope.zone;
    if matches!(unit, Unit::Months(_)) {
        let message = "this counts whole months or years, and Flink CDC ignores the day";
        binder.warn(Warning::FlinkFunction, message, "check that whole ones are what you want");
    }
    let times = [temporal(terms[1].clone(), zone)?, temporal(terms[2].clone(), zone)?];
    let ty = if times.iter().any(|time| time.is(|ty| *ty == TimestampTz)) { TimestampTz } else { Timestamp };
    let [from, to] = times.map(|time| cast(time, &ty, zone));
    per_row(&[from?, to?], Int32, move |row, out| {
        let from = Moment::of(row, 0, zone)?;
        let to = Moment::of(row, 1, zone)?;
        out.push_integer(match unit {
            Unit::Elapsed(micros) => (to.instant() - from.instant()) / micros,
            Unit::Days(days) => (to.reading - from.reading) / (days * MICROS_PER_DAY),
            Unit::Months(months) => {
                let from = month_of(from.reading);
                let to = month_of(to.reading);
                let span = to.0 - from.0;
                let is_short = (to.1 - from.1).signum() == -span.signum();
                (span - i64::from(is_short) * span.signum()) / months
            }
        })
    })
}
