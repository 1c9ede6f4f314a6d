//! Writes the manifests and the manifest list of a table's next snapshot, merging small manifests on the way.

use std::collections::{BTreeMap, HashSet};

use iceberg::spec::{
    DataContentType, DataFile, FormatVersion, ManifestContentType, ManifestFile, ManifestListWriter, ManifestWriter,
    ManifestWriterBuilder, Operation, PartitionSpecRef, Snapshot, SnapshotSummaryCollector, Summary, TableMetadata,
    UNASSIGNED_SEQUENCE_NUMBER,
};
use pipeline_api::{Error, Result, now_micros};
use uuid::Uuid;

use crate::OrFatal;
use crate::catalog::Table;
use crate::deletes::Positions;
use crate::listing::{Listing, entry_id, live_entries};
use crate::upkeep::smallest;

/// A manifest is written in memory.
const MOST_ENTRIES: u64 = 2000;
const FEW_ENTRIES: u64 = 50;
/// This many small manifests of one kind are merged.
const MOST_SMALL_MANIFESTS: usize = 12;
/// Each total of a summary, with the counts that raise and lower it.
const TOTALS: [[&str; 3]; 6] = [
    ["total-records", "added-records", "deleted-records"],
    ["total-files-size", "added-files-size", "removed-files-size"],
    ["total-data-files", "added-data-files", "deleted-data-files"],
    ["total-delete-files", "added-delete-files", "removed-delete-files"],
    ["total-position-deletes", "added-position-deletes", "removed-position-deletes"],
    ["total-equality-deletes", "added-equality-deletes", "removed-equality-deletes"],
];

pub fn spec(metadata: &TableMetadata, id: i32) -> Result<&PartitionSpecRef> {
    metadata.partition_spec_by_id(id).ok_or_else(|| Error::fatal(format!("its partition spec {id} has been removed")))
}

/// How a snapshot differs from its parent.
#[derive(Default)]
pub struct Revision {
    pub added: Vec<Added>,
    /// See [`entry_id`].
    pub removed: HashSet<String>,
    /// The rows that the added files delete.
    pub deleted: Positions,
}

pub struct Added {
    pub spec: i32,
    pub file: DataFile,
    /// For rows that are written again, the latest that they had.
    pub sequence: Option<i64>,
}

impl Revision {
    /// Each with its partition spec.
    pub fn add(&mut self, files: impl IntoIterator<Item = (i32, DataFile)>) {
        self.added.extend(files.into_iter().map(|(spec, file)| Added { spec, file, sequence: None }));
    }

    fn operation(&self) -> Operation {
        let is_data = |added: &Added| added.file.content_type() == DataContentType::Data;
        match (self.added.iter().any(is_data), !self.removed.is_empty() || !self.added.iter().all(is_data)) {
            (true, false) => Operation::Append,
            (true, true) => Operation::Overwrite,
            (false, _) => Operation::Delete,
        }
    }
}

/// Writes the entries of one kind of manifest.
struct Shelf<'a> {
    table: &'a Table,
    snapshot: i64,
    holds_data: bool,
    spec: &'a PartitionSpecRef,
    open: Option<(ManifestWriter, u64)>,
    closed: Vec<ManifestFile>,
}

impl Shelf<'_> {
    /// For one more entry.
    async fn writer(&mut self) -> Result<&mut ManifestWriter> {
        if self.open.as_ref().is_some_and(|(_, entries)| *entries >= MOST_ENTRIES) {
            self.close().await?;
        }
        let (writer, entries) = match &mut self.open {
            Some(open) => open,
            closed => {
                let home = self.table.home();
                let metadata = self.table.metadata();
                let output = home.io.new_output(home.new_path("metadata", "avro")).or_fatal()?;
                let builder = ManifestWriterBuilder::new(
                    output,
                    Some(self.snapshot),
                    metadata.current_schema().clone(),
                    crate::avro_names::safe_spec(self.spec)?,
                );
                let writer = match (metadata.format_version(), self.holds_data) {
                    (FormatVersion::V3, true) => builder.build_v3_data(),
                    (FormatVersion::V3, false) => builder.build_v3_deletes(),
                    (_, true) => builder.build_v2_data(),
                    (_, false) => builder.build_v2_deletes(),
                };
                closed.insert((writer, 0))
            }
        };
        *entries += 1;
        Ok(writer)
    }

    async fn close(&mut self) -> Result<()> {
        if let Some((writer, _)) = self.open.take() {
            self.closed.push(writer.write_manifest_file().await.or_fatal()?);
        }
        Ok(())
    }

    /// Takes the live entries of one of the parent's manifests.
    async fn carry_over(
        &mut self,
        manifest: &ManifestFile,
        removed: &HashSet<String>,
        summary: &mut SnapshotSummaryCollector,
    ) -> Result<()> {
        for entry in live_entries(self.table, manifest).await? {
            let file = entry.data_file().clone();
            let numbers = entry.snapshot_id().zip(entry.sequence_number());
            let (snapshot, sequence) =
                numbers.ok_or_else(|| Error::fatal(format!("{} is damaged", manifest.manifest_path)))?;
            if removed.contains(&entry_id(&file)) {
                summary.remove_file(&file, self.table.metadata().current_schema().clone(), no_partitions());
                // Despite its name, this marks the entry as deleted.
                self.writer().await?.add_delete_file(file, sequence, entry.file_sequence_number).or_fatal()?;
            } else {
                self.writer()
                    .await?
                    .add_existing_file(file, snapshot, sequence, entry.file_sequence_number)
                    .or_fatal()?;
            }
        }
        Ok(())
    }
}

