//! The patterns of Java's `DateTimeFormatter`, in English, with ISO weeks.

use std::io::Write;

use chrono::{Datelike, NaiveDate};
use pipeline_core::calendar::{self, MICROS_PER_DAY, MICROS_PER_SECOND};

use crate::Zone;
use crate::functions::time::Moment;
use crate::kernel::Cause;

const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
const DAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
const HALVES: [&str; 2] = ["AM", "PM"];
const LETTERS: &str = "yuYQqMLwDdEaHkKhmsSXxZzV";
const MISMATCH: Cause = "the text does not fit the date pattern";

#[derive(Debug, Clone)]
enum Part {
    Text(String),
    /// A letter, and how often it is repeated.
    Field(u8, usize),
    /// Always written, and read where it is there.
    Optional(Vec<Part>),
}

#[derive(Debug, Clone)]
pub struct Pattern(Vec<Part>);

impl Pattern {
    pub fn parse(pattern: &str) -> Result<Self, Cause> {
        let mut characters = pattern.chars().peekable();
        let mut is_quoted = false;
        let mut parts = Vec::new();
        let mut outer = None;
        while let Some(character) = characters.next() {
            match character {
                '\'' if characters.next_if_eq(&'\'').is_none() => is_quoted = !is_quoted,
                '[' if !is_quoted && outer.is_none() => outer = Some(std::mem::take(&mut parts)),
                '[' | ']' if !is_quoted => {
                    let before =
                        outer.take().filter(|_| character == ']').ok_or("the date pattern's brackets do not pair")?;
                    let optional = std::mem::replace(&mut parts, before);
                    parts.push(Part::Optional(optional));
                }
                letter if !is_quoted && letter.is_ascii_alphabetic() => {
                    let count = 1 + std::iter::from_fn(|| characters.next_if_eq(&letter)).count();
                    if !LETTERS.contains(letter) || count > 9 {
                        return Err("the date pattern has a letter that is none of yuYQqMLwDdEaHkKhmsSXxZzV");
                    }
                    parts.push(Part::Field(letter as u8, count));
                }
                _ => match parts.last_mut() {
                    Some(Part::Text(text)) => text.push(character),
                    _ => parts.push(Part::Text(character.into())),
                },
            }
        }
        if is_quoted || outer.is_some() {
            Err("the date pattern has a quote or a bracket that is not closed")
        } else {
            Ok(Self(parts))
        }
    }

    pub fn format(&self, moment: Moment, out: &mut Vec<u8>) -> Result<(), Cause> {
        let date = NaiveDate::from_epoch_days(moment.reading.div_euclid(MICROS_PER_DAY) as i32)
            .ok_or("the date is out of range")?;
        self.0.iter().try_for_each(|part| write_part(part, date, moment, out))
    }

    /// The reading, and the zone if the text names one.
    pub fn read(&self, mut text: &str) -> Result<(i64, Option<Zone>), Cause> {
        let mut fields = Fields { year: 1970, month: 1, day: 1, ..Fields::default() };
        fields.read_parts(&self.0, &mut text).filter(|()| text.is_empty()).ok_or(MISMATCH)?;
        let Fields { year, month, day, day_of_year, hour, is_afternoon, minute, second, micros, zone } = fields;
        let date = match day_of_year {
            Some(day) => NaiveDate::from_yo_opt(year as i32, day),
            None => NaiveDate::from_ymd_opt(year as i32, month, day),
        };
        let hour = is_afternoon.map_or(hour, |is_afternoon| hour % 12 + 12 * u32::from(is_afternoon));
        let date = date
            .filter(|_| hour < 24 && minute < 60 && second < 60)
            .ok_or("the text names a date or a time that does not exist")?;
        let seconds = i64::from(date.to_epoch_days()) * 86_400 + i64::from((hour * 60 + minute) * 60 + second);
        Ok((seconds * MICROS_PER_SECOND + i64::from(micros), zone))
    }
}

fn padded(number: i64, width: usize, out: &mut Vec<u8>) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(number).as_bytes();
    out.resize(out.len() + width.saturating_sub(digits.len()), b'0');
    out.extend_from_slice(digits);
}

fn write_part(part: &Part, date: NaiveDate, moment: Moment, out: &mut Vec<u8>) -> Result<(), Cause> {
    let (letter, count) = match part {
        Part::Text(text) => return out.write_all(text.as_bytes()).map_err(|_| MISMATCH),
        Part::Optional(parts) => return parts.iter().try_for_each(|part| write_part(part, date, moment, out)),
        Part::Field(letter, count) => (*letter, *count),
    };
    let micros = moment.reading.rem_euclid(MICROS_PER_DAY);
    let seconds = micros / MICROS_PER_SECOND;
    let hour = micros / MICROS_PER_SECOND / 3600;
    let year = |year: i32| i64::from(if count == 2 { year % 100 } else { year });
    let name = |name: &'static str| match count {
        4 => name,
        5 => &name[..1],
        _ => &name[..3],
    };
    let text = match letter {
        b'M' | b'L' if count > 2 => name(MONTHS[date.month0() as usize]),
        b'E' => name(DAYS[date.weekday().num_days_from_monday() as usize]),
        b'a' => HALVES[usize::from(hour >= 12)],
        b'Q' | b'q' if count > 2 => ["Q1", "Q2", "Q3", "Q4"][date.month0() as usize / 3],
        b'X' | b'x' | b'Z' | b'z' | b'V' => {
            let (zone, offset) =
                moment.zone.ok_or("the date pattern asks for a zone, which only a TIMESTAMP_LTZ has")?;
            &zone_text(letter, count, zone, offset, moment.reading - offset)
        }
        _ => {
            let number = match letter {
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
                _ => micros % MICROS_PER_SECOND * 1000 / 10i64.pow(9 - count as u32),
            };
            padded(number, count, out);
            ""
        }
    };
    out.extend_from_slice(text.as_bytes());
    Ok(())
}

