//! Reads a time by a pattern.

use chrono::NaiveDate;
use pipeline_core::calendar::{self, MICROS_PER_SECOND};

use super::parts::{AM_PM, DAYS, Field, MONTHS, Part, Pattern};
use crate::error::Cause;
use crate::time::zone::Zone;

/// The letters of the fields that do not start with a digit.
const NON_NUMERIC_LETTERS: &[u8] = b"EaXxZzV";

pub struct ParsedTime {
    pub local: i64,
    /// The zone that the text names, if it names one.
    pub zone: Option<Zone>,
}

impl Pattern {
    pub fn read(&self, mut text: &str) -> Result<ParsedTime, Cause> {
        let mut values = FieldValues { year: 1970, month: 1, day: 1, ..FieldValues::default() };
        if values.read_parts(&self.parts, &mut text).is_none() || !text.is_empty() {
            return Err("the text does not fit the date pattern");
        }
        let local = values.local_time().ok_or("the text names a date or a time that does not exist")?;
        Ok(ParsedTime { local, zone: values.zone })
    }
}

/// The values that have been read so far.
#[derive(Clone, Copy, Default)]
struct FieldValues {
    year: u32,
    month: u32,
    day: u32,
    day_of_year: Option<u32>,
    hour: u32,
    is_afternoon: Option<bool>,
    minute: u32,
    second: u32,
    micros: u32,
    zone: Option<Zone>,
}

impl FieldValues {
    /// Consumes the start of `text`. Returns `None` if it does not match.
    fn read_parts(&mut self, parts: &[Part], text: &mut &str) -> Option<()> {
        for (index, part) in parts.iter().enumerate() {
            match part {
                Part::Text(expected) => *text = text.strip_prefix(expected.as_str())?,
                Part::Optional(parts) => {
                    let mut values = *self;
                    let mut rest = *text;
                    if values.read_parts(parts, &mut rest).is_some() {
                        *self = values;
                        *text = rest;
                    }
                }
                Part::Field(field) => {
                    // Where another number follows at once, as in `yyyyMMdd`, only the width tells where this one ends.
                    let max_digits = match parts.get(index + 1) {
                        Some(Part::Field(next)) if !NON_NUMERIC_LETTERS.contains(&next.letter) => field.width.max(2),
                        _ => 9,
                    };
                    self.read_field(*field, max_digits, text)?;
                }
            }
        }
        Some(())
    }

    fn read_field(&mut self, field: Field, max_digits: usize, text: &mut &str) -> Option<()> {
        match field.letter {
            b'M' | b'L' if field.width > 2 => self.month = take_name(&MONTHS, text)? + 1,
            b'E' => _ = take_name(&DAYS, text)?,
            b'a' => self.is_afternoon = Some(take_name(&AM_PM, text)? == 1),
            b'X' | b'x' | b'Z' => {
                let offset = take_while(text, 6, |byte| byte.is_ascii_digit() || b"Z+-:".contains(byte));
                self.zone = Some(Zone::Fixed(calendar::parse_offset(offset.as_bytes())?));
            }
            b'z' | b'V' => {
                let name = take_while(text, 64, |byte| byte.is_ascii_alphanumeric() || b"/_+-:".contains(byte));
                self.zone = Some(Zone::parse(name)?);
            }
            _ => self.set_number(field, take_while(text, max_digits, u8::is_ascii_digit))?,
        }
        Some(())
    }

    fn set_number(&mut self, field: Field, digits: &str) -> Option<()> {
        let number: u32 = digits.parse().ok()?;
        match field.letter {
            b'y' | b'u' | b'Y' if field.width == 2 && digits.len() == 2 => self.year = 2000 + number,
            b'y' | b'u' | b'Y' => self.year = number,
            b'M' | b'L' => self.month = number,
            b'D' => self.day_of_year = Some(number),
            b'd' => self.day = number,
            b'H' => self.hour = number,
            b'k' if number <= 24 => self.hour = number % 24,
            b'h' | b'K' if number <= 12 => self.hour = number % 12,
            b'm' => self.minute = number,
            b's' => self.second = number,
            b'S' => self.micros = number * 10u32.pow(9 - digits.len() as u32) / 1000,
            _ => return None,
        }
        Some(())
    }

    /// Returns `None` for a date or a time that does not exist.
    fn local_time(&self) -> Option<i64> {
        let date = match self.day_of_year {
            Some(day) => NaiveDate::from_yo_opt(self.year as i32, day)?,
            None => NaiveDate::from_ymd_opt(self.year as i32, self.month, self.day)?,
        };
        let hour = match self.is_afternoon {
            None => self.hour,
            Some(false) => self.hour % 12,
            Some(true) => self.hour % 12 + 12,
        };
        if hour >= 24 || self.minute >= 60 || self.second >= 60 {
            return None;
        }

        let second_of_day = (hour * 60 + self.minute) * 60 + self.second;
        let seconds = i64::from(date.to_epoch_days()) * 86_400 + i64::from(second_of_day);
        Some(seconds * MICROS_PER_SECOND + i64::from(self.micros))
    }
}

/// Consumes one of the names, or its first three letters, in any letter case. Returns the name's index.
fn take_name(names: &[&str], text: &mut &str) -> Option<u32> {
    for (name, index) in names.iter().zip(0..) {
        let abbreviation = name.get(..3).unwrap_or(name);
        for form in [*name, abbreviation] {
            if let Some((start, rest)) = text.split_at_checked(form.len())
                && start.eq_ignore_ascii_case(form)
            {
                *text = rest;
                return Some(index);
            }
        }
    }
    None
}

fn take_while<'a>(text: &mut &'a str, max_length: usize, accepts: impl Fn(&u8) -> bool) -> &'a str {
    let length = text.bytes().take(max_length).take_while(accepts).count();
    let (taken, rest) = text.split_at(length);
    *text = rest;
    taken
}
