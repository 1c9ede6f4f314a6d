//! The body of a commit to one table.
//!
//! A commit can assert the table's snapshot and schema, but no property. A commit that only sets the marker may
//! therefore land after a later one of its kind, which `TableState::has_rows_of` allows for.

use iceberg::spec::{MAIN_BRANCH, TableMetadata, TableMetadataBuildResult};
use iceberg::{TableRequirement, TableUpdate};
use serde_json::{Value, json};

use crate::table::{Table, identifier, rebuild};

pub fn commit_request(table: &Table, edited: &TableMetadataBuildResult) -> Value {
    json!({
        "identifier": identifier(&table.id),
        "requirements": requirements(table.stored_metadata()),
        "updates": updates(edited),
    })
}

/// Asserts that the table is still as it was loaded.
fn requirements(base: &TableMetadata) -> Vec<TableRequirement> {
    let rebuild_head = base.snapshot_for_ref(rebuild::BRANCH).map(|snapshot| snapshot.snapshot_id());
    vec![
        TableRequirement::UuidMatch { uuid: base.uuid() },
        TableRequirement::RefSnapshotIdMatch { r#ref: MAIN_BRANCH.to_owned(), snapshot_id: base.current_snapshot_id() },
        TableRequirement::RefSnapshotIdMatch { r#ref: rebuild::BRANCH.to_owned(), snapshot_id: rebuild_head },
        TableRequirement::CurrentSchemaIdMatch { current_schema_id: base.current_schema_id() },
        TableRequirement::LastAssignedFieldIdMatch { last_assigned_field_id: base.last_column_id() },
        TableRequirement::DefaultSpecIdMatch { default_spec_id: base.default_partition_spec_id() },
    ]
}

fn updates(edited: &TableMetadataBuildResult) -> Vec<Value> {
    let mut updates = Vec::new();
    for update in &edited.changes {
        match update {
            // The spec is sent with the ids that its fields have been given.
            TableUpdate::AddSpec { .. } => {
                updates.push(json!({"action": "add-spec", "spec": edited.metadata.default_partition_spec()}));
            }
            // Catalogs that are built on Iceberg's Java library before 1.10 take only one id in each update.
            TableUpdate::RemoveSnapshots { snapshot_ids } => {
                for id in snapshot_ids {
                    updates.push(json!({"action": "remove-snapshots", "snapshot-ids": [id]}));
                }
            }
            other => updates.push(json!(other)),
        }
    }
    updates
}
