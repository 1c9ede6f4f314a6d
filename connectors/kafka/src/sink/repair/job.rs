//! One repair: which rows it concerns, and how two of them are compared. Checkpoints store it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::calendar::parse_timestamp;
use pipeline_api::{ColumnType, Membership, RowSet, Scalar, SinkTable, Sweep, TableSchema};
use pipeline_formats::connect::avro_name;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3Default;

use super::record::Key;
use crate::sink::encoder::Encoder;
use crate::sink::record_config::RecordConfig;
use crate::sink::verify::parse::{Object, without_trailing_zeros};

/// Stands for a key's bytes, or for a row's values.
pub type Digest = [u8; 16];

const TABLE_FIELD: &str = "TableId";

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    /// Only the rows that differ are sent.
    Differences,
    EveryRow,
    /// No row is read, so all are gone.
    Truncation,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Job {
    pub goal: Goal,
    pub schema: Arc<TableSchema>,
    /// The origin's rows that the source reads.
    pub rows: RowSet,
    /// When the rows were found to be gone, in microseconds since 1970.
    pub time: i64,
    /// The name in records of each column, by its id.
    fields: BTreeMap<u32, String>,
    /// The ids of the columns whose values count.
    compared: Vec<u32>,
    /// For each column whose times are written as numbers, the nanoseconds that one of those stands for.
    time_units: BTreeMap<u32, i64>,
    /// What today's keys have before their fields, and the names of those.
    key_head: Vec<u8>,
    key_fields: Vec<String>,
    /// The topic is shared, and the table's keys have this id.
    table_in_key: Option<String>,
}

impl Job {
    /// `encoder` is one for `table`, and has been given the ids of its schemas.
    pub fn new(
        config: &RecordConfig,
        table: &SinkTable,
        encoder: &Encoder,
        goal: Goal,
        rows: RowSet,
        time: i64,
    ) -> Self {
        let schema = &table.schema;
        let mut fields = BTreeMap::new();
        let mut compared = Vec::new();
        let mut time_units = BTreeMap::new();
        for (index, column) in schema.columns.iter().enumerate() {
            let name = if config.registry.is_some() { avro_name(&column.name) } else { column.name.clone() };
            fields.insert(column.id, name);
            if !column.is_leftover && !table.unstable_columns.contains(&column.name) {
                compared.push(column.id);
            }
            if let Some(nanos) = encoder.connect.as_ref().and_then(|connect| connect.nanos_per_unit(index)) {
                time_units.insert(column.id, nanos);
            }
        }

        let table_in_key = config.shares_topic(&schema.id).then(|| schema.id.to_string());
        let table_field = table_in_key.iter().map(|_| TABLE_FIELD.to_owned());
        let key_fields = table_field.chain(schema.key_columns().map(|column| fields[&column.id].clone())).collect();
        let key_head = encoder.connect.as_ref().map(|connect| connect.key_head().to_vec()).unwrap_or_default();
        Self {
            goal,
            schema: schema.clone(),
            rows,
            time,
            fields,
            compared,
            time_units,
            key_head,
            key_fields,
            table_in_key,
        }
    }

    pub fn has_key(&self) -> bool {
        !self.schema.key.is_empty()
    }

    /// Whether a record with these fields in its key is of another table, in a topic that several share.
    pub fn is_of_other_table(&self, key: Option<&Object>) -> bool {
        let Some(table) = &self.table_in_key else { return false };
        let named = key.and_then(|key| key.get(TABLE_FIELD)).and_then(|json| unquote(json.get()));
        named.is_none_or(|named| named != *table)
    }

    /// Whether a key with these fields only names its table.
    pub fn is_key_of_no_row(&self, key: &Object) -> bool {
        key.len() <= usize::from(self.table_in_key.is_some())
    }

    /// Whether a key has columns, names or a schema that today's keys do not, so that none of those can replace it.
    pub fn is_outdated(&self, key: &Key, fields: &Object) -> bool {
        let mut in_order: Vec<_> = fields.iter().collect();
        in_order.sort_by_key(|(_, json)| json.get().as_ptr());
        key.head != self.key_head || !in_order.into_iter().map(|(name, _)| name).eq(&self.key_fields)
    }

