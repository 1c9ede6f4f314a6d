//! What one frame of a queue holds, and how the frames are read.

use std::path::PathBuf;
use std::sync::Arc;

use pipeline_api::journal::{Extent, Journal};
use pipeline_api::{Change, Changes, Event, Op, Result, TableId, TableSchema};
use serde::{Deserialize, Serialize};

use super::tables::Tables;
use crate::checkpoint::{Boundary, QueueContents};
use crate::stored_event::{Kind, damaged, read_line, write_line, write_rows};

const OPS: [Op; 4] = [Op::Read, Op::Insert, Op::Update, Op::Delete];
/// A logged change is stored as this many little-endian words, since its JSON would cost more than its rows.
const CHANGE_WORDS: usize = 7;
const NO_ROW: u32 = u32::MAX;

pub enum Frame {
    Event {
        event: Event,
        origin: TableId,
    },
    Align,
    Boundary(Boundary),
    /// The sink is to start with the tables in this file. It has committed every event before.
    Tables(Extent),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    /// The logged changes follow the line, and the rows follow those.
    Event {
        schema: SchemaName,
        origin: TableId,
        kind: Kind,
        logged: usize,
    },
    Align,
    Boundary(Boundary),
    Tables(Extent),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SchemaName {
    /// It is the schema of this one of the queue's tables.
    Listed(TableId),
    Other(Arc<TableSchema>),
}

impl Frame {
    pub fn encode(self, tables: &Tables) -> Result<Vec<u8>> {
        let (event, origin) = match self {
            Self::Align => return write_line(&Line::Align),
            Self::Boundary(boundary) => return write_line(&Line::Boundary(boundary)),
            Self::Tables(file) => return write_line(&Line::Tables(file)),
            Self::Event { event, origin } => (event, origin),
        };
        let schema = match event.schema() {
            own if tables.schema(&own.id) == Some(own) => SchemaName::Listed(own.id.clone()),
            own => SchemaName::Other(own.clone()),
        };
        let (mut kind, rows) = Kind::of(event);
        let changes = logged(&mut kind).map(std::mem::take).unwrap_or_default();

        let mut bytes = write_line(&Line::Event { schema, origin, kind, logged: changes.len() })?;
        for change in &changes {
            bytes.extend_from_slice(pack(change).map(u64::to_le_bytes).as_flattened());
        }
        write_rows(&mut bytes, rows)?;
        Ok(bytes)
    }

    fn decode(bytes: &[u8], tables: &Tables) -> Result<Self> {
        let (line, rest) = read_line(bytes)?;
        let (schema, origin, mut kind, count) = match line {
            Line::Align => return Ok(Self::Align),
            Line::Boundary(boundary) => return Ok(Self::Boundary(boundary)),
            Line::Tables(file) => return Ok(Self::Tables(file)),
            Line::Event { schema, origin, kind, logged } => (schema, origin, kind, logged),
        };
        let schema = match schema {
            SchemaName::Listed(id) => tables.schema(&id).ok_or_else(damaged)?.clone(),
            SchemaName::Other(schema) => schema,
        };
        let (packed, rows) = rest.split_at_checked(count.saturating_mul(8 * CHANGE_WORDS)).ok_or_else(damaged)?;
        if let Some(changes) = logged(&mut kind) {
            let (words, _) = packed.as_chunks();
            changes.extend(words.as_chunks().0.iter().map(|words| unpack(words.map(u64::from_le_bytes))));
        }
        Ok(Self::Event { event: kind.into_event(schema, rows)?, origin })
    }
}

fn logged(kind: &mut Kind) -> Option<&mut Vec<Change>> {
    if let Kind::Changes(Changes::Logged(changes)) = kind { Some(changes) } else { None }
}

fn pack(change: &Change) -> [u64; CHANGE_WORDS] {
    let Change {
        op,
        old,
        new,
        position,
        transaction,
        time,
        is_partial,
        may_replace,
        moves_key,
        precedes_read,
        unknown_columns,
        sequence,
        partition,
    } = *change;
    let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
    let flags = [is_partial, may_replace, moves_key, precedes_read];
    let flags = flags.into_iter().zip(2..).fold(op as u32, |bits, (flag, bit)| bits | u32::from(flag) << bit);
    let rows = pair(old.unwrap_or(NO_ROW), new.unwrap_or(NO_ROW));
    [pair(partition, flags), rows, position, transaction, time as u64, unknown_columns, sequence]
}

fn unpack([flags, rows, position, transaction, time, unknown_columns, sequence]: [u64; CHANGE_WORDS]) -> Change {
    let row = |number: u64| Some(number as u32).filter(|row| *row != NO_ROW);
    let [is_partial, may_replace, moves_key, precedes_read] = [2, 3, 4, 5].map(|bit| flags >> bit & 1 == 1);
    Change {
        op: OPS[flags as usize % OPS.len()],
        old: row(rows >> 32),
        new: row(rows),
        position,
        transaction,
        time: time as i64,
        is_partial,
        may_replace,
        moves_key,
        precedes_read,
        unknown_columns,
        sequence,
        partition: (flags >> 32) as u32,
    }
}

pub struct FrameReader {
    folder: PathBuf,
    /// The place of the next frame.
    pub place: u64,
    segment: Option<Journal>,
}

impl FrameReader {
    pub fn new(folder: PathBuf, place: u64) -> Self {
        Self { folder, place, segment: None }
    }

    /// Another reader at the same place.
    pub fn fork(&self) -> Self {
        Self::new(self.folder.clone(), self.place)
    }

    /// Returns `None` at the end of `contents`.
    pub fn next(&mut self, contents: &QueueContents, tables: &Tables) -> Result<Option<Frame>> {
        if self.place >= contents.end {
            return Ok(None);
        }
        let journal = match self.segment.take().filter(|journal| journal.bytes() > 0) {
            Some(journal) => journal,
            None => {
                let mut segments = contents.segments.iter();
                let segment = segments
                    .find(|segment| (segment.start..segment.end()).contains(&self.place))
                    .ok_or_else(damaged)?;
                Journal::read_from(&self.folder, &segment.extent, self.place - segment.start)?
            }
        };
        let journal = self.segment.insert(journal);
        let unread = journal.bytes();
        let bytes = journal.peek()?.ok_or_else(damaged)?;
        journal.pass(&bytes);
        self.place += unread - journal.bytes();
        Frame::decode(&bytes, tables).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_of_a_change_survives_the_queue() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let change = Change {
                op: OPS[random.usize(..OPS.len())],
                old: random.bool().then(|| random.u32(..NO_ROW)),
                new: random.bool().then(|| random.u32(..NO_ROW)),
                position: random.u64(..),
                transaction: random.u64(..),
                time: random.i64(..),
                is_partial: random.bool(),
                may_replace: random.bool(),
                moves_key: random.bool(),
                precedes_read: random.bool(),
                unknown_columns: random.u64(..),
                sequence: random.u64(..),
                partition: random.u32(..),
            };
            assert_eq!(unpack(pack(&change)), change);
        }
    }
}
