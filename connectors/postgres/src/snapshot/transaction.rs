//! Runs one query in a read transaction, and decodes its rows on a thread of its own.
//!
//! **Invariant.** A connection goes back to the pool only after its transaction has committed, and only if the lock guard
//! has not chosen to terminate it. In every other case it is closed, which releases the table's lock.

use std::sync::{Arc, Mutex};

use arrow_array::RecordBatch;
use pipeline_api::{Change, Code, Error, MemoryBudget, Result, RowsBuilder, TableSchema, UnreadableRecord, lock};
use tokio::sync::mpsc;

use super::lock_guard::LockGuard;
use crate::client::{Connection, DisconnectGuard, Encoding, Statement, wire};
use crate::types::{decode, encoding};

/// A batch ends once its rows have taken this many bytes on the wire.
const BATCH_BYTES: usize = 1 << 20;

/// The connections that are open and in no transaction.
pub type Pool = Arc<Mutex<Vec<Connection>>>;

/// A transaction that has one table's lock and an MVCC snapshot. Dropping it closes the connection.
pub struct ReadTransaction {
    pub(super) connection: Connection,
    pub(super) pool: Pool,
    /// The text of `pg_current_snapshot()`.
    pub(super) mvcc_snapshot: String,
    pub(super) lock_guard: LockGuard,
    pub(super) budget: Option<MemoryBudget>,
}

pub enum ReadItem {
    Rows(RecordBatch),
    /// A row that is not UTF-8.
    Unreadable(UnreadableRecord),
}

/// What the decoding thread sends.
enum ReadEvent {
    Item(ReadItem),
    /// The transaction has committed, so its connection is free.
    Committed(Box<Connection>),
}

impl ReadTransaction {
    /// Runs a query whose rows have this schema, and then commits.
    pub fn select(self, query: Statement, schema: Arc<TableSchema>) -> Result<RowStream> {
        let Self { mut connection, pool, lock_guard, budget, .. } = self;
        let disconnect = connection.disconnect_guard()?;
        let (sender, events) = mpsc::channel(1);

        tokio::task::spawn_blocking(move || {
            let decoder = RowDecoder::new(&schema, connection.encoding, &sender);
            let outcome = read_rows(&mut connection, query, decoder, budget);
            let _ = sender.blocking_send(outcome.map(|()| ReadEvent::Committed(Box::new(connection))));
        });
        Ok(RowStream { events, lock_guard: Some(lock_guard), disconnect: Some(disconnect), pool, is_cut_short: false })
    }
}

fn read_rows(
    connection: &mut Connection,
    query: Statement,
    mut decoder: RowDecoder,
    budget: Option<MemoryBudget>,
) -> Result<()> {
    if let Err(failure) = connection.query(query.followed_by("; COMMIT"), |body| decoder.push(body)) {
        return Err(match (connection.oversized_length(), budget) {
            (Some(length), Some(budget)) => budget.refuse_row(&decoder.schema.id, length),
            _ => failure.error,
        });
    }
    if decoder.bytes > 0 {
        decoder.send_batch()?;
    }
    Ok(())
}

/// Gathers rows into batches, and sends those.
struct RowDecoder<'a> {
    schema: &'a TableSchema,
    encoding: Encoding,
    sender: &'a mpsc::Sender<Result<ReadEvent>>,
    rows: RowsBuilder,
    /// The bytes that `rows` took on the wire.
    bytes: usize,
}

impl<'a> RowDecoder<'a> {
    fn new(schema: &'a Arc<TableSchema>, encoding: Encoding, sender: &'a mpsc::Sender<Result<ReadEvent>>) -> Self {
        Self { schema, encoding, sender, rows: RowsBuilder::new(schema), bytes: 0 }
    }

    /// Takes the body of one row's message.
    fn push(&mut self, body: &[u8]) -> Result<()> {
        let mut values = Vec::with_capacity(self.schema.columns.len());
        for value in wire::row_values(body) {
            values.push(value?);
        }
        if self.encoding == Encoding::SqlAscii
            && let Some(column) = encoding::first_invalid(&values)
        {
            let record = encoding::unreadable(self.schema, &values, column, Change::default());
            return self.send(ReadItem::Unreadable(record));
        }

        decode::push_row(&mut self.rows, self.schema, &values)?;
        self.bytes += body.len();
        if self.bytes >= BATCH_BYTES {
            self.send_batch()?;
        }
        Ok(())
    }

    fn send_batch(&mut self) -> Result<()> {
        let rows = self.rows.finish()?;
        tracing::trace!("read {} rows of {}, {} bytes", rows.num_rows(), self.schema.id, self.bytes);
        self.bytes = 0;
        self.send(ReadItem::Rows(rows))
    }

    fn send(&self, item: ReadItem) -> Result<()> {
        self.sender
            .blocking_send(Ok(ReadEvent::Item(item)))
            .map_err(|_| Error::new(Code::Unreachable, "the read was given up"))
    }
}

/// The rows of a query. Dropping it before its end closes the connection.
pub struct RowStream {
    events: mpsc::Receiver<Result<ReadEvent>>,
    /// This is `None` once the stream has ended.
    lock_guard: Option<LockGuard>,
    disconnect: Option<DisconnectGuard>,
    pool: Pool,
    is_cut_short: bool,
}

impl RowStream {
    /// Returns `None` after the last row, and also if the stream [is cut short](Self::is_cut_short).
    pub async fn next(&mut self) -> Result<Option<ReadItem>> {
        let outcome = match self.events.recv().await {
            Some(Ok(ReadEvent::Item(item))) => return Ok(Some(item)),
            Some(Ok(ReadEvent::Committed(connection))) => Ok(connection),
            Some(Err(error)) => Err(error),
            None if self.lock_guard.is_none() => return Ok(None),
            None => Err(Error::new(Code::Internal, "a read ended before its last row")),
        };

        let is_terminated = self.lock_guard.take().is_some_and(LockGuard::finish);
        if is_terminated {
            // The guard may have acted just after the last row, and then the rows are complete.
            self.is_cut_short = outcome.is_err();
            return Ok(None);
        }

        let connection = outcome?;
        if let Some(disconnect) = self.disconnect.take() {
            disconnect.disarm();
        }
        lock(&self.pool).push(*connection);
        Ok(None)
    }

    /// Whether the stream has ended before its last row, because another session needed its lock.
    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }
}
