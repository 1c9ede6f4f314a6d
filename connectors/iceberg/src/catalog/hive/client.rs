//! Makes calls to a Hive metastore, and tells what a failed one means.
//!
//! **Invariant.** A connection is used again only after its last reply has been read whole, and no call is sent twice.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pipeline_api::{Code, Error, Result, lock};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::config::HiveConfig;
use super::thrift::{DecodeError, Message, Struct, decode_message, encode_call};
use crate::error::OrCode;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// Each connection takes one of the metastore's threads.
const MOST_CONNECTIONS: usize = 32;
/// A load balancer may forget an idle connection without a word.
const MOST_IDLE_TIME: Duration = Duration::from_secs(50);
const READ_BYTES: usize = 64 << 10;
const MOST_REPLY_BYTES: usize = 16 << 20;
/// The kind of failure with which Thrift answers a call that the server does not have.
const UNKNOWN_METHOD: i64 = 1;
/// Hive has one type of exception for most failures. Only these words in its message tell that a retry may help.
const PASSING_FAULTS: [&str; 7] =
    ["JDO", "SQL", "transaction database", "Connection", "connection", "timed out", "deadlock"];
const PROTOCOL_FIX: &str =
    "if this lasts, check `catalog.properties.uri`. A metastore that needs Kerberos, TLS or HTTP is not supported";

pub struct HiveClient {
    addresses: Vec<String>,
    /// See [`HiveConfig::first`].
    own_first: usize,
    next_first: Arc<AtomicUsize>,
    idle: Mutex<Vec<IdleConnection>>,
    turns: Semaphore,
}

struct IdleConnection {
    stream: TcpStream,
    since: Instant,
}

impl IdleConnection {
    /// A connection that the metastore has closed has its end to read, and a sound one has nothing.
    fn is_usable(&self) -> bool {
        let is_silent = self.stream.try_read(&mut [0_u8; 1]).is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock);
        is_silent && self.since.elapsed() < MOST_IDLE_TIME
    }
}

/// The metastore's answer to a call. Each call numbers the exceptions that it declares.
pub struct Reply {
    method: &'static str,
    fields: Struct,
}

impl Reply {
    pub fn is_exception(&self, number: i16) -> bool {
        self.fields.exception().is_some_and(|(thrown, _)| thrown == number)
    }

    /// The message of the exception, if there is one.
    pub fn complaint(&self) -> Option<&str> {
        self.fields.exception().map(|(_, exception)| exception.text(1).unwrap_or_default())
    }

    /// Makes an error of an exception. Otherwise field 0 of the result is what the call has returned.
    pub fn checked(self) -> Result<Struct> {
        if let Some(complaint) = self.complaint() {
            return Err(refusal(self.method, complaint));
        }
        Ok(self.fields)
    }

    /// The struct that the call has returned.
    pub fn returned(self) -> Result<Struct> {
        let method = self.method;
        self.checked()?.child(0).cloned().ok_or_else(|| incomplete_reply(method))
    }
}

pub fn incomplete_reply(method: &str) -> Error {
    Error::new(Code::BadReply, format!("the Hive metastore's reply to {method} lacks a field"))
}

fn refusal(method: &str, complaint: &str) -> Error {
    let code = if complaint.contains("Permission denied") || complaint.contains("AccessControlException") {
        Code::PermissionDenied
    } else if PASSING_FAULTS.iter().any(|word| complaint.contains(*word)) {
        Code::Busy
    } else {
        Code::ServerRefused
    };
    // A stack trace may follow the first line.
    let complaint = complaint.lines().next().unwrap_or_default();
    Error::new(code, format!("the Hive metastore has refused {method}: {complaint:.300}"))
}

impl HiveClient {
    /// The client connects when it is first used.
    pub fn new(config: &HiveConfig) -> Self {
        let mut addresses = config.addresses.clone();
        let own_first = config.first.load(Ordering::Relaxed) % addresses.len().max(1);
        addresses.rotate_left(own_first);
        let turns = Semaphore::new(MOST_CONNECTIONS);
        Self { addresses, own_first, next_first: config.first.clone(), idle: Mutex::default(), turns }
    }

