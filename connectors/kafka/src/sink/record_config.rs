//! Which topic, partition, key and headers a change gets.

use pipeline_api::{FirstParts, KeyKind, Options, Problem, Selector, TableId, TableSchema};
use pipeline_formats::ValueFormat;
use pipeline_formats::connect::{ConnectFormat, Encoding};

use super::format_config::{FormatConfig, TOMBSTONES};
use pipeline_registry::{RegistryConfig, RegistryUse};

const MAX_TOPIC_LENGTH: usize = 249;
const TOPIC_RULE: &str = "use up to 249 letters, digits, `.`, `_` and `-`";
const MAPPING: &str = "sink.tableId-to-topic.mapping";

#[derive(Debug, Clone)]
pub struct RecordConfig {
    pub format: ValueFormat,
    /// One of Debezium's own formats, which then stands in for `format`.
    pub connect: Option<ConnectFormat>,
    pub registry: Option<RegistryConfig>,
    /// A tombstone follows the record of each delete.
    pub has_tombstones: bool,
    prefix: Option<String>,
    pipeline: String,
    /// The one topic of all tables, if the file names one.
    topic: Option<String>,
    mappings: Vec<TopicMapping>,
    /// Every record goes to partition 0.
    pub is_all_to_zero: bool,
    names_table_in_headers: bool,
    custom_headers: Vec<CustomHeader>,
    // These name the columns of an outbox table that a record's parts are taken from.
    pub topic_column: Option<String>,
    pub key_column: Option<String>,
    pub value_column: Option<String>,
    pub header_columns: Vec<String>,
}

#[derive(Debug, Clone)]
struct TopicMapping {
    tables: Selector,
    topic: String,
}

#[derive(Debug, Clone)]
struct CustomHeader {
    name: String,
    value: String,
}

/// A header that every record of a table has.
pub struct TableHeader<'a> {
    pub name: &'a str,
    pub value: &'a str,
}

impl RecordConfig {
    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        let FormatConfig { format, connect } = FormatConfig::read(options);
        options.choice("key.format", &[("json", ())]);
        note_overridden(options, "topic", "topic-column");
        note_overridden(options, MAPPING, "topic-column");
        note_overridden(options, MAPPING, "topic");
        note_overridden(options, "value.format", "value-column");

