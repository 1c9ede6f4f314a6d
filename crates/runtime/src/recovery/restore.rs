//! Puts a savepoint into the state, from which the run then recovers as it always does.
//!
//! **Invariant.** A checkpoint is put there only if the sinks are at it, or if the user has asked to go back to it.
//!
//! **Crashes.** Its files come first and the checkpoint last, so a restore that is cut short is simply repeated. A rewind
//! changes the source and the sinks only once its checkpoint is stored, and is finished by any later run.

use pipeline_api::{Error, Marker, Result, Shard, SinkContext, TableId};
use uuid::Uuid;

use super::inspect::inspect;
use super::recover::check;
use super::reshard::{self, Former};
use super::{Run, sink_keys};
use crate::checkpoint::{Checkpoint, Decider, ID_GAP, Request, Rewind, Savepoint, Store, decide};
use pipeline_plan::config::Pipeline;
use pipeline_storage::Location;
use pipeline_plan::plan::{Kind, Plan, Verdict};
use crate::checkpoint::ShardCount;
use pipeline_plan::shard;

pub struct Restore {
    pub location: Location,
    pub rewinds: bool,
    /// The state of a window or a join that the file lacks may be dropped.
    pub may_drop_state: bool,
    /// Reads the file again, for another shard or for none.
    pub reload: Box<dyn Fn(Option<Shard>) -> Result<Pipeline> + Send + Sync>,
}

pub enum Opened {
    /// With the folder that it is in.
    Own(Savepoint, Location),
    /// Of another number of shards.
    Others(Vec<Former>),
}

/// What the sinks that mark their tables hold.
pub struct Held {
    pub markers: Vec<Marker>,
    /// The savepoint's checkpoint, with those sinks taken as they are.
    adopted: Checkpoint,
}

impl Restore {
    /// It needs no state, so a wrong path costs no running instance its place.
    pub fn open(&self, pipeline: &Pipeline) -> Result<Opened> {
        let root = &self.location;
        let census = ShardCount::read(&self.location)?;
        let open = |shard: Option<Shard>| {
            let (savepoint, location) = checkpoint::open_savepoint(root, shard)?;
            let name = &savepoint.newest().pipeline;
            if *name != pipeline.name {
                return Err(Error::fatal(format!(
                    "savepoint {location} is of pipeline {name}\n  fix: set `pipeline.name: {name}`"
                )));
            }
            Ok((savepoint, location))
        };
        let refusal = match (pipeline.shard(), census) {
            (shard, census) if shard.map(|shard| shard.count) == census.map(|census| census.count) => {
                return open(shard).map(|(savepoint, location)| Opened::Own(savepoint, location));
            }
            (None, _) => "is of shards\n  fix: add `--shard`; one instance for everything is `--shard 0/1`",
            _ if self.rewinds => "is of another number of shards\n  fix: rewind with that number first",
            _ => {
                let former = |shard| {
                    open(shard).and_then(|(savepoint, location)| {
                        Ok(Former { pipeline: (self.reload)(shard)?, location, savepoint })
                    })
                };
                return ShardCount::members(census).into_iter().map(former).collect::<Result<_>>().map(Opened::Others);
            }
        };
        Err(Error::fatal(format!("savepoint {root} {refusal}")))
    }

    /// `lineage` is that of a state which comes from the savepoint.
    pub fn check_lineage(&self, store: &Store, newest: &Checkpoint, lineage: Uuid) -> Result<()> {
        (newest.lineage == lineage).then_some(()).ok_or_else(|| {
            Error::fatal(format!(
                "the state in {} is of another first start than savepoint {}\n  fix: move that state away, or choose another `state.dir`",
                store.state, self.location
            ))
        })
    }

