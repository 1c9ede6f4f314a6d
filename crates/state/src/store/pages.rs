//! A sorted map whose entries are packed into pages. It takes a third of the memory of a tree of small entries, and a
//! search misses the processor's cache less often.
//!
//! **Invariant.** A page has the keys from its start up to the next page's start, in order. The first page starts with the
//! empty key, and is the only one that may have no entry.

use std::cmp::Ordering::{Equal, Greater, Less};
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pipeline_api::Result;

use super::slot::Marks;
use crate::bytes::{Key, compare};

const MOST_ENTRIES: usize = 64;
/// A page with more bytes is split, unless it has only one entry.
const MOST_BYTES: usize = 8 << 10;
const SPARE_BYTES: usize = 2 << 10;
/// What a page costs beside its vectors: itself, and its start in a tree that is half full.
const PAGE_BYTES: usize = size_of::<Page>() + 2 * size_of::<(Key, usize)>();
const FIRST_PAGE: usize = 0;

pub struct Pages {
    pages: Vec<Page>,
    by_start: BTreeMap<Key, usize>,
    unused: Vec<usize>,
    /// The pages that are marked as dirty.
    dirty: Vec<usize>,
    /// For each map of the store, the page of its latest search. The next search is often for the same one.
    recent: [AtomicUsize; 16],
    bytes: usize,
}

#[derive(Default)]
struct Page {
    start: Key,
    next: Option<usize>,
    /// All keys that the page could have begin with this many bytes of its start.
    shared_length: usize,
    heads: Heads,
    entries: Vec<PackedEntry>,
    /// Each key with its value after it, and those that have been replaced.
    bytes: Vec<u8>,
    live_bytes: usize,
    /// An entry may be dirty.
    is_dirty: bool,
}

/// For each entry, the four bytes of its key after those that the page's keys share. They decide most of a search, which
/// would otherwise wait for memory at each of its steps.
struct Heads([u32; MOST_ENTRIES + 1]);

impl Default for Heads {
    fn default() -> Self {
        Self([0; MOST_ENTRIES + 1])
    }
}

#[derive(Clone, Copy)]
struct PackedEntry {
    offset: u32,
    key_length: u32,
    value_length: u32,
    marks: Marks,
}

/// Where a key is, or would be. It holds until the next change.
#[derive(Clone, Copy)]
pub struct Place {
    page: usize,
    index: usize,
    is_found: bool,
}

/// Keys and their values, in order.
pub struct SortedEntries<'a> {
    pages: &'a [Page],
    page: &'a Page,
    index: usize,
}

impl PackedEntry {
    fn length(&self) -> usize {
        self.key_length as usize + self.value_length as usize
    }

    #[inline]
    fn key<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[self.offset as usize..][..self.key_length as usize]
    }

    #[inline]
    fn value<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[self.offset as usize + self.key_length as usize..][..self.value_length as usize]
    }
}

impl Page {
    fn size(&self) -> usize {
        PAGE_BYTES + 2 * self.start.len() + self.bytes.capacity() + self.entries.capacity() * size_of::<PackedEntry>()
    }

    #[inline]
    fn head(&self, key: &[u8]) -> u32 {
        let rest = key.get(self.shared_length..).unwrap_or_default();
        let padded = || std::array::from_fn(|index| rest.get(index).copied().unwrap_or(0));
        u32::from_be_bytes(rest.first_chunk().map_or_else(padded, |bytes| *bytes))
    }

    /// `end` is the next page's start.
    fn set_end(&mut self, end: Option<&[u8]>) {
        self.shared_length = end.map_or(0, |end| shared_length(&self.start, end));
        for index in 0..self.entries.len() {
            self.heads.0[index] = self.head(self.entries[index].key(&self.bytes));
        }
    }

