//! **Invariant.** A checkpoint's records and its marker are in one transaction, so consumers have both or neither.
//!
//! **Crashes.** librdkafka cannot resume a transaction, so one that is open at a crash is aborted by the next producer, and
//! its checkpoint never happened. The last committed marker tells recovery which did.
//!
//! With `at-least-once` there is neither transaction nor marker. Records are acknowledged before their checkpoint is
//! stored, so a crash between the two repeats them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;
use pipeline_api::{ChangeBatch, Error, Event, Marker, Prepared, Result, Sink, SinkTable, TableId};
use pipeline_formats::RecordEncoder;
use tokio::sync::oneshot;
use uuid::Uuid;

use crate::config::topic_for;
use crate::producer::{Producer, Record};
use crate::{KafkaConfig, admin, markers};

enum Transaction {
    None,
    Open,
    /// Hears when the commit has succeeded.
    Committing(oneshot::Receiver<()>),
}

pub struct KafkaSink {
    config: KafkaConfig,
    producer: Arc<Producer>,
    transaction: Transaction,
    marker_topic_is_new: bool,
    topics: HashSet<String>,
    /// A batch's keys and values, end to end.
    encoded: Vec<u8>,
    unsent_truncates: HashMap<TableId, u64>,
}

impl KafkaSink {
    pub async fn connect(config: KafkaConfig) -> Result<Self> {
        let producer = Producer::connect(&config).await?;
        let marker_topic_is_new = config.is_exactly_once
            && !admin::create_missing(&config, &[config.marker_topic()], 1, markers::TOPIC_SETTINGS).await?.is_empty();
        Ok(Self {
            config,
            producer,
            transaction: Transaction::None,
            marker_topic_is_new,
            topics: HashSet::new(),
            encoded: Vec::new(),
            unsent_truncates: HashMap::new(),
        })
    }

    async fn open_transaction(&mut self) -> Result<()> {
        match std::mem::replace(&mut self.transaction, Transaction::Open) {
            Transaction::Open => return Ok(()),
            // The commit reports its own failure, and this sink is then dropped.
            Transaction::Committing(committed) => {
                if committed.await.is_err() {
                    std::future::pending::<()>().await;
                }
            }
            Transaction::None => {}
        }
        if self.config.is_exactly_once { self.producer.begin() } else { Ok(()) }
    }

    async fn write_changes(&mut self, batch: &ChangeBatch) -> Result<()> {
        // Encoding comes first, because it can go on while the previous transaction commits.
        let mut ends = Vec::with_capacity(batch.len());
        self.encoded.clear();
        let encoder = RecordEncoder::new(self.config.format, batch);
        for change in batch.iter() {
            encoder.key(&change, &mut self.encoded);
            let key_end = self.encoded.len();
            encoder.value(&change, &mut self.encoded);
            ends.push((key_end, self.encoded.len(), change.key_row()));
        }
        self.open_transaction().await?;
        let (topic, mut start) = (topic_for(&batch.schema.id), 0);
        for (key_end, end, row) in ends {
            let mut record = Record::to(&topic);
            record.key = Some(&self.encoded[start..key_end]).filter(|key| !key.is_empty());
            record.payload = Some(&self.encoded[key_end..end]).filter(|value| !value.is_empty());
            // Without a key, only a single partition keeps the changes in order.
            record.partition = record.key.is_none().then_some(0);
            self.producer.send(record, || batch.describe_row(row)).await?;
            start = end;
        }
        self.producer.poll()
    }

    async fn write_truncate(&mut self, table: &TableId, time: i64) -> Result<()> {
        let Some(value) = self.config.format.truncate(table, time).filter(|_| self.config.sends_truncates) else {
            let count = self.unsent_truncates.entry(table.clone()).or_default();
            *count += 1;
            tracing::warn!(
                "{table} was emptied ({count} so far in this run), and its Kafka consumers are not told. \
                 `debezium-json.truncate-records.enabled: true` sends them a record"
            );
            return Ok(());
        };
        self.open_transaction().await?;
        let topic = topic_for(table);
        // One for each partition, so that it is in order with every key.
        for partition in 0..self.producer.partitions(&topic).await? {
            self.producer
                .send(Record::to(&topic).partition(partition).payload(&value), || format!("table {table}"))
                .await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Sink for KafkaSink {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        if self.marker_topic_is_new { Ok(None) } else { markers::last(&self.config).await }
    }

    async fn recover(&mut self, _: &serde_json::Value) -> Result<()> {
        Ok(())
    }

    async fn start(&mut self, tables: &[SinkTable], _: Uuid) -> Result<()> {
        if let Some(problem) = self.config.table_problems(tables.iter().map(|table| &*table.schema)).pop() {
            return Err(Error::from(problem));
        }
        let topics = tables.iter().map(|table| topic_for(&table.schema.id));
        let unchecked: Vec<String> = topics.filter(|topic| !self.topics.contains(topic)).collect();
        if !unchecked.is_empty() {
            admin::create_missing(&self.config, &unchecked, admin::DEFAULT_COUNT, &[]).await?;
            self.topics.extend(unchecked);
        }
        Ok(())
    }

    async fn write(&mut self, event: &Event) -> Result<()> {
        match event {
            Event::Changes(batch) if !batch.is_backfill() => self.write_changes(batch).await,
            Event::Truncate { schema, time } => self.write_truncate(&schema.id, *time).await,
            Event::RecopyStarted(schema) if schema.key.is_empty() => {
                self.write_truncate(&schema.id, pipeline_api::now_micros()).await
            }
            Event::Changes(_)
            | Event::TruncateSkipped(_)
            | Event::Dropped(_)
            | Event::RecopyStarted(_)
            | Event::RecopyEnded(_) => Ok(()),
        }
    }

    async fn prepare(&mut self, marker: &Marker, _: bool) -> Result<Prepared> {
        if !self.config.is_exactly_once {
            return self.producer.flush().await.map(|()| Prepared::delivered());
        }
        self.open_transaction().await?;
        let (topic, value) = (self.config.marker_topic(), marker.encode());
        let record = Record::to(&topic).partition(0).key(marker.pipeline.as_bytes()).payload(value.as_bytes());
        self.producer.send(record, || "the marker".to_owned()).await?;
        self.producer.flush().await?;

        let (producer, (tell, committed)) = (self.producer.clone(), oneshot::channel());
        self.transaction = Transaction::Committing(committed);
        let commit = async move {
            producer.commit().await?;
            let _ = tell.send(());
            Ok(())
        };
        Ok(Prepared { state: serde_json::Value::Null, commit: Box::pin(commit) })
    }
}
