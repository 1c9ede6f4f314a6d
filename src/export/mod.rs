//! Writes a pipeline in the terms of another system.

pub mod flink;
mod flink_rules;
pub mod kubernetes;
mod secrets;
