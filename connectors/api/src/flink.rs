//! A connector's table in Flink SQL, for `export`.

use std::collections::BTreeMap;

/// How Flink SQL reads or writes what a connector does here.
#[derive(Debug, Default)]
pub struct FlinkTable {
    /// Its `WITH` clause.
    pub options: BTreeMap<String, String>,
    /// Whether its connector needs the table's key to be declared.
    pub has_primary_key: bool,
    /// The names of settings that the user must add.
    pub left_out: Vec<String>,
}

impl FlinkTable {
    pub fn with(mut self, key: &str, value: impl ToString) -> Self {
        self.options.insert(key.to_owned(), value.to_string());
        self
    }
}
