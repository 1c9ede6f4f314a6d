//! The sink for the fake topic. Its commit decides the checkpoint, unless it follows another sink.
//!
//! **Invariant.** A checkpoint's records and its marker are committed together, and only by the latest connection.
//!
//! **Crashes.** Records that were not committed are lost with the instance, and the source repeats them.

use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, Code, ColumnType, CommitMode, Contents, Error, Event, Marker, Prepared, Problem, Result, RowError,
    Sink, SinkConfig, SinkContext, SinkIdentity, SinkInspection, SinkProperties, SinkRewind, SinkTable, TableId,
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
    /// Which of the world's topics it writes to.
    pub index: usize,
}

struct TopicSink {
    link: Link,
    index: usize,
    epoch: u64,
    records: Vec<TopicRecord>,
}

#[async_trait]
impl SinkConfig for TopicSinkConfig {
    fn properties(&self) -> SinkProperties {
        SinkProperties {
            commit_mode: CommitMode::Deciding { longest_wait: Some(LONGEST_WAIT) },
            contents: Contents::History,
            reads_hints: false,
            reads_old_records: false,
            can_rebuild: false,
            keys_by_name: false,
            needs_every_change: true,
            can_reset_part: false,
            keeps_origins_apart: false,
            writes_local_files: false,
            preferred_interval: None,
        }
    }

    fn destination(&self) -> String {
        format!("fake topic {}", self.index)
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
        let index = self.index;
        let fence = self.link.request("fence the topic", |world| {
            world.topics[index].epoch += 1;
            Ok(world.topics[index].epoch)
        });
        Ok(Box::new(TopicSink { link: self.link.clone(), index, epoch: fence.await?, records: Vec::new() }))
    }

    fn as_identifiable(&self) -> Option<&dyn SinkIdentity> {
        Some(&self.link)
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
        let index = self.index;
        let rewind = self.link.request("rewind the topic", |world| {
            world.topics[index].transactions.retain(|transaction| transaction.marker.checkpoint <= checkpoint);
            Ok(saved.clone())
        });
        rewind.await
    }
}

#[async_trait]
impl Sink for TopicSink {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        let index = self.index;
        self.link.request("read the topic's marker", |world| Ok(world.topics[index].marker().cloned())).await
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
                    if change.precedes_read && batch.schema.key.is_empty() {
                        push(Message::BeforeReset { serial: change.time });
                        continue;
                    }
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
        let Self { epoch, index, .. } = *self;
        let commit = async move {
            let commit = link.commit("commit to the topic", move |world| {
                if world.topics[index].epoch != epoch && world.defect != Some(Defect::NoFencing) {
                    return Err(Error::new(Code::Fenced, "another instance has connected to the topic"));
                }
                world.topics[index].transactions.push(transaction);
                Ok(())
            });
            commit.await
        };
        Ok(Prepared::new(marker.checkpoint.into(), Box::pin(commit)))
    }
}
