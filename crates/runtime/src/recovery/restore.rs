//! Puts a savepoint into the state, from which the run then recovers as it always does.
//!
//! **Invariant.** A checkpoint is put there only if the sinks are at it, or if the user has asked to go back to it.
//!
//! **Crashes.** Its files come first and the checkpoint last, so a restore that is cut short is simply repeated. A rewind
//! changes the source and the sinks only once its checkpoint is stored, and is finished by any later run.

use std::collections::BTreeSet;

use pipeline_api::{Code, Error, Marker, Result};
use pipeline_plan::config::Pipeline;

use super::apart::{NO_BASIS, OTHER_PLAN, PART_OF_COMMIT, SinkMarkers};
use super::edits::{Consent, OnEdit};
use super::inspect::inspect;
use super::markers::{MarkedTables, decided, fence, marked_tables};
use super::problems::{Reporter, stop_at_errors};
use super::savepoint::{Opened, Part, Restore};
use super::{reshard, rewind, sink_keys};
use crate::checkpoint::{Checkpoint, Decider, ID_GAP, Request, Rewind, Savepoint, ShardCount, Store, decide};

impl Restore {
    pub(crate) async fn install(
        &self,
        pipeline: &Pipeline,
        store: &Store,
        on_edit: OnEdit,
        report: &Reporter,
    ) -> Result<()> {
        let Part { mut savepoint, location } = match self.open(pipeline)? {
            Opened::Own(part) => part,
            Opened::Others(mut formers) => {
                for former in &mut formers {
                    sink_keys::rekey_savepoint(&former.pipeline, &mut former.part.savepoint).await?;
                }
                return reshard::install(self, &formers, pipeline, store).await;
            }
        };
        sink_keys::rekey_savepoint(pipeline, &mut savepoint).await?;
        ShardCount::register(pipeline)?;

        let saved = savepoint.newest();
        let stored = store.load()?;
        if let Some(newest) = stored.last() {
            self.check_lineage(store, newest, saved.lineage)?;
            if newest.id > saved.id && !self.rewinds {
                tracing::info!(
                    "the state holds checkpoint {}, which is later than savepoint {location}, so the run continues from that",
                    newest.id
                );
                return leave(self.orphans(pipeline, newest)?, store);
            }
        }

        let orphans = self.orphans(pipeline, saved)?;
        savepoint.check_files(&location)?;
        let deciders = fence(pipeline, store).await?;
        let mut checkpoint = if self.rewinds {
            let checkpoint = self.rewound(pipeline, store, &savepoint, &deciders).await?;
            let request = orphans.clone().unwrap_or_default();
            check_file(pipeline, &checkpoint, Consent { request: &request, on_edit }, report).await?;
            checkpoint
        } else {
            self.continued(pipeline, &savepoint, &deciders).await?
        };

        for file in &checkpoint.files {
            file.fetch(&location, &store.work)?;
        }
        leave(orphans, store)?;
        store.skip_to(checkpoint.id.max(saved.id) + ID_GAP);
        if stored.iter().all(|other| other.id != checkpoint.id) {
            store.store(&mut checkpoint, &store.open_files()?)?;
            store.remove_before(checkpoint.id)?;
        }
        Ok(())
    }

