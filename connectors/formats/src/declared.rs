//! A table that the pipeline file declares, because its source has no catalog.

use std::sync::Arc;

use pipeline_api::{ChangeMode, Column, FoundTable, Options, Problem, TableId, TableSchema, Value, did_you_mean};
use pipeline_expressions::{Sql, parse_columns};

use crate::help;
use crate::read::InputFormat;

const KEY_FIELDS: &str = "key.fields";

/// The value of a table's `format`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeclaredFormat {
    Json,
    DebeziumJson,
    AvroConfluent,
}

const FILE_FORMATS: &[(&str, DeclaredFormat)] =
    &[("json", DeclaredFormat::Json), ("debezium-json", DeclaredFormat::DebeziumJson)];
const TOPIC_FORMATS: &[(&str, DeclaredFormat)] = &[
    ("json", DeclaredFormat::Json),
    ("debezium-json", DeclaredFormat::DebeziumJson),
    ("avro-confluent", DeclaredFormat::AvroConfluent),
];

#[derive(Debug, Clone)]
pub struct DeclaredTable {
    pub schema: Arc<TableSchema>,
    pub format: DeclaredFormat,
    /// The columns that each record's key is made of, if the file says.
    pub key_fields: Vec<usize>,
}

impl DeclaredTable {
    /// Reads a table whose records are the lines of a file.
    pub fn read_for_file(options: &mut Options) -> Option<Self> {
        options.explain(help::DECLARED_TABLE);
        options.explain(help::DECLARED_FILE);
        let format = options.choice("format", FILE_FORMATS).unwrap_or(DeclaredFormat::Json);
        Some(Self { schema: read_schema(options)?, format, key_fields: Vec::new() })
    }

    /// Reads a table whose records are in a topic, where they have keys and may be Avro.
    pub fn read_for_topic(options: &mut Options) -> Option<Self> {
        options.explain(help::DECLARED_TABLE);
        let format = options.choice("format", TOPIC_FORMATS).unwrap_or(DeclaredFormat::Json);
        let schema = read_schema(options);
        let key_words = options.words(KEY_FIELDS);
        if key_words.is_some() && format == DeclaredFormat::AvroConfluent {
            options.report(KEY_FIELDS, Problem::error("`key.fields` does not go with Avro keys").fix("remove it"));
        }

        let schema = schema?;
        let key_names = key_words.iter().flatten().flat_map(|word| word.split(';'));
        let key_fields = find_columns(options, KEY_FIELDS, key_names, &schema)?;
        Some(Self { schema, format, key_fields })
    }

    /// Reports an empty list of tables, and a name that is given twice.
    pub fn check_all<'a>(tables: impl Iterator<Item = &'a Self>, options: &mut Options) {
        let mut seen: Vec<&TableId> = Vec::new();
        for table in tables {
            let id = &table.schema.id;
            if seen.contains(&id) {
                let problem = Problem::error(format!("table {id} is declared twice"));
                options.report("tables", problem.fix("give each its own name; a `route` can merge them"));
                break;
            }
            seen.push(id);
        }

        if options.has("tables")
            && let Some(node) = options.node("tables")
            && (node.items().is_empty() || matches!(node.value, Value::Empty))
        {
            let problem = Problem::error("`tables` is empty");
            options.report("tables", problem.fix("declare a table, with `name` and `columns`"));
        }
    }

    pub fn id(&self) -> &TableId {
        &self.schema.id
    }

    pub fn is_avro(&self) -> bool {
        self.format == DeclaredFormat::AvroConfluent
    }

    /// The format in which a [`crate::RecordReader`] gets the records. Avro is first turned into Debezium's JSON.
    pub fn input_format(&self) -> InputFormat {
        match self.format {
            DeclaredFormat::Json => InputFormat::Json,
            DeclaredFormat::DebeziumJson | DeclaredFormat::AvroConfluent => InputFormat::DebeziumJson,
        }
    }

    pub fn change_mode(&self) -> ChangeMode {
        if !self.schema.key.is_empty() {
            // Whoever wrote the records may have sent a row twice.
            return ChangeMode::Upserts;
        }
        match self.input_format() {
            InputFormat::Json => ChangeMode::Appends,
            InputFormat::DebeziumJson => ChangeMode::Changes,
        }
    }

    pub fn key_field_names(&self) -> Vec<String> {
        self.key_fields.iter().map(|&index| self.schema.columns[index].name.clone()).collect()
    }

    /// The table as an inspection reports it. Nothing is known of it beyond what the file says.
    pub fn to_found(&self) -> FoundTable {
        FoundTable { schema: self.schema.clone(), estimated_rows: None, old_rows_fix: None }
    }
}

/// Reads `name`, `columns` and `primary-keys`.
pub fn read_schema(options: &mut Options) -> Option<Arc<TableSchema>> {
    options.require("name", "orders").require("columns", "id BIGINT, card STRING");
    let id = options.table_id("name");
    let key_names = options.words("primary-keys").unwrap_or_default();
    let mut columns = Sql::read(options, "columns", parse_columns)?.value;
    for index in 0..columns.len() {
        columns[index].id = Column::id_by_name(0, &columns[index].name, &columns[..index]);
    }

    let mut schema = TableSchema { id: id?, columns, key: Vec::new() };
    schema.key = find_columns(options, "primary-keys", key_names.iter().map(String::as_str), &schema)?;
    for &index in &schema.key {
        schema.columns[index].nullable = false;
    }
    Some(Arc::new(schema))
}

/// The indexes of the columns that the option `key` names. The first name that is unknown is reported.
fn find_columns<'a>(
    options: &mut Options,
    key: &'static str,
    names: impl Iterator<Item = &'a str>,
    schema: &TableSchema,
) -> Option<Vec<usize>> {
    let mut indexes = Vec::new();
    for name in names {
        let name = name.trim().trim_matches('`');
        let Some(index) = schema.position(name) else {
            let problem = Problem::error(format!("unknown column `{name}` in `{key}`")).about(name);
            options.report(key, problem.fix(did_you_mean(name, schema.names())));
            return None;
        };
        indexes.push(index);
    }
    Some(indexes)
}
