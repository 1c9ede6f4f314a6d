//! The `deduplicate` block: the first or the last row of each key.
//!
//! `rule` reads and compiles it, and `operator` runs it on a table of inserts. On any other it is a [`crate::top`] of one.

mod operator;
mod rule;

pub use rule::{DeduplicateRule, Keep, TYPE};
