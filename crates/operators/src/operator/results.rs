//! Collects an operator's rows, given as cells, into batches.

use std::ops::Range;
use std::sync::Arc;

use pipeline_api::{Change, ChangeBatch, Changes, Op, Result, RowError, RowsBuilder, TableSchema, now_micros};
use pipeline_state::bytes::Cursor;

use crate::cell;
use crate::failure::{Failure, remove_failed_rows};
use crate::time::{BEGINNING, ChangeTime};
use crate::transform::Transform;

const FULL_ROWS: usize = 8192;
const FULL_BYTES: usize = 2 << 20;

/// Changes of an operator's table, or of a late table.
pub struct ResultBatch {
    pub batch: ChangeBatch,
    /// There is one for each change.
    pub times: Vec<ChangeTime>,
    pub failures: Vec<Failure>,
}

/// A raw result, with a cell for every column.
#[derive(Debug, Clone, PartialEq)]
pub struct TimedRow {
    pub cells: Vec<u8>,
    pub time: i64,
}

/// An insert, an update or a delete of a raw result.
#[derive(Debug, Clone)]
pub struct ResultChange {
    pub old: Option<TimedRow>,
    pub new: Option<TimedRow>,
}

/// Where an operator puts its raw results, which then go through the block's projection and filter.
pub struct Results {
    transform: Arc<Transform>,
    builder: BatchBuilder,
    /// See [`super::OperatorProperties::result_lag`].
    lag: i64,
    /// The batches that the runner has yet to take.
    pub(crate) batches: Vec<ResultBatch>,
    /// Every timer up to this time has fired.
    pub(crate) fired_until: i64,
    /// The [`Change::sequence`] of the change that is being worked on, which its results inherit.
    pub(crate) sequence: u64,
}

/// When a result was made, for one that is pushed later.
#[derive(Debug, Clone, Copy)]
pub struct Stamp {
    watermark: i64,
    sequence: u64,
}

impl Results {
    /// Adds an insert, an update or a delete with this event time. Each row has a cell for every column of the raw
    /// results. If the two are equal, nothing is added.
    pub fn push(&mut self, old: Option<&[u8]>, new: Option<&[u8]>, time: i64) {
        self.builder.push(old, new, ChangeTime::new(time, self.watermark()), self.sequence);
    }

    pub fn stamp(&self) -> Stamp {
        Stamp { watermark: self.watermark(), sequence: self.sequence }
    }

    /// Does as [`Self::push`] would have done at the time of `stamp`.
    pub fn push_stamped(&mut self, old: Option<&[u8]>, new: Option<&[u8]>, time: i64, stamp: Stamp) {
        self.builder.push(old, new, ChangeTime::new(time, stamp.watermark), stamp.sequence);
    }

    /// Whether the block has a filter that treats two raw results alike if they differ only in these columns.
    pub fn can_probe(&self, varying: &[usize]) -> bool {
        self.transform.has_filter_without(varying)
    }

    /// For each of these raw results, whether pushing it could have any effect. Nothing is pushed.
    pub fn probe(&self, rows: impl Iterator<Item = Vec<u8>>) -> Result<Vec<bool>> {
        let mut builder = BatchBuilder::new(&self.transform.input);
        rows.for_each(|cells| _ = builder.add_row(&cells));
        let mut passes = self.transform.may_pass(&builder.rows.finish()?)?;
        builder.errors.iter().for_each(|error| passes[error.row] = true);
        Ok(passes)
    }

    /// Adds changes that take effect at once. The deletes among them go out first, so that a key which the block's
    /// `primary-keys` make can pass from one row to another.
    pub fn push_together(&mut self, changes: impl IntoIterator<Item = ResultChange>) {
        self.push_together_at(changes, self.watermark());
    }

    /// `watermark` is that of the operator's table when the first of the changes was made.
    pub(crate) fn push_together_at(&mut self, changes: impl IntoIterator<Item = ResultChange>, watermark: i64) {
        let first = self.builder.changes.len();
        for ResultChange { old, new } in changes {
            let Some(time) = new.as_ref().or(old.as_ref()).map(|row| row.time) else { continue };
            let time = ChangeTime { time, old_time: old.as_ref().map_or(time, |old| old.time), watermark };
            let [old, new] = [&old, &new].map(|row| row.as_ref().map(|row| &row.cells[..]));
            self.builder.push(old, new, time, self.sequence);
        }
        if self.builder.changes.len() > first + 1 {
            self.builder.simultaneous.push(first..self.builder.changes.len());
        }
    }

    /// Reports a result that cannot be made. It stops the run, or becomes a dead letter.
    pub fn fail(&mut self, column: &str, cause: &str) {
        self.builder.failures.push(Failure::of_result(&self.builder.schema.id, column, cause));
    }

    /// Adds an update that has no old row. It replaces the result with its key, or deletes that if it is filtered out.
    /// Results with no key have been emptied in the sinks, so there it is an insert.
    pub fn restate(&mut self, cells: &[u8], time: i64) {
        self.push(None, Some(cells), time);
        if let Some(change) = self.builder.changes.last_mut().filter(|_| !self.transform.output.key.is_empty()) {
            change.op = Op::Update;
        }
    }

