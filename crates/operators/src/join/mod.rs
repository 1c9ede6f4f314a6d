//! The `join` block: an interval join of two tables.
//!
//! `rule` reads and compiles it, and `operator` runs it.

mod operator;
mod rule;

pub use rule::{JoinRule, JoinType, TYPE};
