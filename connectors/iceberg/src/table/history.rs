//! Whether a table is still the one that the state knows. Its UUID tells a table that has been replaced, and its marker
//! one that has been restored. A rollback keeps both, so the table also names the snapshot that it must descend from.

use std::collections::HashMap;

use iceberg::spec::SnapshotRef;
use pipeline_api::Result;

use crate::OrFatal;
use crate::catalog::{Catalog, Table};
use crate::rewind::{self, CHECKPOINT_SUMMARY};

/// The sequence number of the last snapshot in which the pipeline changed rows, or zero.
pub const LAST_CHANGE_PROPERTY: &str = "pipeline.last-change";

/// Whether another program has taken the table back to before the pipeline's last change.
pub fn is_rolled_back(table: &Table) -> Result<bool> {
    let last_change = match table.number(LAST_CHANGE_PROPERTY) {
        Some(sequence) => sequence as i64,
        None => last_retained_change(table)?,
    };
    let metadata = table.metadata();
    let Some(mut snapshot) = metadata.current_snapshot() else { return Ok(last_change > 0) };
    while snapshot.sequence_number() > last_change {
        match snapshot.parent_snapshot_id().and_then(|id| metadata.snapshot_by_id(id)) {
            Some(parent) => snapshot = parent,
            // Another engine has written since, and has expired the evidence.
            None => return Ok(false),
        }
    }
    Ok(snapshot.sequence_number() < last_change)
}

/// For a table that has had no commit since version 0.1, which did not write the property.
fn last_retained_change(table: &Table) -> Result<i64> {
    let undone = rewind::undone(table)?;
    let counts = |snapshot: &&SnapshotRef| {
        let checkpoint = snapshot.summary().additional_properties.get(CHECKPOINT_SUMMARY);
        let checkpoint = checkpoint.and_then(|id| id.parse::<u64>().ok());
        checkpoint.is_some_and(|id| !undone.iter().any(|&(after, through)| after < id && id <= through))
    };
    Ok(table.metadata().snapshots().filter(counts).map(|snapshot| snapshot.sequence_number()).max().unwrap_or(0))
}

/// Takes the table as it is, since it is about to be filled again. Returns `false` if another writer came first.
pub async fn accept_rollback(catalog: &dyn Catalog, table: &Table) -> Result<bool> {
    let sequence = table.metadata().current_snapshot().map_or(0, |snapshot| snapshot.sequence_number());
    let properties = HashMap::from([(LAST_CHANGE_PROPERTY.to_owned(), sequence.to_string())]);
    catalog.swap(table, table.edit().set_properties(properties).or_fatal()?).await
}
