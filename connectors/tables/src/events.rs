//! What each event asks of a table of current rows, including the sweep after a re-snapshot.
//!
//! A re-snapshot sends every row that the source has, and says nothing of the rows that are gone. So the sink marks its
//! rows as old when the re-snapshot starts, lets each write replace the row with its key, and at the end sweeps away the
//! rows that are still marked. The sink chooses how to mark: Iceberg notes the table's sequence number.
//!
//! **Invariant.** A sweep is asked for only if the re-snapshot has run from its mark to its end.
//!
//! **Crashes.** A re-snapshot spans checkpoints, so the sink stores the [`SweepState`] and its mark with each. The source
//! repeats the events after the checkpoint that counts, and they then ask for the same actions again.

use pipeline_api::{ChangeBatch, Event};
use serde::{Deserialize, Serialize};

use crate::changes::InsertMode;

/// What a sink remembers about the rows that came from one origin. Checkpoints store it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct SweepState {
    /// A re-snapshot is under way.
    #[serde(rename = "is_recopied")]
    pub is_resnapshotting: bool,
    /// The table may hold rows that the source lacks, so an insert may bring a key that is there already. A skipped
    /// TRUNCATE sets this. The sink must set it for a table with [`pipeline_api::ChangeMode::Upserts`].
    #[serde(rename = "has_truncated_rows")]
    pub has_kept_rows: bool,
}

/// What a sink must do for an event. Each action concerns only the rows from the event's origin.
#[derive(Debug)]
pub enum TableAction<'a> {
    /// Apply these changes. The mode is [`InsertMode::Append`] in a table without a key.
    Write {
        batch: &'a ChangeBatch,
        mode: InsertMode,
    },
    /// Mark every row so far as old, in place of any earlier mark. This is the table's first event after a checkpoint.
    MarkOldRows,
    /// Delete the rows that are still marked as old.
    SweepOldRows,
    /// Delete every row so far, including those that are not committed yet.
    Truncate,
    /// Do as for [`Self::Truncate`], and drop the table unless it has other origins.
    Drop,
    Nothing,
}

impl SweepState {
    /// Takes the origin's next event. Every event must come here once, in order.
    pub fn apply<'a>(&mut self, event: &'a Event) -> TableAction<'a> {
        match event {
            Event::Changes(batch) => {
                let may_repeat_keys = self.is_resnapshotting || self.has_kept_rows;
                let has_key = !batch.schema.key.is_empty();
                let mode = if may_repeat_keys && has_key { InsertMode::Upsert } else { InsertMode::Append };
                TableAction::Write { batch, mode }
            }
            Event::RecopyStarted(_) | Event::BackfillStarted(_) => {
                self.is_resnapshotting = true;
                TableAction::MarkOldRows
            }
            Event::RecopyEnded(_) if self.is_resnapshotting => {
                self.is_resnapshotting = false;
                TableAction::SweepOldRows
            }
            Event::RecopyEnded(_) => TableAction::Nothing,
            // A re-snapshot that is under way ends here, and must not sweep the rows that it has not reached.
            Event::TruncateSkipped(_) => {
                self.is_resnapshotting = false;
                self.has_kept_rows = true;
                TableAction::Nothing
            }
            Event::Truncate { .. } | Event::Reset(_) | Event::Renamed { .. } => TableAction::Truncate,
            Event::Dropped(_) => TableAction::Drop,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use pipeline_api::{TableId, TableSchema};

    use super::*;

    #[test]
    fn a_resnapshot_ends_in_a_sweep_unless_a_skipped_truncate_cuts_it_short() {
        let schema = Arc::new(TableSchema { id: TableId::new(["t"]), columns: Vec::new(), key: Vec::new() });
        let started = Event::RecopyStarted(schema.clone());
        let ended = Event::RecopyEnded(schema.clone());
        let mut state = SweepState::default();

        assert!(matches!(state.apply(&started), TableAction::MarkOldRows));
        assert!(matches!(state.apply(&ended), TableAction::SweepOldRows));

        state.apply(&started);
        state.apply(&Event::TruncateSkipped(schema));
        assert!(matches!(state.apply(&ended), TableAction::Nothing));
        assert!(state.has_kept_rows);
    }
}
