//! The loop that gives an operator its queued changes and its timers, a bounded piece of work at a time.
//!
//! The loop is compiled for each operator. [`BoxedOperator`] hides which one, at the cost of one dynamic call a piece.
//!
//! **Invariant.** An item is worked on only when every timer up to the watermark has fired, so results do not depend on
//! where batches or pieces end.

use std::fmt::Debug;

use pipeline_api::{Op, Result};
use pipeline_state::bytes::digest;
use pipeline_state::{Counted, StateMap, TimedId};

use super::input::InputPlan;
use super::progress::Progress;
use super::queue::{NO_SEQUENCE, Queue, QueueItem, QueuedRow, flag};
use super::recount;
use crate::cell;
use crate::operator::{
    BatchBuilder, ChangeEnd, Context, InputRow, Operator, OperatorProperties, Outcome, Payload, Recounting,
    ResultBatch, StateHistory,
};
use crate::time::{BEGINNING, ChangeTime, END, EVENT_TIMES};

/// How many items and timers one piece of work has at most.
const MAX_STEPS: usize = 1 << 14;
const MAX_BATCHES: usize = 64;

/// The rows that `max-ahead` has set aside. The group is the input's index.
const ROWS_AHEAD: StateMap<TimedId, Counted> = StateMap::new(8);

/// All that a piece of work changes, beside the operator itself.
pub struct WorkState {
    /// There is one for each input.
    pub queues: Vec<Queue>,
    pub context: Context,
    pub progress: Progress,
    /// For each input, the rows of its late table, if it has one.
    pub late_rows: Vec<Option<BatchBuilder>>,
}

/// An [`Operator`] of any type.
#[derive(Debug)]
pub struct BoxedOperator {
    pub(super) properties: OperatorProperties,
    operator: Box<dyn AnyOperator>,
}

impl BoxedOperator {
    pub fn new(operator: impl Operator) -> Self {
        Self { properties: operator.properties(), operator: Box::new(operator) }
    }

    /// Returns a fresh clone that is ready for work.
    pub(super) fn started(&self, history: StateHistory) -> Self {
        Self { properties: self.properties, operator: self.operator.started(history) }
    }

    pub(super) fn work(&mut self, inputs: &[InputPlan], state: &mut WorkState) -> Result<Vec<ResultBatch>> {
        self.operator.work(inputs, state)
    }
}

trait AnyOperator: Debug + Send + Sync {
    fn started(&self, history: StateHistory) -> Box<dyn AnyOperator>;

    fn work(&mut self, inputs: &[InputPlan], state: &mut WorkState) -> Result<Vec<ResultBatch>>;
}

impl<O: Operator> AnyOperator for O {
    fn started(&self, history: StateHistory) -> Box<dyn AnyOperator> {
        let mut operator = self.clone();
        operator.start(history);
        Box::new(operator)
    }

    fn work(&mut self, inputs: &[InputPlan], state: &mut WorkState) -> Result<Vec<ResultBatch>> {
        let WorkState { queues, context, progress, late_rows } = state;
        Worker { operator: self, inputs, context, progress, late_rows }.work(queues)
    }
}

struct Worker<'a, O> {
    operator: &'a mut O,
    inputs: &'a [InputPlan],
    context: &'a mut Context,
    progress: &'a mut Progress,
    late_rows: &'a mut [Option<BatchBuilder>],
}

