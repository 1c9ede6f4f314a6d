//! Runs any operator: its queues, its watermarks, its late rows and its checkpoints.
//!
//! From the top down: `running` has the [`Runner`], which runs a `program`. The `encoder` reads a batch as an `input`
//! plan says, and puts its changes in a `queue`. The `worker` is the loop that gives them to the operator. `progress` is
//! what a checkpoint holds beside the store.

mod encoder;
mod input;
mod program;
mod progress;
mod queue;
mod recount;
mod running;
mod worker;

pub use input::InputPlan;
pub use program::Program;
pub use progress::StoredOperator;
pub use running::{EarlierRows, Runner, RunnerCheckpoint};
pub use worker::BoxedOperator;
