//! Takes a source's events through a plan, to what each sink is given. `run`, its dry run and `test` all use it.

mod deliver;
mod operators;
mod stages;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use pipeline_api::{Change, ChangeBatch, Error, Event, Op, Result, TableId, UnreadableRecord};

use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{TablePlan, Origin, Plan, Renewal};
use pipeline_state::StateConfig;
use pipeline_operators::window::{Stamp, Timing};
pub use deliver::{Delivery, SinkEvent};
use deliver::{deliver_changes, deliver_notice};
use pipeline_operators::failure::{self, Failure};
pub use operators::{OperatorCheckpoint, OperatorSetup, OperatorStatus, Operators, StoredOperators};
pub use pipeline_operators::watermark::Timeline;

/// Says where a change of the source stands.
pub type Locate = fn(&Pipeline, &TableId, &Change) -> String;

pub struct Flow {
    pipeline: Arc<Pipeline>,
    pub plan: Arc<Plan>,
    pub operators: Operators,
    /// For the owner to take, in order.
    pub outbox: Vec<Delivery>,
    pub locate: Locate,
    pub dead_letters: u64,
    /// The changes that each table has had, for the owner to take.
    pub counts: HashMap<TableId, u64>,
}

fn locate_in_source(pipeline: &Pipeline, table: &TableId, change: &Change) -> String {
    let is_copied = change.op == Op::Read && pipeline.source.properties().can_copy() && !pipeline.source.properties().is_stateless();
    if is_copied { "the snapshot".to_owned() } else { pipeline.source.locate(table, change) }
}

impl Flow {
    pub fn new(pipeline: Arc<Pipeline>, plan: Plan, operators: Operators) -> Self {
        Self {
            pipeline,
            plan: plan.into(),
            operators,
            outbox: Vec::new(),
            locate: locate_in_source,
            dead_letters: 0,
            counts: HashMap::new(),
        }
    }

    /// For a flow that takes no checkpoint.
    pub fn transient(pipeline: Arc<Pipeline>, plan: Plan, timeline: Timeline) -> Result<Self> {
        let unused = std::env::temp_dir().join(format!("pipeline-{}", uuid::Uuid::new_v4()));
        let setup = OperatorSetup {
            state: StateConfig::within(&unused, pipeline.budget),
            partitions: None,
            timeline,
            saved: &StoredOperators::default(),
            renewal: &Renewal::default(),
        };
        let operators = Operators::open(&pipeline, &plan, setup)?;
        Ok(Self::new(pipeline, plan, operators))
    }

    pub fn has_operators(&self) -> bool {
        !self.operators.is_empty()
    }

    pub fn is_busy(&self) -> bool {
        self.operators.is_busy()
    }

    pub fn end_input(&mut self) {
        self.operators.finish();
    }

    pub fn observe_source(
        &mut self,
        partitions: &[pipeline_api::Partition],
        is_in_snapshot: impl Fn(&TableId) -> bool,
        now: std::time::Instant,
    ) -> Vec<u32> {
        self.operators.look(partitions, is_in_snapshot, now)
    }

    pub fn checkpoint(&mut self) -> Result<OperatorCheckpoint> {
        self.operators.checkpoint().map(|(stored, unsynced_logs)| OperatorCheckpoint { stored, unsynced_logs })
    }

    pub fn confirm_checkpoint(&self) {
        self.operators.confirm();
    }

    pub fn operator_status(&self) -> OperatorStatus {
        let (watermarks, late_rows) = self.operators.figures();
        OperatorStatus { watermarks, late_rows }
    }

    pub fn report_late_rows(&mut self) {
        self.operators.report_late_rows();
    }

    pub fn replan(&mut self, plan: Plan) -> Result<()> {
        // A shard's plan leaves out an operator that has no input there, and does not say so.
        let runs = |plan: &Plan, index| !plan.topology.inputs(index).is_empty();
        let mut operators = self.pipeline.operators.iter().enumerate();
        if let Some((_, operator)) = operators.find(|&(index, _)| runs(&self.plan, index) != runs(&plan, index)) {
            return Err(Error::fatal(format!(
                "a table that {} reads has come or gone\n  fix: make the file name a table that is there",
                operator.title()
            )));
        }
        self.operators.replan(&plan)?;
        self.plan = plan.into();
        Ok(())
    }

    /// Tells the sinks of the operators that start afresh. Their results come again, all of them or some.
    pub fn announce(&mut self, renewal: &Renewal) -> Result<()> {
        for (id, stream) in &self.plan.topology.streams {
            let event = match stream.origin {
                Origin::Results { .. } | Origin::Late { .. } if renewal.tables.contains(id) => Event::Reset,
                Origin::Results { .. } if renewal.states.contains(id) || self.operators.is_rewound(id) => {
                    Event::TruncateSkipped
                }
                _ => continue,
            };
            self.outbox.push(deliver_notice(&self.pipeline, &self.plan, &event(self.plan.table_plans[id].output.clone()))?);
        }
        Ok(())
    }

    /// Empties every table in the sinks that keep rows, for a source that starts over.
    pub fn start_over(&mut self) -> Result<()> {
        for lane in self.plan.table_plans.values() {
            let mut delivery = deliver_notice(&self.pipeline, &self.plan, &Event::Reset(lane.output.clone()))?;
            delivery.events.retain(|SinkEvent { sink, .. }| self.pipeline.sinks[*sink].config.properties().keeps_rows());
            self.outbox.push(delivery);
        }
        Ok(())
    }

