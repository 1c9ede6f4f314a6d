//! The running source.
//!
//! - `open` brings it up, with `first_start` for a pipeline that has no position and `inherit` for a new shard.
//! - `reader` follows the log, and `capture` keeps the captured tables in step with it.
//! - `changes` collects a table's logged rows into a batch.
//! - `reread` replaces the placeholders of TOAST values.
//! - `heartbeat` and `watch` poll the server for what the log does not tell.
//! - `finished` stands in for a source whose snapshot has ended in an earlier run.

mod capture;
mod changes;
mod finished;
mod first_start;
mod heartbeat;
pub mod inherit;
mod open;
mod reader;
mod reread;
mod watch;

pub use open::open;
