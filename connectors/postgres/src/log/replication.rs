//! Receives the log on a thread of its own.
//!
//! **Invariant.** The server is told to release only the position in `confirmed`, which [`crate::source::heartbeat`] sets.
//!
//! The thread keeps answering the server while the sinks are stalled. It also reads lazily: the server sends each change
//! by itself, and a reader that is woken for each one halves the server's speed. Even a sleeping task on an event loop is
//! woken, so this takes a blocking socket.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes};
use pipeline_api::{Error, Result, now_micros};
use tokio::sync::mpsc;

use crate::client::sql;
use crate::client::{Connection, Hangup, split_message};
use crate::config::{PostgresConfig, Server};
use crate::log::pgoutput::MICROS_FROM_1970_TO_2000;
use crate::lsn::Lsn;
use crate::state::State;

const LAZY_PAUSE: Duration = Duration::from_millis(2);
/// In a backlog. By then the receive buffer is full, and the server's messages gather into large packets.
const LONG_PAUSE: Duration = Duration::from_millis(30);
const BACKLOG_BYTES_PER_MILLI: usize = 8 << 10;
const SHORT_READ_BYTES: usize = 16 << 10;
const QUEUED_BYTES: usize = 8 << 20;
/// The tag of a message of our own, which stands for a row that is too large. See [`oversized_row`].
pub const OVERSIZED: u8 = b'!';
/// Where a row's message has its table's oid: after the header, the log's positions, the time and its kind.
const TABLE_OFFSET: usize = 31;
/// Also how soon the thread notices that it has something to tell the server.
const READ_TIMEOUT: Duration = Duration::from_millis(100);
const STATUS_INTERVAL: Duration = Duration::from_millis(500);
/// After this much silence the server is asked to answer.
const PING_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Shared {
    queued_bytes: AtomicUsize,
    closing: AtomicBool,
}

pub struct Replication {
    /// Each chunk is a whole number of the server's messages.
    chunks: mpsc::UnboundedReceiver<Result<Bytes>>,
    /// Those that have been looked at and not yet taken.
    peeked: VecDeque<Result<Bytes>>,
    shared: Arc<Shared>,
    _hangup: Hangup,
}

impl Replication {
    /// Streams the transactions that commit at `from` or later.
    pub async fn start(config: &PostgresConfig, state: &State, from: Lsn, confirmed: Arc<AtomicU64>) -> Result<Self> {
        let names = state
            .details
            .inherited_spans
            .first()
            .map_or(std::slice::from_ref(&config.publication), |leg| &leg.publications);
        let publications = sql::list(names.iter().map(|name| sql::identifier(name))).replace('\'', "''");
        let command = format!(
            "START_REPLICATION SLOT \"{}\" LOGICAL {from} (proto_version '1', publication_names '{publications}', messages 'true')",
            config.slot
        );
        let server = config.server.clone();
        let receiver = crate::snapshot::blocking(move || {
            let mut connection = Connection::open(&server, true)?;
            let timeout = connection.value("SELECT setting FROM pg_settings WHERE name = 'wal_sender_timeout'")?;
            connection.query(&command, |_| Ok(()))?;
            connection.set_read_timeout(Some(READ_TIMEOUT))?;
            // A server that is skipping a large transaction answers only after half of its own timeout.
            let longest_silence = Duration::from_millis(timeout.parse().unwrap_or(0)).max(PING_AFTER) * 2;
            Ok(Receiver {
                server,
                connection,
                shared: Arc::default(),
                confirmed,
                unwanted_bytes: 0,
                received: 0,
                told: (0, Instant::now()),
                longest_silence,
            })
        })
        .await?;
        let shared = receiver.shared.clone();
        let hangup = receiver.connection.hangup()?;
        let (sender, chunks) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            if let Err(error) = receiver.run(&sender) {
                let _ = sender.send(Err(error));
            }
        });
        Ok(Self { chunks, peeked: VecDeque::new(), shared, _hangup: hangup })
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Bytes> {
        match self.peeked.pop_front() {
            Some(chunk) => chunk,
            None => self.receive().await,
        }
    }

    /// The chunk that [`Replication::next`] will give after `index` others, all of which have been peeked at. `None` if
    /// an error comes in its place. Safe to cancel.
    pub async fn peek(&mut self, index: usize) -> Option<Bytes> {
        if index == self.peeked.len() {
            let chunk = self.receive().await;
            self.peeked.push_back(chunk);
        }
        self.peeked.get(index)?.clone().ok()
    }

    async fn receive(&mut self) -> Result<Bytes> {
        let chunk =
            self.chunks.recv().await.unwrap_or_else(|| Err(Error::transient("the replication stream ended")))?;
        self.shared.queued_bytes.fetch_sub(chunk.len(), Ordering::Release);
        Ok(chunk)
    }

    pub fn is_drained(&self) -> bool {
        self.peeked.is_empty() && self.chunks.is_empty()
    }

    /// Sends the last confirmation, and waits briefly for the server to let go of the slot.
    pub async fn close(&mut self) {
        self.shared.closing.store(true, Ordering::Release);
        let drained = async { while self.next().await.is_ok() {} };
        let _ = tokio::time::timeout(Duration::from_secs(2), drained).await;
    }
}

/// The table's oid and the row's size, from the body of an [`OVERSIZED`] message.
pub fn oversized_row(body: &[u8]) -> Option<(u32, usize)> {
    let (table, length) = body.split_first_chunk()?;
    Some((u32::from_be_bytes(*table), u32::from_be_bytes(*length.first_chunk()?) as usize))
}

