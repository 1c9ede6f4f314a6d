//! The embedded catalog: Iceberg's SQL catalog in a SQLite file, with the tables' files beside it.
//!
//! The catalog crate creates and loads tables. It cannot take a commit that has deletes, so the swap is done here.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use iceberg::io::LocalFsStorageFactory;
use iceberg::spec::{Schema, TableMetadata, TableMetadataBuilder, UnboundPartitionSpec};
use iceberg::{Catalog as _, CatalogBuilder, ErrorKind, MetadataLocation, NamespaceIdent, TableCreation, TableIdent};
use iceberg_catalog_sql::{SqlBindStyle, SqlCatalog, SqlCatalogBuilder};
use pipeline_api::{Error, Marker, Problem, Result, TableId};
use uuid::Uuid;

use crate::{OrFatal, files};

/// Readers must open the catalog under this name.
const NAME: &str = "pipeline";
const FILE: &str = "catalog.db";
/// A property, because snapshots and their summaries expire.
pub const MARKER_PROPERTY: &str = "pipeline.marker";

pub struct Catalog {
    inner: SqlCatalog,
    database: sqlx::AnyPool,
    warehouse: String,
}

/// A table as it was when loaded.
pub struct Table {
    pub id: TableId,
    pub inner: iceberg::table::Table,
}

impl Table {
    pub fn metadata(&self) -> &TableMetadata {
        self.inner.metadata()
    }

    pub fn property(&self, name: &str) -> Option<&str> {
        self.metadata().properties().get(name).map(String::as_str)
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

impl Catalog {
    pub fn exists(warehouse: &Path) -> bool {
        warehouse.join(FILE).exists()
    }

    /// Creates it if it is missing.
    pub async fn open(warehouse: &Path) -> Result<Self> {
        let folder = (std::fs::create_dir_all(warehouse).and_then(|()| warehouse.canonicalize()))
            .map_err(|cause| Error::io("create", warehouse, cause))?;
        let file =
            url::Url::from_file_path(folder.join(FILE)).map_err(|()| Error::io("open", &folder, "not a local path"))?;
        let (uri, warehouse) = (format!("sqlite://{}?mode=rwc", file.path()), format!("file://{}", folder.display()));
        let builder =
            SqlCatalogBuilder::default().uri(&uri).warehouse_location(&warehouse).sql_bind_style(SqlBindStyle::QMark);
        let inner = builder.with_storage_factory(Arc::new(LocalFsStorageFactory)).load(NAME, HashMap::new()).await;
        let inner = inner.map_err(|cause| failed(cause).within(folder.join(FILE).display()))?;
        let database = sqlx::any::AnyPoolOptions::new().max_connections(1).connect_lazy(&uri).map_err(failed)?;
        Ok(Self { inner, database, warehouse })
    }

    pub async fn load(&self, id: &TableId) -> Result<Option<Table>> {
        match self.inner.load_table(&identifier(id)).await {
            Ok(inner) => Ok(Some(Table { id: id.clone(), inner })),
            Err(error) if error.kind() == ErrorKind::TableNotFound => Ok(None),
            Err(error) => Err(failed(error).within(format!("Iceberg table {id}"))),
        }
    }

    /// Every table in it.
    pub async fn list(&self) -> Result<Vec<TableId>> {
        let query =
            sqlx::query_as("SELECT table_namespace, table_name FROM iceberg_tables WHERE catalog_name = ?").bind(NAME);
        let names: Vec<(String, String)> = query.fetch_all(&self.database).await.map_err(failed)?;
        Ok(names.iter().map(|(namespace, name)| TableId::new(namespace.split('.').chain([name.as_str()]))).collect())
    }

    pub async fn create(
        &self,
        id: &TableId,
        schema: Schema,
        spec: UnboundPartitionSpec,
        properties: HashMap<String, String>,
    ) -> Result<Table> {
        let TableIdent { namespace, name } = identifier(id);
        if !self.inner.namespace_exists(&namespace).await.map_err(failed)? {
            self.inner.create_namespace(&namespace, HashMap::new()).await.map_err(failed)?;
        }
        let folders: Vec<String> = namespace.iter().chain([&name]).map(|part| folder_name(part)).collect();
        let location = format!("{}/{}", self.warehouse, folders.join("/"));
        let creation = TableCreation::builder()
            .name(name)
            .location(location)
            .schema(schema)
            .partition_spec(spec)
            .properties(properties)
            .build();
        let inner = self.inner.create_table(&namespace, creation).await.map_err(failed)?;
        files::sync_with_folders(inner.metadata_location_result().or_fatal()?, folders.len() + 2)?;
        tracing::info!("created Iceberg table {id}");
        Ok(Table { id: id.clone(), inner })
    }

    /// Removes it from the catalog. Its files stay.
    pub async fn drop_table(&self, id: &TableId) -> Result<()> {
        self.inner.drop_table(&identifier(id)).await.map_err(failed)
    }

    /// Makes `edit` the table's metadata. Returns `false` if someone else has changed the table since it was loaded.
    pub async fn swap(&self, table: &Table, edit: TableMetadataBuilder) -> Result<bool> {
        let (old, file_io) = (table.inner.metadata_location_result().or_fatal()?, table.inner.file_io());
        let edited = edit.build().or_fatal()?;
        let location = old.parse::<MetadataLocation>().or_fatal()?.with_next_version();
        let location = location.try_with_new_metadata(&edited.metadata).or_fatal()?;
        edited.metadata.write_to(file_io, &location).await.or_fatal()?;
        files::sync_with_folders(&location.to_string(), 1)?;

        let TableIdent { namespace, name } = identifier(&table.id);
        let update = "UPDATE iceberg_tables SET metadata_location = ?, previous_metadata_location = ?
                      WHERE catalog_name = ? AND table_namespace = ? AND table_name = ? AND metadata_location = ?";
        let values = [location.to_string(), old.to_owned(), NAME.to_owned(), namespace.join("."), name, old.to_owned()];
        let query = values.into_iter().fold(sqlx::query(update), |query, value| query.bind(value));
        let is_swapped = query.execute(&self.database).await.map_err(failed)?.rows_affected() == 1;
        for expired in edited.expired_metadata_logs.iter().filter(|_| is_swapped) {
            files::discard(file_io, &expired.metadata_file).await;
        }
        Ok(is_swapped)
    }
}

/// Another program may hold SQLite's lock for a while.
fn failed(cause: impl std::fmt::Display) -> Error {
    let message = cause.to_string();
    if message.contains("database is locked") { Error::transient(message) } else { Error::fatal(message) }
}
