//! What an operator works on: its state, its timers and its results.

use std::collections::BTreeSet;

use pipeline_api::Result;
use pipeline_state::{DueTimers, StateStore, Timer, Timers};
use serde::{Deserialize, Serialize};

use super::results::Results;
use crate::time::{BEGINNING, END};

/// The store and the results are separate fields, so that an operator can push results while it scans.
pub struct Context {
    pub store: StateStore,
    pub results: Results,
    /// Where work goes on that was left [`super::Outcome::Unfinished`], such as a stored key. Checkpoints hold it. The
    /// operator empties it when that work is done.
    pub resume_at: Vec<u8>,
    /// Checkpoints hold these too.
    pub(crate) standing: Standing,
    timers: Timers,
    watermark: i64,
    /// See [`super::OperatorProperties::closes_at_end`].
    closes_at_end: bool,
}

/// What the runner counts for the operator. The field names are part of the stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Standing {
    arrivals: u64,
    /// By the input's index. One that has none is at 0.
    generations: Vec<u32>,
    pub loading: BTreeSet<usize>,
    /// The latest time of any row that [`super::InOrder`] has held.
    pub latest_held: Option<i64>,
}

impl Standing {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn start_generation(&mut self, input: usize) {
        self.generations.resize(self.generations.len().max(input + 1), 0);
        self.generations[input] = self.generations[input].wrapping_add(1);
    }
}

impl Context {
    /// The least watermark of the inputs, before the change that is being applied.
    #[inline]
    pub fn watermark(&self) -> i64 {
        self.watermark
    }

    /// A number that is greater than any before it, as bytes that sort so. It tells equal rows apart.
    #[inline]
    pub fn next_arrival(&mut self) -> [u8; 8] {
        self.standing.arrivals += 1;
        self.standing.arrivals.to_be_bytes()
    }

    /// This number changes with each TRUNCATE and each re-snapshot of the input. See [`super::Operator::clear`].
    #[inline]
    pub fn generation(&self, input: usize) -> u32 {
        self.standing.generations.get(input).copied().unwrap_or(0)
    }

    /// Whether the input has yet to give some of the rows that it had when the state began. See
    /// [`super::Operator::end_load`].
    #[inline]
    pub fn is_loading(&self, input: usize) -> bool {
        self.standing.loading.contains(&input)
    }

    /// The timer fires once the watermark is at or past its time. One at [`crate::time::END`] fires when a bounded
    /// source ends.
    pub fn set_timer(&mut self, timer: Timer) -> Result<()> {
        self.timers.set(&mut self.store, timer)
    }

    pub fn cancel_timer(&mut self, timer: Timer) -> Result<()> {
        self.timers.cancel(&mut self.store, timer)
    }

    /// Makes a batch of the results so far. The runner does this after each piece of work, so only an operator that must
    /// know which results pass the block's filter needs to call it.
    ///
    /// `keeps` is asked, in order, about each result that has passed. It is given the result's number within this batch.
    pub fn finish_batch(&mut self, mut keeps: impl FnMut(&mut Self, usize) -> Result<bool>) -> Result<()> {
        let Some(builder) = self.results.take_builder() else { return Ok(()) };
        let transform = self.results.transform().clone();
        let batch = builder.finish(Some(&transform), |number| keeps(self, number))?;
        self.results.batches.push(batch);
        Ok(())
    }
}

/// These are for the runner.
impl Context {
    pub(crate) fn new(store: StateStore, results: Results, closes_at_end: bool) -> Self {
        Self {
            store,
            results,
            resume_at: Vec::new(),
            standing: Standing::default(),
            timers: Timers::default(),
            watermark: BEGINNING,
            closes_at_end,
        }
    }

    #[inline]
    pub(crate) fn set_watermark(&mut self, watermark: i64) {
        self.watermark = watermark;
    }

    #[inline]
    pub(crate) fn may_have_due_timers(&self) -> bool {
        self.timers.may_be_due(self.due_until())
    }

    pub(crate) fn take_due_timers(&mut self) -> Result<DueTimers> {
        let until = self.due_until();
        self.timers.take_due(&mut self.store, until)
    }

    #[inline]
    fn due_until(&self) -> i64 {
        if self.watermark == END && !self.closes_at_end {
            return self.standing.latest_held.map_or(BEGINNING, |time| time + 1);
        }
        self.watermark
    }
}
