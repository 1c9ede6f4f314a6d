//! Each sink on a task of its own, behind one queue that is bounded in bytes.

use std::collections::HashSet;
use std::sync::Arc;

use pipeline_api::{Error, Event, Marker, Prepared, Result, Sink, SinkTable, TableId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use uuid::Uuid;

use pipeline_plan::config::Pipeline;
use pipeline_flow::{Delivery};
use crate::monitor::{Meter, Monitor};
use pipeline_plan::plan::Plan;

const QUEUE_BYTES: usize = 24 << 20;

enum Order {
    /// The queue has room again when every sink has let go of the permit.
    Write(Event, Arc<(TableId, OwnedSemaphorePermit)>),
    Align,
    Start(Vec<SinkTable>, Uuid, oneshot::Sender<()>),
    Prepare(Marker, bool, oneshot::Sender<Prepared>),
}

/// A task that fails ends with its error, and those who wait for it go on waiting. The session watches the tasks.
pub struct Sinks {
    pipeline: Arc<Pipeline>,
    /// One for each of the pipeline's sinks.
    queues: Vec<mpsc::UnboundedSender<Order>>,
    room: Arc<Semaphore>,
    /// For each sink, the tables that it has been given events of since the last checkpoint.
    written: Vec<HashSet<TableId>>,
}

pub async fn answer<T>(reply: oneshot::Receiver<T>) -> T {
    match reply.await {
        Ok(answer) => answer,
        Err(_) => std::future::pending().await,
    }
}

impl Sinks {
    pub fn spawn(
        pipeline: Arc<Pipeline>,
        sinks: Vec<Box<dyn Sink>>,
        monitor: &Monitor,
        tasks: &mut JoinSet<Result<()>>,
    ) -> Self {
        let spawn = |(sink, block): (Box<dyn Sink>, &pipeline_plan::config::SinkBlock)| {
            let (queue, orders) = mpsc::unbounded_channel();
            let watch = sink.watch();
            let serving = serve(sink, orders, monitor.meter(&block.key));
            tasks.spawn(async move {
                tokio::select! {
                    served = serving => served,
                    error = watch => Err(error),
                }
            });
            queue
        };
        let queues = sinks.into_iter().zip(&pipeline.sinks).map(spawn).collect();
        let written = vec![HashSet::new(); pipeline.sinks.len()];
        Self { room: Arc::new(Semaphore::new(pipeline.budget.part(QUEUE_BYTES))), pipeline, queues, written }
    }

    /// Gives every sink its tables of `plan`. No commit may be under way.
    pub async fn start(&self, plan: &Plan, lineage: Uuid) {
        for (sink, queue) in self.pipeline.sinks.iter().zip(&self.queues) {
            let (tell, started) = oneshot::channel();
            let _ = queue.send(Order::Start(plan.sink_tables(sink), lineage, tell));
            answer(started).await;
        }
    }

    /// For each sink, how many tables it has been given events of since the last call.
    pub fn take_written(&mut self) -> Vec<usize> {
        self.written.iter_mut().map(|tables| std::mem::take(tables).len()).collect()
    }

    /// Puts a barrier behind everything written so far.
    pub fn prepare(&self, marker: &Marker, mark_idle: bool) -> Vec<oneshot::Receiver<Prepared>> {
        let prepare = |queue: &mpsc::UnboundedSender<Order>| {
            let (tell, prepared) = oneshot::channel();
            let _ = queue.send(Order::Prepare(marker.clone(), mark_idle, tell));
            prepared
        };
        self.queues.iter().map(prepare).collect()
    }

    /// Waits while the sinks are behind.
    pub async fn write(&mut self, Delivery { origin, events, bytes }: Delivery) -> Result<()> {
        let permit =
            self.room.clone().acquire_many_owned(bytes.min(self.pipeline.budget.part(QUEUE_BYTES)) as u32).await;
        let held = Arc::new((origin, permit.map_err(|closed| Error::fatal(closed.to_string()))?));
        for (sink, event) in events {
            self.written[sink].insert(event.schema().id.clone());
            let _ = self.queues[sink].send(Order::Write(event, held.clone()));
        }
        Ok(())
    }

    pub fn align(&self) {
        self.queues.iter().for_each(|queue| drop(queue.send(Order::Align)));
    }
}

async fn serve(mut sink: Box<dyn Sink>, mut orders: mpsc::UnboundedReceiver<Order>, meter: Arc<Meter>) -> Result<()> {
    while let Some(order) = orders.recv().await {
        let _working = meter.start();
        match order {
            Order::Write(event, held) => sink.write(&event, &held.0).await?,
            Order::Align => sink.align().await?,
            Order::Start(tables, lineage, tell) => drop(tell.send(sink.start(&tables, lineage).await?)),
            Order::Prepare(marker, mark_idle, tell) => drop(tell.send(sink.prepare(&marker, mark_idle).await?)),
        }
    }
    sink.finish().await;
    Ok(())
}
