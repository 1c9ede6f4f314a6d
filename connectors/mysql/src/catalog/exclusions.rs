//! Keeps the columns that `columns.exclude` has matched out of a table, whatever the binlog has renamed them to.

use std::sync::Arc;

use pipeline_api::ExcludedColumn;
use pipeline_cdc::CaptureOptions;

use super::table::Table;

impl Table {
    /// Like the server, this ignores case.
    pub fn excluded_column(&self, name: &str) -> Option<&ExcludedColumn> {
        self.excluded.iter().find(|column| column.name.to_lowercase() == name.to_lowercase())
    }

    /// Applies the file's patterns to the names that the columns have now. Returns whether a column is no longer excluded.
    pub fn apply_exclusions(&mut self, options: &CaptureOptions) -> bool {
        let count = self.excluded.len();
        self.excluded.retain(|column| options.still_excludes(&column.matched_as));
        let has_released = self.excluded.len() < count;

        let id = &self.schema.id;
        let matched = self.schema.names().filter_map(|name| options.excluded_column(id, name)).collect();
        self.exclude(matched);
        has_released
    }

    /// Also leaves out what `captured` does. A catalog's table knows only the patterns.
    pub fn adopt_exclusions(&mut self, captured: &Self) {
        self.exclude(captured.excluded.clone());
    }

    pub fn exclude(&mut self, columns: Vec<ExcludedColumn>) {
        let indexes: Vec<usize> = columns.iter().filter_map(|column| self.position(&column.name)).collect();
        if !indexes.is_empty() {
            self.remove_columns(&indexes);
        }
        for column in columns {
            self.excluded.retain(|known| known.name.to_lowercase() != column.name.to_lowercase());
            self.excluded.push(column);
        }
        self.excluded.sort_by(|left, right| left.name.cmp(&right.name));
    }

    /// The key goes with any of its columns.
    pub fn remove_columns(&mut self, indexes: &[usize]) {
        let loses_key = self.schema.key.iter().any(|index| indexes.contains(index));
        let key_ids = if loses_key { Vec::new() } else { self.schema.key_ids() };

        let schema = Arc::make_mut(&mut self.schema);
        for index in (0..schema.columns.len()).rev().filter(|index| indexes.contains(index)) {
            schema.columns.remove(index);
            self.attributes.remove(index);
        }
        schema.key =
            key_ids.iter().filter_map(|id| schema.columns.iter().position(|column| column.id == *id)).collect();
    }
}
