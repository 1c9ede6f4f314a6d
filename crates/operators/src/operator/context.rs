//! What windows and joins work on: the store, the timers in it, and the results so far.

use std::cell::Cell;
use std::sync::Arc;

use pipeline_api::Result;

use pipeline_state::bytes::{self, Cursor, ordered, tag};
use super::results::{Produced, Results, Stamp};
use pipeline_state::store::{Key, StateStore, successor};
use super::{BEGINNING, Program};

const PAGE_TIMERS: usize = 256;

pub struct State {
    pub program: Arc<Program>,
    pub store: StateStore,
    pub results: Results,
    pub produced: Vec<Produced>,
    pub watermark: i64,
    /// Every timer up to here has fired.
    pub settled: i64,
    /// Of the item that is being worked on.
    pub sequence: u64,
    /// Where a scan goes on that was left because the results were full.
    pub resume: Vec<u8>,
    /// No timer's key is less, nor is its time.
    floor: (Key, i64),
}

/// What has become of a row.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outcome {
    Done,
    Late,
    /// It must be given again once the results have been taken.
    Unfinished,
}

fn timer_key(time: i64, kind: u8, payload: &[u8]) -> Key {
    bytes::key(&[&[tag::TIMER], &ordered(time), &[kind], payload])
}

/// Its time, its kind and its payload.
pub fn split_timer(key: &[u8]) -> (i64, u8, &[u8]) {
    let mut key = Cursor(key);
    key.byte();
    (key.ordered(), key.byte(), key.0)
}

impl State {
    pub fn new(program: &Arc<Program>, store: StateStore) -> Self {
        Self {
            program: program.clone(),
            store,
            results: Results::new(&program.transform.input),
            produced: Vec::new(),
            watermark: BEGINNING,
            settled: BEGINNING,
            sequence: 0,
            resume: Vec::new(),
            floor: (Key::from_slice(&[tag::TIMER]), BEGINNING),
        }
    }

    /// Timers of one time fire in the order of their kinds.
    pub fn set_timer(&mut self, time: i64, kind: u8, payload: &[u8]) -> Result<()> {
        let key = timer_key(time, kind, payload);
        self.store.put(&key, &[1])?;
        if time <= self.floor.1 && key < self.floor.0 {
            self.floor = (key, time);
        }
        Ok(())
    }

    pub fn cancel_timer(&mut self, time: i64, kind: u8, payload: &[u8]) -> Result<()> {
        self.store.remove(&timer_key(time, kind, payload))
    }

    #[inline]
    pub fn may_have_due_timers(&self) -> bool {
        self.floor.1 <= self.watermark
    }

    /// Removes some of the earliest timers, if they are due. They have one time.
    pub fn take_due_timers(&mut self) -> Result<Vec<Key>> {
        let first = Cell::new(None);
        let page = self.store.page(&[tag::TIMER], &self.floor.0, PAGE_TIMERS, |key, _| {
            let time = split_timer(key).0;
            first.set(first.get().or(Some(time)));
            time <= self.watermark && first.get() == Some(time)
        })?;
        let time = first.get().unwrap_or(i64::MAX);
        self.floor = (page.last().map_or_else(|| timer_key(time, 0, &[]), |(key, _)| successor(key)), time);
        page.into_iter().map(|(key, _)| self.store.remove(&key).map(|()| key)).collect()
    }

    /// `lag` is how far the operator's results may be behind its watermark.
    pub fn stamp(&self, time: i64, lag: i64) -> Stamp {
        Stamp { time, watermark: self.settled.saturating_sub(lag) }
    }

    /// Makes a batch of the results so far. See [`Results::finish`].
    pub fn settle(&mut self, mut keeps: impl FnMut(&mut Self, usize) -> Result<bool>) -> Result<()> {
        if !self.results.is_empty() {
            let program = self.program.clone();
            let results = std::mem::replace(&mut self.results, Results::new(&program.transform.input));
            let produced = results.finish(Some(&program.transform), |index| keeps(self, index))?;
            self.produced.push(produced);
        }
        Ok(())
    }
}
