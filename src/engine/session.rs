//! One stretch of a run, from recovery to the first error.
//!
//! **Invariant.** At most one checkpoint is being committed, and the source is told of it only when every sink has it.
//!
//! **Crashes and errors** are the same thing here. Nothing of a session is used again, because a failed commit may have
//! happened or not. The next session fences this one, finds out, and finishes what counts before it applies any edit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_api::{Error, Problem, Result, Sink, SinkContext, SourceContext, Step, TableId, now_micros};
use tokio::task::JoinSet;

use super::Run;
use super::cadence::Cadence;
use super::commit::commit;
use super::inspect::{inspect, renewal, source_state, stateless_lineage};
use super::sinks::Sinks;
use super::stream::{Outlet, Stream};
use crate::checkpoint::{Checkpoint, Decider, Requests, Store, decide};
use crate::flow::{Flow, Operators};
use crate::plan::{Basis, Knowledge, Layout, Plan, Renewal};
use crate::window::Room;

/// The longest that a step may wait, and so how soon a stop or a finished commit is noticed.
const TICK: Duration = Duration::from_millis(100);
/// While a checkpoint is due and the last one is still being committed.
const SHORT_TICK: Duration = Duration::from_millis(2);
const REQUESTS_INTERVAL: Duration = Duration::from_secs(1);
/// How long a stop waits for the source's transaction to end, before the last checkpoint splits it.
const STOP_PATIENCE: Duration = Duration::from_secs(2);

pub enum Ending {
    Done,
    /// A request is waiting, which the next session takes up.
    Requested,
}

pub struct Session<'a> {
    run: &'a Run,
    store: Arc<Store>,
    sink_tasks: JoinSet<Result<()>>,
    /// Empty, or the checkpoint that is being committed.
    committing: JoinSet<Result<()>>,
    has_source: bool,
    commits: u64,
}

fn flatten(joined: Result<Result<()>, tokio::task::JoinError>) -> Result<()> {
    joined.map_err(|cause| Error::fatal(format!("a task failed: {cause}")))?
}

/// Runs `work` until one of the tasks fails. Those of the sinks end in no other way.
async fn watching<T>(tasks: &mut JoinSet<Result<()>>, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        Some(ended) = tasks.join_next() => flatten(ended).and(Err(Error::fatal("a sink has ended"))),
        outcome = work => outcome,
    }
}

impl<'a> Session<'a> {
    pub fn new(run: &'a Run, store: Arc<Store>) -> Self {
        Self { run, store, sink_tasks: JoinSet::new(), committing: JoinSet::new(), has_source: false, commits: 0 }
    }

    pub fn has_source(&self) -> bool {
        self.has_source
    }

    /// Beyond the checkpoint that every session starts with.
    pub fn has_made_progress(&self) -> bool {
        self.commits > 1
    }

    pub async fn run(&mut self) -> Result<Ending> {
        let run = self.run;
        let Some(stream) = run.stop.run_until_cancelled(self.recover()).await else { return Ok(Ending::Done) };
        let mut stream = stream?;
        let ending = self.follow(&mut stream).await?;
        stream.outlet.flow.operators.report_late_rows();
        stream.source.close().await?;
        Ok(ending)
    }

    pub async fn shut_down(mut self) {
        self.committing.shutdown().await;
        self.sink_tasks.shutdown().await;
    }

