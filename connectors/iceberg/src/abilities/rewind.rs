//! The tables of a savepoint: rolled back to it, taken as they are, or handed to another shard.
//!
//! **Crashes.** A table is rolled back in one swap, with its marker, and one that has the savepoint's marker is left alone.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use iceberg::spec::{MAIN_BRANCH, SnapshotRef, SnapshotReference, SnapshotRetention};
use pipeline_api::{Error, Marker, Result, TableId};
use serde::Deserialize;
use uuid::Uuid;

use crate::OrFatal;
use crate::catalog::{Catalog, MARKER_PROPERTY, Table};
use crate::commit::Committer;
use crate::identity::LAST_CHANGE_PROPERTY;
use crate::schema::{self, FIELDS_PROPERTY};
use crate::state::TableState;

/// In each snapshot's summary.
pub const CHECKPOINT_SUMMARY: &str = "pipeline.checkpoint";

/// The checkpoints that rollbacks have taken out of a table, as pairs: those after the first, up to the second.
const UNDONE_PROPERTY: &str = "pipeline.undone";

/// See [`UNDONE_PROPERTY`].
pub fn undone(table: &Table) -> Result<Vec<(u64, u64)>> {
    Ok(serde_json::from_str(table.property(UNDONE_PROPERTY).unwrap_or("[]"))?)
}

pub fn states(saved: &serde_json::Value) -> Result<Vec<TableState>> {
    Ok(Option::<Vec<TableState>>::deserialize(saved)?.unwrap_or_default())
}

async fn load(catalog: &dyn Catalog, state: &TableState) -> Result<(Table, Marker)> {
    let gone =
        || Error::fatal(format!("Iceberg table {} has been dropped or replaced since the savepoint", state.table));
    let table =
        catalog.load(&state.table).await?.filter(|table| table.metadata().uuid() == state.uuid).ok_or_else(gone)?;
    table.marker().map(|marker| (table, marker))
}

pub async fn adopt(
    catalog: &dyn Catalog,
    saved: &serde_json::Value,
    may_keep_rows: bool,
) -> Result<(Vec<Marker>, serde_json::Value)> {
    let mut markers = Vec::new();
    let mut adopted = Vec::new();
    for mut state in states(saved)? {
        if state.settle() {
            let (_, marker) = load(catalog, &state).await?;
            if marker.checkpoint > state.checkpoint {
                (state.checkpoint, state.unchanged_since) = (marker.checkpoint, None);
            }
            (0..=state.others.len()).for_each(|share| state.share_mut(share).has_truncated_rows |= may_keep_rows);
            markers.push(marker);
            adopted.push(state);
        }
    }
    Ok((markers, serde_json::to_value(adopted)?))
}

pub async fn inherit(
    catalog: Arc<dyn Catalog>,
    formers: &[&serde_json::Value],
    tables: &BTreeSet<TableId>,
    lineage: Uuid,
    cache: &Path,
) -> Result<serde_json::Value> {
    let formers = formers.iter().map(|saved| states(saved)).collect::<Result<Vec<_>>>()?;
    let mut inherited = Vec::new();
    for mut state in formers.into_iter().flatten().filter(|state| tables.contains(&state.table)) {
        let outcome = Committer::new(catalog.clone(), cache.to_owned()).commit(&state).await?;
        outcome.map_err(|mismatch| {
            let cause = mismatch.cause();
            Error::fatal(format!("Iceberg table {} is not at the savepoint: {cause}", state.table))
        })?;
        if !state.settle() {
            continue;
        }
        let (table, marker) = load(&*catalog, &state).await?;
        let properties = HashMap::from([(MARKER_PROPERTY.to_owned(), Marker { lineage, ..marker }.encode())]);
        if !catalog.swap(&table, table.edit().set_properties(properties).or_fatal()?).await? {
            return Err(Error::transient(format!(
                "another writer changed Iceberg table {} while it was handed over",
                table.id
            )));
        }
        inherited.push(state);
    }
    Ok(serde_json::to_value(inherited)?)
}

pub async fn rewind(
    catalog: &dyn Catalog,
    saved: &serde_json::Value,
    all: &[serde_json::Value],
    lineage: Uuid,
    applies: bool,
) -> Result<serde_json::Value> {
    let known: Vec<Uuid> = all.iter().flat_map(states).flatten().map(|state| state.uuid).collect();
    let mut states = states(saved)?;
    states.retain_mut(TableState::settle);
    for state in &states {
        let (table, marker) = load(catalog, state).await?;
        if marker.checkpoint > state.checkpoint && state.shares().any(|share| share.is_recopied) {
            return Err(Error::fatal(format!(
                "Iceberg table {} was being copied again at the savepoint, and cannot be rolled back to that",
                table.id
            )));
        }
        roll_back(catalog, &table, marker, state.checkpoint, applies).await?;
    }
    // Tables that the pipeline has created since go back to no rows.
    for id in catalog.list(&states.iter().map(|state| state.table.clone()).collect::<Vec<_>>()).await? {
        let later = catalog.load(&id).await?.filter(|table| !known.contains(&table.metadata().uuid()));
        if let Some((marker, table)) = later.and_then(|table| Some((table.own_marker(Some(lineage)).ok()?, table))) {
            roll_back(catalog, &table, marker, 0, applies).await?;
        }
    }
    Ok(serde_json::to_value(states)?)
}