    /// As `binary_search` does.
    #[inline]
    fn search(&self, key: &[u8]) -> Result<usize, usize> {
        let head = self.head(key);
        let heads = &self.heads.0[..self.entries.len()];
        let mut low = heads.iter().map(|own| u32::from(*own < head)).sum::<u32>() as usize;
        let mut high = heads.iter().map(|own| u32::from(*own <= head)).sum::<u32>() as usize;
        while low < high {
            let middle = low.midpoint(high);
            match compare(self.entries[middle].key(&self.bytes), key) {
                Less => low = middle + 1,
                Equal => return Ok(middle),
                Greater => high = middle,
            }
        }
        Err(low)
    }

    /// Copies the entries' bytes from `source`, and leaves room for `more`.
    fn pack(&mut self, source: &[u8], more: usize) {
        self.live_bytes = self.entries.iter().map(PackedEntry::length).sum();
        self.bytes = Vec::with_capacity(self.live_bytes + more);
        for entry in &mut self.entries {
            let offset = std::mem::replace(&mut entry.offset, self.bytes.len() as u32);
            self.bytes.extend_from_slice(&source[offset as usize..][..entry.length()]);
        }
    }

    fn repack(&mut self, more: usize) {
        let source = std::mem::take(&mut self.bytes);
        self.pack(&source, more);
    }

    fn insert(&mut self, index: usize, key: &[u8], value: &[u8], marks: Marks) {
        let length = key.len() + value.len();
        if self.bytes.len() + length > self.bytes.capacity() {
            self.repack(length + (self.live_bytes / 2).min(SPARE_BYTES));
        }
        if self.entries.len() == self.entries.capacity() {
            self.entries.reserve_exact(MOST_ENTRIES / 8);
        }
        let [offset, key_length, value_length] = [self.bytes.len(), key.len(), value.len()].map(|size| size as u32);
        self.heads.0.copy_within(index..self.entries.len(), index + 1);
        self.heads.0[index] = self.head(key);
        self.entries.insert(index, PackedEntry { offset, key_length, value_length, marks });
        self.bytes.extend_from_slice(key);
        self.bytes.extend_from_slice(value);
        self.live_bytes += length;
    }

    fn remove(&mut self, index: usize) {
        self.heads.0.copy_within(index + 1..self.entries.len(), index);
        self.live_bytes -= self.entries.remove(index).length();
        if self.live_bytes < self.bytes.capacity() / 4 {
            self.repack(0);
            self.entries.shrink_to_fit();
        }
    }
}

impl Default for Pages {
    fn default() -> Self {
        Self {
            pages: vec![Page::default()],
            by_start: BTreeMap::from([(Key::new(), FIRST_PAGE)]),
            unused: Vec::new(),
            dirty: Vec::new(),
            recent: Default::default(),
            bytes: PAGE_BYTES,
        }
    }
}

