//! Reads tables outside a run: a few rows for a dry run, or all for `verify`.

use std::sync::Arc;

use pipeline_api::{ChangeBatch, Changes, Event, Output, Result, TableId, Visitor, now_micros};

use crate::catalog;
use crate::client::Session;
use crate::config::PostgresConfig;
use crate::snapshot::{Selected, TableReader};

/// Nothing is written, not even a mark in the log.
pub async fn sample(config: &PostgresConfig, tables: &[TableId], rows: usize, output: &mut dyn Output) -> Result<()> {
    let session = Arc::new(Session::connect(&config.server).await?);
    let found = catalog::discover(&session, config).await?.tables;
    let reads = TableReader::new(config.server.clone(), session, Arc::default());
    for table in
        found.iter().filter(|found| tables.contains(found.id()) && found.facts.can_select).map(|found| &found.table)
    {
        let columns: Vec<usize> = (0..table.attributes.len()).collect();
        let Some(view) = reads.open_view(table, &columns, &[]).await? else { continue };
        let query = format!("SELECT {} FROM {} LIMIT {rows}", table.column_names(&columns), table.sql_name());
        let mut batches = view.select(query, table.schema.clone())?;
        while let Some(selected) = batches.next().await? {
            let rows = match selected {
                Selected::Rows(rows) => rows,
                Selected::UnreadableRecord(row) => {
                    output.reject(row).await?;
                    continue;
                }
            };
            let changes = Changes::Read { time: now_micros(), backfill: false };
            output.emit(Event::Changes(ChangeBatch { schema: table.schema.clone(), rows, changes })).await?;
        }
    }
    Ok(())
}

pub async fn scan(config: &PostgresConfig, tables: &[TableId], visit: Visitor<'_, ChangeBatch>) -> Result<()> {
    let session = Arc::new(Session::connect(&config.server).await?);
    let found = catalog::discover(&session, config).await?.tables;
    let reads = TableReader::new(config.server.clone(), session, Arc::default());
    for table in found.iter().filter(|found| tables.contains(found.id())).map(|found| &found.table) {
        reads.register(table.clone().into());
        pipeline_cdc::scan(&reads, &table.schema, config.capture.range_rows, visit).await?;
    }
    Ok(())
}
