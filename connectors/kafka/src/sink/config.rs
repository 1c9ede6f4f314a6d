use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, ChangeMode, ColumnType, CommitMode, Contents, FlinkTable, Loss, Marker, Options, Place, Problem,
    Redelivery, Result, RowError, Shard, Sink, SinkConfig, SinkContext, SinkFlinkExport, SinkIdentity, SinkInspection,
    SinkProperties, SinkRewind, SinkSharding, SinkTable, SinkVerify, TableId, Warning,
};
use pipeline_formats::ValueFormat;
use uuid::Uuid;

use super::encoder::Encoder;
use super::record_config::Layout;
use super::{KafkaSink, admin, buffer, destinations, markers};
use crate::client::cluster::Cluster;
use crate::registry::Registry;
use pipeline_formats::connect::{ConnectEncoder, clashing_avro_names};

/// librdkafka's default for `message.max.bytes`.
const LARGEST_RECORD: usize = 1_000_000;
const TIMEOUT: &str = "properties.transaction.timeout.ms";
const DEFAULT_TRANSACTION_TIMEOUT_MS: u64 = 60_000;

#[derive(Debug, Clone)]
pub struct KafkaConfig {
    pub(crate) cluster: Cluster,
    place: Place,
    pub(crate) largest_record: usize,
    pub(crate) layout: Layout,
    /// Of the topics that it creates.
    pub(crate) partitions: i32,
    pub(crate) replication: i32,
    pub(crate) is_exactly_once: bool,
    pub(crate) transaction_timeout: Duration,
    pub(crate) sends_truncates: bool,
}

impl KafkaConfig {
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        let cluster = Cluster::read(options, pipeline, &[TIMEOUT]);
        let largest = cluster.properties.get("message.max.bytes").and_then(|bytes| bytes.expose().parse().ok());
        let layout = Layout::read(options, pipeline);
        let guarantees = [("exactly-once", true), ("at-least-once", false), ("none", false)];
        let timeout = options.number(TIMEOUT, 1000..=i32::MAX as u64);
        let sends_truncates = options.flag("debezium-json.truncate-records.enabled").unwrap_or(false);
        if sends_truncates
            && (layout.format != ValueFormat::DebeziumJson || layout.is_outbox() || layout.connect.is_some())
        {
            options.report(
                "debezium-json.truncate-records.enabled",
                Problem::error("only `debezium-json` has a record for TRUNCATE").fix("remove it"),
            );
        }
        let config = Self {
            cluster,
            place: options.place("type"),
            largest_record: largest.unwrap_or(LARGEST_RECORD),
            layout,
            partitions: options
                .number("topic.creation.partitions", 1..=100_000)
                .map_or(super::admin::DEFAULT_COUNT, |count| count as i32),
            replication: options
                .number("topic.creation.replication-factor", 1..=100)
                .map_or(super::admin::DEFAULT_COUNT, |count| count as i32),
            is_exactly_once: options.choice("sink.delivery-guarantee", &guarantees).unwrap_or(true),
            transaction_timeout: Duration::from_millis(timeout.unwrap_or(DEFAULT_TRANSACTION_TIMEOUT_MS)),
            sends_truncates,
        };
        options.refuse(&["debezium-json.", "canal-json.", "json."]);
        config
    }

    pub(crate) fn marker_topic(&self) -> String {
        format!("{}.markers", self.cluster.own(&self.cluster.family()))
    }

    /// The instance whose marker topic this is, if that is of this pipeline with another number of shards.
    fn other_split(&self, topic: &str) -> Option<Option<Shard>> {
        let label = topic.strip_prefix(&self.cluster.family())?.strip_suffix(".markers")?;
        let shard = if label.is_empty() { None } else { Some(Shard::from_label(label.strip_prefix('.')?)?) };
        (shard.map(|shard| shard.count) != self.cluster.shard.map(|shard| shard.count)).then_some(shard)
    }
}

#[async_trait]
impl SinkConfig for KafkaConfig {
    fn properties(&self) -> SinkProperties {
        // The rest of the timeout is for the queues to drain and for the commit.
        let deciding = CommitMode::Deciding { longest_wait: self.transaction_timeout / 3 };
        SinkProperties {
            commit_mode: if self.is_exactly_once { deciding } else { CommitMode::AtLeastOnce },
            contents: Contents::History,
            reads_hints: self.layout.connect.is_some(),
            writes_local_files: false,
            preferred_interval: None,
        }
    }

    fn can_retype(&self, _: &ColumnType, _: &ColumnType) -> bool {
        true
    }

    fn destination(&self) -> String {
        format!("Kafka{}", self.layout.describe_topics())
    }

