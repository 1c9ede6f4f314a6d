//! A change as the key and the value of a record.

use pipeline_api::json::token;
use pipeline_api::{Change, ChangeBatch, Op, TableId, now_micros};

use super::object::ObjectWriter;

/// Debezium's `op` for a TRUNCATE.
const TRUNCATE: u8 = b't';

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ValueFormat {
    /// An object of `before`, `after`, `op`, `source` and `ts_ms`.
    DebeziumJson,
    /// The new row alone. A delete has no value.
    Json,
    /// An object of `old`, `data`, `type`, `database`, `table` and `pkNames`.
    CanalJson,
    /// The print sink's line, an object of `table`, `op`, `before` and `after`.
    Print,
}

impl ValueFormat {
    /// The record for a TRUNCATE, in the formats that have one.
    pub fn truncate(self, table: &TableId, time: i64) -> Option<Vec<u8>> {
        let envelope = Envelope::new(self, table, &[]);
        let mut out = Vec::new();
        match self {
            Self::DebeziumJson => envelope.write_debezium(TRUNCATE, time, token::null, token::null, &mut out),
            Self::Print => envelope.write_print(TRUNCATE, token::null, token::null, &mut out),
            Self::Json | Self::CanalJson => return None,
        }
        Some(out)
    }
}

/// Encodes the changes of one batch.
pub struct RecordEncoder<'a> {
    format: ValueFormat,
    envelope: Envelope,
    key: Option<ObjectWriter<'a>>,
    row: ObjectWriter<'a>,
}

impl<'a> RecordEncoder<'a> {
    pub fn new(format: ValueFormat, batch: &'a ChangeBatch) -> Self {
        let schema = &batch.schema;
        let key_names: Vec<&str> = schema.key_columns().map(|column| column.name.as_str()).collect();
        let key = if schema.key.is_empty() { None } else { Some(ObjectWriter::new(batch, schema.key.iter().copied())) };
        Self {
            format,
            envelope: Envelope::new(format, &schema.id, &key_names),
            key,
            row: ObjectWriter::new(batch, 0..schema.columns.len()),
        }
    }

    /// Writes the change's key, or nothing if the table has no key.
    pub fn key(&self, change: &Change, out: &mut Vec<u8>) {
        if let Some(key) = &self.key {
            key.write(Some(change.key_row() as u32), out);
        }
    }

    /// Writes the change's value, or nothing if its record is a tombstone.
    pub fn value(&self, change: &Change, out: &mut Vec<u8>) {
        let before = |out: &mut Vec<u8>| self.row.write(change.old, out);
        let after = |out: &mut Vec<u8>| self.row.write(change.new, out);
        let op = change.op.letter();
        match self.format {
            ValueFormat::Json if change.new.is_none() => {}
            ValueFormat::Json => after(out),
            ValueFormat::CanalJson => self.write_canal(change, out),
            ValueFormat::DebeziumJson => self.envelope.write_debezium(op, change.time, before, after, out),
            ValueFormat::Print => self.envelope.write_print(op, before, after, out),
        }
    }

    fn write_canal(&self, change: &Change, out: &mut Vec<u8>) {
        // A deleted row stands in `data`, so only an update has an `old`.
        let old = if change.op == Op::Update { change.old } else { None };
        out.extend_from_slice(br#"{"old":"#);
        self.write_canal_rows(old, out);
        out.extend_from_slice(br#","data":"#);
        self.write_canal_rows(change.new.or(change.old), out);

        out.extend_from_slice(match change.op {
            Op::Read | Op::Insert => br#","type":"INSERT","#,
            Op::Update => br#","type":"UPDATE","#,
            Op::Delete => br#","type":"DELETE","#,
        });
        out.extend_from_slice(&self.envelope.table_fields);
        out.push(b'}');
    }

    /// Canal has an array of rows, which here always holds one.
    fn write_canal_rows(&self, row: Option<u32>, out: &mut Vec<u8>) {
        if row.is_none() {
            return token::null(out);
        }
        out.push(b'[');
        self.row.write(row, out);
        out.push(b']');
    }
}

/// The parts of a value that stand around its rows, and that are the same for a whole batch.
struct Envelope {
    /// The fields that name the table, as JSON.
    table_fields: Vec<u8>,
    now_millis: i64,
}

impl Envelope {
    fn new(format: ValueFormat, id: &TableId, key_names: &[&str]) -> Self {
        let mut fields = Vec::new();
        if format == ValueFormat::Print {
            token::label("table", &mut fields);
            token::string(&id.to_string(), &mut fields);
        } else {
            // As in Flink CDC, `db` is the part before the table's name, which on PostgreSQL is the schema.
            let database = id.namespace().last().map_or("", String::as_str);
            token::label(if format == ValueFormat::CanalJson { "database" } else { "db" }, &mut fields);
            token::string(database, &mut fields);
            fields.extend_from_slice(br#","table":"#);
            token::string(id.name(), &mut fields);
        }
        if format == ValueFormat::CanalJson {
            fields.extend_from_slice(format!(r#","pkNames":{}"#, serde_json::json!(key_names)).as_bytes());
        }
        Self { table_fields: fields, now_millis: now_micros() / 1000 }
    }

    fn write_debezium(
        &self,
        op: u8,
        time: i64,
        before: impl FnOnce(&mut Vec<u8>),
        after: impl FnOnce(&mut Vec<u8>),
        out: &mut Vec<u8>,
    ) {
        out.extend_from_slice(br#"{"before":"#);
        before(out);
        out.extend_from_slice(br#","after":"#);
        after(out);
        out.extend_from_slice(br#","op":""#);
        out.push(op);

        out.extend_from_slice(br#"","source":{"#);
        out.extend_from_slice(&self.table_fields);
        out.extend_from_slice(br#","ts_ms":"#);
        token::integer(time / 1000, out);

        out.extend_from_slice(br#"},"ts_ms":"#);
        token::integer(self.now_millis, out);
        out.push(b'}');
    }

    fn write_print(
        &self,
        op: u8,
        before: impl FnOnce(&mut Vec<u8>),
        after: impl FnOnce(&mut Vec<u8>),
        out: &mut Vec<u8>,
    ) {
        out.push(b'{');
        out.extend_from_slice(&self.table_fields);
        out.extend_from_slice(br#","op":""#);
        out.push(op);
        out.extend_from_slice(br#"","before":"#);
        before(out);
        out.extend_from_slice(br#","after":"#);
        after(out);
        out.push(b'}');
    }
}
