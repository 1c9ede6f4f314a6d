//! A run's figures: the engine keeps them current, and the display, the state and HTTP show them.

mod claim;
pub mod http;
mod metrics;
mod status;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

pub use claim::{CLAIM_TIMEOUT, Claim};
pub use status::{Committed, Copy, HeldBackTable, PartitionWatermark, Phase, Status, Table, Watermark, now, seconds};

use pipeline_api::lock;

use pipeline_plan::config::Pipeline;

pub struct Monitor {
    figures: Mutex<Figures>,
    stall_timeout: Duration,
}

pub struct Figures {
    pub status: Status,
    /// The sinks have everything up to this [`pipeline_api::Step::offset`].
    pub delivered_offset: u64,
    /// When it last got work done, or had none.
    pub progressed_at: Instant,
    meters: BTreeMap<String, Arc<Meter>>,
}

impl Monitor {
    pub fn new(pipeline: &Pipeline) -> Self {
        let last_commits = pipeline.sinks.iter().map(|sink| (sink.key.clone(), None)).collect();
        let status =
            Status { pipeline: pipeline.name.clone(), phase: Phase::Connecting, last_commits, ..Status::default() };
        let figures = Figures { status, delivered_offset: 0, progressed_at: Instant::now(), meters: BTreeMap::new() };
        Self { figures: Mutex::new(figures), stall_timeout: pipeline.stall_timeout }
    }

    pub fn figures(&self) -> MutexGuard<'_, Figures> {
        lock(&self.figures)
    }

    pub fn meter(&self, stage: &str) -> Arc<Meter> {
        self.figures().meters.entry(stage.to_owned()).or_default().clone()
    }

    pub fn is_healthy(&self) -> bool {
        let figures = self.figures();
        let phase = figures.status.phase;
        phase == Phase::Standby || (phase.is_running() && figures.progressed_at.elapsed() <= self.stall_timeout)
    }

    pub fn status(&self) -> Status {
        let healthy = self.is_healthy();
        let figures = self.figures();
        let backpressure_seconds =
            figures.meters.iter().map(|(stage, meter)| (stage.clone(), meter.read().as_secs_f64())).collect();
        let mut status = Status { healthy, updated_at: now(), backpressure_seconds, ..figures.status.clone() };
        status.measure_lag();
        status
    }
}

impl Figures {
    /// Everything up to `offset` has been delivered, which is all that the log held at `time`.
    pub fn delivered(&mut self, offset: u64, time: Option<f64>) {
        (self.status.error, self.progressed_at) = (None, Instant::now());
        self.delivered_offset = self.delivered_offset.max(offset);
        self.status.delivered_until = time.or(self.status.delivered_until);
    }
}

/// Adds up the time that a stage is at work. A stage that hangs shows at once.
#[derive(Default)]
pub struct Meter(Mutex<(Duration, Option<Instant>)>);

pub struct Working<'a>(&'a Meter);

impl Meter {
    pub fn start(&self) -> Working<'_> {
        lock(&self.0).1 = Some(Instant::now());
        Working(self)
    }

    fn read(&self) -> Duration {
        let (total, since) = *lock(&self.0);
        total + since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl Drop for Working<'_> {
    fn drop(&mut self) {
        let total = self.0.read();
        *lock(&self.0.0) = (total, None);
    }
}
