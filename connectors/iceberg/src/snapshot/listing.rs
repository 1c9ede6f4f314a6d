//! Lists the files of a table's Iceberg snapshot.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use futures::TryStreamExt;
use iceberg::spec::{
    DataContentType, DataFile, DataFileFormat, FormatVersion, Manifest, ManifestEntry, ManifestFile, SnapshotRef,
    deserialize_data_file_from_json, serialize_data_file_to_json,
};
use pipeline_api::{Code, Result};

use crate::concurrency::concurrently;
use crate::error::OrCode;
use crate::format::{OrderRange, Partition, RowIdentity, SizedPath, is_own_file};
use crate::storage::avro_names;
use crate::table::Table;

const CONCURRENT_MANIFESTS: usize = 8;

/// What the sink needs to know of one entry of a manifest.
#[derive(Debug, Clone)]
pub struct ListedFile {
    pub path: String,
    pub content: DataContentType,
    pub format: DataFileFormat,
    pub sequence: i64,
    /// The id that the file's first row inherits, in format version 3.
    pub first_row_id: Option<i64>,
    pub rows: u64,
    pub bytes: u64,
    pub partition: Partition,
    pub orders: OrderRange,
    /// This is set if the entry is a deletion vector.
    pub vector: Option<VectorPlace>,
}

#[derive(Debug, Clone)]
pub struct VectorPlace {
    /// The file whose rows the vector deletes.
    pub data_file: String,
    /// The vector's bytes in its own file.
    pub span: Range<u64>,
}

/// The [`ListedFile::id`] that a file has once it is listed.
pub fn entry_id(file: &DataFile) -> String {
    match file.content_offset() {
        Some(offset) => format!("{}#{offset}", file.file_path()),
        None => file.file_path().to_owned(),
    }
}

impl VectorPlace {
    fn of(file: &DataFile) -> Option<Self> {
        let start = file.content_offset()?;
        let end = start.saturating_add(file.content_size_in_bytes()?);
        Some(Self { data_file: file.referenced_data_file()?, span: start as u64..end as u64 })
    }
}

impl ListedFile {
    pub fn new(file: &DataFile, spec_id: i32, sequence: i64, identity: &RowIdentity) -> Self {
        Self {
            path: file.file_path().to_owned(),
            content: file.content_type(),
            format: file.file_format(),
            sequence,
            first_row_id: file.first_row_id(),
            rows: file.record_count(),
            bytes: file.file_size_in_bytes(),
            partition: Partition::new(spec_id, file.partition().clone()),
            orders: identity.orders_in(file),
            vector: VectorPlace::of(file),
        }
    }

    /// Tells entries apart. The path alone does not, since several deletion vectors share a file.
    pub fn id(&self) -> String {
        match &self.vector {
            Some(vector) => format!("{}#{}", self.path, vector.span.start),
            None => self.path.clone(),
        }
    }

    pub fn sized_path(&self) -> SizedPath<'_> {
        SizedPath { path: &self.path, bytes: self.bytes }
    }

    pub fn is_data(&self) -> bool {
        self.content == DataContentType::Data
    }

    /// Whether this is a data file that another engine wrote.
    pub fn is_foreign_data(&self) -> bool {
        self.is_data() && !is_own_file(&self.path)
    }
}

pub async fn current_manifests(table: &Table) -> Result<Vec<ManifestFile>> {
    match table.metadata().current_snapshot() {
        Some(snapshot) => manifests_of(table, snapshot).await,
        None => Ok(Vec::new()),
    }
}

pub async fn manifests_of(table: &Table, snapshot: &SnapshotRef) -> Result<Vec<ManifestFile>> {
    let list = table.inner.manifest_list_reader(snapshot).load().await.or_code(Code::DestinationDamaged)?;
    Ok(list.consume_entries().into_iter().collect())
}

pub async fn read_manifest(table: &Table, manifest: &ManifestFile) -> Result<Manifest> {
    table.inner.manifest_reader().read(manifest).await.or_code(Code::DestinationDamaged)
}

