//! The `join` block: a table join, an interval join or an as-of join of two tables.
//!
//! `rule` reads the block, and `compile` fits it to the two tables, whose names and key `tables` resolves. It is run by
//! `table_join`, which keeps each `side` whole, by `interval` or by `as_of`, which keeps the `versions` of its right
//! rows. All of them test the `condition` of `on`, and make their results by `pairing`.

mod as_of;
mod compile;
mod condition;
mod interval;
mod pairing;
mod rule;
mod side;
mod table_join;
mod tables;
mod versions;

pub use rule::{JoinKind, JoinRule, JoinType, TYPE};
pub use tables::JoinedTables;

const LEFT: usize = 0;
const RIGHT: usize = 1;
