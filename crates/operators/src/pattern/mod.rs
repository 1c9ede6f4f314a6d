//! The `pattern` block: rows that follow each other in a given way, as with Flink's MATCH_RECOGNIZE.
//!
//! `rule` reads the block, whose `match` is a `sequence` of variables. `compile` fits it to a table, and `operator` runs it.
//! That keeps each `attempt` at a match, and reads the `references` of its expressions from the `rows` of the attempts.

mod attempt;
mod compile;
mod operator;
mod references;
mod rows;
mod rule;
mod sequence;

pub use rule::{AfterMatch, PatternRule, TYPE};
pub use sequence::Element;
