//! Writes the manifests and the manifest list of a table's next snapshot.

use iceberg::spec::{
    DataFile, ManifestContentType, ManifestFile, ManifestListWriter, ManifestWriter, ManifestWriterBuilder, Operation,
    PartitionSpecRef, Snapshot, SnapshotSummaryCollector, Summary, TableMetadata, UNASSIGNED_SEQUENCE_NUMBER,
};
use pipeline_api::{Error, Result, now_micros};
use uuid::Uuid;

use crate::catalog::Table;
use crate::{OrFatal, files};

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

pub struct SnapshotWriter<'a> {
    table: &'a Table,
    id: i64,
    manifests: Vec<ManifestFile>,
    summary: SnapshotSummaryCollector,
    adds_rows: bool,
    removes_rows: bool,
}

impl<'a> SnapshotWriter<'a> {
    pub fn new(table: &'a Table) -> Self {
        let (high, low) = Uuid::new_v4().as_u64_pair();
        let (id, summary) = (((high ^ low) >> 1) as i64, SnapshotSummaryCollector::default());
        Self { table, id, manifests: Vec::new(), summary, adds_rows: false, removes_rows: false }
    }

    fn manifest_writer(&self, content: ManifestContentType, spec: &PartitionSpecRef) -> Result<ManifestWriter> {
        let metadata = self.table.metadata();
        let output = self
            .table
            .inner
            .file_io()
            .new_output(files::new_path(metadata.location(), "metadata", "avro"))
            .or_fatal()?;
        let (schema, spec) = (metadata.current_schema().clone(), (**spec).clone());
        let builder = ManifestWriterBuilder::new(output, Some(self.id), schema, spec);
        Ok(if content == ManifestContentType::Data { builder.build_v2_data() } else { builder.build_v2_deletes() })
    }

    pub async fn add(&mut self, content: ManifestContentType, spec_id: i32, files: Vec<DataFile>) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let (metadata, spec) = (self.table.metadata(), spec(self.table.metadata(), spec_id)?);
        let mut writer = self.manifest_writer(content, spec)?;
        for file in files {
            self.summary.add_file(&file, metadata.current_schema().clone(), spec.clone());
            writer.add_file(file, UNASSIGNED_SEQUENCE_NUMBER).or_fatal()?;
        }
        self.manifests.push(writer.write_manifest_file().await.or_fatal()?);
        *(if content == ManifestContentType::Data { &mut self.adds_rows } else { &mut self.removes_rows }) = true;
        Ok(())
    }

    /// Keeps the files of one of the parent's manifests, but for those that are obsolete by their path and sequence number.
    /// None of those has a later number than `latest`.
    pub async fn carry_over(
        &mut self,
        manifest: ManifestFile,
        latest: Option<i64>,
        is_obsolete: &(dyn Fn(&str, i64) -> bool + Sync),
    ) -> Result<()> {
        if !manifest.has_added_files() && !manifest.has_existing_files() {
            return Ok(());
        }
        if Some(manifest.min_sequence_number) > latest {
            self.manifests.push(manifest);
            return Ok(());
        }
        let (metadata, spec) = (self.table.metadata(), spec(self.table.metadata(), manifest.partition_spec_id)?);
        let mut writer = self.manifest_writer(manifest.content, spec)?;
        let read = self.table.inner.manifest_reader().read(&manifest).await.or_fatal()?;
        for entry in read.entries().iter().filter(|entry| entry.is_alive()) {
            let (file, numbers) = (entry.data_file().clone(), entry.snapshot_id().zip(entry.sequence_number()));
            let (snapshot, sequence) =
                numbers.ok_or_else(|| Error::fatal(format!("{} is damaged", manifest.manifest_path)))?;
            if !is_obsolete(file.file_path(), sequence) {
                writer.add_existing_file(file, snapshot, sequence, entry.file_sequence_number).or_fatal()?;
            } else {
                self.summary.remove_file(&file, metadata.current_schema().clone(), spec.clone());
                self.removes_rows = true;
                // Despite its name, this marks the entry as deleted.
                writer.add_delete_file(file, sequence, entry.file_sequence_number).or_fatal()?;
            }
        }
        self.manifests.push(writer.write_manifest_file().await.or_fatal()?);
        Ok(())
    }

    /// `None` if it would change no row.
    pub async fn finish(self, checkpoint: u64) -> Result<Option<Snapshot>> {
        let operation = match (self.adds_rows, self.removes_rows) {
            (false, false) => return Ok(None),
            (true, false) => Operation::Append,
            (false, true) => Operation::Delete,
            (true, true) => Operation::Overwrite,
        };
        let metadata = self.table.metadata();
        let (parent, sequence) = (metadata.current_snapshot(), metadata.next_sequence_number());
        let path = files::new_path(metadata.location(), "metadata", "list.avro");
        let output = self.table.inner.file_io().new_output(&path).or_fatal()?.writer().await.or_fatal()?;
        let mut list = ManifestListWriter::v2(output, self.id, metadata.current_snapshot_id(), sequence);
        list.add_manifests(self.manifests.into_iter()).or_fatal()?;
        list.close().await.or_fatal()?;

        let mut counts = self.summary.build();
        counts.insert(crate::rewind::CHECKPOINT_SUMMARY.to_owned(), checkpoint.to_string());
        for [total, added, removed] in TOTALS {
            let before =
                parent.map_or(Some(0), |parent| parent.summary().additional_properties.get(total)?.parse::<u64>().ok());
            let [added, removed] =
                [added, removed].map(|name| counts.get(name).and_then(|count| count.parse().ok()).unwrap_or(0));
            counts
                .extend(before.map(|before| (total.to_owned(), (before + added).saturating_sub(removed).to_string())));
        }
        let snapshot = Snapshot::builder()
            .with_snapshot_id(self.id)
            .with_parent_snapshot_id(metadata.current_snapshot_id())
            .with_sequence_number(sequence)
            .with_timestamp_ms((now_micros() / 1000).max(metadata.last_updated_ms()))
            .with_manifest_list(path)
            .with_summary(Summary { operation, additional_properties: counts })
            .with_schema_id(metadata.current_schema_id());
        Ok(Some(snapshot.build()))
    }
}
