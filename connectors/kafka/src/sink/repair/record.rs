//! Takes a record of any format apart, and makes a new one of its rows.
//!
//! Every format but plain JSON has a head, two places for rows, and a tail that tells the kind of change. An old record's
//! head and row stay as they are in a new one, so that they still fit the schema which the head holds or names.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatch;
use pipeline_api::{Change, ChangeBatch, Changes, Op, Result, SourceName, TableId, TableSchema};
use pipeline_formats::ValueFormat;
use pipeline_formats::WriterSchema;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::sink::encoder::Encoder;
use crate::sink::record_config::RecordConfig;
use crate::sink::verify::parse::without_schema;
use pipeline_registry::Registry;

/// A record in Confluent's format starts with a zero byte and the id of its schema.
const AVRO_PREFIX_BYTES: usize = 5;
const AVRO_NULL: &[u8] = &[0];

/// A record's value.
pub struct Value<'a> {
    bytes: &'a [u8],
    /// `before` and `after`, or Canal's `old` and `data`. Plain JSON has only the second.
    places: [Range<usize>; 2],
    /// The change's rows, as JSON objects.
    pub old_row: Option<Cow<'a, [u8]>>,
    pub new_row: Option<Cow<'a, [u8]>>,
}

impl<'a> Value<'a> {
    /// All that comes before the rows. Rows of records with the same head can take each other's place.
    pub fn head(&self) -> &'a [u8] {
        &self.bytes[..self.places[0].start]
    }

    /// The new row as the record holds it.
    pub fn encoded_row(&self) -> &'a [u8] {
        &self.bytes[self.places[1].clone()]
    }

    fn with(&self, first: &[u8], second: &[u8], tail: &[u8]) -> Vec<u8> {
        let between = &self.bytes[self.places[0].end..self.places[1].start];
        [self.head(), first, between, second, tail].concat()
    }
}

/// A record's key.
pub struct Key<'a> {
    /// The schema, or its id, that comes before the fields.
    pub head: &'a [u8],
    pub json: Cow<'a, [u8]>,
}

#[derive(Deserialize)]
struct JsonPlaces<'a> {
    #[serde(borrow, alias = "old")]
    before: &'a RawValue,
    #[serde(alias = "data")]
    after: &'a RawValue,
    /// Only Canal has this.
    #[serde(rename = "type")]
    kind: Option<&'a str>,
}

/// Reads the records of one sink. A method returns `None` for one that is not in the sink's format.
pub struct RecordParser {
    config: RecordConfig,
    registry: Option<Registry>,
}

impl RecordParser {
    pub fn new(config: &RecordConfig) -> Result<Self> {
        Ok(Self { config: config.clone(), registry: config.registry.as_ref().map(Registry::new).transpose()? })
    }

