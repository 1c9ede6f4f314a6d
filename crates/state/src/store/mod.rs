//! One operator's state: a map of bytes, in memory as far as its budget goes and on disk beyond that.
//!
//! **Invariant.** The log, followed by the entries that are marked dirty, gives the whole map. Memory shadows the disk,
//! and an empty value is no value.
//!
//! **Crashes.** A checkpoint holds the log's length. Recovery replays that much and cuts off the rest. What was spilled to
//! disk is a cache, and is made again.

mod disk;
mod log;

use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use ahash::HashMap;
use pipeline_api::{Error, MemoryBudget, Result};
use smallvec::SmallVec;

use disk::Disk;
use log::Log;
pub use log::{Extent, UnsyncedLog};

pub const INLINE_KEY_BYTES: usize = 32;
pub type Key = SmallVec<[u8; INLINE_KEY_BYTES]>;
pub type Value = SmallVec<[u8; 56]>;

/// What an entry costs beside its heap, in a table or a tree that is half full.
const ENTRY_BYTES: usize = 2 * size_of::<(Key, Slot)>();
const PAGE_ENTRIES: usize = 1024;

/// Where state is kept, and how much of it in memory.
#[derive(Debug, Clone)]
pub struct StateConfig {
    pub logs: PathBuf,
    pub cache: PathBuf,
    pub memory: usize,
}

impl StateConfig {
    /// For all operators of a pipeline.
    pub fn within(state_dir: &Path, budget: MemoryBudget) -> Self {
        Self {
            logs: state_dir.join("windows"),
            cache: state_dir.join("cache"),
            memory: budget.part(160 << 20) + budget.surplus() / 2,
        }
    }
}

struct Slot {
    value: Value,
    is_dirty: bool,
    /// The log may hold a value for it.
    is_logged: bool,
    is_on_disk: bool,
}

/// The keys that have changed since the log last took them. `None` once that is so large a part of memory that going
/// through all of it is quicker than looking each up.
struct Dirty(Option<Vec<Key>>);

impl Dirty {
    #[inline]
    fn add(&mut self, key: &[u8], entries: usize) {
        self.0.iter_mut().for_each(|keys| keys.push(Key::from_slice(key)));
        self.0.take_if(|keys| keys.len() > entries / 16);
    }
}

pub struct StateStore {
    /// The keys that start with `hashed_tag`, which are never scanned.
    hashed: HashMap<Key, Slot>,
    hashed_tag: Option<u8>,
    sorted: BTreeMap<Key, Slot>,
    dirty: Dirty,
    bytes: usize,
    room: StateConfig,
    disk: Option<Disk>,
    log: Log,
}

fn weight(key: &[u8], value: &Value) -> usize {
    ENTRY_BYTES
        + if key.len() > INLINE_KEY_BYTES { key.len() } else { 0 }
        + if value.spilled() { value.capacity() } else { 0 }
}

impl StateStore {
    pub fn open(room: StateConfig, hashed_tag: Option<u8>, saved: Option<&Extent>) -> Result<Self> {
        let hashed = HashMap::default();
        let sorted = BTreeMap::new();
        let log = Log::new(&room.logs);
        let mut store =
            Self { hashed, hashed_tag, sorted, dirty: Dirty(Some(Vec::new())), bytes: 0, room, disk: None, log };
        if let Some(extent) = saved {
            store.log = Log::replay(&store.room.logs.clone(), extent, |key, value| {
                store.take(key);
                let is_on_disk = store.disk.is_some();
                store.keep(
                    key,
                    Slot { value: Value::from_slice(value), is_dirty: false, is_logged: !value.is_empty(), is_on_disk },
                );
                store.relieve()
            })?;
        }
        Ok(store)
    }

    fn is_hashed(&self, key: &[u8]) -> bool {
        key.first() == self.hashed_tag.as_ref()
    }

    /// From now on every key can be scanned.
    pub fn stop_hashing(&mut self) {
        self.hashed_tag = None;
        self.sorted.extend(std::mem::take(&mut self.hashed));
    }

    pub fn get(&self, key: &[u8]) -> Result<Value> {
        match if self.is_hashed(key) { self.hashed.get(key) } else { self.sorted.get(key) } {
            Some(slot) => Ok(Value::from_slice(&slot.value)),
            None => self.disk.as_ref().map_or(Ok(Value::new()), |disk| disk.get(key)),
        }
    }

