//! The sink for the fake topic. Its commit decides the checkpoint.
//!
//! **Invariant.** A checkpoint's records and its marker are committed together, and only by the latest connection.
//!
//! **Crashes.** Records that were not committed are lost with the instance, and the source repeats them.

use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, Code, ColumnType, CommitMode, Contents, Error, Event, Marker, Prepared, Problem, Result, RowError,
    Sink, SinkConfig, SinkContext, SinkInspection, SinkProperties, SinkRewind, SinkTable, TableId,
};
use serde_json::Value;
use uuid::Uuid;

use super::rows::to_cells;
use crate::link::Link;
use crate::schedule::Defect;
use crate::servers::{Message, TopicRecord, TopicTransaction};

/// This is short, so that a stall of the log puts a checkpoint inside a transaction.
const LONGEST_WAIT: Duration = Duration::from_millis(600);

pub struct TopicSinkConfig {
    pub link: Link,
}

struct TopicSink {
    link: Link,
    epoch: u64,
    records: Vec<TopicRecord>,
}

#[async_trait]
impl SinkConfig for TopicSinkConfig {
    fn properties(&self) -> SinkProperties {
        SinkProperties {
            commit_mode: CommitMode::Deciding { longest_wait: LONGEST_WAIT },
            contents: Contents::History,
            reads_hints: false,
            reads_old_records: false,
            can_rebuild: false,
            keys_by_name: false,
            needs_every_change: true,
            can_reset_part: false,
            writes_local_files: false,
            preferred_interval: None,
        }
    }

    fn destination(&self) -> String {
        "the fake topic".to_owned()
    }

    fn check(&self, _: &[SinkTable]) -> Vec<Problem> {
        Vec::new()
    }

    fn can_retype(&self, _: &ColumnType, _: &ColumnType) -> bool {
        true
    }

    fn screen(&self, batch: &ChangeBatch) -> Vec<RowError> {
        super::rows::rejected_rows(&self.link, batch)
    }

    async fn inspect(&self, _: &[SinkTable], _: Option<Uuid>) -> SinkInspection {
        SinkInspection::default()
    }

    async fn connect(&self, _: SinkContext<'_>) -> Result<Box<dyn Sink>> {
        let fence = self.link.request("fence the topic", |world| {
            world.topic.epoch += 1;
            Ok(world.topic.epoch)
        });
        Ok(Box::new(TopicSink { link: self.link.clone(), epoch: fence.await?, records: Vec::new() }))
    }

    fn as_rewindable(&self) -> Option<&dyn SinkRewind> {
        Some(self)
    }
}

/// Unlike Kafka, this topic can take its transactions back. So its history stays checkable after a rewind.
#[async_trait]
impl SinkRewind for TopicSinkConfig {
    async fn pin(&self, _: &Value) -> Result<()> {
        Ok(())
    }

    async fn check_rewind(&self, _: &Value, _: &[Value], _: Uuid) -> Result<()> {
        Ok(())
    }

    async fn rewind(&self, saved: &Value, _: &[Value], _: Uuid) -> Result<Value> {
        let checkpoint: u64 = serde_json::from_value(saved.clone())?;
        let rewind = self.link.request("rewind the topic", |world| {
            world.topic.transactions.retain(|transaction| transaction.marker.checkpoint <= checkpoint);
            Ok(saved.clone())
        });
        rewind.await
    }
}

#[async_trait]
impl Sink for TopicSink {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        self.link.request("read the topic's marker", |world| Ok(world.topic.marker().cloned())).await
    }

    async fn recover(&mut self, _: &Value) -> Result<()> {
        Ok(())
    }

    async fn start(&mut self, _: &[SinkTable], _: Uuid) -> Result<()> {
        Ok(())
    }

    async fn write(&mut self, event: &Event, origin: &TableId) -> Result<()> {
        let mut push = |message| self.records.push(TopicRecord { table: origin.name().to_owned(), message });
        match event {
            Event::Changes(batch) => {
                let cells = |row: u32| to_cells(&batch.schema, &batch.rows, row as usize);
                for change in batch.iter() {
                    let old = change.old.map(cells);
                    let new = change.new.map(cells);
                    push(Message::Change { op: change.op, serial: change.time, old, new });
                }
            }
            Event::Truncate { time, .. } => push(Message::Truncate { serial: *time }),
            Event::Reset(_) => push(Message::Reset),
            _ => {}
        }
        self.link.request("write to the topic", |_| Ok(())).await
    }

    async fn prepare(&mut self, marker: &Marker, _: bool) -> Result<Prepared> {
        let transaction = TopicTransaction { marker: marker.clone(), records: std::mem::take(&mut self.records) };
        let link = self.link.clone();
        let epoch = self.epoch;
        let commit = async move {
            let commit = link.commit("commit to the topic", move |world| {
                if world.topic.epoch != epoch && world.defect != Some(Defect::NoFencing) {
                    return Err(Error::new(Code::Fenced, "another instance has connected to the topic"));
                }
                world.topic.transactions.push(transaction);
                Ok(())
            });
            commit.await
        };
        Ok(Prepared::new(marker.checkpoint.into(), Box::pin(commit)))
    }
}
