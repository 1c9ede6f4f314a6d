//! Writes one origin's changes since the last checkpoint. Each new row goes to a data file, and each old one becomes a
//! removal.
//!
//! **Invariant.** A removal says how many of the commit's own rows came before it, counted in the order of the files.
//!
//! **Crashes.** No checkpoint names the files until [`OriginWriter::prepare`] has returned. So they are deleted after
//! an error, and a crash leaves them as orphans.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use iceberg::arrow::schema_to_arrow_schema;
use iceberg::spec::{DataContentType, DataFile, PartitionSpecRef, SchemaRef, Struct};
use pipeline_api::{ChangeBatch, Code, Marker, Result, SinkTable, Sweep, TableSchema};
use pipeline_tables::{Digest, InsertMode, Removal, identity_columns, new_rows, reduce, removed_rows};

use crate::commit::{Cut, Effects, PendingCommit};
use crate::error::OrCode;
use crate::format::{FileFactory, ParquetFile, Partition, RemovalsWriter, RowIdentity};
use crate::storage::{discard, discard_on_drop};
use crate::table::values::{self, DateReplacer};
use crate::table::{Mode, Partitioner, Table, soft_delete};

pub struct OriginWriter {
    planned_schema: Arc<TableSchema>,
    iceberg_schema: SchemaRef,
    arrow_schema: arrow_schema::SchemaRef,
    spec: PartitionSpecRef,
    /// A table without partitions has none.
    partitioner: Option<Partitioner>,
    factory: FileFactory,
    /// The origin's label in the names of files.
    label: Option<String>,
    identity: RowIdentity,
    /// The column of each of the identity's fields.
    identity_columns: Vec<usize>,
    dates: DateReplacer,

    buffer: Buffer,
    /// A partitioned table never has an open file.
    open_file: Option<ParquetFile>,
    closed_files: Vec<DataFile>,
    /// How many rows those files have.
    written_rows: u64,
    removals: RemovalsWriter,
    /// The removals whose rows come back marked as deleted. Only a table with soft deletes has this.
    deletions: Option<RemovalsWriter>,
    pub effects: Effects,
}

/// The changes that wait for a file.
#[derive(Default)]
struct Buffer {
    batches: Vec<RecordBatch>,
    /// Only the removals of a partitioned table wait here. They count among the buffer's rows.
    removals: Vec<Removal<Digest>>,
    deletions: Vec<Removal<Digest>>,
    rows: u64,
    bytes: usize,
}

impl OriginWriter {
    /// The table must have been given the planned schema.
    pub fn new(planned: &SinkTable, table: &Table, label: Option<String>) -> Result<Self> {
        let schema = table.metadata().current_schema().clone();
        let arrow_schema = Arc::new(schema_to_arrow_schema(&schema).or_code(Code::UnsupportedTable)?);
        let spec = table.metadata().default_partition_spec().clone();
        let partitioner = if spec.fields().is_empty() { None } else { Some(Partitioner::new(&schema, &spec)?) };

        let identity_columns = identity_columns(planned);
        let (_, seed) = table.uuid().as_u64_pair();
        let identity = RowIdentity {
            fields: identity_columns.iter().map(|&index| schema.as_struct().fields()[index].id).collect(),
            is_key: !planned.schema.key.is_empty(),
            seed,
        };

        Ok(Self {
            planned_schema: planned.schema.clone(),
            iceberg_schema: schema,
            arrow_schema,
            spec,
            partitioner,
            factory: table.file_factory(),
            label,
            identity,
            identity_columns,
            dates: DateReplacer::warning_once(),
            buffer: Buffer::default(),
            open_file: None,
            closed_files: Vec::new(),
            written_rows: 0,
            removals: RemovalsWriter::default(),
            deletions: (Mode::of(table) == Mode::SoftDelete).then(RemovalsWriter::default),
            effects: Effects::default(),
        })
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffer.bytes
    }

    pub fn has_open_file(&self) -> bool {
        self.open_file.is_some()
    }

    pub fn marks_deletes(&self) -> bool {
        self.deletions.is_some()
    }

    /// Whether there is nothing to commit.
    pub fn is_idle(&self) -> bool {
        self.written_rows == 0
            && self.buffer.bytes == 0
            && self.removals.is_empty()
            && self.deletions.as_ref().is_none_or(RemovalsWriter::is_empty)
            && self.effects == Effects::default()
    }

    pub async fn write(&mut self, batch: &ChangeBatch, mode: InsertMode) -> Result<()> {
        let marked = self.marks_deletes().then(|| soft_delete::with_marks(batch, &self.planned_schema)).transpose()?;
        let batch = marked.as_ref().unwrap_or(batch);
        let rows = self.dates.replace(batch)?;
        self.add_removals(batch, &rows, mode)?;
        for removals in self.deletions.iter_mut().chain([&mut self.removals]).filter(|removals| removals.is_full()) {
            removals.flush(&self.factory).await?;
        }

        let added = new_rows(batch, rows)?;
        if added.num_rows() > 0 {
            let added = values::convert(&self.planned_schema, &added, &self.arrow_schema)?;
            self.buffer.rows += added.num_rows() as u64;
            self.buffer.bytes += added.get_array_memory_size();
            self.buffer.batches.push(added);
        }
        Ok(())
    }

    /// `rows` are the batch's rows, with the values that the table gets.
    fn add_removals(&mut self, batch: &ChangeBatch, rows: &RecordBatch, mode: InsertMode) -> Result<()> {
        let removed = removed_rows(batch, mode);
        if removed.is_empty() {
            return Ok(());
        }

        let digests = self.digests(rows)?;
        for old in removed {
            let key = digests[old.row];
            let rows_before = self.buffer.rows + old.rows_before;
            let (buffered, file) = match &mut self.deletions {
                Some(deletions) if old.is_delete => (&mut self.buffer.deletions, deletions),
                _ => (&mut self.buffer.removals, &mut self.removals),
            };
            if self.partitioner.is_some() {
                buffered.push(Removal { key, rows_before });
                self.buffer.bytes += size_of::<Removal<Digest>>();
            } else {
                file.push(Removal { key, rows_before: self.written_rows + rows_before });
            }
        }
        Ok(())
    }

