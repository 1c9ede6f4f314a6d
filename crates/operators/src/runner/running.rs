//! One operator with its state, as the flow drives it.
//!
//! **Invariant.** Between two pieces of work, all that matters is in the store, the queues and the [`Progress`].
//!
//! **Crashes.** A checkpoint holds all three, and counts together with the sinks' commit of the results before it.

use std::sync::Arc;

use pipeline_api::{Change, ChangeBatch, Code, Error, Op, Result, now_micros};
use pipeline_state::bytes::Value;
use pipeline_state::{SealedState, StateConfig, StateMap, StateStore, UnsyncedFile};

use super::encoder;
use super::program::Program;
use super::progress::{Progress, StoredOperator};
use super::queue::{NO_SEQUENCE, Queue, flag};
use super::worker::{BoxedOperator, WorkState};
use crate::failure::Failure;
use crate::operator::{BatchBuilder, Context, Expiry, Recounting, ResultBatch, Results, StateHistory};
use crate::time::{BEGINNING, BatchTime, END, TimeDomain};

/// The items that were waiting at the last checkpoint. The group is the input's index.
const QUEUES: StateMap<(), Value> = StateMap::new(7);

/// Whether the inputs of an operator that starts without state have rows that it will never be given.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EarlierRows {
    None,
    Missed,
}

pub struct RunnerCheckpoint {
    pub stored: StoredOperator,
    pub unsynced: Vec<UnsyncedFile>,
}

/// Its methods name an input by its index in [`Program::inputs`].
pub struct Runner {
    program: Arc<Program>,
    operator: BoxedOperator,
    state: WorkState,
}

impl Runner {
    /// Goes on from `saved`, or starts without state. `earlier_rows` counts only in the second case.
    pub fn open(
        program: &Arc<Program>,
        config: StateConfig,
        saved: Option<&StoredOperator>,
        earlier_rows: EarlierRows,
    ) -> Result<Self> {
        let properties = program.operator.properties;
        let store = StateStore::open(config, properties.hashed_tag, saved.map(|saved| &saved.state))?;
        let mut queues = Vec::new();
        for input in 0..program.inputs.len() {
            queues.push(Queue::restore(&QUEUES.entry(&[input as u8], ()).get(&store)?));
        }

        let results = Results::new(&program.transform, properties.result_lag);
        let mut context = Context::new(store, results, properties.closes_at_end);
        let mut progress = Progress::new(program.inputs.len());
        progress.has_missed_rows = earlier_rows == EarlierRows::Missed;
        if let Some(saved) = saved {
            progress = saved.progress.clone();
            context.results.fired_until = saved.fired_until;
            context.resume_at = saved.resume_at.clone();
            context.standing = saved.standing.clone();
        } else if properties.awaits_loads {
            context.standing.loading.extend(0..program.inputs.len());
            progress.inputs.iter_mut().for_each(|input| input.queues_load = true);
        }
        let has_time = program.inputs.iter().any(|input| input.spec.time.is_some());
        for (input, plan) in progress.inputs.iter_mut().zip(&program.inputs) {
            input.is_timeless = has_time && plan.spec.time.is_none();
        }
        context.set_watermark(progress.watermark(&context));
        record_encodings(program, &mut progress)?;

        let operator = start_operator(program, &progress);
        let state = WorkState { queues, context, progress, late_rows: late_row_builders(program) };
        Ok(Self { program: program.clone(), operator, state })
    }

    /// Goes on with the same rule, compiled for other columns.
    pub fn replan(&mut self, program: &Arc<Program>) -> Result<()> {
        let progress = &mut self.state.progress;
        record_encodings(program, progress)?;
        for (index, input) in progress.inputs.iter_mut().enumerate().filter(|(_, input)| input.has_rows) {
            let (old, new) = (&self.program.inputs[index], &program.inputs[index]);
            input.has_gained_column |= new.stores_more_than(old);
            if new.finds_rows_by_value() && old.stores_more_than(new) {
                let id = &new.schema.id;
                let message =
                    format!("{} finds the rows of {id} by their values, and a column has gone", program.title);
                return Err(lost_state(program, message));
            }
        }

        self.operator = start_operator(program, progress);
        self.state.late_rows = late_row_builders(program);
        self.state.context.results.set_transform(&program.transform);
        self.program = program.clone();
        Ok(())
    }

