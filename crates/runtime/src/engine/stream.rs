//! The source, the flow and the sinks of one session, moved on a step at a time.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{
    Backlog, Code, Error, Event, Output, RejectedRow, Result, Source, SourceCondition, Step, TableId, TableSchema,
    UnreadableRecord,
};
use pipeline_flow::Flow;
use pipeline_plan::plan::Plan;
use tokio::time::Instant;
use uuid::Uuid;

use super::checkpoints::Checkpoints;
use super::copies;
use super::sinks::SinkQueues;
use super::spooled_event::Spooled;
use super::spools::{Replay, Spools};
use crate::monitor::{Meter, Monitor};

pub struct Stream {
    pub source: Box<dyn Source>,
    pub outlet: Outlet,
    pub checkpoints: Checkpoints,
    pub lineage: Uuid,
    /// The tables as the source's catalog last had them, which may be ahead of its log.
    pub catalog: Vec<Arc<TableSchema>>,
    /// The tables that other shards have.
    pub elsewhere: BTreeSet<TableId>,
    /// The stream ends once it has caught up.
    pub is_batch: bool,
    pub last_step: Step,
    /// The source has taken a step, so `last_step` tells its offset.
    pub has_stepped: bool,
    /// The source waits, since a follower's queue is full.
    pub is_held: bool,
    /// The offset that the monitor last heard of.
    pub shown_offset: u64,
    /// The tables of which the monitor last heard that a sink has a backlog.
    pub shown_backlogs: Vec<TableId>,
}

/// Takes the source's events through the flow, and on to the sinks.
pub struct Outlet {
    pub flow: Flow,
    pub sinks: SinkQueues,
    pub spools: Spools,
    /// This count rises with everything that a checkpoint should soon cover.
    pub events: u64,
    transform_meter: Arc<Meter>,
    operator_meter: Arc<Meter>,
}

impl Outlet {
    pub fn new(flow: Flow, sinks: SinkQueues, spools: Spools, monitor: &Monitor) -> Self {
        let transform_meter = monitor.meter("transform");
        let operator_meter = monitor.meter("window");
        Self { flow, sinks, spools, events: 0, transform_meter, operator_meter }
    }

