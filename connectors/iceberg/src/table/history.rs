//! Where a table stands in its own history.
//!
//! A table's UUID tells whether it has been replaced, and its marker whether it has been restored. A rollback keeps
//! both, so the table also names the Iceberg snapshot that it must descend from.

use iceberg::spec::{Snapshot, SnapshotRef, TableMetadataBuilder};
use pipeline_api::{Code, Error, Result};
use serde::{Deserialize, Serialize};

use super::loaded::Table;
use super::properties;

/// The summary of each Iceberg snapshot that a checkpoint has made holds that checkpoint under this key.
pub const CHECKPOINT_SUMMARY: &str = "pipeline.checkpoint";

/// The checkpoints that one rewind has taken out of a table. It is stored as a pair.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(from = "[u64; 2]", into = "[u64; 2]")]
pub struct Undone {
    pub after: u64,
    pub through: u64,
}

impl From<[u64; 2]> for Undone {
    fn from([after, through]: [u64; 2]) -> Self {
        Self { after, through }
    }
}

impl From<Undone> for [u64; 2] {
    fn from(undone: Undone) -> Self {
        [undone.after, undone.through]
    }
}

impl Undone {
    pub fn contains(&self, checkpoint: u64) -> bool {
        self.after < checkpoint && checkpoint <= self.through
    }
}

pub fn undone(table: &Table) -> Result<Vec<Undone>> {
    Ok(serde_json::from_str(table.property(properties::UNDONE).unwrap_or("[]"))?)
}

/// Returns `None` for a snapshot of a compaction or of another engine.
fn checkpoint_of(snapshot: &Snapshot) -> Option<u64> {
    snapshot.summary().additional_properties.get(CHECKPOINT_SUMMARY)?.parse().ok()
}

/// Whether another program has taken the table back to before the pipeline's last change.
pub fn is_rolled_back(table: &Table) -> Result<bool> {
    let last_change = match table.number(properties::LAST_CHANGE) {
        Some(sequence) => sequence as i64,
        None => last_retained_change(table)?,
    };

    let metadata = table.metadata();
    let Some(mut snapshot) = metadata.current_snapshot() else {
        return Ok(last_change > 0);
    };
    while snapshot.sequence_number() > last_change {
        match snapshot.parent_snapshot_id().and_then(|id| metadata.snapshot_by_id(id)) {
            Some(parent) => snapshot = parent,
            // Another engine has written since, and has expired the evidence.
            None => return Ok(false),
        }
    }
    Ok(snapshot.sequence_number() < last_change)
}

/// Stands in for [`properties::LAST_CHANGE`] in a table that has had no commit since version 0.1, which did not write
/// it.
fn last_retained_change(table: &Table) -> Result<i64> {
    let undone = undone(table)?;
    let mut last_change = 0;
    for snapshot in table.metadata().snapshots() {
        if let Some(checkpoint) = checkpoint_of(snapshot)
            && !undone.iter().any(|undone| undone.contains(checkpoint))
        {
            last_change = last_change.max(snapshot.sequence_number());
        }
    }
    Ok(last_change)
}

/// The edit that takes a rolled-back table as it is, since a re-snapshot is about to fill it again.
pub fn accept_rollback(table: &Table) -> Result<TableMetadataBuilder> {
    let sequence = table.metadata().current_snapshot().map_or(0, |snapshot| snapshot.sequence_number());
    table.edit_property(properties::LAST_CHANGE, sequence.to_string())
}

/// The name of the tag that keeps a table's snapshot at a checkpoint, or of the property which says that it had none.
pub fn pin_name(checkpoint: u64) -> String {
    format!("pipeline-savepoint-{checkpoint}")
}

/// The Iceberg snapshot that a table had at `checkpoint`. That is the last one before any that a later checkpoint made.
pub fn snapshot_at(table: &Table, checkpoint: u64) -> Result<Option<&SnapshotRef>> {
    let metadata = table.metadata();
    let pin = pin_name(checkpoint);
    if metadata.snapshot_for_ref(&pin).is_some() || table.has_property(&pin) {
        return Ok(metadata.snapshot_for_ref(&pin));
    }
    if checkpoint == 0 {
        return Ok(None);
    }
    if table.marker().is_ok_and(|marker| marker.checkpoint <= checkpoint) {
        return Ok(metadata.current_snapshot());
    }

    let mut found = metadata.current_snapshot();
    let mut next = metadata.current_snapshot();
    while let Some(snapshot) = next {
        let made_by = checkpoint_of(snapshot);
        if made_by.is_some_and(|made_by| made_by <= checkpoint) {
            break;
        }
        next = parent(table, snapshot)?;
        if made_by.is_some() {
            found = next;
        }
    }
    Ok(found)
}

/// Returns `None` for a table's first snapshot, and fails if the parent has expired.
fn parent<'a>(table: &'a Table, snapshot: &Snapshot) -> Result<Option<&'a SnapshotRef>> {
    let expired = || {
        let message = format!("the snapshot that Iceberg table {} had at the savepoint has expired", table.id);
        Error::new(Code::DestinationChanged, message).of_table(&table.id)
    };
    match snapshot.parent_snapshot_id() {
        Some(id) => table.metadata().snapshot_by_id(id).map(Some).ok_or_else(expired),
        // pyiceberg makes a snapshot forget a parent that it expires.
        None if snapshot.sequence_number() > 1 => Err(expired()),
        None => Ok(None),
    }
}
