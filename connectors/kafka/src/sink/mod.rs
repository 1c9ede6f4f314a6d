mod admin;
mod buffer;
mod config;
mod destinations;
mod encoder;
mod markers;
mod open_transactions;
mod produce_batch;
mod producer;
mod record_config;
mod verify;
mod writer;

pub use config::KafkaConfig;
use writer::KafkaSink;
