//! The entries that have left a store's memory: its runs, and the threads that write and merge them.
//!
//! **Invariant.** A later run shadows an earlier one, and the frozen entries shadow them all. A thread's run takes the
//! place of what it was made from in one step, and only once it is whole.
//!
//! **Crashes.** Until then checkpoints name what it is made from. A file that no checkpoint names is removed later.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use pipeline_api::{Code, Error, Result};

use super::filter::KeyHash;
use super::frames::{self, UnsyncedFile};
use super::memory::Memory;
use super::merge::{Layer, Layers, merge};
use super::run::{Run, SegmentBytes, SegmentCache, StoredRun};
use super::run_writer::RunWriter;
use super::slot::Older;
use crate::bytes::Value;
use crate::config::StateConfig;

/// No merge has fewer runs, so that an entry is written again only a few times.
const LEAST_RUNS_MERGED: usize = 4;
/// With this many runs, writes wait for the merge.
const MOST_RUNS: usize = 24;

/// A thread that writes a run.
struct Job {
    name: String,
    thread: JoinHandle<Result<Run>>,
}

pub struct Disk {
    config: StateConfig,
    /// The oldest comes first.
    runs: Vec<Arc<Run>>,
    cache: SegmentCache,
    /// The entries that are being written to a run.
    frozen: Option<(Arc<Memory>, Job)>,
    /// The places of the runs that are being merged.
    merging: Option<(Range<usize>, Job)>,
    is_closing: Arc<AtomicBool>,
    /// The runs that are new since the last checkpoint.
    unsynced: Vec<UnsyncedFile>,
}

impl Disk {
    pub fn open(config: &StateConfig, stored: &[StoredRun]) -> Result<Self> {
        let runs = stored.iter().map(|run| Run::open(&config.folder, run.clone()).map(Arc::new));
        let cache_bytes = config.memory / 4;
        Ok(Self {
            config: config.clone(),
            runs: runs.collect::<Result<_>>()?,
            cache: SegmentCache::with_weighter(cache_bytes / (4 << 10), cache_bytes as u64, SegmentBytes),
            frozen: None,
            merging: None,
            is_closing: Arc::default(),
            unsynced: Vec::new(),
        })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty() && self.frozen.is_none()
    }

    pub fn bytes(&self) -> u64 {
        self.frozen_bytes() as u64 + self.runs.iter().map(|run| run.stored.length).sum::<u64>()
    }

    pub fn frozen_bytes(&self) -> usize {
        self.frozen.as_ref().map_or(0, |(memory, _)| memory.bytes())
    }

    pub fn has_frozen(&self) -> bool {
        self.frozen.is_some()
    }

    pub fn get(&self, key: &[u8]) -> Result<Value> {
        if let Some(value) = self.frozen.as_ref().and_then(|(memory, _)| memory.get(key)) {
            return Ok(Value::from_slice(value));
        }
        let hash = KeyHash::of(key);
        for run in self.runs.iter().rev() {
            if let Some(value) = run.get(key, hash, &self.cache)? {
                return Ok(value);
            }
        }
        Ok(Value::new())
    }

