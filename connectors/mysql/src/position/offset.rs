//! Where the binlog continues.

use std::fmt;

use pipeline_api::TableId;
use serde::{Deserialize, Serialize};

use super::gtid::GtidSet;

/// The offset of a binlog file's first event.
pub const FIRST_OFFSET: u64 = 4;

/// The low bits of an ordinal, which hold the offset.
const OFFSET_BITS: u32 = 40;

/// The position that a checkpoint stores. Every transaction before it has been emitted.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Position {
    pub file: String,
    pub offset: u64,
    /// When the server began the file, in seconds since 1970. It tells the file from a later one with the same name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file_created: Option<u32>,
    /// If there is a set, it counts instead of the offset. It is valid on every server that has those transactions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gtids: Option<GtidSet>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partial: Option<PartialTransaction>,
}

impl Position {
    pub fn ordinal(&self) -> u64 {
        ordinal(&self.file, self.offset)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.gtids {
            Some(gtids) => write!(f, "GTID set {gtids}"),
            None => write!(f, "{}:{}", self.file, self.offset),
        }
    }
}

/// A transaction of which the first part has been emitted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PartialTransaction {
    /// The transaction's GTID, or else its ordinal.
    pub transaction: String,
    /// How many rows of each table have been emitted. Events are not counted, since a replica may pack the rows into
    /// other events.
    pub rows: Vec<(TableId, u64)>,
}

/// A place in one server's binlog as a number that rises: the file's number, and then the offset.
pub fn ordinal(file: &str, offset: u64) -> u64 {
    let file_number = file.rsplit('.').next().and_then(|digits| digits.parse::<u64>().ok()).unwrap_or(0);
    (file_number << OFFSET_BITS) | offset
}

/// Writes an ordinal for people.
pub fn describe(ordinal: u64) -> String {
    let file_number = ordinal >> OFFSET_BITS;
    let offset = ordinal & ((1 << OFFSET_BITS) - 1);
    format!("binlog file {file_number:06}, position {offset}")
}

/// The offset after an event whose header says `end`. That field has only 32 bits, and a file can outgrow them.
pub fn advance(offset: u64, end: u32) -> u64 {
    let step = end.wrapping_sub(offset as u32);
    // Events that the server makes up for the reader say 0, or a place that has been passed.
    let is_artificial = end == 0 || step > i32::MAX as u32;
    if is_artificial { offset } else { offset + u64::from(step) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_go_on_past_4_gib() {
        assert_eq!(advance((1 << 32) - 100, 400), (1 << 32) + 400);
        assert_eq!([0, 126, 9000].map(|end| advance(5000, end)), [5000, 5000, 9000]);
        assert!(ordinal("bin.log.999999", 5 << 30) < ordinal("bin.log.1000000", 4));
    }
}
