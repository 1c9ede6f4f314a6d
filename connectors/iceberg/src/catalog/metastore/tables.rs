//! The catalog on a metastore.
//!
//! **Invariant.** An entry is changed only if it still points at the file that was loaded.
//!
//! **Crashes.** A metadata file is durable before an entry points at it. A crash in between leaves the file unused. So
//! does a lost reply, since a file is deleted only once the metastore has said that it did not take it.

use async_trait::async_trait;
use futures::FutureExt;
use iceberg::spec::TableMetadataBuildResult;
use iceberg::{MetadataLocation, TableCreation};
use pipeline_api::{Code, Result, TableId};
use tokio::sync::Mutex;
use uuid::Uuid;

use super::contract::Metastore;
use super::entry::{Entry, is_iceberg, metadata_location};
use super::name::Name;
use crate::catalog::contract::{Catalog, DropOutcome, name_taken, namespaces};
use crate::catalog::metadata_files::{
    discard_old_metadata, first_metadata, folder_name, next_location, write_metadata,
};
use crate::error::OrCode;
use crate::storage::{TableStorage, discard};
use crate::table::Table;

/// With a table's first file, these folders may be new: `metadata`, the table's, the database's and the warehouse.
const NEW_FOLDERS: usize = 4;

pub struct MetastoreCatalog {
    metastore: Box<dyn Metastore>,
    warehouse: String,
    storage: TableStorage,
    /// Hive may fail both of two requests that create one database at once.
    creating_database: Mutex<()>,
}

impl MetastoreCatalog {
    pub fn new(metastore: impl Metastore + 'static, warehouse: String, storage: TableStorage) -> Self {
        Self { metastore: Box::new(metastore), warehouse, storage, creating_database: Mutex::new(()) }
    }

    fn name(&self, id: &TableId) -> Result<Name> {
        Name::of(id, self.metastore.takes_any_name())
    }

    fn database_folder(&self, name: &Name) -> String {
        format!("{}/{}.db", self.warehouse, folder_name(&name.database))
    }

    /// A table that was renamed or dropped has left its files, and another engine's cleanup of a folder that two tables
    /// share would delete one table's. So a folder is used only once.
    async fn free_folder(&self, name: &Name) -> Result<String> {
        let folder = format!("{}/{}", self.database_folder(name), folder_name(&name.table));
        let files = self.storage.list(&folder, "").await.or_code(Code::Io)?;
        Ok(if files.is_empty() { folder } else { format!("{folder}-{}", Uuid::new_v4().simple()) })
    }

    async fn create_database(&self, name: &Name) -> Result<()> {
        if self.metastore.has_database(&name.database).await? {
            return Ok(());
        }
        let _creating = self.creating_database.lock().await;
        self.metastore.create_database(&name.database, &self.database_folder(name)).await
    }
}

#[async_trait]
impl Catalog for MetastoreCatalog {
    async fn load(&self, id: &TableId) -> Result<Option<Table>> {
        let Some(parameters) = self.metastore.parameters(&self.name(id)?).await? else {
            return Ok(None);
        };
        let Some(location) = metadata_location(&parameters).filter(|_| is_iceberg(&parameters)) else {
            return Err(name_taken(id));
        };
        Table::read(id, location.to_owned(), &self.storage).await.map(Some)
    }

    async fn list(&self, beside: &[TableId]) -> Result<Vec<TableId>> {
        let mut ids = Vec::new();
        for namespace in namespaces(beside) {
            let [database] = namespace.as_slice() else { continue };
            for table in self.metastore.list(&database.to_lowercase()).await? {
                let id = TableId::new([database.clone(), table]);
                // A name that the sink refuses cannot be that of one of its tables.
                if self.name(&id).is_ok() {
                    ids.push(id);
                }
            }
        }
        Ok(ids)
    }

    async fn create(&self, id: &TableId, creation: TableCreation) -> Result<()> {
        let name = self.name(id)?;
        let (folder, ()) = tokio::try_join!(self.free_folder(&name), self.create_database(&name))?;

        let metadata = first_metadata(folder, creation)?;
        let location = MetadataLocation::try_new_with_metadata(&metadata).or_code(Code::UnsupportedTable)?;
        let io = self.storage.io();
        write_metadata(&io, &metadata, &location, NEW_FOLDERS).await?;

        let entry = Entry::new(&metadata, location.to_string());
        if !self.metastore.create(&name, &entry).await? {
            tracing::debug!("another writer has created Iceberg table {id}");
        }
        Ok(())
    }

    async fn drop_table(&self, table: &Table) -> Result<DropOutcome> {
        self.metastore.remove(&self.name(&table.id)?).await?;
        Ok(DropOutcome::Dropped)
    }

    async fn rename(&self, table: &Table, to: &TableId) -> Result<bool> {
        let to = self.name(to)?;
        self.create_database(&to).await?;
        self.metastore.rename(&self.name(&table.id)?, table.metadata_location()?, &to).await
    }

    async fn commit(&self, table: &Table, edited: TableMetadataBuildResult) -> Result<bool> {
        let name = self.name(&table.id)?;
        let next = next_location(table, &edited.metadata)?;
        let entry = Entry::new(&edited.metadata, next.to_string());

        let from = table.metadata_location()?;
        let writing = write_metadata(table.io(), &edited.metadata, &next, 1).boxed();
        let mut is_swapped = self.metastore.swap(&name, from, &entry, writing).await?;
        if !is_swapped {
            // A request that was repeated on its way is refused because of its own first copy.
            let Some(now) = self.load_same(&table.id, table.uuid()).await? else { return Ok(false) };
            let current = now.metadata_location()?;
            let ours = entry.metadata_location.as_str();
            // That copy may yet land, so the file stays.
            if current == from {
                return Ok(false);
            }
            let log = now.stored_metadata().metadata_log();
            is_swapped = current == ours || log.iter().any(|old| old.metadata_file == ours);
        }

        if is_swapped {
            discard_old_metadata(table, &edited).await;
        } else {
            discard(table.io(), &entry.metadata_location).await;
        }
        Ok(is_swapped)
    }
}
