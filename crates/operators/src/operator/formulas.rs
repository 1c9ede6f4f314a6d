//! Evaluates expressions on rows that an operator puts together from its state.

use arrow_array::{RecordBatch, RecordBatchOptions};
use arrow_schema::SchemaRef;
use pipeline_api::{Column, ColumnBuilder, Result};
use pipeline_expressions::{Clock, Compiled, Evaluated, Scope};
use pipeline_state::bytes::Cursor;

use crate::cell;

/// A call costs some microseconds however few its rows are, so a scope should have only the columns that are read.
#[derive(Debug, Clone)]
pub struct Formulas {
    columns: Vec<Column>,
    schema: SchemaRef,
    clock: Clock,
    pub expressions: Vec<Compiled>,
}

impl Formulas {
    pub fn new(scope: &Scope, expressions: Vec<Compiled>) -> Self {
        Self { columns: scope.inputs().to_vec(), schema: scope.arrow(), clock: scope.clock.clone(), expressions }
    }

    pub fn may_read_zone(&self) -> bool {
        self.expressions.iter().any(Compiled::may_read_zone)
    }

    /// `cells` has `rows` rows, each with a cell for every input of the scope. A cell that does not fit its type is NULL.
    pub fn evaluate(&self, cells: &[u8], rows: usize) -> Result<Vec<Evaluated>> {
        let mut builders = Vec::from_iter(self.columns.iter().map(|column| ColumnBuilder::new(&column.ty)));
        let mut cells = Cursor::new(cells);
        for _ in 0..rows {
            for (builder, column) in builders.iter_mut().zip(&self.columns) {
                let _ = cell::push(builder, &column.ty, cell::next(&mut cells));
            }
        }
        let arrays = builders.iter_mut().map(ColumnBuilder::finish).collect::<Result<_, _>>()?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(self.schema.clone(), arrays, &options)?;
        self.clock.tick();
        self.expressions.iter().map(|expression| expression.evaluate(&batch)).collect()
    }
}
