//! librdkafka's producer, with a deadline on every wait.
//!
//! librdkafka spins while a batch has outstayed `linger.ms` and an earlier one is unanswered. Records in a transaction
//! therefore linger for long: a batch goes out when it is full, or with a flush, which every checkpoint has.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_api::{Error, Result};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _, PurgeConfig};

use super::KafkaConfig;
use super::produce_batch::{self, Pair};
use crate::client::identity::{self, Identities};
use crate::client::{self, Context, REQUEST_TIMEOUT, blocking};

const DEFAULTS: &[(&str, &str)] = &[
    ("compression.type", "lz4"),
    // Java's hash, so that a key stays in its partition when another tool's producer is replaced.
    ("partitioner", "murmur2_random"),
    ("socket.nagle.disable", "true"),
    // The broker refuses a new transaction for the few milliseconds that it takes to finish the last.
    ("retry.backoff.ms", "5"),
];

const QUEUE_KILOBYTES: usize = 8 << 10;
/// Batches of a megabyte for this many partitions fit in the queue, so one of them fills before it does.
const FEW_PARTITIONS: i32 = 6;
/// A full queue waits this long for a full batch to make room.
const PATIENCE: Duration = Duration::from_millis(250);

pub struct Producer {
    inner: BaseProducer<Context>,
    is_transactional: bool,
    timeout: Duration,
}

pub type Record<'a> = BaseRecord<'a, [u8], [u8]>;

impl Producer {
    /// A transactional one fences its predecessor, whose open transaction is then aborted or finished.
    pub async fn connect(config: &KafkaConfig) -> Result<Arc<Self>> {
        let cluster = &config.cluster;
        let millis = config.transaction_timeout.as_millis().to_string();
        let id = cluster.own(cluster.properties.get("transactional.id").map_or(&cluster.family(), |id| id.expose()));
        let mut defaults = DEFAULTS.to_vec();
        let mut fixed = vec![("enable.idempotence", "true"), ("delivery.report.only.error", "true")];
        let linger = (config.transaction_timeout / 4).as_millis().min(1000).to_string();
        if config.is_exactly_once {
            defaults.push(("linger.ms", &linger));
            fixed.extend([("transactional.id", id.as_str()), ("transaction.timeout.ms", &millis)]);
        } else {
            defaults.push(("linger.ms", "20"));
            fixed.push(("transactional.id", ""));
        }
        let queue_kilobytes = (config.largest_record / 512).max(QUEUE_KILOBYTES).to_string();
        defaults.push(("queue.buffering.max.kbytes", &queue_kilobytes));
        let inner = client::create(&config.cluster, &defaults, &fixed)?;
        let producer =
            Arc::new(Self { inner, is_transactional: config.is_exactly_once, timeout: config.transaction_timeout });
        if producer.is_transactional {
            let fencer = producer.clone();
            blocking(move || fencer.check("start transactions", fencer.inner.init_transactions(3 * REQUEST_TIMEOUT)))
                .await?;
        }
        Ok(producer)
    }

    /// A record that was refused explains a failure better than the call that noticed it.
    fn check(&self, action: &str, result: KafkaResult<()>) -> Result<()> {
        if result.is_err() {
            self.inner.poll(Duration::from_millis(50));
        }
        let context = self.inner.context();
        context.undelivered().map_or(result.map_err(|error| context.failed(action, &error)), Err)
    }

    pub fn begin(&self) -> Result<()> {
        self.check("begin a transaction", self.inner.begin_transaction())
    }

    /// Reports the records that have failed so far.
    pub fn poll(&self) -> Result<()> {
        self.inner.poll(Duration::ZERO);
        self.check("send", Ok(()))
    }

    /// For a record of `size` bytes that was not queued.
    fn refusal(&self, code: RDKafkaErrorCode, topic: &str, size: usize) -> Result<()> {
        let error = KafkaError::MessageProduction(code);
        if code == RDKafkaErrorCode::MessageSizeTooLarge {
            return Err(self.inner.context().refused(&error, size).within(format!("topic {topic}")));
        }
        self.check("send a record", Err(error))
    }

    async fn flush(self: &Arc<Self>) -> Result<()> {
        let producer = self.clone();
        blocking(move || {
            let deadline = Instant::now() + producer.timeout;
            while !producer.flush_briefly() {
                producer.poll()?;
                if Instant::now() > deadline {
                    return producer
                        .check("deliver records", Err(KafkaError::Flush(RDKafkaErrorCode::OperationTimedOut)));
                }
            }
            producer.poll()
        })
        .await
    }

    /// The crate's own `flush` always takes 100 ms once a record is under way.
    fn flush_briefly(&self) -> bool {
        // SAFETY: the pointer is that of a live client, and `rd_kafka_flush` may be called from any thread.
        let result = unsafe { rdkafka::bindings::rd_kafka_flush(self.inner.client().native_ptr(), 20) };
        result == rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR
    }

