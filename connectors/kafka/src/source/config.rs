use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use pipeline_api::{
    Change, ChangeMode, Declared, FlinkTable, FoundTable, Inspection, MemoryBudget, Options, Output, Place, Problem,
    Rereading, Result, ShardAssignment, Source, SourceConfig, SourceContext, SourceFlinkExport, SourceLag,
    SourceProperties, SourceSharding, SourceState, TableId, TableProperties, did_you_mean,
};
use pipeline_formats::{DeclaredFormat, DeclaredTable};

use super::KafkaSource;
use super::bounds::{self, Bound};
use super::resume::{self, State};
use crate::client::cluster::Cluster;
use crate::client::{REQUEST_TIMEOUT, blocking};
use crate::registry::RegistryConfig;

#[derive(Debug, Clone)]
pub struct Topic {
    pub name: String,
    /// An index of the tables.
    pub table: usize,
    place: Place,
}

#[derive(Debug, Clone)]
pub struct KafkaSourceConfig {
    pub(super) cluster: Cluster,
    pub(super) tables: Vec<DeclaredTable>,
    pub(super) topics: Vec<Topic>,
    pub(super) registry: Option<RegistryConfig>,
    pub(super) group: Option<String>,
    pub(super) start: Bound,
    /// Where a partition starts for which the group has no offset.
    pub(super) reset: Option<Bound>,
    pub(super) end: Option<Bound>,
    pub(super) discovery_interval: Duration,
    pub(super) budget: MemoryBudget,
    /// In a shard, the tables that windows read.
    windowed: Vec<TableId>,
    place: Place,
}

impl KafkaSourceConfig {
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        let group = "properties.group.id";
        let reset = "properties.auto.offset.reset";
        let mut topics = Vec::<Topic>::new();
        let mut count = 0..;
        let tables = options.require("tables", "[{name: orders, topic: orders, columns: id BIGINT}]").blocks(
            "tables",
            |options| {
                let declared = DeclaredTable::read_for_topic(options);
                let names = options.require("topic", "orders").words("topic");
                let declared = declared?;
                let table = count.next()?;
                for name in names.iter().flat_map(|names| names.iter().flat_map(|name| name.split(';'))).map(str::trim)
                {
                    if topics.iter().any(|topic| topic.name == name) {
                        let problem = Problem::error(format!("topic {name} is read twice")).about(name);
                        options.report(
                            "topic",
                            problem.fix("declare it once; routes and windows can read its table several times"),
                        );
                    }
                    topics.push(Topic { name: name.to_owned(), table, place: options.place("topic") });
                }
                if names.is_some_and(|names| names.is_empty()) {
                    options.report("topic", Problem::error("`topic` names no topic").fix("name one"));
                }
                Some(declared)
            },
        );
        DeclaredTable::check_all(tables.iter(), options);
        options.choice("properties.isolation.level", &[("read_committed", ())]);
        Self {
            registry: RegistryConfig::read(options, tables.iter().any(|table| table.is_avro())),
            tables,
            topics,
            group: options.text(group),
            start: Bound::read(options, &bounds::START).unwrap_or(Bound::Earliest),
            reset: options
                .choice(reset, &[("earliest", true), ("latest", false)])
                .map(|is_early| if is_early { Bound::Earliest } else { Bound::Latest }),
            end: Bound::read(options, &bounds::END),
            discovery_interval: options
                .duration("scan.topic-partition-discovery.interval")
                .unwrap_or(Duration::from_secs(5)),
            budget: MemoryBudget::default(),
            windowed: Vec::new(),
            place: options.place("type"),
            cluster: Cluster::read(options, pipeline, &[group, reset, "properties.isolation.level"]),
        }
    }

    pub(super) fn has_partition(&self, partition: usize) -> bool {
        self.cluster.shard.is_none_or(|shard| shard.has_partition(partition as u32))
    }

    /// Whether the results are right only while each key of the topic stays in its partition.
    pub(super) fn is_pinned(&self, topic: &Topic) -> bool {
        self.windowed.contains(&self.tables[topic.table].schema.id)
    }

    fn problems(&self, saved: Option<State>) -> Result<Vec<Problem>> {
        let consumer = resume::consumer(self, 1)?;
        let counts = resume::partition_counts(&consumer)?;
        let missing = self.topics.iter().filter(|topic| !counts.contains_key(&topic.name));
        let problem = |topic: &Topic| {
            let known = counts.keys().filter(|name| !name.starts_with("__"));
            let problem =
                Problem::error(format!("there is no topic {}", topic.name)).about(&topic.name).at(topic.place);
            problem.fix(format!("create it; or {}", did_you_mean(&topic.name, known)))
        };
        let problems: Vec<Problem> = missing.map(problem).collect();
        if problems.is_empty() {
            resume::plan(self, &consumer, &counts, saved)?;
        }
        Ok(problems)
    }
}

#[async_trait]
impl SourceConfig for KafkaSourceConfig {
    async fn inspect(&self, saved: Option<&SourceState>) -> Inspection {
        let found = |table: &DeclaredTable| FoundTable {
            schema: table.schema.clone(),
            estimated_rows: None,
            old_rows_fix: None,
        };
        let mut inspection = Inspection { tables: self.tables.iter().map(found).collect(), ..Inspection::default() };
        let config = self.clone();
        let saved = saved.cloned().unwrap_or_default();
        let problems = blocking(move || config.problems(State::load(&saved)?)).await;
        let outcome = problems.map(|problems| inspection.problems = problems);
        inspection.conclude(outcome, self.place)
    }

    async fn open(&self, context: SourceContext<'_>) -> Result<Box<dyn Source>> {
        let config = Arc::new(Self { budget: context.budget, ..self.clone() });
        let saved = State::load(context.saved)?;
        Ok(Box::new(blocking(move || KafkaSource::open(config, saved)).await?))
    }

