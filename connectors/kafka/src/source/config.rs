//! The `source` block of type `kafka`.

use std::time::Duration;

use pipeline_api::{MemoryBudget, Options, Place, Problem, TableId};
use pipeline_formats::DeclaredTable;

use super::bounds::{self, Bound};
use crate::client::Cluster;
use crate::help;
use crate::registry::{RegistryConfig, RegistryUse};

pub const GROUP: &str = "properties.group.id";
pub const OFFSET_RESET: &str = "properties.auto.offset.reset";
pub const ISOLATION: &str = "properties.isolation.level";
const DEFAULT_DISCOVERY_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub struct Topic {
    pub name: String,
    /// The index of its table in [`KafkaSourceConfig::tables`].
    pub table: usize,
    pub place: Place,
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
    /// The tables that windows read. The list is empty unless this is a shard.
    pub(super) windowed: Vec<TableId>,
    pub(super) place: Place,
}

impl KafkaSourceConfig {
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        options.explain(help::CLIENT);
        options.explain(help::SOURCE);
        let mut topics = Vec::new();
        let tables = read_tables(options, &mut topics);
        options.choice(ISOLATION, &[("read_committed", ())]);

        let has_avro = tables.iter().any(DeclaredTable::is_avro);
        let resets = [("earliest", &Bound::Earliest), ("latest", &Bound::Latest)];
        Self {
            tables,
            topics,
            registry: RegistryConfig::read(options, if has_avro { RegistryUse::Needed } else { RegistryUse::Unused }),
            group: options.text(GROUP),
            start: Bound::read(options, &bounds::START).unwrap_or(Bound::Earliest),
            reset: options.choice(OFFSET_RESET, &resets).cloned(),
            end: Bound::read(options, &bounds::END),
            discovery_interval: options
                .duration("scan.topic-partition-discovery.interval")
                .unwrap_or(DEFAULT_DISCOVERY_INTERVAL),
            budget: MemoryBudget::default(),
            windowed: Vec::new(),
            place: options.place("type"),
            cluster: Cluster::read(options, pipeline, &[GROUP, OFFSET_RESET, ISOLATION]),
        }
    }

    /// Whether this instance reads the partitions of this number. Without shards, it reads all.
    pub(super) fn has_partition(&self, partition: usize) -> bool {
        self.cluster.shard.is_none_or(|shard| shard.has_partition(partition as u32))
    }

    pub(super) fn table_of(&self, topic: &Topic) -> &DeclaredTable {
        &self.tables[topic.table]
    }

    /// Whether the results are right only while each key of the topic stays in its partition.
    pub(super) fn needs_fixed_partitions(&self, topic: &Topic) -> bool {
        self.windowed.contains(self.table_of(topic).id())
    }
}

/// Reads `tables`, and adds the topics of each to `topics`.
fn read_tables(options: &mut Options, topics: &mut Vec<Topic>) -> Vec<DeclaredTable> {
    options.require("tables", "[{name: orders, topic: orders, columns: id BIGINT}]");
    let mut index = 0;
    let tables = options.blocks("tables", |options| {
        let table = DeclaredTable::read_for_topic(options);
        let words = options.require("topic", "orders").words("topic");
        let table = table?;
        if let Some(words) = words {
            add_topics(options, &words, index, topics);
        }
        index += 1;
        Some(table)
    });
    DeclaredTable::check_all(tables.iter(), options);
    tables
}

/// As in Flink, one word may hold several names with `;` between them.
fn add_topics(options: &mut Options, words: &[String], table: usize, topics: &mut Vec<Topic>) {
    if words.is_empty() {
        options.report("topic", Problem::error("`topic` names no topic").fix("name one"));
    }
    for name in words.iter().flat_map(|word| word.split(';')).map(str::trim) {
        if topics.iter().any(|topic| topic.name == name) {
            let problem = Problem::error(format!("topic {name} is read twice")).about(name);
            let fix = "declare it once; routes and windows can read its table several times";
            options.report("topic", problem.fix(fix));
        }
        topics.push(Topic { name: name.to_owned(), table, place: options.place("topic") });
    }
}
