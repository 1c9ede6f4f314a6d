//! The files of a table's snapshot. Manifests never change, so each is read once.

use std::collections::{HashMap, HashSet};

use iceberg::spec::{
    DataContentType, DataFile, DataFileFormat, FormatVersion, Literal, ManifestEntry, ManifestFile, PrimitiveLiteral,
    SnapshotRef, Struct, deserialize_data_file_from_json, serialize_data_file_to_json,
};
use pipeline_api::Result;

use crate::OrFatal;
use crate::catalog::Table;
use crate::keys::Identity;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Partition {
    pub spec: i32,
    pub values: Struct,
    /// Readers take -0.0 and 0.0 for two partitions, while the crate's values are equal.
    signs: Vec<bool>,
}

impl Partition {
    pub fn new(spec: i32, values: Struct) -> Self {
        let sign = |value: Option<&Literal>| match value? {
            Literal::Primitive(PrimitiveLiteral::Float(number)) => Some(number.is_sign_negative()),
            Literal::Primitive(PrimitiveLiteral::Double(number)) => Some(number.is_sign_negative()),
            _ => None,
        };
        Self { spec, signs: values.iter().filter_map(sign).collect(), values }
    }
}

#[derive(Debug, Clone)]
pub struct ListedFile {
    pub path: String,
    pub content: DataContentType,
    pub format: DataFileFormat,
    pub sequence: i64,
    pub rows: u64,
    pub bytes: u64,
    pub partition: Partition,
    /// The least and greatest order of a digest in it.
    pub orders: (u64, u64),
    /// For a deletion vector: its data file, and where it is in its own.
    pub vector: Option<(String, std::ops::Range<u64>)>,
}

/// Tells a manifest's entries apart. Several deletion vectors share a path.
pub fn entry_id(file: &DataFile) -> String {
    file.content_offset().map_or_else(|| file.file_path().to_owned(), |offset| format!("{}#{offset}", file.file_path()))
}

impl ListedFile {
    pub fn new(file: &DataFile, spec: i32, sequence: i64, identity: &Identity) -> Self {
        let first = identity.fields.first().unwrap_or(&-1);
        let span = file
            .content_offset()
            .zip(file.content_size_in_bytes())
            .map(|(start, size)| start as u64..start.saturating_add(size) as u64);
        Self {
            path: file.file_path().to_owned(),
            content: file.content_type(),
            format: file.file_format(),
            sequence,
            rows: file.record_count(),
            bytes: file.file_size_in_bytes(),
            partition: Partition::new(spec, file.partition().clone()),
            orders: identity.order_range(file.lower_bounds().get(first), file.upper_bounds().get(first)),
            vector: file.referenced_data_file().zip(span),
        }
    }

    /// See [`entry_id`].
    pub fn id(&self) -> String {
        self.vector.as_ref().map_or_else(|| self.path.clone(), |(_, span)| format!("{}#{}", self.path, span.start))
    }

    pub fn is_data(&self) -> bool {
        self.content == DataContentType::Data
    }
}

#[derive(Default)]
pub struct Listing {
    /// What the files' orders are of.
    identity: Identity,
    schema_id: i32,
    by_manifest: HashMap<String, Vec<ListedFile>>,
}

pub async fn manifests_of(table: &Table, snapshot: &SnapshotRef) -> Result<Vec<ManifestFile>> {
    Ok(table.inner.manifest_list_reader(snapshot).load().await.or_fatal()?.consume_entries().into_iter().collect())
}

pub async fn manifests(table: &Table) -> Result<Vec<ManifestFile>> {
    let Some(snapshot) = table.metadata().current_snapshot() else { return Ok(Vec::new()) };
    manifests_of(table, snapshot).await
}

/// Its live entries. Their partitions have today's types, although a column may have been widened since.
pub async fn live_entries(table: &Table, manifest: &ManifestFile) -> Result<Vec<ManifestEntry>> {
    let read = table.inner.manifest_reader().read(manifest).await.or_fatal()?;
    let schema = table.metadata().current_schema();
    let id = manifest.partition_spec_id;
    let then = read.metadata().partition_spec().partition_type(read.metadata().schema()).or_fatal()?;
    let now = crate::avro_names::safe_spec(crate::snapshot::spec(table.metadata(), id)?)?
        .partition_type(schema)
        .or_fatal()?;
    let promote = |mut entry: ManifestEntry| {
        if then != now {
            let json = serialize_data_file_to_json(entry.data_file, &then, FormatVersion::V3).or_fatal()?;
            entry.data_file = deserialize_data_file_from_json(&json, id, &now, schema).or_fatal()?;
        }
        Ok(entry)
    };
    read.entries().iter().filter(|entry| entry.is_alive()).map(|entry| promote((**entry).clone())).collect()
}

impl Listing {
    /// With no `identity`, the orders are of the last one.
    pub async fn live_files(
        &mut self,
        table: &Table,
        manifests: &[ManifestFile],
        identity: Option<&Identity>,
    ) -> Result<Vec<ListedFile>> {
        let mut known = std::mem::take(&mut self.by_manifest);
        if let Some(identity) = identity.filter(|identity| **identity != self.identity) {
            self.identity = identity.clone();
            known.clear();
        }
        if std::mem::replace(&mut self.schema_id, table.metadata().current_schema_id()) != self.schema_id {
            known.clear();
        }
        for manifest in manifests {
            let files = match known.remove(&manifest.manifest_path) {
                Some(files) => files,
                None => live_entries(table, manifest)
                    .await?
                    .iter()
                    .map(|entry| {
                        ListedFile::new(
                            entry.data_file(),
                            manifest.partition_spec_id,
                            entry.sequence_number().unwrap_or(0),
                            &self.identity,
                        )
                    })
                    .collect(),
            };
            self.by_manifest.insert(manifest.manifest_path.clone(), files);
        }
        Ok(self.by_manifest.values().flatten().cloned().collect())
    }

    /// The manifests of the last listing that hold one of these entries.
    pub fn holders(&self, ids: &HashSet<String>) -> HashSet<String> {
        let holds = |(_, files): &(&String, &Vec<ListedFile>)| {
            !ids.is_empty() && files.iter().any(|file| ids.contains(&file.id()))
        };
        self.by_manifest.iter().filter(holds).map(|(path, _)| path.clone()).collect()
    }
}
