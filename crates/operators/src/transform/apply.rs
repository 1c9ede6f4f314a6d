//! Applies a transform to a batch. Each change becomes what its two projected rows make it.
//!
//! | The old row | and a new row that passes | and none that does |
//! |---|---|---|
//! | is absent, or filtered out | insert | nothing |
//! | passes | update, or a delete and an insert if the key differs | delete |
//! | is not known, or fails | the same, without the old row | delete, by key |
//!
//! A new row that fails is a [`Failure`], and the row's last good version stays.

use std::borrow::Cow;

use arrow_array::{Array, ArrayRef, RecordBatch};
use pipeline_api::{Change, ChangeBatch, Changes, Op, Result, RowError};
use pipeline_expressions::Compiled;

use super::compiled::{KeyOrigin, Transform};
use super::evaluate::{Projected, ProjectedRow, RowUse};
use crate::failure::{Failure, missing_old_row, unstable_old_row};

pub struct Transformed {
    pub batch: ChangeBatch,
    /// For each change, the index of the one that it came from. This may be empty if there is no time column.
    pub origins: Vec<u32>,
    /// The time column for every input row, filtered out or not, since each of them moves the watermark.
    pub times: Option<ArrayRef>,
    pub failures: Vec<Failure>,
}

/// What the sinks hold of a change's old row. The numbers are those of projected rows.
#[derive(Clone, Copy)]
enum OldRow {
    Absent,
    Whole(u32),
    /// The sinks may hold a row with the key of this one.
    KeyOnly(u32),
}

impl Transform {
    /// `time_column` is the output column that has the event time.
    pub fn apply(&self, batch: &ChangeBatch, time_column: Option<usize>) -> Result<Transformed> {
        self.run(batch, time_column, time_column.is_some())
    }

    /// Does the same, and gives the origins even with no time column.
    pub fn apply_traced(&self, batch: &ChangeBatch, time_column: Option<usize>) -> Result<Transformed> {
        self.run(batch, time_column, true)
    }

    fn run(&self, batch: &ChangeBatch, time_column: Option<usize>, is_traced: bool) -> Result<Transformed> {
        self.clock.tick();
        let extra_arrays = self.extra_columns.iter().map(|extra| extra.values(batch));
        let arrays = batch.rows.columns().iter().cloned().chain(extra_arrays).collect();
        let inputs = RecordBatch::try_new(self.expression_inputs.clone(), arrays)?;
        let times = match time_column {
            Some(column) => Some(self.columns[column].evaluate(&inputs)?.values),
            None => None,
        };
        let projected = self.project(batch, &inputs)?;

        let is_snapshot = matches!(batch.changes, Changes::Read { .. });
        let mut origins = Vec::new();
        if is_snapshot && projected.errors.is_empty() {
            if is_traced {
                origins.extend(
                    (0..).zip(&projected.rows).filter(|(_, row)| row.usage == RowUse::Whole).map(|(index, _)| index),
                );
            }
            return Ok(Transformed { batch: projected.batch, origins, times, failures: Vec::new() });
        }

        let mut changes = Vec::with_capacity(batch.len());
        let mut failures = Vec::new();
        for (index, change) in (0..).zip(batch.iter()) {
            if let Err(error) =
                (ChangeRewriter { transform: self, projected: &projected, change }).rewrite(&mut changes)
            {
                failures.push(Failure::new(&projected.batch, change, error));
            }
            if is_traced {
                origins.resize(changes.len(), index);
            }
        }
        let mut output = ChangeBatch::gather(&self.output, &projected.batch.rows, changes.into_iter())?;
        if is_snapshot {
            output.changes = batch.changes.clone();
        }
        Ok(Transformed { batch: output, origins, times, failures })
    }

    /// Leaves out the changes that have a placeholder where an expression needs the value. Their keys' next changes
    /// stand for them. Of the others, only those that pass a placeholder on stay marked.
    pub fn without_unknown_inputs<'a>(&self, batch: &'a ChangeBatch) -> Result<Cow<'a, ChangeBatch>> {
        let Changes::Logged(changes) = &batch.changes else { return Ok(Cow::Borrowed(batch)) };
        if changes.iter().all(|change| change.unknown_columns == 0) {
            return Ok(Cow::Borrowed(batch));
        }

        let column_bits = |expression: &Compiled| {
            let columns = expression.inputs.iter().filter(|input| **input < self.input.columns.len());
            columns.fold(0, |bits, column| bits | Change::column_bit(*column))
        };
        let mut passed_on = 0;
        let mut evaluated = self.filter.as_ref().map_or(0, |filter| column_bits(&filter.condition));
        for (index, column) in self.columns.iter().enumerate() {
            if column.as_input().is_some() && !self.output.key.contains(&index) {
                passed_on |= column_bits(column);
            } else {
                evaluated |= column_bits(column);
            }
        }

        let kept = batch.iter().filter(|change| change.unknown_columns & evaluated == 0);
        let kept = kept.map(|change| Change { unknown_columns: change.unknown_columns & passed_on, ..change });
        ChangeBatch::gather(&batch.schema, &batch.rows, kept).map(Cow::Owned)
    }
}

