//! Iceberg's `hadoop` catalog. Each table has a folder, in which the metadata file with the highest number counts.
//!
//! **Invariant.** A commit creates the next number only if that number is free.
//!
//! **Crashes.** A metadata file appears whole or not at all. The hint file is for other readers, and is not trusted
//! here, since a crash or a slow writer can leave it out of date.

use async_trait::async_trait;
use iceberg::spec::{TableMetadata, TableMetadataBuildResult};
use iceberg::{TableCreation, TableIdent};
use pipeline_api::{Code, Error, Result, TableId};

use super::contract::{Catalog, DropOutcome, namespaces};
use super::metadata_files::{discard_old_metadata, first_metadata};
use crate::error::OrCode;
use crate::storage::{TableStorage, local_path, sync_with_folders};
use crate::table::{Table, identifier};

const HINT: &str = "version-hint.text";

pub struct HadoopCatalog {
    pub warehouse: String,
    pub storage: TableStorage,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MetadataFile {
    version: u64,
    path: String,
}

/// The number in a name such as `v12.metadata.json` or `v12.gz.metadata.json`.
fn parse_version(path: &str) -> Option<u64> {
    let name = path.rsplit('/').next()?;
    name.strip_prefix('v')?.strip_suffix(".metadata.json")?.trim_end_matches(".gz").parse().ok()
}

impl HadoopCatalog {
    fn table_folder(&self, id: &TableId) -> Result<String> {
        let TableIdent { namespace, name } = identifier(id);
        let mut parts = namespace.inner();
        parts.push(name);
        if parts.iter().any(|part| part.contains(['/', '#', '?', '%']) || part.trim_matches('.').is_empty()) {
            let message =
                format!("{id} cannot be a folder's name, as a hadoop catalog needs. Give it another with a `route`");
            return Err(Error::new(Code::UnsupportedTable, message).of_table(id));
        }
        Ok(format!("{}/{}", self.warehouse, parts.join("/")))
    }

    fn metadata_folder(&self, id: &TableId) -> Result<String> {
        Ok(format!("{}/metadata", self.table_folder(id)?))
    }

    /// Lists a table's metadata files, oldest first.
    async fn metadata_files(&self, id: &TableId) -> Result<Vec<MetadataFile>> {
        let folder = self.metadata_folder(id)?;
        let mut files = Vec::new();
        for entry in self.storage.list(&folder, "v").await.or_code(Code::Io)? {
            if let Some(version) = parse_version(&entry.name) {
                files.push(MetadataFile { version, path: format!("{folder}/{}", entry.name) });
            }
        }
        files.sort_unstable();
        Ok(files)
    }

    /// Returns `false` if the version is taken.
    async fn write(&self, id: &TableId, version: u64, metadata: &TableMetadata) -> Result<bool> {
        let folder = self.metadata_folder(id)?;
        let path = format!("{folder}/v{version}.metadata.json");
        if !self.storage.create(&path, &serde_json::to_vec(metadata)?).await.or_code(Code::Io)? {
            return Ok(false);
        }
        // With the first version, every folder up to the warehouse may be new.
        sync_with_folders(&path, if version == 1 { id.parts().len() + 3 } else { 1 })?;

        // The number may have been free only because its file was old enough to be deleted.
        if self.metadata_files(id).await?.last().is_some_and(|last| last.version > version) {
            return Err(Error::new(Code::OutcomeUnknown, "another writer has committed at the same time"));
        }
        Ok(true)
    }

    async fn write_hint(&self, id: &TableId, version: u64) -> Result<()> {
        let hint = self.storage.io().new_output(format!("{}/{HINT}", self.metadata_folder(id)?)).or_code(Code::Io)?;
        hint.write(version.to_string().into()).await.or_code(Code::Io)
    }
}

#[async_trait]
impl Catalog for HadoopCatalog {
    async fn load(&self, id: &TableId) -> Result<Option<Table>> {
        let Some(newest) = self.metadata_files(id).await?.pop() else {
            return Ok(None);
        };
        Table::read(id, newest.path, &self.storage).await.map(Some)
    }

    /// On S3 this finds no table, since that would mean listing every file of every table.
    async fn list(&self, beside: &[TableId]) -> Result<Vec<TableId>> {
        let mut ids = Vec::new();
        if pipeline_s3::split(&self.warehouse).is_some() {
            return Ok(ids);
        }

        for namespace in namespaces(beside) {
            let folder = format!("{}/{}", self.warehouse, namespace.join("/"));
            for entry in self.storage.list(&folder, "").await.or_code(Code::Io)? {
                let id = TableId::new(namespace.iter().cloned().chain([entry.name]));
                if self.table_folder(&id).is_ok_and(|folder| local_path(&folder).is_dir()) {
                    ids.push(id);
                }
            }
        }
        Ok(ids)
    }

    async fn create(&self, id: &TableId, creation: TableCreation) -> Result<()> {
        let metadata = first_metadata(self.table_folder(id)?, creation)?;
        if self.write(id, 1, &metadata).await? {
            self.write_hint(id, 1).await?;
        }
        Ok(())
    }

    async fn drop_table(&self, table: &Table) -> Result<DropOutcome> {
        let hint = format!("{}/{HINT}", self.metadata_folder(&table.id)?);
        let files = self.metadata_files(&table.id).await?;

        table.io().delete(hint).await.or_code(Code::Io)?;
        for file in files {
            table.io().delete(file.path).await.or_code(Code::Io)?;
        }
        Ok(DropOutcome::Dropped)
    }

    async fn commit(&self, table: &Table, edited: TableMetadataBuildResult) -> Result<bool> {
        let version = parse_version(table.metadata_location()?).unwrap_or(0) + 1;
        let is_written = self.write(&table.id, version, &edited.metadata).await?;
        if is_written {
            let (hinted, ()) = tokio::join!(self.write_hint(&table.id, version), discard_old_metadata(table, &edited));
            hinted?;
        }
        Ok(is_written)
    }
}
