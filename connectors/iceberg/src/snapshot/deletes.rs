//! The rows that a table's delete files take out of its data files.
//!
//! **Invariant.** What is kept here is a cache of files that never change. It is dropped when one of them has gone from
//! the table in a way that it was not told of.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Int64Array, RecordBatch, StringArray};
use arrow_schema::DataType;
use futures::StreamExt;
use iceberg::arrow::schema_to_arrow_schema;
use iceberg::metadata_columns::{delete_file_path_field, delete_file_pos_field};
use iceberg::spec::{DataContentType, DataFile, FormatVersion, Schema};
use pipeline_api::{Error, Result};
use roaring::RoaringTreemap;

use crate::catalog::Table;
use crate::files::Home;
use crate::listing::{ListedFile, entry_id};
use crate::parquet_writer::ParquetFile;
use crate::snapshot::Revision;
use crate::{OrFatal, vectors};

/// Row positions by data file.
pub type Positions = BTreeMap<String, RoaringTreemap>;

#[derive(Default)]
pub struct Deletes {
    pub positions: Positions,
    /// The entries that they came from.
    entries: HashSet<String>,
}

pub fn unite(all: &mut Positions, more: &Positions) {
    more.iter().for_each(|(path, rows)| *all.entry(path.clone()).or_default() |= rows);
}

/// Adds what one delete file holds.
pub async fn read(home: &Home, file: &ListedFile, positions: &mut Positions) -> Result<()> {
    if let Some((data_file, span)) = &file.vector {
        *positions.entry(data_file.clone()).or_default() |= vectors::read(home, &file.path, span.clone()).await?;
        return Ok(());
    }
    let fields = vec![(delete_file_path_field().id, DataType::Utf8), (delete_file_pos_field().id, DataType::Int64)];
    let mut batches = crate::parquet_reader::read_fields(&home.io, &file.path, fields).await?;
    while let Some(columns) = batches.next().await.transpose()? {
        let rows: Vec<_> =
            columns[0].as_string::<i32>().iter().zip(columns[1].as_primitive::<Int64Type>().values()).collect();
        for same_file in rows.chunk_by(|a, b| a.0 == b.0) {
            let deleted = positions.entry(same_file[0].0.unwrap_or_default().to_owned()).or_default();
            deleted.extend(same_file.iter().map(|(_, position)| **position as u64));
        }
    }
    Ok(())
}

impl Deletes {
    /// `live` are all the table's files.
    pub async fn load(&mut self, table: &Table, live: &[ListedFile]) -> Result<()> {
        if live.iter().any(|file| file.content == DataContentType::EqualityDeletes) {
            return Err(Error::fatal("another writer has added equality deletes. Compact the table, then run again"));
        }
        let (home, deletes): (_, Vec<_>) =
            (table.home(), live.iter().filter(|file| !file.is_data()).map(|file| (file.id(), file)).collect());
        if deletes.iter().filter(|(id, _)| self.entries.contains(id)).count() < self.entries.len() {
            *self = Self::default();
        }
        for (id, file) in deletes {
            if !self.entries.contains(&id) {
                read(&home, file, &mut self.positions).await?;
                self.entries.insert(id);
            }
        }
        Ok(())
    }

    /// Takes in a revision that brought no deleted row back, so that its files need not be read.
    pub fn committed(&mut self, revision: &Revision) {
        let added = revision.added.iter().filter(|added| added.file.content_type() != DataContentType::Data);
        self.entries.extend(added.map(|added| entry_id(&added.file)));
        unite(&mut self.positions, &revision.deleted);
        for id in &revision.removed {
            self.entries.remove(id);
            self.positions.remove(id);
        }
    }

    /// Adds the files that delete these rows, by the tag of their share. `live` has their data files, and the vectors that
    /// those have so far.
    pub async fn write(
        &self,
        table: &Table,
        live: &[ListedFile],
        shares: Vec<(Option<String>, Positions)>,
        revision: &mut Revision,
    ) -> Result<()> {
        let home = table.home();
        for (tag, positions) in &shares {
            unite(&mut revision.deleted, positions);
            if table.metadata().format_version() == FormatVersion::V2 {
                revision.add(write_positions(&home, tag.as_deref(), live, positions).await?);
            }
        }
        if table.metadata().format_version() == FormatVersion::V3 && !revision.deleted.is_empty() {
            // A data file has one vector, which holds all its deletes.
            let whole = |path: &String| {
                Some(revision.deleted.get(path)? | self.positions.get(path).unwrap_or(&RoaringTreemap::new()))
            };
            let wholes: Vec<_> = live.iter().filter_map(|file| Some((file, whole(&file.path)?))).collect();
            let replaced = live
                .iter()
                .filter(|file| file.vector.as_ref().is_some_and(|(path, _)| revision.deleted.contains_key(path)));
            revision.removed.extend(replaced.map(ListedFile::id).collect::<Vec<_>>());
            revision.add(vectors::write(&home, &wholes).await?);
        }
        Ok(())
    }
}

/// Writes a position-delete file for each partition that has any, since one applies to no other. Each comes with its spec.
async fn write_positions(
    home: &Home,
    tag: Option<&str>,
    files: &[ListedFile],
    positions: &Positions,
) -> Result<Vec<(i32, DataFile)>> {
    let fields = [delete_file_path_field().clone(), delete_file_pos_field().clone()];
    let schema = Arc::new(Schema::builder().with_fields(fields).build().or_fatal()?);
    let arrow = Arc::new(schema_to_arrow_schema(&schema).or_fatal()?);
    let mut partitions = HashMap::<_, BTreeMap<_, _>>::new();
    for file in files {
        if let Some(rows) = positions.get(&file.path) {
            partitions.entry(&file.partition).or_default().insert(&file.path, rows);
        }
    }
    let mut written = Vec::new();
    for (partition, positions) in partitions {
        let path = home.new_data_path(tag, "deletes.parquet");
        let mut writer = ParquetFile::new(home, &path, schema.clone());
        for (path, rows) in positions {
            let mut rows = rows.iter().map(|row| row as i64).peekable();
            while rows.peek().is_some() {
                let rows = Int64Array::from(rows.by_ref().take(8192).collect::<Vec<_>>());
                let paths = StringArray::from_iter_values(std::iter::repeat_n(path, rows.len()));
                writer.write(&RecordBatch::try_new(arrow.clone(), vec![Arc::new(paths), Arc::new(rows)])?).await?;
            }
        }
        let file = writer.close(DataContentType::PositionDeletes, partition.clone()).await?;
        written.extend(file.map(|file| (partition.spec, file)));
    }
    Ok(written)
}
