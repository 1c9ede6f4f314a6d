//! librdkafka's producer, with a deadline on every wait.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_api::{Error, Result};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _, PurgeConfig};

use super::KafkaConfig;
use crate::client::{self, Context, REQUEST_TIMEOUT, blocking};

const DEFAULTS: &[(&str, &str)] = &[
    ("compression.type", "lz4"),
    ("linger.ms", "20"),
    // Java's hash, so that a key stays in its partition when another tool's producer is replaced.
    ("partitioner", "murmur2_random"),
    ("socket.nagle.disable", "true"),
    // The broker refuses a new transaction for the few milliseconds that it takes to finish the last.
    ("retry.backoff.ms", "5"),
];

pub struct Producer {
    inner: BaseProducer<Context>,
    is_transactional: bool,
    timeout: Duration,
}

pub type Record<'a> = BaseRecord<'a, [u8], [u8]>;

impl Producer {
    /// A transactional one fences its predecessor, whose open transaction is then aborted or finished.
    pub async fn connect(config: &KafkaConfig) -> Result<Arc<Self>> {
        let (id, millis) =
            (format!("pipeline.{}", config.cluster.pipeline), config.transaction_timeout.as_millis().to_string());
        let (mut defaults, mut fixed) =
            (DEFAULTS.to_vec(), vec![("enable.idempotence", "true"), ("delivery.report.only.error", "true")]);
        if config.is_exactly_once {
            defaults.push(("transactional.id", &id));
            fixed.push(("transaction.timeout.ms", &millis));
        } else {
            fixed.push(("transactional.id", ""));
        }
        // With five batches unanswered and a sixth ready, librdkafka spins. A queue of four never gets there.
        let queue_kilobytes = (config.largest_record / 512).max(4096).to_string();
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

    /// Waits while the queue is full.
    pub async fn send(&self, mut record: Record<'_>) -> Result<()> {
        let mut deadline = None;
        loop {
            let Err((error, returned)) = self.inner.send(record) else { return Ok(()) };
            record = returned;
            let is_full = error.rdkafka_error_code() == Some(RDKafkaErrorCode::QueueFull);
            if is_full && Instant::now() < *deadline.get_or_insert_with(|| Instant::now() + self.timeout) {
                self.poll()?;
                tokio::time::sleep(Duration::from_millis(2)).await;
            } else if error.rdkafka_error_code() == Some(RDKafkaErrorCode::MessageSizeTooLarge) {
                let size = record.key.map_or(0, <[u8]>::len) + record.payload.map_or(0, <[u8]>::len);
                return Err(self.inner.context().refused(&error, size).within(format!("topic {}", record.topic)));
            } else {
                return self.check("send a record", Err(error));
            }
        }
    }

    /// Waits until the broker has acknowledged every record.
    pub async fn flush(self: &Arc<Self>) -> Result<()> {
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

    pub async fn partitions(self: &Arc<Self>, topic: &str) -> Result<i32> {
        let (producer, topic) = (self.clone(), topic.to_owned());
        blocking(move || {
            let metadata = producer.inner.client().fetch_metadata(Some(&topic), REQUEST_TIMEOUT);
            let metadata = metadata.map_err(|error| producer.inner.context().failed("count partitions", &error))?;
            Ok(metadata.topics().first().map_or(1, |topic| topic.partitions().len().max(1)) as i32)
        })
        .await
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
