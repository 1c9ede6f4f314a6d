//! Implements the source contract for [`PostgresConfig`], by handing each call to the module that does the work.

use async_trait::async_trait;
use pipeline_api::{
    Change, ChangeBatch, Declared, Inspection, LogRetention, LogStatus, Output, Rereading, Result, ShardAssignment,
    Source, SourceConfig, SourceContext, SourceLag, SourceProperties, SourceScan, SourceSetup, SourceSharding,
    SourceState, TableId, TableProperties, Visitor, WrittenTables,
};
use serde::Deserialize;

use crate::client::Session;
use crate::config::{PostgresConfig, Startup};
use crate::lsn::Lsn;
use crate::slot::{self, retention, teardown};
use crate::source::{self, inherit};
use crate::state::{Position, State};
use crate::{inspect, snapshot, types};

#[async_trait]
impl SourceConfig for PostgresConfig {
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
        format!("PostgreSQL database {}, slot {} and publication {}", self.server.database, self.slot, self.publication)
    }

    fn declared(&self) -> Declared<'_> {
        let id_parts = if self.ids_have_database { 3 } else { 2 };
        self.capture.declared(id_parts)
    }

    fn table_properties(&self, table: &TableId) -> TableProperties {
        self.capture.table_properties(table, Some(self.server.database.clone()))
    }

    fn locate(&self, _: &TableId, change: &Change) -> String {
        format!("LSN {}", Lsn(change.position))
    }

    async fn inspect(&self, saved: Option<&SourceState>) -> Inspection {
        let mut inspection = Inspection::default();
        let outcome = async { inspect::inspect(&self.with_state(saved)?, saved, &mut inspection).await }.await;
        inspection.conclude(outcome, self.place)
    }

    async fn first_captured(&self, written: &WrittenTables) -> Result<Option<TableId>> {
        let own_id = |id: &TableId| self.table_id(id.namespace().last().map_or("", String::as_str), id.name());
        let Some(table) = written.tables.iter().find(|id| self.capture.selects(&own_id(id))) else { return Ok(None) };
        let is_same = Session::connect(&self.server).await?.database_identity().await? == written.database;
        Ok(is_same.then(|| table.clone()))
    }

    async fn sample(
        &self,
        tables: &[TableId],
        saved: Option<&SourceState>,
        rows: usize,
        output: &mut dyn Output,
    ) -> Result<()> {
        snapshot::sample(&self.with_state(saved)?, tables, rows, output).await
    }

    async fn open(&self, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
        let mut config = self.with_state(Some(context.saved))?;
        config.server.budget = Some(context.budget);
        source::open(&config, context).await
    }

    fn abandon_log(&self, saved: &SourceState) -> Result<SourceState> {
        let Some(mut state) = State::load(saved)? else { return Ok(saved.clone()) };
        state.details.abandon_log();
        state.store()
    }

    fn describe_position(&self, position: &serde_json::Value) -> String {
        Position::deserialize(position)
            .map_or_else(|_| position.to_string(), |position| format!("LSN {}", position.lsn))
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

    fn as_log_retention(&self) -> Option<&dyn LogRetention> {
        Some(self)
    }

    fn as_shardable(&self) -> Option<&dyn SourceSharding> {
        Some(self)
    }
}

#[async_trait]
impl SourceScan for PostgresConfig {
    async fn scan(&self, tables: &[TableId], saved: &SourceState, visit: Visitor<'_, ChangeBatch>) -> Result<()> {
        snapshot::scan(&self.with_state(Some(saved))?, tables, visit).await
    }

    async fn head(&self) -> Result<u64> {
        let session = Session::connect(&self.server).await?;
        Ok(session.mark_log().await?.0)
    }
}

#[async_trait]
impl SourceLag for PostgresConfig {
    async fn log_status(&self, position: &serde_json::Value) -> Result<LogStatus> {
        retention::log_status(self, position).await
    }
}

#[async_trait]
impl LogRetention for PostgresConfig {
    fn holder(&self) -> String {
        format!("slot {} of {}", self.slot, self.server.login)
    }

    fn kept_objects(&self) -> String {
        let slot = &self.slot;
        format!(
            "slot {slot} makes PostgreSQL keep its WAL until it is dropped: SELECT pg_drop_replication_slot('{slot}');"
        )
    }

    fn describe_kept_log(&self, slot: &str) -> String {
        format!(
            "slot {slot} makes PostgreSQL keep all WAL from here on. When the savepoint has served: SELECT pg_drop_replication_slot('{slot}');"
        )
    }

    fn left_behind(&self) -> String {
        let slot = &self.slot;
        format!(
            "while it is stopped, slot {slot} makes PostgreSQL keep its WAL. \
             If the pipeline will not run again: `pipeline teardown FILE`, or SELECT pg_drop_replication_slot('{slot}');"
        )
    }

    async fn keep_log(&self) -> Result<String> {
        retention::keep_log(self).await
    }

    async fn release_log(&self, name: &str) -> Result<()> {
        let session = Session::connect(&self.server).await?;
        slot::drop(&session, name).await
    }

    async fn check_rewind(&self, saved: &SourceState, kept_log: Option<&str>) -> Result<()> {
        retention::check_rewind(self, saved, kept_log).await
    }

    async fn rewind(&self, saved: &SourceState, kept_log: Option<&str>) -> Result<()> {
        retention::rewind(self, saved, kept_log).await
    }

    async fn owned_objects(&self, saved: &SourceState) -> Result<Vec<String>> {
        teardown::owned_objects(self, saved).await
    }

    async fn tear_down(&self, saved: &SourceState) -> Result<()> {
        teardown::tear_down(self, saved).await
    }
}

#[async_trait]
impl SourceSharding for PostgresConfig {
    fn for_shard(&self, assignment: &ShardAssignment) -> Box<dyn SourceConfig> {
        Box::new(self.of_shard(assignment))
    }

    async fn check_inherit(&self, former_shards: &[SourceState]) -> Result<()> {
        inherit::check(self, former_shards).await
    }

    async fn inherit(&self, former_shards: &[SourceState]) -> Result<SourceState> {
        inherit::inherit(self, former_shards).await
    }
}

#[async_trait]
impl SourceSetup for PostgresConfig {
    /// The source's patterns name the database.
    async fn setup_script(&self, _database: &str) -> Result<String> {
        inspect::setup_script(self).await
    }
}
