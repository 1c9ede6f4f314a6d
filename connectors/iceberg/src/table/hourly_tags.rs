//! Keeps one snapshot an hour for five days, so that time travel reaches further than the recent snapshots do.
//!
//! Each is a tag, which other engines respect too. A snapshot gets its tag when it would otherwise expire.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use iceberg::spec::{SnapshotRef, SnapshotReference, SnapshotRetention, TableMetadataBuilder};
use pipeline_api::{Result, SinkTable};

use crate::OrFatal;
use crate::catalog::Table;

const PREFIX: &str = "pipeline-hourly-";
const HOUR_MS: i64 = 3_600_000;
const KEPT_MS: i64 = 5 * 24 * HOUR_MS;
/// The digest of the rules that hide columns of the table.
const MASKS_PROPERTY: &str = "pipeline.masks";
/// A snapshot with a lower sequence number may show what those rules hide, and gets no tag.
const TAGGED_FROM_PROPERTY: &str = "pipeline.tagged-from";
/// Its value while the table is being copied with new rules.
const AFTER_COPY: &str = "after-copy";

/// Every branch and tag, with its snapshot.
pub fn references(table: &Table) -> Result<HashMap<String, i64>> {
    // The crate can look a reference up, but not list them.
    let metadata = serde_json::to_value(table.metadata())?;
    let references = metadata["refs"].as_object().into_iter().flatten();
    Ok(references.filter_map(|(name, reference)| Some((name.clone(), reference["snapshot-id"].as_i64()?))).collect())
}

pub fn is_hourly(reference: &str) -> bool {
    reference.starts_with(PREFIX)
}

/// Drops the tags that have had their time, and tags the first of the `outdated` snapshots in each hour that has none.
/// `references` are changed to match.
pub fn retag(
    table: &Table,
    outdated: &[SnapshotRef],
    now: i64,
    references: &mut HashMap<String, i64>,
    mut edit: TableMetadataBuilder,
) -> Result<TableMetadataBuilder> {
    let is_recent = |snapshot: &SnapshotRef| now - snapshot.timestamp_ms() < KEPT_MS;
    let is_over =
        |name: &String, id: &mut i64| is_hourly(name) && !table.metadata().snapshot_by_id(*id).is_some_and(is_recent);
    for (name, _) in references.extract_if(is_over) {
        edit = edit.remove_ref(&name);
    }
    let first = table.property(TAGGED_FROM_PROPERTY).map_or(0, |first| first.parse().unwrap_or(i64::MAX));
    for snapshot in outdated.iter().filter(|snapshot| is_recent(snapshot) && snapshot.sequence_number() >= first) {
        let name = format!("{PREFIX}{}", snapshot.timestamp_ms() / HOUR_MS * HOUR_MS / 1000);
        if let Entry::Vacant(reference) = references.entry(name.clone()) {
            let retention = SnapshotRetention::Tag { max_ref_age_ms: Some(KEPT_MS) };
            edit = edit.set_ref(&name, SnapshotReference::new(snapshot.snapshot_id(), retention)).or_fatal()?;
            reference.insert(snapshot.snapshot_id());
        }
    }
    Ok(edit)
}

pub fn has_new_masks(table: &Table, planned: &SinkTable) -> bool {
    !planned.masks.is_empty() && table.property(MASKS_PROPERTY) != Some(&planned.masks)
}

/// For a table that is made with its masks.
pub fn first_properties(planned: &SinkTable) -> Option<(String, String)> {
    (!planned.masks.is_empty()).then(|| (MASKS_PROPERTY.to_owned(), planned.masks.clone()))
}

/// Lets the snapshots so far expire in their turn, since they may show what new rules hide.
pub fn drop_tags(table: &Table, planned: &SinkTable, mut edit: TableMetadataBuilder) -> Result<TableMetadataBuilder> {
    for name in references(table)?.into_keys().filter(|name| is_hourly(name)) {
        edit = edit.remove_ref(&name);
    }
    let is_copied = planned.is_renewed && table.property(crate::changelog::PROPERTY).is_none();
    let first = if is_copied { AFTER_COPY.to_owned() } else { table.metadata().next_sequence_number().to_string() };
    let properties = first_properties(planned).into_iter().chain([(TAGGED_FROM_PROPERTY.to_owned(), first)]);
    edit.set_properties(properties.collect()).or_fatal()
}

/// The property to set in the commit after which no row from before a copy is left.
pub fn resume_tags(table: &Table) -> Option<(String, String)> {
    let is_waiting = table.property(TAGGED_FROM_PROPERTY) == Some(AFTER_COPY);
    is_waiting.then(|| (TAGGED_FROM_PROPERTY.to_owned(), table.metadata().next_sequence_number().to_string()))
}