/// Reads a manifest's live entries. Their partitions get today's types, since a column may have been widened.
pub async fn live_entries(table: &Table, manifest: &ManifestFile) -> Result<Vec<ManifestEntry>> {
    let contents = read_manifest(table, manifest).await?;
    let written = contents.metadata();
    let written_type = written.partition_spec().partition_type(written.schema()).or_code(Code::DestinationDamaged)?;

    let schema = table.metadata().current_schema();
    let spec_id = manifest.partition_spec_id;
    let spec = avro_names::safe_spec(table.partition_spec(spec_id)?)?;
    let current_type = spec.partition_type(schema).or_code(Code::UnsupportedTable)?;

    let mut entries = Vec::new();
    for entry in contents.entries().iter().filter(|entry| entry.is_alive()) {
        let mut entry = (**entry).clone();
        if written_type != current_type {
            let json = serialize_data_file_to_json(entry.data_file, &written_type, FormatVersion::V3);
            let promoted = json.and_then(|json| deserialize_data_file_from_json(&json, spec_id, &current_type, schema));
            entry.data_file = promoted.or_code(Code::UnsupportedTable)?;
        }
        entries.push(entry);
    }
    Ok(entries)
}

/// A manifest, with the row id that its files count from. One from before its table's upgrade to format version 3 gets
/// that id in the next commit, and keeps its path.
#[derive(PartialEq, Eq, Hash)]
struct ManifestKey {
    path: String,
    first_row_id: Option<u64>,
}

impl ManifestKey {
    fn of(manifest: &ManifestFile) -> Self {
        Self { path: manifest.manifest_path.clone(), first_row_id: manifest.first_row_id }
    }
}

/// The files of the manifests that were listed last. Manifests never change, so each is read only once.
#[derive(Default)]
pub struct Listing {
    /// The files' orders are those of this identity.
    identity: RowIdentity,
    /// The files' partitions have the types of this schema.
    schema_id: i32,
    by_manifest: HashMap<ManifestKey, Vec<ListedFile>>,
}

impl Listing {
    /// Makes the orders of the files that are listed from now on those of this identity.
    pub fn use_identity(&mut self, identity: &RowIdentity) {
        if self.identity != *identity {
            self.identity = identity.clone();
            self.by_manifest.clear();
        }
    }

    pub async fn live_files(&mut self, table: &Table, manifests: &[ManifestFile]) -> Result<Vec<ListedFile>> {
        let mut known = std::mem::take(&mut self.by_manifest);
        let schema_id = table.metadata().current_schema_id();
        if self.schema_id != schema_id {
            self.schema_id = schema_id;
            known.clear();
        }

        let mut unread = Vec::new();
        for manifest in manifests {
            match known.remove_entry(&ManifestKey::of(manifest)) {
                Some((key, files)) => drop(self.by_manifest.insert(key, files)),
                None => unread.push(manifest),
            }
        }

        let listing = &*self;
        let reads = unread
            .into_iter()
            .map(|manifest| async move { Ok((ManifestKey::of(manifest), listing.read(table, manifest).await?)) });
        let read: Vec<_> = concurrently(reads, CONCURRENT_MANIFESTS).try_collect().await?;
        self.by_manifest.extend(read);
        Ok(self.by_manifest.values().flatten().cloned().collect())
    }

    async fn read(&self, table: &Table, manifest: &ManifestFile) -> Result<Vec<ListedFile>> {
        let mut files = Vec::new();
        for entry in live_entries(table, manifest).await? {
            let sequence = entry.sequence_number().unwrap_or(0);
            files.push(ListedFile::new(entry.data_file(), manifest.partition_spec_id, sequence, &self.identity));
        }
        Ok(files)
    }

    /// Whether a manifest of the last listing has one of these entries.
    pub fn has_any(&self, manifest: &ManifestFile, ids: &HashSet<String>) -> bool {
        let Some(files) = self.by_manifest.get(&ManifestKey::of(manifest)) else {
            return false;
        };
        !ids.is_empty() && files.iter().any(|file| ids.contains(&file.id()))
    }
}