    fn abandon_log(&self, saved: &SourceState) -> Result<SourceState> {
        let Some(mut state) = State::load(saved)? else { return Ok(saved.clone()) };
        state.details.skips_gaps = true;
        state.store()
    }

    fn properties(&self) -> SourceProperties {
        SourceProperties { product: "", rereading: Rereading::Never, is_bounded: self.end.is_some() }
    }

    fn table_properties(&self, table: &TableId) -> TableProperties {
        TableProperties { key_fields: self.key_fields(table), ..TableProperties::of(self.change_mode(table)) }
    }

    fn as_lag(&self) -> Option<&dyn SourceLag> {
        Some(self)
    }

    fn as_shardable(&self) -> Option<&dyn SourceSharding> {
        Some(self)
    }

    fn as_flink_export(&self) -> Option<&dyn SourceFlinkExport> {
        Some(self)
    }

    fn declared(&self) -> Declared<'_> {
        Declared::Tables(self.tables.iter().map(|table| table.schema.clone()).collect())
    }

    fn identity(&self) -> String {
        "Kafka topics".to_owned()
    }

    fn locate(&self, _: &TableId, change: &Change) -> String {
        let topic = self.topics.get((change.transaction >> 32) as usize).map_or("", |topic| &topic.name);
        format!("topic {topic}, partition {}, offset {}", change.transaction as u32, change.position)
    }

    async fn sample(&self, _: &[TableId], rows: usize, output: &mut dyn Output) -> Result<()> {
        let config = Arc::new(Self { start: Bound::Earliest, end: Some(Bound::Latest), group: None, ..self.clone() });
        let mut source = blocking(move || KafkaSource::open(config, None)).await?;
        source.limit_to(rows);
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        while !source.step(output, deadline).await?.finished && Instant::now() < deadline {}
        Ok(())
    }
}

#[async_trait]
impl SourceLag for KafkaSourceConfig {
    async fn log_status(&self, position: &serde_json::Value) -> Result<pipeline_api::LogStatus> {
        let config = self.clone();
        let nexts = serde_json::from_value::<Option<resume::Offsets>>(position.clone())?;
        let Some(nexts) = nexts else { return Ok(Default::default()) };
        blocking(move || {
            let consumer = resume::consumer(&config, 1)?;
            let mut behind = 0;
            for (topic, count) in
                resume::partition_counts(&consumer)?.iter().filter(|(topic, _)| nexts.contains_key(*topic))
            {
                let heads = Bound::Latest.resolve(&consumer, topic, *count, None)?;
                let nexts = nexts[topic].iter().chain(std::iter::repeat(&0));
                let own = heads.iter().zip(nexts).enumerate().filter(|(partition, _)| config.has_partition(*partition));
                behind += own.map(|(_, (head, next))| (head - next).max(0) as u64).sum::<u64>();
            }
            Ok(pipeline_api::LogStatus { lag_records: Some(behind), ..Default::default() })
        })
        .await
    }
}

#[async_trait]
impl SourceSharding for KafkaSourceConfig {
    fn for_shard(&self, assignment: &ShardAssignment) -> Box<dyn SourceConfig> {
        let mut config = self.clone();
        config.cluster.shard = Some(assignment.shard);
        config.windowed = assignment.windowed.clone();
        Box::new(config)
    }

    async fn check_inherit(&self, formers: &[SourceState]) -> Result<()> {
        resume::inherit(formers).map(drop)
    }

    async fn inherit(&self, formers: &[SourceState]) -> Result<SourceState> {
        resume::inherit(formers)
    }
}

impl KafkaSourceConfig {
    fn key_fields(&self, table: &TableId) -> Vec<String> {
        let declared = self.tables.iter().filter(|declared| declared.schema.id == *table);
        declared
            .flat_map(|table| table.key_fields.iter().map(|&index| table.schema.columns[index].name.clone()))
            .collect()
    }
}

impl SourceFlinkExport for KafkaSourceConfig {
    fn flink_table(&self, id: &TableId) -> Result<FlinkTable, String> {
        let index =
            self.tables.iter().position(|table| table.schema.id == *id).ok_or("a table that is not declared")?;
        let format = match &self.tables[index] {
            DeclaredTable { format: DeclaredFormat::AvroConfluent, .. } => {
                return Err("`format: avro-confluent`".to_owned());
            }
            DeclaredTable { format: DeclaredFormat::DebeziumJson, .. } => "debezium-json",
            DeclaredTable { schema, .. } if schema.key.is_empty() => "json",
            _ => return Err("`format: json` with `primary-keys`".to_owned()),
        };
        let topics: Vec<_> =
            self.topics.iter().filter(|topic| topic.table == index).map(|topic| topic.name.as_str()).collect();
        let mut table = self
            .cluster
            .flink_table(&topics.join(";"))?
            .with("format", format)
            .with("properties.isolation.level", "read_committed");
        table = self.group.iter().fold(table, |table, group| table.with("properties.group.id", group));
        if let Some(reset) = &self.reset {
            table = table
                .with("properties.auto.offset.reset", if *reset == Bound::Earliest { "earliest" } else { "latest" });
        }
        self.end
            .iter()
            .try_fold(self.start.add_to(table, &bounds::START)?, |table, end| end.add_to(table, &bounds::END))
    }
}

impl KafkaSourceConfig {
    fn change_mode(&self, table: &TableId) -> ChangeMode {
        self.tables
            .iter()
            .find(|declared| declared.schema.id == *table)
            .map_or(ChangeMode::Changes, DeclaredTable::change_mode)
    }
}
