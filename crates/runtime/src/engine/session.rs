//! One stretch of a run, from recovery to the first error.
//!
//! **Invariant.** At most one checkpoint is being committed, and the source is told of it only when every sink has it.
//!
//! **Crashes and errors** are the same thing here. Nothing of a session is used again, because a failed commit may have
//! happened or not. The next session fences this one, finds out, and finishes what counts before it applies any edit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use pipeline_api::{Error, Marker, MarkerBasis, Problem, Result, Step};
use tokio::task::JoinSet;

use super::cadence::Cadence;
use super::commit::Commit;
use super::recover::{check, recover};
use super::stream::Stream;
use super::{Run, copies, progress};
use crate::checkpoint::{Checkpoint, Requests, Store};

/// The longest that a step may wait, and so how soon a stop or a finished commit is noticed.
const TICK: Duration = Duration::from_millis(100);
/// While a checkpoint is due and the last one is still being committed.
const SHORT_TICK: Duration = Duration::from_millis(2);
/// How long a stop waits for the source's transaction to end, before the last checkpoint splits it.
const STOP_PATIENCE: Duration = Duration::from_secs(2);

/// How long a stop waits for a step that is stuck on a lock or a sink.
const STUCK_STEP_PATIENCE: Duration = Duration::from_secs(5);

pub enum Ending {
    Done,
    /// A stop could not wait for a last checkpoint. What came after the one before is left as a crash would leave it.
    Abandoned,
    /// A request is waiting, which the next session takes up.
    Requested,
}

pub struct Session<'a> {
    run: &'a Run,
    store: Arc<Store>,
    sink_tasks: JoinSet<Result<()>>,
    /// Empty, or the checkpoint that is being committed.
    committing: JoinSet<Result<()>>,
    has_requests: &'a AtomicBool,
    /// Of the last checkpoint that was begun or recovered.
    last_id: u64,
    earlier_dead_letters: u64,
    commits: u64,
}

fn flatten(joined: Result<Result<()>, tokio::task::JoinError>) -> Result<()> {
    joined.map_err(|cause| Error::fatal(format!("a task failed: {cause}")))?
}

/// Runs `work` until one of the tasks fails. Those of the sinks end in no other way while they have a queue.
async fn watching<T>(tasks: &mut JoinSet<Result<()>>, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        Some(ended) = tasks.join_next() => flatten(ended).and(Err(Error::fatal("a sink has ended"))),
        outcome = work => outcome,
    }
}

impl<'a> Session<'a> {
    pub fn new(run: &'a Run, store: Arc<Store>, has_requests: &'a AtomicBool) -> Self {
        Self {
            run,
            store,
            sink_tasks: JoinSet::new(),
            committing: JoinSet::new(),
            has_requests,
            last_id: 0,
            earlier_dead_letters: 0,
            commits: 0,
        }
    }

    /// Beyond the checkpoint that every session starts with.
    pub fn has_made_progress(&self) -> bool {
        self.commits > 1
    }

    pub async fn run(&mut self) -> Result<Ending> {
        let run = self.run;
        let Some(stream) = run.stop.run_until_cancelled(self.begin()).await else { return Ok(Ending::Done) };
        let mut stream = stream?;
        let ending = self.follow(&mut stream).await?;
        if matches!(ending, Ending::Abandoned) {
            return Ok(ending);
        }
        stream.outlet.flow.operators.report_late_rows();
        stream.source.close().await?;
        if matches!(ending, Ending::Done) {
            // Otherwise a pipeline that only ever runs briefly would never get its tables compacted.
            drop(stream.outlet);
            run.stop.run_until_cancelled(async { while self.sink_tasks.join_next().await.is_some() {} }).await;
        }
        Ok(ending)
    }

    pub async fn shut_down(mut self) {
        self.committing.shutdown().await;
        self.sink_tasks.shutdown().await;
    }

