//! Iceberg's `hadoop` catalog: a folder for each table, in which the metadata file with the highest number counts.
//!
//! **Invariant.** A commit creates the next number only if it is free. The hint file is for other readers, and is not
//! trusted here, since a crash or a slow writer can leave it behind.

use async_trait::async_trait;
use iceberg::TableCreation;
use iceberg::spec::{TableMetadata, TableMetadataBuildResult};
use pipeline_api::{Error, Result, TableId};

use super::{Catalog, Table, discard_old_metadata, first_metadata, identifier};
use crate::commit::Mismatch;
use crate::storage::{self, Files};
use crate::{OrFatal, files};

const HINT: &str = "version-hint.text";

pub struct Hadoop {
    pub warehouse: String,
    pub files: Files,
}

fn version(name: &str) -> Option<u64> {
    name.rsplit('/').next()?.strip_prefix('v')?.strip_suffix(".metadata.json")?.trim_end_matches(".gz").parse().ok()
}

impl Hadoop {
    fn location(&self, id: &TableId) -> Result<String> {
        let identifier = identifier(id);
        let parts: Vec<&str> = identifier.namespace.iter().chain([&identifier.name]).map(String::as_str).collect();
        if parts.iter().any(|part| part.contains(['/', '#', '?', '%']) || part.trim_matches('.').is_empty()) {
            return Err(Error::fatal(format!(
                "{id} cannot be a folder's name, as a hadoop catalog needs. Give it another with a `route`"
            )));
        }
        Ok(format!("{}/{}", self.warehouse, parts.join("/")))
    }

    /// The paths of its metadata files, oldest first.
    async fn versions(&self, id: &TableId) -> Result<Vec<(u64, String)>> {
        let folder = format!("{}/metadata", self.location(id)?);
        let names = self.files.list(&folder, "v").await.or_fatal()?;
        let mut versions: Vec<_> =
            names.iter().filter_map(|(name, _)| Some((version(name)?, format!("{folder}/{name}")))).collect();
        versions.sort_unstable();
        Ok(versions)
    }

    async fn write(&self, id: &TableId, number: u64, metadata: &TableMetadata) -> Result<bool> {
        let folder = format!("{}/metadata", self.location(id)?);
        let io = self.files.io();
        let path = format!("{folder}/v{number}.metadata.json");
        if !self.files.create(&path, serde_json::to_vec(metadata)?.into()).await.or_fatal()? {
            return Ok(false);
        }
        files::sync_with_folders(&path, if number == 1 { id.parts().len() + 3 } else { 1 })?;
        // The number may have been free only because its file was old enough to be deleted.
        if self.versions(id).await?.last().is_some_and(|(last, _)| *last > number) {
            return Err(Error::transient("another writer has committed at the same time"));
        }
        io.new_output(format!("{folder}/{HINT}")).or_fatal()?.write(number.to_string().into()).await.or_fatal()?;
        Ok(true)
    }
}

#[async_trait]
impl Catalog for Hadoop {
    async fn load(&self, id: &TableId) -> Result<Option<Table>> {
        let Some((_, path)) = self.versions(id).await?.pop() else { return Ok(None) };
        Table::read(id, path, &self.files).await.map(Some)
    }

    /// On S3 it finds none, since that would mean listing every file of every table.
    async fn list(&self, beside: &[TableId]) -> Result<Vec<TableId>> {
        let mut ids = Vec::new();
        for namespace in super::namespaces(beside).into_iter().filter(|_| pipeline_s3::split(&self.warehouse).is_none())
        {
            let names = self.files.list(&format!("{}/{}", self.warehouse, namespace.join("/")), "").await.or_fatal()?;
            ids.extend(names.into_iter().map(|(name, _)| TableId::new(namespace.iter().cloned().chain([name]))));
        }
        ids.retain(|id| self.location(id).is_ok_and(|folder| storage::local(&folder).is_dir()));
        Ok(ids)
    }

    async fn create(&self, id: &TableId, creation: TableCreation) -> Result<()> {
        self.write(id, 1, &first_metadata(self.location(id)?, creation)?).await.map(drop)
    }

    async fn drop_table(&self, table: &Table) -> Result<Result<(), Mismatch>> {
        let hint = format!("{}/metadata/{HINT}", self.location(&table.id)?);
        for path in [hint].into_iter().chain(self.versions(&table.id).await?.into_iter().map(|(_, path)| path)) {
            table.inner.file_io().delete(path).await.or_fatal()?;
        }
        Ok(Ok(()))
    }

    async fn commit(&self, table: &Table, edited: TableMetadataBuildResult) -> Result<bool> {
        let number = version(table.inner.metadata_location_result().or_fatal()?).unwrap_or(0) + 1;
        let is_written = self.write(&table.id, number, &edited.metadata).await?;
        if is_written {
            discard_old_metadata(table, &edited).await;
        }
        Ok(is_written)
    }
}
