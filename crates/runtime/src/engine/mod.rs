//! Runs a pipeline: one session after another, each recovering from the last checkpoint.
//!
//! From the top down: `execute` retries sessions, `session` is the loop of one, `start` opens its `stream` of source,
//! flow and `sinks`, `checkpoints` begins each checkpoint, and `commit` finishes it beside the loop.
//! `heartbeat` keeps the state's lease, and
//! `table_errors` keeps one table's error from stopping the others.

mod ahead;
mod backoff;
mod cadence;
mod checkpoints;
mod commit;
mod copies;
mod execute;
mod heartbeat;
mod progress;
mod run;
mod session;
mod sinks;
mod spooled_event;
mod spools;
mod start;
mod stream;
mod table_errors;

pub(crate) use backoff::Backoff;
pub(crate) use cadence::Cadence;
pub use run::{NewSecrets, Reached, Run};
pub(crate) use sinks::{Progress, refused_renames, reply_of};