    async fn recover(&mut self) -> Result<Stream> {
        let pipeline = &self.run.pipeline;
        let (stored, requests) = (self.store.load()?, Requests::read(&pipeline.state_dir)?);
        let wishes = (&requests.merged, self.run.on_edit);
        let inspected = inspect(pipeline, stored.last(), wishes).await?;
        let catalog = inspected.tables();
        self.check(inspected.problems)?;
        drop(inspected.plan);
        let (checkpoint, sinks) = self.recover_sinks(&stored).await?;

        let (saved, folder) = (source_state(pipeline, &checkpoint, &requests.merged)?, self.store.subfolder("spools")?);
        let backfills = pipeline.sinks.iter().any(|sink| sink.config.keeps_rows());
        let context = SourceContext { saved: &saved, folder: &folder, parallelism: pipeline.parallelism, backfills };
        let mut source = pipeline.source.open(context).await?;
        self.has_source = true;
        let (previous, tables, mut problems) = (Plan::restore(&checkpoint.plan), source.tables(), Vec::new());
        let ids: Vec<TableId> = tables.iter().map(|table| table.id.clone()).collect();
        let layout = Layout::new(pipeline, &ids, previous.knowledge(), &mut problems);
        let basis = Basis {
            renewal: renewal(pipeline, &previous, &layout, wishes, &mut problems),
            catalog: &catalog,
            is_inspection: false,
        };
        let plan = previous.next(pipeline, layout, &tables, &basis, &mut problems);
        self.check(problems)?;
        let (renewal, starts_over) =
            (basis.renewal, pipeline.source.is_stateless() && previous.knowledge() == Knowledge::Complete);
        for id in renewal.copies(&plan.layout).filter(|_| !requests.merged.skip_log && !starts_over) {
            tracing::info!("copying {id} again, as requested");
            source.copy_again(id)?;
        }
        for name in renewal.states.iter().filter(|_| !starts_over) {
            tracing::info!("the state of {name} starts afresh, as requested");
        }

        let operators =
            Operators::open(pipeline, &plan, Room::within(&pipeline.state_dir), &checkpoint.operators, &renewal)?;
        let sinks = Sinks::spawn(pipeline.clone(), sinks, &mut self.sink_tasks);
        let outlet = Outlet { flow: Flow::new(pipeline.clone(), plan, operators), sinks, events: 0, changes: 0 };
        let mut stream = Stream {
            source,
            outlet,
            lineage: checkpoint.lineage,
            catalog,
            is_batch: pipeline.is_batch,
            last: Step::default(),
        };
        if starts_over { stream.outlet.flow.start_over() } else { stream.outlet.flow.announce(&renewal) }?;
        self.start_sinks(&mut stream, &renewal).await?;
        // This records the takeover, and a new slot's position before anything is confirmed.
        self.checkpoint_and_wait(&mut stream).await?;
        requests.remove()?;
        let (name, count) = (&pipeline.name, stream.source.tables().len());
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

    /// Shows the problems, and fails if one is an error.
    fn check(&self, problems: Vec<Problem>) -> Result<()> {
        let errors: Vec<&Problem> = problems.iter().filter(|problem| problem.is_error()).collect();
        if let Some(first) = errors.first().filter(|_| errors.iter().all(|error| error.transient)) {
            return Err((*first).clone().into());
        }
        let count = errors.len();
        (self.run.report)(problems);
        match count {
            0 => Ok(()),
            1 => Err(Error::fatal("the run cannot go on until this is fixed")),
            _ => Err(Error::fatal("the run cannot go on until these problems are fixed")),
        }
    }

    /// Finds the checkpoint that counts, and brings every sink to it.
    async fn recover_sinks(&self, stored: &[Checkpoint]) -> Result<(Checkpoint, Vec<Box<dyn Sink>>)> {
        let (pipeline, cache) = (&self.run.pipeline, self.store.empty_cache()?);
        let (mut sinks, mut decider) = (Vec::new(), None);
        for block in &pipeline.sinks {
            let mut sink = block.config.connect(SinkContext { cache: &cache }).await?;
            if block.config.decides() {
                decider = Some(Decider { key: &block.key, marker: sink.committed_marker().await? });
            }
            sinks.push(sink);
        }
        if let Some(lineage) = stateless_lineage(pipeline).filter(|_| stored.is_empty()) {
            // With the clock for its ids, this run comes after the markers that earlier ones have left.
            self.store.skip_to(now_micros() as u64);
            let first = Checkpoint { lineage, ..Checkpoint::first(self.store.next_id(), &pipeline.name) };
            decide(std::slice::from_ref(&first), decider.as_ref())?;
            self.store.store(&first)?;
            return Ok((first, sinks));
        }
        let Some(checkpoint) = decide(stored, decider.as_ref())? else {
            let first = Checkpoint::first(self.store.next_id(), &pipeline.name);
            self.store.store(&first)?;
            return Ok((first, sinks));
        };
        for (block, sink) in pipeline.sinks.iter().zip(&mut sinks) {
            if let Some(saved) = checkpoint.sinks.get(&block.key) {
                sink.recover(saved).await?;
            }
        }
        Ok((checkpoint.clone(), sinks))
    }

    async fn start_sinks(&mut self, stream: &mut Stream, renewal: &Renewal) -> Result<()> {
        stream.look();
        let start = async {
            stream.outlet.sinks.start(&stream.outlet.flow.plan, renewal, stream.lineage).await;
            stream.outlet.send().await
        };
        watching(&mut self.sink_tasks, start).await
    }

    async fn replan(&mut self, stream: &mut Stream) -> Result<()> {
        let (basis, mut problems) = (Basis { catalog: &stream.catalog, ..Basis::default() }, Vec::new());
        let plan = stream.outlet.flow.plan.advance(&self.run.pipeline, &stream.source.tables(), &basis, &mut problems);
        self.check(problems)?;
        stream.outlet.flow.replan(plan)?;
        self.start_sinks(stream, &Renewal::default()).await
    }

    async fn follow(&mut self, stream: &mut Stream) -> Result<Ending> {
        let pipeline = &self.run.pipeline;
        let mut cadence = Cadence::new(pipeline.checkpoint_interval, pipeline.longest_wait(), Instant::now());
        let (mut step, mut shown, mut polled, mut stopping) = (Step::default(), Instant::now(), Instant::now(), None);
        self.show(stream, &step);
        loop {
            let now = Instant::now();
            let deadline = cadence.due(&step).map_or(now + TICK, |due| due.clamp(now + SHORT_TICK, now + TICK));
            let events = stream.outlet.events;
            step = self.step(stream, deadline).await?;
            if stream.outlet.events > events {
                cadence.written(now);
            }

            let now = Instant::now();
            if now >= shown + TICK {
                shown = now;
                self.show(stream, &step);
            }
            if step.replan {
                self.checkpoint_and_wait(stream).await?;
                cadence.taken(&step, now);
                self.replan(stream).await?;
            }
            if now >= polled + REQUESTS_INTERVAL && stopping.is_none() {
                polled = now;
                stopping = (!Requests::read(&pipeline.state_dir)?.is_empty()).then_some((Ending::Requested, now));
            }
            if step.finished || (self.run.until_caught_up && step.caught_up) || self.run.stop.is_cancelled() {
                stopping = Some((Ending::Done, stopping.map_or(now, |(_, since)| since)));
            }
            if let Some((ending, _)) =
                stopping.take_if(|(_, since)| !step.inside_transaction || now >= *since + STOP_PATIENCE)
            {
                self.checkpoint_and_wait(stream).await?;
                self.show(stream, &step);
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
        let (committing, mut is_committed) = (&mut self.committing, false);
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

    fn begin_checkpoint(&mut self, stream: &mut Stream, mark_idle: bool) -> Result<()> {
        let (operators, logs) = stream.outlet.flow.operators.checkpoint()?;
        let checkpoint = Checkpoint {
            operators,
            lineage: stream.lineage,
            source: stream.source.checkpoint()?,
            plan: stream.outlet.flow.plan.store(),
            ..Checkpoint::first(self.store.next_id(), &self.run.pipeline.name)
        };
        let prepared = stream.outlet.sinks.prepare(&checkpoint.marker(), mark_idle);
        self.committing.spawn(commit(self.run.pipeline.clone(), self.store.clone(), checkpoint, prepared, logs));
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

    fn show(&self, stream: &mut Stream, step: &Step) {
        self.run.status.send_modify(|status| {
            (status.is_connected, status.copies, status.lag) = (true, stream.source.copies(), step.lag);
            status.changes += std::mem::take(&mut stream.outlet.changes);
            status.dead_letters = stream.outlet.flow.dead_letters;
        });
    }
}
