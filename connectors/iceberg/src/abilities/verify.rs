//! Reads a table back, for `verify`. Values are compared as text.

use arrow_array::{Array, ArrayRef};
use arrow_schema::DataType;
use futures::StreamExt;
use pipeline_api::{ChangeBatch, ColumnType, Result, RowEffect, SinkRow, TableSchema, Visitor, special, text};

use crate::catalog::Table;
use crate::deletes::Deletes;
use crate::listing::{self, Listing};
use crate::schema;

/// An array is Arrow's plain list here.
fn cell(ty: &ColumnType, array: &ArrayRef, row: usize) -> String {
    match ty {
        _ if array.is_null(row) => "null".to_owned(),
        ColumnType::Array(element) => {
            let items = arrow_array::cast::as_list_array(array).value(row);
            format!("{:?}", (0..items.len()).map(|item| cell(element, &items, item)).collect::<Vec<_>>())
        }
        ty => Some(text::value(ty, array, row)).filter(|text| text != "null").unwrap_or_else(|| "'null'".to_owned()),
    }
}

pub fn spell(batch: &ChangeBatch, visit: Visitor<'_, SinkRow>) -> Result<()> {
    let rows = schema::with_valid_dates(batch, &mut true)?;
    let plain = |array: &ArrayRef| match array.data_type() {
        DataType::Struct(_) => std::sync::Arc::new(special::array_parts(array).0.clone()) as ArrayRef,
        _ => array.clone(),
    };
    let arrays: Vec<ArrayRef> = rows.columns().iter().map(plain).collect();
    batch.iter().try_for_each(|change| {
        let cells = batch
            .schema
            .columns
            .iter()
            .zip(&arrays)
            .map(|(column, array)| Some(cell(&column.ty, array, change.key_row())));
        visit(SinkRow { cells: cells.collect(), effect: RowEffect::Add, version: 0 })
    })
}

pub async fn read_back(table: &Table, schema: &TableSchema, visit: Visitor<'_, SinkRow>) -> Result<()> {
    let mut listing = Listing::default();
    let mut deletes = Deletes::default();
    let live = listing.live_files(table, &listing::manifests(table).await?, None).await?;
    deletes.load(table, &live).await?;
    // A column that the table lacks reads as NULL.
    let field = |column: &pipeline_api::Column| {
        let ty = if let ColumnType::Array(element) = &column.ty {
            DataType::new_list(element.arrow(), true)
        } else {
            column.ty.arrow()
        };
        (table.metadata().current_schema().field_by_name(&column.name).map_or(-1, |field| field.id), ty)
    };
    let fields: Vec<_> = schema.columns.iter().map(field).collect();
    for file in live.iter().filter(|file| file.is_data()) {
        let deleted = deletes.positions.get(&file.path);
        let first_version = xxhash_rust::xxh3::xxh3_64(file.path.as_bytes());
        let mut batches = crate::parquet_reader::read_fields(table.inner.file_io(), &file.path, fields.clone()).await?;
        let mut positions = 0..;
        while let Some(arrays) = batches.next().await.transpose()? {
            for (row, position) in (0..arrays[0].len()).zip(&mut positions) {
                let effect = if deleted.is_some_and(|deleted| deleted.contains(position)) {
                    RowEffect::Trace
                } else {
                    RowEffect::Add
                };
                let cells =
                    schema.columns.iter().zip(&arrays).map(|(column, array)| Some(cell(&column.ty, array, row)));
                visit(SinkRow { cells: cells.collect(), effect, version: first_version.wrapping_add(position) })?;
            }
        }
    }
    Ok(())
}
