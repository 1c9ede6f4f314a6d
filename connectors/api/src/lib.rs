//! The contracts between the engine and its connectors.
//!
//! A source implements [`SourceConfig`] and [`Source`], and a sink [`SinkConfig`] and [`Sink`]. Everything else is an
//! optional ability, such as [`SinkVerify`]. A command that needs an ability is refused for a connector without it.
//!
//! This crate also exports the shared types and the option reader, so that a connector needs no other crate of ours.

mod flink;
mod shard;
mod sink;
mod source;

pub use flink::FlinkTable;
pub use pipeline_core::*;
pub use pipeline_options::*;
pub use shard::{Shard, ShardAssignment};
pub use sink::*;
pub use source::*;

/// A callback that takes items one at a time, so that a long read needs no memory for them all.
pub type Visitor<'a, T> = &'a mut (dyn FnMut(T) -> Result<()> + Send);
