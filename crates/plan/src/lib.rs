//! Turns a pipeline file into a plan. Each module depends only on those that are listed before it.
//!
//! - [`config`] reads the file into a [`config::Pipeline`].
//! - [`plan`] works out what happens to each table, and remembers what has been delivered.
//! - [`shard`] narrows a pipeline to one of its shards.
//! - [`check`] tells what it can about a file with no server in reach.
//!
//! The crate names no connector. The binary hands it a [`config::Connectors`].

pub mod check;
pub mod config;
pub mod plan;
pub mod shard;
