//! The start of a session: it finds the checkpoint that counts, finishes it, and only then applies the file's edits.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use pipeline_api::{
    Code, Error, Outage, Problem, Result, RowSet, Source, SourceContext, SourceState, TableId, TableSchema,
};
use pipeline_flow::{Flow, OperatorSetup, Timeline};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{Edit, History, Knowledge, Pause, Plan, PlanInputs, Renewal, ScreenInputs, Topology};
use pipeline_state::StateConfig;
use tokio::task::JoinSet;

use super::checkpoints::Checkpoints;
use super::copies;
use super::run::Run;
use super::sinks::SinkQueues;
use super::spools::Spools;
use super::stream::{Outlet, Stream};
use crate::checkpoint::{Checkpoint, Ledger, Queue, Request, SOURCE_STORE, SPOOLS, ShardCount, Store};
use crate::follower::{self, Surroundings};
use crate::monitor::Committed;
use crate::recovery::{
    Consent, OnEdit, Recovered, RecoveredSinks, find_losses, inspect, recover_sinks, renewal, rewind, sink_keys,
    source_state, stop_at_errors,
};

pub struct Started {
    /// Its sinks have yet to be given their tables.
    pub stream: Stream,
    /// The id of the checkpoint that the stream continues from, and its position.
    pub checkpoint: u64,
    pub position: serde_json::Value,
}

/// Which followers a session waits for before it starts.
#[derive(Clone, Copy)]
pub enum Attendance {
    Reachable,
    All,
}

