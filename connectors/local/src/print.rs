//! The `print` sink: one line of JSON on standard output for each change.
//!
//! Lines are written before their checkpoint, so after a crash some come again. The `blackhole` sink is the same without
//! the lines.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, Code, ColumnType, CommitMode, Contents, Error, Event, FlinkTable, Marker, Prepared, Problem,
    Redelivery, Result, RowError, Shard, Sink, SinkConfig, SinkContext, SinkFlinkExport, SinkInspection,
    SinkProperties, SinkRewind, SinkSharding, SinkTable, TableId,
};
use pipeline_formats::{RecordEncoder, ValueFormat};
use serde_json::Value;
use uuid::Uuid;

/// The sink has no options and no state, so this type is both its block and its connection.
#[derive(Clone, Copy, PartialEq)]
pub enum Print {
    Lines,
    Nothing,
}

#[async_trait]
impl SinkConfig for Print {
    fn properties(&self) -> SinkProperties {
        SinkProperties {
            commit_mode: CommitMode::AtLeastOnce,
            contents: Contents::Nothing,
            reads_hints: false,
            reads_old_records: false,
            can_rebuild: false,
            keys_by_name: false,
            needs_every_change: false,
            can_reset_part: true,
            keeps_origins_apart: true,
            writes_local_files: false,
            preferred_interval: None,
        }
    }

    fn destination(&self) -> String {
        if *self == Self::Lines { "standard output" } else { "nowhere" }.to_owned()
    }

    fn check(&self, _tables: &[SinkTable]) -> Vec<Problem> {
        Vec::new()
    }

    fn can_retype(&self, _from: &ColumnType, _to: &ColumnType) -> bool {
        true
    }

    fn screen(&self, _batch: &ChangeBatch) -> Vec<RowError> {
        Vec::new()
    }

    async fn inspect(&self, _tables: &[SinkTable], _lineage: Option<Uuid>) -> SinkInspection {
        SinkInspection::default()
    }

    async fn connect(&self, _context: SinkContext<'_>) -> Result<Box<dyn Sink>> {
        Ok(Box::new(*self))
    }

    fn as_rewindable(&self) -> Option<&dyn SinkRewind> {
        Some(&Redelivery)
    }

    fn as_shardable(&self) -> Option<&dyn SinkSharding> {
        Some(self)
    }

    fn as_flink_export(&self) -> Option<&dyn SinkFlinkExport> {
        Some(self)
    }
}

/// Each shard prints to its own standard output, so shards share nothing and inherit nothing.
#[async_trait]
impl SinkSharding for Print {
    fn for_shard(&self, _shard: Shard) -> Box<dyn SinkConfig> {
        Box::new(*self)
    }

    async fn other_splits(&self) -> Result<Vec<(Option<Shard>, Marker)>> {
        Ok(Vec::new())
    }

    async fn inherit(&self, _: &[&Value], _: &BTreeSet<TableId>, _: Uuid, _: &Path) -> Result<Value> {
        Ok(Value::Null)
    }
}

impl SinkFlinkExport for Print {
    fn flink_table(&self, _table: &SinkTable) -> Result<FlinkTable, String> {
        Ok(FlinkTable::default().with("connector", if *self == Self::Lines { "print" } else { "blackhole" }))
    }
}

#[async_trait]
impl Sink for Print {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        Ok(None)
    }

    async fn recover(&mut self, _saved: &Value) -> Result<()> {
        Ok(())
    }

    async fn start(&mut self, _tables: &[SinkTable], _lineage: Uuid) -> Result<()> {
        Ok(())
    }

    async fn write(&mut self, event: &Event, _origin: &TableId) -> Result<()> {
        if *self == Self::Nothing {
            return Ok(());
        }
        let lines = to_lines(event);
        tracing::trace!("printing {} bytes of {}", lines.len(), event.schema().id);

        // Standard output is flushed at the end of each line, so nothing is left to do at a checkpoint.
        tokio::task::block_in_place(|| std::io::stdout().write_all(&lines)).map_err(|cause| {
            let message = format!("cannot write to standard output: {cause}. The next run prints these changes again");
            Error::new(Code::Io, message)
        })
    }

    async fn prepare(&mut self, _marker: &Marker, _mark_idle: bool) -> Result<Prepared> {
        Ok(Prepared::delivered())
    }
}

/// Only changes and truncates are printed. Any other event gives no line.
fn to_lines(event: &Event) -> Vec<u8> {
    let mut lines = Vec::new();
    match event {
        Event::Changes(batch) if !batch.is_backfill() => {
            let encoder = RecordEncoder::new(ValueFormat::Print, batch);
            for change in batch.iter() {
                encoder.value(&change, &mut lines);
                lines.push(b'\n');
            }
        }
        Event::Truncate { schema, time, .. } => {
            lines = ValueFormat::Print.truncate(&schema.id, *time).unwrap_or_default();
            lines.push(b'\n');
        }
        _ => {}
    }
    lines
}
