//! Encodes the keys and the envelopes of one batch.

use std::collections::HashSet;

use pipeline_api::calendar::MICROS_PER_DAY;
use pipeline_api::{Change, ChangeBatch, Column, ColumnType, RowError, TableSchema, now_micros};

use super::convert::{self, Converter};
use super::envelope::{self, SourceInfo};
use super::format::{ConnectFormat, Encoding};
use super::schema::{Datum, Field, Schema, Type};
use super::{avro, json};

/// Whether other tables may be written to a table's topic.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TopicUse {
    Exclusive,
    /// Each key starts with the table's id, so that the keys of two tables never meet.
    Shared,
}

/// Writes either the keys or the values of a batch.
struct Serializer {
    schema: Schema,
    encoding: Encoding,
    /// The bytes that come before each payload.
    prefix: Vec<u8>,
}

impl Serializer {
    fn new(schema: Schema, encoding: Encoding) -> Self {
        let mut prefix = Vec::new();
        match encoding {
            Encoding::Json => {}
            Encoding::JsonWithSchemas => {
                prefix.extend_from_slice(br#"{"schema":"#);
                json::write_schema(&schema, None, &mut prefix);
                prefix.extend_from_slice(br#","payload":"#);
            }
            // The real id comes later. Until then, records already have their true size.
            Encoding::Avro => prefix = avro_prefix(0),
        }
        Self { schema, encoding, prefix }
    }

    fn write(&self, datum: &Datum, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.prefix);
        match self.encoding {
            Encoding::Json => json::write_value(&self.schema, datum, out),
            Encoding::JsonWithSchemas => {
                json::write_value(&self.schema, datum, out);
                out.push(b'}');
            }
            Encoding::Avro => avro::write_value(&self.schema, datum, out),
        }
    }
}

/// Confluent's wire format starts with a zero byte and the schema's id.
fn avro_prefix(schema_id: u32) -> Vec<u8> {
    let mut prefix = vec![0];
    prefix.extend(schema_id.to_be_bytes());
    prefix
}

/// The columns to which Avro would give the name of an earlier column, or within which it would give two fields one name.
pub fn clashing_avro_names(schema: &TableSchema) -> impl Iterator<Item = &str> {
    let mut seen = HashSet::new();
    let clashes = move |column: &&Column| !seen.insert(avro::adjust_name(&column.name)) || has_clash(&column.ty);
    schema.columns.iter().filter(clashes).map(|column| column.name.as_str())
}

fn has_clash(ty: &ColumnType) -> bool {
    let mut seen = HashSet::new();
    match ty {
        ColumnType::Array(inner) | ColumnType::Map { value: inner, .. } => has_clash(inner),
        ColumnType::Row(fields) => {
            fields.iter().any(|field| !seen.insert(avro::adjust_name(&field.name)) || has_clash(&field.ty))
        }
        _ => false,
    }
}

pub struct ConnectEncoder<'a> {
    batch: &'a ChangeBatch,
    source: SourceInfo<'a>,
    topic_use: TopicUse,
    columns: Vec<Converter<'a>>,
    row_schema: Schema,
    key: Serializer,
    value: Serializer,
    now_micros: i64,
}

impl<'a> ConnectEncoder<'a> {
    /// `name` is what the names of the schemas start with.
    pub fn new(
        batch: &'a ChangeBatch,
        format: ConnectFormat,
        name: &str,
        source: SourceInfo<'a>,
        topic_use: TopicUse,
    ) -> Self {
        let mut columns = Vec::new();
        let mut row_fields = Vec::new();
        for (column, array) in batch.schema.columns.iter().zip(batch.rows.columns()) {
            let mut converter = convert::for_column(column, array.as_ref(), format.modes);
            converter.schema.name_structs(&format!("{name}.Value.{}", avro::adjust_name(&column.name)));
            row_fields.push(Field::new(&column.name, converter.schema.clone()));
            columns.push(converter);
        }

        let mut key_fields = Vec::new();
        if topic_use == TopicUse::Shared {
            key_fields.push(Field::new("TableId", Schema::of(Type::String)));
        }
        key_fields.extend(batch.schema.key.iter().map(|&index| row_fields[index].clone()));

        let row_schema = Schema::named_struct(format!("{name}.Value"), row_fields).optional();
        let key = Serializer::new(Schema::named_struct(format!("{name}.Key"), key_fields), format.encoding);
        let value = Serializer::new(envelope::schema(name, &row_schema, &source), format.encoding);
        Self { batch, source, topic_use, columns, row_schema, key, value, now_micros: now_micros() }
    }