fn zone_text(letter: u8, count: usize, zone: Zone, offset: i64, instant: i64) -> String {
    let sign = if offset < 0 { '-' } else { '+' };
    let minutes = offset.abs() / MICROS_PER_SECOND / 60;
    let hours = minutes / 60;
    let minutes = minutes % 60;
    match (letter, count, zone, chrono::DateTime::from_timestamp_micros(instant)) {
        (b'z', ..=3, Zone::Named(zone), Some(time)) => time.with_timezone(&zone).offset().to_string(),
        (b'z' | b'V', ..) => zone.to_string(),
        (b'X', ..) | (b'Z', 5, ..) if offset == 0 => "Z".to_owned(),
        (b'X' | b'x', 1, ..) if minutes == 0 => format!("{sign}{hours:02}"),
        (b'X' | b'x', 3 | 5, ..) | (b'Z', 5, ..) => format!("{sign}{hours:02}:{minutes:02}"),
        _ => format!("{sign}{hours:02}{minutes:02}"),
    }
}

/// What has been read so far.
#[derive(Clone, Copy, Default)]
struct Fields {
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

/// Takes one of the names, or its first three letters, in any letter case.
fn take_name(names: &[&str], text: &mut &str) -> Option<u32> {
    let spellings =
        names.iter().zip(0..).flat_map(|(name, index)| [(*name, index), (name.get(..3).unwrap_or(name), index)]);
    let mut found =
        spellings.filter(|(name, _)| text.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name)));
    let (name, index) = found.next()?;
    *text = &text[name.len()..];
    Some(index)
}

fn take_while<'a>(text: &mut &'a str, most: usize, accepts: impl Fn(&u8) -> bool) -> &'a str {
    let taken;
    (taken, *text) = text.split_at(text.bytes().take(most).take_while(accepts).count());
    taken
}

impl Fields {
    fn read_parts(&mut self, parts: &[Part], text: &mut &str) -> Option<()> {
        for (index, part) in parts.iter().enumerate() {
            match part {
                Part::Text(expected) => *text = text.strip_prefix(expected.as_str())?,
                Part::Optional(parts) => {
                    let mut fields = *self;
                    let mut rest = *text;
                    if fields.read_parts(parts, &mut rest).is_some() {
                        (*self, *text) = (fields, rest);
                    }
                }
                Part::Field(letter, count) => {
                    let is_adjoined =
                        matches!(parts.get(index + 1), Some(Part::Field(next, _)) if !b"EaXxZzV".contains(next));
                    self.read_field(*letter, *count, is_adjoined, text)?;
                }
            }
        }
        Some(())
    }

    /// A number that another adjoins has exactly its pattern's width.
    fn read_field(&mut self, letter: u8, count: usize, is_adjoined: bool, text: &mut &str) -> Option<()> {
        match letter {
            b'M' | b'L' if count > 2 => self.month = take_name(&MONTHS, text)? + 1,
            b'E' => _ = take_name(&DAYS, text)?,
            b'a' => self.is_afternoon = Some(take_name(&HALVES, text)? == 1),
            b'X' | b'x' | b'Z' => {
                let offset = take_while(text, 6, |byte| matches!(byte, b'Z' | b'+' | b'-' | b'0'..=b':'));
                self.zone = Some(Zone::Fixed(calendar::parse_offset(offset.as_bytes())?));
            }
            b'z' | b'V' => {
                self.zone = Some(Zone::parse(take_while(text, 64, |byte| {
                    byte.is_ascii_alphanumeric() || b"/_+-:".contains(byte)
                }))?)
            }
            _ => {
                let digits = take_while(text, if is_adjoined { count.max(2) } else { 9 }, u8::is_ascii_digit);
                let number: u32 = digits.parse().ok()?;
                match letter {
                    b'y' | b'u' | b'Y' => {
                        self.year = if count == 2 && digits.len() == 2 { 2000 + number } else { number }
                    }
                    b'M' | b'L' => self.month = number,
                    b'D' => self.day_of_year = Some(number),
                    b'd' => self.day = number,
                    b'H' => self.hour = number,
                    b'k' => self.hour = Some(number).filter(|hour| *hour <= 24)? % 24,
                    b'h' | b'K' => self.hour = Some(number).filter(|hour| *hour <= 12)? % 12,
                    b'm' => self.minute = number,
                    b's' => self.second = number,
                    b'S' => self.micros = number * 10u32.pow(9 - digits.len() as u32) / 1000,
                    _ => return None,
                }
            }
        }
        Some(())
    }
}
