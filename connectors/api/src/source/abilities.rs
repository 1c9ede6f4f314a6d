//! What a source may offer beyond reading.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::SourceState;
use crate::{ChangeBatch, FlinkTable, Result, TableId, Visitor};

/// Lets `verify` compare the sinks with the source's current rows.
#[async_trait]
pub trait SourceScan: Send + Sync {
    /// Gives every current row of these tables, in short reads that hold up no writer.
    /// `saved` is the state of the latest checkpoint, whose types the rows have.
    async fn scan(&self, tables: &[TableId], saved: &SourceState, visit: Visitor<'_, ChangeBatch>) -> Result<()>;

    /// A [`crate::Step::offset`] that lies after everything that readers can see now, and that the log will reach.
    async fn head(&self) -> Result<u64>;
}

/// Lets `status` and the metrics show how much log is waiting.
#[async_trait]
pub trait SourceLag: Send + Sync {
    /// How far a [`SourceState::position`] is behind, and what the server keeps for it. The position is null before a
    /// first start. The call changes nothing.
    async fn log_status(&self, position: &serde_json::Value) -> Result<LogStatus>;
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct LogStatus {
    pub lag_bytes: Option<u64>,
    pub lag_records: Option<u64>,
    /// Bytes of log, by what makes the server keep them.
    pub retained: BTreeMap<String, u64>,
    pub warnings: Vec<String>,
}

/// For a source that makes its server keep the log until a checkpoint is confirmed, as a replication slot does.
#[async_trait]
pub trait LogRetention: Send + Sync {
    /// Names what holds the log, with its server. Two sources of a list must not have the same.
    fn holder(&self) -> String;

    /// Says what the server keeps for the pipeline, and how an administrator removes that.
    fn kept_objects(&self) -> String;

    /// Tells whoever stops the pipeline what it leaves on the server, and how to remove that.
    fn left_behind(&self) -> String;

    /// Makes the server keep its log from the confirmed position on, for a savepoint. Returns the name of what keeps it.
    async fn keep_log(&self) -> Result<String>;

    /// Says what [`Self::keep_log`] has made, and how to remove it.
    fn describe_kept_log(&self, name: &str) -> String;

    /// Undoes [`Self::keep_log`].
    async fn release_log(&self, name: &str) -> Result<()>;

    /// Fails if [`Self::rewind`] would. It changes nothing.
    async fn check_rewind(&self, saved: &SourceState, kept_log: Option<&str>) -> Result<()>;

    /// Makes the log readable from `saved` again, with what [`Self::keep_log`] made. A crash may repeat the call.
    async fn rewind(&self, saved: &SourceState, kept_log: Option<&str>) -> Result<()>;

    /// Names what [`Self::tear_down`] would remove, or fails if that would. It changes nothing.
    async fn owned_objects(&self, saved: &SourceState) -> Result<Vec<String>>;

    /// Removes what the pipeline has made on the server. A crash may repeat the call.
    async fn tear_down(&self, saved: &SourceState) -> Result<()>;
}

/// Lets `resnapshot` and `--on-edit copy` read a log again, where the source takes no snapshot.
#[async_trait]
pub trait SourceReplay: Send + Sync {
    /// The tables that are read again whenever this one is, because they share a log with it.
    fn companions(&self, table: &TableId) -> Vec<TableId>;

    /// The tables whose logs update or delete rows, as far as the file and the state tell.
    fn retracting_tables(&self, saved: &SourceState) -> BTreeSet<TableId>;

    /// Says for people what these tables' logs no longer have. The call changes nothing.
    async fn gaps(&self, tables: &BTreeSet<TableId>) -> Result<Vec<String>>;

    /// The state that gives these tables from their start, and all others from where `saved` stands.
    fn rewind(&self, saved: &SourceState, tables: &BTreeSet<TableId>) -> Result<SourceState>;
}

/// Lets `init` write a table for a source whose tables are declared.
#[async_trait]
pub trait SourceInference: Send + Sync {
    /// The keys and values that suit a sample of the first table's records. There are none if it has no record.
    async fn infer_table(&self) -> Result<Vec<(&'static str, String)>>;
}

/// Lets `init` print one script for all that the server lacks.
#[async_trait]
pub trait SourceSetup: Send + Sync {
    /// Returns the statements that an administrator must run so that the source can capture the tables of `database`,
    /// present and future. They remove every problem with [`crate::Code::PermissionDenied`], and may hold the fixes of
    /// others word for word. The script is empty if nothing is missing. The call changes nothing.
    async fn setup_script(&self, database: &str) -> Result<String>;
}

/// Lets `export flink` write the source as a Flink SQL table.
pub trait SourceFlinkExport: Send + Sync {
    /// An error names the setting that Flink SQL lacks.
    fn flink_table(&self, table: &TableId) -> Result<FlinkTable, String>;
}
