//! Makes the key, the value and the own headers of each change's record.

use arrow_array::Array;
use arrow_array::cast::AsArray;
use pipeline_api::{Change, ChangeBatch, ColumnType, Op, SourceName, TableId, text};
use pipeline_formats::RecordEncoder;
use pipeline_formats::connect::{ConnectEncoder, SourceInfo, TopicUse};

use super::record_config::RecordConfig;

static NO_SOURCE: SourceName = SourceName { product: "", database: None };

/// What a record takes from its own row, beside its key and its value. Most records have nothing of this.
#[derive(Clone)]
pub struct Extras {
    pub topic: Option<String>,
    pub headers: Vec<RowHeader>,
}

#[derive(Clone)]
pub struct RowHeader {
    pub name: String,
    pub value: Option<Vec<u8>>,
}

/// Makes the records of one batch.
pub struct Encoder<'a> {
    config: &'a RecordConfig,
    pub batch: &'a ChangeBatch,
    /// For Debezium's own formats, this stands in for `json`.
    pub connect: Option<ConnectEncoder<'a>>,
    json: RecordEncoder<'a>,
    /// In a shared topic, each key starts with these bytes, which open an object and name the table.
    key_prefix: Option<Vec<u8>>,
}

impl<'a> Encoder<'a> {
    /// `origin` is the table's id before the routes.
    pub fn new(config: &'a RecordConfig, batch: &'a ChangeBatch, source: &'a SourceName, origin: &'a TableId) -> Self {
        let id = &batch.schema.id;
        let mut topic_use = TopicUse::Exclusive;
        let mut key_prefix = None;
        if config.shares_topic(id) {
            topic_use = TopicUse::Shared;
            key_prefix = Some(format!(r#"{{"TableId":{}"#, serde_json::json!(id.to_string())).into_bytes());
        }

        let source = SourceInfo { source, table: origin, server: config.server() };
        let connect =
            config.connect.map(|format| ConnectEncoder::new(batch, format, &config.full_name(id), source, topic_use));
        Self { config, batch, connect, json: RecordEncoder::new(config.format, batch), key_prefix }
    }

    /// An encoder for records that are only measured or compared.
    pub fn without_source(config: &'a RecordConfig, batch: &'a ChangeBatch) -> Self {
        Self::new(config, batch, &NO_SOURCE, &batch.schema.id)
    }

    /// The changes that get a record. The deletes of an outbox table get none, since they only tidy it up.
    pub fn changes(&self) -> impl Iterator<Item = Change> + use<'a> {
        let skips_deletes = self.config.value_column.is_some();
        self.batch.iter().filter(move |change| !skips_deletes || change.op != Op::Delete)
    }

    /// Whether a tombstone follows the change's record. With no key of the row's own, it would stand for all of its table.
    pub fn needs_tombstone(&self, change: &Change) -> bool {
        self.config.has_tombstones && change.op == Op::Delete && !self.batch.schema.key.is_empty()
    }

    /// Appends the key, and returns `false` if it is null.
    pub fn key(&self, change: &Change, out: &mut Vec<u8>) -> bool {
        if let Some(column) = &self.config.key_column {
            return self.append_cell(column, change, out);
        }
        if let Some(connect) = &self.connect {
            if connect.has_key() {
                connect.key(change, out);
            }
            return connect.has_key();
        }
        if let Some(prefix) = &self.key_prefix {
            self.key_in_shared_topic(prefix, change, out);
            return true;
        }

        let start = out.len();
        self.json.key(change, out);
        out.len() > start
    }

    /// The fields of the row's key continue the object that `prefix` has opened.
    fn key_in_shared_topic(&self, prefix: &[u8], change: &Change, out: &mut Vec<u8>) {
        out.extend_from_slice(prefix);
        let start = out.len();
        self.json.key(change, out);
        match out.get_mut(start) {
            Some(opening_brace) => *opening_brace = b',',
            None => out.push(b'}'),
        }
    }

    /// Appends the value, and returns `false` for a tombstone.
    pub fn value(&self, change: &Change, out: &mut Vec<u8>) -> bool {
        if let Some(column) = &self.config.value_column {
            return self.append_cell(column, change, out);
        }
        let start = out.len();
        match &self.connect {
            Some(connect) => connect.value(change, out),
            None => self.json.value(change, out),
        }
        out.len() > start
    }

    /// `neighbour` is the change after a delete, or the change before any other. The two may be the halves of an update.
    pub fn extras(&self, change: &Change, neighbour: Option<&Change>) -> Option<Box<Extras>> {
        let RecordConfig { topic_column, header_columns, .. } = self.config;
        let key_header = self.changed_key_header(change, neighbour);
        if key_header.is_none() && topic_column.is_none() && header_columns.is_empty() {
            return None;
        }

        let topic = topic_column.as_ref().map(|column| {
            let name = self.cell(column, change).unwrap_or_default();
            String::from_utf8_lossy(&name).into_owned()
        });
        let column_headers =
            header_columns.iter().map(|column| RowHeader { name: column.clone(), value: self.cell(column, change) });
        Some(Box::new(Extras { topic, headers: column_headers.chain(key_header).collect() }))
    }

    /// An update of a key becomes a delete and an insert. Debezium gives each a header with the other's key.
    fn changed_key_header(&self, change: &Change, neighbour: Option<&Change>) -> Option<RowHeader> {
        let other = neighbour?;
        let is_other_half =
            change.moves_key && other.moves_key && other.op != change.op && other.position == change.position;
        if !is_other_half {
            return None;
        }
        let other_key = self.connect.as_ref()?.key_as_json(other);
        let name = if change.op == Op::Delete { "__debezium.newkey" } else { "__debezium.oldkey" };
        Some(RowHeader { name: name.to_owned(), value: Some(other_key) })
    }

    /// Returns `false` if the cell is NULL.
    fn append_cell(&self, column: &str, change: &Change, out: &mut Vec<u8>) -> bool {
        let Some(cell) = self.cell(column, change) else { return false };
        out.extend(cell);
        true
    }

    /// Gives text and bytes as they are, and any other value as its text.
    fn cell(&self, column: &str, change: &Change) -> Option<Vec<u8>> {
        let index = self.batch.schema.position(column)?;
        let array = self.batch.rows.column(index);
        let row = change.key_row();
        if array.is_null(row) {
            return None;
        }
        Some(match &self.batch.schema.columns[index].ty {
            ColumnType::Bytes => array.as_binary::<i32>().value(row).to_vec(),
            ColumnType::Text => array.as_string::<i32>().value(row).into(),
            ty => text::value(ty, array, row).into_bytes(),
        })
    }
}
