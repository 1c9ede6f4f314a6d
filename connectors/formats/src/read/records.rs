//! Collects JSON records into a batch of one table.
//!
//! **Invariant.** All columns have the same length, and a record that fails adds no change. It may leave rows behind,
//! which [`RecordReader::finish`] drops because no change refers to them.

use std::borrow::Cow;
use std::sync::Arc;

use pipeline_api::{Change, ChangeBatch, Op, Result, RowsBuilder, TableSchema, UnreadableRecord};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::fields::{Cells, FieldFinder, RecordError};
use super::{key_fields, value};

/// A dead letter holds at most this many bytes of its record.
const MAX_DEAD_LETTER_BYTES: usize = 64 << 10;
/// A column that none of this many rows has named gets a warning.
const ROWS_BEFORE_WARNING: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InputFormat {
    /// Each record is a row.
    Json,
    /// Each record has `op`, `before` and `after`, perhaps inside `payload`.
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

/// Which of a change's rows is meant. An old row may hold its key alone, so only its key must not be null.
#[derive(Clone, Copy, PartialEq)]
enum RowImage {
    Old,
    New,
}

/// Wherever a method takes `metadata`, that is a change with no rows, which says where the record stands in its source.
pub struct RecordReader {
    schema: Arc<TableSchema>,
    format: InputFormat,
    fields: FieldFinder,
    rows: RowsBuilder,
    changes: Vec<Change>,
    /// The columns that no new row has named yet. The list is emptied once the user has been warned.
    unseen_columns: Vec<usize>,
    /// How many new rows have come while there were unseen columns.
    rows_seen: usize,
    /// See [`Self::keyed_by`].
    key_fields: Vec<usize>,
    /// See [`Self::expect_key`].
    record_key: Option<Vec<u8>>,
}

impl RecordReader {
    pub fn new(schema: &Arc<TableSchema>, format: InputFormat) -> Self {
        Self {
            schema: schema.clone(),
            format,
            fields: FieldFinder::new(schema),
            rows: RowsBuilder::new(schema),
            changes: Vec::new(),
            unseen_columns: (0..schema.columns.len()).collect(),
            rows_seen: 0,
            key_fields: Vec::new(),
            record_key: None,
        }
    }

    /// Makes a record fail unless its key is the value of the one column, or a JSON object of exactly these columns.
    pub fn keyed_by(self, columns: &[usize]) -> Self {
        Self { key_fields: columns.to_vec(), ..self }
    }

    /// Gives the key of the next record, for the check that [`Self::keyed_by`] asks for.
    #[inline]
    pub fn expect_key(&mut self, key: Option<&[u8]>) {
        if !self.key_fields.is_empty() {
            self.record_key = key.map(<[u8]>::to_vec);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// Adds the changes of a record, or none of them if it cannot be read.
    pub fn push(&mut self, record: &[u8], metadata: Change) -> Result<(), Box<UnreadableRecord>> {
        self.add_or_undo(record, metadata, |reader, text| match reader.format {
            InputFormat::Json => {
                let row = reader.fields.cells(text)?;
                let may_replace = !reader.schema.key.is_empty();
                reader.add_change(Op::Insert, None, Some(&row), Change { may_replace, ..metadata })
            }
            InputFormat::DebeziumJson => reader.add_envelope(text, metadata),
        })
    }

    /// Adds a record that has a key and no value. It deletes a row only in `json` with a primary key.
    pub fn push_tombstone(&mut self, key: &[u8], metadata: Change) -> Result<(), Box<UnreadableRecord>> {
        if self.format != InputFormat::Json || self.schema.key.is_empty() {
            return Ok(());
        }
        self.add_or_undo(key, metadata, |reader, text| {
            let row = reader.fields.cells(text)?;
            reader.add_change(Op::Delete, Some(&row), None, metadata)
        })
    }

    /// Describes a binary record that could not be turned into JSON.
    pub fn unreadable_binary(&self, record: &[u8], metadata: Change, cause: &str) -> Box<UnreadableRecord> {
        let kept = &record[..record.len().min(MAX_DEAD_LETTER_BYTES / 2)];
        self.unreadable(hex::encode(kept), metadata, RecordError::new(cause))
    }

    /// Warns of the columns that no record has named, since a misspelt column would otherwise be NULL silently.
    pub fn warn_of_unseen_columns(&mut self) {
        let unseen = std::mem::take(&mut self.unseen_columns);
        if self.rows_seen == 0 {
            return;
        }
        for index in unseen {
            let name = &self.schema.columns[index].name;
            let id = &self.schema.id;
            tracing::warn!("no record of {id} so far has a field `{name}`, so that column is NULL");
        }
    }

    /// Returns the changes so far, and starts a new batch.
    pub fn finish(&mut self) -> Result<ChangeBatch> {
        ChangeBatch::gather(&self.schema, &self.rows.finish()?, self.changes.drain(..))
    }

    /// Calls `add` with the record's text. If that fails, the changes that it has added are taken back.
    fn add_or_undo(
        &mut self,
        record: &[u8],
        metadata: Change,
        add: impl FnOnce(&mut Self, &str) -> Result<(), RecordError>,
    ) -> Result<(), Box<UnreadableRecord>> {
        let earlier_changes = self.changes.len();
        let outcome = match simdutf8::basic::from_utf8(record) {
            Ok(text) => add(self, text.strip_prefix('\u{feff}').unwrap_or(text)),
            Err(_) => Err(RecordError::new("the record is not UTF-8")),
        };
        let Err(error) = outcome else { return Ok(()) };

        self.changes.truncate(earlier_changes);
        let kept = &record[..record.len().min(MAX_DEAD_LETTER_BYTES)];
        Err(self.unreadable(String::from_utf8_lossy(kept).into_owned(), metadata, error))
    }

    fn unreadable(&self, record: String, metadata: Change, error: RecordError) -> Box<UnreadableRecord> {
        Box::new(UnreadableRecord {
            table: self.schema.id.clone(),
            change: metadata,
            key: Vec::new(),
            column: error.column.map(|index| self.schema.columns[index].name.clone()),
            cause: error.cause,
            record,
        })
    }

    fn add_envelope(&mut self, text: &str, metadata: Change) -> Result<(), RecordError> {
        let mut envelope: Envelope = serde_json::from_str(text)?;
        if let Some(payload) = envelope.payload.take() {
            envelope = *payload;
        }
        let old = envelope.before.map(|row| self.fields.cells(row.get())).transpose()?;
        let new = envelope.after.map(|row| self.fields.cells(row.get())).transpose()?;

        match (envelope.op.as_deref(), old, new) {
            (Some("r"), _, Some(new)) => self.add_change(Op::Read, None, Some(&new), metadata),
            (Some("c"), _, Some(new)) => self.add_change(Op::Insert, None, Some(&new), metadata),
            // An update never changes a key here, so such a record becomes a delete and an insert.
            (Some("u"), Some(old), Some(new)) if self.schema.key.iter().any(|&key| old[key] != new[key]) => {
                self.add_change(Op::Delete, Some(&old), None, metadata)?;
                self.add_change(Op::Insert, None, Some(&new), metadata)
            }
            (Some("u"), None, Some(_)) if self.schema.key.is_empty() => {
                Err(RecordError::new("an update has no `before`, and the table has no `primary-keys`"))
            }
            (Some("u"), old, Some(new)) => self.add_change(Op::Update, old.as_ref(), Some(&new), metadata),
            (Some("d"), Some(old), _) => self.add_change(Op::Delete, Some(&old), None, metadata),
            (Some("t"), ..) => Err(RecordError::new("the record is a TRUNCATE, which cannot be applied from here")),
            _ => Err(RecordError::new("the record is not debezium-json, with `op` and the rows that it needs")),
        }
    }

    fn add_change<'a>(
        &mut self,
        op: Op,
        old: Option<&Cells<'a>>,
        new: Option<&Cells<'a>>,
        metadata: Change,
    ) -> Result<(), RecordError> {
        if let Some(&first_field) = self.key_fields.first()
            && !old.iter().chain(&new).all(|cells| self.matches_record_key(cells))
        {
            let cause = "the record's key is not made of the row's `key.fields`";
            return Err(RecordError::in_column(first_field, cause));
        }

        let is_partial = op == Op::Delete && old.is_some_and(|old| self.has_only_key(old));
        let old = old.map(|cells| self.add_row(cells, RowImage::Old)).transpose()?;
        let new = new.map(|cells| self.add_row(cells, RowImage::New)).transpose()?;
        self.changes.push(Change { op, old, new, is_partial, ..metadata });
        Ok(())
    }

    fn matches_record_key(&self, cells: &Cells) -> bool {
        let Some(key) = &self.record_key else { return false };
        key_fields::is_key_of_row(key, &self.key_fields, &self.schema, cells)
    }

    /// Whether the table has columns beside its primary key, and all of those are missing or null.
    fn has_only_key(&self, cells: &Cells) -> bool {
        let key = &self.schema.key;
        if key.is_empty() || key.len() >= cells.len() {
            return false;
        }
        cells.iter().enumerate().all(|(index, cell)| key.contains(&index) || cell.is_none_or(|json| json == "null"))
    }

    /// Returns the row's number. A row that fails is still added, so that the columns keep the same length.
    fn add_row(&mut self, cells: &Cells, image: RowImage) -> Result<u32, RecordError> {
        let mut first_error = None;
        let columns = self.rows.columns.iter_mut().zip(&self.schema.columns);
        for (index, ((builder, column), cell)) in columns.zip(&cells[..]).enumerate() {
            let is_required = || !column.nullable && (image == RowImage::New || self.schema.key.contains(&index));
            let outcome = match cell.unwrap_or("null") {
                "null" if is_required() => Err("it is missing or null"),
                json => value::push(builder, &column.ty, json),
            };
            if let Err(cause) = outcome {
                builder.push_null();
                first_error.get_or_insert_with(|| RecordError::in_column(index, cause));
            }
        }

        if image == RowImage::New && !self.unseen_columns.is_empty() {
            self.note_seen_columns(cells);
        }
        match first_error {
            Some(error) => Err(error),
            None => Ok(self.rows.rows() as u32 - 1),
        }
    }

    fn note_seen_columns(&mut self, cells: &Cells) {
        self.unseen_columns.retain(|&index| cells[index].is_none());
        self.rows_seen += 1;
        if self.rows_seen == ROWS_BEFORE_WARNING {
            self.warn_of_unseen_columns();
        }
    }
}
