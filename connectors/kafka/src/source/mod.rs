mod bounds;
mod config;
mod decoder;
mod queue;
mod reader;
mod resume;

pub use config::KafkaSourceConfig;
use reader::KafkaSource;
