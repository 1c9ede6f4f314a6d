//! The file that `pipeline schema` writes. Users commit it beside the pipeline's file, so that checks need no server.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pipeline_api::{Column, Declared, Error, FoundTable, Pattern, Problem, Result, TableId, TableSchema};
use pipeline_expressions::parse_type;
use pipeline_sources::{SourceBlock, Sources};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
const NOT_NULL: &str = " NOT NULL";

#[derive(Serialize, Deserialize)]
pub struct SchemaFile {
    version: u32,
    /// The patterns that the sources had when this was written.
    patterns: Vec<String>,
    tables: Vec<Table>,
}

#[derive(Serialize, Deserialize)]
struct Table {
    id: TableId,
    key: Vec<String>,
    columns: Vec<Declaration>,
}

#[derive(Serialize, Deserialize)]
struct Declaration {
    name: String,
    #[serde(rename = "type")]
    ty: String,
}

impl Table {
    fn of(schema: &TableSchema) -> Self {
        let declare = |column: &Column| Declaration {
            name: column.name.clone(),
            ty: format!("{}{}", column.ty, if column.nullable { "" } else { NOT_NULL }),
        };
        let key = schema.key_columns().map(|column| column.name.clone()).collect();
        Self { id: schema.id.clone(), key, columns: schema.columns.iter().map(declare).collect() }
    }

    /// Returns `None` if the table has no name or no columns, or names a type or a key column that is unknown.
    fn schema(&self) -> Option<TableSchema> {
        if self.columns.is_empty() || self.id.parts().is_empty() {
            return None;
        }
        let mut schema = TableSchema { id: self.id.clone(), columns: Vec::new(), key: Vec::new() };
        for (declaration, id) in self.columns.iter().zip(1..) {
            let required_type = declaration.ty.strip_suffix(NOT_NULL);
            let ty = parse_type(required_type.unwrap_or(&declaration.ty)).ok()?;
            schema.columns.push(Column::new(id, &declaration.name, ty, required_type.is_none()));
        }
        schema.key = self.key.iter().map(|name| schema.position(name)).collect::<Option<_>>()?;
        Some(schema)
    }
}

/// A source's patterns, each with its text in the schema file.
fn patterns_of(source: &SourceBlock) -> impl Iterator<Item = (&Pattern, String)> {
    let patterns = match source.config.declared() {
        Declared::Patterns { tables, .. } => tables.patterns(),
        Declared::Tables(_) => &[],
    };
    patterns.iter().map(|pattern| (pattern, source.prefix.outer(&TableId::new([&pattern.text])).to_string()))
}

impl SchemaFile {
    pub fn path(pipeline_file: &Path) -> PathBuf {
        pipeline_file.with_extension("schema.json")
    }

    pub fn new(sources: &Sources, found: &[FoundTable]) -> Self {
        let mut tables: Vec<Table> = found.iter().map(|table| Table::of(&table.schema)).collect();
        tables.sort_by(|a, b| a.id.cmp(&b.id));
        Self {
            version: VERSION,
            patterns: sources.blocks().iter().flat_map(patterns_of).map(|(_, text)| text).collect(),
            tables,
        }
    }

    pub fn write(&self, pipeline_file: &Path) -> Result<PathBuf> {
        let path = Self::path(pipeline_file);
        let text = serde_json::to_string_pretty(self)? + "\n";
        std::fs::write(&path, text).map_err(|cause| Error::io("write", &path, cause))?;
        Ok(path)
    }

    /// Returns `None` if the pipeline has no schema file.
    pub fn read(pipeline_file: &Path) -> Result<Option<Self>, Problem> {
        let path = Self::path(pipeline_file);
        let unreadable =
            |cause: String| Problem::from(Error::io("read", &path, cause)).fix("`pipeline schema FILE` writes it anew");
        let text = match std::fs::read_to_string(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.map_err(|cause| unreadable(cause.to_string()))?,
        };
        let file: Self =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|cause| unreadable(cause.to_string()))?;
        if file.version != VERSION {
            return Err(unreadable(format!("it has format version {}, from a newer release", file.version)));
        }
        if let Some(table) = file.tables.iter().find(|table| table.schema().is_none()) {
            return Err(unreadable(format!("table {} has an unknown type or key column", table.id)));
        }
        Ok(Some(file))
    }

    /// Whether the file has every table that this source's wildcards match.
    pub fn covers(&self, source: &SourceBlock) -> bool {
        patterns_of(source).all(|(pattern, text)| pattern.is_literal() || self.patterns.contains(&text))
    }

    pub fn tables(&self) -> impl Iterator<Item = FoundTable> {
        self.tables.iter().filter_map(Table::schema).map(|schema| FoundTable {
            schema: Arc::new(schema),
            estimated_rows: None,
            old_rows_fix: None,
        })
    }
}