impl Pages {
    /// How many bytes of memory the entries take.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes - PAGE_BYTES
    }

    #[inline]
    fn page_of(&self, key: &[u8]) -> usize {
        let recent = &self.recent[usize::from(key.first().copied().unwrap_or(0)) % self.recent.len()];
        let number = recent.load(Relaxed);
        let page = &self.pages[number];
        if !page.entries.is_empty()
            && compare(&page.start, key).is_le()
            && page.next.is_none_or(|next| compare(key, &self.pages[next].start).is_lt())
        {
            return number;
        }
        let earlier = self.by_start.range::<[u8], _>((Unbounded, Included(key))).next_back();
        let number = earlier.map_or(FIRST_PAGE, |(_, number)| *number);
        recent.store(number, Relaxed);
        number
    }

    pub fn find(&self, key: &[u8]) -> Place {
        let page = self.page_of(key);
        let found = self.pages[page].search(key);
        Place { page, index: found.unwrap_or_else(|index| index), is_found: found.is_ok() }
    }

    #[inline]
    pub fn get(&self, place: Place) -> Option<(&[u8], Marks)> {
        let page = &self.pages[place.page];
        let entry = page.entries.get(place.index).filter(|_| place.is_found)?;
        Some((entry.value(&page.bytes), entry.marks))
    }

    /// `place` is that of `key`.
    pub fn put(&mut self, place: Place, key: &[u8], value: &[u8], marks: Marks) {
        let place = self.avoid_large_entry(place, key);
        if marks.is_dirty {
            self.mark_dirty(place.page);
        }
        let page = &mut self.pages[place.page];
        if let Some(entry) = page.entries.get_mut(place.index).filter(|_| place.is_found)
            && entry.value_length as usize == value.len()
        {
            entry.marks = marks;
            return page.bytes[entry.offset as usize + key.len()..][..value.len()].copy_from_slice(value);
        }

        self.bytes -= page.size();
        if place.is_found {
            page.remove(place.index);
        }
        page.insert(place.index, key, value, marks);
        self.bytes += page.size();
        self.split_if_full(place.page);
    }

    pub fn remove(&mut self, place: Place) {
        if !place.is_found {
            return;
        }
        let page = &mut self.pages[place.page];
        self.bytes -= page.size();
        page.remove(place.index);
        if !page.entries.is_empty() || place.page == FIRST_PAGE {
            self.bytes += page.size();
            return;
        }

        let Page { start, next, .. } = std::mem::replace(page, Page { is_dirty: page.is_dirty, ..Page::default() });
        self.by_start.remove(&start);
        if let Some((_, &previous)) = self.by_start.range::<[u8], _>((Unbounded, Excluded(&start[..]))).next_back() {
            self.link(previous, next);
        }
        self.unused.push(place.page);
    }

    fn link(&mut self, page: usize, next: Option<usize>) {
        let end = next.map(|next| self.pages[next].start.clone());
        self.pages[page].next = next;
        self.pages[page].set_end(end.as_deref());
    }

    #[inline]
    fn mark_dirty(&mut self, page: usize) {
        if !std::mem::replace(&mut self.pages[page].is_dirty, true) {
            self.dirty.push(page);
        }
    }

    fn split_if_full(&mut self, number: usize) {
        let Page { entries, bytes, live_bytes, .. } = &self.pages[number];
        if entries.len() <= MOST_ENTRIES && (*live_bytes <= MOST_BYTES || entries.len() < 2) {
            return;
        }
        let middle = entries.len() / 2;
        let new_number =
            self.split(number, middle, separator(entries[middle - 1].key(bytes), entries[middle].key(bytes)));
        self.split_if_full(number);
        self.split_if_full(new_number);
    }

    /// Gives a new key a page of its own if `place` is beside a very large entry, which would otherwise be copied.
    #[inline]
    fn avoid_large_entry(&mut self, place: Place, key: &[u8]) -> Place {
        let page = &self.pages[place.page];
        if place.is_found || page.live_bytes <= MOST_BYTES {
            return place;
        }
        let large = page.entries[0].key(&page.bytes);
        if place.index == 0 {
            self.split(place.page, 0, separator(key, large));
            return place;
        }
        Place { page: self.split(place.page, 1, separator(large, key)), index: 0, ..place }
    }

    /// Moves the entries from `index` on to a new page with this start, and returns its number.
    fn split(&mut self, number: usize, index: usize, start: Key) -> usize {
        let new_number = self.unused.pop().unwrap_or_else(|| {
            self.pages.push(Page::default());
            self.pages.len() - 1
        });
        let is_listed = self.pages[new_number].is_dirty;

        let page = &mut self.pages[number];
        self.bytes -= page.size();
        let mut new_page =
            Page { start, entries: page.entries.split_off(index), is_dirty: is_listed, ..Page::default() };
        if page.entries.is_empty() {
            new_page.bytes = std::mem::take(&mut page.bytes);
            new_page.live_bytes = std::mem::take(&mut page.live_bytes);
        } else if !new_page.entries.is_empty() {
            new_page.pack(&page.bytes, 0);
            page.repack(0);
        }
        page.entries.shrink_to_fit();
        self.bytes += page.size() + new_page.size();

        let is_dirty = page.is_dirty;
        let next = page.next;
        self.by_start.insert(new_page.start.clone(), new_number);
        self.pages[new_number] = new_page;
        self.link(number, Some(new_number));
        self.link(new_number, next);
        if is_dirty {
            self.mark_dirty(new_number);
        }
        new_number
    }

    pub fn sorted_from(&self, from: &[u8]) -> SortedEntries<'_> {
        let Place { page, index, .. } = self.find(from);
        SortedEntries { pages: &self.pages, page: &self.pages[page], index }
    }

    /// Visits the marks, the key and the value of at least those entries that are dirty. `clean` must leave none so.
    pub fn clean(&mut self, mut clean: impl FnMut(&mut Marks, &[u8], &[u8]) -> Result<()>) -> Result<()> {
        while let Some(&number) = self.dirty.last() {
            let Page { entries, bytes, is_dirty, .. } = &mut self.pages[number];
            for entry in entries {
                let key = entry.key(bytes);
                let value = entry.value(bytes);
                clean(&mut entry.marks, key, value)?;
            }
            *is_dirty = false;
            self.dirty.pop();
        }
        Ok(())
    }
}

