//! Collects an operator's rows, given as cells, into batches.

use std::sync::Arc;

use pipeline_api::{Change, ChangeBatch, Changes, Op, Result, RowError, RowsBuilder, TableSchema, now_micros};

use pipeline_state::bytes::Cursor;
use super::cell;
use crate::failure::Failure;
use crate::failure::sift;
use crate::transform::Transform;

const FULL_ROWS: usize = 8192;
const FULL_BYTES: usize = 2 << 20;

/// A change's place in event time.
#[derive(Debug, Clone, Copy)]
pub struct Stamp {
    pub time: i64,
    /// Its table's watermark before it.
    pub watermark: i64,
}

/// Changes of an operator's table, or of a late table.
pub struct Produced {
    pub batch: ChangeBatch,
    /// One for each change.
    pub stamps: Vec<Stamp>,
    pub failures: Vec<Failure>,
}

pub struct Results {
    pub schema: Arc<TableSchema>,
    rows: RowsBuilder,
    /// Until the batch is finished, a change's position is its index here.
    changes: Vec<Change>,
    stamps: Vec<Stamp>,
    unfit: Vec<RowError>,
    bytes: usize,
}

impl Results {
    pub fn new(schema: &Arc<TableSchema>) -> Self {
        Self {
            schema: schema.clone(),
            rows: RowsBuilder::new(schema),
            changes: Vec::new(),
            stamps: Vec::new(),
            unfit: Vec::new(),
            bytes: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.changes.len() >= FULL_ROWS || self.bytes >= FULL_BYTES
    }

    /// Each row has a cell for every column.
    pub fn push(&mut self, old: Option<&[u8]>, new: Option<&[u8]>, stamp: Stamp, sequence: u64) {
        let op = match (old, new) {
            _ if old == new => return,
            (None, _) => Op::Insert,
            (_, None) => Op::Delete,
            _ => Op::Update,
        };
        let [old, new] = [old, new].map(|cells| cells.map(|cells| self.add_row(cells)));
        self.changes.push(Change { op, old, new, position: self.changes.len() as u64, sequence, ..Change::default() });
        self.stamps.push(stamp);
    }

    fn add_row(&mut self, cells: &[u8]) -> u32 {
        let row = self.rows.rows();
        let mut cursor = Cursor(cells);
        for (builder, column) in self.rows.columns.iter_mut().zip(&self.schema.columns) {
            if let Err(cause) = cell::push(builder, &column.ty, cell::next(&mut cursor)) {
                self.unfit.push(RowError::new(row, &column.name, cause));
            }
        }
        self.bytes += cells.len();
        row as u32
    }

    /// `keeps` is asked, in order, about each change that has passed the transform. It gets the number of its push.
    pub fn finish(
        mut self,
        transform: Option<&Transform>,
        mut keeps: impl FnMut(usize) -> Result<bool>,
    ) -> Result<Produced> {
        let raw =
            ChangeBatch { schema: self.schema, rows: self.rows.finish()?, changes: Changes::Logged(self.changes) };
        let mut failures = Vec::new();
        let mut batch = sift(raw, self.unfit, &mut failures)?;
        if let Some(transform) = transform {
            let applied = transform.apply(&batch, None)?;
            failures.extend(applied.failures);
            batch = applied.batch;
        }
        let mut changes = Vec::with_capacity(batch.len());
        let mut stamps = Vec::with_capacity(batch.len());
        let time = now_micros();
        for change in batch.iter() {
            if keeps(change.position as usize)? {
                stamps.push(self.stamps[change.position as usize]);
                changes.push(Change { position: 0, time, ..change });
            }
        }
        Ok(Produced { batch: ChangeBatch::gather(&batch.schema, &batch.rows, changes.into_iter())?, stamps, failures })
    }
}
