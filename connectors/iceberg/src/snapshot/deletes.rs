//! The rows that a table's delete files take out of its data files.
//!
//! **Invariant.** What is kept here is a cache of files that never change. The cache is dropped when one of those files
//! has left the table in a way that it was not told of.
//!
//! **Crashes.** The cache is read again from the table.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Int64Array, RecordBatch, StringArray};
use arrow_schema::DataType;
use futures::{StreamExt, TryStreamExt};
use iceberg::arrow::schema_to_arrow_schema;
use iceberg::io::FileIO;
use iceberg::metadata_columns::{delete_file_path_field, delete_file_pos_field};
use iceberg::spec::{DataContentType, FormatVersion, Schema};
use pipeline_api::{Code, Error, Result};
use roaring::RoaringTreemap;

use super::listing::{ListedFile, entry_id};
use super::revision::{Positions, Revision, unite};
use crate::concurrency::{CONCURRENT_FILES, concurrently};
use crate::error::OrCode;
use crate::format::deletion_vectors::{self, DeletionVector};
use crate::format::{FileFactory, ParquetFile, Partition, WantedField, read_fields};
use crate::table::Table;

/// Positions are written in batches of this many.
const BATCH_ROWS: usize = 8192;
const CONCURRENT_DELETE_FILES: usize = 8;

#[derive(Default)]
pub struct Deletes {
    pub positions: Positions,
    /// The ids of the entries that the positions came from.
    entries: HashSet<String>,
}

/// Rows to delete that belong to one origin.
pub struct OriginDeletes {
    /// The origin's label in the names of files.
    pub label: Option<String>,
    pub positions: Positions,
}

impl Deletes {
    /// Reads the delete files that are not known yet. `live` has all the table's files.
    pub async fn load(&mut self, table: &Table, live: &[ListedFile]) -> Result<()> {
        if live.iter().any(|file| file.content == DataContentType::EqualityDeletes) {
            let message = "another writer has added equality deletes. Compact the table, then run again";
            return Err(Error::new(Code::DestinationChanged, message).of_table(&table.id));
        }

        let delete_files: Vec<&ListedFile> = live.iter().filter(|file| !file.is_data()).collect();
        let still_live = delete_files.iter().filter(|file| self.entries.contains(&file.id())).count();
        if still_live < self.entries.len() {
            *self = Self::default();
        }

        let unread = delete_files.into_iter().filter(|file| !self.entries.contains(&file.id()));
        let reads = unread.map(|file| async move {
            let mut positions = Positions::new();
            read_into(&mut positions, table.io(), file).await?;
            Ok((file.id(), positions))
        });
        let mut read = concurrently(reads, CONCURRENT_DELETE_FILES);
        while let Some((id, positions)) = read.try_next().await? {
            unite(&mut self.positions, &positions);
            self.entries.insert(id);
        }
        Ok(())
    }

    /// Takes in a committed revision, so that its files need not be read. It must not have brought a deleted row back.
    pub fn apply(&mut self, revision: &Revision) {
        for added in revision.added.iter().filter(|added| !added.is_data()) {
            self.entries.insert(entry_id(&added.file));
        }
        unite(&mut self.positions, &revision.deleted);
        for id in &revision.removed {
            self.entries.remove(id);
            self.positions.remove(id);
        }
    }

    /// Writes the files that delete these rows, and adds them to `revision`. `live` has the rows' data files, and the
    /// deletion vectors that those have so far.
    pub async fn write(
        &self,
        table: &Table,
        live: &[ListedFile],
        deletes: &[OriginDeletes],
        revision: &mut Revision,
    ) -> Result<()> {
        let factory = table.file_factory();
        let version = table.metadata().format_version();
        for origin in deletes {
            unite(&mut revision.deleted, &origin.positions);
            if version == FormatVersion::V2 {
                write_position_deletes(&factory, live, origin, revision).await?;
            }
        }
        if version == FormatVersion::V3 && !revision.deleted.is_empty() {
            self.write_vectors(&factory, live, revision).await?;
        }
        Ok(())
    }

