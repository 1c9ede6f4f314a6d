//! The file that a run keeps rewriting in its state, to show that it lives and what it does. Nothing is recovered from it.
//!
//! A run with many tables lists them in a second file, and the status file then has only those that differ from that list.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use pipeline_api::Result;
use pipeline_storage::Location;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::figures::Monitor;
use super::status::{Status, TableStatus, now};
use crate::checkpoint::{STATUS_FILE, Store, TABLE_LIST_FILE, is_locked};

/// The list is written anew once more tables than this differ from it.
const MOST_DIFFERING_TABLES: usize = 100;
/// On S3, an owner that has not renewed the file for this long counts as gone.
pub const OWNER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
pub struct StatusFile {
    version: u32,
    pub run: Uuid,
    /// See [`crate::checkpoint::Lease::number`].
    pub owner: u64,
    pub delivered_offset: u64,
    /// Its tables' phases are not set.
    pub status: Status,
    /// The tables that `status` lacks are in the list.
    #[serde(default)]
    has_table_list: bool,
}

/// Writes the files of one run.
#[derive(Default)]
pub struct StatusWriter {
    /// The list is there, and only the monitor's changed tables differ from it.
    has_list: bool,
}

impl StatusWriter {
    pub fn renew(&mut self, store: &Store, run: Uuid, monitor: &Monitor) -> Result<()> {
        let delivered_offset = monitor.figures().delivered_offset;
        let mut status = monitor.status_without_tables();
        status.tables = self.renew_list(store, monitor)?;
        let owner = store.lease.number();
        let file = StatusFile { version: 1, run, owner, delivered_offset, status, has_table_list: self.has_list };
        store.state.join(STATUS_FILE).replace(&serde_json::to_vec(&file)?)
    }

    /// Writes the list if too many tables differ from it, and returns those that still do.
    fn renew_list(&mut self, store: &Store, monitor: &Monitor) -> Result<BTreeMap<String, TableStatus>> {
        let mut figures = monitor.figures();
        let tables = &figures.status.tables;
        if self.has_list
            && let Some(changed) = figures.changed_tables.as_ref().filter(|ids| ids.len() <= MOST_DIFFERING_TABLES)
        {
            return Ok(changed.iter().filter_map(|id| Some((id.clone(), tables.get(id)?.clone()))).collect());
        }

        self.has_list = false;
        let tables = tables.clone();
        if tables.len() <= MOST_DIFFERING_TABLES {
            return Ok(tables);
        }
        figures.changed_tables = Some(BTreeSet::new());
        drop(figures);
        store.state.join(TABLE_LIST_FILE).replace(&serde_json::to_vec(&tables)?)?;
        self.has_list = true;
        Ok(BTreeMap::new())
    }
}

/// Returns `None` if the file is missing, or if a loss of power has torn it.
fn read_json<T: DeserializeOwned>(file: &Location) -> Result<Option<T>> {
    Ok(file.read()?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

impl StatusFile {
    pub fn read(state: &Location) -> Result<Option<Self>> {
        read_json(&state.join(STATUS_FILE))
    }

    /// The status that was last written, or an empty one if no run has written any.
    pub fn last_status(state: &Location) -> Result<Status> {
        let Some(Self { mut status, has_table_list, .. }) = Self::read(state)? else { return Ok(Status::default()) };
        if has_table_list {
            let mut tables: BTreeMap<_, _> = read_json(&state.join(TABLE_LIST_FILE))?.unwrap_or_default();
            tables.append(&mut status.tables);
            status.tables = tables;
        }
        status.measure_lag();
        status.set_table_phases();
        Ok(status)
    }

    /// Whether an instance is at work on the state.
    pub fn is_running(state: &Location) -> Result<bool> {
        if let Some(folder) = state.local() {
            return is_locked(folder);
        }
        let Some(seen) = Self::renewed_at(state)? else { return Ok(false) };
        if (now() - seen).abs() < OWNER_TIMEOUT.as_secs_f64() {
            return Ok(true);
        }

        // The owner's clock may differ from this one, so only a file that stays as it is proves that the owner has gone.
        std::thread::sleep(OWNER_TIMEOUT / 3);
        Ok(Self::renewed_at(state)?.is_some_and(|again| again != seen))
    }

    /// When a running instance last wrote the file, by its own clock.
    fn renewed_at(state: &Location) -> Result<Option<f64>> {
        let running = Self::read(state)?.filter(|file| file.status.phase.is_running());
        Ok(running.map(|file| file.status.updated_at))
    }
}
