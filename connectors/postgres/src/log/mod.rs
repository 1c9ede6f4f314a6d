//! The replication stream and its messages.
//!
//! - `replication` starts the stream and hands out what arrives. `receiver` is the thread behind it.
//! - `pgoutput` parses the messages.
//! - `oversized` stands in for a row that is too large to keep.
//! - `key` tells logged rows apart by their keys.

mod key;
pub mod oversized;
pub mod pgoutput;
mod receiver;
mod replication;

pub use key::{key_digest, values_key_digest};
pub use replication::Replication;