    fn digests(&self, rows: &RecordBatch) -> Result<Vec<Digest>> {
        let columns: Vec<ArrayRef> = self.identity_columns.iter().map(|&index| rows.column(index).clone()).collect();
        self.identity.digests(&columns)
    }

    /// Moves the buffered rows to files. A table without partitions keeps its last file open.
    pub async fn flush(&mut self) -> Result<()> {
        let buffer = std::mem::take(&mut self.buffer);
        if self.partitioner.is_some() {
            return self.write_partitions(&buffer).await;
        }
        for rows in buffer.batches {
            self.append(&rows).await?;
        }
        Ok(())
    }

    async fn append(&mut self, rows: &RecordBatch) -> Result<()> {
        if self.open_file.as_ref().is_some_and(|file| !file.can_take(rows)) {
            self.close_file().await?;
        }
        let file = self.open_file.take().unwrap_or_else(|| self.new_file());
        let file = self.open_file.insert(file);

        self.written_rows += rows.num_rows() as u64;
        file.write(rows).await?;
        if file.written_bytes() >= self.factory.target_bytes {
            self.close_file().await?;
        }
        Ok(())
    }

    /// Gives each partition a file, one at a time, so that memory does not grow with the number of partitions.
    async fn write_partitions(&mut self, buffer: &Buffer) -> Result<()> {
        let Some(partitioner) = &self.partitioner else {
            return Ok(());
        };

        // Splitting the rows loses their order, so the removals that were buffered with them are applied first.
        let mut digests = Vec::new();
        if !buffer.removals.is_empty() || !buffer.deletions.is_empty() {
            for rows in &buffer.batches {
                digests.extend(self.digests(rows)?);
            }
        }
        let reduction = reduce(&digests, &buffer.removals, self.identity.matching());
        for &key in &reduction.removed {
            self.removals.push(Removal { key, rows_before: self.written_rows });
        }
        self.removals.flush(&self.factory).await?;

        for part in partitioner.split(&buffer.batches, |row| reduction.is_kept(row))? {
            let part = part?;
            let mut file = self.new_file();
            file.write(&part.rows).await?;
            self.closed_files.extend(file.close(DataContentType::Data, part.partition).await?);
            self.written_rows += part.rows.num_rows() as u64;
        }

        let Some(deletions) = self.deletions.as_mut().filter(|_| !buffer.deletions.is_empty()) else { return Ok(()) };
        // A deletion concerns the last row with its key, unless that has come after it.
        let last_rows: HashMap<&Digest, u64> = digests.iter().zip(0..).collect();
        for Removal { key, rows_before } in &buffer.deletions {
            if last_rows.get(key).is_none_or(|row| row < rows_before) {
                deletions.push(Removal { key: *key, rows_before: self.written_rows });
            }
        }
        deletions.flush(&self.factory).await
    }

    /// Lets the commit take the rows so far out of a table with soft deletes.
    pub async fn cut(&mut self, sweep: Sweep, marks: bool) -> Result<()> {
        self.flush().await?;
        self.effects.cuts.pop_if(|last| last.sweep == sweep && last.marks == marks);
        self.effects.cuts.push(Cut { rows_before: self.written_rows, sweep, marks });
        Ok(())
    }

    fn new_file(&self) -> ParquetFile {
        let path = self.factory.new_data_path(self.label.as_deref(), "parquet");
        ParquetFile::new(&self.factory, path, self.iceberg_schema.clone())
    }

    pub async fn close_file(&mut self) -> Result<()> {
        if let Some(file) = self.open_file.take() {
            let partition = Partition::new(self.spec.spec_id(), Struct::empty());
            self.closed_files.extend(file.close(DataContentType::Data, partition).await?);
        }
        Ok(())
    }

    /// Forgets the changes so far. No checkpoint names their files yet, so those can go.
    pub async fn discard(&mut self) -> Result<()> {
        self.close_file().await?;
        let removals = std::mem::take(&mut self.removals).finish(&self.factory).await?;
        for file in std::mem::take(&mut self.closed_files) {
            discard(&self.factory.io, file.file_path()).await;
        }
        if let Some(removals) = removals {
            discard(&self.factory.io, &removals.path).await;
        }

        self.buffer = Buffer::default();
        self.written_rows = 0;
        Ok(())
    }

    /// Makes the changes so far durable, and starts afresh.
    pub async fn prepare(&mut self, marker: &Marker) -> Result<PendingCommit> {
        self.flush().await?;
        self.close_file().await?;
        self.written_rows = 0;

        let removals = std::mem::take(&mut self.removals).finish(&self.factory).await?;
        let effects = std::mem::take(&mut self.effects);
        let files = std::mem::take(&mut self.closed_files);
        let mut pending = PendingCommit::new(marker, effects, removals, &self.identity);
        if let Some(deletions) = &mut self.deletions {
            pending.deletions = std::mem::take(deletions).finish(&self.factory).await?;
        }
        pending.with_data_files(files, &self.spec, &self.iceberg_schema)
    }
}

impl Drop for OriginWriter {
    fn drop(&mut self) {
        let removals = self.deletions.iter().chain([&self.removals]).filter_map(RemovalsWriter::path);
        for path in self.closed_files.iter().map(DataFile::file_path).chain(removals) {
            discard_on_drop(&self.factory.io, path);
        }
    }
}
