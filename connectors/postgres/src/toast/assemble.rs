//! Puts the values that have been found, or placeholders, into the rows of a batch.

use std::ops::Range;

use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_select::interleave::interleave;
use pipeline_api::{Change, ChangeBatch, Changes, Code, ColumnBuilder, ColumnType, Error, Result};

use super::fetch::FetchedRows;
use crate::types::decode;

/// This is Debezium's word for a value that cannot be known.
const PLACEHOLDER: &str = "__debezium_unavailable_value";

// These are the indexes of the arrays that a column is interleaved from.
const FROM_PIECE: usize = 0;
const FROM_BATCH: usize = 1;
const FROM_FETCHED: usize = 2;
const FROM_PLACEHOLDER: usize = 3;

/// What one missing value becomes.
pub struct Substitution {
    /// The index of the change in the whole batch.
    pub change: usize,
    pub column: usize,
    pub value: Substitute,
}

#[derive(Clone, Copy)]
pub enum Substitute {
    /// The value in this row of the whole batch.
    Batch(usize),
    /// The value in this row of the fetched rows.
    Fetched(usize),
    Placeholder,
}

/// Cuts the changes in `range` out of the batch, and makes the substitutions in them. `columns` has every column that a
/// substitution is for, in the order in which `fetched` has them.
pub fn assemble(
    batch: &ChangeBatch,
    range: Range<usize>,
    columns: &[usize],
    fetched: Option<&FetchedRows>,
    substitutions: &[Substitution],
) -> Result<ChangeBatch> {
    let mut piece = batch.filter(|change| range.contains(&change))?;
    let Changes::Logged(changes) = &mut piece.changes else { return Ok(piece) };

    let mut arrays = piece.rows.columns().to_vec();
    for (ordinal, &column) in columns.iter().enumerate() {
        let placeholder = placeholder(&piece.schema.columns[column].ty)?;
        let fetched = fetched.map_or(&placeholder, |fetched| fetched.rows.column(ordinal));

        let mut indices: Vec<_> = (0..piece.rows.num_rows()).map(|row| (FROM_PIECE, row)).collect();
        for substitution in substitutions.iter().filter(|substitution| substitution.column == column) {
            let change = &mut changes[substitution.change - range.start];
            indices[change.key_row()] = match substitution.value {
                Substitute::Batch(row) => (FROM_BATCH, row),
                Substitute::Fetched(row) if fetched.is_valid(row) => (FROM_FETCHED, row),
                // A TOAST value is never NULL, so a NULL means that the row has gone or changed since.
                Substitute::Fetched(_) | Substitute::Placeholder => {
                    change.unknown_columns |= Change::column_bit(column);
                    (FROM_PLACEHOLDER, 0)
                }
            };
        }

        let sources: [&dyn Array; 4] =
            [arrays[column].as_ref(), batch.rows.column(column).as_ref(), fetched.as_ref(), placeholder.as_ref()];
        arrays[column] = interleave(&sources, &indices)?;
    }

    piece.rows = RecordBatch::try_new(piece.rows.schema(), arrays)?;
    Ok(piece)
}

/// An array of one row, which has the placeholder for this type.
fn placeholder(ty: &ColumnType) -> Result<ArrayRef> {
    let text = match ty {
        ColumnType::Text => PLACEHOLDER.to_owned(),
        ColumnType::Bytes => format!("\\x{}", hex::encode(PLACEHOLDER)),
        ColumnType::Array(element) if **element == ColumnType::Text => format!("{{{PLACEHOLDER}}}"),
        ColumnType::Array(_) => "{}".to_owned(),
        // Of the other types, only a decimal is ever stored out of line.
        _ => "NaN".to_owned(),
    };
    let mut column = ColumnBuilder::new(ty);
    decode::push(&mut column, Some(text.as_bytes())).map_err(|cause| Error::new(Code::Internal, cause))?;
    column.finish()
}
