//! The `top` block: the first rows of each group, in a given order.
//!
//! `rule` reads and compiles it, and `operator` runs it. `order` makes the bytes by which rows sort.

mod operator;
mod order;
mod rule;

pub(crate) use order::Order;
pub(crate) use rule::Ranking;
pub use rule::{TYPE, TopRule};
