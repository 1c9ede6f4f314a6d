//! A table that a file declares, because its source has no catalog.

use std::sync::Arc;

use pipeline_api::{Column, Nature, Options, Problem, TableId, TableSchema, did_you_mean};

use pipeline_expressions::{Sql, parse_columns};

use crate::InputFormat;

#[derive(Debug, Clone)]
pub struct DeclaredTable {
    pub schema: Arc<TableSchema>,
    pub format: InputFormat,
    /// Its records are first turned into that format.
    pub is_avro: bool,
}

impl DeclaredTable {
    pub fn read(options: &mut Options, takes_avro: bool) -> Option<Self> {
        use InputFormat::{DebeziumJson, Json};
        let formats = [
            ("json", (Json, false)),
            ("debezium-json", (DebeziumJson, false)),
            ("avro-confluent", (DebeziumJson, true)),
        ];
        let (format, is_avro) =
            options.choice("format", &formats[..2 + usize::from(takes_avro)]).unwrap_or((Json, false));
        Some(Self { schema: read_schema(options)?, format, is_avro })
    }

    pub fn nature(&self) -> Nature {
        match (self.format, self.schema.key.is_empty()) {
            (InputFormat::Json, true) => Nature::Appends,
            (InputFormat::DebeziumJson, true) => Nature::Changes,
            // A topic's writer may have sent a row twice.
            (_, false) => Nature::Upserts,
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
    for name in key_names.iter().map(|name| name.trim_matches('`')) {
        let Some(index) = schema.position(name) else {
            let problem = Problem::error(format!("unknown column `{name}` in `primary-keys`")).about(name);
            options.report("primary-keys", problem.fix(did_you_mean(name, schema.names())));
            return None;
        };
        schema.columns[index].nullable = false;
        schema.key.push(index);
    }
    Some(Arc::new(schema))
}