    /// After an error, the transaction may have been committed or not.
    pub async fn commit(self: Arc<Self>) -> Result<()> {
        let timeout = self.timeout;
        let commit = blocking(move || self.check("commit", self.inner.commit_transaction(timeout)));
        // librdkafka's transaction calls have been known to outstay their timeout.
        let overdue = |_| Error::transient("Kafka did not answer a commit");
        tokio::time::timeout(timeout + REQUEST_TIMEOUT, commit).await.map_err(overdue)?
    }

    pub async fn describe(self: &Arc<Self>, topics: Vec<String>) -> Result<Identities> {
        let producer = self.clone();
        blocking(move || identity::describe(producer.inner.client(), &topics)).await
    }

    pub async fn partitions(self: &Arc<Self>, topic: &str) -> Result<i32> {
        let producer = self.clone();
        let topic = topic.to_owned();
        blocking(move || {
            let metadata = producer.inner.client().fetch_metadata(Some(&topic), REQUEST_TIMEOUT);
            let metadata = metadata.map_err(|error| producer.inner.context().failed("count partitions", &error))?;
            Ok(metadata.topics().first().map_or(1, |topic| topic.partitions().len().max(1)) as i32)
        })
        .await
    }
}

/// Puts records into a producer's queue, and waits while that is full.
pub struct Feeder {
    pub producer: Arc<Producer>,
    partitions: HashMap<String, i32>,
    /// Of the last record, and whether another topic has had one since the queue was last empty.
    topic: Option<String>,
    has_other_topics: bool,
}

fn size((key, value): Pair) -> usize {
    key.map_or(0, <[u8]>::len) + value.map_or(0, <[u8]>::len)
}

impl Feeder {
    pub fn new(producer: Arc<Producer>) -> Self {
        Self { producer, partitions: HashMap::new(), topic: None, has_other_topics: false }
    }

    pub async fn send(&mut self, mut record: Record<'_>) -> Result<()> {
        self.turn_to(record.topic);
        let mut full_since = None;
        while let Err((error, returned)) = self.producer.inner.send(record) {
            record = returned;
            match error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Unknown) {
                RDKafkaErrorCode::QueueFull => {
                    self.make_room(record.topic, *full_since.get_or_insert_with(Instant::now)).await?
                }
                code => return self.producer.refusal(code, record.topic, size((record.key, record.payload))),
            }
        }
        Ok(())
    }

    /// The same for records that have no headers.
    pub async fn send_all(&mut self, name: &str, partition: Option<i32>, mut records: &[Pair<'_>]) -> Result<()> {
        self.turn_to(name);
        let mut full_since = None;
        while let Err((queued, code)) = produce_batch::offer(&self.producer.inner, name, partition, records) {
            if code != RDKafkaErrorCode::QueueFull {
                return self.producer.refusal(code, name, size(records[queued]));
            }
            records = &records[queued..];
            full_since.take_if(|_| queued > 0);
            self.make_room(name, *full_since.get_or_insert_with(Instant::now)).await?;
        }
        Ok(())
    }

    fn turn_to(&mut self, topic: &str) {
        if self.topic.as_deref() != Some(topic) {
            self.has_other_topics |= self.topic.replace(topic.to_owned()).is_some();
        }
    }

    async fn make_room(&mut self, topic: &str, full_since: Instant) -> Result<()> {
        if full_since.elapsed() > self.producer.timeout {
            return self.producer.refusal(RDKafkaErrorCode::QueueFull, topic, 0);
        }
        if !self.has_other_topics && !self.partitions.contains_key(topic) {
            self.partitions.insert(topic.to_owned(), self.producer.partitions(topic).await?);
        }
        if self.has_other_topics || self.partitions[topic] > FEW_PARTITIONS || full_since.elapsed() > PATIENCE {
            return self.flush().await.map(|()| self.turn_to(topic));
        }
        tokio::time::sleep(Duration::from_millis(3)).await;
        self.producer.poll()
    }

    /// Waits until the broker has acknowledged every record.
    pub async fn flush(&mut self) -> Result<()> {
        (self.topic, self.has_other_topics) = (None, false);
        self.producer.flush().await
    }
}

impl Drop for Producer {
    /// An open transaction would hold up `read_committed` consumers until it timed out. Recovery is right either way.
    fn drop(&mut self) {
        if self.is_transactional {
            self.inner.purge(PurgeConfig::default().queue());
            let deadline = Instant::now() + Duration::from_secs(1);
            while !self.flush_briefly() && Instant::now() < deadline {
                self.inner.poll(Duration::from_millis(1));
            }
            let _ = self.inner.abort_transaction(Duration::from_secs(3));
        }
    }
}
