//! The thread that receives the log and answers the server.
//!
//! **Invariant.** The server is told to release the log only up to the position in `confirmed`, which the heartbeat sets.
//!
//! The thread keeps answering the server while the sinks are stalled. It also pauses between reads. The server sends each
//! change by itself, and a reader that is woken for each one halves the server's speed. An event loop is woken even while
//! its task sleeps, which is why this is a thread with a blocking socket.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes};
use pipeline_api::{Code, Error, Result, now_micros};
use tokio::sync::mpsc::UnboundedSender;

use super::oversized::OversizedRow;
use super::pgoutput::{KEEPALIVE, MICROS_FROM_1970_TO_2000};
use crate::client::{Connection, DisconnectGuard, Mode, Server, wire};
use crate::lsn::Lsn;

/// A read of fewer bytes has emptied the socket, so a pause follows.
const SHORT_READ_BYTES: usize = 16 << 10;
const SHORT_PAUSE: Duration = Duration::from_millis(2);
/// The pause in a backlog. By its end the receive buffer is full, and the server's messages gather into large packets.
const LONG_PAUSE: Duration = Duration::from_millis(30);
/// A server that sends at this rate has a backlog.
const BACKLOG_BYTES_PER_MILLI: usize = 8 << 10;

/// The thread stops reading while the source has this much left to take.
const MAX_QUEUED_BYTES: usize = 8 << 20;
/// This is also how soon the thread notices that it has something to tell the server.
const READ_TIMEOUT: Duration = Duration::from_millis(100);
const STATUS_INTERVAL: Duration = Duration::from_millis(500);
/// After this much silence, the server is asked to reply.
const PING_AFTER: Duration = Duration::from_secs(10);

/// The start of a standby status update: the CopyData tag, the length and the kind of message.
const STATUS_UPDATE_HEADER: &[u8] = b"d\0\0\0\x26r";
/// A status update with this position confirms nothing.
const NO_POSITION: u64 = 0;

/// What the thread shares with the source.
#[derive(Default)]
pub struct Shared {
    /// The bytes of the chunks that have been sent and not yet received.
    pub queued_bytes: AtomicUsize,
    pub is_closing: AtomicBool,
}

/// Whether a status update asks the server to reply.
#[derive(Clone, Copy, PartialEq)]
enum Reply {
    Requested,
    NotRequested,
}

pub struct Receiver {
    server: Server,
    connection: Connection,
    shared: Arc<Shared>,
    confirmed: Arc<AtomicU64>,
    /// The bytes that are yet to come of a row that is too large to keep.
    bytes_to_skip: usize,
    /// The position of the server's latest keepalive.
    received: u64,
    /// The position that the last regular status update confirmed, and when it was sent.
    reported: u64,
    reported_at: Instant,
    /// The connection counts as lost after a silence of this length.
    max_silence: Duration,
}

impl Receiver {
    /// Connects, and sends the command that starts the stream.
    pub fn connect(server: Server, command: String, shared: Arc<Shared>, confirmed: Arc<AtomicU64>) -> Result<Self> {
        let mut connection = Connection::open(&server, Mode::Replication)?;
        let sender_timeout = connection.value("SELECT setting FROM pg_settings WHERE name = 'wal_sender_timeout'")?;
        connection.query(command, |_| Ok(()))?;
        connection.set_read_timeout(Some(READ_TIMEOUT))?;

        // A server that is skipping a large transaction replies only after half of its own timeout.
        let sender_timeout = Duration::from_millis(sender_timeout.parse().unwrap_or(0));
        Ok(Self {
            server,
            connection,
            shared,
            confirmed,
            bytes_to_skip: 0,
            received: 0,
            reported: NO_POSITION,
            reported_at: Instant::now(),
            max_silence: sender_timeout.max(PING_AFTER) * 2,
        })
    }

    pub fn disconnect_guard(&self) -> Result<DisconnectGuard> {
        self.connection.disconnect_guard()
    }

    /// Sends chunks until the stream fails, is closed or is dropped.
    pub fn run(mut self, sender: &UnboundedSender<Result<Bytes>>) -> Result<()> {
        let mut heard_at = Instant::now();
        let mut pacer = Pacer::new();
        while !self.shared.is_closing.load(Ordering::Acquire) {
            if sender.is_closed() {
                return Ok(());
            }
            if self.shared.queued_bytes.load(Ordering::Acquire) >= MAX_QUEUED_BYTES {
                self.report_if_due(Reply::NotRequested)?;
                std::thread::sleep(SHORT_PAUSE);
                heard_at = Instant::now();
                continue;
            }

            let bytes = self.read_and_forward(sender)?;
            if bytes > 0 {
                heard_at = Instant::now();
            } else if heard_at.elapsed() > self.max_silence {
                let message = format!("{} has been silent for {:?}", self.server, self.max_silence);
                return Err(Error::new(Code::Unreachable, message));
            }

            let reply = if heard_at.elapsed() > PING_AFTER { Reply::Requested } else { Reply::NotRequested };
            self.report_if_due(reply)?;
            pacer.after_read(bytes);
        }
        self.close()
    }

