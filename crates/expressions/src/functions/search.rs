//! Functions that find a part of a text.

use std::sync::Arc;

use datafusion_expr::ScalarUDF;
use datafusion_functions::unicode;
use pipeline_core::ColumnType::{Boolean, Int32, Text};

use super::arguments::{as_bigint, constant_integer, expect_texts};
use super::context::Context;
use super::text::{regex_argument, substring};
use crate::error::SqlError;
use crate::eval::failure::NULL;
use crate::eval::kernel::per_row;
use crate::eval::term::{Term, TermResult};

/// The place of the second text in the first, counted from 1. It is 0 if there is none.
pub fn instr(_: &mut Context, terms: Vec<Term>) -> TermResult {
    let texts: Vec<Term> = expect_texts(terms)?.into_iter().map(Term::compared).collect();
    Term::call(unicode::strpos(), &texts, Int32)
}

/// Does as [`instr`] with the texts the other way round, and may start at a later character.
pub fn locate(context: &mut Context, terms: Vec<Term>) -> TermResult {
    let Some(start) = terms.get(2) else { return instr(context, vec![terms[1].clone(), terms[0].clone()]) };
    let arguments =
        [terms[0].clone().expect(&Text)?, terms[1].clone().expect(&Text)?.compared(), as_bigint(start.clone())?];
    per_row(&arguments, Int32, |row, out| {
        let start = row.integer(2).max(1);
        let rest = substring(row.text(1), start, usize::MAX);
        out.push_integer(rest.find(row.text(0)).map_or(0, |offset| start + rest[..offset].chars().count() as i64))
    })
}

/// Builds STARTSWITH or ENDSWITH.
pub fn has_at_end(function: Arc<ScalarUDF>, terms: Vec<Term>) -> TermResult {
    let texts: Vec<Term> = expect_texts(terms)?.into_iter().map(Term::compared).collect();
    Term::call(function, &texts, Boolean)
}

/// As in Flink, the parts count from 0, and an empty text has none.
pub fn split_index(_: &mut Context, terms: Vec<Term>) -> TermResult {
    let arguments = [terms[0].clone().expect(&Text)?, terms[1].clone().expect(&Text)?, as_bigint(terms[2].clone())?];
    per_row(&arguments, Text, |row, out| {
        if row.text(1).is_empty() {
            return Err("the separator of a SPLIT_INDEX is empty");
        }
        let index = usize::try_from(row.integer(2)).map_err(|_| NULL)?;
        let part = row.text(0).split(row.text(1)).nth(index).filter(|_| !row.text(0).is_empty());
        out.push_bytes(part.ok_or(NULL)?)
    })
}

/// Group 0 is the whole first match. The result is NULL if there is none, or if the group has no part in it.
pub fn regexp_extract(_: &mut Context, mut terms: Vec<Term>) -> TermResult {
    let group = terms.drain(2..).next().map_or(Ok(0), constant_integer)?;
    let group = usize::try_from(group).unwrap_or(usize::MAX);
    let terms = expect_texts(terms)?;
    let regex = regex_argument(&terms)?;
    if regex.constant().is_some_and(|regex| group >= regex.captures_len()) {
        return Err(SqlError::new(
            "the pattern has no such group:",
            "count its brackets from 1, or write 0 for all of it",
        ));
    }
    per_row(&terms, Text, move |row, out| {
        let found =
            regex.with(row, |regex| regex.captures(row.text(0)).and_then(|groups| groups.get(group)).ok_or(NULL))?;
        out.push_bytes(found.as_str())
    })
}
