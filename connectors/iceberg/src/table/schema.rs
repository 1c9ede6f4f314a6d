//! A table's columns as Iceberg fields. A schema has one field for each column, in the order of the columns. After
//! those it may have some for [unconverted values](super::unconverted).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use iceberg::spec::{Literal, NestedField, PrimitiveLiteral, PrimitiveType, Schema, Type};
use pipeline_api::{Code, Column, Result, TableSchema};
use pipeline_tables::{SchemaChange, StoredColumn, StoredSchema, schema_changes};

use super::types::{field_type, holds, next_id, promoted};
use crate::error::OrCode;

/// The field id of each column id.
pub type FieldIds = BTreeMap<u32, i32>;

/// An Iceberg schema, and which of its fields holds each column.
#[derive(Clone)]
pub struct MappedSchema {
    pub schema: Schema,
    pub field_ids: FieldIds,
}

/// The schema for a new table.
pub fn create(table: &TableSchema) -> Result<MappedSchema> {
    // The fields are numbered as the catalog will number them: the columns first, and then what is nested in them.
    let mut last_id = table.columns.len() as i32;
    let mut fields = Vec::new();
    for (id, column) in (1..).zip(&table.columns) {
        fields.push(NestedField::new(id, &column.name, field_type(&column.ty, &mut last_id), !column.nullable));
    }
    assemble(table, fields)
}

/// A change of type that Iceberg does not allow gives the column a new field. This says what that field may be like.
#[derive(Clone, Copy)]
pub enum OldRows<'a> {
    Present,
    /// There are none. The table has been partitioned by the fields with these ids.
    Absent {
        partition_sources: &'a BTreeSet<i32>,
    },
}

/// The schema that `current` must become to hold the planned columns. `last_id` is the highest field id that the table
/// has ever used.
pub fn evolve(
    current: &MappedSchema,
    table: &TableSchema,
    old_rows: OldRows,
    mut last_id: i32,
) -> Result<MappedSchema> {
    let mut fields = current.fields_by_column();
    let stored = current.stored_schema(&fields);

    for change in schema_changes(&stored, table, |ty, column| holds(ty, &column.ty)) {
        match change {
            SchemaChange::Dropped(column) => {
                fields.remove(&column.id);
            }
            SchemaChange::Added(column) => {
                fields.insert(column.id, added_field(column, &mut last_id));
            }
            SchemaChange::Renamed { to, .. } => {
                fields.entry(to.id).and_modify(|field| field.name.clone_from(&to.name));
            }
            SchemaChange::Retyped { from, to } => match (promoted(&from.ty, &to.ty, &mut last_id), old_rows) {
                (Some(ty), _) => {
                    fields.entry(to.id).and_modify(|field| promote(field, ty));
                }
                (None, OldRows::Present) => {
                    fields.insert(to.id, added_field(to, &mut last_id));
                }
                (None, OldRows::Absent { partition_sources }) => {
                    let mut field = NestedField { required: !to.nullable, ..added_field(to, &mut last_id) };
                    // Partition specs name the field by its id, so that stays, as it does in Iceberg's REPLACE TABLE.
                    if let Some(id) = current.field_ids.get(&to.id).filter(|id| partition_sources.contains(id)) {
                        field.id = *id;
                    }
                    fields.insert(to.id, field);
                }
            },
            SchemaChange::MadeNullable(column) => {
                fields.entry(column.id).and_modify(|field| field.required = false);
            }
            // Older files may hold NULL, so a field never becomes required. The key is set below in any case.
            SchemaChange::MadeRequired(_) | SchemaChange::KeyChanged => {}
        }
    }

    assemble(table, table.columns.iter().filter_map(|column| fields.get(&column.id).cloned()).collect())
}

impl MappedSchema {
    pub fn field_of(&self, column: u32) -> Option<&NestedField> {
        self.schema.field_by_id(*self.field_ids.get(&column)?).map(AsRef::as_ref)
    }

