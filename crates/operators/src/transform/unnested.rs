//! The rows that `unnest` makes of a batch.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, RecordBatch, UInt32Array};
use arrow_schema::DataType;
use pipeline_api::{Change, ChangeBatch, Changes, Op, Result, TableSchema};

use super::compiled::Transform;

/// Each element repeats its row's other columns, so a batch is unnested in pieces of about this many bytes.
const PIECE_BYTES: usize = 4 << 20;

/// Collects a row for each element. An update becomes deletes of its old elements, and inserts of its new ones.
pub struct Unnested<'a> {
    schema: &'a Arc<TableSchema>,
    batch: &'a ChangeBatch,
    all_elements: &'a dyn Array,
    /// For each of the batch's columns, whether the transform reads it. Any other is not copied.
    is_read: Vec<bool>,
    max_rows: usize,
    rows: Vec<u32>,
    elements: Vec<u32>,
    changes: Vec<Change>,
    origins: Vec<u32>,
}

impl<'a> Unnested<'a> {
    pub fn new(transform: &'a Transform, batch: &'a ChangeBatch, all_elements: &'a dyn Array) -> Self {
        let is_read: Vec<bool> = (0..batch.rows.num_columns()).map(|column| transform.reads(column)).collect();
        let read_columns = batch.rows.columns().iter().zip(&is_read).filter(|(_, is_read)| **is_read);
        let row_bytes: usize = read_columns.map(|(column, _)| largest_value_bytes(column)).sum();
        Self {
            schema: &transform.input,
            batch,
            all_elements,
            is_read,
            max_rows: (PIECE_BYTES / (row_bytes + size_of::<Change>())).max(1),
            rows: Vec::new(),
            elements: Vec::new(),
            changes: Vec::new(),
            origins: Vec::new(),
        }
    }

    pub fn push(&mut self, origin: u32, change: Change, row: u32, element: u32, is_new: bool) {
        let own_row = Some(self.rows.len() as u32);
        self.changes.push(match change.op {
            _ if !is_new => Change { op: Op::Delete, old: own_row, new: None, may_replace: false, ..change },
            Op::Update => Change { op: Op::Insert, old: None, new: own_row, ..change },
            _ => Change { old: None, new: own_row, may_replace: false, ..change },
        });
        self.rows.push(row);
        self.elements.push(element);
        self.origins.push(origin);
    }

    pub fn is_full(&self) -> bool {
        self.rows.len() >= self.max_rows
    }

    pub fn finish(&mut self, emit: &mut impl FnMut(ChangeBatch, Vec<u32>) -> Result<()>) -> Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let rows = UInt32Array::from(std::mem::take(&mut self.rows));
        let mut arrays = Vec::new();
        for (column, is_read) in self.batch.rows.columns().iter().zip(&self.is_read) {
            arrays.push(match is_read {
                true => arrow_select::take::take(column, &rows, None)?,
                false => arrow_array::new_null_array(column.data_type(), rows.len()),
            });
        }
        arrays.push(arrow_select::take::take(
            self.all_elements,
            &UInt32Array::from(std::mem::take(&mut self.elements)),
            None,
        )?);

        let changes = std::mem::take(&mut self.changes);
        let changes = if matches!(self.batch.changes, Changes::Read { .. }) {
            self.batch.changes.clone()
        } else {
            Changes::Logged(changes)
        };
        let rows = RecordBatch::try_new(self.schema.arrow(), arrays)?;
        emit(ChangeBatch { schema: self.schema.clone(), rows, changes }, std::mem::take(&mut self.origins))
    }
}

/// About how many bytes the largest value of a column takes.
fn largest_value_bytes(column: &dyn Array) -> usize {
    let longest = |offsets: &[i32]| offsets.windows(2).map(|ends| ends[1] - ends[0]).max().unwrap_or(0) as usize;
    let mean_bytes = |items: &dyn Array| items.get_buffer_memory_size() / items.len().max(1);
    match column.data_type() {
        DataType::Utf8 => longest(column.as_string::<i32>().value_offsets()),
        DataType::Binary => longest(column.as_binary::<i32>().value_offsets()),
        DataType::List(_) => {
            longest(column.as_list::<i32>().value_offsets()) * mean_bytes(column.as_list::<i32>().values())
        }
        DataType::Map(..) => longest(column.as_map().value_offsets()) * mean_bytes(column.as_map().entries()),
        DataType::Struct(_) => column.as_struct().columns().iter().map(|field| largest_value_bytes(field)).sum(),
        _ => size_of::<i128>(),
    }
}
