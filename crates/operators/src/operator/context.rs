//! What an operator works on: its state, its timers and its results.

use pipeline_api::Result;
use pipeline_state::{DueTimers, StateStore, Timer, Timers};

use super::results::Results;
use crate::time::BEGINNING;

/// The store and the results are separate fields, so that an operator can push results while it scans.
pub struct Context {
    pub store: StateStore,
    pub results: Results,
    /// Where work goes on that was left [`super::Outcome::Unfinished`], such as a stored key. Checkpoints hold it. The
    /// operator empties it when that work is done.
    pub resume_at: Vec<u8>,
    timers: Timers,
    watermark: i64,
}

impl Context {
    /// The least watermark of the inputs, before the change that is being applied.
    #[inline]
    pub fn watermark(&self) -> i64 {
        self.watermark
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
    pub(crate) fn new(store: StateStore, results: Results) -> Self {
        Self { store, results, resume_at: Vec::new(), timers: Timers::default(), watermark: BEGINNING }
    }

    #[inline]
    pub(crate) fn set_watermark(&mut self, watermark: i64) {
        self.watermark = watermark;
    }

    #[inline]
    pub(crate) fn may_have_due_timers(&self) -> bool {
        self.timers.may_be_due(self.watermark)
    }

    pub(crate) fn take_due_timers(&mut self) -> Result<DueTimers> {
        self.timers.take_due(&mut self.store, self.watermark)
    }
}
