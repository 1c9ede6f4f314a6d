//! Evaluates a transform's filter and projection on the rows of a batch. Old and new rows are evaluated alike.

use std::collections::BTreeMap;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow_select::filter::filter_record_batch;
use pipeline_api::{Change, ChangeBatch, Changes, Result, RowError};

use super::compiled::{Filter, KeyOrigin, Transform};
use crate::failure::null_outside_key;

/// How much of a row is evaluated and delivered.
#[derive(Clone, Copy, PartialEq)]
pub enum RowUse {
    None,
    Key,
    Whole,
}

/// What has become of one input row.
#[derive(Clone, Copy)]
pub struct ProjectedRow {
    pub usage: RowUse,
    /// Its number in [`Projected::batch`], unless it is not used.
    pub row: u32,
}

pub struct Projected {
    /// The rows that are used. A snapshot's batch is complete, and a batch from the log has no changes yet.
    pub batch: ChangeBatch,
    /// There is one for each input row.
    pub rows: Vec<ProjectedRow>,
    /// The key is the input row.
    pub errors: BTreeMap<u32, RowError>,
}

/// What the filter and the projection have made of each input row so far.
struct Selection {
    uses: Vec<RowUse>,
    errors: BTreeMap<u32, RowError>,
}

impl Transform {
    /// An upsert counts as such a change, where its key alone can take out the row before it.
    pub(super) fn lacks_old_row(&self, change: &Change) -> bool {
        let is_key_enough =
            self.key_origin != KeyOrigin::OtherColumns && !self.retracts_by_value && !self.is_soft_delete;
        change.lacks_old_row() || (change.may_replace && is_key_enough)
    }

    /// `inputs` has the batch's columns, and then the extra ones.
    pub(super) fn project(&self, batch: &ChangeBatch, inputs: &RecordBatch) -> Result<Projected> {
        let mut selection = self.select(batch, inputs)?;
        let used_rows: Vec<u32> =
            (0..inputs.num_rows() as u32).filter(|&row| selection.uses[row as usize] != RowUse::None).collect();
        let inputs = if used_rows.len() == inputs.num_rows() {
            inputs.clone()
        } else {
            let is_used: Vec<bool> = selection.uses.iter().map(|usage| *usage != RowUse::None).collect();
            filter_record_batch(inputs, &BooleanArray::from(is_used))?
        };
        let mut arrays = self.evaluate_columns(&inputs, &used_rows, &mut selection)?;

        // An old row that fails says nothing but its key.
        let Selection { mut uses, errors } = selection;
        if !errors.is_empty() {
            for old in batch.iter().filter_map(|change| change.old).filter(|old| errors.contains_key(old)) {
                uses[old as usize] = RowUse::Key;
            }
        }
        if uses.contains(&RowUse::Key) {
            let is_key_only: Vec<bool> = used_rows.iter().map(|&row| uses[row as usize] == RowUse::Key).collect();
            null_outside_key(&mut arrays, &self.output.key, &BooleanArray::from(is_key_only))?;
        }

        let mut rows: Vec<ProjectedRow> = uses.into_iter().map(|usage| ProjectedRow { usage, row: 0 }).collect();
        for (projected_row, input_row) in (0..).zip(used_rows) {
            rows[input_row as usize].row = projected_row;
        }
        let changes = match batch.changes {
            Changes::Read { .. } => batch.changes.clone(),
            Changes::Logged(_) => Changes::Logged(Vec::new()),
        };
        let batch = ChangeBatch {
            schema: self.output.clone(),
            rows: RecordBatch::try_new(self.output.arrow(), arrays)?,
            changes,
        };
        Ok(Projected { batch, rows, errors })
    }

    /// Decides which rows are needed.
    fn select(&self, batch: &ChangeBatch, inputs: &RecordBatch) -> Result<Selection> {
        let mut selection = match &self.filter {
            Some(filter) => evaluate_filter(filter, inputs)?,
            None => Selection { uses: vec![RowUse::Whole; inputs.num_rows()], errors: BTreeMap::new() },
        };
        let Changes::Logged(changes) = &batch.changes else { return Ok(selection) };

        // A row that is not known may have passed the filter, so its key is needed to take it out.
        for change in changes.iter().filter(|change| self.lacks_old_row(change)) {
            let usage = &mut selection.uses[change.key_row()];
            let may_have_passed = *usage == RowUse::None && !self.is_filter_by_key;
            if may_have_passed || (change.is_partial && *usage == RowUse::Whole) {
                *usage = RowUse::Key;
            }
            if change.is_partial && !self.is_filter_by_key {
                selection.errors.remove(&(change.key_row() as u32));
            }
        }
        Ok(selection)
    }

    /// `inputs` has the used rows only, and `used_rows` has the number that each had in the batch.
    fn evaluate_columns(
        &self,
        inputs: &RecordBatch,
        used_rows: &[u32],
        selection: &mut Selection,
    ) -> Result<Vec<ArrayRef>> {
        let mut arrays = Vec::new();
        for (index, (expression, column)) in self.columns.iter().zip(&self.output.columns).enumerate() {
            let mut evaluated = expression.evaluate(inputs)?;
            let is_key = self.output.key.contains(&index);
            if is_key && !column.nullable && evaluated.values.null_count() > 0 {
                let nulls = (0..used_rows.len()).filter(|&row| evaluated.values.is_null(row));
                evaluated.failures.extend(nulls.map(|row| (row, "a key column is NULL")));
            }
            for (row, cause) in evaluated.failures {
                let input_row = used_rows[row];
                if is_key || selection.uses[input_row as usize] == RowUse::Whole {
                    selection.errors.entry(input_row).or_insert_with(|| RowError::new(row, &column.name, cause));
                }
            }
            arrays.push(evaluated.values);
        }
        Ok(arrays)
    }
}

impl Transform {
    /// Whether there is a filter that reads only the input's columns, and none of these.
    pub fn has_filter_without(&self, columns: &[usize]) -> bool {
        let is_other = |input: &usize| *input < self.input.columns.len() && !columns.contains(input);
        !self.has_unstable_filter
            && self.filter.as_ref().is_some_and(|filter| filter.condition.inputs.iter().all(is_other))
    }

    /// For each row, whether such a filter passes it or fails on it.
    pub fn may_pass(&self, rows: &RecordBatch) -> Result<Vec<bool>> {
        let Some(filter) = &self.filter else { return Ok(vec![true; rows.num_rows()]) };
        let unread = self.expression_inputs.fields().iter().skip(rows.num_columns());
        let unread = unread.map(|field| new_null_array(field.data_type(), rows.num_rows()));
        let inputs = RecordBatch::try_new(
            self.expression_inputs.clone(),
            rows.columns().iter().cloned().chain(unread).collect(),
        )?;
        Ok(evaluate_filter(filter, &inputs)?.uses.iter().map(|usage| *usage != RowUse::None).collect())
    }
}

/// A row on which the filter fails keeps its key, so that its failure can name it.
fn evaluate_filter(filter: &Filter, inputs: &RecordBatch) -> Result<Selection> {
    let evaluated = filter.condition.evaluate(inputs)?;
    let usage = |passes| if passes == Some(true) { RowUse::Whole } else { RowUse::None };
    let mut selection =
        Selection { uses: evaluated.values.as_boolean().iter().map(usage).collect(), errors: BTreeMap::new() };
    for (row, cause) in evaluated.failures {
        selection.uses[row] = RowUse::Key;
        let cause = format!("in `{}`, {cause}", filter.option);
        selection.errors.insert(row as u32, RowError { row, column: None, cause, fix: None });
    }
    Ok(selection)
}
