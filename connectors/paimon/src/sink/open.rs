//! Creates a table, takes an empty one over, or gives the pipeline's own the planned schema. It blocks.
//!
//! **Crashes.** Each step is one file, and the next start compares with what it finds.

use pipeline_api::{ChangeMode, Code, Error, Result, SinkTable, now_micros};
use pipeline_tables::{StoredRows, SweepState, check_masks_reach_kept_rows};
use uuid::Uuid;

use super::layout::Layout;
use super::recover_table;
use super::table::TableWriter;
use crate::commit::{self, Committer, SnapshotMark};
use crate::config::PaimonConfig;
use crate::folder::MarkerFile;
use crate::format::Schema;
use crate::format::manifest::Entry;
use crate::state::{Origin, TableState};
use crate::{evolve, inspect, table_options};

const REROUTE: &str = "route its tables to another name, and run with `--on-edit copy`";

/// What to do about a table that has lost rows. With no key, a re-snapshot cannot tell which rows are kept ones.
pub fn fix_for_damage(planned: &SinkTable) -> String {
    if planned.schema.key.is_empty() && planned.retention.deleted_rows { REROUTE.to_owned() } else { renewal(planned) }
}

fn renewal(planned: &SinkTable) -> String {
    let origins: Vec<String> = planned.origins.iter().map(ToString::to_string).collect();
    format!("`pipeline resnapshot FILE {}` writes it anew", origins.join(" "))
}

pub fn open(
    config: &PaimonConfig,
    planned: &SinkTable,
    stored: Option<TableState>,
    lineage: Uuid,
) -> Result<TableWriter> {
    let id = &planned.schema.id;
    let folder = config.folder(id);
    let found = folder.schema()?;
    if let Some(schema) = &found {
        inspect::check_owner(&folder, schema, Some(lineage))?;
        table_options::check(schema)?;
    }
    let mut current = found.clone().unwrap_or_else(Schema::blank);
    let is_anothers = found.as_ref().is_some_and(|found| found.lineage().is_none());
    current.take_over(lineage);
    let table_id = current.table_id().unwrap_or_default();
    let committer = Committer::new(folder, table_id, lineage);

    let is_continued = match &stored {
        Some(stored) => check_continues(stored, planned, &committer, table_id)?,
        None => false,
    };
    let stored = stored.filter(|stored| stored.table_id == table_id);
    let latest = committer.folder.latest_snapshot()?;
    let files = committer.folder.live_files(latest.as_ref())?;
    if let Some(stored) = stored.as_ref().filter(|_| !files.is_empty()) {
        let column_ids = current.field_ids().into_keys().collect();
        let has_kept_rows = stored.origins.iter().any(|origin| origin.sweep.has_skipped_removals());
        check_masks_reach_kept_rows(planned, &StoredRows { masks: &stored.masks, column_ids, has_kept_rows })?;
    }

    let (checkpoint, last) = match stored.as_ref().filter(|_| is_continued) {
        Some(stored) => (stored.checkpoint, stored.last.clone()),
        None => {
            let marker = committer.folder.marker(MarkerFile::Committed)?;
            (marker.map_or(0, |marker| marker.checkpoint), latest.as_ref().map(SnapshotMark::from))
        }
    };
    let mut state = TableState { checkpoint, last, ..state_for(planned, stored, table_id, &files) };
    let may_outlast_source = state.keeps_rows || state.origins.iter().any(|origin| !origin.sweep.kept.is_empty());
    let evolved = if found.is_some() {
        evolve::in_place(config, &current, planned)
    } else {
        Ok(evolve::afresh(config, &current, planned))
    };
    let mut schema = match evolved {
        Ok(schema) => {
            commit::check_buckets(&schema, &files)?;
            schema
        }
        Err(cause) if is_anothers => {
            let error = Error::new(Code::UnsupportedTable, format!("it is not the table that the sink needs: {cause}"));
            return Err(error.with_fix("drop it, and let the sink create it"));
        }
        Err(cause) if !files.is_empty() && may_outlast_source => {
            let error = Error::new(Code::SchemaChange, format!("{cause}, and it may have rows that the source lacks"));
            return Err(error.with_fix(REROUTE));
        }
        Err(cause) if !files.is_empty() && !planned.is_renewed => {
            return Err(Error::new(Code::SchemaChange, cause).with_fix(renewal(planned)));
        }
        Err(cause) => {
            tracing::warn!("Paimon table {id} is emptied and written anew, because {cause}");
            state.last = committer.clear(&current)?;
            evolve::afresh(config, &current, planned)
        }
    };
    // The partitions of a table that someone else has made have not been checked yet.
    inspect::check_table(planned, &schema.partition_keys)?;

    if found.as_ref() != Some(&schema) {
        schema.id += 1;
        schema.time_millis = now_micros() / 1000;
        committer.folder.create_schema(&schema)?;
        if latest.is_some() {
            tracing::warn!("Paimon table {id} has a new schema. Submit its compaction job again, which fails at one");
        }
    }
    let layout = Layout::new(committer.folder.clone(), &schema, &planned.schema)?;
    Ok(TableWriter::new(planned.clone(), committer, layout, state))
}

