//! Gets the state for a run, and beside the stream renews its claim, looks for requests and watches the source's log.
//!
//! Clocks decide only when a standby takes over. What keeps two owners from both committing is in `checkpoint::hold`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use pipeline_api::{Error, Result};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::Run;
use crate::checkpoint::{Hold, Requests, Store, last_owner};
use pipeline_plan::config::Pipeline;
use pipeline_storage::Location;
use crate::monitor::{CLAIM_TIMEOUT, Claim, Monitor, Phase};

const BEAT: Duration = Duration::from_secs(1);
const STANDBY_INTERVAL: Duration = Duration::from_millis(500);
const LOG_INTERVAL: Duration = Duration::from_secs(15);

pub async fn acquire(run: &Run) -> Result<Store> {
    let state = &run.pipeline.state;
    let hold = if run.is_standby { stand_by(state, &run.monitor).await? } else { Hold::take(state)? };
    let store = Store::open(state, hold)?;
    let earlier = Claim::read(state)?;
    let mut figures = run.monitor.figures();
    (figures.status.phase, figures.progressed_at) = (Phase::Connecting, Instant::now());
    if let Some(Claim { status: earlier, .. }) = earlier {
        figures.status.delivered_until = earlier.delivered_until;
        figures
            .status
            .last_commits
            .iter_mut()
            .for_each(|(sink, time)| *time = earlier.last_commits.get(sink).copied().flatten());
    }
    Ok(store)
}

async fn stand_by(state: &Location, monitor: &Monitor) -> Result<Hold> {
    // By this machine's clock, since the owner's may differ.
    let mut seen = None;
    let mut seen_at = Instant::now();
    loop {
        let owner = last_owner(state)?;
        let claim = Claim::read(state)?;
        let has_left = claim.as_ref().is_some_and(|claim| claim.owner == owner && !claim.status.phase.is_running());
        let sign = Some((owner, claim.map(|claim| claim.status.updated_at)));
        if seen != sign {
            (seen, seen_at) = (sign, Instant::now());
        }
        if (owner == 0 || has_left || seen_at.elapsed() >= CLAIM_TIMEOUT)
            && let Some(hold) = Hold::succeed(state, owner)?
        {
            tracing::info!("taking over the state in {state}");
            return Ok(hold);
        }
        if std::mem::replace(&mut monitor.figures().status.phase, Phase::Standby) != Phase::Standby {
            tracing::info!("standing by, while another instance runs on the state in {state}");
        }
        tokio::time::sleep(STANDBY_INTERVAL).await;
    }
}

pub struct Keeper {
    beater: Arc<Beater>,
    tasks: JoinSet<Error>,
    /// A hint: a request to copy was waiting at the last beat.
    pub has_requests: Arc<AtomicBool>,
}

struct Beater {
    run: Uuid,
    store: Arc<Store>,
    monitor: Arc<Monitor>,
    stop: CancellationToken,
}

impl Keeper {
    pub fn start(run: &Run, store: Arc<Store>) -> Self {
        let beater =
            Arc::new(Beater { run: Uuid::new_v4(), store, monitor: run.monitor.clone(), stop: run.stop.clone() });
        let mut tasks = JoinSet::new();
        let has_requests = Arc::new(AtomicBool::new(false));
        tasks.spawn(beater.clone().beat(has_requests.clone()));
        if run.pipeline.listen.is_some() {
            tasks.spawn(watch_log(run.pipeline.clone(), run.monitor.clone()));
        }
        Self { beater, tasks, has_requests }
    }

    /// Ends when another instance has taken over.
    pub async fn replaced(&mut self) -> Error {
        self.tasks
            .join_next()
            .await
            .and_then(Result::ok)
            .unwrap_or_else(|| Error::fatal("the claim is not being renewed"))
    }

    /// Gives up the claim, and leaves the last figures.
    pub async fn finish(mut self, error: Option<&Error>) {
        self.tasks.shutdown().await;
        let Beater { run, store, monitor, .. } = &*self.beater;
        {
            let status = &mut monitor.figures().status;
            status.phase = if error.is_some() { Phase::Failed } else { Phase::Stopped };
            status.error = error.map(Error::to_string);
        }
        let _ = store.hold.check(&store.state).and_then(|()| Claim::renew(store, *run, monitor));
    }
}

impl Beater {
    async fn beat(self: Arc<Self>, has_requests: Arc<AtomicBool>) -> Error {
        let state = &self.store.state;
        loop {
            match self.store.hold.check(state) {
                Err(error) if !error.is_transient() => return error,
                // Whatever fails here also fails a checkpoint, which reports it.
                Err(_) => {}
                Ok(()) => {
                    let _ = Claim::renew(&self.store, self.run, &self.monitor);
                    let requests = Requests::read(state);
                    has_requests.store(!requests.as_ref().is_ok_and(Requests::is_empty), Ordering::Relaxed);
                    if requests.is_ok_and(|requests| requests.take_stop(state, self.run)) {
                        tracing::info!("stopping after a last checkpoint, for a savepoint");
                        self.stop.cancel();
                    }
                }
            }
            tokio::time::sleep(BEAT).await;
        }
    }
}

/// For the metrics. `status` asks the source itself.
async fn watch_log(pipeline: Arc<Pipeline>, monitor: Arc<Monitor>) -> Error {
    loop {
        let position = monitor.figures().status.checkpoint.as_ref().map(|checkpoint| checkpoint.position.clone());
        let Some(position) = position.filter(|position| !position.is_null()) else {
            tokio::time::sleep(BEAT).await;
            continue;
        };
        let log = tokio::time::timeout(LOG_INTERVAL, pipeline.source.log_status(&position)).await;
        monitor.figures().status.log = log.ok().and_then(Result::ok).unwrap_or_default();
        tokio::time::sleep(LOG_INTERVAL).await;
    }
}
