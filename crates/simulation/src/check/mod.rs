//! Compares what the sinks hold with what the database did. An error says which guarantee was broken.

mod tables;
mod topic;

pub use tables::tables;
pub use topic::topic;
