//! Puts a savepoint into the state, from which the run then recovers as it always does.
//!
//! **Invariant.** A checkpoint is put there only if the sinks are at it, or if the user has asked to go back to it.
//!
//! **Crashes.** Its files come first and the checkpoint last, so a restore that is cut short is simply repeated. A rewind
//! changes the source and the sinks only once its checkpoint is stored, and is finished by any later run.

use pipeline_api::{Code, Error, Marker, Result};
use pipeline_plan::config::Pipeline;

use super::edits::{Consent, OnEdit};
use super::inspect::inspect;
use super::markers::{MarkedTables, fence, marked_tables};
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
        let decider = fence(pipeline, store).await?;
        let mut checkpoint = if self.rewinds {
            let marker = decider.and_then(|decider| decider.marker);
            let checkpoint = self.rewound(pipeline, store, &savepoint, marker).await?;
            let request = orphans.clone().unwrap_or_default();
            check_file(pipeline, &checkpoint, Consent { request: &request, on_edit }, report).await?;
            checkpoint
        } else {
            self.continued(pipeline, &savepoint, decider).await?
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
        decider: Option<Decider<'_>>,
    ) -> Result<Checkpoint> {
        let saved = savepoint.newest();
        let decided = decider.as_ref().and_then(|decider| decider.marker.as_ref());
        let is_ahead = decided.is_some_and(|marker| marker.lineage == saved.lineage && marker.checkpoint > saved.id);
        let base = if is_ahead { saved } else { decide(&savepoint.checkpoints, decider.as_ref())?.unwrap_or(saved) };

        let MarkedTables { markers, mut adopted } = marked_tables(pipeline, base).await?;
        let last = markers.iter().chain(decided).max_by_key(|marker| marker.checkpoint);
        let Some(last) = last.filter(|last| last.checkpoint > base.id) else {
            tracing::info!("the sinks are at savepoint {}, and the run continues from it", self.location);
            return Ok(Checkpoint { follows: None, ..base.clone() });
        };

        if let Some(obstacle) = obstacle(base, last, &markers, decider.as_ref())? {
            let message = format!(
                "savepoint {} is at checkpoint {}, and the sinks are ahead, at checkpoint {} and {}. The run cannot go on from there: {obstacle}",
                self.location,
                base.id,
                last.checkpoint,
                pipeline.source.describe_position(&last.position)
            );
            return Err(Error::new(Code::StateMismatch, message).with_fix(
                "use a later savepoint or the state itself; or go back with `--rewind`, which rolls Iceberg tables back and gives Kafka the changes again",
            ));
        }
        tracing::info!("the sinks are ahead of savepoint {}, and the run continues from their markers", self.location);
        adopted.source.position = last.position.clone();
        let decided_by = decider.as_ref().map(|decider| decider.key.to_owned());
        Ok(Checkpoint { id: last.checkpoint, decided_by, follows: None, files: Vec::new(), ..adopted })
    }

    /// A checkpoint that asks for a rewind. This checks that everything can go back, and changes nothing.
    async fn rewound(
        &self,
        pipeline: &Pipeline,
        store: &Store,
        savepoint: &Savepoint,
        decided: Option<Marker>,
    ) -> Result<Checkpoint> {
        let base = savepoint.committed();
        if let Some(marker) = decided.as_ref().filter(|marker| marker.lineage != base.lineage) {
            return Err(marker.foreign("the marker topic", Some(base.lineage)).into());
        }
        let rewind = Some(Rewind { kept_log: savepoint.kept_log.clone() });
        let checkpoint = Checkpoint { decided_by: None, follows: None, rewind, ..base.clone() };
        rewind::check(pipeline, &checkpoint).await?;

        // The new checkpoint must come after every marker that a sink holds.
        let markers = marked_tables(pipeline, base).await?.markers;
        let used_ids = markers.iter().chain(&decided).map(|marker| marker.checkpoint);
        store.skip_to(used_ids.fold(savepoint.newest().id, u64::max) + ID_GAP);
        tracing::info!(
            "going back to savepoint {}, at {}",
            self.location,
            pipeline.source.describe_position(&base.source.position)
        );
        Ok(Checkpoint { id: store.next_id(), ..checkpoint })
    }
}

fn leave(request: Option<Request>, store: &Store) -> Result<()> {
    request.map_or(Ok(()), |request| request.leave(&store.state))
}

/// Runs the checks of a session's start ahead of a rewind, so that a wrong file stops the run before anything goes back.
async fn check_file(pipeline: &Pipeline, rewound: &Checkpoint, consent: Consent<'_>, report: &Reporter) -> Result<()> {
    let mut problems = inspect(pipeline, Some(rewound), consent).await?.problems;
    // These are what the rewind repairs, and the source and the sinks have said that they can.
    problems.retain(|problem| !matches!(problem.code, Code::LogLost | Code::DestinationRolledBack));
    stop_at_errors(problems, report)
}

/// Why a run that has only `base` cannot go on from the `last` marker, if it cannot.
fn obstacle(
    base: &Checkpoint,
    last: &Marker,
    table_markers: &[Marker],
    decider: Option<&Decider>,
) -> Result<Option<&'static str>> {
    if !base.operators.is_empty() {
        return Ok(Some("the state of its windows and joins at that point is lost"));
    }
    if base.has_backlogs {
        return Ok(Some("a topic was being repaired at the savepoint"));
    }
    if !base.spools.is_empty() {
        return Ok(Some("the changes of a paused table were waiting at the savepoint"));
    }
    let Some(basis) = &last.basis else {
        return Ok(Some("a snapshot was under way at that point, or it had windows or joins"));
    };
    if basis.plan != base.digest()? {
        return Ok(Some("a snapshot has ended, or tables or rules have changed, since the savepoint"));
    }
    let tables_at_last = table_markers.iter().filter(|marker| marker.checkpoint == last.checkpoint).count();
    let is_decider_behind = decider.is_some_and(|decider| decider.marker.as_ref() != Some(last));
    if tables_at_last < basis.tables || is_decider_behind {
        return Ok(Some("that checkpoint has reached only some of them"));
    }
    Ok(None)
}