    fn check(&self, tables: &[SinkTable]) -> Vec<Problem> {
        let mut problems = Vec::new();
        let mut owners = HashMap::new();
        for SinkTable { schema, change_mode, .. } in tables {
            let id = &schema.id;
            let topic = self.layout.topic(&schema.id);
            // Kafka counts `.` and `_` as the same character in a name.
            let other = owners.insert(topic.replace('.', "_"), id).filter(|_| self.layout.topic_column.is_none());
            if let Some(other) = other.filter(|other| !self.layout.is_shared(id) || !self.layout.is_shared(other)) {
                let problem = Problem::error(format!("tables {other} and {id} would share topic {topic}"));
                problems.push(problem.fix("give one another name with a `route`"));
            }
            if self.layout.registry.is_some() {
                let clash = |name| {
                    Problem::error(format!("Avro would give column `{name}` of {id} the name of another"))
                        .fix("rename it in a transform")
                };
                problems.extend(clashing_avro_names(schema).map(clash));
                let shared = || {
                    Problem::error(format!("{id} would share topic {topic}, and so its subjects in the registry"))
                        .fix("give it a topic of its own, with `topic.prefix` or a `route`")
                };
                problems.extend(self.layout.is_shared(id).then(shared));
            }
            if topic == self.marker_topic() {
                problems.push(Problem::error(format!("topic {topic} is the pipeline's own")).fix("choose another"));
            }
            let missing = |name: &String| {
                Problem::error(format!("table {id} has no column `{name}`"))
                    .fix(pipeline_api::did_you_mean(name, schema.names()))
            };
            problems.extend(self.layout.missing_columns(schema).map(missing));
            if schema.key.is_empty() && *change_mode != ChangeMode::Appends && self.layout.is_plain_json() {
                let problem =
                    Problem::error(format!("table {id} has no key, so `json` cannot express its updates and deletes"));
                problems.push(problem.fix("use `value.format: debezium-json`, or give the table a primary key"));
            }
        }
        problems.into_iter().map(|problem| problem.at(self.place)).collect()
    }

    fn screen(&self, batch: &ChangeBatch) -> Vec<RowError> {
        let encoder = std::cell::LazyCell::new(|| Encoder::without_origin(&self.layout, batch));
        let mut unfit = buffer::too_large(&self.layout, batch, &encoder, self.largest_record);
        if self.layout.connect.is_some() {
            unfit.extend(encoder.connect.iter().flat_map(ConnectEncoder::row_errors));
        }
        unfit.extend(self.layout.topic_column.iter().flat_map(|column| buffer::misdirected(column, &encoder)));
        unfit
    }

    async fn inspect(&self, tables: &[SinkTable], lineage: Option<Uuid>) -> SinkInspection {
        let peek = async {
            if let Some(registry) = &self.layout.registry {
                Registry::new(registry)?.check().await?;
            }
            markers::peek(self).await
        };
        let (existing, marker) = match peek.await {
            Ok(found) => found,
            Err(error) => {
                return SinkInspection {
                    problems: vec![Problem::from(error).at(self.place)],
                    ..SinkInspection::default()
                };
            }
        };
        let markers = self.marker_topic();
        let unmarked = (self.is_exactly_once && marker.is_none()).then(|| format!("topic {markers}"));
        let policy = match self.is_exactly_once && existing.contains(&markers) {
            true => admin::cleanup_policy(self, &markers).await,
            false => None,
        };
        let retention = policy.filter(|policy| policy.contains("delete")).map(|policy| {
            let message = format!(
                "topic {markers} has `cleanup.policy={policy}`, so retention can take the marker that a stopped pipeline needs"
            );
            let fix = format!("kafka-configs.sh --alter --topic {markers} --add-config cleanup.policy=compact");
            Problem::warning(Warning::MarkerRetention, message).fix(fix).at(self.place)
        });
        let foreign = marker.filter(|marker| Some(marker.lineage) != lineage).map(|marker| {
            let problem = marker.foreign(&format!("topic {}", self.marker_topic()), lineage);
            problem.fix("restore the state; or, to deliver everything again, delete that topic").at(self.place)
        });
        let other_split =
            existing.iter().filter(|topic| lineage.is_none() && self.other_split(topic).is_some()).min().map(|topic| {
                Problem::error(format!("topic {topic} shows that this pipeline has run with another number of shards"))
                    .fix("start from its savepoint; or, to deliver everything again, delete those marker topics")
                    .at(self.place)
            });
        let topics = tables
            .iter()
            .filter(|_| self.layout.topic_column.is_none())
            .map(|table| self.layout.topic(&table.schema.id))
            .chain(self.is_exactly_once.then(|| self.marker_topic()));
        let actions = std::collections::BTreeSet::from_iter(topics)
            .into_iter()
            .filter(|topic| !existing.contains(topic))
            .map(|topic| format!("create topic {topic}"))
            .collect();
        SinkInspection { problems: foreign.or(other_split).into_iter().chain(retention).collect(), unmarked, actions }
    }

