//! Runs requests concurrently to hide the latency of a catalog or of storage, and bounds the memory that this takes.

use futures::stream::{self, BoxStream, StreamExt};
use pipeline_api::Result;
use tokio::sync::{Semaphore, SemaphorePermit};

/// How many tables are loaded or altered at once.
pub const CONCURRENT_TABLES: usize = 32;
/// How many small files of one table are read or written at once.
pub const CONCURRENT_FILES: usize = 32;

/// Gives the outcomes in the order of the jobs, of which `most` run at once.
pub fn concurrently<'a, T: Send + 'a>(
    jobs: impl IntoIterator<Item = impl Future<Output = Result<T>> + Send + 'a>,
    most: usize,
) -> BoxStream<'a, Result<T>> {
    stream::iter(Vec::from_iter(jobs)).buffered(most).boxed()
}

/// Some memory that concurrent jobs share.
pub struct Allowance {
    bytes: usize,
    free: Semaphore,
}

impl Allowance {
    pub const fn new(bytes: usize) -> Self {
        Self { bytes, free: Semaphore::const_new(bytes) }
    }

    /// Waits until this much is free. Work that needs more than there is runs alone. The holder must not take more.
    pub async fn take(&self, bytes: u64) -> Option<SemaphorePermit<'_>> {
        self.free.acquire_many(bytes.min(self.bytes as u64) as u32).await.ok()
    }
}