    /// Has the operator give its results again, because their projection or filter has been edited.
    pub fn restate(&mut self) {
        self.state.progress.restates_from = Some(Vec::new());
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Whether the state has rows of this input that lack a column which is now stored.
    pub fn has_gained_column(&self, input: usize) -> bool {
        self.state.progress.inputs[input].has_gained_column
    }

    pub fn late_rows(&self, input: usize) -> u64 {
        self.state.progress.inputs[input].late_rows
    }

    /// The latest watermark that this input has been given.
    pub fn input_watermark(&self, input: usize) -> i64 {
        self.state.progress.inputs[input].queued_watermark
    }

    /// The watermark of the operator's own table.
    pub fn result_watermark(&self) -> i64 {
        self.state.context.results.watermark()
    }

    /// Drops each watermark after `limit`, which would make all rows late. Returns whether there was one.
    pub fn drop_watermarks_after(&mut self, limit: i64) -> bool {
        let WorkState { context, progress, .. } = &mut self.state;
        let expiry = self.operator.properties.expiry;
        if expiry == Expiry::Never || progress.inputs.iter().all(|input| input.queued_watermark <= limit) {
            return false;
        }

        for input in &mut progress.inputs {
            if input.queued_watermark > limit {
                input.reset_watermark(BEGINNING);
            }
        }
        context.set_watermark(BEGINNING);
        context.results.fired_until = BEGINNING;
        progress.has_missed_rows |= expiry == Expiry::Windows;
        self.operator = start_operator(&self.program, progress);
        true
    }

    /// Queues a batch of an input, and returns the changes that the operator cannot take.
    pub fn enqueue(&mut self, input: usize, batch: &ChangeBatch, time: &BatchTime) -> Result<Vec<Failure>> {
        let progress = &mut self.state.progress.inputs[input];
        let events;
        let mut batch = batch;
        if progress.queues_recount && !self.program.inputs[input].spec.retracts {
            events = logged_events(batch)?;
            batch = &events;
        }
        progress.has_rows |= batch.iter().any(|change| !change.precedes_read);
        let queue = &mut self.state.queues[input];
        encoder::enqueue(&self.program.inputs[input], batch, time, &mut progress.queued_watermark, queue)
    }

    /// Every row of this input so far is gone.
    pub fn clear(&mut self, input: usize) {
        let progress = &mut self.state.progress.inputs[input];
        if self.program.inputs[input].spec.retracts && (progress.has_rows || progress.queues_recount) {
            progress.has_rows = false;
            self.state.queues[input].push(flag::CLEARS, 0, progress.queued_watermark, &[]);
        }
    }

    /// A re-snapshot of this input begins. See [`super::recount`].
    pub fn start_recount(&mut self, input: usize) -> Result<()> {
        let progress = &mut self.state.progress.inputs[input];
        if !progress.has_rows && !progress.queues_recount && progress.queued_watermark == BEGINNING {
            return Ok(());
        }
        if self.program.inputs[input].spec.retracts {
            if self.operator.properties.recounting == Recounting::Impossible {
                let id = &self.program.inputs[input].schema.id;
                let message =
                    format!("{id} must be copied again, and {} would match its sessions twice", self.program.title);
                return Err(lost_state(&self.program, message));
            }
            self.state.queues[input].push(flag::CLEARS | flag::STARTS_RECOUNT, 0, progress.queued_watermark, &[]);
            progress.has_rows &= self.program.inputs[input].spec.is_keyed();
            progress.has_gained_column = false;
        }
        progress.queues_recount = true;
        Ok(())
    }

    pub fn end_recount(&mut self, input: usize) {
        let progress = &mut self.state.progress.inputs[input];
        if std::mem::take(&mut progress.queues_recount) && self.program.inputs[input].spec.retracts {
            self.state.queues[input].push(flag::ENDS_RECOUNT, 0, progress.queued_watermark, &[]);
        }
    }

    /// Whether [`Self::end_load`] has yet to be called.
    pub fn awaits_load(&self, input: usize) -> bool {
        self.state.progress.inputs[input].queues_load
    }

    /// See [`crate::operator::Operator::end_load`].
    pub fn end_load(&mut self, input: usize) {
        let progress = &mut self.state.progress.inputs[input];
        if std::mem::take(&mut progress.queues_load) {
            self.state.queues[input].push(flag::ENDS_LOAD, NO_SEQUENCE, progress.queued_watermark, &[]);
        }
    }

    /// Takes in where an input's watermark stands now. In processing time the clock counts instead.
    pub fn advance(&mut self, input: usize, watermark: i64) {
        let watermark = match self.program.inputs[input].spec.time {
            Some(TimeDomain::Event) => watermark,
            Some(TimeDomain::Processing) => now_micros(),
            None => return,
        };
        let progress = &mut self.state.progress.inputs[input];
        if watermark > progress.queued_watermark {
            progress.queued_watermark = watermark;
            self.state.queues[input].push_watermark(NO_SEQUENCE, watermark);
        }
    }

    /// No row will follow, so every timer becomes due.
    pub fn end_input(&mut self) {
        (0..self.program.inputs.len()).for_each(|input| self.end_load(input));
        for queue in &mut self.state.queues {
            queue.push_watermark(NO_SEQUENCE, END);
        }
    }

    /// No row of this input will follow, so it no longer holds the others back.
    pub fn end_one_input(&mut self, input: usize) {
        self.end_load(input);
        self.state.queues[input].push_watermark(NO_SEQUENCE, END);
    }

    /// See [`crate::operator::OperatorProperties::looks_up`].
    pub fn looks_up(&self) -> bool {
        self.operator.properties.looks_up
    }

    /// Whether [`Self::work`] has anything to do.
    pub fn is_busy(&self) -> bool {
        let WorkState { queues, context, progress, .. } = &self.state;
        progress.restates_from.is_some()
            || context.may_have_due_timers()
            || context.results.fired_until < context.watermark()
            || queues.iter().any(|queue| !queue.waiting().is_empty())
    }

    /// Does one bounded piece of work, and returns the results and the late rows that came of it.
    pub fn work(&mut self) -> Result<Vec<ResultBatch>> {
        self.operator.work(&self.program.inputs, &mut self.state)
    }

    pub fn checkpoint(&mut self) -> Result<RunnerCheckpoint> {
        let WorkState { queues, context, progress, .. } = &mut self.state;
        for (input, queue) in queues.iter().enumerate() {
            let entry = QUEUES.entry(&[input as u8], ());
            if entry.get(&context.store)?[..] != *queue.waiting() {
                entry.put(&mut context.store, Value::from_slice(queue.waiting()))?;
            }
        }

        let SealedState { stored: state, unsynced } = context.store.checkpoint()?;
        let stored = StoredOperator {
            state,
            progress: progress.clone(),
            fired_until: context.results.fired_until,
            resume_at: context.resume_at.clone(),
            standing: context.standing.clone(),
        };
        Ok(RunnerCheckpoint { stored, unsynced })
    }

    /// See [`StateStore::bytes`].
    pub fn state_bytes(&self) -> u64 {
        self.state.context.store.bytes()
    }

    /// The names of the state's files that are in use.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.state.context.store.files()
    }
}