/// Recovers the sinks and opens the source. Each sink's task goes into `sink_tasks`. Returns `None` if it has left a
/// request, with which the start must be repeated.
pub async fn start(
    run: &Run,
    store: &Arc<Store>,
    request: &Request,
    attendance: Attendance,
    sink_tasks: &mut JoinSet<Result<()>>,
) -> Result<Option<Started>> {
    let pipeline = &run.pipeline;
    let mut stored = store.load()?;
    ShardCount::register(pipeline)?;
    let absent = match attendance {
        Attendance::Reachable => follower::absent(pipeline, &stored).await,
        Attendance::All => BTreeSet::new(),
    };
    update_checkpoints(pipeline, &mut stored, &absent).await?;
    let inspected = inspect(pipeline, stored.last(), Consent { request, on_edit: run.on_edit }, &absent).await?;
    let catalog = inspected.tables();
    if let Some(outage) = inspected.outages.first()
        && inspected.problems.iter().any(|problem| problem.is_error() && problem.scope().is_none())
    {
        // An edit may name a table that only this source knows of.
        return Err(outage.error.clone());
    }
    stop_at_errors(inspected.problems, &*run.report)?;
    let replayed = replayed_tables(pipeline, &inspected.plan, &inspected.renewal);
    let coming = inspected.plan.step_inputs();
    drop(inspected.plan);

    let RecoveredSinks { checkpoint, sinks, claims } =
        recover_sinks(pipeline, store, &stored, run.on_edit, &absent).await?;
    store.fetch(&checkpoint)?;
    let new_sources = pipeline.sources.additions(&checkpoint.source);
    if !new_sources.is_subset(&request.new_sources) {
        Request { new_sources, ..Request::default() }.leave(&store.state)?;
        return Ok(None);
    }
    let position = checkpoint.source.position.clone();
    run.monitor.figures().status.checkpoint =
        Some(Committed::new(checkpoint.id, position.clone(), &*run.pipeline.source));

    let mut saved = source_state(pipeline, &checkpoint, request)?;
    if let Some(replay) = pipeline.source.as_replay().filter(|_| !replayed.is_empty()) {
        saved = replay.rewind(&saved, &replayed)?;
    }
    let mut source = open_source(pipeline, store, &saved, &inspected.outages).await.map_err(Error::of_source)?;
    run.reached.source.store(true, Ordering::Relaxed);

    // The newest checkpoint may know of a replaced topic, and then turn out not to count.
    let is_newest = stored.last().is_none_or(|newest| newest.id == checkpoint.id);
    let planner = Planner {
        run,
        request,
        checkpoint: &checkpoint,
        previous: History::restore(&checkpoint.plan),
        catalog: &catalog,
        coming: &coming,
        absent: &absent,
        losses: is_newest.then_some(inspected.losses),
    };
    let starts_over = planner.starts_over();
    let spooled = Pause::spooled(&request.pauses_after(&planner.previous));
    let mut spools = Spools::open(pipeline, store.sink_folder()?, &checkpoint.spools, spooled.clone())?;
    let Planned { plan, renewal, owed } = planner.plan(&mut *source, &mut spools, &sinks).await?;
    let planned_replay = replayed_tables(pipeline, &plan, &renewal);
    if !(&planned_replay ^ &replayed).is_subset(&request.tables) {
        // The inspection went by a checkpoint that has turned out not to count.
        Request { tables: &planned_replay | &replayed, ..Request::default() }.leave(&store.state)?;
        return Ok(None);
    }
    // A follower stores its state while it delivers its queue, and a later start would no longer find what it had lost.
    if checkpoint.queues.values().any(|queue| !queue.is_empty())
        && !(owed.tables.is_empty() && owed.renewals.is_empty())
    {
        owed.leave(&store.state)?;
        return Ok(None);
    }

    let is_by_partition = pipeline.sharding.as_ref().is_some_and(|sharding| sharding.is_by_partition);
    let setup = OperatorSetup {
        state: StateConfig::within(&store.work, pipeline.budget),
        partitions: is_by_partition.then(|| source.partitions()),
        timeline: Timeline::of(pipeline.source.properties()),
        saved: &checkpoint.operators,
        renewal: &renewal,
        previous: &History::restore(&checkpoint.plan),
    };
    let mut flow = Flow::open(pipeline.clone(), plan, setup)?;
    if starts_over {
        flow.start_over()?;
    } else {
        flow.announce(&renewal)?;
    }

    let around = Surroundings {
        pipeline: pipeline.clone(),
        ledger: Ledger::new(store.clone(), checkpoint.clone()),
        lineage: checkpoint.lineage,
        claims,
        on_edit: run.on_edit,
        has_new_secrets: run.has_new_secrets.clone(),
        spooled,
    };
    let mut sinks = SinkQueues::spawn(&around, sinks, &run.monitor, sink_tasks)?;
    sinks.ahead.clone_from(&checkpoint.ahead);
    let stream = Stream {
        source,
        outlet: Outlet::new(flow, sinks, spools, &run.monitor),
        checkpoints: Checkpoints::new(around.ledger, &checkpoint),
        lineage: checkpoint.lineage,
        catalog,
        elsewhere: inspected.elsewhere,
        is_batch: pipeline.is_batch,
        last_step: Default::default(),
        has_stepped: false,
        is_held: false,
        shown_offset: 0,
        shown_backlogs: Vec::new(),
    };
    Ok(Some(Started { stream, checkpoint: checkpoint.id, position }))
}

/// Gives the stored checkpoints the keys that the sinks have today, and does any rewind that the newest asks for.
async fn update_checkpoints(pipeline: &Pipeline, stored: &mut [Checkpoint], absent: &BTreeSet<String>) -> Result<()> {
    let queued = |stored: &[Checkpoint]| {
        stored.last().into_iter().flat_map(|newest| newest.queues.values()).map(Queue::bytes).sum::<u64>()
    };
    let queued_before = queued(stored);
    for checkpoint in &mut *stored {
        sink_keys::rekey_without(pipeline, checkpoint, absent).await?;
        checkpoint.queues.retain(|key, _| pipeline.sinks.iter().any(|sink| sink.key == *key));
    }
    if queued(stored) < queued_before {
        tracing::warn!("a sink has been taken out of the file, so the changes that waited in its queue are dropped");
    }
    match stored.last_mut() {
        Some(newest) => rewind::apply(pipeline, newest).await,
        None => Ok(()),
    }
}