    pub fn key<'a>(&mut self, bytes: &'a [u8]) -> Result<Option<Key<'a>>> {
        let Some(registry) = &mut self.registry else {
            let json = without_schema(&self.config, bytes);
            return Ok(Some(Key { head: &bytes[..span_of(json, bytes).start], json: json.into() }));
        };
        let found = registry.schema_of(bytes)?;
        let Some(schema) = found.as_deref().ok().and_then(WriterSchema::as_avro) else { return Ok(None) };
        let (head, avro) = bytes.split_at(AVRO_PREFIX_BYTES);
        Ok(schema.to_json(avro).map(|json| Key { head, json: json.into() }))
    }

    pub fn value<'a>(&mut self, bytes: &'a [u8]) -> Result<Option<Value<'a>>> {
        let Some(registry) = &mut self.registry else { return Ok(self.json_value(bytes)) };
        let found = registry.schema_of(bytes)?;
        let Some(schema) = found.as_deref().ok().and_then(WriterSchema::as_avro) else { return Ok(None) };
        let Some([before, after]) = schema.envelope_rows(&bytes[AVRO_PREFIX_BYTES..]) else { return Ok(None) };

        let middle = AVRO_PREFIX_BYTES + before.encoded_bytes;
        let places = [AVRO_PREFIX_BYTES..middle, middle..middle + after.encoded_bytes];
        let row = |json: Vec<u8>| (json != b"null").then(|| json.into());
        Ok(Some(Value { bytes, places, old_row: row(before.json), new_row: row(after.json) }))
    }

    fn json_value<'a>(&self, bytes: &'a [u8]) -> Option<Value<'a>> {
        if self.config.is_plain_json() {
            return Some(Value { bytes, places: [0..0, 0..bytes.len()], old_row: None, new_row: Some(bytes.into()) });
        }
        let JsonPlaces { before, after, kind } = serde_json::from_slice(without_schema(&self.config, bytes)).ok()?;
        let places = [before, after].map(|row| span_of(row.get().as_bytes(), bytes));
        if places[0].end > places[1].start {
            return None;
        }

        // Canal has each row in an array, and a deleted one in the second place.
        let row = |json: &'a RawValue| {
            let json = json.get();
            let object = json.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(json);
            (object != "null").then(|| object.as_bytes().into())
        };
        let (old_row, new_row) = if kind == Some("DELETE") { (row(after), None) } else { (row(before), row(after)) };
        Some(Value { bytes, places, old_row, new_row })
    }

    /// Whether a record that has been put together is whole. An old head may name another program's Avro schema.
    pub fn is_valid(&mut self, bytes: &[u8]) -> Result<bool> {
        let Some(registry) = &mut self.registry else { return Ok(true) };
        Ok(registry.schema_of(bytes)?.is_ok_and(|schema| schema.to_json(bytes).is_ok()))
    }
}

/// Where `part` lies in `whole`, of which it is a slice.
fn span_of(part: &[u8], whole: &[u8]) -> Range<usize> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}

/// Makes the values of the changes that a repair finds.
pub struct Composer {
    format: ValueFormat,
    null: &'static [u8],
    insert_tail: Vec<u8>,
    update_tail: Vec<u8>,
    delete_tail: Vec<u8>,
}

impl Composer {
    /// The changes are to say that they happened at `time`.
    pub fn new(
        config: &RecordConfig,
        schema: &Arc<TableSchema>,
        source: &SourceName,
        origin: &TableId,
        time: i64,
    ) -> Self {
        let batch = no_rows(schema);
        let encoder = Encoder::new(config, &batch, source, origin);
        let json_parser = RecordParser { config: config.clone(), registry: None };
        let is_avro = config.registry.is_some();

        let tail = |op| {
            let mut bytes = Vec::new();
            encoder.value(&Change { op, time, ..Change::default() }, &mut bytes);
            let start = if is_avro {
                AVRO_PREFIX_BYTES + 2 * AVRO_NULL.len()
            } else {
                json_parser.json_value(&bytes).map_or(0, |value| value.places[1].end)
            };
            bytes.split_off(start)
        };
        Self {
            format: config.format,
            null: if is_avro { AVRO_NULL } else { b"null" },
            insert_tail: tail(Op::Insert),
            update_tail: tail(Op::Update),
            delete_tail: tail(Op::Delete),
        }
    }

    pub fn insert(&self, read: &Value) -> Vec<u8> {
        match self.format {
            ValueFormat::Json => read.bytes.to_vec(),
            _ => read.with(self.null, read.encoded_row(), &self.insert_tail),
        }
    }

    /// `old_row` is the [`Value::encoded_row`] of a record with the same head.
    pub fn update(&self, old_row: &[u8], read: &Value) -> Vec<u8> {
        read.with(old_row, read.encoded_row(), &self.update_tail)
    }

    /// The delete of the row that `last` has left. In plain JSON it has no value.
    pub fn delete(&self, last: &Value) -> Option<Vec<u8>> {
        match self.format {
            ValueFormat::Json => None,
            ValueFormat::CanalJson => Some(last.with(self.null, last.encoded_row(), &self.delete_tail)),
            _ => Some(last.with(last.encoded_row(), self.null, &self.delete_tail)),
        }
    }
}

/// A batch for an encoder that is only asked about the table.
pub fn no_rows(schema: &Arc<TableSchema>) -> ChangeBatch {
    let rows = RecordBatch::new_empty(schema.arrow());
    ChangeBatch { schema: schema.clone(), rows, changes: Changes::Logged(Vec::new()) }
}
