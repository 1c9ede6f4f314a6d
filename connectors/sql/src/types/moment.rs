//! Dates, times and timestamps, as text.

use pipeline_api::calendar::{civil_from_days, days_from_civil, parse_timestamp};
use pipeline_api::text;

use super::Calendar;

const MIDNIGHT: &str = "00:00:00";

type Checked = Result<String, String>;

/// A date or a timestamp in UTC.
struct Moment<'a> {
    date: &'a str,
    clock: &'a str,
    /// It is ` BC`, or empty.
    era: &'a str,
}

pub fn date(text: &str, calendar: Calendar) -> Checked {
    with_moment(text, calendar, |moment| match clock(moment.clock, 6)?.as_str() {
        MIDNIGHT => Ok(format!("{}{}", moment.date, moment.era)),
        _ => Err("it has a time of day".to_owned()),
    })
}

pub fn timestamp(text: &str, digits: usize, calendar: Calendar) -> Checked {
    with_moment(text, calendar, |moment| Ok(format!("{} {}{}", moment.date, clock(moment.clock, digits)?, moment.era)))
}

pub fn time(text: &str, digits: usize, calendar: Calendar) -> Checked {
    let written = clock(text.strip_prefix('-').unwrap_or(text), digits)?;
    let is_in_day = !text.starts_with('-') && written.find(':') == Some(2) && written.as_str() <= "24:00:00";
    if calendar == Calendar::Postgres && !is_in_day {
        return Err("it is not a time of day".to_owned());
    }
    Ok(if text.starts_with('-') { format!("-{written}") } else { written })
}

/// How many digits follow the first point in a text, without the zeros at their end.
pub fn fraction_digits(text: &str) -> usize {
    let fraction = text.split_once('.').map_or("", |(_, fraction)| fraction);
    let end = fraction.find(|character: char| !character.is_ascii_digit()).unwrap_or(fraction.len());
    fraction[..end].trim_end_matches('0').len()
}

fn with_moment(text: &str, calendar: Calendar, write: impl Fn(Moment) -> Checked) -> Checked {
    if matches!(text, "infinity" | "-infinity") {
        return if calendar == Calendar::Postgres { Ok(text.to_owned()) } else { Err("it is infinite".to_owned()) };
    }
    // Reading an offset would cut any further digits.
    if fraction_digits(text) > 6 {
        return Err(too_fine(6));
    }
    let mut in_utc = Vec::new();
    let text = match parse_timestamp(text.as_bytes()) {
        Some((micros, Some(offset))) => {
            text::timestamp(micros - offset, false, &mut in_utc);
            std::str::from_utf8(&in_utc).unwrap_or_default()
        }
        _ => text,
    };

    let (rest, era) = text.split_at(text.strip_suffix(" BC").unwrap_or(text).len());
    let rest = rest.strip_suffix('Z').or(rest.strip_suffix("+00")).unwrap_or(rest);
    let (date, clock) = rest.split_once([' ', 'T']).unwrap_or((rest, MIDNIGHT));
    check_date(date, !era.is_empty(), calendar)?;
    write(Moment { date, clock, era })
}

fn check_date(date: &str, is_bc: bool, calendar: Calendar) -> Result<(), String> {
    let parts: Vec<&str> = date.split('-').collect();
    let numbers = match parts[..] {
        [year, month, day] if (4..=7).contains(&year.len()) && month.len() == 2 && day.len() == 2 => {
            [year, month, day].map(|part| part.parse::<u32>().ok().map(i64::from))
        }
        _ => [None; 3],
    };
    let [Some(year), Some(month @ 0..=12), Some(day @ 0..=31)] = numbers else {
        return Err("it is not a date".to_owned());
    };

    let counted_year = if is_bc { 1 - year } else { year };
    let is_real = year > 0 && civil_from_days(days_from_civil(counted_year, month, day)) == (counted_year, month, day);
    match calendar {
        Calendar::Postgres if !is_real => Err("it is a date that no calendar has".to_owned()),
        Calendar::Mysql if is_bc || year > 9999 => Err("its year is not between 0 and 9999".to_owned()),
        _ => Ok(()),
    }
}

/// Writes a time as `08:15:00.25`. It may have any number of hours.
fn clock(text: &str, digits: usize) -> Checked {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_number = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    let is_sixtieth = |part: &str| part.len() == 2 && is_number(part) && part < "60";
    let parts: Vec<&str> = whole.split(':').collect();
    let (hours, minutes, seconds) = match parts[..] {
        [hours, minutes] if fraction.is_empty() => (hours, minutes, "00"),
        [hours, minutes, seconds] => (hours, minutes, seconds),
        _ => ("", "", ""),
    };
    if !(hours.len() >= 2 && is_number(hours) && is_sixtieth(minutes) && is_sixtieth(seconds) && is_number(fraction)) {
        return Err("it is not a time".to_owned());
    }

    match fraction.trim_end_matches('0') {
        "" => Ok(format!("{hours}:{minutes}:{seconds}")),
        fraction if fraction.len() <= digits => Ok(format!("{hours}:{minutes}:{seconds}.{fraction}")),
        _ => Err(too_fine(digits)),
    }
}

pub fn too_fine(digits: usize) -> String {
    format!("its seconds have more than {digits} digits after the point")
}
