//! The flow of one pipeline: events go in, and deliveries collect in its outbox.
//!
//! **Invariant.** Every row that goes in is in the outbox, in an operator's queue or state, or filtered out by a rule.
//! One that fails is a dead letter in the outbox, or the error that stops the run.
//!
//! **Crashes.** The flow stores nothing itself. Its owner commits a [`Flow::checkpoint`] together with all deliveries
//! that came before it.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use arrow_array::cast::AsArray;
use pipeline_api::{
    Change, ChangeBatch, Changes, Code, Error, Event, Lookup, Op, Partition, Recopy, RecopyCause, RejectedRow, Result,
    TableId, TableSchema, UnreadableRecord, now_micros,
};
use pipeline_operators::failure::{DeadLetter, Failure, remove_failed_rows};
use pipeline_operators::time::{BatchTime, ChangeTime};
use pipeline_operators::transform::Transformed;
use pipeline_operators::watermark::Timeline;
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{Converted, History, KeptRows, Origin, Plan, Renewal, Step, TablePlan};
use pipeline_state::StateConfig;

use crate::dead_letters::deliver_dead_letters;
use crate::deliver::{Audience, Delivery, SinkEvent, deliver_changes, deliver_notice};
use crate::operator_set::Worked;
use crate::operators::{OperatorCheckpoint, OperatorSetup, OperatorStatus, Operators};
use crate::stored::StoredOperators;

/// Says where a change stands in its source, as people read it.
pub type Locate = fn(&Pipeline, &TableId, &Change) -> String;

pub struct Flow {
    pub(crate) pipeline: Arc<Pipeline>,
    pub plan: Arc<Plan>,
    pub(crate) operators: Operators,
    /// Each union with each input of which it holds no row, as far as this run can tell.
    pub(crate) unused_inputs: BTreeSet<(TableId, TableId)>,
    /// The owner takes these, in order.
    pub outbox: Vec<Delivery>,
    pub locate: Locate,
    /// How many rows have gone to the dead-letter table.
    pub dead_letters: u64,
    /// How many changes each table has had since the owner last took these counts.
    pub counts: HashMap<TableId, u64>,
}

impl Flow {
    pub fn open(pipeline: Arc<Pipeline>, plan: Plan, setup: OperatorSetup) -> Result<Self> {
        let is_empty = |id: &TableId| setup.renewal.tables.contains(id) || !setup.previous.has_delivered(id);
        let unions = plan.topology.branches.iter().filter(|node| node.is_union && is_empty(&node.name));
        let unused_inputs =
            unions.flat_map(|node| node.inputs.iter().map(|input| (node.name.clone(), input.clone()))).collect();
        let operators = Operators::open(&pipeline, &plan, setup)?;
        Ok(Self {
            pipeline,
            plan: plan.into(),
            operators,
            unused_inputs,
            outbox: Vec::new(),
            locate: locate_in_source,
            dead_letters: 0,
            counts: HashMap::new(),
        })
    }

    /// Opens a flow that takes no checkpoint. Its folder is made only if its state outgrows the memory.
    pub fn transient(pipeline: Arc<Pipeline>, plan: Plan, timeline: Timeline) -> Result<Self> {
        let folder = std::env::temp_dir().join(format!("pipeline-{}", uuid::Uuid::new_v4()));
        let setup = OperatorSetup {
            state: StateConfig::within(&folder, pipeline.budget).without_checkpoints(),
            partitions: None,
            timeline,
            saved: &StoredOperators::default(),
            renewal: &Renewal::default(),
            previous: &History::default(),
        };
        Self::open(pipeline, plan, setup)
    }

    /// Goes on with the same file, planned for other tables or columns.
    pub fn replan(&mut self, plan: Plan) -> Result<()> {
        // A shard's plan leaves out a step that has no input there, and does not say so.
        let operators = (0..self.pipeline.operators.len()).map(Step::Operator);
        for step in operators.chain((0..self.pipeline.branches.len()).map(Step::Branch)) {
            if self.plan.topology.inputs_of(step).is_empty() != plan.topology.inputs_of(step).is_empty() {
                let message = format!("a table that {} reads has come or gone", step.title(&self.pipeline));
                return Err(
                    Error::new(Code::SchemaChange, message).with_fix("make the file name a table that is there")
                );
            }
        }
        self.operators.replan(&plan)?;
        self.plan = plan.into();
        Ok(())
    }

