//! The store as one map, over its memory, its disk and its log.
//!
//! **Invariant.** The log, followed by the entries that are marked dirty, gives the whole map. Memory shadows the disk,
//! and an empty value is no value.
//!
//! **Crashes.** A checkpoint holds the log's length. Recovery replays that much and cuts off the rest. What was spilled to
//! disk is a cache, and is made again.

use std::time::Instant;

use pipeline_api::Result;

use super::disk::Disk;
use super::log::{Extent, Log, SealedLog};
use super::memory::{Memory, Slot};
use crate::bytes::{Key, Value, successor};
use crate::config::StateConfig;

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

pub struct StateStore {
    config: StateConfig,
    memory: Memory,
    /// There is no disk before the first spill.
    disk: Option<Disk>,
    log: Log,
}

impl StateStore {
    /// Opens the store as it was at the checkpoint that `saved` is from, or an empty one.
    ///
    /// The keys that start with `hashed_tag` are quicker to look up, and must not be scanned before
    /// [`Self::stop_hashing`].
    pub fn open(config: StateConfig, hashed_tag: Option<u8>, saved: Option<&Extent>) -> Result<Self> {
        let folder = config.logs.clone();
        let mut store = Self { config, memory: Memory::new(hashed_tag), disk: None, log: Log::new(&folder) };
        if let Some(extent) = saved {
            let started = Instant::now();
            store.log = Log::replay(&folder, extent, |key, value| store.restore(key, value))?;
            tracing::debug!("replayed {} bytes of state log {} in {:?}", extent.length, extent.file, started.elapsed());
        }
        Ok(store)
    }

    fn restore(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let slot = Slot {
            value: Value::from_slice(value),
            is_dirty: false,
            is_logged: !value.is_empty(),
            is_on_disk: self.disk.is_some(),
        };
        self.memory.restore(key, slot);
        self.spill_if_full()
    }

    /// From now on every key can be scanned.
    pub fn stop_hashing(&mut self) {
        self.memory.stop_hashing();
    }