    #[inline]
    pub fn update<T>(&mut self, key: &[u8], change: impl FnOnce(&mut Value) -> T) -> Result<T> {
        self.write(key, true, change)
    }

    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.write(key, false, |old| *old = Value::from_slice(value))
    }

    pub fn remove(&mut self, key: &[u8]) -> Result<()> {
        self.put(key, &[])
    }

    #[inline]
    fn write<T>(&mut self, key: &[u8], reads: bool, change: impl FnOnce(&mut Value) -> T) -> Result<T> {
        let entries = self.hashed.len() + self.sorted.len();
        let (is_hashed, Self { hashed, sorted, dirty, bytes, disk, log, .. }) = (self.is_hashed(key), &mut *self);
        let fresh = || {
            let value = disk.as_ref().filter(|_| reads).map_or(Ok(Value::new()), |disk| disk.get(key))?;
            let is_on_disk = if reads { !value.is_empty() } else { disk.is_some() };
            Ok::<_, Error>(Slot { value, is_dirty: false, is_logged: is_on_disk, is_on_disk })
        };
        // Returns whether the slot is to be kept.
        let apply = |slot: &mut Slot, is_held: bool| {
            *bytes -= if is_held { weight(key, &slot.value) } else { 0 };
            let outcome = change(&mut slot.value);
            if !std::mem::replace(&mut slot.is_dirty, !slot.value.is_empty()) && slot.is_dirty {
                dirty.add(key, entries);
            }
            if slot.value.is_empty() && std::mem::take(&mut slot.is_logged) {
                log.append(key, &[])?;
            }
            let is_kept = slot.is_on_disk || !slot.value.is_empty();
            *bytes += if is_kept { weight(key, &slot.value) } else { 0 };
            Ok::<_, Error>((outcome, is_kept))
        };
        let outcome;
        if is_hashed {
            let is_kept;
            if let Some(slot) = hashed.get_mut(key) {
                (outcome, is_kept) = apply(slot, true)?;
                if !is_kept {
                    hashed.remove(key);
                }
            } else {
                let mut slot = fresh()?;
                (outcome, is_kept) = apply(&mut slot, false)?;
                hashed.extend(is_kept.then(|| (Key::from_slice(key), slot)));
            }
        } else {
            let is_kept;
            match sorted.entry(Key::from_slice(key)) {
                Entry::Occupied(mut entry) => {
                    (outcome, is_kept) = apply(entry.get_mut(), true)?;
                    if !is_kept {
                        entry.remove();
                    }
                }
                Entry::Vacant(entry) => {
                    let mut slot = fresh()?;
                    (outcome, is_kept) = apply(&mut slot, false)?;
                    if is_kept {
                        entry.insert(slot);
                    }
                }
            }
        }
        self.relieve().map(|()| outcome)
    }

    fn take(&mut self, key: &[u8]) -> Option<Slot> {
        let slot = if self.is_hashed(key) { self.hashed.remove(key) } else { self.sorted.remove(key) }?;
        self.bytes -= weight(key, &slot.value);
        Some(slot)
    }

    fn keep(&mut self, key: &[u8], slot: Slot) {
        if slot.is_on_disk || !slot.value.is_empty() {
            self.bytes += weight(key, &slot.value);
            let owned = Key::from_slice(key);
            if self.is_hashed(key) {
                self.hashed.insert(owned, slot)
            } else {
                self.sorted.insert(owned, slot)
            };
        }
    }

    /// Visits the keys with `prefix` in order, from `from` on, while `visit` says so.
    pub fn scan(&self, prefix: &[u8], from: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> bool) -> Result<()> {
        let held = self.sorted.range::<[u8], _>((Bound::Included(from), Bound::Unbounded));
        let mut held = held.take_while(|(key, _)| key.starts_with(prefix)).peekable();
        let mut offer = |key: &[u8], value: &[u8]| value.is_empty() || visit(key, value);
        for spilled in self.disk.iter().flat_map(|disk| disk.range(prefix, from)) {
            let ((key, value), mut is_shadowed) = (spilled?, false);
            while let Some((earlier, slot)) = held.next_if(|(earlier, _)| earlier[..] <= key[..]) {
                is_shadowed = earlier[..] == key[..];
                if !offer(earlier, &slot.value) {
                    return Ok(());
                }
            }
            if !is_shadowed && !offer(&key, &value) {
                return Ok(());
            }
        }
        held.all(|(key, slot)| offer(key, &slot.value));
        Ok(())
    }

    /// The first entries of a scan that `is_within` accepts, for a caller that writes as it goes.
    pub fn page(
        &self,
        prefix: &[u8],
        from: &[u8],
        most: usize,
        is_within: impl Fn(&[u8], &[u8]) -> bool,
    ) -> Result<Vec<(Key, Value)>> {
        let mut page = Vec::new();
        let mut bytes = 0;
        self.scan(prefix, from, |key, value| {
            let is_within = is_within(key, value);
            page.extend(is_within.then(|| (Key::from_slice(key), Value::from_slice(value))));
            bytes += key.len() + value.len();
            is_within && page.len() < most && bytes < 1 << 20
        })?;
        Ok(page)
    }

    /// Calls `work` for each entry of a scan, up to the first that `is_within` refuses.
    pub fn for_each(
        &mut self,
        (prefix, from): (&[u8], &[u8]),
        is_within: impl Fn(&[u8]) -> bool,
        mut work: impl FnMut(&mut Self, &[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut from = Key::from_slice(from);
        loop {
            let page = self.page(prefix, &from, PAGE_ENTRIES, |key, _| is_within(key))?;
            let Some((last, _)) = page.last() else { return Ok(()) };
            from = successor(last);
            page.iter().try_for_each(|(key, value)| work(self, key, value))?;
        }
    }

    fn log_dirty(&mut self) -> Result<()> {
        let (hashed_tag, Self { hashed, sorted, dirty, log, .. }) = (self.hashed_tag, self);
        let mut append = |key: &[u8], slot: &mut Slot| {
            if !std::mem::take(&mut slot.is_dirty) {
                return Ok(());
            }
            slot.is_logged = true;
            log.append(key, &slot.value)
        };
        let Some(keys) = dirty.0.replace(Vec::new()) else {
            return hashed.iter_mut().chain(sorted).try_for_each(|(key, slot)| append(key, slot));
        };
        keys.iter().try_for_each(|key| {
            let slot = if key.first() == hashed_tag.as_ref() { hashed.get_mut(key) } else { sorted.get_mut(key) };
            slot.map_or(Ok(()), |slot| append(key, slot))
        })
    }

    #[inline]
    fn relieve(&mut self) -> Result<()> {
        if self.bytes > self.room.memory { self.spill() } else { Ok(()) }
    }

    fn spill(&mut self) -> Result<()> {
        self.log_dirty()?;
        let disk = match &mut self.disk {
            Some(disk) => disk,
            absent => absent.insert(Disk::create(&self.room)?),
        };
        let mut entries: Vec<(&[u8], &[u8])> =
            self.hashed.iter().chain(&self.sorted).map(|(key, slot)| (&key[..], &slot.value[..])).collect();
        entries.sort_by_key(|(key, _)| *key);
        disk.ingest(&entries)?;
        self.hashed.clear();
        self.sorted.clear();
        self.bytes = 0;
        Ok(())
    }

    /// Writes what has changed. Once most of the log is outdated it starts a new one, at a cost that those changes cover.
    pub fn checkpoint(&mut self) -> Result<(Option<Extent>, Option<UnsyncedLog>)> {
        self.log_dirty()?;
        if self.log.has_outgrown_base() {
            let mut fresh = Log::new(&self.room.logs);
            let mut outcome = Ok(());
            // Later entries win, so a hashed one goes after the disk's, with its removal.
            self.scan(&[], &[], |key, value| {
                outcome = fresh.append(key, value);
                outcome.is_ok()
            })?;
            outcome?;
            self.hashed.iter().try_for_each(|(key, slot)| fresh.append(key, &slot.value))?;
            self.log = fresh.into_base()?;
        }
        self.log.seal()
    }

    pub fn log_name(&self) -> Option<&str> {
        self.log.name()
    }
}

/// The least key after this one.
pub fn successor(key: &[u8]) -> Key {
    key.iter().copied().chain([0]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_equals_a_plain_map_through_spills_compactions_and_crashes() {
        let folder = tempfile::tempdir().unwrap();
        let room = StateConfig { logs: folder.path().join("logs"), cache: folder.path().join("cache"), memory: 200_000 };
        let mut random = fastrand::Rng::with_seed(1);
        let mut store = StateStore::open(room.clone(), Some(0), None).unwrap();
        let mut model = BTreeMap::new();
        let mut saved = (None, BTreeMap::new());
        let mut files = std::collections::BTreeSet::new();
        for _ in 0..30_000 {
            let key = [random.u8(0..2), random.u8(0..4), random.u8(..)];
            match random.u32(0..3000) {
                0 => (store, model) = (StateStore::open(room.clone(), Some(0), saved.0.as_ref()).unwrap(), saved.1.clone()),
                1..10 => {
                    saved = (store.checkpoint().unwrap().0, model.clone());
                    files.extend(store.log_name().map(str::to_owned));
                }
                10..100 => {
                    let page = store.page(&[1, key[1]], &[1, key[1], key[2]], 20, |_, _| true).unwrap();
                    let expected = model.range([1, key[1], key[2]]..=[1, key[1], 255]).take(20);
                    assert!(
                        page.iter()
                            .map(|(key, value)| (&key[..], &value[..]))
                            .eq(expected.map(|(key, value): (&[u8; 3], &Vec<u8>)| (&key[..], &value[..])))
                    );
                }
                100..1000 => drop((store.remove(&key).unwrap(), model.remove(&key))),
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
        let room = StateConfig { logs: folder.path().to_owned(), cache: folder.path().join("cache"), memory: 64 << 20 };
        let mut store = StateStore::open(room.clone(), None, None).unwrap();
        (0..50_000u32).for_each(|key| store.put(&key.to_be_bytes(), b"value").unwrap());
        let before = store.checkpoint().unwrap().0.unwrap();
        store.put(&[0; 4], b"other").unwrap();
        let after = store.checkpoint().unwrap().0.unwrap();
        assert!(after.length - before.length < 50);
        let path = folder.path().join(&after.file);
        let mut bytes = std::fs::read(&path).unwrap();
        bytes[1000] ^= 1;
        std::fs::write(&path, bytes).unwrap();
        assert!(StateStore::open(room, None, Some(&after)).err().unwrap().to_string().contains("damaged"));
    }
}