    /// Tells the sinks of the tables that start afresh with no snapshot. Their rows come again, all of them or some.
    pub fn announce(&mut self, renewal: &Renewal) -> Result<()> {
        let topology = &self.plan.topology;
        for (id, table) in &self.plan.table_plans {
            let root = topology.followed(id);
            let origin = topology.streams[root].origin;
            let event = match origin {
                Origin::Source { .. } if self.pipeline.sources.of(root).properties.can_copy() => continue,
                Origin::DeadLetters => continue,
                // The rows that are kept on purpose would not come again.
                _ if renewal.tables.contains(id) && table.keeps_deleted_rows_by_key() => {
                    Event::TruncateSkipped(table.output.clone())
                }
                _ if renewal.tables.contains(id) => reset(table.output.clone()),
                _ if renewal.restated.contains(id) && table.output.key.is_empty() => reset(table.output.clone()),
                _ if renewal.states.contains(id) || self.operators.is_rewound(root) => {
                    Event::TruncateSkipped(table.output.clone())
                }
                _ => continue,
            };
            let mut delivery = deliver_notice(&self.pipeline, &self.plan, &event)?;
            // The rows come again as changes and not as reads, so a topic cannot compare them with what it has.
            for sink_event in &mut delivery.events {
                if let Event::Reset(Recopy { schema, .. }) = &sink_event.event
                    && self.pipeline.sinks[sink_event.sink].config.properties().keys_by_name
                {
                    sink_event.event = Event::Truncate { schema: schema.clone(), time: now_micros(), position: 0 };
                }
            }
            self.outbox.push(delivery);
        }
        Ok(())
    }

    /// Empties every table in the sinks that keep rows, for a source that starts over.
    pub fn start_over(&mut self) -> Result<()> {
        for table in self.plan.table_plans.values() {
            let mut delivery = deliver_notice(&self.pipeline, &self.plan, &reset(table.output.clone()))?;
            delivery.events.retain(|event| self.keeps_rows(event));
            self.outbox.push(delivery);
        }
        Ok(())
    }

    pub fn accept(&mut self, event: &Event) -> Result<()> {
        let plan = self.plan.clone();
        let Some(table) = plan.table_plans.get(&event.schema().id) else { return Ok(()) };
        match event {
            Event::Changes(batch) => return self.accept_changes(table, batch),
            Event::Truncate { .. } if table.is_append_only => return Ok(()),
            // The end of a copy would remove the rows that are kept on purpose.
            Event::RecopyStarted(_) | Event::Reset(_) | Event::RecopyEnded(_) if table.keeps_deleted_rows_by_key() => {}
            // The table's copy under its new name would double its rows, wherever both names lead to one table.
            Event::Renamed { schema, to } => {
                let shared = plan.shared_targets(&self.pipeline, &schema.id, to);
                let mut delivery = deliver_notice(&self.pipeline, &plan, event)?;
                delivery.events.retain(|reset| self.keeps_rows(reset) && shared.contains(&reset.event.schema().id));
                self.outbox.push(delivery);
            }
            _ => self.outbox.push(deliver_notice(&self.pipeline, &plan, event)?),
        }
        self.operators.accept_notice(event)?;
        self.pass_notice_to_branches(event)
    }

    /// Takes a record that the source could not read. Its bytes are shown only if no rule can hide a column of it.
    pub fn reject(&mut self, record: UnreadableRecord) -> Result<()> {
        if self.plan.holds_back(&record.table) {
            return Ok(());
        }
        let id = record.table.clone();
        let table = self.plan.table_plans.get(&id);
        let visible = table.filter(|table| !self.may_hide_key(table)).map(|table| match &table.transform {
            Some(transform) => &*transform.input,
            None => &*table.output,
        });
        let mut failure = Failure::unreadable(record, visible);
        if table.is_some_and(|table| self.may_hide_columns(table)) {
            failure.forget_row();
        }
        self.handle_failures(&id, vec![failure])
    }

