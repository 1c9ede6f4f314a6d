//! Where tables are found, and how a change to one is committed. The Iceberg crate's own catalogs cannot take a commit
//! that has deletes.

mod config;
pub mod ddl;
mod hadoop;
mod rest;
mod sql;

use async_trait::async_trait;
use iceberg::spec::{TableMetadata, TableMetadataBuildResult, TableMetadataBuilder};
use iceberg::{NamespaceIdent, Runtime, TableCreation, TableIdent};
use pipeline_api::{Error, Marker, Problem, Result, TableId};
use uuid::Uuid;

use crate::OrFatal;
use crate::commit::Mismatch;
use crate::files::{self, Home};
use crate::storage::Files;
pub use config::CatalogConfig;

/// A property, because snapshots and their summaries expire.
pub const MARKER_PROPERTY: &str = "pipeline.marker";

#[async_trait]
pub trait Catalog: Send + Sync {
    async fn load(&self, id: &TableId) -> Result<Option<Table>>;

    /// At least the tables that share a namespace with one of these.
    async fn list(&self, beside: &[TableId]) -> Result<Vec<TableId>>;

    /// With its namespace, if that is missing. It is no error if the table has been created meanwhile.
    async fn create(&self, id: &TableId, creation: TableCreation) -> Result<()>;

    /// Its data stays.
    async fn drop_table(&self, table: &Table) -> Result<Result<(), Mismatch>>;

    /// Returns `false` if someone else has changed the table since it was loaded. After an error the outcome is unknown.
    async fn commit(&self, table: &Table, edited: TableMetadataBuildResult) -> Result<bool>;

    async fn swap(&self, table: &Table, edit: TableMetadataBuilder) -> Result<bool> {
        self.commit(table, edit.build().or_fatal()?).await
    }
}

/// A table as it was when loaded.
pub struct Table {
    pub id: TableId,
    pub inner: iceberg::table::Table,
    pub files: Files,
}

impl Table {
    fn new(id: &TableId, metadata: TableMetadata, location: Option<String>, files: &Files) -> Result<Self> {
        let builder =
            iceberg::table::Table::builder().identifier(identifier(id)).file_io(files.io()).runtime(Runtime::current());
        let builder = location.into_iter().fold(builder, |builder, location| builder.metadata_location(location));
        Ok(Self {
            id: id.clone(),
            inner: builder.metadata(metadata).disable_cache().build().or_fatal()?,
            files: files.clone(),
        })
    }

    async fn read(id: &TableId, location: String, files: &Files) -> Result<Self> {
        let metadata = TableMetadata::read_from(&files.io(), &location).await.or_fatal();
        Self::new(
            id,
            metadata.map_err(|error: Error| error.within(format!("Iceberg table {id}")))?,
            Some(location),
            files,
        )
    }

    pub fn home(&self) -> Home {
        Home::of(self)
    }

    pub fn number(&self, property: &str) -> Option<u64> {
        self.property(property)?.trim().parse().ok()
    }

    pub fn metadata(&self) -> &TableMetadata {
        self.inner.metadata()
    }

    pub fn property(&self, name: &str) -> Option<&str> {
        self.metadata().properties().get(name).map(String::as_str)
    }

    /// Of a table that a pipeline has made.
    pub fn marker(&self) -> Result<Marker> {
        Marker::decode(self.property(MARKER_PROPERTY).unwrap_or_default().as_bytes())
    }

    /// Its marker, if the pipeline with this state wrote it.
    pub fn own_marker(&self, lineage: Option<Uuid>) -> Result<Marker, Problem> {
        let holder = format!("Iceberg table {}", self.id);
        let Some(marker) = self.property(MARKER_PROPERTY) else {
            return Err(Problem::error(format!("{holder} exists, and no pipeline made it"))
                .fix("drop it, or name another warehouse"));
        };
        let marker = Marker::decode(marker.as_bytes()).map_err(|error| error.within(&holder))?;
        if Some(marker.lineage) != lineage {
            return Err(marker.foreign(&holder, lineage).fix("restore the state; or, to copy it anew, drop the table"));
        }
        Ok(marker)
    }

    /// The start of a change to it.
    pub fn edit(&self) -> TableMetadataBuilder {
        self.metadata().clone().into_builder(self.inner.metadata_location().map(str::to_owned))
    }
}

/// The last part of an id is the table, and the rest its namespace.
fn identifier(id: &TableId) -> TableIdent {
    let namespace =
        NamespaceIdent::from_vec(id.namespace().to_vec()).unwrap_or_else(|_| NamespaceIdent::new("default".to_owned()));
    TableIdent::new(namespace, id.name().to_owned())
}

/// Makes a table's first metadata, in a folder that the catalog has chosen.
fn first_metadata(location: String, creation: TableCreation) -> Result<TableMetadata> {
    let builder = TableMetadataBuilder::from_table_creation(TableCreation { location: Some(location), ..creation });
    Ok(builder.and_then(TableMetadataBuilder::build).or_fatal()?.metadata)
}

async fn discard_old_metadata(table: &Table, edited: &TableMetadataBuildResult) {
    if table.property(crate::settings::DELETES_METADATA) != Some("false") {
        for expired in &edited.expired_metadata_logs {
            files::discard(table.inner.file_io(), &expired.metadata_file).await;
        }
    }
}

fn namespaces(ids: &[TableId]) -> std::collections::BTreeSet<Vec<String>> {
    ids.iter().map(|id| identifier(id).namespace.inner()).collect()
}
