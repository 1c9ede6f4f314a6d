//! One stretch of a run, from recovery to the first error.
//!
//! **Invariant.** At most one checkpoint is being committed, and the source lets go of the log before one only when
//! every sink has it.
//!
//! **Crashes and errors** are the same thing here. Nothing of a session is used again, because a failed commit may have
//! happened or not. The next session fences this one, finds out, and finishes what counts before it applies any edit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pipeline_api::{Code, Error, Problem, Result, Step, counted};
use pipeline_plan::plan::CurrentTables;
use tokio::task::{JoinError, JoinSet};
use tokio::time::Instant;

use super::cadence::Cadence;
use super::copies;
use super::progress::{self, Backlog};
use super::run::Run;
use super::start::{Attendance, Started, start};
use super::stream::Stream;
use crate::checkpoint::{Purpose, Request, Requests, Store, Turn};
use crate::recovery::stop_at_errors;

/// The longest that a step may wait, and so how soon a stop or a finished commit is noticed.
const TICK: Duration = Duration::from_millis(100);
/// How long a step may wait while a checkpoint is due and the last one is still being committed.
const SHORT_TICK: Duration = Duration::from_millis(2);
/// How long a step may wait while a sink has a backlog to work on.
const BACKLOG_TICK: Duration = Duration::from_millis(10);
/// How long a stop waits for the source's transaction to end, before the last checkpoint splits it. If a sink shows
/// whole transactions, the run ends without that checkpoint instead.
const STOP_PATIENCE: Duration = Duration::from_secs(2);
/// How long a stop waits for a step that is stuck on a lock or a sink.
const STUCK_STEP_PATIENCE: Duration = Duration::from_secs(5);
/// How long a stop waits for the followers. What they have not committed by then stays in their queues.
const DRAIN_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Done,
    /// A stop could not wait for a last checkpoint, or for the end of a transaction that a sink must show whole. What
    /// came after the checkpoint before is left as a crash would leave it.
    Abandoned,
    /// A request is waiting, or a source is back. The next session takes that up.
    Requested,
}

/// A session's wish to end, while it waits for the end of the source's transaction.
#[derive(Clone, Copy)]
struct Stopping {
    ending: Ending,
    since: Instant,
}

pub struct Session<'a> {
    run: &'a Run,
    store: Arc<Store>,
    sink_tasks: JoinSet<Result<()>>,
    /// This is empty, or holds the checkpoint that is being committed.
    committing: JoinSet<Result<()>>,
    has_requests: &'a AtomicBool,
    /// The requests that the session has begun with.
    pub request: Request,
    attendance: Attendance,
    /// The id of the last checkpoint before which the source may let go of its log.
    released: u64,
    commits: u64,
}

fn flatten(joined: Result<Result<()>, JoinError>) -> Result<()> {
    joined.map_err(Error::task_failed)?
}

/// Runs `work`, unless a sink fails first. A sink's task ends in no other way while it has a queue.
async fn watching<T>(sink_tasks: &mut JoinSet<Result<()>>, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        Some(ended) = sink_tasks.join_next() => {
            flatten(ended)?;
            Err(Error::new(Code::Internal, "a sink has ended"))
        }
        outcome = work => outcome,
    }
}

impl<'a> Session<'a> {
    pub fn new(run: &'a Run, store: Arc<Store>, has_requests: &'a AtomicBool, attendance: Attendance) -> Self {
        Self {
            run,
            store,
            sink_tasks: JoinSet::new(),
            committing: JoinSet::new(),
            has_requests,
            request: Request::default(),
            attendance,
            released: 0,
            commits: 0,
        }
    }

    /// Whether the session has committed more than the checkpoint that every session starts with.
    pub fn has_made_progress(&self) -> bool {
        self.commits > 1
    }

