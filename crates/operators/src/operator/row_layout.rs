//! The raw results of an operator that passes its input's rows on, with their groups.

use pipeline_api::{Column, TableSchema};
use pipeline_state::bytes::Cursor;

use super::input::KeyPart;
use crate::cell;

/// A result has the input's columns, and then each group that is not one of those.
#[derive(Debug, Clone)]
pub struct RowLayout {
    pub columns: Vec<Column>,
    /// For each group, the index of its column.
    pub groups: Vec<usize>,
    input_columns: usize,
    /// A group is one of the input's columns without its padding. The results have that, so that a group has one key.
    has_trimmed_group: bool,
}

impl RowLayout {
    pub fn new(input: &TableSchema, groups: &[KeyPart]) -> Self {
        let mut layout = Self {
            columns: input.columns.clone(),
            groups: Vec::new(),
            input_columns: input.columns.len(),
            has_trimmed_group: false,
        };
        for part in groups {
            let trimmed = input.position(&part.name).filter(|_| part.expression.drops_padding);
            layout.has_trimmed_group |= trimmed.is_some();
            let own = part.expression.as_input().filter(|&index| input.columns[index].name == part.name).or(trimmed);
            layout.groups.push(own.unwrap_or(layout.columns.len()));
            if own.is_none() {
                layout.columns.push(part.to_column(Column::FIRST_DERIVED_ID, &layout.columns));
            }
        }
        layout
    }

    /// The cells of a result, from the cells of its group and from its stored row.
    pub fn cells(&self, group: &[u8], row: &[u8]) -> Vec<u8> {
        let mut cells = Vec::with_capacity(row.len() + group.len() + 16);
        cell::put_row_cells(row, &self.columns[..self.input_columns], &mut cells);
        let mut group = Cursor::new(group);
        for &column in &self.groups {
            let cell = cell::next(&mut group);
            if column >= self.input_columns {
                cells.extend_from_slice(cell);
            } else if self.has_trimmed_group {
                let [start, end] = [column, column + 1].map(|count| cell::split_after(&cells, count).0.len());
                cells.splice(start..end, cell.iter().copied());
            }
        }
        cells
    }
}
