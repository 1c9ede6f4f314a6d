//! Expressions as they are written, before any name or type is resolved.
//!
//! `parse` turns text into the trees of `tree`, and `types` reads type names. Stored digests depend on `canonical` and
//! `zone_use`, so the results of those two must never change.

mod canonical;
mod parse;
mod tree;
mod types;
mod zone_use;

pub(crate) use canonical::{interval_parts, type_text, unit_text};
pub use parse::{parse_columns, parse_expression, parse_list, parse_projection};
pub use tree::{Aggregate, Item, Syntax};
pub use types::parse_type;
pub use zone_use::name_suggests_time;
