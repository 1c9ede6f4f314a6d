//! Reads a table back, for `verify`. Values are compared as text.

use arrow_array::Array;
use arrow_array::cast::AsArray;
use async_trait::async_trait;
use futures::StreamExt;
use pipeline_api::{
    ChangeBatch, ColumnType, Membership, Result, RowEffect, RowSet, Scalar, SinkRow, SinkTable, SinkVerify,
    TableSchema, Visitor,
};
use pipeline_tables::values;

use crate::commit::TableState;
use crate::config::IcebergConfig;
use crate::format::{WantedField, read_fields};
use crate::snapshot::deletes::Deletes;
use crate::snapshot::listing::{self, Listing};
use crate::table::fills;
use crate::table::{Mode, Table, soft_delete};

/// No file has a field with this id, so a column that the table lacks reads as NULL.
const NO_FIELD: i32 = -1;

#[async_trait]
impl SinkVerify for IcebergConfig {
    fn render(&self, batch: &ChangeBatch, visit: Visitor<'_, SinkRow>) -> Result<()> {
        values::render(batch, visit)
    }

    async fn read_back(
        &self,
        planned: &SinkTable,
        saved: &serde_json::Value,
        visit: Visitor<'_, SinkRow>,
    ) -> Result<()> {
        let schema = &planned.schema;
        let mut kept = RowSet::default();
        for state in TableState::read_all(saved)?.iter().filter(|state| state.table == schema.id) {
            state.origins().for_each(|origin| kept.add(&origin.sweep.kept.rows(planned.retention)));
        }

        let Some(catalog) = self.catalog.find().await? else {
            return Ok(());
        };
        let Some(table) = catalog.load(&schema.id).await? else {
            return Ok(());
        };
        read_table(&table.into_published(), schema, &kept, visit).await
    }
}

async fn read_table(table: &Table, schema: &TableSchema, kept: &RowSet, visit: Visitor<'_, SinkRow>) -> Result<()> {
    let live = Listing::default().live_files(table, &listing::current_manifests(table).await?).await?;
    let mut deletes = Deletes::default();
    deletes.load(table, &live).await?;
    let mut fields: Vec<WantedField> =
        schema.columns.iter().map(|column| wanted_field(table, &column.name, &column.ty)).collect::<Result<_>>()?;
    let has_marks = Mode::of(table) == Mode::SoftDelete;
    let mut types: Vec<ColumnType> = schema.columns.iter().map(|column| column.ty.clone()).collect();
    if has_marks {
        types.push(ColumnType::Boolean);
        fields.push(wanted_field(table, soft_delete::DELETED, &ColumnType::Boolean)?);
    }

    for file in live.iter().filter(|file| file.is_data()) {
        let deleted = deletes.positions.get(&file.path);
        // A row that is written anew lands in another place, so its file and its position make its version.
        let first_version = xxhash_rust::xxh3::xxh3_64(file.path.as_bytes());

        let mut batches = read_fields(table.io(), file.sized_path(), fields.clone()).await?;
        let mut position = 0;
        while let Some(arrays) = batches.next().await.transpose()? {
            let arrays = values::from_file(&arrays, &types)?;
            for row in 0..arrays[0].len() {
                let is_marked = has_marks && arrays[schema.columns.len()].as_boolean().value(row);
                let is_deleted = is_marked || deleted.is_some_and(|deleted| deleted.contains(position));
                let value_of = |id| match schema.columns.iter().position(|column| column.id == id) {
                    Some(index) => Scalar::of(&arrays[index], row),
                    None => Scalar::Unknown,
                };
                visit(SinkRow {
                    may_be_kept: kept.membership(value_of) != Membership::Outside,
                    cells: values::cells(schema, &arrays, row),
                    effect: if is_deleted { RowEffect::Trace } else { RowEffect::Add },
                    version: first_version.wrapping_add(position),
                })?;
                position += 1;
            }
        }
    }
    Ok(())
}

fn wanted_field(table: &Table, name: &str, ty: &ColumnType) -> Result<WantedField> {
    match table.metadata().current_schema().field_by_name(name) {
        Some(field) => fills::wanted_field(table, field),
        None => Ok(WantedField::new(NO_FIELD, ty.arrow())),
    }
}
