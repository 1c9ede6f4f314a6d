//! Finds each column among the fields of a JSON object.
//!
//! serde_json decides what is JSON. But it takes three times as long as [`FieldFinder::scan`], a fast path that knows
//! only the usual records and gives up on any other.

use std::fmt;
use std::sync::Arc;

use pipeline_api::TableSchema;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use smallvec::{SmallVec, smallvec};

use super::members::Name;

/// What is wrong with a record. It quotes nothing of the record.
#[derive(Debug, PartialEq)]
pub struct RecordError {
    pub column: Option<usize>,
    pub cause: String,
}

impl RecordError {
    pub fn new(cause: impl Into<String>) -> Self {
        Self { column: None, cause: cause.into() }
    }

    pub fn in_column(column: usize, cause: &str) -> Self {
        Self { column: Some(column), cause: cause.to_owned() }
    }
}

impl From<serde_json::Error> for RecordError {
    fn from(error: serde_json::Error) -> Self {
        // Only the messages about syntax are free of the record's values.
        if error.is_data() {
            return Self::new("the record is not a JSON object");
        }
        let cause = error.to_string().replace("line 1 column", "character");
        Self::new(format!("the record is not JSON: {cause}"))
    }
}

/// The JSON of each column of a row, or `None` where the object has no such field.
pub type Cells<'a> = SmallVec<[Option<&'a str>; 16]>;

pub struct FieldFinder {
    schema: Arc<TableSchema>,
    /// Each column's `"name":`.
    labels: Vec<Vec<u8>>,
}

/// A field's name that the fast path has read.
struct ScannedName {
    /// `None` if the field is not a column.
    column: Option<usize>,
    /// The index just after the colon.
    end: usize,
}

impl FieldFinder {
    pub fn new(schema: &Arc<TableSchema>) -> Self {
        let labels = schema.names().map(|name| format!("{}:", serde_json::json!(name)).into_bytes()).collect();
        Self { schema: schema.clone(), labels }
    }

    /// Finds the columns in an object. A name in another letter case counts where the exact one is missing.
    #[inline]
    pub fn cells<'a>(&self, object: &'a str) -> Result<Cells<'a>, RecordError> {
        let mut cells = self.no_cells();
        if self.scan(object, &mut cells).is_some() { Ok(cells) } else { self.parse(object) }
    }

    #[inline]
    pub fn no_cells<'a>(&self) -> Cells<'a> {
        smallvec![None; self.labels.len()]
    }

    fn parse<'a>(&self, object: &'a str) -> Result<Cells<'a>, RecordError> {
        let mut reader = serde_json::Deserializer::from_str(object);
        let cells = reader.deserialize_map(self)?;
        reader.end()?;
        cells
    }

    /// The fast path. It gives up at any error, at an escape in a name, at a name in another letter case, and at any
    /// white space but one space after `:` or `,`.
    fn scan<'a>(&self, object: &'a str, cells: &mut [Option<&'a str>]) -> Option<()> {
        let object = object.trim_end_matches([' ', '\r', '\n']);
        let bytes = object.as_bytes();
        if bytes.first() != Some(&b'{') {
            return None;
        }

        let skip_space = |at: usize| at + usize::from(bytes.get(at) == Some(&b' '));
        let mut at = 1;
        let mut expected_column = 0;
        loop {
            let name = self.scan_name(object, at, expected_column)?;
            let start = skip_space(name.end);
            let end = value_end(object, start)?;
            if let Some(column) = name.column {
                let earlier = cells[column].replace(object.get(start..end)?);
                if earlier.is_some() {
                    return None;
                }
                expected_column = column + 1;
            }
            match bytes.get(end)? {
                b',' => at = skip_space(end + 1),
                b'}' if end + 1 == bytes.len() => return Some(()),
                _ => return None,
            }
        }
    }

    /// Fields usually come in the order of the columns, so `expected_column` is tried before any search.
    #[inline]
    fn scan_name(&self, object: &str, start: usize, expected_column: usize) -> Option<ScannedName> {
        let bytes = object.as_bytes();
        if let Some(label) = self.labels.get(expected_column)
            && bytes[start..].starts_with(label)
        {
            return Some(ScannedName { column: Some(expected_column), end: start + label.len() });
        }

        let end = plain_string_end(bytes, start)?;
        if bytes[start] != b'"' || bytes.get(end) != Some(&b':') {
            return None;
        }
        let name = &object[start + 1..end - 1];
        let column = self.schema.position(name);
        if column.is_none() && self.schema.names().any(|other| other.eq_ignore_ascii_case(name)) {
            return None;
        }
        Some(ScannedName { column, end: end + 1 })
    }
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
    let count = bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    (count > 0).then_some(start + count)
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

