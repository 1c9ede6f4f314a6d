//! The figures of one run, shared between the engine and whatever shows them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use pipeline_api::lock;
use pipeline_plan::config::Pipeline;

use super::history::{History, Sample};
use super::meter::Meter;
use super::status::{Phase, Status, now};

/// How far the source's log has been read.
#[derive(Debug, Clone, Copy)]
pub struct LogPoint {
    /// See [`pipeline_api::Step::offset`].
    pub offset: u64,
    /// The log held nothing more at this time, if that is known.
    pub time: Option<f64>,
}

pub struct Monitor {
    figures: Mutex<Figures>,
    stall_timeout: Duration,
}

pub struct Figures {
    pub status: Status,
    /// The sinks have everything up to this [`pipeline_api::Step::offset`].
    pub delivered_offset: u64,
    /// When the run last got work done, or had none.
    pub progressed_at: Instant,
    pub(super) history: History,
    meters: BTreeMap<String, Arc<Meter>>,
}

impl Monitor {
    pub fn new(pipeline: &Pipeline) -> Self {
        let last_commits = pipeline.sinks.iter().map(|sink| (sink.key.clone(), None)).collect();
        let status = Status {
            pipeline: pipeline.name.clone(),
            source: pipeline.source_type.to_owned(),
            phase: Phase::Connecting,
            last_commits,
            ..Status::default()
        };
        let figures = Figures {
            status,
            delivered_offset: 0,
            progressed_at: Instant::now(),
            history: History::default(),
            meters: BTreeMap::new(),
        };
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
            figures.meters.iter().map(|(stage, meter)| (stage.clone(), meter.total().as_secs_f64())).collect();
        let mut status = Status { healthy, updated_at: now(), backpressure_seconds, ..figures.status.clone() };
        status.measure_lag();
        status.set_table_phases();
        status
    }
}

impl Figures {
    pub(super) fn record_sample(&mut self) {
        self.status.measure_lag();
        self.history.add(Sample { time: now(), changes: self.status.changes, lag_seconds: self.status.lag_seconds });
    }

    /// Records that the sinks have everything up to `point`.
    pub fn delivered(&mut self, point: LogPoint) {
        self.status.error = None;
        self.progressed_at = Instant::now();
        self.delivered_offset = self.delivered_offset.max(point.offset);
        self.status.delivered_until = point.time.or(self.status.delivered_until);
    }
}