    pub fn accept(&mut self, event: &Event) -> Result<()> {
        let plan = self.plan.clone();
        let Some(lane) = plan.table_plans.get(&event.schema().id) else { return Ok(()) };
        // The end of a copy would remove the rows that were deleted softly.
        let is_soft =
            lane.transform.as_ref().is_some_and(|transform| transform.is_soft_delete) && !lane.output.key.is_empty();
        match event {
            Event::Changes(batch) => return self.accept_changes(lane, batch),
            Event::RecopyStarted(_) | Event::BackfillStarted(_) | Event::RecopyEnded(_) if is_soft => {}
            // Its copy under the new name would double its rows, wherever both names lead to one table.
            Event::Renamed { schema, to } => {
                let shared = plan.shared_targets(&self.pipeline, &schema.id, to);
                let mut delivery = deliver_notice(&self.pipeline, &plan, event)?;
                delivery.events.retain(|SinkEvent { sink, event: reset }| {
                    self.pipeline.sinks[*sink].config.properties().keeps_rows() && shared.contains(&reset.schema().id)
                });
                self.outbox.push(delivery);
            }
            _ => self.outbox.push(deliver_notice(&self.pipeline, &plan, event)?),
        }
        self.operators.notice(event)
    }

    fn accept_changes(&mut self, lane: &TablePlan, input: &ChangeBatch) -> Result<()> {
        self.count(input);
        let input = &match &lane.transform {
            Some(transform) => transform.without_unknown_inputs(input)?,
            None => Cow::Borrowed(input),
        };
        let column = lane.time_column.filter(|_| !input.is_backfill());
        let (batch, origins, times, mut failures) = match &lane.transform {
            Some(transform) => transform
                .apply(input, column)
                .map(|applied| (applied.batch, Some(applied.origins), applied.watched, applied.failures))?,
            None => {
                (ChangeBatch::clone(input), None, column.map(|column| input.rows.column(column).clone()), Vec::new())
            }
        };
        let Some(stages) = self.operators.of(input).filter(|_| !input.is_backfill()) else {
            return self.deliver(&batch, failures);
        };
        let mut timing = Timing::NONE;
        let mut stamps = Vec::new();
        if let Some((times, watermark)) = times.zip(stages.watermarks.get_mut(&input.schema.id)) {
            let horizon = watermark.horizon();
            let before = watermark.observe(input, times.as_primitive(), horizon);
            let stamp = |index: usize| Stamp {
                time: 0,
                watermark: before[origins.as_ref().map_or(index, |origins| origins[index] as usize)],
            };
            stamps.extend((0..batch.len()).map(stamp));
            timing = Timing { column, stamps: &[], after: watermark.value, horizon };
        }
        stages.enqueue(&batch, &Timing { stamps: &stamps, ..timing }, &mut failures)?;
        self.deliver(&batch, failures)
    }

    pub fn reject(&mut self, record: UnreadableRecord) -> Result<()> {
        if self.plan.holds_back(&record.table) {
            return Ok(());
        }
        let table = record.table.clone();
        let lane = self.plan.table_plans.get(&record.table);
        let shown = lane.and_then(|lane| match &lane.transform {
            Some(transform) => (!transform.hides_columns()).then_some(&*transform.input),
            None => Some(&*lane.output),
        });
        let failure = Failure::unreadable(record, shown);
        self.fail(&table, vec![failure])
    }

    /// Does one piece of what the operators have to do.
    pub fn work(&mut self) -> Result<()> {
        self.operators.work()?.into_iter().try_for_each(|produced| {
            self.count(&produced.batch);
            self.deliver(&produced.batch, produced.failures)
        })
    }

    fn count(&mut self, batch: &ChangeBatch) {
        *self.counts.entry(batch.schema.id.clone()).or_default() += batch.len() as u64;
    }

    pub fn work_until_idle(&mut self) -> Result<()> {
        while self.operators.is_busy() {
            self.work()?;
        }
        Ok(())
    }

    fn deliver(&mut self, batch: &ChangeBatch, mut failures: Vec<Failure>) -> Result<()> {
        self.outbox.push(deliver_changes(&self.pipeline, &self.plan, batch, &mut failures)?);
        self.fail(&batch.schema.id, failures)
    }

    /// Stops at the first, or sends them to the dead-letter table.
    fn fail(&mut self, table: &TableId, failures: Vec<Failure>) -> Result<()> {
        let pipeline = &self.pipeline;
        let position = |failure: &Failure| match self.plan.topology.streams.get(table).map(|stream| stream.origin) {
            Some(Origin::Results { operator: index } | Origin::Late { operator: index, .. }) => pipeline.operators[index].title(),
            _ => (self.locate)(pipeline, table, &failure.change),
        };
        let Some(first) = failures.first() else { return Ok(()) };
        let Some(pipeline_plan::config::DeadLetterTable { id, .. }) = &pipeline.dead_letters else { return Err(first.error(&position(first))) };
        let before = self.dead_letters;
        let count = self.dead_letters + failures.len() as u64;
        if before.checked_ilog10() != count.checked_ilog10() {
            tracing::warn!("{}. Rows sent to {id} in this run: {count}", first.message(&position(first)));
        }
        let mut letters: Vec<_> = failures
            .into_iter()
            .map(|failure| (position(&failure), failure))
            .map(|(position, failure)| (failure, position))
            .collect();
        for is_last_try in [false, true] {
            let batch = failure::dead_letters(&self.plan.table_plans[id].output, &letters)?;
            let mut refused = Vec::new();
            let delivery = deliver_changes(pipeline, &self.plan, &batch, &mut refused)?;
            if refused.is_empty() {
                self.outbox.push(delivery);
                break;
            }
            for row in refused.iter().map(|refused| refused.change.key_row()) {
                if is_last_try {
                    return Err(Error::fatal(format!(
                        "{}; and {id} cannot take it either",
                        letters[row].0.message(&letters[row].1)
                    )));
                }
                letters[row].0.forget_row();
            }
        }
        self.dead_letters = count;
        Ok(())
    }
}
