//! Reads a table back, for `verify` and `peek`. Both merge the versions of a key themselves.

use arrow_array::cast::AsArray;
use arrow_array::types::{Int8Type, Int64Type};
use arrow_array::{Array, ArrayRef};
use async_trait::async_trait;
use pipeline_api::{
    ChangeBatch, ColumnType, Membership, PeekedRows, Result, RowEffect, RowSet, Scalar, SinkPeek, SinkRow, SinkTable,
    SinkVerify, TableId, Visitor, text,
};
use pipeline_storage::blocking;
use pipeline_tables::values;

use crate::config::PaimonConfig;
use crate::folder::{self, TableFolder};
use crate::format::manifest::Entry;
use crate::format::types::{Field, arrow_field};
use crate::format::{PartitionFolders, Schema, data_file};
use crate::state::State;

/// No file has a column with this id.
const NO_FIELD: i32 = -1;

/// One of a file's rows.
struct StoredRow<'a> {
    arrays: &'a [ArrayRef],
    row: usize,
    effect: RowEffect,
    version: u64,
}

/// Visits a file's rows, with these columns, until `visit` returns `false`.
fn read_rows(
    folder: &TableFolder,
    schema: &Schema,
    entry: &Entry,
    columns: &[(&str, ColumnType)],
    mut visit: impl FnMut(StoredRow) -> Result<bool>,
) -> Result<()> {
    let field = |(name, ty): &(&str, ColumnType)| {
        schema.field(name).and_then(Field::arrow).unwrap_or_else(|| arrow_field(NO_FIELD, name, ty.arrow()))
    };
    let mut wanted: Vec<_> = columns.iter().map(field).collect();
    wanted.extend([data_file::sequence_field(), data_file::kind_field()]);
    let types: Vec<ColumnType> = columns.iter().map(|(_, ty)| ty.clone()).collect();

    // A row of an append table has only its file and its position to tell it from an equal one.
    let mut position = xxhash_rust::xxh3::xxh3_64(entry.name().as_bytes());
    let file = folder.data_file(&PartitionFolders::of(schema)?, entry)?;
    data_file::read(file, entry.bytes() as u64, &wanted, |stored| {
        let arrays = values::from_file(&stored, &types)?;
        let sequences = stored[columns.len()].as_primitive::<Int64Type>();
        let kinds = stored[columns.len() + 1].as_primitive::<Int8Type>();
        for row in 0..kinds.len() {
            position = position.wrapping_add(1);
            let (effect, version) = match kinds.is_valid(row).then(|| data_file::is_removal(kinds.value(row))) {
                None => (RowEffect::Add, position),
                Some(true) => (RowEffect::Remove, sequences.value(row) as u64),
                Some(false) => (RowEffect::Replace, sequences.value(row) as u64),
            };
            if !visit(StoredRow { arrays: &arrays, row, effect, version })? {
                return Ok(false);
            }
        }
        Ok(true)
    })
}

#[async_trait]
impl SinkVerify for PaimonConfig {
    fn render(&self, batch: &ChangeBatch, visit: Visitor<'_, SinkRow>) -> Result<()> {
        values::render(batch, visit)
    }

    async fn read_back(&self, table: &SinkTable, saved: &serde_json::Value, visit: Visitor<'_, SinkRow>) -> Result<()> {
        let planned = &table.schema;
        let mut kept = RowSet::default();
        for origin in State::read(saved)?.into_tables().remove(&planned.id).iter().flat_map(|state| &state.origins) {
            kept.add(&origin.sweep.kept.rows(table.retention));
        }
        let columns: Vec<_> = planned.columns.iter().map(|column| (column.name.as_str(), column.ty.clone())).collect();

        let mut visit_row = |StoredRow { arrays, row, effect, version }: StoredRow| {
            let value_of = |id| match planned.columns.iter().position(|column| column.id == id) {
                Some(index) => Scalar::of(&arrays[index], row),
                None => Scalar::Unknown,
            };
            let may_be_kept = kept.membership(value_of) != Membership::Outside;
            visit(SinkRow { cells: values::cells(planned, arrays, row), effect, version, may_be_kept }).map(|()| true)
        };
        let folder = self.folder(&planned.id);
        blocking(|| {
            let Some(schema) = folder.schema()? else { return Ok(()) };
            let files = folder.live_files(folder.latest_snapshot()?.as_ref())?;
            files.iter().try_for_each(|entry| read_rows(&folder, &schema, entry, &columns, &mut visit_row))
        })
    }
}

#[async_trait]
impl SinkPeek for PaimonConfig {
    async fn peek(&self, table: &TableId, limit: usize) -> Result<Option<PeekedRows>> {
        if folder::check_name(table).is_some() {
            return Ok(None);
        }
        blocking(|| peek(&self.folder(table), limit))
    }
}

/// Reads the newest files first, and shows each key as it is first found.
fn peek(folder: &TableFolder, limit: usize) -> Result<Option<PeekedRows>> {
    let Some(schema) = folder.schema()? else { return Ok(None) };
    let columns: Vec<_> =
        schema.fields.iter().filter_map(|field| Some((field.name.as_str(), field.ty.column_type()?))).collect();
    let mut files = folder.live_files(folder.latest_snapshot()?.as_ref())?;
    files.sort_by_key(|entry| std::cmp::Reverse(entry.max_sequence()));

    let key: Vec<usize> =
        (0..columns.len()).filter(|&index| schema.primary_keys.iter().any(|name| name == columns[index].0)).collect();
    let mut seen_keys = std::collections::HashSet::new();
    let mut rows = Vec::new();
    for entry in &files {
        if rows.len() >= limit {
            break;
        }
        read_rows(folder, &schema, entry, &columns, |StoredRow { arrays, row, effect, .. }| {
            let cell =
                |index: usize| arrays[index].is_valid(row).then(|| text::value(&columns[index].1, &arrays[index], row));
            let is_latest = key.is_empty() || seen_keys.insert(Vec::from_iter(key.iter().map(|&index| cell(index))));
            if is_latest && effect != RowEffect::Remove {
                rows.push((0..columns.len()).map(cell).collect());
            }
            Ok(rows.len() < limit)
        })?;
    }
    let columns = columns.iter().map(|(name, _)| (*name).to_owned()).collect();
    Ok(Some(PeekedRows { place: format!("Paimon table {folder}"), columns, rows }))
}
