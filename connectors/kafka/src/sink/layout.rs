//! Which topic, partition, key and headers a change gets.

use arrow_array::Array;
use arrow_array::cast::AsArray;
use pipeline_api::{
    Change, ChangeBatch, ColumnType, KeyKind, Op, Options, Problem, Selector, TableId, TableSchema, text,
};
use pipeline_formats::{RecordEncoder, ValueFormat};

const LONGEST_TOPIC: usize = 249;
const TOPIC_RULE: &str = "use up to 249 letters, digits, `.`, `_` and `-`";
const MAPPING: &str = "sink.tableId-to-topic.mapping";

#[derive(Debug, Clone)]
pub struct Layout {
    pub format: ValueFormat,
    /// For every table.
    topic: Option<String>,
    mapping: Vec<(Selector, String)>,
    pub is_all_to_zero: bool,
    names_table_in_headers: bool,
    headers: Vec<(String, String)>,
    /// The columns of an outbox table that a record's parts are taken from.
    pub topic_column: Option<String>,
    key_column: Option<String>,
    value_column: Option<String>,
    header_columns: Vec<String>,
}

/// What a record takes from its own row, beside its key and its value.
#[derive(Default)]
pub struct Address {
    pub topic: Option<String>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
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

impl Layout {
    pub fn read(options: &mut Options) -> Self {
        let formats = [
            ("debezium-json", ValueFormat::DebeziumJson),
            ("json", ValueFormat::Json),
            ("canal-json", ValueFormat::CanalJson),
        ];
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
            format: options.choice("value.format", &formats).unwrap_or(ValueFormat::DebeziumJson),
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
            .chain(mapped);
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

    /// Unless the file names one, it is the table's id, with `_` for each character that Kafka does not allow.
    pub fn topic(&self, table: &TableId) -> String {
        let own = || {
            table
                .to_string()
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

/// Makes the records of one batch.
pub struct Encoder<'a> {
    layout: &'a Layout,
    batch: &'a ChangeBatch,
    records: RecordEncoder<'a>,
    /// In a shared topic, how each key starts.
    key_start: Option<Vec<u8>>,
}

impl<'a> Encoder<'a> {
    pub fn new(layout: &'a Layout, batch: &'a ChangeBatch) -> Self {
        let id = &batch.schema.id;
        let key_start =
            layout.is_shared(id).then(|| format!(r#"{{"TableId":{}"#, serde_json::json!(id.to_string())).into_bytes());
        Self { layout, batch, records: RecordEncoder::new(layout.format, batch), key_start }
    }

    /// The deletes of an outbox table only tidy it up.
    pub fn changes(&self) -> impl Iterator<Item = Change> + use<'a> {
        let skips_deletes = self.layout.value_column.is_some();
        self.batch.iter().filter(move |change| !skips_deletes || change.op != Op::Delete)
    }

    /// Text and bytes as they are, and any other value as it is spelt.
    fn cell(&self, column: &str, change: &Change) -> Option<Vec<u8>> {
        let (index, row) = (self.batch.schema.position(column)?, change.key_row());
        let array = Some(self.batch.rows.column(index)).filter(|array| array.is_valid(row))?;
        Some(match &self.batch.schema.columns[index].ty {
            ColumnType::Bytes => array.as_binary::<i32>().value(row).to_vec(),
            ColumnType::Text => array.as_string::<i32>().value(row).into(),
            ty => text::value(ty, array, row).into_bytes(),
        })
    }

    /// Returns `false` for a null key.
    pub fn key(&self, change: &Change, out: &mut Vec<u8>) -> bool {
        if let Some(column) = &self.layout.key_column {
            return self.cell(column, change).map(|cell| out.extend(cell)).is_some();
        }
        out.extend(self.key_start.iter().flatten());
        let start = out.len();
        self.records.key(change, out);
        match (&self.key_start, out.get_mut(start)) {
            (None, opening) => return opening.is_some(),
            (Some(_), Some(opening)) => *opening = b',',
            (Some(_), None) => out.push(b'}'),
        }
        true
    }

    /// Returns `false` for a tombstone.
    pub fn value(&self, change: &Change, out: &mut Vec<u8>) -> bool {
        if let Some(column) = &self.layout.value_column {
            return self.cell(column, change).map(|cell| out.extend(cell)).is_some();
        }
        let start = out.len();
        self.records.value(change, out);
        out.len() > start
    }

    pub fn address(&self, change: &Change) -> Option<Box<Address>> {
        let Layout { topic_column, header_columns, .. } = self.layout;
        (topic_column.is_some() || !header_columns.is_empty()).then(|| {
            let topic = topic_column
                .as_ref()
                .map(|column| String::from_utf8_lossy(&self.cell(column, change).unwrap_or_default()).into_owned());
            Box::new(Address {
                topic,
                headers: header_columns.iter().map(|column| (column.clone(), self.cell(column, change))).collect(),
            })
        })
    }
}