        let is_avro = connect.is_some_and(|format| format.encoding == Encoding::Avro);
        let strategies = [("hash-by-key", false), ("all-to-zero", true)];
        Self {
            format,
            connect,
            registry: RegistryConfig::read(options, if is_avro { RegistryUse::Needed } else { RegistryUse::Unused }),
            has_tombstones: options.flag(TOMBSTONES).unwrap_or(true) && connect.is_some(),
            prefix: options.text_where("topic.prefix", is_topic_name, TOPIC_RULE),
            pipeline: pipeline.to_owned(),
            topic: options.text_where("topic", is_topic_name, TOPIC_RULE),
            mappings: read_mappings(options),
            is_all_to_zero: options.choice("partition.strategy", &strategies).unwrap_or(false),
            names_table_in_headers: options.flag("sink.add-tableId-to-header-enabled").unwrap_or(false),
            custom_headers: options.parsed("sink.custom-header", KeyKind::Text, parse_headers).unwrap_or_default(),
            topic_column: options.text("topic-column"),
            key_column: options.text("key-column"),
            value_column: options.text("value-column"),
            header_columns: options.words("header-columns").unwrap_or_default(),
        }
    }

    /// Debezium's name for the source.
    pub fn server(&self) -> &str {
        self.prefix.as_ref().unwrap_or(&self.pipeline)
    }

    /// The table's id, after the prefix if there is one.
    pub fn full_name(&self, table: &TableId) -> String {
        match &self.prefix {
            Some(prefix) => format!("{prefix}.{table}"),
            None => table.to_string(),
        }
    }

    /// Says what decides where records go. It is empty if that is the table's id. Checkpoints store this text.
    pub fn describe_topics(&self) -> String {
        let mut text = String::new();
        if let Some(column) = &self.topic_column {
            text += &format!(", topic by column {column}");
        }
        if let Some(topic) = &self.topic {
            text += &format!(", topic {topic}");
        }
        for TopicMapping { tables, topic } in &self.mappings {
            let patterns: Vec<_> = tables.patterns().iter().map(|pattern| &pattern.text).collect();
            text += &format!(", topic {topic} for {patterns:?}");
        }
        if let Some(prefix) = &self.prefix {
            text += &format!(", topic prefix {prefix}");
        }
        text
    }

    /// Unless the file names a topic, it is the table's full name, with `_` for each character that Kafka does not allow.
    pub fn topic(&self, table: &TableId) -> String {
        if let Some(topic) = self.topic.as_ref().or_else(|| self.mapped_topic(table)) {
            return topic.clone();
        }
        let allowed = |character| if is_topic_character(character) { character } else { '_' };
        self.full_name(table).chars().map(allowed).take(MAX_TOPIC_LENGTH).collect()
    }

    /// Whether other tables may come to a table's topic. That follows from the file alone, so that a new table never
    /// changes the keys of the others.
    pub fn shares_topic(&self, table: &TableId) -> bool {
        if self.topic_column.is_some() {
            return false;
        }
        if self.topic.is_some() {
            return true;
        }

        let Some(topic) = self.mapped_topic(table) else { return false };
        let mappings = self.mappings.iter().filter(|mapping| mapping.topic == *topic);
        let patterns: Vec<_> = mappings.flat_map(|mapping| mapping.tables.patterns()).collect();
        patterns.len() > 1 || !patterns.iter().all(|pattern| pattern.is_literal())
    }

    fn mapped_topic(&self, table: &TableId) -> Option<&String> {
        let mapping = self.mappings.iter().find(|mapping| mapping.tables.matches(table))?;
        Some(&mapping.topic)
    }

    /// Whether a record stands for something other than its row.
    pub fn is_outbox(&self) -> bool {
        self.topic_column.is_some() || self.key_column.is_some() || self.value_column.is_some()
    }

    /// Whether a record's value is its row alone.
    pub fn is_plain_json(&self) -> bool {
        self.format == ValueFormat::Json && self.value_column.is_none()
    }

    /// The columns that the file names and that the table lacks.
    pub fn missing_columns(&self, schema: &TableSchema) -> Vec<&String> {
        let outbox_columns = [&self.topic_column, &self.key_column, &self.value_column].into_iter().flatten();
        outbox_columns.chain(&self.header_columns).filter(|name| schema.position(name).is_none()).collect()
    }

    pub fn table_headers<'a>(&'a self, table: &'a TableId) -> Vec<TableHeader<'a>> {
        let mut headers = Vec::new();
        if self.names_table_in_headers {
            let part_from_end = |index: usize| table.parts().iter().rev().nth(index).map_or("", String::as_str);
            headers.push(TableHeader { name: "namespace", value: part_from_end(2) });
            headers.push(TableHeader { name: "schemaName", value: part_from_end(1) });
            headers.push(TableHeader { name: "tableName", value: part_from_end(0) });
        }
        for CustomHeader { name, value } in &self.custom_headers {
            headers.push(TableHeader { name, value });
        }
        headers
    }
}

pub fn is_topic_name(name: &str) -> bool {
    (1..=MAX_TOPIC_LENGTH).contains(&name.len()) && name.chars().all(is_topic_character) && name != "." && name != ".."
}

fn is_topic_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '.' | '_' | '-')
}

fn note_overridden(options: &mut Options, key: &str, overriding_key: &str) {
    if options.has(key) && options.has(overriding_key) {
        options.report(key, Problem::note(format!("`{key}` has no effect beside `{overriding_key}`")));
    }
}

fn read_mappings(options: &mut Options) -> Vec<TopicMapping> {
    let first_parts = options.first_parts.clone();
    options.parsed(MAPPING, KeyKind::Text, |text| parse_mappings(text, &first_parts)).unwrap_or_default()
}

fn parse_mappings(text: &str, first_parts: &FirstParts) -> Result<Vec<TopicMapping>, String> {
    parse_pairs(text, |tables, topic| {
        let tables = Selector::parse_beside(tables, first_parts)?;
        if !is_topic_name(topic) {
            return Err(TOPIC_RULE.to_owned());
        }
        Ok(TopicMapping { tables, topic: topic.to_owned() })
    })
}

fn parse_headers(text: &str) -> Result<Vec<CustomHeader>, String> {
    parse_pairs(text, |name, value| Ok(CustomHeader { name: name.to_owned(), value: value.to_owned() }))
}

/// Parses a text such as `a:b;c:d`, and gives the two sides of each entry to `parse_entry`.
fn parse_pairs<T>(text: &str, parse_entry: impl Fn(&str, &str) -> Result<T, String>) -> Result<Vec<T>, String> {
    let mut entries = Vec::new();
    for entry in text.split(';').filter(|entry| !entry.trim().is_empty()) {
        let (left, right) = entry.split_once(':').ok_or("write A:B;C:D")?;
        entries.push(parse_entry(left.trim(), right.trim())?);
    }
    Ok(entries)
}
