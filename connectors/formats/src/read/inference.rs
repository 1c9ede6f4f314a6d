//! Suggests a table for a sample of a topic's records, for `init`. The table must read every record of the sample whole.

use pipeline_api::{ColumnType, RowField, calendar};
use serde_json::value::RawValue;

use super::envelope::Envelope;
use super::members::Members;
use super::own_schemas::Parsed;
use super::record::Record;
use super::value;
use super::writer_schema::WriterSchema;
use crate::DeclaredFormat::{self, AvroConfluent, CanalJson, DebeziumJson, Json, MaxwellJson, Raw};

/// A DOUBLE holds every whole number up to this one.
const MAX_EXACT_INTEGER: u64 = 1 << 53;

#[derive(Default)]
pub struct Inference {
    format: Option<DeclaredFormat>,
    /// The records have their own schemas.
    has_schemas: bool,
    has_tombstones: bool,
    fields: Fields,
    /// The fields that the last record's key has, or that a change has called its key.
    key_names: Vec<String>,
}

impl Inference {
    pub fn add(&mut self, record: &Record) {
        let Some(bytes) = record.value.filter(|bytes| Parsed::of(bytes, None).is_none_or(|value| value.json != "null"))
        else {
            self.has_tombstones = true;
            return;
        };
        let value = Parsed::of(bytes, None);
        let Some((value, members)) = value.as_ref().and_then(|value| Some((value, Members::parse(&value.json).ok()?)))
        else {
            let is_framed = WriterSchema::split_frame(bytes).is_some();
            self.has_schemas |= is_framed;
            self.format.get_or_insert(if is_framed { AvroConfluent } else { Raw });
            return;
        };
        self.has_schemas |= value.shape.is_some();

        let has_changes = self.format.is_some_and(DeclaredFormat::has_changes);
        match as_changes(&value.json, &members) {
            Some((format, envelope)) => {
                if !has_changes {
                    self.fields = Fields::default();
                }
                self.format = Some(format);
                let rows = envelope.changes.iter().filter_map(|change| change.new);
                rows.flat_map(|row| Members::parse(row.get())).for_each(|row| self.fields.add(&row, 0));
            }
            // A topic of changes may also have heartbeats and the like.
            None if has_changes => return,
            None => {
                self.format = Some(Json);
                self.fields.add(&members, 0);
            }
        }
        let names = listed_key(&members).unwrap_or_else(|| self.names_in_key(record, &members));
        if !names.is_empty() {
            self.key_names = names;
        }
    }

    fn names_in_key(&self, record: &Record, value: &Members) -> Vec<String> {
        let Some(key) = record.key.and_then(|key| Parsed::of(key, None)) else { return Vec::new() };
        let Ok(members) = Members::parse(&key.json) else {
            let is_key =
                |json: &RawValue| value::unquote(json.get()).is_ok_and(|text| text == key.json.trim_matches('"'));
            let equal = value.0.iter().find(|(_, json)| self.format == Some(Json) && is_key(json));
            return Vec::from_iter(equal.map(|(name, _)| name.0.to_string()));
        };
        // Maxwell's key names the table too, and has `pk.` before each column.
        let prefix = if self.format == Some(MaxwellJson) { "pk." } else { "" };
        members.0.iter().filter_map(|(name, _)| name.0.strip_prefix(prefix)).map(str::to_owned).collect()
    }

    /// The keys of a declared table with their values. There are none if no record has been added.
    pub fn options(&self) -> Vec<(&'static str, String)> {
        let Some(format) = self.format else { return Vec::new() };
        let mut options = vec![("format", format.name().to_owned())];
        let fields = || self.fields.0.iter().filter(|(name, _)| !name.is_empty());
        if !self.has_schemas {
            let declared = |(name, guess): &(String, Guess)| match guess {
                Guess::Unknown => RowField::new(name, ColumnType::Text).to_string(),
                _ => RowField::new(name, guess.ty()).to_string(),
            };
            let columns = Vec::from_iter(fields().map(declared)).join(", ");
            options.push(("columns", if columns.is_empty() { "value BYTES".to_owned() } else { columns }));
        }
        // An event's key only chooses its partition, unless tombstones show that the topic is a table.
        let is_table = if format.has_changes() { !self.has_schemas } else { self.has_tombstones };
        let is_field = |name: &String| fields().any(|(own, _)| own == name);
        if is_table && !self.key_names.is_empty() && self.key_names.iter().all(is_field) {
            options.push(("primary-keys", self.key_names.join(", ")));
        }
        options
    }
}

