//! An operator at work, as its author sees it.
//!
//! `contract` has the [`Operator`] trait. `input` says what an operator wants of each row, and in which form it gets it.
//! `context` is what it works on: its state, its timers and its `results`.
//!
//! Operators may also keep rows `in_order` of their times, evaluate `formulas` on what they have stored, and give only the
//! `net_changes` of a transaction. Those that pass rows on share a `row_layout`.

mod context;
mod contract;
mod formulas;
mod in_order;
mod input;
mod net_changes;
mod results;
mod row_layout;

pub use context::Context;
pub(crate) use context::Standing;
pub use contract::{ChangeEnd, Expiry, Operator, OperatorProperties, Outcome, Recounting, StateHistory};
pub use formulas::Formulas;
pub use in_order::{InOrder, WaitingRow};
pub use input::{Argument, ArgumentUse, InputRow, InputSpec, KeyPart, Payload, TablePayload, TableRow};
pub use net_changes::NetChanges;
pub(crate) use results::BatchBuilder;
pub use results::{ResultBatch, ResultChange, Results, Stamp, TimedRow};
pub use row_layout::RowLayout;
