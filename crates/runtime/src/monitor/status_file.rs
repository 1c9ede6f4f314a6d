//! The file that a run keeps rewriting in its state, to show that it lives and what it does. Nothing is recovered from it.

use std::time::Duration;

use pipeline_api::Result;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Monitor, Status, now};
use crate::checkpoint::{STATUS_FILE, Store, is_locked};
use pipeline_storage::Location;

/// On S3, an owner that has not renewed it for this long counts as gone.
pub const CLAIM_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
pub struct Claim {
    version: u32,
    pub run: Uuid,
    /// See [`crate::checkpoint::Hold::number`].
    pub owner: u64,
    pub delivered_offset: u64,
    pub status: Status,
}

impl Claim {
    pub fn renew(store: &Store, run: Uuid, monitor: &Monitor) -> Result<()> {
        let delivered_offset = monitor.figures().delivered_offset;
        let claim = Self { version: 1, run, owner: store.hold.number(), delivered_offset, status: monitor.status() };
        store.state.join(STATUS_FILE).replace(&serde_json::to_vec(&claim)?)
    }

    /// `None` also for one that a loss of power has torn.
    pub fn read(state: &Location) -> Result<Option<Self>> {
        Ok(state.join(STATUS_FILE).read()?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// Whether an instance is at work on the state.
    pub fn is_held(state: &Location) -> Result<bool> {
        if let Some(folder) = state.local() {
            return is_locked(folder);
        }
        let renewal = || {
            Ok(Self::read(state)?
                .map(|claim| claim.status)
                .filter(|status| status.phase.is_running())
                .map(|status| status.updated_at))
        };
        let Some(seen) = renewal()? else { return Ok(false) };
        if (now() - seen).abs() < CLAIM_TIMEOUT.as_secs_f64() {
            return Ok(true);
        }
        // The owner's clock may differ from this one.
        std::thread::sleep(CLAIM_TIMEOUT / 3);
        renewal().map(|again: Option<f64>| again.is_some_and(|again| again != seen))
    }
}
