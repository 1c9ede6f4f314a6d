//! Evaluation, and the search for the rows that make it fail.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::collections::BTreeSet;
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch, new_empty_array, new_null_array};
use datafusion_expr::Operator;
use datafusion_physical_expr::expressions::{BinaryExpr, Column};
use datafusion_physical_expr::{PhysicalExpr, split_conjunction};
use pipeline_core::{Code, ColumnType, Error, LogicalType, Result};

use super::failure::{OUT_OF_TIME, cause_of};
use crate::error::{Cause, SqlError};

/// A function that never ends would otherwise take its whole limit for each row of a batch.
const MAX_TIMEOUTS: usize = 5;

/// An expression whose names and types have been resolved in a [`crate::Scope`].
#[derive(Debug, Clone)]
pub struct Compiled {
    pub(crate) expr: Arc<dyn PhysicalExpr>,
    pub ty: ColumnType,
    pub nullable: bool,
    /// The indexes of the scope's inputs that the expression reads.
    pub inputs: BTreeSet<usize>,
    /// The expression may give another value for the same row.
    pub is_volatile: bool,
    /// How the source compares this text, if it does not compare byte by byte.
    pub comparison: Option<LogicalType>,
    /// The expression is a key whose trailing spaces, or zeros after the point, are removed. See [`crate::Scope::compile_key`].
    pub drops_padding: bool,
    pub warnings: Vec<SqlError>,
}

/// The result of an expression for a batch.
pub struct Evaluated {
    /// The value of a row that failed is NULL.
    pub values: ArrayRef,
    /// The index of each row that failed, in order, with a cause that quotes no value.
    pub failures: Vec<(usize, Cause)>,
}

/// Two inputs, by their indexes, and the orders of the first to the second for which their comparison is true.
#[derive(Debug, Clone, PartialEq)]
pub struct Comparison {
    pub inputs: [usize; 2],
    pub orders: &'static [Ordering],
}

impl Compiled {
    /// Whether it turns an instant into a local time or back, and so depends on the scope's time zone.
    pub fn may_read_zone(&self) -> bool {
        super::kernel::may_read_zone(&self.expr)
    }

    /// Returns its parts, if the expression is an AND of comparisons of unchanged inputs.
    pub fn as_comparisons(&self) -> Option<Vec<Comparison>> {
        let mut comparisons = Vec::new();
        for part in split_conjunction(&self.expr) {
            let part = part.downcast_ref::<BinaryExpr>()?;
            let orders: &[Ordering] = match part.op() {
                Operator::Eq => &[Equal],
                Operator::NotEq => &[Less, Greater],
                Operator::Lt => &[Less],
                Operator::LtEq => &[Less, Equal],
                Operator::Gt => &[Greater],
                Operator::GtEq => &[Greater, Equal],
                _ => return None,
            };
            let [left, right] = [part.left(), part.right()].map(|side| side.downcast_ref::<Column>());
            comparisons.push(Comparison { inputs: [left?.index(), right?.index()], orders });
        }
        Some(comparisons)
    }

    /// Whether the source has a number where this has text.
    pub fn is_number_in_text(&self) -> bool {
        matches!(self.comparison, Some(LogicalType::Numeric(_)))
    }

    /// Returns the input's index, if the expression passes an input on unchanged.
    pub fn as_input(&self) -> Option<usize> {
        self.expr.downcast_ref::<Column>().map(Column::index)
    }

    /// The columns of `rows` must be the inputs of the scope that the expression was compiled in.
    pub fn evaluate(&self, rows: &RecordBatch) -> Result<Evaluated> {
        isolate(&self.ty, rows.num_rows(), &|start, length| {
            let part = if length == rows.num_rows() { rows } else { &rows.slice(start, length) };
            self.expr.evaluate(part).and_then(|values| values.into_array(length)).map_err(|error| cause_of(&error))
        })
    }
}

/// Computes a column, and finds the rows that fail by bisection. `compute` takes the start and the length of a range of
/// rows, and fails as a whole if one of them does.
pub fn isolate(
    ty: &ColumnType,
    rows: usize,
    compute: &dyn Fn(usize, usize) -> Result<ArrayRef, Cause>,
) -> Result<Evaluated> {
    let mut parts = Vec::new();
    let mut failures = Vec::new();
    let mut timeouts = 0;
    let mut pending = Vec::new();
    if rows > 0 {
        pending.push(0..rows);
    }
    while let Some(range) = pending.pop() {
        match compute(range.start, range.len()) {
            Ok(values) => parts.push(values),
            Err(cause) if range.len() == 1 => {
                failures.push((range.start, cause));
                timeouts += usize::from(cause == OUT_OF_TIME);
                if timeouts == MAX_TIMEOUTS {
                    let error = Error::new(Code::BadValue, format!("for {timeouts} rows of one batch, {cause}"));
                    return Err(error.with_fix("make the WebAssembly function quicker, or filter those rows out"));
                }
                parts.push(new_null_array(&ty.arrow(), 1));
            }
            Err(_) => {
                // The first half goes on top, so that the parts come out in order.
                let middle = range.start + range.len() / 2;
                pending.push(middle..range.end);
                pending.push(range.start..middle);
            }
        }
    }

    let values = match &parts[..] {
        [] => new_empty_array(&ty.arrow()),
        [whole] => whole.clone(),
        parts => arrow_select::concat::concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?,
    };
    Ok(Evaluated { values, failures })
}