    /// Adds a cursor for each layer that may have keys with `prefix` from `from` on, the latest first.
    pub fn add_layers<'a>(&'a self, prefix: &[u8], from: &[u8], layers: &mut Layers<'a>) -> Result<()> {
        layers.extend(self.frozen.iter().map(|(memory, _)| Layer::of_memory(memory.sorted_from(from))));
        for run in self.runs.iter().rev() {
            layers.extend(run.cursor(prefix, from, Some(&self.cache))?.map(Layer::Run));
        }
        Ok(())
    }

    /// Takes entries over, and starts to write them. It waits if the ones before are still being written.
    pub fn freeze(&mut self, memory: Memory) -> Result<()> {
        self.finish_frozen()?;
        let memory = Arc::new(memory);
        let entries = memory.clone();
        let keeps_removals = !self.runs.is_empty();
        let job = self.spawn(move |add| {
            let mut entries = entries.entries().filter(|(_, value)| keeps_removals || !value.is_empty());
            entries.try_for_each(|(key, value)| add(key, value))
        })?;
        self.frozen = Some((memory, job));
        Ok(())
    }

    /// Waits until the frozen entries are in a run.
    pub fn finish_frozen(&mut self) -> Result<()> {
        if let Some((memory, job)) = self.frozen.take() {
            let run = self.finish(job)?;
            self.runs.extend(run);
            // Freeing that many entries takes a while. If there is no thread for it, it happens here.
            let _ = std::thread::Builder::new().spawn(move || drop(memory));
        }
        self.tend_merge()
    }

    /// Takes over the runs that are whole by now.
    pub fn take_finished(&mut self) -> Result<()> {
        if self.frozen.as_ref().is_some_and(|(_, job)| job.thread.is_finished()) {
            self.finish_frozen()
        } else {
            self.tend_merge()
        }
    }

    fn tend_merge(&mut self) -> Result<()> {
        let must_wait = self.runs.len() >= MOST_RUNS;
        if let Some((places, job)) = self.merging.take_if(|(_, job)| must_wait || job.thread.is_finished()) {
            let merged = self.finish(job)?;
            for run in self.runs.splice(places, merged).collect::<Vec<_>>() {
                run.leave(&self.cache);
                self.discard(&run.stored.file);
            }
        }
        if self.merging.is_none()
            && let Some(places) = self.runs_to_merge()
        {
            let runs = self.runs[places.clone()].to_vec();
            let keeps_removals = places.start > 0;
            let job = self.spawn(move |add| {
                let cursors: Vec<_> = runs.iter().rev().map(|run| run.cursor(&[], &[], None)).collect::<Result<_>>()?;
                let mut layers: Vec<Layer> = cursors.into_iter().flatten().map(Layer::Run).collect();
                merge(&mut layers, |key, value| {
                    if keeps_removals || !value.is_empty() { add(key, value).map(|()| true) } else { Ok(true) }
                })
            })?;
            self.merging = Some((places, job));
        }
        Ok(())
    }

    /// The latest runs, from the first one on that is no larger than those after it together.
    fn runs_to_merge(&self) -> Option<Range<usize>> {
        let bytes_after = |place: usize| self.runs[place + 1..].iter().map(|run| run.stored.length).sum();
        let last_start = self.runs.len().checked_sub(LEAST_RUNS_MERGED)?;
        let start = (0..=last_start).find(|&place| self.runs[place].stored.length <= bytes_after(place));
        Some(start.or((self.runs.len() >= MOST_RUNS).then_some(0))?..self.runs.len())
    }

    /// Starts a thread that writes the entries which `fill` adds.
    fn spawn(
        &self,
        fill: impl FnOnce(&mut dyn FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> + Send + 'static,
    ) -> Result<Job> {
        let name = format!("{}.run", uuid::Uuid::new_v4());
        let StateConfig { folder, is_checkpointed, .. } = self.config.clone();
        let mut writer = RunWriter::create(&folder, &name).map_err(|cause| frames::write_error(&folder, cause))?;
        let is_closing = self.is_closing.clone();
        let write = move || {
            let failed = |cause| frames::write_error(&folder, cause);
            fill(&mut |key, value| {
                if is_closing.load(Ordering::Relaxed) {
                    return Err(Error::new(Code::Internal, "the store has been closed"));
                }
                writer.add(key, value).map_err(failed)
            })?;
            let (stored, file) = writer.finish().map_err(failed)?;
            if is_checkpointed {
                // This spares the commit of the next checkpoint the wait.
                file.sync_data().map_err(failed)?;
            }
            Run::open(&folder, stored)
        };
        let thread = std::thread::Builder::new().name("state".to_owned()).spawn(write);
        Ok(Job { name, thread: thread.map_err(|cause| frames::write_error(&self.config.folder, cause))? })
    }

    /// Waits for a thread's run. Returns `None` if that has no entry.
    fn finish(&mut self, job: Job) -> Result<Option<Arc<Run>>> {
        let run =
            job.thread.join().map_err(|_| Error::new(Code::Internal, "the writer of a state's file has failed"))??;
        tracing::debug!("wrote {} bytes of state to {}", run.stored.length, job.name);
        if run.is_empty() {
            self.discard(&job.name);
            return Ok(None);
        }
        if self.config.is_checkpointed {
            self.unsynced.push(UnsyncedFile { path: self.config.folder.join(&job.name), new_bytes: run.stored.length });
        }
        Ok(Some(Arc::new(run)))
    }

    /// Removes a file that is no longer needed, unless a checkpoint may name it.
    fn discard(&mut self, name: &str) {
        let path = self.config.folder.join(name);
        self.unsynced.retain(|file| file.path != path);
        if !self.config.is_checkpointed {
            // The folder is a temporary one, and takes the file with it if this fails.
            let _ = std::fs::remove_file(path);
        }
    }

    /// Returns the runs, and adds those that are new to `unsynced`.
    pub fn seal(&mut self, unsynced: &mut Vec<UnsyncedFile>) -> Vec<StoredRun> {
        unsynced.append(&mut self.unsynced);
        self.runs.iter().map(|run| run.stored.clone()).collect()
    }

    /// The names of the runs, and of those that are being written.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        let jobs = self.frozen.iter().map(|(_, job)| job).chain(self.merging.iter().map(|(_, job)| job));
        self.runs.iter().map(|run| run.stored.file.as_str()).chain(jobs.map(|job| job.name.as_str()))
    }
}

impl Older for Disk {
    /// It reads no block.
    fn may_have(&self, key: &[u8]) -> Result<bool> {
        if let Some(value) = self.frozen.as_ref().and_then(|(memory, _)| memory.get(key)) {
            return Ok(!value.is_empty());
        }
        let hash = KeyHash::of(key);
        for run in self.runs.iter().rev() {
            if run.segment_with(key, hash, &self.cache)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.is_closing.store(true, Ordering::Relaxed);
        let names: Vec<String> = self.files().map(str::to_owned).collect();
        for job in self.frozen.take().map(|(_, job)| job).into_iter().chain(self.merging.take().map(|(_, job)| job)) {
            // No checkpoint names what it has written.
            let _ = job.thread.join();
        }
        names.iter().for_each(|name| self.discard(name));
    }
}
