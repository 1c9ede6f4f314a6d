//! The store as one map, over its memory, its disk and its log.
//!
//! **Invariant.** Memory shadows the disk, and an empty value is no value. The log, followed by the entries that are
//! marked dirty, gives all that is in memory. The frozen log does so for the entries that are on their way to a run.
//!
//! **Crashes.** A checkpoint names the runs, and holds the logs' lengths. Recovery opens the runs, replays that much of
//! the logs, and cuts off the rest. So its work is bounded by the store's memory, and not by its size.

use std::time::Instant;

use pipeline_api::Result;
use serde::{Deserialize, Serialize};

use super::disk::Disk;
use super::frames::UnsyncedFile;
use super::log::{Extent, Log};
use super::memory::Memory;
use super::merge::{Layer, Layers, merge};
use super::run::StoredRun;
use super::share::Share;
use super::slot::{Marks, Slot, Write};
use crate::bytes::{Key, Value, successor};
use crate::config::StateConfig;

/// A log may be this much longer than its entries are in memory.
const LOG_SLACK_BYTES: u64 = 16 << 20;
/// Up to this many bytes in memory, a long log is replaced by a new one, and no run is written.
const SMALL_MEMORY_BYTES: usize = 32 << 20;
const PAGE_ENTRIES: usize = 1024;
/// A page ends once its keys and values are this large.
const PAGE_BYTES: usize = 1 << 20;

/// The keys that start with `prefix`, from the key `from` on.
#[derive(Clone, Copy)]
pub struct KeyRange<'a> {
    pub prefix: &'a [u8],
    pub from: &'a [u8],
}

impl<'a> KeyRange<'a> {
    pub fn with_prefix(prefix: &'a [u8]) -> Self {
        Self { prefix, from: prefix }
    }
}

/// Whether a write looks at the value that it replaces.
#[derive(Clone, Copy)]
enum OldValue {
    Read,
    Ignored,
}

/// A store as a checkpoint holds it. The field names are part of the stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredState {
    /// Release 0.1.0 had all entries in this log.
    log: Option<Extent>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    frozen_log: Option<Extent>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    runs: Vec<StoredRun>,
}

impl StoredState {
    pub fn files(&self) -> impl Iterator<Item = &str> {
        let logs = self.log.iter().chain(&self.frozen_log).map(|extent| extent.file.as_str());
        logs.chain(self.runs.iter().map(|run| run.file.as_str()))
    }
}

pub struct SealedState {
    pub stored: StoredState,
    /// These must reach the disk before the checkpoint does.
    pub unsynced: Vec<UnsyncedFile>,
}

pub struct StateStore {
    config: StateConfig,
    memory: Memory,
    share: Share,
    disk: Disk,
    log: Log,
    frozen_log: Option<Log>,
}

impl StateStore {
    /// Opens the store as it was at the checkpoint that `saved` is from, or an empty one.
    ///
    /// The keys that start with `hashed_tag` are quicker to look up, and must not be scanned before
    /// [`Self::stop_hashing`].
    pub fn open(config: StateConfig, hashed_tag: Option<u8>, saved: Option<&StoredState>) -> Result<Self> {
        let started = Instant::now();
        let saved = saved.cloned().unwrap_or_default();
        let mut store = Self {
            memory: Memory::new(hashed_tag),
            share: Share::new(&config),
            disk: Disk::open(&config, &saved.runs)?,
            log: Log::new(&config),
            frozen_log: None,
            config: config.clone(),
        };

        let mut has_overflowed = false;
        for extent in saved.frozen_log.iter().chain(&saved.log) {
            store.log = Log::replay(&config, extent, |key, value| {
                has_overflowed |= store.restore(key, value)?;
                Ok(())
            })?;
        }
        if has_overflowed || saved.frozen_log.is_some() {
            // No single log has just the entries that are in memory now.
            store.disk.freeze(store.memory.take())?;
            store.disk.finish_frozen()?;
            store.log = Log::new(&config);
        }
        if saved != StoredState::default() {
            tracing::debug!("opened a state of {} files in {:?}", saved.files().count(), started.elapsed());
        }
        Ok(store)
    }

    /// Takes an entry of a log, and returns whether memory has been frozen for it.
    fn restore(&mut self, key: &[u8], value: &[u8]) -> Result<bool> {
        let marks = Marks { is_dirty: false, is_logged: !value.is_empty(), is_on_disk: Some(!self.disk.is_empty()) };
        self.memory.restore(key, Slot { value: Value::from_slice(value), marks });
        // The entries of both logs have fitted in memory before, so they may take twice the usual limit.
        let is_full = self.share.is_exceeded(self.memory.bytes() / 2, self.memory.bytes() / 2);
        if is_full {
            self.disk.freeze(self.memory.take())?;
            self.disk.finish_frozen()?;
        }
        Ok(is_full)
    }

