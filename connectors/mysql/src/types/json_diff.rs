//! Applies the differences that MySQL logs in place of a JSON document, with `binlog_row_value_options = PARTIAL_JSON`.
//!
//! Documents are handled as the text that a query gives. Throughout this file, `None` means that a difference is damaged
//! or does not fit its document.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::bytes::ByteReader;
use super::json;

const REPLACE: u8 = 0;
const INSERT: u8 = 1;
const REMOVE: u8 = 2;
/// The server allows a depth of 100.
const MAX_STEPS: usize = 128;

/// One step of a path.
#[derive(Debug, PartialEq)]
enum Step {
    Member(String),
    Element(usize),
    ElementFromEnd(usize),
}

#[derive(Clone, Copy)]
enum Edit<'a> {
    Replace(&'a str),
    Insert(&'a str),
    Remove,
}

/// The binary document `old` after `differences`, in a form that [`json::write`] reads.
pub fn apply(old: &[u8], differences: &[u8]) -> Option<Vec<u8>> {
    let mut document = to_text(old)?;
    let mut reader = ByteReader::new(differences);
    while !reader.is_empty() {
        let operation = reader.byte()?;
        let path = parse_path(std::str::from_utf8(reader.packed_bytes()?).ok()?)?;
        let value = if operation == REMOVE { String::new() } else { to_text(reader.packed_bytes()?)? };
        let edit = match operation {
            REPLACE => Edit::Replace(&value),
            INSERT => Edit::Insert(&value),
            REMOVE => Edit::Remove,
            _ => return None,
        };
        document = edited(&document, &path, edit)?;
    }
    Some([&[json::TEXT], document.as_bytes()].concat())
}

fn to_text(document: &[u8]) -> Option<String> {
    let mut text = Vec::new();
    json::write(document, &mut text)?;
    String::from_utf8(text).ok()
}

/// Reads a path such as `$.a."b c"[2][last-1]`.
fn parse_path(path: &str) -> Option<Vec<Step>> {
    let mut rest = path.strip_prefix('$')?;
    let mut steps = Vec::new();
    while !rest.is_empty() && steps.len() < MAX_STEPS {
        let (step, after) = match rest.strip_prefix('.') {
            Some(member) => parse_member(member)?,
            None => parse_element(rest.strip_prefix('[')?)?,
        };
        steps.push(step);
        rest = after;
    }
    rest.is_empty().then_some(steps)
}

fn parse_member(text: &str) -> Option<(Step, &str)> {
    if text.starts_with('"') {
        let mut strings = serde_json::Deserializer::from_str(text).into_iter::<String>();
        let name = strings.next()?.ok()?;
        return Some((Step::Member(name), &text[strings.byte_offset()..]));
    }
    let (name, rest) = text.split_at(text.find(['.', '[']).unwrap_or(text.len()));
    Some((Step::Member(name.to_owned()), rest))
}

fn parse_element(text: &str) -> Option<(Step, &str)> {
    let (index, rest) = text.split_once(']')?;
    let step = match index.strip_prefix("last") {
        Some("") => Step::ElementFromEnd(0),
        Some(distance) => Step::ElementFromEnd(distance.strip_prefix('-')?.parse().ok()?),
        None => Step::Element(index.parse().ok()?),
    };
    Some((step, rest))
}

fn edited(document: &str, path: &[Step], edit: Edit) -> Option<String> {
    let Some((step, rest)) = path.split_first() else {
        return if let Edit::Replace(value) = edit { Some(value.to_owned()) } else { None };
    };
    match step {
        Step::Member(name) => edited_object(document, name, rest, edit),
        _ if document.starts_with('[') => edited_array(document, step, rest, edit),
        // A path takes any other value for an array that holds only that value.
        Step::Element(0) | Step::ElementFromEnd(0) => edited(document, rest, edit),
        _ => None,
    }
}

fn edited_object(object: &str, name: &str, rest: &[Step], edit: Edit) -> Option<String> {
    let parsed: BTreeMap<String, &RawValue> = serde_json::from_str(object).ok()?;
    // The server orders members by the length of their names first.
    let mut members: BTreeMap<(usize, &str), &str> =
        parsed.iter().map(|(name, value)| ((name.len(), name.as_str()), value.get())).collect();

    let key = (name.len(), name);
    let old = members.remove(&key);
    let new = match (rest, edit) {
        ([], Edit::Remove) => None,
        ([], Edit::Insert(value)) => Some(value.to_owned()),
        _ => Some(edited(old?, rest, edit)?),
    };
    members.extend(new.as_deref().map(|value| (key, value)));

    let texts: Vec<String> =
        members.iter().map(|((_, name), value)| format!("{}: {value}", serde_json::Value::from(*name))).collect();
    Some(format!("{{{}}}", texts.join(", ")))
}

fn edited_array(array: &str, step: &Step, rest: &[Step], edit: Edit) -> Option<String> {
    let parsed: Vec<&RawValue> = serde_json::from_str(array).ok()?;
    let mut elements: Vec<&str> = parsed.iter().map(|element| element.get()).collect();
    let index = match *step {
        Step::Element(index) => index,
        Step::ElementFromEnd(distance) => elements.len().saturating_sub(distance.saturating_add(1)),
        Step::Member(_) => return None,
    };

    let new;
    match (rest, edit) {
        ([], Edit::Insert(value)) => elements.insert(index.min(elements.len()), value),
        ([], Edit::Remove) if index < elements.len() => drop(elements.remove(index)),
        _ => {
            new = edited(elements.get(index)?, rest, edit)?;
            elements[index] = &new;
        }
    }
    Some(format!("[{}]", elements.join(", ")))
}
