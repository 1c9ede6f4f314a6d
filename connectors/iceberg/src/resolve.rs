//! Turns removals into positions in the snapshot that a commit replaces.
//!
//! **Invariant.** All that is kept here is a cache of files that never change, so another engine may compact the table at
//! any time, and a crash loses nothing.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Int64Array, RecordBatch, StringArray};
use arrow_schema::DataType;
use futures::StreamExt;
use iceberg::arrow::{schema_to_arrow_schema, type_to_arrow_type};
use iceberg::metadata_columns::{delete_file_path_field, delete_file_pos_field};
use iceberg::spec::{DataContentType, DataFile, Schema};
use iceberg::writer::file_writer::FileWriter;
use pipeline_api::{Error, Result};
use roaring::RoaringTreemap;

use crate::catalog::Table;
use crate::index::FileIndex;
use crate::keys::{Digest, Identity};
use crate::listing::ListedFile;
use crate::removals::{Removal, RemovalsFile, RemovalsReader};
use crate::{OrFatal, files};

/// Row positions by data file.
pub type Positions = BTreeMap<String, RoaringTreemap>;

pub struct Resolver {
    pub identity: Identity,
    cache: PathBuf,
    indexes: HashMap<String, FileIndex>,
    /// What the `delete_files` hold.
    pub deleted: Positions,
    delete_files: HashSet<String>,
}

/// A data file in which removals may find their rows.
struct Candidate {
    file: ListedFile,
    /// For a file of this commit, how many rows the commit added before it.
    rows_before: Option<u64>,
}

impl Resolver {
    pub fn new(identity: Identity, cache: PathBuf) -> Self {
        let (deleted, delete_files) = (Positions::new(), HashSet::new());
        Self { identity, cache, indexes: HashMap::new(), deleted, delete_files }
    }

    /// The rows to delete from the `live` files and from those `added`, which are in the order of their rows.
    pub async fn resolve(
        &mut self,
        table: &Table,
        live: &[ListedFile],
        added: &[ListedFile],
        removals: &RemovalsFile,
    ) -> Result<Positions> {
        let (data, deletes): (Vec<_>, Vec<_>) =
            live.iter().cloned().partition(|file| file.content == DataContentType::Data);
        self.load_deletes(table, &deletes).await?;
        let mut candidates: Vec<_> = data.into_iter().map(|file| Candidate { file, rows_before: None }).collect();
        let mut rows = 0;
        for file in added {
            candidates.push(Candidate { file: file.clone(), rows_before: Some(rows) });
            rows += file.rows;
        }
        let paths: HashSet<&String> = candidates.iter().map(|candidate| &candidate.file.path).collect();
        self.indexes.retain(|path, _| paths.contains(path));

        let (mut positions, mut unmatched) = (Positions::new(), 0);
        let mut reader = RemovalsReader::open(table.inner.file_io(), removals).await?;
        while let Some(part) = reader.next().await? {
            let mut wanted = Wanted::new(part, self.identity.is_key);
            for candidate in &candidates {
                self.search(table, candidate, &mut wanted, &mut positions).await?;
            }
            unmatched += wanted.unmatched();
        }
        if unmatched > 0 {
            tracing::warn!("{unmatched} changes of {} found no old row in Iceberg that was equal to theirs", table.id);
        }
        Ok(positions)
    }

    async fn search(
        &mut self,
        table: &Table,
        candidate: &Candidate,
        wanted: &mut Wanted,
        positions: &mut Positions,
    ) -> Result<()> {
        let ListedFile { path, orders: (least, greatest), .. } = &candidate.file;
        let start = wanted.digests.partition_point(|digest| digest.order < *least);
        let end = wanted.digests.partition_point(|digest| digest.order <= *greatest);
        if start >= end {
            return Ok(());
        }
        if !self.indexes.contains_key(path) {
            let type_of = |id: &i32| {
                let field = table.metadata().current_schema().field_by_id(*id);
                type_to_arrow_type(
                    &field.ok_or_else(|| Error::fatal(format!("field {id} has been dropped")))?.field_type,
                )
                .or_fatal()
            };
            let types = self.identity.fields.iter().map(type_of).collect::<Result<Vec<_>>>()?;
            let index = FileIndex::build(table.inner.file_io(), path, &self.identity, &types, &self.cache).await?;
            self.indexes.insert(path.clone(), index);
        }
        let (earlier, mut hits) = ([self.deleted.get(path), positions.get(path)], Vec::new());
        let Wanted { digests, claims } = wanted;
        self.indexes[path].find(&digests[start..end], |index, position| {
            let is_live = !earlier.iter().flatten().any(|deleted| deleted.contains(position));
            if is_live && claims.claim(start + index, candidate.rows_before.map(|rows| rows + position)) {
                hits.push(position);
            }
        })?;
        if !hits.is_empty() {
            hits.sort_unstable();
            positions.entry(path.clone()).or_default().extend(hits);
        }
        Ok(())
    }