    pub async fn run(&mut self) -> Result<Ending> {
        let stop = &self.run.stop;
        let Some(stream) = stop.run_until_cancelled(self.begin()).await else { return Ok(Ending::Done) };
        let mut stream = stream?;
        let ending = self.follow(&mut stream).await?;
        if ending == Ending::Abandoned {
            return Ok(ending);
        }

        stream.flow().report_late_rows();
        stream.source.close().await?;
        if ending == Ending::Done {
            // The sinks finish their background work once their queues close. Otherwise a pipeline that only ever runs
            // briefly would never get its tables compacted.
            drop(stream.outlet);
            stop.run_until_cancelled(async { while self.sink_tasks.join_next().await.is_some() {} }).await;
        }
        Ok(ending)
    }

    pub async fn shut_down(mut self) {
        self.committing.shutdown().await;
        self.sink_tasks.shutdown().await;
    }

    async fn begin(&mut self) -> Result<Stream> {
        let (requests, Started { mut stream, checkpoint, position }) = loop {
            let requests = Requests::read(&self.store.state)?;
            self.request = requests.merged.clone();
            let started = start(self.run, &self.store, &self.request, self.attendance, &mut self.sink_tasks).await?;
            if let Some(started) = started {
                break (requests, started);
            }
        };
        self.start_sinks(&mut stream).await?;
        // This records the takeover, and a new slot's position before anything is confirmed.
        self.checkpoint_and_wait(&mut stream).await?;
        requests.remove()?;

        let name = &self.run.pipeline.name;
        let count = stream.source.tables().len();
        let tables = counted(count, "table");
        match position {
            serde_json::Value::Null => tracing::info!("pipeline {name} has started, with {tables}"),
            position => tracing::info!(
                "pipeline {name} continues from checkpoint {checkpoint} at {}, with {tables}",
                self.run.pipeline.source.describe_position(&position)
            ),
        }
        Ok(stream)
    }

    async fn start_sinks(&mut self, stream: &mut Stream) -> Result<()> {
        copies::follow_joins(&mut *stream.source, &stream.outlet.flow)?;
        stream.source.planned(&stream.outlet.flow.lookups())?;
        stream.update_watermarks();
        stream.checkpoints.set_plan(&stream.outlet.flow.plan)?;
        progress::show_plan(&self.run.monitor, &self.run.pipeline, stream.plan());
        watching(&mut self.sink_tasks, stream.start_sinks()).await
    }

    async fn replan(&mut self, stream: &mut Stream) -> Result<()> {
        tracing::debug!("the source's tables may have changed, so the plan is made again");
        let pipeline = &self.run.pipeline;
        let (tables, identities) = stream.outlet.spools.plan(&*stream.source)?;
        let previous = &stream.outlet.flow.plan;
        let notes = stream.source.notes();
        let mut problems = Vec::new();
        let current = CurrentTables {
            tables: &tables,
            identities: &identities,
            notes: &notes,
            catalog: &[],
            is_catalog_current: false,
        };
        let mut plan =
            previous.advance(pipeline, &CurrentTables { catalog: &stream.catalog, ..current }, &mut problems);
        if problems.iter().any(Problem::is_error) {
            // A migration may drop a column that a rule reads, and add it again.
            let inspection = pipeline.source.inspect(None).await;
            stream.catalog = inspection.tables.into_iter().map(|found| found.schema).collect();
            problems.clear();
            let current = CurrentTables { catalog: &stream.catalog, is_catalog_current: true, ..current };
            plan = previous.advance(pipeline, &current, &mut problems);
        }
        stop_at_errors(problems, &*self.run.report)?;

        copies::follow(pipeline, &mut *stream.source, &previous.history, &plan.history)?;
        copies::follow_rebuilds(self.run, &mut *stream.source, &stream.outlet.spools, &previous.history, &mut plan)?;
        stream.outlet.flow.replan(plan)?;
        self.start_sinks(stream).await?;
        // A pause of the renamed table would otherwise go back to a state that has its former name. And a follower
        // gets its new tables only with a checkpoint, as does the stand-in for a source that is down.
        if stream.plan().has_renames() || !stream.outlet.sinks.followers.is_empty() || pipeline.sources.is_list() {
            self.checkpoint_and_wait(stream).await?;
        }
        Ok(())
    }

