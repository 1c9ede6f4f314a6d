//! Which topic, partition, key and headers a change gets.

use pipeline_api::{KeyKind, Options, Problem, Selector, TableId, TableSchema};
use pipeline_formats::ValueFormat;
use pipeline_formats::connect::{
    BinaryMode, ConnectFormat, DecimalMode, Encoding, HandlingModes, TimeMode, UnsignedMode,
};

use crate::registry::RegistryConfig;

const LONGEST_TOPIC: usize = 249;
const TOPIC_RULE: &str = "use up to 249 letters, digits, `.`, `_` and `-`";
const MAPPING: &str = "sink.tableId-to-topic.mapping";
const SCHEMAS: &str = "connect-json.schemas.enable";
const TOMBSTONES: &str = "tombstones.on.delete";
const DEBEZIUM_KEYS: [&str; 6] = [
    "decimal.handling.mode",
    "time.precision.mode",
    "binary.handling.mode",
    "bigint.unsigned.handling.mode",
    SCHEMAS,
    TOMBSTONES,
];

#[derive(Debug, Clone)]
pub struct Layout {
    pub format: ValueFormat,
    /// For Debezium's own formats, which then stand in for `format`.
    pub connect: Option<ConnectFormat>,
    pub registry: Option<RegistryConfig>,
    pub has_tombstones: bool,
    prefix: Option<String>,
    pipeline: String,
    /// For every table.
    topic: Option<String>,
    mapping: Vec<(Selector, String)>,
    pub is_all_to_zero: bool,
    names_table_in_headers: bool,
    headers: Vec<(String, String)>,
    /// The columns of an outbox table that a record's parts are taken from.
    pub topic_column: Option<String>,
    pub key_column: Option<String>,
    pub value_column: Option<String>,
    pub header_columns: Vec<String>,
}

fn is_topic_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '.' | '_' | '-')
}

pub fn is_topic(name: &str) -> bool {
    (1..=LONGEST_TOPIC).contains(&name.len()) && name.chars().all(is_topic_character) && name != "." && name != ".."
}

/// `a:b;c:d`.
fn pairs(text: &str) -> impl Iterator<Item = Result<(&str, &str), String>> {
    let entries = text.split(';').filter(|entry| !entry.trim().is_empty());
    entries.map(|entry| {
        entry.split_once(':').map(|(left, right)| (left.trim(), right.trim())).ok_or_else(|| "write A:B;C:D".to_owned())
    })
}

fn parse_mapping(text: &str) -> Result<Vec<(Selector, String)>, String> {
    let entry = |(tables, topic): (&str, &str)| {
        Ok((Selector::parse(tables)?, is_topic(topic).then(|| topic.to_owned()).ok_or(TOPIC_RULE)?))
    };
    pairs(text).map(|pair| pair.and_then(entry)).collect()
}

fn read_modes(options: &mut Options) -> HandlingModes {
    let [decimal, time, binary, unsigned, ..] = DEBEZIUM_KEYS;
    let times = [
        ("adaptive", TimeMode::Adaptive),
        ("adaptive_time_microseconds", TimeMode::AdaptiveMicroseconds),
        ("connect", TimeMode::Connect),
        ("isostring", TimeMode::IsoString),
        ("microseconds", TimeMode::Microseconds),
        ("nanoseconds", TimeMode::Nanoseconds),
    ];
    let binaries = [
        ("bytes", BinaryMode::Bytes),
        ("base64", BinaryMode::Base64),
        ("base64-url-safe", BinaryMode::Base64UrlSafe),
        ("hex", BinaryMode::Hex),
    ];
    HandlingModes {
        decimal: options
            .choice(
                decimal,
                &[("precise", DecimalMode::Precise), ("double", DecimalMode::Double), ("string", DecimalMode::String)],
            )
            .unwrap_or(DecimalMode::Precise),
        time: options.choice(time, &times).unwrap_or(TimeMode::Adaptive),
        binary: options.choice(binary, &binaries).unwrap_or(BinaryMode::Bytes),
        unsigned: options
            .choice(unsigned, &[("long", UnsignedMode::Long), ("precise", UnsignedMode::Precise)])
            .unwrap_or(UnsignedMode::Long),
    }
}

impl Layout {
    /// Debezium's name for the source.
    pub fn server(&self) -> &str {
        self.prefix.as_ref().unwrap_or(&self.pipeline)
    }

    /// The table's id after any prefix.
    pub fn full_name(&self, table: &TableId) -> String {
        self.prefix.as_ref().map_or_else(|| table.to_string(), |prefix| format!("{prefix}.{table}"))
    }

