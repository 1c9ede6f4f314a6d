use std::sync::Arc;

use datafusion_expr::ScalarUDF;
use pipeline_api::ColumnType::{Boolean, Int32, Text};
use pipeline_api::Warning;
use regex::{NoExpand, Regex};

use super::{texts, whole};
use crate::bind::Binder;
use crate::cast::cast;
use crate::kernel::{Parsed, per_row};
use crate::term::{Bound, Term};
use crate::{Mistake, operators};

pub fn of_texts(function: Arc<ScalarUDF>, terms: Vec<Term>) -> Bound {
    Term::call(function, &texts(terms)?, Text)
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
        let (text, start) = (row.text(0), row.integer(1));
        let length = usize::try_from(row.integer(2)).map_err(|_| "the length of a SUBSTR is negative")?;
        let (mut characters, skipped) = (text.char_indices(), start.unsigned_abs().saturating_sub(1) as usize);
        let first = if start < 0 { characters.nth_back(skipped) } else { characters.nth(skipped) };
        let rest = first.map_or("", |(at, _)| &text[at..]);
        let end = if length >= rest.len() { None } else { rest.char_indices().nth(length) };
        out.push_bytes(end.map_or(rest, |(at, _)| &rest[..at]))
    })
}

fn regex(terms: &[Term]) -> Result<Parsed<Regex>, Mistake> {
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
        regex.with(row, |regex| out.push_bytes(regex.replace_all(row.text(0), NoExpand(row.text(2))).as_bytes()))
    })
}