    pub async fn load_deletes(&mut self, table: &Table, live: &[ListedFile]) -> Result<()> {
        if live.iter().any(|file| file.content == DataContentType::EqualityDeletes) {
            return Err(Error::fatal("another writer has added equality deletes. Compact the table, then run again"));
        }
        if live.iter().filter(|file| self.delete_files.contains(&file.path)).count() < self.delete_files.len() {
            self.deleted.clear();
            self.delete_files.clear();
        }
        for file in live {
            if !self.delete_files.insert(file.path.clone()) {
                continue;
            }
            let fields =
                vec![(delete_file_path_field().id, DataType::Utf8), (delete_file_pos_field().id, DataType::Int64)];
            let mut batches = files::read_fields(table.inner.file_io(), &file.path, fields).await?;
            while let Some(columns) = batches.next().await.transpose()? {
                let rows: Vec<_> =
                    columns[0].as_string::<i32>().iter().zip(columns[1].as_primitive::<Int64Type>().values()).collect();
                for same_file in rows.chunk_by(|a, b| a.0 == b.0) {
                    let deleted = self.deleted.entry(same_file[0].0.unwrap_or_default().to_owned()).or_default();
                    deleted.extend(same_file.iter().map(|(_, position)| **position as u64));
                }
            }
        }
        Ok(())
    }

    /// Notes delete files that have been committed, so that they need not be read back.
    pub fn committed(&mut self, paths: Vec<String>, positions: Positions) {
        self.delete_files.extend(paths);
        for (path, rows) in positions {
            *self.deleted.entry(path).or_default() |= rows;
        }
    }
}

/// Removals, grouped by digest.
struct Wanted {
    digests: Vec<Digest>,
    claims: Claims,
}

struct Claims {
    /// Each removal's `rows_before`, rising within a group.
    limits: Vec<u64>,
    /// For each digest, the part of `limits` that can still take a row.
    groups: Vec<std::ops::Range<u32>>,
    /// A key's removal takes every earlier row that has the key. Without a key, it takes one row that is equal.
    takes_all: bool,
    taken: usize,
}

impl Wanted {
    fn new(mut removals: Vec<Removal>, takes_all: bool) -> Self {
        removals.sort_unstable();
        let (mut digests, mut groups, mut end) = (Vec::new(), Vec::new(), 0);
        for group in removals.chunk_by(|a, b| a.digest == b.digest) {
            digests.push(group[0].digest);
            groups.push(end..end + group.len() as u32);
            end += group.len() as u32;
        }
        let limits = removals.iter().map(|removal| removal.rows_before).collect();
        Self { digests, claims: Claims { limits, groups, takes_all, taken: 0 } }
    }

    /// A key's removal need not find a row: a table that is copied again has one for each row that it reads.
    fn unmatched(&self) -> usize {
        if self.claims.takes_all { 0 } else { self.claims.limits.len() - self.claims.taken }
    }
}

impl Claims {
    /// Whether a removal takes this row. Rows must be offered oldest first. `row` counts within the commit, if it is new.
    fn claim(&mut self, group: usize, row: Option<u64>) -> bool {
        let group = &mut self.groups[group];
        while group.start < group.end && row.is_some_and(|row| self.limits[group.start as usize] <= row) {
            group.start += 1;
        }
        let is_taken = group.start < group.end;
        if is_taken && !self.takes_all {
            group.start += 1;
            self.taken += 1;
        }
        is_taken
    }
}

/// Writes a position-delete file for each partition that has any, since one applies to no other. Each comes with its spec.
pub async fn write_positions(
    table: &Table,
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
        let path = files::new_data_path(table.metadata().location(), tag, "deletes.parquet");
        let mut writer = files::create_parquet(table.inner.file_io(), &path, schema.clone()).await?;
        for (path, rows) in positions {
            let mut rows = rows.iter().map(|row| row as i64).peekable();
            while rows.peek().is_some() {
                let rows = Int64Array::from(rows.by_ref().take(8192).collect::<Vec<_>>());
                let paths = StringArray::from_iter_values(std::iter::repeat_n(path, rows.len()));
                writer
                    .write(&RecordBatch::try_new(arrow.clone(), vec![Arc::new(paths), Arc::new(rows)])?)
                    .await
                    .or_fatal()?;
            }
        }
        let file = files::close_parquet(writer, DataContentType::PositionDeletes, partition.clone()).await?;
        written.extend(file.map(|file| (partition.0, file)));
    }
    Ok(written)
}
