//! Pieces of Flink SQL.

use std::fmt::Display;

use pipeline_api::calendar::{MICROS_PER_DAY, MICROS_PER_SECOND};
use pipeline_api::{ColumnType, Problem, TableId, TableSchema, text};
use pipeline_expressions::flink::{FlinkWriter, name};
use pipeline_expressions::{Sql, Syntax};

/// The column with the event time, in milliseconds as Flink needs it.
pub const ROWTIME: &str = "`$rowtime`";

const UNITS: [(&str, i64); 4] = [
    ("DAY", MICROS_PER_DAY),
    ("HOUR", 3600 * MICROS_PER_SECOND),
    ("MINUTE", 60 * MICROS_PER_SECOND),
    ("SECOND", MICROS_PER_SECOND),
];

/// The rows of a step before its projection and its filter.
pub struct RawQuery {
    /// The value of each column.
    pub values: Vec<String>,
    /// The value of [`ROWTIME`], if the rows have an event time in Flink.
    pub time: Option<String>,
    pub from: String,
}

/// This is empty, or ends in a space.
pub fn partition_by(columns: &[String]) -> String {
    if columns.is_empty() { String::new() } else { format!("PARTITION BY {} ", columns.join(", ")) }
}

pub fn refusal(what: impl Display) -> Problem {
    Problem::error(format!("Flink SQL cannot do the same as {what}")).fix("leave that out of the file that is exported")
}

pub fn view_name(id: &TableId) -> String {
    name(&id.to_string())
}

pub fn column_names(schema: &TableSchema) -> Vec<String> {
    schema.names().map(name).collect()
}

pub fn interval(micros: i64) -> Result<String, Problem> {
    for (unit, length) in UNITS {
        if micros % length == 0 && micros / length < 100 {
            return Ok(format!("INTERVAL '{}' {unit}", micros / length));
        }
    }

    let days = micros / MICROS_PER_DAY;
    if days >= 1000 || micros % 1000 != 0 {
        return Err(refusal("a length of 1000 days or more"));
    }
    let mut clock = Vec::new();
    text::time(micros % MICROS_PER_DAY, &mut clock);
    Ok(format!("INTERVAL '{days} {}' DAY(3) TO SECOND", String::from_utf8_lossy(&clock)))
}

pub fn create_view(label: &str, columns: &[String], from: &str) -> String {
    format!("CREATE TEMPORARY VIEW {label} AS\nSELECT\n  {}\nFROM {from}", columns.join(",\n  "))
}

/// Gives each value its column's name.
pub fn with_names(values: Vec<String>, schema: &TableSchema) -> Vec<String> {
    let item = |(value, name): (String, String)| if value == name { name } else { format!("{value} AS {name}") };
    values.into_iter().zip(column_names(schema)).map(item).collect()
}

/// Writes `syntax`, which is a part of the option `sql`, as a value of this type.
pub fn expression<T>(writer: &FlinkWriter, sql: &Sql<T>, syntax: &Syntax, ty: &ColumnType) -> Result<String, Problem> {
    writer.write(syntax, ty).map_err(|error| sql.problem(&error))
}
