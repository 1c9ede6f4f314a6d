//! Functions that make a ROW, an ARRAY or a MAP of their arguments.

use arrow_array::{Array, ArrayRef};
use arrow_buffer::OffsetBuffer;
use pipeline_core::{ColumnType, RowField, nested};

use super::access::UNREADABLE;
use super::context::Context;
use crate::error::{Cause, SqlError};
use crate::eval::kernel::{Arguments, per_column};
use crate::eval::operators::{never_null, with_common_type};
use crate::eval::term::{Term, TermResult};

/// Takes names and values in turn.
pub fn named_struct(terms: Vec<Term>) -> TermResult {
    let mut fields = Vec::new();
    let mut values = Vec::new();
    for (name, value) in named_values(terms)? {
        let value = value.or_type(&ColumnType::Text)?;
        fields.push(RowField { name, ty: value.ty.clone().unwrap_or(ColumnType::Text) });
        values.push(value);
    }
    let count = values.len();
    construct(&values, ColumnType::Row(fields), move |arguments, ty| {
        let arrays = (0..count).map(|argument| arguments.expanded(argument)).collect::<Result<_, _>>()?;
        nested::struct_array(&ty.arrow(), arrays, None).map_err(|_| UNREADABLE)
    })
}

pub fn array(context: &mut Context, terms: Vec<Term>) -> TermResult {
    let Some((element, terms)) = with_common_type(typed_nulls(terms)?, context.zone)? else {
        return Ok(Term::unknown());
    };
    let count = terms.len();
    construct(&terms, ColumnType::array(element), move |arguments, ty| {
        let offsets = OffsetBuffer::from_repeated_length(count, arguments.rows);
        nested::list_array(&ty.arrow(), offsets, row_by_row(arguments, 0..count)?, None).map_err(|_| UNREADABLE)
    })
}

/// Takes keys and values in turn.
pub fn map(context: &mut Context, terms: Vec<Term>) -> TermResult {
    let (keys, values): (Vec<String>, Vec<Term>) = named_values(terms)?.into_iter().unzip();
    let Some((value, values)) = with_common_type(typed_nulls(values)?, context.zone)? else {
        return Ok(Term::unknown());
    };
    let count = values.len();
    let terms: Vec<Term> = keys.iter().map(|key| Term::text(key)).chain(values).collect();
    construct(&terms, ColumnType::map(ColumnType::Text, value), move |arguments, ty| {
        let offsets = OffsetBuffer::from_repeated_length(count, arguments.rows);
        let keys = row_by_row(arguments, 0..count)?;
        let values = row_by_row(arguments, count..2 * count)?;
        nested::map_array(&ty.arrow(), offsets, keys, values, None).map_err(|_| UNREADABLE)
    })
}

/// Values that are all a bare NULL are of type STRING.
fn typed_nulls(terms: Vec<Term>) -> Result<Vec<Term>, SqlError> {
    if terms.iter().any(|term| term.ty.is_some() || term.constant().is_none()) {
        return Ok(terms);
    }
    terms.into_iter().map(|term| term.or_type(&ColumnType::Text)).collect()
}

fn construct(
    terms: &[Term],
    ty: ColumnType,
    compute: impl Fn(&Arguments, &ColumnType) -> Result<ArrayRef, Cause> + Send + Sync + 'static,
) -> TermResult {
    if ty.depth() > ColumnType::MAX_DEPTH {
        return Err(SqlError::new(format!("this has over {} levels:", ColumnType::MAX_DEPTH), "nest it less deeply"));
    }
    per_column(terms, ty.clone(), move |arguments| compute(arguments, &ty)).map(never_null)
}

fn named_values(terms: Vec<Term>) -> Result<Vec<(String, Term)>, SqlError> {
    let mut named = Vec::<(String, Term)>::new();
    for pair in terms.chunks(2) {
        let (Some(name), [_, value]) = (pair[0].constant_text(), pair) else {
            return Err(SqlError::new("names and values must take turns:", "write a name in quotes before each value"));
        };
        if named.iter().any(|(earlier, _)| earlier == name) {
            return Err(SqlError::new("there are two fields named", "rename one with NAMED_STRUCT").about(name));
        }
        named.push((name.to_owned(), value.clone()));
    }
    Ok(named)
}

/// The values of these arguments for the first row, then for the second, and so on.
fn row_by_row(arguments: &Arguments, chosen: std::ops::Range<usize>) -> Result<ArrayRef, Cause> {
    let arrays: Vec<&dyn Array> = chosen.clone().map(|argument| arguments.array(argument).as_ref()).collect();
    let mut places = Vec::new();
    for row in 0..arguments.rows {
        places.extend(chosen.clone().map(|argument| arguments.row(row).cell(argument).index).enumerate());
    }
    arrow_select::interleave::interleave(&arrays, &places).map_err(|_| UNREADABLE)
}
