//! The source's part of a checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::TableId;
use pipeline_cdc::Progress;
use serde::{Deserialize, Serialize};

use crate::cascade::SavedCascades;
use crate::catalog::Table;
use crate::position::Position;
use crate::store::{KeptEvents, SavedStore};

/// What a checkpoint stores beside the position.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Details {
    /// The server whose binlog the position is in. Files and offsets mean nothing on any other.
    pub server: String,
    /// A run with `scan.startup.mode: snapshot` has ended.
    pub finished: bool,
    /// The position counts for nothing, and every table needs a re-snapshot.
    pub abandoned: bool,
    /// Transactions are skipped until one has this time or a later one.
    pub skip_before: Option<i64>,
    /// The XA transactions that are prepared, and whose rows that matter are all in `prepared`.
    #[serde(rename = "harmless_xids", default, skip_serializing_if = "BTreeSet::is_empty")]
    pub known_xids: BTreeSet<String>,
    /// The events of those prepared transactions that have any.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub prepared: BTreeMap<String, KeptEvents>,
    #[serde(default, skip_serializing_if = "SavedCascades::is_empty")]
    pub cascades: SavedCascades,
    #[serde(default, skip_serializing_if = "SavedStore::is_unused")]
    pub store: SavedStore,
    pub tables: Vec<Table>,
    /// Tables that were captured once. The sinks still hold their rows.
    pub retired: Vec<Table>,
    /// The progress of each snapshot that has not ended.
    pub copies: Vec<(TableId, Progress)>,
}

impl Details {
    pub fn captures(&self, id: &TableId) -> bool {
        self.tables.iter().any(|table| table.schema.id == *id)
    }

    /// The ids of the tables that are captured, or were once.
    pub fn known_tables(&self) -> impl Iterator<Item = &TableId> {
        self.tables.iter().chain(&self.retired).map(|table| &table.schema.id)
    }

    /// Retires every table, so that the next run adds it again with a re-snapshot.
    pub fn abandon_log(&mut self) {
        let retired = self.retired.drain(..).chain(self.tables.drain(..)).collect();
        *self = Self { abandoned: true, retired, ..Self::default() };
    }
}

pub type State = pipeline_api::TypedState<Position, Details>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_state_opens_whole() {
        let (_, body) = include_str!("../../../tests/fixtures/v1/mysql.checkpoint").split_once('\n').unwrap();
        let mut checkpoint: serde_json::Value = serde_json::from_str(body).unwrap();
        let saved = serde_json::from_value(checkpoint["source"].take()).unwrap();
        assert_eq!(State::load(&saved).unwrap().unwrap().store().unwrap(), saved);
    }
}
