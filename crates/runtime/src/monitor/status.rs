//! What a pipeline is doing. `status --format json` prints it, so a field that is here stays. Times are seconds since 1970.

use std::collections::BTreeMap;

use pipeline_api::{Error, HeldBack, LogStatus, Scope, SourceConfig, now_micros};
use pipeline_operators::watermark::WatermarkStatus;
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::Pause;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// The pipeline has never run.
    #[default]
    New,
    Standby,
    /// The run is starting, or is waiting to retry after an error.
    Connecting,
    Copying,
    Streaming,
    Stopped,
    Failed,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub pipeline: String,
    /// The `type` of the source. Those of a list have commas between them.
    pub source: String,
    /// How each source of a list stands, by its name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sources: BTreeMap<String, SourceStatus>,
    pub phase: Phase,
    pub healthy: bool,
    /// The last error, until there has been progress again.
    pub error: Option<String>,
    pub updated_at: f64,
    pub checkpoint: Option<Committed>,
    /// The sinks have all that the source's log held at this time.
    pub delivered_until: Option<f64>,
    pub lag_seconds: Option<f64>,
    #[serde(flatten)]
    pub log: LogStatus,
    /// Rows and changes that have come from the source since the run began.
    pub changes: u64,
    /// Rows that have gone to the dead-letter table since the first start.
    pub dead_letters: u64,
    /// Errors that this run has recovered from, or is recovering from.
    pub recoveries: u64,
    pub copies: Vec<SnapshotStatus>,
    /// Tables that the file selects and the sinks do not get.
    pub held_back: Vec<HeldBackTable>,
    /// Tables that an error has taken out of the pipeline.
    pub paused: Vec<HeldBackTable>,
    /// The tables by their ids before the routes.
    pub tables: BTreeMap<String, TableStatus>,
    /// The watermark of each table that has one.
    pub watermarks: BTreeMap<String, WatermarkStatus>,
    /// How many rows have come too late for each window or join, since its state began.
    pub late_rows: BTreeMap<String, u64>,
    /// About how many bytes the state of each step takes, in memory and on disk.
    #[serde(default)]
    pub state_bytes: BTreeMap<String, u64>,
    /// How each sink stands, by its key.
    pub sinks: BTreeMap<String, SinkStatus>,
    /// When each sink last committed changes.
    pub last_commits: BTreeMap<String, Option<f64>>,
    /// How long each stage has been at work in this run, and so has taken nothing further.
    pub backpressure_seconds: BTreeMap<String, f64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SourceStatus {
    /// The pipeline has read all that this source's log held at this time.
    pub read_until: Option<f64>,
    pub lag_seconds: Option<f64>,
    /// How far its log has been read, as a number that rises.
    pub offset: u64,
    /// The error that keeps it down, while the other sources go on.
    pub error: Option<String>,
    /// The source that it waits for, since an as-of join looks its rows up there.
    pub waits_for: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SinkStatus {
    /// The sink has all that the source's log held at this time.
    pub delivered_until: Option<f64>,
    pub lag_seconds: Option<f64>,
    /// What waits in its queue. It is absent for a sink that commits each checkpoint itself.
    pub queued_bytes: Option<u64>,
    /// The error after which a follower is trying again, while the other sinks go on.
    pub error: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Committed {
    pub id: u64,
    pub position: serde_json::Value,
    /// The position as people read it.
    #[serde(default)]
    pub position_text: String,
    pub bytes: Option<u64>,
    pub seconds: Option<f64>,
}

impl Committed {
    pub fn new(id: u64, position: serde_json::Value, source: &dyn SourceConfig) -> Self {
        let position_text =
            if position.is_null() { "the start".to_owned() } else { source.describe_position(&position) };
        Self { id, position, position_text, bytes: None, seconds: None }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SnapshotStatus {
    pub table: String,
    pub rows: u64,
    pub estimated_rows: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TableStatus {
    pub phase: TablePhase,
    /// Where the rows come from: `source`, `window`, `join`, `late rows` or `dead letters`.
    pub origin: String,
    /// The names of the sources of a list that its rows come from.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<String>,
    /// For a table of late rows, this is the window or the join that they were late for.
    pub late_in: Option<String>,
    /// The last error of this run that concerned this table alone.
    pub error: Option<String>,
    /// While a sink rebuilds the table, its readers have the source's log only up to this time.
    pub rebuilt_since: Option<f64>,
    /// How far behind that is, or the pipeline's lag if that is greater. Any other table has the pipeline's lag.
    pub rebuild_lag_seconds: Option<f64>,
    /// The changes that have been read in this run.
    pub changes: u64,
    /// The windows and joins that read it.
    pub readers: Vec<String>,
    /// The table's ids in each sink.
    pub sinks: BTreeMap<String, Vec<String>>,
}

/// The phases come in the order in which `status` lists the tables.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TablePhase {
    /// The table's own error has stopped the run.
    Failed,
    Paused,
    HeldBack,
    /// A sink builds the table anew, and its readers still see the old one.
    Rebuilding,
    Copying,
    /// The table needs a snapshot, of which no row has come yet.
    Waiting,
    Streaming,
    /// The pipeline is not running, or is connecting.
    #[default]
    Stopped,
}

impl TablePhase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Paused => "paused",
            Self::HeldBack => "held back",
            Self::Rebuilding => "rebuilding",
            Self::Copying => "copying",
            Self::Waiting => "waiting",
            Self::Streaming => "streaming",
            Self::Stopped => "stopped",
        }
    }
}

impl TableStatus {
    fn of_source() -> Self {
        Self { origin: "source".to_owned(), ..Self::default() }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HeldBackTable {
    pub table: String,
    pub reason: String,
    pub fix: String,
}

impl HeldBackTable {
    pub fn of_pauses(pauses: &[Pause]) -> Vec<Self> {
        let mut tables = Vec::new();
        for pause in pauses {
            for id in pause.tables.iter().chain(&pause.derived) {
                tables.push(Self { table: id.to_string(), reason: pause.cause.clone(), fix: pause.advice() });
            }
        }
        tables
    }
}

impl From<HeldBack> for HeldBackTable {
    fn from(HeldBack { table, reason, fix }: HeldBack) -> Self {
        Self { table: table.to_string(), reason, fix }
    }
}

pub fn seconds(micros: i64) -> f64 {
    micros as f64 / 1e6
}

pub fn now() -> f64 {
    seconds(now_micros())
}

/// The seconds since `time`, to the millisecond.
pub(super) fn age(time: f64) -> f64 {
    ((now() - time).max(0.0) * 1e3).round() / 1e3
}

impl Phase {
    pub const ALL: [Self; 7] =
        [Self::New, Self::Standby, Self::Connecting, Self::Copying, Self::Streaming, Self::Stopped, Self::Failed];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn is_running(self) -> bool {
        matches!(self, Self::Connecting | Self::Copying | Self::Streaming)
    }
}

impl Status {
    /// Why the sinks lack something however small the lag is, if they do.
    pub fn incompleteness(&self, pipeline: &Pipeline) -> Option<String> {
        if !self.paused.is_empty() {
            return Some(format!(
                "the sinks lack the changes of tables that are paused\n{}",
                self.describe_pauses().trim_end()
            ));
        }
        if pipeline.accepts_held_back_tables() {
            return None;
        }
        let describe = |HeldBackTable { table, reason, fix }: &HeldBackTable| {
            format!("{table} is held back: {reason}\n  fix: {fix}\n")
        };
        let tables: String = self.held_back.iter().map(describe).collect();
        let acknowledge = "to go on without them, add `not-captured` to `pipeline.acknowledge`";
        (!tables.is_empty()).then(|| format!("the sinks lack tables that the file selects\n{tables}{acknowledge}"))
    }

    /// Two lines for each table that is paused.
    pub fn describe_pauses(&self) -> String {
        let describe = |HeldBackTable { table, reason, fix }: &HeldBackTable| {
            format!("{table} is paused: {reason}\n  fix: {fix}\n")
        };
        self.paused.iter().map(describe).collect()
    }

    /// Shows an error, and gives it to its table if it has one. That table's id may be one after the routes.
    pub(super) fn record_error(&mut self, error: &Error) {
        self.error = Some(error.report());
        let (Scope::Row(id) | Scope::Table(id) | Scope::State(id)) = error.scope() else { return };
        let id = id.to_string();

        let mut is_known = false;
        for (origin, table) in &mut self.tables {
            if *origin == id || table.sinks.values().flatten().any(|target| *target == id) {
                table.error = self.error.clone();
                is_known = true;
            }
        }
        if !is_known {
            self.tables.insert(id, TableStatus { error: self.error.clone(), ..TableStatus::of_source() });
        }
    }

    /// Works out each table's phase from the run's, the snapshots and the tables that are held back.
    pub fn set_table_phases(&mut self) {
        let is_delivering = matches!(self.phase, Phase::Copying | Phase::Streaming);
        for table in self.tables.values_mut() {
            table.phase = match self.phase {
                _ if is_delivering => TablePhase::Streaming,
                Phase::Failed if table.error.is_some() && table.error == self.error => TablePhase::Failed,
                _ => TablePhase::Stopped,
            };
        }
        for copy in self.copies.iter().filter(|_| is_delivering) {
            let phase = if copy.rows == 0 { TablePhase::Waiting } else { TablePhase::Copying };
            self.tables.entry(copy.table.clone()).or_insert_with(TableStatus::of_source).phase = phase;
        }
        for table in self.tables.values_mut().filter(|table| is_delivering && table.rebuilt_since.is_some()) {
            table.phase = TablePhase::Rebuilding;
        }
        for held_back in &self.held_back {
            self.tables.entry(held_back.table.clone()).or_insert_with(TableStatus::of_source).phase =
                TablePhase::HeldBack;
        }
        for paused in &self.paused {
            let table = self.tables.entry(paused.table.clone()).or_insert_with(TableStatus::of_source);
            table.phase = TablePhase::Paused;
            table.error = Some(paused.reason.clone());
        }
    }

    /// While a source is down, the pipeline's lag is that source's, and says nothing of the other sources' tables.
    pub fn lag_of(&self, table: &TableStatus) -> Option<f64> {
        if table.sources.is_empty() || self.sources.values().all(|source| source.error.is_none()) {
            return self.lag_seconds;
        }
        let lags = table.sources.iter().map(|name| self.sources.get(name)?.lag_seconds);
        lags.collect::<Option<Vec<f64>>>()?.into_iter().reduce(f64::max)
    }

    pub fn measure_lag(&mut self) {
        self.lag_seconds = self.delivered_until.map(age);
        for source in self.sources.values_mut() {
            source.lag_seconds = source.read_until.map(age);
        }
        for sink in self.sinks.values_mut() {
            sink.lag_seconds = sink.delivered_until.map(age);
        }
        for table in self.tables.values_mut() {
            // A sink that is behind has not even come to where the rebuild began.
            let lag = |since: f64| age(since).max(self.lag_seconds.unwrap_or_default());
            table.rebuild_lag_seconds = table.rebuilt_since.map(lag);
        }
    }
}
