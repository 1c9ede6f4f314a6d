//! The Kafka source and the Kafka sink.

mod client;
mod cluster;
mod registry;
mod security;
mod sink;
mod source;

pub use sink::KafkaConfig;
pub use source::KafkaSourceConfig;
