//! The replication slot.
//!
//! - `lifecycle` finds, creates, advances and drops a slot.
//! - `continuity` tells whether a slot can still give the log from a checkpoint's position.
//! - `history` detects a server that has been restored from a copy of its files.
//! - `failover` lets a promoted standby go on, and detects when it cannot.
//! - `retention` measures the WAL that is kept, and keeps it for savepoints.
//! - `teardown` removes what the pipeline has made.

mod continuity;
pub mod failover;
pub mod history;
mod lifecycle;
pub mod retention;
pub mod teardown;

pub use continuity::{find_gap, origin};
pub use lifecycle::{
    Slot, advance, copy, create, drop, evict_predecessor, find, find_prepared_transaction, oldest_transaction,
};
