//! Reads the last committed records of a table's topic, for `peek`.

use std::collections::VecDeque;

use async_trait::async_trait;
use pipeline_api::{PeekedRows, Result, SinkPeek, TableId, counted};
use rdkafka::Message;
use rdkafka::consumer::Consumer;

use super::config::KafkaSinkConfig;
use crate::client::topic_reader::{Isolation, TopicReader};
use crate::client::{REQUEST_TIMEOUT, list_topics};

const COLUMNS: [&str; 4] = ["partition", "offset", "key", "value"];

struct Record {
    millis: i64,
    partition: i32,
    offset: i64,
    key: Option<String>,
    value: Option<String>,
}

#[async_trait]
impl SinkPeek for KafkaSinkConfig {
    async fn peek(&self, id: &TableId, limit: usize) -> Result<Option<PeekedRows>> {
        tokio::task::block_in_place(|| peek_topic(self, id, limit))
    }
}

fn peek_topic(config: &KafkaSinkConfig, id: &TableId, limit: usize) -> Result<Option<PeekedRows>> {
    let reader = TopicReader::new(&config.cluster, config.records.topic(id), Isolation::ReadCommitted)?;
    let counts = list_topics(reader.consumer.client(), REQUEST_TIMEOUT).map_err(|error| reader.failed(&error))?;
    let Some(&partitions) = counts.get(&reader.topic) else { return Ok(None) };

    let mut records = Vec::new();
    for partition in 0..partitions {
        records.extend(last_records(&reader, partition, limit)?);
        records.sort_by_key(|record| (record.millis, record.partition, record.offset));
        records.drain(..records.len().saturating_sub(limit));
    }

    let cells = |record: Record| {
        vec![Some(record.partition.to_string()), Some(record.offset.to_string()), record.key, record.value]
    };
    let sharing = if config.records.shares_topic(id) { " (shared with other tables)" } else { "" };
    Ok(Some(PeekedRows {
        place: format!("Kafka topic {}{sharing}", reader.topic),
        columns: COLUMNS.map(str::to_owned).into(),
        rows: records.into_iter().map(cells).collect(),
    }))
}

/// The ends of transactions and their aborted records take offsets too, so this looks further back until it has enough.
fn last_records(reader: &TopicReader, partition: i32, limit: usize) -> Result<VecDeque<Record>> {
    let offsets = reader.offsets(partition)?;
    let mut records = VecDeque::new();
    let mut start = offsets.end;
    let mut reach = 2 * limit as i64;
    while records.len() < limit && start > offsets.start {
        start = offsets.start.max(offsets.end.saturating_sub(reach));
        reach = reach.saturating_mul(8);
        records.clear();
        reader.read(partition, start..offsets.end, REQUEST_TIMEOUT, |record| {
            if records.len() == limit {
                records.pop_front();
            }
            records.push_back(Record {
                millis: record.timestamp().to_millis().unwrap_or(0),
                partition,
                offset: record.offset(),
                key: record.key().map(to_text),
                value: record.payload().map(to_text),
            });
            Ok(())
        })?;
    }
    Ok(records)
}

/// A record in Confluent's Avro format starts with a zero byte.
fn to_text(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) if !text.starts_with('\0') => text.to_owned(),
        _ => format!("<{}>", counted(bytes.len(), "byte")),
    }
}
