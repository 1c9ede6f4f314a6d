//! The running sink.
//!
//! - `connection` takes the engine's calls, and bounds the memory of all tables together.
//! - `destination` applies the events to one table.
//! - `rebuild` begins and ends that table's rebuilds.
//! - `writer` writes the files of one of that table's origins.

mod connection;
mod destination;
mod rebuild;
mod writer;

pub use connection::IcebergSink;
