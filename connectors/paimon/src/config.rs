//! The `sink` block of type `paimon`.

use std::collections::BTreeMap;

use pipeline_api::{KeyKind, Options, Place, Problem, SinkTable, TableId};
use pipeline_storage::{Location, S3Settings};
use pipeline_tables::parse_terms;

use crate::folder::TableFolder;
use crate::{help, table_options};

const WAREHOUSE: &str = "catalog.properties.warehouse";
const OPTION_PREFIX: &str = "table.properties.";
const BUCKETS: &str = "table.properties.bucket";
const S3: [&str; 4] = [
    "catalog.properties.s3.endpoint",
    "catalog.properties.s3.region",
    "catalog.properties.s3.access-key",
    "catalog.properties.s3.secret-key",
];

#[derive(Clone)]
pub struct PaimonConfig {
    pub(crate) warehouse: Location,
    /// The warehouse as the file has it.
    pub(crate) written_warehouse: String,
    pub(crate) partition_keys: BTreeMap<String, Vec<String>>,
    pub(crate) buckets: Option<u32>,
    pub(crate) table_options: BTreeMap<String, String>,
    pub(crate) place: Place,
}

impl PaimonConfig {
    pub fn read(options: &mut Options) -> Self {
        options.explain(help::SINK);
        options.choice("catalog.properties.metastore", &[("filesystem", ())]);
        let s3 = S3Settings::read(options, S3);
        let folder = options.folder().to_owned();
        options.require(WAREHOUSE, "./paimon");
        let warehouse = options.parsed(WAREHOUSE, KeyKind::Text, |text| Location::parse(text, &folder, &s3));
        let warehouse = warehouse.unwrap_or(Location::Local(folder));
        options.ignore(&["commit.user", "catalog.properties.s3.path.style.access", "catalog.properties.cache-enabled"]);
        options.refuse(&["catalog.properties."]);

        Self {
            written_warehouse: warehouse.local().map_or_else(|| warehouse.to_string(), |path| options.as_written(path)),
            warehouse,
            partition_keys: options.parsed("partition.key", KeyKind::Text, parse_terms).unwrap_or_default(),
            buckets: options.number(BUCKETS, 1..=65_536).map(|buckets| buckets as u32),
            table_options: read_table_options(options),
            place: options.place("type"),
        }
    }

    pub(crate) fn folder(&self, id: &TableId) -> TableFolder {
        TableFolder::new(&self.warehouse, id)
    }

    /// The sink's own key goes before the transform's `partition-keys`.
    pub(crate) fn partition_keys<'a>(&'a self, table: &'a SinkTable) -> &'a [String] {
        self.partition_keys.get(&table.schema.id.to_string()).unwrap_or(&table.partition_keys)
    }
}

fn read_table_options(options: &mut Options) -> BTreeMap<String, String> {
    let mut values = BTreeMap::new();
    for key in options.keys_with_prefix(OPTION_PREFIX).into_iter().filter(|key| *key != BUCKETS) {
        let name = &key[OPTION_PREFIX.len()..];
        let Some(value) = options.text(key) else { continue };
        let harm = if name.starts_with("pipeline.") {
            Some("the sink sets it itself")
        } else {
            table_options::harm(name, &value)
        };
        if let Some(harm) = harm {
            options.report(key, Problem::error(format!("`{key}` is refused, because {harm}")).fix("remove it"));
        }
        values.insert(name.to_owned(), value);
    }
    values
}
