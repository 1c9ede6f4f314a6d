//! The task that receives the binlog, checks each event's checksum, and queues the events in chunks.
//!
//! **Invariant.** Events are queued in the server's order, and none is left out. An error is the last thing queued.
//!
//! **Crashes.** Nothing here is stored. The next run asks for the binlog from its checkpoint on.

use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use mysql_async::binlog::events::Event;
use mysql_async::{BinlogStream, ServerError};
use pipeline_api::{Code, Error, Login, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::continuity::log_lost;
use super::event_type::{DELETE_ROWS_V1, FORMAT_DESCRIPTION, QUERY, TABLE_MAP, UPDATE_ROWS_V1, WRITE_ROWS_V1};
use crate::client::Product;
use crate::client::errors::{self, BINLOG_READ_FAILED};
use crate::position::Position;

/// A server that sends not even a heartbeat for this long is taken to be gone.
const MAX_SILENCE: Duration = Duration::from_secs(20);
/// A reader that is woken for each event slows the server down, so one that has run dry pauses this long.
const IDLE_PAUSE: Duration = Duration::from_millis(1);

const CHUNK_BYTES: usize = 256 << 10;
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// An event's own bookkeeping takes more memory than a small event's data.
const EVENT_OVERHEAD_BYTES: usize = 256;

pub struct Chunk {
    pub events: Vec<Event>,
    /// The chunk's bytes count against the queue's limit until this is dropped.
    _permit: OwnedSemaphorePermit,
}

pub struct Receiver {
    stream: BinlogStream,
    login: Login,
    product: Product,
    /// The position that the stream was asked for.
    from: Position,
    /// The server makes up the events before the first format description, and their checksums are not split off.
    has_format: bool,
}

impl Receiver {
    pub fn new(stream: BinlogStream, login: Login, product: Product, from: Position) -> Self {
        Self { stream, login, product, from, has_format: false }
    }

    /// Runs until the stream fails, or nobody takes from the queue any more.
    pub async fn run(mut self, queue: mpsc::Sender<Result<Chunk>>) {
        let free_bytes = Arc::new(Semaphore::new(MAX_QUEUED_BYTES));
        loop {
            let events = match self.next_events().await {
                Ok(events) => events,
                Err(error) => {
                    let _ = queue.send(Err(error)).await;
                    return;
                }
            };
            let bytes: usize = events.iter().map(|event| event.data().len()).sum();
            tracing::trace!("received {} binlog events with {bytes} bytes", events.len());

            let permits = bytes.min(MAX_QUEUED_BYTES) as u32;
            let Ok(permit) = free_bytes.clone().acquire_many_owned(permits).await else { return };
            if queue.send(Ok(Chunk { events, _permit: permit })).await.is_err() {
                return;
            }
        }
    }

    /// Waits for one event, and then takes those that have arrived with it, up to the size of a chunk.
    async fn next_events(&mut self) -> Result<Vec<Event>> {
        let mut event = match self.try_next()? {
            Some(event) => event,
            None => self.wait_for_next().await?,
        };

        let mut events = Vec::new();
        let mut bytes = 0;
        loop {
            bytes += event.data().len() + EVENT_OVERHEAD_BYTES;
            events.push(event);
            if bytes >= CHUNK_BYTES {
                return Ok(events);
            }
            let Some(next) = self.try_next()? else { return Ok(events) };
            event = next;
        }
    }

    /// The next event, if it has arrived.
    fn try_next(&mut self) -> Result<Option<Event>> {
        // Without `unconstrained`, the stream would seem empty whenever the task had used up its turn.
        match tokio::task::unconstrained(self.stream.next()).now_or_never() {
            Some(item) => self.check(item).map(Some),
            None => Ok(None),
        }
    }

    async fn wait_for_next(&mut self) -> Result<Event> {
        tokio::time::sleep(IDLE_PAUSE).await;
        match tokio::time::timeout(MAX_SILENCE, self.stream.next()).await {
            Ok(item) => self.check(item),
            Err(_) => Err(Error::new(Code::Unreachable, format!("{} has been silent for {MAX_SILENCE:?}", self.login))),
        }
    }

    /// Turns an item of the driver's stream into an intact event, or an error.
    fn check(&mut self, item: Option<mysql_async::Result<Event>>) -> Result<Event> {
        let event = match item {
            Some(Ok(event)) => event,
            Some(Err(mysql_async::Error::Server(reported))) if is_log_lost(&reported) => {
                return Err(log_lost(&self.from, &reported.message).into());
            }
            Some(Err(error)) => return Err(errors::to_error(&self.login, error)),
            None => {
                return Err(Error::new(Code::Unreachable, format!("{} ended the binlog stream", self.login)));
            }
        };

        if event.header().event_type_raw() == FORMAT_DESCRIPTION {
            self.has_format = true;
        } else if self.has_format && has_wrong_checksum(&event, self.product) {
            let message = format!("the binlog event that ends at offset {} is damaged", event.header().log_pos());
            return Err(Error::new(Code::BadReply, message));
        }
        Ok(event)
    }
}

/// The server gives the same number when another reader has taken our server id. Only its message tells the two apart.
fn is_log_lost(reported: &ServerError) -> bool {
    reported.code == BINLOG_READ_FAILED && !reported.message.contains("same server_")
}

/// An event with no offset is not one of the file's own, and is not checked. The exception is MariaDB, which from
/// version 11.4 on gives no offset to the events inside a transaction.
fn has_wrong_checksum(event: &Event, product: Product) -> bool {
    let Some(stored) = event.checksum() else { return false };
    let Ok(Some(algorithm)) = event.footer().get_checksum_alg() else { return false };
    let header = event.header();
    let is_change =
        matches!(header.event_type_raw(), QUERY | TABLE_MAP | WRITE_ROWS_V1 | UPDATE_ROWS_V1 | DELETE_ROWS_V1);
    let is_from_file = header.log_pos() != 0 || (product == Product::Mariadb && is_change);
    is_from_file && u32::from_le_bytes(stored) != event.calc_checksum(algorithm)
}