    fn accept_changes(&mut self, table: &TablePlan, input: &ChangeBatch) -> Result<()> {
        let audience = Audience::of(table, input);
        if audience != Audience::All && !self.pipeline.sinks.iter().any(|sink| audience.has(sink)) {
            return Ok(());
        }
        let mut captured = self.as_declared(table, input)?;
        if table.kept_rows == Some(KeptRows::BeforeTransform) {
            captured = Cow::Owned(self.with_old_rows(table, &captured)?);
        }
        self.count(&captured);
        let input = match &table.transform {
            Some(transform) => transform.without_unknown_inputs(&captured)?,
            None => Cow::Borrowed(&*captured),
        };
        let time_column = table.time_column.filter(|_| !input.is_backfill());
        let mut transformed = match &table.transform {
            Some(transform) => transform.apply(&input, time_column)?,
            None => Transformed {
                batch: ChangeBatch::clone(&input),
                origins: Vec::new(),
                times: time_column.map(|column| input.rows.column(column).clone()),
                failures: Vec::new(),
            },
        };
        if input.is_backfill() {
            // The steps that read the table have had these rows already.
            return self.deliver(&transformed.batch, audience, transformed.failures);
        }
        self.pass_on(table, &input, &mut transformed, None)?;
        self.deliver(&transformed.batch, audience, transformed.failures)
    }

    /// Whether a dead letter of a row as the source has it could show what a transform keeps from the sinks.
    fn may_hide_columns(&self, table: &TablePlan) -> bool {
        table.transform.as_ref().is_some_and(|transform| transform.hides_columns())
            || !self.plan.topology.streams[&table.output.id].branches.is_empty()
    }

    fn with_old_rows(&mut self, table: &TablePlan, batch: &ChangeBatch) -> Result<ChangeBatch> {
        let mut failures = Vec::new();
        let completed = self.operators.kept.apply(batch, &mut failures)?;
        if self.may_hide_columns(table) {
            failures.iter_mut().for_each(Failure::forget_row_and_key);
        }
        self.handle_failures(&batch.schema.id, failures)?;
        match (&table.transform, &completed.changes) {
            // Such a transform can make nothing of the key of a row that never came.
            (Some(transform), Changes::Logged(changes)) if transform.needs_whole_deletes() => {
                completed.filter(|index| !(changes[index].precedes_read && changes[index].is_partial))
            }
            _ => Ok(completed),
        }
    }

    /// Gives the steps that read a table what its transform has made of `input`. `times` has one entry for each change
    /// of `input`, if those have an event time beside their rows.
    pub(crate) fn pass_on(
        &mut self,
        table: &TablePlan,
        input: &ChangeBatch,
        transformed: &mut Transformed,
        times: Option<&[ChangeTime]>,
    ) -> Result<()> {
        if table.kept_rows == Some(KeptRows::AfterTransform) {
            transformed.batch = self.operators.kept.apply(&transformed.batch, &mut transformed.failures)?;
        }
        let times = times.map(|times| Vec::from_iter(transformed.origins.iter().map(|&origin| times[origin as usize])));
        self.feed_operators(table, input, transformed, times.as_deref())?;
        self.feed_branches(&transformed.batch, times.as_deref())
    }

