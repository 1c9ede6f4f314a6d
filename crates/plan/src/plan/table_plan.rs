//! The compiled steps of one table.

use std::sync::Arc;

use pipeline_api::{ChangeMode, TableSchema};
use pipeline_operators::rule::InputTable;
use pipeline_operators::runner::Program;
use pipeline_operators::transform::Transform;

/// What happens to a table between the place where it is made and the routes.
#[derive(Debug, Clone)]
pub struct TablePlan {
    /// The transform of a table of the source.
    pub transform: Option<Arc<Transform>>,
    /// The operator whose results the table holds.
    pub program: Option<Arc<Program>>,
    pub output: Arc<TableSchema>,
    pub change_mode: ChangeMode,
    pub partition_keys: Vec<String>,
    /// The column of `output` that has the event time, if a watermark goes by one.
    pub time_column: Option<usize>,
    /// The table's rule names a column that is gone, and only a run can tell what the rule then makes of the rows.
    pub is_provisional: bool,
}

impl TablePlan {
    /// The plan of a table that passes unchanged.
    pub(super) fn unchanged(output: Arc<TableSchema>, change_mode: ChangeMode) -> Self {
        Self {
            transform: None,
            program: None,
            output,
            change_mode,
            partition_keys: Vec::new(),
            time_column: None,
            is_provisional: false,
        }
    }

    /// The transform that gives the table its columns: its own, or that of its operator.
    pub fn last_transform(&self) -> Option<&Transform> {
        self.transform.as_deref().or(self.program.as_ref().map(|program| &*program.transform))
    }

    /// The names of the columns in [`Transform::unstable`].
    pub fn unstable_columns(&self) -> impl Iterator<Item = String> {
        let unstable = self.last_transform().into_iter().flat_map(|transform| &transform.unstable);
        unstable.map(|&index| self.output.columns[index].name.clone())
    }

    pub(super) fn hides_columns(&self) -> bool {
        self.transform.as_ref().is_some_and(|transform| transform.hides_columns())
    }

    /// The table as an operator that reads it sees it.
    pub(super) fn as_operator_input(&self) -> InputTable<'_> {
        let time_column = self.time_column.map(|index| &self.output.columns[index]);
        let result_time = self.program.as_ref().and_then(|program| program.time.as_ref());
        let sources = match &self.transform {
            Some(transform) => transform.memory.read.iter().collect(),
            None => time_column.into_iter().collect(),
        };
        InputTable {
            schema: &self.output,
            change_mode: self.change_mode,
            time: time_column.map(|column| &column.ty).or(result_time),
            sources,
            unstable: self.last_transform().map_or(&[], |transform| &transform.unstable),
        }
    }
}
