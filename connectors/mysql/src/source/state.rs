use std::collections::BTreeSet;

use pipeline_api::TableId;
use pipeline_cdc::Progress;
use serde::{Deserialize, Serialize};

use crate::catalog::table::Table;
use crate::position::offset::{BinlogFile, Position};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Details {
    /// Files and offsets mean nothing on any other.
    pub server: String,
    /// The position's file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<BinlogFile>,
    /// A run with `scan.startup.mode: snapshot` has ended.
    pub finished: bool,
    /// The position counts for nothing, and every table is to be copied again.
    pub abandoned: bool,
    /// Transactions are skipped until one has this time or a later one.
    pub skip_before: Option<i64>,
    /// The XA transactions that are prepared, and known to hold no row of a captured table.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub harmless_xids: BTreeSet<String>,
    pub tables: Vec<Table>,
    /// Tables that were captured once. The sinks still hold their rows.
    pub retired: Vec<Table>,
    pub copies: Vec<(TableId, Progress)>,
}

impl Details {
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
        let (_, body) = include_str!("../../../../tests/fixtures/v1/mysql.checkpoint").split_once('\n').unwrap();
        let saved =
            serde_json::from_value(serde_json::from_str::<serde_json::Value>(body).unwrap()["source"].take()).unwrap();
        assert_eq!(State::load(&saved).unwrap().unwrap().store().unwrap(), saved);
    }
}
