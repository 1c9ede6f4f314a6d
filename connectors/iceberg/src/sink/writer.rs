//! Writes one origin's changes since the last checkpoint. Each new row goes to a data file, and each old one becomes a
//! removal.
//!
//! **Invariant.** A removal says how many of the commit's own rows came before it, counted in the order of the files.
//!
//! **Crashes.** No checkpoint names the files until [`OriginWriter::prepare`] has returned. So they are deleted after
//! an error, and a crash leaves them as orphans.

use std::path::Path;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use iceberg::arrow::schema_to_arrow_schema;
use iceberg::spec::{PartitionSpecRef, SchemaRef, Struct};
use pipeline_api::{ChangeBatch, Changes, Code, Marker, Result, SinkTable, Sweep, TableSchema};
use pipeline_tables::values::{self, DateReplacer};
use pipeline_tables::{Digest, InsertMode, Removal, identity_columns, new_rows, removed_rows};

use super::data_files::DataFiles;
use super::found_again::Finder;
use super::netting::{Netting, Remainder};
use super::sorter::{Piece, Sorter};
use crate::commit::{Cut, Effects, PendingCommit};
use crate::error::OrCode;
use crate::format::{FileFactory, Partition, Removals, RemovalsWriter, RowIdentity};
use crate::storage::{discard, discard_on_drop};
use crate::table::{Mode, Partitioner, Table, schema, soft_delete};

/// What a buffered removal takes while it is netted.
const REMOVAL_BYTES: usize = 2 * size_of::<Removal<Digest>>();

pub struct OriginWriter {
    planned_schema: Arc<TableSchema>,
    iceberg_schema: SchemaRef,
    arrow_schema: arrow_schema::SchemaRef,
    spec: PartitionSpecRef,
    /// A table that has neither partitions nor a sort key has none.
    sorter: Option<Sorter>,
    factory: FileFactory,
    identity: RowIdentity,
    /// The column of each of the identity's fields.
    identity_columns: Vec<usize>,
    dates: DateReplacer,

    buffer: Buffer,
    files: DataFiles,
    removals: RemovalsWriter,
    /// The removals whose rows come back marked as deleted. Only a table with soft deletes has this.
    deletions: Option<RemovalsWriter>,
    /// Only a table with soft deletes and no key has this.
    finder: Option<Finder>,
    pub effects: Effects,
}

/// The changes that wait for a file.
#[derive(Default)]
struct Buffer {
    batches: Vec<RecordBatch>,
    batch_bytes: usize,
    /// This also counts the rows that the sorter has moved to the disk.
    rows: u64,
    /// Removals wait here only if the rows are sorted. They count among the buffer's rows.
    removals: Vec<Removal<Digest>>,
    deletions: Vec<Removal<Digest>>,
}

impl Buffer {
    fn removal_bytes(&self) -> usize {
        (self.removals.len() + self.deletions.len()) * REMOVAL_BYTES
    }
}

/// What a writer is made with, beside its table.
pub struct WriterOptions<'a> {
    /// The origin's label in the names of files.
    pub label: Option<String>,
    pub sort_key: &'a [String],
    pub cache: &'a Path,
}

