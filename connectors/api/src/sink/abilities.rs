//! What a sink may offer beyond writing. Wherever a method takes `saved`, that is a [`crate::Prepared::state`].

use async_trait::async_trait;
use serde_json::Value;
use uuid::Uuid;

use super::{Marker, SinkRow, SinkTable};
use crate::{ChangeBatch, FlinkTable, Result, TableId, Visitor};

/// Lets `verify` compare the sink with the source.
#[async_trait]
pub trait SinkVerify: Send + Sync {
    /// Gives the source's rows as [`Self::read_back`] would give them if the sink held them.
    fn render(&self, batch: &ChangeBatch, visit: Visitor<'_, SinkRow>) -> Result<()>;

    /// Gives what is committed of a table, in order and in bounded memory. A table that does not exist has no rows.
    /// `saved` tells which rows the sink keeps on purpose.
    async fn read_back(&self, table: &SinkTable, saved: &Value, visit: Visitor<'_, SinkRow>) -> Result<()>;
}

/// Lets `peek` show a few rows.
#[async_trait]
pub trait SinkPeek: Send + Sync {
    /// Returns up to `limit` of the rows that were committed last, or `None` if the sink has no such table. `table` is an
    /// id after the routes. The call changes nothing.
    async fn peek(&self, table: &TableId, limit: usize) -> Result<Option<PeekedRows>>;
}

#[derive(Debug)]
pub struct PeekedRows {
    /// Where the rows are, such as `Kafka topic public.orders`.
    pub place: String,
    pub columns: Vec<String>,
    /// Each value is text, or `None` for NULL.
    pub rows: Vec<Vec<Option<String>>>,
}

/// Lets a run go back to a savepoint that the sink has already passed.
#[async_trait]
pub trait SinkRewind: Send + Sync {
    /// Keeps what a rewind to `saved` would need from being cleaned up. `savepoint` calls it.
    async fn pin(&self, saved: &Value) -> Result<()>;

    /// Fails if [`Self::rewind`] would. It changes nothing.
    async fn check_rewind(&self, saved: &Value, all: &[Value], lineage: Uuid) -> Result<()>;

    /// Brings the tables back to how they were at `saved`, and returns the state that they then have. A crash may repeat
    /// the call. `all` has every sink's state, since two sinks may share a catalog.
    async fn rewind(&self, saved: &Value, all: &[Value], lineage: Uuid) -> Result<Value>;
}

/// The rewind of a sink that cannot take anything back, and whose readers accept the changes a second time.
pub struct Redelivery;

#[async_trait]
impl SinkRewind for Redelivery {
    async fn pin(&self, _: &Value) -> Result<()> {
        Ok(())
    }

    async fn check_rewind(&self, _: &Value, _: &[Value], _: Uuid) -> Result<()> {
        Ok(())
    }

    async fn rewind(&self, saved: &Value, _: &[Value], _: Uuid) -> Result<Value> {
        Ok(saved.clone())
    }
}

/// Lets a run that has only a savepoint find out where the sink's tables stand.
#[async_trait]
pub trait TableMarkers: Send + Sync {
    /// Returns the markers of the tables that `saved` knows, and a state that takes those tables as they are now. With
    /// `may_keep_rows`, a skipped TRUNCATE may have left rows in them since. It changes nothing.
    async fn adopt(&self, saved: &Value, may_keep_rows: bool) -> Result<(Vec<Marker>, Value)>;
}

/// Lets the engine tell whether a stored state is about the destination that the file now names.
#[async_trait]
pub trait SinkIdentity: Send + Sync {
    /// Whether the destination holds what `saved` names. That tells the states of several sinks of one type apart.
    async fn recognizes(&self, saved: &Value) -> Result<bool>;

    /// The tables of `saved` whose earlier rows are not where this sink would now write. It changes nothing.
    async fn losses(&self, saved: &Value) -> Result<Vec<Loss>>;
}

/// A table that needs a re-snapshot, unless the user accepts that it lacks rows.
#[derive(Debug, Clone)]
pub struct Loss {
    /// The table's id after the routes.
    pub table: TableId,
    pub cause: String,
    /// The file has been edited to write elsewhere. Nothing has happened to the rows.
    pub is_edit: bool,
}

/// Lets `export flink` write the sink as a Flink SQL table.
pub trait SinkFlinkExport: Send + Sync {
    /// An error names the setting that Flink SQL lacks.
    fn flink_table(&self, table: &SinkTable) -> Result<FlinkTable, String>;
}