    /// The session's loop: it steps the source, and takes a checkpoint whenever one is due.
    async fn follow(&mut self, stream: &mut Stream) -> Result<Ending> {
        let Run { pipeline, monitor, .. } = self.run;
        let mut cadence = Cadence::new(pipeline.checkpoint_interval, pipeline.longest_wait(), Instant::now());
        let mut step = Step::default();
        let mut shown_at = Instant::now();
        let mut stopping = None;
        let may_split = !pipeline.sinks.iter().any(|sink| sink.config.properties().shows_whole_transactions());
        progress::show(monitor, stream, &step, Backlog::Uncommitted);
        loop {
            let started = Instant::now();
            let events_before = stream.outlet.events;
            let backlogs = stream.tend_backlogs();
            stream.watch_queues(pipeline.most_queued_bytes);
            cadence.last_cost = stream.outlet.sinks.preparation();
            cadence.is_awaited = backlogs.iter().any(|backlog| backlog.needs_checkpoint);
            let latest = started + if backlogs.is_empty() { TICK } else { BACKLOG_TICK };
            let deadline = cadence.due(&step).map_or(latest, |due| due.clamp(started + SHORT_TICK, latest));
            match self.step_unless_stuck(stream, deadline).await? {
                Some(next) => step = next,
                None => return Ok(Ending::Abandoned),
            }
            if stream.outlet.events > events_before || stream.owes_dead_letters() {
                cadence.written(started);
            }

            let now = Instant::now();
            cadence.stepped(&step, now);
            if now >= shown_at + TICK {
                shown_at = now;
                self.release_to_followers(stream)?;
                let is_committed = cadence.is_idle() && self.committing.is_empty();
                progress::show(
                    monitor,
                    stream,
                    &step,
                    if is_committed { Backlog::Empty } else { Backlog::Uncommitted },
                );
            }
            if step.replan {
                self.checkpoint_and_wait(stream).await?;
                cadence.taken(&step, now);
                self.replan(stream).await?;
            }

            let is_complete = backlogs.is_empty() && (step.finished || (self.run.until_caught_up && step.caught_up));
            stopping = self.stopping(stopping, &step, is_complete, now)?;
            if let Some(Stopping { ending, since }) = stopping
                && (!step.inside_transaction
                    || (now >= since + STOP_PATIENCE && (may_split || self.run.stop.is_cancelled())))
            {
                if step.inside_transaction && !may_split {
                    self.await_commit(stream).await?;
                    return Ok(Ending::Abandoned);
                }
                self.checkpoint_and_wait(stream).await?;
                cadence.taken(&step, now);
                if ending == Ending::Done {
                    self.drain(stream).await?;
                }
                progress::show(monitor, stream, &step, Backlog::Empty);
                // Only that checkpoint tells whether the last events have left a sink with more to do.
                let is_unfinished = !stream.outlet.sinks.backlogs().is_empty() || stream.owes_dead_letters();
                let has_more_to_do = ending == Ending::Done && is_unfinished;
                if !has_more_to_do || self.run.stop.is_cancelled() {
                    return Ok(ending);
                }
                stopping = None;
            }
            if self.committing.is_empty()
                && cadence.due(&step).is_some_and(|due| due <= now)
                && let Some(turn) = stream.checkpoints.ledger.turn_if_free()
            {
                let purpose = if cadence.is_idle() { Purpose::Position } else { Purpose::Changes };
                self.begin_commit(stream, purpose, turn).await?;
                cadence.taken(&step, now);
            }
        }
    }

    /// Whether the session is to end after this step, given whether it was to end before.
    fn stopping(
        &self,
        earlier: Option<Stopping>,
        step: &Step,
        is_complete: bool,
        now: Instant,
    ) -> Result<Option<Stopping>> {
        if is_complete || self.run.stop.is_cancelled() {
            return Ok(Some(Stopping { ending: Ending::Done, since: earlier.map_or(now, |earlier| earlier.since) }));
        }
        let has_requests = || -> Result<bool> {
            Ok(self.has_requests.swap(false, Ordering::Relaxed) && !Requests::read(&self.store.state)?.is_empty())
        };
        if earlier.is_none() && (step.restart || has_requests()?) {
            return Ok(Some(Stopping { ending: Ending::Requested, since: now }));
        }
        Ok(earlier)
    }

