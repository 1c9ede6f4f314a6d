//! The aggregates of a window.
//!
//! `function` reads a call such as `SUM(amount)`, and picks what computes it. An `accumulator` holds the running values
//! of one pane, and `aggregates` changes and reads it. Some functions keep `counted_values` in the store beside it.
//! `exact_sum`, `float_sum` and `wide_sum` are the three ways to add up. `spread` has the variance, and `lists` the
//! results that are made of counted values.

mod accumulator;
mod aggregates;
mod counted_values;
mod distinct_counts;
mod exact_sum;
mod float_sum;
mod function;
mod lists;
mod spread;
mod wide_sum;

pub use accumulator::Accumulator;
pub use aggregates::{Aggregates, Panes};
pub use function::{AggregateCall, Function, TypedFunction};
