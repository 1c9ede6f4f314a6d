//! A typed part of a store.

use std::marker::PhantomData;
use std::ops::Range;

use pipeline_api::Result;

use super::key::{FixedKey, KeyPrefix, StateKey};
use super::value::StateValue;
use crate::bytes::{Key, Value};
use crate::store::{KeyRange, StateStore};

/// The part of a store that holds, for each group, a sorted map from `K` to `V`.
///
/// A stored key is the map's tag, the group, and then `K`. A group is any bytes, such as the values of a `group-by`, as
/// long as no group of the map is the start of another. The map itself holds no data, so it can be a constant.
pub struct StateMap<K, V> {
    tag: u8,
    types: PhantomData<fn(K) -> V>,
}

/// The place of one value in a store.
pub struct Entry<V> {
    key: Key,
    value_type: PhantomData<fn() -> V>,
}

/// The two parts of a stored key.
pub struct GroupKey<'a, K: StateKey> {
    pub group: &'a [u8],
    pub key: K::Ref<'a>,
}

/// A value that [`StateMap::page`] has found, with its place.
pub struct PageEntry<V> {
    pub entry: Entry<V>,
    pub value: V,
}

impl<K: StateKey, V: StateValue> StateMap<K, V> {
    /// Each map of a store needs a tag of its own, which must never change. [`crate::Timers`] have the tag 6.
    pub const fn new(tag: u8) -> Self {
        Self { tag, types: PhantomData }
    }

    pub const fn tag(&self) -> u8 {
        self.tag
    }

    #[inline(always)]
    pub fn entry(&self, group: &[u8], key: K::Ref<'_>) -> Entry<V> {
        Entry::new(K::encode(KeyPrefix { tag: self.tag, group }, key))
    }

    /// The group and the key of an [`Entry::stored_key`], as one piece.
    #[inline]
    pub fn untagged<'a>(&self, stored_key: &'a [u8]) -> &'a [u8] {
        stored_key.get(1..).unwrap_or_default()
    }

    /// The entry whose [`Entry::stored_key`] this is.
    pub fn entry_at(&self, stored_key: &[u8]) -> Entry<V> {
        Entry::new(Key::from_slice(stored_key))
    }

    /// Visits a group's entries in order, starting at `from`, for as long as `visit` returns true.
    pub fn scan(
        &self,
        store: &StateStore,
        group: &[u8],
        from: K::Ref<'_>,
        mut visit: impl FnMut(K::Ref<'_>, V::Ref<'_>) -> bool,
    ) -> Result<()> {
        let prefix = KeyPrefix { tag: self.tag, group };
        let from = K::encode(prefix, from);
        let range = KeyRange { prefix: &from[..prefix.len()], from: &from };
        store.scan(range, |key, value| visit(K::decode(&key[prefix.len()..]), V::view_of(value)))
    }

    /// Removes a group's entries whose keys are in `keys`.
    pub fn remove_range(&self, store: &mut StateStore, group: &[u8], keys: Range<K::Ref<'_>>) -> Result<()> {
        let prefix = KeyPrefix { tag: self.tag, group };
        let from = K::encode(prefix, keys.start);
        let end = K::encode(prefix, keys.end);
        let range = KeyRange { prefix: &from[..prefix.len()], from: &from };
        store.for_each(range, |key| *key < end[..], |store, key, _| store.remove(key))
    }

    /// Removes a group's entries from the key `from` on.
    pub fn remove_from(&self, store: &mut StateStore, group: &[u8], from: K::Ref<'_>) -> Result<()> {
        let prefix = KeyPrefix { tag: self.tag, group };
        let from = K::encode(prefix, from);
        let range = KeyRange { prefix: &from[..prefix.len()], from: &from };
        store.for_each(range, |_| true, |store, key, _| store.remove(key))
    }

    /// Goes through all entries of a group, and removes those whose keys `is_removed` accepts.
    pub fn remove_if(
        &self,
        store: &mut StateStore,
        group: &[u8],
        is_removed: impl Fn(K::Ref<'_>) -> bool,
    ) -> Result<()> {
        let prefix = KeyPrefix { tag: self.tag, group }.followed_by(&[]);
        let remove = |store: &mut StateStore, key: &[u8], _: &[u8]| {
            if is_removed(K::decode(&key[prefix.len()..])) { store.remove(key) } else { Ok(()) }
        };
        store.for_each(KeyRange::with_prefix(&prefix), |_| true, remove)
    }

    /// Returns up to `limit` entries of any groups, in order. It starts at the stored key `from`, or at the map's first
    /// entry if that is empty. The page is empty only if there is no such entry.
    pub fn page(&self, store: &StateStore, from: &[u8], limit: usize) -> Result<Vec<PageEntry<V>>> {
        let prefix = [self.tag];
        let range = KeyRange { prefix: &prefix, from: if from.is_empty() { &prefix } else { from } };
        let page = store.page(range, limit, |_, _| true)?;
        Ok(page
            .into_iter()
            .map(|(key, value)| PageEntry { entry: Entry::new(key), value: V::from_bytes(value) })
            .collect())
    }
}