/// Whether the table goes on from its stored state. This fails if it must, and is no longer as that state has left it.
fn check_continues(stored: &TableState, planned: &SinkTable, committer: &Committer, table_id: Uuid) -> Result<bool> {
    if planned.is_renewed {
        return Ok(stored.is_planned);
    }
    let fix = fix_for_damage(planned);
    let changed = |message: &str| Err(Error::new(Code::DestinationChanged, message).with_fix(&fix));
    if let Some(damage) = &stored.damage {
        return changed(damage);
    }
    if !stored.is_planned && stored.origins.iter().all(|origin| origin.is_emptied) {
        return Ok(false);
    }
    if stored.table_id != table_id {
        return changed("it has been dropped or replaced");
    }
    // Recovery has passed over a table that was paused, and the changes that have waited must find all its rows.
    if !stored.is_planned {
        recover_table(committer, stored).map_err(|error| match error.code() {
            Code::DestinationChanged | Code::DestinationRolledBack | Code::StateMismatch => error.with_fix(&fix),
            _ => error,
        })?;
    }
    Ok(true)
}

fn state_for(planned: &SinkTable, stored: Option<TableState>, table_id: Uuid, files: &[Entry]) -> TableState {
    let (next_sequence, mut origins) = stored.map(|stored| (stored.next_sequence, stored.origins)).unwrap_or_default();
    // The state may be a savepoint's, and this machine's clock may be behind that of the last writer.
    let next_sequence = files.iter().map(|file| file.max_sequence().saturating_add(1)).fold(next_sequence, i64::max);
    origins.retain(|origin| planned.origins.contains(&origin.id) || !(origin.is_emptied || files.is_empty()));
    let has_former_origins = origins.iter().any(|origin| !planned.origins.contains(&origin.id));
    for id in &planned.origins {
        if origins.iter().all(|origin| origin.id != *id) {
            origins.push(Origin {
                id: id.clone(),
                sweep: SweepState::default(),
                mark: None,
                mark_checked_to: None,
                is_emptied: false,
                keeps_nothing_yet: false,
            });
        }
    }
    for origin in &mut origins {
        origin.keeps_nothing_yet |= planned.is_renewed && planned.schema.key.is_empty() && files.is_empty();
        origin.sweep.has_had_upserts |= planned.change_mode == ChangeMode::Upserts;
    }
    let id = planned.schema.id.clone();
    TableState {
        id,
        table_id,
        is_planned: true,
        checkpoint: 0,
        last: None,
        commit: None,
        damage: None,
        keeps_rows: has_former_origins || planned.keeps_deleted_rows || planned.is_append_only,
        next_sequence,
        origins,
        masks: planned.masks.clone(),
    }
}
