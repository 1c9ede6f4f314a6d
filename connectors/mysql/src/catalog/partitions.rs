//! Which rows each partition of a table takes, as far as the values of one column tell.

use pipeline_api::calendar::{self, MICROS_PER_DAY};
use pipeline_api::{Condition, RowSet, Span, TableSchema, ValueSet};
use serde::{Deserialize, Serialize};

use super::queries::PartitionFacts;

/// What `TO_DAYS` gives for 1970-01-01.
const DAYS_TO_1970: i64 = 719_528;

/// A table's partitions as of the log's position. A partition may take fewer rows than is noted here, but never others.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Partitions {
    /// A REORGANIZE of such partitions removes the rows whose value is in no list any more.
    pub is_by_list: bool,
    column: String,
    /// Each partition's name, in lower case, with its values. Ranges are in ascending order.
    values: Vec<(String, ValueSet)>,
}

impl Partitions {
    /// `facts` are in the order of the table's definition.
    pub(super) fn new(facts: &[PartitionFacts], schema: &TableSchema) -> Self {
        let Some(first) = facts.first() else { return Self::default() };
        let is_by_list = first.method.starts_with("LIST");
        let unknown = Self { is_by_list, ..Self::default() };

        let Some((function, name)) = split_expression(&first.expression) else { return unknown };
        // The first range also takes NULL.
        let Some(column) = schema.columns.iter().find(|column| column.name == name && !column.nullable) else {
            return unknown;
        };
        let values = if is_by_list && function.is_empty() {
            facts.iter().filter_map(|partition| Some((partition.name.to_lowercase(), list(partition)?))).collect()
        } else if first.method.starts_with("RANGE") {
            ranges(facts, function, column.ty.is_integer()).unwrap_or_default()
        } else {
            Vec::new()
        };
        Self { is_by_list, column: name.to_owned(), values }
    }

    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// The rows of these partitions. They are all of the table's, if any of the partitions is not known.
    pub fn rows(&self, names: &[String], schema: &TableSchema) -> RowSet {
        let Some(index) = schema.position(&self.column) else { return RowSet::all() };
        let mut rows = RowSet::default();
        for name in names {
            let Some(place) = self.place_of(name) else { return RowSet::all() };
            let condition = Condition { column: schema.columns[index].id, values: self.values[place].1.clone() };
            rows.add(&RowSet::meeting(vec![condition]));
        }
        if rows.fits(schema) { rows } else { RowSet::all() }
    }

    /// Notes that these partitions are gone or defined anew. The range after each may now take its values.
    pub fn forget(&mut self, names: &[String]) {
        for name in names {
            let Some(place) = self.place_of(name) else { continue };
            let (_, gone) = self.values.remove(place);
            if let (ValueSet::IntegerSpan(gone) | ValueSet::TimeSpan(gone), Some((_, next))) =
                (gone, self.values.get_mut(place))
                && let ValueSet::IntegerSpan(next) | ValueSet::TimeSpan(next) = next
            {
                next.from = gone.from;
            }
        }
    }

    pub fn forget_all(&mut self) {
        self.values.clear();
    }

    pub fn goes_by(&self, column: &str) -> bool {
        self.column.to_lowercase() == column.to_lowercase()
    }

    fn place_of(&self, name: &str) -> Option<usize> {
        let name = name.to_lowercase();
        self.values.iter().position(|(known, _)| *known == name)
    }
}

/// Splits an expression such as ``to_days(`day`)`` into its function, which may be empty, and its only column.
fn split_expression(expression: &str) -> Option<(&str, &str)> {
    let (function, column) = match expression.strip_suffix(')') {
        Some(call) => call.split_once('(')?,
        None => ("", expression),
    };
    let name = column.strip_prefix('`')?.strip_suffix('`')?;
    (!name.contains('`')).then_some((function, name))
}

fn list(partition: &PartitionFacts) -> Option<ValueSet> {
    let numbers: Option<Vec<i64>> = partition.description.split(',').map(|number| number.trim().parse().ok()).collect();
    numbers.map(ValueSet::integers)
}

fn ranges(facts: &[PartitionFacts], function: &str, is_integer: bool) -> Option<Vec<(String, ValueSet)>> {
    let mut ranges = Vec::new();
    let mut from = None;
    for partition in facts {
        let bound = partition.description.as_str();
        let until = if bound == "MAXVALUE" { None } else { Some(parse_bound(bound, function, is_integer)?) };
        let span = Span { from, until };
        let values = if is_integer { ValueSet::IntegerSpan(span) } else { ValueSet::TimeSpan(span) };
        ranges.push((partition.name.to_lowercase(), values));
        from = until;
    }
    Some(ranges)
}

/// The least value of the column for which the function gives this bound.
fn parse_bound(bound: &str, function: &str, is_integer: bool) -> Option<i64> {
    let number = bound.parse::<i64>().ok();
    if is_integer {
        return number.filter(|_| function.is_empty());
    }
    let micros = match function.to_lowercase().as_str() {
        "" => calendar::parse_timestamp(bound.trim_matches('\'').as_bytes())?.0,
        "to_days" => number?.checked_sub(DAYS_TO_1970)?.checked_mul(MICROS_PER_DAY)?,
        "year" => calendar::days_from_civil(number.filter(|year| (1..=9999).contains(year))?, 1, 1) * MICROS_PER_DAY,
        "unix_timestamp" => number?.checked_mul(1_000_000)?,
        _ => return None,
    };
    // The server cannot compare a column with a time outside these years.
    let (year, _, _) = calendar::civil_from_days(micros.div_euclid(MICROS_PER_DAY));
    (1..=9999).contains(&year).then_some(micros)
}
