//! Implements the sink contract for [`ElasticsearchConfig`], by handing each call to the module that does the work.

use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, ColumnType, CommitMode, Contents, Problem, Result, RowError, Sink, SinkConfig, SinkContext,
    SinkIdentity, SinkInspection, SinkPeek, SinkProperties, SinkRewind, SinkSharding, SinkTable, SinkVerify,
    TableMarkers,
};
use uuid::Uuid;

use crate::config::ElasticsearchConfig;
use crate::writer::SearchSink;
use crate::{document, inspect, mapping};

/// An index shows new documents once a second by default.
const PREFERRED_INTERVAL: Duration = Duration::from_secs(1);

#[async_trait]
impl SinkConfig for ElasticsearchConfig {
    fn properties(&self) -> SinkProperties {
        SinkProperties {
            commit_mode: CommitMode::PerTable,
            contents: Contents::CurrentRows,
            reads_hints: false,
            reads_old_records: false,
            can_rebuild: true,
            keys_by_name: false,
            can_reset_part: true,
            keeps_origins_apart: false,
            needs_every_change: false,
            writes_local_files: false,
            preferred_interval: Some(PREFERRED_INTERVAL),
        }
    }

    /// A cluster may move, and its marker then tells whether it is the same.
    fn destination(&self) -> String {
        "a search cluster".to_owned()
    }

    fn check(&self, tables: &[SinkTable]) -> Vec<Problem> {
        inspect::check(self, tables)
    }

    fn can_retype(&self, from: &ColumnType, to: &ColumnType) -> bool {
        mapping::can_retype(from, to)
    }

    fn screen(&self, batch: &ChangeBatch) -> Vec<RowError> {
        document::check_ids(batch)
    }

    async fn inspect(&self, tables: &[SinkTable], lineage: Option<Uuid>) -> SinkInspection {
        inspect::inspect(self, tables, lineage).await
    }

    async fn connect(&self, context: SinkContext<'_>) -> Result<Box<dyn Sink>> {
        Ok(Box::new(SearchSink::connect(self, context).await?))
    }

    fn marker_place(&self) -> Option<String> {
        let host = self.hosts.first()?;
        Some(format!("index {} at {host}, as {}", self.marker_index, self.writer()))
    }

    fn as_verifiable(&self) -> Option<&dyn SinkVerify> {
        Some(self)
    }

    fn as_peekable(&self) -> Option<&dyn SinkPeek> {
        Some(self)
    }

    fn as_rewindable(&self) -> Option<&dyn SinkRewind> {
        Some(self)
    }

    fn as_table_markers(&self) -> Option<&dyn TableMarkers> {
        Some(self)
    }

    fn as_shardable(&self) -> Option<&dyn SinkSharding> {
        Some(self)
    }

    fn as_identifiable(&self) -> Option<&dyn SinkIdentity> {
        Some(self)
    }
}
