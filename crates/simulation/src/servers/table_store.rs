//! Tables that commit one by one, from files that were written beforehand, as Iceberg's do.

use std::collections::BTreeMap;

use pipeline_api::Marker;

use super::Cells;

#[derive(Default)]
pub struct TableStore {
    /// Every file that was ever written. A file's number is its index here.
    pub files: Vec<StagedFile>,
    /// The numbers of the files that each table has committed, in order.
    pub tables: BTreeMap<String, Vec<usize>>,
}

/// What one checkpoint does to one table.
pub struct StagedFile {
    pub table: String,
    pub marker: Marker,
    pub edits: Vec<Edit>,
}

#[derive(Debug)]
pub enum Edit {
    Add(Cells),
    /// Removes one row that has these values in these columns, if there is one.
    Remove(Vec<(u32, Option<i64>)>),
    MarkOldRows,
    SweepOldRows,
    Truncate,
}

#[derive(Debug)]
pub struct StoredRow {
    pub cells: Cells,
    is_old: bool,
}

impl TableStore {
    /// Commits a file, unless its table has that checkpoint or a later one.
    pub fn commit(&mut self, number: usize) {
        let file = &self.files[number];
        if self.marker(&file.table).is_none_or(|marker| marker.checkpoint < file.marker.checkpoint) {
            self.tables.entry(file.table.clone()).or_default().push(number);
        }
    }

    pub fn last_file(&self, table: &str) -> Option<usize> {
        self.tables.get(table)?.last().copied()
    }

    pub fn marker(&self, table: &str) -> Option<&Marker> {
        self.last_file(table).map(|number| &self.files[number].marker)
    }
}

impl Edit {
    pub fn apply(&self, rows: &mut Vec<StoredRow>) {
        match self {
            Self::Add(cells) => rows.push(StoredRow { cells: cells.clone(), is_old: false }),
            Self::Remove(values) => {
                let matches = |row: &StoredRow| values.iter().all(|(id, value)| row.cells.get(id) == value.as_ref());
                if let Some(index) = rows.iter().position(matches) {
                    rows.remove(index);
                }
            }
            Self::MarkOldRows => rows.iter_mut().for_each(|row| row.is_old = true),
            Self::SweepOldRows => rows.retain(|row| !row.is_old),
            Self::Truncate => rows.clear(),
        }
    }
}
