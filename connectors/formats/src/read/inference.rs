//! Finds a table's columns in its records: in their own schemas, or for `init` in their values.

use std::sync::Arc;

use pipeline_api::{Column, ColumnType, Problem, RowField, TableSchema, calendar, did_you_mean};
use serde_json::value::RawValue;

use super::envelope::Envelope;
use super::layouts::Wrapper;
use super::members::Members;
use super::record::Record;
use super::shape::{RowShape, Shape};
use super::value;
use super::writer_schema::WriterSchema;
use crate::{DeclaredFormat, DeclaredTable};

/// A flattened record has this field, which is no column of its table.
const DELETED: &str = "__deleted";

impl DeclaredTable {
    /// The table's schema once it has these fields too. Columns only ever come and widen, since records of older schemas
    /// may still follow. `record_key` is the key of a table that has no columns yet, unless the file names one.
    pub(crate) fn with_fields(
        &self,
        fields: &[(String, Shape)],
        record_key: &[String],
    ) -> Result<Arc<TableSchema>, Problem> {
        let mut schema = (*self.schema).clone();
        let key_names = if self.key_names.is_empty() { record_key } else { &self.key_names };
        let is_keyed = !key_names.is_empty() || !schema.key.is_empty();
        for (name, shape) in fields.iter().filter(|(name, _)| !(is_keyed && name == DELETED)) {
            match schema.columns.iter_mut().find(|column| column.name == *name) {
                Some(column) => column.ty = either(&column.ty, &shape.ty),
                None => {
                    let id = Column::id_by_name(0, name, &schema.columns);
                    schema.columns.push(Column::new(id, name, shape.ty.clone(), true));
                }
            }
        }
        for name in key_names.iter().filter(|_| self.schema.columns.is_empty()) {
            let unknown = || Problem::error(format!("the records have no field `{name}` for `primary-keys`"));
            let index = schema.position(name).ok_or_else(|| unknown().fix(did_you_mean(name, schema.names())))?;
            schema.columns[index].nullable = false;
            schema.key.push(index);
        }
        Ok(Arc::new(schema))
    }

    /// The schema of a table that has no columns yet. Returns `None` unless the record has one, and is of this table.
    pub fn schema_in(&self, record: &Record) -> Option<Result<Arc<TableSchema>, Problem>> {
        let value = Parsed::of(record.value?, record.value_schema)?;
        let shape = value.shape.filter(|shape| !shape.fields.is_empty())?;
        let envelope = Envelope::debezium(&value.json, false).ok();
        if let Some(selector) = &self.origin
            && !envelope.as_ref().is_some_and(|envelope| envelope.origin.matches(selector))
        {
            return None;
        }
        if envelope.is_some() && self.format == DeclaredFormat::Json {
            return Some(Err(Problem::error("the records are Debezium's changes").fix("set `format: debezium-json`")));
        }
        // Only a change's key is known to identify a row. An event's key just chooses its partition.
        let key = record.key.filter(|_| envelope.is_some()).and_then(|key| Parsed::of(key, record.key_schema));
        let names = key.and_then(|key| key.shape).into_iter().flat_map(|key| key.fields).map(|(name, _)| name);
        Some(self.with_fields(&shape.fields, &Vec::from_iter(names.filter(|name| shape.field(name).is_some()))))
    }
}

/// A type that holds the values of both without loss.
fn either(a: &ColumnType, b: &ColumnType) -> ColumnType {
    let is_exact = |wider: &ColumnType| match wider.digits() {
        Some((_, scale)) => [a, b].iter().all(|ty| ty.digits().is_some_and(|(_, own)| own <= scale)),
        None => !wider.is_float() || (a.is_float() && b.is_float()),
    };
    match (a, b) {
        (ColumnType::Array(a), ColumnType::Array(b)) => ColumnType::array(either(a, b)),
        _ if a.is_nested() || b.is_nested() => a.widened(b).unwrap_or(ColumnType::Json),
        _ => a.widened(b).filter(|wider| a == b || (a.is_number() && is_exact(wider))).unwrap_or(ColumnType::Text),
    }
}

/// A key or a value as JSON, with what its own schema says.
struct Parsed {
    json: String,
    shape: Option<RowShape>,
}

impl Parsed {
    fn of(bytes: &[u8], writer: Option<&Arc<WriterSchema>>) -> Option<Self> {
        if let Some(writer) = writer {
            return Some(Self { json: writer.to_json(bytes).ok()?, shape: Some(writer.shape().clone()) });
        }
        let text = std::str::from_utf8(bytes).ok()?;
        Some(match Wrapper::parse(text) {
            Some(wrapper) => Self { json: wrapper.payload.get().to_owned(), shape: wrapper.shape().ok() },
            None => Self { json: text.to_owned(), shape: None },
        })
    }
}

