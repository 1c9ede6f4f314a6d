//! The queries of `information_schema`, and the rows that they give.

use std::collections::BTreeMap;

use mysql_async::prelude::FromRow;
use mysql_async::{FromRowError, Row};
use pipeline_api::{Result, TableId};

use crate::client::{Session, sql};

/// What the catalog says of one table.
#[derive(Default)]
pub struct TableFacts {
    pub name: String,
    pub engine: String,
    pub is_versioned: bool,
    pub estimated_rows: u64,
    pub columns: Vec<ColumnFacts>,
    /// The primary key comes first.
    pub unique_indexes: Vec<UniqueIndex>,
    pub partitions: Vec<PartitionFacts>,
}

pub struct PartitionFacts {
    pub name: String,
    /// `RANGE`, `LIST COLUMNS` and so on.
    pub method: String,
    pub expression: String,
    /// The upper bound of a range, or the values of a list.
    pub description: String,
}

pub struct ColumnFacts {
    table: String,
    pub name: String,
    /// The type's name alone, such as `decimal`.
    pub type_name: String,
    /// The whole type, such as `decimal(5,2) unsigned`.
    pub sql_type: String,
    pub nullable: bool,
    pub is_key: bool,
    pub precision: Option<u8>,
    pub scale: Option<u8>,
    pub charset: Option<String>,
    pub collation: Option<String>,
    /// It is empty if the column has none.
    pub comment: String,
}

impl FromRow for ColumnFacts {
    fn from_row_opt(row: Row) -> Result<Self, FromRowError> {
        let (table, name, type_name, sql_type, nullable, is_key, precision, scale, charset, collation, comment) =
            mysql_async::from_row_opt(row)?;
        Ok(Self { table, name, type_name, sql_type, nullable, is_key, precision, scale, charset, collation, comment })
    }
}

pub struct UniqueIndex {
    pub name: String,
    /// The names of its columns, in the order of the index. An expression has an empty name.
    pub columns: Vec<String>,
}

/// The ids of all tables that the user can see.
pub async fn table_ids(session: &mut Session) -> Result<Vec<TableId>> {
    let query = "SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES \
                 WHERE TABLE_TYPE IN ('BASE TABLE', 'SYSTEM VERSIONED')";
    let rows: Vec<(String, String)> = session.rows(query).await?;
    Ok(rows.into_iter().map(|(database, name)| TableId::new([database, name])).collect())
}

/// The facts of these tables of one database. A table that is dropped meanwhile is left out.
pub async fn table_facts(session: &mut Session, database: &str, names: &[&str]) -> Result<Vec<TableFacts>> {
    let filter = filter(database, names);
    let mut by_name: BTreeMap<String, TableFacts> = BTreeMap::new();

    for column in session.rows::<ColumnFacts>(select_columns(&filter)).await? {
        by_name.entry(column.table.clone()).or_default().columns.push(column);
    }

    let index_parts: Vec<(String, String, String)> = session.rows(select_unique_indexes(&filter)).await?;
    for (table, index, column) in index_parts {
        let Some(facts) = by_name.get_mut(&table) else { continue };
        match facts.unique_indexes.last_mut() {
            Some(last) if last.name == index => last.columns.push(column),
            _ => facts.unique_indexes.push(UniqueIndex { name: index, columns: vec![column] }),
        }
    }

    let rows: Vec<(String, String, bool, u64, bool)> = session.rows(select_tables(&filter)).await?;
    let partitioned: Vec<&str> =
        rows.iter().filter(|(.., is_partitioned)| *is_partitioned).map(|(name, ..)| name.as_str()).collect();
    if !partitioned.is_empty() {
        let query = select_partitions(&self::filter(database, &partitioned));
        for (table, name, method, expression, description) in session.rows::<(String, _, _, _, _)>(query).await? {
            if let Some(facts) = by_name.get_mut(&table) {
                facts.partitions.push(PartitionFacts { name, method, expression, description });
            }
        }
    }

    let mut tables = Vec::new();
    for (name, engine, is_versioned, estimated_rows, _) in rows {
        // The filter may also match a name that differs only in case.
        if names.contains(&name.as_str())
            && let Some(facts) = by_name.remove(&name)
        {
            tables.push(TableFacts { name, engine, is_versioned, estimated_rows, ..facts });
        }
    }
    Ok(tables)
}

fn filter(database: &str, names: &[&str]) -> String {
    let database = sql::literal(database);
    let names = sql::list(names.iter().map(|name| sql::literal(name)));
    // MariaDB's catalog ignores case where its tables do not, so the database is also compared as bytes.
    format!(
        "WHERE TABLE_SCHEMA = {database} AND TABLE_NAME IN ({names}) \
         AND CAST(TABLE_SCHEMA AS BINARY) = CAST({database} AS BINARY)"
    )
}

fn select_columns(filter: &str) -> String {
    format!(
        "SELECT TABLE_NAME, COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, IS_NULLABLE = 'YES', COLUMN_KEY = 'PRI', \
         NUMERIC_PRECISION, NUMERIC_SCALE, CHARACTER_SET_NAME, COLLATION_NAME, COLUMN_COMMENT \
         FROM information_schema.COLUMNS {filter} ORDER BY ORDINAL_POSITION"
    )
}

fn select_unique_indexes(filter: &str) -> String {
    format!(
        "SELECT TABLE_NAME, INDEX_NAME, COALESCE(COLUMN_NAME, '') FROM information_schema.STATISTICS {filter} \
         AND NON_UNIQUE = 0 ORDER BY INDEX_NAME <> 'PRIMARY', INDEX_NAME, SEQ_IN_INDEX"
    )
}

fn select_partitions(filter: &str) -> String {
    format!(
        "SELECT TABLE_NAME, PARTITION_NAME, PARTITION_METHOD, COALESCE(PARTITION_EXPRESSION, ''), \
         COALESCE(PARTITION_DESCRIPTION, '') FROM information_schema.PARTITIONS {filter} \
         AND PARTITION_NAME IS NOT NULL AND COALESCE(SUBPARTITION_ORDINAL_POSITION, 1) = 1 \
         ORDER BY PARTITION_ORDINAL_POSITION"
    )
}

fn select_tables(filter: &str) -> String {
    format!(
        "SELECT TABLE_NAME, COALESCE(ENGINE, ''), TABLE_TYPE <> 'BASE TABLE', COALESCE(TABLE_ROWS, 0), \
         COALESCE(CREATE_OPTIONS, '') LIKE '%partitioned%' FROM information_schema.TABLES {filter}"
    )
}
