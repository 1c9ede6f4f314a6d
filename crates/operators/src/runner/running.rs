//! Runs one window or join, a bounded piece at a time.
//!
//! **Invariant.** An item is worked on only when every timer up to the watermark has fired, so results do not depend on
//! where batches or pieces end. Between two pieces, all that matters is in the store, the queues and [`Progress`].
//!
//! **Crashes.** A checkpoint holds all three, and counts together with the sinks' commit of the results before it.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{ChangeBatch, Error, Op, Result, now_micros};
use serde::{Deserialize, Serialize};

use super::aggregate::Contribution;
use pipeline_state::bytes::{self, add_count, ordered, tag};
use super::compile::{Logic, Program};
use super::queue::{Image, Item, Queue, flag};
use super::results::{Produced, Results};
use super::rule::{Emit, FOREVER, Time};
use super::state::{Outcome, State, split_timer};
use pipeline_state::store::{Extent, StateConfig, StateStore, UnsyncedLog};
use super::{BEGINNING, END, Timing, cell};
use crate::failure::Failure;

/// Items and timers in one piece of work.
const PIECE: usize = 1 << 14;
/// A snapshot's rows revise a result once, and not once each, up to this many results.
const MOST_NOTED: usize = 4096;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Side {
    /// As far as it has been worked through.
    watermark: i64,
    /// As far as it has been queued.
    reached: i64,
    has_rows: bool,
    late_rows: u64,
    /// A join holds rows of this side that lack a column which it now keeps.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_gained_column: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Progress {
    sides: Vec<Side>,
    /// How many rows that `max-ahead` has set aside may yet be taken out.
    ahead: u64,
    /// Its inputs had rows before it began.
    has_missed_rows: bool,
    /// See [`super::aggregate::Aggregates::widen_sums`]. State that began with the narrow layout keeps it.
    #[serde(default)]
    has_wide_sums: bool,
    /// See [`Program::parts`].
    parts: BTreeMap<String, String>,
}

/// An operator as a checkpoint holds it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredOperator {
    pub log: Option<Extent>,
    #[serde(flatten)]
    progress: Progress,
    settled: i64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    resume: Vec<u8>,
}

pub struct Operator {
    queues: Vec<Queue>,
    worker: Worker,
}

struct Worker {
    logic: Logic,
    state: State,
    progress: Progress,
    /// For each input that has a late table.
    late: Vec<Option<Results>>,
}

fn late_results(program: &Program) -> Vec<Option<Results>> {
    program.inputs.iter().map(|intake| intake.late.as_ref().map(Results::new)).collect()
}

impl Operator {
    pub fn open(
        program: &Arc<Program>,
        room: StateConfig,
        saved: Option<&StoredOperator>,
        has_missed_rows: bool,
    ) -> Result<Self> {
        let hashed_tag =
            matches!(&program.logic, Logic::Windows(windows) if windows.has_single_panes()).then_some(tag::PANE);
        let mut state = State::new(program, StateStore::open(room, hashed_tag, saved.and_then(|saved| saved.log.as_ref()))?);
        let side =
            Side { watermark: BEGINNING, reached: BEGINNING, has_rows: false, late_rows: 0, has_gained_column: false };
        let mut progress = Progress {
            sides: vec![side; program.inputs.len()],
            ahead: 0,
            has_missed_rows,
            has_wide_sums: true,
            parts: BTreeMap::new(),
        };
        if let Some(saved) = saved {
            (progress, state.settled, state.resume) = (saved.progress.clone(), saved.settled, saved.resume.clone());
        }
        state.watermark = progress.sides.iter().map(|side| side.watermark).min().unwrap_or(BEGINNING);
        let queue = |side: u8| Ok(Queue::restore(&state.store.get(&[tag::QUEUE, side])?));
        let queues = (0..program.inputs.len() as u8).map(queue).collect::<Result<_>>()?;
        let mut operator =
            Self { queues, worker: Worker { logic: program.logic.clone(), state, progress, late: Vec::new() } };
        operator.replan(program).map(|()| operator)
    }

