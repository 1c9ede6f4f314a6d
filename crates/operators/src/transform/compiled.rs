//! A rule that has been compiled for one table, and what can be told of it without any rows.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch, StringArray, new_null_array};
use arrow_schema::SchemaRef;
use pipeline_api::{ChangeMode, Column, TableSchema, text};
use pipeline_expressions::{Clock, Compiled};

use super::input::ColumnMemory;
use super::metadata::ExtraColumn;
use crate::time::TimeMark;

#[derive(Debug)]
pub struct Transform {
    pub input: Arc<TableSchema>,
    pub output: Arc<TableSchema>,
    pub change_mode: ChangeMode,
    pub memory: ColumnMemory,
    /// Why the transform needs whole old rows, if it does.
    pub needs_old_rows: Option<&'static str>,
    /// The output columns whose value in an old row is not the one that was delivered.
    pub unstable: Vec<usize>,
    pub is_soft_delete: bool,
    /// The sinks may hold rows on purpose that the source has deleted: softly, or through a filter on the kind of change.
    pub keeps_deleted_rows: bool,
    /// The filter reads the clock or the change itself, so a snapshot may not pass the rows that it has passed before.
    pub has_unstable_filter: bool,
    /// The columns that a `*` leaves out, because the source cannot tell them from masked ones.
    pub withheld: Vec<String>,
    /// What the expressions read: the input's columns, and then the extra ones.
    pub(super) expression_inputs: SchemaRef,
    pub(super) extra_columns: Vec<ExtraColumn>,
    pub(super) clock: Clock,
    /// There is one for each output column.
    pub(super) columns: Vec<Compiled>,
    pub(super) filter: Option<Filter>,
    /// The input's key is all that the filter reads of a row.
    pub(super) is_filter_by_key: bool,
    pub(super) key_origin: KeyOrigin,
    /// The output's key has a column that is [`Self::unstable`], so no later change can find a row.
    pub(super) has_unstable_key: bool,
    /// An old row is taken out by its values, so one that was never delivered must not be.
    pub(super) retracts_by_value: bool,
}

#[derive(Debug)]
pub(super) struct Filter {
    /// This is `filter` or `having`, for errors.
    pub option: &'static str,
    pub condition: Compiled,
}

/// How the output's key comes from the input.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyOrigin {
    SameKey,
    /// The key is computed from the input's key alone.
    DerivedFromKey,
    /// The key reads other columns, so an update may change it.
    OtherColumns,
}

impl Transform {
    /// The output column that passes an input column on.
    pub fn output_of(&self, input: usize) -> Option<usize> {
        self.columns.iter().position(|column| column.as_input() == Some(input))
    }

    /// Those of the input's marks that the output has too.
    pub fn pass_marks(&self, marks: &[TimeMark]) -> Vec<TimeMark> {
        marks.iter().filter_map(|mark| Some(TimeMark { column: self.output_of(mark.column)?, ..*mark })).collect()
    }

    /// Whether the projection or the filter reads this input column.
    pub fn reads(&self, input: usize) -> bool {
        self.expressions().any(|expression| expression.inputs.contains(&input))
    }

    /// See [`Compiled::may_read_zone`].
    pub fn may_read_zone(&self) -> bool {
        self.expressions().any(Compiled::may_read_zone)
    }

    fn expressions(&self) -> impl Iterator<Item = &Compiled> {
        self.columns.iter().chain(self.filter.as_ref().map(|filter| &filter.condition))
    }

    /// Whether the projection or the filter reads a constant of the table, such as its name.
    pub fn reads_constants(&self) -> bool {
        let inputs = 0..self.expression_inputs.fields().len();
        inputs
            .filter(|input| self.reads(*input))
            .any(|input| matches!(self.extra_column(input), Some(ExtraColumn::Constant(_))))
    }

    /// Whether some column of the input does not reach the output as it is.
    pub fn hides_columns(&self) -> bool {
        (0..self.input.columns.len()).any(|input| self.output_of(input).is_none())
    }

    /// Whether it cannot take a delete that holds a key alone.
    pub fn needs_whole_deletes(&self) -> bool {
        self.is_soft_delete || self.key_origin == KeyOrigin::OtherColumns
    }

    /// Whether two rows of the output have the same key only if their input rows do.
    pub fn keeps_key(&self) -> bool {
        let is_in_key = |input: &usize| self.output_of(*input).is_some_and(|output| self.output.key.contains(&output));
        self.input.key.is_empty() == self.output.key.is_empty() && self.input.key.iter().all(is_in_key)
    }

    /// The columns of the output's key that have one value in all rows, each with that value's text. With no key, any
    /// column counts.
    pub fn identifying_constants(&self) -> Vec<(&Column, String)> {
        let mut arrays = Vec::new();
        for (index, field) in self.expression_inputs.fields().iter().enumerate() {
            arrays.push(match self.extra_column(index) {
                Some(ExtraColumn::Constant(text)) => Arc::new(StringArray::from(vec![text.as_deref()])) as ArrayRef,
                _ => new_null_array(field.data_type(), 1),
            });
        }
        let Ok(any_row) = RecordBatch::try_new(self.expression_inputs.clone(), arrays) else { return Vec::new() };

        let mut constants = Vec::new();
        for (index, (expression, column)) in self.columns.iter().zip(&self.output.columns).enumerate() {
            let is_fixed = |input: &usize| matches!(self.extra_column(*input), Some(ExtraColumn::Constant(_)));
            let identifies = self.output.key.is_empty() || self.output.key.contains(&index);
            if identifies
                && expression.inputs.iter().all(is_fixed)
                && !self.unstable.contains(&index)
                && let Ok(constant) = expression.evaluate(&any_row)
                && constant.values.is_valid(0)
            {
                constants.push((column, text::value(&column.ty, &constant.values, 0)));
            }
        }
        constants
    }

    /// The extra column that an expression reads by this index, if it is one.
    fn extra_column(&self, input: usize) -> Option<&ExtraColumn> {
        self.extra_columns.get(input.checked_sub(self.input.columns.len())?)
    }

    /// The constants and the parts of the table's name that the output's key holds. Tables that differ in these share no
    /// key.
    pub fn key_signature(&self) -> Vec<String> {
        let nulls = self.expression_inputs.fields().iter().map(|field| new_null_array(field.data_type(), 1));
        let any_row = RecordBatch::try_new(self.expression_inputs.clone(), nulls.collect()).ok();

        let mut signature = Vec::new();
        for column in self.output.key.iter().map(|&index| &self.columns[index]) {
            if column.inputs.is_empty()
                && let Some(row) = &any_row
                && let Ok(constant) = column.evaluate(row)
            {
                signature.push(text::value(&column.ty, &constant.values, 0));
            }
            for input in &column.inputs {
                if let Some(ExtraColumn::Constant(Some(text))) = self.extra_column(*input) {
                    signature.push(text.clone());
                }
            }
        }
        signature
    }
}
