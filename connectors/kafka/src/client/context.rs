//! Collects what librdkafka reports from its own threads, and turns its errors into the pipeline's.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pipeline_api::{Code, Error, lock};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientContext, Message};

use super::token::Tokens;

/// How long a request that is not part of a transaction may take.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// librdkafka has one code for every failure of TLS, so only OpenSSL's words tell a refused certificate from a
/// connection that was lost during the handshake.
const REFUSED_CERTIFICATE: [&str; 4] =
    ["certificate verify failed", "alert bad certificate", "alert certificate", "alert unknown ca"];

/// librdkafka reports any failure of SASL's handshake as a failed login. These are its words for a lost connection.
const INTERRUPTED_LOGIN: [&str; 2] = ["Local: Broker transport failure", "Local: Timed out"];

/// A broker refuses a good identity with these words, and takes it on a later connection. The last two are MSK's own.
const PASSING_REFUSAL: [&str; 3] = ["Cannot change principals", "Too many connects", "Session too short"];

/// A broker answers so if a session logs in again too soon, as one does whose token is about to expire. It answers the
/// same on a listener without SASL, but that shows on the first connection, which librdkafka names after the bootstrap.
const REPEATED_LOGIN: &str = "not valid in current SASL state";
const FIRST_CONNECTION: &str = "/bootstrap:";

pub struct Context {
    brokers: String,
    tokens: Option<Arc<Tokens>>,
    /// A call that times out does not say why. The last background error often does.
    background_error: Mutex<Option<BackgroundError>>,
    /// Of the records that were not delivered, this is the one that best explains the failure.
    delivery_failure: Mutex<Option<DeliveryFailure>>,
}

/// An error that belongs to no call, such as a refused login or a lost connection.
#[derive(Clone)]
struct BackgroundError {
    code: Option<RDKafkaErrorCode>,
    reason: String,
    reported_at: Instant,
}

struct DeliveryFailure {
    record_bytes: usize,
    error: Error,
}

impl Context {
    pub fn new(brokers: &str, tokens: Option<Arc<Tokens>>) -> Self {
        Self {
            brokers: brokers.to_owned(),
            tokens,
            background_error: Mutex::default(),
            delivery_failure: Mutex::default(),
        }
    }

    /// Why a record that was queued has not been delivered, if any has failed.
    pub fn delivery_error(&self) -> Option<Error> {
        lock(&self.delivery_failure).as_ref().map(|failure| failure.error.clone())
    }

    /// Describes why the client or the broker has not taken a record.
    pub fn record_refused(&self, error: &KafkaError, record_bytes: usize) -> Error {
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::MessageSizeTooLarge) {
            return self.failed("send a record", error);
        }
        let message = format!(
            "a record of {record_bytes} bytes is too large for Kafka. Raise `properties.max.request.size`, and the \
             topic's `max.message.bytes`, then run again"
        );
        Error::new(Code::TooLarge, message)
    }

    /// Describes a failed call. It is retried unless its own error or a recent background error would come back.
    pub fn failed(&self, action: &str, error: &KafkaError) -> Error {
        let mut message = format!("Kafka at {}: cannot {action}: {error}", self.brokers);
        let kafka_code = match error {
            KafkaError::AdminOp(code) => Some(*code),
            other => other.rdkafka_error_code(),
        };
        // A consumer's poll gives such an error without its reason, which only the background error has.
        let mut code = kafka_code.filter(|code| *code != RDKafkaErrorCode::Authentication).and_then(permanent_code);

        if let Some(background) = self.recent_background_error() {
            message = format!("{message} ({})", background.reason);
            code = code.or(background.permanent_code());
        }
        let error = Error::new(code.unwrap_or(transient_code(kafka_code)), message);
        match &self.tokens {
            // A token that could not be renewed is refused too, but that passes when its issuer is back.
            Some(tokens) if error.code() == Code::LoginRefused => {
                tokens.recent_failure().unwrap_or_else(|| error.with_fix(tokens.advice()))
            }
            _ => error,
        }
    }

    fn recent_background_error(&self) -> Option<BackgroundError> {
        let last = lock(&self.background_error).clone();
        last.filter(|error| error.reported_at.elapsed() < 3 * REQUEST_TIMEOUT)
    }
}

