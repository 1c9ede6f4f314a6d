//! Iceberg's SQL catalog, on SQLite or PostgreSQL: a row for each table, which points at its metadata file.

use async_trait::async_trait;
use iceberg::spec::TableMetadataBuildResult;
use iceberg::{MetadataLocation, TableCreation, TableIdent};
use pipeline_api::{Error, Result, TableId};
use sqlx::any::{AnyPoolOptions, AnyRow};
use sqlx::{AnyPool, FromRow};

use crate::catalog::{Catalog, Table, discard_old_metadata, first_metadata, identifier};
use crate::commit::Mismatch;
use crate::storage::Files;
use crate::{OrFatal, files};

const TABLES: [&str; 2] = [
    "iceberg_tables (catalog_name VARCHAR(255) NOT NULL, table_namespace VARCHAR(255) NOT NULL, table_name VARCHAR(255) NOT NULL,
     metadata_location VARCHAR(1000), previous_metadata_location VARCHAR(1000), iceberg_type VARCHAR(5),
     PRIMARY KEY (catalog_name, table_namespace, table_name))",
    "iceberg_namespace_properties (catalog_name VARCHAR(255) NOT NULL, namespace VARCHAR(255) NOT NULL, property_key VARCHAR(255),
     property_value VARCHAR(1000), PRIMARY KEY (catalog_name, namespace, property_key))",
];
const IS_TABLE: &str = "catalog_name = $1 AND table_namespace = $2 AND table_name = $3";
const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

pub struct Sql {
    database: AnyPool,
    name: String,
    warehouse: String,
    files: Files,
}

/// A name may hold anything, and two may differ only in case.
fn folder_name(name: &str) -> String {
    let is_plain = |character: char| matches!(character, 'a'..='z' | '0'..='9' | '_' | '-');
    if name.chars().all(is_plain) {
        return name.to_owned();
    }
    let plain: String =
        name.to_lowercase().chars().map(|character| if is_plain(character) { character } else { '_' }).collect();
    format!("{plain}-{:08x}", xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as u32)
}

fn failed(cause: sqlx::Error) -> Error {
    let message = cause.to_string();
    let code = cause.as_database_error().and_then(|cause| cause.code()).unwrap_or_default();
    // Another program may hold SQLite's lock for a while. PostgreSQL's classes are of connections and shutdowns.
    let may_pass =
        message.contains("database is locked") || ["08", "57P", "53300"].iter().any(|class| code.starts_with(class));
    let is_lost = matches!(cause, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut) && !message.contains("certificate");
    if may_pass || is_lost { Error::transient(message) } else { Error::fatal(message) }
}

async fn within_time<T>(query: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    tokio::time::timeout(TIMEOUT, query)
        .await
        .map_err(|_| Error::transient("the catalog's database does not answer"))?
        .map_err(failed)
}

impl Sql {
    /// `None` if its tables are missing and it may not create them.
    pub async fn connect(
        uri: &str,
        name: &str,
        warehouse: String,
        files: Files,
        creates: bool,
    ) -> Result<Option<Self>> {
        sqlx::any::install_default_drivers();
        let database =
            AnyPoolOptions::new().max_connections(1).acquire_timeout(TIMEOUT / 2).connect(uri).await.map_err(failed)?;
        let catalog = Self { database, name: name.to_owned(), warehouse, files };
        match catalog.list(&[]).await {
            Err(error) if ["no such table", "does not exist"].iter().any(|words| error.to_string().contains(words)) => {
                for table in TABLES.iter().filter(|_| creates) {
                    catalog.execute(&format!("CREATE TABLE IF NOT EXISTS {table}"), Vec::new()).await?;
                }
                Ok(creates.then_some(catalog))
            }
            listed => listed.map(|_| Some(catalog)),
        }
    }

    /// The values for [`IS_TABLE`], and then these.
    fn values(&self, id: &TableId, more: &[&str]) -> Vec<String> {
        let TableIdent { namespace, name } = identifier(id);
        [self.name.clone(), namespace.join("."), name]
            .into_iter()
            .chain(more.iter().map(|value| (*value).to_owned()))
            .collect()
    }

