//! The only file that names connectors.

use pipeline_api::{Options, SinkConfig, SourceConfig};

/// Reads a block's options. The second argument is the pipeline's name.
pub type Reader<Config> = fn(&mut Options, &str) -> Box<Config>;

pub const SOURCES: &[(&str, Reader<dyn SourceConfig>)] = &[
    ("postgres", |options, name| Box::new(pipeline_postgres::PostgresConfig::read(options, name))),
    ("mysql", |options, _| Box::new(pipeline_mysql::MysqlConfig::read(options))),
    ("kafka", |options, name| Box::new(pipeline_kafka::KafkaSourceConfig::read(options, name))),
    ("file", |options, _| Box::new(pipeline_local::FileConfig::read(options))),
];

pub const SINKS: &[(&str, Reader<dyn SinkConfig>)] = &[
    ("kafka", |options, name| Box::new(pipeline_kafka::KafkaConfig::read(options, name))),
    ("iceberg", |options, name| Box::new(pipeline_iceberg::IcebergConfig::read(options, name))),
    ("print", |_, _| Box::new(pipeline_local::Print)),
];