impl<O: Operator> Worker<'_, O> {
    fn work(mut self, queues: &mut [Queue]) -> Result<Vec<ResultBatch>> {
        if let Some(from) = self.progress.restates_from.take() {
            self.progress.restates_from = self.operator.restate(self.context, &from)?;
            return self.take_results();
        }
        let mut steps = 0;
        while steps < MAX_STEPS && !self.context.results.is_full() && self.context.results.batches.len() < MAX_BATCHES {
            if self.context.may_have_due_timers() {
                steps += 1 + self.fire_timers()?;
                continue;
            }
            self.record_timers_fired();

            let Some(input) = self.progress.unfinished_input.or_else(|| next_input(queues)) else { break };
            let item = queues[input].first();
            let length = item.length;
            if self.work_on(input, &item)? == Outcome::Done {
                queues[input].pop(length);
                self.progress.unfinished_input = None;
            } else {
                self.progress.unfinished_input = Some(input);
            }
            steps += 1;
        }
        self.take_results()
    }

    /// Fires some of the timers that are due, and returns how many.
    fn fire_timers(&mut self) -> Result<usize> {
        self.operator.flush(self.context)?;
        let timers = self.context.take_due_timers()?;
        for timer in timers.iter() {
            if timer.time < END {
                let results = &mut self.context.results;
                results.fired_until = results.fired_until.max(timer.time - 1);
            }
            self.operator.on_timer(self.context, timer)?;
        }
        Ok(timers.iter().len())
    }

    /// This is called when no timer is due.
    #[inline]
    fn record_timers_fired(&mut self) {
        if self.context.watermark() == END {
            // A later run may bring more rows. For that run, only the times whose timers have fired are past.
            let watermark = self.context.results.fired_until + 1;
            self.context.set_watermark(watermark);
            for input in &mut self.progress.inputs {
                input.reset_watermark(watermark);
            }
        }
        self.context.results.fired_until = self.context.watermark();
    }

    /// The item stays in its queue unless this returns [`Outcome::Done`].
    #[inline]
    fn work_on(&mut self, input: usize, item: &QueueItem) -> Result<Outcome> {
        if item.sequence != NO_SEQUENCE {
            self.context.results.sequence = item.sequence;
        }
        if item.has(flag::CLEARS) {
            return self.clear(input, item);
        }
        if item.has(flag::ENDS_RECOUNT) {
            return self.end_recount(input);
        }
        if item.has(flag::ENDS_LOAD) {
            return self.end_load(input);
        }

        for (row, sign) in [(&item.old, -1), (&item.new, 1)] {
            let Some(row) = row else { continue };
            match self.apply(input, item, row, sign)? {
                Outcome::Done => {}
                Outcome::Late if self.progress.inputs[input].is_recounted => {
                    self.recount_late_row(input, item, row, sign)?
                }
                Outcome::Late => self.add_late_row(input, item, row, sign),
                Outcome::Unfinished => return Ok(Outcome::Unfinished),
            }
        }

        let moves_watermark = item.watermark > self.progress.inputs[input].watermark;
        let change = ChangeEnd { is_snapshot_row: item.has(flag::IS_READ), moves_watermark };
        self.operator.end_change(self.context, change)?;
        if moves_watermark {
            self.progress.inputs[input].watermark = item.watermark;
            self.context.set_watermark(self.progress.watermark(self.context));
        }
        Ok(Outcome::Done)
    }

    fn clear(&mut self, input: usize, item: &QueueItem) -> Result<Outcome> {
        let has_generations = matches!(self.inputs[input].spec.payload, Payload::Table(_));
        if has_generations && self.progress.unfinished_input.is_none() {
            self.context.standing.start_generation(input);
        }
        if item.has(flag::STARTS_RECOUNT) {
            self.progress.held_watermark = Some(self.context.watermark());
            self.progress.inputs[input].is_recounted = true;
            if self.inputs[input].spec.is_keyed() {
                return Ok(Outcome::Done);
            }
        }
        let outcome = self.operator.clear(self.context, input)?;
        if outcome == Outcome::Done {
            ROWS_AHEAD.remove_if(&mut self.context.store, &[input as u8], |_| true)?;
            recount::forget_parked(self.context, input)?;
        }
        Ok(outcome)
    }

    fn recount_late_row(&mut self, input: usize, item: &QueueItem, row: &QueuedRow, sign: i64) -> Result<()> {
        let parks_rows = self.operator.properties().recounting == Recounting::LatestFirst;
        let is_parked = parks_rows && !row.is_ahead && recount::park(self.context, input, row, sign)?;
        if !is_parked && !item.has(flag::IS_READ) {
            self.add_late_row(input, item, row, sign);
        }
        Ok(())
    }

    fn end_recount(&mut self, input: usize) -> Result<Outcome> {
        let outcome = match self.inputs[input].spec.is_keyed() {
            true => self.operator.clear(self.context, input)?,
            false => recount::replay_parked(self.operator, self.context)?,
        };
        if outcome == Outcome::Done {
            self.progress.inputs[input].is_recounted = false;
            if self.progress.inputs.iter().all(|input| !input.is_recounted) {
                self.operator.flush(self.context)?;
                self.progress.held_watermark = None;
                self.context.set_watermark(self.progress.watermark(self.context));
            }
        }
        Ok(outcome)
    }

    fn end_load(&mut self, input: usize) -> Result<Outcome> {
        let outcome = self.operator.end_load(self.context, input)?;
        if outcome == Outcome::Done {
            self.operator.flush(self.context)?;
            self.context.standing.loading.remove(&input);
            self.context.set_watermark(self.progress.watermark(self.context));
        }
        Ok(outcome)
    }

    #[inline]
    fn apply(&mut self, input: usize, item: &QueueItem, row: &QueuedRow, sign: i64) -> Result<Outcome> {
        let may_be_ahead = row.is_ahead || (sign < 0 && self.progress.rows_ahead > 0);
        if may_be_ahead && self.set_aside(input, row, sign)? {
            return Ok(Outcome::Late);
        }
        if row.time != BEGINNING && !EVENT_TIMES.contains(&row.time) {
            return Ok(Outcome::Late);
        }
        let QueuedRow { key, time, payload, .. } = *row;
        let is_update = item.has(flag::IS_UPDATE);
        self.operator.apply(self.context, &InputRow { input, key, time, payload, sign, is_update })
    }

    /// Remembers a new row that is too far ahead, or forgets an old one that was. Returns false for any other old row.
    fn set_aside(&mut self, input: usize, row: &QueuedRow, sign: i64) -> Result<bool> {
        // An operator with a table's rows can tell by itself that an old one was never there.
        let spec = &self.inputs[input].spec;
        if !spec.retracts || matches!(spec.payload, Payload::Table(_)) {
            return Ok(true);
        }
        let id = digest(&[row.key, row.payload].concat());
        let entry = ROWS_AHEAD.entry(&[input as u8], TimedId { time: row.time, id: &id });
        let is_set_aside = entry.update(&mut self.context.store, |count| count.add(sign, &[]))? >= 0;
        if is_set_aside {
            self.progress.rows_ahead = self.progress.rows_ahead.saturating_add_signed(sign);
        }
        Ok(is_set_aside)
    }

    fn add_late_row(&mut self, input: usize, item: &QueueItem, row: &QueuedRow, sign: i64) {
        self.progress.inputs[input].late_rows += 1;
        let Some(late_rows) = &mut self.late_rows[input] else { return };

        let mut cells = Vec::new();
        cell::put_row_cells(row.whole, &self.inputs[input].schema.columns, &mut cells);
        // Only the late table of an input that retracts has a column for this last cell.
        let op = if item.has(flag::IS_UPDATE) { Op::Update } else { Op::Insert };
        cell::put_text(op.kind(sign > 0).as_bytes(), &mut cells);

        let results = &self.context.results;
        let time = ChangeTime::new(row.time, results.fired_until);
        late_rows.push(None, Some(&cells), time, results.sequence);
    }

    fn take_results(self) -> Result<Vec<ResultBatch>> {
        self.operator.end_piece(self.context)?;
        self.context.finish_batch(|_, _| Ok(true))?;

        let mut batches = std::mem::take(&mut self.context.results.batches);
        for late_rows in self.late_rows.iter_mut().flatten() {
            if let Some(builder) = late_rows.take() {
                batches.push(builder.finish(None, |_| Ok(true))?);
            }
        }
        Ok(batches)
    }
}

/// The input whose first item came first in the source's log.
#[inline]
fn next_input(queues: &[Queue]) -> Option<usize> {
    let waiting = queues.iter().enumerate().filter_map(|(input, queue)| Some((queue.next_sequence()?, input)));
    waiting.min().map(|(_, input)| input)
}
