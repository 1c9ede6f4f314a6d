//! A table that a file declares, because its source has no catalog.

use std::sync::Arc;

use pipeline_api::{ChangeMode, Column, Options, Problem, TableId, TableSchema, did_you_mean};

use pipeline_expressions::{Sql, parse_columns};

use crate::InputFormat;

const KEY_FIELDS: &str = "key.fields";

#[derive(Debug, Clone)]
pub struct DeclaredTable {
    pub schema: Arc<TableSchema>,
    pub format: InputFormat,
    /// Its records are first turned into that format.
    pub is_avro: bool,
    /// The columns that each record's key is made of, if the file says.
    pub key_fields: Vec<usize>,
}

impl DeclaredTable {
    pub fn read(options: &mut Options, is_topic: bool) -> Option<Self> {
        use InputFormat::{DebeziumJson, Json};
        let formats = [
            ("json", (Json, false)),
            ("debezium-json", (DebeziumJson, false)),
            ("avro-confluent", (DebeziumJson, true)),
        ];
        let (format, is_avro) =
            options.choice("format", &formats[..2 + usize::from(is_topic)]).unwrap_or((Json, false));
        let schema = read_schema(options);
        let names = is_topic.then(|| options.words(KEY_FIELDS)).flatten();
        if names.is_some() && is_avro {
            options.report(KEY_FIELDS, Problem::error("`key.fields` does not go with Avro keys").fix("remove it"));
        }
        let schema = schema?;
        let names = names.unwrap_or_default();
        let key_fields = positions(options, KEY_FIELDS, names.iter().flat_map(|name| name.split(';')), &schema)?;
        Some(Self { schema, format, is_avro, key_fields })
    }

    pub fn change_mode(&self) -> ChangeMode {
        match (self.format, self.schema.key.is_empty()) {
            (InputFormat::Json, true) => ChangeMode::Appends,
            (InputFormat::DebeziumJson, true) => ChangeMode::Changes,
            // A topic's writer may have sent a row twice.
            (_, false) => ChangeMode::Upserts,
        }
    }

    /// Reports an empty list, and a name that is given twice.
    pub fn check_all<'a>(tables: impl Iterator<Item = &'a Self>, options: &mut Options) {
        let ids: Vec<&TableId> = tables.map(|table| &table.schema.id).collect();
        if let Some((_, id)) = ids.iter().enumerate().find(|(index, id)| ids[..*index].contains(id)) {
            let problem = Problem::error(format!("table {id} is declared twice"));
            options.report("tables", problem.fix("give each its own name; a `route` can merge them"));
        }
        if options.has("tables")
            && options
                .node("tables")
                .is_some_and(|node| node.items().is_empty() || matches!(node.value, pipeline_api::Value::Empty))
        {
            options.report(
                "tables",
                Problem::error("`tables` is empty").fix("declare a table, with `name` and `columns`"),
            );
        }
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
    schema.key = positions(options, "primary-keys", key_names.iter().map(String::as_str), &schema)?;
    schema.key.iter().for_each(|&index| schema.columns[index].nullable = false);
    Some(Arc::new(schema))
}

fn positions<'a>(
    options: &mut Options,
    key: &'static str,
    names: impl Iterator<Item = &'a str>,
    schema: &TableSchema,
) -> Option<Vec<usize>> {
    let position = |name: &str| {
        let name = name.trim().trim_matches('`');
        let names = schema.names();
        if schema.position(name).is_none() {
            let problem = Problem::error(format!("unknown column `{name}` in `{key}`")).about(name);
            options.report(key, problem.fix(did_you_mean(name, names)));
        }
        schema.position(name)
    };
    names.map(position).collect()
}
