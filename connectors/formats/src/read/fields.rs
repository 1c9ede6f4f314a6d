//! Finds each column among the members of a JSON object.
//!
//! serde_json decides what is JSON. It takes three times as long as [`Members::scan`], which knows the usual records only.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use pipeline_api::TableSchema;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use smallvec::{SmallVec, smallvec};

/// What is wrong with a record, and in which column.
#[derive(Debug, PartialEq)]
pub struct Fault(pub Option<usize>, pub String);

impl From<serde_json::Error> for Fault {
    fn from(error: serde_json::Error) -> Self {
        // Only the messages about syntax are free of the record's values.
        let cause = error.to_string().replace("line 1 column", "character");
        let cause = if error.is_data() { "not a JSON object".to_owned() } else { format!("not JSON: {cause}") };
        Self(None, format!("the record is {cause}"))
    }
}

/// Each column's JSON.
pub type Cells<'a> = SmallVec<[Option<&'a str>; 16]>;

pub struct Members {
    schema: Arc<TableSchema>,
    /// For each column, `"name":`.
    labels: Vec<Vec<u8>>,
}

impl Members {
    pub fn new(schema: &Arc<TableSchema>) -> Self {
        let labels = schema.names().map(|name| format!("{}:", serde_json::json!(name)).into_bytes()).collect();
        Self { schema: schema.clone(), labels }
    }

    /// A name in another letter case counts where the exact one is missing.
    #[inline]
    pub fn cells<'a>(&self, object: &'a str) -> Result<Cells<'a>, Fault> {
        let mut cells = smallvec![None; self.labels.len()];
        if self.scan(object, &mut cells).is_some() { Ok(cells) } else { self.parse(object) }
    }

    fn parse<'a>(&self, object: &'a str) -> Result<Cells<'a>, Fault> {
        let mut reader = serde_json::Deserializer::from_str(object);
        let cells = reader.deserialize_map(self)?;
        reader.end()?;
        cells
    }

    /// Gives up at a fault, an escape in a name, a name in another case, and white space other than a space after `:` or `,`.
    fn scan<'a>(&self, object: &'a str, cells: &mut [Option<&'a str>]) -> Option<()> {
        let object = object.trim_end_matches([' ', '\r', '\n']);
        let bytes = object.as_bytes();
        let past_space = |at: usize| at + usize::from(bytes.get(at) == Some(&b' '));
        let mut at = usize::from(bytes.first() == Some(&b'{'));
        let mut next = 0;
        while at > 0 {
            let column = if let Some(label) = self.labels.get(next).filter(|label| bytes[at..].starts_with(label)) {
                at += label.len();
                Some(next)
            } else {
                let end =
                    plain_string_end(bytes, at).filter(|&end| bytes[at] == b'"' && bytes.get(end) == Some(&b':'))?;
                let name = &object[at + 1..end - 1];
                let column = self.schema.position(name);
                if column.is_none() && self.schema.names().any(|other| other.eq_ignore_ascii_case(name)) {
                    return None;
                }
                at = end + 1;
                column
            };
            let start = past_space(at);
            let end = value_end(object, start)?;
            if let Some(column) = column {
                cells[column].replace(object.get(start..end)?).is_none().then_some(())?;
                next = column + 1;
            }
            match bytes.get(end)? {
                b',' => at = past_space(end + 1),
                b'}' if end + 1 == bytes.len() => return Some(()),
                _ => break,
            }
        }
        None
    }
}

/// The end of the string that opens at `start`, unless it holds an escape or a control character.
#[inline]
fn plain_string_end(bytes: &[u8], start: usize) -> Option<usize> {
    const ONES: u64 = u64::MAX / 255;
    let below = |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word & (ONES << 7);
    let mut at = start + 1;
    // Eight bytes at a time. Only the lowest of the marks can be relied on.
    while let Some(word) = bytes.get(at..)?.first_chunk().copied().map(u64::from_le_bytes) {
        let marks =
            below(word, 0x20) | below(word ^ (ONES * u64::from(b'"')), 1) | below(word ^ (ONES * u64::from(b'\\')), 1);
        at += marks.trailing_zeros() as usize / 8;
        if marks != 0 {
            return (bytes[at] == b'"').then_some(at + 1);
        }
    }
    at += bytes[at..].iter().position(|byte| matches!(byte, ..0x20 | b'"' | b'\\'))?;
    (bytes[at] == b'"').then_some(at + 1)
}

