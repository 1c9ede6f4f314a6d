//! What the pipeline file says about the tables, whatever their catalog.

use std::collections::BTreeMap;
use std::sync::Arc;

use iceberg::spec::FormatVersion;
use pipeline_api::{ColumnType, KeyKind, Options, Problem, SinkTable, TableId};
use pipeline_tables::parse_terms;

use super::{Table, changelog, properties, soft_delete};

const PROPERTY_PREFIX: &str = "table.properties.";
const FORMAT_VERSION: &str = "table.properties.format-version";
const CODECS: [&str; 4] = ["zstd", "snappy", "gzip", "uncompressed"];
const NUMBER_PROPERTIES: [&str; 4] = [
    properties::TARGET_FILE_SIZE,
    properties::MOST_SNAPSHOT_AGE,
    properties::LEAST_KEPT_SNAPSHOTS,
    properties::MOST_OLD_METADATA,
];

/// What `sink.mode` says.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    Upsert,
    Changelog,
    SoftDelete,
}

impl Mode {
    /// The mode with which a table has been written.
    pub fn of(table: &Table) -> Self {
        let is_own = |mode: &Self| mode.property().is_some_and(|name| table.has_property(name));
        [Self::Changelog, Self::SoftDelete].into_iter().find(is_own).unwrap_or(Self::Upsert)
    }

    /// The property that a table of this mode has.
    pub fn property(self) -> Option<&'static str> {
        match self {
            Self::Upsert => None,
            Self::Changelog => Some(properties::CHANGELOG),
            Self::SoftDelete => Some(properties::SOFT_DELETE),
        }
    }

    /// The columns that a table has after the source's.
    pub fn columns(self) -> &'static [(&'static str, ColumnType)] {
        match self {
            Self::Upsert => &[],
            Self::Changelog => &changelog::COLUMNS,
            Self::SoftDelete => &soft_delete::COLUMNS,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Settings {
    /// The pipeline's name, for markers.
    pub pipeline: String,
    /// The properties that every table is to have.
    pub properties: BTreeMap<String, String>,
    pub format_version: FormatVersion,
    /// The partition terms for each table id. They win over those of a transform.
    partition_keys: BTreeMap<String, Vec<String>>,
    /// For each table id, the terms by which the rows of its new files are sorted.
    sort_keys: BTreeMap<String, Vec<String>>,
    pub mode: Mode,
    pub compacts: bool,
    /// How many commits lie between two rounds of upkeep, and how many small files make a partition worth compacting.
    pub upkeep_interval: usize,
}

impl Settings {
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        let versions = [("2", FormatVersion::V2), ("3", FormatVersion::V3)];
        let modes = [("upsert", Mode::Upsert), ("changelog", Mode::Changelog), ("soft-delete", Mode::SoftDelete)];
        Self {
            pipeline: pipeline.to_owned(),
            properties: read_properties(options),
            format_version: options.choice(FORMAT_VERSION, &versions).unwrap_or(FormatVersion::V2),
            partition_keys: options.parsed("partition.key", KeyKind::Text, parse_terms).unwrap_or_default(),
            sort_keys: options.parsed("sort.key", KeyKind::Text, parse_terms).unwrap_or_default(),
            mode: options.choice("sink.mode", &modes).unwrap_or(Mode::Upsert),
            compacts: options.flag("sink.compaction.enabled").unwrap_or(true),
            upkeep_interval: options.number("sink.compaction.commit.interval", 1..=10_000).unwrap_or(10) as usize,
        }
    }

    /// The table as Iceberg is to have it, with this sink's partition terms and its mode's own columns.
    pub fn apply_to(&self, planned: &SinkTable) -> SinkTable {
        let mut table = planned.clone();
        if let Some(terms) = self.partition_keys.get(&planned.schema.id.to_string()) {
            table.partition_keys = terms.clone();
        }
        match self.mode {
            Mode::Upsert => {}
            Mode::Changelog => table.schema = Arc::new(changelog::schema(&planned.schema)),
            Mode::SoftDelete => {
                table.schema = Arc::new(soft_delete::schema(&planned.schema));
                table.unstable_columns.push(soft_delete::SYNCED_AT.to_owned());
            }
        }
        table
    }

    pub fn sort_key(&self, id: &TableId) -> &[String] {
        self.sort_keys.get(&id.to_string()).map_or(&[], Vec::as_slice)
    }

    /// The table ids that none of these tables has, each after the key that names it.
    pub fn unknown_tables<'a>(&'a self, tables: &'a [SinkTable]) -> impl Iterator<Item = (&'static str, &'a String)> {
        let partitioned = self.partition_keys.keys().map(|id| ("partition.key", id));
        let named = partitioned.chain(self.sort_keys.keys().map(|id| ("sort.key", id)));
        named.filter(|(_, id)| tables.iter().all(|table| table.schema.id.to_string() != **id))
    }
}

fn read_properties(options: &mut Options) -> BTreeMap<String, String> {
    let mut values = BTreeMap::new();
    for key in options.keys_with_prefix(PROPERTY_PREFIX) {
        if key == FORMAT_VERSION {
            continue;
        }
        let name = &key[PROPERTY_PREFIX.len()..];
        let value = match name {
            _ if NUMBER_PROPERTIES.contains(&name) => {
                options.number(key, 1..=i64::MAX as u64).map(|number| number.to_string())
            }
            properties::CODEC => options.choice(key, &CODECS.map(|codec| (codec, codec))).map(str::to_owned),
            properties::DELETES_OLD_METADATA | properties::GC_ENABLED => options.flag(key).map(|flag| flag.to_string()),
            _ => options.text(key),
        };

        if is_unsupported(name) {
            options.report(key, Problem::error(format!("`{key}` is not supported in this release")).fix("remove it"));
        } else if is_for_other_writers(name) {
            options.report(key, Problem::note(format!("`{key}` is set for other engines, and has no effect here")));
        }
        if let Some(value) = value {
            values.insert(name.to_owned(), value);
        }
    }
    values
}

fn is_unsupported(name: &str) -> bool {
    name.starts_with("pipeline.") || name.starts_with("encryption.") || name == "write.metadata.compression-codec"
}

fn is_for_other_writers(name: &str) -> bool {
    let others =
        [properties::CODEC, properties::DELETES_OLD_METADATA, properties::DATA_FOLDER, properties::METADATA_FOLDER];
    let is_honoured = NUMBER_PROPERTIES.contains(&name) || others.contains(&name);
    name.starts_with("write.") && !is_honoured
}
