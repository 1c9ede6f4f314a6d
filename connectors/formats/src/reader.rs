//! Collects JSON records into a batch of one table.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use pipeline_api::{Change, ChangeBatch, Op, Result, RowsBuilder, TableSchema, Unreadable};
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::cell;

/// The most of a record that a dead letter holds.
const LONGEST_KEPT: usize = 64 << 10;
const ROWS_BEFORE_WARNING: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InputFormat {
    /// A row.
    Json,
    /// `op`, `before` and `after`, perhaps inside `payload`.
    DebeziumJson,
}

/// What is wrong with a record, and in which column.
struct Fault(Option<usize>, String);

impl From<serde_json::Error> for Fault {
    fn from(error: serde_json::Error) -> Self {
        // Only the messages about syntax are free of the record's values.
        let cause = error.to_string().replace("line 1 column", "character");
        Self(
            None,
            if error.is_data() {
                "the record is not a JSON object".to_owned()
            } else {
                format!("the record is not JSON: {cause}")
            },
        )
    }
}

/// Each column's JSON.
type Cells<'a> = Vec<Option<&'a str>>;

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    payload: Option<Box<Self>>,
    op: Option<Cow<'a, str>>,
    before: Option<&'a RawValue>,
    after: Option<&'a RawValue>,
}

pub struct RecordReader {
    schema: Arc<TableSchema>,
    format: InputFormat,
    rows: RowsBuilder,
    changes: Vec<Change>,
    /// The columns that no record has named yet, until that has been said.
    unseen: Vec<usize>,
    records: usize,
}

impl RecordReader {
    pub fn new(schema: &Arc<TableSchema>, format: InputFormat) -> Self {
        let unseen = (0..schema.columns.len()).collect();
        Self { schema: schema.clone(), format, rows: RowsBuilder::new(schema), changes: Vec::new(), unseen, records: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// `origin` says where the record stands.
    pub fn push(&mut self, record: &[u8], origin: Change) -> Result<(), Box<Unreadable>> {
        self.attempt(record, origin, |reader, text| match reader.format {
            InputFormat::Json => reader.add(
                Op::Insert,
                None,
                Some(&reader.cells(text)?),
                Change { may_replace: !reader.schema.key.is_empty(), ..origin },
            ),
            InputFormat::DebeziumJson => reader.add_envelope(text, origin),
        })
    }

    /// For a record that has failed before it became JSON.
    pub fn refuse(&self, record: &[u8], origin: Change, cause: &str) -> Box<Unreadable> {
        let record = hex::encode(&record[..record.len().min(LONGEST_KEPT / 2)]);
        Box::new(Unreadable {
            table: self.schema.id.clone(),
            change: origin,
            column: None,
            cause: cause.to_owned(),
            record,
        })
    }

    /// A record with a key and no value. It deletes a row only in `json` with a primary key.
    pub fn push_tombstone(&mut self, key: &[u8], origin: Change) -> Result<(), Box<Unreadable>> {
        if self.format != InputFormat::Json || self.schema.key.is_empty() {
            return Ok(());
        }
        self.attempt(key, origin, |reader, text| reader.add(Op::Delete, Some(&reader.cells(text)?), None, origin))
    }

    fn attempt(
        &mut self,
        record: &[u8],
        origin: Change,
        add: impl FnOnce(&mut Self, &str) -> Result<(), Fault>,
    ) -> Result<(), Box<Unreadable>> {
        let known = self.changes.len();
        let text = std::str::from_utf8(record).map_err(|_| Fault(None, "the record is not UTF-8".to_owned()));
        text.and_then(|text| add(self, text.strip_prefix('\u{feff}').unwrap_or(text))).map_err(
            |Fault(column, cause)| {
                self.changes.truncate(known);
                Box::new(Unreadable {
                    table: self.schema.id.clone(),
                    change: origin,
                    column: column.map(|index| self.schema.columns[index].name.clone()),
                    cause,
                    record: String::from_utf8_lossy(&record[..record.len().min(LONGEST_KEPT)]).into_owned(),
                })
            },
        )
    }

    fn cells<'a>(&self, object: &'a str) -> Result<Cells<'a>, Fault> {
        let mut reader = serde_json::Deserializer::from_str(object);
        let cells = reader.deserialize_map(Members(&self.schema))?;
        reader.end()?;
        cells
    }

