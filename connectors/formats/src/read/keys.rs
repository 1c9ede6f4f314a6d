//! Reads a record's key.

use std::collections::BTreeMap;

use pipeline_api::{ColumnType, TableSchema};
use serde_json::value::RawValue;

use super::fields::{Cells, RecordError};
use super::value;

/// The JSON of a number as Java's serializers write it. Returns `None` for any other type.
pub fn binary_number(key: &[u8], ty: &ColumnType) -> Option<Result<String, RecordError>> {
    let number = match key {
        _ if !ty.is_integer() => return None,
        _ if let Ok(bytes) = key.try_into() => i16::from_be_bytes(bytes).into(),
        _ if let Ok(bytes) = key.try_into() => i32::from_be_bytes(bytes).into(),
        _ if let Ok(bytes) = key.try_into() => i64::from_be_bytes(bytes),
        _ => return Some(Err(RecordError::new("the record's key is not a number of 2, 4 or 8 bytes"))),
    };
    Some(Ok(number.to_string()))
}

/// The JSON of a key that is one value. A string may be written with or without its quotes.
pub fn bare_value(text: &str) -> String {
    let is_quoted = text.starts_with('"') && serde_json::from_str::<String>(text).is_ok();
    if is_quoted { text.to_owned() } else { serde_json::json!(text).to_string() }
}

/// Whether `key` is the value of the only one of `columns`, or else a JSON object of exactly those columns.
///
/// Shards split a topic by its partitions, and so rely on the key to say which rows belong together.
pub fn is_key_of_row(key: &[u8], columns: &[usize], schema: &TableSchema, cells: &Cells) -> bool {
    if let [column] = columns
        && is_same_value(cells[*column], key)
    {
        return true;
    }

    let Ok(fields) = serde_json::from_slice::<BTreeMap<String, &RawValue>>(key) else { return false };
    let is_in_key = |&column: &usize| {
        let field = fields.get(&schema.columns[column].name);
        field.is_some_and(|field| is_same_value(cells[column], field.get().as_bytes()))
    };
    fields.len() == columns.len() && columns.iter().all(is_in_key)
}

/// A key may hold a string with or without its quotes.
fn is_same_value(cell: Option<&str>, text: &[u8]) -> bool {
    let Some(json) = cell else { return false };
    json.as_bytes() == text || value::unquote(json).is_ok_and(|unquoted| unquoted.as_bytes() == text)
}
