//! Runs librdkafka's blocking calls on threads of their own.

use pipeline_api::{Code, Error, Result};
use tokio::task::JoinHandle;

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    join(tokio::task::spawn_blocking(work)).await
}

/// Waits for a task, and turns its panic into an error.
pub async fn join<T>(task: JoinHandle<Result<T>>) -> Result<T> {
    task.await.map_err(|cause| Error::new(Code::Internal, cause.to_string()))?
}