fn as_changes<'a>(json: &'a str, members: &Members) -> Option<(DeclaredFormat, Envelope<'a>)> {
    let debezium = Envelope::debezium(json, false).ok().map(|envelope| (DebeziumJson, envelope));
    // Many an event has a `type` and `data`, as Canal's and Maxwell's records do.
    debezium.or_else(|| {
        members.get("database").ok()??;
        let canal = Envelope::canal(json).map(|envelope| (CanalJson, envelope));
        canal.or_else(|_| Envelope::maxwell(json).map(|envelope| (MaxwellJson, envelope))).ok()
    })
}

/// Canal always lists the key's columns in a change, and Maxwell may.
fn listed_key(members: &Members) -> Option<Vec<String>> {
    ["pkNames", "primary_key_columns"].iter().find_map(|name| serde_json::from_str(members.get(name).ok()??).ok())
}

#[derive(Default)]
struct Fields(Vec<(String, Guess)>);

impl Fields {
    fn add(&mut self, members: &Members, depth: usize) {
        for (name, json) in &members.0 {
            let index = self.0.iter().position(|(own, _)| *own == name.0).unwrap_or_else(|| {
                self.0.push((name.0.to_string(), Guess::Unknown));
                self.0.len() - 1
            });
            self.0[index].1.add(json.get(), depth);
        }
    }
}

/// What the values of one field have been so far.
enum Guess {
    /// They have all been NULL.
    Unknown,
    Number {
        has_fractions: bool,
        has_large_integers: bool,
    },
    Scalar(ColumnType),
    Array(Box<Guess>),
    Row(Fields),
    /// Only JSON holds them all.
    Mixed,
}

impl Guess {
    fn add(&mut self, json: &str, depth: usize) {
        let Some(first) = json.bytes().next().filter(|first| *first != b'n') else { return };
        if matches!(self, Self::Unknown) {
            *self = match first {
                b'[' | b'{' if depth == ColumnType::MAX_DEPTH => Self::Mixed,
                b'[' => Self::Array(Box::new(Self::Unknown)),
                b'{' => Self::Row(Fields::default()),
                b'"' | b't' | b'f' => Self::Scalar(scalar_type(json)),
                _ => Self::Number { has_fractions: false, has_large_integers: false },
            };
        }
        match (&mut *self, first) {
            (Self::Array(element), b'[') => {
                let items: Vec<&RawValue> = serde_json::from_str(json).unwrap_or_default();
                items.iter().for_each(|item| element.add(item.get(), depth + 1));
            }
            (Self::Row(fields), b'{') if let Some(members) = as_row(json) => fields.add(&members, depth + 1),
            (Self::Array(_) | Self::Row(_) | Self::Mixed, _) | (_, b'[' | b'{') => *self = Self::Mixed,
            (Self::Number { has_fractions, has_large_integers }, b'-' | b'0'..=b'9') => match json.parse::<i64>() {
                Ok(integer) => *has_large_integers |= integer.unsigned_abs() > MAX_EXACT_INTEGER,
                Err(_) if json.contains(['.', 'e', 'E']) => *has_fractions = true,
                Err(_) => *self = Self::Scalar(ColumnType::Text),
            },
            (Self::Scalar(ty), _) if *ty == scalar_type(json) => {}
            _ => *self = Self::Scalar(ColumnType::Text),
        }
    }

    fn ty(&self) -> ColumnType {
        match self {
            Self::Number { has_fractions: false, .. } => ColumnType::Int64,
            Self::Number { has_large_integers: false, .. } => ColumnType::Float64,
            Self::Number { .. } => ColumnType::Text,
            Self::Scalar(ty) => ty.clone(),
            Self::Array(element) => ColumnType::array(element.ty()),
            Self::Row(Fields(fields)) if !fields.is_empty() => {
                ColumnType::Row(fields.iter().map(|(name, guess)| RowField::new(name, guess.ty())).collect())
            }
            Self::Unknown | Self::Row(_) | Self::Mixed => ColumnType::Json,
        }
    }
}

/// Returns `None` for an object whose names cannot be those of a ROW's fields.
fn as_row(json: &str) -> Option<Members<'_>> {
    let members = Members::parse(json).ok()?;
    (!members.has_repeated_name() && members.0.iter().all(|(name, _)| !name.0.is_empty())).then_some(members)
}

fn scalar_type(json: &str) -> ColumnType {
    if json.starts_with(['t', 'f']) {
        return ColumnType::Boolean;
    }
    let text = value::unquote(json).unwrap_or_default();
    match calendar::parse_timestamp(text.as_bytes()) {
        None => ColumnType::Text,
        Some(_) if calendar::parse_date(text.as_bytes()).is_some() => ColumnType::Date,
        Some((_, offset)) => offset.map_or(ColumnType::Timestamp, |_| ColumnType::TimestampTz),
    }
}
