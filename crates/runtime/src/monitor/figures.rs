//! The figures of one run, shared between the engine and whatever shows them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use pipeline_api::{Error, HeldBack, TableId, lock};
use pipeline_plan::config::Pipeline;

use super::history::{History, Sample};
use super::meter::Meter;
use super::status::{Phase, SinkStatus, Status, TableStatus, age, now};

/// How far the source's log has been read.
#[derive(Debug, Clone, Copy, Default)]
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
    /// Its tables change only through the methods here, which note that for the status file.
    pub status: Status,
    /// The tables that have changed since the status file's list was written. With `None`, any may have.
    pub(super) changed_tables: Option<BTreeSet<String>>,
    pub held_back_by_plan: Vec<HeldBack>,
    /// The sinks have everything up to this [`pipeline_api::Step::offset`].
    pub delivered_offset: u64,
    /// When the run last got work done, or had none.
    pub progressed_at: Instant,
    /// How far the last checkpoint has the log.
    reached: LogPoint,
    /// How far each follower has the log, while events wait in its queue.
    behind: BTreeMap<String, LogPoint>,
    pub(super) history: History,
    meters: BTreeMap<String, Arc<Meter>>,
}

impl Monitor {
    pub fn new(pipeline: &Pipeline) -> Self {
        let last_commits = pipeline.sinks.iter().map(|sink| (sink.key.clone(), None)).collect();
        let status = Status {
            pipeline: pipeline.name.clone(),
            source: pipeline.sources.type_names(),
            phase: Phase::Connecting,
            last_commits,
            sinks: pipeline.sinks.iter().map(|sink| (sink.key.clone(), SinkStatus::default())).collect(),
            ..Status::default()
        };
        let figures = Figures {
            status,
            changed_tables: None,
            held_back_by_plan: Vec::new(),
            delivered_offset: 0,
            progressed_at: Instant::now(),
            reached: LogPoint::default(),
            behind: BTreeMap::new(),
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
        self.shows_health(&self.figures())
    }

    fn shows_health(&self, figures: &Figures) -> bool {
        let phase = figures.status.phase;
        phase == Phase::Standby || (phase.is_running() && figures.progressed_at.elapsed() <= self.stall_timeout)
    }

    pub fn status(&self) -> Status {
        let mut figures = self.figures();
        let mut status = Status { tables: figures.status.tables.clone(), ..self.summary(&mut figures) };
        drop(figures);
        status.measure_lag();
        status.set_table_phases();
        status
    }

    /// This costs the same however many tables there are.
    pub fn status_without_tables(&self) -> Status {
        let mut status = self.summary(&mut self.figures());
        status.measure_lag();
        status
    }

    fn summary(&self, figures: &mut Figures) -> Status {
        let tables = std::mem::take(&mut figures.status.tables);
        let mut status = figures.status.clone();
        figures.status.tables = tables;

        status.healthy = self.shows_health(figures);
        status.updated_at = now();
        status.backpressure_seconds =
            figures.meters.iter().map(|(stage, meter)| (stage.clone(), meter.total().as_secs_f64())).collect();
        let of_sources = status.sources.values().map(|source| &source.error);
        let mut errors = of_sources.chain(status.sinks.values().map(|sink| &sink.error)).flatten();
        status.error = status.error.take().or_else(|| errors.next().cloned());
        status
    }
}

impl Figures {
    pub(super) fn record_sample(&mut self) {
        let lag_seconds = self.status.delivered_until.map(age);
        self.history.add(Sample { time: now(), changes: self.status.changes, lag_seconds });
    }

    pub fn table_mut(&mut self, id: &TableId) -> &mut TableStatus {
        if let Some(changed) = &mut self.changed_tables {
            changed.insert(id.to_string());
        }
        self.status.tables.entry(id.to_string()).or_default()
    }

    pub fn tables_mut(&mut self) -> &mut BTreeMap<String, TableStatus> {
        self.changed_tables = None;
        &mut self.status.tables
    }

    pub fn record_error(&mut self, error: &Error) {
        self.changed_tables = None;
        self.status.record_error(error);
    }

    /// Takes over what the previous run had delivered.
    pub fn carry_over(&mut self, delivered_until: Option<f64>) {
        self.reached.time = delivered_until;
        self.combine();
    }

    /// Records that everything up to `point` is in the sinks, or in their queues.
    pub fn delivered(&mut self, point: LogPoint) {
        self.status.error = None;
        self.progressed_at = Instant::now();
        self.reached =
            LogPoint { offset: self.reached.offset.max(point.offset), time: point.time.or(self.reached.time) };
        self.combine();
    }

    /// Records that a sink commits each checkpoint itself.
    pub fn lead(&mut self, key: &str) {
        self.behind.remove(key);
        *self.sink(key) = SinkStatus::default();
        self.combine();
    }

    /// Records the size of a follower's queue, before the checkpoint that has added to it counts as delivered.
    pub fn queued(&mut self, key: &str, bytes: u64) {
        self.sink(key).queued_bytes = Some(bytes);
        if bytes > 0 {
            self.behind.entry(key.to_owned()).or_insert(self.reached);
        }
    }

    /// Records that a follower has everything up to `point`, and that `bytes` are left in its queue.
    pub fn followed(&mut self, key: &str, point: LogPoint, bytes: u64) {
        self.sink(key).queued_bytes = Some(bytes);
        let earlier = self.behind.remove(key).unwrap_or_default();
        if bytes > 0 {
            let time = point.time.into_iter().chain(earlier.time).reduce(f64::max);
            self.behind.insert(key.to_owned(), LogPoint { offset: point.offset.max(earlier.offset), time });
        }
        self.combine();
    }

    pub fn follower_committed(&mut self, key: &str, has_changes: bool) {
        self.sink(key).error = None;
        if has_changes {
            self.progressed_at = Instant::now();
            self.status.last_commits.insert(key.to_owned(), Some(now()));
        }
    }

    pub fn follower_failed(&mut self, key: &str, error: &Error) {
        self.sink(key).error = Some(error.report());
        self.status.recoveries += 1;
    }

    fn sink(&mut self, key: &str) -> &mut SinkStatus {
        self.status.sinks.entry(key.to_owned()).or_default()
    }

    /// The pipeline has delivered what its slowest sink has.
    fn combine(&mut self) {
        let mut slowest = self.reached;
        for (key, sink) in &mut self.status.sinks {
            let point = self.behind.get(key).unwrap_or(&self.reached);
            sink.delivered_until = point.time;
            slowest.offset = slowest.offset.min(point.offset);
            slowest.time = slowest.time.zip(point.time).map(|(left, right)| left.min(right));
        }
        self.delivered_offset = slowest.offset;
        self.status.delivered_until = slowest.time;
    }
}