struct Receiver {
    confirmed: Arc<AtomicU64>,
    /// What is yet to come of a row that is too large to be kept.
    unwanted_bytes: usize,
    server: Server,
    connection: Connection,
    shared: Arc<Shared>,
    received: u64,
    /// The position that the server was last told, and when.
    told: (u64, Instant),
    longest_silence: Duration,
}

impl Receiver {
    fn run(mut self, sender: &mpsc::UnboundedSender<Result<Bytes>>) -> Result<()> {
        let mut heard = Instant::now();
        let mut pause = LAZY_PAUSE;
        let mut gathered = 0;
        while !self.shared.closing.load(Ordering::Acquire) {
            if sender.is_closed() {
                return Ok(());
            }
            if self.shared.queued_bytes.load(Ordering::Acquire) >= QUEUED_BYTES {
                self.report_if_due(false)?;
                std::thread::sleep(LAZY_PAUSE);
                heard = Instant::now();
                continue;
            }
            let has_error = self.unwanted_bytes == 0 && split_message(self.connection.unread()).is_some();
            let bytes = if has_error { 0 } else { self.connection.fill()? };
            for chunk in [self.skip_oversized_row(), self.complete_messages()?].into_iter().flatten() {
                self.shared.queued_bytes.fetch_add(chunk.len(), Ordering::Release);
                let _ = sender.send(Ok(chunk));
            }
            if bytes > 0 {
                heard = Instant::now();
            } else if heard.elapsed() > self.longest_silence {
                return Err(Error::transient(format!(
                    "{} has been silent for {:?}",
                    self.server, self.longest_silence
                )));
            }
            self.report_if_due(heard.elapsed() > PING_AFTER)?;
            gathered += bytes;
            if (1..SHORT_READ_BYTES).contains(&bytes) {
                let is_backlog = std::mem::take(&mut gathered) >= BACKLOG_BYTES_PER_MILLI * pause.as_millis() as usize;
                pause = if is_backlog { LONG_PAUSE } else { LAZY_PAUSE };
                std::thread::sleep(pause);
            }
        }
        self.report(self.confirmed.load(Ordering::Acquire), false)?;
        self.connection.send(|out| {
            postgres_protocol::message::frontend::terminate(out);
            Ok(())
        })?;
        // This ends with an error when the server hangs up.
        loop {
            self.connection.consume(self.connection.unread().len());
            self.connection.fill()?;
        }
    }

    /// Drops a row that is too large as it arrives, and returns the message that stands for it.
    fn skip_oversized_row(&mut self) -> Option<Bytes> {
        let mut stand_in = None;
        if self.unwanted_bytes == 0 {
            let length = self.connection.excessive_length()?;
            let table = self.connection.unread().get(TABLE_OFFSET..TABLE_OFFSET + 4)?;
            stand_in = Some([&[OVERSIZED, 0, 0, 0, 12], table, &(length as u32).to_be_bytes()].concat().into());
            self.unwanted_bytes = length;
        }
        let arrived = self.unwanted_bytes.min(self.connection.unread().len());
        self.connection.consume(arrived);
        self.unwanted_bytes -= arrived;
        stand_in
    }

    /// Takes the messages that have arrived whole, and answers those that ask for it.
    fn complete_messages(&mut self) -> Result<Option<Bytes>> {
        let unread = self.connection.unread();
        let mut rest = unread;
        let mut wants_answer = false;
        while let Some((tag, body, after)) = split_message(rest) {
            match (tag, body) {
                (b'd', [b'k', keepalive @ .., reply]) => {
                    self.received =
                        self.received.max(keepalive.first_chunk().map_or(0, |end| u64::from_be_bytes(*end)));
                    wants_answer |= *reply == 1;
                }
                // What came before an error counts. It may end a leg, past which the server has run into it.
                (b'E', _) if rest.len() < unread.len() => break,
                (b'E', _) => return Err(Connection::error_in(&self.server, rest).1),
                (b'c' | b'C', _) => return Err(Error::transient(format!("{} is shutting down", self.server))),
                _ => {}
            }
            rest = after;
        }
        let complete = unread.len() - rest.len();
        let chunk = Bytes::copy_from_slice(self.connection.consume(complete));
        if wants_answer {
            // A server that is shutting down waits until all that it sent is confirmed, or, if the answer confirms
            // nothing at all, until it is received. We must not hold it up.
            self.report(0, false)?;
        }
        Ok((complete > 0).then_some(chunk))
    }

    fn report_if_due(&mut self, ask_for_answer: bool) -> Result<()> {
        let confirmed = self.confirmed.load(Ordering::Acquire);
        if confirmed != self.told.0 || self.told.1.elapsed() >= STATUS_INTERVAL {
            self.report(confirmed, ask_for_answer)?;
            self.told = (confirmed, Instant::now());
        }
        Ok(())
    }

    fn report(&mut self, confirmed: u64, ask_for_answer: bool) -> Result<()> {
        let received = self.received.max(confirmed);
        self.connection.send(|out| {
            out.put_slice(b"d\0\0\0\x26r");
            for position in [received, confirmed, confirmed] {
                out.put_u64(position);
            }
            out.put_i64(now_micros() - MICROS_FROM_1970_TO_2000);
            out.put_u8(ask_for_answer.into());
            Ok(())
        })
    }
}
