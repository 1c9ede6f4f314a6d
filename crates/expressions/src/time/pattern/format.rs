//! Writes a time by a pattern.

use chrono::{DateTime, Datelike, NaiveDate};
use pipeline_core::calendar::{MICROS_PER_DAY, MICROS_PER_SECOND};

use super::parts::{AM_PM, DAYS, Field, MONTHS, Part, Pattern};
use crate::error::Cause;
use crate::time::local::LocalTime;
use crate::time::zone::Zone;

impl Pattern {
    pub fn format(&self, time: LocalTime, out: &mut Vec<u8>) -> Result<(), Cause> {
        let days = time.micros.div_euclid(MICROS_PER_DAY) as i32;
        let date = NaiveDate::from_epoch_days(days).ok_or("the date is out of range")?;
        write_parts(&self.parts, date, time, out)
    }
}

fn write_parts(parts: &[Part], date: NaiveDate, time: LocalTime, out: &mut Vec<u8>) -> Result<(), Cause> {
    for part in parts {
        match part {
            Part::Text(text) => out.extend_from_slice(text.as_bytes()),
            Part::Optional(parts) => write_parts(parts, date, time, out)?,
            Part::Field(field) => write_field(*field, date, time, out)?,
        }
    }
    Ok(())
}

fn write_field(field: Field, date: NaiveDate, time: LocalTime, out: &mut Vec<u8>) -> Result<(), Cause> {
    let micros_of_day = time.micros.rem_euclid(MICROS_PER_DAY);
    let shortened = |name: &'static str| match field.width {
        4 => name,
        5 => &name[..1],
        _ => &name[..3],
    };
    let text = match field.letter {
        b'M' | b'L' if field.width > 2 => shortened(MONTHS[date.month0() as usize]),
        b'E' => shortened(DAYS[date.weekday().num_days_from_monday() as usize]),
        b'a' => AM_PM[usize::from(micros_of_day >= MICROS_PER_DAY / 2)],
        b'Q' | b'q' if field.width > 2 => ["Q1", "Q2", "Q3", "Q4"][date.month0() as usize / 3],
        b'X' | b'x' | b'Z' | b'z' | b'V' => &zone_text(field, time)?,
        _ => {
            write_padded(field_number(field, date, micros_of_day), field.width, out);
            return Ok(());
        }
    };
    out.extend_from_slice(text.as_bytes());
    Ok(())
}

fn field_number(field: Field, date: NaiveDate, micros_of_day: i64) -> i64 {
    let seconds = micros_of_day / MICROS_PER_SECOND;
    let hour = seconds / 3600;
    let year = |year: i32| i64::from(if field.width == 2 { year % 100 } else { year });
    match field.letter {
        b'y' | b'u' => year(date.year()),
        b'Y' => year(date.iso_week().year()),
        b'Q' | b'q' => (date.month0() / 3 + 1).into(),
        b'M' | b'L' => date.month().into(),
        b'w' => date.iso_week().week().into(),
        b'D' => date.ordinal().into(),
        b'd' => date.day().into(),
        b'H' => hour,
        b'k' => (hour + 23) % 24 + 1,
        b'K' => hour % 12,
        b'h' => (hour + 11) % 12 + 1,
        b'm' => seconds / 60 % 60,
        b's' => seconds % 60,
        // Only `S` is left, which is the fraction of a second.
        _ => {
            let nanos = micros_of_day % MICROS_PER_SECOND * 1000;
            nanos / 10i64.pow(9 - field.width as u32)
        }
    }
}

fn write_padded(number: i64, width: usize, out: &mut Vec<u8>) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(number).as_bytes();
    out.resize(out.len() + width.saturating_sub(digits.len()), b'0');
    out.extend_from_slice(digits);
}

fn zone_text(field: Field, time: LocalTime) -> Result<String, Cause> {
    let zone = time.zone.ok_or("the date pattern asks for a zone, which only a TIMESTAMP_LTZ has")?;
    let sign = if time.offset < 0 { '-' } else { '+' };
    let total_minutes = time.offset.abs() / MICROS_PER_SECOND / 60;
    let hours = total_minutes / 60;
    let minutes = total_minutes % 60;

    Ok(match (field.letter, field.width) {
        // This is the abbreviation, such as CET.
        (b'z', ..=3)
            if let Zone::Named(zone) = zone
                && let Some(instant) = DateTime::from_timestamp_micros(time.instant()) =>
        {
            instant.with_timezone(&zone).offset().to_string()
        }
        (b'z' | b'V', _) => zone.to_string(),
        (b'X', _) | (b'Z', 5) if time.offset == 0 => "Z".to_owned(),
        (b'X' | b'x', 1) if minutes == 0 => format!("{sign}{hours:02}"),
        (b'X' | b'x', 3 | 5) | (b'Z', 5) => format!("{sign}{hours:02}:{minutes:02}"),
        _ => format!("{sign}{hours:02}{minutes:02}"),
    })
}
