//! Rows that cannot be delivered. The engine stops at one, or sends it to the dead-letter table.

use serde::{Deserialize, Serialize};

use crate::{Change, TableId};

/// The advice that goes with the error of any row.
pub const DEAD_LETTER_FIX: &str =
    "set `on-error: dead-letter` and a `dead-letter-table` under `pipeline`, and run again: such rows then go there";

/// What is wrong with one row of a batch.
#[derive(Debug, Clone, PartialEq)]
pub struct RowError {
    pub row: usize,
    pub column: Option<String>,
    /// The cause holds no value of a column that the sinks do not get.
    pub cause: String,
    /// What to do, beside dead-lettering it.
    pub fix: Option<String>,
}

impl RowError {
    pub fn new(row: usize, column: &str, cause: impl Into<String>) -> Self {
        Self { row, column: Some(column.to_owned()), cause: cause.into(), fix: None }
    }

    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }
}

/// A record that a source could not make a row of.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UnreadableRecord {
    pub table: TableId,
    /// Where the record stands in the log. The change refers to no row.
    pub change: Change,
    /// The text of each column of its key, where the source can tell.
    pub key: Vec<String>,
    pub column: Option<String>,
    /// The cause quotes nothing of the record.
    pub cause: String,
    pub record: String,
}
