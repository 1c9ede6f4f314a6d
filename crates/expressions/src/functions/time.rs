//! Functions that read the clock, and that convert between times, text and numbers.

use pipeline_core::ColumnType::{self, Date, Decimal, Int64, Text, Time, Timestamp, TimestampTz};
use pipeline_core::calendar::MICROS_PER_SECOND;
use pipeline_options::Warning;

use super::arguments::{as_date_or_timestamp, constant_integer, expect_texts};
use super::context::Context;
use crate::error::SqlError;
use crate::eval::cast::cast;
use crate::eval::failure::OVERFLOW;
use crate::eval::kernel::{ParsedArgument, per_row};
use crate::eval::term::{Term, TermResult};
use crate::time::Zone;
use crate::time::local::{in_range, push_local_time};
use crate::time::pattern::Pattern;

// These patterns apply where a call gives none.
const FORMAT_PATTERN: &str = "yyyy-MM-dd HH:mm:ss";
const DATE_PATTERN: &str = "yyyy-MM-dd";
const TIMESTAMP_PATTERN: &str = "yyyy-MM-dd HH:mm:ss[.S]";

/// Parses the second argument as a pattern.
fn pattern_argument(terms: &[Term]) -> Result<ParsedArgument<Pattern>, SqlError> {
    let fix = "write a Java pattern such as 'yyyy-MM-dd HH:mm:ss', with other letters in ''quotes''";
    ParsedArgument::new(terms, 1, Pattern::parse, fix)
}

/// Parses the third argument as a zone.
fn zone_argument(terms: &[Term]) -> Result<ParsedArgument<Zone>, SqlError> {
    ParsedArgument::new(terms, 2, |text| Zone::parse(text).ok_or("there is no such time zone"), Zone::FORMAT_HINT)
}

/// Reads the clock as a value of `ty`.
pub fn now(context: &mut Context, ty: ColumnType) -> TermResult {
    context.is_volatile = true;
    let clock = context.clock.clone();
    let instant = per_row(&[], TimestampTz, move |_, out| out.push_integer(clock.instant()))?;
    cast(instant, &ty, context.zone)
}

pub fn date_format(context: &mut Context, mut terms: Vec<Term>) -> TermResult {
    terms.push(Term::text(&context.zone.to_string()));
    date_format_tz(context, terms)
}

pub fn date_format_tz(context: &mut Context, mut terms: Vec<Term>) -> TermResult {
    if terms.len() == 2 {
        terms.insert(1, Term::text(FORMAT_PATTERN));
    }
    let time = terms.remove(0);
    let time = if time.is(|ty| *ty == Time) { time } else { as_date_or_timestamp(time, context.zone)? };
    let terms = [vec![time], expect_texts(terms)?].concat();

    let pattern = pattern_argument(&terms)?;
    let zone = zone_argument(&terms)?;
    per_row(&terms, Text, move |row, out| {
        let time = zone.with(row, |zone| row.local_time(0, *zone))?;
        pattern.with(row, |pattern| pattern.format(time, out.buffer()?))
    })
}

pub fn from_unixtime(context: &mut Context, mut terms: Vec<Term>) -> TermResult {
    terms.resize(2, Term::text(FORMAT_PATTERN));
    terms[0] = from_epoch(terms[0].clone(), 0)?;
    date_format(context, terms)
}

/// Parses text as a value of `ty`. The terms are the text, an optional pattern, and an optional zone.
fn parse_time(context: &Context, mut terms: Vec<Term>, default_pattern: &str, ty: ColumnType) -> TermResult {
    if terms.len() < 2 {
        terms.push(Term::text(default_pattern));
    }
    if terms.len() < 3 {
        terms.push(Term::text(&context.zone.to_string()));
    }
    let terms = expect_texts(terms)?;

    let pattern = pattern_argument(&terms)?;
    let zone = zone_argument(&terms)?;
    per_row(&terms, ty.clone(), move |row, out| {
        let parsed = pattern.with(row, |pattern| pattern.read(row.text(0).trim()))?;
        match parsed.zone {
            Some(own_zone) if ty == TimestampTz => push_local_time(parsed.local, &ty, own_zone, out),
            _ => zone.with(row, |zone| push_local_time(parsed.local, &ty, *zone, out)),
        }
    })
}

pub fn to_date(context: &mut Context, terms: Vec<Term>) -> TermResult {
    if terms[0].ty == Some(TimestampTz) && context.zone != Zone::UTC {
        let message = "this is the date in `local-time-zone`, and in Flink CDC that in UTC";
        context.warn(Warning::FlinkFunction, message, "write CAST(time AS DATE) for the local date");
    }
    match &terms[..] {
        // The text may go on with a time, which a cast accepts and the pattern does not.
        [only] if only.constant_text().is_none_or(|text| text.len() >= DATE_PATTERN.len()) => {
            cast(as_date_or_timestamp(only.clone(), context.zone)?, &Date, context.zone)
        }
        _ => parse_time(context, terms, DATE_PATTERN, Date),
    }
}

pub fn to_timestamp(context: &mut Context, terms: Vec<Term>) -> TermResult {
    parse_time(context, terms, TIMESTAMP_PATTERN, Timestamp)
}

pub fn to_timestamp_ltz(context: &mut Context, terms: Vec<Term>) -> TermResult {
    let has_zone = terms.len() == 3;
    if !has_zone && terms.iter().any(|term| term.is(ColumnType::is_number)) {
        let precision = terms.get(1).cloned().map_or(Ok(3), constant_integer)?;
        return from_epoch(terms[0].clone(), precision);
    }

    if !has_zone && terms[0].ty.is_some() && context.zone != Zone::UTC {
        let message = "this reads the text in `local-time-zone`, and Flink CDC in UTC";
        context.warn(Warning::FlinkFunction, message, "give the zone as the third argument");
    }
    parse_time(context, terms, TIMESTAMP_PATTERN, TimestampTz)
}

/// Makes an instant of a count since 1970. A precision of 0 means seconds, 3 milliseconds and 6 microseconds.
fn from_epoch(number: Term, precision: i64) -> TermResult {
    if number.is(|ty| !ty.is_number()) {
        return Err(number.wrong_type("a number"));
    }
    if !(0..=6).contains(&precision) {
        let fix = "write 0 for seconds, 3 for milliseconds or 6 for microseconds";
        return Err(SqlError::new("the precision is out of range:", fix));
    }

    // At this scale, the digits of the decimal are the microseconds.
    let scale = 6 - precision as u8;
    let decimal = cast(number, &Decimal { precision: 38, scale }, Zone::UTC)?;
    per_row(&[decimal], TimestampTz, |row, out| {
        let instant = i64::try_from(row.unscaled(0)).map_err(|_| OVERFLOW)?;
        out.push_integer(in_range(instant)?)
    })
}

pub fn unix_timestamp(context: &mut Context, terms: Vec<Term>) -> TermResult {
    let instant = match &terms[..] {
        [] => now(context, TimestampTz)?,
        [time] if time.is(|ty| matches!(ty, Date | Timestamp | TimestampTz)) => {
            cast(time.clone(), &TimestampTz, context.zone)?
        }
        _ => parse_time(context, terms, TIMESTAMP_PATTERN, TimestampTz)?,
    };
    per_row(&[instant], Int64, |row, out| out.push_integer(in_range(row.integer(0))?.div_euclid(MICROS_PER_SECOND)))
}
