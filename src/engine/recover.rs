//! The start of a session: finds the checkpoint that counts, finishes it, and only then applies the file's edits.

use std::sync::atomic::Ordering;

use pipeline_api::{Error, Problem, Result, Sink, SinkContext, SourceContext, Step, TableId, now_micros};
use tokio::task::JoinSet;

use super::Run;
use super::inspect::{inspect, renewal, source_state, stateless_lineage};
use super::restore::rewind;
use super::sinks::Sinks;
use super::stream::{Outlet, Stream};
use crate::checkpoint::{Checkpoint, Decider, Request, Store, decide};
use crate::config::Pipeline;
use crate::flow::{Flow, Operators};
use crate::monitor::Committed;
use crate::plan::{Basis, Knowledge, Layout, Plan};
use crate::shard::Census;
use crate::window::Room;

/// Returns the stream with the checkpoint that it continues from. Its sinks have yet to be started.
pub async fn recover(
    run: &Run,
    store: &Store,
    request: &Request,
    tasks: &mut JoinSet<Result<()>>,
) -> Result<(Stream, Checkpoint)> {
    let (pipeline, mut stored, wishes) = (&run.pipeline, store.load()?, (request, run.on_edit));
    Census::check(pipeline, true)?;
    if let Some(newest) = stored.last_mut() {
        rewind(pipeline, newest, true).await?;
    }
    let inspected = inspect(pipeline, stored.last(), wishes).await?;
    let catalog = inspected.tables();
    check(run, inspected.problems)?;
    drop(inspected.plan);
    let (checkpoint, sinks) = recover_sinks(pipeline, store, &stored).await?;
    store.fetch(&checkpoint)?;
    let (id, position) = (checkpoint.id, checkpoint.source.position.clone());
    run.monitor.figures().status.checkpoint = Some(Committed { id, position, ..Committed::default() });

    let (saved, folder) = (source_state(pipeline, &checkpoint, request)?, store.subfolder("spools")?);
    let backfills = pipeline.sinks.iter().any(|sink| sink.config.keeps_rows());
    let context = SourceContext {
        saved: &saved,
        folder: &folder,
        parallelism: pipeline.parallelism,
        budget: pipeline.budget,
        backfills,
    };
    let mut source = pipeline.source.open(context).await?;
    run.reached.source.store(true, Ordering::Relaxed);
    let (previous, tables, mut problems) = (Plan::restore(&checkpoint.plan), source.tables(), Vec::new());
    let ids: Vec<TableId> = tables.iter().map(|table| table.id.clone()).collect();
    let layout = Layout::new(pipeline, &ids, previous.knowledge(), &mut problems);
    let basis = Basis {
        renewal: renewal(pipeline, &previous, &layout, wishes, &mut problems),
        catalog: &catalog,
        is_inspection: false,
        has_run: checkpoint.has_run(),
    };
    let plan = previous.next(pipeline, layout, &tables, &basis, &mut problems);
    check(run, problems)?;
    let (renewal, starts_over) =
        (basis.renewal, pipeline.source.is_stateless() && previous.knowledge() == Knowledge::Complete);
    for id in renewal.copies(&plan.layout).filter(|_| !request.skip_log && !starts_over) {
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
        (Room::within(&store.work, pipeline.budget), partitions),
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

/// Shows the problems, and fails if one is an error.
pub fn check(run: &Run, problems: Vec<Problem>) -> Result<()> {
    let errors: Vec<&Problem> = problems.iter().filter(|problem| problem.is_error()).collect();
    if let Some(first) = errors.first().filter(|_| errors.iter().all(|error| error.transient)) {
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
) -> Result<(Checkpoint, Vec<Box<dyn Sink>>)> {
    let cache = store.empty_cache()?;
    let (mut sinks, mut decider) = (Vec::new(), None);
    for block in &pipeline.sinks {
        let mut sink = block.config.connect(SinkContext { cache: &cache, budget: pipeline.budget }).await?;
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
    let Some(checkpoint) = decide(stored, decider.as_ref())? else {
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
