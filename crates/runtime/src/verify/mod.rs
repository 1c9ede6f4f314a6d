//! Compares what the sinks hold with the source after its transforms and steps.
//!
//! A round reads the source, waits until a running pipeline has delivered all that the read could see, and then reads the
//! sinks. If no change to a key reached a sink between two rounds, the second read of the source must agree with it.

mod comparison;
mod expected;
mod ledger;
mod repair;
mod rounds;

pub use comparison::{Difference, Verdict};
pub use ledger::Fault;
pub use rounds::{Verification, verify};
