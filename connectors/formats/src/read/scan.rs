//! Finds where the values of usual JSON end, several times as fast as serde_json.
//!
//! Whatever it accepts is JSON, but for the objects of ROWs. It knows no escapes, no exponents, and no white space but one
//! space after `:` or `,`.

use pipeline_api::{Column, ColumnType, RowField};
use serde::Deserialize;
use serde_json::value::RawValue;

/// A value with more levels is left to serde_json, which needs no stack for them.
const MOST_LEVELS: u8 = 8;

/// A `"name":` that has been read.
pub struct Label {
    /// The index of the name, if it is one of those that are wanted.
    pub field: Option<usize>,
    /// The index just after the colon.
    pub end: usize,
    /// The field is a ROW. Its object is checked when it is read, so it need not be checked here.
    pub is_row: bool,
}

/// A column, or a field of a ROW.
pub trait Field {
    fn name(&self) -> &str;

    fn is_row(&self) -> bool;
}

impl Field for Column {
    fn name(&self) -> &str {
        &self.name
    }

    fn is_row(&self) -> bool {
        matches!(self.ty, ColumnType::Row(_))
    }
}

impl Field for RowField {
    fn name(&self) -> &str {
        &self.name
    }

    fn is_row(&self) -> bool {
        matches!(self.ty, ColumnType::Row(_))
    }
}

/// Puts the JSON of each wanted field of an object in its cell. It gives up at any error, and at a field that comes twice.
///
/// `read_label` gets the index at which a label starts, and the field that follows the last one found.
#[inline]
pub fn fields<'a>(
    object: &'a str,
    cells: &mut [Option<&'a str>],
    read_label: impl Fn(usize, usize) -> Option<Label>,
) -> Option<()> {
    let object = object.trim_end_matches([' ', '\r', '\n']);
    let bytes = object.as_bytes();
    if bytes.first() != Some(&b'{') {
        return None;
    }

    let mut at = 1;
    let mut expected = 0;
    loop {
        let label = read_label(at, expected)?;
        let start = skip_space(bytes, label.end);
        let unchecked_end = if label.is_row { flat_object_end(bytes, start) } else { None };
        let end = unchecked_end.or_else(|| value_end(object, start))?;
        if let Some(field) = label.field {
            let earlier = cells[field].replace(object.get(start..end)?);
            if earlier.is_some() {
                return None;
            }
            expected = field + 1;
        }
        match bytes.get(end)? {
            b',' => at = skip_space(bytes, end + 1),
            b'}' if end + 1 == bytes.len() => return Some(()),
            _ => return None,
        }
    }
}

/// Reads the label at `start`. It gives up at a name that is wanted in another letter case.
#[inline]
pub fn label(object: &str, start: usize, expected: usize, wanted: &[impl Field]) -> Option<Label> {
    let end = label_end(object.as_bytes(), start)?;
    let name = object.get(start + 1..end - 2)?;
    let field = match wanted.get(expected) {
        Some(field) if field.name() == name => Some(expected),
        _ => match wanted.iter().position(|field| field.name().eq_ignore_ascii_case(name)) {
            Some(field) if wanted[field].name() != name => return None,
            field => field,
        },
    };
    Some(Label { field, end, is_row: field.is_some_and(|field| wanted[field].is_row()) })
}

/// The end of the object at `start`, if that is valid and has no object and no escape within it.
#[inline]
fn flat_object_end(bytes: &[u8], start: usize) -> Option<usize> {
    let inner = bytes.get(start..)?.strip_prefix(b"{")?;
    let length = memchr::memchr3(b'{', b'}', b'\\', inner)?;
    let is_within_string = inner[..length].iter().fold(0, |odd, byte| odd ^ u8::from(*byte == b'"')) != 0;
    (inner[length] == b'}' && !is_within_string).then_some(start + length + 2)
}

/// A word in which each of the eight bytes is 1.
const ONES: u64 = u64::MAX / 255;

/// Sets the high bit of each byte of `word` that is below `limit`. Only the lowest of the marks can be relied on.
#[inline]
fn mark_below(word: u64, limit: u8) -> u64 {
    word.wrapping_sub(ONES * u64::from(limit)) & !word & (ONES << 7)
}

/// Does the same for each byte that equals `byte`.
#[inline]
fn mark_equal(word: u64, byte: u8) -> u64 {
    mark_below(word ^ (ONES * u64::from(byte)), 1)
}

