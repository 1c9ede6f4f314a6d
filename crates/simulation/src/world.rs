//! Everything that outlives an instance of the pipeline.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use tokio::time::Instant;

use crate::schedule::{Defect, Faults, Schedule};
use crate::servers::{Database, TableStore, Topic};

pub type SharedWorld = Arc<Mutex<World>>;

pub struct World {
    pub random: Rng,
    pub faults: Faults,
    pub defect: Option<Defect>,
    pub database: Database,
    pub topics: [Topic; 2],
    pub table_store: TableStore,
    /// The objects of the bucket that holds the state and the savepoints.
    pub objects: BTreeMap<String, Vec<u8>>,
    /// The sinks reject every row of the first table.
    pub rejects_rows: bool,
    /// The table store and the second topic refuse every call.
    pub has_outage: bool,
    /// How many calls instances have made.
    pub calls: u64,
    pub trace: Vec<TraceEntry>,
    started: Instant,
}

/// One thing that has happened, for the report of a failure.
#[derive(Debug, Clone, PartialEq)]
pub struct TraceEntry {
    at: Duration,
    instance: usize,
    pub action: &'static str,
    pub result: &'static str,
}

impl World {
    pub fn new(schedule: &Schedule) -> Self {
        Self {
            random: Rng::with_seed(schedule.seed),
            faults: schedule.faults,
            defect: schedule.defect,
            database: Database::default(),
            topics: Default::default(),
            table_store: TableStore::default(),
            objects: BTreeMap::new(),
            rejects_rows: false,
            has_outage: false,
            calls: 0,
            trace: Vec::new(),
            started: Instant::now(),
        }
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.random.u32(..chances) == 0
    }

    pub fn random_delay(&mut self, millis: impl RangeBounds<u64>) -> Duration {
        Duration::from_millis(self.random.u64(millis))
    }

    pub fn record(&mut self, instance: usize, action: &'static str, result: &'static str) {
        self.trace.push(TraceEntry { at: self.started.elapsed(), instance, action, result });
    }
}

impl fmt::Display for TraceEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:8.3} instance {}: {} {}", self.at.as_secs_f64(), self.instance, self.action, self.result)
    }
}
