//! The source for Amazon Kinesis Data Streams.
//!
//! - `config` reads the source's block, and `connector` answers the engine's questions about it.
//! - `client` sends the requests, and `api` has those that the source needs.
//! - `state` is the source's part of a checkpoint, and `stream` compares it with a stream's shards.
//! - `reader` is the open source. It has each shard's next records fetched by `fetch`, and made rows by `decoder`.
//! - `aggregation` unpacks the records of Amazon's producer library.

mod aggregation;
mod api;
mod client;
mod config;
mod connector;
mod decoder;
mod fetch;
mod help;
mod reader;
mod state;
mod stream;

pub use config::KinesisConfig;