    pub async fn send_rejected_rows(&mut self, rows: &[RejectedRow]) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        self.flow.accept_rejected(rows)?;
        self.send().await
    }

    /// Hands what the flow has produced to the sinks.
    async fn send(&mut self) -> Result<()> {
        for delivery in std::mem::take(&mut self.flow.outbox) {
            if !delivery.events.is_empty() {
                self.sinks.write(delivery).await?;
                self.events += 1;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Output for Outlet {
    async fn emit(&mut self, event: Event) -> Result<()> {
        self.events += 1;
        if self.spools.takes(&event.schema().id) {
            return self.spools.append(&event.schema().id.clone(), Spooled::Event(event));
        }
        let working = self.transform_meter.start();
        self.flow.accept(&event)?;
        drop(working);
        self.send().await
    }

    async fn reject(&mut self, record: UnreadableRecord) -> Result<()> {
        if self.spools.takes(&record.table) {
            self.events += 1;
            return self.spools.append(&record.table.clone(), Spooled::Unreadable(record));
        }
        self.flow.reject(record)?;
        self.send().await
    }
}

impl Stream {
    pub fn plan(&self) -> &Plan {
        &self.outlet.flow.plan
    }

    pub fn flow(&mut self) -> &mut Flow {
        &mut self.outlet.flow
    }

    /// Gives the sinks their tables, and then what the flow has kept for them. No commit may be under way.
    pub async fn start_sinks(&mut self) -> Result<()> {
        let plan = &self.outlet.flow.plan;
        let refused_renames = self.outlet.sinks.start(plan, self.lineage).await;
        copies::follow_renames(&mut *self.source, plan, &refused_renames);
        self.outlet.send().await
    }

    /// Tells the watermarks how the source stands, and pauses the partitions that are too far ahead.
    pub fn update_watermarks(&mut self) {
        let flow = &mut self.outlet.flow;
        if !flow.has_operators() {
            return;
        }
        let copies = self.source.copies();
        let condition = |id: &TableId| self.source.condition(id);
        let stands_still =
            |id: &TableId| copies.iter().any(|copy| copy.table == *id) || condition(id) == SourceCondition::Behind;
        flow.end_sources(|id| condition(id) == SourceCondition::Ended);
        let paused = flow.observe_source(self.source.partitions(), stands_still, Instant::now().into_std());
        self.source.pause(&paused);
    }

    /// Lets the sinks work on their backlogs, and holds the snapshots that would add to a full one. Returns the backlogs.
    pub fn tend_backlogs(&mut self) -> Vec<Backlog> {
        let backlogs = self.outlet.sinks.backlogs();
        if let Some(snapshots) = self.source.as_resnapshot() {
            snapshots.hold(backlogs.iter().filter(|backlog| backlog.is_full).map(|full| full.origin.clone()).collect());
        }
        if !backlogs.is_empty() {
            self.outlet.sinks.work();
            self.outlet.events += 1;
        }
        backlogs
    }

    /// Whether a sink has rejected rows whose dead letters a further checkpoint must hold.
    pub fn owes_dead_letters(&self) -> bool {
        self.checkpoints.ledger.has_rejected_rows() || self.outlet.sinks.followers.have_rejected_rows()
    }

    /// Holds the source while a follower's queue has `most_bytes`. A transaction is still read to its end, since the
    /// follower would not commit a part of it.
    pub fn watch_queues(&mut self, most_bytes: u64) {
        let full = self.outlet.sinks.followers.with_queue_of(most_bytes);
        if let Some(key) = full.filter(|_| !self.is_held) {
            tracing::warn!("the {key} sink's queue has reached `pipeline.queue.max-size`, so every sink waits for it");
        }
        self.is_held = full.is_some();
    }

    /// Takes a step of the source, and lets the operators work it off. While they have more to do than fits before
    /// `deadline`, the source waits, and counts as inside a transaction.
    pub async fn step(&mut self, deadline: Instant) -> Result<Step> {
        let events_before = self.outlet.events;
        if self.flow().is_busy() || self.last_step.replan {
            // The source waits for the operators, or for the replan.
        } else if self.is_held && !self.last_step.inside_transaction {
            // Such a step tells nothing of how far the log has been read.
            self.last_step = Step { caught_up: false, copying: false, lag: Duration::ZERO, ..self.last_step };
            tokio::time::sleep_until(deadline).await;
        } else if let Some(id) = self.outlet.spools.replayed().cloned() {
            self.step_spool(&id).await?;
        } else if self.last_step.finished {
            tokio::time::sleep_until(deadline).await;
        } else {
            self.step_source(deadline).await?;
        }

        while self.flow().is_busy() {
            let working = self.outlet.operator_meter.start();
            self.outlet.flow.work()?;
            drop(working);
            self.outlet.send().await?;
            if Instant::now() >= deadline && self.flow().is_busy() {
                tokio::task::yield_now().await;
                let step = self.last_step;
                return Ok(Step { inside_transaction: true, replan: false, caught_up: false, finished: false, ..step });
            }
        }

        if self.outlet.events > events_before && self.plan().merges() {
            self.outlet.sinks.align();
        }
        let step = self.last_step;
        self.last_step.replan = false;
        Ok(step)
    }

    async fn step_spool(&mut self, id: &TableId) -> Result<()> {
        if self.plan().holds_back(id)
            && let Some(held_back) = self.plan().held_back().into_iter().find(|held_back| held_back.table == *id)
        {
            // The flow would drop its events.
            return Err(Error::new(Code::UnsupportedTable, held_back.reason).with_fix(held_back.fix).of_table(id));
        }
        self.last_step = Step { offset: self.last_step.offset, ..Step::default() };
        match self.outlet.spools.replay(id)? {
            Replay::Replan => self.last_step.replan = true,
            Replay::Item(Spooled::Unreadable(record)) => self.outlet.reject(record).await?,
            Replay::Item(Spooled::Event(event)) => {
                self.last_step.replan = matches!(event, Event::Dropped(_) | Event::Renamed { .. });
                self.outlet.emit(event).await?;
            }
        }
        Ok(())
    }

    async fn step_source(&mut self, deadline: Instant) -> Result<()> {
        let mut step = self.source.step(&mut self.outlet, deadline.into_std()).await.map_err(Error::of_source)?;
        step.finished |= self.is_batch && step.caught_up && !step.replan;
        self.last_step = step;
        self.has_stepped = true;
        self.update_watermarks();
        if self.outlet.flow.awaits_loads() && !step.inside_transaction {
            self.outlet.flow.observe_loads(&self.source.unloaded_tables());
            self.outlet.events += u64::from(self.outlet.flow.is_busy());
        }
        if step.finished {
            self.flow().end_input();
        }
        Ok(())
    }
}