/// What a sample of a topic's records suggests for its table.
#[derive(Default)]
pub struct Inference {
    format: Option<DeclaredFormat>,
    /// The records have their own schemas.
    has_schemas: bool,
    /// A field that has only been NULL or empty has no type yet.
    fields: Vec<(String, Option<ColumnType>)>,
    key_names: Vec<String>,
}

impl Inference {
    pub fn add(&mut self, record: &Record) {
        let Some(bytes) = record.value else { return };
        let is_framed = WriterSchema::split_frame(bytes).is_some();
        let value = Parsed::of(bytes, None).filter(|value| Members::parse(&value.json).is_ok());
        let Some(value) = value else {
            self.has_schemas |= is_framed;
            self.format.get_or_insert(if is_framed { DeclaredFormat::AvroConfluent } else { DeclaredFormat::Raw });
            return;
        };
        self.has_schemas |= value.shape.is_some();

        let json = &value.json;
        let envelopes = [
            (DeclaredFormat::DebeziumJson, Envelope::debezium(json, false)),
            (DeclaredFormat::CanalJson, Envelope::canal(json)),
            (DeclaredFormat::MaxwellJson, Envelope::maxwell(json)),
        ];
        let found = envelopes.into_iter().find_map(|(format, envelope)| Some((format, envelope.ok()?)));
        let Some((format, envelope)) = found else {
            self.format = self.format.filter(|format| *format != DeclaredFormat::Raw).or(Some(DeclaredFormat::Json));
            return self.add_row(json);
        };
        self.format = Some(format);
        envelope.changes.iter().filter_map(|change| change.new).for_each(|row| self.add_row(row.get()));
        if let Some(key) = record.key.and_then(|key| Parsed::of(key, None))
            && let Ok(members) = Members::parse(&key.json)
        {
            // Maxwell has `pk.` before each name.
            let names = members.0.iter().map(|(name, _)| name.0.trim_start_matches("pk.").to_owned());
            let is_maxwells =
                |name: &String| format == DeclaredFormat::MaxwellJson && ["database", "table"].contains(&&**name);
            self.key_names =
                names.filter(|name| !is_maxwells(name) && self.fields.iter().any(|(own, _)| own == name)).collect();
        }
    }

    fn add_row(&mut self, object: &str) {
        for (name, json) in Members::parse(object).map(|members| members.0).unwrap_or_default() {
            let ty = type_of(json.get(), 0);
            match self.fields.iter_mut().find(|(own, _)| *own == name.0) {
                Some((_, own)) => *own = merged(own.take(), ty),
                None => self.fields.push((name.0.into_owned(), ty)),
            }
        }
    }

    /// The keys of a declared table with their values. There are none if no record has been added.
    pub fn options(&self) -> Vec<(&'static str, String)> {
        let Some(format) = self.format else { return Vec::new() };
        let mut options = vec![("format", format.name().to_owned())];
        if self.has_schemas {
            return options;
        }
        let declared = |(name, ty): &(String, Option<ColumnType>)| {
            RowField::new(name, ty.clone().unwrap_or(ColumnType::Text)).to_string()
        };
        let columns = Vec::from_iter(self.fields.iter().map(declared)).join(", ");
        options.push(("columns", if columns.is_empty() { "value BYTES".to_owned() } else { columns }));
        options.extend((!self.key_names.is_empty()).then(|| ("primary-keys", self.key_names.join(", "))));
        options
    }
}

/// Returns `None` for a value that tells nothing, such as NULL.
fn type_of(json: &str, depth: usize) -> Option<ColumnType> {
    Some(match json.as_bytes().first()? {
        b'n' => return None,
        b't' | b'f' => ColumnType::Boolean,
        b'"' => {
            let text = value::unquote(json).ok()?;
            match calendar::parse_timestamp(text.as_bytes()) {
                None => ColumnType::Text,
                Some(_) if calendar::parse_date(text.as_bytes()).is_some() => ColumnType::Date,
                Some((_, offset)) => offset.map_or(ColumnType::Timestamp, |_| ColumnType::TimestampTz),
            }
        }
        b'[' | b'{' if depth == ColumnType::MAX_DEPTH => ColumnType::Json,
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
            ColumnType::array(items.iter().map(|item| type_of(item.get(), depth + 1)).reduce(merged)??)
        }
        b'{' => {
            let members = Members::parse(json).ok().filter(|members| !members.has_repeated_name())?;
            let fields = members
                .0
                .iter()
                .filter_map(|(name, json)| Some(RowField::new(&name.0, type_of(json.get(), depth + 1)?)));
            Some(Vec::from_iter(fields)).filter(|fields| !fields.is_empty()).map(ColumnType::Row)?
        }
        _ if json.parse::<i64>().is_ok() => ColumnType::Int64,
        _ => ColumnType::Float64,
    })
}

fn merged(a: Option<ColumnType>, b: Option<ColumnType>) -> Option<ColumnType> {
    match (a, b) {
        (Some(a), Some(b)) => Some(a.widened(&b).unwrap_or_else(|| either(&a, &b))),
        (a, b) => a.or(b),
    }
}
