//! A stored row has each cell after its column's id, and nothing for a NULL. It therefore outlasts a change of columns.

use std::ops::Range;

use arrow_array::ArrayRef;
use pipeline_api::Column;
use pipeline_state::bytes::Cursor;

use super::format::{NULL, next};
use super::from_arrow::{CellUse, CellWriter};

/// Writes some columns of a batch as stored rows.
pub struct RowWriter<'a> {
    columns: Vec<ColumnWriter<'a>>,
}

struct ColumnWriter<'a> {
    id: u32,
    cells: CellWriter<'a>,
}

impl<'a> RowWriter<'a> {
    /// `chosen` has indexes of `columns` and `arrays`.
    pub fn new(columns: &[Column], arrays: &'a [ArrayRef], chosen: impl Iterator<Item = usize>) -> Self {
        let writer = |index: usize| ColumnWriter {
            id: columns[index].id,
            cells: CellWriter::new(&columns[index].ty, &arrays[index], CellUse::Value),
        };
        Self { columns: chosen.map(writer).collect() }
    }

    pub fn write(&self, row: usize, out: &mut Vec<u8>) {
        for column in &self.columns {
            if !column.cells.is_null(row) {
                out.extend_from_slice(&column.id.to_be_bytes());
                column.cells.write(row, out);
            }
        }
    }
}

/// Adds a cell to a stored row that has none for that column.
pub fn put_stored_cell(column_id: u32, cell: &[u8], row: &mut Vec<u8>) {
    if cell != [NULL] {
        row.extend_from_slice(&column_id.to_be_bytes());
        row.extend_from_slice(cell);
    }
}

/// Adds a cell for each of `columns`, from a row that a [`RowWriter`] wrote. A column that the row lacks is NULL.
pub fn put_row_cells(row: &[u8], columns: &[Column], out: &mut Vec<u8>) {
    // The columns are mostly in the row's order, so each search starts where the one before ended.
    let mut start = 0;
    for column in columns {
        match find_cell(row, start, column.id).or_else(|| find_cell(row, 0, column.id)) {
            Some(cell) => {
                start = cell.end;
                out.extend_from_slice(&row[cell]);
            }
            None => out.push(NULL),
        }
    }
}

/// Where in the row, from `start` on, the cell of a column is.
fn find_cell(row: &[u8], start: usize, column_id: u32) -> Option<Range<usize>> {
    let mut cells = Cursor::new(&row[start..]);
    while !cells.is_empty() {
        let id = u32::from_be_bytes(cells.array());
        let cell = next(&mut cells);
        if id == column_id {
            let end = row.len() - cells.rest().len();
            return Some(end - cell.len()..end);
        }
    }
    None
}
