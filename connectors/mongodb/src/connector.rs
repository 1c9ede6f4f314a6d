//! Implements the source contract for [`MongodbConfig`], by handing each call to the module that does the work.

use std::sync::Arc;

use async_trait::async_trait;
use pipeline_api::{
    Change, ChangeBatch, Declared, Inspection, Output, Rereading, Result, Source, SourceConfig, SourceContext,
    SourceInference, SourceProperties, SourceScan, SourceSetup, SourceState, TableId, TableProperties, Visitor,
};
use pipeline_cdc::Database;
use serde::Deserialize;

use crate::client::{ClusterTime, Connection};
use crate::config::{MongodbConfig, Startup};
use crate::reads::CollectionReader;
use crate::state::{Details, Position, State};
use crate::{inspect, source};

#[async_trait]
impl SourceConfig for MongodbConfig {
    fn properties(&self) -> SourceProperties {
        SourceProperties {
            product: "mongodb",
            rereading: Rereading::Snapshots { is_automatic: self.takes_snapshots() },
            has_one_log: true,
            has_partitions: false,
            is_bounded: self.startup == Startup::Snapshot,
        }
    }

    fn identity(&self) -> String {
        "a MongoDB replica set".to_owned()
    }

    fn declared(&self) -> Declared<'_> {
        // A table's id has two parts: its database and its collection.
        self.capture.declared(2)
    }

    fn table_properties(&self, table: &TableId) -> TableProperties {
        self.capture.table_properties(table, table.namespace().last().cloned())
    }

    fn locate(&self, _: &TableId, change: &Change) -> String {
        ClusterTime(change.position).to_string()
    }

    fn describe_position(&self, position: &serde_json::Value) -> String {
        Position::deserialize(position).map_or_else(|_| position.to_string(), |position| position.next.to_string())
    }

    async fn inspect(&self, saved: Option<&SourceState>) -> Inspection {
        let mut inspection = Inspection::default();
        let mut config = self.clone();
        config.capture.leave_out_paused(saved);
        let outcome = inspect::inspect(&config, saved, &mut inspection).await;
        inspection.conclude(outcome, self.place)
    }

    async fn sample(
        &self,
        tables: &[TableId],
        saved: Option<&SourceState>,
        rows: usize,
        output: &mut dyn Output,
    ) -> Result<()> {
        inspect::sample(self, tables, saved, rows, output).await
    }

    async fn open(&self, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
        let mut config = self.clone();
        config.capture.leave_out_paused(Some(context.saved));
        source::open(config, context).await
    }

    fn abandon_log(&self, saved: &SourceState) -> Result<SourceState> {
        let Some(mut state) = State::load(saved)? else { return Ok(saved.clone()) };
        state.details.abandon_log(self);
        state.store()
    }

    fn as_setup(&self) -> Option<&dyn SourceSetup> {
        Some(self)
    }

    fn as_inference(&self) -> Option<&dyn SourceInference> {
        Some(self)
    }

    fn as_scannable(&self) -> Option<&dyn SourceScan> {
        Some(self)
    }
}

#[async_trait]
impl SourceScan for MongodbConfig {
    async fn scan(&self, tables: &[TableId], saved: &SourceState, visit: Visitor<'_, ChangeBatch>) -> Result<()> {
        let reader = CollectionReader::new(Connection::open(&self.address).await?);
        for table in Details::load(Some(saved))?.tables.into_iter().filter(|table| tables.contains(table.id())) {
            let schema = table.schema.clone();
            reader.register(Arc::new(table));
            reader.await_writers(&schema).await?;
            pipeline_cdc::scan(&reader, &schema, self.capture.range_rows, visit).await?;
        }
        Ok(())
    }

    async fn head(&self) -> Result<u64> {
        Ok(Connection::open(&self.address).await?.head().await?.next().0)
    }
}

#[async_trait]
impl SourceInference for MongodbConfig {
    async fn infer_table(&self) -> Result<Vec<(&'static str, String)>> {
        inspect::infer(self).await
    }
}

#[async_trait]
impl SourceSetup for MongodbConfig {
    async fn setup_script(&self, _database: &str) -> Result<String> {
        inspect::setup_script(self).await
    }
}
