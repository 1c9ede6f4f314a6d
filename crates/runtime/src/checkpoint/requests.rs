//! Requests that commands leave in the state, for a running or a later run.
//!
//! **Crashes.** A request to copy is removed only after a checkpoint holds the copy that it started, so at worst it starts
//! twice. A request to stop names its run, and no later one obeys it.

use std::collections::BTreeSet;

use pipeline_api::{Error, Result, RowSet, TableId};
use pipeline_plan::plan::{History, Pause};
use pipeline_storage::Location;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub const FOLDER: &str = "requests";
/// These suffixes hold the format's version.
const COPY: &str = ".resnapshot-1";
const STOP: &str = ".stop-1";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Request {
    /// The source's tables to copy again, and the windows and joins to reset.
    pub tables: BTreeSet<TableId>,
    /// Give up the log that has not been read, and go on from the present.
    pub skip_log: bool,
    /// The same for these sources of a list alone.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub skipped_logs: BTreeSet<String>,
    /// The sources that an edit has added to a list. The state owns whatever they create on their servers from here on.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub new_sources: BTreeSet<String>,
    /// The rows to read again, of which the sinks are to get only those that differ.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub repairs: Vec<(TableId, RowSet)>,
    /// The operators that a run wants computed afresh.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub renewals: BTreeSet<TableId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pauses: Vec<Pause>,
    /// The paused tables whose checks pass again.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub resumed: BTreeSet<TableId>,
}

/// A request as its file has it.
#[derive(Serialize, Deserialize)]
struct Numbered {
    /// This is higher than that of each request which was waiting when this one was left.
    #[serde(default)]
    number: u64,
    #[serde(flatten)]
    request: Request,
}

impl Request {
    fn ends(&self, pause: &Pause) -> bool {
        self.skip_log || self.tables.iter().chain(&self.resumed).any(|id| pause.has(id))
    }

    /// The pauses that hold once this request has been taken up. A new pause outlasts a request to end an earlier one.
    pub fn pauses_after(&self, history: &History) -> Vec<Pause> {
        let mut pauses: Vec<Pause> = history.paused.iter().filter(|pause| !self.ends(pause)).cloned().collect();
        for pause in &self.pauses {
            if !pauses.contains(pause) {
                pauses.push(pause.clone());
            }
        }
        pauses
    }

    pub fn leave(&self, state: &Location) -> Result<()> {
        let file = state.join(FOLDER).join(&format!("{}{COPY}", Uuid::new_v4()));
        let numbered = Numbered { number: Requests::read(state)?.last_number + 1, request: self.clone() };
        file.create(&serde_json::to_vec(&numbered)?).map(drop)
    }

    fn add_later(&mut self, later: Self) {
        self.pauses.retain(|pause| !later.ends(pause));
        self.tables.extend(later.tables);
        self.skip_log |= later.skip_log;
        self.skipped_logs.extend(later.skipped_logs);
        self.new_sources.extend(later.new_sources);
        self.repairs.extend(later.repairs);
        self.renewals.extend(later.renewals);
        self.pauses.extend(later.pauses);
        self.resumed.extend(later.resumed);
    }

    pub fn leave_stop(state: &Location, run: Uuid) -> Result<()> {
        state.join(FOLDER).join(&format!("{run}{STOP}")).create(b"stop").map(drop)
    }
}

/// The waiting requests to copy, merged into one.
#[derive(Default)]
pub struct Requests {
    pub merged: Request,
    last_number: u64,
    files: Vec<Location>,
    stops: Vec<String>,
}

impl Requests {
    /// Beside a run, call this before reading the checkpoints. In the other order, a request that the run takes up in
    /// between is found in neither.
    pub fn read(state: &Location) -> Result<Self> {
        let folder = state.join(FOLDER);
        let mut requests = Self::default();
        let mut waiting: Vec<Numbered> = Vec::new();
        for name in folder.list()? {
            let file = folder.join(&name);
            if name.ends_with(STOP) {
                requests.stops.push(name);
            } else if name.ends_with(COPY)
                && let Some(bytes) = file.read()?
            {
                waiting.push(serde_json::from_slice(&bytes).map_err(|cause| Error::from(cause).within(&file))?);
                requests.files.push(file);
            }
        }

        waiting.sort_by_key(|numbered| numbered.number);
        for Numbered { number, request } in waiting {
            requests.last_number = number;
            requests.merged.add_later(request);
        }
        Ok(requests)
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn remove(self) -> Result<()> {
        self.files.iter().try_for_each(Location::remove)
    }

    /// Removes the requests to stop, and returns whether one was for this run.
    pub fn take_stop(&self, state: &Location, run: Uuid) -> bool {
        for name in &self.stops {
            // One that cannot be removed now is tried again at the next heartbeat.
            let _ = state.join(FOLDER).join(name).remove();
        }
        self.stops.contains(&format!("{run}{STOP}"))
    }
}
