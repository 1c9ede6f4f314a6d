//! Writes one share's changes since the last checkpoint: each new row to a data file, in order, and each old one as a removal.

use std::sync::Arc;

use crate::parquet_writer::ParquetFile;
use arrow_array::{RecordBatch, UInt32Array};
use arrow_select::take::take_record_batch;
use base64::prelude::{BASE64_STANDARD, Engine};
use iceberg::arrow::schema_to_arrow_schema;
use iceberg::spec::{
    DataContentType, DataFile, FormatVersion, PartitionSpecRef, SchemaRef, Struct, serialize_data_file_to_json,
    write_data_files_to_avro,
};
use pipeline_api::{ChangeBatch, Changes, Marker, Op, Result, TableSchema};

use crate::catalog::Table;
use crate::keys::Identity;
use crate::listing::Partition;
use crate::partition::{self, Partitioner};
use crate::removals::{Removal, RemovalsWriter};
use crate::state::{Effects, Pending};
use crate::{OrFatal, files, schema};

pub struct TableWriter {
    source: Arc<TableSchema>,
    schema: SchemaRef,
    arrow: arrow_schema::SchemaRef,
    home: files::Home,
    tag: Option<String>,
    spec: PartitionSpecRef,
    partitioner: Option<Partitioner>,
    identity: Identity,
    /// The column of each field of `identity`.
    identity_columns: Vec<usize>,

    /// Rows wait here while the table has no open file, which a partitioned one never has.
    buffered: Vec<RecordBatch>,
    /// Those of a partitioned table, counted among the buffered rows.
    buffered_removals: Vec<Removal>,
    buffered_rows: u64,
    buffered_bytes: usize,
    open: Option<ParquetFile>,
    closed: Vec<DataFile>,
    rows: u64,
    removals: RemovalsWriter,
    pub effects: Effects,
    /// That has been said in the log.
    has_invalid_dates: bool,
}

impl TableWriter {
    /// The table's schema must have been derived from the planned one.
    pub fn new(planned: &pipeline_api::SinkTable, table: &Table, tag: Option<String>) -> Result<Self> {
        let source = planned.schema.clone();
        let identifies =
            |column: &pipeline_api::Column| !column.is_leftover && !planned.unstable_columns.contains(&column.name);
        let spec = table.metadata().default_partition_spec().clone();
        let schema = table.metadata().current_schema().clone();
        let identity_columns: Vec<usize> = match &source.key[..] {
            [] => (0..source.columns.len()).filter(|&index| identifies(&source.columns[index])).collect(),
            key => key.to_vec(),
        };
        let identity = Identity {
            fields: identity_columns.iter().map(|&index| schema.as_struct().fields()[index].id).collect(),
            is_key: !source.key.is_empty(),
            seed: table.metadata().uuid().as_u64_pair().1,
        };
        Ok(Self {
            source,
            arrow: Arc::new(schema_to_arrow_schema(&schema).or_fatal()?),
            partitioner: (!spec.fields().is_empty()).then(|| Partitioner::new(&schema, &spec)).transpose()?,
            schema,
            tag,
            spec,
            home: table.home(),
            identity,
            identity_columns,
            buffered: Vec::new(),
            buffered_removals: Vec::new(),
            buffered_rows: 0,
            buffered_bytes: 0,
            open: None,
            closed: Vec::new(),
            rows: 0,
            removals: RemovalsWriter::default(),
            effects: Effects::default(),
            has_invalid_dates: false,
        })
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }

    pub fn has_open_file(&self) -> bool {
        self.open.is_some()
    }

    /// With `replaces`, in a table with a key, a read or an insert also removes the row with its key.
    pub async fn write(&mut self, batch: &ChangeBatch, replaces: bool) -> Result<()> {
        let replaces = replaces && self.identity.is_key;
        let rows = schema::with_valid_dates(batch, &mut self.has_invalid_dates)?;
        let removes = |op| replaces || matches!(op, Op::Update | Op::Delete);
        if replaces
            || matches!(&batch.changes, Changes::Logged(changes) if changes.iter().any(|change| removes(change.op)))
        {
            let columns: Vec<_> = self.identity_columns.iter().map(|&index| rows.column(index).clone()).collect();
            let digests = self.identity.digests(&columns)?;
            let mut rows_before = self.buffered_rows;
            for change in batch.iter() {
                if removes(change.op) {
                    let row = change.old.map_or(change.key_row(), |old| old as usize);
                    if self.partitioner.is_some() {
                        self.buffered_removals.push(Removal { digest: digests[row], rows_before });
                        self.buffered_bytes += size_of::<Removal>();
                    } else {
                        self.removals.push(Removal { digest: digests[row], rows_before: self.rows + rows_before });
                    }
                }
                rows_before += u64::from(change.new.is_some());
            }
            if self.removals.is_full() {
                self.removals.flush(&self.home).await?;
            }
        }
        let new_rows = match &batch.changes {
            Changes::Logged(changes) if changes.iter().any(|change| change.old.is_some()) => take_record_batch(
                &rows,
                &UInt32Array::from_iter_values(changes.iter().filter_map(|change| change.new)),
            )?,
            _ => rows,
        };
        if new_rows.num_rows() > 0 {
            let rows = schema::convert(&self.source, &new_rows, &self.arrow)?;
            self.buffered_rows += rows.num_rows() as u64;
            self.buffered_bytes += rows.get_array_memory_size();
            self.buffered.push(rows);
        }
        Ok(())
    }

