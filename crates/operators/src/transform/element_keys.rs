//! Finds the elements of one array that `primary-keys` does not tell apart. One would replace the other in a sink.

use ahash::AHashSet;
use arrow_row::{RowConverter, SortField};
use pipeline_api::{Op, Result, RowError};

use super::branch::Piece;
use crate::failure::Failure;

/// The keys so far of the array that is being unnested, which may take several pieces.
#[derive(Default)]
pub struct ElementKeys {
    /// The index of the array's change, and whether the array is that of its old row.
    array: Option<(u32, bool)>,
    keys: AHashSet<Box<[u8]>>,
}

impl ElementKeys {
    /// Keeps the first element of each key. A later one fails when it is new, and so is not deleted when it is old.
    pub fn remove_repeats(&mut self, piece: &mut Piece) -> Result<()> {
        let Piece { input, origins, transformed } = piece;
        let output = &transformed.batch;
        if output.schema.key.is_empty() {
            return Ok(());
        }
        let columns = Vec::from_iter(output.schema.key.iter().map(|&index| output.rows.column(index).clone()));
        let fields = columns.iter().map(|column| SortField::new(column.data_type().clone())).collect();
        let keys = RowConverter::new(fields)?.convert_columns(&columns)?;
        let are_old = Vec::from_iter(input.iter().map(|element| element.op == Op::Delete));

        let mut are_first = Vec::with_capacity(output.len());
        for (change, &element) in output.iter().zip(&transformed.origins) {
            let is_old = are_old[element as usize];
            let array = Some((origins[element as usize], is_old));
            if self.array != array {
                self.array = array;
                self.keys.clear();
            }
            let is_first = self.keys.insert(keys.row(change.key_row()).data().into());
            if !is_first && !is_old {
                transformed.failures.push(Failure::new(output, change, repeated_key(change.key_row())));
            }
            are_first.push(is_first);
        }

        let kept_origins = transformed.origins.iter().zip(&are_first).filter(|(_, is_first)| **is_first);
        transformed.origins = kept_origins.map(|(origin, _)| *origin).collect();
        transformed.batch = transformed.batch.filter(|index| are_first[index])?;
        Ok(())
    }
}

fn repeated_key(row: usize) -> RowError {
    let cause = "an earlier element of its array has the same key";
    let fix = "give `primary-keys` a column that tells them apart, leave it out, or unnest ARRAY_DISTINCT of the array";
    RowError { row, column: None, cause: cause.to_owned(), fix: Some(fix.to_owned()) }
}