/// The end of the value at `start`. A value that is not a plain scalar is left to serde_json.
#[inline]
fn value_end(object: &str, start: usize) -> Option<usize> {
    let bytes = object.as_bytes();
    let plain_end = match bytes.get(start..)? {
        [b'"', ..] => plain_string_end(bytes, start),
        [b'-' | b'0'..=b'9', ..] => plain_number_end(bytes, start),
        [b't', b'r', b'u', b'e', ..] | [b'n', b'u', b'l', b'l', ..] => Some(start + 4),
        [b'f', b'a', b'l', b's', b'e', ..] => Some(start + 5),
        [b'[' | b'{', ..] => None,
        _ => return None,
    };
    plain_end.or_else(|| {
        let mut reader = serde_json::Deserializer::from_str(object.get(start..)?);
        let value = <&RawValue>::deserialize(&mut reader).ok()?;
        Some(start + value.get().len())
    })
}

/// The slow path, which takes any object.
impl<'de> Visitor<'de> for &FieldFinder {
    type Value = Result<Cells<'de>, RecordError>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let columns = &self.schema.columns;
        let mut cells: Cells = smallvec![None; columns.len()];
        let mut in_other_case = Vec::new();
        let mut first_repeated = None;
        while let Some((Name(name), value)) = fields.next_entry::<Name, &RawValue>()? {
            if let Some(index) = self.schema.position(&name) {
                let earlier = cells[index].replace(value.get());
                if earlier.is_some() {
                    first_repeated.get_or_insert(index);
                }
            } else if let Some(index) = columns.iter().position(|column| column.name.eq_ignore_ascii_case(&name)) {
                in_other_case.push((index, value.get()));
            }
        }

        if let Some(index) = first_repeated {
            return Ok(Err(RecordError::in_column(index, "the record gives it twice")));
        }
        for (index, value) in in_other_case {
            cells[index].get_or_insert(value);
        }
        Ok(Ok(cells))
    }
}

#[cfg(test)]
mod tests {
    use pipeline_api::TableId;

    use super::*;

    /// Inserts, replaces or removes a character at each of `edits` random places.
    fn mutate(sample: &str, edits: usize, random: &mut fastrand::Rng) -> String {
        let alphabet: Vec<char> = "\"\\{}[]:, \t\n01-.eaAbé".chars().collect();
        let mut text: Vec<char> = sample.chars().collect();
        for _ in 0..edits {
            let at = random.usize(..text.len());
            let character = random.choice(&alphabet).copied();
            let removed = at..at + random.usize(0..2);
            let inserted = character.filter(|_| random.u8(0..4) > 0);
            text.splice(removed, inserted);
        }
        text.into_iter().collect()
    }

    #[test]
    fn the_scan_agrees_with_serde_on_whatever_it_accepts() {
        let columns = pipeline_expressions::parse_columns("a STRING, b STRING, cc STRING").unwrap();
        let finder = FieldFinder::new(&Arc::new(TableSchema { id: TableId::new(["t"]), columns, key: Vec::new() }));
        let samples = [
            r#"{"a":-10.5,"b":"a longer text, é","cc":null}"#,
            r#"{"cc": true, "x": [1, {"a": "]"}], "a": "\"\u00e9", "b": 0e-1}"#,
            r#"{"b":false,"a":0,"c":"12345678"}"#,
        ];

        let mut random = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for round in 0..60_000 {
            let text = mutate(samples[round % 3], round / 3 % 3, &mut random);
            let mut cells: Cells = smallvec![None; 3];
            if finder.scan(&text, &mut cells).is_some() {
                assert_eq!(Ok(cells), finder.parse(&text), "{text}");
                accepted += 1;
            }
        }
        assert!((25_000..50_000).contains(&accepted), "{accepted}");
    }
}
