//! Asks the server for its binlog, and hands out the events that arrive.

use std::time::Duration;

use mysql_async::binlog::events::Event;
use mysql_async::{BinlogStreamRequest, Sid};
use pipeline_api::{Code, Error, Result};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::event_type::FORMAT_DESCRIPTION;
use super::receiver::{Chunk, Receiver};
use crate::client::Session;
use crate::config::MysqlConfig;
use crate::position::{FIRST_OFFSET, GtidSet, Position};

/// An idle server sends a heartbeat this often.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
const MAX_QUEUED_CHUNKS: usize = 16;

/// The binlog from some position on. Dropping this closes its connection.
pub struct Binlog {
    chunks: mpsc::Receiver<Result<Chunk>>,
    _receiver: AbortOnDropHandle<()>,
}

impl Binlog {
    /// Starts the stream on a session of its own, which must reach `server`.
    pub async fn start(config: &MysqlConfig, server: &str, from: &Position) -> Result<Self> {
        let mut session = Session::connect_to(&config.login, server).await?;
        let period = HEARTBEAT_INTERVAL.as_nanos();
        session
            .execute(format!("SET @master_heartbeat_period = {period}, @source_heartbeat_period = {period}"))
            .await?;
        session.execute("SET @mariadb_slave_capability = 4, @source_binlog_checksum = 'ALL'").await?;

        let request = BinlogStreamRequest::new(config.server_id);
        let request = match &from.gtids {
            Some(gtids) if session.is_mariadb() => {
                session.execute(format!("SET @slave_connect_state = '{gtids}'")).await?;
                request
            }
            Some(gtids) => request.with_gtid().with_gtid_set(to_sids(gtids)?),
            None => {
                // A request has only 32 bits for the offset. Past those, the source skips what it has had of the file.
                let offset = if from.offset > u32::MAX.into() { FIRST_OFFSET } else { from.offset };
                request.with_filename(from.file.as_bytes()).with_pos(offset)
            }
        };
        tracing::debug!("asking for the binlog after {from}, as server id {}", config.server_id);
        let product = session.product;
        let stream = session.into_binlog_stream(request).await?;

        let (sender, chunks) = mpsc::channel(MAX_QUEUED_CHUNKS);
        let receiver = Receiver::new(stream, config.login.clone(), product, from.clone());
        Ok(Self { chunks, _receiver: AbortOnDropHandle::new(tokio::spawn(receiver.run(sender))) })
    }

    /// Waits for one or more events. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Vec<Event>> {
        match self.chunks.recv().await {
            Some(chunk) => Ok(chunk?.events),
            // The task has ended without an error, so the driver has panicked in it.
            None => Err(Error::new(Code::BadReply, "the binlog holds an event that cannot be read")),
        }
    }

    /// Whether everything that has arrived has been handed out.
    pub fn is_drained(&self) -> bool {
        self.chunks.is_empty()
    }
}

/// When the server began one of its files, in seconds since 1970.
pub async fn creation_time(config: &MysqlConfig, server: &str, file: &str) -> Result<u32> {
    let start = Position { file: file.to_owned(), offset: FIRST_OFFSET, ..Position::default() };
    let mut binlog = Binlog::start(config, server, &start).await?;
    loop {
        let events = binlog.next().await?;
        if let Some(description) = events.iter().find(|event| event.header().event_type_raw() == FORMAT_DESCRIPTION) {
            return Ok(description.header().timestamp());
        }
    }
}

/// The set in the form that the driver sends.
fn to_sids(gtids: &GtidSet) -> Result<Vec<Sid<'static>>> {
    let sids: Result<Vec<Sid>, _> = gtids.parts().iter().map(|part| part.parse()).collect();
    sids.map_err(|cause| Error::new(Code::BadReply, format!("GTID set {gtids}: {cause}")))
}
