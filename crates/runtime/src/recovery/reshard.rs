//! Makes a shard's first checkpoint from the savepoints of another number of shards.
//!
//! **Invariant.** Every sink is exactly at those savepoints, and each table or partition goes on from its own position.
//!
//! **Crashes.** Nothing changes before every check has passed. Then the old shards are barred, the tables are marked as
//! this one's, the source is prepared, and the checkpoint is stored last. Its lineage follows from the savepoints, so all
//! of that can be repeated.

use std::collections::BTreeSet;

use pipeline_api::{Code, Error, Problem, Result, Shard, SinkSharding, SourceSharding, TableId, fault};
use pipeline_flow::StoredOperators;
use pipeline_plan::config::{Pipeline, Sharding, SinkBlock};
use pipeline_plan::plan::{History, Inherited, Knowledge, Topology};
use pipeline_plan::shard;
use pipeline_storage::Location;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::markers::{decided, fence, marked_tables};
use super::savepoint::{FormerShard, Part, Restore};
use crate::checkpoint::{self, Checkpoint, Decider, ID_GAP, ShardCount, Store, decide};
use crate::monitor::StatusFile;

const STOP_ALL: &str = "take a savepoint of every shard with `--stop`";

pub async fn install(restore: &Restore, formers: &[FormerShard], pipeline: &Pipeline, store: &Store) -> Result<()> {
    let Some(sharding) = &pipeline.sharding else { return Ok(()) };
    let shard = sharding.assignment.shard;
    let lineage = lineage(formers, shard);
    if let Some(newest) = store.load()?.last() {
        return restore.check_lineage(store, newest, lineage);
    }

    refuse_earlier_start(pipeline, store, lineage, &restore.location).await?;
    let last_id = formers.iter().map(|former| former.part.savepoint.newest().id).max().unwrap_or(0);
    refuse_other_successors(formers, last_id, pipeline, &restore.location).await?;
    let mut bases = Vec::new();
    for former in formers {
        let base = last_checkpoint(former, store, lineage).await?;
        restore.orphans(pipeline, base)?;
        if let Some((id, _)) = base.spools.first() {
            let message = format!("the changes of {id} were waiting at the savepoint, since it was paused");
            let fix = "let it catch up with the former number of shards, and take another savepoint";
            return Err(Error::new(Code::InvalidRequest, message).with_fix(fix));
        }
        let mut behind = base.queues.iter().filter(|(_, queue)| !queue.is_empty()).map(|(key, _)| key);
        if let Some(key) = behind.next().or(base.ahead.keys().next()) {
            let message = format!("the {key} sink was not level with the others at the savepoint");
            let fix = "let it catch up with the former number of shards, and take another savepoint with `--stop`";
            return Err(Error::new(Code::InvalidRequest, message).with_fix(fix));
        }
        bases.push(base);
    }
    let share = Share::of(pipeline, sharding, &bases)?;
    let source = shardable_source(pipeline)?;
    let source_states: Vec<_> = bases.iter().map(|base| base.source.clone()).collect();
    source.check_inherit(&source_states).await?;

    ShardCount { count: shard.count }.replace(&sharding.root)?;
    store.skip_to(last_id + ID_GAP);
    // Each former shard's count goes to exactly one new shard, so that the sum stays.
    let counted = bases.iter().skip(shard.index as usize).step_by(shard.count as usize);
    let mut checkpoint = Checkpoint {
        lineage,
        plan: share.history.store().into(),
        elsewhere: share.elsewhere,
        operators: share.operators,
        rejected: counted.clone().flat_map(|base| base.rejected.clone()).collect(),
        dead_letters: counted.map(|base| base.dead_letters).sum(),
        source: source.inherit(&source_states).await?,
        ..Checkpoint::first(store.next_id(), &pipeline.name)
    };
    for sink in &pipeline.sinks {
        let saved: Vec<_> = bases.iter().filter_map(|base| base.sinks.get(&sink.key)).collect();
        let state = shardable_sink(sink)?.inherit(&saved, &share.targets, lineage, &store.empty_cache()?).await?;
        if !state.is_null() {
            checkpoint.sinks.insert(sink.key.clone(), state);
        }
    }
    for (former, base) in formers.iter().zip(&bases) {
        for file in &base.files {
            if checkpoint.operators.files().any(|name| file.is_named(name)) {
                file.fetch(&former.part.location, &store.work)?;
            }
        }
    }

    fault::point("resharded");
    tracing::info!("shard {shard} takes its part of savepoint {}", restore.location);
    store.store(&mut checkpoint, &store.open_files()?).map(drop)
}

/// What one new shard takes over from the former ones.
struct Share {
    history: History,
    /// Its tables after the routes.
    targets: BTreeSet<TableId>,
    /// The source's tables that go to other shards.
    elsewhere: BTreeSet<TableId>,
    operators: StoredOperators,
}

