//! Answers the engine's questions about the sink.

use std::time::Duration;

use arrow_array::ArrayRef;
use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, ColumnType, CommitMode, Contents, Problem, Result, RowError, Sink, SinkConfig, SinkContext,
    SinkIdentity, SinkInspection, SinkPeek, SinkProperties, SinkRewind, SinkSharding, SinkTable, SinkVerify,
    TableMarkers,
};
use pipeline_tables::values;
use uuid::Uuid;

use crate::config::IcebergConfig;
use crate::inspect;
use crate::sink::IcebergSink;
use crate::table::{Mode, changelog, defaults, types};

/// Each commit adds files and an Iceberg snapshot to every table that has changed.
const PREFERRED_INTERVAL: Duration = Duration::from_secs(10);

#[async_trait]
impl SinkConfig for IcebergConfig {
    fn properties(&self) -> SinkProperties {
        let is_changelog = self.settings.mode == Mode::Changelog;
        SinkProperties {
            commit_mode: CommitMode::PerTable,
            contents: if is_changelog { Contents::History } else { Contents::CurrentRows },
            reads_hints: false,
            reads_old_records: false,
            can_rebuild: !is_changelog,
            keys_by_name: false,
            needs_every_change: self.settings.mode != Mode::Upsert,
            can_reset_part: !is_changelog,
            keeps_origins_apart: true,
            writes_local_files: self.catalog.has_local_files(),
            preferred_interval: Some(PREFERRED_INTERVAL),
        }
    }

    fn destination(&self) -> String {
        self.describe()
    }

    fn check(&self, tables: &[SinkTable]) -> Vec<Problem> {
        inspect::check(self, tables)
    }

    fn can_retype(&self, from: &ColumnType, to: &ColumnType) -> bool {
        types::can_retype(from, to)
    }

    fn can_fill(&self, ty: &ColumnType, value: &ArrayRef) -> bool {
        defaults::to_literal(ty, value).is_some()
    }

    fn can_rename(&self) -> bool {
        true
    }

    fn screen(&self, batch: &ChangeBatch) -> Vec<RowError> {
        if self.settings.mode == Mode::Changelog {
            values::rejected_rows(&changelog::as_appended(batch), types::ICEBERG)
        } else {
            values::rejected_rows(batch, types::ICEBERG)
        }
    }

    async fn inspect(&self, tables: &[SinkTable], lineage: Option<Uuid>) -> SinkInspection {
        inspect::inspect(self, tables, lineage).await
    }

    async fn connect(&self, context: SinkContext<'_>) -> Result<Box<dyn Sink>> {
        Ok(Box::new(IcebergSink::new(self.catalog.open().await?, self.settings.clone(), context)))
    }

    fn as_peekable(&self) -> Option<&dyn SinkPeek> {
        Some(self)
    }

    /// A changelog has no current rows to compare.
    fn as_verifiable(&self) -> Option<&dyn SinkVerify> {
        if self.settings.mode == Mode::Changelog { None } else { Some(self) }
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
