//! A blocking request that is repeated in the background, so that no step waits for it.

use std::time::{Duration, Instant};

use pipeline_api::Result;
use tokio::task::JoinHandle;

use crate::client::join;

pub struct Periodic<T> {
    interval: Duration,
    started_at: Instant,
    running: Option<JoinHandle<Result<T>>>,
}

impl<T: Send + 'static> Periodic<T> {
    /// The first request is due after one interval.
    pub fn new(interval: Duration) -> Self {
        Self { interval, started_at: Instant::now(), running: None }
    }

    /// Takes the result of a request that has ended. It does not wait for one that is still running.
    pub async fn take_result(&mut self) -> Result<Option<T>> {
        match self.running.take_if(|task| task.is_finished()) {
            Some(task) => Ok(Some(join(task).await?)),
            None => Ok(None),
        }
    }

    pub fn is_due(&self) -> bool {
        self.running.is_none() && self.started_at.elapsed() >= self.interval
    }

    pub fn start(&mut self, request: impl FnOnce() -> Result<T> + Send + 'static) {
        self.started_at = Instant::now();
        self.running = Some(tokio::task::spawn_blocking(request));
    }
}