impl BackgroundError {
    fn permanent_code(&self) -> Option<Code> {
        if REFUSED_CERTIFICATE.iter().any(|words| self.reason.contains(words)) {
            return Some(Code::Tls);
        }
        if INTERRUPTED_LOGIN.iter().chain(&PASSING_REFUSAL).any(|words| self.reason.contains(words)) {
            return None;
        }
        if self.reason.contains(REPEATED_LOGIN) && !self.reason.contains(FIRST_CONNECTION) {
            return None;
        }
        permanent_code(self.code?)
    }
}

impl ClientContext for Context {
    /// librdkafka's own log is dropped at every level, since nothing keeps secrets out of it.
    fn log(&self, _level: RDKafkaLogLevel, _facility: &str, _message: &str) {}

    fn error(&self, error: KafkaError, reason: &str) {
        let code = error.rdkafka_error_code();
        // These two explain nothing, and would take the place of an error that does.
        if matches!(code, Some(RDKafkaErrorCode::AllBrokersDown | RDKafkaErrorCode::PartitionEOF)) {
            return;
        }
        tracing::debug!("the client of Kafka at {} reports: {error}", self.brokers);
        *lock(&self.background_error) =
            Some(BackgroundError { code, reason: reason.to_owned(), reported_at: Instant::now() });
    }
}

impl ConsumerContext for Context {}

impl ProducerContext for Context {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        let Err((error, record)) = result else { return };
        let record_bytes = record.key_len() + record.payload_len();
        let is_permanent = error.rdkafka_error_code().and_then(permanent_code).is_some();

        // Where a whole batch is refused, its largest record is the likely cause. A record that was only purged has no
        // permanent error, and so never takes another's place.
        let mut failure = lock(&self.delivery_failure);
        let explains_better = match failure.as_ref() {
            None => true,
            Some(known) => is_permanent && (known.error.is_transient() || record_bytes > known.record_bytes),
        };
        if explains_better {
            let key = String::from_utf8_lossy(record.key().unwrap_or(b"none"));
            let place = format!("topic {}, key {key:.200}", record.topic());
            let error = self.record_refused(error, record_bytes).within(place);
            *failure = Some(DeliveryFailure { record_bytes, error });
        }
    }
}

/// The code of an error that would come back on every try.
///
/// Being fenced is not among these: a transaction that timed out looks the same, and recovery tells the two apart.
fn permanent_code(code: RDKafkaErrorCode) -> Option<Code> {
    use RDKafkaErrorCode::*;
    match code {
        Authentication | SaslAuthenticationFailed | UnsupportedSASLMechanism => Some(Code::LoginRefused),
        TopicAuthorizationFailed
        | GroupAuthorizationFailed
        | ClusterAuthorizationFailed
        | TransactionalIdAuthorizationFailed => Some(Code::PermissionDenied),
        MessageSizeTooLarge | MessageBatchTooLarge => Some(Code::TooLarge),
        InvalidTransactionTimeout | UnsupportedVersion | UnsupportedFeature => Some(Code::ServerSetting),
        InvalidRecord | InvalidTopic | InvalidConfig | PolicyViolation => Some(Code::ServerRefused),
        _ => None,
    }
}

/// The code of any other error. Each of these is retried.
fn transient_code(code: Option<RDKafkaErrorCode>) -> Code {
    use RDKafkaErrorCode::*;
    match code {
        Some(Fenced | ProducerFenced | InvalidProducerEpoch) => Code::Conflict,
        Some(
            QueueFull
            | LeaderNotAvailable
            | CoordinatorLoadInProgress
            | ConcurrentTransactions
            | NotEnoughReplicas
            | NotEnoughReplicasAfterAppend,
        ) => Code::Busy,
        _ => Code::Unreachable,
    }
}
