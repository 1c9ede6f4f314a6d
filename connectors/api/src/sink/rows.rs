//! Rows as a sink holds them, for `verify`. A sink renders the source's rows in the same way, so the two can be compared.

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RowEffect {
    Add,
    /// It takes the place of any row with its key.
    Replace,
    /// No row with its key is left.
    Remove,
    /// One row with its values goes.
    Subtract,
    /// It was there and has been deleted. Only its version counts.
    Trace,
}

#[derive(Debug)]
pub struct SinkRow {
    /// One for each of the table's columns. `None` where the row is older than the column.
    pub cells: Vec<Option<String>>,
    pub effect: RowEffect,
    /// It differs whenever the row has been written anew, even with the same values. Of two rows that replace or remove one
    /// key, the one with the higher version counts.
    pub version: u64,
    /// The sink may hold the row on purpose although the source lacks it.
    pub may_be_kept: bool,
}
