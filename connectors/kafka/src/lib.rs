//! The Kafka sink.

mod admin;
mod client;
mod config;
mod markers;
mod producer;
mod sink;

pub use config::KafkaConfig;
