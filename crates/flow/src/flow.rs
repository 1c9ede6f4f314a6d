//! The flow of one pipeline: events go in, and deliveries collect in its outbox.
//!
//! **Invariant.** Every row that goes in is in the outbox, in an operator's queue or state, or filtered out by a rule.
//! One that fails is a dead letter in the outbox, or the error that stops the run.
//!
//! **Crashes.** The flow stores nothing itself. Its owner commits a [`Flow::checkpoint`] together with all deliveries
//! that came before it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use arrow_array::cast::AsArray;
use pipeline_api::{
    Change, ChangeBatch, Changes, Code, Error, Event, Op, Partition, Recopy, RecopyCause, Result, TableId, TableSchema,
    UnreadableRecord, now_micros,
};
use pipeline_operators::failure::{DeadLetter, Failure, remove_failed_rows};
use pipeline_operators::time::{BatchTime, ChangeTime};
use pipeline_operators::transform::Transformed;
use pipeline_operators::watermark::Timeline;
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{Converted, Origin, Plan, Renewal, TablePlan};
use pipeline_state::StateConfig;

use crate::dead_letters::deliver_dead_letters;
use crate::deliver::{Audience, Delivery, SinkEvent, deliver_changes, deliver_notice};
use crate::operators::{OperatorCheckpoint, OperatorSetup, OperatorStatus, Operators};
use crate::stored::StoredOperators;

/// Says where a change stands in its source, as people read it.
pub type Locate = fn(&Pipeline, &TableId, &Change) -> String;

pub struct Flow {
    pipeline: Arc<Pipeline>,
    pub plan: Arc<Plan>,
    operators: Operators,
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
        let operators = Operators::open(&pipeline, &plan, setup)?;
        Ok(Self {
            pipeline,
            plan: plan.into(),
            operators,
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
        };
        Self::open(pipeline, plan, setup)
    }

    /// Goes on with the same file, planned for other tables or columns.
    pub fn replan(&mut self, plan: Plan) -> Result<()> {
        // A shard's plan leaves out an operator that has no input there, and does not say so.
        for (index, operator) in self.pipeline.operators.iter().enumerate() {
            if self.plan.topology.inputs(index).is_empty() != plan.topology.inputs(index).is_empty() {
                let message = format!("a table that {} reads has come or gone", operator.title());
                return Err(
                    Error::new(Code::SchemaChange, message).with_fix("make the file name a table that is there")
                );
            }
        }
        self.operators.replan(&plan)?;
        self.plan = plan.into();
        Ok(())
    }