/// What an operator that never takes a row out counts during a re-snapshot: every change, and none of the reads.
fn logged_events(batch: &ChangeBatch) -> Result<ChangeBatch> {
    let changes = batch.iter().filter(|change| change.op != Op::Read);
    ChangeBatch::gather(&batch.schema, &batch.rows, changes.map(|change| Change { precedes_read: false, ..change }))
}

fn lost_state(program: &Program, message: String) -> Error {
    let table = &program.transform.output.id;
    let fix = format!("`pipeline resnapshot FILE {table}` starts it afresh");
    Error::new(Code::SchemaChange, message).with_fix(fix).of_state(table)
}

fn start_operator(program: &Program, progress: &Progress) -> BoxedOperator {
    let history = StateHistory { has_missed_rows: progress.has_missed_rows, has_wide_sums: progress.has_wide_sums };
    program.operator.started(history)
}

fn late_row_builders(program: &Program) -> Vec<Option<BatchBuilder>> {
    program.inputs.iter().map(|input| input.late_table.as_ref().map(BatchBuilder::new)).collect()
}

/// Records how the program stores its state. It fails if there are rows that were stored in another way.
fn record_encodings(program: &Program, progress: &mut Progress) -> Result<()> {
    let has_rows = progress.inputs.iter().any(|input| input.has_rows);
    for (part, new) in &program.encodings {
        let Some(old) = progress.encodings.insert(part.clone(), new.clone()) else { continue };
        if has_rows && old != *new {
            let message = format!("{} cannot go on with its state: {part} was {old}, and is now {new}", program.title);
            return Err(lost_state(program, message));
        }
    }
    Ok(())
}
