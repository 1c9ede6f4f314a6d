//! How a file holds an event: a line of JSON, and then any rows as an Arrow IPC stream. Checkpoints give the version of
//! this format.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use arrow_select::concat::concat_batches;
use pipeline_api::{
    ChangeBatch, Changes, Code, Error, Event, Recopy, RecopyCause, Result, RowSet, TableId, TableSchema,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// An event without its schema and its rows.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Changes(Changes),
    Truncate {
        time: i64,
        #[serde(default)]
        position: u64,
    },
    TruncateSkipped,
    PartitionsDropped(RowSet),
    Dropped,
    Renamed(TableId),
    RecopyStarted(RecopyCause, RowSet),
    Reset(RecopyCause, RowSet),
    RecopyEnded,
}

impl Kind {
    pub fn of(event: Event) -> (Self, Option<RecordBatch>) {
        match event {
            Event::Changes(batch) => (Self::Changes(batch.changes), Some(batch.rows)),
            Event::Truncate { time, position, .. } => (Self::Truncate { time, position }, None),
            Event::TruncateSkipped(_) => (Self::TruncateSkipped, None),
            Event::PartitionsDropped { rows, .. } => (Self::PartitionsDropped(rows), None),
            Event::Dropped(_) => (Self::Dropped, None),
            Event::Renamed { to, .. } => (Self::Renamed(to), None),
            Event::RecopyStarted(recopy) => (Self::RecopyStarted(recopy.cause, recopy.rows), None),
            Event::Reset(recopy) => (Self::Reset(recopy.cause, recopy.rows), None),
            Event::RecopyEnded(_) => (Self::RecopyEnded, None),
        }
    }

    /// `rows` are the bytes that [`write_rows`] has written.
    pub fn into_event(self, schema: Arc<TableSchema>, rows: &[u8]) -> Result<Event> {
        Ok(match self {
            Self::Changes(changes) => {
                let rows = RecordBatch::try_new(schema.arrow(), read_rows(rows)?.columns().to_vec())?;
                Event::Changes(ChangeBatch { schema, rows, changes })
            }
            Self::Truncate { time, position } => Event::Truncate { schema, time, position },
            Self::TruncateSkipped => Event::TruncateSkipped(schema),
            Self::PartitionsDropped(rows) => Event::PartitionsDropped { schema, rows },
            Self::Dropped => Event::Dropped(schema),
            Self::Renamed(to) => Event::Renamed { schema, to },
            Self::RecopyStarted(cause, rows) => Event::RecopyStarted(Recopy { schema, cause, rows }),
            Self::Reset(cause, rows) => Event::Reset(Recopy { schema, cause, rows }),
            Self::RecopyEnded => Event::RecopyEnded(schema),
        })
    }
}

pub fn damaged() -> Error {
    Error::new(Code::StateDamaged, "a file of changes that wait in the state is damaged")
        .with_fix("restore the state from a backup, or run with `--from-savepoint`")
}

pub fn write_line(line: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec(line)?;
    bytes.push(b'\n');
    Ok(bytes)
}

/// Returns the line, and the bytes after it.
pub fn read_line<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8])> {
    let end = bytes.iter().position(|byte| *byte == b'\n').ok_or_else(damaged)?;
    Ok((serde_json::from_slice(&bytes[..end])?, &bytes[end + 1..]))
}

pub fn write_rows(bytes: &mut Vec<u8>, rows: Option<RecordBatch>) -> Result<()> {
    let Some(rows) = rows else { return Ok(()) };
    let mut writer = StreamWriter::try_new(bytes, &rows.schema())?;
    writer.write(&rows)?;
    Ok(writer.finish()?)
}

pub fn read_rows(bytes: &[u8]) -> Result<RecordBatch> {
    let rows = StreamReader::try_new(bytes, None)?.next().ok_or_else(damaged)??;
    // The columns share one allocation, which each would count as its own size. So they are copied.
    Ok(concat_batches(&rows.schema(), [&rows, &rows.slice(0, 0)])?)
}
