//! Runs blocking work on a few threads. Requests to a bucket take long, and Parquet's encoder keeps one core busy.

use std::sync::Mutex;

use pipeline_api::{Error, Result, lock};

pub const THREADS: usize = 4;

/// The results are in the order of the items.
pub fn map<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    map_on(THREADS, items, work)
}

pub fn map_on<T: Send, R: Send>(
    threads: usize,
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let items: Vec<T> = items.into_iter().collect();
    let threads = threads.min(items.len());
    if threads <= 1 {
        return items.into_iter().map(work).collect();
    }

    let queue = Mutex::new(items.into_iter().enumerate());
    let next = || lock(&queue).next();
    let run = || std::iter::from_fn(next).map(|(index, item)| Ok((index, work(item)?))).collect::<Result<Vec<_>>>();
    let mut results = Vec::new();
    std::thread::scope(|scope| -> Result<()> {
        for worker in Vec::from_iter((0..threads).map(|_| scope.spawn(run))) {
            results.extend(worker.join().map_err(|_| Error::task_failed("a thread has panicked"))??);
        }
        Ok(())
    })?;
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}