    /// A data file has only one vector, so a new one takes in the old one's rows and replaces it.
    async fn write_vectors(&self, factory: &FileFactory, live: &[ListedFile], revision: &mut Revision) -> Result<()> {
        let mut vectors = Vec::new();
        for file in live {
            if let Some(new_rows) = revision.deleted.get(&file.path) {
                let rows = new_rows | self.positions.get(&file.path).unwrap_or(&RoaringTreemap::new());
                vectors.push(DeletionVector { data_file: &file.path, partition: &file.partition, rows });
            }
            if file.vector.as_ref().is_some_and(|old| revision.deleted.contains_key(&old.data_file)) {
                revision.removed.insert(file.id());
            }
        }

        let entries = deletion_vectors::write(factory, &vectors).await?;
        for (vector, entry) in vectors.iter().zip(entries) {
            revision.add(vector.partition.spec_id, entry);
        }
        Ok(())
    }
}

/// Adds what one delete file or deletion vector holds.
pub async fn read_into(positions: &mut Positions, io: &FileIO, file: &ListedFile) -> Result<()> {
    if let Some(vector) = &file.vector {
        let rows = deletion_vectors::read(io, &file.path, vector.span.clone()).await?;
        *positions.entry(vector.data_file.clone()).or_default() |= rows;
        return Ok(());
    }

    let fields = vec![
        WantedField::new(delete_file_path_field().id, DataType::Utf8),
        WantedField::new(delete_file_pos_field().id, DataType::Int64),
    ];
    let mut batches = read_fields(io, file.sized_path(), fields).await?;
    while let Some(columns) = batches.next().await.transpose()? {
        let paths = columns[0].as_string::<i32>();
        let numbers = columns[1].as_primitive::<Int64Type>().values();
        let rows: Vec<_> = paths.iter().zip(numbers).collect();
        for same_file in rows.chunk_by(|(left, _), (right, _)| left == right) {
            let (path, _) = same_file[0];
            let deleted = positions.entry(path.unwrap_or_default().to_owned()).or_default();
            deleted.extend(same_file.iter().map(|(_, position)| **position as u64));
        }
    }
    Ok(())
}

/// Writes a position-delete file for each partition that loses rows, since such a file applies to one partition only.
async fn write_position_deletes(
    factory: &FileFactory,
    live: &[ListedFile],
    deletes: &OriginDeletes,
    revision: &mut Revision,
) -> Result<()> {
    let fields = [delete_file_path_field().clone(), delete_file_pos_field().clone()];
    let schema = Arc::new(Schema::builder().with_fields(fields).build().or_code(Code::Internal)?);
    let arrow_schema = Arc::new(schema_to_arrow_schema(&schema).or_code(Code::Internal)?);

    let mut partitions = HashMap::<&Partition, BTreeMap<&String, &RoaringTreemap>>::new();
    for file in live {
        if let Some(rows) = deletes.positions.get(&file.path) {
            partitions.entry(&file.partition).or_default().insert(&file.path, rows);
        }
    }

    let (schema, arrow_schema) = (&schema, &arrow_schema);
    let writes = partitions.into_iter().map(|(partition, by_data_file)| async move {
        let path = factory.new_data_path(deletes.label.as_deref(), "deletes.parquet");
        let mut writer = ParquetFile::new(factory, path, schema.clone());
        for (data_file, rows) in by_data_file {
            let mut rows = rows.iter().map(|row| row as i64).peekable();
            while rows.peek().is_some() {
                let numbers = Int64Array::from(rows.by_ref().take(BATCH_ROWS).collect::<Vec<_>>());
                let paths = StringArray::from_iter_values(std::iter::repeat_n(data_file, numbers.len()));
                let batch = RecordBatch::try_new(arrow_schema.clone(), vec![Arc::new(paths), Arc::new(numbers)])?;
                writer.write(&batch).await?;
            }
        }
        Ok((partition.spec_id, writer.close(DataContentType::PositionDeletes, partition.clone()).await?))
    });
    let mut written = concurrently(writes, CONCURRENT_FILES);
    while let Some((spec_id, file)) = written.try_next().await? {
        file.into_iter().for_each(|file| revision.add(spec_id, file));
    }
    Ok(())
}