    async fn begin(&mut self) -> Result<Stream> {
        let pipeline = &self.run.pipeline;
        let requests = Requests::read(&self.store.state)?;
        let (mut stream, checkpoint) = recover(self.run, &self.store, &requests.merged, &mut self.sink_tasks).await?;
        (self.last_id, self.earlier_dead_letters) = (checkpoint.id, checkpoint.dead_letters);
        self.start_sinks(&mut stream).await?;
        // This records the takeover, and a new slot's position before anything is confirmed.
        self.checkpoint_and_wait(&mut stream).await?;
        requests.remove()?;
        let name = &pipeline.name;
        let count = stream.source.tables().len();
        let tables = if count == 1 { "table" } else { "tables" };
        match checkpoint.source.position {
            serde_json::Value::Null => tracing::info!("pipeline {name} has started, with {count} {tables}"),
            position => tracing::info!(
                "pipeline {name} continues from checkpoint {} at {position}, with {count} {tables}",
                checkpoint.id
            ),
        }
        Ok(stream)
    }

    async fn start_sinks(&mut self, stream: &mut Stream) -> Result<()> {
        stream.look();
        progress::show_plan(&self.run.monitor, &self.run.pipeline, &stream.outlet.flow.plan);
        let start = async {
            stream.outlet.sinks.start(&stream.outlet.flow.plan, stream.lineage).await;
            stream.outlet.send().await
        };
        watching(&mut self.sink_tasks, start).await
    }

    async fn replan(&mut self, stream: &mut Stream) -> Result<()> {
        let previous = &stream.outlet.flow.plan;
        let source = &mut stream.source;
        let pipeline = &self.run.pipeline;
        let tables = source.tables();
        let identities = source.identities();
        let mut problems = Vec::new();
        let mut plan = previous.advance(pipeline, &tables, &identities, (&stream.catalog, false), &mut problems);
        if problems.iter().any(Problem::is_error) {
            // A migration may drop a column that a rule reads, and add it again.
            stream.catalog = pipeline.source.inspect(None).await.tables.into_iter().map(|found| found.schema).collect();
            problems.clear();
            plan = previous.advance(pipeline, &tables, &identities, (&stream.catalog, true), &mut problems);
        }
        check(self.run, problems)?;
        copies::follow(pipeline, &mut **source, previous, &plan)?;
        stream.outlet.flow.replan(plan)?;
        self.start_sinks(stream).await
    }

    async fn follow(&mut self, stream: &mut Stream) -> Result<Ending> {
        let pipeline = &self.run.pipeline;
        let mut cadence = Cadence::new(pipeline.checkpoint_interval, pipeline.longest_wait(), Instant::now());
        let mut step = Step::default();
        let mut shown = Instant::now();
        let mut stopping = None;
        progress::show(&self.run.monitor, stream, &step, false);
        loop {
            let now = Instant::now();
            let deadline = cadence.due(&step).map_or(now + TICK, |due| due.clamp(now + SHORT_TICK, now + TICK));
            let events = stream.outlet.events;
            let stop = &self.run.stop;
            let stuck = async {
                stop.cancelled().await;
                tokio::time::sleep(STUCK_STEP_PATIENCE).await;
            };
            step = tokio::select! {
                biased;
                step = self.step(stream, deadline) => step?,
                () = stuck => return Ok(Ending::Abandoned),
            };
            if stream.outlet.events > events {
                cadence.written(now);
            }

            let now = Instant::now();
            if now >= shown + TICK {
                shown = now;
                progress::show(&self.run.monitor, stream, &step, cadence.is_idle() && self.committing.is_empty());
            }
            if step.replan {
                self.checkpoint_and_wait(stream).await?;
                cadence.taken(&step, now);
                self.replan(stream).await?;
            }
            if stopping.is_none() && self.has_requests.swap(false, Ordering::Relaxed) {
                stopping = (!Requests::read(&self.store.state)?.is_empty()).then_some((Ending::Requested, now));
            }
            if step.finished || (self.run.until_caught_up && step.caught_up) || self.run.stop.is_cancelled() {
                stopping = Some((Ending::Done, stopping.map_or(now, |(_, since)| since)));
            }
            if let Some((ending, _)) =
                stopping.take_if(|(_, since)| !step.inside_transaction || now >= *since + STOP_PATIENCE)
            {
                self.checkpoint_and_wait(stream).await?;
                progress::show(&self.run.monitor, stream, &step, true);
                return Ok(ending);
            }
            if self.committing.is_empty() && cadence.due(&step).is_some_and(|due| due <= now) {
                self.begin_checkpoint(stream, cadence.is_idle())?;
                cadence.taken(&step, now);
            }
        }
    }

