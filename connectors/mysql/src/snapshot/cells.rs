//! Reads a whole table as cells, from one view.

use std::sync::Arc;
use std::time::Duration;

use mysql_async::Value;
use pipeline_api::{Code, Error, Result};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::range;
use super::reader::{TableReader, open_view};
use super::select::SelectOutcome;
use crate::catalog::Table;
use crate::client::{Session, Statement, errors};
use crate::types::cell::{self, CellWriter, Row};
use crate::types::decode;

const BATCH_BYTES: usize = 1 << 20;
const QUEUED_BATCHES: usize = 2;
/// A read that has come to nothing says so only after this long, which paces the next attempt.
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Where a view lies in the binlog. It may or may not see a transaction that starts between the two ordinals.
#[derive(Debug, Clone, Copy)]
pub struct View {
    pub sees_through: u64,
    pub end: u64,
}

impl View {
    pub fn leaves_in_doubt(&self, position: u64) -> bool {
        self.sees_through < position && position <= self.end
    }
}

pub enum Piece {
    Start(View),
    Rows(Vec<Row>),
    End,
    /// The table has been altered, or the read has given way to another session. Its rows do not count.
    Abandoned,
}

/// A read under way. Dropping this ends it.
pub struct CellRead {
    pieces: mpsc::Receiver<Result<Piece>>,
    _task: AbortOnDropHandle<()>,
}

impl CellRead {
    /// The table's attributes must have the types that its table map gives.
    pub fn start(reads: Arc<TableReader>, table: Table) -> Self {
        let (sender, pieces) = mpsc::channel(QUEUED_BATCHES);
        let task = tokio::spawn(async move {
            let last = read(&reads, &table, &sender).await;
            let _ = sender.send(last).await;
        });
        Self { pieces, _task: AbortOnDropHandle::new(task) }
    }

    /// The next piece, if it has arrived.
    pub fn try_next(&mut self) -> Result<Option<Piece>> {
        self.pieces.try_recv().ok().transpose()
    }
}

/// Returns the last piece.
async fn read(reads: &TableReader, table: &Table, sender: &mpsc::Sender<Result<Piece>>) -> Result<Piece> {
    let mut session = reads.pool.session().await?;
    let applied = reads.log.position();
    let sees_through = reads.await_commits(&mut session).await?.unwrap_or(applied);
    let end = open_view(&mut session).await?;
    let sees_through = if session.is_mariadb() { end } else { sees_through };
    let _ = sender.send(Ok(Piece::Start(View { sees_through, end }))).await;

    let connection = session.connection_id();
    let select = async {
        match send_rows(&mut session, table, sender).await {
            Ok(outcome) => outcome,
            Err(error) if errors::is_table_altered_or_locked(&error) => Ok(SelectOutcome::Abandoned),
            Err(error) => Err(session.error(error)),
        }
    };
    if reads.guarded(&table.schema.id, connection, select).await? != SelectOutcome::Complete {
        tokio::time::sleep(RETRY_PAUSE).await;
        return Ok(Piece::Abandoned);
    }
    session.execute(Statement::frequent("COMMIT")).await?;
    reads.pool.release(session);
    Ok(Piece::End)
}

async fn send_rows(
    session: &mut Session,
    table: &Table,
    sender: &mpsc::Sender<Result<Piece>>,
) -> mysql_async::Result<Result<SelectOutcome>> {
    let mut writers: Vec<CellWriter> =
        table.attributes.iter().map(|attribute| CellWriter::new(&attribute.decoded)).collect();
    let prepared = session.prepare(range::select_columns(table).into()).await?;
    let mut answer = session.run_prepared(&prepared).await?;

    let mut rows = Vec::new();
    let mut bytes = 0;
    while let Some(values) = answer.next().await? {
        // This `unwrap` is the driver's name for taking a row's values.
        let row = match to_row(&values.unwrap(), &mut writers) {
            Ok(row) => row,
            Err(cause) => return Ok(Err(bad_value(table, cause))),
        };
        bytes += cell::size(&row);
        rows.push(row);
        if bytes >= BATCH_BYTES {
            bytes = 0;
            let _ = sender.send(Ok(Piece::Rows(std::mem::take(&mut rows)))).await;
        }
    }
    session.close_prepared(prepared).await?;
    let _ = sender.send(Ok(Piece::Rows(rows))).await;
    Ok(Ok(SelectOutcome::Complete))
}

fn to_row(values: &[Value], writers: &mut [CellWriter]) -> Result<Row, &'static str> {
    let to_cell = |(value, writer): (&Value, &mut CellWriter)| match value {
        Value::NULL => Ok(None),
        _ => writer.cell(|out| decode::push_selected(out, None, value)).map(Some),
    };
    values.iter().zip(writers).map(to_cell).collect()
}

/// The server has checked each value, so one that cannot be decoded has a type that the log has yet to show.
fn bad_value(table: &Table, cause: &str) -> Error {
    Error::new(Code::Conflict, format!("{} was altered while it was read: {cause}", table.schema.id))
}
