//! Finds the tables that the file selects, and describes them as the catalog has them now.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{Column, ColumnType, Result, TableId, TableSchema};

use super::partitions::Partitions;
use super::queries::{self, ColumnFacts, TableFacts};
use super::table::{Attribute, Collation, Table};
use crate::client::Session;
use crate::config::MysqlConfig;
use crate::types::mapping::{self, CatalogType};
use crate::types::{Charset, DeclaredType, SqlType};

pub struct Discovery {
    /// The ids of all tables that the user can see.
    pub ids: Vec<TableId>,
    /// The tables that the file selects for this shard, in the order of their ids.
    pub tables: Vec<CatalogTable>,
}

impl Discovery {
    /// Applies [`Table::adopt`] with a run's tables.
    pub fn adopt<'a>(&mut self, captured: impl IntoIterator<Item = &'a Table>, config: &MysqlConfig) {
        for table in captured.into_iter().filter(|table| !table.integers.is_empty() || !table.excluded.is_empty()) {
            if let Some(found) = self.tables.iter_mut().find(|found| *found.id() == table.schema.id) {
                let mut table = table.clone();
                table.apply_exclusions(&config.capture);
                found.table.adopt(&table);
                found.unsupported_columns.retain(|name| found.table.position(name).is_some());
            }
        }
    }
}

/// A table as the catalog has it now, with the facts that a checkpoint does not store.
#[derive(Debug, Clone)]
pub struct CatalogTable {
    pub table: Table,
    pub engine: String,
    pub is_versioned: bool,
    pub estimated_rows: u64,
    /// The names of the columns whose type or character set is not supported.
    pub unsupported_columns: Vec<String>,
    /// The names of the key's columns, excluded or not.
    pub key_names: Vec<String>,
}

impl CatalogTable {
    pub fn id(&self) -> &TableId {
        &self.table.schema.id
    }

    /// The catalog may hide the excluded columns, so a pattern for the table counts too.
    pub fn has_exclusions(&self, config: &MysqlConfig) -> bool {
        !self.table.excluded.is_empty() || config.capture.may_exclude_columns_of(self.id())
    }
}

pub async fn discover(session: &mut Session, config: &MysqlConfig) -> Result<Discovery> {
    let ids = queries::table_ids(session).await?;
    let captured: Vec<TableId> = ids.iter().filter(|id| config.captures(id)).cloned().collect();
    Ok(Discovery { ids, tables: describe_all(session, &captured, config).await? })
}

/// Those of these tables that exist, in the order of their ids.
pub async fn describe_all(session: &mut Session, ids: &[TableId], config: &MysqlConfig) -> Result<Vec<CatalogTable>> {
    let mut names_by_database: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for id in ids {
        names_by_database.entry(&id.parts()[0]).or_default().push(id.name());
    }

    let mut tables = Vec::new();
    for (database, names) in names_by_database {
        let mut facts = queries::table_facts(session, database, &names).await?;
        facts.sort_by(|a, b| a.name.cmp(&b.name));
        tables.extend(facts.into_iter().map(|facts| describe(database, facts, config)));
    }
    Ok(tables)
}

fn describe(database: &str, facts: TableFacts, config: &MysqlConfig) -> CatalogTable {
    let id = TableId::new([database, &facts.name]);
    let mut table = Table { is_append_only: config.capture.is_append_only(&id), ..Table::unknown(&id) };
    let mut columns = Vec::new();
    let mut unsupported_columns = Vec::new();

    for column in &facts.columns {
        let logged = logged_type(column);
        if logged.is_none() {
            unsupported_columns.push(column.name.clone());
        }
        let declared = DeclaredType::of(&column.sql_type);
        if let Some(declared) = declared {
            table.declared.insert(column.name.to_lowercase(), declared);
        }

        let decoded = config.decoded_type(logged.unwrap_or(ColumnType::Bytes), declared);
        let delivered = config.capture.column_type(&id, &column.name, &decoded);
        table.last_column_id += 1;
        if !column.comment.is_empty() {
            table.comments.insert(table.last_column_id, column.comment.clone());
        }
        columns.push(Column::new(table.last_column_id, &column.name, delivered, column.nullable));
        table.attributes.push(Attribute {
            decoded,
            sql_type: column.sql_type.clone(),
            collation: collation(column),
            changed_type: None,
            changed_declaration: None,
            changed_logical_type: None,
        });
    }

    table.schema = Arc::new(TableSchema { id, columns, key: key(&facts) });
    // The list of columns lacks those on which the user has no grant, and the index does not.
    let key_names = match facts.unique_indexes.first().filter(|index| index.name == "PRIMARY") {
        Some(primary) if config.capture.may_exclude_columns_of(&table.schema.id) => primary.columns.clone(),
        _ => table.schema.key_columns().map(|column| column.name.clone()).collect(),
    };
    table.apply_exclusions(&config.capture);
    unsupported_columns.retain(|name| table.position(name).is_some());
    table.partitions = Partitions::new(&facts.partitions, &table.schema);
    let TableFacts { engine, is_versioned, estimated_rows, .. } = facts;
    CatalogTable { table, engine, is_versioned, estimated_rows, unsupported_columns, key_names }
}

/// The type that the column's table map will give, or `None` if the column is not supported.
fn logged_type(column: &ColumnFacts) -> Option<ColumnType> {
    // MariaDB marks a compressed column, or a time in its old format, with a comment in the type.
    let has_special_storage = column.sql_type.contains("/*");
    if has_special_storage || !column.charset.as_deref().is_none_or(Charset::is_supported) {
        return None;
    }
    mapping::of_catalog(&CatalogType {
        name: &column.type_name,
        is_unsigned: SqlType::parse(&column.sql_type).is_unsigned,
        precision: column.precision.unwrap_or(0),
        scale: column.scale.unwrap_or(0),
    })
}

fn collation(column: &ColumnFacts) -> Option<Collation> {
    Some(Collation { charset: column.charset.clone()?, name: column.collation.clone()? })
}

/// The key is the primary one, or the unique index that the server has put in its place. Ranges need its columns in the
/// order of that index.
fn key(facts: &TableFacts) -> Vec<usize> {
    let key: Vec<usize> = (0..facts.columns.len()).filter(|&column| facts.columns[column].is_key).collect();
    let key_column_named = |name: &String| key.iter().copied().find(|&column| facts.columns[column].name == *name);

    for index in &facts.unique_indexes {
        let ordered: Option<Vec<usize>> = index.columns.iter().map(key_column_named).collect();
        if let Some(ordered) = ordered
            && ordered.len() == key.len()
        {
            return ordered;
        }
    }
    key
}
