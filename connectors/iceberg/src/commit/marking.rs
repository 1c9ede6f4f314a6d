//! Works out one origin's part of a commit to a table with [soft deletes](crate::table::soft_delete).
//!
//! A row is marked by deleting it where it is, and adding a copy of it that has `_deleted`. A marked row goes only when
//! a new row has its key, or when the re-snapshot that has marked it finds it again.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use futures::StreamExt;
use iceberg::arrow::schema_to_arrow_schema;
use iceberg::spec::{DataContentType, DataFile, ManifestFile, SchemaRef};
use pipeline_api::{Code, Error, Result, now_micros};
use roaring::RoaringTreemap;

use super::draft::{Drafter, OriginCommit};
use super::part;
use super::resolver::ALL_REMOVALS;
use super::state::{Cut, PendingCommit};
use crate::error::OrCode;
use crate::format::{ParquetFile, Partition, RowIdentity, SizedPath, WantedField, read_rows};
use crate::snapshot::listing::ListedFile;
use crate::snapshot::{Positions, unite};
use crate::table::fills;
use crate::table::{Table, soft_delete};

/// The rows that a commit takes out of their files so far.
struct Taken {
    all: Positions,
    /// Those among them that come back marked.
    marked: Positions,
    /// The field `_deleted`, and then those of the key.
    fields: Vec<WantedField>,
    /// The size of each file that has rows of the table, by its path.
    sizes: HashMap<String, u64>,
}

impl Taken {
    fn new<'a>(table: &Table, identity: &RowIdentity, files: impl Iterator<Item = &'a ListedFile>) -> Result<Self> {
        let schema = table.metadata().current_schema();
        let key = identity.fields.iter().filter(|_| identity.is_key).map(|id| schema.field_by_id(*id));
        let mut fields = Vec::new();
        for field in [schema.field_by_name(soft_delete::DELETED)].into_iter().chain(key) {
            let dropped = || Error::new(Code::DestinationChanged, "its key or its column `_deleted` has been dropped");
            fields.push(fills::wanted_field(table, field.ok_or_else(dropped)?)?);
        }
        let sizes = files.map(|file| (file.path.clone(), file.bytes)).collect();
        Ok(Self { all: Positions::new(), marked: Positions::new(), fields, sizes })
    }

    /// Takes those of `rows` that are neither taken nor marked already.
    async fn add_unmarked(&mut self, table: &Table, rows: Positions, marks: bool) -> Result<()> {
        for (path, mut rows) in rows {
            rows -= self.all.get(&path).unwrap_or(&RoaringTreemap::new());
            let mut positions = rows.iter();
            let unlisted = || Error::new(Code::Internal, "rows are taken from a file that is not listed");
            let file = SizedPath { path: &path, bytes: *self.sizes.get(&path).ok_or_else(unlisted)? };
            let mut batches = read_rows(table.io(), file, self.fields.clone(), Some(&rows)).await?;
            while let Some(columns) = batches.next().await.transpose()? {
                let rows = (0..columns[0].len()).zip(positions.by_ref());
                let (unmarked, keyed): (RoaringTreemap, Vec<bool>) = rows
                    .filter(|(row, _)| !columns[0].as_boolean().value(*row))
                    .map(|(row, position)| (position, columns[1..].iter().all(|key| key.is_valid(row))))
                    .unzip();
                // A row from before a new key has not been deleted. It has come again with that key.
                let marked: RoaringTreemap =
                    unmarked.iter().zip(keyed).filter(|(_, has_key)| marks && *has_key).map(|(row, _)| row).collect();

                for (positions, rows) in [(&mut self.all, unmarked), (&mut self.marked, marked)] {
                    if !rows.is_empty() {
                        *positions.entry(path.clone()).or_default() |= rows;
                    }
                }
            }
        }
        Ok(())
    }
}

