//! Collects an operator's rows, given as cells, into batches.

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

impl Results {
    /// Adds an insert, an update or a delete with this event time. Each row has a cell for every column of the raw
    /// results. If the two are equal, nothing is added.
    pub fn push(&mut self, old: Option<&[u8]>, new: Option<&[u8]>, time: i64) {
        let time = ChangeTime { time, watermark: self.watermark() };
        self.builder.push(old, new, time, self.sequence);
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
    errors: Vec<RowError>,
    bytes: usize,
}

impl BatchBuilder {
    pub fn new(schema: &Arc<TableSchema>) -> Self {
        Self {
            schema: schema.clone(),
            rows: RowsBuilder::new(schema),
            changes: Vec::new(),
            times: Vec::new(),
            errors: Vec::new(),
            bytes: 0,
        }
    }

    pub fn push(&mut self, old: Option<&[u8]>, new: Option<&[u8]>, time: ChangeTime, sequence: u64) {
        if old == new {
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
        if self.changes.is_empty() {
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
        let mut failures = Vec::new();
        let mut batch = remove_failed_rows(raw, self.errors, &mut failures)?;
        if let Some(transform) = transform {
            let transformed = transform.apply(&batch, None)?;
            failures.extend(transformed.failures);
            batch = transformed.batch;
        }

        let mut changes = Vec::with_capacity(batch.len());
        let mut times = Vec::with_capacity(batch.len());
        let now = now_micros();
        for change in batch.iter() {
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