/// The tables whose log is read again from its start.
fn replayed_tables(pipeline: &Pipeline, plan: &Plan, renewal: &Renewal) -> BTreeSet<TableId> {
    renewal.resnapshots(&plan.topology).filter(|id| pipeline.sources.of(id).can_replay()).cloned().collect()
}

async fn open_source(
    pipeline: &Pipeline,
    store: &Store,
    saved: &SourceState,
    outages: &[Outage],
) -> Result<Box<dyn Source>> {
    let sink_keeps_rows = pipeline.sinks.iter().any(|sink| sink.config.properties().keeps_rows());
    let step_keeps_rows = pipeline.operators.iter().any(|operator| operator.stores_rows);
    let context = SourceContext {
        saved,
        folder: &store.subfolder(SPOOLS)?,
        store_folder: &store.subfolder(SOURCE_STORE)?,
        parallelism: pipeline.parallelism,
        budget: pipeline.budget,
        backfills: sink_keeps_rows || step_keeps_rows,
        acknowledged: &pipeline.acknowledged,
        outages,
    };
    pipeline.source.open(context).await
}

/// Makes a session's first plan from the tables as the source's log has them.
struct Planner<'a> {
    run: &'a Run,
    request: &'a Request,
    checkpoint: &'a Checkpoint,
    previous: History,
    catalog: &'a [Arc<TableSchema>],
    /// See [`PlanInputs::coming`].
    coming: &'a [Arc<TableSchema>],
    /// The keys of the followers that the session starts without.
    absent: &'a BTreeSet<String>,
    /// What the sinks lack, if that is known already.
    losses: Option<Vec<Edit>>,
}

struct Planned {
    plan: Plan,
    /// What starts afresh in it.
    renewal: Renewal,
    /// The re-snapshots that a sink's loss calls for, and that no request has asked for.
    owed: Request,
}

