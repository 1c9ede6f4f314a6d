//! The Kafka source and the Kafka sink.
//!
//! `source` and `sink` do not know each other. Both reach the brokers through `client`.

mod client;
mod help;
mod sink;
mod source;

pub use sink::KafkaSinkConfig;
pub use source::KafkaSourceConfig;
