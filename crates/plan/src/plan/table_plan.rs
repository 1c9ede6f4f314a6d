//! The compiled steps of one table.

use std::sync::Arc;

use pipeline_api::{ChangeBatch, ChangeMode, ColumnType, Result, RowError, TableId, TableSchema};
use pipeline_operators::rule::InputTable;
use pipeline_operators::runner::Program;
use pipeline_operators::time::TimeMark;
use pipeline_operators::transform::{BranchInput, Transform};

use super::awaited::Awaited;
use super::convert::{Casts, Converted, convert};
use super::topology::Stream;

/// What happens to a table between the place where it is made and the routes.
#[derive(Debug, Clone)]
pub struct TablePlan {
    /// The transform of a table of the source.
    pub transform: Option<Arc<Transform>>,
    /// The operator whose results the table holds.
    pub program: Option<Arc<Program>>,
    pub(super) awaited: Awaited,
    /// The operator's inputs that have `awaits_time_column`.
    pub(super) awaited_times: Vec<TableId>,
    /// Another column stands in for the watermark's, which the log has yet to bring.
    pub(super) awaits_time_column: bool,
    /// The named transform that makes the table, compiled for each of its inputs.
    pub branch: Vec<Arc<BranchInput>>,
    pub kept_rows: Option<KeptRows>,
    /// See [`InputTable::repeats_keys`].
    pub(super) repeats_keys: bool,
    /// The type of the event time that each change has beside its row, as the results of an operator do.
    pub change_time: Option<ColumnType>,
    /// The columns that tell that time.
    pub(super) time_marks: Vec<TimeMark>,
    pub output: Arc<TableSchema>,
    pub change_mode: ChangeMode,
    /// See [`pipeline_api::TableProperties::is_append_only`].
    pub is_append_only: bool,
    pub partition_keys: Vec<String>,
    /// The column of `output` that has the event time, if a watermark goes by one.
    pub time_column: Option<usize>,
    /// The table's rule names a column that is gone, and only a run can tell what the rule then makes of the rows.
    pub is_provisional: bool,
}

/// Where the flow keeps the latest row of each key, so that a row which replaces another becomes an update of it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum KeptRows {
    /// The source's table has a key, and its records may repeat one.
    BeforeTransform,
    /// The transform gives a key to a table of inserts.
    AfterTransform,
}

impl TablePlan {
    /// The plan of a table that passes unchanged.
    pub(super) fn unchanged(output: Arc<TableSchema>, change_mode: ChangeMode) -> Self {
        Self {
            transform: None,
            program: None,
            awaited: Vec::new(),
            awaited_times: Vec::new(),
            awaits_time_column: false,
            branch: Vec::new(),
            kept_rows: None,
            repeats_keys: change_mode == ChangeMode::Upserts,
            change_time: None,
            time_marks: Vec::new(),
            output,
            change_mode,
            is_append_only: false,
            partition_keys: Vec::new(),
            time_column: None,
            is_provisional: false,
        }
    }

    /// Takes in what a transform of the table does to the key of an input with this mode.
    pub(super) fn follow_key(&mut self, transform: &Transform, input_mode: ChangeMode, stream: &Stream) {
        let may_repeat = transform.change_mode == ChangeMode::Upserts;
        if may_repeat && input_mode == ChangeMode::Appends && stream.is_read() {
            self.kept_rows = Some(KeptRows::AfterTransform);
        } else if may_repeat && (!transform.keeps_key() || transform.has_unstable_filter) {
            self.repeats_keys = true;
        }
    }

    /// The table as its source declares it.
    pub fn input(&self) -> &Arc<TableSchema> {
        self.transform.as_ref().map_or(&self.output, |transform| &transform.input)
    }

