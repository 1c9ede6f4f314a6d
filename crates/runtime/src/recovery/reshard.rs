//! Makes a shard's first checkpoint from the savepoints of another number of shards.
//!
//! **Invariant.** Every sink is exactly at those savepoints, and each table or partition goes on from its own position.
//!
//! **Crashes.** Nothing changes before every check has passed. Then the old shards are barred, the tables are marked as
//! this one's, the source is prepared, and the checkpoint is stored last. Its lineage follows from the savepoints, so all
//! of that can be repeated.

use std::collections::BTreeSet;

use pipeline_api::{Error, Marker, Result, Shard, TableId};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::restore::{Restore, fence, held};
use crate::checkpoint::{self, Checkpoint, ID_GAP, Savepoint, Store, decide};
use pipeline_plan::config::Pipeline;
use pipeline_flow::{StoredOperators};
use pipeline_storage::Location;
use crate::monitor::Claim;
use pipeline_plan::plan::{Knowledge, Topology, Plan};
use crate::checkpoint::ShardCount;
use pipeline_plan::shard;

/// One of the shards that the savepoint is of, or the whole pipeline.
pub struct Former {
    pub pipeline: Pipeline,
    pub location: Location,
    pub savepoint: Savepoint,
}

fn lineage(formers: &[Former], shard: Shard) -> Uuid {
    let newest = formers.iter().map(|former| former.savepoint.newest());
    let text = newest.fold(shard.label(), |text, newest| format!("{text} {} {}", newest.lineage, newest.id));
    Uuid::from_slice(&Sha256::digest(text)[..16]).unwrap_or_default()
}

fn has_run(location: &Location) -> Error {
    Error::fatal(format!(
        "this shard has already started from savepoint {location}, and its state is missing\n  fix: restore that state, or use a later savepoint"
    ))
}

impl Former {
    /// The checkpoint that its sinks are at. `heir` is the new shard's lineage.
    async fn last_checkpoint(&self, store: &Store, heir: Uuid) -> Result<&Checkpoint> {
        let (Self { pipeline, location, savepoint }, way_out) = (self, "take a savepoint of every shard with `--stop`");
        if Claim::is_held(&pipeline.state)? {
            let former = pipeline.shard().map_or("the unsplit pipeline".to_owned(), |shard| format!("shard {shard}"));
            return Err(Error::fatal(format!("{former} is still running\n  fix: {way_out}")));
        }
        savepoint.check_files(location)?;
        let ahead = || Error::fatal(format!("the sinks are ahead of savepoint {location}\n  fix: {way_out}"));
        let decider = fence(pipeline, store).await?;
        let newest = savepoint.newest();
        if decider.iter().flat_map(|decider| &decider.marker).any(|marker| marker.checkpoint > newest.id) {
            return Err(ahead());
        }
        let base = decide(&savepoint.checkpoints, decider.as_ref())?.unwrap_or(newest);
        for Marker { lineage, .. } in
            held(pipeline, base).await?.markers.iter().filter(|marker| marker.checkpoint > base.id)
        {
            match *lineage {
                own if own == base.lineage => return Err(ahead()),
                own if own == heir => return Err(has_run(location)),
                // Another of the new shards has taken that table.
                _ => {}
            }
        }
        Ok(base)
    }
}

/// Fails if yet another number of shards has gone on from the savepoint. Their checkpoints have ids after `last_id`.
async fn refuse_other_heirs(formers: &[Former], last_id: u64, pipeline: &Pipeline, location: &Location) -> Result<()> {
    let root = pipeline.state_root();
    let mut latest = 0;
    let known = [pipeline.shard(), formers.first().and_then(|former| former.pipeline.shard())];
    let is_other = |other: &Option<Shard>| known.iter().all(|own| own.map(|own| own.count) != other.map(|s| s.count));
    for shard in ShardCount::members(ShardCount::read(root)?).into_iter().filter(is_other) {
        latest = latest.max(checkpoint::newest(&checkpoint::shard_folder(root, shard))?.map_or(0, |newest| newest.id));
    }
    for sink in &pipeline.sinks {
        let others = sink.config.other_splits().await?.into_iter().filter(|(shard, _)| is_other(shard));
        latest = others.map(|(_, marker)| marker.checkpoint).fold(latest, u64::max);
    }
    (latest <= last_id).then_some(()).ok_or_else(|| {
        Error::fatal(format!(
            "another number of shards has gone on from savepoint {location}\n  fix: take a savepoint of those with `--stop`"
        ))
    })
}

