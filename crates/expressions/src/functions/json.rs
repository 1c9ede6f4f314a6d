//! JSON in text. Values are cut out of the text as they stand, so no number loses a digit.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use datafusion_common::ScalarValue;
use pipeline_core::ColumnType::{self, Text};
use pipeline_core::Values;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::arguments::as_bigint;
use super::constructors;
use super::context::Context;
use crate::error::{Cause, SqlError};
use crate::eval::cast::{cast, push_json_as_text};
use crate::eval::failure::NULL;
use crate::eval::kernel::{ParsedArgument, per_row};
use crate::eval::term::{Term, TermResult};
use crate::time::Zone;

/// A step of a JSON path.
enum Step {
    Member(String),
    /// The index counts from 0.
    Element(usize),
}

fn member<'a>(json: &'a str, name: &str) -> Option<&'a str> {
    serde_json::from_str::<BTreeMap<String, &RawValue>>(json).ok()?.remove(name).map(RawValue::get)
}

fn element(json: &str, index: usize) -> Option<&str> {
    serde_json::from_str::<Vec<&RawValue>>(json).ok()?.get(index).copied().map(RawValue::get)
}

/// Parses a `$` and any number of steps such as `.name`, `."a name"`, `['a name']` and `[0]`.
fn parse_path(path: &str) -> Option<Vec<Step>> {
    let mut rest = path.trim().trim_start_matches("lax ").strip_prefix('$')?;
    let mut steps = Vec::new();
    while !rest.is_empty() {
        steps.push(take_step(&mut rest)?);
    }
    Some(steps)
}

fn take_step(path: &mut &str) -> Option<Step> {
    for (open, close) in [(".\"", "\""), ("['", "']"), ("[\"", "\"]")] {
        if let Some((name, rest)) = path.strip_prefix(open).and_then(|inner| inner.split_once(close)) {
            *path = rest;
            return Some(Step::Member(name.to_owned()));
        }
    }

    if let Some(inner) = path.strip_prefix('[') {
        let (index, rest) = inner.split_once(']')?;
        *path = rest;
        return index.parse().ok().map(Step::Element);
    }

    let inner = path.strip_prefix('.')?;
    let (name, rest) = inner.split_at(inner.find(['.', '[']).unwrap_or(inner.len()));
    *path = rest;
    if matches!(name, "" | "*") { None } else { Some(Step::Member(name.to_owned())) }
}

/// Returns the JSON text that `path` leads to.
fn value_at<'a>(mut json: &'a str, path: &[Step]) -> Option<&'a str> {
    if path.is_empty() {
        // No step will parse the text, so it is checked here.
        json = serde_json::from_str::<&RawValue>(json).ok()?.get();
    }
    for step in path {
        json = match step {
            Step::Member(name) => member(json, name)?,
            Step::Element(index) => element(json, *index)?,
        };
    }
    Some(json)
}

fn is_scalar(json: &str) -> bool {
    !json.starts_with(['{', '['])
}

/// Accepts JSON, or text that is to be read as JSON.
fn document(term: &Term) -> TermResult {
    if term.ty == Some(ColumnType::Json) { Ok(term.clone()) } else { term.clone().expect(&Text) }
}

fn path_argument(terms: &[Term]) -> Result<ParsedArgument<Vec<Step>>, SqlError> {
    let fix = "write one such as '$.items[0].sku'";
    ParsedArgument::new(terms, 1, |path| parse_path(path).ok_or("this is not a JSON path"), fix)
}

/// As in standard SQL, the result is NULL where the text is not JSON, or the path leads to nothing, an object or an array.
pub fn json_value(_: &mut Context, terms: Vec<Term>) -> TermResult {
    let terms = [document(&terms[0])?, terms[1].clone().expect(&Text)?];
    let path = path_argument(&terms)?;
    per_row(&terms, Text, move |row, out| {
        let found = path.with(row, |path| value_at(row.text(0), path).filter(|json| is_scalar(json)).ok_or(NULL))?;
        push_json_as_text(found, out)
    })
}

