//! Keeps the source's snapshots in step with the plan.

use std::collections::{BTreeSet, HashSet};

use pipeline_api::{Code, Error, Resnapshot, Result, RowSet, Source, TableId, now_micros};
use pipeline_flow::Flow;
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{History, Plan, ReplacedInput};

use super::run::Run;
use super::spools::Spools;

/// The source's ability to read a table again, or the error that refuses it.
pub fn resnapshots<'a>(source: &'a mut dyn Source, table: &TableId) -> Result<&'a mut dyn Resnapshot> {
    let refusal = || Error::new(Code::Unsupported, format!("this source cannot copy {table} again")).of_table(table);
    source.as_resnapshot().ok_or_else(refusal)
}

/// Starts the re-snapshots that a sink needs for a new default or a change of type, and then tells the plan which tables are rebuilt.
/// Every other re-snapshot must have been asked for.
pub fn follow_rebuilds(
    run: &Run,
    source: &mut dyn Source,
    spools: &Spools,
    previous: &History,
    plan: &mut Plan,
) -> Result<()> {
    let copies = source.copies();
    let Some(snapshots) = source.as_resnapshot() else { return Ok(()) };
    for rename in snapshots.take_renames() {
        let needs_read = snapshots.unfinished().contains(&rename.to);
        // A sink that renames its table has the rows already, so a first snapshot would double them.
        if plan.rename(&run.pipeline, previous, &rename, needs_read)
            && copies.iter().any(|copy| copy.table == rename.to)
        {
            snapshots.cancel_copy(&rename.to);
            snapshots.copy_again(&rename.to)?;
        }
    }
    for (id, rows) in snapshots.parts() {
        if spools.delays(&id) || !plan.can_take_part(&run.pipeline, &id, &rows) {
            tracing::warn!("copying all of {id} again, because its rules or sinks cannot tell that part from the rest");
            snapshots.repair(&id, &RowSet::all())?;
        }
    }
    let mut unfilled = BTreeSet::new();
    for default in snapshots.take_defaults() {
        let id = default.table.clone();
        let is_filled = !spools.delays(&id) && plan.fill(&run.pipeline, previous, default);
        if !is_filled && !run.pipeline.source.table_properties(&id).is_append_only {
            unfilled.insert(id);
        }
    }
    for id in &unfilled {
        snapshots.read_default(id)?;
    }
    for id in plan.restart_retyped(&run.pipeline, previous) {
        tracing::warn!("copying {id} again, because a sink cannot give its old rows a column's new type");
        snapshots.backfill(&id)?;
    }

    let delivered_until = run.monitor.figures().status.delivered_until;
    let delivered_until = delivered_until.map_or_else(now_micros, |seconds| (seconds * 1e6) as i64);
    let mut unfinished = snapshots.unfinished();
    unfinished.extend(spools.unfinished().filter(|id| run.pipeline.sources.of(id).properties.can_copy()).cloned());
    plan.follow_rebuilds(&run.pipeline, previous, &unfinished, &snapshots.take_altered(), delivered_until);
    Ok(())
}

/// Gives up the snapshots of renamed tables that no sink needs. `refused` are the targets that some sink has not renamed.
pub fn follow_renames(source: &mut dyn Source, plan: &Plan, refused: &HashSet<TableId>) {
    let Some(snapshots) = source.as_resnapshot() else { return };
    for (_, target) in plan.renamed_everywhere().filter(|(id, _)| !refused.contains(id)) {
        target.origins.iter().for_each(|origin| snapshots.cancel_copy(origin));
    }
}

/// A backfill's rows reach no operator. So it becomes a repair where a join holds rows that lack the new column.
pub fn follow_joins(source: &mut dyn Source, flow: &Flow) -> Result<()> {
    let Some(snapshots) = source.as_resnapshot() else { return Ok(()) };
    for id in snapshots.backfills().iter().filter(|id| flow.lacks_column_of(id)) {
        snapshots.repair(id, &RowSet::all())?;
    }
    Ok(())
}

/// A source of a list does not know what other sources have delivered. So its first snapshot of such a table must become a
/// re-snapshot, which replaces their rows. `arrivals` are the tables that the source has not had in the last plan.
pub fn follow_arrivals<'a>(
    source: &mut dyn Source,
    previous: &History,
    arrivals: impl Iterator<Item = &'a TableId>,
) -> Result<()> {
    let copied = BTreeSet::from_iter(source.copies().into_iter().map(|copy| copy.table));
    let Some(snapshots) = source.as_resnapshot() else { return Ok(()) };
    let first_snapshots = &copied - &snapshots.unfinished();
    for id in arrivals.filter(|id| first_snapshots.contains(id) && previous.has_delivered(id)) {
        tracing::info!("the sinks have had {id} from another source, so its copy replaces those rows");
        snapshots.cancel_copy(id);
        snapshots.copy_anew(id, true)?;
    }
    Ok(())
}

/// Stops the snapshots of the tables that `next` holds back, and starts those that the step from `previous` calls for.
pub fn follow(pipeline: &Pipeline, source: &mut dyn Source, previous: &History, next: &History) -> Result<()> {
    if let Some(snapshots) = source.as_resnapshot() {
        for held_back in next.masks.held_back() {
            snapshots.cancel_copy(&held_back.table);
        }
    }
    for id in next.captured.iter().filter(|id| previous.masks.holds_back(id)) {
        tracing::info!("{id} is no longer held back, and is copied");
        resnapshots(source, id)?.copy_anew(id, previous.has_delivered(id))?;
    }
    if pipeline.sources.is_list() {
        follow_arrivals(source, previous, next.captured.difference(&previous.captured))?;
    }

    let replaced = next.replaced_inputs(previous).map(|ReplacedInput { table, column }| {
        (table, format!("its transform reads {column}, and another column has taken that name"))
    });
    let cause = "a column of its key has a new name or type, and records are known by their keys";
    // No later record of an append-only table takes an earlier one back.
    let is_updated = |table: &&TableId| !pipeline.source.table_properties(table).is_append_only;
    let respelt =
        next.respelt_keys(pipeline, previous).into_iter().filter(is_updated).map(|table| (table, cause.to_owned()));
    for (id, cause) in replaced.chain(respelt) {
        let properties = pipeline.sources.of(id).properties;
        if !properties.can_copy() || properties.is_stateless() {
            // A declared table changes only with the file, which is an edit.
        } else if properties.starts_whole() {
            tracing::warn!("copying {id} again, because {cause}");
            resnapshots(source, id)?.repair(id, &RowSet::all())?;
        } else {
            tracing::warn!(
                "old rows of {id} may differ from the source, because {cause}. `pipeline resnapshot FILE {id}` copies it"
            );
        }
    }
    Ok(())
}
