//! Takes apart a record in any of the JSON formats.

use std::collections::HashMap;
use std::ops::Range;

use pipeline_api::{Column, Result, TableSchema};
use pipeline_formats::ValueFormat;
use pipeline_formats::connect::Encoding;
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::client::topic_reader::{READ_TIMEOUT, TopicReader};
use crate::sink::record_config::RecordConfig;

/// A row or a key, with the JSON of each field.
pub type Object<'a> = HashMap<String, &'a RawValue>;

/// One text for each of a table's columns, or `None` where the object has no such field.
pub type Cells = Vec<Option<String>>;

/// A change in Debezium's form, into which the other formats are brought.
#[derive(Deserialize)]
pub struct Envelope<'a> {
    #[serde(borrow)]
    pub before: Option<Object<'a>>,
    pub after: Option<Object<'a>>,
    op: &'a str,
}

impl Envelope<'_> {
    pub fn is_truncate(&self) -> bool {
        self.op == "t"
    }
}

#[derive(Deserialize)]
struct CanalChange<'a> {
    #[serde(borrow)]
    old: Option<[Object<'a>; 1]>,
    data: [Object<'a>; 1],
    #[serde(rename = "type")]
    op: &'a str,
}

#[derive(Deserialize)]
struct WithSchema<'a> {
    #[serde(borrow)]
    payload: &'a RawValue,
}

/// Returns `None` for a record that is not in the sink's format.
pub fn envelope<'a>(config: &RecordConfig, record: &'a BorrowedMessage) -> Option<Envelope<'a>> {
    let Some(value) = record.payload() else {
        return Some(Envelope { before: Some(key(config, record)?), after: None, op: "d" });
    };

    let json = without_schema(config, value);
    match config.format {
        ValueFormat::Json => Some(Envelope { before: None, after: Some(serde_json::from_slice(json).ok()?), op: "c" }),
        ValueFormat::CanalJson => {
            let CanalChange { old, data: [row], op } = serde_json::from_slice(json).ok()?;
            if op == "DELETE" {
                Some(Envelope { before: Some(row), after: None, op: "d" })
            } else {
                Some(Envelope { before: old.map(|[old]| old), after: Some(row), op: "u" })
            }
        }
        ValueFormat::DebeziumJson | ValueFormat::Print => serde_json::from_slice(json).ok(),
    }
}

/// The part of `offsets` that no record for a TRUNCATE has made void. It blocks.
pub fn after_last_truncate(
    config: &RecordConfig,
    reader: &TopicReader,
    partition: i32,
    offsets: Range<i64>,
) -> Result<Range<i64>> {
    let mut start = offsets.start;
    reader.read(partition, offsets.clone(), READ_TIMEOUT, |record| {
        if envelope(config, record).is_some_and(|envelope| envelope.is_truncate()) {
            start = record.offset() + 1;
        }
        Ok(())
    })?;
    Ok(start..offsets.end)
}

/// Returns `None` unless the record's key is a JSON object.
pub fn key<'a>(config: &RecordConfig, record: &'a BorrowedMessage) -> Option<Object<'a>> {
    serde_json::from_slice(without_schema(config, record.key()?)).ok()
}

/// The table that a record in a shared topic says it is of.
pub fn table_in_key(config: &RecordConfig, record: &BorrowedMessage) -> Option<String> {
    let key = key(config, record)?;
    serde_json::from_str(key.get("TableId")?.get()).ok()
}

pub fn without_schema<'a>(config: &RecordConfig, json: &'a [u8]) -> &'a [u8] {
    let has_schemas = config.connect.is_some_and(|format| format.encoding == Encoding::JsonWithSchemas);
    if has_schemas && let Ok(whole) = serde_json::from_slice::<WithSchema>(json) {
        return whole.payload.get().as_bytes();
    }
    json
}

pub fn cells(schema: &TableSchema, object: &Object) -> Cells {
    let cell = |column: &Column| Some(normalize(column, object.get(&column.name)?.get()).to_owned());
    schema.columns.iter().map(cell).collect()
}

/// A number counts as the same after its column has gained digits, or has become text.
fn normalize<'a>(column: &Column, json: &'a str) -> &'a str {
    if let Some(text) = json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        // The text `null` keeps its quotes, to differ from NULL.
        return if text == "null" { json } else { text };
    }
    if column.ty.is_number() { without_trailing_zeros(json) } else { json }
}

pub fn without_trailing_zeros(number: &str) -> &str {
    if number.contains('.') && !number.contains(['e', 'E']) {
        return number.trim_end_matches('0').trim_end_matches('.');
    }
    number
}
