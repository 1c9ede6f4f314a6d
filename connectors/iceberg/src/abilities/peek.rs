//! Reads a table's most recently written rows, for `peek`. It goes by the table's own schema, and needs no source.

use std::cmp::Reverse;

use arrow_array::{Array, ArrayRef};
use async_trait::async_trait;
use futures::StreamExt;
use pipeline_api::{Code, ColumnType, Error, PeekedRows, Result, SinkPeek, TableId, text};
use pipeline_tables::values;

use crate::config::IcebergConfig;
use crate::format::{WantedField, read_fields};
use crate::snapshot::deletes::Deletes;
use crate::snapshot::listing::{self, Listing};
use crate::table::fills;
use crate::table::{Table, types};

#[async_trait]
impl SinkPeek for IcebergConfig {
    async fn peek(&self, id: &TableId, limit: usize) -> Result<Option<PeekedRows>> {
        let Some(catalog) = self.catalog.find().await? else { return Ok(None) };
        let Some(table) = catalog.load(id).await?.map(Table::into_published) else { return Ok(None) };

        let mut columns = Vec::new();
        let mut types = Vec::new();
        let mut fields = Vec::new();
        for field in table.metadata().current_schema().as_struct().fields() {
            let Some(ty) = types::column_type(&field.field_type) else {
                let message =
                    format!("column {} of Iceberg table {id} has a type that this sink never writes", field.name);
                return Err(Error::new(Code::UnsupportedTable, message).with_fix("read it with a query engine"));
            };
            columns.push(field.name.clone());
            fields.push(fills::wanted_field(&table, field)?);
            types.push(ty);
        }

        let rows = newest_rows(&table, &fields, &types, limit).await?;
        Ok(Some(PeekedRows { place: format!("Iceberg table {id}"), columns, rows }))
    }
}

async fn newest_rows(
    table: &Table,
    fields: &[WantedField],
    types: &[ColumnType],
    limit: usize,
) -> Result<Vec<Vec<Option<String>>>> {
    let mut live = Listing::default().live_files(table, &listing::current_manifests(table).await?).await?;
    let mut deletes = Deletes::default();
    deletes.load(table, &live).await?;
    live.retain(|file| file.is_data());
    live.sort_by_key(|file| Reverse(file.sequence));

    let mut rows = Vec::new();
    for file in &live {
        let deleted = deletes.positions.get(&file.path);
        let mut batches = read_fields(table.io(), file.sized_path(), fields.to_vec()).await?;
        let mut position = 0;
        while let Some(arrays) = batches.next().await.transpose()? {
            let arrays = values::from_file(&arrays, types)?;
            for row in 0..arrays[0].len() {
                if !deleted.is_some_and(|deleted| deleted.contains(position)) {
                    rows.push(types.iter().zip(&arrays).map(|(ty, array)| value(ty, array, row)).collect());
                }
                if rows.len() == limit {
                    return Ok(rows);
                }
                position += 1;
            }
        }
    }
    Ok(rows)
}

fn value(ty: &ColumnType, array: &ArrayRef, row: usize) -> Option<String> {
    array.is_valid(row).then(|| if ty.is_nested() { text::json(ty, array, row) } else { text::value(ty, array, row) })
}