impl Share {
    fn of(pipeline: &Pipeline, sharding: &Sharding, bases: &[&Checkpoint]) -> Result<Self> {
        let histories: Vec<History> = bases.iter().map(|base| History::restore(&base.plan)).collect();
        let captured: BTreeSet<&TableId> = histories.iter().flat_map(|history| &history.captured).collect();
        let is_own = |id: &TableId| sharding.is_by_partition || sharding.assignment.has_table(id);
        let (own, elsewhere): (Vec<TableId>, Vec<TableId>) = captured.into_iter().cloned().partition(is_own);
        let elsewhere = BTreeSet::from_iter(elsewhere);
        let problems = shard::check_tables(pipeline, &own, &elsewhere, Knowledge::Running);
        if let Some(problem) = problems.into_iter().find(Problem::is_error) {
            return Err(problem.into());
        }

        let topology = Topology::new(pipeline, &own, Knowledge::Doubtful, &mut Vec::new());
        let Inherited { history, targets } = History::inherit(&histories, &topology)?;
        let operators = StoredOperators::inherit(bases.iter().map(|base| &base.operators), sharding, &topology)?;
        Ok(Self { history, targets, elsewhere, operators })
    }
}

fn shardable_source(pipeline: &Pipeline) -> Result<&dyn SourceSharding> {
    pipeline.source.as_shardable().ok_or_else(|| Error::new(Code::Unsupported, "this source has no shards"))
}

fn shardable_sink(sink: &SinkBlock) -> Result<&dyn SinkSharding> {
    sink.config
        .as_shardable()
        .ok_or_else(|| Error::new(Code::Unsupported, format!("the {} sink has no shards", sink.key)))
}

fn lineage(formers: &[FormerShard], shard: Shard) -> Uuid {
    let mut text = shard.label();
    for former in formers {
        let newest = former.part.savepoint.newest();
        text += &format!(" {} {}", newest.lineage, newest.id);
    }
    Uuid::from_slice(&Sha256::digest(text)[..16]).unwrap_or_default()
}

fn already_started(location: &Location) -> Error {
    let message = format!("this shard has already started from savepoint {location}, and its state is missing");
    Error::new(Code::StateMismatch, message).with_fix("restore that state, or use a later savepoint")
}

/// Fails if this shard, which has no state, has a marker.
async fn refuse_earlier_start(pipeline: &Pipeline, store: &Store, lineage: Uuid, location: &Location) -> Result<()> {
    let deciders = fence(pipeline, store).await?;
    let Some(marker) = decided(&deciders).next() else { return Ok(()) };
    if marker.lineage == lineage {
        return Err(already_started(location));
    }
    let foreign = marker.foreign("this shard's place for markers", None);
    Err(foreign.fix("if that is of an earlier split, delete the topic, or the row, that has its marker").into())
}

/// Fails if yet another number of shards has gone on from the savepoint. Their checkpoints have ids after `last_id`.
async fn refuse_other_successors(
    formers: &[FormerShard],
    last_id: u64,
    pipeline: &Pipeline,
    location: &Location,
) -> Result<()> {
    let count = |shard: Option<Shard>| shard.map(|shard| shard.count);
    let known_counts = [count(pipeline.shard()), count(formers.first().and_then(|former| former.pipeline.shard()))];
    let is_other = |shard: Option<Shard>| !known_counts.contains(&count(shard));

    let root = pipeline.state_root();
    let mut latest = 0;
    for shard in ShardCount::members(ShardCount::read(root)?) {
        if is_other(shard)
            && let Some(newest) = checkpoint::newest(&shard::folder(root, shard))?
        {
            latest = latest.max(newest.id);
        }
    }
    for sink in &pipeline.sinks {
        for (shard, marker) in shardable_sink(sink)?.other_splits().await? {
            if is_other(shard) {
                latest = latest.max(marker.checkpoint);
            }
        }
    }

    if latest > last_id {
        let message = format!("another number of shards has gone on from savepoint {location}");
        return Err(Error::new(Code::StateMismatch, message).with_fix("take a savepoint of those with `--stop`"));
    }
    Ok(())
}

/// The checkpoint that a former shard's sinks are at. `successor` is the new shard's lineage.
async fn last_checkpoint<'a>(former: &'a FormerShard, store: &Store, successor: Uuid) -> Result<&'a Checkpoint> {
    let FormerShard { pipeline, part: Part { savepoint, location } } = former;
    if StatusFile::is_running(&pipeline.state)? {
        let name = pipeline.shard().map_or("the unsplit pipeline".to_owned(), |shard| format!("shard {shard}"));
        return Err(Error::new(Code::AlreadyRunning, format!("{name} is still running")).with_fix(STOP_ALL));
    }
    savepoint.check_files(location)?;

    let sinks_are_ahead =
        || Error::new(Code::StateMismatch, format!("the sinks are ahead of savepoint {location}")).with_fix(STOP_ALL);
    let deciders = fence(pipeline, store).await?;
    let newest = savepoint.newest();
    if decided(&deciders).any(|marker| marker.checkpoint > newest.id) {
        return Err(sinks_are_ahead());
    }

    let base = decide(&savepoint.checkpoints, Decider::of(&deciders, &savepoint.checkpoints))?.unwrap_or(newest);
    let tables = marked_tables(pipeline, base).await?;
    // A later marker of any other lineage means that another of the new shards has taken that table.
    for marker in tables.all().filter(|marker| marker.checkpoint > base.id) {
        if marker.lineage == base.lineage {
            return Err(sinks_are_ahead());
        }
        if marker.lineage == successor {
            return Err(already_started(location));
        }
    }
    Ok(base)
}
