//! How to reach the brokers, for a source or a sink.

use std::collections::BTreeMap;

use pipeline_api::{FlinkTable, Options, Problem, Secret, Shard};
use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaConfRes;

const BROKERS: &str = "properties.bootstrap.servers";
/// Java's names, where librdkafka has another.
const JAVA_NAMES: &[(&str, &str)] = &[("max.request.size", "message.max.bytes")];
const JVM_TUNING: &[&str] = &["properties.buffer.memory", "properties.max.block.ms", "properties.max.poll.records"];
/// Delivery rests on these.
const RESERVED: &[&str] =
    &["enable.idempotence", "isolation.level", "delivery.report.only.error", "enable.auto.commit"];

#[derive(Debug, Clone)]
pub struct Cluster {
    pipeline: String,
    pub shard: Option<Shard>,
    pub brokers: String,
    /// In librdkafka's names. Any of them may be a secret.
    pub properties: BTreeMap<String, Secret>,
}

impl Cluster {
    /// The caller reads the properties that are its `own`.
    pub fn read(options: &mut Options, pipeline: &str, own: &[&str]) -> Self {
        let is_list = |list: &str| !list.trim().is_empty() && !list.contains('@');
        let brokers =
            options.require(BROKERS, "localhost:9092").written(BROKERS).filter(|written| !written.is_unresolved);
        let brokers = brokers.map(|written| written.text.replace(' ', ""));
        if brokers.as_deref().is_some_and(|brokers| !is_list(brokers)) {
            options.report(
                BROKERS,
                Problem::error(format!("`{BROKERS}` has a value that it cannot take")).fix("write HOST:PORT"),
            );
        }
        options.ignore(JVM_TUNING);
        Self {
            pipeline: pipeline.to_owned(),
            shard: None,
            brokers: brokers.unwrap_or_default(),
            properties: read_properties(options, own),
        }
    }

    /// Of the pipeline, in any shard. It is also its group.
    pub fn family(&self) -> String {
        format!("pipeline.{}", self.pipeline)
    }

    pub fn flink_table(&self, topic: &str) -> Result<FlinkTable, String> {
        let table = FlinkTable { left_out: self.properties.keys().cloned().collect(), ..FlinkTable::default() };
        let brokers = Some(&self.brokers)
            .filter(|brokers| !brokers.is_empty())
            .ok_or("brokers whose `${...}` has no value here")?;
        Ok(table.with("connector", "kafka").with("topic", topic).with(BROKERS, brokers))
    }

    /// `name` made this shard's own.
    pub fn own(&self, name: &str) -> String {
        self.shard.map_or_else(|| name.to_owned(), |shard| format!("{name}.{}", shard.label()))
    }
}

fn read_properties(options: &mut Options, own: &[&str]) -> BTreeMap<String, Secret> {
    let mut properties = BTreeMap::new();
    let is_read = |key: &&str| {
        JVM_TUNING.contains(key) || own.contains(key) || *key == BROKERS || crate::client::security::is_read(key)
    };
    for key in options.keys_with_prefix("properties.").into_iter().filter(|key| !is_read(key)) {
        let Some(value) = options.secret(key) else { continue };
        let name = &key["properties.".len()..];
        let name = JAVA_NAMES.iter().find(|(java, _)| *java == name).map_or(name, |(_, ours)| ours);
        // librdkafka's own message repeats the value.
        let problem = match ClientConfig::new().set(name, value.expose()).create_native_config() {
            _ if RESERVED.contains(&name) => Problem::error(format!("`{key}` is set by the pipeline")).fix("remove it"),
            Err(KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, ..)) => {
                let guess = pipeline_api::closest(name, COMMON_PROPERTIES.iter().copied());
                let fix = guess.map_or("use librdkafka's name for it".to_owned(), |name| {
                    format!("did you mean `properties.{name}`?")
                });
                Problem::error(format!("unknown Kafka property `{key}`")).fix(fix)
            }
            Err(_) => Problem::error(format!("`{key}` has a value that the Kafka client does not take"))
                .fix("see librdkafka's CONFIGURATION.md for its values"),
            Ok(_) => {
                properties.insert(name.to_owned(), value);
                continue;
            }
        };
        options.report(key, problem);
    }
    crate::client::security::read(options, &mut properties);
    properties
}

/// For suggestions only.
const COMMON_PROPERTIES: &[&str] = &[
    "acks",
    "batch.size",
    "bootstrap.servers",
    "client.id",
    "compression.type",
    "linger.ms",
    "max.request.size",
    "sasl.mechanism",
    "sasl.password",
    "sasl.username",
    "security.protocol",
    "ssl.ca.location",
    "transaction.timeout.ms",
];
