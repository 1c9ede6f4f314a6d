//! What the producer, the consumer and the admin client share: settings, and the meaning of their errors.

pub mod cluster;
pub mod identity;
mod security;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use pipeline_api::{Error, Result, lock};
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::metadata::Metadata;
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientConfig, ClientContext, Message};

use crate::client::cluster::Cluster;

/// For a request that is not part of a transaction.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Collects what librdkafka reports from its own threads.
pub struct Context {
    brokers: String,
    /// A call that times out does not say why. The last complaint often does.
    complaint: Mutex<Option<(Option<RDKafkaErrorCode>, String, Instant)>>,
    /// With the record's size: where a whole batch is refused, the largest record is the likely cause.
    undelivered: Mutex<Option<(usize, Error)>>,
}

impl ClientContext for Context {
    fn log(&self, _: RDKafkaLogLevel, _: &str, _: &str) {}

    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code();
        if code != Some(RDKafkaErrorCode::AllBrokersDown) && code != Some(RDKafkaErrorCode::PartitionEOF) {
            *lock(&self.complaint) = Some((code, reason.to_owned(), Instant::now()));
        }
    }
}

impl ConsumerContext for Context {}

impl ProducerContext for Context {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        let Err((error, record)) = result else { return };
        let size = record.key_len() + record.payload_len();
        let is_purged =
            matches!(error.rdkafka_error_code(), Some(RDKafkaErrorCode::PurgeQueue | RDKafkaErrorCode::PurgeInflight));
        let mut undelivered = lock(&self.undelivered);
        let outranks = |(largest, known): &(usize, Error)| {
            !is_purged && is_incurable(error.rdkafka_error_code()) && (known.is_transient() || size > *largest)
        };
        if undelivered.as_ref().is_none_or(outranks) {
            let key = String::from_utf8_lossy(record.key().unwrap_or(b"none"));
            *undelivered =
                Some((size, self.refused(error, size).within(format!("topic {}, key {key:.200}", record.topic()))));
        }
    }
}

impl Context {
    pub fn undelivered(&self) -> Option<Error> {
        lock(&self.undelivered).as_ref().map(|(_, error)| error.clone())
    }

    /// For a record of `size` bytes that was not taken.
    pub fn refused(&self, error: &KafkaError, size: usize) -> Error {
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::MessageSizeTooLarge) {
            return self.failed("send a record", error);
        }
        Error::fatal(format!(
            "a record of {size} bytes is too large for Kafka. Raise `properties.max.request.size`, and the topic's \
             `max.message.bytes`, then run again"
        ))
    }

    pub fn failed(&self, action: &str, error: &KafkaError) -> Error {
        let complaint = lock(&self.complaint).clone();
        let (code, reason) = match complaint {
            Some((code, reason, at)) if at.elapsed() < 3 * REQUEST_TIMEOUT => (code, format!(" ({reason})")),
            _ => (None, String::new()),
        };
        let message = format!("Kafka at {}: cannot {action}: {error}{reason}", self.brokers);
        let error_code = if let KafkaError::AdminOp(code) = error { Some(*code) } else { error.rdkafka_error_code() };
        let is_untrusted =
            ["certificate verify failed", "alert bad certificate", "alert certificate", "alert unknown ca"]
                .iter()
                .any(|words| reason.contains(words));
        if is_incurable(error_code) || is_incurable(code) || is_untrusted {
            Error::fatal(message)
        } else {
            Error::transient(message)
        }
    }
}

/// Being fenced is not among these: a transaction that timed out looks the same, and recovery tells the two apart.
fn is_incurable(code: Option<RDKafkaErrorCode>) -> bool {
    use RDKafkaErrorCode::*;
    matches!(
        code,
        Some(
            Authentication
                | SaslAuthenticationFailed
                | UnsupportedSASLMechanism
                | TopicAuthorizationFailed
                | GroupAuthorizationFailed
                | ClusterAuthorizationFailed
                | TransactionalIdAuthorizationFailed
                | MessageSizeTooLarge
                | MessageBatchTooLarge
                | InvalidRecord
                | InvalidTopic
                | InvalidConfig
                | InvalidTransactionTimeout
                | PolicyViolation
                | UnsupportedVersion
                | UnsupportedFeature
        )
    )
}

/// The file's properties override `defaults`, and `fixed` overrides both.
pub fn create<Client: FromClientConfigAndContext<Context>>(
    config: &Cluster,
    defaults: &[(&str, &str)],
    fixed: &[(&str, &str)],
) -> Result<Client> {
    let mut settings = ClientConfig::new();
    settings.set("bootstrap.servers", &config.brokers).set("client.id", config.own(&config.family()));
    let properties = config.properties.iter().map(|(name, value)| (name.as_str(), value.expose()));
    for (name, value) in defaults.iter().copied().chain(properties).chain(fixed.iter().copied()) {
        settings.set(canonical(name), value);
    }
    let context =
        Context { brokers: config.brokers.clone(), complaint: Mutex::default(), undelivered: Mutex::default() };
    settings
        .create_with_context(context)
        .map_err(|error| Error::fatal(format!("the Kafka client's properties do not work: {error}")))
}

/// The crate's own consumer takes 100 ms to close, and a run starts with half a dozen short-lived ones.
pub struct QuickConsumer(pub BaseConsumer<Context>);

impl Deref for QuickConsumer {
    type Target = BaseConsumer<Context>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Drop for QuickConsumer {
    fn drop(&mut self) {
        if self.close_queue().is_ok() {
            while !self.closed() {
                self.poll(Duration::from_millis(1));
            }
        }
    }
}

/// Settings are applied in no fixed order, so two names for one setting must become one.
fn canonical(name: &str) -> &str {
    match name {
        "compression.codec" => "compression.type",
        "queue.buffering.max.ms" => "linger.ms",
        name => name,
    }
}

pub fn partition_counts(metadata: &Metadata) -> BTreeMap<String, i32> {
    metadata.topics().iter().map(|topic| (topic.name().to_owned(), topic.partitions().len() as i32)).collect()
}

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| Error::fatal(cause.to_string()))?
}
