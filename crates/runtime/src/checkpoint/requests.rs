//! Requests that commands leave in the state, for a running or a later run.
//!
//! **Crashes.** A request to copy is removed only after a checkpoint holds the copy that it started, so at worst it starts
//! twice. A request to stop names its run, and no later one obeys it.

use std::collections::BTreeSet;

use pipeline_api::{Error, Result, TableId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use pipeline_storage::Location;

pub const FOLDER: &str = "requests";
/// The format's version is in these.
const COPY: &str = ".resnapshot-1";
const STOP: &str = ".stop-1";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Request {
    /// The source's, or those of windows and joins.
    pub tables: BTreeSet<TableId>,
    /// Give up the log that has not been read, and go on from the present.
    pub skip_log: bool,
}

impl Request {
    pub fn leave(&self, state: &Location) -> Result<()> {
        state.join(FOLDER).join(&format!("{}{COPY}", Uuid::new_v4())).create(&serde_json::to_vec(self)?).map(drop)
    }

    pub fn leave_stop(state: &Location, run: Uuid) -> Result<()> {
        state.join(FOLDER).join(&format!("{run}{STOP}")).create(b"stop").map(drop)
    }
}

/// The waiting requests to copy, merged into one.
#[derive(Default)]
pub struct Requests {
    pub merged: Request,
    files: Vec<Location>,
    stops: Vec<String>,
}

impl Requests {
    pub fn read(state: &Location) -> Result<Self> {
        let folder = state.join(FOLDER);
        let mut requests = Self::default();
        for name in folder.list()? {
            let file = folder.join(&name);
            if name.ends_with(STOP) {
                requests.stops.push(name);
            } else if let Some(bytes) = name.ends_with(COPY).then(|| file.read()).transpose()?.flatten() {
                let request: Request =
                    serde_json::from_slice(&bytes).map_err(|cause| Error::from(cause).within(&file))?;
                requests.merged.tables.extend(request.tables);
                requests.merged.skip_log |= request.skip_log;
                requests.files.push(file);
            }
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
        self.stops.iter().for_each(|name| drop(state.join(FOLDER).join(name).remove()));
        self.stops.contains(&format!("{run}{STOP}"))
    }
}