impl Planner<'_> {
    /// Whether the source gives everything again by itself, as a file does on every run.
    fn starts_over(&self) -> bool {
        self.run.pipeline.source.properties().is_stateless() && self.previous.knowledge() == Knowledge::Complete
    }

    /// Makes the plan, and starts the snapshots that it calls for.
    async fn plan(mut self, source: &mut dyn Source, spools: &mut Spools, sinks: &[Recovered]) -> Result<Planned> {
        let pipeline = &*self.run.pipeline;
        let notes = source.notes();
        let (tables, identities) = spools.plan(source)?;
        let screen_inputs = ScreenInputs {
            notes: &notes,
            tables: &tables,
            identities: &identities,
            catalog: self.catalog,
            has_run: self.checkpoint.has_run(),
            is_inspection: false,
        };
        let masks = self.previous.screen(pipeline, &screen_inputs);
        let tables = masks.admitted(&tables);
        let ids: Vec<TableId> = tables.iter().map(|table| table.id.clone()).collect();

        let held_back = source.held_back();
        let paused = self.request.pauses_after(&self.previous);
        let knowledge = match (&paused[..], &held_back[..]) {
            ([], []) => self.previous.knowledge(),
            ([], _) => Knowledge::Running,
            _ => Knowledge::Partial,
        };
        let mut problems = Vec::new();
        let topology = Topology::new(pipeline, &ids, knowledge, &mut problems);
        if let Some(table) = held_back.first()
            && problems.iter().any(Problem::is_error)
        {
            // The same file has just passed the inspection, so what it lacks now is a table that waits for a lock.
            return Err(Error::new(Code::Busy, table.to_string()));
        }

        let mut request = self.request.clone();
        request.renewals.extend(repairs(pipeline, &topology, sinks));
        let losses = match self.losses.take() {
            Some(losses) => losses,
            None => find_losses(pipeline, self.checkpoint, &topology, self.absent).await?,
        };
        let lost = losses.iter().map(|loss| &loss.table).filter(|_| self.run.on_edit == OnEdit::Copy);
        let owed = Request {
            tables: lost.filter(|id| !request.tables.contains(id)).cloned().collect(),
            renewals: &request.renewals - &self.request.renewals,
            ..Request::default()
        };
        let consent = Consent { request: &request, on_edit: self.run.on_edit };
        let inputs = PlanInputs {
            renewal: renewal(
                pipeline,
                &self.previous,
                &self.checkpoint.source,
                &topology,
                consent,
                &losses,
                &mut problems,
            ),
            catalog: self.catalog,
            coming: self.coming,
            is_catalog_current: true,
            is_inspection: false,
            notes,
            masks,
            paused,
        };
        let mut plan = Plan::compile(pipeline, &self.previous, topology, &tables, &inputs, &mut problems);
        stop_at_errors(problems, &*self.run.report)?;

        copies::follow(pipeline, source, &self.previous, &plan.history)?;
        let saved = &self.checkpoint.source;
        let captured = &self.previous.captured;
        let moves = pipeline.sources.moves(saved, captured, |_| false, plan.history.captured.iter());
        copies::follow_arrivals(source, &self.previous, moves.iter().map(|moved| &moved.table))?;
        if !self.starts_over() {
            self.renew(source, &plan, &inputs.renewal)?;
        }
        copies::follow_rebuilds(self.run, source, spools, &self.previous, &mut plan)?;
        Ok(Planned { plan, renewal: inputs.renewal, owed })
    }

    fn renew(&self, source: &mut dyn Source, plan: &Plan, renewal: &Renewal) -> Result<()> {
        let requested = Renewal::of(&self.run.pipeline, &plan.topology, self.request.tables.iter().cloned());
        // The end of a table's time as held back copies it anyway.
        for id in renewal.resnapshots(&plan.topology).filter(|id| !self.previous.masks.holds_back(id)) {
            if self.run.pipeline.sources.of(id).can_replay() {
                tracing::info!("reading {id} again from its start, as requested");
                continue;
            }
            let snapshots = copies::resnapshots(source, id)?;
            if !requested.tables.contains(id) && self.run.on_edit != OnEdit::Copy {
                snapshots.repair(id, &RowSet::all())?;
            } else {
                tracing::info!("copying {id} again, as requested");
                snapshots.copy_again(id)?;
            }
        }
        for (id, rows) in self.request.repairs.iter().filter(|(id, _)| plan.history.captured.contains(id)) {
            tracing::info!("repairing {id}, as requested");
            copies::resnapshots(source, id)?.repair(id, rows)?;
        }
        for name in &renewal.states {
            tracing::info!("the state of {name} starts afresh");
        }
        for pause in &plan.history.paused {
            let names =
                pause.tables.iter().chain(&pause.derived).map(TableId::to_string).collect::<Vec<_>>().join(", ");
            tracing::warn!("{names}: paused, since {}\n  fix: {}", pause.cause, pause.advice());
        }
        Ok(())
    }
}

/// The tables to copy again because a sink has found them damaged. Where that would also reset a window or a join, or
/// leave out a table that is gone, the sink refuses to start and the user decides.
fn repairs(pipeline: &Pipeline, topology: &Topology, sinks: &[Recovered]) -> Vec<TableId> {
    let feeds_sinks_only = |id: &TableId| {
        let stream = topology.streams.get(id);
        stream.is_some_and(|stream| stream.origin.is_source() && !stream.is_read())
    };
    let mut tables = Vec::new();
    for damage in sinks.iter().flat_map(Recovered::damage) {
        if damage.origins.iter().all(|id| pipeline.sources.of(id).properties.starts_whole() && feeds_sinks_only(id)) {
            tracing::warn!("{}. It is copied again", damage.cause);
            tables.extend(damage.origins);
        }
    }
    tables
}
