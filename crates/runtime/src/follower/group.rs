//! The engine's handle on the followers of a session.

use std::sync::{Arc, Mutex};

use pipeline_api::{Result, Sink};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::intake::{Intake, Phase};
use super::standing::{Follower, Standing};
use super::tables::{self, Tables};
use super::worker::{Surroundings, Worker};
use crate::checkpoint::{Boundary, Checkpoint, Ledger, Queue};
use crate::engine::Progress;
use crate::monitor::Monitor;

/// Clones share the followers.
#[derive(Clone, Default)]
pub struct Followers(Vec<Arc<Follower>>);

impl Followers {
    /// Starts the worker of the pipeline's sink at `index`. `recovered` is absent if the session starts without that sink.
    pub fn spawn(
        &mut self,
        around: &Surroundings,
        index: usize,
        (queue, recovered): (Queue, Option<Box<dyn Sink>>),
        progress: Arc<Mutex<Progress>>,
        monitor: Arc<Monitor>,
        tasks: &mut JoinSet<Result<()>>,
    ) -> Result<Intake> {
        let key = around.pipeline.sinks[index].key.clone();
        let folder = around.ledger.store.sink_folder()?;
        let latest = queue.contents.tables.last();
        let tables = latest.map(|file| tables::read(Some(file), &folder, &around.pipeline.sources)).transpose()?;
        let tables = tables.as_deref().map(Tables::of);
        let follower = Arc::new(Follower::new(&key, queue, monitor));
        self.0.push(follower.clone());

        let phase = if recovered.is_some() { Phase::Starting } else { Phase::StartingWithoutSink };
        let (orders, received) = mpsc::unbounded_channel();
        let worker = Worker::new(follower.clone(), around.clone(), index, progress, received);
        tasks.spawn(async move { worker.run(recovered).await.map_err(|error| error.of_sink(&key)) });
        Ok(Intake::new(follower, folder, tables, phase, orders))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.iter().any(|follower| follower.key == key)
    }

    /// The key of a follower whose queue has at least this many bytes.
    pub fn with_queue_of(&self, bytes: u64) -> Option<&str> {
        let full = self.0.iter().find(|follower| follower.standing.borrow().queue.bytes() >= bytes);
        full.map(|follower| follower.key.as_str())
    }

    /// Whether one has committed without some rows, and no checkpoint has taken those over yet.
    pub fn have_rejected_rows(&self) -> bool {
        self.0.iter().any(|follower| !follower.standing.borrow().queue.settled.rejected.is_empty())
    }

    /// The earliest of the boundaries that they have marked, once each has marked one in this session.
    pub fn slowest(&self) -> Option<Boundary> {
        let marked = self.0.iter().map(|follower| follower.standing.borrow().marked.clone());
        marked.collect::<Option<Vec<_>>>()?.into_iter().min_by_key(|boundary| boundary.checkpoint)
    }

    /// Gives a checkpoint their parts. Returns the files that can be removed once it is committed.
    pub fn add_to(&self, checkpoint: &mut Checkpoint) -> Vec<String> {
        self.0.iter().flat_map(|follower| follower.add_to(checkpoint)).collect()
    }

    /// Lets them read the events of the checkpoint that has just been committed.
    pub fn publish(&self) {
        self.0.iter().for_each(|follower| follower.publish());
    }

    /// Waits until each has committed the last checkpoint, and stores that it has.
    pub async fn drain(&self, ledger: &Ledger) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        self.set_draining(true);
        for follower in &self.0 {
            follower.wait_until(Standing::is_drained).await;
        }
        self.set_draining(false);
        ledger.amend(|checkpoint| self.add_to(checkpoint)).await
    }

    fn set_draining(&self, is_draining: bool) {
        for follower in &self.0 {
            follower.standing.send_modify(|standing| standing.is_draining = is_draining);
        }
    }
}
