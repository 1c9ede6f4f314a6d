//! The entries of a store that are in memory, and which of them the log has yet to take.
//!
//! **Invariant.** A slot with an empty value stays only to hide a value on disk. A removal is logged at once, so it needs
//! no slot until the next checkpoint.

use std::collections::btree_map::{self, BTreeMap, Entry};
use std::ops::Bound;

use ahash::HashMap;
use pipeline_api::Result;

use super::log::Log;
use crate::bytes::{INLINE_KEY_BYTES, Key, Value};

/// What an entry costs beside its heap, in a table or a tree that is half full.
const ENTRY_BYTES: usize = 2 * size_of::<(Key, Slot)>();

pub struct Slot {
    pub value: Value,
    /// The value has changed since the log last took it.
    pub is_dirty: bool,
    /// The log may hold a value for the key.
    pub is_logged: bool,
    /// The disk may hold a value for the key.
    pub is_on_disk: bool,
}

impl Slot {
    #[inline]
    fn is_needed(&self) -> bool {
        self.is_on_disk || !self.value.is_empty()
    }

    /// How many bytes of memory the slot and its key take.
    #[inline]
    fn size(&self, key: &[u8]) -> usize {
        let key_heap = if key.len() > INLINE_KEY_BYTES { key.len() } else { 0 };
        let value_heap = if self.value.spilled() { self.value.capacity() } else { 0 };
        ENTRY_BYTES + key_heap + value_heap
    }
}

/// The keys that have changed since the log last took them.
enum DirtyKeys {
    Listed(Vec<Key>),
    /// They are so large a part of memory that going through all of it is quicker than looking each up.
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
    sorted: BTreeMap<Key, Slot>,
    dirty: DirtyKeys,
    bytes: usize,
}

/// The keys and values of a range of [`Memory`], in order.
pub struct SortedSlots<'a>(btree_map::Range<'a, Key, Slot>);

impl<'a> Iterator for SortedSlots<'a> {
    type Item = (&'a [u8], &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(|(key, slot)| (&key[..], &slot.value[..]))
    }
}

/// One write, with what must be kept up to date beside its slot.
struct SlotWrite<'a> {
    key: &'a [u8],
    slot_count: usize,
    dirty: &'a mut DirtyKeys,
    bytes: &'a mut usize,
    log: &'a mut Log,
}

impl SlotWrite<'_> {
    /// Changes a slot whose size has been counted.
    #[inline]
    fn change_present<T>(self, slot: &mut Slot, change: impl FnOnce(&mut Value) -> T) -> Result<T> {
        *self.bytes -= slot.size(self.key);
        self.change(slot, change)
    }

    /// Changes a slot, and counts its size if it is still needed.
    #[inline]
    fn change<T>(self, slot: &mut Slot, change: impl FnOnce(&mut Value) -> T) -> Result<T> {
        let outcome = change(&mut slot.value);
        if slot.value.is_empty() {
            slot.is_dirty = false;
            if slot.is_logged {
                slot.is_logged = false;
                self.log.append(self.key, &[])?;
            }
        } else if !slot.is_dirty {
            slot.is_dirty = true;
            self.dirty.add(self.key, self.slot_count);
        }

        if slot.is_needed() {
            *self.bytes += slot.size(self.key);
        }
        Ok(outcome)
    }
}

impl Memory {
    pub fn new(hashed_tag: Option<u8>) -> Self {
        Self {
            hashed: HashMap::default(),
            hashed_tag,
            sorted: BTreeMap::new(),
            dirty: DirtyKeys::Listed(Vec::new()),
            bytes: 0,
        }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    fn is_hashed(&self, key: &[u8]) -> bool {
        key.first() == self.hashed_tag.as_ref()
    }

    /// Returns whether it has been hashing.
    pub fn stop_hashing(&mut self) -> bool {
        self.sorted.extend(std::mem::take(&mut self.hashed));
        self.hashed_tag.take().is_some()
    }

    /// Returns `None` if memory knows nothing of the key. An empty value means that the key has been removed.
    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        let slot = if self.is_hashed(key) { self.hashed.get(key) } else { self.sorted.get(key) };
        slot.map(|slot| &slot.value[..])
    }

