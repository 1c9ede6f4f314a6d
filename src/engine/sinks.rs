//! Each sink on a task of its own, behind one queue that is bounded in bytes.

use std::sync::Arc;

use async_trait::async_trait;
use pipeline_api::{Error, Event, Marker, Output, Prepared, Result, Sink, SinkTable};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use uuid::Uuid;

use crate::config::Pipeline;
use crate::plan::{Plan, Renewed};

const QUEUE_BYTES: usize = 24 << 20;

enum Order {
    /// The queue has room again when every sink has let go of the permit.
    Write(Event, Arc<OwnedSemaphorePermit>),
    Start(Vec<SinkTable>, Uuid, oneshot::Sender<()>),
    Prepare(Marker, bool, oneshot::Sender<Prepared>),
}

/// A task that fails ends with its error, and those who wait for it go on waiting. The session watches the tasks.
pub struct Sinks {
    pipeline: Arc<Pipeline>,
    pub plan: Plan,
    /// One for each of the pipeline's sinks.
    queues: Vec<mpsc::UnboundedSender<Order>>,
    room: Arc<Semaphore>,
    pub events: u64,
    pub changes: u64,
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
        plan: Plan,
        sinks: Vec<Box<dyn Sink>>,
        tasks: &mut JoinSet<Result<()>>,
    ) -> Self {
        let spawn = |sink| {
            let (queue, orders) = mpsc::unbounded_channel();
            tasks.spawn(serve(sink, orders));
            queue
        };
        let queues = sinks.into_iter().map(spawn).collect();
        Self { pipeline, plan, queues, room: Arc::new(Semaphore::new(QUEUE_BYTES)), events: 0, changes: 0 }
    }

    /// Gives every sink its tables of `plan`. No commit may be under way.
    pub async fn start(&mut self, plan: Plan, renewed: &Renewed, lineage: Uuid) {
        for (sink, queue) in self.pipeline.sinks.iter().zip(&self.queues) {
            let (tell, started) = oneshot::channel();
            let _ = queue.send(Order::Start(plan.sink_tables(sink, renewed), lineage, tell));
            answer(started).await;
        }
        self.plan = plan;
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
}

#[async_trait]
impl Output for Sinks {
    async fn emit(&mut self, event: Event) -> Result<()> {
        let (bytes, changes) = if let Event::Changes(batch) = &event { (batch.size(), batch.len()) } else { (0, 0) };
        let permit = self.room.clone().acquire_many_owned(bytes.min(QUEUE_BYTES) as u32).await;
        let permit = Arc::new(permit.map_err(|closed| Error::fatal(closed.to_string()))?);
        for (sink, queue) in self.pipeline.sinks.iter().zip(&self.queues) {
            if let Some(event) = self.plan.route(sink, &event)? {
                let _ = queue.send(Order::Write(event, permit.clone()));
            }
        }
        self.events += 1;
        self.changes += changes as u64;
        Ok(())
    }
}

async fn serve(mut sink: Box<dyn Sink>, mut orders: mpsc::UnboundedReceiver<Order>) -> Result<()> {
    while let Some(order) = orders.recv().await {
        match order {
            Order::Write(event, _permit) => sink.write(&event).await?,
            Order::Start(tables, lineage, tell) => drop(tell.send(sink.start(&tables, lineage).await?)),
            Order::Prepare(marker, mark_idle, tell) => drop(tell.send(sink.prepare(&marker, mark_idle).await?)),
        }
    }
    Ok(())
}
