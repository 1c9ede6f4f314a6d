use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{Options, Place, Problem, Result, Secret, Sink, SinkConfig, SinkContext, TableId, TableSchema};
use pipeline_formats::ValueFormat;
use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use rdkafka::types::RDKafkaConfRes;
use uuid::Uuid;

use crate::markers;
use crate::sink::KafkaSink;

const LONGEST_TOPIC: usize = 249;
const DEFAULT_TRANSACTION_TIMEOUT_MS: u64 = 60_000;

/// Java's names, where librdkafka has another.
const JAVA_NAMES: &[(&str, &str)] = &[("max.request.size", "message.max.bytes")];
const JVM_TUNING: &[&str] = &["properties.buffer.memory", "properties.max.block.ms"];
/// Delivery rests on these.
const RESERVED: &[&str] =
    &["enable.idempotence", "isolation.level", "delivery.report.only.error", "enable.auto.commit"];

#[derive(Debug, Clone)]
pub struct KafkaConfig {
    pub(crate) pipeline: String,
    place: Place,
    pub(crate) brokers: String,
    /// In librdkafka's names. Any of them may be a secret.
    pub(crate) properties: BTreeMap<String, Secret>,
    pub(crate) format: ValueFormat,
    pub(crate) is_exactly_once: bool,
    pub(crate) transaction_timeout: Duration,
    pub(crate) sends_truncates: bool,
}

impl KafkaConfig {
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        let brokers = (options.require("properties.bootstrap.servers", "localhost:9092")).text_where(
            "properties.bootstrap.servers",
            |list| !list.trim().is_empty() && !list.contains('@'),
            "write HOST:PORT",
        );
        let formats = [("debezium-json", ValueFormat::DebeziumJson), ("json", ValueFormat::Json)];
        let format = options.choice("value.format", &formats).unwrap_or(ValueFormat::DebeziumJson);
        let guarantees = [("exactly-once", true), ("at-least-once", false)];
        let timeout = options.number("properties.transaction.timeout.ms", 1000..=i32::MAX as u64);
        let sends_truncates = options.flag("debezium-json.truncate-records.enabled").unwrap_or(false);
        if sends_truncates && format != ValueFormat::DebeziumJson {
            options.report(
                "debezium-json.truncate-records.enabled",
                Problem::error("only `debezium-json` has a record for TRUNCATE"),
            );
        }
        options.choice("key.format", &[("json", ())]);
        options.choice("partition.strategy", &[("hash-by-key", ())]);
        options.ignore(JVM_TUNING);
        let config = Self {
            pipeline: pipeline.to_owned(),
            place: options.place("type"),
            brokers: brokers.unwrap_or_default(),
            properties: read_properties(options),
            format,
            is_exactly_once: options.choice("sink.delivery-guarantee", &guarantees).unwrap_or(true),
            transaction_timeout: Duration::from_millis(timeout.unwrap_or(DEFAULT_TRANSACTION_TIMEOUT_MS)),
            sends_truncates,
        };
        options.refuse(&[
            "topic",
            "topic-column",
            "key-column",
            "value-column",
            "header-columns",
            "sink.custom-header",
        ]);
        options.refuse(&["sink.tableId-to-topic.mapping", "sink.add-tableId-to-header-enabled"]);
        options.refuse(&["debezium-json.", "canal-json.", "json."]);
        config
    }

    pub(crate) fn marker_topic(&self) -> String {
        format!("pipeline.{}.markers", self.pipeline)
    }

    pub(crate) fn table_problems<'a>(&self, tables: impl Iterator<Item = &'a TableSchema>) -> Vec<Problem> {
        let (mut problems, mut owners) = (Vec::new(), HashMap::new());
        for table in tables {
            let (id, topic) = (&table.id, topic_for(&table.id));
            // Kafka counts `.` and `_` as the same character in a name.
            if let Some(other) = owners.insert(topic.replace('.', "_"), id) {
                let problem = Problem::error(format!("tables {other} and {id} would share topic {topic}"));
                problems.push(problem.fix("leave one of them out of this sink's `tables`"));
            }
            if table.key.is_empty() && self.format == ValueFormat::Json {
                let problem =
                    Problem::error(format!("table {id} has no key, so `json` cannot express its updates and deletes"));
                problems.push(problem.fix("use `value.format: debezium-json`, or give the table a primary key"));
            }
        }
        problems
    }
}

fn read_properties(options: &mut Options) -> BTreeMap<String, Secret> {
    let mut properties = BTreeMap::new();
    let is_read = |key: &&str| {
        JVM_TUNING.contains(key) || matches!(*key, "properties.bootstrap.servers" | "properties.transaction.timeout.ms")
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

/// The table's id, with `_` for each character that Kafka does not allow.
pub(crate) fn topic_for(table: &TableId) -> String {
    let allowed = |character: char| character.is_ascii_alphanumeric() || matches!(character, '.' | '_' | '-');
    table
        .to_string()
        .chars()
        .map(|character| if allowed(character) { character } else { '_' })
        .take(LONGEST_TOPIC)
        .collect()
}

#[async_trait]
impl SinkConfig for KafkaConfig {
    fn decides(&self) -> bool {
        self.is_exactly_once
    }

    fn longest_wait(&self) -> Option<Duration> {
        // The rest of the timeout is for the queues to drain and for the commit.
        self.is_exactly_once.then_some(self.transaction_timeout / 3)
    }

    async fn inspect(&self, tables: &[Arc<TableSchema>], lineage: Option<Uuid>) -> Vec<Problem> {
        let mut problems = self.table_problems(tables.iter().map(|table| &**table));
        match markers::peek(self).await {
            Err(error) => problems.push(error.into()),
            Ok(Some(marker)) if Some(marker.lineage) != lineage => {
                let problem = marker.foreign(&format!("topic {}", self.marker_topic()), lineage);
                problems.push(problem.fix("restore the state; or, to deliver everything again, delete that topic"));
            }
            Ok(_) => {}
        }
        problems.into_iter().map(|problem| problem.at(self.place)).collect()
    }

    async fn connect(&self, _: SinkContext<'_>) -> Result<Box<dyn Sink>> {
        Ok(Box::new(KafkaSink::connect(self.clone()).await?))
    }
}
