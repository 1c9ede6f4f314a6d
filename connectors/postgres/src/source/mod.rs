//! The running source.
//!
//! - `open` brings it up, with `first_start` for a pipeline that has no position and `inherit` for a new shard.
//! - `reader` gives the log to the capture loop, and `capture` fits this source's types to that loop.
//! - `handler` applies each message, and `tracker` keeps the captured tables in step with the log and the catalog.
//! - `changes` collects a table's logged rows into a batch.
//! - `reread` replaces the placeholders of TOAST values.
//! - `heartbeat` and `poller` ask the server for what the log does not tell, and `watch` decides when the poller does.
//! - `finished` stands in for a source whose snapshot has ended in an earlier run.

mod capture;
mod changes;
mod finished;
mod first_start;
mod handler;
mod heartbeat;
pub mod inherit;
mod open;
mod poller;
mod reader;
mod reread;
mod tracker;
mod watch;

pub use open::open;
