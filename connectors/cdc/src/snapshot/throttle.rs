//! Keeps a snapshot under a number of rows a second.
//!
//! A read is never slowed, since that would keep its view open for longer. The next one waits instead.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use arrow_array::RecordBatch;
use pipeline_api::{Result, UnreadableRecord};

use crate::RowSink;

/// Time that was not used counts for this long, which makes up for the time that reads take.
const CREDIT_MICROS: u64 = 500_000;

pub struct Pace {
    rows_per_second: u64,
    start: Instant,
    /// When the rows so far have been paid for, in microseconds from the start.
    paid_at: AtomicU64,
}

impl Pace {
    pub fn new(rows_per_second: u64) -> Self {
        Self { rows_per_second, start: Instant::now(), paid_at: AtomicU64::new(0) }
    }

    fn now(&self) -> u64 {
        self.start.elapsed().as_micros() as u64
    }

    pub fn allows_read(&self) -> bool {
        self.paid_at.load(Ordering::Relaxed) <= self.now()
    }

    fn charge(&self, rows: usize) {
        self.paid_at.fetch_max(self.now().saturating_sub(CREDIT_MICROS), Ordering::Relaxed);
        self.paid_at.fetch_add((rows as u64 * 1_000_000).div_ceil(self.rows_per_second), Ordering::Relaxed);
    }
}

/// Charges for the rows that pass.
pub struct Paced<'a>(pub &'a mut dyn RowSink, pub Option<Arc<Pace>>);

impl RowSink for Paced<'_> {
    fn accept(&mut self, rows: RecordBatch) -> Result<bool> {
        self.1.iter().for_each(|pace| pace.charge(rows.num_rows()));
        self.0.accept(rows)
    }

    fn reject(&mut self, row: UnreadableRecord) -> Result<()> {
        self.0.reject(row)
    }
}