    /// From now on every key can be scanned.
    pub fn stop_hashing(&mut self) -> Result<()> {
        if self.memory.stop_hashing() { self.disk.finish_frozen() } else { Ok(()) }
    }

    /// Returns a copy of the key's value, which is empty if it has none.
    pub fn get(&self, key: &[u8]) -> Result<Value> {
        match self.memory.get(key) {
            Some(value) => Ok(Value::from_slice(value)),
            None if self.disk.is_empty() => Ok(Value::new()),
            None => self.disk.get(key),
        }
    }

    /// Changes the key's value in place, and returns what `change` returns.
    #[inline]
    pub fn update<T>(&mut self, key: &[u8], change: impl FnOnce(&mut Value) -> T) -> Result<T> {
        self.write(key, OldValue::Read, change)
    }

    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.write(key, OldValue::Ignored, |old| *old = Value::from_slice(value))
    }

    pub fn remove(&mut self, key: &[u8]) -> Result<()> {
        self.put(key, &[])
    }

    #[inline]
    fn write<T>(&mut self, key: &[u8], old: OldValue, change: impl FnOnce(&mut Value) -> T) -> Result<T> {
        let load = || load_slot(&self.disk, key, old);
        let outcome = self.memory.write(Write { key, log: &mut self.log, older: &self.disk }, load, change)?;
        if self.memory.bytes() > self.share.next_check {
            self.freeze_if_full()?;
        }
        Ok(outcome)
    }

    #[cold]
    fn freeze_if_full(&mut self) -> Result<()> {
        // This frees the entries that were frozen before, as soon as they are in a run.
        self.disk.take_finished()?;
        if self.share.is_exceeded(self.memory.bytes(), self.disk.frozen_bytes()) { self.freeze() } else { Ok(()) }
    }

    /// Visits the keys and values of a range in order, for as long as `visit` returns true.
    pub fn scan(&self, range: KeyRange, mut visit: impl FnMut(&[u8], &[u8]) -> bool) -> Result<()> {
        let KeyRange { prefix, from } = range;
        let mut goes_on_after =
            |key: &[u8], value: &[u8]| key.starts_with(prefix) && (value.is_empty() || visit(key, value));
        let mut in_memory = self.memory.sorted_from(from);
        if self.disk.is_empty() {
            in_memory.all(|(key, value)| goes_on_after(key, value));
            return Ok(());
        }

        let mut layers = Layers::new();
        layers.push(Layer::of_memory(in_memory));
        self.disk.add_layers(prefix, from, &mut layers)?;
        merge(&mut layers, |key, value| Ok(goes_on_after(key, value)))
    }

    /// Copies the first keys and values of a range, for a caller that writes as it goes. The page ends before the first
    /// entry that `is_within` refuses, after `limit` entries, or once it is large.
    pub fn page(
        &self,
        range: KeyRange,
        limit: usize,
        mut is_within: impl FnMut(&[u8], &[u8]) -> bool,
    ) -> Result<Vec<(Key, Value)>> {
        let mut page = Vec::new();
        let mut bytes = 0;
        self.scan(range, |key, value| {
            if !is_within(key, value) {
                return false;
            }
            page.push((Key::from_slice(key), Value::from_slice(value)));
            bytes += key.len() + value.len();
            page.len() < limit && bytes < PAGE_BYTES
        })?;
        Ok(page)
    }

    /// Calls `work`, which may write, for each key and value of a range. It stops at the first key that `is_within`
    /// refuses.
    pub fn for_each(
        &mut self,
        range: KeyRange,
        is_within: impl Fn(&[u8]) -> bool,
        mut work: impl FnMut(&mut Self, &[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut from = Key::from_slice(range.from);
        loop {
            let page =
                self.page(KeyRange { prefix: range.prefix, from: &from }, PAGE_ENTRIES, |key, _| is_within(key))?;
            let Some((last, _)) = page.last() else { return Ok(()) };
            from = successor(last);
            for (key, value) in &page {
                work(self, key, value)?;
            }
        }
    }

    /// Hands all entries in memory to the disk, which writes them beside the caller's work.
    #[cold]
    fn freeze(&mut self) -> Result<()> {
        if self.config.is_checkpointed {
            self.memory.log_dirty(&mut self.log)?;
        }
        self.disk.freeze(self.memory.take())?;
        self.frozen_log = Some(std::mem::replace(&mut self.log, Log::new(&self.config)));
        Ok(())
    }

    /// Logs what has changed, and returns what a checkpoint needs to cover it.
    pub fn checkpoint(&mut self) -> Result<SealedState> {
        self.memory.log_dirty(&mut self.log)?;
        self.shorten_log()?;
        self.freeze_if_full()?;
        if !self.disk.has_frozen() {
            self.frozen_log = None;
        }

        let mut unsynced = Vec::new();
        for log in self.frozen_log.iter_mut().chain([&mut self.log]) {
            unsynced.extend(log.seal()?);
        }
        let stored = StoredState {
            log: self.log.extent().cloned(),
            frozen_log: self.frozen_log.as_ref().and_then(Log::extent).cloned(),
            runs: self.disk.seal(&mut unsynced),
        };
        Ok(SealedState { stored, unsynced })
    }

    /// Starts a new log once most of this one is outdated, at a cost that those changes cover. No entry may be dirty.
    fn shorten_log(&mut self) -> Result<()> {
        let length = self.log.extent().map_or(0, |extent| extent.length);
        if length <= 2 * self.memory.bytes() as u64 + LOG_SLACK_BYTES {
            return Ok(());
        }
        if self.memory.bytes() > SMALL_MEMORY_BYTES {
            return self.freeze();
        }
        self.log = Log::new(&self.config);
        self.memory.entries().try_for_each(|(key, value)| self.log.append(key, value))
    }

    /// About how many bytes the entries take, in memory and in runs. An entry that is in several of these counts in each.
    pub fn bytes(&self) -> u64 {
        self.memory.bytes() as u64 + self.disk.bytes()
    }

    /// The names of the files that are in use, whether a checkpoint has named them yet or not.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        let logs = self.frozen_log.iter().chain([&self.log]).filter_map(Log::extent);
        logs.map(|extent| extent.file.as_str()).chain(self.disk.files())
    }
}

