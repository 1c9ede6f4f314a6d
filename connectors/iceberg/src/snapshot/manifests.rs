//! Writes the manifests of a table's next Iceberg snapshot, and merges small ones on the way.

use std::collections::{BTreeMap, HashSet};

use futures::future::try_join_all;
use iceberg::spec::{
    FormatVersion, ManifestContentType, ManifestFile, ManifestWriter, ManifestWriterBuilder, PartitionSpec,
    PartitionSpecRef, SnapshotSummaryCollector, UNASSIGNED_SEQUENCE_NUMBER,
};
use pipeline_api::{Code, Error, Result};

use super::listing::{Listing, entry_id, live_entries};
use super::merging::worth_merging;
use super::revision::{AddedFile, Purpose, Revision};
use crate::error::OrCode;
use crate::storage::avro_names;
use crate::table::Table;

/// A manifest is written in memory, so it has at most this many entries.
const MOST_ENTRIES: u64 = 2000;
/// Manifests with this many entries in all are cheap to write again.
const FEW_ENTRIES: u64 = 50;
/// A checkpoint's commit merges the small manifests of a group once there are this many.
const MOST_SMALL_MANIFESTS: usize = 12;

/// Entries can share a manifest only if they agree in this.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct GroupKey {
    is_data: bool,
    spec_id: i32,
}

#[derive(Default)]
struct Group<'a> {
    /// The manifests of the parent snapshot.
    manifests: Vec<ManifestFile>,
    added: Vec<&'a AddedFile>,
}

#[derive(Default)]
pub struct WrittenManifests {
    /// Every manifest of the new snapshot, including those that it takes over unchanged.
    pub manifests: Vec<ManifestFile>,
    /// The counts of what has been added and removed.
    pub summary: SnapshotSummaryCollector,
}

/// `listing` must be that of the parent's `manifests`, if the revision removes anything.
pub async fn write_manifests(
    table: &Table,
    snapshot_id: i64,
    manifests: Vec<ManifestFile>,
    listing: &Listing,
    revision: &Revision,
    purpose: Purpose,
) -> Result<WrittenManifests> {
    let writes = into_groups(manifests, revision).into_iter().map(|(key, group)| async move {
        let spec = table.partition_spec(key.spec_id)?;
        let writer = GroupWriter { table, snapshot_id, key, spec, open: None, closed: Vec::new() };
        writer.write(group, listing, revision, purpose).await
    });

    let mut all = WrittenManifests::default();
    for written in try_join_all(Vec::from_iter(writes)).await? {
        all.manifests.extend(written.manifests);
        all.summary.merge(written.summary);
    }
    Ok(all)
}

/// Manifests with no live entry are left out.
fn into_groups(manifests: Vec<ManifestFile>, revision: &Revision) -> BTreeMap<GroupKey, Group<'_>> {
    let mut groups = BTreeMap::<GroupKey, Group>::new();
    for manifest in manifests {
        if manifest.has_added_files() || manifest.has_existing_files() {
            let is_data = manifest.content == ManifestContentType::Data;
            groups
                .entry(GroupKey { is_data, spec_id: manifest.partition_spec_id })
                .or_default()
                .manifests
                .push(manifest);
        }
    }
    for added in &revision.added {
        groups.entry(GroupKey { is_data: added.is_data(), spec_id: added.spec_id }).or_default().added.push(added);
    }
    groups
}

fn manifests_to_merge(manifests: &[ManifestFile], purpose: Purpose) -> Vec<&ManifestFile> {
    let entries = |manifest: &&ManifestFile| {
        u64::from(manifest.added_files_count.unwrap_or(0) + manifest.existing_files_count.unwrap_or(0))
    };
    let small = manifests.iter().filter(|manifest| entries(manifest) < MOST_ENTRIES / 2).collect();
    let chosen = worth_merging(small, entries, FEW_ENTRIES);

    let enough = match purpose {
        Purpose::Checkpoint(_) => MOST_SMALL_MANIFESTS,
        Purpose::Compaction => 2,
    };
    if chosen.len() >= enough { chosen } else { Vec::new() }
}