    /// The checkpoint that the sinks are at: the savepoint's own, or a later one that their markers describe.
    async fn continued(
        &self,
        pipeline: &Pipeline,
        savepoint: &Savepoint,
        deciders: &[Decider<'_>],
    ) -> Result<Checkpoint> {
        let saved = savepoint.newest();
        let decider = Decider::of(deciders, &savepoint.checkpoints);
        let is_ahead = decided(deciders).any(|marker| marker.lineage == saved.lineage && marker.checkpoint > saved.id);
        let base = if is_ahead { saved } else { decide(&savepoint.checkpoints, decider)?.unwrap_or(saved) };

        let tables = marked_tables(pipeline, base).await?;
        let markers = SinkMarkers::new(deciders, &tables);
        let Some(last) = markers.last_after(base) else {
            tracing::info!("the sinks are at savepoint {}, and the run continues from it", self.location);
            return Ok(Checkpoint { follows: None, ..base.clone() });
        };

        let continued = match lost_with_state(base) {
            Some(obstacle) => Err(obstacle),
            None if markers.are_apart(base) => markers.continued(pipeline, base, &tables.adopted)?,
            None => together(base, last, &tables, decider)?,
        };
        let checkpoint = continued.map_err(|obstacle| {
            let message = format!(
                "savepoint {} is at checkpoint {}, and the sinks are ahead, at checkpoint {} and {}. The run cannot go on from there: {obstacle}",
                self.location,
                base.id,
                last.checkpoint,
                pipeline.source.describe_position(&last.position)
            );
            Error::new(Code::StateMismatch, message).with_fix(
                "use a later savepoint or the state itself; or go back with `--rewind`, which rolls Iceberg tables back, gives Kafka the changes again, and reads the tables of other sinks again",
            )
        })?;
        tracing::info!("the sinks are ahead of savepoint {}, and the run continues from their markers", self.location);
        let id = last.checkpoint.max(base.id + 1);
        Ok(Checkpoint {
            id,
            follows: None,
            amends: None,
            files: Vec::new(),
            operators: Default::default(),
            rejected: Vec::new(),
            ..checkpoint
        })
    }

    /// A checkpoint that asks for a rewind. This checks that everything can go back, and changes nothing.
    async fn rewound(
        &self,
        pipeline: &Pipeline,
        store: &Store,
        savepoint: &Savepoint,
        deciders: &[Decider<'_>],
    ) -> Result<Checkpoint> {
        let base = savepoint.committed();
        if let Some(marker) = decided(deciders).find(|marker| marker.lineage != base.lineage) {
            return Err(marker.foreign("the sink", Some(base.lineage)).into());
        }
        let rewind = Some(Rewind { kept_log: savepoint.kept_log.clone() });
        let mut checkpoint = Checkpoint { decided_by: None, follows: None, amends: None, rewind, ..base.clone() };
        rewind::check(pipeline, &checkpoint).await?;

        // The new checkpoint must come after every marker that a sink holds.
        let tables = marked_tables(pipeline, base).await?;
        let used_ids = tables.all().chain(decided(deciders)).map(|marker| marker.checkpoint);
        store.skip_to(used_ids.fold(savepoint.newest().id, u64::max) + ID_GAP);
        tracing::info!(
            "going back to savepoint {}, at {}",
            self.location,
            pipeline.source.describe_position(&base.source.position)
        );
        checkpoint.id = store.next_id();
        // A follower goes back to its settled commit, and gets the rest from its queue.
        for queue in checkpoint.queues.values_mut() {
            queue.pending = None;
            queue.settled.marker = None;
            queue.contents.head.checkpoint = checkpoint.id;
        }
        Ok(checkpoint)
    }
}

fn leave(request: Option<Request>, store: &Store) -> Result<()> {
    request.map_or(Ok(()), |request| request.leave(&store.state))
}

/// Runs the checks of a session's start ahead of a rewind, so that a wrong file stops the run before anything goes back.
async fn check_file(pipeline: &Pipeline, rewound: &Checkpoint, consent: Consent<'_>, report: &Reporter) -> Result<()> {
    let mut problems = inspect(pipeline, Some(rewound), consent, &BTreeSet::new()).await?.problems;
    // These are what the rewind repairs, and the source and the sinks have said that they can.
    problems.retain(|problem| !matches!(problem.code, Code::LogLost | Code::DestinationRolledBack));
    stop_at_errors(problems, report)
}

/// What a run that has only `base` would need beside the sinks' later markers, if anything.
fn lost_with_state(base: &Checkpoint) -> Option<&'static str> {
    let mut stands = base.queues.values().flat_map(|queue| queue.stands());
    if base.operators.is_needed() {
        Some("the state of its windows and joins at that point is lost")
    } else if base.has_backlogs || stands.any(|stand| stand.has_backlogs) {
        Some("a topic was being repaired, or a table was being built aside, at the savepoint")
    } else if !base.spools.is_empty() {
        Some("the changes of a paused table were waiting at the savepoint")
    } else {
        None
    }
}

/// The checkpoint of the `last` marker, for sinks that commit together. The inner error says why a run that has only
/// `base` cannot go on from there.
fn together(
    base: &Checkpoint,
    last: &Marker,
    tables: &MarkedTables,
    decider: Option<&Decider>,
) -> Result<Result<Checkpoint, &'static str>> {
    let Some(basis) = &last.basis else { return Ok(Err(NO_BASIS)) };
    if basis.plan != base.digest()? {
        return Ok(Err(OTHER_PLAN));
    }
    let tables_at_last = tables.all().filter(|marker| marker.checkpoint == last.checkpoint).count();
    if tables_at_last < basis.tables || decider.is_some_and(|decider| decider.marker.as_ref() != Some(last)) {
        return Ok(Err(PART_OF_COMMIT));
    }
    let decided_by = decider.map(|decider| decider.key.to_owned());
    let mut checkpoint = Checkpoint { decided_by, ahead: Default::default(), ..tables.adopted.clone() };
    checkpoint.source.position = last.position.clone();
    Ok(Ok(checkpoint))
}
