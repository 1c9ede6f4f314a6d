//! An operator at work, as its author sees it.
//!
//! `contract` has the [`Operator`] trait. `input` says what an operator wants of each row, and in which form it gets it.
//! `context` is what it works on: its state, its timers and its `results`.

mod context;
mod contract;
mod input;
mod results;

pub use context::Context;
pub use contract::{ChangeEnd, Expiry, Operator, OperatorProperties, Outcome, Recounting, StateHistory};
pub use input::{Argument, ArgumentUse, InputRow, InputSpec, KeyPart, Payload};
pub(crate) use results::BatchBuilder;
pub use results::{ResultBatch, Results};