/// The end of the number at `start`, without any exponent.
#[inline]
fn number_end(bytes: &[u8], start: usize) -> Option<usize> {
    let past_digits = |at: usize| {
        Some(at + bytes[at..].iter().take_while(|byte| byte.is_ascii_digit()).count()).filter(|end| *end > at)
    };
    let first = start + usize::from(bytes[start] == b'-');
    let end = past_digits(first).filter(|end| bytes[first] != b'0' || *end == first + 1)?;
    if bytes.get(end) == Some(&b'.') { past_digits(end + 1) } else { Some(end) }
}

#[inline]
fn value_end(object: &str, start: usize) -> Option<usize> {
    let bytes = object.as_bytes();
    let end = match bytes.get(start..)? {
        [b'"', ..] => plain_string_end(bytes, start),
        [b'-' | b'0'..=b'9', ..] => {
            number_end(bytes, start).filter(|&end| !matches!(bytes.get(end), Some(b'e' | b'E')))
        }
        [b't', b'r', b'u', b'e', ..] | [b'n', b'u', b'l', b'l', ..] => Some(start + 4),
        [b'f', b'a', b'l', b's', b'e', ..] => Some(start + 5),
        [b'[' | b'{', ..] => None,
        _ => return None,
    };
    end.or_else(|| {
        let value = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(object.get(start..)?)).ok()?;
        Some(start + value.get().len())
    })
}

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Visitor<'de> for &Members {
    type Value = Result<Cells<'de>, Fault>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let columns = &self.schema.columns;
        let (mut cells, mut alike, mut twice): (Cells, _, _) = (smallvec![None; columns.len()], Vec::new(), None);
        while let Some((Name(name), value)) = members.next_entry::<Name, &RawValue>()? {
            if let Some(index) = self.schema.position(&name) {
                twice = twice.or(cells[index].replace(value.get()).map(|_| index));
            } else if let Some(index) = columns.iter().position(|column| column.name.eq_ignore_ascii_case(&name)) {
                alike.push((index, value.get()));
            }
        }
        for (index, value) in alike {
            cells[index].get_or_insert(value);
        }
        Ok(twice.map_or(Ok(cells), |index| Err(Fault(Some(index), "the record gives it twice".to_owned()))))
    }
}

#[cfg(test)]
mod tests {
    use pipeline_api::TableId;

    use super::*;

    #[test]
    fn the_scan_agrees_with_serde_on_whatever_it_accepts() {
        let columns = pipeline_expressions::parse_columns("a STRING, b STRING, cc STRING").unwrap();
        let members = Members::new(&Arc::new(TableSchema { id: TableId::new(["t"]), columns, key: Vec::new() }));
        let samples = [
            r#"{"a":-10.5,"b":"a longer text, é","cc":null}"#,
            r#"{"cc": true, "x": [1, {"a": "]"}], "a": "\"\u00e9", "b": 0e-1}"#,
            r#"{"b":false,"a":0,"c":"12345678"}"#,
        ];
        let mut random = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for round in 0..60_000 {
            let mut text: Vec<char> = samples[round % 3].chars().collect();
            for _ in 0..round / 3 % 3 {
                let at = random.usize(..text.len());
                let sign = random.choice("\"\\{}[]:, \t\n01-.eaAbé".chars().collect::<Vec<_>>());
                text.splice(at..at + random.usize(0..2), sign.filter(|_| random.u8(0..4) > 0));
            }
            let (text, mut cells): (String, Cells) = (text.into_iter().collect(), smallvec![None; 3]);
            if members.scan(&text, &mut cells).is_some() {
                assert_eq!(Ok(cells), members.parse(&text), "{text}");
                accepted += 1;
            }
        }
        assert!((25_000..50_000).contains(&accepted), "{accepted}");
    }
}
