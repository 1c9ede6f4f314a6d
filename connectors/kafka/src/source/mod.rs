//! The Kafka source.
//!
//! - `config` reads the source's block, with its `topics`, and `bounds` for where reading starts and ends.
//! - `connector` answers the engine's questions about that block. `lag`, `replay`, `sharding` and `flink` add the optional
//!   abilities. `sample` looks at some records, to find the columns that the file does not give.
//! - `state` is the source's part of a checkpoint, and `resume` compares it with what the brokers hold.
//! - `reader` is the open source. It emits what `decoder` has taken from each partition's `queue`.
//! - `consumer` has the consumer's settings, and `group` commits offsets for lag tools.
//! - `periodic` runs the reader's checks in the background.
//! - `errors` has the errors that both a start and a running source can meet.

mod bounds;
mod config;
mod connector;
mod consumer;
mod decoder;
mod errors;
mod flink;
mod group;
mod lag;
mod periodic;
mod queue;
mod reader;
mod replay;
mod resume;
mod sample;
mod sharding;
mod state;
mod topics;

pub use config::KafkaSourceConfig;
