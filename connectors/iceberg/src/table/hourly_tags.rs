//! Keeps one Iceberg snapshot an hour for five days, so that time travel reaches further than the recent snapshots do.
//!
//! Each is kept by a tag, which other engines respect too. A snapshot gets its tag when it would otherwise expire.

use std::collections::HashMap;

use iceberg::spec::{SnapshotRef, SnapshotReference, SnapshotRetention, TableMetadataBuilder};
use pipeline_api::{Code, Result, SinkTable};

use super::loaded::Table;
use super::{properties, rebuild};
use crate::error::OrCode;

const PREFIX: &str = "pipeline-hourly-";
const HOUR_MS: i64 = 3_600_000;
const KEPT_MS: i64 = 5 * 24 * HOUR_MS;
/// The value of [`properties::TAGGED_FROM`] while a re-snapshot fills the table under new masks.
const AFTER_RESNAPSHOT: &str = "after-copy";

/// The snapshot id of each branch and tag, by its name.
pub type References = HashMap<String, i64>;

pub fn references(table: &Table) -> Result<References> {
    // The Iceberg crate can look a reference up, but cannot list them.
    let metadata = serde_json::to_value(table.stored_metadata())?;
    let mut references = References::new();
    for (name, reference) in metadata["refs"].as_object().into_iter().flatten() {
        if let Some(id) = reference["snapshot-id"].as_i64() {
            references.insert(name.clone(), id);
        }
    }
    Ok(references)
}

pub fn is_hourly(reference: &str) -> bool {
    reference.starts_with(PREFIX)
}

/// The edit that drops the tags which have had their time, and tags the first of the `outdated` snapshots in each hour
/// that has no tag. `references` are changed to match.
pub fn retag(
    table: &Table,
    outdated: &[SnapshotRef],
    now_ms: i64,
    references: &mut References,
) -> Result<TableMetadataBuilder> {
    let mut edit = table.edit();
    let is_recent = |snapshot: &SnapshotRef| now_ms - snapshot.timestamp_ms() < KEPT_MS;
    let is_over =
        |name: &String, id: &mut i64| is_hourly(name) && !table.metadata().snapshot_by_id(*id).is_some_and(is_recent);
    for (name, _) in references.extract_if(is_over) {
        edit = edit.remove_ref(&name);
    }

    let tagged_from = table.property(properties::TAGGED_FROM).map_or(0, |first| first.parse().unwrap_or(i64::MAX));
    for snapshot in outdated {
        let hour_ms = snapshot.timestamp_ms() / HOUR_MS * HOUR_MS;
        let name = format!("{PREFIX}{}", hour_ms / 1000);
        let was_published = !rebuild::has_made(snapshot);
        let may_be_kept = was_published && is_recent(snapshot) && snapshot.sequence_number() >= tagged_from;
        if may_be_kept && !references.contains_key(&name) {
            let retention = SnapshotRetention::Tag { max_ref_age_ms: Some(KEPT_MS) };
            let tag = SnapshotReference::new(snapshot.snapshot_id(), retention);
            edit = edit.set_ref(&name, tag).or_code(Code::Internal)?;
            references.insert(name, snapshot.snapshot_id());
        }
    }
    Ok(edit)
}

pub fn has_new_masks(table: &Table, planned: &SinkTable) -> bool {
    !planned.masks.is_empty() && table.property(properties::MASKS) != Some(&planned.masks)
}

/// Notes a table's new masks, and lets its snapshots so far expire in their turn, since they may show what is now
/// hidden.
pub fn drop_tags(table: &Table, planned: &SinkTable, mut edit: TableMetadataBuilder) -> Result<TableMetadataBuilder> {
    for name in references(table)?.into_keys().filter(|name| is_hourly(name)) {
        edit = edit.remove_ref(&name);
    }

    let tagged_from = if planned.is_renewed && !table.has_property(properties::CHANGELOG) {
        AFTER_RESNAPSHOT.to_owned()
    } else {
        table.metadata().next_sequence_number().to_string()
    };
    let values =
        [(properties::MASKS.to_owned(), planned.masks.clone()), (properties::TAGGED_FROM.to_owned(), tagged_from)];
    edit.set_properties(values.into()).or_code(Code::Internal)
}

/// Adds to the properties of the commit after which no row from before a re-snapshot is left, so that tags go on from
/// it.
pub fn resume_tags(table: &Table, values: &mut HashMap<String, String>) {
    if table.property(properties::TAGGED_FROM) == Some(AFTER_RESNAPSHOT) {
        values.insert(properties::TAGGED_FROM.to_owned(), table.metadata().next_sequence_number().to_string());
    }
}