    /// Returns `None` if the run is being stopped and the step does not end.
    async fn step_unless_stuck(&mut self, stream: &mut Stream, deadline: Instant) -> Result<Option<Step>> {
        let stop = &self.run.stop;
        let stuck = async {
            stop.cancelled().await;
            tokio::time::sleep(STUCK_STEP_PATIENCE).await;
        };
        tokio::select! {
            biased;
            step = self.step(stream, deadline) => step.map(Some),
            () = stuck => Ok(None),
        }
    }

    /// One step of the source. A commit that ends meanwhile is confirmed after it, or is reported at once if it failed.
    async fn step(&mut self, stream: &mut Stream, deadline: Instant) -> Result<Step> {
        let committing = &mut self.committing;
        let mut is_committed = false;
        let step = async {
            let mut step = std::pin::pin!(stream.step(deadline));
            loop {
                tokio::select! {
                    biased;
                    Some(ended) = committing.join_next() => {
                        flatten(ended)?;
                        is_committed = true;
                    }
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

    async fn begin_commit(&mut self, stream: &mut Stream, purpose: Purpose, turn: Turn) -> Result<()> {
        let commit = watching(&mut self.sink_tasks, stream.begin_checkpoint(&self.run.pipeline, purpose, turn)).await?;
        self.committing.spawn(commit.run(self.run.pipeline.clone(), self.store.clone(), self.run.monitor.clone()));
        Ok(())
    }

    async fn checkpoint_and_wait(&mut self, stream: &mut Stream) -> Result<()> {
        self.await_commit(stream).await?;
        let ledger = stream.checkpoints.ledger.clone();
        let turn = watching(&mut self.sink_tasks, async { Ok(ledger.turn().await) }).await?;
        self.begin_commit(stream, Purpose::Barrier, turn).await?;
        self.await_commit(stream).await
    }

    /// Waits for the commit that is under way, if there is one, and confirms it.
    async fn await_commit(&mut self, stream: &mut Stream) -> Result<()> {
        let commit = async { self.committing.join_next().await.map(flatten).transpose() };
        if watching(&mut self.sink_tasks, commit).await?.is_some() {
            self.confirm(stream)?;
        }
        Ok(())
    }

    fn confirm(&mut self, stream: &mut Stream) -> Result<()> {
        self.commits += 1;
        stream.flow().confirm_checkpoint();
        stream.source.confirm()?;
        if stream.outlet.sinks.followers.is_empty()
            && let Some(position) = &stream.checkpoints.position
        {
            stream.source.release(position)?;
        }
        Ok(())
    }

    /// Lets the source drop the log that the slowest follower has passed.
    fn release_to_followers(&mut self, stream: &mut Stream) -> Result<()> {
        let slowest = stream.outlet.sinks.followers.slowest();
        let Some(slowest) = slowest.filter(|slowest| slowest.checkpoint > self.released) else { return Ok(()) };
        self.released = slowest.checkpoint;
        stream.source.release(&slowest.position)
    }

    /// Waits until the followers have committed the last checkpoint, and for a short while only if the run is stopped.
    async fn drain(&mut self, stream: &mut Stream) -> Result<()> {
        let stop = &self.run.stop;
        let (followers, ledger) = (stream.outlet.sinks.followers.clone(), stream.checkpoints.ledger.clone());
        let overdue = async {
            stop.cancelled().await;
            tokio::time::sleep(DRAIN_PATIENCE).await;
        };
        tokio::select! {
            biased;
            drained = watching(&mut self.sink_tasks, followers.drain(&ledger)) => drained?,
            () = overdue => tracing::warn!("stopping while a sink is behind; the next run delivers what waits in its queue"),
        }
        self.release_to_followers(stream)
    }
}