    /// Whether the piece of work should end. More results can still be pushed.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.builder.changes.len() >= FULL_ROWS || self.builder.bytes >= FULL_BYTES
    }

    pub(crate) fn new(transform: &Arc<Transform>, lag: i64) -> Self {
        Self {
            transform: transform.clone(),
            builder: BatchBuilder::new(&transform.input),
            lag,
            batches: Vec::new(),
            fired_until: BEGINNING,
            sequence: 0,
        }
    }

    /// The watermark of the operator's own table.
    #[inline]
    pub(crate) fn watermark(&self) -> i64 {
        self.fired_until.saturating_sub(self.lag)
    }

    pub(super) fn transform(&self) -> &Arc<Transform> {
        &self.transform
    }

    /// Goes on with other columns. No result may be waiting.
    pub(crate) fn set_transform(&mut self, transform: &Arc<Transform>) {
        self.transform = transform.clone();
        self.builder = BatchBuilder::new(&transform.input);
    }

    pub(super) fn take_builder(&mut self) -> Option<BatchBuilder> {
        self.builder.take()
    }
}

/// One batch in the making.
pub struct BatchBuilder {
    schema: Arc<TableSchema>,
    rows: RowsBuilder,
    /// Until the batch is finished, a change's position is its index here.
    changes: Vec<Change>,
    times: Vec<ChangeTime>,
    /// The indexes of the changes that were [pushed together](Results::push_together), in order.
    simultaneous: Vec<Range<usize>>,
    errors: Vec<RowError>,
    failures: Vec<Failure>,
    bytes: usize,
}

impl BatchBuilder {
    pub fn new(schema: &Arc<TableSchema>) -> Self {
        Self {
            schema: schema.clone(),
            rows: RowsBuilder::new(schema),
            changes: Vec::new(),
            times: Vec::new(),
            simultaneous: Vec::new(),
            errors: Vec::new(),
            failures: Vec::new(),
            bytes: 0,
        }
    }

    pub fn push(&mut self, old: Option<&[u8]>, new: Option<&[u8]>, time: ChangeTime, sequence: u64) {
        if old == new && time.old_time == time.time {
            return;
        }
        let op = match (old, new) {
            (None, _) => Op::Insert,
            (_, None) => Op::Delete,
            _ => Op::Update,
        };
        let old = old.map(|cells| self.add_row(cells));
        let new = new.map(|cells| self.add_row(cells));
        self.changes.push(Change { op, old, new, position: self.changes.len() as u64, sequence, ..Change::default() });
        self.times.push(time);
    }

    fn add_row(&mut self, cells: &[u8]) -> u32 {
        let row = self.rows.rows();
        let mut cursor = Cursor::new(cells);
        for (builder, column) in self.rows.columns.iter_mut().zip(&self.schema.columns) {
            if let Err(cause) = cell::push(builder, &column.ty, cell::next(&mut cursor)) {
                self.errors.push(RowError::new(row, &column.name, cause));
            }
        }
        self.bytes += cells.len();
        row as u32
    }

    /// Returns what has been pushed, if anything has, and starts again.
    pub fn take(&mut self) -> Option<Self> {
        if self.changes.is_empty() && self.failures.is_empty() {
            return None;
        }
        let empty = Self::new(&self.schema);
        Some(std::mem::replace(self, empty))
    }

    /// `keeps` is asked, in order, about each change that has passed the transform. It is given the change's index as it
    /// was pushed.
    pub fn finish(
        mut self,
        transform: Option<&Transform>,
        mut keeps: impl FnMut(usize) -> Result<bool>,
    ) -> Result<ResultBatch> {
        let rows = self.rows.finish()?;
        let raw = ChangeBatch { schema: self.schema, rows, changes: Changes::Logged(self.changes) };
        let mut failures = self.failures;
        let mut batch = remove_failed_rows(raw, self.errors, &mut failures)?;
        if let Some(transform) = transform {
            let transformed = transform.apply(&batch, None)?;
            failures.extend(transformed.failures);
            batch = transformed.batch;
        }

        let mut passed = Vec::from_iter(batch.iter());
        for indexes in self.simultaneous {
            let place = |index: usize| passed.partition_point(|change| (change.position as usize) < index);
            let places = place(indexes.start)..place(indexes.end);
            passed[places].sort_by_key(|change| change.op != Op::Delete);
        }

        let mut changes = Vec::with_capacity(passed.len());
        let mut times = Vec::with_capacity(passed.len());
        let now = now_micros();
        for change in passed {
            let index = change.position as usize;
            if keeps(index)? {
                times.push(self.times[index]);
                changes.push(Change { position: 0, time: now, ..change });
            }
        }
        let batch = ChangeBatch::gather(&batch.schema, &batch.rows, changes.into_iter())?;
        Ok(ResultBatch { batch, times, failures })
    }
}
