//! The source's part of a checkpoint. Every later release must be able to read it, so the stored names never change.

use std::collections::BTreeMap;

use pipeline_api::{TableId, TypedState};
use pipeline_cdc::{Key, Progress};
use serde::{Deserialize, Serialize};

use crate::catalog::{StoredExclusions, Table};
use crate::config::{PostgresConfig, PublicationKind};
use crate::lsn::Lsn;

/// A table with more pending re-reads gets a re-snapshot instead, since each checkpoint has to store them all.
const MAX_REREADS_PER_TABLE: usize = 20_000;

pub type State = TypedState<Position, Details>;

/// Where the log continues.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Position {
    /// Every transaction that committed before this has been emitted.
    pub lsn: Lsn,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partial: Option<PartialTransaction>,
    /// This is here, and not in the details, because a marker that moves the position vouches that those are unchanged.
    #[serde(rename = "witness", default, skip_serializing_if = "Option::is_none")]
    pub last_commit: Option<LastCommit>,
}

/// The transaction after a position, of which the first part has been emitted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PartialTransaction {
    pub commit: Lsn,
    /// How many of its changes have been emitted, by table oid. They are counted because the rows of a COPY share an LSN.
    pub changes: BTreeMap<u32, u64>,
}

/// The last transaction that the server sent before a position. See [`crate::slot::history`].
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LastCommit {
    pub commit: Lsn,
    /// When it committed, in microseconds since 1970.
    pub time: i64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Details {
    pub origin: Origin,
    /// The slot is the pipeline's own, and not one that it has adopted.
    pub made_slot: bool,
    /// The timeline that the position is in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeline: Option<u32>,
    /// A run with `scan.startup.mode: snapshot` has ended, and needs no slot any more.
    pub finished: bool,
    /// The position no longer counts. The next start makes a new slot, and takes a re-snapshot of every table.
    pub abandoned: bool,
    pub tables: Vec<Table>,
    /// The tables that were captured once. The sinks still have their rows.
    pub retired: Vec<Table>,
    /// The progress of each snapshot that has not ended.
    pub copies: Vec<(TableId, Progress)>,
    /// What is left to read through the publications of former shards or of an earlier file, in order.
    #[serde(rename = "legs", default, skip_serializing_if = "Vec::is_empty")]
    pub inherited_spans: Vec<InheritedSpan>,
    /// After those spans, the log is also read through the publication of inserts.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reads_inserts: bool,
    #[serde(rename = "unproven", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub rereads: PendingRereads,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exclusions: StoredExclusions,
}

impl Details {
    pub fn abandon_log(&mut self) {
        self.abandoned = true;
        self.finished = false;
        self.retired.append(&mut self.tables);
        self.copies.clear();
    }

    /// The tables that are captured now, or were earlier.
    pub fn known_tables(&self) -> impl Iterator<Item = &TableId> {
        self.tables.iter().chain(&self.retired).map(|table| &table.schema.id)
    }

    /// The names of the pipeline's own publications.
    pub fn publications(&self, config: &PostgresConfig) -> Vec<String> {
        let kinds =
            PublicationKind::ALL.into_iter().filter(|kind| *kind != PublicationKind::Inserts || self.reads_inserts);
        kinds.map(|kind| config.publication_name(kind)).collect()
    }

    pub fn captures(&self, id: &TableId) -> bool {
        self.tables.iter().any(|table| table.schema.id == *id)
    }
}

/// Where the log comes from. A position means nothing anywhere else.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// The server's system identifier, which its standbys share.
    pub system: String,
    pub database: String,
    pub slot: String,
    pub publication: String,
}

/// A stretch of the log that is read through other publications than the pipeline's own.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct InheritedSpan {
    /// The span has the transactions that commit before this.
    pub until: Lsn,
    pub publications: Vec<String>,
}

/// The rows that may have to be read again, by the oid of their table.
pub type PendingRereads = BTreeMap<u32, TableRereads>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TableRereads {
    /// The rows, by their [`crate::log::key_digest`].
    pub rows: BTreeMap<u64, Reread>,
    /// The mark of the last row that did not fit in `rows`.
    pub overflow: Option<Lsn>,
}

impl TableRereads {
    pub fn add(&mut self, key_digest: u64, row: Reread) {
        if self.rows.len() < MAX_REREADS_PER_TABLE {
            self.rows.insert(key_digest, row);
        } else {
            self.overflow = Some(row.mark);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.overflow.is_none()
    }
}

/// A row whose last change went out with a placeholder for a TOAST value. Unless the log brings a later change of it, the
/// row is read again.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reread {
    pub key: Key,
    /// The row's `xmin` when it was first read.
    pub writer: u32,
    /// The transaction of the row's last logged change.
    pub transaction: u32,
    /// The change that `writer` made comes before this position.
    pub mark: Lsn,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_state_opens_whole() {
        let file = include_str!("../../../tests/fixtures/v1/postgres.checkpoint");
        let (_header, body) = file.split_once('\n').unwrap();
        let mut checkpoint: serde_json::Value = serde_json::from_str(body).unwrap();
        let saved = serde_json::from_value(checkpoint["source"].take()).unwrap();

        let state = State::load(&saved).unwrap().unwrap();
        assert_eq!(state.store().unwrap(), saved);
    }
}
