//! The file that a run keeps rewriting in its state, to show that it lives and what it does. Nothing is recovered from it.

use std::time::Duration;

use pipeline_api::Result;
use pipeline_storage::Location;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::figures::Monitor;
use super::status::{Status, now};
use crate::checkpoint::{STATUS_FILE, Store, is_locked};

/// On S3, an owner that has not renewed the file for this long counts as gone.
pub const OWNER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
pub struct StatusFile {
    version: u32,
    pub run: Uuid,
    /// See [`crate::checkpoint::Lease::number`].
    pub owner: u64,
    pub delivered_offset: u64,
    pub status: Status,
}

impl StatusFile {
    pub fn renew(store: &Store, run: Uuid, monitor: &Monitor) -> Result<()> {
        let delivered_offset = monitor.figures().delivered_offset;
        let file = Self { version: 1, run, owner: store.lease.number(), delivered_offset, status: monitor.status() };
        store.state.join(STATUS_FILE).replace(&serde_json::to_vec(&file)?)
    }

    /// Returns `None` if the file is missing, or if a loss of power has torn it.
    pub fn read(state: &Location) -> Result<Option<Self>> {
        Ok(state.join(STATUS_FILE).read()?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// The status that was last written, or an empty one if no run has written any.
    pub fn last_status(state: &Location) -> Result<Status> {
        Ok(Self::read(state)?.map(|file| file.status).unwrap_or_default())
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
