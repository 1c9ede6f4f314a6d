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
use std::time::Instant;

use pipeline_api::{Prepared, Result, fault};
use tokio::sync::oneshot;

use super::sinks::answer;
use crate::checkpoint::{Checkpoint, OpenFile, Store};
use pipeline_plan::config::Pipeline;
use crate::monitor::{self, Committed, Monitor};
use pipeline_state::UnsyncedLog;

pub struct Commit {
    pub checkpoint: Checkpoint,
    /// One answer for each of the pipeline's sinks.
    pub prepared: Vec<oneshot::Receiver<Prepared>>,
    /// For each sink, how many of its tables have changes.
    pub written: Vec<usize>,
    pub logs: Vec<UnsyncedLog>,
    pub files: Vec<OpenFile>,
    /// See [`monitor::Figures::delivered`].
    pub reached: Option<(u64, Option<f64>)>,
    pub started: Instant,
}

impl Commit {
    pub async fn run(self, pipeline: Arc<Pipeline>, store: Arc<Store>, monitor: Arc<Monitor>) -> Result<()> {
        let (Self { mut checkpoint, prepared, written, logs, files, reached, started }, meter) =
            (self, monitor.meter("checkpoint"));
        let mut decision = None;
        let mut followers = Vec::new();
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
        let _working = meter.start();
        // In place, so that once this task has ended no write to the store is still under way.
        let bytes = tokio::task::block_in_place(|| {
            let logs = logs.iter().filter(|_| store.state.local().is_some());
            let logged: u64 = logs.map(UnsyncedLog::sync).sum::<Result<_>>()?;
            store.store(&mut checkpoint, &files).map(|stored| logged + stored)
        })?;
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

        let mut figures = monitor.figures();
        let position = checkpoint.source.position;
        let seconds = Some(started.elapsed().as_secs_f64());
        figures.status.checkpoint = Some(Committed { id: checkpoint.id, position, bytes: Some(bytes), seconds });
        figures.status.dead_letters = checkpoint.dead_letters;
        for (sink, _) in pipeline.sinks.iter().zip(written).filter(|(_, tables)| *tables > 0) {
            figures.status.last_commits.insert(sink.key.clone(), Some(monitor::now()));
        }
        if let Some((offset, time)) = reached {
            figures.delivered(offset, time);
        }
        Ok(())
    }
}
