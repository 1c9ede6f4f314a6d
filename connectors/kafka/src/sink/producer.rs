//! librdkafka's producer, with a deadline on every wait.
//!
//! librdkafka spins while a batch has outstayed `linger.ms` and an earlier one is unanswered. Records in a transaction
//! therefore linger for long: a batch goes out when it is full, or with a flush, which every checkpoint has.
//!
//! **Invariant.** Once a record has failed to be delivered, every later poll, flush and commit fails.
//!
//! **Crashes.** A transaction that is left open is aborted when the next producer connects, or when it times out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_api::{Code, Error, Result};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer as _, PurgeConfig};
use rdkafka::types::RDKafkaRespErr;

use super::config::KafkaSinkConfig;
use crate::client::identity::{self, TopicIdentities};
use crate::client::{self, Cluster, Context, LoggedIn, REQUEST_TIMEOUT, Setting, blocking};

const DEFAULTS: &[Setting] = &[
    ("compression.type", "lz4"),
    // This is Java's hash, so that a key stays in its partition when another tool's producer is replaced.
    ("partitioner", "murmur2_random"),
    ("socket.nagle.disable", "true"),
    // The broker refuses a new transaction for the few milliseconds that it takes to finish the last.
    ("retry.backoff.ms", "5"),
];
const MIN_QUEUE_KILOBYTES: usize = 8 << 10;

pub type Record<'a> = BaseRecord<'a, [u8], [u8]>;

pub struct Producer {
    pub inner: LoggedIn<BaseProducer<Context>>,
    is_transactional: bool,
    /// How long a flush, a commit or a wait for space in the queue may take.
    pub timeout: Duration,
}

impl Producer {
    /// A transactional producer fences its predecessor, whose open transaction is then aborted or finished.
    pub async fn connect(config: &KafkaSinkConfig) -> Result<Arc<Self>> {
        let producer = Arc::new(Self {
            inner: create_client(config)?,
            is_transactional: config.is_exactly_once,
            timeout: config.transaction_timeout,
        });
        if producer.is_transactional {
            producer.clone().init_transactions().await?;
        }
        Ok(producer)
    }

    async fn init_transactions(self: Arc<Self>) -> Result<()> {
        let started = Instant::now();
        blocking(move || self.check("start transactions", self.inner.init_transactions(3 * REQUEST_TIMEOUT))).await?;
        tracing::debug!("fenced any earlier producer in {:?}", started.elapsed());
        Ok(())
    }

    pub fn begin(&self) -> Result<()> {
        tracing::debug!("beginning a transaction");
        self.check("begin a transaction", self.inner.begin_transaction())
    }

    /// Fails if a record has not been delivered. It does not wait.
    pub fn poll(&self) -> Result<()> {
        self.inner.poll(Duration::ZERO);
        self.check_deliveries()
    }

    /// Describes why a record was not queued.
    pub fn refusal(&self, code: RDKafkaErrorCode, topic: &str, record_bytes: usize) -> Error {
        let error = KafkaError::MessageProduction(code);
        if code == RDKafkaErrorCode::MessageSizeTooLarge {
            return self.inner.context().record_refused(&error, record_bytes).within(format!("topic {topic}"));
        }
        self.explain("send a record", &error)
    }

    /// Waits until the broker has acknowledged every record.
    pub async fn flush(self: &Arc<Self>) -> Result<()> {
        let producer = self.clone();
        blocking(move || {
            let deadline = Instant::now() + producer.timeout;
            while !producer.flush_briefly() {
                producer.poll()?;
                if Instant::now() > deadline {
                    let timeout = KafkaError::Flush(RDKafkaErrorCode::OperationTimedOut);
                    return Err(producer.explain("deliver records", &timeout));
                }
            }
            producer.poll()
        })
        .await
    }

    /// Returns whether the queue is empty. The crate's own `flush` always takes 100 ms once a record is under way.
    fn flush_briefly(&self) -> bool {
        // SAFETY: the pointer is that of a live client, and `rd_kafka_flush` may be called from any thread.
        let result = unsafe { rdkafka::bindings::rd_kafka_flush(self.inner.client().native_ptr(), 20) };
        result == RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR
    }

