//! Collects JSON records into a batch of one table.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{Change, ChangeBatch, Op, Result, RowsBuilder, TableSchema, UnreadableRecord};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::fields::{Cells, Fault, Members};
use super::value;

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
    members: Members,
    rows: RowsBuilder,
    changes: Vec<Change>,
    /// The columns that no record has named yet, until that has been said.
    unseen: Vec<usize>,
    records: usize,
    /// See [`RecordReader::keyed_by`].
    key_fields: Vec<usize>,
    key: Option<Vec<u8>>,
}

impl RecordReader {
    pub fn new(schema: &Arc<TableSchema>, format: InputFormat) -> Self {
        let unseen = (0..schema.columns.len()).collect();
        Self {
            schema: schema.clone(),
            format,
            members: Members::new(schema),
            rows: RowsBuilder::new(schema),
            changes: Vec::new(),
            unseen,
            records: 0,
            key_fields: Vec::new(),
            key: None,
        }
    }

    /// A record then fails unless its key is the value of the one column, or a JSON object of just these columns.
    pub fn keyed_by(self, columns: &[usize]) -> Self {
        Self { key_fields: columns.to_vec(), ..self }
    }

    /// That of the next record.
    #[inline]
    pub fn expect_key(&mut self, key: Option<&[u8]>) {
        self.key = key.filter(|_| !self.key_fields.is_empty()).map(<[u8]>::to_vec);
    }

    fn is_of_key(&self, cells: &Cells) -> bool {
        let Some(key) = &self.key else { return false };
        let is_cell = |index: usize, text: &[u8]| {
            cells[index].is_some_and(|cell| {
                cell.as_bytes() == text || value::plain(cell).is_ok_and(|plain| plain.as_bytes() == text)
            })
        };
        let is_object = |members: BTreeMap<String, &RawValue>| {
            let is_member = |&index: &usize| {
                members
                    .get(&self.schema.columns[index].name)
                    .is_some_and(|value| is_cell(index, value.get().as_bytes()))
            };
            members.len() == self.key_fields.len() && self.key_fields.iter().all(is_member)
        };
        matches!(self.key_fields[..], [index] if is_cell(index, key))
            || serde_json::from_slice(key).is_ok_and(is_object)
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// `origin` says where the record stands.
    pub fn push(&mut self, record: &[u8], origin: Change) -> Result<(), Box<UnreadableRecord>> {
        self.attempt(record, origin, |reader, text| match reader.format {
            InputFormat::Json => reader.add(
                Op::Insert,
                None,
                Some(&reader.members.cells(text)?),
                Change { may_replace: !reader.schema.key.is_empty(), ..origin },
            ),
            InputFormat::DebeziumJson => reader.add_envelope(text, origin),
        })
    }

    /// For a record that has failed before it became JSON.
    pub fn refuse(&self, record: &[u8], origin: Change, cause: &str) -> Box<UnreadableRecord> {
        let record = hex::encode(&record[..record.len().min(LONGEST_KEPT / 2)]);
        Box::new(UnreadableRecord {
            table: self.schema.id.clone(),
            change: origin,
            key: Vec::new(),
            column: None,
            cause: cause.to_owned(),
            record,
        })
    }

    /// A record with a key and no value. It deletes a row only in `json` with a primary key.
    pub fn push_tombstone(&mut self, key: &[u8], origin: Change) -> Result<(), Box<UnreadableRecord>> {
        if self.format != InputFormat::Json || self.schema.key.is_empty() {
            return Ok(());
        }
        self.attempt(key, origin, |reader, text| {
            reader.add(Op::Delete, Some(&reader.members.cells(text)?), None, origin)
        })
    }

    fn attempt(
        &mut self,
        record: &[u8],
        origin: Change,
        add: impl FnOnce(&mut Self, &str) -> Result<(), Fault>,
    ) -> Result<(), Box<UnreadableRecord>> {
        let known = self.changes.len();
        let text = simdutf8::basic::from_utf8(record).map_err(|_| Fault(None, "the record is not UTF-8".to_owned()));
        text.and_then(|text| add(self, text.strip_prefix('\u{feff}').unwrap_or(text))).map_err(
            |Fault(column, cause)| {
                self.changes.truncate(known);
                Box::new(UnreadableRecord {
                    table: self.schema.id.clone(),
                    change: origin,
                    key: Vec::new(),
                    column: column.map(|index| self.schema.columns[index].name.clone()),
                    cause,
                    record: String::from_utf8_lossy(&record[..record.len().min(LONGEST_KEPT)]).into_owned(),
                })
            },
        )
    }

    fn add_envelope(&mut self, text: &str, origin: Change) -> Result<(), Fault> {
        let mut envelope: Envelope = serde_json::from_str(text)?;
        let envelope = envelope.payload.take().map_or(envelope, |payload| *payload);
        let [old, new] =
            [envelope.before, envelope.after].map(|row| row.map(|row| self.members.cells(row.get())).transpose());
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

    fn add<'a>(
        &mut self,
        op: Op,
        old: Option<&Cells<'a>>,
        new: Option<&Cells<'a>>,
        origin: Change,
    ) -> Result<(), Fault> {
        if let Some(&first) =
            self.key_fields.first().filter(|_| !old.iter().chain(&new).all(|cells| self.is_of_key(cells)))
        {
            return Err(Fault(Some(first), "the record's key is not made of the row's `key.fields`".to_owned()));
        }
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
            self.rows.columns.iter_mut().zip(&self.schema.columns).zip(&cells[..]).enumerate()
        {
            let outcome = match cell.unwrap_or("null") {
                "null" if !column.nullable && (is_new || self.schema.key.contains(&index)) => {
                    Err("it is missing or null")
                }
                json => value::push(builder, &column.ty, json),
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
            let name = &self.schema.columns[index].name;
            let id = &self.schema.id;
            tracing::warn!("no record of {id} so far has a field `{name}`, so that column is NULL");
        }
    }

    pub fn finish(&mut self) -> Result<ChangeBatch> {
        ChangeBatch::gather(&self.schema, &self.rows.finish()?, self.changes.drain(..))
    }
}