    /// After an error, the call may have taken effect, or may yet do so.
    pub async fn call(&self, method: &'static str, arguments: Struct) -> Result<Reply> {
        self.call_before(None, method, arguments).await
    }

    /// Does as [`Self::call`], but sends nothing once the deadline has passed.
    pub async fn call_before(
        &self,
        deadline: Option<Instant>,
        method: &'static str,
        arguments: Struct,
    ) -> Result<Reply> {
        let request = encode_call(method, &arguments);
        let _turn = self.turns.acquire().await.or_code(Code::Internal)?;
        let mut stream = match self.take_idle() {
            Some(stream) => stream,
            None => self.connect().await?,
        };

        let started = Instant::now();
        if deadline.is_some_and(|deadline| started > deadline) {
            return Err(Error::new(Code::Busy, format!("the Hive metastore was too slow to take {method}")));
        }
        let exchanged = timeout(CALL_TIMEOUT, self.exchange(&mut stream, &request)).await;
        let message = exchanged.map_err(|_| self.no_reply(format!("no reply to {method} in {CALL_TIMEOUT:?}")))??;
        tracing::debug!("the Hive metastore answered {method} in {:?}", started.elapsed());

        match message {
            Message::Reply(fields) => {
                lock(&self.idle).push(IdleConnection { stream, since: Instant::now() });
                Ok(Reply { method, fields })
            }
            Message::Failure(failure) if failure.integer(2) == Some(UNKNOWN_METHOD) => {
                let error = Error::new(Code::ServerSetting, format!("the Hive metastore has no call {method}"));
                Err(error.with_fix("use the metastore of Hive 2.3 or later"))
            }
            // The calls about locks declare no exception for a fault of the metastore's database.
            Message::Failure(failure) => {
                let complaint = failure.text(1).unwrap_or_default();
                let error = Error::new(Code::Busy, format!("the Hive metastore has failed {method}: {complaint:.300}"));
                Err(error.with_fix("if this lasts, read the metastore's log. Its database needs the tables for locks"))
            }
        }
    }

    fn take_idle(&self) -> Option<TcpStream> {
        let mut idle = lock(&self.idle);
        idle.retain(IdleConnection::is_usable);
        idle.pop().map(|connection| connection.stream)
    }

    async fn connect(&self) -> Result<TcpStream> {
        let mut last_failure = String::new();
        for address in &self.addresses {
            match timeout(CONNECT_TIMEOUT, TcpStream::connect(address.as_str())).await {
                Ok(Ok(stream)) => {
                    stream.set_nodelay(true).map_err(|cause| self.no_reply(cause))?;
                    return Ok(stream);
                }
                Ok(Err(cause)) => last_failure = cause.to_string(),
                Err(_) => last_failure = format!("no connection in {CONNECT_TIMEOUT:?}"),
            }
        }
        Err(self.no_reply(last_failure))
    }

    async fn exchange(&self, stream: &mut TcpStream, request: &[u8]) -> Result<Message> {
        stream.write_all(request).await.map_err(|cause| self.no_reply(cause))?;

        let mut received: Vec<u8> = Vec::new();
        while received.len() <= MOST_REPLY_BYTES {
            received.reserve(READ_BYTES);
            if stream.read_buf(&mut received).await.map_err(|cause| self.no_reply(cause))? == 0 {
                return Err(self.no_reply("it has closed the connection").with_fix(PROTOCOL_FIX));
            }
            match decode_message(&received) {
                Ok(message) => return Ok(message),
                Err(DecodeError::Incomplete) => {}
                Err(DecodeError::Invalid) => {
                    let message = format!("{} does not answer as a Hive metastore does", self.addresses.join(", "));
                    return Err(Error::new(Code::BadReply, message).with_fix(PROTOCOL_FIX));
                }
            }
        }
        Err(Error::new(Code::TooLarge, format!("a reply of the Hive metastore is over {} MiB", MOST_REPLY_BYTES >> 20)))
    }

    fn no_reply(&self, cause: impl std::fmt::Display) -> Error {
        self.next_first.store(self.own_first + 1, Ordering::Relaxed);
        Error::new(Code::Unreachable, format!("the Hive metastore at {}: {cause}", self.addresses.join(", ")))
    }
}