    /// Gives a batch the columns that its source has declared. Returns `None` if it has them.
    pub fn conform(&self, batch: &ChangeBatch) -> Result<Option<Converted>> {
        let input = self.input();
        if input.columns.iter().map(|column| &column.ty).eq(batch.schema.columns.iter().map(|column| &column.ty)) {
            return Ok(None);
        }
        let positions = input.names().map(|name| batch.schema.position(name));
        let mut converted = convert(batch, input, positions, Casts::Requested)?;

        let is_used = |error: &RowError| {
            let column = error.column.as_ref().and_then(|name| input.position(name));
            self.transform.as_ref().zip(column).is_none_or(|(transform, column)| transform.reads(column))
        };
        converted.errors.retain(is_used);
        for error in &mut converted.errors {
            error.fix = Some("give its type a wider one in `type-mapping`".to_owned());
        }
        Ok(Some(converted))
    }

    /// Whether the sinks may hold rows on purpose that the source has deleted.
    pub fn keeps_deleted_rows(&self) -> bool {
        let mut transforms =
            self.transform.as_deref().into_iter().chain(self.branch.iter().map(|input| &input.transform));
        self.is_append_only || transforms.any(|transform| transform.keeps_deleted_rows)
    }

    /// Whether it keeps such rows, and a re-snapshot can replace the others by their keys.
    pub fn keeps_deleted_rows_by_key(&self) -> bool {
        self.keeps_deleted_rows() && !self.output.key.is_empty()
    }

    /// Whether the same input always gives the same rows. With `NOW()` or a change's metadata, it does not.
    pub fn is_repeatable(&self) -> bool {
        let of_branch = self.branch.iter().map(|input| &input.transform);
        let of_operator = self.program.iter().map(|program| &*program.transform);
        let mut transforms = self.transform.as_deref().into_iter().chain(of_branch).chain(of_operator);
        transforms.all(|transform| transform.unstable.is_empty() && !transform.has_unstable_filter)
            && !self.program.as_ref().is_some_and(|program| program.has_volatile_input())
    }

    /// The transform that gives the table its columns: its own, or that of its operator.
    pub fn last_transform(&self) -> Option<&Transform> {
        let of_branch = self.branch.first().map(|input| &input.transform);
        self.transform.as_deref().or(self.program.as_ref().map(|program| &*program.transform)).or(of_branch)
    }

    /// Gives a batch that a named transform has made of one input the table's id and columns.
    pub fn unite(&self, batch: &ChangeBatch) -> Result<Converted> {
        if batch.schema.columns == self.output.columns {
            return Ok(Converted::unchanged(batch, &self.output));
        }
        convert(batch, &self.output, self.output.names().map(|name| batch.schema.position(name)), Casts::Requested)
    }

    /// The names of the columns in [`Transform::unstable`].
    pub fn unstable_columns(&self) -> impl Iterator<Item = String> {
        let unstable = self.last_transform().into_iter().flat_map(|transform| &transform.unstable);
        unstable.map(|&index| self.output.columns[index].name.clone())
    }

    pub(super) fn may_read_zone(&self) -> bool {
        self.transform.as_ref().is_some_and(|transform| transform.may_read_zone())
            || self
                .program
                .as_ref()
                .is_some_and(|program| program.state_may_read_zone() || program.transform.may_read_zone())
            || self.branch.iter().any(|input| input.may_read_zone())
    }

    pub(super) fn hides_columns(&self) -> bool {
        self.transform.as_ref().is_some_and(|transform| transform.hides_columns())
            || self.branch.iter().any(|input| input.transform.hides_columns())
    }

    /// The table as an operator that reads it sees it.
    pub(super) fn as_operator_input(&self) -> InputTable<'_> {
        let time_column = self.time_column.map(|index| &self.output.columns[index]);
        let sources = match &self.transform {
            Some(transform) => transform.memory.read.iter().collect(),
            None => time_column.into_iter().collect(),
        };
        InputTable {
            schema: &self.output,
            change_mode: self.change_mode,
            time: time_column.map(|column| &column.ty).or(self.change_time.as_ref()),
            time_marks: if time_column.is_none() { &self.time_marks } else { &[] },
            repeats_keys: self.repeats_keys,
            sources,
            unstable: self.last_transform().map_or(&[], |transform| &transform.unstable),
        }
    }
}
