//! Gives `verify` the two sides that it compares: the source's rows as records would hold them, and the topic's.

use std::ops::Range;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use pipeline_api::{ChangeBatch, Result, RowEffect, RowSet, SinkRow, SinkTable, SinkVerify, Visitor};
use pipeline_formats::ObjectWriter;
use rdkafka::Message;
use rdkafka::consumer::Consumer;

use super::parse::{self, after_last_truncate};
use super::rows::RowReader;
use crate::client::topic_reader::{Isolation, READ_TIMEOUT, TopicReader};
use crate::client::{REQUEST_TIMEOUT, list_topics};
use crate::sink::config::KafkaSinkConfig;
use crate::sink::encoder::Encoder;
use crate::sink::state::State;

/// A row's version is its record's time in milliseconds, with this many bits below to count the records of that time.
const VERSION_COUNTER_BITS: u32 = 20;

#[async_trait]
impl SinkVerify for KafkaSinkConfig {
    fn render(&self, batch: &ChangeBatch, visit: Visitor<'_, SinkRow>) -> Result<()> {
        let writer = ObjectWriter::new(batch, 0..batch.schema.columns.len());
        let connect = Encoder::without_source(&self.records, batch).connect;
        let mut json = Vec::new();
        for change in batch.iter() {
            json.clear();
            match &connect {
                Some(connect) => connect.row_as_json(change.new, &mut json),
                None => writer.write(change.new, &mut json),
            }
            let cells = parse::cells(&batch.schema, &serde_json::from_slice(&json)?);
            visit(SinkRow { cells, effect: RowEffect::Add, version: 0, may_be_kept: false })?;
        }
        Ok(())
    }

    async fn read_back(&self, table: &SinkTable, saved: &serde_json::Value, visit: Visitor<'_, SinkRow>) -> Result<()> {
        let mut kept = RowSet::default();
        for origin in State::read(saved)?.origins.iter().filter(|origin| origin.stream.table == table.schema.id) {
            kept.add(&origin.kept.rows(table.retention));
        }
        tokio::task::block_in_place(|| read_topic(self, table, kept, visit))
    }
}

fn read_topic(config: &KafkaSinkConfig, table: &SinkTable, kept: RowSet, visit: Visitor<'_, SinkRow>) -> Result<()> {
    let schema = &table.schema;
    let topic = config.records.topic(&schema.id);
    let committed = TopicReader::new(&config.cluster, topic.clone(), Isolation::ReadCommitted)?;
    let uncommitted = TopicReader::new(&config.cluster, topic.clone(), Isolation::ReadUncommitted)?;
    let counts = list_topics(committed.consumer.client(), REQUEST_TIMEOUT).map_err(|error| committed.failed(&error))?;

    let deadline = Instant::now() + REQUEST_TIMEOUT;
    let mut partitions = Vec::new();
    for partition in 0..counts.get(&topic).copied().unwrap_or(0) {
        partitions.push(uncommitted.offsets(partition)?);
    }

    let mut rows = RowReader::new(&config.records, table, kept);
    for (partition, mut offsets) in (0..).zip(partitions) {
        // A commit returns before readers see it. A transaction that stays open is no part of what is committed.
        while committed.offsets(partition)?.end < offsets.end && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        if offsets.start > 0 {
            tracing::warn!(
                "topic {topic}, partition {partition} starts at offset {}, so rows may be missing through retention",
                offsets.start
            );
        }
        if config.sends_truncates {
            offsets = after_last_truncate(&config.records, &committed, partition, offsets)?;
        }
        read_partition(&committed, partition, offsets, &mut rows, visit)?;
    }

    if rows.foreign_records > 0 {
        tracing::warn!("records in topic {topic} that are no changes of {}: {}", schema.id, rows.foreign_records);
    }
    Ok(())
}

fn read_partition(
    reader: &TopicReader,
    partition: i32,
    offsets: Range<i64>,
    rows: &mut RowReader,
    visit: Visitor<'_, SinkRow>,
) -> Result<()> {
    let mut version = 0;
    reader.read(partition, offsets, READ_TIMEOUT, |record| {
        if rows.is_of_other_table(record) {
            return Ok(());
        }
        // A key moves to another partition when its topic grows, and then only time tells which record is the later.
        let millis = record.timestamp().to_millis().unwrap_or(0).max(0) as u64;
        version = (millis << VERSION_COUNTER_BITS).max(version + 1);
        for row in rows.read(record, version) {
            visit(row)?;
        }
        Ok(())
    })
}
