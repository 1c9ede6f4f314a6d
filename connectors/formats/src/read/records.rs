//! Reads the records of one table, in any format.
//!
//! **Invariant.** A record that is turned down adds no change.

use std::sync::Arc;

use pipeline_api::{Change, ChangeBatch, Op, Result, TableSchema, UnreadableRecord};

use super::adder::Adder;
use super::csv::CsvReader;
use super::envelope::{Envelope, RawChange};
use super::fields::{Cells, FieldFinder, RecordError};
use super::keys;
use super::layouts::{Layout, Layouts, Wrapper};
use super::metadata::{self, Metadata};
use super::record::{Record, Rejection};
use super::rows::{ChangeCollector, Dialect};
use super::writer_schema::WriterSchema;
use crate::{DeclaredFormat, DeclaredTable};

/// A dead letter holds at most this many bytes of its record.
const MAX_DEAD_LETTER_BYTES: usize = 64 << 10;

/// Why a record is turned down, before that is put in words.
enum Failure {
    Record(RecordError),
    Rejected(Rejection),
}

impl From<RecordError> for Failure {
    fn from(error: RecordError) -> Self {
        Self::Record(error)
    }
}

pub struct RecordReader {
    table: DeclaredTable,
    fields: FieldFinder,
    csv: CsvReader,
    layouts: Layouts,
    /// The layout of a record that has no schema.
    declared: Arc<Layout>,
    /// A record may have a schema around it, and not merely columns of those names.
    may_be_wrapped: bool,
    /// The last value was a row, and not a change.
    has_plain_rows: bool,
    collector: ChangeCollector,
}

impl RecordReader {
    pub fn new(table: &DeclaredTable) -> Self {
        let declared = match table.format {
            DeclaredFormat::CanalJson => Layout::canal(table),
            DeclaredFormat::Json => Layout::declared(table, false),
            DeclaredFormat::DebeziumJson => Layout::declared(table, true),
            _ => Layout::default(),
        };
        let has_wrapper_columns = table.schema.names().any(|name| ["schema", "payload"].contains(&name));
        Self {
            fields: FieldFinder::new(&table.schema),
            csv: CsvReader::new(&table.csv, table.value_columns()),
            layouts: Layouts::default(),
            declared: Arc::new(declared),
            may_be_wrapped: table.follows_records || table.format != DeclaredFormat::Json || !has_wrapper_columns,
            has_plain_rows: false,
            collector: ChangeCollector::new(&table.schema),
            table: table.clone(),
        }
    }

    /// For records whose values are spelt as in plain JSON, whatever their format.
    pub fn plain(schema: &Arc<TableSchema>, format: DeclaredFormat) -> Self {
        Self { declared: Arc::default(), ..Self::new(&DeclaredTable::plain(schema.clone(), format)) }
    }

    pub fn table(&self) -> &DeclaredTable {
        &self.table
    }

    pub fn is_empty(&self) -> bool {
        self.collector.changes.is_empty()
    }

    /// How many changes it has.
    pub fn len(&self) -> usize {
        self.collector.changes.len()
    }

    /// Takes back the changes after the first `length`.
    pub fn truncate(&mut self, length: usize) {
        self.collector.changes.truncate(length);
    }

    /// Warns of the columns that no record has named.
    pub fn warn_of_unseen_columns(&mut self) {
        self.collector.warn_of_unseen_columns();
    }

    /// Returns the changes so far, and starts a new batch.
    pub fn finish(&mut self) -> Result<ChangeBatch> {
        self.collector.finish()
    }

    /// Adds the changes of a record that has nothing but its value, whichever table it names.
    pub fn push_value(&mut self, value: &[u8], change: Change) -> Result<(), Box<UnreadableRecord>> {
        let mut outcome = self.push(&Record { value: Some(value), change, ..Record::default() });
        if let Err(Rejection::Origin(name)) = &outcome {
            outcome = self.push(&Record { value: Some(value), change, origin: Some(name), ..Record::default() });
        }
        match outcome {
            Err(Rejection::Unreadable(record)) => Err(record),
            _ => Ok(()),
        }
    }

