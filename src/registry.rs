//! The only file that names connectors.

use pipeline_plan::config::Connectors;
#[allow(unused_imports, reason = "only a build that lacks a connector uses these")]
use pipeline_plan::config::{DisabledConnector, Role};

/// Each line has a block's `type`, the cargo feature that it needs if any, and the function that reads the block's
/// options. That function's second argument is the pipeline's name.
macro_rules! connectors {
    (
        sources { $($source:literal $(if $source_feature:literal)? => $read_source:expr,)* }
        sinks { $($sink:literal $(if $sink_feature:literal)? => $read_sink:expr,)* }
    ) => {
        Connectors {
            sources: &[$($(#[cfg(feature = $source_feature)])? ($source, $read_source),)*],
            sinks: &[$($(#[cfg(feature = $sink_feature)])? ($sink, $read_sink),)*],
            disabled: &[
                $($(
                    #[cfg(not(feature = $source_feature))]
                    DisabledConnector { role: Role::Source, type_name: $source, feature: $source_feature },
                )?)*
                $($(
                    #[cfg(not(feature = $sink_feature))]
                    DisabledConnector { role: Role::Sink, type_name: $sink, feature: $sink_feature },
                )?)*
            ],
        }
    };
}

pub static CONNECTORS: Connectors = connectors! {
    sources {
        "postgres" if "postgres" => |options, name| Box::new(pipeline_postgres::PostgresConfig::read(options, name)),
        "mysql" if "mysql" => |options, _| Box::new(pipeline_mysql::MysqlConfig::read(options)),
        "mongodb" if "mongodb" => |options, _| Box::new(pipeline_mongodb::MongodbConfig::read(options)),
        "kafka" if "kafka" => |options, name| Box::new(pipeline_kafka::KafkaSourceConfig::read(options, name)),
        "kinesis" if "kinesis" => |options, _| Box::new(pipeline_kinesis::KinesisConfig::read(options)),
        "file" => |options, _| Box::new(pipeline_local::FileConfig::read(options)),
    }
    sinks {
        "kafka" if "kafka" => |options, name| Box::new(pipeline_kafka::KafkaSinkConfig::read(options, name)),
        "iceberg" if "iceberg" => |options, name| Box::new(pipeline_iceberg::IcebergConfig::read(options, name)),
        "paimon" if "paimon" => |options, _| Box::new(pipeline_paimon::PaimonConfig::read(options)),
        "postgres" if "postgres" => |options, name| Box::new(pipeline_postgres::read_sink(options, name)),
        "mysql" if "mysql" => |options, name| Box::new(pipeline_mysql::read_sink(options, name)),
        "elasticsearch" if "elasticsearch" => |options, name| Box::new(pipeline_elasticsearch::ElasticsearchConfig::read(options, name)),
        "print" => |_, _| Box::new(pipeline_local::Print::Lines),
        "blackhole" => |_, _| Box::new(pipeline_local::Print::Nothing),
    }
};
