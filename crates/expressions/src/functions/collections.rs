//! Functions of arrays and maps.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, Int32Array, UInt32Array};
use arrow_buffer::OffsetBuffer;
use arrow_ord::ord::{DynComparator, make_comparator};
use pipeline_core::ColumnType::{self, Boolean, Int32, Text};
use pipeline_core::{RowField, Values, nested};

use super::access::{UNREADABLE, find_each, plain_lists, take};
use super::arguments::{as_bigint, expect_texts};
use super::context::Context;
use crate::error::{Cause, SqlError};
use crate::eval::cast::cast;
use crate::eval::kernel::{Arguments, Row, per_column, per_row};
use crate::eval::operators::with_common_type;
use crate::eval::term::{Term, TermResult};

/// Returns `None` for an argument that has no type.
fn element_type(array: &Term) -> Result<Option<ColumnType>, SqlError> {
    match &array.ty {
        Some(ColumnType::Array(element)) => Ok(Some((**element).clone())),
        Some(_) => Err(array.wrong_type("an array")),
        None => Ok(None),
    }
}

pub fn cardinality(_: &mut Context, terms: Vec<Term>) -> TermResult {
    if !terms[0].is(|ty| matches!(ty, ColumnType::Map { .. })) && element_type(&terms[0])?.is_none() {
        return Term::unknown().or_type(&Int32);
    }
    per_column(&terms, Int32, |arguments| {
        let values = arguments.array(0);
        let offsets = match values.as_map_opt() {
            Some(maps) => maps.offsets(),
            None => plain_lists(values)?.offsets(),
        };
        Ok(Arc::new(Int32Array::new(offsets.lengths().map(|length| length as i32).collect(), values.nulls().cloned())))
    })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Search {
    /// Gives whether the value is there.
    Presence,
    /// Gives the value's place, from 1, or 0.
    Position,
}

pub fn search(context: &mut Context, search: Search, terms: Vec<Term>) -> TermResult {
    let ty = if search == Search::Presence { Boolean } else { Int32 };
    let Some(element) = element_type(&terms[0])? else { return Term::unknown().or_type(&ty) };
    // Both go to a type that holds either, so that 1.5 is not found among integers.
    let sample = Term::unknown().or_type(&element)?;
    let Some((common, both)) = with_common_type(vec![sample, terms[1].clone()], context.zone)? else {
        return Term::unknown().or_type(&ty);
    };
    let arguments = [cast(terms[0].clone(), &ColumnType::array(common), context.zone)?, both[1].clone()];
    per_column(&arguments, ty, move |arguments| {
        let lists = plain_lists(arguments.array(0))?;
        let found = find_each(arguments, lists.value_offsets(), lists.values())?;
        let position = |(index, item): (usize, Option<u32>)| {
            let row = arguments.row(index);
            let first = lists.value_offsets()[row.cell(0).index];
            let is_known = !row.cell(0).is_null() && !row.cell(1).is_null();
            is_known.then(|| item.map_or(0, |item| item as i32 - first + 1))
        };
        let positions: Int32Array = found.iter().enumerate().map(position).collect();
        Ok(match search {
            Search::Presence => Arc::new(BooleanArray::from_unary(&positions, |position| position > 0)),
            Search::Position => Arc::new(positions),
        })
    })
}

/// Changes the indexes of one array's elements into those of the result. It is given a way to compare two elements.
type Rearrange = fn(&mut Vec<u32>, Row, &DynComparator);

/// Builds a function whose result has some of the elements of its first argument. It is NULL if any argument is.
fn rearranged(terms: &[Term], rearrange: Rearrange) -> TermResult {
    let Some(element) = element_type(&terms[0])? else { return Ok(Term::unknown()) };
    let ty = ColumnType::array(element);
    let count = terms.len();
    per_column(terms, ty.clone(), move |arguments| {
        let lists = plain_lists(arguments.array(0))?;
        let compare = make_comparator(lists.values(), lists.values(), Default::default()).map_err(|_| UNREADABLE)?;
        let mut chosen = Vec::new();
        let mut lengths = Vec::new();
        let mut is_valid = Vec::new();
        for row in (0..arguments.rows).map(|index| arguments.row(index)) {
            let has_null = (0..count).any(|argument| row.cell(argument).is_null());
            let mut items = Vec::new();
            if !has_null {
                let list = row.cell(0).index;
                items.extend(lists.value_offsets()[list] as u32..lists.value_offsets()[list + 1] as u32);
                rearrange(&mut items, row, &compare);
            }
            is_valid.push(!has_null);
            lengths.push(items.len());
            chosen.append(&mut items);
        }
        let elements = take(lists.values(), UInt32Array::from(chosen))?;
        nested::list_array(&ty.arrow(), OffsetBuffer::from_lengths(lengths), elements, Some(is_valid.into()))
            .map_err(|_| UNREADABLE)
    })
}

fn order(compare: &DynComparator, a: u32, b: u32) -> Ordering {
    compare(a as usize, b as usize)
}

/// NULL comes first.
pub fn sort(_: &mut Context, terms: Vec<Term>) -> TermResult {
    rearranged(&terms, |items, _, compare| items.sort_by(|a, b| order(compare, *a, *b)))
}

pub fn reverse(_: &mut Context, terms: Vec<Term>) -> TermResult {
    rearranged(&terms, |items, _, _| items.reverse())
}

/// Keeps the first of equal elements, in their order.
pub fn distinct(_: &mut Context, terms: Vec<Term>) -> TermResult {
    rearranged(&terms, |items, _, compare| {
        items.sort_by(|a, b| order(compare, *a, *b));
        items.dedup_by(|later, earlier| order(compare, *later, *earlier).is_eq());
        items.sort_unstable();
    })
}

/// Both ends are inclusive and count from 1. A negative one counts from the last element.
pub fn slice(_: &mut Context, mut terms: Vec<Term>) -> TermResult {
    terms.resize(3, Term::integer(-1));
    rearranged(&[terms[0].clone(), as_bigint(terms[1].clone())?, as_bigint(terms[2].clone())?], |items, row, _| {
        let length = items.len() as i64;
        let place = |end: i64| if end < 0 { length + end + 1 } else { end.max(1) };
        items.truncate(place(row.integer(2)).clamp(0, length) as usize);
        items.drain(..(place(row.integer(1)) - 1).clamp(0, items.len() as i64) as usize);
    })
}

/// Leaves out the elements that are NULL.
pub fn join(context: &mut Context, terms: Vec<Term>) -> TermResult {
    if element_type(&terms[0])?.is_none() {
        return Term::unknown().or_type(&Text);
    }
    let arguments = [cast(terms[0].clone(), &ColumnType::array(Text), context.zone)?, terms[1].clone().expect(&Text)?];
    per_row(&arguments, Text, |row, out| {
        let cell = row.cell(0);
        let items = pipeline_core::special::array_parts(cell.array).0.value(cell.index);
        let parts: Vec<&str> = items.as_string::<i32>().iter().flatten().collect();
        if parts.len().saturating_mul(row.text(1).len()) > super::text::MAX_GROWTH {
            return Err("the text would become over 16 MiB longer");
        }
        out.push_bytes(parts.join(row.text(1)))
    })
}

pub fn split(_: &mut Context, terms: Vec<Term>) -> TermResult {
    per_row(&expect_texts(terms)?, ColumnType::array(Text), |row, out| {
        let Values::Array { elements, .. } = out else { return Err(UNREADABLE) };
        if row.text(1).is_empty() {
            return Err("the separator of a SPLIT is empty");
        }
        row.text(0).split(row.text(1)).try_for_each(|part| elements.push(|out| out.push_bytes(part)))
    })
}

#[derive(Clone, Copy)]
pub enum MapPart {
    Keys,
    Values,
    /// Each is a ROW of `key` and `value`.
    Entries,
}

pub fn map_part(part: MapPart, terms: Vec<Term>) -> TermResult {
    let element = match (terms[0].ty.clone(), part) {
        (None, _) => return Ok(Term::unknown()),
        (Some(ColumnType::Map { key, .. }), MapPart::Keys) => *key,
        (Some(ColumnType::Map { value, .. }), MapPart::Values) => *value,
        (Some(ColumnType::Map { key, value }), MapPart::Entries) => {
            ColumnType::Row(vec![RowField::new("key", *key), RowField::new("value", *value)])
        }
        _ => return Err(terms[0].wrong_type("a map")),
    };
    per_column(&terms, ColumnType::array(element.clone()), move |arguments| map_elements(arguments, part, &element))
}

fn map_elements(arguments: &Arguments, part: MapPart, element: &ColumnType) -> Result<ArrayRef, Cause> {
    let maps = arguments.array(0).as_map();
    let elements = match part {
        MapPart::Keys => maps.keys().clone(),
        MapPart::Values => maps.values().clone(),
        MapPart::Entries => {
            nested::struct_array(&element.arrow(), maps.entries().columns().to_vec(), None).map_err(|_| UNREADABLE)?
        }
    };
    let ty = ColumnType::array(element.clone()).arrow();
    nested::list_array(&ty, maps.offsets().clone(), elements, maps.nulls().cloned()).map_err(|_| UNREADABLE)
}
