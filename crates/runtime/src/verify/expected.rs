//! Makes the rows that the sinks should have, by passing a read of the source through the transforms and the steps.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use pipeline_api::{Change, ChangeBatch, Event, Op, Result, RowEffect, SinkRow, TableId};
use pipeline_flow::{Flow, SinkEvent, Timeline};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::Plan;

use super::comparison::Comparison;
use super::ledger::{Ledger, Side};

/// The source's side of one round.
pub struct ExpectedRows<'a> {
    pipeline: &'a Pipeline,
    flow: Flow,
    /// The index of each comparison that is open, by its sink and its table.
    open: HashMap<(usize, TableId), usize>,
    comparisons: &'a mut [Comparison],
    ledger: &'a mut Ledger,
    /// The source's tables that must be read.
    pub tables: Vec<TableId>,
}

impl<'a> ExpectedRows<'a> {
    pub fn start(
        pipeline: &'a Arc<Pipeline>,
        mut plan: Plan,
        comparisons: &'a mut [Comparison],
        ledger: &'a mut Ledger,
    ) -> Result<Self> {
        let mut open = HashMap::new();
        let mut needed = BTreeSet::new();
        for (index, comparison) in comparisons.iter_mut().enumerate().filter(|(_, comparison)| comparison.is_open()) {
            comparison.verdict.rows = 0;
            needed.extend(comparison.ancestors.iter().cloned());
            open.insert((comparison.sink, comparison.table.schema.id.clone()), index);
        }
        plan.topology.operators.retain(|node| needed.contains(&pipeline.operators[node.index].name));
        let tables = needed.into_iter().filter(|id| plan.topology.streams[id].origin.is_source()).collect();

        let mut flow = Flow::transient(pipeline.clone(), plan, Timeline::of(pipeline.source.properties()))?;
        // As in a snapshot, the rows come in no order of time.
        flow.observe_source(&[], |_| true, Instant::now());
        Ok(Self { pipeline, flow, open, comparisons, ledger, tables })
    }

    pub fn add(&mut self, batch: ChangeBatch) -> Result<()> {
        self.flow.accept(&Event::Changes(batch))?;
        self.work()
    }

    pub fn finish(mut self) -> Result<()> {
        self.flow.end_input();
        self.work()
    }

    fn work(&mut self) -> Result<()> {
        self.enter_outbox()?;
        while self.flow.is_busy() {
            self.flow.work()?;
            self.enter_outbox()?;
        }
        Ok(())
    }

    /// A step revises its results as more rows come, so an old row is taken out again.
    fn enter_outbox(&mut self) -> Result<()> {
        for SinkEvent { sink, event } in std::mem::take(&mut self.flow.outbox).into_iter().flat_map(|each| each.events)
        {
            let Event::Changes(batch) = event else { continue };
            let Some(&index) = self.open.get(&(sink, batch.schema.id.clone())) else { continue };
            if batch.iter().all(|change| change.old.is_none()) {
                self.enter(index, &batch, RowEffect::Add)?;
                continue;
            }
            self.enter(index, &as_inserts(&batch, |change| change.new)?, RowEffect::Add)?;
            self.enter(index, &as_inserts(&batch, |change| change.old)?, RowEffect::Subtract)?;
        }
        Ok(())
    }

    fn enter(&mut self, index: usize, rows: &ChangeBatch, effect: RowEffect) -> Result<()> {
        let Comparison { sink, columns, verdict, .. } = &mut self.comparisons[index];
        let sign = if effect == RowEffect::Add { 1 } else { -1 };
        verdict.rows = verdict.rows.saturating_add_signed(sign * rows.len() as i64);
        let Some(sink) = self.pipeline.sinks[*sink].config.as_verifiable() else { return Ok(()) };
        sink.render(rows, &mut |row| self.ledger.enter(index, columns, Side::Source, &SinkRow { effect, ..row }))
    }
}

fn as_inserts(batch: &ChangeBatch, row_of: fn(&Change) -> Option<u32>) -> Result<ChangeBatch> {
    let insert = |change: Change| Some(Change { op: Op::Insert, old: None, new: Some(row_of(&change)?), ..change });
    ChangeBatch::gather(&batch.schema, &batch.rows, Vec::from_iter(batch.iter().filter_map(insert)).into_iter())
}
