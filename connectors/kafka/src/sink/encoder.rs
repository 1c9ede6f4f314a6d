//! A change's key, value and own headers.

use arrow_array::Array;
use arrow_array::cast::AsArray;
use pipeline_api::{Change, ChangeBatch, ColumnType, Op, SourceName, TableId, text};
use pipeline_formats::RecordEncoder;
use pipeline_formats::connect::{ConnectEncoder, SourceInfo, TopicUse};

use super::record_config::Layout;

/// What a record takes from its own row, beside its key and its value.
#[derive(Clone)]
pub struct Address {
    pub topic: Option<String>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

/// For records that are only measured or compared.
static NO_SOURCE: SourceName = SourceName { product: "", database: None };

/// Makes the records of one batch.
pub struct Encoder<'a> {
    pub layout: &'a Layout,
    pub batch: &'a ChangeBatch,
    /// In place of `records`, for Debezium's own formats.
    pub connect: Option<ConnectEncoder<'a>>,
    records: RecordEncoder<'a>,
    /// In a shared topic, how each key starts.
    key_start: Option<Vec<u8>>,
}

impl<'a> Encoder<'a> {
    pub fn without_origin(layout: &'a Layout, batch: &'a ChangeBatch) -> Self {
        Self::new(layout, batch, &NO_SOURCE, &batch.schema.id)
    }

    pub fn new(layout: &'a Layout, batch: &'a ChangeBatch, source: &'a SourceName, table: &'a TableId) -> Self {
        let id = &batch.schema.id;
        let key_start =
            layout.is_shared(id).then(|| format!(r#"{{"TableId":{}"#, serde_json::json!(id.to_string())).into_bytes());
        let origin = SourceInfo { source, table, server: layout.server() };
        let topic_use = if layout.is_shared(id) { TopicUse::Shared } else { TopicUse::Exclusive };
        let connect =
            layout.connect.map(|format| ConnectEncoder::new(batch, format, &layout.full_name(id), origin, topic_use));
        Self { layout, batch, connect, records: RecordEncoder::new(layout.format, batch), key_start }
    }

    /// The deletes of an outbox table only tidy it up.
    pub fn changes(&self) -> impl Iterator<Item = Change> + use<'a> {
        let skips_deletes = self.layout.value_column.is_some();
        self.batch.iter().filter(move |change| !skips_deletes || change.op != Op::Delete)
    }

    /// Text and bytes as they are, and any other value as it is spelt.
    fn cell(&self, column: &str, change: &Change) -> Option<Vec<u8>> {
        let index = self.batch.schema.position(column)?;
        let row = change.key_row();
        let array = Some(self.batch.rows.column(index)).filter(|array| array.is_valid(row))?;
        Some(match &self.batch.schema.columns[index].ty {
            ColumnType::Bytes => array.as_binary::<i32>().value(row).to_vec(),
            ColumnType::Text => array.as_string::<i32>().value(row).into(),
            ty => text::value(ty, array, row).into_bytes(),
        })
    }

    /// Returns `false` for a null key.
    pub fn key(&self, change: &Change, out: &mut Vec<u8>) -> bool {
        if let Some(column) = &self.layout.key_column {
            return self.cell(column, change).map(|cell| out.extend(cell)).is_some();
        }
        if let Some(records) = &self.connect {
            return records.has_key().then(|| records.key(change, out)).is_some();
        }
        out.extend(self.key_start.iter().flatten());
        let start = out.len();
        self.records.key(change, out);
        match (&self.key_start, out.get_mut(start)) {
            (None, opening) => return opening.is_some(),
            (Some(_), Some(opening)) => *opening = b',',
            (Some(_), None) => out.push(b'}'),
        }
        true
    }

    /// Returns `false` for a tombstone.
    pub fn value(&self, change: &Change, out: &mut Vec<u8>) -> bool {
        if let Some(column) = &self.layout.value_column {
            return self.cell(column, change).map(|cell| out.extend(cell)).is_some();
        }
        let start = out.len();
        match &self.connect {
            Some(records) => records.value(change, out),
            None => self.records.value(change, out),
        }
        out.len() > start
    }

    /// Debezium's header for one half of an update that changed a key. `other` is the change before or after it.
    fn moved_key(&self, change: &Change, other: Option<&Change>) -> Option<(String, Option<Vec<u8>>)> {
        let other = other.filter(|other| {
            change.moves_key && other.moves_key && other.op != change.op && other.position == change.position
        })?;
        let name = if change.op == Op::Delete { "__debezium.newkey" } else { "__debezium.oldkey" };
        Some((name.to_owned(), Some(self.connect.as_ref()?.key_as_json(other))))
    }

    /// `neighbours` are the changes before and after it.
    pub fn address(&self, change: &Change, neighbours: [Option<&Change>; 2]) -> Option<Box<Address>> {
        let Layout { topic_column, header_columns, .. } = self.layout;
        let moved_key = self.moved_key(change, neighbours[usize::from(change.op == Op::Delete)]);
        (moved_key.is_some() || topic_column.is_some() || !header_columns.is_empty()).then(|| {
            let topic = topic_column
                .as_ref()
                .map(|column| String::from_utf8_lossy(&self.cell(column, change).unwrap_or_default()).into_owned());
            Box::new(Address {
                topic,
                headers: header_columns
                    .iter()
                    .map(|column| (column.clone(), self.cell(column, change)))
                    .chain(moved_key)
                    .collect(),
            })
        })
    }
}
