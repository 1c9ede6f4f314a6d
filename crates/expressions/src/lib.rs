//! SQL expressions in Flink CDC's dialect, with standard SQL's meaning.
//!
//! Text is parsed into a [`Syntax`]. A [`Scope`] checks its types and turns it into DataFusion's physical expressions,
//! which evaluate whole Arrow columns. DataFusion's own SQL planner is left out: it compares text with numbers, lets
//! integers wrap around, and puts values in its errors.
//!
//! Each module uses only those above it:
//!
//! - `error`: what is wrong with an expression, and why a row fails.
//! - `syntax`: parsing, and the canonical text that stored digests are made of.
//! - `time`: time zones, the clock and date patterns.
//! - `eval`: typed terms, casts and operators, and their evaluation.
//! - `functions`: the SQL functions.
//! - `compile`: from a syntax tree and a scope to something that can be evaluated.
//! - `option`: an option of the pipeline file that holds SQL.
//! - `user`: the functions that the file defines, which `syntax` and `compile` also refer to.
//! - [`flink`]: an expression as Flink SQL, for `export`.
//!
//! This crate logs nothing, since an expression may hold a secret.

mod compile;
mod error;
mod eval;
pub mod flink;
mod functions;
mod option;
mod syntax;
#[cfg(test)]
mod tests;
mod time;
mod user;

pub use compile::Scope;
pub use error::SqlError;
pub use eval::compiled::{Comparison, Compiled, Evaluated, isolate};
pub use eval::numbers::operand_type;
pub use functions::registry::AGGREGATES;
pub use option::{Dialect, Sql};
pub use syntax::{
    Aggregate, ColumnDefinition, Item, OrderTerm, RowChoice, RowReference, Syntax, parse_columns, parse_definitions,
    parse_expression, parse_list, parse_order, parse_projection, parse_type,
};
pub use time::{Clock, Zone};