    /// A field that is missing counts as NULL, and a number is the same whatever its scale.
    pub fn row_digest(&self, row: &Object) -> Digest {
        let mut hasher = Xxh3Default::new();
        for id in &self.compared {
            let json = row.get(&self.fields[id]).map_or("null", |json| json.get());
            let is_number = json.starts_with(|first: char| first == '-' || first.is_ascii_digit());
            hasher.update(if is_number { without_trailing_zeros(json) } else { json }.as_bytes());
            hasher.update(b",");
        }
        hasher.digest128().to_be_bytes()
    }

    /// Whether these fields, of a key or of a row, show that the job does not concern the row.
    pub fn passes_over(&self, fields: &Object) -> bool {
        !self.rows.is_all() && self.membership(&self.rows, fields) == Membership::Outside
    }

    pub fn membership(&self, set: &RowSet, fields: &Object) -> Membership {
        let values = self.values(set.conditions().map(|condition| condition.column), fields);
        set.membership(|id| self.scalar(id, &values))
    }

    pub fn is_taken(&self, sweep: &Sweep, row: &Object) -> bool {
        let columns = sweep.read.conditions().chain(sweep.kept.conditions()).map(|condition| condition.column);
        let values = self.values(columns, row);
        sweep.takes(|id| self.scalar(id, &values))
    }

    /// The values that `fields` has for these columns. A value is `None` for NULL, and has no quotes.
    fn values<'a>(&self, columns: impl Iterator<Item = u32>, fields: &Object<'a>) -> Vec<(u32, Option<Cow<'a, str>>)> {
        let mut values = Vec::new();
        for id in columns {
            let json = self.fields.get(&id).and_then(|name| fields.get(name)).map(|json| json.get());
            if let Some(json) = json.filter(|_| values.iter().all(|(other, _)| *other != id)) {
                values.push((id, (json != "null").then(|| unquote(json).unwrap_or(json.into()))));
            }
        }
        values
    }

    fn scalar<'a>(&self, id: u32, values: &'a [(u32, Option<Cow<str>>)]) -> Scalar<'a> {
        let column = self.schema.columns.iter().find(|column| column.id == id);
        let (Some(column), Some((_, value))) = (column, values.iter().find(|(other, _)| *other == id)) else {
            return Scalar::Unknown;
        };
        let Some(text) = value else { return Scalar::Null };
        match &column.ty {
            ColumnType::Text => Scalar::Text(text),
            ty if ty.is_integer() => text.parse().map_or(Scalar::Unknown, Scalar::Integer),
            _ => parse_time(text, self.time_units.get(&id).copied()).map_or(Scalar::Unknown, Scalar::Time),
        }
    }
}

/// Returns `None` unless the JSON is a string.
fn unquote(json: &str) -> Option<Cow<'_, str>> {
    let inner = json.strip_prefix('"')?.strip_suffix('"')?;
    if inner.contains('\\') { serde_json::from_str::<String>(json).ok().map(Cow::Owned) } else { Some(inner.into()) }
}

/// Gives a date or a timestamp of any of the formats as a [`Scalar::Time`].
fn parse_time(text: &str, nanos_per_unit: Option<i64>) -> Option<i64> {
    if let (Ok(number), Some(nanos)) = (text.parse::<i64>(), nanos_per_unit) {
        let micros = (i128::from(number) * i128::from(nanos)).div_euclid(1000);
        return Some(micros.clamp(i64::MIN.into(), i64::MAX.into()) as i64);
    }
    let text = text.trim_end_matches('Z');
    match text {
        "infinity" => Some(i64::MAX),
        "-infinity" => Some(i64::MIN),
        _ if text.starts_with("0000-00-00") => Some(i64::MIN),
        _ => parse_timestamp(text.as_bytes()).map(|(clock, offset)| clock - offset.unwrap_or(0)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_the_same_in_every_format() {
        let day = 86_400_000_000;
        for text in ["1970-01-02", "1970-01-02Z", "1970-01-02 00:00:00", "1970-01-02T00:00:00.000Z"] {
            assert_eq!(parse_time(text, None), Some(day), "{text}");
        }
        assert_eq!(parse_time("1", Some(day * 1000)), Some(day));
        assert_eq!(parse_time("86400000", Some(1_000_000)), Some(day));
        assert_eq!(parse_time("86400000000000", Some(1)), Some(day));
        assert_eq!(parse_time("86400000", None), None);
    }
}