    pub fn has_key(&self) -> bool {
        self.topic_use == TopicUse::Shared || !self.batch.schema.key.is_empty()
    }

    pub fn avro_key_schema(&self) -> String {
        avro::schema_text(&self.key.schema)
    }

    pub fn avro_value_schema(&self) -> String {
        avro::schema_text(&self.value.schema)
    }

    /// Takes the id that a registry has given to [`Self::avro_key_schema`].
    pub fn set_key_schema_id(&mut self, id: u32) {
        self.key.prefix = avro_prefix(id);
    }

    /// Takes the id that a registry has given to [`Self::avro_value_schema`].
    pub fn set_value_schema_id(&mut self, id: u32) {
        self.value.prefix = avro_prefix(id);
    }

    /// What each key has before its fields: its schema, the id of that, or nothing.
    pub fn key_head(&self) -> &[u8] {
        &self.key.prefix
    }

    /// How many nanoseconds a unit of this column stands for, if it holds dates or timestamps as numbers.
    pub fn nanos_per_unit(&self, column: usize) -> Option<i64> {
        match self.columns[column].schema.name.as_deref()?.rsplit('.').next()? {
            "Date" => Some(MICROS_PER_DAY * 1000),
            "Timestamp" => Some(1_000_000),
            "MicroTimestamp" => Some(1000),
            "NanoTimestamp" => Some(1),
            _ => None,
        }
    }

    /// An upper bound of the bytes that a record takes beside its rows.
    pub fn max_overhead(&self) -> usize {
        /// JSON writes a control character as six bytes.
        const MAX_ESCAPE_BYTES: usize = 6;
        const ENVELOPE_BYTES: usize = 1024;
        self.key.prefix.len() + self.value.prefix.len() + MAX_ESCAPE_BYTES * self.source.server.len() + ENVELOPE_BYTES
    }

    /// The changes with a value that its Connect type cannot hold. No record may be made of those.
    pub fn row_errors(&self) -> Vec<RowError> {
        let fallible: Vec<usize> = (0..self.columns.len()).filter(|&index| self.columns[index].may_fail).collect();
        if fallible.is_empty() {
            return Vec::new();
        }
        self.batch.iter().filter_map(|change| self.first_error(&change, &fallible)).collect()
    }

    fn first_error(&self, change: &Change, columns: &[usize]) -> Option<RowError> {
        for &column in columns {
            for row in change.old.into_iter().chain(change.new) {
                if let Err(cause) = self.columns[column].value(row as usize) {
                    let name = &self.batch.schema.columns[column].name;
                    let cause = format!("Debezium's format cannot hold the value, since {cause}");
                    let error = RowError::new(change.key_row(), name, cause);
                    return Some(error.fix("add the column to the source's `text-columns`"));
                }
            }
        }
        None
    }

    pub fn key(&self, change: &Change, out: &mut Vec<u8>) {
        self.key.write(&self.key_datum(change), out);
    }

    pub fn value(&self, change: &Change, out: &mut Vec<u8>) {
        let before = self.row_datum(change.old);
        let after = self.row_datum(change.new);
        self.value.write(&envelope::value(change, before, after, &self.source, self.now_micros), out);
    }

    /// The key as JSON with no schema, which is how a header holds it in every encoding.
    pub fn key_as_json(&self, change: &Change) -> Vec<u8> {
        let mut out = Vec::new();
        json::write_value(&self.key.schema, &self.key_datum(change), &mut out);
        out
    }

    /// Writes a row as `after` holds it in JSON.
    pub fn row_as_json(&self, row: Option<u32>, out: &mut Vec<u8>) {
        json::write_value(&self.row_schema, &self.row_datum(row), out);
    }

    fn key_datum(&self, change: &Change) -> Datum<'a> {
        let schema = &self.batch.schema;
        let mut fields = Vec::new();
        if self.topic_use == TopicUse::Shared {
            fields.push(Datum::Text(schema.id.to_string().into()));
        }
        fields.extend(schema.key.iter().map(|&column| self.columns[column].value_or_placeholder(change.key_row())));
        Datum::List(fields)
    }

    fn row_datum(&self, row: Option<u32>) -> Datum<'a> {
        let Some(row) = row else { return Datum::Null };
        Datum::List(self.columns.iter().map(|column| column.value_or_placeholder(row as usize)).collect())
    }
}