pub async fn install(restore: &Restore, formers: &[Former], pipeline: &Pipeline, store: &Store) -> Result<()> {
    let (Some(sharding), location) = (&pipeline.sharding, &restore.location) else { return Ok(()) };
    let shard = sharding.split.shard;
    let lineage = lineage(formers, sharding.split.shard);
    if let Some(newest) = store.load()?.last() {
        return restore.check_lineage(store, newest, lineage);
    }
    if let Some(marker) = fence(pipeline, store).await?.and_then(|decider| decider.marker) {
        let foreign =
            marker.foreign("this shard's marker topic", None).fix("if that is of an earlier split, delete the topic");
        return Err(if marker.lineage == lineage { has_run(location) } else { foreign.into() });
    }
    let last_id = formers.iter().map(|former| former.savepoint.newest().id).max().unwrap_or(0);
    refuse_other_heirs(formers, last_id, pipeline, location).await?;
    let mut bases = Vec::new();
    for former in formers {
        bases.push(former.last_checkpoint(store, lineage).await?);
        restore.orphans(pipeline, bases[bases.len() - 1])?;
    }
    let plans: Vec<Plan> = bases.iter().map(|base| Plan::restore(&base.plan)).collect();
    let captured: BTreeSet<&TableId> = plans.iter().flat_map(|plan| &plan.captured).collect();
    let (own, elsewhere): (Vec<TableId>, Vec<TableId>) =
        captured.into_iter().cloned().partition(|id| sharding.is_by_partition || sharding.split.has_table(id));
    let topology = Topology::new(pipeline, &own, Knowledge::Doubtful, &mut Vec::new());
    let elsewhere = BTreeSet::from_iter(elsewhere);
    if !sharding.is_by_partition {
        let problems = sharding.check(pipeline, &own, &elsewhere, Knowledge::Running);
        problems.into_iter().find(|problem| problem.is_error()).map_or(Ok(()), Err)?;
    }
    let (plan, targets) = Plan::inherit(&plans, &topology)?;
    let operators = StoredOperators::inherit(bases.iter().map(|base| &base.operators), sharding, &topology)?;
    let sources: Vec<_> = bases.iter().map(|base| base.source.clone()).collect();
    pipeline.source.inherit(&sources, false).await?;

    ShardCount { count: shard.count }.replace(&sharding.root)?;
    store.skip_to(last_id + ID_GAP);
    let mut checkpoint = Checkpoint {
        lineage,
        plan: plan.store(),
        elsewhere,
        dead_letters: bases
            .iter()
            .skip(shard.index as usize)
            .step_by(shard.count as usize)
            .map(|base| base.dead_letters)
            .sum(),
        source: pipeline.source.inherit(&sources, true).await?,
        ..Checkpoint::first(store.next_id(), &pipeline.name)
    };
    for sink in &pipeline.sinks {
        let saved: Vec<_> = bases.iter().filter_map(|base| base.sinks.get(&sink.key)).collect();
        let state = sink.config.inherit(&saved, &targets, lineage, &store.empty_cache()?).await?;
        checkpoint.sinks.extend((!state.is_null()).then(|| (sink.key.clone(), state)));
    }
    for (former, base) in formers.iter().zip(&bases) {
        let mut files = base.files.iter().filter(|file| operators.logs().any(|name| file.is_named(name)));
        files.try_for_each(|file| file.fetch(&former.location, &store.work))?;
    }
    pipeline_api::fault::point("resharded");
    tracing::info!("shard {shard} takes its part of savepoint {location}");
    store.store(&mut Checkpoint { operators, ..checkpoint }, &store.open_files()?).map(drop)
}
