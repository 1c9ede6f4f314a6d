//! Keeps a snapshot under a number of rows a second.
//!
//! A read is never slowed, since that would keep its view open for longer. The next one waits instead.
//! A read disturbs the database's other clients for as long as it runs, so each is as short as the rate allows.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use std::time::Duration;

use arrow_array::RecordBatch;
use pipeline_api::{Result, UnreadableRecord};
use tokio::time::Instant;

use crate::database::RowSink;

/// Time that was not used counts for this long, which makes up for the time that reads take.
const CREDIT_MICROS: u64 = 500_000;
/// A read takes at least the rows of this time, and at most those of half the credit.
const SHORTEST_READ_MICROS: u64 = 5_000;
/// A smaller read would cost the database more for its transaction than for its rows.
const FEWEST_ROWS: u64 = 250;

pub struct Throttle {
    rows_per_second: u64,
    start: Instant,
    /// When the next read may begin, in microseconds from the start.
    next_read_at: AtomicU64,
}

impl Throttle {
    pub fn new(rows_per_second: u64) -> Self {
        Self { rows_per_second, start: Instant::now(), next_read_at: AtomicU64::new(0) }
    }

    fn elapsed_micros(&self) -> u64 {
        self.start.elapsed().as_micros() as u64
    }

    pub fn allows_read(&self) -> bool {
        self.next_read_at.load(Ordering::Relaxed) <= self.elapsed_micros()
    }

    /// When the next read may begin, if that is not now.
    pub fn opens_at(&self) -> Option<Instant> {
        (!self.allows_read()).then(|| self.start + Duration::from_micros(self.next_read_at.load(Ordering::Relaxed)))
    }

    /// Whether the reads so far have fallen well behind the rate, as those of a distant database do.
    pub fn is_behind(&self) -> bool {
        self.unused_micros() >= CREDIT_MICROS / 2
    }

    /// How many rows the next read should have.
    pub fn rows_to_read(&self) -> u64 {
        let rows_in = |micros: u64| self.rows_per_second.saturating_mul(micros).div_ceil(1_000_000);
        let due = rows_in((self.unused_micros() / 2).max(SHORTEST_READ_MICROS));
        due.max(FEWEST_ROWS).min(rows_in(CREDIT_MICROS / 2))
    }

    fn unused_micros(&self) -> u64 {
        self.elapsed_micros().saturating_sub(self.next_read_at.load(Ordering::Relaxed))
    }

    fn count_rows(&self, rows: usize) {
        let oldest_credit = self.elapsed_micros().saturating_sub(CREDIT_MICROS);
        let cost = (rows as u64 * 1_000_000).div_ceil(self.rows_per_second);
        self.next_read_at.fetch_max(oldest_credit, Ordering::Relaxed);
        self.next_read_at.fetch_add(cost, Ordering::Relaxed);
    }
}

/// Counts the rows that pass on their way to another sink.
pub struct ThrottledSink<'a> {
    pub sink: &'a mut dyn RowSink,
    pub throttle: Option<Arc<Throttle>>,
}

impl RowSink for ThrottledSink<'_> {
    fn accept(&mut self, rows: RecordBatch) -> Result<bool> {
        if let Some(throttle) = &self.throttle {
            throttle.count_rows(rows.num_rows());
        }
        self.sink.accept(rows)
    }

    fn reject(&mut self, row: UnreadableRecord) -> Result<()> {
        self.sink.reject(row)
    }
}