    /// Adds the changes of a record, or none of them.
    #[inline]
    pub fn push(&mut self, record: &Record) -> Result<(), Rejection> {
        let earlier_changes = self.collector.changes.len();
        let outcome = match record.value {
            Some(value) => self.add_value(value, record),
            None => self.add_tombstone(record),
        };
        outcome.map_err(|failure| {
            self.collector.changes.truncate(earlier_changes);
            match failure {
                Failure::Record(error) => Rejection::Unreadable(self.describe(record, error)),
                Failure::Rejected(rejection) => rejection,
            }
        })
    }

    /// Describes a record whose schema could not be had.
    pub fn unreadable(&self, record: &Record, cause: &str) -> Box<UnreadableRecord> {
        self.describe(record, RecordError::new(cause))
    }

    fn describe(&self, record: &Record, error: RecordError) -> Box<UnreadableRecord> {
        let bytes = record.value.or(record.key).unwrap_or_default();
        let start = |length: usize| &bytes[..bytes.len().min(length)];
        let is_binary = matches!(self.table.format, DeclaredFormat::AvroConfluent | DeclaredFormat::Protobuf);
        let decoded = || record.value_schema.or(self.table.writer.as_ref())?.to_json(record.value?).ok();
        Box::new(UnreadableRecord {
            table: self.table.id().clone(),
            change: record.change,
            key: Vec::new(),
            column: error.column.map(|index| self.table.schema.columns[index].name.clone()),
            cause: error.cause,
            record: match is_binary.then(decoded) {
                Some(Some(json)) if json.len() <= MAX_DEAD_LETTER_BYTES => json,
                Some(_) => hex::encode(start(MAX_DEAD_LETTER_BYTES / 2)),
                None => String::from_utf8_lossy(start(MAX_DEAD_LETTER_BYTES)).into_owned(),
            },
        })
    }

    #[inline]
    fn add_value(&mut self, value: &[u8], record: &Record) -> Result<(), Failure> {
        match self.table.format {
            DeclaredFormat::Csv => self.add_csv(value, record),
            DeclaredFormat::Raw => self.add_raw(value, record),
            DeclaredFormat::AvroConfluent | DeclaredFormat::Protobuf => {
                let no_schema = || RecordError::new("the record does not start with a schema's id, as Confluent's do");
                let writer = record.value_schema.or(self.table.writer.as_ref()).ok_or_else(no_schema)?;
                let json = writer.to_json(value).map_err(RecordError::new)?;
                let layout = self.layouts.of_writer(&self.table, writer);
                let format = if writer.is_envelope() { DeclaredFormat::DebeziumJson } else { DeclaredFormat::Json };
                self.add_json(&json, format, Some(&layout), record)
            }
            format => {
                let text = as_text(value)?;
                let wrapper = Wrapper::parse(text).filter(|_| self.may_be_wrapped);
                // Kafka Connect writes this for a tombstone that has a schema, as a flattened delete has.
                let is_null = wrapper.as_ref().map_or(text, |wrapper| wrapper.payload.get()) == "null";
                if is_null && !self.table.schema.key.is_empty() {
                    return self.add_tombstone(record);
                }
                let Some(wrapper) = wrapper else {
                    return self.add_json(text, format, None, record);
                };
                let layout = self.layouts.of_wrapper(&self.table, &wrapper)?;
                self.add_json(wrapper.payload.get(), format, Some(&layout), record)
            }
        }
    }