/// The end of the string that opens at `start`, unless it holds an escape or a control character.
#[inline]
fn plain_string_end(bytes: &[u8], start: usize) -> Option<usize> {
    let mut at = start + 1;
    // The search takes eight bytes at a time, and then the last few singly.
    while let Some(chunk) = bytes.get(at..)?.first_chunk() {
        let word = u64::from_le_bytes(*chunk);
        let marks = mark_below(word, 0x20) | mark_equal(word, b'"') | mark_equal(word, b'\\');
        at += marks.trailing_zeros() as usize / 8;
        if marks != 0 {
            return (bytes[at] == b'"').then_some(at + 1);
        }
    }
    at += bytes[at..].iter().position(|byte| matches!(byte, ..0x20 | b'"' | b'\\'))?;
    (bytes[at] == b'"').then_some(at + 1)
}

/// The end of the digits at `start`, if there is at least one.
#[inline]
fn digits_end(bytes: &[u8], start: usize) -> Option<usize> {
    let mut at = start;
    while let Some(chunk) = bytes[at..].first_chunk() {
        // Each digit becomes its value, and any other byte 10 or more.
        let values = u64::from_le_bytes(*chunk) ^ (ONES * u64::from(b'0'));
        let marks = (values | values.wrapping_add(ONES * (128 - 10))) & (ONES << 7);
        at += marks.trailing_zeros() as usize / 8;
        if marks != 0 {
            return (at > start).then_some(at);
        }
    }
    at += bytes[at..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    (at > start).then_some(at)
}

/// The end of the number at `start`, unless it has an exponent.
#[inline]
fn plain_number_end(bytes: &[u8], start: usize) -> Option<usize> {
    let first_digit = start + usize::from(bytes[start] == b'-');
    let mut end = digits_end(bytes, first_digit)?;
    let has_leading_zero = bytes[first_digit] == b'0' && end > first_digit + 1;
    if has_leading_zero {
        return None;
    }
    if bytes.get(end) == Some(&b'.') {
        end = digits_end(bytes, end + 1)?;
    }
    if matches!(bytes.get(end), Some(b'e' | b'E')) { None } else { Some(end) }
}

#[inline]
fn skip_space(bytes: &[u8], at: usize) -> usize {
    at + usize::from(bytes.get(at) == Some(&b' '))
}

/// The end of the value at `start`. A value that is not a usual one is left to serde_json.
#[inline]
fn value_end(text: &str, start: usize) -> Option<usize> {
    plain_value_end(text.as_bytes(), start, MOST_LEVELS).or_else(|| {
        let rest = text.get(start..).filter(|rest| !rest.starts_with(char::is_whitespace))?;
        let value = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(rest)).ok()?;
        Some(start + value.get().len())
    })
}

#[inline(always)]
fn plain_value_end(bytes: &[u8], start: usize, levels: u8) -> Option<usize> {
    match bytes.get(start..)? {
        [b'"', ..] => plain_string_end(bytes, start),
        [b'-' | b'0'..=b'9', ..] => plain_number_end(bytes, start),
        [b't', b'r', b'u', b'e', ..] | [b'n', b'u', b'l', b'l', ..] => Some(start + 4),
        [b'f', b'a', b'l', b's', b'e', ..] => Some(start + 5),
        [b'{', b'}', ..] | [b'[', b']', ..] => Some(start + 2),
        [b'{' | b'[', ..] => nested_end(bytes, start, levels.checked_sub(1)?),
        _ => None,
    }
}

/// The end of the object or the array that opens at `start`, and is not empty.
fn nested_end(bytes: &[u8], start: usize, levels: u8) -> Option<usize> {
    let is_object = bytes[start] == b'{';
    let closing = if is_object { b'}' } else { b']' };
    let mut at = start + 1;
    loop {
        if is_object {
            at = skip_space(bytes, label_end(bytes, at)?);
        }
        let end = plain_value_end(bytes, at, levels)?;
        match *bytes.get(end)? {
            b',' => at = skip_space(bytes, end + 1),
            byte => return (byte == closing).then_some(end + 1),
        }
    }
}

/// The end of the `"name":` at `start`.
#[inline]
fn label_end(bytes: &[u8], start: usize) -> Option<usize> {
    let end = plain_string_end(bytes, start)?;
    (bytes[start] == b'"' && bytes.get(end) == Some(&b':')).then_some(end + 1)
}