    /// Goes on with the same rule, compiled for other columns.
    pub fn replan(&mut self, program: &Arc<Program>) -> Result<()> {
        let Worker { logic, state, progress, late } = &mut self.worker;
        let has_rows = progress.sides.iter().any(|side| side.has_rows);
        for (part, is) in &program.parts {
            if let Some(was) = progress.parts.insert(part.clone(), is.clone()).filter(|was| has_rows && was != is) {
                return Err(Error::fatal(format!(
                    "{} cannot go on with its state: {part} was {was}, and is now {is}\n  fix: `pipeline resnapshot FILE {}` starts it afresh",
                    program.title, program.transform.output.id
                )));
            }
        }
        for ((side, old), new) in progress.sides.iter_mut().zip(&state.program.inputs).zip(&program.inputs) {
            side.has_gained_column |= side.has_rows && new.held_ids().any(|id| old.held_ids().all(|known| known != id));
        }
        (*logic, *late) = (program.logic.clone(), late_results(program));
        if let Logic::Windows(windows) = logic {
            if progress.has_wide_sums {
                windows.aggregates.widen_sums();
            }
            windows.aggregates.records_rows =
                progress.has_missed_rows || matches!(windows.layout, super::windows::Topology::Global { ttl: Some(_) });
        }
        (state.program, state.results) = (program.clone(), Results::new(&program.transform.input));
        Ok(())
    }

    pub fn program(&self) -> &Arc<Program> {
        &self.worker.state.program
    }

    pub fn has_rows(&self, side: usize) -> bool {
        self.worker.progress.sides[side].has_rows
    }

    pub fn has_gained_column(&self, side: usize) -> bool {
        self.worker.progress.sides[side].has_gained_column
    }

    /// The latest watermark that an input has given it.
    pub fn reached(&self, side: usize) -> i64 {
        self.worker.progress.sides[side].reached
    }

    /// Drops each watermark after `limit`, which would make all rows late. Returns whether it had one.
    pub fn drop_watermarks_after(&mut self, limit: i64) -> Result<bool> {
        let Worker { logic, state, progress, .. } = &mut self.worker;
        let (expires, is_grouped_by_time) = match logic {
            Logic::Windows(windows) => {
                let is_global = matches!(windows.layout, super::windows::Topology::Global { .. });
                (is_global || windows.lateness != FOREVER, !is_global)
            }
            Logic::Join(_) => (true, false),
        };
        if !expires || progress.sides.iter().all(|side| side.reached <= limit) {
            return Ok(false);
        }
        for side in progress.sides.iter_mut().filter(|side| side.reached > limit) {
            (side.watermark, side.reached) = (BEGINNING, BEGINNING);
        }
        (state.watermark, state.settled) = (BEGINNING, BEGINNING);
        // The windows that it has closed can open again, without the rows that they had.
        progress.has_missed_rows |= is_grouped_by_time;
        self.replan(&self.program().clone()).map(|()| true)
    }

    pub fn late_rows(&self, side: usize) -> u64 {
        self.worker.progress.sides[side].late_rows
    }

    pub fn enqueue(&mut self, side: usize, batch: &ChangeBatch, timing: &Timing) -> Result<Vec<Failure>> {
        let Side { reached, has_rows, .. } = &mut self.worker.progress.sides[side];
        *has_rows |= batch.iter().any(|change| !change.precedes_read);
        self.worker.state.program.inputs[side].enqueue(batch, timing, reached, &mut self.queues[side])
    }

    /// Every row of this input so far is gone.
    pub fn clear(&mut self, side: usize) {
        let intake = &self.worker.state.program.inputs[side];
        let own = &mut self.worker.progress.sides[side];
        if intake.retracts && std::mem::take(&mut own.has_rows) {
            self.queues[side].push(flag::CLEARS, 0, own.reached, &[]);
        }
    }