/// Removes every file of `folder` but those that are `needed`. One that cannot be removed is left for the next call.
pub fn remove_unused_files(folder: &std::path::Path, needed: &[&str]) {
    let Ok(entries) = std::fs::read_dir(folder) else { return };
    for entry in entries.flatten() {
        if !needed.iter().any(|name| entry.file_name() == *name) {
            let _ = std::fs::remove_file(entry.path());
        }
    }
}

/// Makes the slot for a key that is not in memory.
#[inline]
fn load_slot(disk: &Disk, key: &[u8], old: OldValue) -> Result<Slot> {
    let mut value = Value::new();
    let is_on_disk = match old {
        _ if disk.is_empty() => Some(false),
        OldValue::Ignored => None,
        OldValue::Read => {
            value = disk.get(key)?;
            Some(!value.is_empty())
        }
    };
    Ok(Slot { value, marks: Marks { is_dirty: false, is_logged: is_on_disk == Some(true), is_on_disk } })
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    fn config(folder: &tempfile::TempDir, memory: usize) -> StateConfig {
        StateConfig { is_checkpointed: true, ..StateConfig::scratch(folder.path(), memory) }
    }

    fn fill(store: &mut StateStore, keys: std::ops::Range<u32>) {
        keys.for_each(|key| store.put(&key.to_be_bytes(), &key.to_le_bytes().repeat(9)).unwrap());
    }

    fn assert_filled(store: &StateStore, count: u32) {
        let mut next = 0_u32;
        let check = |key: &[u8], value: &[u8]| {
            assert_eq!((key, value), (&next.to_be_bytes()[..], &next.to_le_bytes().repeat(9)[..]));
            next += 1;
            true
        };
        store.scan(KeyRange::with_prefix(&[]), check).unwrap();
        assert_eq!(next, count);
        assert!(
            (0..count + 50).step_by(7).all(|key| store.get(&key.to_be_bytes()).unwrap().is_empty() == (key >= count))
        );
    }

    #[test]
    fn a_large_state_is_opened_with_a_short_replay_and_a_damaged_run_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let config = config(&folder, 1 << 20);
        let mut store = StateStore::open(config.clone(), None, None).unwrap();
        fill(&mut store, 0..100_000);
        let saved = store.checkpoint().unwrap().stored;
        drop(store);
        assert!(saved.log.iter().chain(&saved.frozen_log).map(|log| log.length).sum::<u64>() < 1 << 20);
        assert_filled(&StateStore::open(config.clone(), None, Some(&saved)).unwrap(), 100_000);

        let path = folder.path().join(&saved.runs[0].file);
        let mut bytes = std::fs::read(&path).unwrap();
        bytes[1000] ^= 1;
        std::fs::write(&path, bytes).unwrap();
        // Opening reads the runs too, if the checkpoint has caught a frozen log on its way to one.
        let scanned = StateStore::open(config, None, Some(&saved))
            .and_then(|store| store.scan(KeyRange::with_prefix(&[]), |_, _| true));
        assert!(scanned.unwrap_err().to_string().contains("damaged"));
    }

    #[test]
    fn a_state_that_is_all_in_its_log_moves_to_runs() {
        let folder = tempfile::tempdir().unwrap();
        let mut store = StateStore::open(config(&folder, 64 << 20), None, None).unwrap();
        fill(&mut store, 0..20_000);
        let released = store.checkpoint().unwrap().stored;

        let mut store = StateStore::open(config(&folder, 1 << 19), None, Some(&released)).unwrap();
        let moved = store.checkpoint().unwrap().stored;
        assert_eq!((released.runs.len(), &moved.log), (0, &None));
        assert_filled(&StateStore::open(config(&folder, 1 << 20), None, Some(&moved)).unwrap(), 20_000);
    }

    #[test]
    fn a_long_log_of_few_keys_is_replaced_with_its_removals() {
        let folder = tempfile::tempdir().unwrap();
        let config = config(&folder, 1 << 20);
        let mut store = StateStore::open(config.clone(), None, None).unwrap();
        fill(&mut store, 0..5001);
        store.freeze().unwrap();
        store.remove(&5000_u32.to_be_bytes()).unwrap();
        for _ in 0..200 {
            store.put(&[0; 4], &[7; 100_000]).unwrap();
            store.checkpoint().unwrap();
        }
        fill(&mut store, 0..1);
        let saved = store.checkpoint().unwrap().stored;
        assert!(saved.log.as_ref().unwrap().length < LOG_SLACK_BYTES);
        assert_filled(&StateStore::open(config, None, Some(&saved)).unwrap(), 5000);
    }

    #[test]
    fn it_equals_a_plain_map_through_spills_compactions_and_crashes() {
        let folder = tempfile::tempdir().unwrap();
        let config = config(&folder, 200_000);
        let mut random = fastrand::Rng::with_seed(1);
        let mut store = StateStore::open(config.clone(), Some(0), None).unwrap();
        let mut model = BTreeMap::<[u8; 3], Vec<u8>>::new();
        let mut saved = StoredState::default();
        let mut saved_model = BTreeMap::new();
        let mut files = BTreeSet::new();

        for _ in 0..30_000 {
            let key = [random.u8(0..2), random.u8(0..4), random.u8(..)];
            match random.u32(0..3000) {
                0 => {
                    store = StateStore::open(config.clone(), Some(0), Some(&saved)).unwrap();
                    model = saved_model.clone();
                }
                1..10 => {
                    saved = store.checkpoint().unwrap().stored;
                    saved_model = model.clone();
                    files.extend(saved.runs.iter().map(|run| run.file.clone()));
                    remove_unused_files(folder.path(), &store.files().collect::<Vec<_>>());
                }
                10..100 => {
                    let range = KeyRange { prefix: &[1, key[1]], from: &[1, key[1], key[2]] };
                    let page = store.page(range, 20, |_, _| true).unwrap();
                    let found = page.iter().map(|(key, value)| (&key[..], &value[..]));
                    let expected = model.range([1, key[1], key[2]]..=[1, key[1], 255]).take(20);
                    assert!(found.eq(expected.map(|(key, value)| (&key[..], &value[..]))));
                }
                100..1000 => {
                    store.remove(&key).unwrap();
                    model.remove(&key);
                }
                1000..2000 => {
                    let value = vec![random.u8(..); random.usize(1..5000)];
                    store.put(&key, &value).unwrap();
                    model.insert(key, value);
                }
                _ => {
                    store.update(&key, |value| value.push(7)).unwrap();
                    model.entry(key).or_default().push(7);
                }
            }
            assert_eq!(store.get(&key).unwrap()[..], model.get(&key).cloned().unwrap_or_default());
        }
        assert!(files.len() > 10 * saved.runs.len());
    }

    #[test]
    fn a_checkpoint_writes_what_changed_and_damage_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let config = config(&folder, 64 << 20);
        let mut store = StateStore::open(config.clone(), None, None).unwrap();
        for key in 0..50_000u32 {
            store.put(&key.to_be_bytes(), b"value").unwrap();
        }
        let before = store.checkpoint().unwrap().stored.log.unwrap();
        store.put(&[0; 4], b"other").unwrap();
        let saved = store.checkpoint().unwrap().stored;
        let after = saved.log.as_ref().unwrap();
        assert!(after.length - before.length < 50);

        let path = folder.path().join(&after.file);
        let mut bytes = std::fs::read(&path).unwrap();
        bytes[1000] ^= 1;
        std::fs::write(&path, bytes).unwrap();
        assert!(StateStore::open(config, None, Some(&saved)).err().unwrap().to_string().contains("damaged"));
    }
}
