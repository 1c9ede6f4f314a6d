//! The statements of Iceberg's SQL catalog. Each table has a row, which points at its metadata file.
//!
//! **Invariant.** A row is changed only if it still points at the file that was loaded.
//!
//! **Crashes.** A metadata file is durable before a row points at it. A crash in between leaves the file unused.

use std::time::Duration;

use async_trait::async_trait;
use iceberg::spec::TableMetadataBuildResult;
use iceberg::{MetadataLocation, TableCreation, TableIdent};
use pipeline_api::{Code, Error, Result, TableId};
use uuid::Uuid;

use super::database::Database;
use super::version_hint;
use crate::catalog::contract::{Catalog, DropOutcome};
use crate::catalog::metadata_files::{
    discard_old_metadata, first_metadata, folder_name, next_location, write_metadata,
};
use crate::error::OrCode;
use crate::storage::{TableStorage, discard};
use crate::table::{Table, identifier, properties};

const CREATE_OWN_TABLES: [&str; 2] = [
    "CREATE TABLE IF NOT EXISTS iceberg_tables (catalog_name VARCHAR(255) NOT NULL, \
     table_namespace VARCHAR(255) NOT NULL, table_name VARCHAR(255) NOT NULL, metadata_location VARCHAR(1000), \
     previous_metadata_location VARCHAR(1000), iceberg_type VARCHAR(5), \
     PRIMARY KEY (catalog_name, table_namespace, table_name))",
    "CREATE TABLE IF NOT EXISTS iceberg_namespace_properties (catalog_name VARCHAR(255) NOT NULL, \
     namespace VARCHAR(255) NOT NULL, property_key VARCHAR(255), property_value VARCHAR(1000), \
     PRIMARY KEY (catalog_name, namespace, property_key))",
];
/// The condition that finds a table's row. [`SqlCatalog::row_key`] has its parameters.
const IS_TABLE: &str = "catalog_name = $1 AND table_namespace = $2 AND table_name = $3";
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct SqlCatalog {
    pub database: Box<dyn Database>,
    /// Several catalogs may share the database, each under its own name.
    pub name: String,
    pub warehouse: String,
    pub storage: TableStorage,
    /// This is false for a check or a read, which must change nothing.
    pub repairs_hints: bool,
}

/// What to do about a catalog that does not exist yet.
#[derive(Clone, Copy, PartialEq)]
pub enum WhenMissing {
    Create,
    Leave,
}

impl SqlCatalog {
    /// Looks for the SQL tables in which the catalog lives. Returns whether they exist afterwards.
    pub async fn find_own_tables(&self, when_missing: WhenMissing) -> Result<bool> {
        match self.list(&[]).await {
            Ok(_) => return Ok(true),
            Err(error) if error.code() == Code::NotFound => {}
            Err(error) => return Err(error),
        }
        if when_missing == WhenMissing::Leave {
            return Ok(false);
        }

        for statement in CREATE_OWN_TABLES {
            self.execute(statement, &[]).await?;
        }
        Ok(true)
    }

    fn row_key(&self, id: &TableId) -> Vec<String> {
        let TableIdent { namespace, name } = identifier(id);
        vec![self.name.clone(), namespace.join("."), name]
    }

    async fn create_namespace(&self, table: &TableId) -> Result<()> {
        let insert =
            "INSERT INTO iceberg_namespace_properties VALUES ($1, $2, 'exists', 'true') ON CONFLICT DO NOTHING";
        self.execute(insert, &[self.name.clone(), identifier(table).namespace.join(".")]).await.map(drop)
    }

    async fn execute(&self, sql: &str, parameters: &[String]) -> Result<u64> {
        tracing::debug!("sending to the catalog: {sql}");
        with_timeout(self.database.execute(sql, parameters)).await
    }

    async fn select(&self, sql: &str, parameters: &[String]) -> Result<Vec<Vec<String>>> {
        tracing::debug!("sending to the catalog: {sql}");
        with_timeout(self.database.select(sql, parameters)).await
    }
}

async fn with_timeout<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let timed_out = |_| Error::new(Code::Unreachable, "the catalog's database does not answer");
    tokio::time::timeout(TIMEOUT, call).await.map_err(timed_out)?
}