/// `None` if the revision is empty. With no `checkpoint`, it changes no row. `listing` must be of the parent's `manifests`,
/// if the revision removes anything.
pub async fn write(
    table: &Table,
    manifests: Vec<ManifestFile>,
    listing: &Listing,
    revision: &Revision,
    checkpoint: Option<u64>,
) -> Result<Option<Snapshot>> {
    if revision.added.is_empty() && revision.removed.is_empty() {
        return Ok(None);
    }
    let (metadata, (high, low)) = (table.metadata(), Uuid::new_v4().as_u64_pair());
    let id = ((high ^ low) >> 1) as i64;
    let mut summary = SnapshotSummaryCollector::default();
    let holders = listing.holders(&revision.removed);
    let (mut kinds, mut listed) = (BTreeMap::<_, (Vec<ManifestFile>, Vec<&Added>)>::new(), Vec::new());
    for manifest in manifests.into_iter().filter(|manifest| manifest.has_added_files() || manifest.has_existing_files())
    {
        kinds
            .entry((manifest.content == ManifestContentType::Data, manifest.partition_spec_id))
            .or_default()
            .0
            .push(manifest);
    }
    for added in &revision.added {
        kinds.entry((added.file.content_type() == DataContentType::Data, added.spec)).or_default().1.push(added);
    }
    for ((holds_data, spec_id), (parents, added)) in kinds {
        let entries = |manifest: &&ManifestFile| {
            u64::from(manifest.added_files_count.unwrap_or(0) + manifest.existing_files_count.unwrap_or(0))
        };
        let small = smallest(
            parents.iter().filter(|manifest| entries(manifest) < MOST_ENTRIES / 2).collect(),
            entries,
            FEW_ENTRIES,
        );
        let merges = small.len() >= if checkpoint.is_some() { MOST_SMALL_MANIFESTS } else { 2 };
        let mut shelf =
            Shelf { table, snapshot: id, holds_data, spec: spec(metadata, spec_id)?, open: None, closed: Vec::new() };
        for Added { file, sequence, .. } in added {
            summary.add_file(file, metadata.current_schema().clone(), no_partitions());
            shelf.writer().await?.add_file(file.clone(), sequence.unwrap_or(UNASSIGNED_SEQUENCE_NUMBER)).or_fatal()?;
        }
        for manifest in &parents {
            if holders.contains(&manifest.manifest_path) || (merges && small.contains(&manifest)) {
                shelf.carry_over(manifest, &revision.removed, &mut summary).await?;
            } else {
                listed.push(manifest.clone());
            }
        }
        shelf.close().await?;
        listed.extend(shelf.closed);
    }
    let operation = if checkpoint.is_some() { revision.operation() } else { Operation::Replace };
    let mut counts = summary.build();
    counts.remove("changed-partition-count");
    counts.extend(checkpoint.map(|checkpoint| (crate::rewind::CHECKPOINT_SUMMARY.to_owned(), checkpoint.to_string())));
    write_list(table, id, listed, Summary { operation, additional_properties: counts }).await.map(Some)
}

/// A summary counts no partitions. The crate would spell out each one's values, and panics at times far from today.
fn no_partitions() -> PartitionSpecRef {
    iceberg::spec::PartitionSpec::unpartition_spec().into()
}

async fn write_list(table: &Table, id: i64, manifests: Vec<ManifestFile>, mut summary: Summary) -> Result<Snapshot> {
    let metadata = table.metadata();
    let home = table.home();
    let parent = metadata.current_snapshot();
    let sequence = metadata.next_sequence_number();
    let first_row = metadata.next_row_id();
    let path = home.new_path("metadata", "list.avro");
    let output = home.io.new_output(&path).or_fatal()?.writer().await.or_fatal()?;
    let mut list = match metadata.format_version() {
        FormatVersion::V3 => {
            ManifestListWriter::v3(output, id, metadata.current_snapshot_id(), sequence, Some(first_row))
        }
        _ => ManifestListWriter::v2(output, id, metadata.current_snapshot_id(), sequence),
    };
    list.add_manifests(manifests.into_iter()).or_fatal()?;
    let next_row = list.next_row_id();
    list.close().await.or_fatal()?;

    let counts = &mut summary.additional_properties;
    for [total, added, removed] in TOTALS {
        let before =
            parent.map_or(Some(0), |parent| parent.summary().additional_properties.get(total)?.parse::<u64>().ok());
        let [added, removed] =
            [added, removed].map(|name| counts.get(name).and_then(|count| count.parse().ok()).unwrap_or(0));
        counts.extend(before.map(|before| (total.to_owned(), (before + added).saturating_sub(removed).to_string())));
    }

    let snapshot = Snapshot::builder()
        .with_snapshot_id(id)
        .with_parent_snapshot_id(metadata.current_snapshot_id())
        .with_sequence_number(sequence)
        .with_timestamp_ms((now_micros() / 1000).max(metadata.last_updated_ms()))
        .with_manifest_list(path)
        .with_summary(summary)
        .with_schema_id(metadata.current_schema_id());
    Ok(match next_row {
        Some(next_row) => snapshot.with_row_range(first_row, next_row - first_row).build(),
        None => snapshot.build(),
    })
}