    /// Tells the sinks of the operators that start afresh. Their results come again, all of them or some.
    pub fn announce(&mut self, renewal: &Renewal) -> Result<()> {
        for (id, stream) in &self.plan.topology.streams {
            let schema = || self.plan.table_plans[id].output.clone();
            let event = match stream.origin {
                Origin::Results { .. } | Origin::Late { .. } if renewal.tables.contains(id) => reset(schema()),
                Origin::Results { .. } if renewal.states.contains(id) || self.operators.is_rewound(id) => {
                    Event::TruncateSkipped(schema())
                }
                _ => continue,
            };
            let mut delivery = deliver_notice(&self.pipeline, &self.plan, &event)?;
            // The results come again as changes and not as reads, so a topic cannot compare them with what it has.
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
        self.operators.accept_notice(event)
    }

    /// Takes a record that the source could not read. Its bytes are shown only if the table's rule hides no column.
    pub fn reject(&mut self, record: UnreadableRecord) -> Result<()> {
        if self.plan.holds_back(&record.table) {
            return Ok(());
        }
        let id = record.table.clone();
        let visible = self.plan.table_plans.get(&id).and_then(|table| match &table.transform {
            Some(transform) => (!transform.hides_columns()).then_some(&*transform.input),
            None => Some(&*table.output),
        });
        let failure = Failure::unreadable(record, visible);
        self.handle_failures(&id, vec![failure])
    }

    fn accept_changes(&mut self, table: &TablePlan, input: &ChangeBatch) -> Result<()> {
        let audience = Audience::of(table, input);
        if audience != Audience::All && !self.pipeline.sinks.iter().any(|sink| audience.has(sink)) {
            return Ok(());
        }
        let captured = self.as_declared(table, input)?;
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
        // The operators have counted a backfill's rows already.
        if !input.is_backfill() {
            self.feed_operators(table, &input, &mut transformed)?;
        }
        self.deliver(&transformed.batch, audience, transformed.failures)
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
        if table.transform.as_ref().is_some_and(|transform| transform.hides_columns()) {
            failures.iter_mut().for_each(Failure::forget_row_and_key);
        }
        self.handle_failures(&converted.schema.id, failures)?;
        Ok(Cow::Owned(converted))
    }

    /// The watermark goes by every row of `input`, and the operators get those that the transform has left.
    fn feed_operators(&mut self, table: &TablePlan, input: &ChangeBatch, transformed: &mut Transformed) -> Result<()> {
        let Transformed { batch, origins, times, failures } = transformed;
        let Some(set) = self.operators.set_for(input) else { return Ok(()) };
        let (Some(times), Some(watermark)) = (times, set.watermarks.get_mut(&input.schema.id)) else {
            return set.enqueue(batch, &BatchTime::NONE, failures);
        };

        let horizon = watermark.horizon();
        let watermarks = watermark.observe_batch(input, times.as_primitive(), horizon);
        let origin = |index: usize| if table.transform.is_some() { origins[index] as usize } else { index };
        let changes: Vec<_> =
            (0..batch.len()).map(|index| ChangeTime { time: 0, watermark: watermarks[origin(index)] }).collect();
        let time =
            BatchTime { column: table.time_column, changes: &changes, watermark_after: watermark.value(), horizon };
        set.enqueue(batch, &time, failures)
    }

    fn keeps_rows(&self, event: &SinkEvent) -> bool {
        self.pipeline.sinks[event.sink].config.properties().keeps_rows()
    }

    fn count(&mut self, batch: &ChangeBatch) {
        *self.counts.entry(batch.schema.id.clone()).or_default() += batch.len() as u64;
    }

    fn deliver(&mut self, batch: &ChangeBatch, audience: Audience, mut failures: Vec<Failure>) -> Result<()> {
        self.outbox.push(deliver_changes(&self.pipeline, &self.plan, batch, audience, &mut failures)?);
        self.handle_failures(&batch.schema.id, failures)
    }

    /// Stops at the first failure, or sends them all to the dead-letter table.
    fn handle_failures(&mut self, table: &TableId, failures: Vec<Failure>) -> Result<()> {
        let Some(first) = failures.first() else { return Ok(()) };
        let first_position = self.position(table, first);
        let Some(dead_letter_table) = &self.pipeline.dead_letters else { return Err(first.error(&first_position)) };

        // The log tells of the first row, the tenth, the hundredth, and so on.
        let id = &dead_letter_table.id;
        let count = self.dead_letters + failures.len() as u64;
        if self.dead_letters.checked_ilog10() != count.checked_ilog10() {
            tracing::warn!("{}. Rows sent to {id} in this run: {count}", first.message(&first_position));
        }

        let letters =
            failures.into_iter().map(|failure| DeadLetter { position: self.position(table, &failure), failure });
        let delivery = deliver_dead_letters(&self.pipeline, &self.plan, id, letters.collect())?;
        self.outbox.push(delivery);
        self.dead_letters = count;
        Ok(())
    }

    fn position(&self, table: &TableId, failure: &Failure) -> String {
        match self.plan.topology.streams.get(table).map(|stream| stream.origin) {
            Some(Origin::Results { operator } | Origin::Late { operator, .. }) => {
                self.pipeline.operators[operator].title()
            }
            _ => (self.locate)(&self.pipeline, table, &failure.change),
        }
    }
}

/// These drive the operators.
impl Flow {
    pub fn has_operators(&self) -> bool {
        !self.operators.is_empty()
    }

    /// Whether an operator holds rows of this table that lack a column which it now stores.
    pub fn lacks_column_of(&self, table: &TableId) -> bool {
        self.operators.lacks_column_of(table)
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

    /// The source has ended, so every window closes.
    pub fn end_input(&mut self) {
        self.operators.end_input();
    }

    /// Whether [`Self::work`] has anything to do.
    pub fn is_busy(&self) -> bool {
        self.operators.is_busy()
    }

    /// Does one bounded piece of the operators' work.
    pub fn work(&mut self) -> Result<()> {
        for results in self.operators.work()? {
            self.count(&results.batch);
            self.deliver(&results.batch, Audience::All, results.failures)?;
        }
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
    let source = pipeline.source.properties();
    if change.op == Op::Read && source.can_copy() && !source.is_stateless() {
        "the snapshot".to_owned()
    } else {
        pipeline.source.locate(table, change)
    }
}
