//! Remembers the table maps of the current binlog file. A rows event names its table by the number of one.

use ahash::AHashMap;
use pipeline_api::{Code, Error, Result, TableId};

use super::capture::Capture;
use crate::binlog::table_map::{self, TableMapParts};
use crate::config::MysqlConfig;

#[derive(Default)]
pub struct TableMaps {
    by_number: AHashMap<u64, TableMap>,
}

struct TableMap {
    body: Vec<u8>,
    /// `None` if the file does not select the table.
    table: Option<TableId>,
    /// Where the description of the columns starts in `body`.
    columns_start: usize,
}

/// The table of a rows event, and the part of its table map that describes the columns.
pub struct MappedTable<'a> {
    pub id: &'a TableId,
    pub columns: &'a [u8],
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
        let table = config.captures(&id).then_some(id);
        let columns_start = body.len() - columns.len();
        self.by_number.insert(number, TableMap { body: body.to_vec(), table, columns_start });
        Ok(())
    }

    pub fn is_selected(&self, number: u64) -> bool {
        self.by_number.get(&number).is_some_and(|map| map.table.is_some())
    }

    /// The table with this number, if its rows in the open transaction are to be emitted.
    pub fn wanted(&self, number: u64, capture: &Capture, config: &MysqlConfig) -> Result<Option<MappedTable<'_>>> {
        let (Some(transaction), Some(map)) = (capture.transaction(), self.by_number.get(&number)) else {
            let message =
                "rows come without their transaction or their table map. Start at an offset between two transactions";
            return Err(Error::new(Code::InvalidFile, message));
        };
        let Some(id) = &map.table else { return Ok(None) };

        let is_captured = match capture.table(id) {
            Some(table) => table.since < transaction.origin.position,
            // With no snapshot to hold its rows, a new table is captured from its first one.
            None => !config.startup.takes_snapshot(),
        };
        let is_wanted = is_captured && !transaction.is_skipped;
        Ok(is_wanted.then(|| MappedTable { id, columns: &map.body[map.columns_start..] }))
    }
}
