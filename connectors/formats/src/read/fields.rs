//! Finds each column among the fields of a JSON object.
//!
//! serde_json decides what is JSON. But it takes three times as long as [`FieldFinder::scan`], a fast path that knows
//! only the usual records and gives up on any other.

use std::fmt;
use std::sync::Arc;

use pipeline_api::TableSchema;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use smallvec::{SmallVec, smallvec};

use super::members::Name;
use super::scan::{self, Field, Label};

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

    /// The fast path. Fields usually come in the order of the columns, so the expected one is tried before any search.
    fn scan<'a>(&self, object: &'a str, cells: &mut [Option<&'a str>]) -> Option<()> {
        scan::fields(object, cells, |start, expected| match self.labels.get(expected) {
            Some(label) if object.as_bytes()[start..].starts_with(label) => Some(Label {
                field: Some(expected),
                end: start + label.len(),
                is_row: self.schema.columns[expected].is_row(),
            }),
            _ => scan::label(object, start, expected, &self.schema.columns),
        })
    }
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
            r#"{"b":{"a":0, "x":{},"c":["12345678",[]]},"a":false}"#,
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
        assert!((20_000..50_000).contains(&accepted), "{accepted}");
    }
}