    /// `layout` is that of the record's own schema, if it has one.
    #[inline]
    fn add_json(
        &mut self,
        text: &str,
        format: DeclaredFormat,
        layout: Option<&Layout>,
        record: &Record,
    ) -> Result<(), Failure> {
        let envelope = match format {
            DeclaredFormat::DebeziumJson => Some(Envelope::debezium(text, self.table.origin.is_some())?),
            DeclaredFormat::CanalJson => Some(Envelope::canal(text)?),
            DeclaredFormat::MaxwellJson => Some(Envelope::maxwell(text)?),
            _ => None,
        };
        if let Some(envelope) = &envelope
            && !self.is_own(envelope, record)?
        {
            return Ok(());
        }
        if let Some(schema) = layout.and_then(|layout| layout.needed_schema.clone()) {
            return Err(Failure::Rejected(Rejection::Schema(schema)));
        }
        if self.table.follows_records && layout.is_none() {
            return Err(RecordError::new("the record has no schema, so the table needs `columns`").into());
        }

        if let Some([RawChange { op: Op::Delete, old: None, .. }]) = envelope.as_ref().map(|own| &own.changes[..]) {
            if self.table.schema.key.is_empty() {
                return Err(RecordError::new("a delete has no old row, and the table needs `primary-keys`").into());
            }
            return Ok(self.add_delete_by_key(record, false)?);
        }
        self.has_plain_rows = envelope.is_none();

        // Another writer than Canal has its values as plain JSON in that format.
        let is_plain = format == DeclaredFormat::CanalJson && envelope.as_ref().is_some_and(|own| !own.is_from_canal);
        let metadata = self.metadata(record)?;
        let dialect = Dialect {
            spellings: if is_plain { &[] } else { &layout.unwrap_or(&self.declared).spellings },
            may_have_placeholders: format == DeclaredFormat::DebeziumJson || !self.table.schema.key.is_empty(),
        };
        let Self { table, fields, collector, .. } = self;
        let mut adder = Adder { table, fields, collector, record, dialect, metadata: &metadata };
        Ok(match &envelope {
            Some(envelope) => {
                envelope.changes.iter().try_for_each(|change| adder.add_change(change, envelope.old_rows))
            }
            None => adder.add_object(text),
        }?)
    }

    /// Whether the record has changes of this table.
    fn is_own(&self, envelope: &Envelope, record: &Record) -> Result<bool, Failure> {
        if envelope.changes.is_empty() && !envelope.truncates {
            return Ok(false);
        }
        match &self.table.origin {
            Some(selector) if !envelope.origin.matches(selector) => return Ok(false),
            None if let Some(name) = envelope.origin.name().filter(|name| Some(&**name) != record.origin) => {
                return Err(Failure::Rejected(Rejection::Origin(name)));
            }
            _ => {}
        }
        if envelope.truncates {
            return Err(RecordError::new("the record is a TRUNCATE, which cannot be applied from here").into());
        }
        Ok(true)
    }

    fn add_csv(&mut self, value: &[u8], record: &Record) -> Result<(), Failure> {
        for row in self.csv.rows(as_text(value)?.as_bytes(), &self.table.schema)? {
            self.add_cells(&Vec::from_iter(row.iter().map(Option::as_deref)), record)?;
        }
        Ok(())
    }

    fn add_raw(&mut self, value: &[u8], record: &Record) -> Result<(), Failure> {
        let column = self.table.value_columns().next().unwrap_or_default();
        let mut json = Vec::new();
        metadata::write_text(Some(value), &self.table.schema.columns[column].ty, &mut json)
            .map_err(|cause| RecordError::in_column(column, cause))?;
        let mut cells = self.fields.no_cells();
        cells[column] = Some(as_text(&json)?);
        self.add_cells(&cells, record)
    }

    /// Adds a row whose values are plain.
    fn add_cells(&mut self, cells: &[Option<&str>], record: &Record) -> Result<(), Failure> {
        let metadata = self.metadata(record)?;
        let cells = Cells::from_slice(cells);
        let Self { table, fields, collector, .. } = self;
        let dialect = Dialect { spellings: &[], may_have_placeholders: false };
        Ok(Adder { table, fields, collector, record, dialect, metadata: &metadata }.add_row(cells)?)
    }

