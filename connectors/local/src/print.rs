//! The `print` sink: one line of JSON on standard output for each change.
//!
//! Lines are written before their checkpoint, so after a crash some come again.

use std::io::Write;

use async_trait::async_trait;
use pipeline_api::{
    Error, Event, Marker, Prepared, Result, Sink, SinkConfig, SinkContext, SinkInspection, SinkTable, TableId,
};
use pipeline_formats::{RecordEncoder, ValueFormat};
use uuid::Uuid;

pub struct Print;

#[async_trait]
impl SinkConfig for Print {
    fn keeps_history(&self) -> bool {
        false
    }

    fn flink_table(&self, _: &SinkTable) -> Result<pipeline_api::FlinkTable, String> {
        Ok(pipeline_api::FlinkTable::default().with("connector", "print"))
    }

    fn destination(&self) -> String {
        "standard output".to_owned()
    }

    async fn inspect(&self, _: &[SinkTable], _: Option<Uuid>) -> SinkInspection {
        SinkInspection::default()
    }

    async fn connect(&self, _: SinkContext<'_>) -> Result<Box<dyn Sink>> {
        Ok(Box::new(Self))
    }
}

#[async_trait]
impl Sink for Print {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        Ok(None)
    }

    async fn recover(&mut self, _: &serde_json::Value) -> Result<()> {
        Ok(())
    }

    async fn start(&mut self, _: &[SinkTable], _: Uuid) -> Result<()> {
        Ok(())
    }

    async fn write(&mut self, event: &Event, _: &TableId) -> Result<()> {
        let mut lines = Vec::new();
        match event {
            Event::Changes(batch) if batch.is_backfill() => {}
            Event::Changes(batch) => {
                let encoder = RecordEncoder::new(ValueFormat::Print, batch);
                for change in batch.iter() {
                    encoder.value(&change, &mut lines);
                    lines.push(b'\n');
                }
            }
            Event::Truncate { schema, time } => {
                lines.extend(ValueFormat::Print.truncate(&schema.id, *time).into_iter().flatten());
                lines.push(b'\n');
            }
            _ => {}
        }
        // Standard output is flushed at each line's end.
        tokio::task::block_in_place(|| std::io::stdout().write_all(&lines)).map_err(|cause| {
            Error::fatal(format!("cannot write to standard output: {cause}. The next run prints these changes again"))
        })
    }

    async fn prepare(&mut self, _: &Marker, _: bool) -> Result<Prepared> {
        Ok(Prepared::delivered())
    }
}
