//! A date pattern, split into its parts.

use crate::error::Cause;

pub(super) const MONTHS: [&str; 12] = [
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
pub(super) const DAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
pub(super) const AM_PM: [&str; 2] = ["AM", "PM"];
const LETTERS: &str = "yuYQqMLwDdEaHkKhmsSXxZzV";

/// A run of one pattern letter, such as `yyyy`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Field {
    pub letter: u8,
    pub width: usize,
}

#[derive(Debug, Clone)]
pub(super) enum Part {
    Text(String),
    Field(Field),
    /// A section in square brackets. It is always written, and it is read if the text has it.
    Optional(Vec<Part>),
}

#[derive(Debug, Clone)]
pub struct Pattern {
    pub(super) parts: Vec<Part>,
}

impl Pattern {
    pub fn parse(pattern: &str) -> Result<Self, Cause> {
        const UNPAIRED: Cause = "the date pattern's brackets do not pair";

        let mut characters = pattern.chars().peekable();
        let mut is_quoted = false;
        let mut parts = Vec::new();
        // Inside an optional section, the parts before its bracket wait here.
        let mut outer_parts = None;
        while let Some(character) = characters.next() {
            match character {
                // Two quotes in a row are one quote of text, which the last arm adds.
                '\'' if characters.next_if_eq(&'\'').is_none() => is_quoted = !is_quoted,
                '[' if !is_quoted => {
                    if outer_parts.is_some() {
                        return Err(UNPAIRED);
                    }
                    outer_parts = Some(std::mem::take(&mut parts));
                }
                ']' if !is_quoted => {
                    let optional = std::mem::replace(&mut parts, outer_parts.take().ok_or(UNPAIRED)?);
                    parts.push(Part::Optional(optional));
                }
                letter if !is_quoted && letter.is_ascii_alphabetic() => {
                    let width = 1 + std::iter::from_fn(|| characters.next_if_eq(&letter)).count();
                    if !LETTERS.contains(letter) || width > 9 {
                        return Err("the date pattern has a letter that is none of yuYQqMLwDdEaHkKhmsSXxZzV");
                    }
                    parts.push(Part::Field(Field { letter: letter as u8, width }));
                }
                _ => match parts.last_mut() {
                    Some(Part::Text(text)) => text.push(character),
                    _ => parts.push(Part::Text(character.into())),
                },
            }
        }

        if is_quoted || outer_parts.is_some() {
            return Err("the date pattern has a quote or a bracket that is not closed");
        }
        Ok(Self { parts })
    }
}