#[async_trait]
impl Catalog for SqlCatalog {
    async fn load(&self, id: &TableId) -> Result<Option<Table>> {
        let query = format!("SELECT metadata_location FROM iceberg_tables WHERE {IS_TABLE}");
        let rows = self.select(&query, &self.row_key(id)).await?;
        let Some(location) = rows.into_iter().flatten().next() else {
            return Ok(None);
        };
        let table = Table::read(id, location.clone(), &self.storage).await?;
        // A table without a marker may be another program's.
        if self.repairs_hints && table.has_property(properties::MARKER) {
            version_hint::advance(&location)?;
        }
        Ok(Some(table))
    }

    async fn list(&self, _: &[TableId]) -> Result<Vec<TableId>> {
        let query = "SELECT table_namespace, table_name FROM iceberg_tables WHERE catalog_name = $1";
        let mut ids = Vec::new();
        for row in self.select(query, std::slice::from_ref(&self.name)).await? {
            if let [namespace, name] = &row[..] {
                ids.push(TableId::new(namespace.split('.').chain([name.as_str()])));
            }
        }
        Ok(ids)
    }

    async fn create(&self, id: &TableId, creation: TableCreation) -> Result<()> {
        let TableIdent { namespace, name } = identifier(id);
        let folders: Vec<String> = namespace.iter().chain([&name]).map(|part| folder_name(part)).collect();
        let mut folder = format!("{}/{}", self.warehouse, folders.join("/"));
        // A table that has been renamed keeps its folder, and readers that go by the folder can find only one table there.
        let users = "SELECT table_name FROM iceberg_tables WHERE substr(metadata_location, 1, length($1)) = $1";
        if !self.select(users, &[format!("{folder}/metadata/")]).await?.is_empty() {
            folder = format!("{folder}-{}", Uuid::new_v4().simple());
        }
        let metadata = first_metadata(folder, creation)?;
        let location = MetadataLocation::try_new_with_metadata(&metadata).or_code(Code::UnsupportedTable)?;
        write_metadata(&self.storage.io(), &metadata, &location, folders.len() + 2).await?;
        let location = location.to_string();

        self.create_namespace(id).await?;
        // A catalog that Java has made may lack the column `iceberg_type`. Every reader takes NULL there for a table.
        let insert = "INSERT INTO iceberg_tables (catalog_name, table_namespace, table_name, metadata_location) \
                      VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
        let mut parameters = self.row_key(id);
        parameters.push(location.clone());
        if self.execute(insert, &parameters).await? == 1 {
            version_hint::remove(&location)?;
            version_hint::advance(&location)?;
        }
        Ok(())
    }

    async fn drop_table(&self, table: &Table) -> Result<DropOutcome> {
        version_hint::remove(table.metadata_location()?)?;
        self.execute(&format!("DELETE FROM iceberg_tables WHERE {IS_TABLE}"), &self.row_key(&table.id)).await?;
        Ok(DropOutcome::Dropped)
    }

    async fn rename(&self, table: &Table, to: &TableId) -> Result<bool> {
        self.create_namespace(to).await?;
        let update = format!(
            "UPDATE iceberg_tables SET table_namespace = $4, table_name = $5 WHERE {IS_TABLE} AND metadata_location = $6"
        );
        let TableIdent { namespace, name } = identifier(to);
        let mut parameters = self.row_key(&table.id);
        parameters.extend([namespace.join("."), name, table.metadata_location()?.to_owned()]);
        Ok(self.execute(&update, &parameters).await? == 1)
    }

    async fn commit(&self, table: &Table, edited: TableMetadataBuildResult) -> Result<bool> {
        let old = table.metadata_location()?;
        let next = next_location(table, &edited.metadata)?;
        write_metadata(table.io(), &edited.metadata, &next, 1).await?;
        let new = next.to_string();

        let update = format!(
            "UPDATE iceberg_tables SET metadata_location = $4, previous_metadata_location = $5 \
             WHERE {IS_TABLE} AND metadata_location = $5"
        );
        let mut parameters = self.row_key(&table.id);
        parameters.extend([new.clone(), old.to_owned()]);
        let is_swapped = self.execute(&update, &parameters).await? == 1;

        if is_swapped {
            version_hint::advance(&new)?;
            discard_old_metadata(table, &edited).await;
        } else {
            discard(table.io(), &new).await;
        }
        Ok(is_swapped)
    }
}
