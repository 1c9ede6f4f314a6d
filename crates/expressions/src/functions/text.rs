use std::ops::Range;
use std::sync::Arc;

use datafusion_expr::ScalarUDF;
use pipeline_core::ColumnType::{Boolean, Int32, Text};
use pipeline_core::Values;
use pipeline_options::Warning;
use regex::Regex;

use super::{texts, whole};
use crate::bind::Binder;
use crate::cast::cast;
use crate::kernel::{Cause, Parsed, Row, per_row};
use crate::term::{Bound, Term};
use crate::{SqlError, operators};

const MOST_GROWTH: usize = 16 << 20;

fn of_texts(function: Arc<ScalarUDF>, terms: Vec<Term>) -> Bound {
    Term::call(function, &texts(terms)?, Text)
}

/// LOWER and UPPER, which leave padding as it is.
pub fn change_case(function: Arc<ScalarUDF>, terms: Vec<Term>) -> Bound {
    let padding = terms[0].comparison.clone().filter(|_| terms[0].is_padded());
    let mut term = of_texts(function, terms)?;
    term.comparison = padding;
    Ok(term)
}

pub fn without_padding(term: Term) -> Bound {
    of_texts(datafusion_functions::string::rtrim(), vec![term, Term::text(" ")])
}

pub fn length(_: &mut Binder, terms: Vec<Term>) -> Bound {
    Term::call(datafusion_functions::unicode::character_length(), &texts(terms)?, Int32)
}

pub fn trim(function: Arc<ScalarUDF>, mut terms: Vec<Term>) -> Bound {
    terms.resize(2, Term::text(" \t\n\r\x0b\x0c"));
    of_texts(function, terms)
}

pub fn concat(binder: &mut Binder, terms: Vec<Term>) -> Bound {
    if terms.iter().any(|term| term.reads_nulls) {
        let message = "a NULL part makes this NULL, where Flink CDC writes the word null";
        binder.warn(Warning::FlinkNull, message, "wrap the part in COALESCE(part, '')");
    }
    let zone = binder.scope.zone;
    let first = cast(terms[0].clone(), &Text, zone);
    terms.into_iter().skip(1).try_fold(first?, |joined, next| operators::concatenate(joined, next, zone))
}

/// 0 acts as 1, and a negative start counts from the end.
pub fn substr(_: &mut Binder, mut terms: Vec<Term>) -> Bound {
    terms.resize(3, Term::integer(i64::MAX));
    let arguments = [terms[0].clone().expect(&Text)?, whole(terms[1].clone())?, whole(terms[2].clone())?];
    per_row(&arguments, Text, |row, out| {
        let text = row.text(0);
        let start = row.integer(1);
        let length = usize::try_from(row.integer(2)).map_err(|_| "the length of a SUBSTR is negative")?;
        let mut characters = text.char_indices();
        let skipped = start.unsigned_abs().saturating_sub(1) as usize;
        let first = if start < 0 { characters.nth_back(skipped) } else { characters.nth(skipped) };
        let rest = first.map_or("", |(at, _)| &text[at..]);
        let end = if length >= rest.len() { None } else { rest.char_indices().nth(length) };
        out.push_bytes(end.map_or(rest, |(at, _)| &rest[..at]))
    })
}

fn regex(terms: &[Term]) -> Result<Parsed<Regex>, SqlError> {
    let fix = "correct it; look-around and back-references are not supported";
    Parsed::new(terms, 1, |text| Regex::new(text).map_err(|_| "this is not a regular expression"), fix)
}

pub fn regexp(_: &mut Binder, terms: Vec<Term>) -> Bound {
    let terms = texts(terms)?;
    let regex = regex(&terms)?;
    per_row(&terms, Boolean, move |row, out| regex.with(row, |regex| out.push_boolean(regex.is_match(row.text(0)))))
}

pub fn regexp_replace(_: &mut Binder, terms: Vec<Term>) -> Bound {
    let terms = texts(terms)?;
    let regex = regex(&terms)?;
    per_row(&terms, Text, move |row, out| {
        regex.with(row, |regex| replace_matches(row, regex.find_iter(row.text(0)).map(|found| found.range()), out))
    })
}

pub fn replace(_: &mut Binder, terms: Vec<Term>) -> Bound {
    per_row(&texts(terms)?, Text, |row, out| {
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
    let most = if row.is_alone() { text.len() + MOST_GROWTH } else { 2 * MOST_GROWTH };
    let mut copied = 0;
    for found in matches {
        buffer.extend_from_slice(&text[copied..found.start]);
        if buffer.len() + replacement.len() > most {
            return Err("the replacements make the text over 16 MiB longer");
        }
        buffer.extend_from_slice(replacement);
        copied = found.end;
    }
    buffer.extend_from_slice(&text[copied..]);
    Ok(())
}