    fn add_envelope(&mut self, text: &str, origin: Change) -> Result<(), Fault> {
        let mut envelope: Envelope = serde_json::from_str(text)?;
        let envelope = envelope.payload.take().map_or(envelope, |payload| *payload);
        let [old, new] = [envelope.before, envelope.after].map(|row| row.map(|row| self.cells(row.get())).transpose());
        let fault = |cause: &str| Err(Fault(None, cause.to_owned()));
        match (envelope.op.as_deref(), old?, new?) {
            (Some("r"), _, Some(new)) => self.add(Op::Read, None, Some(&new), origin),
            (Some("c"), _, Some(new)) => self.add(Op::Insert, None, Some(&new), origin),
            (Some("u"), Some(old), Some(new)) if self.schema.key.iter().any(|&key| old[key] != new[key]) => {
                self.add(Op::Delete, Some(&old), None, origin)?;
                self.add(Op::Insert, None, Some(&new), origin)
            }
            (Some("u"), None, Some(_)) if self.schema.key.is_empty() => {
                fault("an update has no `before`, and the table has no `primary-keys`")
            }
            (Some("u"), old, Some(new)) => self.add(Op::Update, old.as_ref(), Some(&new), origin),
            (Some("d"), Some(old), _) => self.add(Op::Delete, Some(&old), None, origin),
            (Some("t"), ..) => fault("the record is a TRUNCATE, which cannot be applied from here"),
            _ => fault("the record is not debezium-json, with `op` and the rows that it needs"),
        }
    }

    fn add(&mut self, op: Op, old: Option<&Cells>, new: Option<&Cells>, origin: Change) -> Result<(), Fault> {
        let key = &self.schema.key;
        let has_key_alone = |old: &Cells| {
            let is_empty =
                |(index, cell): (usize, &Option<&str>)| key.contains(&index) || cell.is_none_or(|cell| cell == "null");
            !key.is_empty() && key.len() < old.len() && old.iter().enumerate().all(is_empty)
        };
        let is_partial = op == Op::Delete && old.is_some_and(has_key_alone);
        let old = old.map(|cells| self.add_row(cells, false)).transpose()?;
        let new = new.map(|cells| self.add_row(cells, true)).transpose()?;
        self.changes.push(Change { op, old, new, is_partial, ..origin });
        Ok(())
    }

    /// A row that fails is still added, so that the columns stay alike. No change refers to it.
    fn add_row(&mut self, cells: &Cells, is_new: bool) -> Result<u32, Fault> {
        let mut fault = None;
        for (index, ((builder, column), cell)) in
            self.rows.columns.iter_mut().zip(&self.schema.columns).zip(cells).enumerate()
        {
            let outcome = match cell.unwrap_or("null") {
                "null" if !column.nullable && (is_new || self.schema.key.contains(&index)) => {
                    Err("it is missing or null")
                }
                json => cell::push(builder, &column.ty, json),
            };
            if let Err(cause) = outcome {
                builder.push_null();
                fault.get_or_insert(Fault(Some(index), cause.to_owned()));
            }
        }
        if !self.unseen.is_empty() && is_new {
            self.unseen.retain(|&index| cells[index].is_none());
            self.records += 1;
            if self.records == ROWS_BEFORE_WARNING {
                self.name_unseen_columns();
            }
        }
        fault.map_or(Ok(self.rows.rows() as u32 - 1), Err)
    }

    /// A misspelt column would otherwise be NULL without a word.
    pub fn name_unseen_columns(&mut self) {
        for index in std::mem::take(&mut self.unseen).into_iter().filter(|_| self.records > 0) {
            let (name, id) = (&self.schema.columns[index].name, &self.schema.id);
            tracing::warn!("no record of {id} so far has a field `{name}`, so that column is NULL");
        }
    }

    pub fn finish(&mut self) -> Result<ChangeBatch> {
        ChangeBatch::gather(&self.schema, &self.rows.finish()?, self.changes.drain(..))
    }
}

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

/// Finds each column among an object's members. A name in another letter case counts where the exact one is missing.
struct Members<'s>(&'s TableSchema);

impl<'de> Visitor<'de> for Members<'_> {
    type Value = Result<Cells<'de>, Fault>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        let columns = &self.0.columns;
        let (mut cells, mut alike, mut next, mut twice) = (vec![None; columns.len()], Vec::new(), 0, None);
        while let Some((Name(name), value)) = members.next_entry::<Name, &RawValue>()? {
            let is_next = columns.get(next).is_some_and(|column| column.name == name);
            if let Some(index) = if is_next { Some(next) } else { self.0.position(&name) } {
                twice = twice.or(cells[index].replace(value.get()).map(|_| index));
                next = index + 1;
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
