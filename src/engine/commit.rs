//! Commits one checkpoint, while the source and the sinks go on with the next.
//!
//! **Invariant.** There is one moment at which a checkpoint comes to count: the deciding sink's commit if there is such a
//! sink, and otherwise the storing of the checkpoint. Nothing is visible anywhere before it, and everything else can be
//! finished from the stored checkpoint after it.
//!
//! | A crash at | leaves | and recovery |
//! |---|---|---|
//! | `prepared` | an open transaction and unused files | continues from the checkpoint before |
//! | `stored` | a checkpoint whose marker is not committed | passes over it, or without a deciding sink takes it |
//! | `decided`, `table-committed` | tables that are behind the marker | commits their prepared files |
//! | `committed`, `cleaned` | a source that has not been told | asks for the log from the checkpoint's position |
//!
//! `tests/test_crash.py` kills the process at each of these.

use std::sync::Arc;

use pipeline_api::{Prepared, Result, fault};
use tokio::sync::oneshot;

use super::sinks::answer;
use crate::checkpoint::{Checkpoint, Store};
use crate::config::Pipeline;
use crate::window::Unsynced;

/// `prepared` has one answer for each of the pipeline's sinks.
pub async fn commit(
    pipeline: Arc<Pipeline>,
    store: Arc<Store>,
    mut checkpoint: Checkpoint,
    prepared: Vec<oneshot::Receiver<Prepared>>,
    logs: Vec<Unsynced>,
) -> Result<()> {
    let (mut decision, mut followers) = (None, Vec::new());
    for (sink, prepared) in pipeline.sinks.iter().zip(prepared) {
        let Prepared { state, commit } = answer(prepared).await;
        if !state.is_null() {
            checkpoint.sinks.insert(sink.key.clone(), state);
        }
        if sink.config.decides() {
            checkpoint.decided_by = Some(sink.key.clone());
            decision = Some(commit);
        } else {
            followers.push(commit);
        }
    }
    fault::point("prepared");
    // In place, so that once this task has ended no write to the store is still under way.
    tokio::task::block_in_place(|| logs.iter().try_for_each(Unsynced::sync).and_then(|()| store.store(&checkpoint)))?;
    fault::point("stored");
    if let Some(commit) = decision {
        commit.await?;
    }
    fault::point("decided");
    for commit in followers {
        commit.await?;
    }
    fault::point("committed");
    store.remove_before(checkpoint.id)?;
    fault::point("cleaned");
    Ok(())
}
