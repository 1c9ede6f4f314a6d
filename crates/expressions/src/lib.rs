//! SQL expressions in Flink CDC's dialect, with standard SQL's meaning.
//!
//! Text is parsed into a [`Syntax`], and a [`Scope`] checks its types and turns it into DataFusion's physical expressions,
//! which evaluate whole Arrow columns. DataFusion's own SQL planner is left out: it compares text with numbers, lets
//! integers wrap around, and puts values in its errors.

mod bind;
mod cast;
mod compiled;
mod error;
pub mod flink;
mod functions;
mod kernel;
mod operators;
mod parse;
mod pattern;
mod scope;
mod sql;
mod term;
#[cfg(test)]
mod tests;
mod zone;

pub use compiled::{Compiled, Evaluated, isolate};
pub use error::SqlError;
pub use parse::{Aggregate, Item, Syntax, parse_columns, parse_expression, parse_list, parse_projection, parse_type};
pub use scope::{Clock, Scope};
pub use sql::Sql;
pub use zone::Zone;