    /// Changes the field of each of `table`'s columns, for which this schema was made.
    pub fn with_fields(&self, table: &TableSchema, change: impl Fn(&Column, &mut NestedField)) -> Result<Self> {
        let mut fields: Vec<NestedField> =
            self.schema.as_struct().fields().iter().map(|field| (**field).clone()).collect();
        table.columns.iter().zip(&mut fields).for_each(|(column, field)| change(column, field));
        assemble(table, fields)
    }

    /// Whether a column of `table` has a type that its field can neither hold nor be promoted to.
    pub fn has_impossible_type_change(&self, table: &TableSchema) -> bool {
        let fields = self.fields_by_column();
        table.columns.iter().any(|column| {
            fields.get(&column.id).is_some_and(|field| promoted(&field.field_type, &column.ty, &mut 0).is_none())
        })
    }

    /// Leaves out the fields that someone else has added, and the columns whose fields someone else has dropped.
    fn fields_by_column(&self) -> BTreeMap<u32, NestedField> {
        let mut fields = BTreeMap::new();
        for (column_id, field_id) in &self.field_ids {
            if let Some(field) = self.schema.field_by_id(*field_id) {
                fields.insert(*column_id, (**field).clone());
            }
        }
        fields
    }

    fn stored_schema(&self, fields: &BTreeMap<u32, NestedField>) -> StoredSchema<Type> {
        let mut stored = StoredSchema { columns: Vec::new(), key: BTreeSet::new() };
        for (&id, field) in fields {
            let ty = (*field.field_type).clone();
            stored.columns.push(StoredColumn { id, name: field.name.clone(), ty, nullable: !field.required });
            if self.schema.identifier_field_ids().any(|identifier| identifier == field.id) {
                stored.key.insert(id);
            }
        }
        stored
    }
}

/// Builds the schema from a field for each column. The key becomes its identifier fields if Iceberg allows all of them.
fn assemble(table: &TableSchema, fields: Vec<NestedField>) -> Result<MappedSchema> {
    let key_fields = || table.key.iter().map(|&index| &fields[index]);
    let mut identifiers = Vec::new();
    if key_fields().all(can_identify) {
        identifiers.extend(key_fields().map(|field| field.id));
    }

    let field_ids = table.columns.iter().zip(&fields).map(|(column, field)| (column.id, field.id)).collect();
    let builder =
        Schema::builder().with_fields(fields.into_iter().map(Arc::new)).with_identifier_field_ids(identifiers);
    Ok(MappedSchema { schema: builder.build().or_code(Code::UnsupportedTable)?, field_ids })
}

/// The schema with only the fields of `table`'s columns.
pub fn planned_fields(schema: &Schema, table: &TableSchema) -> Result<Schema> {
    let fields = schema.as_struct().fields().iter().take(table.columns.len()).map(|field| (**field).clone());
    Ok(assemble(table, fields.collect())?.schema)
}

pub fn can_identify(field: &NestedField) -> bool {
    field.required && field.field_type.is_primitive() && !field.field_type.is_floating_type()
}

/// The field is optional, since the rows so far have no value for it.
fn added_field(column: &Column, last_id: &mut i32) -> NestedField {
    NestedField::optional(next_id(last_id), &column.name, field_type(&column.ty, last_id))
}

fn promote(field: &mut NestedField, ty: Type) {
    *field.field_type = ty;
    for default in [&mut field.initial_default, &mut field.write_default].into_iter().flatten() {
        match (&*default, &*field.field_type) {
            (Literal::Primitive(PrimitiveLiteral::Int(number)), Type::Primitive(PrimitiveType::Long)) => {
                *default = Literal::long(*number);
            }
            (Literal::Primitive(PrimitiveLiteral::Float(number)), Type::Primitive(PrimitiveType::Double)) => {
                *default = Literal::double(number.0);
            }
            _ => {}
        }
    }
}
