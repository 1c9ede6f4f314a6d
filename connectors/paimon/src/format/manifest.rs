//! Manifests, which add and delete data files, and the lists of them.
//!
//! Records stay Avro values, because those of other writers must be repeated with every field as it is.

use std::sync::LazyLock;

use apache_avro::types::Value;
use apache_avro::{AvroResult, Codec, Reader, Schema, Writer, ZstandardSettings};
use pipeline_api::now_micros;
use serde::{Deserialize, Serialize};

use super::binary_row;

const VERSION: i32 = 2;
const ADD: i32 = 0;
const DELETE: i32 = 1;

static MANIFEST: LazyLock<Schema> = LazyLock::new(|| parse(include_str!("manifest.avsc")));
static LIST: LazyLock<Schema> = LazyLock::new(|| parse(include_str!("manifest_list.avsc")));

fn parse(text: &str) -> Schema {
    Schema::parse_str(text).expect("the schemas beside this file are valid")
}

/// A file that the sink has written. Checkpoints store this. Keys and partitions are serialized binary rows.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NewFile {
    pub name: String,
    #[serde(with = "as_hex")]
    pub partition: Vec<u8>,
    pub bucket: i32,
    pub total_buckets: i32,
    pub schema_id: i64,
    pub bytes: i64,
    pub rows: i64,
    /// How many of the rows are deletes. A reader does not merge a lone file that claims to have none.
    pub deletes: i64,
    #[serde(with = "as_hex")]
    pub min_key: Vec<u8>,
    #[serde(with = "as_hex")]
    pub max_key: Vec<u8>,
    pub min_sequence: i64,
    pub max_sequence: i64,
}

mod as_hex {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&hex::encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        hex::decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

/// A record of a manifest.
#[derive(Clone)]
pub struct Entry(Value);

impl Entry {
    pub fn adding(file: &NewFile) -> Self {
        // Only for a key of one column are the first and the last key also each column's bounds.
        let key_stats = match binary_row::arity(&file.min_key) {
            1 => stats(file.min_key.clone(), file.max_key.clone(), vec![Value::Long(0)]),
            fields => unknown_stats(fields),
        };
        let description = record([
            ("_FILE_NAME", file.name.as_str().into()),
            ("_FILE_SIZE", file.bytes.into()),
            ("_ROW_COUNT", file.rows.into()),
            ("_MIN_KEY", Value::Bytes(file.min_key.clone())),
            ("_MAX_KEY", Value::Bytes(file.max_key.clone())),
            ("_KEY_STATS", key_stats),
            ("_VALUE_STATS", unknown_stats(0)),
            ("_VALUE_STATS_COLS", Value::Array(Vec::new())),
            ("_MIN_SEQUENCE_NUMBER", file.min_sequence.into()),
            ("_MAX_SEQUENCE_NUMBER", file.max_sequence.into()),
            ("_SCHEMA_ID", file.schema_id.into()),
            ("_LEVEL", 0.into()),
            ("_EXTRA_FILES", Value::Array(Vec::new())),
            ("_CREATION_TIME", Value::TimestampMillis(now_micros() / 1000)),
            ("_DELETE_ROW_COUNT", file.deletes.into()),
            ("_FILE_SOURCE", 0.into()),
        ]);
        Self(record([
            ("_VERSION", VERSION.into()),
            ("_KIND", ADD.into()),
            ("_PARTITION", Value::Bytes(file.partition.clone())),
            ("_BUCKET", file.bucket.into()),
            ("_TOTAL_BUCKETS", file.total_buckets.into()),
            ("_FILE", description),
        ]))
    }

    /// The entry that deletes this one's file.
    pub fn deleting(mut self) -> Self {
        if let Value::Record(fields) = &mut self.0
            && let Some((_, kind)) = fields.iter_mut().find(|(name, _)| name == "_KIND")
        {
            *kind = DELETE.into();
        }
        self
    }

    pub fn is_added(&self) -> bool {
        number(&self.0, "_KIND") == i64::from(ADD)
    }

    pub fn partition(&self) -> &[u8] {
        if let Value::Bytes(bytes) = field(&self.0, "_PARTITION") { bytes } else { &[] }
    }

    pub fn bucket(&self) -> i64 {
        number(&self.0, "_BUCKET")
    }

