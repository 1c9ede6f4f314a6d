//! Checks that a record's key is made of the columns that `key.fields` names.
//!
//! Shards split a topic by its partitions, and so rely on the key to say which rows belong together.

use std::collections::BTreeMap;

use pipeline_api::TableSchema;
use serde_json::value::RawValue;

use super::fields::Cells;
use super::value;

/// Whether `key` is the value of the only one of `columns`, or else a JSON object of exactly those columns.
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
