//! What a journal holds. Every later release must be able to read this.
//!
//! A frame is a [`Step`] as a line of JSON. For [`Action::Write`], its documents follow. Each is its table's place in
//! [`Step::tables`], its version and the lengths of its id and its source, as little-endian numbers of 4, 8, 4 and 4 bytes,
//! and then that id and that source. A delete has no source.

use std::sync::Arc;

use pipeline_api::{Code, Error, Result, Sweep, TableSchema};
use serde::{Deserialize, Serialize};

use crate::mapping::Edits;

/// A step may be done any number of times, as long as no later step has begun.
#[derive(Debug, Serialize, Deserialize)]
pub struct Step {
    /// Steps and documents draw their numbers from one count, which only rises.
    pub number: u64,
    /// Only a write has more than one.
    pub tables: Vec<Arc<TableSchema>>,
    pub action: Action,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// No two of its documents have one id.
    Write,
    /// Makes a new index the write index. With `copies`, it gets the documents of the one before.
    Rebuild {
        edits: Edits,
        copies: bool,
    },
    /// Gives readers the write index, and deletes the one that they have had.
    Swap,
    /// Deletes the documents that the sweep takes, and whose version is not above this one.
    Cut {
        sweep: Sweep,
        up_to: u64,
    },
    Drop,
}

#[derive(Debug, Clone, Copy)]
pub struct Document<'a> {
    pub table: usize,
    pub version: u64,
    pub id: &'a str,
    /// It is empty for a delete.
    pub source: &'a [u8],
}

impl Document<'_> {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&(self.table as u32).to_le_bytes());
        out.extend_from_slice(&self.version.to_le_bytes());
        out.extend_from_slice(&(self.id.len() as u32).to_le_bytes());
        out.extend_from_slice(&(self.source.len() as u32).to_le_bytes());
        out.extend_from_slice(self.id.as_bytes());
        out.extend_from_slice(self.source);
    }
}

impl Step {
    /// The start of its frame.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut frame = serde_json::to_vec(self)?;
        frame.push(b'\n');
        Ok(frame)
    }

    pub fn decode(frame: &[u8]) -> Result<(Self, Vec<Document<'_>>)> {
        let damaged = || Error::new(Code::StateDamaged, "a journal of the search sink is damaged");
        let (line, rest) = frame.split_at(frame.iter().position(|byte| *byte == b'\n').ok_or_else(damaged)?);
        let step: Self = serde_json::from_slice(line)?;
        let mut rest = &rest[1..];
        let mut documents = Vec::new();
        while !rest.is_empty() {
            documents.push(
                take_document(&mut rest).filter(|document| document.table < step.tables.len()).ok_or_else(damaged)?,
            );
        }
        if step.tables.is_empty() { Err(damaged()) } else { Ok((step, documents)) }
    }
}

fn take_document<'a>(bytes: &mut &'a [u8]) -> Option<Document<'a>> {
    let mut word = || Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?));
    let table = word()? as usize;
    let version = u64::from(word()?) | u64::from(word()?) << 32;
    let id_bytes = word()? as usize;
    let source_bytes = word()? as usize;
    Some(Document {
        table,
        version,
        id: std::str::from_utf8(bytes.split_off(..id_bytes)?).ok()?,
        source: bytes.split_off(..source_bytes)?,
    })
}