impl OriginWriter {
    /// The table must have been given the planned schema.
    pub fn new(planned: &SinkTable, table: &Table, options: WriterOptions) -> Result<Self> {
        let schema = Arc::new(schema::planned_fields(table.metadata().current_schema(), &planned.schema)?);
        let arrow_schema = Arc::new(schema_to_arrow_schema(&schema).or_code(Code::UnsupportedTable)?);
        let spec = table.metadata().default_partition_spec().clone();
        let partitioner = Partitioner::new(&schema, &spec)?;
        let order = Partitioner::for_sorting(&schema, options.sort_key)?;
        let sorter = (!partitioner.is_empty() || !order.is_empty())
            .then(|| Sorter::new(partitioner, order, arrow_schema.clone(), options.cache.to_owned()));

        let identity_columns = identity_columns(planned);
        let (_, seed) = table.uuid().as_u64_pair();
        let identity = RowIdentity {
            fields: identity_columns.iter().map(|&index| schema.as_struct().fields()[index].id).collect(),
            is_key: !planned.schema.key.is_empty(),
            seed,
        };

        let marks_deletes = Mode::of(table) == Mode::SoftDelete;
        let finder = (marks_deletes && !identity.is_key).then(|| Finder::new(planned, table, &schema, seed));

        let whole_table = Partition::new(spec.spec_id(), Struct::empty());
        Ok(Self {
            files: DataFiles::new(table.file_factory(), options.label, schema.clone(), whole_table),
            planned_schema: planned.schema.clone(),
            iceberg_schema: schema,
            arrow_schema,
            spec,
            sorter,
            factory: table.file_factory(),
            identity,
            identity_columns,
            dates: DateReplacer::warning_once(crate::table::types::ICEBERG),
            buffer: Buffer::default(),
            removals: RemovalsWriter::default(),
            deletions: marks_deletes.then(RemovalsWriter::default),
            finder,
            effects: Effects::default(),
        })
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffer.batch_bytes + self.buffer.removal_bytes()
    }

    pub fn has_open_file(&self) -> bool {
        self.files.has_open_file()
    }

    /// Whether [`Self::prepare`] takes much more memory than has been buffered.
    pub fn is_costly(&self) -> bool {
        self.has_open_file() || self.sorter.as_ref().is_some_and(Sorter::has_runs)
    }

    pub fn marks_deletes(&self) -> bool {
        self.deletions.is_some()
    }

    /// Whether there is nothing to commit.
    pub fn is_idle(&self) -> bool {
        self.files.rows == 0
            && self.buffer.rows == 0
            && self.buffer.removal_bytes() == 0
            && self.removals.is_empty()
            && self.deletions.as_ref().is_none_or(RemovalsWriter::is_empty)
            && self.effects == Effects::default()
    }

    /// `reset_at` is the origin's.
    pub async fn write(&mut self, batch: &ChangeBatch, mode: InsertMode, reset_at: Option<i64>) -> Result<()> {
        let marked = self.marks_deletes().then(|| soft_delete::with_marks(batch, &self.planned_schema)).transpose()?;
        let batch = marked.as_ref().unwrap_or(batch);
        let rows = self.dates.replace(batch)?;
        self.add_removals(batch, &rows, mode)?;
        if let (Some(finder), Some(reset_at), Changes::Read { .. }) = (&mut self.finder, reset_at, &batch.changes) {
            finder.add(&rows, reset_at)?;
        }
        self.flush_full_removals().await?;

        let added = new_rows(batch, rows)?;
        if added.num_rows() > 0 {
            let added = values::convert(&added, &self.arrow_schema)?;
            self.buffer.rows += added.num_rows() as u64;
            self.buffer.batch_bytes += added.get_array_memory_size();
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
            if self.sorter.is_some() {
                buffered.push(Removal { key, rows_before });
            } else {
                file.push(Removal { key, rows_before: self.files.rows + rows_before });
            }
        }
        Ok(())
    }

    fn digests(&self, rows: &RecordBatch) -> Result<Vec<Digest>> {
        let columns: Vec<ArrayRef> = self.identity_columns.iter().map(|&index| rows.column(index).clone()).collect();
        self.identity.digests(&columns)
    }

    async fn flush_full_removals(&mut self) -> Result<()> {
        let mut writers = vec![&mut self.removals];
        writers.extend(&mut self.deletions);
        writers.extend(self.finder.iter_mut().flat_map(Finder::writers));
        for removals in writers {
            if removals.is_full() {
                removals.flush(&self.factory).await?;
            }
        }
        Ok(())
    }

    /// Frees at least a quarter of the buffer. Sorted rows wait on the disk if they can, so that each partition gets one
    /// file and not one for each buffer.
    pub async fn relieve(&mut self) -> Result<()> {
        let is_worthwhile = 3 * self.buffer.batch_bytes >= self.buffer.removal_bytes();
        let Some(sorter) = self.sorter.as_mut().filter(|sorter| is_worthwhile && sorter.can_spill()) else {
            return self.flush().await;
        };
        self.buffer.batch_bytes = 0;
        sorter.spill(std::mem::take(&mut self.buffer.batches))
    }

