//! Gets the state's lease for a run. Beside the stream, it renews the status file, looks for requests and watches the
//! source's log.
//!
//! Clocks decide only when a standby takes over. What keeps two owners from both committing is [`Lease`].

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pipeline_api::{Code, Error, Result};
use pipeline_plan::config::Pipeline;
use pipeline_storage::Location;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::run::Run;
use super::table_errors::watch_pauses;
use crate::checkpoint::{Lease, Requests, Store, last_owner};
use crate::monitor::{Monitor, OWNER_TIMEOUT, Phase, StatusFile, StatusWriter};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const STANDBY_INTERVAL: Duration = Duration::from_millis(500);
const LOG_INTERVAL: Duration = Duration::from_secs(15);

/// Takes the lease, or with `--standby` waits for it, and carries the previous run's figures over.
pub async fn acquire(run: &Run) -> Result<Store> {
    let state = &run.pipeline.state;
    let lease = match run.reached.lease.load(Ordering::Relaxed) {
        0 if run.is_standby => stand_by(state, &run.monitor).await?,
        0 => Lease::take(state)?,
        // A run that is executed again must not take the state back from an instance that has replaced it.
        own => {
            let claim = *run.reached.claim.get_or_init(Uuid::new_v4);
            Lease::succeed_as(state, own, claim)?.ok_or_else(|| Lease::lost(state))?
        }
    };
    run.reached.lease.store(lease.number(), Ordering::Relaxed);
    let store = Store::open(state, lease)?;
    let earlier = StatusFile::read(state)?;

    let mut figures = run.monitor.figures();
    figures.status.phase = Phase::Connecting;
    figures.progressed_at = std::time::Instant::now();
    if let Some(StatusFile { status: earlier, .. }) = earlier {
        figures.carry_over(earlier.delivered_until);
        for (name, source) in earlier.sources.into_iter().filter(|(name, _)| run.pipeline.sources.named(name).is_some())
        {
            figures.status.sources.entry(name).or_default().read_until = source.read_until;
        }
        for (sink, time) in &mut figures.status.last_commits {
            *time = earlier.last_commits.get(sink).copied().flatten();
        }
    }
    Ok(store)
}

/// What shows that the owner is alive, as long as it keeps changing.
#[derive(PartialEq)]
struct SignOfLife {
    owner: u64,
    renewed_at: Option<f64>,
}

async fn stand_by(state: &Location, monitor: &Monitor) -> Result<Lease> {
    let mut last_sign = None;
    // This is by our own clock, since the owner's may differ.
    let mut last_sign_at = Instant::now();
    loop {
        let owner = last_owner(state)?;
        let file = StatusFile::read(state)?;
        let has_left = file.as_ref().is_some_and(|file| file.owner == owner && !file.status.phase.is_running());
        let sign = Some(SignOfLife { owner, renewed_at: file.map(|file| file.status.updated_at) });
        if sign != last_sign {
            last_sign = sign;
            last_sign_at = Instant::now();
        }

        let is_free = owner == 0 || has_left || last_sign_at.elapsed() >= OWNER_TIMEOUT;
        if is_free && let Some(lease) = Lease::succeed(state, owner)? {
            tracing::info!("taking over the state in {state}");
            return Ok(lease);
        }
        if std::mem::replace(&mut monitor.figures().status.phase, Phase::Standby) != Phase::Standby {
            tracing::info!("standing by, while another instance runs on the state in {state}");
        }
        tokio::time::sleep(STANDBY_INTERVAL).await;
    }
}

pub struct Heartbeat {
    owner: Arc<Owner>,
    /// A task ends only with the error that ends the run.
    tasks: JoinSet<Error>,
    /// A hint that a request for a re-snapshot was waiting at the last heartbeat.
    pub has_requests: Arc<AtomicBool>,
}

/// The run that owns the state.
struct Owner {
    run: Uuid,
    store: Arc<Store>,
    monitor: Arc<Monitor>,
    stop: CancellationToken,
}

impl Heartbeat {
    pub fn start(run: &Run, store: Arc<Store>) -> Self {
        let owner =
            Arc::new(Owner { run: Uuid::new_v4(), store, monitor: run.monitor.clone(), stop: run.stop.clone() });
        let has_requests = Arc::new(AtomicBool::new(false));
        let mut tasks = JoinSet::new();
        tasks.spawn(owner.clone().beat(has_requests.clone()));
        if run.pipeline.listen.is_some() {
            tasks.spawn(watch_log(run.pipeline.clone(), run.monitor.clone()));
        }
        if !run.pipeline.source.properties().is_stateless() {
            tasks.spawn(watch_pauses(run.pipeline.clone(), run.monitor.clone()));
        }
        Self { owner, tasks, has_requests }
    }

    /// Ends when another instance has taken over.
    pub async fn replaced(&mut self) -> Error {
        match self.tasks.join_next().await {
            Some(Ok(error)) => error,
            _ => Error::new(Code::Internal, "the status file is not being renewed"),
        }
    }

    /// Leaves the last figures, which also tell a standby that it may take over.
    pub async fn finish(mut self, error: Option<&Error>) {
        self.tasks.shutdown().await;
        let Owner { run, store, monitor, .. } = &*self.owner;
        {
            let mut figures = monitor.figures();
            figures.status.phase = if error.is_some() { Phase::Failed } else { Phase::Stopped };
            match error {
                Some(error) => figures.record_error(error),
                None => figures.status.error = None,
            }
        }
        if store.lease.check(&store.state).is_ok() {
            // The run has ended either way, and a standby takes over after its timeout.
            let _ = StatusWriter::default().renew(store, *run, monitor);
        }
    }
}

impl Owner {
    async fn beat(self: Arc<Self>, has_requests: Arc<AtomicBool>) -> Error {
        let mut writer = StatusWriter::default();
        loop {
            match self.store.lease.check(&self.store.state) {
                Ok(()) => self.renew_and_read_requests(&mut writer, &has_requests),
                // Whatever fails here also fails a checkpoint, which reports it.
                Err(error) if error.is_transient() => {}
                Err(error) => return error,
            }
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        }
    }

    fn renew_and_read_requests(&self, writer: &mut StatusWriter, has_requests: &AtomicBool) {
        let state = &self.store.state;
        let _ = writer.renew(&self.store, self.run, &self.monitor);

        // Requests that cannot be read count as waiting, so that the session reads them and reports why not.
        let requests = Requests::read(state);
        has_requests.store(!requests.as_ref().is_ok_and(Requests::is_empty), Ordering::Relaxed);
        if requests.is_ok_and(|requests| requests.take_stop(state, self.run)) {
            tracing::info!("stopping after a last checkpoint, for a savepoint");
            self.stop.cancel();
        }
    }
}

/// Keeps the metrics about the source's log current. `status` asks the source itself.
async fn watch_log(pipeline: Arc<Pipeline>, monitor: Arc<Monitor>) -> Error {
    let Some(source) = pipeline.source.as_lag() else { return std::future::pending().await };
    loop {
        let position = monitor.figures().status.checkpoint.as_ref().map(|checkpoint| checkpoint.position.clone());
        let Some(position) = position.filter(|position| !position.is_null()) else {
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
            continue;
        };
        let log = tokio::time::timeout(LOG_INTERVAL, source.log_status(&position)).await;
        monitor.figures().status.log = log.ok().and_then(Result::ok).unwrap_or_default();
        tokio::time::sleep(LOG_INTERVAL).await;
    }
}
