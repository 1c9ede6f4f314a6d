//! Keeps the Iceberg snapshots of a savepoint, and rolls the tables back to them.
//!
//! **Invariant.** A table is rolled back in one swap, together with its marker.
//!
//! **Crashes.** A table that has the savepoint's marker already is left alone, so a rewind can be repeated.

use std::collections::{HashMap, HashSet};

use async_trait::async_trait;
use iceberg::spec::{MAIN_BRANCH, SnapshotRef, SnapshotReference, SnapshotRetention, TableMetadataBuilder};
use pipeline_api::{Code, Error, Marker, Result, SinkRewind, TableId};
use serde_json::Value;
use uuid::Uuid;

use super::savepoint::{committed_states, find_renamed, load_table};
use crate::catalog::Catalog;
use crate::commit::TableState;
use crate::config::IcebergConfig;
use crate::error::OrCode;
use crate::table::history::{self, Undone};
use crate::table::rebuild::StoredRebuild;
use crate::table::{Table, properties};

/// The pipeline goes on committing while a savepoint is taken, so a tag may need many tries.
const MOST_PIN_ATTEMPTS: usize = 21;

#[async_trait]
impl SinkRewind for IcebergConfig {
    async fn pin(&self, saved: &Value) -> Result<()> {
        let catalog = self.catalog.open().await?;
        for state in committed_states(saved)? {
            if state.checkpoint > 0 {
                pin_table(&*catalog, &state).await?;
            }
        }
        Ok(())
    }

    async fn check_rewind(&self, saved: &Value, all: &[Value], lineage: Uuid) -> Result<()> {
        let catalog = self.catalog.open().await?;
        let rewind = Rewind::new(&*catalog, saved, all, lineage)?;
        for state in &rewind.states {
            rewind.plan_saved_table(state).await?;
        }
        for id in rewind.neighbours().await? {
            rewind.plan_later_table(&id).await?;
        }
        Ok(())
    }

    async fn rewind(&self, saved: &Value, all: &[Value], lineage: Uuid) -> Result<Value> {
        let catalog = self.catalog.open().await?;
        let rewind = Rewind::new(&*catalog, saved, all, lineage)?;
        for state in &rewind.states {
            if let Some(rollback) = rewind.plan_saved_table(state).await? {
                rollback.apply(&*catalog).await?;
            }
            if let Some(table) = find_renamed(&*catalog, state).await?
                && !catalog.rename(&table, &state.table).await?
            {
                let message = format!("Iceberg table {} cannot be given its former name {}", table.id, state.table);
                return Err(Error::new(Code::ServerRefused, message).with_fix("rename it yourself, and run again"));
            }
        }
        for id in rewind.neighbours().await? {
            if let Some(rollback) = rewind.plan_later_table(&id).await? {
                rollback.apply(&*catalog).await?;
            }
        }
        Ok(serde_json::to_value(rewind.states)?)
    }
}

/// Keeps the snapshot that a table had at the state's checkpoint from expiring.
async fn pin_table(catalog: &dyn Catalog, state: &TableState) -> Result<()> {
    let name = history::pin_name(state.checkpoint);
    for _ in 0..MOST_PIN_ATTEMPTS {
        let table = load_table(catalog, state).await?;
        // A table whose marker cannot be read is not one to change.
        table.marker()?;

        let edit = match history::snapshot_at(&table, state.checkpoint)? {
            Some(snapshot) => {
                let tag =
                    SnapshotReference::new(snapshot.snapshot_id(), SnapshotRetention::Tag { max_ref_age_ms: None });
                table.edit().set_ref(&name, tag).or_code(Code::Internal)?
            }
            None => table.edit_property(&name, "empty".to_owned())?,
        };
        if catalog.swap(&table, edit).await? {
            return Ok(());
        }
    }
    Err(Error::new(Code::Conflict, format!("Iceberg table {} changes too often to be tagged", state.table)))
}

/// Finds out how each table must be rolled back. It changes nothing.
struct Rewind<'a> {
    catalog: &'a dyn Catalog,
    /// The tables as they were at the savepoint.
    states: Vec<TableState>,
    /// The tables that any sink had at the savepoint, since two sinks may share a catalog.
    saved_uuids: HashSet<Uuid>,
    lineage: Uuid,
}

impl<'a> Rewind<'a> {
    fn new(catalog: &'a dyn Catalog, saved: &Value, all: &[Value], lineage: Uuid) -> Result<Self> {
        let mut saved_uuids = HashSet::new();
        for saved in all {
            // The state of another type of sink cannot be read, and names no table.
            let states = TableState::read_all(saved).unwrap_or_default();
            saved_uuids.extend(states.iter().map(|state| state.uuid));
        }
        Ok(Self { catalog, states: committed_states(saved)?, saved_uuids, lineage })
    }

