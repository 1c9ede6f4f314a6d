//! Remembers the table maps of the current binlog file. A rows event names its table by the number of one.

use std::sync::Arc;

use ahash::AHashMap;
use pipeline_api::{Code, Error, Result, TableId};

use super::capture::Capture;
use crate::binlog::table_map::{self, TableMapParts};
use crate::config::MysqlConfig;

#[derive(Default)]
pub struct TableMaps {
    by_number: AHashMap<u64, Arc<MappedTable>>,
}

pub struct MappedTable {
    pub id: TableId,
    /// The file selects the table for this shard.
    pub is_selected: bool,
    body: Vec<u8>,
    /// Where the description of the columns starts in `body`.
    columns_start: usize,
}

impl MappedTable {
    /// The part of the table map that describes the columns.
    pub fn columns(&self) -> &[u8] {
        &self.body[self.columns_start..]
    }

    /// Whether the table's rows in the open transaction are to be emitted.
    pub fn is_wanted(&self, capture: &Capture, config: &MysqlConfig) -> bool {
        let Some(transaction) = capture.transaction().filter(|_| self.is_selected) else { return false };
        let is_captured = match capture.table(&self.id) {
            Some(table) => table.since < transaction.origin.position,
            // With no snapshot to hold its rows, a new table is captured from its first one.
            None => !config.startup.takes_snapshot(),
        };
        is_captured && !transaction.is_skipped
    }
}

impl TableMaps {
    pub fn clear(&mut self) {
        self.by_number.clear();
    }

    /// The server repeats a table map in each transaction, so one that is known is not parsed again.
    pub fn insert(&mut self, number: u64, body: &[u8], config: &MysqlConfig) -> Result<()> {
        if self.by_number.get(&number).is_some_and(|map| map.body == body) {
            return Ok(());
        }
        let damaged = || Error::new(Code::BadReply, "a table map is damaged");
        let TableMapParts { id, columns } = table_map::split(body).ok_or_else(damaged)?;
        let columns_start = body.len() - columns.len();
        let table = MappedTable { is_selected: config.captures(&id), id, body: body.to_vec(), columns_start };
        self.by_number.insert(number, Arc::new(table));
        Ok(())
    }

    /// The table that an event of the open transaction calls by this number.
    pub fn get(&self, number: u64, capture: &Capture) -> Result<Arc<MappedTable>> {
        let table = self.by_number.get(&number).filter(|_| capture.transaction().is_some());
        let message =
            "rows come without their transaction or their table map. Start at an offset between two transactions";
        table.cloned().ok_or_else(|| Error::new(Code::InvalidFile, message))
    }
}