/// Gives an object or an array as JSON text. The result is NULL for a scalar, as it is where there is nothing.
pub fn json_query(_: &mut Context, terms: Vec<Term>) -> TermResult {
    let terms = [document(&terms[0])?, terms[1].clone().expect(&Text)?];
    let path = path_argument(&terms)?;
    per_row(&terms, Text, move |row, out| {
        let found = path.with(row, |path| value_at(row.text(0), path).filter(|json| !is_scalar(json)).ok_or(NULL))?;
        out.push_bytes(found)
    })
}

fn into_variant(mut term: Term) -> Term {
    term.is_variant = true;
    term
}

pub fn parse_json(_: &mut Context, terms: Vec<Term>) -> TermResult {
    parse_variant(&terms, "the text is not JSON, or has a key twice")
}

pub fn try_parse_json(_: &mut Context, terms: Vec<Term>) -> TermResult {
    parse_variant(&terms, NULL)
}

/// A row whose text is not valid JSON ends with `on_invalid`.
fn parse_variant(terms: &[Term], on_invalid: Cause) -> TermResult {
    let allows_duplicates = match terms.get(1).map(Term::constant) {
        None => false,
        Some(Some(ScalarValue::Boolean(Some(allows)))) => *allows,
        Some(_) => return Err(SqlError::new("the last argument must be a constant:", "write TRUE or FALSE there")),
    };
    let validator = Validator { allows_duplicates };

    let text = document(&terms[0])?;
    let checked = per_row(&[text], Text, move |row, out| {
        let mut reader = serde_json::Deserializer::from_str(row.text(0));
        validator.deserialize(&mut reader).and_then(|()| reader.end()).map_err(|_| on_invalid)?;
        out.push_bytes(row.text(0).trim())
    })?;
    Ok(into_variant(checked))
}

/// A member of JSON by its name, or an element by its place, which counts from 1. The result has the type of `json`.
pub fn subscript(json: Term, index: Term, zone: Zone) -> TermResult {
    let is_variant = json.is_variant;
    let ty = json.ty.clone().unwrap_or(Text);
    // A JSON column has no `null` at its top, so neither has a part that is taken out of it.
    let push = move |found: Option<&str>, out: &mut Values| {
        out.push_bytes(found.filter(|json| is_variant || *json != "null").ok_or(NULL)?)
    };
    let mut term = if index.is(|ty| *ty == Text) {
        per_row(&[json, cast(index, &Text, zone)?], ty, move |row, out| push(member(row.text(0), row.text(1)), out))?
    } else {
        per_row(&[json, as_bigint(index)?], ty, move |row, out| {
            let index = usize::try_from(row.integer(1).saturating_sub(1)).map_err(|_| NULL)?;
            push(element(row.text(0), index), out)
        })?
    };
    term.is_variant = is_variant;
    Ok(term)
}

/// Takes names and values in turn, and gives a JSON object. A NULL value is written as `null`.
pub fn json_object(_: &mut Context, terms: Vec<Term>) -> TermResult {
    let mut values = terms;
    for value in values.iter_mut().filter(|value| value.is_variant) {
        *value = cast(value.clone(), &ColumnType::Json, Zone::UTC)?;
    }
    cast(constructors::named_struct(values)?, &ColumnType::Json, Zone::UTC)
}

/// Checks JSON without building a value.
#[derive(Clone, Copy)]
struct Validator {
    allows_duplicates: bool,
}

impl<'de> DeserializeSeed<'de> for Validator {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! accept {
    ($($method:ident($($ty:ty)?)),*) => {
        $(fn $method<E: de::Error>(self $(, _: $ty)?) -> Result<(), E> {
            Ok(())
        })*
    };
}

impl<'de> Visitor<'de> for Validator {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        let mut keys = HashSet::new();
        while let Some(key) = members.next_key::<String>()? {
            if !self.allows_duplicates && !keys.insert(key) {
                return Err(de::Error::custom("a key is given twice"));
            }
            members.next_value_seed(self)?;
        }
        Ok(())
    }
}