/// The shortest key after `earlier` that is not after `later`. Short starts are quick to compare.
fn separator(earlier: &[u8], later: &[u8]) -> Key {
    Key::from_slice(&later[..=shared_length(earlier, later)])
}

fn shared_length(first: &[u8], second: &[u8]) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}

impl<'a> Iterator for SortedEntries<'a> {
    type Item = (&'a [u8], &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.index == self.page.entries.len() {
            self.page = &self.pages[self.page.next?];
            self.index = 0;
        }
        let entry = self.page.entries.get(self.index)?;
        self.index += 1;
        Some((entry.key(&self.page.bytes), entry.value(&self.page.bytes)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_equals_a_tree_while_it_grows_and_shrinks() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut pages = Pages::default();
        let mut model = BTreeMap::<Vec<u8>, Vec<u8>>::new();
        let mut changed = BTreeSet::new();

        for step in 0..60_000 {
            let mut key = Vec::from_iter((0..random.usize(0..14)).map(|_| random.u8(0..3)));
            let is_growing = step / 10_000 % 2 == 0;
            if random.u8(0..10) < if is_growing { 8 } else { 1 } {
                let length = if random.u8(..) == 0 { 20_000 } else { random.usize(0..4) * 30 };
                let value = vec![random.u8(..); length];
                pages.put(pages.find(&key), &key, &value, Marks { is_dirty: true, ..Marks::default() });
                model.insert(key.clone(), value);
                changed.insert(key.clone());
            } else {
                key = model.range(key.clone()..).next().map_or(key, |(next, _)| next.clone());
                pages.remove(pages.find(&key));
                model.remove(&key);
                changed.remove(&key);
            }
            assert_eq!(pages.get(pages.find(&key)).map(|(value, _)| value), model.get(&key).map(Vec::as_slice));
            let expected = model.range(key.clone()..).map(|(key, value)| (&key[..], &value[..]));
            assert!(pages.sorted_from(&key).take(3).eq(expected.take(3)));

            if step % 500 == 0 {
                assert!(pages.sorted_from(&[]).eq(model.iter().map(|(key, value)| (&key[..], &value[..]))));
                let clean = |marks: &mut Marks, key: &[u8], _: &[u8]| {
                    assert_eq!(std::mem::take(&mut marks.is_dirty), changed.remove(key));
                    Ok(())
                };
                pages.clean(clean).unwrap();
                assert!(changed.is_empty());
            }
        }

        for key in model.keys() {
            pages.remove(pages.find(key));
        }
        assert!(pages.pages.len() > 20, "{}", pages.pages.len());
        assert_eq!(pages.by_start.len(), 1);
        assert!(pages.bytes() < 200, "{}", pages.bytes());
    }
}
