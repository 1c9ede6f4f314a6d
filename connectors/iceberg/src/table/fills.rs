//! Where old rows get the value of a new field from, until their files have been written again.
//!
//! Format version 2 has no defaults, and no version can convert a field to any type. So a [rebuild](super::rebuild)
//! holds a fill for such a field, the sink reads old files through it, and `crate::upkeep::refill` replaces those files.
//!
//! **Invariant.** A file that has a field has the right values in it. Readers never see a field that has a fill.
//!
//! **Crashes.** A fill is stored in the same commit as its field, and ends in the commit that ends the rebuild.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::ArrayRef;
use iceberg::arrow::type_to_arrow_type;
use iceberg::spec::{FormatVersion, Literal, NestedField, Schema, SchemaRef};
use pipeline_api::{Code, Column, ColumnType, Error, Result, SinkTable};
use serde::{Deserialize, Serialize};

use super::loaded::Table;
use super::schema::{self, MappedSchema};
use super::{defaults, hourly_tags};
use crate::error::OrCode;
use crate::format::{FormerField, SizedPath, WantedField, field_ids};

/// By field id. A field that has been replaced keeps its entry, since its successor's may lead to it.
pub type Fills = BTreeMap<i32, Fill>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fill {
    /// Iceberg's JSON for the one value.
    Default(serde_json::Value),
    /// The column had this field under its former type. With `may_lose`, a value that does not fit becomes NULL.
    Converted { from: i32, may_lose: bool },
}

/// The fills that a table with rows needs once its schema has gone from `current` to `wanted`.
pub fn plan(table: &Table, planned: &SinkTable, current: &MappedSchema, wanted: &MappedSchema) -> Result<Fills> {
    let mut fills = table.fills().cloned().unwrap_or_default();
    for fill in fills.values_mut() {
        if let Fill::Converted { may_lose, .. } = fill {
            *may_lose |= planned.is_renewed;
        }
    }

    for (column, field) in planned.schema.columns.iter().zip(wanted.schema.as_struct().fields()) {
        match current.field_of(column.id) {
            Some(old) if old.id != field.id && keeps_old_values(table, planned, column) => {
                fills.insert(field.id, Fill::Converted { from: old.id, may_lose: planned.is_renewed });
            }
            None if !has_initial_defaults(table) => {
                if let Some(literal) = planned_default(planned, column) {
                    let json = literal.try_into_json(&field.field_type).or_code(Code::Internal)?;
                    fills.insert(field.id, Fill::Default(json));
                }
            }
            _ => {}
        }
    }
    Ok(fills)
}

/// A computed column's former values may be what a new mask is there to hide.
fn keeps_old_values(table: &Table, planned: &SinkTable, column: &Column) -> bool {
    column.id < Column::FIRST_DERIVED_ID || !hourly_tags::has_new_masks(table, planned)
}

pub fn has_initial_defaults(table: &Table) -> bool {
    table.metadata().format_version() >= FormatVersion::V3
}

pub fn planned_default(planned: &SinkTable, column: &Column) -> Option<Literal> {
    defaults::to_literal(&column.ty, planned.defaults.get(&column.id)?)
}

/// What a read does with an old value that does not fit its column's new type.
#[derive(Clone, Copy, PartialEq)]
pub enum Misfits {
    /// It fails, unless the user has given such values up.
    Fail,
    /// A commit must be able to end, since no edit of the file takes effect before it has.
    ReadAsNull,
}

/// How to read a field of the current schema from any of the table's files.
pub fn wanted_field(table: &Table, field: &NestedField, misfits: Misfits) -> Result<WantedField> {
    let mut wanted = WantedField::new(field.id, type_to_arrow_type(&field.field_type).or_code(Code::UnsupportedTable)?);
    let fill_of = |field: &NestedField| table.fills()?.get(&field.id);

    let mut oldest = field;
    while let Some(&Fill::Converted { from, may_lose }) = fill_of(oldest)
        && from < oldest.id
    {
        oldest = former_field(table, from)?;
        wanted.formers.push(FormerField {
            id: from,
            from: column_type(oldest)?,
            to: column_type(field)?,
            table: table.id.clone(),
            column: field.name.clone(),
            is_strict: misfits == Misfits::Fail && !may_lose,
        });
    }

    let literal = match fill_of(oldest) {
        Some(Fill::Default(json)) => {
            Literal::try_from_json(json.clone(), &oldest.field_type).or_code(Code::DestinationDamaged)?
        }
        _ => oldest.initial_default.clone(),
    };
    wanted.default = literal.map(|literal| default_value(oldest, &literal)).transpose()?;
    Ok(wanted)
}

/// How to read each field of a schema.
pub fn wanted_fields(table: &Table, schema: &Schema, misfits: Misfits) -> Result<Vec<WantedField>> {
    schema.as_struct().fields().iter().map(|field| wanted_field(table, field, misfits)).collect()
}

/// The current schema, but with the former fields that this file has in place of new ones. A copy of its rows under that
/// schema converts nothing, and so cannot fail.
pub async fn schema_of_file(table: &Table, file: SizedPath<'_>) -> Result<SchemaRef> {
    let current = table.metadata().current_schema();
    if table.fills().is_none() {
        return Ok(current.clone());
    }
    let in_file = field_ids(table.io(), file).await?;
    let mut fields = Vec::new();
    for field in current.as_struct().fields() {
        let formers = wanted_field(table, field, Misfits::Fail)?.formers;
        fields.push(match formers.iter().find(|former| in_file.contains(&former.id) && !in_file.contains(&field.id)) {
            Some(former) => Arc::new(NestedField {
                name: field.name.clone(),
                required: false,
                ..former_field(table, former.id)?.clone()
            }),
            None => field.clone(),
        });
    }
    Ok(Arc::new(Schema::builder().with_fields(fields).build().or_code(Code::Internal)?))
}

/// A field as the last schema that had it did.
fn former_field(table: &Table, id: i32) -> Result<&NestedField> {
    let schemas = table.metadata().schemas_iter().filter(|schema| schema.field_by_id(id).is_some());
    let field = schemas.max_by_key(|schema| schema.schema_id()).and_then(|schema| schema.field_by_id(id));
    let removed =
        || Error::new(Code::DestinationChanged, format!("the schema with its former field {id} has been removed"));
    field.map(AsRef::as_ref).ok_or_else(removed)
}

fn column_type(field: &NestedField) -> Result<ColumnType> {
    let unknown =
        || Error::new(Code::UnsupportedTable, format!("column {} has a type that this sink never writes", field.name));
    schema::column_type(&field.field_type).ok_or_else(unknown)
}

fn default_value(field: &NestedField, literal: &Literal) -> Result<ArrayRef> {
    let unknown = || {
        Error::new(Code::UnsupportedTable, format!("column {} has a default that this sink cannot read", field.name))
    };
    defaults::to_array(&column_type(field)?, literal).ok_or_else(unknown)
}
