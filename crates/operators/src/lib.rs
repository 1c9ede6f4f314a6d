//! What a pipeline computes: transforms, watermarks and operators.
//!
//! An operator reads one or more tables and makes another. Each has a folder, such as [`window`] and [`join`], in which it
//! implements two traits, and an entry in [`OPERATOR_TYPES`].
//!
//! - [`rule`] has the first trait, for an operator as the file gives it, and reads and compiles what all blocks share.
//! - [`operator`] has the second, for an operator at work on its state, its timers and its results.
//! - [`runner`] does the rest for all of them: queues, watermarks, late rows and checkpoints.
//!
//! They build on [`cell`] for values as bytes, [`time`] for event time, and [`failure`] for rows that cannot be delivered.

pub mod cell;
pub mod deduplicate;
pub mod failure;
mod help;
pub mod join;
pub mod operator;
pub mod pattern;
pub mod rule;
pub mod runner;
pub mod time;
pub mod top;
pub mod transform;
pub mod watermark;
pub mod window;

/// Every operator that a file may use. Their blocks are read in this order.
pub const OPERATOR_TYPES: &[rule::OperatorType] =
    &[window::TYPE, join::TYPE, deduplicate::TYPE, top::TYPE, pattern::TYPE];
