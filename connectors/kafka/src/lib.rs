//! The Kafka source and the Kafka sink.
//!
//! `source` and `sink` do not know each other. Both reach the brokers through `client`, and a schema registry through
//! `registry`.

mod client;
mod help;
mod registry;
mod sink;
mod source;

pub use sink::KafkaSinkConfig;
pub use source::KafkaSourceConfig;