    pub async fn install(&self, run: &Run, store: &Store) -> Result<()> {
        let pipeline = &*run.pipeline;
        let (mut savepoint, location) = match self.open(pipeline)? {
            Opened::Own(savepoint, location) => (savepoint, location),
            Opened::Others(mut formers) => {
                for former in &mut formers {
                    sink_keys::rekey_savepoint(&former.pipeline, &mut former.savepoint).await?;
                }
                return reshard::install(self, &formers, pipeline, store).await;
            }
        };
        sink_keys::rekey_savepoint(pipeline, &mut savepoint).await?;
        let savepoint = &savepoint;
        let location = &location;
        ShardCount::check(pipeline, true)?;
        let saved = savepoint.newest();
        let stored = store.load()?;
        stored.last().map_or(Ok(()), |newest| self.check_lineage(store, newest, saved.lineage))?;
        match stored.last() {
            Some(newest) if newest.id > saved.id && !self.rewinds => {
                tracing::info!(
                    "the state holds checkpoint {}, which is later than savepoint {location}, so the run continues from that",
                    newest.id
                );
                return self.orphans(pipeline, newest)?.map_or(Ok(()), |request| request.leave(&store.state));
            }
            _ => {}
        }
        let orphans = self.orphans(pipeline, saved)?;
        savepoint.check_files(location)?;
        let decider = fence(pipeline, store).await?;
        let mut checkpoint = if self.rewinds {
            self.rewound(pipeline, store, savepoint, decider.and_then(|decider| decider.marker)).await?
        } else {
            self.continued(pipeline, savepoint, decider).await?
        };
        if self.rewinds {
            let mut problems =
                inspect(pipeline, Some(&checkpoint), (orphans.as_ref().unwrap_or(&Request::default()), run.on_edit))
                    .await?
                    .problems;
            // These are what the rewind repairs, and the source and the sinks have said that they can.
            problems.retain(|problem| !problem.message.starts_with("the changes after"));
            problems.retain(|problem| !problem.message.contains("it has been rolled back"));
            check(run, problems)?;
        }
        checkpoint.files.iter().try_for_each(|file| file.fetch(location, &store.work))?;
        orphans.map_or(Ok(()), |request| request.leave(&store.state))?;
        store.skip_to(checkpoint.id.max(saved.id) + ID_GAP);
        if stored.iter().all(|other| other.id != checkpoint.id) {
            store.store(&mut checkpoint, &store.open_files()?)?;
            store.remove_before(checkpoint.id)?;
        }
        Ok(())
    }

    /// The request that drops the state which no window or join of the file owns.
    pub fn orphans(&self, pipeline: &Pipeline, checkpoint: &Checkpoint) -> Result<Option<Request>> {
        let names = Plan::restore(&checkpoint.plan).recipes().states.into_keys();
        let tables: Vec<TableId> =
            names.filter(|name| pipeline.operators.iter().all(|operator| operator.name != *name)).collect();
        if !tables.is_empty() && !self.may_drop_state {
            let names: Vec<String> = tables.iter().map(TableId::to_string).collect();
            return Err(Error::fatal(format!(
                "savepoint {} holds the state of {}, and the file has no window or join of that name\n  fix: put it back, or drop that state with `--allow-non-restored-state`",
                self.location,
                names.join(", ")
            )));
        }
        Ok((!tables.is_empty()).then(|| Request { tables: tables.into_iter().collect(), skip_log: false }))
    }

    async fn continued(
        &self,
        pipeline: &Pipeline,
        savepoint: &Savepoint,
        decider: Option<Decider<'_>>,
    ) -> Result<Checkpoint> {
        let saved = savepoint.newest();
        let marker = decider.as_ref().and_then(|decider| decider.marker.clone());
        let is_ahead = |marker: &Marker| marker.lineage == saved.lineage && marker.checkpoint > saved.id;
        let base = match marker.as_ref().is_some_and(is_ahead) {
            true => saved,
            false => decide(&savepoint.checkpoints, decider.as_ref())?.unwrap_or(saved),
        };
        let Held { markers, adopted } = held(pipeline, base).await?;
        let Some(last) = markers
            .iter()
            .chain(&marker)
            .max_by_key(|marker| marker.checkpoint)
            .filter(|last| last.checkpoint > base.id)
        else {
            tracing::info!("the sinks are at savepoint {}, and the run continues from it", self.location);
            return Ok(Checkpoint { follows: None, ..base.clone() });
        };
        let holders = markers.iter().filter(|marker| marker.checkpoint == last.checkpoint).count();
        let obstacle = match &last.basis {
            _ if !base.operators.is_empty() => "the state of its windows and joins at that point is lost",
            None => "a snapshot was under way at that point, or it had windows or joins",
            Some(basis) if basis.plan != base.digest()? => {
                "a snapshot has ended, or tables or rules have changed, since the savepoint"
            }
            Some(basis) if holders < basis.tables || (decider.is_some() && marker.as_ref() != Some(last)) => {
                "that checkpoint has reached only some of them"
            }
            Some(_) => {
                tracing::info!(
                    "the sinks are ahead of savepoint {}, and the run continues from their markers",
                    self.location
                );
                let mut checkpoint = adopted;
                let decided_by = decider.map(|decider| decider.key.to_owned());
                checkpoint.source.position = last.position.clone();
                return Ok(Checkpoint {
                    id: last.checkpoint,
                    decided_by,
                    follows: None,
                    files: Vec::new(),
                    ..checkpoint
                });
            }
        };
        Err(Error::fatal(format!(
            "savepoint {} is at checkpoint {}, and the sinks are ahead, at checkpoint {} and {}. The run cannot go on from there: {obstacle}\n  \
             fix: use a later savepoint or the state itself; or go back with `--rewind`, which rolls Iceberg tables back and gives Kafka the changes again",
            self.location, base.id, last.checkpoint, last.position
        )))
    }

