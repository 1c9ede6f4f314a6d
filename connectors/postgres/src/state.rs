//! The source's part of a checkpoint.

use std::collections::BTreeMap;

use pipeline_api::{TableId, TypedState};
use pipeline_cdc::Progress;
use serde::{Deserialize, Serialize};

use crate::catalog::Table;
use crate::lsn::Lsn;
use crate::source::reread::PendingRereads;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Position {
    /// Every transaction that committed before this has been emitted.
    pub lsn: Lsn,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partial: Option<PartialTransaction>,
    /// The last transaction before `lsn`. It is here, and not in the details, since a marker vouches that those are unchanged.
    #[serde(rename = "witness", default, skip_serializing_if = "Option::is_none")]
    pub last_commit: Option<crate::slot::history::LastCommit>,
}

/// The next transaction, of which the first part has been emitted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PartialTransaction {
    pub commit: Lsn,
    /// How many of its changes, by table oid. Rows of one COPY share an LSN, so they are counted.
    pub changes: BTreeMap<u32, u64>,
}

/// Where the log comes from. A position means nothing anywhere else.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub system: String,
    pub database: String,
    pub slot: String,
    pub publication: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Details {
    pub origin: Origin,
    pub made_slot: bool,

    /// That of the position.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeline: Option<u32>,
    /// A run with `scan.startup.mode: snapshot` has ended, and needs no slot any more.
    pub finished: bool,
    /// The position counts for nothing: the slot is to be made anew, and every table copied again.
    pub abandoned: bool,
    pub tables: Vec<Table>,
    /// Tables that were captured once. The sinks still hold their rows.
    pub retired: Vec<Table>,
    pub copies: Vec<(TableId, Progress)>,
    /// What is left to read through other publications than its own, in order. See [`crate::source::inherit`].
    #[serde(rename = "legs", default, skip_serializing_if = "Vec::is_empty")]
    pub inherited_spans: Vec<InheritedSpan>,
    #[serde(rename = "unproven", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rereads: PendingRereads,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct InheritedSpan {
    /// It has the transactions that commit before this.
    pub until: Lsn,
    pub publications: Vec<String>,
}

impl Details {
    pub fn abandon_log(&mut self) {
        (self.abandoned, self.finished) = (true, false);
        self.retired.append(&mut self.tables);
        self.copies.clear();
    }

    /// Now or earlier.
    pub fn has_captured(&self, id: &TableId) -> bool {
        self.tables.iter().chain(&self.retired).any(|table| table.schema.id == *id)
    }

    pub fn captures(&self, id: &TableId) -> bool {
        self.tables.iter().any(|table| table.schema.id == *id)
    }
}

pub type State = TypedState<Position, Details>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_state_opens_whole() {
        let (_, body) = include_str!("../../../tests/fixtures/v1/postgres.checkpoint").split_once('\n').unwrap();
        let saved =
            serde_json::from_value(serde_json::from_str::<serde_json::Value>(body).unwrap()["source"].take()).unwrap();
        assert_eq!(State::load(&saved).unwrap().unwrap().store().unwrap(), saved);
    }
}
