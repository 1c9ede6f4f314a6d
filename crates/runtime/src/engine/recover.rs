//! The start of a session: finds the checkpoint that counts, finishes it, and only then applies the file's edits.

use std::sync::atomic::Ordering;

use pipeline_api::{Claims, Error, Problem, Result, Sink, SinkContext, SourceContext, Step, TableId, now_micros};
use tokio::task::JoinSet;

use super::inspect::{inspect, renewal, source_state, stateless_lineage};
use super::restore::rewind;
use super::sinks::Sinks;
use super::stream::{Outlet, Stream};
use super::{OnEdit, Run, copies, sink_keys};
use crate::checkpoint::{Checkpoint, Decider, Request, Store, decide};
use pipeline_plan::config::Pipeline;
use pipeline_flow::{Flow, Operators};
use crate::monitor::Committed;
use pipeline_plan::plan::{PlanInputs, Knowledge, Topology, Origin, Plan};
use crate::checkpoint::ShardCount;
use pipeline_state::StateConfig;

/// Returns the stream with the checkpoint that it continues from. Its sinks have yet to be started.
pub async fn recover(
    run: &Run,
    store: &Store,
    request: &Request,
    tasks: &mut JoinSet<Result<()>>,
) -> Result<(Stream, Checkpoint)> {
    let pipeline = &run.pipeline;
    let mut stored = store.load()?;
    let wishes = (request, run.on_edit);
    ShardCount::check(pipeline, true)?;
    for checkpoint in &mut stored {
        sink_keys::rekey(pipeline, checkpoint).await?;
    }
    if let Some(newest) = stored.last_mut() {
        rewind(pipeline, newest, true).await?;
    }
    let inspected = inspect(pipeline, stored.last(), wishes).await?;
    let catalog = inspected.tables();
    check(run, inspected.problems)?;
    drop(inspected.plan);
    let (checkpoint, sinks) = recover_sinks(pipeline, store, &stored, run.on_edit).await?;
    store.fetch(&checkpoint)?;
    let id = checkpoint.id;
    let position = checkpoint.source.position.clone();
    run.monitor.figures().status.checkpoint = Some(Committed { id, position, ..Committed::default() });

    let saved = source_state(pipeline, &checkpoint, request)?;
    let folder = store.subfolder("spools")?;
    // A join holds rows too.
    let backfills = pipeline.sinks.iter().any(|sink| sink.config.keeps_rows())
        || pipeline.operators.iter().any(|operator| operator.inputs.len() > 1);
    let context = SourceContext {
        saved: &saved,
        folder: &folder,
        parallelism: pipeline.parallelism,
        budget: pipeline.budget,
        backfills,
    };
    let mut source = pipeline.source.open(context).await?;
    run.reached.source.store(true, Ordering::Relaxed);
    let previous = Plan::restore(&checkpoint.plan);
    let masks =
        previous.screen(pipeline, &source.tables(), &source.identities(), &catalog, checkpoint.has_run(), false);
    let tables = masks.admitted(&source.tables());
    let ids: Vec<TableId> = tables.iter().map(|table| table.id.clone()).collect();
    let held_back = source.held_back();
    let knowledge = if held_back.is_empty() { previous.knowledge() } else { Knowledge::Running };
    let mut problems = Vec::new();
    let topology = Topology::new(pipeline, &ids, knowledge, &mut problems);
    if let Some(held) = held_back.first().filter(|_| problems.iter().any(Problem::is_error)) {
        // The same file has just passed the inspection, so what it lacks now is a table that waits for a lock.
        return Err(Error::transient(held.to_string()));
    }
    let mut wanted = request.clone();
    wanted.tables.extend(repairs(pipeline, &topology, &sinks));
    // The newest checkpoint may know of a replaced topic, and then turn out not to count.
    let losses = match stored.last() {
        Some(newest) if newest.id != checkpoint.id => {
            super::inspect::find_losses(pipeline, &checkpoint, &topology).await?
        }
        _ => inspected.losses,
    };
    let basis = PlanInputs {
        renewal: renewal(pipeline, &previous, &topology, (&wanted, run.on_edit), &losses, &mut problems),
        catalog: &catalog,
        is_catalog_current: true,
        is_inspection: false,
        masks,
    };
    let plan = previous.next(pipeline, topology, &tables, &basis, &mut problems);
    check(run, problems)?;
    copies::follow(pipeline, &mut *source, &previous, &plan)?;
    let renewal = basis.renewal;
    let starts_over = pipeline.source.is_stateless() && previous.knowledge() == Knowledge::Complete;
    for id in
        renewal.copies(&plan.topology).filter(|id| !request.skip_log && !starts_over && !previous.masks.holds_back(id))
    {
        tracing::info!("copying {id} again, as requested");
        source.copy_again(id)?;
    }
    for name in renewal.states.iter().filter(|_| !starts_over) {
        tracing::info!("the state of {name} starts afresh, as requested");
    }

    let partitions =
        pipeline.sharding.as_ref().filter(|sharding| sharding.is_by_partition).map(|_| source.partitions());
    let operators = Operators::open(
        pipeline,
        &plan,
        (StateConfig::within(&store.work, pipeline.budget), partitions, !pipeline.source.is_stateless()),
        &checkpoint.operators,
        &renewal,
    )?;
    let sinks = Sinks::spawn(pipeline.clone(), sinks, &run.monitor, tasks);
    let outlet = Outlet::new(Flow::new(pipeline.clone(), plan, operators), sinks, &run.monitor);
    let mut stream = Stream {
        source,
        outlet,
        lineage: checkpoint.lineage,
        catalog,
        elsewhere: inspected.elsewhere,
        is_batch: pipeline.is_batch,
        last: Step::default(),
        shown_offset: 0,
    };
    if starts_over { stream.outlet.flow.start_over() } else { stream.outlet.flow.announce(&renewal) }?;
    Ok((stream, checkpoint))
}

