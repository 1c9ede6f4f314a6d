//! One table's rows that are not in a file yet, in the order of their changes.

use arrow_array::RecordBatch;

/// What sorting takes for each row.
const SORT_BYTES_PER_ROW: usize = 48;

#[derive(Default)]
pub struct Buffer {
    /// These have the planned columns, in the types of a data file.
    pub batches: Vec<RecordBatch>,
    /// The kind of each row of all the batches.
    pub kinds: Vec<i8>,
    /// The sequence number of the first row. The others follow.
    pub first_sequence: i64,
    pub bytes: usize,
}

impl Buffer {
    pub fn push(&mut self, rows: RecordBatch, kinds: impl IntoIterator<Item = i8>) {
        self.bytes += rows.get_array_memory_size() + rows.num_rows() * SORT_BYTES_PER_ROW;
        self.kinds.extend(kinds);
        self.batches.push(rows);
    }
}
