//! Builds and converts the Arrow arrays of ROW, MAP and ARRAY values.
//!
//! A batch wraps each list, as [`crate::special::array_parts`] says. Files have plain lists, and number their fields.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, ListArray, MapArray, StructArray, UInt32Array, new_null_array};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{DataType, Field};

use crate::{Code, ColumnType, Error, Result, special};

/// The key under which Arrow's fields have the ids that Parquet's have.
pub const FIELD_ID: &str = "PARQUET:field_id";

/// Tells a batch's wrapped list from a ROW. A ROW in a batch has no plain list, and one in a file has field ids.
pub fn is_wrapped_list(ty: &DataType) -> bool {
    let DataType::Struct(fields) = ty else { return false };
    fields.first().is_some_and(|first| matches!(first.data_type(), DataType::List(_)) && first.metadata().is_empty())
}

pub fn struct_array(ty: &DataType, fields: Vec<ArrayRef>, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
    let DataType::Struct(field_types) = ty else { return Err(mismatch(ty)) };
    Ok(Arc::new(StructArray::try_new(field_types.clone(), fields, nulls)?))
}

pub fn map_array(
    ty: &DataType,
    offsets: OffsetBuffer<i32>,
    keys: ArrayRef,
    values: ArrayRef,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    let DataType::Map(entry, is_sorted) = ty else { return Err(mismatch(ty)) };
    let entries = struct_array(entry.data_type(), vec![keys, values], None)?;
    Ok(Arc::new(MapArray::try_new(entry.clone(), offsets, entries.as_struct().clone(), nulls, *is_sorted)?))
}

/// `ty` is a wrapped list or a plain one.
pub fn list_array(
    ty: &DataType,
    offsets: OffsetBuffer<i32>,
    elements: ArrayRef,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    match ty {
        DataType::List(element) => Ok(Arc::new(ListArray::try_new(element.clone(), offsets, elements, nulls)?)),
        DataType::Struct(parts) if is_wrapped_list(ty) => {
            let lists = list_array(parts[0].data_type(), offsets, elements, nulls.clone())?;
            let server_texts = new_null_array(&DataType::Utf8, lists.len());
            struct_array(ty, vec![lists, server_texts], nulls)
        }
        _ => Err(mismatch(ty)),
    }
}

/// Copies the rows of a slice. A slice of a list or a map still has every row's elements.
pub fn compact(values: &dyn Array) -> Result<ArrayRef> {
    Ok(arrow_select::take::take(values, &UInt32Array::from_iter_values(0..values.len() as u32), None)?)
}

/// Gives values another Arrow type of the same meaning, such as that of a file. Fields are matched by their ids if both
/// have one, and else by their names. One that `values` lack is NULL. A list that is held as a server's text is lost.
pub fn reshape(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    if values.data_type() == to {
        return Ok(values.clone());
    }
    let nulls = values.nulls().cloned();
    let lists = match values.data_type() {
        ty if is_wrapped_list(ty) => Some(special::array_parts(values).0),
        _ => values.as_list_opt(),
    };
    if let Some((lists, element)) = lists.zip(element_type(to)) {
        return list_array(to, lists.offsets().clone(), reshape(lists.values(), element)?, nulls);
    }

    match (values.data_type(), to) {
        (DataType::Struct(old_fields), DataType::Struct(fields)) => {
            let reshape_field = |field: &Field| match old_fields.iter().position(|old| is_same_field(old, field)) {
                Some(index) => reshape(values.as_struct().column(index), field.data_type()),
                None => Ok(new_null_array(field.data_type(), values.len())),
            };
            struct_array(to, fields.iter().map(|field| reshape_field(field)).collect::<Result<_>>()?, nulls)
        }
        (DataType::Map(..), DataType::Map(entry, _)) if let DataType::Struct(parts) = entry.data_type() => {
            let maps = values.as_map();
            let keys = reshape(maps.keys(), parts[0].data_type())?;
            map_array(to, maps.offsets().clone(), keys, reshape(maps.values(), parts[1].data_type())?, nulls)
        }
        _ => Ok(arrow_cast::cast(values, to)?),
    }
}

fn element_type(ty: &DataType) -> Option<&DataType> {
    match ty {
        DataType::List(element) => Some(element.data_type()),
        DataType::Struct(parts) if is_wrapped_list(ty) => element_type(parts[0].data_type()),
        _ => None,
    }
}

fn is_same_field(old: &Field, new: &Field) -> bool {
    match old.metadata().get(FIELD_ID).zip(new.metadata().get(FIELD_ID)) {
        Some((old_id, new_id)) => old_id == new_id,
        None => old.name() == new.name(),
    }
}

/// Converts one column's values from the first type to the second, unless one of them does not fit.
pub type ConvertLeaf<'a> = &'a dyn Fn(&ArrayRef, &ColumnType, &ColumnType) -> Option<ArrayRef>;

/// Converts each part of a batch's values with `leaf`. A ROW's fields are matched by name, and one that is new is NULL.
pub fn convert(values: &ArrayRef, from: &ColumnType, to: &ColumnType, leaf: ConvertLeaf) -> Option<ArrayRef> {
    let nulls = values.nulls().cloned();
    match (from, to) {
        _ if from == to => Some(values.clone()),
        (ColumnType::Array(old), ColumnType::Array(new)) => {
            let values = compact(values).ok()?;
            let (lists, server_texts) = special::array_parts(&values);
            let elements = convert(lists.values(), old, new, leaf)?;
            let are_lists = server_texts.null_count() == server_texts.len();
            list_array(&to.arrow(), lists.offsets().clone(), elements, nulls).ok().filter(|_| are_lists)
        }
        (ColumnType::Map { key: old_key, value: old }, ColumnType::Map { key: new_key, value: new }) => {
            let values = compact(values).ok()?;
            let maps = values.as_map();
            let keys = convert(maps.keys(), old_key, new_key, leaf)?;
            map_array(&to.arrow(), maps.offsets().clone(), keys, convert(maps.values(), old, new, leaf)?, nulls).ok()
        }
        (ColumnType::Row(old_fields), ColumnType::Row(fields)) => {
            let mut arrays = Vec::new();
            for field in fields {
                arrays.push(match old_fields.iter().position(|old| old.name == field.name) {
                    Some(index) => convert(values.as_struct().column(index), &old_fields[index].ty, &field.ty, leaf)?,
                    None => new_null_array(&field.ty.arrow(), values.len()),
                });
            }
            struct_array(&to.arrow(), arrays, nulls).ok()
        }
        _ => leaf(values, from, to),
    }
}

fn mismatch(ty: &DataType) -> Error {
    Error::new(Code::Internal, format!("nested values do not have the type {ty}"))
}