/// The tables to copy again because a sink has found them damaged. Where that would also reset a window or a join, or
/// leave out a table that is gone, the sink refuses to start and the user decides.
fn repairs(pipeline: &Pipeline, topology: &Topology, sinks: &[Box<dyn Sink>]) -> Vec<TableId> {
    let is_plain = |id: &TableId| {
        topology
            .streams
            .get(id)
            .is_some_and(|stream| matches!(stream.origin, Origin::Source { .. }) && stream.readers.is_empty())
    };
    let mut tables = Vec::new();
    for damage in sinks.iter().flat_map(|sink| sink.damage()) {
        if pipeline.source.starts_whole() && damage.origins.iter().all(is_plain) {
            tracing::warn!("{}. It is copied again", damage.cause);
            tables.extend(damage.origins);
        }
    }
    tables
}

/// Shows the problems, and fails if one is an error.
pub fn check(run: &Run, problems: Vec<Problem>) -> Result<()> {
    let errors: Vec<&Problem> = problems.iter().filter(|problem| problem.is_error()).collect();
    if let Some(first) = errors.first().filter(|_| errors.iter().all(|error| error.is_transient())) {
        return Err((*first).clone().into());
    }
    // `status` shows only this, so it repeats a cause.
    let failure = errors.split_first().map(|(first, others)| {
        let more = if others.is_empty() { String::new() } else { format!("; and {} more in the log", others.len()) };
        Error::fatal(format!("the run cannot go on: {}{more}", first.message))
    });
    (run.report)(problems);
    failure.map_or(Ok(()), Err)
}

/// Finds the checkpoint that counts, and brings every sink to it.
async fn recover_sinks(
    pipeline: &Pipeline,
    store: &Store,
    stored: &[Checkpoint],
    on_edit: OnEdit,
) -> Result<(Checkpoint, Vec<Box<dyn Sink>>)> {
    let cache = store.empty_cache()?;
    let mut sinks = Vec::new();
    let mut decider = None;
    let claims = Claims::default();
    for block in &pipeline.sinks {
        let context = SinkContext { cache: &cache, budget: pipeline.budget, claims: claims.for_sink(&block.key) };
        let mut sink = block.config.connect(context).await?;
        if block.config.decides() {
            decider = Some(Decider { key: &block.key, marker: sink.committed_marker().await? });
        }
        sinks.push(sink);
    }
    if let Some(lineage) = stateless_lineage(pipeline).filter(|_| stored.is_empty()) {
        // With the clock for its ids, this run comes after the markers that earlier ones have left.
        store.skip_to(now_micros() as u64);
        let mut first = Checkpoint { lineage, ..Checkpoint::first(store.next_id(), &pipeline.name) };
        decide(std::slice::from_ref(&first), decider.as_ref())?;
        store.store(&mut first, &[])?;
        return Ok((first, sinks));
    }
    let has_no_marker = decider.as_ref().is_some_and(|decider| decider.marker.is_none());
    let chosen = match decide(stored, decider.as_ref()) {
        // Older checkpoints are removed only after a commit, so going on from the oldest can repeat and cannot lose.
        Err(_) if has_no_marker && on_edit != OnEdit::Stop => {
            tracing::warn!(
                "the markers are lost, so changes that were delivered after the last checkpoint are repeated"
            );
            stored.first()
        }
        decided => decided?,
    };
    let Some(checkpoint) = chosen else {
        let mut first = Checkpoint::first(store.next_id(), &pipeline.name);
        store.store(&mut first, &[])?;
        return Ok((first, sinks));
    };
    for (block, sink) in pipeline.sinks.iter().zip(&mut sinks) {
        if let Some(saved) = checkpoint.sinks.get(&block.key) {
            sink.recover(saved).await?;
        }
    }
    Ok((checkpoint.clone(), sinks))
}