    /// Leaves a batch the changes and the types that its source has declared.
    fn as_declared<'a>(&mut self, table: &TablePlan, batch: &'a ChangeBatch) -> Result<Cow<'a, ChangeBatch>> {
        let mut batch = Cow::Borrowed(batch);
        if table.is_append_only
            && let Changes::Logged(changes) = &batch.changes
        {
            batch = Cow::Owned(batch.filter(|index| changes[index].op == Op::Insert && !changes[index].moves_key)?);
        }
        let Some(Converted { batch: converted, errors }) = table.conform(&batch)? else { return Ok(batch) };

        let mut failures = Vec::new();
        let converted = remove_failed_rows(converted, errors, &mut failures)?;
        if self.may_hide_columns(table) {
            failures.iter_mut().for_each(Failure::forget_row_and_key);
        }
        self.handle_failures(&converted.schema.id, failures)?;
        Ok(Cow::Owned(converted))
    }

    /// The watermark goes by every row of `input`, and the operators get those that the transform has left.
    fn feed_operators(
        &mut self,
        table: &TablePlan,
        input: &ChangeBatch,
        transformed: &mut Transformed,
        change_times: Option<&[ChangeTime]>,
    ) -> Result<()> {
        let Transformed { batch, origins, times, failures } = transformed;
        let Some(set) = self.operators.set_for(input) else { return Ok(()) };
        let (Some(times), Some(watermark)) = (times, set.watermarks.get_mut(&table.output.id)) else {
            return set.enqueue(batch, &BatchTime::of_changes(change_times.unwrap_or_default()), failures);
        };

        let horizon = watermark.horizon();
        let watermarks = watermark.observe_batch(input, times.as_primitive(), horizon);
        let origin = |index: usize| origins.get(index).map_or(index, |origin| *origin as usize);
        let changes: Vec<_> = (0..batch.len()).map(|index| ChangeTime::new(0, watermarks[origin(index)])).collect();
        let time =
            BatchTime { column: table.time_column, changes: &changes, watermark_after: watermark.value(), horizon };
        set.enqueue(batch, &time, failures)
    }

    fn keeps_rows(&self, event: &SinkEvent) -> bool {
        self.pipeline.sinks[event.sink].config.properties().keeps_rows()
    }

    pub(crate) fn count(&mut self, batch: &ChangeBatch) {
        *self.counts.entry(batch.schema.id.clone()).or_default() += batch.len() as u64;
    }

    pub(crate) fn deliver(
        &mut self,
        batch: &ChangeBatch,
        audience: Audience,
        mut failures: Vec<Failure>,
    ) -> Result<()> {
        self.outbox.push(deliver_changes(&self.pipeline, &self.plan, batch, audience, &mut failures)?);
        self.handle_failures(&batch.schema.id, failures)
    }

    /// Stops at the first failure, or sends them all to the dead-letter table.
    pub(crate) fn handle_failures(&mut self, table: &TableId, failures: Vec<Failure>) -> Result<()> {
        let letter = |failure| DeadLetter { position: self.position(table, &failure), failure };
        self.send_dead_letters(failures.into_iter().map(letter).collect())
    }

    /// Takes the rows that sinks have left out of their commits.
    pub fn accept_rejected(&mut self, rows: &[RejectedRow]) -> Result<()> {
        let letter = |row: &RejectedRow| DeadLetter {
            position: row.destination.clone(),
            failure: Failure::rejected(row.clone()),
        };
        self.send_dead_letters(rows.iter().map(letter).collect())
    }

    fn send_dead_letters(&mut self, letters: Vec<DeadLetter>) -> Result<()> {
        let Some(first) = letters.first() else { return Ok(()) };
        let Some(dead_letter_table) = &self.pipeline.dead_letters else {
            return Err(first.failure.error(&first.position));
        };

        // The log tells of the first row, the tenth, the hundredth, and so on.
        let id = &dead_letter_table.id;
        let count = self.dead_letters + letters.len() as u64;
        if self.dead_letters.checked_ilog10() != count.checked_ilog10() {
            tracing::warn!("{}. Rows sent to {id} in this run: {count}", first.message());
        }

        let delivery = deliver_dead_letters(&self.pipeline, &self.plan, id, letters)?;
        self.outbox.push(delivery);
        self.dead_letters = count;
        Ok(())
    }

    fn position(&self, table: &TableId, failure: &Failure) -> String {
        let topology = &self.plan.topology;
        let operator_of = |id: &TableId| topology.streams.get(id)?.origin.operator();
        let roots = topology.roots(table);
        match (roots.iter().find_map(operator_of), roots.first()) {
            (Some(operator), _) => self.pipeline.operators[operator].title(),
            // A position alone may not tell which of a union's inputs it is in.
            (None, Some(root)) if roots.len() == 1 => (self.locate)(&self.pipeline, root, &failure.change),
            _ => (self.locate)(&self.pipeline, table, &failure.change),
        }
    }
}

