//! What the catalog says of the tables now.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{Column, ColumnType, Result, TableId, TableSchema};

use crate::binlog::table_map::{decimal_type, integer_type};
use crate::catalog::table::{Attribute, Table};
use crate::client::session::{Session, string};
use crate::config::MysqlConfig;
use crate::types::declared::DeclaredType;

#[derive(Debug, Clone)]
pub struct CatalogTable {
    pub table: Table,
    pub engine: String,
    pub is_versioned: bool,
    pub estimated_rows: u64,
    /// The columns whose type is not known here.
    pub unreadable: Vec<String>,
}

impl CatalogTable {
    pub fn id(&self) -> &TableId {
        &self.table.schema.id
    }
}

/// The ids of all tables that the user can see, and the facts of those that the file names.
pub async fn discover(session: &mut Session, config: &MysqlConfig) -> Result<(Vec<TableId>, Vec<CatalogTable>)> {
    let query = "SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES WHERE TABLE_TYPE IN ('BASE TABLE', 'SYSTEM VERSIONED')";
    let ids: Vec<TableId> = session
        .rows::<(String, String)>(query)
        .await?
        .into_iter()
        .map(|(database, name)| TableId::new([database, name]))
        .collect();
    let mut databases: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for id in ids.iter().filter(|id| config.captures(id)) {
        databases.entry(&id.parts()[0]).or_default().push(id.name());
    }
    let mut tables = Vec::new();
    for (database, names) in databases {
        tables.extend(describe(session, config, database, &names).await?);
    }
    Ok((ids, tables))
}

/// An index and one of its columns.
type IndexRow = (String, String);
type ColumnRow = (String, String, String, String, bool, bool, Option<u8>, Option<u8>, Option<String>, Option<String>);

async fn describe(
    session: &mut Session,
    config: &MysqlConfig,
    database: &str,
    names: &[&str],
) -> Result<Vec<CatalogTable>> {
    let list = names.iter().map(|name| string(name)).collect::<Vec<_>>().join(", ");
    let chosen = format!("WHERE TABLE_SCHEMA = {} AND TABLE_NAME IN ({list})", string(database));
    // MariaDB's catalog ignores case where its tables do not.
    let chosen = format!("{chosen} AND CAST(TABLE_SCHEMA AS BINARY) = CAST({} AS BINARY)", string(database));
    let tables = format!(
        "SELECT TABLE_NAME, COALESCE(ENGINE, ''), TABLE_TYPE <> 'BASE TABLE', COALESCE(TABLE_ROWS, 0) FROM information_schema.TABLES {chosen}"
    );
    let columns = format!(
        "SELECT TABLE_NAME, COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, IS_NULLABLE = 'YES', COLUMN_KEY = 'PRI', NUMERIC_PRECISION, \
         NUMERIC_SCALE, CHARACTER_SET_NAME, COLLATION_NAME FROM information_schema.COLUMNS {chosen} ORDER BY ORDINAL_POSITION"
    );
    let indexes = format!(
        "SELECT TABLE_NAME, INDEX_NAME, COALESCE(COLUMN_NAME, '') FROM information_schema.STATISTICS {chosen} AND NON_UNIQUE = 0 \
         ORDER BY INDEX_NAME <> 'PRIMARY', INDEX_NAME, SEQ_IN_INDEX"
    );
    let mut parts: BTreeMap<String, (Vec<ColumnRow>, Vec<IndexRow>)> = BTreeMap::new();
    for column in session.rows::<ColumnRow>(&columns).await? {
        parts.entry(column.0.clone()).or_default().0.push(column);
    }
    for (table, index, column) in session.rows::<(String, String, String)>(&indexes).await? {
        parts.entry(table).or_default().1.push((index, column));
    }
    let mut found = Vec::new();
    for (name, engine, is_versioned, estimated_rows) in session.rows::<(String, String, bool, u64)>(&tables).await? {
        let Some((columns, indexes)) =
            parts.get(&name).filter(|(columns, _)| !columns.is_empty() && names.contains(&&*name))
        else {
            continue;
        };
        let (table, unreadable) = table_of(TableId::new([database, &name]), columns, indexes, config);
        found.push(CatalogTable { table, engine, is_versioned, estimated_rows, unreadable });
    }
    found.sort_by(|a, b| a.id().cmp(b.id()));
    Ok(found)
}

