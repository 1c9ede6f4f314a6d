//! Functions of text.

use std::ops::Range;
use std::sync::Arc;

use datafusion_expr::ScalarUDF;
use pipeline_core::ColumnType::{self, Boolean, Int32, Text};
use pipeline_core::Values;
use pipeline_options::Warning;
use regex::Regex;

use super::arguments::{as_bigint, expect_texts};
use super::context::Context;
use crate::error::{Cause, SqlError};
use crate::eval::cast::cast;
use crate::eval::kernel::{ParsedArgument, Row, per_row};
use crate::eval::operators;
use crate::eval::term::{Term, TermResult};

/// How many bytes one call may add to a value.
pub const MAX_GROWTH: usize = 16 << 20;

#[derive(Clone, Copy)]
pub enum Side {
    Left,
    Right,
}

fn call_on_texts(function: Arc<ScalarUDF>, terms: Vec<Term>) -> TermResult {
    Term::call(function, &expect_texts(terms)?, Text)
}

/// Builds LOWER or UPPER. Padded text stays padded.
pub fn change_case(function: Arc<ScalarUDF>, terms: Vec<Term>) -> TermResult {
    let padding = if terms[0].is_padded() { terms[0].comparison.clone() } else { None };
    let mut term = call_on_texts(function, terms)?;
    term.comparison = padding;
    Ok(term)
}

pub fn length(_: &mut Context, terms: Vec<Term>) -> TermResult {
    Term::call(datafusion_functions::unicode::character_length(), &expect_texts(terms)?, Int32)
}

/// Builds LTRIM, RTRIM or BTRIM. Without a second argument they remove white space.
pub fn trim(function: Arc<ScalarUDF>, mut terms: Vec<Term>) -> TermResult {
    terms.resize(2, Term::text(" \t\n\r\x0b\x0c"));
    call_on_texts(function, terms)
}

pub fn concat(context: &mut Context, terms: Vec<Term>) -> TermResult {
    if terms.len() > 1 && terms.iter().all(|term| term.is(|ty| matches!(ty, ColumnType::Array(_)))) {
        return Err(SqlError::new("this joins text, and not arrays:", "CAST each AS STRING to join their texts"));
    }
    if terms.iter().any(|term| term.reads_nulls) {
        let message = "a NULL part makes this NULL, where Flink CDC writes the word null";
        context.warn(Warning::FlinkNull, message, "wrap the part in COALESCE(part, '')");
    }
    let mut joined = cast(terms[0].clone(), &Text, context.zone)?;
    for next in terms.into_iter().skip(1) {
        joined = operators::concatenate(joined, next, context.zone)?;
    }
    Ok(joined)
}

/// Joins the parts that are not NULL with the first argument.
pub fn concat_ws(context: &mut Context, terms: Vec<Term>) -> TermResult {
    let texts: Vec<Term> = terms.into_iter().map(|term| cast(term, &Text, context.zone)).collect::<Result<_, _>>()?;
    let mut joined = Term::call(datafusion_functions::string::concat_ws(), &texts, Text)?;
    joined.reads_nulls = texts[0].reads_nulls;
    Ok(joined)
}

/// Builds LEFT or RIGHT. As in Flink, a negative length gives an empty text.
pub fn end(side: Side, terms: Vec<Term>) -> TermResult {
    per_row(&[terms[0].clone().expect(&Text)?, as_bigint(terms[1].clone())?], Text, move |row, out| {
        let text = row.text(0);
        let length = usize::try_from(row.integer(1)).unwrap_or(0);
        let skipped = match side {
            Side::Left => 0,
            Side::Right => text.chars().count().saturating_sub(length),
        };
        out.push_bytes(substring(text, skipped as i64 + 1, length))
    })
}

/// Characters count from 1. A start of 0 acts as 1, and a negative start counts from the end.
pub fn substr(_: &mut Context, mut terms: Vec<Term>) -> TermResult {
    terms.resize(3, Term::integer(i64::MAX));
    let arguments = [terms[0].clone().expect(&Text)?, as_bigint(terms[1].clone())?, as_bigint(terms[2].clone())?];
    per_row(&arguments, Text, |row, out| {
        let length = usize::try_from(row.integer(2)).map_err(|_| "the length of a SUBSTR is negative")?;
        out.push_bytes(substring(row.text(0), row.integer(1), length))
    })
}

pub fn substring(text: &str, start: i64, length: usize) -> &str {
    let mut characters = text.char_indices();
    let skipped = start.unsigned_abs().saturating_sub(1) as usize;
    let first = if start < 0 { characters.nth_back(skipped) } else { characters.nth(skipped) };
    let rest = first.map_or("", |(offset, _)| &text[offset..]);

    // A text has no more characters than bytes, so a short one need not be scanned.
    if length >= rest.len() {
        return rest;
    }
    rest.char_indices().nth(length).map_or(rest, |(offset, _)| &rest[..offset])
}

pub fn regex_argument(terms: &[Term]) -> Result<ParsedArgument<Regex>, SqlError> {
    let fix = "correct it; look-around and back-references are not supported";
    ParsedArgument::new(terms, 1, |text| Regex::new(text).map_err(|_| "this is not a regular expression"), fix)
}

pub fn regexp(_: &mut Context, terms: Vec<Term>) -> TermResult {
    let terms = expect_texts(terms)?;
    let regex = regex_argument(&terms)?;
    per_row(&terms, Boolean, move |row, out| regex.with(row, |regex| out.push_boolean(regex.is_match(row.text(0)))))
}

pub fn regexp_replace(_: &mut Context, terms: Vec<Term>) -> TermResult {
    let terms = expect_texts(terms)?;
    let regex = regex_argument(&terms)?;
    per_row(&terms, Text, move |row, out| {
        regex.with(row, |regex| replace_matches(row, regex.find_iter(row.text(0)).map(|found| found.range()), out))
    })
}

pub fn replace(_: &mut Context, terms: Vec<Term>) -> TermResult {
    per_row(&expect_texts(terms)?, Text, |row, out| {
        let matches = row.text(0).match_indices(row.text(1));
        replace_matches(row, matches.map(|(start, found)| start..start + found.len()), out)
    })
}

/// Writes the first argument with the third in place of each match. Nested calls multiply a text's length, so the result
/// is checked as it grows.
fn replace_matches(row: Row, matches: impl Iterator<Item = Range<usize>>, out: &mut Values) -> Result<(), Cause> {
    let text = row.bytes(0);
    let replacement = row.bytes(2);
    let buffer = out.buffer()?;
    // A batch that grows too much fails, and is then evaluated in smaller parts.
    let max_length = if row.is_alone() { text.len() + MAX_GROWTH } else { 2 * MAX_GROWTH };
    let mut copied = 0;
    for found in matches {
        buffer.extend_from_slice(&text[copied..found.start]);
        if buffer.len() + replacement.len() > max_length {
            return Err("the replacements make the text over 16 MiB longer");
        }
        buffer.extend_from_slice(replacement);
        copied = found.end;
    }
    buffer.extend_from_slice(&text[copied..]);
    Ok(())
}