    /// Checks that everything can go back, and changes nothing.
    async fn rewound(
        &self,
        pipeline: &Pipeline,
        store: &Store,
        savepoint: &Savepoint,
        marker: Option<Marker>,
    ) -> Result<Checkpoint> {
        let base = savepoint.committed();
        let kept_log = savepoint.kept_log.clone();
        if let Some(marker) = marker.as_ref().filter(|marker| marker.lineage != base.lineage) {
            return Err(marker.foreign("the marker topic", Some(base.lineage)).into());
        }
        let mut checkpoint =
            Checkpoint { decided_by: None, follows: None, rewind: Some(Rewind { kept_log }), ..base.clone() };
        rewind(pipeline, &mut checkpoint, false).await?;
        let used = held(pipeline, base).await?.markers.into_iter().chain(marker).map(|marker| marker.checkpoint);
        store.skip_to(used.fold(savepoint.newest().id, u64::max) + ID_GAP);
        tracing::info!("going back to savepoint {}, at {}", self.location, base.source.position);
        Ok(Checkpoint { id: store.next_id(), ..checkpoint })
    }
}

/// Brings the source and the sinks back to a checkpoint that asks for it. Unless it `applies`, it only checks.
pub async fn rewind(pipeline: &Pipeline, checkpoint: &mut Checkpoint, applies: bool) -> Result<()> {
    let Some(Rewind { kept_log }) = &checkpoint.rewind else { return Ok(()) };
    let all: Vec<_> = checkpoint.sinks.values().cloned().collect();
    pipeline.source.rewind(&checkpoint.source, kept_log.as_deref(), applies).await?;
    for sink in &pipeline.sinks {
        if let Some(saved) = checkpoint.sinks.get_mut(&sink.key) {
            *saved = sink.config.rewind(saved, &all, checkpoint.lineage, applies).await?;
        }
    }
    Ok(())
}

/// Makes sure that the deciding sink's marker is its last.
pub async fn fence<'a>(pipeline: &'a Pipeline, store: &Store) -> Result<Option<Decider<'a>>> {
    let Some(block) = pipeline.sinks.iter().find(|sink| sink.config.decides()) else { return Ok(None) };
    let context = SinkContext { cache: &store.empty_cache()?, budget: pipeline.budget, claims: Default::default() };
    let mut sink = block.config.connect(context).await?;
    Ok(Some(Decider { key: &block.key, marker: sink.committed_marker().await? }))
}

pub async fn held(pipeline: &Pipeline, base: &Checkpoint) -> Result<Held> {
    let mut held = Held { markers: Vec::new(), adopted: base.clone() };
    for sink in &pipeline.sinks {
        if let Some(saved) = held.adopted.sinks.get_mut(&sink.key) {
            let (markers, state) =
                sink.config.adopt(saved, matches!(sink.policy.verdict(Kind::TruncateTable), Verdict::Skip)).await?;
            held.markers.extend(markers);
            *saved = state;
        }
    }
    Ok(held)
}