    /// Moves the buffered rows to the open file, which it opens if need be.
    pub async fn drain(&mut self) -> Result<()> {
        (self.buffered_bytes, self.buffered_rows) = (0, 0);
        let buffered = std::mem::take(&mut self.buffered);
        if self.partitioner.is_some() {
            return self.write_partitions(&buffered).await;
        }
        for rows in buffered {
            if self.open.as_ref().is_some_and(|file| !file.suits(&rows)) {
                self.close_file().await?;
            }
            self.rows += rows.num_rows() as u64;
            let writer = match &mut self.open {
                Some(writer) => writer,
                closed => {
                    let path = self.home.new_data_path(self.tag.as_deref(), "parquet");
                    closed.insert(ParquetFile::new(&self.home, &path, self.schema.clone()))
                }
            };
            writer.write(&rows).await?;
            if writer.written_bytes() >= self.home.target_bytes {
                self.close_file().await?;
            }
        }
        Ok(())
    }

    /// Gives each partition a file, one at a time, so that memory does not grow with their number.
    async fn write_partitions(&mut self, buffered: &[RecordBatch]) -> Result<()> {
        let (Some(partitioner), removals) = (&self.partitioner, std::mem::take(&mut self.buffered_removals)) else {
            return Ok(());
        };
        let mut digests = Vec::new();
        for rows in buffered.iter().filter(|_| !removals.is_empty()) {
            let columns: Vec<_> = self.identity_columns.iter().map(|&index| rows.column(index).clone()).collect();
            digests.extend(self.identity.digests(&columns)?);
        }
        let (is_kept, remaining) = partition::cancel(&digests, &removals, self.identity.is_key);
        remaining.into_iter().for_each(|digest| self.removals.push(Removal { digest, rows_before: self.rows }));
        self.removals.flush(&self.home).await?;
        for partition in partitioner.split(buffered, |row| is_kept.get(row).is_none_or(|is_kept| *is_kept))? {
            let (partition, rows) = partition?;
            let path = self.home.new_data_path(self.tag.as_deref(), "parquet");
            let mut writer = ParquetFile::new(&self.home, &path, self.schema.clone());
            writer.write(&rows).await?;
            self.closed
                .extend(writer.close(DataContentType::Data, Partition::new(self.spec.spec_id(), partition)).await?);
            self.rows += rows.num_rows() as u64;
        }
        Ok(())
    }

    pub async fn close_file(&mut self) -> Result<()> {
        if let Some(writer) = self.open.take() {
            self.closed.extend(
                writer.close(DataContentType::Data, Partition::new(self.spec.spec_id(), Struct::empty())).await?,
            );
        }
        Ok(())
    }

    /// Forgets the changes so far. No checkpoint names their files yet, so those can go.
    pub async fn discard(&mut self) -> Result<()> {
        self.close_file().await?;
        let removals = std::mem::take(&mut self.removals).finish(&self.home).await?;
        for path in self.closed.iter().map(DataFile::file_path).chain(removals.iter().map(|file| file.path.as_str())) {
            files::discard(&self.home.io, path).await;
        }
        (self.buffered, self.buffered_bytes, self.closed, self.rows) = (Vec::new(), 0, Vec::new(), 0);
        (self.buffered_removals, self.buffered_rows) = (Vec::new(), 0);
        Ok(())
    }

    pub fn is_idle(&self) -> bool {
        self.rows == 0 && self.buffered_bytes == 0 && self.removals.is_empty() && self.effects == Effects::default()
    }

    /// Makes the changes so far durable, and starts afresh.
    pub async fn prepare(&mut self, marker: &Marker) -> Result<Pending> {
        self.drain().await?;
        self.close_file().await?;
        self.rows = 0;
        let partition = crate::avro_names::safe_spec(&self.spec)?.partition_type(&self.schema).or_fatal()?;
        let mut files = Vec::new();
        let mut partitioned_files = None;
        if self.partitioner.is_none() {
            let serialize = |file| serialize_data_file_to_json(file, &partition, FormatVersion::V2).or_fatal();
            files = self.closed.drain(..).map(serialize).collect::<Result<_>>()?;
        } else if !self.closed.is_empty() {
            let mut avro = Vec::new();
            write_data_files_to_avro(&mut avro, self.closed.drain(..), &partition, FormatVersion::V2).or_fatal()?;
            partitioned_files = Some(BASE64_STANDARD.encode(avro));
        }
        Ok(Pending {
            marker: marker.clone(),
            effects: std::mem::take(&mut self.effects),
            files,
            partitioned_files,
            spec: self.spec.spec_id(),
            removals: std::mem::take(&mut self.removals).finish(&self.home).await?,
            identity: self.identity.clone(),
        })
    }
}
