//! Commits one checkpoint, while the source and the sinks go on with the next.
//!
//! **Invariant.** There is one moment at which a checkpoint comes to count: the deciding sink's commit if there is such a
//! sink and it is no follower, and otherwise the storing of the checkpoint. Nothing is visible anywhere before it, and everything else can be
//! finished from the stored checkpoint after it.
//!
//! | A crash at | leaves | and recovery |
//! |---|---|---|
//! | `prepared` | an open transaction and unused files | continues from the checkpoint before |
//! | `stored` | a checkpoint whose marker is not committed | passes over it, or without a deciding sink takes it |
//! | `decided`, `table-committed` | tables that are behind the marker | commits their prepared files |
//! | `committed`, `cleaned` | a source that has not been told | asks for the log from the checkpoint's position |
//!
//! The conformance suite kills the process at each of these, and the simulation at every call to a server or the store.

use std::sync::Arc;

use pipeline_api::{Prepared, Result, fault};
use pipeline_plan::config::Pipeline;
use pipeline_state::UnsyncedFile;
use pipeline_storage::blocking;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::sinks::reply_of;
use crate::checkpoint::{Checkpoint, Store, Turn};
use crate::follower::Followers;
use crate::monitor::{self, Committed, LogPoint, Monitor};

pub struct Commit {
    /// The sinks' states have yet to be added to it.
    pub checkpoint: Checkpoint,
    pub turn: Turn,
    pub followers: Followers,
    /// One reply for each of the pipeline's sinks.
    pub prepared: Vec<oneshot::Receiver<Prepared>>,
    /// For each sink, how many of its tables have changes.
    pub written: Vec<usize>,
    pub unsynced: Vec<UnsyncedFile>,
    /// The files to remove once this is committed. The sinks add theirs.
    pub spent_files: Vec<String>,
    /// How far the sinks have the log once this is committed. It is absent if that is no progress.
    pub reached: Option<LogPoint>,
    pub started: Instant,
}

impl Commit {
    pub async fn run(mut self, pipeline: Arc<Pipeline>, store: Arc<Store>, monitor: Arc<Monitor>) -> Result<()> {
        let meter = monitor.meter("checkpoint");
        let id = self.checkpoint.id;
        let mut decision = None;
        let mut others = Vec::new();
        for (sink, prepared) in pipeline.sinks.iter().zip(std::mem::take(&mut self.prepared)) {
            let Prepared { state, sections, is_settled, files, rejected, commit } = reply_of(prepared).await;
            if self.followers.has(&sink.key) {
                continue;
            }
            self.checkpoint.sections.extend(sections);
            self.checkpoint.has_backlogs |= !is_settled;
            self.checkpoint.sink_files.extend(files.needed);
            self.spent_files.extend(files.spent);
            self.checkpoint.rejected.extend(rejected);
            if !state.is_null() {
                self.checkpoint.sinks.insert(sink.key.clone(), state);
            }
            if sink.config.properties().decides() {
                self.checkpoint.decided_by = Some(sink.key.clone());
                decision = Some((&sink.key, commit));
            } else {
                others.push((&sink.key, commit));
            }
        }
        self.spent_files.extend(self.followers.add_to(&mut self.checkpoint));
        let prepared_after = self.started.elapsed();
        fault::point("prepared");

        let _working = meter.start();
        // This blocks in place, so that once this task has ended no write to the store is still under way.
        let bytes = blocking(|| self.store(&store))?;
        let stored_after = self.started.elapsed();
        fault::point("stored");

        if let Some((key, commit)) = decision {
            commit.await.map_err(|error| error.of_sink(key))?;
        }
        let decided_after = self.started.elapsed();
        fault::point("decided");

        for (key, commit) in others {
            commit.await.map_err(|error| error.of_sink(key))?;
        }
        fault::point("committed");

        store.remove_before(id)?;
        store.remove_sink_files(&self.spent_files)?;
        fault::point("cleaned");

        tracing::debug!(
            "checkpoint {id} of {bytes} bytes: prepared after {prepared_after:.1?}, stored after {stored_after:.1?}, \
             decided after {decided_after:.1?}, committed after {:.1?}",
            self.started.elapsed()
        );
        self.followers.publish();
        self.show(&pipeline, &monitor, bytes);
        self.turn.end(self.checkpoint);
        Ok(())
    }

    /// Returns the bytes that were written.
    fn store(&mut self, store: &Store) -> Result<u64> {
        let mut bytes = 0;
        // A state in a bucket gets copies of the files, so the local ones need not be durable.
        if store.state.local().is_some() {
            for file in &self.unsynced {
                bytes += file.sync()?;
            }
        }
        Ok(bytes + store.store(&mut self.checkpoint, &store.open_files()?)?)
    }

    fn show(&self, pipeline: &Pipeline, monitor: &Monitor, bytes: u64) {
        let mut figures = monitor.figures();
        figures.status.dead_letters = self.checkpoint.dead_letters;
        figures.status.checkpoint = Some(Committed {
            bytes: Some(bytes),
            seconds: Some(self.started.elapsed().as_secs_f64()),
            ..Committed::new(self.checkpoint.id, self.checkpoint.source.position.clone(), &*pipeline.source)
        });
        for (sink, tables) in pipeline.sinks.iter().zip(&self.written) {
            if *tables > 0 && !self.followers.has(&sink.key) {
                figures.status.last_commits.insert(sink.key.clone(), Some(monitor::now()));
            }
        }
        if let Some(point) = self.reached {
            figures.delivered(point);
        }
    }
}
