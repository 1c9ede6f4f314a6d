//! Applies a transform to a batch. Old and new rows are evaluated alike, and each change is then what its two rows make it.
//!
//! | The old row | and a new row that passes | and none that does |
//! |---|---|---|
//! | is absent, or filtered out | insert | nothing |
//! | passes | update, or a delete and an insert if the key differs | delete |
//! | is not known, or fails | the same, without the old row | delete, by key |
//!
//! A new row that fails is a [`Failure`], and the row's last good version stays.

use std::borrow::Cow;
use std::collections::BTreeMap;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use pipeline_api::{Change, ChangeBatch, Changes, Op, Result, RowError};

use pipeline_expressions::Compiled;

use super::{Key, Transform};
use crate::failure::Failure;

const NO_OLD_ROW: &str = "the change does not hold its whole old row";
const NO_OLD_ROW_FIX: &str =
    "on PostgreSQL, give the table REPLICA IDENTITY FULL, then use `pipeline resnapshot FILE --skip-log`";

pub fn lacks_old_row(row: usize) -> RowError {
    RowError { row, column: None, cause: NO_OLD_ROW.to_owned(), fix: Some(NO_OLD_ROW_FIX.to_owned()) }
}

/// For an update or a delete of a row that is known by a value such as `NOW()`.
pub fn unstable_row(row: usize) -> RowError {
    let cause = "the change cannot find its old row, which is known by a value that differs in each change".to_owned();
    RowError {
        row,
        column: None,
        cause,
        fix: Some("identify, group and aggregate rows only by what they hold".to_owned()),
    }
}

pub struct Applied {
    pub batch: ChangeBatch,
    /// For each change, the index of the one that it came from. Empty unless a column is watched.
    pub origins: Vec<u32>,
    /// The watched column for every input row, filtered out or not.
    pub watched: Option<ArrayRef>,
    pub failures: Vec<Failure>,
}

/// How much of a row is evaluated and delivered.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    None,
    Key,
    Whole,
}

/// The projected rows of a batch.
struct Rows {
    projected: ChangeBatch,
    /// For each input row, its use and its number in `projected`.
    places: Vec<(Use, u32)>,
    /// By input row.
    faults: BTreeMap<u32, RowError>,
}

#[derive(Clone, Copy)]
enum Old {
    Absent,
    Whole(u32),
    /// With the row that holds its key.
    Unknown(u32),
}

impl Transform {
    /// `watched` is an output column.
    pub fn apply(&self, batch: &ChangeBatch, watched: Option<usize>) -> Result<Applied> {
        self.clock.tick();
        let arrays = batch.rows.columns().iter().cloned().chain(self.extras.iter().map(|extra| extra.values(batch)));
        let inputs = RecordBatch::try_new(self.inputs.clone(), arrays.collect())?;
        let watched =
            watched.map(|column| self.columns[column].evaluate(&inputs)).transpose()?.map(|evaluated| evaluated.values);
        let rows = self.project(batch, &inputs)?;
        if matches!(batch.changes, Changes::Read { .. }) && rows.faults.is_empty() {
            let passed = (0..).zip(&rows.places).filter(|(_, (used, _))| *used == Use::Whole).map(|(row, _)| row);
            let origins = if watched.is_some() { passed.collect() } else { Vec::new() };
            return Ok(Applied { batch: rows.projected, origins, watched, failures: Vec::new() });
        }
        let mut changes = Vec::with_capacity(batch.len());
        let mut origins = Vec::new();
        let mut failures = Vec::new();
        for (change, index) in batch.iter().zip(0..) {
            if let Err(unfit) = self.revise(change, &rows, &mut changes) {
                failures.push(Failure::new(&rows.projected, change, unfit));
            }
            if watched.is_some() {
                origins.resize(changes.len(), index);
            }
        }
        let mut output = ChangeBatch::gather(&self.output, &rows.projected.rows, changes.into_iter())?;
        if matches!(batch.changes, Changes::Read { .. }) {
            output.changes = batch.changes.clone();
        }
        Ok(Applied { batch: output, origins, watched, failures })
    }

