//! JSON in text, and subscripts. Values are cut out of the text as they stand, so no number loses a digit.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use arrow_array::{Array, UInt32Array};
use datafusion_common::ScalarValue;
use pipeline_core::ColumnType::{self, Text};
use pipeline_core::{Values, special};
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{texts, whole};
use crate::bind::Binder;
use crate::cast::cast;
use crate::kernel::{Cause, NULL, Parsed, per_column, per_row};
use crate::term::{Bound, Term};
use crate::{SqlError, Zone};

enum Step {
    Member(String),
    /// From 0.
    Element(usize),
}

fn member<'a>(json: &'a str, name: &str) -> Option<&'a str> {
    serde_json::from_str::<BTreeMap<String, &RawValue>>(json).ok()?.remove(name).map(RawValue::get)
}

fn element(json: &str, index: usize) -> Option<&str> {
    serde_json::from_str::<Vec<&RawValue>>(json).ok()?.get(index).copied().map(RawValue::get)
}

/// `$.name`, `$."a name"`, `$['a name']` and `$[0]`, one after another.
fn parse_path(path: &str) -> Option<Vec<Step>> {
    let mut rest = path.trim().trim_start_matches("lax ").strip_prefix('$')?;
    let mut steps = Vec::new();
    while !rest.is_empty() {
        let quoted = [(".\"", "\""), ("['", "']"), ("[\"", "\"]")]
            .iter()
            .find_map(|(open, close)| rest.strip_prefix(open)?.split_once(close));
        let step;
        (step, rest) = match (quoted, rest.strip_prefix('[')) {
            (Some((name, after)), _) => (Step::Member(name.to_owned()), after),
            (None, Some(inner)) => {
                inner.split_once(']').and_then(|(index, after)| Some((Step::Element(index.parse().ok()?), after)))?
            }
            (None, None) => {
                let inner = rest.strip_prefix('.')?;
                let (name, after) = inner.split_at(inner.find(['.', '[']).unwrap_or(inner.len()));
                (!matches!(name, "" | "*")).then(|| (Step::Member(name.to_owned()), after))?
            }
        };
        steps.push(step);
    }
    Some(steps)
}

/// A string without its quotes, and anything else but `null` as it is written.
fn push_plain(json: &str, out: &mut Values) -> Result<(), Cause> {
    match json {
        "null" => Err(NULL),
        _ if json.starts_with('"') => {
            out.push_bytes(serde_json::from_str::<String>(json).map_err(|_| "a JSON string is not valid text")?)
        }
        _ => out.push_bytes(json),
    }
}

/// As in standard SQL, it is NULL where the text is not JSON, or the path leads to nothing, an object or an array.
pub fn json_value(_: &mut Binder, terms: Vec<Term>) -> Bound {
    let terms = texts(terms)?;
    let path = Parsed::new(
        &terms,
        1,
        |path| parse_path(path).ok_or("this is not a JSON path"),
        "write one such as '$.items[0].sku'",
    )?;
    per_row(&terms, Text, move |row, out| {
        path.with(row, |steps| {
            let root = if steps.is_empty() {
                serde_json::from_str(row.text(0)).map(RawValue::get).map_err(|_| NULL)?
            } else {
                row.text(0)
            };
            let found = steps.iter().try_fold(root, |json, step| match step {
                Step::Member(name) => member(json, name),
                Step::Element(index) => element(json, *index),
            });
            push_plain(found.filter(|json| !json.starts_with(['{', '['])).ok_or(NULL)?, out)
        })
    })
}

fn variant(mut term: Term) -> Term {
    term.is_variant = true;
    term
}

pub fn as_text(mut term: Term) -> Term {
    term.is_variant = false;
    term
}

pub fn scalar_text(variant: Term) -> Bound {
    per_row(&[variant], Text, |row, out| push_plain(row.text(0), out))
}

pub fn parse_json(terms: Vec<Term>, is_lenient: bool) -> Bound {
    let allows_duplicates = match terms.get(1).map(Term::constant) {
        None => false,
        Some(Some(ScalarValue::Boolean(Some(allows)))) => *allows,
        Some(_) => return Err(SqlError::new("the last argument must be a constant:", "write TRUE or FALSE there")),
    };
    let parse = per_row(&[terms[0].clone().expect(&Text)?], Text, move |row, out| {
        let mut reader = serde_json::Deserializer::from_str(row.text(0));
        match (Check { allows_duplicates }).deserialize(&mut reader).and_then(|()| reader.end()) {
            Ok(()) => out.push_bytes(row.text(0).trim()),
            Err(_) if is_lenient => Err(NULL),
            Err(_) => Err("the text is not JSON, or has a key twice"),
        }
    });
    parse.map(variant)
}

/// Elements count from 1, and a miss is NULL.
pub fn subscript(term: Term, index: Term, zone: Zone) -> Bound {
    match term.ty.clone() {
        None => Ok(term),
        Some(Text) if term.is_variant && index.is(|ty| *ty == Text) => {
            per_row(&[term, cast(index, &Text, zone)?], Text, |row, out| {
                out.push_bytes(member(row.text(0), row.text(1)).ok_or(NULL)?)
            })
            .map(variant)
        }
        Some(Text) if term.is_variant => per_row(&[term, whole(index)?], Text, |row, out| {
            let index = usize::try_from(row.integer(1).saturating_sub(1)).map_err(|_| NULL)?;
            out.push_bytes(element(row.text(0), index).ok_or(NULL)?)
        })
        .map(variant),
        Some(ColumnType::Array(element)) => per_column(&[term, whole(index)?], *element, |arguments| {
            let (lists, spellings) = special::array_parts(arguments.array(0));
            let place = |row| {
                let row = arguments.row(row);
                let ((_, list), (indexes, index)) = (row.cell(0), row.cell(1));
                if spellings.is_valid(list) {
                    return Err("the array has several dimensions, or does not start at 1");
                }
                let is_hit = lists.is_valid(list)
                    && indexes.is_valid(index)
                    && (1..=lists.value_length(list).into()).contains(&row.integer(1));
                Ok(is_hit.then(|| lists.value_offsets()[list] as u32 + row.integer(1) as u32 - 1))
            };
            let places: UInt32Array = (0..arguments.rows).map(place).collect::<Result<_, _>>()?;
            arrow_select::take::take(lists.values(), &places, None).map_err(|_| "the element cannot be read")
        }),
        Some(ty) => {
            Err(SqlError::new(format!("{ty} has no elements:"), "use a subscript on an array, or on PARSE_JSON(text)"))
        }
    }
}

/// Reads JSON for nothing but its faults.
#[derive(Clone, Copy)]
struct Check {
    allows_duplicates: bool,
}

impl<'de> DeserializeSeed<'de> for Check {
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

impl<'de> Visitor<'de> for Check {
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
