//! A table that is being built out of its readers' sight.
//!
//! The new rows go to a branch, under a schema that is not yet the current one. [`super::Table`] shows the sink that
//! branch and schema as if they were the table's own, so commits and compaction need not know of rebuilds.
//!
//! **Invariant.** The main branch and the current schema do not change from the start of a rebuild until its end, which
//! changes both in one commit. Meanwhile the marker speaks of the branch. Only a new mask drops fields sooner.
//!
//! **Crashes.** Each edit here is one commit, and is made between two checkpoints. `crate::sink::rebuild` tells whether
//! the checkpoint that counts knows of it.

use std::collections::HashMap;

use iceberg::spec::{
    MAIN_BRANCH, Schema, Snapshot, SnapshotReference, SnapshotRetention, TableMetadata, TableMetadataBuilder,
};
use pipeline_api::{Code, Result, TableSchema, now_micros};
use serde::{Deserialize, Serialize};

use super::fills::Fills;
use super::properties;
use super::schema::FieldIds;
use crate::error::OrCode;

pub const BRANCH: &str = "pipeline-rebuild";
/// The summary of each Iceberg snapshot that was made on the branch has this key.
pub const SUMMARY: &str = "pipeline.rebuild";

/// Whether a snapshot was made on the branch. Readers have seen only the last one of each rebuild.
pub fn has_made(snapshot: &Snapshot) -> bool {
    snapshot.summary().additional_properties.contains_key(SUMMARY)
}

/// What [`properties::REBUILD`] holds, as JSON.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredRebuild {
    pub schema_id: i32,
    /// What [`properties::FIELDS`] is to hold for that schema.
    pub fields: String,
    /// The id of the Iceberg snapshot with which the branch last gave up all its rows.
    pub emptied_by: Option<i64>,
    #[serde(default, skip_serializing_if = "Fills::is_empty")]
    pub fills: Fills,
    /// In microseconds since 1970.
    #[serde(default)]
    pub began_at: Option<i64>,
}

impl StoredRebuild {
    /// Returns `None` also if another engine has removed the schema. The table then counts as rolled back.
    pub fn of(metadata: &TableMetadata) -> Result<Option<Self>> {
        let Some(text) = metadata.properties().get(properties::REBUILD) else { return Ok(None) };
        let rebuild: Self = serde_json::from_str(text).or_code(Code::DestinationDamaged)?;
        Ok(metadata.schema_by_id(rebuild.schema_id).is_some().then_some(rebuild))
    }

    /// Begins a rebuild, with the rows and the schema that the table has.
    pub fn begin(stored: &TableMetadata, mut edit: TableMetadataBuilder) -> Result<TableMetadataBuilder> {
        edit = match stored.current_snapshot_id() {
            Some(id) => edit.set_ref(BRANCH, branch_at(id)).or_code(Code::Internal)?,
            None => remove_branch(stored, edit),
        };
        Self {
            schema_id: stored.current_schema_id(),
            fields: published_fields(stored),
            emptied_by: None,
            fills: Fills::new(),
            began_at: Some(now_micros()),
        }
        .store(edit)
    }

    /// Moves the branch to a snapshot that has no rows.
    pub fn empty(&self, snapshot: Snapshot, edit: TableMetadataBuilder) -> Result<TableMetadataBuilder> {
        let rebuild = Self { emptied_by: Some(snapshot.snapshot_id()), fills: Fills::new(), ..self.clone() };
        rebuild.store(edit.set_branch_snapshot(snapshot, BRANCH).or_code(Code::Internal)?)
    }

    /// Gives the branch another schema.
    pub fn change_schema(
        &self,
        schema: Schema,
        fields: String,
        edit: TableMetadataBuilder,
    ) -> Result<TableMetadataBuilder> {
        // A table that has had the same schema before gives it the same id.
        let trial = edit.clone().add_current_schema(schema.clone()).and_then(TableMetadataBuilder::build);
        let schema_id = trial.or_code(Code::SchemaChange)?.metadata.current_schema_id();
        Self { schema_id, fields, ..self.clone() }.store(edit.add_schema(schema).or_code(Code::SchemaChange)?)
    }

