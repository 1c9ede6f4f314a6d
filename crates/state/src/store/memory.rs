//! The entries of a store that are in memory, and which of them the log has yet to take.

use ahash::HashMap;
use pipeline_api::Result;

use super::log::Log;
use super::pages::{Pages, Place, SortedEntries};
use super::slot::{Older, Slot, Write};
use crate::bytes::{INLINE_KEY_BYTES, Key, Value, compare};

/// What a hashed entry costs beside its heap, in a table that is half full.
const ENTRY_BYTES: usize = 2 * size_of::<(Key, Slot)>();

/// The hashed keys that have changed since the log last took them.
enum DirtyKeys {
    Listed(Vec<Key>),
    /// They are so large a part of the table that going through all of it is quicker than looking each up.
    Many,
}

impl DirtyKeys {
    #[inline]
    fn add(&mut self, key: &[u8], slot_count: usize) {
        if let Self::Listed(keys) = self {
            keys.push(Key::from_slice(key));
            if keys.len() > slot_count / 16 {
                *self = Self::Many;
            }
        }
    }
}

pub struct Memory {
    /// The slots whose keys start with `hashed_tag`. They are never scanned.
    hashed: HashMap<Key, Slot>,
    hashed_tag: Option<u8>,
    hashed_bytes: usize,
    dirty: DirtyKeys,
    sorted: Pages,
}

impl Memory {
    pub fn new(hashed_tag: Option<u8>) -> Self {
        Self {
            hashed: HashMap::default(),
            hashed_tag,
            hashed_bytes: 0,
            dirty: DirtyKeys::Listed(Vec::new()),
            sorted: Pages::default(),
        }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.hashed_bytes + self.sorted.bytes()
    }

    #[inline]
    fn is_hashed(&self, key: &[u8]) -> bool {
        self.hashed_tag.is_some_and(|tag| key.first() == Some(&tag))
    }

    /// Returns whether it has been hashing.
    pub fn stop_hashing(&mut self) -> bool {
        for (key, slot) in std::mem::take(&mut self.hashed) {
            self.put_sorted(self.sorted.find(&key), &key, &slot);
        }
        self.hashed_bytes = 0;
        self.hashed_tag.take().is_some()
    }

    /// Returns `None` if memory knows nothing of the key. An empty value means that the key has been removed.
    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        if self.is_hashed(key) {
            self.hashed.get(key).map(|slot| &slot.value[..])
        } else {
            self.sorted.get(self.sorted.find(key)).map(|(value, _)| value)
        }
    }

    /// Changes a key's value with one lookup. If the key has no slot, `load` makes it.
    #[inline]
    pub fn write<T>(
        &mut self,
        write: Write<impl Older>,
        load: impl FnOnce() -> Result<Slot>,
        change: impl FnOnce(&mut Value) -> T,
    ) -> Result<T> {
        let key = write.key;
        if self.is_hashed(key) {
            return self.write_hashed(write, load, change);
        }
        let place = self.sorted.find(key);
        let mut slot = match self.sorted.get(place) {
            Some((value, marks)) => Slot { value: Value::from_slice(value), marks },
            None => load()?,
        };
        let outcome = slot.change(write, change)?;
        self.put_sorted(place, key, &slot);
        Ok(outcome)
    }

    #[inline]
    fn write_hashed<T>(
        &mut self,
        write: Write<impl Older>,
        load: impl FnOnce() -> Result<Slot>,
        change: impl FnOnce(&mut Value) -> T,
    ) -> Result<T> {
        let key = write.key;
        let slot_count = self.hashed.len();
        let Some(slot) = self.hashed.get_mut(key) else {
            let mut slot = load()?;
            let outcome = slot.change(write, change)?;
            if slot.marks.is_dirty {
                self.dirty.add(key, slot_count);
            }
            self.add_hashed(key, slot);
            return Ok(outcome);
        };

        self.hashed_bytes -= hashed_size(key, slot);
        let was_dirty = slot.marks.is_dirty;
        let outcome = slot.change(write, change)?;
        if slot.marks.is_dirty && !was_dirty {
            self.dirty.add(key, slot_count);
        }
        if slot.is_needed() {
            self.hashed_bytes += hashed_size(key, slot);
        } else {
            self.hashed.remove(key);
        }
        Ok(outcome)
    }

    /// The key must have no slot.
    #[inline]
    fn add_hashed(&mut self, key: &[u8], slot: Slot) {
        if slot.is_needed() {
            self.hashed_bytes += hashed_size(key, &slot);
            self.hashed.insert(Key::from_slice(key), slot);
        }
    }

    #[inline]
    fn put_sorted(&mut self, place: Place, key: &[u8], slot: &Slot) {
        if slot.is_needed() {
            self.sorted.put(place, key, &slot.value, slot.marks);
        } else {
            self.sorted.remove(place);
        }
    }

    /// Puts a slot from a replay of the log in the place of the key's earlier one.
    pub fn restore(&mut self, key: &[u8], slot: Slot) {
        if !self.is_hashed(key) {
            return self.put_sorted(self.sorted.find(key), key, &slot);
        }
        if let Some(earlier) = self.hashed.remove(key) {
            self.hashed_bytes -= hashed_size(key, &earlier);
        }
        self.add_hashed(key, slot);
    }

    /// The keys and values that are not hashed, in order, starting at `from`.
    pub fn sorted_from(&self, from: &[u8]) -> SortedEntries<'_> {
        self.sorted.sorted_from(from)
    }

    /// All keys and values, in order.
    pub fn entries(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut hashed = Vec::from_iter(self.hashed.iter().map(|(key, slot)| (&key[..], &slot.value[..])));
        hashed.sort_unstable_by(|(first, _), (second, _)| compare(first, second));
        let tag = [self.hashed_tag.unwrap_or(0)];
        let before = self.sorted_from(&[]).take_while(move |(key, _)| **key < tag[..]);
        before.chain(hashed).chain(self.sorted_from(&tag))
    }

    /// Appends each value that has changed since the log last took it.
    pub fn log_dirty(&mut self, log: &mut Log) -> Result<()> {
        match std::mem::replace(&mut self.dirty, DirtyKeys::Listed(Vec::new())) {
            DirtyKeys::Many => {
                for (key, slot) in &mut self.hashed {
                    slot.marks.log_if_dirty(log, key, &slot.value)?;
                }
            }
            DirtyKeys::Listed(keys) => {
                for key in &keys {
                    if let Some(slot) = self.hashed.get_mut(key) {
                        slot.marks.log_if_dirty(log, key, &slot.value)?;
                    }
                }
            }
        }
        self.sorted.clean(|marks, key, value| marks.log_if_dirty(log, key, value))
    }

    /// Returns all slots, and leaves none.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.hashed_tag))
    }
}

/// How many bytes of memory a hashed slot and its key take.
#[inline]
fn hashed_size(key: &[u8], slot: &Slot) -> usize {
    let key_heap = if key.len() > INLINE_KEY_BYTES { key.len() } else { 0 };
    let value_heap = if slot.value.spilled() { slot.value.capacity() } else { 0 };
    ENTRY_BYTES + key_heap + value_heap
}
