use pipeline_api::{Change, ChangeBatch, Op, TableId, now_micros};

use crate::json::{self, ObjectWriter};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ValueFormat {
    /// `before`, `after`, `op`, `source` and `ts_ms`.
    DebeziumJson,
    /// The new row alone. A delete has no value.
    Json,
    /// `old`, `data`, `type`, `database`, `table` and `pkNames`.
    CanalJson,
    /// The print sink's line: `table`, `op`, `before` and `after`.
    Print,
}

impl ValueFormat {
    /// The record for a TRUNCATE, in the formats that have one.
    pub fn truncate(self, table: &TableId, time: i64) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        let no_row = |out: &mut Vec<u8>| out.extend_from_slice(b"null");
        matches!(self, Self::DebeziumJson | Self::Print)
            .then(|| Envelope::new(self, table, &[]).write(b't', time, no_row, no_row, &mut out))?;
        Some(out)
    }
}

/// Encodes the changes of one batch.
pub struct RecordEncoder<'a> {
    envelope: Envelope,
    key: Option<ObjectWriter<'a>>,
    row: ObjectWriter<'a>,
}

impl<'a> RecordEncoder<'a> {
    pub fn new(format: ValueFormat, batch: &'a ChangeBatch) -> Self {
        let schema = &batch.schema;
        Self {
            envelope: Envelope::new(
                format,
                &schema.id,
                &schema.key_columns().map(|column| column.name.as_str()).collect::<Vec<_>>(),
            ),
            key: (!schema.key.is_empty()).then(|| ObjectWriter::new(batch, schema.key.iter().copied())),
            row: ObjectWriter::new(batch, 0..schema.columns.len()),
        }
    }

    /// Writes nothing if the table has no key.
    pub fn key(&self, change: &Change, out: &mut Vec<u8>) {
        if let Some(key) = &self.key {
            key.write(Some(change.key_row() as u32), out);
        }
    }

    /// Writes nothing for a tombstone.
    pub fn value(&self, change: &Change, out: &mut Vec<u8>) {
        let before = |out: &mut Vec<u8>| self.row.write(change.old, out);
        let after = |out: &mut Vec<u8>| self.row.write(change.new, out);
        match self.envelope.format {
            ValueFormat::Json if change.new.is_none() => {}
            ValueFormat::CanalJson => self.canal(change, out),
            _ => self.envelope.write(change.op.letter(), change.time, before, after, out),
        }
    }

    fn canal(&self, change: &Change, out: &mut Vec<u8>) {
        for (label, row) in [
            (&br#"{"old":"#[..], change.old.filter(|_| change.op == Op::Update)),
            (br#","data":"#, change.new.or(change.old)),
        ] {
            out.extend_from_slice(label);
            out.extend(row.map(|_| b'['));
            self.row.write(row, out);
            out.extend(row.map(|_| b']'));
        }
        out.extend_from_slice(match change.op {
            Op::Read | Op::Insert => br#","type":"INSERT","#,
            Op::Update => br#","type":"UPDATE","#,
            Op::Delete => br#","type":"DELETE","#,
        });
        out.extend_from_slice(&self.envelope.table);
        out.push(b'}');
    }
}

/// What stands around the rows.
struct Envelope {
    format: ValueFormat,
    /// The members that name the table.
    table: Vec<u8>,
    now_millis: i64,
}

impl Envelope {
    fn new(format: ValueFormat, id: &TableId, key: &[&str]) -> Self {
        let mut table = Vec::new();
        if format == ValueFormat::Print {
            table.extend_from_slice(br#""table":"#);
            json::string(&id.to_string(), &mut table);
        } else {
            // As in Flink CDC, `db` is the part before the table's name, which on PostgreSQL is the schema.
            table.extend_from_slice(if format == ValueFormat::CanalJson { br#""database":"# } else { br#""db":"# });
            json::string(id.namespace().last().map_or("", String::as_str), &mut table);
            table.extend_from_slice(br#","table":"#);
            json::string(id.name(), &mut table);
        }
        if format == ValueFormat::CanalJson {
            table.extend_from_slice(format!(r#","pkNames":{}"#, serde_json::json!(key)).as_bytes());
        }
        Self { format, table, now_millis: now_micros() / 1000 }
    }

    fn write(
        &self,
        op: u8,
        time: i64,
        before: impl FnOnce(&mut Vec<u8>),
        after: impl FnOnce(&mut Vec<u8>),
        out: &mut Vec<u8>,
    ) {
        match self.format {
            ValueFormat::Json | ValueFormat::CanalJson => return after(out),
            ValueFormat::DebeziumJson => {
                out.extend_from_slice(br#"{"before":"#);
                before(out);
                out.extend_from_slice(br#","after":"#);
                after(out);
                out.extend_from_slice(br#","op":""#);
                out.push(op);
                out.extend_from_slice(br#"","source":{"#);
                out.extend_from_slice(&self.table);
                out.extend_from_slice(br#","ts_ms":"#);
                json::integer(time / 1000, out);
                out.extend_from_slice(br#"},"ts_ms":"#);
                json::integer(self.now_millis, out);
            }
            ValueFormat::Print => {
                out.push(b'{');
                out.extend_from_slice(&self.table);
                out.extend_from_slice(br#","op":""#);
                out.push(op);
                out.extend_from_slice(br#"","before":"#);
                before(out);
                out.extend_from_slice(br#","after":"#);
                after(out);
            }
        }
        out.push(b'}');
    }
}
