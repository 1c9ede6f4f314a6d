//! From a pipeline file to a plan.

pub mod check;
pub mod config;
pub mod plan;
pub mod shard;
