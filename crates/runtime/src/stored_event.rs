//! How a spool holds an event: a line of JSON, and then any rows as an Arrow IPC stream.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use pipeline_api::{
    ChangeBatch, Changes, Code, Error, Event, Recopy, RecopyCause, Result, RowSet, TableId, TableSchema,
    UnreadableRecord,
};
use serde::{Deserialize, Serialize};

/// What a source has handed to the engine.
pub enum Spooled {
    Event(Event),
    Unreadable(UnreadableRecord),
}

/// Checkpoints give the version of this format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Event { schema: Arc<TableSchema>, kind: Kind },
    Unreadable(UnreadableRecord),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Changes(Changes),
    Truncate { time: i64 },
    TruncateSkipped,
    PartitionsDropped(RowSet),
    Dropped,
    Renamed(TableId),
    RecopyStarted(RecopyCause, RowSet),
    Reset(RecopyCause, RowSet),
    RecopyEnded,
}

impl Spooled {
    pub fn encode(self) -> Result<Vec<u8>> {
        let (line, rows) = match self {
            Self::Unreadable(record) => (Line::Unreadable(record), None),
            Self::Event(event) => {
                let schema = event.schema().clone();
                let (kind, rows) = match event {
                    Event::Changes(batch) => (Kind::Changes(batch.changes), Some(batch.rows)),
                    Event::Truncate { time, .. } => (Kind::Truncate { time }, None),
                    Event::TruncateSkipped(_) => (Kind::TruncateSkipped, None),
                    Event::PartitionsDropped { rows, .. } => (Kind::PartitionsDropped(rows), None),
                    Event::Dropped(_) => (Kind::Dropped, None),
                    Event::Renamed { to, .. } => (Kind::Renamed(to), None),
                    Event::RecopyStarted(recopy) => (Kind::RecopyStarted(recopy.cause, recopy.rows), None),
                    Event::Reset(recopy) => (Kind::Reset(recopy.cause, recopy.rows), None),
                    Event::RecopyEnded(_) => (Kind::RecopyEnded, None),
                };
                (Line::Event { schema, kind }, rows)
            }
        };

        let mut bytes = serde_json::to_vec(&line)?;
        bytes.push(b'\n');
        if let Some(rows) = rows {
            let mut writer = StreamWriter::try_new(&mut bytes, &rows.schema())?;
            writer.write(&rows)?;
            writer.finish()?;
        }
        Ok(bytes)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let damaged = || Error::new(Code::StateDamaged, "the spool of a paused table is damaged");
        let end = bytes.iter().position(|byte| *byte == b'\n').ok_or_else(damaged)?;
        let (schema, kind) = match serde_json::from_slice(&bytes[..end])? {
            Line::Event { schema, kind } => (schema, kind),
            Line::Unreadable(record) => return Ok(Self::Unreadable(record)),
        };

        Ok(Self::Event(match kind {
            Kind::Changes(changes) => {
                let rows = StreamReader::try_new(&bytes[end + 1..], None)?.next().ok_or_else(damaged)??;
                let rows = RecordBatch::try_new(schema.arrow(), rows.columns().to_vec())?;
                Event::Changes(ChangeBatch { schema, rows, changes })
            }
            Kind::Truncate { time } => Event::Truncate { schema, time },
            Kind::TruncateSkipped => Event::TruncateSkipped(schema),
            Kind::PartitionsDropped(rows) => Event::PartitionsDropped { schema, rows },
            Kind::Dropped => Event::Dropped(schema),
            Kind::Renamed(to) => Event::Renamed { schema, to },
            Kind::RecopyStarted(cause, rows) => Event::RecopyStarted(Recopy { schema, cause, rows }),
            Kind::Reset(cause, rows) => Event::Reset(Recopy { schema, cause, rows }),
            Kind::RecopyEnded => Event::RecopyEnded(schema),
        }))
    }
}
