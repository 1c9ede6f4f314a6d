//! Finds a table's columns in its records' own schemas.

use std::sync::Arc;

use pipeline_api::{Column, ColumnType, Problem, TableSchema, did_you_mean};

use super::adder::DELETED;
use super::envelope::Envelope;
use super::layouts::Wrapper;
use super::record::Record;
use super::shape::{RowShape, Shape};
use super::writer_schema::WriterSchema;
use crate::{DeclaredFormat, DeclaredTable};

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
pub(super) struct Parsed {
    pub json: String,
    pub shape: Option<RowShape>,
}

impl Parsed {
    pub fn of(bytes: &[u8], writer: Option<&Arc<WriterSchema>>) -> Option<Self> {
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
