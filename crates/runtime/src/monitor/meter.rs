//! Adds up the time that a stage is at work, which shows where backpressure comes from.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use pipeline_api::lock;

#[derive(Default)]
pub struct Meter(Mutex<Times>);

#[derive(Default, Clone, Copy)]
struct Times {
    finished: Duration,
    working_since: Option<Instant>,
}

/// The stage counts as working until this is dropped.
pub struct Working<'a>(&'a Meter);

impl Meter {
    pub fn start(&self) -> Working<'_> {
        lock(&self.0).working_since = Some(Instant::now());
        Working(self)
    }

    /// The total includes work that is under way, so a stage that hangs shows at once.
    pub fn total(&self) -> Duration {
        let times = *lock(&self.0);
        times.finished + times.working_since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl Drop for Working<'_> {
    fn drop(&mut self) {
        let Self(meter) = self;
        let finished = meter.total();
        *lock(&meter.0) = Times { finished, working_since: None };
    }
}
