//! Writes a table's next Iceberg snapshot: its manifest list and its summary.

use std::collections::HashMap;

use iceberg::spec::{FormatVersion, ManifestFile, ManifestListWriter, Operation, Snapshot, SnapshotRef, Summary};
use pipeline_api::{Code, Result, now_micros};
use uuid::Uuid;

use super::listing::Listing;
use super::manifests::write_manifests;
use super::revision::{Purpose, Revision};
use crate::error::OrCode;
use crate::table::history::CHECKPOINT_SUMMARY;
use crate::table::{Table, rebuild};

/// The name of each total in a summary, and then those of the counts that raise and lower it.
const TOTALS: [[&str; 3]; 6] = [
    ["total-records", "added-records", "deleted-records"],
    ["total-files-size", "added-files-size", "removed-files-size"],
    ["total-data-files", "added-data-files", "deleted-data-files"],
    ["total-delete-files", "added-delete-files", "removed-delete-files"],
    ["total-position-deletes", "added-position-deletes", "removed-position-deletes"],
    ["total-equality-deletes", "added-equality-deletes", "removed-equality-deletes"],
];

/// Writes the files of a snapshot, which the caller then commits. `manifests` are those of the table's current
/// snapshot. If the revision removes anything, `listing` must have listed them last.
pub async fn write_snapshot(
    table: &Table,
    manifests: Vec<ManifestFile>,
    listing: &Listing,
    revision: &Revision,
    purpose: Purpose,
) -> Result<Snapshot> {
    let id = new_snapshot_id();
    let written = write_manifests(table, id, manifests, listing, revision, purpose).await?;

    let mut counts = written.summary.build();
    counts.remove("changed-partition-count");
    add_totals(&mut counts, table.metadata().current_snapshot());
    if let Purpose::Checkpoint(checkpoint) = purpose {
        counts.insert(CHECKPOINT_SUMMARY.to_owned(), checkpoint.to_string());
    }

    let summary = Summary { operation: revision.operation(purpose), additional_properties: counts };
    write_manifest_list(table, id, written.manifests, summary).await
}

/// Writes a snapshot that has none of its parent's files, and those that `revision` adds. It counts as the first change of
/// the next checkpoint.
pub async fn write_afresh(table: &Table, revision: &Revision) -> Result<Snapshot> {
    let id = new_snapshot_id();
    let written = write_manifests(table, id, Vec::new(), &Listing::default(), revision, Purpose::Compaction).await?;

    let mut counts = written.summary.build();
    counts.remove("changed-partition-count");
    add_totals(&mut counts, None);
    counts.insert(CHECKPOINT_SUMMARY.to_owned(), (table.marker()?.checkpoint + 1).to_string());

    let operation = if revision.is_empty() { Operation::Overwrite } else { Operation::Replace };
    write_manifest_list(table, id, written.manifests, Summary { operation, additional_properties: counts }).await
}

/// A random number that is not negative.
fn new_snapshot_id() -> i64 {
    let (high, low) = Uuid::new_v4().as_u64_pair();
    ((high ^ low) >> 1) as i64
}

/// A total that the parent lacks is unknown, and is left out.
fn add_totals(counts: &mut HashMap<String, String>, parent: Option<&SnapshotRef>) {
    let number = |counts: &HashMap<String, String>, name: &str| counts.get(name)?.parse::<u64>().ok();
    for [total, added, removed] in TOTALS {
        let before = match parent {
            Some(parent) => number(&parent.summary().additional_properties, total),
            None => Some(0),
        };
        if let Some(before) = before {
            let added = number(counts, added).unwrap_or(0);
            let removed = number(counts, removed).unwrap_or(0);
            counts.insert(total.to_owned(), before.saturating_add(added).saturating_sub(removed).to_string());
        }
    }
}

async fn write_manifest_list(
    table: &Table,
    id: i64,
    manifests: Vec<ManifestFile>,
    mut summary: Summary,
) -> Result<Snapshot> {
    if table.rebuild().is_some() {
        summary.additional_properties.insert(rebuild::SUMMARY.to_owned(), "true".to_owned());
    }
    let metadata = table.metadata();
    let parent_id = metadata.current_snapshot_id();
    let sequence = metadata.next_sequence_number();
    let first_row = metadata.next_row_id();

    let factory = table.file_factory();
    let path = factory.new_manifest_list_path();
    let output = factory.open_writer(&path).await?;
    let mut list = match metadata.format_version() {
        FormatVersion::V3 => ManifestListWriter::v3(output, id, parent_id, sequence, Some(first_row)),
        _ => ManifestListWriter::v2(output, id, parent_id, sequence),
    };
    list.add_manifests(manifests.into_iter()).or_code(Code::DestinationDamaged)?;
    let next_row = list.next_row_id();
    list.close().await.or_code(Code::Io)?;

    let snapshot = Snapshot::builder()
        .with_snapshot_id(id)
        .with_parent_snapshot_id(parent_id)
        .with_sequence_number(sequence)
        .with_timestamp_ms((now_micros() / 1000).max(metadata.last_updated_ms()))
        .with_manifest_list(path)
        .with_summary(summary)
        .with_schema_id(metadata.current_schema_id());
    Ok(match next_row {
        Some(next_row) => snapshot.with_row_range(first_row, next_row - first_row).build(),
        None => snapshot.build(),
    })
}