/// The tag that keeps a table's snapshot at a checkpoint, or the property that says that it had none.
fn pin_name(checkpoint: u64) -> String {
    format!("pipeline-savepoint-{checkpoint}")
}

/// Keeps the snapshots that the tables had at `saved` from expiring.
pub async fn pin(catalog: &dyn Catalog, saved: &serde_json::Value) -> Result<()> {
    let mut states = states(saved)?;
    states.retain_mut(TableState::settle);
    for state in states.iter().filter(|state| state.checkpoint > 0) {
        let mut attempts = 0..20;
        loop {
            let table = load(catalog, state).await?.0;
            let name = pin_name(state.checkpoint);
            let edit = match snapshot_at(&table, state.checkpoint)? {
                Some(snapshot) => table.edit().set_ref(
                    &name,
                    SnapshotReference::new(snapshot.snapshot_id(), SnapshotRetention::Tag { max_ref_age_ms: None }),
                ),
                None => table.edit().set_properties(HashMap::from([(name, "empty".to_owned())])),
            };
            if catalog.swap(&table, edit.or_fatal()?).await? {
                break;
            }
            attempts.next().ok_or_else(|| {
                Error::transient(format!("Iceberg table {} changes too often to be tagged", state.table))
            })?;
        }
    }
    Ok(())
}

/// The last snapshot before the first that came after `checkpoint`.
fn snapshot_at(table: &Table, checkpoint: u64) -> Result<Option<&SnapshotRef>> {
    let metadata = table.metadata();
    let pin = pin_name(checkpoint);
    if metadata.snapshot_for_ref(&pin).is_some() || table.property(&pin).is_some() {
        return Ok(metadata.snapshot_for_ref(&pin));
    }
    let has_later = table.marker().ok().is_none_or(|marker| marker.checkpoint > checkpoint);
    let expired =
        || Error::fatal(format!("the snapshot that Iceberg table {} had at the savepoint has expired", table.id));
    let mut target = metadata.current_snapshot();
    let mut next = metadata.current_snapshot().filter(|_| checkpoint > 0 && has_later);
    while let Some(snapshot) = next {
        let own =
            snapshot.summary().additional_properties.get(CHECKPOINT_SUMMARY).and_then(|id| id.parse::<u64>().ok());
        if own.is_some_and(|own| own <= checkpoint) {
            break;
        }
        // pyiceberg makes a snapshot forget a parent that it expires.
        if snapshot.parent_snapshot_id().is_none() && snapshot.sequence_number() > 1 {
            return Err(expired());
        }
        next = snapshot.parent_snapshot_id().map(|id| metadata.snapshot_by_id(id).ok_or_else(expired)).transpose()?;
        target = if own.is_some() { next } else { target };
    }
    Ok(target.filter(|_| checkpoint > 0))
}

async fn roll_back(catalog: &dyn Catalog, table: &Table, marker: Marker, checkpoint: u64, applies: bool) -> Result<()> {
    let mut undone = undone(table)?;
    if undone.iter().any(|&(after, through)| after < checkpoint && checkpoint <= through) {
        return Err(Error::fatal(format!(
            "an earlier rewind took Iceberg table {} to before this savepoint, so it cannot go back to it",
            table.id
        )));
    }
    if marker.checkpoint <= checkpoint {
        return Ok(());
    }
    let target = snapshot_at(table, checkpoint)?;
    if !applies {
        return Ok(());
    }
    undone.push((checkpoint, marker.checkpoint));
    let marker = Marker { checkpoint, position: serde_json::Value::Null, basis: None, ..marker };
    let mut edit = table.edit();
    let mut properties = HashMap::from([(MARKER_PROPERTY.to_owned(), marker.encode())]);
    properties.insert(UNDONE_PROPERTY.to_owned(), serde_json::to_string(&undone)?);
    let last_change = target.map_or(0, |snapshot| snapshot.sequence_number());
    properties.insert(LAST_CHANGE_PROPERTY.to_owned(), last_change.to_string());
    edit = match target {
        Some(snapshot) => edit
            .set_ref(
                MAIN_BRANCH,
                SnapshotReference::new(snapshot.snapshot_id(), SnapshotRetention::branch(None, None, None)),
            )
            .or_fatal()?,
        None => edit.remove_ref(MAIN_BRANCH),
    };
    let schema_id = target
        .map_or(Some(0), |snapshot| snapshot.schema_id())
        .filter(|id| *id != table.metadata().current_schema_id());
    if let Some((id, fields)) =
        schema_id.and_then(|id| Some((id, table.property(&schema::former_fields_property(id))?)))
    {
        properties.insert(FIELDS_PROPERTY.to_owned(), fields.to_owned());
        edit = edit.set_current_schema(id).or_fatal()?;
    }
    if !catalog.swap(table, edit.set_properties(properties).or_fatal()?).await? {
        return Err(Error::transient(format!(
            "another writer changed Iceberg table {} while it was being rolled back",
            table.id
        )));
    }
    tracing::info!("rolled Iceberg table {} back to checkpoint {checkpoint}", table.id);
    Ok(())
}