    async fn connect(&self, context: SinkContext<'_>) -> Result<Box<dyn Sink>> {
        Ok(Box::new(KafkaSink::connect(self.clone(), context.budget).await?))
    }

    fn as_verifiable(&self) -> Option<&dyn SinkVerify> {
        if self.layout.is_outbox() || self.layout.registry.is_some() { None } else { Some(self) }
    }

    fn as_rewindable(&self) -> Option<&dyn SinkRewind> {
        Some(&Redelivery)
    }

    fn as_shardable(&self) -> Option<&dyn SinkSharding> {
        Some(self)
    }

    fn as_identifiable(&self) -> Option<&dyn SinkIdentity> {
        Some(self)
    }

    fn as_flink_export(&self) -> Option<&dyn SinkFlinkExport> {
        Some(self)
    }
}

#[async_trait]
impl SinkIdentity for KafkaConfig {
    async fn recognizes(&self, saved: &serde_json::Value) -> Result<bool> {
        destinations::recognizes(self, saved).await
    }

    async fn losses(&self, saved: &serde_json::Value) -> Result<Vec<Loss>> {
        destinations::losses(self, saved).await
    }
}

#[async_trait]
impl SinkVerify for KafkaConfig {
    fn render(&self, batch: &ChangeBatch, visit: pipeline_api::Visitor<'_, pipeline_api::SinkRow>) -> Result<()> {
        super::verify::spell(&self.layout, batch, visit)
    }

    async fn read_back(
        &self,
        table: &pipeline_api::TableSchema,
        visit: pipeline_api::Visitor<'_, pipeline_api::SinkRow>,
    ) -> Result<()> {
        tokio::task::block_in_place(|| super::verify::read_back(self, table, visit))
    }
}

impl SinkFlinkExport for KafkaConfig {
    fn flink_table(&self, SinkTable { schema, .. }: &SinkTable) -> Result<FlinkTable, String> {
        let layout = &self.layout;
        let id = &schema.id;
        let obstacles = [
            (layout.connect.is_some() || layout.format == ValueFormat::CanalJson, "this `value.format`"),
            (layout.is_outbox(), "`topic-column`, `key-column` and `value-column`"),
            (!layout.headers(id).is_empty() || !layout.header_columns.is_empty(), "headers"),
            (layout.is_shared(id), "`topic` and topic mappings, where `route` or `topic.prefix` would do"),
            (layout.is_all_to_zero, "`all-to-zero`"),
        ];
        obstacles.into_iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, what)| Err(what))?;
        let topic = layout.topic(id);
        let key = schema.key_columns().map(|column| column.name.as_str()).collect::<Vec<_>>();
        let format = if layout.is_plain_json() { "json" } else { "debezium-json" };
        let mut table = self.cluster.flink_table(&topic)?.with("value.format", format);
        table = table.with(&format!("value.{format}.encode.decimal-as-plain-number"), true);
        if self.is_exactly_once {
            table = table
                .with("sink.delivery-guarantee", "exactly-once")
                .with(TIMEOUT, self.transaction_timeout.as_millis());
            table = table.with("sink.transactional-id-prefix", format!("{}.flink.{topic}", self.cluster.family()));
        }
        Ok(match &key[..] {
            [] => table,
            _ if layout.is_plain_json() => FlinkTable {
                has_primary_key: true,
                ..table.with("connector", "upsert-kafka").with("key.format", "json")
            },
            key => table.with("key.format", "json").with("key.fields", key.join(";")),
        })
    }
}

#[async_trait]
impl SinkSharding for KafkaConfig {
    fn for_shard(&self, shard: Shard) -> Box<dyn SinkConfig> {
        let mut config = self.clone();
        config.cluster.shard = Some(shard);
        Box::new(config)
    }

    async fn other_splits(&self) -> Result<Vec<(Option<Shard>, Marker)>> {
        let mut other = self.clone();
        let mut found = Vec::new();
        for shard in markers::peek(self).await?.0.iter().filter_map(|topic| self.other_split(topic)) {
            other.cluster.shard = shard;
            found.extend(markers::peek(&other).await?.1.map(|marker| (shard, marker)));
        }
        Ok(found)
    }

    async fn inherit(
        &self,
        _: &[&serde_json::Value],
        _: &std::collections::BTreeSet<TableId>,
        _: Uuid,
        _: &std::path::Path,
    ) -> Result<serde_json::Value> {
        Ok(serde_json::Value::Null)
    }
}