    async fn plan_saved_table(&self, state: &TableState) -> Result<Option<Rollback>> {
        let table = load_table(self.catalog, state).await?;
        let marker = table.marker()?;
        if marker.checkpoint > state.checkpoint && (state.is_resnapshotting() || state.rebuild.is_some()) {
            let id = &table.id;
            let message = format!(
                "Iceberg table {id} was being copied again at the savepoint, and cannot be rolled back to that"
            );
            return Err(Error::new(Code::InvalidRequest, message).of_table(id));
        }
        Ok(Rollback::plan(table, marker, state.checkpoint)?
            .map(|rollback| Rollback { schema_id: state.schema_id, ..rollback }))
    }

    /// The tables among which the pipeline may have created some since the savepoint.
    async fn neighbours(&self) -> Result<Vec<TableId>> {
        let ids: Vec<TableId> = self.states.iter().map(|state| state.table.clone()).collect();
        self.catalog.list(&ids).await
    }

    /// A table that the pipeline has created since the savepoint goes back to no rows. Any other is left alone.
    async fn plan_later_table(&self, id: &TableId) -> Result<Option<Rollback>> {
        if let Some(table) = self.catalog.load(id).await?
            && !self.saved_uuids.contains(&table.uuid())
            && let Ok(marker) = table.own_marker(Some(self.lineage))
        {
            return Rollback::plan(table.into_published(), marker, 0);
        }
        Ok(None)
    }
}

/// The rollback of one table, which is known to be possible.
struct Rollback {
    table: Table,
    /// The marker that the table has now.
    marker: Marker,
    checkpoint: u64,
    /// The snapshot that the table had at `checkpoint`, if it had one.
    snapshot: Option<SnapshotRef>,
    /// The schema that it had then, if the savepoint tells.
    schema_id: Option<i32>,
}

impl Rollback {
    /// Returns `None` if the table is not past `checkpoint`.
    fn plan(table: Table, marker: Marker, checkpoint: u64) -> Result<Option<Self>> {
        if history::undone(&table)?.iter().any(|undone| undone.contains(checkpoint)) {
            let id = &table.id;
            let message = format!(
                "an earlier rewind took Iceberg table {id} to before this savepoint, so it cannot go back to it"
            );
            return Err(Error::new(Code::InvalidRequest, message).of_table(id));
        }
        if marker.checkpoint <= checkpoint {
            return Ok(None);
        }

        let snapshot = history::snapshot_at(&table, checkpoint)?.cloned();
        Ok(Some(Self { table, marker, checkpoint, snapshot, schema_id: None }))
    }

    async fn apply(self, catalog: &dyn Catalog) -> Result<()> {
        let id = &self.table.id;
        if !catalog.swap(&self.table, self.edit()?).await? {
            let message = format!("another writer changed Iceberg table {id} while it was being rolled back");
            return Err(Error::new(Code::Conflict, message));
        }
        tracing::info!("rolled Iceberg table {id} back to checkpoint {}", self.checkpoint);
        Ok(())
    }

    fn edit(&self) -> Result<TableMetadataBuilder> {
        let table = &self.table;
        let marker = Marker { checkpoint: self.checkpoint, position: Value::Null, basis: None, ..self.marker.clone() };
        let mut undone = history::undone(table)?;
        undone.push(Undone { after: self.checkpoint, through: self.marker.checkpoint });
        let last_change = self.snapshot.as_ref().map_or(0, |snapshot| snapshot.sequence_number());
        let mut values = HashMap::from([
            (properties::MARKER.to_owned(), marker.encode()),
            (properties::UNDONE.to_owned(), serde_json::to_string(&undone)?),
            (properties::LAST_CHANGE.to_owned(), last_change.to_string()),
        ]);

        let mut edit = match &self.snapshot {
            Some(snapshot) => {
                let branch =
                    SnapshotReference::new(snapshot.snapshot_id(), SnapshotRetention::branch(None, None, None));
                table.edit().set_ref(MAIN_BRANCH, branch).or_code(Code::Internal)?
            }
            None => table.edit().remove_ref(MAIN_BRANCH),
        };

        // A table with no snapshot goes back to the schema with which it was created.
        let schema_id = self.schema_id.or(self.snapshot.as_ref().map_or(Some(0), |snapshot| snapshot.schema_id()));
        if let Some(schema_id) = schema_id
            && schema_id != table.metadata().current_schema_id()
            && let Some(field_ids) = table.property(&properties::former_fields(schema_id))
        {
            values.insert(properties::FIELDS.to_owned(), field_ids.to_owned());
            edit = edit.set_current_schema(schema_id).or_code(Code::DestinationChanged)?;
        }
        StoredRebuild::abandon(table.stored_metadata(), edit)?.set_properties(values).or_code(Code::Internal)
    }
}