    /// Moves the buffered rows to files. Unless they are sorted, the last file stays open.
    pub async fn flush(&mut self) -> Result<()> {
        let buffer = std::mem::take(&mut self.buffer);
        if self.sorter.is_some() {
            return self.write_sorted(buffer).await;
        }
        for rows in buffer.batches {
            self.files.append(&rows).await?;
        }
        Ok(())
    }

    /// Sorting loses the order of the rows, so the removals that were buffered with them are applied on the way.
    async fn write_sorted(&mut self, buffer: Buffer) -> Result<()> {
        let Some(sorter) = &mut self.sorter else { return Ok(()) };
        let mut merge = sorter.merge(buffer.batches)?;
        let mut netting = Netting::new(buffer.removals, buffer.deletions, self.identity.matching());
        let rows_before = self.files.rows;

        while let Some(Piece { mut rows, numbers, starts_partition }) = merge.next_piece()? {
            if let Some(sorter) = self.sorter.as_ref().filter(|_| starts_partition) {
                self.files.begin_partition(sorter.partitioner.partition_of_first(&rows)?).await?;
            }
            if !netting.is_empty() {
                let keyed = self.digests(&rows)?.into_iter().zip(numbers.values());
                let is_kept: Vec<bool> = keyed.map(|(key, number)| netting.keeps(key, *number)).collect();
                rows = filter_record_batch(&rows, &BooleanArray::from(is_kept))?;
            }
            if rows.num_rows() > 0 {
                self.files.append(&rows).await?;
            }
        }
        self.files.close().await?;

        let Remainder { removed, deleted } = netting.finish();
        removed.into_iter().for_each(|key| self.removals.push(Removal { key, rows_before }));
        if let Some(deletions) = &mut self.deletions {
            deleted.into_iter().for_each(|key| deletions.push(Removal { key, rows_before: self.files.rows }));
        }
        self.flush_full_removals().await
    }

    /// Lets the commit take the rows so far out of a table with soft deletes.
    pub async fn cut(&mut self, sweep: Sweep, marks: bool, reset_at: Option<i64>) -> Result<()> {
        self.flush().await?;
        self.effects.cuts.pop_if(|last| last.sweep == sweep && last.marks == marks && last.reset_at == reset_at);
        self.effects.cuts.push(Cut { rows_before: self.files.rows, sweep, marks, reset_at });
        Ok(())
    }

    pub async fn close_file(&mut self) -> Result<()> {
        self.files.close().await
    }

    /// Forgets the changes so far. No checkpoint names their files yet, so those can go.
    pub async fn discard(&mut self) -> Result<()> {
        for file in self.files.finish().await? {
            discard(&self.factory.io, file.file_path()).await;
        }
        if let Some(Removals::File(file)) = std::mem::take(&mut self.removals).finish(&self.factory).await? {
            discard(&self.factory.io, &file.path).await;
        }
        self.buffer = Buffer::default();
        self.sorter.iter_mut().for_each(Sorter::clear);
        Ok(())
    }

    /// Makes the changes so far durable, and starts afresh.
    pub async fn prepare(&mut self, marker: &Marker) -> Result<PendingCommit> {
        self.flush().await?;
        self.files.close().await?;

        let removals = std::mem::take(&mut self.removals).finish(&self.factory).await?;
        let mut pending = PendingCommit::new(marker, std::mem::take(&mut self.effects), removals, &self.identity);
        if let Some(deletions) = &mut self.deletions {
            pending.deletions = std::mem::take(deletions).finish(&self.factory).await?;
        }
        if let Some(finder) = &mut self.finder {
            pending.found_again = finder.finish(&self.factory).await?;
        }
        pending.with_data_files(self.files.finish().await?, &self.spec, &self.iceberg_schema)
    }
}

impl Drop for OriginWriter {
    fn drop(&mut self) {
        let found = self.finder.iter_mut().flat_map(Finder::writers).map(|writer| &*writer);
        for path in found.chain(&self.deletions).chain([&self.removals]).filter_map(RemovalsWriter::path) {
            discard_on_drop(&self.factory.io, path);
        }
    }
}