    /// One step of the source. A commit that ends meanwhile is confirmed after it, or at once if it failed.
    async fn step(&mut self, stream: &mut Stream, deadline: Instant) -> Result<Step> {
        let committing = &mut self.committing;
        let mut is_committed = false;
        let step = async {
            let mut step = std::pin::pin!(stream.step(deadline));
            loop {
                tokio::select! {
                    biased;
                    Some(ended) = committing.join_next() => is_committed = flatten(ended).map(|()| true)?,
                    step = &mut step => return step,
                }
            }
        };
        let step = watching(&mut self.sink_tasks, step).await?;
        if is_committed {
            self.confirm(stream)?;
        }
        Ok(step)
    }

    fn begin_checkpoint(&mut self, stream: &mut Stream, is_idle: bool) -> Result<()> {
        let (Run { pipeline, monitor, .. }, started, id) = (self.run, Instant::now(), self.store.next_id());
        let (operators, logs) = stream.outlet.flow.operators.checkpoint()?;
        let checkpoint = Checkpoint {
            operators,
            lineage: stream.lineage,
            elsewhere: stream.elsewhere.clone(),
            source: stream.source.checkpoint()?,
            plan: stream.outlet.flow.plan.store(),
            follows: Some(std::mem::replace(&mut self.last_id, id)),
            dead_letters: self.earlier_dead_letters + stream.outlet.flow.dead_letters,
            ..Checkpoint::first(id, &pipeline.name)
        };
        let written = stream.outlet.sinks.take_written();
        let tables = pipeline
            .sinks
            .iter()
            .zip(&written)
            .filter(|(sink, _)| sink.config.marks_tables())
            .map(|(_, tables)| tables)
            .sum();
        let is_plain = checkpoint.operators.is_empty() && stream.source.copies().is_empty();
        let basis = is_plain.then(|| checkpoint.digest()).transpose()?.map(|plan| MarkerBasis { plan, tables });
        // Some sink must hold a position before the source lets go of the log up to it.
        let marks_idle = is_idle || (tables == 0 && !pipeline.sinks.iter().any(|sink| sink.config.decides()));
        let commit = Commit {
            prepared: stream.outlet.sinks.prepare(&Marker { basis, ..checkpoint.marker() }, marks_idle),
            files: self.store.open_files()?,
            // The checkpoint that a session starts with is no progress.
            reached: (self.commits > 0).then(|| (stream.last.offset, progress::read_until(&stream.last))),
            checkpoint,
            logs,
            written,
            started,
        };
        self.committing.spawn(commit.run(pipeline.clone(), self.store.clone(), monitor.clone()));
        Ok(())
    }

    async fn checkpoint_and_wait(&mut self, stream: &mut Stream) -> Result<()> {
        self.await_commit(stream).await?;
        self.begin_checkpoint(stream, false)?;
        self.await_commit(stream).await
    }

    async fn await_commit(&mut self, stream: &mut Stream) -> Result<()> {
        let committing = &mut self.committing;
        let ended =
            watching(&mut self.sink_tasks, async { committing.join_next().await.map(flatten).transpose() }).await?;
        ended.map_or(Ok(()), |()| self.confirm(stream))
    }

    fn confirm(&mut self, stream: &mut Stream) -> Result<()> {
        self.commits += 1;
        stream.outlet.flow.operators.confirm();
        stream.source.confirm()
    }
}