    /// Leaves out the changes that have a placeholder where an expression needs the value. Their keys' next changes
    /// stand for them. Of the others, only those that pass a placeholder on stay marked.
    pub fn without_unknown_inputs<'a>(&self, batch: &'a ChangeBatch) -> Result<Cow<'a, ChangeBatch>> {
        let Changes::Logged(changes) = &batch.changes else { return Ok(Cow::Borrowed(batch)) };
        if changes.iter().all(|change| change.unknown_columns == 0) {
            return Ok(Cow::Borrowed(batch));
        }
        let bits = |part: &Compiled| {
            let columns = part.inputs.iter().filter(|input| **input < self.input.columns.len());
            columns.fold(0, |bits, column| bits | Change::column_bit(*column))
        };
        let mut passed = 0;
        let mut evaluated = self.filter.as_ref().map_or(0, |(_, filter)| bits(filter));
        for (index, column) in self.columns.iter().enumerate() {
            if column.as_input().is_some() && !self.output.key.contains(&index) {
                passed |= bits(column);
            } else {
                evaluated |= bits(column);
            }
        }
        let kept = batch.iter().filter(|change| change.unknown_columns & evaluated == 0);
        let kept = kept.map(|change| Change { unknown_columns: change.unknown_columns & passed, ..change });
        ChangeBatch::gather(&batch.schema, &batch.rows, kept).map(Cow::Owned)
    }

    /// An upsert counts as one, where its key alone can take the row before it out.
    fn lacks_old_row(&self, change: &Change) -> bool {
        change.lacks_old_row()
            || (change.may_replace && self.key != Key::Other && !self.retracts_by_value && !self.is_soft_delete)
    }

    /// Which rows are needed, and those on which the filter fails.
    fn select(&self, batch: &ChangeBatch, inputs: &RecordBatch) -> Result<(Vec<Use>, BTreeMap<u32, RowError>)> {
        let mut uses = vec![Use::Whole; inputs.num_rows()];
        let mut faults = BTreeMap::new();
        if let Some((key, filter)) = &self.filter {
            let evaluated = filter.evaluate(inputs)?;
            uses = evaluated
                .values
                .as_boolean()
                .iter()
                .map(|passes| if passes == Some(true) { Use::Whole } else { Use::None })
                .collect();
            for (row, cause) in evaluated.failures {
                uses[row] = Use::Key;
                faults.insert(
                    row as u32,
                    RowError { row, column: None, cause: format!("in `{key}`, {cause}"), fix: None },
                );
            }
        }
        let Changes::Logged(changes) = &batch.changes else { return Ok((uses, faults)) };
        for change in changes.iter().filter(|change| self.lacks_old_row(change)) {
            let used = &mut uses[change.key_row()];
            let is_undecided = !self.is_filter_by_key && *used == Use::None;
            if is_undecided || (change.is_partial && *used == Use::Whole) {
                *used = Use::Key;
            }
            if change.is_partial && !self.is_filter_by_key {
                faults.remove(&(change.key_row() as u32));
            }
        }
        Ok((uses, faults))
    }

    fn project(&self, batch: &ChangeBatch, inputs: &RecordBatch) -> Result<Rows> {
        let (mut uses, mut faults) = self.select(batch, inputs)?;
        let needed: Vec<u32> = (0..).zip(&uses).filter(|(_, used)| **used != Use::None).map(|(row, _)| row).collect();
        let inputs = match needed.len() == uses.len() {
            true => inputs.clone(),
            false => filter_record_batch(
                inputs,
                &BooleanArray::from(uses.iter().map(|used| *used != Use::None).collect::<Vec<_>>()),
            )?,
        };
        let mut arrays = Vec::new();
        for (index, (compiled, column)) in self.columns.iter().zip(&self.output.columns).enumerate() {
            let mut evaluated = compiled.evaluate(&inputs)?;
            let is_key = self.output.key.contains(&index);
            if is_key && !column.nullable && evaluated.values.null_count() > 0 {
                let nulls = (0..needed.len()).filter(|&row| evaluated.values.is_null(row));
                evaluated.failures.extend(nulls.map(|row| (row, "a key column is NULL")).collect::<Vec<_>>());
            }
            for (row, cause) in
                evaluated.failures.into_iter().filter(|(row, _)| is_key || uses[needed[*row] as usize] == Use::Whole)
            {
                faults.entry(needed[row]).or_insert_with(|| RowError::new(row, &column.name, cause));
            }
            arrays.push(evaluated.values);
        }
        // An old row that fails says nothing but its key.
        for old in batch.iter().take(if faults.is_empty() { 0 } else { usize::MAX }).filter_map(|change| change.old) {
            if faults.contains_key(&old) {
                uses[old as usize] = Use::Key;
            }
        }
        if uses.contains(&Use::Key) {
            let is_key_alone =
                BooleanArray::from(needed.iter().map(|&row| uses[row as usize] == Use::Key).collect::<Vec<_>>());
            for (_, array) in arrays.iter_mut().enumerate().filter(|(index, _)| !self.output.key.contains(index)) {
                *array = arrow_select::nullif::nullif(array, &is_key_alone)?;
            }
        }
        let mut places: Vec<(Use, u32)> = uses.into_iter().map(|used| (used, 0)).collect();
        (0..).zip(needed).for_each(|(place, row)| places[row as usize].1 = place);
        let changes = if matches!(batch.changes, Changes::Read { .. }) {
            batch.changes.clone()
        } else {
            Changes::Logged(Vec::new())
        };
        let projected = ChangeBatch {
            schema: self.output.clone(),
            rows: RecordBatch::try_new(self.output.arrow(), arrays)?,
            changes,
        };
        Ok(Rows { projected, places, faults })
    }

    /// Adds what the change becomes. An error names a projected row.
    fn revise(&self, change: Change, rows: &Rows, out: &mut Vec<Change>) -> Result<(), RowError> {
        let place = |row: u32| rows.places[row as usize];
        let fault = |row: Option<u32>| {
            row.and_then(|row| Some(RowError { row: place(row).1 as usize, ..rows.faults.get(&row)?.clone() }))
        };
        let (key_use, key_row) = rows.places[change.key_row()];
        let lacks_old_row = || lacks_old_row(key_row as usize);
        let old = match change.old.map(place) {
            _ if self.lacks_old_row(&change) && key_use == Use::None => Old::Absent,
            _ if change.lacks_old_row() && self.key == Key::Other => return Err(lacks_old_row()),
            _ if self.lacks_old_row(&change) => Old::Unknown(key_row),
            Some((Use::Whole, row)) => Old::Whole(row),
            Some((Use::Key, row)) if !self.retracts_by_value => Old::Unknown(row),
            _ => Old::Absent,
        };
        if self.has_unstable_key
            && !self.is_soft_delete
            && let Old::Whole(row) | Old::Unknown(row) = old
            && change.op != Op::Insert
        {
            return Err(unstable_row(row as usize));
        }
        let keys = || self.output.key.iter().map(|&index| rows.projected.rows.column(index));
        let has_key = |row: u32| self.key == Key::Same || keys().all(|values| values.is_valid(row as usize));
        let remove = |out: &mut Vec<Change>| {
            let (row, is_partial) = match old {
                Old::Whole(row) => (Some(row), false),
                Old::Unknown(_) if self.is_soft_delete => return Err(fault(change.old).unwrap_or_else(lacks_old_row)),
                Old::Unknown(row) if has_key(row) => (Some(row), self.output.key.len() < self.columns.len()),
                _ => return Ok(()),
            };
            out.push(match self.is_soft_delete {
                true => Change { op: Op::Insert, old: None, new: row, is_partial, ..change },
                false => Change { op: Op::Delete, old: row, new: None, is_partial, ..change },
            });
            Ok(())
        };
        let has_same_key =
            |old: u32, new: u32| self.key != Key::Other || keys().all(|values| is_same(values, old, new));
        if let Some(unfit) = fault(change.new) {
            // No later change could find an old row whose key is given up here.
            let has_moved = matches!(old, Old::Whole(old) if !has_same_key(old, unfit.row as u32));
            if has_moved || (self.retracts_by_value && matches!(old, Old::Whole(_))) {
                remove(out)?;
            }
            return Err(unfit);
        }
        let Some((Use::Whole, new)) = change.new.map(place) else { return remove(out) };
        match old {
            Old::Whole(old) if has_same_key(old, new) => out.push(Change { old: Some(old), new: Some(new), ..change }),
            Old::Unknown(old) if has_same_key(old, new) => out.push(Change { old: None, new: Some(new), ..change }),
            _ => {
                remove(out)?;
                let op = if change.op == Op::Read { Op::Read } else { Op::Insert };
                out.push(Change { op, old: None, new: Some(new), ..change });
            }
        }
        Ok(())
    }
}

fn is_same(values: &ArrayRef, a: u32, b: u32) -> bool {
    values.slice(a as usize, 1) == values.slice(b as usize, 1)
}