    /// Returns a copy of the key's value, which is empty if it has none.
    pub fn get(&self, key: &[u8]) -> Result<Value> {
        match (self.memory.get(key), &self.disk) {
            (Some(value), _) => Ok(Value::from_slice(value)),
            (None, Some(disk)) => disk.get(key),
            (None, None) => Ok(Value::new()),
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
        let load = || load_slot(self.disk.as_ref(), key, old);
        let outcome = self.memory.write(key, &mut self.log, load, change)?;
        self.spill_if_full()?;
        Ok(outcome)
    }

    /// Visits the keys and values of a range in order, for as long as `visit` returns true.
    pub fn scan(&self, range: KeyRange, mut visit: impl FnMut(&[u8], &[u8]) -> bool) -> Result<()> {
        let KeyRange { prefix, from } = range;
        let mut in_memory = self.memory.sorted_from(from).take_while(|(key, _)| key.starts_with(prefix)).peekable();
        let mut goes_on_after = |key: &[u8], value: &[u8]| value.is_empty() || visit(key, value);

        for spilled in self.disk.iter().flat_map(|disk| disk.range(prefix, from)) {
            let (spilled_key, spilled_value) = spilled?;
            let mut is_shadowed = false;
            while let Some((key, value)) = in_memory.next_if(|(key, _)| **key <= spilled_key[..]) {
                is_shadowed = *key == spilled_key[..];
                if !goes_on_after(key, value) {
                    return Ok(());
                }
            }
            if !is_shadowed && !goes_on_after(&spilled_key, &spilled_value) {
                return Ok(());
            }
        }

        for (key, value) in in_memory {
            if !goes_on_after(key, value) {
                break;
            }
        }
        Ok(())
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

    #[inline]
    fn spill_if_full(&mut self) -> Result<()> {
        if self.memory.bytes() > self.config.memory { self.spill() } else { Ok(()) }
    }

    /// Moves all entries from memory to disk.
    fn spill(&mut self) -> Result<()> {
        let started = Instant::now();
        self.memory.log_dirty(&mut self.log)?;
        let disk = match &mut self.disk {
            Some(disk) => disk,
            absent => absent.insert(Disk::create(&self.config)?),
        };

        let mut entries: Vec<_> = self.memory.hashed().chain(self.memory.sorted_from(&[])).collect();
        entries.sort_by_key(|(key, _)| *key);
        disk.ingest(&entries)?;
        tracing::debug!("spilled {} entries of state to disk in {:?}", entries.len(), started.elapsed());
        self.memory.clear();
        Ok(())
    }

    /// Logs what has changed. Once most of the log is outdated it starts a new one, at a cost that those changes cover.
    pub fn checkpoint(&mut self) -> Result<SealedLog> {
        self.memory.log_dirty(&mut self.log)?;
        if self.log.needs_compaction() {
            let started = Instant::now();
            self.log = self.compacted_log()?;
            tracing::debug!("compacted a state log in {:?}", started.elapsed());
        }
        self.log.seal()
    }

    /// Writes the whole map to a new log.
    fn compacted_log(&self) -> Result<Log> {
        let mut log = Log::new(&self.config.logs);
        let mut outcome = Ok(());
        self.scan(KeyRange::with_prefix(&[]), |key, value| {
            outcome = log.append(key, value);
            outcome.is_ok()
        })?;
        outcome?;

        // The scan gave the disk's values of hashed keys. Later entries win, so memory's values and removals follow.
        for (key, value) in self.memory.hashed() {
            log.append(key, value)?;
        }
        log.mark_compacted()?;
        Ok(log)
    }

    /// The name of the log file that is being written.
    pub fn log_name(&self) -> Option<&str> {
        self.log.name()
    }
}

/// Makes the slot for a key that is not in memory.
#[inline]
fn load_slot(disk: Option<&Disk>, key: &[u8], old: OldValue) -> Result<Slot> {
    let mut value = Value::new();
    let is_on_disk = match (disk, old) {
        (None, _) => false,
        (Some(_), OldValue::Ignored) => true,
        (Some(disk), OldValue::Read) => {
            value = disk.get(key)?;
            !value.is_empty()
        }
    };
    Ok(Slot { value, is_dirty: false, is_logged: is_on_disk, is_on_disk })
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    #[test]
    fn it_equals_a_plain_map_through_spills_compactions_and_crashes() {
        let folder = tempfile::tempdir().unwrap();
        let config =
            StateConfig { logs: folder.path().join("logs"), cache: folder.path().join("cache"), memory: 200_000 };
        let mut random = fastrand::Rng::with_seed(1);
        let mut store = StateStore::open(config.clone(), Some(0), None).unwrap();
        let mut model = BTreeMap::<[u8; 3], Vec<u8>>::new();
        let mut saved_extent = None;
        let mut saved_model = BTreeMap::new();
        let mut files = BTreeSet::new();

        for _ in 0..30_000 {
            let key = [random.u8(0..2), random.u8(0..4), random.u8(..)];
            match random.u32(0..3000) {
                0 => {
                    store = StateStore::open(config.clone(), Some(0), saved_extent.as_ref()).unwrap();
                    model = saved_model.clone();
                }
                1..10 => {
                    saved_extent = store.checkpoint().unwrap().extent;
                    saved_model = model.clone();
                    files.extend(store.log_name().map(str::to_owned));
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
        assert!(store.disk.is_some() && files.len() > 1);
    }

    #[test]
    fn a_checkpoint_writes_what_changed_and_damage_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let config =
            StateConfig { logs: folder.path().to_owned(), cache: folder.path().join("cache"), memory: 64 << 20 };
        let mut store = StateStore::open(config.clone(), None, None).unwrap();
        for key in 0..50_000u32 {
            store.put(&key.to_be_bytes(), b"value").unwrap();
        }
        let before = store.checkpoint().unwrap().extent.unwrap();
        store.put(&[0; 4], b"other").unwrap();
        let after = store.checkpoint().unwrap().extent.unwrap();
        assert!(after.length - before.length < 50);

        let path = folder.path().join(&after.file);
        let mut bytes = std::fs::read(&path).unwrap();
        bytes[1000] ^= 1;
        std::fs::write(&path, bytes).unwrap();
        assert!(StateStore::open(config, None, Some(&after)).err().unwrap().to_string().contains("damaged"));
    }
}