impl<K: FixedKey, V: StateValue> StateMap<K, V> {
    /// Takes an [`Entry::stored_key`] of this map apart.
    #[inline]
    pub fn split<'a>(&self, stored_key: &'a [u8]) -> GroupKey<'a, K> {
        let untagged = self.untagged(stored_key);
        let (group, key) = untagged.split_at(untagged.len().saturating_sub(K::BYTES));
        GroupKey { group, key: K::decode(key) }
    }
}

impl<V: StateValue> Entry<V> {
    #[inline(always)]
    fn new(key: Key) -> Self {
        Self { key, value_type: PhantomData }
    }

    /// The entry's key in the store. A timer can hold it as its payload.
    #[inline]
    pub fn stored_key(&self) -> &[u8] {
        &self.key
    }

    /// Returns a copy of the value.
    pub fn get(&self, store: &StateStore) -> Result<V> {
        store.get(&self.key).map(V::from_bytes)
    }

    pub fn put(&self, store: &mut StateStore, value: V) -> Result<()> {
        store.put(&self.key, &value.into_bytes())
    }

    /// Changes the value in place, with one lookup, and returns what `change` returns.
    #[inline]
    pub fn update<T>(&self, store: &mut StateStore, change: impl FnOnce(&mut V) -> T) -> Result<T> {
        store.update(&self.key, |bytes: &mut Value| {
            let mut value = V::from_bytes(std::mem::take(bytes));
            let outcome = change(&mut value);
            *bytes = value.into_bytes();
            outcome
        })
    }

    /// Removes the value, and returns it.
    pub fn take(&self, store: &mut StateStore) -> Result<V> {
        store.update(&self.key, std::mem::take).map(V::from_bytes)
    }

    pub fn remove(&self, store: &mut StateStore) -> Result<()> {
        store.remove(&self.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bytes::ordered;
    use crate::{Counted, StateConfig, TimedId};

    const ROWS: StateMap<TimedId, Counted> = StateMap::new(9);

    #[test]
    fn a_stored_key_is_the_tag_the_group_and_the_key() {
        let id = [7; 16];
        for group in [&b""[..], b"short", &[3; 100]] {
            let entry = ROWS.entry(group, TimedId { time: -5, id: &id });
            assert_eq!(entry.stored_key(), [&[9], group, &ordered(-5), &id].concat());

            let parts = ROWS.split(entry.stored_key());
            assert_eq!((parts.group, parts.key.time, parts.key.id), (group, -5, &id[..]));
        }
    }

    #[test]
    fn scans_and_removals_stay_within_their_group() {
        let folder = tempfile::tempdir().unwrap();
        let mut store = StateStore::open(StateConfig::within(folder.path(), Default::default()), None, None).unwrap();
        for group in [b"a", b"b"] {
            for time in -2..3 {
                let entry = ROWS.entry(group, TimedId { time, id: &[0; 16] });
                entry.update(&mut store, |counted| counted.add(1, b"row")).unwrap();
            }
        }
        ROWS.remove_range(&mut store, b"a", TimedId::start_of(0)..TimedId::start_of(2)).unwrap();

        let times = |group: &[u8]| {
            let mut times = Vec::new();
            let scan = ROWS.scan(&store, group, TimedId::start_of(-1), |key, _| {
                times.push(key.time);
                true
            });
            scan.map(|()| times).unwrap()
        };
        assert_eq!(times(b"a"), [-1, 2]);
        assert_eq!(times(b"b"), [-1, 0, 1, 2]);
    }
}