/// Writes the entries of one group to as many manifests as they need.
struct GroupWriter<'a> {
    table: &'a Table,
    snapshot_id: i64,
    key: GroupKey,
    spec: &'a PartitionSpec,
    open: Option<OpenManifest>,
    closed: Vec<ManifestFile>,
}

struct OpenManifest {
    writer: ManifestWriter,
    entries: u64,
}

impl GroupWriter<'_> {
    async fn write(
        mut self,
        group: Group<'_>,
        listing: &Listing,
        revision: &Revision,
        purpose: Purpose,
    ) -> Result<WrittenManifests> {
        let mut written = WrittenManifests::default();
        for added in group.added {
            self.add(added, &mut written.summary).await?;
        }

        let merged = manifests_to_merge(&group.manifests, purpose);
        for manifest in &group.manifests {
            if listing.has_any(manifest, &revision.removed) || merged.contains(&manifest) {
                self.carry_over(manifest, &revision.removed, &mut written.summary).await?;
            } else {
                written.manifests.push(manifest.clone());
            }
        }

        self.close().await?;
        written.manifests.extend(self.closed);
        Ok(written)
    }

    async fn add(&mut self, added: &AddedFile, summary: &mut SnapshotSummaryCollector) -> Result<()> {
        summary.add_file(&added.file, self.table.metadata().current_schema().clone(), no_partitions());
        let sequence = added.sequence.unwrap_or(UNASSIGNED_SEQUENCE_NUMBER);
        self.next_entry().await?.add_file(added.file.clone(), sequence).or_code(Code::Internal)
    }

    /// Writes the live entries of one of the parent's manifests again, and marks those that are `removed`.
    async fn carry_over(
        &mut self,
        manifest: &ManifestFile,
        removed: &HashSet<String>,
        summary: &mut SnapshotSummaryCollector,
    ) -> Result<()> {
        for entry in live_entries(self.table, manifest).await? {
            let (Some(snapshot_id), Some(sequence)) = (entry.snapshot_id(), entry.sequence_number()) else {
                return Err(Error::new(Code::DestinationDamaged, format!("{} is damaged", manifest.manifest_path)));
            };
            let file_sequence = entry.file_sequence_number;
            let file = entry.data_file;

            let outcome = if removed.contains(&entry_id(&file)) {
                summary.remove_file(&file, self.table.metadata().current_schema().clone(), no_partitions());
                // Despite its name, this method marks the entry as deleted.
                self.next_entry().await?.add_delete_file(file, sequence, file_sequence)
            } else {
                self.next_entry().await?.add_existing_file(file, snapshot_id, sequence, file_sequence)
            };
            outcome.or_code(Code::DestinationDamaged)?;
        }
        Ok(())
    }

    /// Returns the writer that is to take one more entry.
    async fn next_entry(&mut self) -> Result<&mut ManifestWriter> {
        if self.open.as_ref().is_some_and(|open| open.entries >= MOST_ENTRIES) {
            self.close().await?;
        }
        let mut open = match self.open.take() {
            Some(open) => open,
            None => OpenManifest { writer: self.new_manifest()?, entries: 0 },
        };
        open.entries += 1;
        Ok(&mut self.open.insert(open).writer)
    }

    fn new_manifest(&self) -> Result<ManifestWriter> {
        let factory = self.table.file_factory();
        let metadata = self.table.metadata();
        let builder = ManifestWriterBuilder::new(
            factory.io.new_output(factory.new_manifest_path()).or_code(Code::Io)?,
            Some(self.snapshot_id),
            metadata.current_schema().clone(),
            avro_names::safe_spec(self.spec)?,
        );
        Ok(match metadata.format_version() {
            FormatVersion::V3 if self.key.is_data => builder.build_v3_data(),
            FormatVersion::V3 => builder.build_v3_deletes(),
            _ if self.key.is_data => builder.build_v2_data(),
            _ => builder.build_v2_deletes(),
        })
    }

    async fn close(&mut self) -> Result<()> {
        if let Some(open) = self.open.take() {
            self.closed.push(open.writer.write_manifest_file().await.or_code(Code::Io)?);
        }
        Ok(())
    }
}

/// A summary counts no partitions. The Iceberg crate would print each one's values, and panics at times far from today.
fn no_partitions() -> PartitionSpecRef {
    PartitionSpec::unpartition_spec().into()
}
