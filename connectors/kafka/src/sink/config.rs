//! The `sink` block of type `kafka`.

use std::time::Duration;

use pipeline_api::{Options, Place, Problem, Shard, read_name_part};
use pipeline_formats::ValueFormat;

use super::record_config::RecordConfig;
use crate::client::Cluster;
use crate::help;

pub const TRANSACTION_TIMEOUT: &str = "properties.transaction.timeout.ms";
pub const REPAIR: &str = "topic.repair.enabled";
const TRUNCATE_RECORDS: &str = "debezium-json.truncate-records.enabled";
/// As a number of partitions or of replicas, this leaves the choice to the broker.
pub const BROKER_DEFAULT: i32 = -1;
/// This is librdkafka's default for `message.max.bytes`.
const DEFAULT_MAX_RECORD_BYTES: usize = 1_000_000;
const DEFAULT_TRANSACTION_TIMEOUT_MS: u64 = 60_000;

#[derive(Debug, Clone)]
pub struct KafkaSinkConfig {
    pub(super) cluster: Cluster,
    pub(super) place: Place,
    pub(super) max_record_bytes: usize,
    pub(super) records: RecordConfig,
    /// How many partitions a topic gets that the sink creates for data.
    pub(super) partitions: i32,
    /// How many replicas a topic gets that the sink creates.
    pub(super) replication: i32,
    pub(super) is_exactly_once: bool,
    pub(super) transaction_timeout: Duration,
    pub(super) sends_truncates: bool,
    /// A topic is read to find the rows that differ or are gone.
    pub(super) repairs_topics: bool,
}

/// An instance of this pipeline that has run with another number of shards.
pub struct OtherSplit {
    /// It is `None` for a run without shards.
    pub shard: Option<Shard>,
}

impl KafkaSinkConfig {
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        options.explain(help::CLIENT);
        options.explain(help::SINK);
        let name = match read_name_part(options, "marker.id") {
            Some(id) => format!("{pipeline}-{id}"),
            None => pipeline.to_owned(),
        };
        let cluster = Cluster::read(options, &name, &[TRANSACTION_TIMEOUT]);
        let max_bytes = cluster.properties.get("message.max.bytes").and_then(|bytes| bytes.expose().parse().ok());
        let records = RecordConfig::read(options, pipeline);
        let timeout_millis = options.number(TRANSACTION_TIMEOUT, 1000..=i32::MAX as u64);
        let sends_truncates = read_sends_truncates(options, &records);

        let partitions = options.number("topic.creation.partitions", 1..=100_000);
        let replication = options.number("topic.creation.replication-factor", 1..=100);
        let guarantees = [("exactly-once", true), ("at-least-once", false), ("none", false)];
        let is_exactly_once = options.choice("sink.delivery-guarantee", &guarantees).unwrap_or(true);
        let repairs_topics = options.flag(REPAIR).unwrap_or(true);
        options.refuse(&["debezium-json.", "canal-json.", "json."]);

        Self {
            cluster,
            place: options.place("type"),
            max_record_bytes: max_bytes.unwrap_or(DEFAULT_MAX_RECORD_BYTES),
            records,
            partitions: partitions.map_or(BROKER_DEFAULT, |count| count as i32),
            replication: replication.map_or(BROKER_DEFAULT, |count| count as i32),
            is_exactly_once,
            transaction_timeout: Duration::from_millis(timeout_millis.unwrap_or(DEFAULT_TRANSACTION_TIMEOUT_MS)),
            sends_truncates,
            repairs_topics,
        }
    }

    pub(super) fn marker_topic(&self) -> String {
        format!("{}.markers", self.cluster.with_shard_label(&self.cluster.base_name()))
    }

    /// Returns the instance whose marker topic this is, if that is this pipeline with another number of shards.
    pub(super) fn other_split(&self, topic: &str) -> Option<OtherSplit> {
        let label = topic.strip_prefix(&self.cluster.base_name())?.strip_suffix(".markers")?;
        let shard = if label.is_empty() { None } else { Some(Shard::from_label(label.strip_prefix('.')?)?) };

        let count = shard.map(|shard| shard.count);
        let own_count = self.cluster.shard.map(|shard| shard.count);
        if count == own_count { None } else { Some(OtherSplit { shard }) }
    }
}

fn read_sends_truncates(options: &mut Options, records: &RecordConfig) -> bool {
    let sends_truncates = options.flag(TRUNCATE_RECORDS).unwrap_or(false);
    let is_debezium_json =
        records.format == ValueFormat::DebeziumJson && records.connect.is_none() && !records.is_outbox();
    if sends_truncates && !is_debezium_json {
        let problem = Problem::error("only `debezium-json` has a record for TRUNCATE");
        options.report(TRUNCATE_RECORDS, problem.fix("remove it"));
    }
    sends_truncates
}
