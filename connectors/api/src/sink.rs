use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    ChangeBatch, ChangeMode, ColumnType, Error, Event, Problem, Result, RowError, Shard, SinkRow, TableId, TableSchema,
    Visitor,
};

/// What a sink stores in the same commit as the data, to tell later which checkpoint it holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Marker {
    pub version: u32,
    pub pipeline: String,
    /// Chosen at a pipeline's first start. It tells this state's commits from those of any other with the same name.
    pub lineage: Uuid,
    pub checkpoint: u64,
    pub position: serde_json::Value,
    /// Absent if more than the position would be needed to go on from here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub basis: Option<MarkerBasis>,
}

/// What lets a run with an older checkpoint go on from a marker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MarkerBasis {
    /// A digest of the plan.
    pub plan: String,
    /// How many tables, of sinks that mark them, get changes in this commit.
    pub tables: usize,
}

impl Marker {
    pub const VERSION: u32 = 1;

    pub fn encode(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// For a marker that a destination holds although it does not belong to the pipeline's state.
    pub fn foreign(&self, holder: &str, own_lineage: Option<Uuid>) -> Problem {
        let state = if own_lineage.is_some() { "is of another first start" } else { "is missing" };
        let held = format!("checkpoint {} of pipeline {}, at {}", self.checkpoint, self.pipeline, self.position);
        Problem::error(format!("{holder} holds {held}, but the state in `state.dir` {state}"))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        match serde_json::from_slice::<Self>(bytes) {
            Ok(marker) if marker.version == Self::VERSION => Ok(marker),
            _ => Err(Error::fatal("its marker was written by a newer release or by another program")),
        }
    }
}

/// A `sink` block that has been read.
#[async_trait]
pub trait SinkConfig: Send + Sync {
    /// Whether its commit is lost with the process, as a Kafka transaction is. That commit then decides whether a
    /// checkpoint happened, so a pipeline has one such sink at most.
    fn decides(&self) -> bool {
        false
    }

    /// Whether readers expect a table's whole history there, so that it cannot take over a table half way.
    fn keeps_history(&self) -> bool {
        true
    }

    /// Whether it holds each table's current rows, rather than its changes.
    fn keeps_rows(&self) -> bool {
        false
    }

    /// Whether each of its tables has a marker, and commits on its own.
    fn marks_tables(&self) -> bool {
        false
    }

    /// Whether the columns that it is given need their [`crate::TypeHint`].
    fn reads_hints(&self) -> bool {
        false
    }

    /// Whether a column that it holds can change its type in this way.
    fn can_retype(&self, _from: &ColumnType, _to: &ColumnType) -> bool {
        true
    }

    /// The checkpoint interval that suits it, if the usual one is too short.
    fn preferred_interval(&self) -> Option<Duration> {
        None
    }

    /// How long written events may wait for their checkpoint.
    fn longest_wait(&self) -> Option<Duration> {
        None
    }

    /// Where it writes, in words that hold no secret. Another place lacks what this one was given.
    fn destination(&self) -> String;

    /// What is wrong with giving it these tables, as far as can be told offline.
    fn check(&self, _tables: &[SinkTable]) -> Vec<Problem> {
        Vec::new()
    }

    /// The rows that it cannot take. It is given no batch that has any.
    fn screen(&self, _batch: &ChangeBatch) -> Vec<RowError> {
        Vec::new()
    }

    /// Looks at the destination and changes nothing. `lineage` is that of the pipeline's state, if it has any.
    async fn inspect(&self, tables: &[SinkTable], lineage: Option<Uuid>) -> SinkInspection;

    /// The rows as [`SinkConfig::read_back`] would give them.
    fn spell(&self, _batch: &ChangeBatch, _visit: Visitor<'_, SinkRow>) -> Result<()> {
        Ok(())
    }

    /// Gives what is committed of a table, in order. Returns `false` if it is a sink that cannot be read.
    async fn read_back(&self, _table: &TableSchema, _visit: Visitor<'_, SinkRow>) -> Result<bool> {
        Ok(false)
    }

    /// Whether its destination holds what `saved` names. That tells the states of several sinks of one type apart.
    async fn recognizes(&self, _saved: &serde_json::Value) -> Result<bool> {
        Ok(false)
    }

    /// The tables of `saved` whose earlier rows are not where this sink would now write. It changes nothing.
    async fn losses(&self, _saved: &serde_json::Value) -> Result<Vec<Loss>> {
        Ok(Vec::new())
    }

    /// Keeps what [`SinkConfig::rewind`] would need for `saved` from being cleaned up.
    async fn pin(&self, _saved: &serde_json::Value) -> Result<()> {
        Ok(())
    }

    /// Brings its tables back to how they were at `saved`, and returns the state that they then have. Unless it `applies`,
    /// it only checks that it could. It can be repeated. `all` has every sink's state, since two may share a catalog.
    async fn rewind(
        &self,
        saved: &serde_json::Value,
        _all: &[serde_json::Value],
        _lineage: Uuid,
        _applies: bool,
    ) -> Result<serde_json::Value> {
        Ok(saved.clone())
    }

    /// The markers of the tables that `saved` knows, and the state that takes those tables as they are.
    /// With `may_keep_rows`, a TRUNCATE may have left rows in them since.
    async fn adopt(&self, saved: &serde_json::Value, _may_keep_rows: bool) -> Result<(Vec<Marker>, serde_json::Value)> {
        Ok((Vec::new(), saved.clone()))
    }

    /// An error names what Flink SQL lacks.
    fn flink_table(&self, _table: &SinkTable) -> Result<crate::FlinkTable, String> {
        Err("a sink other than Kafka and print".to_owned())
    }

    fn writes_local_files(&self) -> bool {
        false
    }