    /// A record that has a key and no value deletes the row of that key.
    fn add_tombstone(&mut self, record: &Record) -> Result<(), Failure> {
        let format = self.table.format;
        // Such a key does not tell which table it is of, or is no row's.
        let is_untold =
            self.table.origin.is_some() || [DeclaredFormat::CanalJson, DeclaredFormat::MaxwellJson].contains(&format);
        if self.table.schema.key.is_empty() || is_untold {
            return Ok(());
        }
        let is_of_debezium = record.key_schema.is_some_and(|key| key.is_of_debezium()) && !self.has_plain_rows;
        let follows_delete = format == DeclaredFormat::DebeziumJson || is_of_debezium;
        match self.add_delete_by_key(record, follows_delete) {
            // Debezium's tombstone follows a delete that has all it needs, so its key may be of other columns.
            Err(_) if follows_delete => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    fn add_delete_by_key(&mut self, record: &Record, follows_delete: bool) -> Result<(), RecordError> {
        let key = record.key.ok_or_else(|| RecordError::new("the record has neither a key nor a value"))?;
        let metadata = self.metadata(record)?;
        let from_value: Vec<usize> =
            self.table.value_columns().filter(|index| self.table.schema.key.contains(index)).collect();
        let mut layout = self.declared.clone();
        let decoded = self.decoded_key(record, from_value.first().copied())?;
        let bare;
        let mut cells = self.fields.no_cells();

        if !from_value.is_empty() {
            let mut text = decoded.as_deref().map_or_else(|| as_text(key), Ok)?;
            if let Some(writer) = record.key_schema {
                layout = self.layouts.of_writer(&self.table, writer);
            } else if let Some(wrapper) = Wrapper::parse(text) {
                layout = self.layouts.of_wrapper(&self.table, &wrapper)?;
                text = wrapper.payload.get();
            }
            match from_value[..] {
                [column] if !text.trim_start().starts_with('{') => {
                    bare = keys::bare_value(text);
                    cells[column] = Some(&bare);
                    layout = Arc::default();
                }
                _ => cells = self.fields.cells(text)?,
            }
        }

        let Self { table, fields, collector, .. } = self;
        let dialect = Dialect { spellings: &layout.spellings, may_have_placeholders: false };
        let is_partial = table.schema.key.len() < cells.len();
        let change = Change { op: Op::Delete, is_partial, may_replace: follows_delete, ..record.change };
        Adder { table, fields, collector, record, dialect, metadata: &metadata }.add(change, Some(cells), None)
    }

    /// The JSON of a key that has a schema or is binary. `column` is the one that a bare key is the value of.
    fn decoded_key(&self, record: &Record, column: Option<usize>) -> Result<Option<String>, RecordError> {
        let Some(key) = record.key else { return Ok(None) };
        if let Some(writer) = record.key_schema {
            return WriterSchema::to_json(writer, key).map(Some).map_err(RecordError::new);
        }
        let column = column.filter(|_| self.table.has_binary_keys);
        column.and_then(|column| keys::binary_number(key, &self.table.schema.columns[column].ty)).transpose()
    }

    #[inline]
    fn metadata(&self, record: &Record) -> Result<Vec<String>, RecordError> {
        let json = |(column, metadata): &(usize, Metadata)| {
            let key = if *metadata == Metadata::Key { self.decoded_key(record, Some(*column))? } else { None };
            let json = metadata.json(&self.table.schema.columns[*column].ty, record, key.as_deref());
            json.map_err(|cause| RecordError::in_column(*column, cause))
        };
        if self.table.metadata.is_empty() { Ok(Vec::new()) } else { self.table.metadata.iter().map(json).collect() }
    }
}

fn as_text(bytes: &[u8]) -> Result<&str, RecordError> {
    let text = simdutf8::basic::from_utf8(bytes).map_err(|_| RecordError::new("the record is not UTF-8"))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}
