//! Where the binlog continues.

use pipeline_api::TableId;
use serde::{Deserialize, Serialize};

use crate::position::gtid::GtidSet;

/// Every transaction before it has been emitted.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Position {
    pub file: String,
    pub offset: u64,
    /// Where there is a set, it is what counts, and it holds on every server that has those transactions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gtids: Option<GtidSet>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partial: Option<PartialTransaction>,
}

/// A transaction of which the first part has been emitted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PartialTransaction {
    /// Its GTID, or else its ordinal.
    pub transaction: String,
    /// How many of its rows, by table. A replica may pack them into other events.
    pub rows: Vec<(TableId, u64)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BinlogFile {
    pub name: String,
    /// In seconds since 1970.
    pub created: u32,
}

/// What the server says of its binlog's end.
pub struct Head {
    pub file: String,
    pub offset: u64,
    pub only_databases: String,
    pub ignored_databases: String,
    /// MySQL only.
    pub gtids: String,
}

/// A place in one server's binlog as a number that rises: the file's number, then 40 bits of offset.
pub fn ordinal(file: &str, offset: u64) -> u64 {
    let number = file.rsplit('.').next().and_then(|digits| digits.parse::<u64>().ok());
    number.unwrap_or(0) << 40 | offset
}

/// An ordinal, for people.
pub fn describe(ordinal: u64) -> String {
    format!("binlog file {:06}, position {}", ordinal >> 40, ordinal & ((1 << 40) - 1))
}

impl Position {
    pub fn ordinal(&self) -> u64 {
        ordinal(&self.file, self.offset)
    }
}

impl Head {
    pub fn ordinal(&self) -> u64 {
        ordinal(&self.file, self.offset)
    }
}

/// The offset after an event whose header says `end`. That has only 32 bits, and a file can outgrow them.
pub fn advance(offset: u64, end: u32) -> u64 {
    match end.wrapping_sub(offset as u32) {
        // Events that the server makes up for the reader say 0, or a place already passed.
        step if end == 0 || step > i32::MAX as u32 => offset,
        step => offset + u64::from(step),
    }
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
