//! Runs each sink on a task of its own, behind queues that share one bound in bytes.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use pipeline_api::{Backlog, Code, Error, Event, Marker, Prepared, Result, Sink, SinkTable, TableId, lock};
use pipeline_flow::{Delivery, SinkEvent};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::Plan;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use uuid::Uuid;

use crate::monitor::{Meter, Monitor};

const QUEUE_BYTES: usize = 24 << 20;

/// A call of one of [`Sink`]'s methods.
enum Call {
    Start { tables: Vec<SinkTable>, lineage: Uuid, reply: oneshot::Sender<Vec<TableId>> },
    Write { event: Event, queued: Arc<Queued> },
    Align,
    Work,
    Prepare { marker: Marker, mark_idle: bool, reply: oneshot::Sender<Prepared> },
}

/// What the events of one delivery share.
struct Queued {
    origin: TableId,
    /// The queues have room again when every sink has let go of this.
    _permit: OwnedSemaphorePermit,
}

#[derive(Default)]
struct Progress {
    backlogs: Vec<Backlog>,
    /// A [`Call::Work`] is in the queue.
    is_working: bool,
}

/// The engine's end of the sinks' queues.
///
/// A task that fails ends with its error, and whoever waits for its reply goes on waiting. The session watches the tasks,
/// and so reports the error itself rather than a closed queue.
pub struct SinkQueues {
    pipeline: Arc<Pipeline>,
    /// One queue for each of the pipeline's sinks.
    queues: Vec<mpsc::UnboundedSender<Call>>,
    /// For each sink, what it last said of its backlogs.
    progress: Vec<Arc<Mutex<Progress>>>,
    capacity: usize,
    free_bytes: Arc<Semaphore>,
    /// For each sink, the tables that it has been given events of since the last checkpoint.
    written: Vec<HashSet<TableId>>,
}

/// Waits for a sink's reply, and for ever if its task has failed.
pub async fn reply_of<T>(reply: oneshot::Receiver<T>) -> T {
    match reply.await {
        Ok(value) => value,
        Err(_) => std::future::pending().await,
    }
}

impl SinkQueues {
    pub fn spawn(
        pipeline: Arc<Pipeline>,
        sinks: Vec<Box<dyn Sink>>,
        monitor: &Monitor,
        tasks: &mut JoinSet<Result<()>>,
    ) -> Self {
        let mut queues = Vec::new();
        let mut progress = Vec::new();
        for (sink, block) in sinks.into_iter().zip(&pipeline.sinks) {
            let (queue, calls) = mpsc::unbounded_channel();
            let key = block.key.clone();
            let failure = sink.watch();
            let own_progress = Arc::new(Mutex::default());
            let serving = serve(sink, calls, own_progress.clone(), monitor.meter(&key));
            progress.push(own_progress);
            tasks.spawn(async move {
                let outcome = tokio::select! {
                    biased;
                    error = failure => Err(error),
                    served = serving => served,
                };
                outcome.map_err(|error| error.of_sink(&key))
            });
            queues.push(queue);
        }

        let capacity = pipeline.budget.part(QUEUE_BYTES);
        let written = vec![HashSet::new(); queues.len()];
        Self { pipeline, queues, progress, capacity, free_bytes: Arc::new(Semaphore::new(capacity)), written }
    }

    /// Gives every sink its tables of `plan`. No commit may be under way. Returns the tables that a sink was to rename,
    /// and has not.
    pub async fn start(&self, plan: &Plan, lineage: Uuid) -> HashSet<TableId> {
        let mut refused_renames = HashSet::new();
        for (sink, queue) in self.pipeline.sinks.iter().zip(&self.queues) {
            let (reply, started) = oneshot::channel();
            let _ = queue.send(Call::Start { tables: plan.sink_tables(sink), lineage, reply });
            refused_renames.extend(reply_of(started).await);
        }
        refused_renames
    }

    /// For each sink, how many tables it has been given events of since the last call.
    pub fn take_written(&mut self) -> Vec<usize> {
        self.written.iter_mut().map(|tables| std::mem::take(tables).len()).collect()
    }

    /// Asks each sink to prepare everything that has been written so far.
    pub fn prepare(&self, marker: &Marker, mark_idle: bool) -> Vec<oneshot::Receiver<Prepared>> {
        let prepare = |queue: &mpsc::UnboundedSender<Call>| {
            let (reply, prepared) = oneshot::channel();
            let _ = queue.send(Call::Prepare { marker: marker.clone(), mark_idle, reply });
            prepared
        };
        self.queues.iter().map(prepare).collect()
    }

    /// Queues a delivery. It waits while the sinks are behind.
    pub async fn write(&mut self, delivery: Delivery) -> Result<()> {
        let bytes = delivery.bytes.min(self.capacity) as u32;
        let permit = self.free_bytes.clone().acquire_many_owned(bytes).await;
        let permit = permit.map_err(|closed| Error::new(Code::Internal, closed.to_string()))?;
        let queued = Arc::new(Queued { origin: delivery.origin, _permit: permit });
        for SinkEvent { sink, event } in delivery.events {
            self.written[sink].insert(event.schema().id.clone());
            let _ = self.queues[sink].send(Call::Write { event, queued: queued.clone() });
        }
        Ok(())
    }

    /// The sinks' backlogs. They are current once a checkpoint has been prepared, until the next event.
    pub fn backlogs(&self) -> Vec<Backlog> {
        self.progress.iter().flat_map(|progress| lock(progress).backlogs.clone()).collect()
    }

    /// Lets each sink that has a backlog work on it.
    pub fn work(&self) {
        for (queue, progress) in self.queues.iter().zip(&self.progress) {
            let mut progress = lock(progress);
            if !progress.backlogs.is_empty() && !std::mem::replace(&mut progress.is_working, true) {
                let _ = queue.send(Call::Work);
            }
        }
    }

    pub fn align(&self) {
        for queue in &self.queues {
            let _ = queue.send(Call::Align);
        }
    }
}

async fn serve(
    mut sink: Box<dyn Sink>,
    mut calls: mpsc::UnboundedReceiver<Call>,
    progress: Arc<Mutex<Progress>>,
    meter: Arc<Meter>,
) -> Result<()> {
    while let Some(call) = calls.recv().await {
        let _working = meter.start();
        match call {
            Call::Start { tables, lineage, reply } => {
                sink.start(&tables, lineage).await?;
                lock(&progress).backlogs = sink.backlogs();
                let renamed = tables.iter().filter(|table| table.renamed_from.is_some()).map(|table| &table.schema.id);
                let _ = reply.send(renamed.filter(|id| !sink.has_renamed(id)).cloned().collect());
            }
            Call::Write { event, queued } => {
                sink.write(&event, &queued.origin).await?;
                lock(&progress).backlogs = sink.backlogs();
            }
            Call::Work => {
                sink.work().await?;
                *lock(&progress) = Progress { backlogs: sink.backlogs(), is_working: false };
            }
            Call::Align => sink.align().await?,
            Call::Prepare { marker, mark_idle, reply } => {
                let prepared = sink.prepare(&marker, mark_idle).await?;
                lock(&progress).backlogs = sink.backlogs();
                let _ = reply.send(prepared);
            }
        }
    }
    sink.finish().await;
    Ok(())
}
