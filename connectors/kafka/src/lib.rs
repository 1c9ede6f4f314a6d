//! The Kafka source and the Kafka sink.

mod client;
mod cluster;
mod identity;
mod registry;
mod security;
mod sink;
mod source;

pub use sink::KafkaConfig;
pub use source::KafkaSourceConfig;
