//! A table as it was when a catalog loaded it.

use std::collections::BTreeSet;

use iceberg::io::FileIO;
use iceberg::spec::{MAIN_BRANCH, PartitionSpecRef, TableMetadata, TableMetadataBuilder};
use iceberg::{NamespaceIdent, Runtime, TableIdent};
use parquet::basic::Compression;
use pipeline_api::{Code, Error, Marker, Problem, Result, TableId};
use uuid::Uuid;

use super::fills::Fills;
use super::properties;
use super::rebuild::{self, StoredRebuild};
use super::schema::FieldIds;
use crate::error::{OrCode, in_table};
use crate::format::FileFactory;
use crate::storage::TableStorage;

const DEFAULT_TARGET_BYTES: u64 = 256 << 20;

/// During a [rebuild](super::rebuild), this shows the new table. [`Self::into_published`] gives the one that readers see.
pub struct Table {
    pub id: TableId,
    pub inner: iceberg::table::Table,
    pub storage: TableStorage,
    /// The table as the catalog has it. This differs from `inner` only during a rebuild.
    stored: iceberg::table::Table,
    rebuild: Option<StoredRebuild>,
}

/// A table's name in a catalog. The last part of an id is the table, and the rest is its namespace.
pub fn identifier(id: &TableId) -> TableIdent {
    let namespace = NamespaceIdent::from_vec(id.namespace().to_vec());
    let namespace = namespace.unwrap_or_else(|_| NamespaceIdent::new("default".to_owned()));
    TableIdent::new(namespace, id.name().to_owned())
}

impl Table {
    /// `location` is that of the file which holds `metadata`, if the catalog has told it.
    pub fn new(
        id: &TableId,
        metadata: TableMetadata,
        location: Option<String>,
        storage: &TableStorage,
    ) -> Result<Self> {
        let build = |metadata: TableMetadata| {
            let mut builder = iceberg::table::Table::builder()
                .identifier(identifier(id))
                .file_io(storage.io())
                .runtime(Runtime::current());
            if let Some(location) = &location {
                builder = builder.metadata_location(location);
            }
            builder.metadata(metadata).disable_cache().build().or_code(Code::UnsupportedTable)
        };

        let rebuild = StoredRebuild::of(&metadata)?;
        let stored = build(metadata)?;
        let inner = match &rebuild {
            Some(rebuild) => build(rebuild.preview(stored.metadata())?)?,
            None => stored.clone(),
        };
        Ok(Self { id: id.clone(), inner, storage: storage.clone(), stored, rebuild })
    }

    /// The table as its readers see it.
    pub fn into_published(self) -> Self {
        Self { inner: self.stored.clone(), rebuild: None, ..self }
    }

    pub fn rebuild(&self) -> Option<&StoredRebuild> {
        self.rebuild.as_ref()
    }

    /// Returns `None` unless some of the table's files may have to be written again before readers see them.
    pub fn fills(&self) -> Option<&Fills> {
        Some(&self.rebuild.as_ref()?.fills).filter(|fills| !fills.is_empty())
    }

    /// Whether the rebuild has given up all rows, and has had no commit since.
    pub fn is_emptied(&self) -> bool {
        let emptied_by = self.rebuild().and_then(|rebuild| rebuild.emptied_by);
        emptied_by.is_some() && emptied_by == self.metadata().current_snapshot_id()
    }

    /// The ids of the fields by which the table is or has been partitioned.
    pub fn partition_sources(&self) -> BTreeSet<i32> {
        let fields = self.metadata().partition_specs_iter().flat_map(|spec| spec.fields());
        fields.map(|field| field.source_id).collect()
    }

