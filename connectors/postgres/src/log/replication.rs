//! Starts the replication stream, and hands out what arrives on it in chunks of whole messages.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use pipeline_api::{Code, Error, Result};
use tokio::sync::mpsc;

use super::receiver::{Receiver, Shared};
use crate::client::{DisconnectGuard, blocking, sql};
use crate::config::PostgresConfig;
use crate::lsn::Lsn;
use crate::state::Details;

/// How long [`Replication::close`] waits for the server.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// An open replication stream. Dropping it closes the connection.
pub struct Replication {
    chunks: mpsc::UnboundedReceiver<Result<Bytes>>,
    /// The chunks that have been peeked at and not yet taken.
    peeked: VecDeque<Result<Bytes>>,
    shared: Arc<Shared>,
    _disconnect: DisconnectGuard,
}

impl Replication {
    /// Streams the transactions that commit at `from` or later. The stream confirms the position in `confirmed`, or
    /// nothing while that is zero.
    pub async fn start(
        config: &PostgresConfig,
        details: &Details,
        from: Lsn,
        confirmed: Arc<AtomicU64>,
    ) -> Result<Self> {
        let command = start_command(config, details, from);
        let server = config.server.clone();
        let shared = Arc::new(Shared::default());
        let receiver = blocking({
            let shared = shared.clone();
            move || Receiver::connect(server, command, shared, confirmed)
        })
        .await?;

        let disconnect = receiver.disconnect_guard()?;
        let (sender, chunks) = mpsc::unbounded_channel();
        std::thread::spawn(move || {
            if let Err(error) = receiver.run(&sender) {
                let _ = sender.send(Err(error));
            }
        });
        Ok(Self { chunks, peeked: VecDeque::new(), shared, _disconnect: disconnect })
    }

    /// Waits for the next chunk. The call is safe to cancel.
    pub async fn next(&mut self) -> Result<Bytes> {
        match self.peeked.pop_front() {
            Some(chunk) => chunk,
            None => self.receive().await,
        }
    }

    /// Waits for the chunk that [`Replication::next`] will give after `index` others, all of which must have been peeked
    /// at. Returns `None` if an error comes in its place. The call is safe to cancel.
    pub async fn peek(&mut self, index: usize) -> Option<Bytes> {
        if index == self.peeked.len() {
            let chunk = self.receive().await;
            self.peeked.push_back(chunk);
        }
        self.peeked.get(index)?.clone().ok()
    }

    async fn receive(&mut self) -> Result<Bytes> {
        let Some(received) = self.chunks.recv().await else {
            return Err(Error::new(Code::Unreachable, "the replication stream ended"));
        };
        let chunk = received?;
        self.shared.queued_bytes.fetch_sub(chunk.len(), Ordering::Release);
        tracing::trace!("received {} bytes of log", chunk.len());
        Ok(chunk)
    }

    /// Whether everything that has arrived has been taken.
    pub fn is_drained(&self) -> bool {
        self.peeked.is_empty() && self.chunks.is_empty()
    }

    /// Sends the last confirmation, and waits briefly for the server to release the slot.
    pub async fn close(&mut self) {
        tracing::debug!("closing the replication stream");
        self.shared.is_closing.store(true, Ordering::Release);
        let drain = async { while self.next().await.is_ok() {} };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, drain).await;
    }
}

fn start_command(config: &PostgresConfig, details: &Details, from: Lsn) -> String {
    let names = match details.inherited_spans.first() {
        Some(span) => span.publications.clone(),
        None => details.publications(config),
    };
    // The list of identifiers goes inside a string, whose quotes are doubled.
    let publications = sql::list(names.iter().map(|name| sql::identifier(name))).replace('\'', "''");
    format!(
        "START_REPLICATION SLOT \"{}\" LOGICAL {from} (proto_version '1', publication_names '{publications}', messages 'true')",
        config.slot
    )
}
