//! Puts records into the producer's queue, and waits while that is full.
//!
//! A batch leaves the queue when it is full or has lingered, and records in a transaction linger for long. So a full
//! queue is flushed, unless one of its batches is sure to be full.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_api::{Result, TableId};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::Producer as _;

use super::buffer::{BufferedRecord, KeyValue, RecordBuffer};
use super::encoder::Extras;
use super::produce_batch::{self, Refusal};
use super::producer::{Producer, Record};
use super::record_config::{RecordConfig, TableHeader};

const RECORDS_PER_CALL: usize = 512;
/// Batches of a megabyte for this many partitions fit in the queue, so one of them fills before it does.
const FEW_PARTITIONS: i32 = 6;
/// A full queue waits this long for a full batch to leave, and is then flushed.
const MAX_WAIT_BEFORE_FLUSH: Duration = Duration::from_millis(250);

pub struct Sender {
    producer: Arc<Producer>,
    partition_counts: HashMap<String, i32>,
    /// The topic of the last record since the queue was flushed.
    last_topic: Option<String>,
    /// Another topic has also had a record since then.
    has_other_topics: bool,
}

impl Sender {
    pub fn new(producer: Arc<Producer>) -> Self {
        Self { producer, partition_counts: HashMap::new(), last_topic: None, has_other_topics: false }
    }

    /// Queues a table's records in order, and fails if any record so far has not been delivered.
    pub async fn send_buffer(&mut self, config: &RecordConfig, table: &TableId, buffer: &RecordBuffer) -> Result<()> {
        let table_topic = config.topic(table);
        let table_headers = config.table_headers(table);
        tracing::trace!("sending {} records of {table}, with {} bytes", buffer.records().len(), buffer.bytes());

        // The call that takes many records takes no headers.
        if table_headers.is_empty() && buffer.records().all(|record| record.extras.is_none()) {
            let records: Vec<KeyValue> = buffer.records().map(|record| record.data).collect();
            for run in records.chunk_by(|a, b| a.key.is_some() == b.key.is_some()) {
                let partition = fixed_partition(config, run[0].key);
                for chunk in run.chunks(RECORDS_PER_CALL) {
                    self.send_many(&table_topic, partition, chunk).await?;
                }
            }
        } else {
            for BufferedRecord { data, extras } in buffer.records() {
                let topic = extras.and_then(|extras| extras.topic.as_ref()).unwrap_or(&table_topic);
                let partition = fixed_partition(config, data.key);
                let headers = Some(all_headers(&table_headers, extras));
                self.send(Record { key: data.key, payload: data.value, partition, headers, ..Record::to(topic) })
                    .await?;
            }
        }
        self.producer.poll()
    }

    pub async fn send(&mut self, mut record: Record<'_>) -> Result<()> {
        self.note_topic(record.topic);
        let mut full_since = None;
        while let Err((error, returned)) = self.producer.inner.send(record) {
            record = returned;
            let code = error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Unknown);
            if code != RDKafkaErrorCode::QueueFull {
                let bytes = KeyValue { key: record.key, value: record.payload }.bytes();
                return Err(self.producer.refusal(code, record.topic, bytes));
            }
            self.wait_for_space(record.topic, *full_since.get_or_insert_with(Instant::now)).await?;
        }
        Ok(())
    }

    async fn send_many(&mut self, topic: &str, partition: Option<i32>, mut records: &[KeyValue<'_>]) -> Result<()> {
        self.note_topic(topic);
        let mut full_since = None;
        while let Err(Refusal { index, code }) =
            produce_batch::enqueue(self.producer.inner.client(), topic, partition, records)
        {
            if code != RDKafkaErrorCode::QueueFull {
                return Err(self.producer.refusal(code, topic, records[index].bytes()));
            }
            if index > 0 {
                // The queue has taken some, so the wait starts over.
                records = &records[index..];
                full_since = None;
            }
            self.wait_for_space(topic, *full_since.get_or_insert_with(Instant::now)).await?;
        }
        Ok(())
    }

    /// Waits until the broker has acknowledged every record.
    pub async fn flush(&mut self) -> Result<()> {
        self.last_topic = None;
        self.has_other_topics = false;
        self.producer.flush().await
    }

    fn note_topic(&mut self, topic: &str) {
        if self.last_topic.as_deref() != Some(topic) {
            self.has_other_topics |= self.last_topic.is_some();
            self.last_topic = Some(topic.to_owned());
        }
    }

    async fn wait_for_space(&mut self, topic: &str, full_since: Instant) -> Result<()> {
        if full_since.elapsed() > self.producer.timeout {
            return Err(self.producer.refusal(RDKafkaErrorCode::QueueFull, topic, 0));
        }

        let has_full_batch = !self.has_other_topics && self.partition_count(topic).await? <= FEW_PARTITIONS;
        if has_full_batch && full_since.elapsed() <= MAX_WAIT_BEFORE_FLUSH {
            tokio::time::sleep(Duration::from_millis(3)).await;
            return self.producer.poll();
        }

        tracing::trace!("flushing the producer's queue, which is full");
        self.flush().await?;
        self.note_topic(topic);
        Ok(())
    }

    async fn partition_count(&mut self, topic: &str) -> Result<i32> {
        if let Some(count) = self.partition_counts.get(topic) {
            return Ok(*count);
        }
        let count = self.producer.partition_count(topic).await?;
        self.partition_counts.insert(topic.to_owned(), count);
        Ok(count)
    }
}

/// Returns `None` where the key's hash decides. Without a key, only a single partition keeps the changes in order.
fn fixed_partition(config: &RecordConfig, key: Option<&[u8]>) -> Option<i32> {
    if key.is_none() || config.is_all_to_zero { Some(0) } else { None }
}

fn all_headers(table_headers: &[TableHeader], extras: Option<&Extras>) -> OwnedHeaders {
    let mut headers = OwnedHeaders::new();
    for header in table_headers {
        headers = headers.insert(Header { key: header.name, value: Some(header.value.as_bytes()) });
    }
    if let Some(extras) = extras {
        for header in &extras.headers {
            headers = headers.insert(Header { key: &header.name, value: header.value.as_deref() });
        }
    }
    headers
}