/// These drive the operators.
impl Flow {
    pub fn has_operators(&self) -> bool {
        !self.operators.is_empty()
    }

    /// Whether a step has made something of this table's rows that a backfill of a new column would not reach.
    pub fn lacks_column_of(&self, table: &TableId) -> bool {
        let has_branch = self.plan.topology.streams.get(table).is_some_and(|stream| !stream.branches.is_empty());
        has_branch || self.operators.lacks_column_of(table)
    }

    /// Takes in how the source stands between two of its steps, and returns the partitions to pause.
    pub fn observe_source(
        &mut self,
        partitions: &[Partition],
        is_in_snapshot: impl Fn(&TableId) -> bool,
        now: Instant,
    ) -> Vec<u32> {
        self.operators.observe_source(partitions, is_in_snapshot, now)
    }

    /// Whether [`Self::observe_loads`] has anything to do.
    pub fn awaits_loads(&self) -> bool {
        self.operators.awaits_loads()
    }

    /// Takes in [`pipeline_api::Source::unloaded_tables`], between two of the source's steps.
    pub fn observe_loads(&mut self, unloaded: &BTreeSet<TableId>) {
        self.operators.observe_loads(unloaded);
    }

    /// The source has ended, so every window closes.
    pub fn end_input(&mut self) {
        self.operators.end_input();
    }

    /// Takes in which tables have ended while others go on. It must be called after every step.
    pub fn end_sources(&mut self, has_ended: impl Fn(&TableId) -> bool) {
        self.operators.end_sources(has_ended);
    }

    /// The sources' tables that as-of joins look up.
    pub fn lookups(&self) -> Vec<Lookup> {
        self.operators.lookups()
    }

    /// Whether [`Self::work`] has anything to do.
    pub fn is_busy(&self) -> bool {
        self.operators.is_busy()
    }

    /// Does one bounded piece of the operators' work.
    pub fn work(&mut self) -> Result<()> {
        let Some(Worked { name, results, watermark }) = self.operators.work()? else { return Ok(()) };
        for results in results {
            self.count(&results.batch);
            self.feed_branches(&results.batch, Some(&results.times))?;
            self.deliver(&results.batch, Audience::All, results.failures)?;
        }
        let topology = &self.plan.topology;
        for node in topology.branches.iter().filter(|node| *topology.followed(&node.name) == name) {
            // A table with a watermark of its own goes by that.
            if self.plan.table_plans.get(&node.name).is_some_and(|table| table.time_column.is_none()) {
                self.operators.advance(&node.name, watermark);
            }
        }
        self.operators.end_loads();
        Ok(())
    }

    pub fn work_until_idle(&mut self) -> Result<()> {
        while self.is_busy() {
            self.work()?;
        }
        Ok(())
    }

    pub fn checkpoint(&mut self) -> Result<OperatorCheckpoint> {
        self.operators.checkpoint()
    }

    /// The latest checkpoint has been committed, so the files of earlier ones can go.
    pub fn confirm_checkpoint(&self) {
        self.operators.remove_unused_files();
    }

    pub fn operator_status(&self) -> OperatorStatus {
        self.operators.status()
    }

    /// Logs the late rows that have not been logged yet.
    pub fn report_late_rows(&mut self) {
        self.operators.report_late_rows();
    }
}

fn reset(schema: Arc<TableSchema>) -> Event {
    Event::Reset(Recopy::whole(schema, RecopyCause::Restart))
}

fn locate_in_source(pipeline: &Pipeline, table: &TableId, change: &Change) -> String {
    let source = pipeline.sources.of(table).properties;
    if change.op == Op::Read && source.can_copy() && !source.is_stateless() {
        "the snapshot".to_owned()
    } else {
        pipeline.source.locate(table, change)
    }
}
