//! Creates a table, takes an empty one over, or gives the pipeline's own the planned schema. It blocks.
//!
//! **Crashes.** Each step is one file, and the next start compares with what it finds.

use pipeline_api::{ChangeMode, Code, Error, Result, SinkTable, now_micros};
use pipeline_tables::{StoredRows, SweepState, check_masks_reach_kept_rows};
use uuid::Uuid;

use super::layout::Layout;
use super::table::TableWriter;
use crate::commit::{self, Committer, SnapshotMark};
use crate::config::PaimonConfig;
use crate::format::Schema;
use crate::state::{Origin, TableState};
use crate::{evolve, inspect, table_options};

pub const RENEW: &str = "`pipeline resnapshot FILE TABLE` writes it anew";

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

    // A table that has been out of the plan misses changes anyway, so it comes back with a re-snapshot.
    let is_continued = stored.as_ref().is_some_and(|stored| stored.is_planned);
    let stored = stored.filter(|stored| stored.table_id == table_id);
    if is_continued && stored.is_none() && !planned.is_renewed {
        return Err(Error::new(Code::DestinationChanged, "it has been dropped or replaced").with_fix(RENEW));
    }
    let latest = committer.folder.latest_snapshot()?;
    let files = committer.folder.live_files(latest.as_ref())?;
    let has_kept_rows = stored.iter().flat_map(|stored| &stored.origins).any(|origin| !origin.sweep.kept.is_empty());
    if let Some(stored) = stored.as_ref().filter(|_| !files.is_empty()) {
        let column_ids = current.field_ids().into_keys().collect();
        let has_kept_rows = stored.origins.iter().any(|origin| origin.sweep.has_kept_rows());
        check_masks_reach_kept_rows(planned, &StoredRows { masks: &stored.masks, column_ids, has_kept_rows })?;
    }

    let (checkpoint, mut last) = match stored.as_ref().filter(|_| is_continued) {
        Some(stored) => (stored.checkpoint, stored.last.clone()),
        None => {
            (committer.folder.marker()?.map_or(0, |marker| marker.checkpoint), latest.as_ref().map(SnapshotMark::from))
        }
    };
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
        Err(cause) if !files.is_empty() && (has_kept_rows || planned.keeps_deleted_rows || planned.is_append_only) => {
            let error = Error::new(Code::SchemaChange, format!("{cause}, and it may have rows that the source lacks"));
            return Err(error.with_fix("route its tables to another name, and run with `--on-edit copy`"));
        }
        Err(cause) if !files.is_empty() && !planned.is_renewed => {
            return Err(Error::new(Code::SchemaChange, cause).with_fix(RENEW));
        }
        Err(cause) => {
            tracing::warn!("Paimon table {id} is emptied and written anew, because {cause}");
            last = committer.clear(&current)?;
            evolve::afresh(config, &current, planned)
        }
    };
    // The partitions of a table that someone else has made have not been checked yet.
    inspect::check_table(planned, &schema.partition_keys)?;

    if found.as_ref() != Some(&schema) {
        schema.id += 1;
        schema.time_millis = now_micros() / 1000;
        committer.folder.create_schema(&schema)?;
    }
    let layout = Layout::new(committer.folder.clone(), &schema, &planned.schema)?;
    let state = TableState { checkpoint, last, ..state_for(planned, stored, table_id) };
    Ok(TableWriter::new(planned.clone(), committer, layout, state))
}

fn state_for(planned: &SinkTable, stored: Option<TableState>, table_id: Uuid) -> TableState {
    let (next_sequence, mut origins) = stored.map(|stored| (stored.next_sequence, stored.origins)).unwrap_or_default();
    for id in &planned.origins {
        if origins.iter().all(|origin| origin.id != *id) {
            origins.push(Origin { id: id.clone(), sweep: SweepState::default(), mark: None });
        }
    }
    for origin in &mut origins {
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
        next_sequence,
        origins,
        masks: planned.masks.clone(),
    }
}