    /// From now on it is one shard's, and has its own names on the server.
    fn split(&mut self, _shard: Shard) {}

    /// The last marker of each instance that has run this pipeline with another number of shards, where it can tell.
    async fn other_splits(&self) -> Result<Vec<(Option<Shard>, Marker)>> {
        Ok(Vec::new())
    }

    /// Finishes the commits that the `formers` states hold for these tables, and marks the tables with `lineage`. Returns
    /// the state that they then have. It can be repeated.
    async fn inherit(
        &self,
        _formers: &[&serde_json::Value],
        _tables: &BTreeSet<TableId>,
        _lineage: Uuid,
        _cache: &Path,
    ) -> Result<serde_json::Value> {
        Ok(serde_json::Value::Null)
    }

    /// Connects, and makes sure that no earlier run can commit any more. It creates no table or topic for data.
    async fn connect(&self, context: SinkContext<'_>) -> Result<Box<dyn Sink>>;
}

#[derive(Debug, Default)]
pub struct SinkInspection {
    pub problems: Vec<Problem>,
    /// Where a deciding sink keeps its markers, if it has none there.
    pub unmarked: Option<String>,
    /// What a run would create or alter there.
    pub actions: Vec<String>,
}

pub struct SinkContext<'a> {
    /// An empty folder for files that can be made again.
    pub cache: &'a Path,
    pub budget: crate::MemoryBudget,
    pub claims: crate::Claims,
}

/// A table that needs a new copy, unless the user accepts that it lacks rows.
#[derive(Debug, Clone)]
pub struct Loss {
    /// Its id after the routes.
    pub table: TableId,
    pub cause: String,
    /// The file has been edited to write elsewhere. Nothing has happened to the rows.
    pub is_edit: bool,
}

/// A table that an accident has left with wrong rows, and that a new copy of its origins puts right with no loss.
#[derive(Debug, Clone)]
pub struct Damage {
    pub origins: Vec<TableId>,
    pub cause: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SinkTable {
    pub schema: Arc<TableSchema>,
    /// The tables that are routed to it.
    pub origins: Vec<TableId>,
    pub source: SourceName,
    pub change_mode: ChangeMode,
    /// Terms such as `region` or `day(placed_at)`.
    pub partition_keys: Vec<String>,
    /// The columns whose value in an old row is not the one that was delivered, such as `NOW()`. Never all of them.
    pub unstable_columns: Vec<String>,
    /// A digest of the rules that hide columns of its origins. It is empty if none does.
    pub masks: String,
    /// The user has asked for it to be copied again, so the sink may give up what it holds and cannot keep.
    pub is_renewed: bool,
}

/// Where a pipeline's rows come from.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct SourceName {
    /// See [`crate::SourceConfig::product`].
    pub product: &'static str,
    /// That of its first table.
    pub database: Option<String>,
}

/// The calls come in the order below, and then `write` and `prepare` repeat.
///
/// After any error a sink is dropped and connected anew. An error from a commit means that its outcome is unknown.
#[async_trait]
pub trait Sink: Send {
    /// The last marker that was committed. Only a sink that [decides](SinkConfig::decides) is asked.
    async fn committed_marker(&mut self) -> Result<Option<Marker>>;

    /// Finishes the commit that `saved` describes, unless it is already done. `saved` is a [`Prepared::state`].
    async fn recover(&mut self, saved: &serde_json::Value) -> Result<()>;

    /// What [`Sink::recover`] has found. [`Sink::start`] refuses such a table unless it is renewed.
    fn damage(&self) -> Vec<Damage> {
        Vec::new()
    }

    /// Creates or alters whatever these tables need. It is called again when they change, right after a commit.
    async fn start(&mut self, tables: &[SinkTable], lineage: Uuid) -> Result<()>;

    /// Accepts an event, which need not be durable or visible yet. The previous commit may still be running.
    /// It concerns only the rows that came from `origin`.
    async fn write(&mut self, event: &Event, origin: &TableId) -> Result<()>;

    /// Every table has been written up to the same point of the log, so changes that wait for their order can go.
    async fn align(&mut self) -> Result<()> {
        Ok(())
    }

    /// Makes everything written so far ready to commit. The previous commit has ended.
    /// With `mark_idle`, the marker is stored even if nothing was written.
    async fn prepare(&mut self, marker: &Marker, mark_idle: bool) -> Result<Prepared>;

    /// Ends with an error if the sink finds by itself that it cannot go on, whether or not it is being written to.
    fn watch(&self) -> BoxFuture<'static, Error> {
        Box::pin(std::future::pending())
    }

    /// After the last commit of a run that has caught up: completes what it does beside the stream.
    async fn finish(self: Box<Self>) {}
}

pub struct Prepared {
    /// Stored in the checkpoint.
    pub state: serde_json::Value,
    /// Started once the checkpoint is stored.
    pub commit: BoxFuture<'static, Result<()>>,
}

impl Prepared {
    /// For a sink that has delivered everything already.
    pub fn delivered() -> Self {
        Self { state: serde_json::Value::Null, commit: Box::pin(async { Ok(()) }) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_marker_opens_and_a_later_one_is_refused() {
        let stored = r#"{"checkpoint":42,"lineage":"6b1e0c1e-52b0-4bd6-9c0e-3f1d7a9b2c44","pipeline":"orders","position":{"lsn":"0/1A2B3C8"},"version":1}"#;
        let marker = Marker::decode(stored.as_bytes()).unwrap();
        assert_eq!((marker.checkpoint, marker.position["lsn"].as_str()), (42, Some("0/1A2B3C8")));
        assert_eq!(marker.encode(), stored);
        assert!(Marker::decode(stored.replace(r#""version":1"#, r#""version":2"#).as_bytes()).is_err());
    }
}
