//! Narrows a pipeline to one of its shards, or says why it cannot be split.
//!
//! A database is split by its tables, and `ownership` says which shard has each. Kafka is split by its partitions, and
//! `partition_keys` checks that windows stay right then. `shared_tables` finds the tables that several shards would write.

mod narrow;
mod ownership;
mod partition_keys;
mod shared_tables;

pub use narrow::{folder, narrow};
pub use ownership::moved;
pub use shared_tables::check_tables;
