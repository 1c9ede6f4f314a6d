//! Writes a pipeline in the terms of another system.

pub mod flink;
pub mod kubernetes;
mod output;
mod secrets;
