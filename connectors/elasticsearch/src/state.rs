//! The sink's part of a checkpoint. Every later release must be able to read this.

use std::sync::Arc;

use pipeline_api::journal::Extent;
use pipeline_api::{Code, Error, Marker, Result, TableId, TableSchema};
use pipeline_tables::SweepState;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

pub const VERSION: u32 = 1;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct State {
    pub version: u32,
    /// See [`crate::progress::Progress::destination`].
    pub destination: Uuid,
    /// The last number that a step or a document has got.
    pub number: u64,
    /// The cluster has done the steps up to the first of these numbers, and none after the second. It is absent where the
    /// cluster is to be taken as it is.
    pub steps: Option<(u64, u64)>,
    pub commit: Option<Commit>,
    /// The checkpoints have had the rejected documents of the steps up to this one.
    pub reported_step: u64,
    /// The indexes hold later changes than the checkpoint.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_rewound: bool,
    pub tables: Vec<TableState>,
}

/// The steps that a checkpoint has yet to send.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Commit {
    pub journal: Extent,
    pub marker: Marker,
    pub last_step: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableState {
    /// The columns that the documents of the write index have.
    pub schema: Arc<TableSchema>,
    pub origins: Vec<Origin>,
    /// The write index is not the one that readers search.
    pub aside: Option<Aside>,
    /// The table is a database's, so it comes back from a pause with a re-snapshot.
    pub is_copied: bool,
    /// See [`pipeline_api::SinkTable::masks`].
    pub masks: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub id: TableId,
    pub sweep: SweepState,
    /// A re-snapshot is under way in place, and the documents up to this version came before it.
    pub mark: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Aside {
    /// Readers have the source's log up to this time, in microseconds since 1970.
    pub since: i64,
    pub awaits: Awaited,
}

/// What must end before readers get an index that is built aside.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Awaited {
    Nothing,
    Resnapshot,
    /// The rows come again with no event at their end, so the index is whole once no table is being copied.
    Copies,
}

impl State {
    pub fn read(saved: &Value) -> Result<Self> {
        match Option::<Self>::deserialize(saved)? {
            Some(state) if state.version > VERSION => {
                Err(Error::new(Code::StateTooNew, "a newer release has written the sink's state"))
            }
            state => Ok(state.unwrap_or_default()),
        }
    }

    /// The same state for a cluster that is taken as it is.
    pub fn adopted(self) -> Self {
        Self { version: VERSION, steps: None, commit: None, reported_step: u64::MAX, ..self }
    }
}