    /// Tells it where an input's watermark stands now. In processing time the clock counts instead.
    pub fn advance(&mut self, side: usize, watermark: i64) {
        let watermark = match self.program().inputs[side].time {
            Some(Time::Event) => watermark,
            Some(Time::Processing) => now_micros(),
            None => return,
        };
        let reached = &mut self.worker.progress.sides[side].reached;
        if watermark > *reached {
            *reached = watermark;
            self.queues[side].push(0, u64::MAX, watermark, &[]);
        }
    }

    /// Closes every window, since no row will follow.
    pub fn finish(&mut self) {
        self.queues.iter_mut().for_each(|queue| queue.push(0, u64::MAX, END, &[]));
    }

    /// The watermark of its results.
    pub fn watermark(&self) -> i64 {
        self.worker.state.settled.saturating_sub(if let Logic::Join(join) = &self.worker.logic {
            join.after
        } else {
            0
        })
    }

    pub fn is_busy(&self) -> bool {
        let state = &self.worker.state;
        state.may_have_due_timers()
            || state.settled < state.watermark
            || self.queues.iter().any(|queue| !queue.waiting().is_empty())
    }

    pub fn work(&mut self) -> Result<Vec<Produced>> {
        let worker = &mut self.worker;
        let mut done = 0;
        while done < PIECE && !worker.state.results.is_full() && worker.state.produced.len() < 64 {
            if worker.state.may_have_due_timers() {
                done += 1 + worker.fire_timers()?;
                continue;
            }
            worker.catch_up();
            let waiting =
                self.queues.iter().enumerate().filter_map(|(side, queue)| Some((queue.next_sequence()?, side)));
            let Some((_, side)) = waiting.min() else { break };
            let item = self.queues[side].first();
            if worker.take(side, &item)? {
                let length = item.length;
                self.queues[side].pop(length);
            }
            done += 1;
        }
        worker.settle()
    }

    pub fn checkpoint(&mut self) -> Result<(StoredOperator, Option<UnsyncedLog>)> {
        let Worker { state, progress, .. } = &mut self.worker;
        for (side, queue) in (0..).zip(&self.queues) {
            let key = [tag::QUEUE, side];
            if state.store.get(&key)?[..] != *queue.waiting() {
                state.store.put(&key, queue.waiting())?;
            }
        }
        let (log, unsynced) = state.store.checkpoint()?;
        Ok((
            StoredOperator { log, progress: progress.clone(), settled: state.settled, resume: state.resume.clone() },
            unsynced,
        ))
    }

    pub fn log_name(&self) -> Option<&str> {
        self.worker.state.store.log_name()
    }
}

impl Worker {
    /// Returns how many.
    fn fire_timers(&mut self) -> Result<usize> {
        let state = &mut self.state;
        if let Logic::Windows(windows) = &mut self.logic {
            windows.flush(state)?;
            windows.settle_matches(state)?;
        }
        let timers = state.take_due_timers()?;
        for timer in timers.iter().map(|key| split_timer(key)) {
            if timer.0 < END {
                state.settled = state.settled.max(timer.0 - 1);
            }
            match &mut self.logic {
                Logic::Windows(windows) => windows.fire(state, timer),
                Logic::Join(join) => join.fire(state, timer.2),
            }?;
        }
        Ok(timers.len())
    }

    /// No timer is due.
    #[inline]
    fn catch_up(&mut self) {
        if self.state.watermark == END {
            // A later run may bring more, and only what has closed is closed for that.
            self.state.watermark = self.state.settled + 1;
            for side in &mut self.progress.sides {
                (side.watermark, side.reached) = (self.state.watermark, self.state.watermark);
            }
        }
        self.state.settled = self.state.watermark;
    }

