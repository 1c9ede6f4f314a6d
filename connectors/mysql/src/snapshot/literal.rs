//! Keys in SQL, so that comparing them agrees with the order of their index.

use pipeline_api::ColumnType;
use pipeline_cdc::{Key, KeyRange};

use crate::catalog::table::{Attribute, Table};
use crate::client::session::{identifier, string};
use crate::ddl::tokens::{Token, tokenize};

/// The labels of an ENUM or a SET.
pub fn labels(sql_type: &str) -> Vec<String> {
    tokenize(sql_type)
        .into_iter()
        .filter_map(|token| if let Token::Quoted(label) = token { Some(label) } else { None })
        .collect()
}

/// A key column's value, from its text.
fn literal(attribute: &Attribute, value: &str) -> String {
    let kind = attribute.sql_type.split(['(', ' ']).next().unwrap_or_default();
    let digits = || {
        value
            .strip_prefix("\\x")
            .filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
            .unwrap_or_default()
    };
    match (&attribute.decoded, kind, &attribute.collation) {
        // These sort by their numbers, but compare with a string as strings.
        (_, "enum", _) => {
            labels(&attribute.sql_type).iter().position(|label| label == value).map_or(0, |index| index + 1).to_string()
        }
        (_, "set", _) => {
            let chosen = labels(value);
            let all = labels(&attribute.sql_type);
            all.iter()
                .take(64)
                .enumerate()
                .map(|(bit, label)| u64::from(chosen.contains(label)) << bit)
                .sum::<u64>()
                .to_string()
        }
        (ColumnType::Boolean, ..) => u8::from(value == "true").to_string(),
        (_, "bit", _) => u64::from_str_radix(digits(), 16).unwrap_or(0).to_string(),
        (ColumnType::Bytes, ..) => format!("_binary X'{}'", digits()),
        (_, "uuid" | "inet4" | "inet6", _) => format!("CAST({} AS {kind})", string(value)),
        (ColumnType::Text, _, Some((charset, collation))) => {
            format!("CONVERT({} USING {}) COLLATE {}", string(value), identifier(charset), identifier(collation))
        }
        (ColumnType::Float32, ..) => format!("{:e}", value.parse::<f32>().map_or(0.0, f64::from)),
        (ColumnType::Float64, ..) => format!("{:e}", value.parse::<f64>().unwrap_or(0.0)),
        (ColumnType::Time, ..) => format!("CAST({} AS TIME(6))", string(value)),
        // As strings these sort right too, and a zero date has no other spelling.
        (ColumnType::Date | ColumnType::Timestamp | ColumnType::TimestampTz, ..) => string(value.trim_end_matches('Z')),
        _ if value.bytes().all(|byte| byte.is_ascii_digit() || b"-.".contains(&byte)) => value.to_owned(),
        _ => string(value),
    }
}

pub fn literals(table: &Table, key: &Key) -> Vec<String> {
    table.schema.key.iter().zip(key).map(|(&index, value)| literal(&table.attributes[index], value)).collect()
}

pub fn key_columns(table: &Table) -> Vec<String> {
    table.schema.key_columns().map(|column| identifier(&column.name)).collect()
}

/// `left OPERATOR right` for keys, spelt out, because the optimizer finds no range in a comparison of rows.
pub fn compare(left: &[String], operator: &str, right: &[String]) -> String {
    match (left, right) {
        ([first, left @ ..], [other, right @ ..]) if !left.is_empty() => {
            format!("({first} {} {other} OR {first} = {other} AND {})", &operator[..1], compare(left, operator, right))
        }
        _ => format!("({} {operator} {})", left.concat(), right.concat()),
    }
}

/// The range as a condition. `upper` is `<` or `<=`.
pub fn within(table: &Table, range: &KeyRange, upper: &str) -> String {
    let bound = |operator, key: &Option<Key>| {
        key.as_ref().map_or("TRUE".to_owned(), |key| compare(&key_columns(table), operator, &literals(table, key)))
    };
    format!("{} AND {}", bound(">", &range.after), bound(upper, &range.through))
}
