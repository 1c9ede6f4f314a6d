//! What each event asks of a table of current rows, including the sweep after a re-snapshot.
//!
//! A re-snapshot sends every row that the source has, and says nothing of the rows that are gone. So the sink marks its
//! rows as old when the re-snapshot starts, lets each write replace the row with its key, and at the end sweeps away the
//! rows that are still marked. The sink chooses how to mark: Iceberg notes the table's sequence number.
//!
//! **Invariant.** A sweep is asked for only if the re-snapshot has run from its mark to its end. It takes no row that
//! the re-snapshot would not have read, and none that the file keeps.
//!
//! **Crashes.** A re-snapshot spans checkpoints, so the sink stores the [`SweepState`] and its mark with each. The source
//! repeats the events after the checkpoint that counts, and they then ask for the same actions again.

use pipeline_api::{ChangeBatch, Changes, Code, Error, Event, KeptRows, Result, Retention, RowSet, Sweep};
use serde::{Deserialize, Serialize};

use crate::changes::InsertMode;

/// What a sink remembers about the rows that came from one origin. Checkpoints store it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SweepState {
    /// A re-snapshot is under way.
    #[serde(rename = "is_recopied")]
    pub is_resnapshotting: bool,
    /// A re-snapshot of a table with no key is under way, beside rows that are kept.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_reset: bool,
    /// The rows that it reads, if those are not all.
    #[serde(rename = "recopied_rows", default, skip_serializing_if = "Option::is_none")]
    part: Option<RowSet>,
    /// The origin has had [`pipeline_api::ChangeMode::Upserts`]. The sink must set this.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_had_upserts: bool,
    #[serde(flatten)]
    pub kept: KeptRows,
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
    /// Delete the rows that are still marked as old, and that the sweep takes.
    SweepOldRows(Sweep),
    /// Delete the rows that the sweep takes. They are not all, and none of them has changed since the last checkpoint.
    Remove(Sweep),
    /// Forget the changes that are not committed yet, and delete the rows that the sweep takes.
    Truncate(Sweep),
    /// Delete every row so far, and drop the table unless it has other origins.
    Drop,
    Nothing,
}

impl SweepState {
    /// Whether the table may hold rows that the source lacks, so that an insert may bring a key that is there already.
    pub fn has_kept_rows(&self) -> bool {
        self.has_had_upserts || self.has_skipped_removals()
    }

    /// Whether rows have stayed through a truncation or a dropped partition.
    pub fn has_skipped_removals(&self) -> bool {
        !self.kept.is_empty()
    }

    /// With no key, nothing tells whether a row that is read again is among those that the table keeps.
    pub fn check_adds_no_kept_row(&self, event: &Event, retention: Retention) -> Result<()> {
        let Event::Changes(batch @ ChangeBatch { changes: Changes::Read { .. }, schema, .. }) = event else {
            return Ok(());
        };
        if !schema.key.is_empty() || !self.is_reset {
            return Ok(());
        }
        let kept = self.kept.rows(retention);
        if kept.is_empty() || !(0..batch.len()).any(|row| kept.may_contain(schema, &batch.rows, row)) {
            return Ok(());
        }
        let message = "it has no key and keeps rows that the source has lost, so a new copy would either double rows or lose those";
        let fix = "route it to another name, and run with `--on-edit copy`. The old table keeps its rows";
        Err(Error::new(Code::SchemaChange, message).with_fix(fix).of_table(&schema.id))
    }

    /// Takes the origin's next event. Every event must come here once, in order.
    pub fn apply<'a>(&mut self, event: &'a Event, retention: Retention) -> TableAction<'a> {
        self.kept.note(event);
        match event {
            Event::Changes(batch) => {
                let may_repeat_keys = self.is_resnapshotting || self.has_kept_rows();
                let has_key = !batch.schema.key.is_empty();
                let mode = if may_repeat_keys && has_key { InsertMode::Upsert } else { InsertMode::Append };
                TableAction::Write { batch, mode }
            }
            Event::RecopyStarted(recopy) => {
                self.is_resnapshotting = true;
                self.part = (!recopy.rows.is_all()).then(|| recopy.rows.clone());
                TableAction::MarkOldRows
            }
            Event::RecopyEnded(_) if self.is_resnapshotting => {
                self.is_resnapshotting = false;
                TableAction::SweepOldRows(self.kept.sweep(self.part.take().unwrap_or_else(RowSet::all), retention))
            }
            // A re-snapshot that is under way ends here, and must not sweep the rows that it has not reached.
            Event::TruncateSkipped(_) => {
                self.is_resnapshotting = false;
                self.part = None;
                TableAction::Nothing
            }
            Event::Reset(recopy) => {
                let sweep = self.kept.sweep(recopy.rows.clone(), retention);
                self.is_reset = !sweep.kept.is_empty();
                if sweep.takes_all() { TableAction::Truncate(sweep) } else { TableAction::Remove(sweep) }
            }
            // The rows of dropped partitions were not among those that the source has lost now.
            Event::Truncate { .. } | Event::Renamed { .. } => {
                let retention = Retention { dropped_partitions: retention.dropped_partitions, ..Retention::default() };
                TableAction::Truncate(self.kept.sweep(RowSet::all(), retention))
            }
            Event::Dropped(_) => TableAction::Drop,
            Event::RecopyEnded(_) => {
                self.is_reset = false;
                TableAction::Nothing
            }
            Event::PartitionsDropped { .. } => TableAction::Nothing,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use pipeline_api::{Recopy, RecopyCause, TableId, TableSchema};

    use super::*;

    #[test]
    fn a_resnapshot_ends_in_a_sweep_unless_a_skipped_truncate_cuts_it_short() {
        let schema = Arc::new(TableSchema { id: TableId::new(["t"]), columns: Vec::new(), key: Vec::new() });
        let started = Event::RecopyStarted(Recopy::whole(schema.clone(), RecopyCause::Repair));
        let ended = Event::RecopyEnded(schema.clone());
        let mut state = SweepState::default();

        let keeping = Retention { truncated_rows: true, ..Retention::default() };

        assert!(matches!(state.apply(&started, keeping), TableAction::MarkOldRows));
        assert!(matches!(state.apply(&ended, keeping), TableAction::SweepOldRows(sweep) if sweep.takes_all()));

        state.apply(&started, keeping);
        state.apply(&Event::TruncateSkipped(schema), keeping);
        assert!(matches!(state.apply(&ended, keeping), TableAction::Nothing));

        state.apply(&started, keeping);
        assert!(matches!(state.apply(&ended, keeping), TableAction::SweepOldRows(sweep) if sweep.takes_none()));
    }
}
