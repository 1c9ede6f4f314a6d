//! The source's part of a checkpoint.

use pipeline_api::{Result, SourceState, TableId};
use pipeline_cdc::{LogPosition, Progress, RowCounts};
use serde::{Deserialize, Serialize};

use crate::client::ClusterTime;
use crate::config::MongodbConfig;
use crate::table::{EarlierNames, Table};

pub type State = pipeline_api::TypedState<Position, Details>;

/// Unlike a resume token, a time holds for any filter of the stream, so the file's `tables` can be edited.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Position {
    /// Every change before this time has been emitted.
    pub next: ClusterTime,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    partial: Option<PartialTransaction>,
    /// A server that has been restored to an earlier state lacks this.
    pub last_change: Option<LastChange>,
    /// An entry of the oplog that the latest snapshot has seen. Such a server may lack this too.
    pub snapshot_entry: Option<ClusterTime>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct PartialTransaction {
    time: ClusterTime,
    /// How many of each table's events have been emitted.
    rows: Vec<(TableId, u64)>,
}

impl Position {
    pub fn after(time: ClusterTime) -> Self {
        Self { next: time.next(), partial: None, last_change: None, snapshot_entry: None }
    }

    pub fn advance_to(&mut self, next: ClusterTime) {
        self.next = self.next.max(next);
        // After an edit of `tables`, the stream may show nothing of the partial transaction.
        self.partial.take_if(|partial| partial.time < next);
    }
}

impl LogPosition for Position {
    type Transaction = ClusterTime;
    type TableKey = TableId;

    fn offset(&self) -> u64 {
        self.next.0
    }

    fn partial_rows(&self, transaction: &ClusterTime) -> Option<RowCounts<TableId>> {
        let partial = self.partial.as_ref().filter(|partial| partial.time == *transaction)?;
        Some(partial.rows.iter().cloned().collect())
    }

    fn set_partial(&mut self, transaction: &ClusterTime, rows: RowCounts<TableId>) {
        self.partial = Some(PartialTransaction { time: *transaction, rows: rows.into_iter().collect() });
    }

    fn has_partial(&self) -> bool {
        self.partial.is_some()
    }

    fn clear_partial(&mut self) {
        self.partial = None;
    }
}

/// What a checkpoint stores beside the position. No write may change it, or a run could not go on from a sink's marker.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Details {
    /// A run with `scan.startup.mode: snapshot` has ended.
    pub finished: bool,
    /// The position counts for nothing, and every table needs a re-snapshot.
    pub abandoned: bool,
    #[serde(default, skip_serializing_if = "EarlierNames::is_empty")]
    pub earlier_names: EarlierNames,
    pub tables: Vec<Table>,
    /// Tables that were captured once. The sinks still hold their rows.
    pub retired: Vec<Table>,
    /// The progress of each snapshot that has not ended.
    pub copies: Vec<(TableId, Progress)>,
}

/// The latest change that has been emitted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LastChange {
    pub time: ClusterTime,
    pub database: String,
}

impl Details {
    /// They are empty before a first start.
    pub fn load(saved: Option<&SourceState>) -> Result<Self> {
        Ok(saved.map(State::load).transpose()?.flatten().map(|state| state.details).unwrap_or_default())
    }

    /// The earlier names, also of the tables whose rename the stream has yet to show.
    pub fn all_earlier_names(&self, config: &MongodbConfig) -> EarlierNames {
        let declared = self.retired.iter().chain(&self.tables).filter(|table| config.declaration(table.id()).is_some());
        let mut names = self.earlier_names.clone();
        names.extend(declared.map(|table| (table.uuid, table.id().clone())));
        names
    }

    /// Retires every table, so that the next run adds it again with a re-snapshot.
    pub fn abandon_log(&mut self, config: &MongodbConfig) {
        let earlier_names = self.all_earlier_names(config);
        let retired = self.retired.drain(..).chain(self.tables.drain(..)).collect();
        *self = Self { abandoned: true, retired, earlier_names, ..Self::default() };
    }
}
