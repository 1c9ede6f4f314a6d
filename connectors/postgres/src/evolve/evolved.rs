//! A table after a change of its schema.

use pipeline_cdc::Purpose;

use crate::catalog::Table;

pub struct Evolved {
    pub table: Table,
    /// Why the rows that the sinks have may no longer be right, if they may not.
    pub resnapshot: Option<ResnapshotCause>,
}

pub struct ResnapshotCause {
    pub purpose: Purpose,
    /// Users see this after the word "because".
    pub reason: &'static str,
    /// Old rows have other values or another key, and the log has missed no insert. An append-only table needs no re-snapshot for that.
    pub only_changes_values: bool,
}

impl Evolved {
    /// The table needs a re-snapshot if there is a `reason` for one, and also if its key has changed.
    pub(super) fn new(old: &Table, table: Table, reason: Option<&'static str>) -> Self {
        let cause =
            |reason, only_changes_values| ResnapshotCause { purpose: Purpose::Repair, reason, only_changes_values };
        let resnapshot = match reason {
            Some(reason) => Some(cause(reason, false)),
            None => (old.schema.key_ids() != table.schema.key_ids()).then(|| cause("its key has changed", true)),
        };
        Self { table, resnapshot }
    }
}
