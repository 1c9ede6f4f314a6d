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
use super::schema::MappedSchema;
use super::types;
use super::{defaults, hourly_tags, unconverted};
use crate::error::OrCode;
use crate::format::{FormerField, SizedPath, WantedField, field_ids};

/// By field id. A field that has been replaced keeps its entry, since its successor's may lead to it.
pub type Fills = BTreeMap<i32, Fill>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fill {
    /// Iceberg's JSON for the one value.
    Default(serde_json::Value),
    /// The column had this field under its former type.
    Converted { from: i32 },
}

/// The fills that a table with rows needs once its schema has gone from `current` to `wanted`.
pub fn plan(table: &Table, planned: &SinkTable, current: &MappedSchema, wanted: &MappedSchema) -> Result<Fills> {
    let mut fills = table.fills().cloned().unwrap_or_default();
    for (column, field) in planned.schema.columns.iter().zip(wanted.schema.as_struct().fields()) {
        match current.field_of(column.id) {
            Some(old) if old.id != field.id && keeps_old_values(table, planned, column) => {
                fills.insert(field.id, Fill::Converted { from: old.id });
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
pub fn keeps_old_values(table: &Table, planned: &SinkTable, column: &Column) -> bool {
    column.id < Column::FIRST_DERIVED_ID || !hourly_tags::has_new_masks(table, planned)
}

pub fn has_initial_defaults(table: &Table) -> bool {
    table.metadata().format_version() >= FormatVersion::V3
}

pub fn planned_default(planned: &SinkTable, column: &Column) -> Option<Literal> {
    defaults::to_literal(&column.ty, planned.defaults.get(&column.id)?)
}

/// How to read a field of the current schema from any of the table's files.
pub fn wanted_field(table: &Table, field: &NestedField) -> Result<WantedField> {
    let mut wanted = WantedField::new(field.id, type_to_arrow_type(&field.field_type).or_code(Code::UnsupportedTable)?);
    let fill_of = |field: &NestedField| table.fills()?.get(&field.id);

    let mut oldest = field;
    while let Some(&Fill::Converted { from }) = fill_of(oldest)
        && from < oldest.id
    {
        oldest = former_field(table, from)?;
        wanted.formers.push(conversion(oldest, field)?);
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

pub fn conversion(former: &NestedField, field: &NestedField) -> Result<FormerField> {
    Ok(FormerField { id: former.id, from: column_type(former)?, to: column_type(field)? })
}

/// How to read each field of a schema.
pub fn wanted_fields(table: &Table, schema: &Schema) -> Result<Vec<WantedField>> {
    schema.as_struct().fields().iter().map(|field| wanted_field(table, field)).collect()
}

/// The former field from which a file with the fields `in_file` gets its values of `field`, if those must be converted.
pub fn former_in_file<'a>(table: &'a Table, field: &NestedField, in_file: &[i32]) -> Result<Option<&'a NestedField>> {
    if in_file.contains(&field.id) {
        return Ok(None);
    }
    let formers = wanted_field(table, field)?.formers;
    let former = formers.iter().find(|former| in_file.contains(&former.id)).or(formers.last());
    former.map(|former| former_field(table, former.id)).transpose()
}

/// The current schema, but with the former fields that this file has in place of new ones. A copy of its rows under that
/// schema converts nothing, and so loses no value.
pub async fn schema_of_file(table: &Table, file: SizedPath<'_>) -> Result<SchemaRef> {
    let current = table.metadata().current_schema();
    if table.fills().is_none() {
        return Ok(current.clone());
    }
    let in_file = field_ids(table.io(), file).await?;
    let unconverted = unconverted::stored(table)?;
    let mut fields = Vec::new();
    for field in current.as_struct().fields() {
        let former = former_in_file(table, field, &in_file)?.filter(|_| !unconverted.contains_key(&field.id));
        fields.push(match former {
            Some(former) => Arc::new(NestedField { name: field.name.clone(), required: false, ..former.clone() }),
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

pub fn column_type(field: &NestedField) -> Result<ColumnType> {
    let unknown =
        || Error::new(Code::UnsupportedTable, format!("column {} has a type that this sink never writes", field.name));
    types::column_type(&field.field_type).ok_or_else(unknown)
}

fn default_value(field: &NestedField, literal: &Literal) -> Result<ArrayRef> {
    let unknown = || {
        Error::new(Code::UnsupportedTable, format!("column {} has a default that this sink cannot read", field.name))
    };
    defaults::to_array(&column_type(field)?, literal).ok_or_else(unknown)
}
