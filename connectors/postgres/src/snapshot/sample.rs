//! Reads tables outside a run: a few rows for a dry run, or all of them for `verify`.

use std::sync::Arc;

use pipeline_api::{ChangeBatch, Changes, Event, Output, Result, TableId, Visitor, now_micros};

use super::reader::TableReader;
use super::transaction::ReadItem;
use crate::catalog::{self, Table};
use crate::client::Session;
use crate::config::PostgresConfig;

/// Emits up to `rows` rows of each table that we may read. It writes nothing, not even a mark in the log.
pub async fn sample(config: &PostgresConfig, tables: &[TableId], rows: usize, output: &mut dyn Output) -> Result<()> {
    let session = Arc::new(Session::connect(&config.server).await?);
    let discovery = catalog::discover(&session, config).await?;
    let reader = TableReader::new(config.server.clone(), session, None);
    for found in &discovery.tables {
        if tables.contains(found.id()) && found.can_select() {
            sample_table(&reader, &found.table, rows, output).await?;
        }
    }
    Ok(())
}

async fn sample_table(reader: &TableReader, table: &Table, limit: usize, output: &mut dyn Output) -> Result<()> {
    let columns = table.all_columns();
    let Some(transaction) = reader.begin(table, &columns, &[]).await? else { return Ok(()) };

    let query = format!("SELECT {} FROM {} LIMIT {limit}", table.column_names(&columns), table.sql_name());
    let mut stream = transaction.select(query.into(), table.schema.clone())?;
    while let Some(item) = stream.next().await? {
        match item {
            ReadItem::Unreadable(row) => output.reject(row).await?,
            ReadItem::Rows(rows) => {
                let changes = Changes::Read { time: now_micros(), backfill: false };
                output.emit(Event::Changes(ChangeBatch { schema: table.schema.clone(), rows, changes })).await?;
            }
        }
    }
    Ok(())
}

/// Gives every current row of these tables, a range of keys at a time.
pub async fn scan(config: &PostgresConfig, tables: &[TableId], visit: Visitor<'_, ChangeBatch>) -> Result<()> {
    let session = Arc::new(Session::connect(&config.server).await?);
    let discovery = catalog::discover(&session, config).await?;
    let reader = TableReader::new(config.server.clone(), session, None);
    for found in discovery.tables.iter().filter(|found| tables.contains(found.id())) {
        reader.register(Arc::new(found.table.clone()));
        pipeline_cdc::scan(&reader, &found.table.schema, config.capture.range_rows, visit).await?;
    }
    Ok(())
}
