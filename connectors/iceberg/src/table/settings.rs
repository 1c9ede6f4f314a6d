//! What the file says of the tables, whatever their catalog.

use std::collections::BTreeMap;
use std::sync::Arc;

use iceberg::spec::FormatVersion;
use pipeline_api::{KeyKind, Options, Problem, SinkTable};

use crate::{changelog, files};

const PREFIX: &str = "table.properties.";
pub const TARGET_SIZE: &str = "write.target-file-size-bytes";
pub const CODEC: &str = "write.parquet.compression-codec";
pub const DELETES_METADATA: &str = "write.metadata.delete-after-commit.enabled";
pub const OLDEST_SNAPSHOT: &str = "history.expire.max-snapshot-age-ms";
pub const KEPT_SNAPSHOTS: &str = "history.expire.min-snapshots-to-keep";
const NUMBERS: [&str; 4] = [TARGET_SIZE, OLDEST_SNAPSHOT, KEPT_SNAPSHOTS, "write.metadata.previous-versions-max"];

#[derive(Debug, Clone)]
pub struct Settings {
    pub pipeline: String,
    pub properties: BTreeMap<String, String>,
    pub format_version: FormatVersion,
    /// By the table's id. They win over a transform's.
    partitions: BTreeMap<String, Vec<String>>,
    pub is_changelog: bool,
    pub compacts: bool,
    /// How many commits lie between two looks at a table, and how many small files make a partition worth compacting.
    pub upkeep_interval: usize,
}

impl Settings {
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        let version = "table.properties.format-version";
        let mut properties = BTreeMap::new();
        for key in options.keys_with_prefix(PREFIX).into_iter().filter(|key| *key != version) {
            let name = &key[PREFIX.len()..];
            let value = match name {
                _ if NUMBERS.contains(&name) => {
                    options.number(key, 1..=i64::MAX as u64).map(|number| number.to_string())
                }
                CODEC => options.choice(key, &files::CODECS.map(|codec| (codec, codec))).map(str::to_owned),
                DELETES_METADATA | "gc.enabled" => options.flag(key).map(|flag| flag.to_string()),
                _ => options.text(key),
            };
            if name.starts_with("pipeline.")
                || name.starts_with("encryption.")
                || name == "write.metadata.compression-codec"
            {
                options
                    .report(key, Problem::error(format!("`{key}` is not supported in this release")).fix("remove it"));
            } else if name.starts_with("write.")
                && !NUMBERS.contains(&name)
                && name != CODEC
                && name != DELETES_METADATA
            {
                options.report(key, Problem::note(format!("`{key}` is set for other engines, and has no effect here")));
            }
            properties.extend(value.map(|value| (name.to_owned(), value)));
        }
        Self {
            pipeline: pipeline.to_owned(),
            properties,
            format_version: options
                .choice(version, &[("2", FormatVersion::V2), ("3", FormatVersion::V3)])
                .unwrap_or(FormatVersion::V2),
            partitions: options.parsed("partition.key", KeyKind::Text, parse_partitions).unwrap_or_default(),
            is_changelog: options.choice("sink.mode", &[("upsert", false), ("changelog", true)]).unwrap_or(false),
            compacts: options.flag("sink.compaction.enabled").unwrap_or(true),
            upkeep_interval: options.number("sink.compaction.commit.interval", 1..=10_000).unwrap_or(10) as usize,
        }
    }

    /// The table as Iceberg is to have it.
    pub fn shape(&self, planned: &SinkTable) -> SinkTable {
        let partition_keys =
            self.partitions.get(&planned.schema.id.to_string()).unwrap_or(&planned.partition_keys).clone();
        let schema =
            if self.is_changelog { Arc::new(changelog::schema(&planned.schema)) } else { planned.schema.clone() };
        SinkTable { schema, partition_keys, ..planned.clone() }
    }

    /// The ids in `partition.key` that none of these tables has.
    pub fn unused_partitions<'a>(&'a self, tables: &'a [SinkTable]) -> impl Iterator<Item = &'a String> {
        self.partitions.keys().filter(|id| tables.iter().all(|table| table.schema.id.to_string() != **id))
    }
}

fn parse_partitions(text: &str) -> Result<BTreeMap<String, Vec<String>>, String> {
    let entry = |entry: &str| {
        let (id, terms) = entry.split_once(':').ok_or("write TABLE:TERM,TERM;TABLE:TERM")?;
        Ok((id.trim().to_owned(), terms.split(',').map(|term| term.trim().to_owned()).collect()))
    };
    text.split(';').filter(|entry| !entry.trim().is_empty()).map(entry).collect()
}
