//! The sink's part of a checkpoint.

use pipeline_api::{Marker, TableId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::keys::Identity;
use crate::removals::RemovalsFile;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TableState {
    pub table: TableId,
    pub uuid: Uuid,
    /// The marker that the table has before `pending`.
    pub checkpoint: u64,
    /// A copy of all its rows is under way, so reads and inserts replace the row with their key.
    pub is_recopied: bool,
    /// It has kept rows through a TRUNCATE, so from then on inserts replace too.
    pub has_truncated_rows: bool,
    pub pending: Option<Pending>,
}

/// A commit, in a form that can be finished by any later run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pending {
    pub marker: Marker,
    pub effects: Effects,
    /// Iceberg's JSON for each data file, in the order of their rows.
    pub files: Vec<String>,
    pub removals: Option<RemovalsFile>,
    pub identity: Identity,
}

/// What a commit does beside adding and removing rows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Effects {
    /// Every earlier row goes.
    pub truncates: bool,
    /// Every earlier row is to go when the copy that starts here ends.
    pub starts_recopy: bool,
    pub ends_recopy: bool,
    pub drops: bool,
}

impl TableState {
    /// Moves on to how the table is after its pending commit. Returns whether it still exists then.
    pub fn settle(&mut self) -> bool {
        let Some(pending) = self.pending.take() else { return true };
        self.checkpoint = pending.marker.checkpoint;
        !pending.effects.drops
    }
}
