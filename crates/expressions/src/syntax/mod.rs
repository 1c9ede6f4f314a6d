//! Expressions as they are written, before any name or type is resolved.
//!
//! `parse` turns text into the trees of `tree`, `types` reads type names, and `columns` a table's columns. Stored digests depend on `canonical` and
//! `zone_use`, so the results of those two must never change.

mod canonical;
mod columns;
mod parse;
mod tree;
mod types;
mod zone_use;

pub(crate) use canonical::{interval_parts, type_text, unit_text};
pub use columns::{ColumnDefinition, parse_columns, parse_definitions};
pub use parse::{parse_expression, parse_list, parse_projection};
pub use tree::{Aggregate, Item, Syntax};
pub use types::parse_type;
pub use zone_use::name_suggests_time;
