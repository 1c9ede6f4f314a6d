//! The SQL for ranges of keys. The bounds of a range are row values, so a statement that has them is redacted for the log.

use pipeline_cdc::{Key, KeyRange, Quoting};

use super::literal::key_literals;
use crate::catalog::Table;
use crate::client::{Statement, sql};
use crate::types::DeclaredType;

const QUOTING: Quoting = Quoting { identifier: sql::identifier, literal: sql::literal };

#[derive(Clone, Copy)]
enum Comparison {
    Above,
    Below,
    AtMost,
}

impl Comparison {
    /// The operator for the last column of a key.
    fn operator(self) -> &'static str {
        match self {
            Self::Above => ">",
            Self::Below => "<",
            Self::AtMost => "<=",
        }
    }

    /// The operator by which an earlier column decides alone.
    fn strict_operator(self) -> &'static str {
        match self {
            Self::Above => ">",
            Self::Below | Self::AtMost => "<",
        }
    }
}

/// Selects the range's rows, in key order.
pub fn select_rows(table: &Table, range: &KeyRange) -> Statement {
    select_redacted(table, &condition(table, range, Comparison::AtMost), &order_by_key(table))
}

/// Selects the range's `rows`th row, if that lies below its upper bound.
pub fn select_boundary(table: &Table, range: &KeyRange, rows: u64) -> Statement {
    let order_and_limit = format!("{} LIMIT 1 OFFSET {}", order_by_key(table), rows - 1);
    select_redacted(table, &condition(table, range, Comparison::Below), &order_and_limit)
}

/// Selects any `rows` rows.
pub fn select_sample(table: &Table, rows: usize) -> Statement {
    format!("{} WHERE true LIMIT {rows}", select_columns(table)).into()
}

/// Selects one row, which tells for each of the keys how many of the boundaries are less than it.
pub fn count_boundaries_below(table: &Table, boundaries: &[&Key], keys: &[Key]) -> Statement {
    let boundaries: Vec<Vec<String>> = boundaries.iter().map(|boundary| key_literals(table, boundary)).collect();
    let count = |key: &Key| {
        let key = key_literals(table, key);
        let comparisons: Vec<String> =
            boundaries.iter().map(|boundary| compare(&key, Comparison::Above, boundary)).collect();
        comparisons.join(" + ")
    };
    let shown = format!("SELECT <comparisons of {} keys of {} with the boundaries>", keys.len(), table.schema.id);
    Statement::redacted(format!("SELECT {}", sql::list(keys.iter().map(count))), shown)
}

fn select_redacted(table: &Table, condition: &str, suffix: &str) -> Statement {
    let select = select_columns(table);
    let query = |condition: &str| format!("{select} WHERE {condition} {suffix}");
    Statement::redacted(query(condition), query("<key range>"))
}

/// Selects every row.
pub fn select_columns(table: &Table) -> String {
    let mut expressions = Vec::new();
    for (index, column) in table.schema.columns.iter().enumerate() {
        let name = sql::identifier(&column.name);
        // The log has these types as bytes. They are read as bytes too, so that the same code writes their text.
        expressions.push(match table.declared(index) {
            Some(DeclaredType::Uuid | DeclaredType::Inet6) => format!("CAST({name} AS BINARY(16))"),
            Some(DeclaredType::Inet4) => format!("CAST({name} AS BINARY(4))"),
            Some(DeclaredType::Vector) => format!("CAST({name} AS BINARY)"),
            Some(DeclaredType::Boolean) | None => name,
        });
    }
    format!("SELECT {} FROM {}", sql::list(expressions), sql::table_name(&table.schema.id))
}

fn key_columns(table: &Table) -> Vec<String> {
    table.schema.key_columns().map(|column| sql::identifier(&column.name)).collect()
}

/// This is empty for a table with no key.
fn order_by_key(table: &Table) -> String {
    if table.schema.key.is_empty() {
        return String::new();
    }
    format!("ORDER BY {}", sql::list(key_columns(table)))
}

/// The range as a condition, in which `upper` compares a row with the upper bound.
fn condition(table: &Table, range: &KeyRange, upper: Comparison) -> String {
    let bound = |comparison, key: &Option<Key>| match key {
        Some(key) => compare(&key_columns(table), comparison, &key_literals(table, key)),
        None => "TRUE".to_owned(),
    };
    let mut conditions = vec![bound(Comparison::Above, &range.after), bound(upper, &range.through)];
    conditions.extend(range.part.iter().map(|part| QUOTING.condition(&table.schema, part)));
    conditions.join(" AND ")
}

/// Compares two keys column by column, because the optimizer finds no range in a comparison of rows.
fn compare(left: &[String], comparison: Comparison, right: &[String]) -> String {
    match (left, right) {
        ([left_first, left_rest @ ..], [right_first, right_rest @ ..]) if !left_rest.is_empty() => {
            let operator = comparison.strict_operator();
            let rest = compare(left_rest, comparison, right_rest);
            format!("({left_first} {operator} {right_first} OR {left_first} = {right_first} AND {rest})")
        }
        _ => format!("({} {} {})", left.concat(), comparison.operator(), right.concat()),
    }
}
