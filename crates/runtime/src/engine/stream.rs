//! The source, the flow and the sinks of one session, moved on a step at a time.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use pipeline_api::{Event, Output, Result, Source, Step, TableId, TableSchema, UnreadableRecord};
use uuid::Uuid;

use super::sinks::Sinks;
use pipeline_flow::{Flow};
use crate::monitor::{Meter, Monitor};

pub struct Stream {
    pub source: Box<dyn Source>,
    pub outlet: Outlet,
    pub lineage: Uuid,
    /// See [`pipeline_plan::plan::PlanInputs::catalog`].
    pub catalog: Vec<Arc<TableSchema>>,
    /// See [`crate::checkpoint::Checkpoint::elsewhere`].
    pub elsewhere: BTreeSet<TableId>,
    pub is_batch: bool,
    /// The source's last step.
    pub last: Step,
    /// The offset that the monitor last heard of.
    pub shown_offset: u64,
}

pub struct Outlet {
    pub flow: Flow,
    pub sinks: Sinks,
    /// Rises with everything that a checkpoint should soon cover.
    pub events: u64,
    transforms: Arc<Meter>,
    operators: Arc<Meter>,
}

impl Outlet {
    pub fn new(flow: Flow, sinks: Sinks, monitor: &Monitor) -> Self {
        Self { flow, sinks, events: 0, transforms: monitor.meter("transform"), operators: monitor.meter("window") }
    }

    pub async fn send(&mut self) -> Result<()> {
        for delivery in std::mem::take(&mut self.flow.outbox).into_iter().filter(|delivery| !delivery.events.is_empty())
        {
            self.sinks.write(delivery).await?;
            self.events += 1;
        }
        Ok(())
    }
}

#[async_trait]
impl Output for Outlet {
    async fn emit(&mut self, event: Event) -> Result<()> {
        let working = self.transforms.start();
        self.flow.accept(&event)?;
        drop(working);
        self.events += 1;
        self.send().await
    }

    async fn reject(&mut self, record: UnreadableRecord) -> Result<()> {
        self.flow.reject(record)?;
        self.send().await
    }
}

impl Stream {
    /// Tells the watermarks how the source stands.
    pub fn look(&mut self) {
        let operators = &mut self.outlet.flow.operators;
        if !operators.is_empty() {
            let copies = self.source.copies();
            let paused = operators.look(
                self.source.partitions(),
                |id| copies.iter().any(|copy| copy.table == *id),
                Instant::now(),
            );
            self.source.pause(&paused);
        }
    }

    /// A step of the source, and what windows and joins make of it. While they have more to do than fits before
    /// `deadline`, the source waits, and counts as inside a transaction.
    pub async fn step(&mut self, deadline: Instant) -> Result<Step> {
        let events = self.outlet.events;
        if !self.outlet.flow.operators.is_busy() && !self.last.replan && !self.last.finished {
            self.last = self.source.step(&mut self.outlet, deadline).await?;
            self.last.finished |= self.is_batch && self.last.caught_up && !self.last.replan;
            self.look();
            if self.last.finished {
                self.outlet.flow.operators.finish();
            }
        }
        while self.outlet.flow.operators.is_busy() {
            let working = self.outlet.operators.start();
            self.outlet.flow.work()?;
            drop(working);
            self.outlet.send().await?;
            if Instant::now() >= deadline && self.outlet.flow.operators.is_busy() {
                tokio::task::yield_now().await;
                return Ok(Step {
                    inside_transaction: true,
                    replan: false,
                    caught_up: false,
                    finished: false,
                    ..self.last
                });
            }
        }
        if self.outlet.events > events && self.outlet.flow.plan.merges() {
            self.outlet.sinks.align();
        }
        let step = self.last;
        self.last.replan = false;
        Ok(step)
    }
}
