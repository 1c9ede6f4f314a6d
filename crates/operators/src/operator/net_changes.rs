//! Turns all that one transaction does to a result into one change of it.
//!
//! **Invariant.** Of the changes with one key, this holds the first old row and the last new one.
//!
//! **Crashes.** Its owner flushes it at the end of each piece of work, so it is empty at every checkpoint.

use std::collections::hash_map::Entry;

use ahash::HashMap;
use pipeline_state::bytes::Key;

use super::results::{ResultChange, Results};

/// A larger transaction is netted in parts.
const MOST_CHANGES: usize = 8192;
const MOST_BYTES: usize = 2 << 20;

#[derive(Debug, Clone, Default)]
pub struct NetChanges {
    transaction: u64,
    changes: Vec<ResultChange>,
    /// For each key, the index of its change.
    places: HashMap<Key, usize>,
    bytes: usize,
    /// That of the operator's table when the first of the changes came.
    watermark: i64,
}

impl NetChanges {
    /// Pushes the changes so far, if they are of another transaction or are many.
    #[inline]
    pub fn enter(&mut self, transaction: u64, results: &mut Results) {
        if transaction != self.transaction || self.is_full() {
            self.flush(results);
            self.transaction = transaction;
        }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.changes.len() >= MOST_CHANGES || self.bytes >= MOST_BYTES
    }

    /// A result with no key cannot be told from an equal one, so its changes stay as they are.
    pub fn add(&mut self, key: Option<Key>, change: ResultChange, results: &Results) {
        if self.changes.is_empty() {
            self.watermark = results.watermark();
        }
        self.bytes += [&change.old, &change.new].into_iter().flatten().map(|row| row.cells.len()).sum::<usize>();
        match key.map(|key| self.places.entry(key)) {
            Some(Entry::Occupied(place)) => self.changes[*place.get()].new = change.new,
            Some(Entry::Vacant(place)) => {
                place.insert(self.changes.len());
                self.changes.push(change);
            }
            None => self.changes.push(change),
        }
    }

    pub fn flush(&mut self, results: &mut Results) {
        if self.changes.is_empty() {
            return;
        }
        if self.places.is_empty() {
            // A delete may be of a row that an earlier one of these has inserted, so their order must stay.
            self.changes.drain(..).for_each(|change| results.push_together_at([change], self.watermark));
        } else {
            results.push_together_at(self.changes.drain(..), self.watermark);
            // Clearing a large table takes as long however few keys it has.
            self.places.clear();
            self.places.shrink_to(64);
        }
        self.bytes = 0;
    }
}
