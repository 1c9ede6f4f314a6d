//! An operator as the file gives it, and its way to a [`crate::runner::Program`].
//!
//! `contract` has the [`OperatorRule`] trait. `block` reads the options that all operators have, and `compile` compiles
//! what they all share. `groups` has the expressions that divide an input into groups.

mod block;
mod compile;
mod contract;
mod groups;

pub use block::{InputRule, OperatorBlock, OperatorType, OwnOptions};
pub use compile::BlockInputs;
pub use contract::{CompiledRule, EventTimeUse, InputTable, OperatorRule, RuleContext};
pub use groups::{Groups, compile_for_equality};
