//! Runs each sink, or each follower's intake, on a task of its own, behind queues that share one bound in bytes.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pipeline_api::{Backlog, Code, Error, Event, Marker, Prepared, Result, Sink, SinkTable, TableId, lock};
use pipeline_flow::{Delivery, SinkEvent};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::Plan;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::Instant;
use uuid::Uuid;

use super::ahead;
use crate::checkpoint::Boundary;
use crate::follower::{Followers, Intake, Surroundings};
use crate::monitor::{Meter, Monitor};
use crate::recovery::Recovered;

const QUEUE_BYTES: usize = 24 << 20;

/// A call of one of [`Sink`]'s methods.
enum Call {
    Start { tables: Vec<SinkTable>, lineage: Uuid, reply: oneshot::Sender<Vec<TableId>> },
    Write { event: Event, queued: Arc<Queued> },
    Align,
    Work,
    Prepare { marker: Marker, mark_idle: bool, boundary: Box<Boundary>, reply: oneshot::Sender<Prepared> },
}

/// What the events of one delivery share.
struct Queued {
    origin: TableId,
    /// The queues have room again when every sink has let go of this.
    _permit: OwnedSemaphorePermit,
}

#[derive(Default)]
pub struct Progress {
    pub backlogs: Vec<Backlog>,
    /// A [`Call::Work`] is in the queue.
    is_working: bool,
    /// How long a sink that commits each checkpoint took to prepare the last.
    preparation: Duration,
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
    pub followers: Followers,
    /// See [`crate::checkpoint::Checkpoint::ahead`].
    pub ahead: BTreeMap<String, u64>,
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
        around: &Surroundings,
        sinks: Vec<Recovered>,
        monitor: &Arc<Monitor>,
        tasks: &mut JoinSet<Result<()>>,
    ) -> Result<Self> {
        let pipeline = around.pipeline.clone();
        let mut queues = Vec::new();
        let mut progress = Vec::new();
        let mut followers = Followers::default();
        for (index, sink) in sinks.into_iter().enumerate() {
            let (queue, calls) = mpsc::unbounded_channel();
            let key = pipeline.sinks[index].key.clone();
            let own_progress = Arc::new(Mutex::default());
            queues.push(queue);
            progress.push(own_progress.clone());
            match sink {
                Recovered::Direct(sink) => {
                    monitor.figures().lead(&key);
                    let failure = sink.watch();
                    let serving = serve(sink, calls, own_progress, monitor.meter(&key));
                    tasks.spawn(async move {
                        let outcome = tokio::select! {
                            biased;
                            error = failure => Err(error),
                            served = serving => served,
                        };
                        outcome.map_err(|error| error.of_sink(&key))
                    });
                }
                Recovered::Follower(queue, sink) => {
                    let intake =
                        followers.spawn(around, index, (*queue, sink), own_progress, monitor.clone(), tasks)?;
                    tasks.spawn(take_in(intake, calls));
                }
            }
        }

        let capacity = pipeline.budget.part(QUEUE_BYTES);
        let free_bytes = Arc::new(Semaphore::new(capacity));
        let written = vec![HashSet::new(); queues.len()];
        Ok(Self { pipeline, queues, progress, capacity, free_bytes, written, followers, ahead: BTreeMap::new() })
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
    pub fn prepare(&self, marker: &Marker, mark_idle: bool, boundary: &Boundary) -> Vec<oneshot::Receiver<Prepared>> {
        let prepare = |queue: &mpsc::UnboundedSender<Call>| {
            let (reply, prepared) = oneshot::channel();
            let boundary = Box::new(boundary.clone());
            let _ = queue.send(Call::Prepare { marker: marker.clone(), mark_idle, boundary, reply });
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
            let event = match self.ahead.get(&self.pipeline.sinks[sink].key) {
                Some(until) => ahead::unseen(event, *until)?,
                None => Some(event),
            };
            let Some(event) = event else { continue };
            self.written[sink].insert(event.schema().id.clone());
            let _ = self.queues[sink].send(Call::Write { event, queued: queued.clone() });
        }
        Ok(())
    }

    /// The sinks' backlogs. They are current once a checkpoint has been prepared, until the next event.
    pub fn backlogs(&self) -> Vec<Backlog> {
        self.progress.iter().flat_map(|progress| lock(progress).backlogs.clone()).collect()
    }

    /// How long the slowest sink took to prepare the last checkpoint.
    pub fn preparation(&self) -> Duration {
        self.progress.iter().map(|progress| lock(progress).preparation).max().unwrap_or_default()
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

/// The tables that a sink was to rename at its start with `tables`, and has not.
pub fn refused_renames(sink: &dyn Sink, tables: &[SinkTable]) -> Vec<TableId> {
    let renamed = tables.iter().filter(|table| table.renamed_from.is_some()).map(|table| &table.schema.id);
    renamed.filter(|id| !sink.has_renamed(id)).cloned().collect()
}

async fn take_in(mut intake: Intake, mut calls: mpsc::UnboundedReceiver<Call>) -> Result<()> {
    while let Some(call) = calls.recv().await {
        match call {
            Call::Start { tables, reply, .. } => {
                let _ = reply.send(intake.start(tables).await?);
            }
            Call::Write { event, queued } => intake.write(event, queued.origin.clone())?,
            Call::Align => intake.align()?,
            // A follower's worker tends its backlogs unasked.
            Call::Work => {}
            Call::Prepare { boundary, reply, .. } => {
                intake.seal(*boundary)?;
                let _ = reply.send(Prepared::delivered());
            }
        }
    }
    Ok(())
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
                let _ = reply.send(refused_renames(&*sink, &tables));
            }
            Call::Write { event, queued } => {
                sink.write(&event, &queued.origin).await?;
                lock(&progress).backlogs = sink.backlogs();
            }
            Call::Work => {
                sink.work().await?;
                let mut progress = lock(&progress);
                progress.backlogs = sink.backlogs();
                progress.is_working = false;
            }
            Call::Align => sink.align().await?,
            Call::Prepare { marker, mark_idle, boundary, reply } => {
                let started = Instant::now();
                sink.reach(boundary.commit_point());
                let prepared = sink.prepare(&marker, mark_idle).await?;
                let mut progress = lock(&progress);
                progress.backlogs = sink.backlogs();
                progress.preparation = started.elapsed();
                let _ = reply.send(prepared);
            }
        }
    }
    sink.finish().await;
    Ok(())
}
