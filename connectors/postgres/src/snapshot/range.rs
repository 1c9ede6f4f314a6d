//! The SQL for ranges of keys. The bounds of a range are row values, so each statement here is redacted for the log.

use std::ops::Range;

use pipeline_cdc::{Key, KeyRange, Quoting};

use crate::catalog::Table;
use crate::client::{Statement, sql};

const QUOTING: Quoting = Quoting { identifier: sql::identifier, literal: sql::literal };

/// Whether a condition admits the last key of its range.
#[derive(Clone, Copy)]
enum UpperBound {
    Included,
    Excluded,
}

/// Selects every column of the range's rows, in key order.
pub fn select_rows(table: &Table, range: &KeyRange) -> Statement {
    select_in_key_order(table, &table.all_columns(), &condition(table, range, UpperBound::Included))
}

/// Selects the key of the range's `rows`th row, if that lies below its upper bound.
pub fn select_boundary(table: &Table, range: &KeyRange, rows: u64) -> Statement {
    select_in_key_order(table, &table.schema.key, &condition(table, range, UpperBound::Excluded))
        .followed_by(&format!(" OFFSET {} LIMIT 1", rows - 1))
}

/// Selects an array that tells for each of some keys how many of the boundaries are less than it. The keys are bound as
/// parameters, with one array of text for each key column.
pub fn count_boundaries_below(table: &Table, boundaries: &[&Key]) -> Statement {
    let mut parameters = Vec::new();
    let mut names = Vec::new();
    let mut typed_names = Vec::new();
    for (number, &column) in (1..).zip(&table.schema.key) {
        parameters.push(format!("${number}::text[]"));
        names.push(format!("k{number}"));
        typed_names.push(format!("k{number}{}", table.attributes[column].cast));
    }
    let parameters = sql::list(parameters);
    let names = sql::list(names);
    let key = sql::list(typed_names);

    let comparisons: Vec<String> = boundaries
        .iter()
        .map(|boundary| format!("(({key}) > ({}))::int", table.literals(&table.schema.key, boundary)))
        .collect();
    let query = |count: &str| {
        format!("SELECT array_agg({count} ORDER BY n) FROM unnest({parameters}) WITH ORDINALITY AS keys({names}, n)")
    };
    Statement::redacted(query(&comparisons.join(" + ")), query("<comparisons with the boundaries>"))
}

fn select_in_key_order(table: &Table, columns: &[usize], condition: &str) -> Statement {
    let query = |condition: &str| {
        let select = format!("SELECT {} FROM {} WHERE {condition}", table.column_names(columns), table.sql_name());
        match &table.schema.key[..] {
            [] => select,
            // With sorting switched off, the key's index is used even if the table has no statistics yet.
            key => format!("SET LOCAL enable_sort = off; {select} ORDER BY {}", table.column_names(key)),
        }
    };
    Statement::redacted(query(condition), query("<key range>"))
}

fn condition(table: &Table, range: &KeyRange, upper_bound: UpperBound) -> String {
    let key_length = table.schema.key.len();
    let mut conditions = vec!["true".to_owned()];
    conditions.extend(range.part.iter().map(|part| QUOTING.condition(&table.schema, part)));

    // An index scan stops on the first column of a row comparison alone. So the leading columns in which both bounds are
    // equal get a condition of their own.
    let mut equal_parts = 0;
    if let (Some(after), Some(through)) = (&range.after, &range.through) {
        equal_parts = after.iter().zip(through).take(key_length - 1).take_while(|(low, high)| low == high).count();
        if equal_parts > 0 {
            conditions.push(compare(table, 0..equal_parts, "=", after));
        }
    }

    if let Some(after) = &range.after {
        conditions.push(compare(table, equal_parts..key_length, ">", after));
    }
    if let Some(through) = &range.through {
        let operator = match upper_bound {
            UpperBound::Included => "<=",
            UpperBound::Excluded => "<",
        };
        conditions.push(compare(table, equal_parts..key_length, operator, through));
    }
    conditions.join(" AND ")
}

/// Compares these parts of the table's key with the same parts of `bound`.
fn compare(table: &Table, parts: Range<usize>, operator: &str, bound: &Key) -> String {
    let columns = &table.schema.key[parts.clone()];
    let values = bound.get(parts).unwrap_or_default();
    format!("({}) {operator} ({})", table.column_names(columns), table.literals(columns, values))
}
