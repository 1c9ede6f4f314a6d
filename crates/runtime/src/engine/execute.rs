//! A whole run: it gets the state, and then starts a new session after every error that may pass.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pipeline_api::{Code, Error, Response, Result};

use super::backoff::Backoff;
use super::heartbeat::{self, Heartbeat};
use super::run::Run;
use super::session::{Ending, Session};
use super::start::Attendance;
use super::table_errors::{self, Occasion};
use crate::checkpoint::{Request, ShardCount, Store};
use crate::monitor::Phase;
use crate::recovery::renamed;

/// How long a stop waits for its last checkpoint. Kubernetes kills a process 30 s after it has asked it to stop.
const LONGEST_STOP: Duration = Duration::from_secs(20);
const LONGEST_SHUTDOWN: Duration = Duration::from_secs(1);

impl Run {
    pub async fn execute(&self) -> Result<()> {
        if let Some(restore) = &self.restore {
            self.retrying(async || restore.open(&self.pipeline).map(drop)).await?;
        } else {
            renamed::check(&self.pipeline)?;
            self.retrying(async || ShardCount::check(&self.pipeline)).await?;
        }
        let Some(store) = self.retrying(async || heartbeat::acquire(self).await).await? else { return Ok(()) };
        let store = Arc::new(store);

        let mut heartbeat = Heartbeat::start(self, store.clone());
        let outcome = tokio::select! {
            biased;
            outcome = self.sessions(&store, heartbeat.has_requests.clone()) => outcome,
            replaced = heartbeat.replaced() => Err(replaced),
        };
        // An instance that has been replaced fails in many ways, and the lost lease is the cause of them all.
        let outcome = outcome.map_err(|error| match store.lease.check(&store.state) {
            Err(cause) if !cause.is_transient() => cause,
            _ => error,
        });
        heartbeat.finish(outcome.as_ref().err()).await;
        outcome
    }

    async fn sessions(&self, store: &Arc<Store>, has_requests: Arc<AtomicBool>) -> Result<()> {
        if let Some(restore) = &self.restore {
            let install = async || restore.install(&self.pipeline, store, self.on_edit, &*self.report).await;
            if self.retrying(install).await?.is_none() {
                return Ok(());
            }
            self.reached.savepoint.store(true, Ordering::Relaxed);
        }

        self.retrying(async || table_errors::resume_cured(&self.pipeline, Occasion::Start).await).await?;

        let mut backoff = Backoff::default();
        let mut attendance = Attendance::Reachable;
        loop {
            let mut session = Session::new(self, store.clone(), &has_requests, attendance);
            let overdue = async {
                self.stop.cancelled().await;
                tokio::time::sleep(LONGEST_STOP).await;
            };
            let outcome = tokio::select! {
                biased;
                outcome = session.run() => outcome,
                () = overdue => Ok(Ending::Abandoned),
            };
            if session.has_made_progress() {
                backoff = Backoff::default();
            }
            let request = std::mem::take(&mut session.request);
            if matches!(outcome, Ok(Ending::Abandoned)) {
                // A sink that is stuck in a system call cannot be cancelled, and ends with the process.
                let _ = tokio::time::timeout(LONGEST_SHUTDOWN, session.shut_down()).await;
            } else {
                session.shut_down().await;
            }
            self.monitor.figures().status.phase = Phase::Connecting;

            // A sink that has changed under a session must go through the next one's checks, however slow it is.
            let has_conflict = outcome.as_ref().is_err_and(|error| error.code() == Code::Conflict);
            attendance = if has_conflict { Attendance::All } else { Attendance::Reachable };

            match outcome {
                Ok(Ending::Requested) => {}
                Ok(Ending::Done) => return Ok(()),
                Ok(Ending::Abandoned) => {
                    tracing::warn!(
                        "stopped without a last checkpoint, since a transaction has not ended, or the source or a sink is stuck; \
                         the next run recovers"
                    );
                    return Ok(());
                }
                Err(error) => {
                    match self.retrying(async || self.contain(store, &request, &error).await).await? {
                        Some(true) => {}
                        _ => self.back_off(error, &mut backoff).await?,
                    }
                    if self.stop.is_cancelled() {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// Deals with an error of one table so that the next session can go on, and returns whether it has. The session
    /// that has failed began with `taken`.
    async fn contain(&self, store: &Store, taken: &Request, error: &Error) -> Result<bool> {
        match error.response() {
            Response::Renew(id) if table_errors::renew(&self.pipeline, store, taken, &id, error).await? => Ok(true),
            Response::Renew(id) | Response::Pause(id) => {
                table_errors::pause(&self.pipeline, store, taken, &id, error).await
            }
            Response::Retry | Response::Stop => Ok(false),
        }
    }

    /// Repeats an attempt while its error may pass. Returns `None` if the run is stopped first.
    async fn retrying<T>(&self, attempt: impl AsyncFn() -> Result<T>) -> Result<Option<T>> {
        let mut backoff = Backoff::default();
        while let Some(outcome) = self.stop.run_until_cancelled(attempt()).await {
            match outcome {
                Ok(value) => return Ok(Some(value)),
                Err(error) => self.back_off(error, &mut backoff).await?,
            }
        }
        Ok(None)
    }

    /// Waits after an error that may pass, unless the run is stopped. Any other error is returned.
    async fn back_off(&self, error: Error, backoff: &mut Backoff) -> Result<()> {
        tracing::debug!("error {} in scope {:?}", error.code(), error.scope());
        match error.response() {
            Response::Retry if (self.has_new_secrets)() => return Err(error),
            Response::Retry => {}
            Response::Pause(_) | Response::Renew(_) | Response::Stop => return Err(error),
        }

        let wait = backoff.next();
        tracing::warn!("{}; trying again in {}s", error.report(), wait.as_secs());
        {
            let mut figures = self.monitor.figures();
            figures.record_error(&error);
            figures.status.recoveries += 1;
        }
        self.stop.run_until_cancelled(tokio::time::sleep(wait)).await;
        Ok(())
    }
}