    /// Gives the branch another schema in which each column keeps its field.
    pub fn change_fields(&self, schema: Schema, edit: TableMetadataBuilder) -> Result<TableMetadataBuilder> {
        let former = (properties::former_fields(self.schema_id), self.fields.clone());
        self.change_schema(schema, self.fields.clone(), edit.set_properties([former].into()).or_code(Code::Internal)?)
    }

    /// Ends the rebuild, and shows readers its rows and its schema.
    pub fn publish(&self, stored: &TableMetadata, edit: TableMetadataBuilder) -> Result<TableMetadataBuilder> {
        let former = (properties::former_fields(stored.current_schema_id()), published_fields(stored));
        let edit = self.make_current(stored, edit)?.set_properties([former].into()).or_code(Code::Internal)?;
        Self::abandon(stored, edit)
    }

    /// Forgets any rebuild, and leaves the table as readers have it.
    pub fn abandon(stored: &TableMetadata, edit: TableMetadataBuilder) -> Result<TableMetadataBuilder> {
        if !stored.properties().contains_key(properties::REBUILD) {
            return Ok(edit);
        }
        remove_branch(stored, edit).remove_properties(&[properties::REBUILD.to_owned()]).or_code(Code::Internal)
    }

    /// The metadata as it would be if the rebuild ended now. It is never stored.
    pub fn preview(&self, stored: &TableMetadata) -> Result<TableMetadata> {
        let edit = self.make_current(stored, stored.clone().into_builder(None))?;
        Ok(edit.build().or_code(Code::DestinationChanged)?.metadata)
    }

    fn make_current(&self, stored: &TableMetadata, mut edit: TableMetadataBuilder) -> Result<TableMetadataBuilder> {
        match stored.snapshot_for_ref(BRANCH) {
            Some(head) => edit = edit.set_ref(MAIN_BRANCH, branch_at(head.snapshot_id())).or_code(Code::Internal)?,
            None if stored.current_snapshot().is_some() => edit = edit.remove_ref(MAIN_BRANCH),
            None => {}
        }
        let fields = HashMap::from([(properties::FIELDS.to_owned(), self.fields.clone())]);
        edit.set_current_schema(self.schema_id).and_then(|edit| edit.set_properties(fields)).or_code(Code::Internal)
    }

    pub fn store(&self, edit: TableMetadataBuilder) -> Result<TableMetadataBuilder> {
        let property = (properties::REBUILD.to_owned(), serde_json::to_string(self)?);
        edit.set_properties([property].into()).or_code(Code::Internal)
    }
}

/// Drops the fields of the current schema whose columns `planned` lacks. What a new mask hides must not wait for the end
/// of the rebuild.
pub fn hide_from_readers(
    stored: &TableMetadata,
    planned: &TableSchema,
    edit: TableMetadataBuilder,
) -> Result<TableMetadataBuilder> {
    let field_ids: FieldIds = serde_json::from_str(&published_fields(stored))?;
    let is_kept = |id: &i32| planned.columns.iter().any(|column| field_ids.get(&column.id) == Some(id));

    let current = stored.current_schema();
    let fields = current.as_struct().fields().iter().filter(|field| is_kept(&field.id)).cloned();
    let mut schema = Schema::builder().with_fields(fields);
    if current.identifier_field_ids().all(|id| is_kept(&id)) {
        schema = schema.with_identifier_field_ids(current.identifier_field_ids());
    }
    schema.build().and_then(|schema| edit.add_current_schema(schema)).or_code(Code::SchemaChange)
}

fn published_fields(stored: &TableMetadata) -> String {
    stored.properties().get(properties::FIELDS).cloned().unwrap_or_default()
}

fn branch_at(snapshot_id: i64) -> SnapshotReference {
    SnapshotReference::new(snapshot_id, SnapshotRetention::branch(None, None, None))
}

fn remove_branch(stored: &TableMetadata, edit: TableMetadataBuilder) -> TableMetadataBuilder {
    if stored.snapshot_for_ref(BRANCH).is_some() { edit.remove_ref(BRANCH) } else { edit }
}