    /// The branch that takes the sink's commits.
    pub fn branch(&self) -> &'static str {
        if self.rebuild.is_some() { rebuild::BRANCH } else { MAIN_BRANCH }
    }

    /// The metadata that the catalog has, and that [`Self::edit`] starts from.
    pub fn stored_metadata(&self) -> &TableMetadata {
        self.stored.metadata()
    }

    /// Loads a table from its metadata file.
    pub async fn read(id: &TableId, location: String, storage: &TableStorage) -> Result<Self> {
        let metadata = TableMetadata::read_from(&storage.io(), &location).await;
        let metadata = metadata.or_code(Code::DestinationDamaged).map_err(|error| in_table(error, id))?;
        Self::new(id, metadata, Some(location), storage)
    }

    pub fn metadata(&self) -> &TableMetadata {
        self.inner.metadata()
    }

    pub fn metadata_location(&self) -> Result<&str> {
        self.inner.metadata_location_result().or_code(Code::Internal)
    }

    pub fn uuid(&self) -> Uuid {
        self.metadata().uuid()
    }

    pub fn io(&self) -> &FileIO {
        self.inner.file_io()
    }

    pub fn property(&self, name: &str) -> Option<&str> {
        self.metadata().properties().get(name).map(String::as_str)
    }

    pub fn has_property(&self, name: &str) -> bool {
        self.property(name).is_some()
    }

    /// Returns `None` if the property is missing or is not a number.
    pub fn number(&self, property: &str) -> Option<u64> {
        self.property(property)?.trim().parse().ok()
    }

    pub fn field_ids(&self) -> Result<FieldIds> {
        Ok(serde_json::from_str(self.property(properties::FIELDS).unwrap_or_default())?)
    }

    pub fn partition_spec(&self, id: i32) -> Result<&PartitionSpecRef> {
        let removed = || Error::new(Code::DestinationChanged, format!("its partition spec {id} has been removed"));
        self.metadata().partition_spec_by_id(id).ok_or_else(removed)
    }

    pub fn file_factory(&self) -> FileFactory {
        let compression = match self.property(properties::CODEC).unwrap_or_default().to_lowercase().as_str() {
            "snappy" => Compression::SNAPPY,
            "gzip" => Compression::GZIP(Default::default()),
            "uncompressed" => Compression::UNCOMPRESSED,
            _ => Compression::ZSTD(Default::default()),
        };
        let location = self.metadata().location().trim_end_matches('/');
        let folder = |property, usual| match self.property(property) {
            Some(folder) => folder.trim_end_matches('/').to_owned(),
            None => format!("{location}/{usual}"),
        };
        FileFactory {
            io: self.io().clone(),
            location: location.to_owned(),
            data_folder: folder(properties::DATA_FOLDER, "data"),
            metadata_folder: folder(properties::METADATA_FOLDER, "metadata"),
            table: self.uuid(),
            target_bytes: self.number(properties::TARGET_FILE_SIZE).unwrap_or(DEFAULT_TARGET_BYTES),
            compression,
        }
    }

    /// The marker of a table that is known to be a pipeline's.
    pub fn marker(&self) -> Result<Marker> {
        Marker::decode(self.property(properties::MARKER).unwrap_or_default().as_bytes())
    }

    /// The table's marker, if the pipeline whose state has this lineage wrote it.
    pub fn own_marker(&self, lineage: Option<Uuid>) -> Result<Marker, Problem> {
        let name = format!("Iceberg table {}", self.id);
        if !self.has_property(properties::MARKER) {
            let problem = Problem::error(format!("{name} exists, and no pipeline made it"));
            return Err(problem.with_code(Code::DestinationTaken).fix("drop it, or name another warehouse"));
        }

        let marker = self.marker().map_err(|error| error.within(&name))?;
        if Some(marker.lineage) != lineage {
            return Err(marker.foreign(&name, lineage).fix("restore the state; or, to copy it anew, drop the table"));
        }
        Ok(marker)
    }

    /// Starts a change of the metadata, which a catalog can then commit.
    pub fn edit(&self) -> TableMetadataBuilder {
        self.stored_metadata().clone().into_builder(self.inner.metadata_location().map(str::to_owned))
    }

    /// The table as it would be after `edit`. It serves to write files that the same commit adds.
    pub fn after(&self, edit: &TableMetadataBuilder) -> Result<Self> {
        Self::new(&self.id, edit.clone().build().or_code(Code::SchemaChange)?.metadata, None, &self.storage)
    }

    /// Starts a change of the metadata that sets one property.
    pub fn edit_property(&self, name: &str, value: String) -> Result<TableMetadataBuilder> {
        self.edit().set_properties([(name.to_owned(), value)].into()).or_code(Code::Internal)
    }
}