    async fn execute(&self, sql: &str, values: Vec<String>) -> Result<u64> {
        let query = values.into_iter().fold(sqlx::query(sql), |query, value| query.bind(value));
        Ok(within_time(query.execute(&self.database)).await?.rows_affected())
    }

    async fn select<T: for<'r> FromRow<'r, AnyRow> + Send + Unpin>(
        &self,
        sql: &str,
        values: Vec<String>,
    ) -> Result<Vec<T>> {
        let query = values.into_iter().fold(sqlx::query_as(sql), |query, value| query.bind(value));
        within_time(query.fetch_all(&self.database)).await
    }
}

#[async_trait]
impl Catalog for Sql {
    async fn load(&self, id: &TableId) -> Result<Option<Table>> {
        let query = format!("SELECT metadata_location FROM iceberg_tables WHERE {IS_TABLE}");
        let Some((location,)) = self.select(&query, self.values(id, &[])).await?.pop() else { return Ok(None) };
        Table::read(id, location, &self.files).await.map(Some)
    }

    async fn list(&self, _: &[TableId]) -> Result<Vec<TableId>> {
        let query = "SELECT table_namespace, table_name FROM iceberg_tables WHERE catalog_name = $1";
        let names: Vec<(String, String)> = self.select(query, vec![self.name.clone()]).await?;
        Ok(names.iter().map(|(namespace, name)| TableId::new(namespace.split('.').chain([name.as_str()]))).collect())
    }

    async fn create(&self, id: &TableId, creation: TableCreation) -> Result<()> {
        let TableIdent { namespace, name } = identifier(id);
        let folders: Vec<String> = namespace.iter().chain([&name]).map(|part| folder_name(part)).collect();
        let metadata = first_metadata(format!("{}/{}", self.warehouse, folders.join("/")), creation)?;
        let location = MetadataLocation::try_new_with_metadata(&metadata).or_fatal()?;
        metadata.write_to(&self.files.io(), &location).await.or_fatal()?;
        files::sync_with_folders(&location.to_string(), folders.len() + 2)?;
        let insert =
            "INSERT INTO iceberg_namespace_properties VALUES ($1, $2, 'exists', 'true') ON CONFLICT DO NOTHING";
        self.execute(insert, vec![self.name.clone(), namespace.join(".")]).await?;
        // A catalog that Java has made may lack the column `iceberg_type`. Every reader takes NULL there for a table.
        let insert = "INSERT INTO iceberg_tables (catalog_name, table_namespace, table_name, metadata_location)
                      VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
        self.execute(insert, self.values(id, &[&location.to_string()])).await.map(drop)
    }

    async fn drop_table(&self, table: &Table) -> Result<Result<(), Mismatch>> {
        self.execute(&format!("DELETE FROM iceberg_tables WHERE {IS_TABLE}"), self.values(&table.id, &[])).await?;
        Ok(Ok(()))
    }

    async fn commit(&self, table: &Table, edited: TableMetadataBuildResult) -> Result<bool> {
        let old = table.inner.metadata_location_result().or_fatal()?;
        let location = old.parse::<MetadataLocation>().or_fatal()?.with_next_version();
        let location = location.try_with_new_metadata(&edited.metadata).or_fatal()?;
        edited.metadata.write_to(table.inner.file_io(), &location).await.or_fatal()?;
        let new = location.to_string();
        files::sync_with_folders(&new, 1)?;
        let update = format!(
            "UPDATE iceberg_tables SET metadata_location = $4, previous_metadata_location = $5 WHERE {IS_TABLE} AND metadata_location = $5"
        );
        let is_swapped = self.execute(&update, self.values(&table.id, &[&new, old])).await? == 1;
        if is_swapped {
            discard_old_metadata(table, &edited).await
        } else {
            files::discard(table.inner.file_io(), &new).await
        }
        Ok(is_swapped)
    }
}
