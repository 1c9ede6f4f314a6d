//! The clock that expressions read.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use pipeline_core::now_micros;

/// NOW(), CURRENT_DATE and the like read this and not the system's clock, so that they agree within a row.
#[derive(Debug, Clone, Default)]
pub struct Clock(Arc<AtomicI64>);

impl Clock {
    /// Sets the clock to the system's time, in whole milliseconds.
    pub fn tick(&self) {
        self.0.store(now_micros() / 1000 * 1000, Ordering::Relaxed);
    }

    pub(crate) fn instant(&self) -> i64 {
        self.0.load(Ordering::Relaxed)
    }
}
