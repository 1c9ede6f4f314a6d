//! Sends commands to a replica set's primary, through the official driver.
//!
//! - `address` reads the keys for the connection, and `connection` opens it.
//! - `cursor` reads a command's results in batches.
//! - `errors` gives the driver's errors our codes.
//! - `time` has the cluster time, which orders all writes.

mod address;
mod connection;
mod cursor;
mod errors;
mod time;

pub use address::Address;
pub use connection::Connection;
pub use cursor::{Batch, Cursor};
pub use errors::bad_reply;
pub use time::ClusterTime;