    pub fn read(options: &mut Options, pipeline: &str) -> Self {
        use ValueFormat::{CanalJson, DebeziumJson, Json};
        let connect =
            Some(if options.flag(SCHEMAS).unwrap_or(true) { Encoding::JsonWithSchemas } else { Encoding::Json });
        let formats = [
            ("debezium-json", (DebeziumJson, None)),
            ("json", (Json, None)),
            ("canal-json", (CanalJson, None)),
            ("connect-json", (DebeziumJson, connect)),
            ("avro-confluent", (DebeziumJson, Some(Encoding::Avro))),
        ];
        let ((format, encoding), modes) =
            (options.choice("value.format", &formats).unwrap_or((DebeziumJson, None)), read_modes(options));
        for key in DEBEZIUM_KEYS
            .into_iter()
            .filter(|key| options.has(key) && (encoding.is_none() || (*key == SCHEMAS && encoding != connect)))
            .collect::<Vec<_>>()
        {
            options.report(key, Problem::note(format!("`{key}` has no effect with this `value.format`")));
        }
        if let Some(key) = ["topic-column", "key-column", "value-column"]
            .into_iter()
            .find(|key| options.has(key) && encoding.is_some())
        {
            options.report(
                key,
                Problem::error(format!("`{key}` does not go with Debezium's formats")).fix("remove `value.format`"),
            );
        }
        let headers = |text: &str| {
            pairs(text).map(|pair| pair.map(|(name, value)| (name.to_owned(), value.to_owned()))).collect()
        };
        options.choice("key.format", &[("json", ())]);
        for (winner, loser) in
            [("topic-column", "topic"), ("topic-column", MAPPING), ("topic", MAPPING), ("value-column", "value.format")]
        {
            if options.has(winner) && options.has(loser) {
                options.report(loser, Problem::note(format!("`{loser}` has no effect beside `{winner}`")));
            }
        }
        Self {
            format,
            connect: encoding.map(|encoding| ConnectFormat { encoding, modes }),
            registry: RegistryConfig::read(options, encoding == Some(Encoding::Avro)),
            has_tombstones: options.flag(TOMBSTONES).unwrap_or(true) && encoding.is_some(),
            prefix: options.text_where("topic.prefix", is_topic, TOPIC_RULE),
            pipeline: pipeline.to_owned(),
            topic: options.text_where("topic", is_topic, TOPIC_RULE),
            mapping: options.parsed(MAPPING, KeyKind::Text, parse_mapping).unwrap_or_default(),
            is_all_to_zero: options
                .choice("partition.strategy", &[("hash-by-key", false), ("all-to-zero", true)])
                .unwrap_or(false),
            names_table_in_headers: options.flag("sink.add-tableId-to-header-enabled").unwrap_or(false),
            headers: options.parsed("sink.custom-header", KeyKind::Text, headers).unwrap_or_default(),
            topic_column: options.text("topic-column"),
            key_column: options.text("key-column"),
            value_column: options.text("value-column"),
            header_columns: options.words("header-columns").unwrap_or_default(),
        }
    }

    /// What decides where records go, in words. It is empty if that is the table's id.
    pub fn describe_topics(&self) -> String {
        let mapped = self.mapping.iter().map(|(tables, topic)| {
            format!("{topic} for {:?}", tables.patterns().iter().map(|pattern| &pattern.text).collect::<Vec<_>>())
        });
        let parts = self
            .topic_column
            .iter()
            .map(|column| format!("by column {column}"))
            .chain(self.topic.clone())
            .chain(mapped)
            .chain(self.prefix.iter().map(|prefix| format!("prefix {prefix}")));
        parts.map(|part| format!(", topic {part}")).collect()
    }

    /// The topic that the file names for a table, and whether other tables may come to it. That follows from the file
    /// alone, so that a new table never changes the keys of the others.
    fn named_topic(&self, table: &TableId) -> Option<(&String, bool)> {
        let mapped = self.mapping.iter().find(|(tables, _)| tables.matches(table)).map(|(_, topic)| {
            let patterns: Vec<_> = self
                .mapping
                .iter()
                .filter(|(_, other)| other == topic)
                .flat_map(|(tables, _)| tables.patterns())
                .collect();
            (topic, patterns.len() > 1 || !patterns.iter().all(|pattern| pattern.is_literal()))
        });
        self.topic.as_ref().map(|topic| (topic, true)).or(mapped)
    }

    pub fn is_shared(&self, table: &TableId) -> bool {
        self.topic_column.is_none() && self.named_topic(table).is_some_and(|(_, is_shared)| is_shared)
    }

    /// Unless the file names one, it is the table's full name, with `_` for each character that Kafka does not allow.
    pub fn topic(&self, table: &TableId) -> String {
        let own = || {
            self.full_name(table)
                .chars()
                .map(|character| if is_topic_character(character) { character } else { '_' })
                .take(LONGEST_TOPIC)
                .collect()
        };
        self.named_topic(table).map_or_else(own, |(topic, _)| topic.clone())
    }

    /// Whether a record stands for something other than its row.
    pub fn is_outbox(&self) -> bool {
        self.topic_column.is_some() || self.key_column.is_some() || self.value_column.is_some()
    }

    pub fn is_plain_json(&self) -> bool {
        self.format == ValueFormat::Json && self.value_column.is_none()
    }

    pub fn missing_columns<'a>(&'a self, schema: &'a TableSchema) -> impl Iterator<Item = &'a String> {
        let named = [&self.topic_column, &self.key_column, &self.value_column]
            .into_iter()
            .flatten()
            .chain(&self.header_columns);
        named.filter(|name| schema.position(name).is_none())
    }

    /// Those that every record of a table has.
    pub fn headers<'a>(&'a self, table: &'a TableId) -> Vec<(&'a str, &'a str)> {
        let mut parts = table.parts().iter().rev().map(String::as_str);
        let mut headers =
            Vec::from(["tableName", "schemaName", "namespace"].map(|name| (name, parts.next().unwrap_or_default())));
        headers.retain(|_| self.names_table_in_headers);
        headers.reverse();
        headers.extend(self.headers.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        headers
    }
}