    /// Returns whether the item is done with.
    #[inline]
    fn take(&mut self, side: usize, item: &Item) -> Result<bool> {
        if item.sequence != u64::MAX {
            self.state.sequence = item.sequence;
        }
        if item.flags & flag::CLEARS != 0 {
            let outcome = match &mut self.logic {
                Logic::Windows(windows) => {
                    windows.settle_matches(&mut self.state).and_then(|()| windows.clear(&mut self.state))
                }
                Logic::Join(join) => join.clear(&mut self.state, side),
            };
            return Ok(outcome? == Outcome::Done);
        }
        for (image, sign) in [(&item.old, -1), (&item.new, 1)] {
            let Some(image) = image else { continue };
            let row = Contribution { group: image.key, time: image.time, arguments: image.payload, sign };
            let is_set_aside =
                (image.is_ahead || (sign < 0 && self.progress.ahead > 0)) && self.set_aside(side, image, sign)?;
            let outcome = match &mut self.logic {
                _ if is_set_aside || (image.time != BEGINNING && !super::EVENT_TIMES.contains(&image.time)) => {
                    Outcome::Late
                }
                Logic::Windows(windows) => windows.take(&mut self.state, &row)?,
                Logic::Join(join) => join.take(&mut self.state, side, image, sign)?,
            };
            match outcome {
                Outcome::Done => {}
                Outcome::Late => self.count_late(side, item, image, sign),
                Outcome::Unfinished => return Ok(false),
            }
        }
        if let Logic::Windows(windows) = &mut self.logic {
            windows.emptied_match = None;
        }
        let own = &mut self.progress.sides[side].watermark;
        let has_moved = item.watermark > *own;
        *own = item.watermark.max(*own);
        if let Logic::Windows(windows) = &mut self.logic
            && windows.noted() > 0
            && (has_moved
                || item.flags & flag::IS_READ == 0
                || windows.emit == Emit::FirstMatch
                || windows.noted() >= MOST_NOTED)
        {
            windows.flush(&mut self.state)?;
        }
        if has_moved {
            self.state.watermark = self.progress.sides.iter().map(|side| side.watermark).min().unwrap_or(BEGINNING);
        }
        Ok(true)
    }

    /// Remembers a new row that is too far ahead, or tells whether an old one was.
    fn set_aside(&mut self, side: usize, image: &Image, sign: i64) -> Result<bool> {
        if !self.state.program.inputs[side].retracts {
            return Ok(true);
        }
        let key = bytes::key(&[
            &[tag::AHEAD, side as u8],
            &ordered(image.time),
            &bytes::digest(&[image.key, image.payload].concat()),
        ]);
        let is_known = self.state.store.update(&key, |value| add_count(value, sign, &[]))? >= 0;
        self.progress.ahead = self.progress.ahead.saturating_add_signed(if is_known { sign } else { 0 });
        Ok(is_known)
    }

    fn count_late(&mut self, side: usize, item: &Item, image: &Image, sign: i64) {
        self.progress.sides[side].late_rows += 1;
        let Some(late) = &mut self.late[side] else { return };
        let intake = &self.state.program.inputs[side];
        let mut cells = Vec::new();
        cell::spread_row(image.whole, &intake.schema.columns, &mut cells);
        let op = if item.flags & flag::IS_UPDATE == 0 { Op::Insert } else { Op::Update };
        cell::put_text(op.kind(sign > 0).as_bytes(), &mut cells);
        late.push(None, Some(&cells), self.state.stamp(image.time, 0), self.state.sequence);
    }

    fn settle(&mut self) -> Result<Vec<Produced>> {
        match &mut self.logic {
            Logic::Windows(windows) => windows.settle(&mut self.state),
            Logic::Join(_) => self.state.settle(|_, _| Ok(true)),
        }?;
        for late in self.late.iter_mut().flatten().filter(|late| !late.is_empty()) {
            let fresh = Results::new(&late.schema);
            self.state.produced.push(std::mem::replace(late, fresh).finish(None, |_| Ok(true))?);
        }
        Ok(std::mem::take(&mut self.state.produced))
    }
}