    /// After an error, the transaction may have been committed or not.
    pub async fn commit(self: Arc<Self>) -> Result<()> {
        let timeout = self.timeout;
        let commit = blocking(move || self.check("commit", self.inner.commit_transaction(timeout)));

        // librdkafka's transaction calls have been known to outstay their timeout.
        match tokio::time::timeout(timeout + REQUEST_TIMEOUT, commit).await {
            Ok(Err(error)) if error.is_transient() => Err(Error::new(Code::OutcomeUnknown, error.message())),
            Ok(outcome) => outcome,
            Err(_) => Err(Error::new(Code::OutcomeUnknown, "Kafka did not answer a commit")),
        }
    }

    /// Returns the identities of those of the topics that exist.
    pub async fn describe(self: &Arc<Self>, topics: Vec<String>) -> Result<TopicIdentities> {
        let producer = self.clone();
        blocking(move || identity::describe(producer.inner.client(), &topics)).await
    }

    pub async fn partition_count(self: &Arc<Self>, topic: &str) -> Result<i32> {
        tracing::debug!("asking for the partitions of topic {topic}");
        let producer = self.clone();
        let topic = topic.to_owned();
        blocking(move || {
            let metadata = producer.inner.client().fetch_metadata(Some(&topic), REQUEST_TIMEOUT);
            let metadata = metadata.map_err(|error| producer.inner.context().failed("count partitions", &error))?;
            Ok(metadata.topics().first().map_or(1, |topic| topic.partitions().len().max(1)) as i32)
        })
        .await
    }

    /// A call counts as a success only if every record so far has been delivered or is still under way.
    fn check(&self, action: &str, result: KafkaResult<()>) -> Result<()> {
        match result {
            Ok(()) => self.check_deliveries(),
            Err(error) => Err(self.explain(action, &error)),
        }
    }

    fn check_deliveries(&self) -> Result<()> {
        match self.inner.context().delivery_error() {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// A record that was refused explains a failure better than the call that noticed it, so its report is waited for.
    fn explain(&self, action: &str, error: &KafkaError) -> Error {
        self.inner.poll(Duration::from_millis(50));
        let context = self.inner.context();
        context.delivery_error().unwrap_or_else(|| context.failed(action, error))
    }
}

impl Drop for Producer {
    /// An open transaction would hold up `read_committed` consumers until it timed out. Recovery is right either way.
    fn drop(&mut self) {
        if !self.is_transactional {
            return;
        }
        self.inner.purge(PurgeConfig::default().queue());
        let deadline = Instant::now() + Duration::from_secs(1);
        while !self.flush_briefly() && Instant::now() < deadline {
            self.inner.poll(Duration::from_millis(1));
        }
        if self.inner.abort_transaction(Duration::from_secs(3)).is_ok() {
            tracing::debug!("aborted the open transaction");
        }
    }
}

fn create_client(config: &KafkaSinkConfig) -> Result<LoggedIn<BaseProducer<Context>>> {
    // The queue has space for two records of the largest size.
    let queue_kilobytes = (config.max_record_bytes / 512).max(MIN_QUEUE_KILOBYTES).to_string();
    let transactional_id = transactional_id(&config.cluster);
    let timeout_millis = config.transaction_timeout.as_millis().to_string();
    let linger_millis = (config.transaction_timeout / 4).as_millis().min(1000).to_string();

    let mut defaults = DEFAULTS.to_vec();
    defaults.push(("queue.buffering.max.kbytes", &queue_kilobytes));
    let mut fixed = vec![("enable.idempotence", "true"), ("delivery.report.only.error", "true")];
    if config.is_exactly_once {
        defaults.push(("linger.ms", &linger_millis));
        fixed.push(("transactional.id", &transactional_id));
        fixed.push(("transaction.timeout.ms", &timeout_millis));
    } else {
        defaults.push(("linger.ms", "20"));
        fixed.push(("transactional.id", ""));
    }

    tracing::debug!("connecting a producer to Kafka at {}", config.cluster.brokers);
    client::create(&config.cluster, &defaults, &fixed)
}

fn transactional_id(cluster: &Cluster) -> String {
    match cluster.properties.get("transactional.id") {
        Some(id) => cluster.with_shard_label(id.expose()),
        None => cluster.with_shard_label(&cluster.base_name()),
    }
}
