//! Takes a part out of a nested value. A part that is missing is NULL.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, ListArray, UInt32Array};
use arrow_select::nullif::nullif;
use pipeline_core::{ColumnType, special};
use pipeline_options::did_you_mean;

use super::arguments::as_bigint;
use super::json;
use crate::error::{Cause, SqlError};
use crate::eval::cast::cast;
use crate::eval::kernel::{Arguments, per_column};
use crate::eval::term::{Term, TermResult};
use crate::time::Zone;

pub const UNREADABLE: Cause = "a part of the value cannot be read";

/// Builds `term.name`.
pub fn field(term: Term, name: &str) -> TermResult {
    let Some(ColumnType::Row(fields)) = term.ty.clone() else {
        let is_keyed = term.is_variant || term.is(|ty| matches!(ty, ColumnType::Json | ColumnType::Map { .. }));
        return match &term.ty {
            Some(ty) if !is_keyed => {
                let fix = "declare it as a ROW, a MAP or JSON; or use a subscript on an array";
                Err(SqlError::new(format!("{ty} has no fields:"), fix))
            }
            _ => subscript(term, Term::text(name), Zone::UTC),
        };
    };
    let Some(index) = fields.iter().position(|field| field.name == name) else {
        let fix = did_you_mean(name, fields.iter().map(|field| &field.name));
        return Err(SqlError::new("unknown field", fix).about(name));
    };
    per_column(&[term], fields[index].ty.clone(), move |arguments| {
        let rows = arguments.array(0).as_struct();
        match rows.nulls() {
            None => Ok(rows.column(index).clone()),
            Some(nulls) => nullif(rows.column(index), &BooleanArray::new(!nulls.inner(), None)).map_err(|_| UNREADABLE),
        }
    })
}

/// Builds `term[index]`. Elements count from 1.
pub fn subscript(term: Term, index: Term, zone: Zone) -> TermResult {
    match term.ty.clone() {
        None => Ok(term),
        Some(ty) if term.is_variant || ty == ColumnType::Json => json::subscript(term, index, zone),
        Some(ColumnType::Array(element)) => per_column(&[term, as_bigint(index)?], *element, array_elements),
        Some(ColumnType::Map { key, value }) => per_column(&[term, cast(index, &key, zone)?], *value, map_values),
        Some(ColumnType::Row(_)) if let Some(name) = index.constant_text() => field(term, name),
        Some(ty) => {
            let fix = "use a subscript on an array, a map or JSON, or on PARSE_JSON(text)";
            Err(SqlError::new(format!("{ty} has no elements:"), fix))
        }
    }
}

/// The lists of an array column. It fails if one of them is kept as text, because it is no plain list.
pub fn plain_lists(arrays: &ArrayRef) -> Result<&ListArray, Cause> {
    let (lists, irregular) = special::array_parts(arrays);
    if irregular.null_count() < irregular.len() {
        return Err("the array has several dimensions, or does not start at 1");
    }
    Ok(lists)
}

/// Takes a column of arrays and a column of subscripts.
fn array_elements(arguments: &Arguments) -> Result<ArrayRef, Cause> {
    let lists = plain_lists(arguments.array(0))?;
    let element_offset = |index| {
        let row = arguments.row(index);
        let list = row.cell(0).index;
        if row.cell(0).is_null() || row.cell(1).is_null() {
            return None;
        }
        let subscript = row.integer(1);
        let exists = (1..=lists.value_length(list).into()).contains(&subscript);
        exists.then(|| lists.value_offsets()[list] as u32 + subscript as u32 - 1)
    };
    take(lists.values(), (0..arguments.rows).map(element_offset).collect())
}

/// Takes a column of maps and a column of keys.
fn map_values(arguments: &Arguments) -> Result<ArrayRef, Cause> {
    let maps = arguments.array(0).as_map();
    take(maps.values(), find_each(arguments, maps.value_offsets(), maps.keys())?)
}

/// For each row, the index in `items` of the first item of its first argument that equals its second. `offsets` divide
/// the items among the first argument's values.
pub fn find_each(arguments: &Arguments, offsets: &[i32], items: &ArrayRef) -> Result<UInt32Array, Cause> {
    let compare = arrow_ord::ord::make_comparator(items, arguments.array(1), Default::default());
    let compare = compare.map_err(|_| UNREADABLE)?;
    let find = |index| {
        let row = arguments.row(index);
        let (container, wanted) = (row.cell(0), row.cell(1));
        if container.is_null() || wanted.is_null() {
            return None;
        }
        let mut own_items = offsets[container.index] as u32..offsets[container.index + 1] as u32;
        own_items.find(|&item| compare(item as usize, wanted.index).is_eq())
    };
    Ok((0..arguments.rows).map(find).collect())
}

pub fn take(values: &dyn Array, indexes: UInt32Array) -> Result<ArrayRef, Cause> {
    arrow_select::take::take(values, &indexes, None).map_err(|_| UNREADABLE)
}
