//! Timers, kept in a store in the order of their times.
//!
//! **Invariant.** No stored timer comes before the floor, so the store is searched only when the watermark reaches it.
//!
//! **Crashes.** Timers are entries of the store, and so are part of its checkpoints. The floor starts again before the
//! first possible timer.

use pipeline_api::Result;

use crate::bytes::{Cursor, Key, concat, ordered, successor};
use crate::store::{KeyRange, StateStore};

/// The first byte of each timer's key. No [`crate::StateMap`] of the same store may have this tag.
const TAG: u8 = 6;
const MAX_TIMERS_AT_ONCE: usize = 256;

/// Something to do when the watermark reaches a time. Two timers with equal fields are one timer.
#[derive(Debug, Clone, Copy)]
pub struct Timer<'a> {
    pub time: i64,
    /// What there is to do. Timers of one time fire in the order of their actions, and then of their payloads.
    pub action: u8,
    pub payload: &'a [u8],
}

impl<'a> Timer<'a> {
    fn key(self) -> Key {
        concat(&[&[TAG], &ordered(self.time), &[self.action], self.payload])
    }

    fn from_key(key: &'a [u8]) -> Self {
        let mut key = Cursor::new(key);
        let _tag = key.byte();
        Self { time: key.ordered(), action: key.byte(), payload: key.rest() }
    }
}

/// Timers that have been taken out of the store. They all have the same time.
pub struct DueTimers(Vec<Key>);

impl DueTimers {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Timer<'_>> {
        self.0.iter().map(|key| Timer::from_key(key))
    }
}

/// The timers of one store.
pub struct Timers {
    /// No timer has a lesser key.
    floor_key: Key,
    /// No timer has an earlier time.
    floor_time: i64,
}

impl Default for Timers {
    fn default() -> Self {
        Self { floor_key: Key::from_slice(&[TAG]), floor_time: i64::MIN }
    }
}

impl Timers {
    pub fn set(&mut self, store: &mut StateStore, timer: Timer) -> Result<()> {
        let key = timer.key();
        store.put(&key, &[1])?;
        if timer.time <= self.floor_time && key < self.floor_key {
            self.floor_key = key;
            self.floor_time = timer.time;
        }
        Ok(())
    }

    pub fn cancel(&self, store: &mut StateStore, timer: Timer) -> Result<()> {
        store.remove(&timer.key())
    }

    /// If this is false, no timer is due.
    #[inline]
    pub fn may_be_due(&self, watermark: i64) -> bool {
        self.floor_time <= watermark
    }

    /// Removes and returns some of the earliest timers, if they are due.
    pub fn take_due(&mut self, store: &mut StateStore, watermark: i64) -> Result<DueTimers> {
        let mut earliest = None;
        let range = KeyRange { prefix: &[TAG], from: &self.floor_key };
        let page = store.page(range, MAX_TIMERS_AT_ONCE, |key, _| {
            let time = Timer::from_key(key).time;
            let earliest = *earliest.get_or_insert(time);
            time <= watermark && time == earliest
        })?;

        self.floor_time = earliest.unwrap_or(i64::MAX);
        self.floor_key = match page.last() {
            Some((last, _)) => successor(last),
            None => Timer { time: self.floor_time, action: 0, payload: &[] }.key(),
        };

        let mut keys = Vec::with_capacity(page.len());
        for (key, _) in page {
            store.remove(&key)?;
            keys.push(key);
        }
        Ok(DueTimers(keys))
    }
}
