//! The Kafka source and the Kafka sink.

mod client;
mod registry;
mod sink;
mod source;

pub use sink::KafkaConfig;
pub use source::KafkaSourceConfig;
