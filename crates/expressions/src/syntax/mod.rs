//! Expressions as they are written, before any name or type is resolved.
//!
//! `parse` turns text into the trees of `tree`, `types` reads type names, and `columns` a table's columns.
//! `references` finds what an expression reads of the rows that a pattern has matched. Stored digests depend on `canonical`,
//! so its results must never change.

mod canonical;
mod columns;
mod parse;
mod references;
mod tree;
mod types;

pub(crate) use canonical::{interval_parts, type_text, unit_text};
pub use columns::{ColumnDefinition, parse_columns, parse_definitions};
pub use parse::{parse_expression, parse_list, parse_order, parse_projection};
pub use references::{RowChoice, RowReference};
pub use tree::{Aggregate, Item, OrderTerm, Syntax};
pub use types::parse_type;
