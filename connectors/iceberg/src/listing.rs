//! The files of a table's snapshot. Manifests never change, so each is read once.

use std::collections::HashMap;

use iceberg::spec::{DataContentType, DataFile, ManifestFile, Struct};
use pipeline_api::Result;

use crate::OrFatal;
use crate::catalog::Table;
use crate::keys::Identity;

#[derive(Debug, Clone)]
pub struct ListedFile {
    pub path: String,
    pub content: DataContentType,
    pub sequence: i64,
    pub rows: u64,
    /// With the id of its spec.
    pub partition: (i32, Struct),
    /// The least and greatest order of a digest in it.
    pub orders: (u64, u64),
}

impl ListedFile {
    pub fn new(file: &DataFile, spec: i32, sequence: i64, identity: &Identity) -> Self {
        let first = identity.fields.first().unwrap_or(&-1);
        let orders = identity.order_range(file.lower_bounds().get(first), file.upper_bounds().get(first));
        let (rows, partition) = (file.record_count(), (spec, file.partition().clone()));
        Self { path: file.file_path().to_owned(), content: file.content_type(), sequence, rows, partition, orders }
    }
}

#[derive(Default)]
pub struct Listing {
    /// What the files' orders are of.
    identity: Option<Identity>,
    by_manifest: HashMap<String, Vec<ListedFile>>,
}

pub async fn manifests(table: &Table) -> Result<Vec<ManifestFile>> {
    let Some(snapshot) = table.metadata().current_snapshot() else { return Ok(Vec::new()) };
    Ok(table.inner.manifest_list_reader(snapshot).load().await.or_fatal()?.consume_entries().into_iter().collect())
}

impl Listing {
    pub async fn live_files(
        &mut self,
        table: &Table,
        manifests: &[ManifestFile],
        identity: &Identity,
    ) -> Result<Vec<ListedFile>> {
        let mut known = std::mem::take(&mut self.by_manifest);
        if self.identity.replace(identity.clone()).as_ref() != Some(identity) {
            known.clear();
        }
        for manifest in manifests {
            let files = match known.remove(&manifest.manifest_path) {
                Some(files) => files,
                None => {
                    let read = table.inner.manifest_reader().read(manifest).await.or_fatal()?;
                    let live = read.entries().iter().filter(|entry| entry.is_alive());
                    live.map(|entry| {
                        ListedFile::new(
                            entry.data_file(),
                            manifest.partition_spec_id,
                            entry.sequence_number().unwrap_or(0),
                            identity,
                        )
                    })
                    .collect()
                }
            };
            self.by_manifest.insert(manifest.manifest_path.clone(), files);
        }
        Ok(self.by_manifest.values().flatten().cloned().collect())
    }
}
