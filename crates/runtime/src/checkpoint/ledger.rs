//! Lets the engine and the followers take turns at storing checkpoints.
//!
//! **Invariant.** Ids are stored in the order in which they were taken, and an amendment copies only a checkpoint that
//! counts. After a turn that has failed nobody knows which one counts, so the ledger gives no further turn.
//!
//! **Crashes.** An amendment counts once it is stored, since what it copies has been decided already.

use std::sync::Arc;

use pipeline_api::Result;
use pipeline_storage::blocking;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::{Checkpoint, Store};

/// One session's last committed checkpoint. Clones share it.
#[derive(Clone)]
pub struct Ledger {
    pub store: Arc<Store>,
    last: Arc<Mutex<Option<Checkpoint>>>,
}

/// The right to store the next checkpoint.
pub struct Turn {
    pub previous: Checkpoint,
    last: OwnedMutexGuard<Option<Checkpoint>>,
}

impl Ledger {
    pub fn new(store: Arc<Store>, recovered: Checkpoint) -> Self {
        // The rewind that it has asked for is done.
        Self { store, last: Arc::new(Mutex::new(Some(Checkpoint { rewind: None, ..recovered }))) }
    }

    /// This waits for ever after a turn that has failed, whose error ends the session.
    pub async fn turn(&self) -> Turn {
        match Turn::of(self.last.clone().lock_owned().await) {
            Some(turn) => turn,
            None => std::future::pending().await,
        }
    }

    pub fn turn_if_free(&self) -> Option<Turn> {
        Turn::of(self.last.clone().try_lock_owned().ok()?)
    }

    /// Whether the last checkpoint is known to have [rejected rows](Checkpoint::rejected). It is not during a turn.
    pub fn has_rejected_rows(&self) -> bool {
        self.last.try_lock().is_ok_and(|last| last.as_ref().is_some_and(|last| !last.rejected.is_empty()))
    }

    /// Stores the last checkpoint again, as `edit` has changed it. That returns the files which are then needed no more.
    pub async fn amend(&self, edit: impl FnOnce(&mut Checkpoint) -> Vec<String>) -> Result<()> {
        let turn = self.turn().await;
        let previous = &turn.previous;
        let amends = Some(previous.amends.unwrap_or(previous.id));
        let mut checkpoint =
            Checkpoint { id: self.store.next_id(), amends, follows: Some(previous.id), ..previous.clone() };
        let spent_files = edit(&mut checkpoint);

        // This blocks in place, so that once the caller's task has ended no write to the store is still under way.
        blocking(|| {
            self.store.amend(&mut checkpoint)?;
            self.store.remove_before(checkpoint.id)?;
            self.store.remove_sink_files(&spent_files)
        })?;
        turn.end(checkpoint);
        Ok(())
    }
}

impl Turn {
    fn of(mut last: OwnedMutexGuard<Option<Checkpoint>>) -> Option<Self> {
        Some(Self { previous: last.take()?, last })
    }

    pub fn end(mut self, committed: Checkpoint) {
        *self.last = Some(committed);
    }
}
