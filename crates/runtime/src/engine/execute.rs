//! Runs a pipeline: one session after another, each recovering from the last checkpoint.

mod cadence;
mod commit;
mod copies;
mod inspect;
mod keeper;
mod progress;
mod recover;
mod renamed;
mod reshard;
mod restore;
mod session;
pub mod sink_keys;
mod sinks;
mod stream;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pipeline_api::{Error, Problem, Result};
use tokio_util::sync::CancellationToken;

use crate::checkpoint::Store;
use pipeline_plan::config::Pipeline;
use crate::monitor::{Monitor, Phase};
use crate::checkpoint::ShardCount;
pub use inspect::{Inspected, OnEdit, inspect_as_stored};
use keeper::Keeper;
pub use restore::Restore;
use session::{Ending, Session};

/// How long a stop waits for its last checkpoint. Kubernetes kills a process 30 s after it has asked it to stop.
const LONGEST_STOP: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct Run {
    pub pipeline: Arc<Pipeline>,
    pub until_caught_up: bool,
    pub is_standby: bool,
    pub on_edit: OnEdit,
    pub restore: Option<Restore>,
    pub stop: CancellationToken,
    pub monitor: Arc<Monitor>,
    /// Shows what the checks before each session find.
    pub report: Box<dyn Fn(Vec<Problem>) + Send + Sync>,
    pub reached: Reached,
}

/// How far a run has come, which decides what its failure leaves to do.
#[derive(Default)]
pub struct Reached {
    pub savepoint: AtomicBool,
    pub source: AtomicBool,
}

impl Run {
    pub async fn execute(&self) -> Result<()> {
        if let Some(restore) = &self.restore {
            self.retrying(async || restore.open(&self.pipeline).map(drop)).await?;
        }
        if self.restore.is_none() {
            renamed::check(&self.pipeline)?;
            self.retrying(async || ShardCount::check(&self.pipeline, false)).await?;
        }
        let Some(store) = self.retrying(async || keeper::acquire(self).await).await? else { return Ok(()) };
        let store = Arc::new(store);
        let mut keeper = Keeper::start(self, store.clone());
        let outcome = tokio::select! {
            outcome = self.sessions(&store, keeper.has_requests.clone()) => outcome,
            replaced = keeper.replaced() => Err(replaced),
        };
        // An instance that has been replaced fails in many ways, and this is the cause of them all.
        let outcome = outcome.map_err(|error| {
            store.hold.check(&store.state).err().filter(|cause| !cause.is_transient()).unwrap_or(error)
        });
        keeper.finish(outcome.as_ref().err()).await;
        outcome
    }

    async fn sessions(&self, store: &Arc<Store>, has_requests: Arc<AtomicBool>) -> Result<()> {
        if let Some(restore) = &self.restore {
            let Some(()) = self.retrying(async || restore.install(self, store).await).await? else {
                return Ok(());
            };
            self.reached.savepoint.store(true, Ordering::Relaxed);
        }
        let mut pause = FIRST_PAUSE;
        loop {
            let mut session = Session::new(self, store.clone(), &has_requests);
            let overdue = async {
                self.stop.cancelled().await;
                tokio::time::sleep(LONGEST_STOP).await;
            };
            let outcome = tokio::select! {
                outcome = session.run() => outcome,
                () = overdue => Ok(Ending::Abandoned),
            };
            if session.has_made_progress() {
                pause = FIRST_PAUSE;
            }
            if matches!(outcome, Ok(Ending::Abandoned)) {
                // A sink that is stuck in a system call cannot be cancelled, and ends with the process.
                let _ = tokio::time::timeout(FIRST_PAUSE, session.shut_down()).await;
            } else {
                session.shut_down().await;
            }
            self.monitor.figures().status.phase = Phase::Connecting;
            match outcome {
                Ok(Ending::Requested) => {}
                Ok(Ending::Abandoned) => {
                    tracing::warn!(
                        "stopped without a last checkpoint, since the source or a sink is stuck; the next run recovers"
                    );
                    return Ok(());
                }
                Err(error) if self.wait_out(error.clone(), &mut pause).await? => {}
                _ => return Ok(()),
            }
        }
    }

    /// `None` if the run is stopped first.
    async fn retrying<T>(&self, attempt: impl AsyncFn() -> Result<T>) -> Result<Option<T>> {
        let mut pause = FIRST_PAUSE;
        loop {
            match self.stop.run_until_cancelled(attempt()).await.transpose() {
                Err(error) if self.wait_out(error.clone(), &mut pause).await? => {}
                outcome => return Ok(outcome.ok().flatten()),
            }
        }
    }

    /// Fails with an error that will not pass. Returns `false` if the run is stopped during the pause.
    async fn wait_out(&self, error: Error, pause: &mut Duration) -> Result<bool> {
        if !error.is_transient() {
            return Err(error);
        }
        tracing::warn!("{error}; trying again in {}s", pause.as_secs());
        {
            let status = &mut self.monitor.figures().status;
            (status.error, status.recoveries) = (Some(error.to_string()), status.recoveries + 1);
        }
        let sleep = tokio::time::sleep(std::mem::replace(pause, LONGEST_PAUSE.min(2 * *pause)));
        Ok(self.stop.run_until_cancelled(sleep).await.is_some())
    }
}
