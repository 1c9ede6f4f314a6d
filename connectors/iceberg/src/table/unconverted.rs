//! Keeps the old values of a column whose new type cannot hold them all, in a further field after the planned ones.
//!
//! The source no longer has those values, so without that field they would be lost. New rows are NULL in it.
//!
//! **Invariant.** The field lasts as long as its column's old values do, so whatever drops or hides those takes it too.

use std::collections::BTreeMap;

use futures::StreamExt;
use iceberg::spec::{NestedField, Schema, TableMetadataBuilder};
use pipeline_api::{Code, Error, Result, SinkTable};
use roaring::RoaringTreemap;

use super::loaded::Table;
use super::schema::MappedSchema;
use super::types;
use super::{fills, properties};
use crate::error::OrCode;
use crate::format::{SizedPath, read_rows};

/// The id of the column, by the id of the field with its old values. An entry counts only while the schema has its field.
pub type Unconverted = BTreeMap<i32, u32>;

pub fn stored(table: &Table) -> Result<Unconverted> {
    Ok(serde_json::from_str(table.property(properties::UNCONVERTED).unwrap_or("{}"))?)
}

/// Adds to `wanted` the table's fields of old values, where the column keeps its own old values. `kept` has the fields that
/// the table's columns go on from.
pub fn carry_over(
    table: &Table,
    planned: &SinkTable,
    kept: &MappedSchema,
    mut wanted: MappedSchema,
) -> Result<MappedSchema> {
    for (id, column_id) in stored(table)? {
        let Some(column) = planned.schema.columns.iter().find(|column| column.id == column_id) else { continue };
        let Some(field_id) = kept.field_ids.get(&column_id) else { continue };
        let has_same_field = wanted.field_ids.get(&column_id) == Some(field_id);
        if (has_same_field || fills::keeps_old_values(table, planned, column))
            && let Some(field) = table.metadata().current_schema().field_by_id(id)
        {
            wanted.schema = append(&wanted.schema, &column.name, (**field).clone())?;
        }
    }
    Ok(wanted)
}

/// Whether one of these rows has a value in `former` that does not fit the type of `field`.
pub async fn has_misfit(
    table: &Table,
    file: SizedPath<'_>,
    rows: &RoaringTreemap,
    former: &NestedField,
    field: &NestedField,
) -> Result<bool> {
    let conversion = fills::conversion(former, field)?;
    let wanted = fills::wanted_field(table, field)?;
    let mut batches = read_rows(table.io(), file, vec![fills::wanted_field(table, former)?], Some(rows)).await?;
    while let Some(columns) = batches.next().await.transpose()? {
        if wanted.convert(&conversion, &columns[0])?.null_count() > columns[0].null_count() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Gives a table's next schema its new fields of old values.
pub struct Additions {
    pub schema: Schema,
    unconverted: Unconverted,
    last_id: i32,
}

impl Additions {
    pub fn new(table: &Table, schema: Schema) -> Result<Self> {
        Ok(Self { schema, unconverted: stored(table)?, last_id: table.metadata().last_column_id() })
    }

    /// Adds a field for the values that `former` has of the column in `field`, and returns its id.
    pub fn add(&mut self, table: &Table, former: &NestedField, field: &NestedField) -> Result<i32> {
        let column = table.field_ids()?.into_iter().find(|(_, id)| *id == field.id);
        let (column, _) = column.ok_or_else(|| Error::new(Code::Internal, "a retyped field has no column"))?;

        self.last_id += 1;
        let id = self.last_id;
        let ty = types::field_type(&fills::column_type(former)?, &mut self.last_id);
        self.schema = append(&self.schema, &field.name, NestedField::optional(id, "", ty))?;
        self.unconverted.insert(id, column);
        tracing::warn!(
            "some old values in column {} of Iceberg table {} do not fit {}. Those rows are NULL there, and column {} \
             keeps the old values",
            field.name,
            table.id,
            fills::column_type(field)?,
            self.schema.name_by_field_id(id).unwrap_or_default()
        );
        Ok(id)
    }

    /// Notes which columns the fields belong to. The caller makes [`Self::schema`] the table's.
    pub fn store(&self, edit: TableMetadataBuilder) -> Result<TableMetadataBuilder> {
        if self.unconverted.is_empty() {
            return Ok(edit);
        }
        let property = (properties::UNCONVERTED.to_owned(), serde_json::to_string(&self.unconverted)?);
        edit.set_properties([property].into()).or_code(Code::Internal)
    }
}

/// The field gets the first free name of `COLUMN_unconverted`, `COLUMN_unconverted_2` and so on.
fn append(schema: &Schema, column: &str, mut field: NestedField) -> Result<Schema> {
    field.name = format!("{column}_unconverted");
    let mut number = 1;
    while schema.field_by_name_case_insensitive(&field.name).is_some() {
        number += 1;
        field.name = format!("{column}_unconverted_{number}");
    }
    schema.clone().into_builder().with_fields([field.into()]).build().or_code(Code::Internal)
}