    /// Reads once, sends on the messages that are complete, and returns how many bytes came.
    fn read_and_forward(&mut self, sender: &UnboundedSender<Result<Bytes>>) -> Result<usize> {
        // Only an error message is ever left whole in the buffer. Another read could hide it behind a lost connection.
        let has_error = self.bytes_to_skip == 0 && wire::split_frame(self.connection.unread()).is_some();
        let bytes = if has_error { 0 } else { self.connection.fill()? };

        let stand_in = self.skip_oversized_row();
        let messages = self.take_complete_messages()?;
        for chunk in stand_in.into_iter().chain(messages) {
            self.shared.queued_bytes.fetch_add(chunk.len(), Ordering::Release);
            let _ = sender.send(Ok(chunk));
        }
        Ok(bytes)
    }

    /// Sends the last confirmation, and reads until the server disconnects. That always ends in an error.
    fn close(&mut self) -> Result<()> {
        self.report(self.confirmed.load(Ordering::Acquire), Reply::NotRequested)?;
        self.connection.terminate()?;
        loop {
            self.connection.consume(self.connection.unread().len());
            self.connection.fill()?;
        }
    }

    /// Drops a row that is too large as it arrives. At the row's start, it returns the message that stands in for it.
    fn skip_oversized_row(&mut self) -> Option<Bytes> {
        let mut stand_in = None;
        if self.bytes_to_skip == 0 {
            let length = self.connection.oversized_length()?;
            let row = OversizedRow::of_message(self.connection.unread(), length)?;
            stand_in = Some(row.to_frame());
            self.bytes_to_skip = length;
        }

        let arrived = self.bytes_to_skip.min(self.connection.unread().len());
        self.connection.consume(arrived);
        self.bytes_to_skip -= arrived;
        stand_in
    }

    /// Takes the messages that have arrived whole, and replies to a keepalive that asks for it.
    fn take_complete_messages(&mut self) -> Result<Option<Bytes>> {
        let unread = self.connection.unread();
        let mut rest = unread;
        let mut server_wants_reply = false;
        while let Some(frame) = wire::split_frame(rest) {
            match (frame.tag, frame.body) {
                (wire::COPY_DATA, [KEEPALIVE, keepalive @ .., wants_reply]) => {
                    let position = keepalive.first_chunk().map_or(0, |position| u64::from_be_bytes(*position));
                    self.received = self.received.max(position);
                    server_wants_reply |= *wants_reply == 1;
                }
                // The messages before an error are delivered first. They may end an inherited span, and then the error
                // lies in a part of the log that we will ask for with other publications.
                (wire::ERROR_RESPONSE, _) if rest.len() < unread.len() => break,
                (wire::ERROR_RESPONSE, _) => return Err(self.connection.parse_error(rest).into()),
                (wire::COPY_DONE | wire::COMMAND_COMPLETE, _) => {
                    return Err(Error::new(Code::Unreachable, format!("{} is shutting down", self.server)));
                }
                _ => {}
            }
            rest = frame.rest;
        }

        let complete_bytes = unread.len() - rest.len();
        let chunk = Bytes::copy_from_slice(self.connection.consume(complete_bytes));
        if server_wants_reply {
            // A server that is shutting down waits until all that it has sent is confirmed. But if the reply confirms
            // nothing at all, it waits only until that has been received. We must not delay it.
            self.report(NO_POSITION, Reply::NotRequested)?;
        }
        Ok((complete_bytes > 0).then_some(chunk))
    }

    /// Sends a status update if there is a new position to confirm, or if the last update was a while ago.
    fn report_if_due(&mut self, reply: Reply) -> Result<()> {
        let confirmed = self.confirmed.load(Ordering::Acquire);
        let is_new = confirmed != self.reported;
        if is_new {
            tracing::debug!("confirming the log up to {}", Lsn(confirmed));
        }
        if is_new || self.reported_at.elapsed() >= STATUS_INTERVAL {
            self.report(confirmed, reply)?;
            self.reported = confirmed;
            self.reported_at = Instant::now();
        }
        Ok(())
    }

    /// Sends a standby status update.
    fn report(&mut self, confirmed: u64, reply: Reply) -> Result<()> {
        let written = self.received.max(confirmed);
        let flushed = confirmed;
        let applied = confirmed;
        self.connection.send(|out| {
            out.put_slice(STATUS_UPDATE_HEADER);
            out.put_u64(written);
            out.put_u64(flushed);
            out.put_u64(applied);
            out.put_i64(now_micros() - MICROS_FROM_1970_TO_2000);
            out.put_u8(u8::from(reply == Reply::Requested));
            Ok(())
        })
    }
}

/// Pauses after a read that has emptied the socket, and for longer while the server has a backlog.
struct Pacer {
    last_pause: Duration,
    bytes_since_pause: usize,
}

impl Pacer {
    fn new() -> Self {
        Self { last_pause: SHORT_PAUSE, bytes_since_pause: 0 }
    }

    fn after_read(&mut self, bytes: usize) {
        self.bytes_since_pause += bytes;
        if !(1..SHORT_READ_BYTES).contains(&bytes) {
            return;
        }
        let is_backlog = self.bytes_since_pause >= BACKLOG_BYTES_PER_MILLI * self.last_pause.as_millis() as usize;
        self.last_pause = if is_backlog { LONG_PAUSE } else { SHORT_PAUSE };
        self.bytes_since_pause = 0;
        std::thread::sleep(self.last_pause);
    }
}
