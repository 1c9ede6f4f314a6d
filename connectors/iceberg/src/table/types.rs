//! Column types as Iceberg's, and the changes of type that Iceberg allows.
//!
//! A struct's fields are matched by name. Each keeps its id for as long as it stays, so one that is dropped and added
//! again does not show its old values.

use iceberg::spec::{ListType, MapType, NestedField, PrimitiveType, StructType, Type};
use pipeline_api::{ColumnType, RowField};
use pipeline_tables::values::TableFormat;

pub const ICEBERG: TableFormat = TableFormat { name: "Iceberg", time_unit: 1 };

/// Whether a field of this type can take a column's values as it is.
pub fn holds(field: &Type, ty: &ColumnType) -> bool {
    promoted(field, ty, &mut 0).as_ref() == Some(field)
}

pub fn can_retype(from: &ColumnType, to: &ColumnType) -> bool {
    promoted(&field_type(from, &mut 0), to, &mut 0).is_some()
}

/// The type that a field must have to hold `ty` too, if Iceberg allows that change. New fields within it take the ids
/// after `last_id`.
pub fn promoted(old: &Type, ty: &ColumnType, last_id: &mut i32) -> Option<Type> {
    use PrimitiveType::{Decimal, Double, Float, Int, Long};

    match (old, ty) {
        (Type::List(list), ColumnType::Array(element)) => {
            return Some(list_type(list.element_field.id, promoted(&list.element_field.field_type, element, last_id)?));
        }
        (Type::Map(map), ColumnType::Map { key, value }) if holds(&map.key_field.field_type, key) => {
            let value_type = promoted(&map.value_field.field_type, value, last_id)?;
            return Some(map_type((*map.key_field).clone(), map.value_field.id, value_type));
        }
        (Type::Struct(old), ColumnType::Row(fields)) => return promoted_struct(old, fields, last_id),
        _ => {}
    }

    let new = field_type(ty, &mut 0);
    match (old.as_primitive_type()?, new.as_primitive_type()?) {
        (Int, Long) | (Float, Double) => Some(new),
        (Long, Int) => Some(old.clone()),
        (Decimal { precision: old_precision, scale: old_scale }, Decimal { precision, scale })
            if scale == old_scale =>
        {
            Some(if precision > old_precision { new } else { old.clone() })
        }
        (from, to) if from == to => Some(new),
        _ => None,
    }
}

fn promoted_struct(old: &StructType, fields: &[RowField], last_id: &mut i32) -> Option<Type> {
    // A reader could not tell whether a struct of an old file is NULL if none of its fields were left.
    fields.iter().find(|field| old.field_by_name(&field.name).is_some())?;
    let mut promoted_fields = Vec::new();
    for field in fields {
        let (id, ty) = match old.field_by_name(&field.name) {
            Some(old) => (old.id, promoted(&old.field_type, &field.ty, last_id)?),
            None => (next_id(last_id), field_type(&field.ty, last_id)),
        };
        promoted_fields.push(NestedField::optional(id, &field.name, ty).into());
    }
    Some(Type::Struct(StructType::new(promoted_fields)))
}

pub fn next_id(last_id: &mut i32) -> i32 {
    *last_id += 1;
    *last_id
}

/// The Iceberg type of a column. The fields within it take the ids after `last_id`, in the order in which a catalog
/// numbers them: all of one level, and then those within each.
pub fn field_type(ty: &ColumnType, last_id: &mut i32) -> Type {
    Type::Primitive(match ty {
        ColumnType::Boolean => PrimitiveType::Boolean,
        ColumnType::Int16 | ColumnType::Int32 => PrimitiveType::Int,
        ColumnType::Int64 => PrimitiveType::Long,
        ColumnType::Float32 => PrimitiveType::Float,
        ColumnType::Float64 => PrimitiveType::Double,
        ColumnType::Decimal { precision, scale } => {
            PrimitiveType::Decimal { precision: (*precision).into(), scale: (*scale).into() }
        }
        ColumnType::Text | ColumnType::Json => PrimitiveType::String,
        ColumnType::Bytes => PrimitiveType::Binary,
        ColumnType::Date => PrimitiveType::Date,
        ColumnType::Time => PrimitiveType::Time,
        ColumnType::Timestamp => PrimitiveType::Timestamp,
        ColumnType::TimestampTz => PrimitiveType::Timestamptz,
        ColumnType::Array(element) => {
            return list_type(next_id(last_id), field_type(element, last_id));
        }
        ColumnType::Map { key, value } => {
            let key_field = NestedField::map_key_element(next_id(last_id), field_type(key, last_id));
            return map_type(key_field, next_id(last_id), field_type(value, last_id));
        }
        ColumnType::Row(fields) => {
            let ids: Vec<i32> = fields.iter().map(|_| next_id(last_id)).collect();
            let numbered = ids.into_iter().zip(fields);
            let fields =
                numbered.map(|(id, field)| NestedField::optional(id, &field.name, field_type(&field.ty, last_id)));
            return Type::Struct(StructType::new(fields.map(Into::into).collect()));
        }
    })
}

/// The column type that a field's values are read as. It is `None` for a type that [`field_type`] never gives.
pub fn column_type(field: &Type) -> Option<ColumnType> {
    let primitive = match field {
        Type::Primitive(primitive) => primitive,
        Type::List(list) => return column_type(&list.element_field.field_type).map(ColumnType::array),
        Type::Map(map) => {
            let key = column_type(&map.key_field.field_type).filter(|key| !key.is_nested())?;
            return Some(ColumnType::map(key, column_type(&map.value_field.field_type)?));
        }
        Type::Struct(fields) => {
            let row_field = |field: &NestedField| Some(RowField::new(&field.name, column_type(&field.field_type)?));
            return fields.fields().iter().map(|field| row_field(field)).collect::<Option<_>>().map(ColumnType::Row);
        }
        _ => return None,
    };
    Some(match *primitive {
        PrimitiveType::Boolean => ColumnType::Boolean,
        PrimitiveType::Int => ColumnType::Int32,
        PrimitiveType::Long => ColumnType::Int64,
        PrimitiveType::Float => ColumnType::Float32,
        PrimitiveType::Double => ColumnType::Float64,
        PrimitiveType::Decimal { precision, scale } => {
            ColumnType::Decimal { precision: precision.try_into().ok()?, scale: scale.try_into().ok()? }
        }
        PrimitiveType::String => ColumnType::Text,
        PrimitiveType::Binary => ColumnType::Bytes,
        PrimitiveType::Date => ColumnType::Date,
        PrimitiveType::Time => ColumnType::Time,
        PrimitiveType::Timestamp => ColumnType::Timestamp,
        PrimitiveType::Timestamptz => ColumnType::TimestampTz,
        _ => return None,
    })
}

fn list_type(element_id: i32, element_type: Type) -> Type {
    let is_required = false;
    Type::List(ListType::new(NestedField::list_element(element_id, element_type, is_required).into()))
}

fn map_type(key_field: NestedField, value_id: i32, value_type: Type) -> Type {
    let is_required = false;
    Type::Map(MapType::new(key_field.into(), NestedField::map_value_element(value_id, value_type, is_required).into()))
}
