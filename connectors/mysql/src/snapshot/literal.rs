//! Writes keys as SQL literals, so that comparing them agrees with the order of their index.

use pipeline_api::ColumnType;
use pipeline_cdc::Key;

use crate::catalog::{Attribute, Table};
use crate::client::sql;
use crate::ddl::labels;
use crate::types::SqlType;

/// One literal for each column of the key.
pub fn key_literals(table: &Table, key: &Key) -> Vec<String> {
    table.key_attributes().zip(key).map(|(attribute, value)| literal(attribute, value)).collect()
}

/// The literal for one column's value, which is given as the text that a [`Key`] has.
fn literal(attribute: &Attribute, value: &str) -> String {
    let type_name = SqlType::parse(&attribute.sql_type).name;
    match (&attribute.decoded, type_name, &attribute.collation) {
        // These two sort by their numbers, but compare with a string as strings.
        (_, "enum", _) => enum_number(&attribute.sql_type, value).to_string(),
        (_, "set", _) => set_bits(&attribute.sql_type, value).to_string(),

        (ColumnType::Boolean, ..) => u8::from(value == "true").to_string(),
        (_, "bit", _) => u64::from_str_radix(hex_digits(value), 16).unwrap_or(0).to_string(),
        (ColumnType::Bytes, ..) => format!("_binary X'{}'", hex_digits(value)),
        (_, "uuid" | "inet4" | "inet6", _) => {
            format!("CAST({} AS {type_name})", sql::literal(value))
        }
        (ColumnType::Text, _, Some(collation)) => {
            let charset = sql::identifier(&collation.charset);
            format!("CONVERT({} USING {charset}) COLLATE {}", sql::literal(value), sql::identifier(&collation.name))
        }
        (ColumnType::Float32, ..) => format!("{:e}", value.parse::<f32>().map_or(0.0, f64::from)),
        (ColumnType::Float64, ..) => format!("{:e}", value.parse::<f64>().unwrap_or(0.0)),
        (ColumnType::Time, ..) => format!("CAST({} AS TIME(6))", sql::literal(value)),
        // As strings these sort right too, and a zero date can be written in no other way.
        (ColumnType::Date | ColumnType::Timestamp | ColumnType::TimestampTz, ..) => {
            sql::literal(value.trim_end_matches('Z'))
        }
        _ if is_plain_number(value) => value.to_owned(),
        _ => sql::literal(value),
    }
}

/// An ENUM's labels are numbered from 1, and 0 stands for an invalid value.
fn enum_number(sql_type: &str, value: &str) -> usize {
    labels(sql_type).iter().position(|label| label == value).map_or(0, |index| index + 1)
}

/// A SET has one bit for each of its labels. `value` lists the chosen ones in quotes.
fn set_bits(sql_type: &str, value: &str) -> u64 {
    let chosen = labels(value);
    let mut bits = 0;
    for (bit, label) in labels(sql_type).iter().take(64).enumerate() {
        if chosen.contains(label) {
            bits |= 1 << bit;
        }
    }
    bits
}

/// The digits of a value such as `\xcafe`. Any other text gives none, so that nothing else gets into the SQL.
fn hex_digits(value: &str) -> &str {
    match value.strip_prefix("\\x") {
        Some(digits) if digits.bytes().all(|digit| digit.is_ascii_hexdigit()) => digits,
        _ => "",
    }
}

fn is_plain_number(value: &str) -> bool {
    value.bytes().all(|byte| byte.is_ascii_digit() || matches!(byte, b'-' | b'.'))
}
