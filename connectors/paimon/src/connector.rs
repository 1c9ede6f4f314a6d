//! Implements the sink contract for [`PaimonConfig`], by handing each call to the module that does the work.

use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, ColumnType, CommitMode, Contents, Problem, Result, RowError, Sink, SinkConfig, SinkContext,
    SinkIdentity, SinkInspection, SinkPeek, SinkProperties, SinkRewind, SinkTable, SinkVerify, TableMarkers,
};
use pipeline_storage::blocking;
use pipeline_tables::values;
use uuid::Uuid;

use crate::config::PaimonConfig;
use crate::format::types::{self, PAIMON};
use crate::inspect;
use crate::sink::PaimonSink;

/// Each commit adds a file to every bucket that has changed.
const PREFERRED_INTERVAL: Duration = Duration::from_secs(10);

#[async_trait]
impl SinkConfig for PaimonConfig {
    fn properties(&self) -> SinkProperties {
        SinkProperties {
            commit_mode: CommitMode::PerTable,
            contents: Contents::CurrentRows,
            reads_hints: false,
            reads_old_records: false,
            can_rebuild: false,
            keys_by_name: false,
            can_reset_part: false,
            keeps_origins_apart: false,
            needs_every_change: false,
            writes_local_files: self.warehouse.local().is_some(),
            preferred_interval: Some(PREFERRED_INTERVAL),
        }
    }

    fn destination(&self) -> String {
        format!("the Paimon warehouse {}", self.written_warehouse)
    }

    fn check(&self, tables: &[SinkTable]) -> Vec<Problem> {
        inspect::check(self, tables)
    }

    fn can_retype(&self, from: &ColumnType, to: &ColumnType) -> bool {
        types::can_retype(from, to)
    }

    fn screen(&self, batch: &ChangeBatch) -> Vec<RowError> {
        values::rejected_rows(batch, PAIMON)
    }

    async fn inspect(&self, tables: &[SinkTable], lineage: Option<Uuid>) -> SinkInspection {
        blocking(|| inspect::inspect(self, tables, lineage))
    }

    async fn connect(&self, context: SinkContext<'_>) -> Result<Box<dyn Sink>> {
        Ok(Box::new(PaimonSink::new(self, context)))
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

    fn as_identifiable(&self) -> Option<&dyn SinkIdentity> {
        Some(self)
    }
}
