//! Finds the partitions whose rows have come or gone with no trace in the log.

use pipeline_api::RowSet;

use super::unlogged::RowProbe;
use crate::catalog::{CatalogTable, Table};

/// What has happened to the partitions of a table since the last comparison.
#[derive(Default)]
pub struct PartitionChanges {
    /// The rows of the partitions that were dropped, detached or truncated, by the old table's column ids.
    pub dropped: RowSet,
    /// The rows to read again, by the new table's column ids.
    pub to_read: RowSet,
    /// The first cause. Users see it after the word "because".
    pub reason: Option<&'static str>,
}

impl PartitionChanges {
    /// `new` is what `old` has become now that the catalog shows `found`.
    pub async fn find(probe: &RowProbe<'_>, old: &Table, found: &CatalogTable, new: &Table) -> Self {
        let mut changes = Self::default();
        if !old.is_partitioned || new.oid != old.oid {
            return changes;
        }

        for oid in old.leaves.keys().chain(&old.new_leaves) {
            let has_moved = old.bounds.contains_key(oid) && old.rows_of_leaf(*oid) != new.rows_of_leaf(*oid);
            if !new.leaves.contains_key(oid) || has_moved {
                changes.dropped.add(&old.rows_of_leaf(*oid));
                changes.read(old.rows_of_leaf(*oid), "a partition was detached or dropped");
            }
        }

        let is_rewritten_by_alter = is_rewritten_by_alter(old, found);
        for leaf in &found.facts.leaves {
            let rows = new.rows_of_leaf(leaf.oid);
            let before = old.leaves.get(&leaf.oid);
            if old.has_unexplained_file(leaf, old.truncated_by) {
                let has_kept_rows = if is_rewritten_by_alter {
                    probe.has_rows(leaf).await
                } else {
                    probe.has_rows_from_before_its_file(leaf).await
                };
                if !has_kept_rows && (before.is_some() || old.new_leaves.contains(&leaf.oid)) {
                    changes.dropped.add(&rows);
                }
                changes.read(rows, "a partition was truncated or rewritten");
            } else if before.is_some_and(|before| before.attachment != leaf.attachment) {
                changes.read(rows, "a partition was detached for a while");
            } else if before.is_none() && probe.may_have_been_attached_with_rows(found, leaf).await {
                changes.read(rows, "a partition was attached that may have held rows");
            }
        }
        changes
    }

    /// Does as [`Self::find`] for a table of which only inserts count. Those are the rows that have come with a partition.
    pub async fn find_added(probe: &RowProbe<'_>, old: &Table, found: &CatalogTable, new: &Table) -> Self {
        let mut changes = Self::default();
        if !old.is_partitioned || new.oid != old.oid {
            return changes;
        }
        for leaf in &found.facts.leaves {
            let may_have_gained_rows = match old.leaves.get(&leaf.oid) {
                Some(before) => before.attachment != leaf.attachment,
                None => probe.may_have_been_attached_with_rows(found, leaf).await,
            };
            if may_have_gained_rows {
                changes.read(new.rows_of_leaf(leaf.oid), "a partition was attached that may have held rows");
            }
        }
        changes
    }

    fn read(&mut self, rows: RowSet, reason: &'static str) {
        self.to_read.add(&rows);
        self.reason.get_or_insert(reason);
    }
}

/// Such an ALTER gives every partition a new file, and every row a new transaction id.
fn is_rewritten_by_alter(old: &Table, found: &CatalogTable) -> bool {
    let versions = |table: &Table| table.attributes.iter().map(|attribute| attribute.version).collect::<Vec<_>>();
    let mut old_leaves = found.facts.leaves.iter().filter(|leaf| old.leaves.contains_key(&leaf.oid));
    versions(old) != versions(&found.table) && old_leaves.all(|leaf| old.has_unexplained_file(leaf, None))
}
