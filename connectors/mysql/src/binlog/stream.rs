//! Receives the binlog on a task of its own, and checks each event's checksum.

use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use mysql_async::binlog::events::Event;
use mysql_async::{BinlogStream, BinlogStreamRequest, Sid};
use pipeline_api::{Code, Error, Login, Problem, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use crate::client::session::{self as connect, Session};
use crate::config::MysqlConfig;
use crate::position::offset::Position;

const HEARTBEAT: Duration = Duration::from_millis(500);
const LONGEST_SILENCE: Duration = Duration::from_secs(20);
const CHUNK_BYTES: usize = 256 << 10;
/// A reader that is woken for each event slows the server down.
const LAZY_PAUSE: Duration = Duration::from_millis(1);
pub const FORMAT_DESCRIPTION: u8 = 15;
const QUEUED_BYTES: usize = 4 << 20;

/// The queue has room again when the permit is dropped.
type Chunk = (Vec<Event>, OwnedSemaphorePermit);

pub struct Binlog {
    chunks: mpsc::Receiver<Result<Chunk>>,
    _task: AbortOnDropHandle<()>,
}

pub fn gap(position: &Position, cause: &str) -> Problem {
    let place = position
        .gtids
        .as_ref()
        .map_or_else(|| format!("{}:{}", position.file, position.offset), |gtids| format!("GTID set {gtids}"));
    Problem::error(format!("the changes after {place} cannot be read: {cause}")).fix(pipeline_cdc::SKIP_LOG)
}

/// When one of the server's files was begun, in seconds since 1970.
pub async fn creation_time(config: &MysqlConfig, server: &str, file: &str) -> Result<u32> {
    let start = Position { file: file.to_owned(), offset: 4, ..Position::default() };
    let mut binlog = Binlog::start(config, server, &start).await?;
    loop {
        let events = binlog.next().await?;
        if let Some(description) = events.iter().find(|event| event.header().event_type_raw() == FORMAT_DESCRIPTION) {
            return Ok(description.header().timestamp());
        }
    }
}

impl Binlog {
    pub async fn start(config: &MysqlConfig, server: &str, from: &Position) -> Result<Self> {
        let mut session = Session::connect_to(&config.login, server).await?;
        let period = HEARTBEAT.as_nanos();
        session
            .execute(&format!("SET @master_heartbeat_period = {period}, @source_heartbeat_period = {period}"))
            .await?;
        session.execute("SET @mariadb_slave_capability = 4, @source_binlog_checksum = 'ALL'").await?;
        let request = BinlogStreamRequest::new(config.server_id);
        let request = match &from.gtids {
            Some(gtids) if session.is_mariadb => {
                session.execute(&format!("SET @slave_connect_state = '{gtids}'")).await?;
                request
            }
            Some(gtids) => {
                let parts = gtids.parts().map(|part| part.parse::<Sid>()).collect::<Result<Vec<_>, _>>();
                request.with_gtid().with_gtid_set(
                    parts.map_err(|cause| Error::new(Code::BadReply, format!("GTID set {gtids}: {cause}")))?,
                )
            }
            // A request has only 32 bits for the offset. The source skips what it has had.
            None => request.with_filename(from.file.as_bytes()).with_pos(if from.offset > u32::MAX.into() {
                4
            } else {
                from.offset
            }),
        };
        let stream =
            session.conn.get_binlog_stream(request).await.map_err(|error| connect::failed(&config.login, error))?;
        let (sender, chunks) = mpsc::channel(16);
        let mut receiver = Receiver { stream, login: config.login.clone(), from: from.clone(), has_begun: false };
        let task = tokio::spawn(async move {
            let room = Arc::new(Semaphore::new(QUEUED_BYTES));
            loop {
                let events = match receiver.next_chunk().await {
                    Ok(events) => events,
                    Err(error) => return drop(sender.send(Err(error)).await),
                };
                let bytes: usize = events.iter().map(|event| event.data().len()).sum();
                let Ok(permit) = room.clone().acquire_many_owned(bytes.min(QUEUED_BYTES) as u32).await else { return };
                if sender.send(Ok((events, permit))).await.is_err() {
                    return;
                }
            }
        });
        Ok(Self { chunks, _task: AbortOnDropHandle::new(task) })
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Vec<Event>> {
        let unreadable = || Err(Error::new(Code::BadReply, "the binlog holds an event that cannot be read"));
        self.chunks.recv().await.unwrap_or_else(unreadable).map(|(events, _)| events)
    }

    pub fn is_drained(&self) -> bool {
        self.chunks.is_empty()
    }
}

struct Receiver {
    stream: BinlogStream,
    login: Login,
    from: Position,
    /// Events before the first format description are made up, and their checksums are not split off.
    has_begun: bool,
}

impl Receiver {
    async fn next_chunk(&mut self) -> Result<Vec<Event>> {
        let first = match tokio::task::unconstrained(self.stream.next()).now_or_never() {
            Some(first) => first,
            None => {
                tokio::time::sleep(LAZY_PAUSE).await;
                let silent = |_| {
                    Error::new(Code::Unreachable, format!("{} has been silent for {LONGEST_SILENCE:?}", self.login))
                };
                tokio::time::timeout(LONGEST_SILENCE, self.stream.next()).await.map_err(silent)?
            }
        };
        let mut events = Vec::new();
        let mut bytes = 0;
        let mut next = Some(first);
        while let Some(item) = next {
            let event = self.check(item)?;
            // An event's own bookkeeping takes more memory than a small one's data.
            bytes += event.data().len() + 256;
            events.push(event);
            next =
                (bytes < CHUNK_BYTES).then(|| tokio::task::unconstrained(self.stream.next()).now_or_never()).flatten();
        }
        Ok(events)
    }

    fn check(&mut self, item: Option<mysql_async::Result<Event>>) -> Result<Event> {
        let event = match item {
            None => return Err(Error::new(Code::Unreachable, format!("{} ended the binlog stream", self.login))),
            Some(Err(mysql_async::Error::Server(reported)))
                if reported.code == 1236 && !reported.message.contains("same server_") =>
            {
                return Err(gap(&self.from, &reported.message).into());
            }
            Some(event) => event.map_err(|error| connect::failed(&self.login, error))?,
        };
        let is_description = event.header().event_type_raw() == FORMAT_DESCRIPTION;
        if let (true, Some(stored), Ok(Some(algorithm))) =
            (self.has_begun && !is_description, event.checksum(), event.footer().get_checksum_alg())
            && event.header().log_pos() != 0
            && u32::from_le_bytes(stored) != event.calc_checksum(algorithm)
        {
            return Err(Error::new(
                Code::BadReply,
                format!("the binlog event that ends at offset {} is damaged", event.header().log_pos()),
            ));
        }
        self.has_begun |= is_description;
        Ok(event)
    }
}
