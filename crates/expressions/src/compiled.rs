//! Evaluation, and the search for the rows that make it fail.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch, new_empty_array, new_null_array};
use datafusion_physical_expr::PhysicalExpr;
use datafusion_physical_expr::expressions::Column;
use pipeline_core::{ColumnType, LogicalType, Result};

use crate::SqlError;
use crate::kernel::{Cause, cause_of};

#[derive(Debug, Clone)]
pub struct Compiled {
    pub(crate) expr: Arc<dyn PhysicalExpr>,
    pub ty: ColumnType,
    pub nullable: bool,
    /// The inputs of its scope that it reads.
    pub inputs: BTreeSet<usize>,
    /// It may give another value for the same row.
    pub is_volatile: bool,
    /// How the source compares this text, if not byte by byte.
    pub comparison: Option<LogicalType>,
    /// See [`crate::Scope::compile_key`].
    pub drops_padding: bool,
    pub warnings: Vec<SqlError>,
}

pub struct Evaluated {
    /// NULL where a row failed.
    pub values: ArrayRef,
    /// Each failed row, in order, with a cause that holds no value.
    pub failures: Vec<(usize, Cause)>,
}

impl Compiled {
    /// The input that it passes on as it is, if it does.
    pub fn as_input(&self) -> Option<usize> {
        self.expr.downcast_ref::<Column>().map(Column::index)
    }

    /// `rows` has the inputs of its scope.
    pub fn evaluate(&self, rows: &RecordBatch) -> Result<Evaluated> {
        isolate(&self.ty, rows.num_rows(), &|start, length| {
            let part = if length == rows.num_rows() { rows } else { &rows.slice(start, length) };
            self.expr.evaluate(part).and_then(|values| values.into_array(length)).map_err(|error| cause_of(&error))
        })
    }
}

/// Computes a column with a function of a start and a length, which fails as a whole if one of those rows does.
pub fn isolate(
    ty: &ColumnType,
    rows: usize,
    compute: &dyn Fn(usize, usize) -> Result<ArrayRef, Cause>,
) -> Result<Evaluated> {
    let mut parts = Vec::new();
    let mut failures = Vec::new();
    let mut spans = Vec::from_iter((rows > 0).then_some((0, rows)));
    while let Some((start, length)) = spans.pop() {
        match compute(start, length) {
            Ok(values) => parts.push(values),
            Err(cause) if length == 1 => {
                failures.push((start, cause));
                parts.push(new_null_array(&ty.arrow(), 1));
            }
            Err(_) => spans.extend([(start + length / 2, length - length / 2), (start, length / 2)]),
        }
    }
    let values = match &parts[..] {
        [] => new_empty_array(&ty.arrow()),
        [whole] => whole.clone(),
        parts => arrow_select::concat::concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?,
    };
    Ok(Evaluated { values, failures })
}