/// Rewrites one change in terms of the projected rows. Its errors name a projected row.
struct ChangeRewriter<'a> {
    transform: &'a Transform,
    projected: &'a Projected,
    change: Change,
}

impl ChangeRewriter<'_> {
    /// Adds the changes that this one becomes. There can be a delete even if it fails.
    #[inline]
    fn rewrite(&self, out: &mut Vec<Change>) -> Result<(), RowError> {
        let Self { transform, change, .. } = *self;
        let old = self.old_row()?;
        if transform.has_unstable_key
            && !transform.is_soft_delete
            && change.op != Op::Insert
            && let OldRow::Whole(row) | OldRow::KeyOnly(row) = old
        {
            return Err(unstable_old_row(row as usize));
        }

        if let Some(error) = self.error_in(change.new) {
            // No later change could find an old row whose key or values are given up here.
            if let OldRow::Whole(row) = old
                && (transform.retracts_by_value || !self.has_same_key(row, error.row as u32))
            {
                self.delete(old, out)?;
            }
            return Err(error);
        }

        let Some(ProjectedRow { usage: RowUse::Whole, row: new }) = change.new.map(|row| self.projected_row(row))
        else {
            return self.delete(old, out);
        };
        match old {
            OldRow::Whole(row) if self.has_same_key(row, new) => {
                out.push(Change { old: Some(row), new: Some(new), ..change })
            }
            OldRow::KeyOnly(row) if self.has_same_key(row, new) => {
                out.push(Change { old: None, new: Some(new), ..change })
            }
            _ => {
                self.delete(old, out)?;
                let op = if change.op == Op::Read { Op::Read } else { Op::Insert };
                out.push(Change { op, old: None, new: Some(new), ..change });
            }
        }
        Ok(())
    }

    fn old_row(&self) -> Result<OldRow, RowError> {
        let Self { transform, change, .. } = *self;
        if transform.lacks_old_row(&change) {
            let key_row = self.key_row();
            return match key_row.usage {
                RowUse::None => Ok(OldRow::Absent),
                _ if transform.key_origin == KeyOrigin::OtherColumns => Err(missing_old_row(key_row.row as usize)),
                _ => Ok(OldRow::KeyOnly(key_row.row)),
            };
        }
        Ok(match change.old.map(|row| self.projected_row(row)) {
            Some(ProjectedRow { usage: RowUse::Whole, row }) => OldRow::Whole(row),
            Some(ProjectedRow { usage: RowUse::Key, row }) if !transform.retracts_by_value => OldRow::KeyOnly(row),
            _ => OldRow::Absent,
        })
    }

    /// A soft delete is an insert of the old row, which the projection has marked.
    fn delete(&self, old: OldRow, out: &mut Vec<Change>) -> Result<(), RowError> {
        let Self { transform, change, .. } = *self;
        match old {
            OldRow::Whole(row) if transform.is_soft_delete => {
                out.push(Change { op: Op::Insert, old: None, new: Some(row), is_partial: false, ..change });
            }
            OldRow::Whole(row) => {
                out.push(Change { op: Op::Delete, old: Some(row), new: None, is_partial: false, ..change })
            }
            OldRow::KeyOnly(_) if transform.is_soft_delete => {
                return Err(self.error_in(change.old).unwrap_or_else(|| missing_old_row(self.key_row().row as usize)));
            }
            OldRow::KeyOnly(row) if self.has_key(row) => {
                let is_partial = transform.output.key.len() < transform.columns.len();
                out.push(Change { op: Op::Delete, old: Some(row), new: None, is_partial, ..change });
            }
            OldRow::KeyOnly(_) | OldRow::Absent => {}
        }
        Ok(())
    }

    fn projected_row(&self, input_row: u32) -> ProjectedRow {
        self.projected.rows[input_row as usize]
    }

    fn key_row(&self) -> ProjectedRow {
        self.projected.rows[self.change.key_row()]
    }

    fn error_in(&self, input_row: Option<u32>) -> Option<RowError> {
        let input_row = input_row?;
        let error = self.projected.errors.get(&input_row)?;
        Some(RowError { row: self.projected_row(input_row).row as usize, ..error.clone() })
    }

    fn key_arrays(&self) -> impl Iterator<Item = &ArrayRef> {
        self.transform.output.key.iter().map(|&index| self.projected.batch.rows.column(index))
    }

    /// A row whose key could not be computed was never delivered.
    fn has_key(&self, row: u32) -> bool {
        self.transform.key_origin == KeyOrigin::SameKey || self.key_arrays().all(|values| values.is_valid(row as usize))
    }

    fn has_same_key(&self, old: u32, new: u32) -> bool {
        let is_same = |values: &ArrayRef| values.slice(old as usize, 1) == values.slice(new as usize, 1);
        self.transform.key_origin != KeyOrigin::OtherColumns || self.key_arrays().all(is_same)
    }
}
