//! The last minutes of a run's rate and lag, so that the status page has full charts when it opens.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Serialize;

pub const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// This is ten minutes.
const MAX_SAMPLES: usize = 600;

#[derive(Debug, Clone, Serialize)]
pub struct Sample {
    /// In seconds since 1970.
    pub time: f64,
    /// Rows and changes that have come from the source since the run began.
    pub changes: u64,
    pub lag_seconds: Option<f64>,
}

/// The oldest sample comes first.
#[derive(Default, Serialize)]
pub struct History(VecDeque<Sample>);

impl History {
    pub fn add(&mut self, sample: Sample) {
        if self.0.len() == MAX_SAMPLES {
            self.0.pop_front();
        }
        self.0.push_back(sample);
    }
}