    /// Changes a key's value with one lookup. If the key has no slot, `load` makes it.
    #[inline]
    pub fn write<T>(
        &mut self,
        key: &[u8],
        log: &mut Log,
        load: impl FnOnce() -> Result<Slot>,
        change: impl FnOnce(&mut Value) -> T,
    ) -> Result<T> {
        let is_hashed = self.is_hashed(key);
        let slot_count = self.hashed.len() + self.sorted.len();
        let write = SlotWrite { key, slot_count, dirty: &mut self.dirty, bytes: &mut self.bytes, log };
        if is_hashed {
            write_hashed(&mut self.hashed, write, load, change)
        } else {
            write_sorted(&mut self.sorted, write, load, change)
        }
    }

    /// Puts a slot from a replay of the log in the place of the key's earlier one.
    pub fn restore(&mut self, key: &[u8], slot: Slot) {
        let is_hashed = self.is_hashed(key);
        let earlier = if is_hashed { self.hashed.remove(key) } else { self.sorted.remove(key) };
        if let Some(earlier) = earlier {
            self.bytes -= earlier.size(key);
        }
        if !slot.is_needed() {
            return;
        }

        self.bytes += slot.size(key);
        if is_hashed {
            self.hashed.insert(Key::from_slice(key), slot);
        } else {
            self.sorted.insert(Key::from_slice(key), slot);
        }
    }

    /// The keys and values that are not hashed, in order, starting at `from`.
    pub fn sorted_from(&self, from: &[u8]) -> SortedSlots<'_> {
        SortedSlots(self.sorted.range::<[u8], _>((Bound::Included(from), Bound::Unbounded)))
    }

    /// All keys and values, in no order.
    pub fn entries(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.hashed.iter().chain(&self.sorted).map(|(key, slot)| (&key[..], &slot.value[..]))
    }

    /// Appends each value that has changed since the log last took it.
    pub fn log_dirty(&mut self, log: &mut Log) -> Result<()> {
        match std::mem::replace(&mut self.dirty, DirtyKeys::Listed(Vec::new())) {
            DirtyKeys::Many => {
                for (key, slot) in self.hashed.iter_mut().chain(&mut self.sorted) {
                    log_if_dirty(log, key, slot)?;
                }
            }
            DirtyKeys::Listed(keys) => {
                for key in &keys {
                    let slot = if self.is_hashed(key) { self.hashed.get_mut(key) } else { self.sorted.get_mut(key) };
                    if let Some(slot) = slot {
                        log_if_dirty(log, key, slot)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns all slots, and leaves none.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.hashed_tag))
    }
}

#[inline]
fn write_hashed<T>(
    slots: &mut HashMap<Key, Slot>,
    write: SlotWrite,
    load: impl FnOnce() -> Result<Slot>,
    change: impl FnOnce(&mut Value) -> T,
) -> Result<T> {
    let key = write.key;
    if let Some(slot) = slots.get_mut(key) {
        let outcome = write.change_present(slot, change)?;
        if !slot.is_needed() {
            slots.remove(key);
        }
        return Ok(outcome);
    }

    let mut slot = load()?;
    let outcome = write.change(&mut slot, change)?;
    if slot.is_needed() {
        slots.insert(Key::from_slice(key), slot);
    }
    Ok(outcome)
}

#[inline]
fn write_sorted<T>(
    slots: &mut BTreeMap<Key, Slot>,
    write: SlotWrite,
    load: impl FnOnce() -> Result<Slot>,
    change: impl FnOnce(&mut Value) -> T,
) -> Result<T> {
    match slots.entry(Key::from_slice(write.key)) {
        Entry::Occupied(mut entry) => {
            let outcome = write.change_present(entry.get_mut(), change)?;
            if !entry.get().is_needed() {
                entry.remove();
            }
            Ok(outcome)
        }
        Entry::Vacant(entry) => {
            let mut slot = load()?;
            let outcome = write.change(&mut slot, change)?;
            if slot.is_needed() {
                entry.insert(slot);
            }
            Ok(outcome)
        }
    }
}

fn log_if_dirty(log: &mut Log, key: &[u8], slot: &mut Slot) -> Result<()> {
    if !slot.is_dirty {
        return Ok(());
    }
    slot.is_dirty = false;
    slot.is_logged = true;
    log.append(key, &slot.value)
}
