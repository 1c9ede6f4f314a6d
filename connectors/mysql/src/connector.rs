//! Implements the source contract for [`MysqlConfig`], by handing each call to the module that does the work.

use async_trait::async_trait;
use pipeline_api::{
    Change, ChangeBatch, Declared, Inspection, LogStatus, Output, Rereading, Result, ShardAssignment, Source,
    SourceConfig, SourceContext, SourceLag, SourceProperties, SourceScan, SourceSetup, SourceSharding, SourceState,
    TableId, TableProperties, Visitor, WrittenTables,
};
use serde::Deserialize;

use crate::catalog::Table;
use crate::client::Session;
use crate::config::{MysqlConfig, Startup};
use crate::source::{inherit, open};
use crate::state::State;
use crate::{binlog, inspect, position, snapshot, types};

#[async_trait]
impl SourceConfig for MysqlConfig {
    fn properties(&self) -> SourceProperties {
        SourceProperties {
            product: types::PRODUCT,
            rereading: Rereading::Snapshots { is_automatic: self.startup.takes_snapshot() },
            has_one_log: true,
            has_partitions: false,
            is_bounded: self.startup == Startup::Snapshot,
        }
    }

    fn identity(&self) -> String {
        "a MySQL server".to_owned()
    }

    fn declared(&self) -> Declared<'_> {
        // A table's id has two parts: its database and its name.
        self.capture.declared(2)
    }

    fn table_properties(&self, table: &TableId) -> TableProperties {
        self.capture.table_properties(table, table.namespace().last().cloned())
    }

    fn locate(&self, _: &TableId, change: &Change) -> String {
        position::describe(change.position)
    }

    async fn inspect(&self, saved: Option<&SourceState>) -> Inspection {
        let mut inspection = Inspection::default();
        let mut config = self.clone();
        config.capture.leave_out_paused(saved);
        let outcome = inspect::inspect(&config, saved, &mut inspection).await;
        inspection.conclude(outcome, self.place)
    }

    async fn first_captured(&self, written: &WrittenTables) -> Result<Option<TableId>> {
        let Some(table) = written.tables.iter().find(|id| self.selects(id)) else { return Ok(None) };
        let mut session = Session::connect(&self.login).await?;
        let identity = session.database_identity().await;
        session.close().await;
        Ok((identity? == written.database).then(|| table.clone()))
    }

    async fn sample(
        &self,
        tables: &[TableId],
        saved: Option<&SourceState>,
        rows: usize,
        output: &mut dyn Output,
    ) -> Result<()> {
        snapshot::sample(self, tables, &captured_tables(saved)?, rows, output).await
    }

    async fn open(&self, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
        let mut config = self.clone();
        config.capture.leave_out_paused(Some(context.saved));
        open::open(&config, context).await
    }

    fn abandon_log(&self, saved: &SourceState) -> Result<SourceState> {
        let Some(mut state) = State::load(saved)? else { return Ok(saved.clone()) };
        state.details.abandon_log();
        state.store()
    }

    fn describe_position(&self, position: &serde_json::Value) -> String {
        position::Position::deserialize(position).map_or_else(|_| position.to_string(), |position| position.to_string())
    }

    fn as_setup(&self) -> Option<&dyn SourceSetup> {
        Some(self)
    }

    fn as_scannable(&self) -> Option<&dyn SourceScan> {
        Some(self)
    }

    fn as_lag(&self) -> Option<&dyn SourceLag> {
        Some(self)
    }

    fn as_shardable(&self) -> Option<&dyn SourceSharding> {
        Some(self)
    }
}

fn captured_tables(saved: Option<&SourceState>) -> Result<Vec<Table>> {
    let state = saved.map(State::load).transpose()?.flatten();
    Ok(state.map(|state| state.details.tables).unwrap_or_default())
}

#[async_trait]
impl SourceScan for MysqlConfig {
    async fn scan(&self, tables: &[TableId], saved: &SourceState, visit: Visitor<'_, ChangeBatch>) -> Result<()> {
        snapshot::scan(self, tables, &captured_tables(Some(saved))?, visit).await
    }

    async fn head(&self) -> Result<u64> {
        let mut session = Session::connect(&self.login).await?;
        let head = session.head().await?;
        session.close().await;
        Ok(head.ordinal())
    }
}

#[async_trait]
impl SourceLag for MysqlConfig {
    async fn log_status(&self, position: &serde_json::Value) -> Result<LogStatus> {
        binlog::log_status(self, position).await
    }
}

#[async_trait]
impl SourceSharding for MysqlConfig {
    fn for_shard(&self, assignment: &ShardAssignment) -> Box<dyn SourceConfig> {
        Box::new(self.of_shard(assignment))
    }

    async fn check_inherit(&self, former_shards: &[SourceState]) -> Result<()> {
        inherit::inherit(self, former_shards).map(drop)
    }

    async fn inherit(&self, former_shards: &[SourceState]) -> Result<SourceState> {
        inherit::inherit(self, former_shards)
    }
}

#[async_trait]
impl SourceSetup for MysqlConfig {
    async fn setup_script(&self, database: &str) -> Result<String> {
        inspect::setup_script(self, database).await
    }
}