    pub fn total_buckets(&self) -> i64 {
        number(&self.0, "_TOTAL_BUCKETS")
    }

    fn file(&self) -> &Value {
        field(&self.0, "_FILE")
    }

    pub fn name(&self) -> &str {
        text(self.file(), "_FILE_NAME")
    }

    /// A compaction may move a file to another level by deleting it and adding it again.
    pub fn level(&self) -> i64 {
        number(self.file(), "_LEVEL")
    }

    pub fn bytes(&self) -> i64 {
        number(self.file(), "_FILE_SIZE")
    }

    pub fn rows(&self) -> i64 {
        number(self.file(), "_ROW_COUNT")
    }

    pub fn min_sequence(&self) -> i64 {
        number(self.file(), "_MIN_SEQUENCE_NUMBER")
    }

    pub fn max_sequence(&self) -> i64 {
        number(self.file(), "_MAX_SEQUENCE_NUMBER")
    }

    pub fn read_all(bytes: &[u8]) -> AvroResult<Vec<Self>> {
        Reader::with_schema(&MANIFEST, bytes)?.map(|record| record.map(Self)).collect()
    }

    pub fn write_all(entries: &[Self]) -> AvroResult<Vec<u8>> {
        write(&MANIFEST, entries.iter().map(|entry| &entry.0))
    }
}

/// A record of a list of manifests.
pub struct Manifest(Value);

impl Manifest {
    pub fn new(name: &str, bytes: usize, entries: &[Entry], schema_id: i64) -> Self {
        let added = entries.iter().filter(|entry| entry.is_added()).count() as i64;
        let partition_fields = entries.first().map_or(0, |entry| binary_row::arity(entry.partition()));
        Self(record([
            ("_VERSION", VERSION.into()),
            ("_FILE_NAME", name.into()),
            ("_FILE_SIZE", (bytes as i64).into()),
            ("_NUM_ADDED_FILES", added.into()),
            ("_NUM_DELETED_FILES", (entries.len() as i64 - added).into()),
            ("_PARTITION_STATS", unknown_stats(partition_fields)),
            ("_SCHEMA_ID", schema_id.into()),
        ]))
    }

    pub fn name(&self) -> &str {
        text(&self.0, "_FILE_NAME")
    }

    pub fn read_all(bytes: &[u8]) -> AvroResult<Vec<Self>> {
        Reader::with_schema(&LIST, bytes)?.map(|record| record.map(Self)).collect()
    }

    pub fn write_all(manifests: &[Self]) -> AvroResult<Vec<u8>> {
        write(&LIST, manifests.iter().map(|manifest| &manifest.0))
    }
}

/// Resolving a record orders its fields, wraps its unions and adds the defaults.
fn write<'a>(schema: &Schema, records: impl Iterator<Item = &'a Value>) -> AvroResult<Vec<u8>> {
    let mut writer = Writer::with_codec(schema, Vec::new(), Codec::Zstandard(ZstandardSettings::default()));
    for record in records {
        writer.append(record.clone().resolve(schema)?)?;
    }
    writer.into_inner()
}

fn record<const N: usize>(fields: [(&str, Value); N]) -> Value {
    Value::Record(fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect())
}

fn stats(min: Vec<u8>, max: Vec<u8>, null_counts: Vec<Value>) -> Value {
    record([
        ("_MIN_VALUES", Value::Bytes(min)),
        ("_MAX_VALUES", Value::Bytes(max)),
        ("_NULL_COUNTS", Value::Array(null_counts)),
    ])
}

/// Readers need an entry for each field, even where it tells nothing.
fn unknown_stats(fields: usize) -> Value {
    stats(binary_row::nulls(fields), binary_row::nulls(fields), vec![Value::Null; fields])
}

/// The reader has checked each record against the schema, so the fields are there with their types.
fn field<'a>(record: &'a Value, name: &str) -> &'a Value {
    let Value::Record(fields) = record else { return &Value::Null };
    fields.iter().find(|(own, _)| own == name).map_or(&Value::Null, |(_, value)| value)
}

fn number(record: &Value, name: &str) -> i64 {
    match field(record, name) {
        Value::Int(number) => (*number).into(),
        Value::Long(number) => *number,
        _ => 0,
    }
}

fn text<'a>(record: &'a Value, name: &str) -> &'a str {
    if let Value::String(text) = field(record, name) { text } else { "" }
}
