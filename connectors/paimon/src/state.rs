//! The sink's part of a checkpoint.

use std::collections::BTreeMap;

use pipeline_api::{Code, Error, Result, TableId};
use pipeline_tables::SweepState;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::commit::{Commit, SnapshotMark};

pub const VERSION: u32 = 1;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub version: u32,
    pub lineage: Uuid,
    /// The tables may hold later changes than this state, and then need a re-snapshot.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_rewound: bool,
    pub tables: Vec<TableState>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TableState {
    pub id: TableId,
    /// See [`crate::format::Schema::table_id`].
    pub table_id: Uuid,
    /// The table is in the plan.
    pub is_planned: bool,
    /// The id of the last checkpoint that has changed it.
    pub checkpoint: u64,
    /// The snapshot that has the last commit before `commit`.
    pub last: Option<SnapshotMark>,
    /// This commit may not have happened yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<Commit>,
    /// What was wrong with the table when it left the plan. It comes back only with a re-snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub damage: Option<String>,
    /// The file keeps its deleted rows, or it has rows of an origin that is not in the plan.
    pub keeps_rows: bool,
    pub next_sequence: i64,
    pub origins: Vec<Origin>,
    /// See [`pipeline_api::SinkTable::masks`].
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub masks: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Origin {
    pub id: TableId,
    pub sweep: SweepState,
    /// During a re-snapshot, the rows with a lower sequence number than this are old.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mark: Option<i64>,
    /// Up to this snapshot, no other writer has renumbered the rows since the mark.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mark_checked_to: Option<SnapshotMark>,
    /// All its rows have been removed, and none has come since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_emptied: bool,
    /// The table was empty when the user asked for a new copy. So that copy may replace the changes that waited before it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_nothing_yet: bool,
}

impl Origin {
    pub fn awaits_sweep(&self) -> bool {
        self.mark.is_some() && self.sweep.is_resnapshotting
    }
}

impl TableState {
    /// Whether a re-snapshot would bring back all that the table should have.
    pub fn can_be_copied_again(&self) -> bool {
        !self.keeps_rows && !self.origins.iter().any(|origin| origin.sweep.has_kept_rows())
    }
}

impl State {
    pub fn read(saved: &serde_json::Value) -> Result<Self> {
        if saved.is_null() {
            return Ok(Self::default());
        }
        if saved["version"] != VERSION {
            return Err(Error::new(Code::StateTooNew, "a later release has written the state of the Paimon sink"));
        }
        Ok(Self::deserialize(saved)?)
    }

    pub fn into_tables(self) -> BTreeMap<TableId, TableState> {
        self.tables.into_iter().map(|table| (table.id.clone(), table)).collect()
    }
}