fn table_of(id: TableId, rows: &[ColumnRow], indexes: &[IndexRow], config: &MysqlConfig) -> (Table, Vec<String>) {
    let mut columns = Vec::new();
    let mut attributes = Vec::new();
    let mut declared = BTreeMap::new();
    let mut key = Vec::new();
    let mut unreadable = Vec::new();
    for (index, (_, name, data_type, sql_type, nullable, is_key, precision, scale, charset, collation)) in
        rows.iter().enumerate()
    {
        let is_supported =
            charset.as_deref().is_none_or(crate::types::charset::is_supported) && !sql_type.contains("/*");
        let plain =
            plain_type(data_type, sql_type, precision.unwrap_or(0), scale.unwrap_or(0)).filter(|_| is_supported);
        unreadable.extend(plain.is_none().then(|| name.clone()));
        declared.extend(DeclaredType::of(sql_type).map(|kind| (name.to_lowercase(), kind)));
        let decoded = config.decoded_type(plain.unwrap_or(ColumnType::Bytes), DeclaredType::of(sql_type));
        columns.push(Column::new(index as u32 + 1, name, config.capture.column_type(&id, name, &decoded), *nullable));
        attributes.push(Attribute {
            decoded,
            sql_type: sql_type.clone(),
            collation: charset.clone().zip(collation.clone()),
            logged_type: None,
        });
        key.extend(is_key.then_some(index));
    }
    // The key is the primary one, or the unique index that the server has put in its place. Ranges need it in index order.
    let position = |(_, name): &(String, String)| key.iter().copied().find(|&index| columns[index].name == *name);
    let mut candidates =
        indexes.chunk_by(|a, b| a.0 == b.0).filter_map(|index| index.iter().map(position).collect::<Option<Vec<_>>>());
    let key = candidates.find(|ordered| ordered.len() == key.len()).unwrap_or(key.clone());
    let last_column_id = columns.len() as u32;
    let schema = Arc::new(TableSchema { id, columns, key });
    (
        Table {
            schema,
            attributes,
            last_column_id,
            successor: 0,
            renamed_to: None,
            declared,
            since: 0,
            unreviewed: None,
            migration: None,
        },
        unreadable,
    )
}

/// The type that the column's table map will give.
fn plain_type(data_type: &str, sql_type: &str, precision: u8, scale: u8) -> Option<ColumnType> {
    let integer = |bytes| integer_type(bytes, sql_type.contains("unsigned"));
    Some(match data_type {
        "tinyint" => integer(1),
        "smallint" => integer(2),
        "mediumint" => integer(3),
        "int" => integer(4),
        "bigint" => integer(8),
        "year" => ColumnType::Int32,
        "float" => ColumnType::Float32,
        "double" => ColumnType::Float64,
        "decimal" => decimal_type(precision, scale),
        "bit" if precision == 1 => ColumnType::Boolean,
        "date" => ColumnType::Date,
        "time" => ColumnType::Time,
        "datetime" => ColumnType::Timestamp,
        "timestamp" => ColumnType::TimestampTz,
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" | "enum" | "json" => ColumnType::Text,
        "set" => ColumnType::Array(Box::new(ColumnType::Text)),
        "bit" | "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" | "uuid" | "inet4"
        | "inet6" => ColumnType::Bytes,
        "geometry" | "point" | "linestring" | "polygon" | "multipoint" | "multilinestring" | "multipolygon" => {
            ColumnType::Bytes
        }
        "geomcollection" | "geometrycollection" => ColumnType::Bytes,
        _ => return None,
    })
}

impl MysqlConfig {
    pub(crate) fn decoded_type(&self, plain: ColumnType, declared: Option<DeclaredType>) -> ColumnType {
        match (declared, &plain) {
            (Some(DeclaredType::Boolean), ColumnType::Int16) if self.has_booleans => ColumnType::Boolean,
            (Some(DeclaredType::Uuid | DeclaredType::Inet4 | DeclaredType::Inet6), ColumnType::Bytes) => {
                ColumnType::Text
            }
            _ => plain,
        }
    }
}
