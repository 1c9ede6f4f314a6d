//! How an operator reads one table, with the columns that the table has now.

use std::sync::Arc;

use pipeline_api::TableSchema;

use crate::operator::InputSpec;

#[derive(Debug)]
pub struct InputPlan {
    pub spec: InputSpec,
    pub schema: Arc<TableSchema>,
    /// The table that takes this input's late rows.
    pub late_table: Option<Arc<TableSchema>>,
    /// The columns that a stored row has. There are none for a payload of arguments.
    pub(crate) stored_columns: Vec<usize>,
    /// The table never has two rows with one primary key, so that key identifies a row.
    pub(crate) has_unique_key: bool,
    /// The operator reads a value that differs in each change, and so cannot take a row out.
    pub(crate) is_unstable: bool,
}

impl InputPlan {
    /// Whether this plan stores a column that `earlier` did not.
    pub(super) fn stores_more_than(&self, earlier: &Self) -> bool {
        self.stored_column_ids().any(|id| earlier.stored_column_ids().all(|known| known != id))
    }

    /// Whether the operator finds the row to take out by its stored columns.
    pub(super) fn finds_rows_by_value(&self) -> bool {
        self.spec.needs_old_rows() && !self.has_unique_key && !self.stored_columns.is_empty()
    }

    fn stored_column_ids(&self) -> impl Iterator<Item = u32> {
        self.stored_columns.iter().map(|&index| self.schema.columns[index].id)
    }
}
