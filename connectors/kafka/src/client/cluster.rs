//! How to reach the brokers, for a source or a sink.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{FlinkTable, Options, Problem, Secret, Shard, closest};
use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaConfRes;

use super::jaas::Jaas;
use super::security;
use super::token::{self, Tokens};

const PREFIX: &str = "properties.";
const BROKERS: &str = "properties.bootstrap.servers";
const JVM_TUNING: &[&str] = &["properties.buffer.memory", "properties.max.block.ms", "properties.max.poll.records"];
/// The delivery guarantees rest on these, so the file must not set them.
const RESERVED: &[&str] =
    &["enable.idempotence", "isolation.level", "delivery.report.only.error", "enable.auto.commit"];
/// These are only used to suggest a name in place of a misspelt one.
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

#[derive(Debug, Clone)]
pub struct Cluster {
    pipeline: String,
    pub shard: Option<Shard>,
    pub brokers: String,
    /// The file's properties, by librdkafka's names. Any of them may be a secret.
    pub properties: BTreeMap<String, Secret>,
    /// It is `None` unless the brokers take tokens.
    pub tokens: Option<Arc<Tokens>>,
}

impl Cluster {
    /// Reads every key that starts with `properties.`, except for `caller_keys`, which the caller reads.
    pub fn read(options: &mut Options, pipeline: &str, caller_keys: &[&str]) -> Self {
        let brokers = read_brokers(options).unwrap_or_default();
        options.ignore(JVM_TUNING);
        let mut properties = read_properties(options, caller_keys);
        let jaas = Jaas::read(options);
        security::read(options, &mut properties, jaas.as_ref());
        let tokens = token::read(options, &mut properties, jaas.as_ref(), &brokers).map(Arc::new);
        Self { pipeline: pipeline.to_owned(), shard: None, brokers, properties, tokens }
    }

    /// The pipeline's name on the cluster, which is the same in every shard. It is also the pipeline's consumer group.
    pub fn base_name(&self) -> String {
        format!("pipeline.{}", self.pipeline)
    }

    /// Makes a name differ from that of the other shards, if there are any.
    pub fn with_shard_label(&self, name: &str) -> String {
        match self.shard {
            Some(shard) => format!("{name}.{}", shard.label()),
            None => name.to_owned(),
        }
    }

    /// The properties are left out, since they may be secrets.
    pub fn flink_table(&self, topic: &str) -> Result<FlinkTable, String> {
        if self.brokers.is_empty() {
            return Err("brokers whose `${...}` has no value here".to_owned());
        }
        let table = FlinkTable { left_out: self.properties.keys().cloned().collect(), ..FlinkTable::default() };
        Ok(table.with("connector", "kafka").with("topic", topic).with(BROKERS, &self.brokers))
    }
}

/// Returns `None` if the key is missing, or if its `${...}` has no value here.
fn read_brokers(options: &mut Options) -> Option<String> {
    let written = options.require(BROKERS, "localhost:9092").written(BROKERS)?;
    if written.is_unresolved {
        return None;
    }

    let brokers = written.text.replace(' ', "");
    if brokers.trim().is_empty() || brokers.contains('@') {
        let problem = Problem::error(format!("`{BROKERS}` has a value that it cannot take"));
        options.report(BROKERS, problem.fix("write HOST:PORT"));
    }
    Some(brokers)
}

/// Reads the properties that go to librdkafka as they are.
fn read_properties(options: &mut Options, caller_keys: &[&str]) -> BTreeMap<String, Secret> {
    let mut properties = BTreeMap::new();
    for key in options.keys_with_prefix(PREFIX) {
        let is_read_elsewhere = caller_keys.contains(&key) || security::reads(key) || token::reads(key);
        if key == BROKERS || JVM_TUNING.contains(&key) || is_read_elsewhere {
            continue;
        }
        let Some(value) = options.secret(key) else { continue };

        let name = librdkafka_name(&key[PREFIX.len()..]);
        if let Some(problem) = property_problem(key, name, &value) {
            options.report(key, problem);
        } else {
            properties.insert(name.to_owned(), value);
        }
    }
    properties
}

/// The file may use Java's name for a property that librdkafka calls otherwise.
fn librdkafka_name(name: &str) -> &str {
    match name {
        "max.request.size" => "message.max.bytes",
        name => name,
    }
}

/// Asks librdkafka whether it takes a property. Its own message is not shown, because that repeats the value.
fn property_problem(key: &str, name: &str, value: &Secret) -> Option<Problem> {
    if RESERVED.contains(&name) {
        return Some(Problem::error(format!("`{key}` is set by the pipeline")).fix("remove it"));
    }

    match ClientConfig::new().set(name, value.expose()).create_native_config() {
        Ok(_) => None,
        Err(KafkaError::ClientConfig(RDKafkaConfRes::RD_KAFKA_CONF_UNKNOWN, ..)) => {
            let fix = match closest(name, COMMON_PROPERTIES.iter().copied()) {
                Some(guess) => format!("did you mean `properties.{guess}`?"),
                None => "use librdkafka's name for it".to_owned(),
            };
            Some(Problem::error(format!("unknown Kafka property `{key}`")).fix(fix))
        }
        Err(_) => {
            let problem = Problem::error(format!("`{key}` has a value that the Kafka client does not take"));
            Some(problem.fix("see librdkafka's CONFIGURATION.md for its values"))
        }
    }
}