impl Drafter<'_> {
    /// Adds the marked copies to the revision, and returns the rows that the origin deletes.
    pub async fn mark_rows(
        &mut self,
        origin: &OriginCommit<'_>,
        manifests: &[ManifestFile],
        live: &[ListedFile],
    ) -> Result<Positions> {
        let PendingCommit { removals, deletions, effects, identity, .. } = origin.pending;
        let mut taken = Taken::new(self.table, identity, live.iter().chain(&origin.added))?;

        // With a key, a new row replaces its old one even across a cut. With none, a removal must not take an equal row
        // from the other side of a cut.
        let mut unresolved = Some(0);
        let mut copies = Vec::new();
        for cut in &effects.cuts {
            let last = if identity.is_key { u64::MAX } else { cut.rows_before };
            if let Some(first) = std::mem::replace(&mut unresolved, last.checked_add(1)) {
                let removed = self.resolve(origin, live, &taken.all, removals, first..=last).await?;
                unite(&mut taken.all, &removed);
            }
            if !cut.marks {
                let deleted = self.resolve(origin, live, &taken.all, deletions, 0..=cut.rows_before).await?;
                taken.add_unmarked(self.table, deleted, true).await?;
            }
            let rows = self.rows_before_cut(origin, manifests, live, cut).await?;
            let marked_before = std::mem::take(&mut taken.marked);
            taken.add_unmarked(self.table, rows, cut.marks).await?;
            if let Some(time) = cut.reset_at {
                copies.extend(self.write_copies(origin, live, &std::mem::take(&mut taken.marked), time).await?);
            }
            unite(&mut taken.marked, &marked_before);
        }
        if let Some(first) = unresolved {
            let removed = self.resolve(origin, live, &taken.all, removals, first..=u64::MAX).await?;
            unite(&mut taken.all, &removed);
        }

        let deleted = self.resolve(origin, live, &taken.all, deletions, ALL_REMOVALS).await?;
        taken.add_unmarked(self.table, deleted, true).await?;
        if let Some((sequence, sweep)) = origin.obsolete_through.zip(origin.part.as_ref()) {
            let swept = self.sweep_part(origin, manifests, live, sequence, sweep).await?;
            taken.add_unmarked(self.table, swept, true).await?;
        }

        self.write_copies(origin, live, &taken.marked, now_micros()).await?;
        unite(&mut taken.all, &self.resolve_found_again(origin, live, &copies).await?);
        Ok(taken.all)
    }

    /// Adds a copy of each of these rows to the revision, marked as deleted at `time`. Returns the new files.
    async fn write_copies(
        &mut self,
        origin: &OriginCommit<'_>,
        live: &[ListedFile],
        marked: &Positions,
        time: i64,
    ) -> Result<Vec<ListedFile>> {
        let mut groups = HashMap::<(&Partition, Vec<i32>), (SchemaRef, Vec<_>)>::new();
        for file in live.iter().chain(&origin.added) {
            if let Some(rows) = marked.get(&file.path) {
                let schema = fills::schema_of_file(self.table, file.sized_path()).await?;
                let ids = schema.as_struct().fields().iter().map(|field| field.id).collect();
                groups.entry((&file.partition, ids)).or_insert((schema, Vec::new())).1.push((file.sized_path(), rows));
            }
        }

        let mut copies = Vec::new();
        for ((partition, _), (schema, rows)) in groups {
            for file in self.write_marked(origin, partition, &schema, &rows, time).await? {
                copies.push(ListedFile::new(&file, partition.spec_id, 0, &origin.pending.identity));
                self.revision.add(partition.spec_id, file);
            }
        }
        Ok(copies)
    }

    async fn rows_before_cut(
        &mut self,
        origin: &OriginCommit<'_>,
        manifests: &[ManifestFile],
        live: &[ListedFile],
        cut: &Cut,
    ) -> Result<Positions> {
        let mut rows = self.sweep_part(origin, manifests, live, i64::MAX, &cut.sweep).await?;
        let added: Vec<&ListedFile> = origin.added.iter().collect();
        let mut added_rows = part::find_rows(self.table, &[], &added, &cut.sweep).await?;

        let mut rows_left = cut.rows_before;
        for file in added {
            if let Some(mut own) = added_rows.remove(&file.path) {
                own.remove_range(rows_left..);
                rows.insert(file.path.clone(), own);
            }
            rows_left = rows_left.saturating_sub(file.rows);
        }
        Ok(rows)
    }

    /// Copies these rows of one partition's files, as deleted ones.
    async fn write_marked(
        &self,
        origin: &OriginCommit<'_>,
        partition: &Partition,
        schema: &SchemaRef,
        rows: &[(SizedPath<'_>, &RoaringTreemap)],
        time: i64,
    ) -> Result<Vec<DataFile>> {
        let table = self.table;
        let arrow_schema = Arc::new(schema_to_arrow_schema(schema).or_code(Code::UnsupportedTable)?);
        let fields = fills::wanted_fields(table, schema)?;
        let factory = table.file_factory();
        let new_file =
            || ParquetFile::new(&factory, factory.new_data_path(origin.label.as_deref(), "parquet"), schema.clone());

        let mut closed = Vec::new();
        let mut file = new_file();
        for (path, positions) in rows {
            let mut batches = read_rows(table.io(), *path, fields.clone(), Some(positions)).await?;
            while let Some(mut columns) = batches.next().await.transpose()? {
                let marks = soft_delete::marks(vec![true; columns[0].len()], time);
                for ((name, _), values) in soft_delete::COLUMNS.iter().zip(marks) {
                    let (index, field) = (arrow_schema.index_of(name)?, arrow_schema.field_with_name(name)?);
                    columns[index] = arrow_cast::cast(&values, field.data_type())?;
                }
                file.write(&RecordBatch::try_new(arrow_schema.clone(), columns)?).await?;
                if file.written_bytes() >= factory.target_bytes {
                    closed.extend(
                        std::mem::replace(&mut file, new_file())
                            .close(DataContentType::Data, partition.clone())
                            .await?,
                    );
                }
            }
        }
        closed.extend(file.close(DataContentType::Data, partition.clone()).await?);
        Ok(closed)
    }
}
