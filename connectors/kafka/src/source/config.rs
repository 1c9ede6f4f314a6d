//! The `source` block of type `kafka`.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pipeline_api::{MemoryBudget, Options, Place, TableId, TableSchema, lock};
use pipeline_formats::DeclaredTable;

use super::bounds::{self, Bound};
use super::topics::{Topic, Topics};
use crate::client::Cluster;
use crate::help;
use pipeline_registry::RegistryConfig;

pub const GROUP: &str = "properties.group.id";
pub const OFFSET_RESET: &str = "properties.auto.offset.reset";
pub const ISOLATION: &str = "properties.isolation.level";
const DEFAULT_DISCOVERY_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub struct KafkaSourceConfig {
    pub(super) cluster: Cluster,
    pub(super) tables: Vec<DeclaredTable>,
    /// The latest columns of each table that follows its records. Every clone shares them.
    pub(super) found_schemas: Arc<Mutex<BTreeMap<TableId, Arc<TableSchema>>>>,
    pub(super) topics: Topics,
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
        let mut topics = Topics::default();
        let tables = read_tables(options, &mut topics);
        options.choice(ISOLATION, &[("read_committed", ())]);

        let resets = [("earliest", &Bound::Earliest), ("latest", &Bound::Latest)];
        Self {
            registry: RegistryConfig::read_for(options, &tables),
            tables,
            found_schemas: Arc::default(),
            topics,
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

    /// The table with the columns that it has now.
    pub(super) fn table(&self, index: usize) -> DeclaredTable {
        let mut table = self.tables[index].clone();
        if let Some(found) = lock(&self.found_schemas).get(table.id()) {
            table.schema = found.clone();
        }
        table
    }

    pub(super) fn current_tables(&self) -> impl Iterator<Item = DeclaredTable> {
        (0..self.tables.len()).map(|index| self.table(index))
    }

    pub(super) fn set_schema(&self, schema: Arc<TableSchema>) {
        lock(&self.found_schemas).insert(schema.id.clone(), schema);
    }

    /// The first of a topic's tables whose results are right only while each key stays in its partition.
    pub(super) fn windowed_table(&self, topic: &Topic) -> Option<&TableId> {
        topic.tables.iter().map(|&index| self.tables[index].id()).find(|id| self.windowed.contains(id))
    }
}

/// Reads `tables`, and adds the topics of each to `topics`.
fn read_tables(options: &mut Options, topics: &mut Topics) -> Vec<DeclaredTable> {
    options.require("tables", "[{name: orders, topic: orders, columns: id BIGINT}]");
    let mut tables = Vec::new();
    options.blocks("tables", |options| {
        let table = DeclaredTable::read_for_topic(options);
        topics.read(options, table.as_ref(), &tables);
        table.map(|table| tables.push(table))
    });
    DeclaredTable::check_all(tables.iter(), options);
    tables
}
