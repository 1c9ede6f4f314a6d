//! Reads tables outside a run: a few rows for a dry run, or all for `verify`.

use std::sync::Arc;

use arrow_array::RecordBatch;
use pipeline_api::{ChangeBatch, Changes, Event, Output, Result, TableId, Visitor, now_micros};
use pipeline_cdc::RowSink;

use super::range;
use super::reader::TableReader;
use crate::catalog::{self, Table};
use crate::client::Session;
use crate::config::MysqlConfig;

/// A sample of wide rows is cut off at this many batches, to bound its memory.
const MAX_BATCHES: usize = 16;

#[derive(Default)]
struct Sample {
    batches: Vec<RecordBatch>,
}

impl RowSink for Sample {
    /// This never stops the read, so that its session can serve the next table.
    fn accept(&mut self, rows: RecordBatch) -> Result<bool> {
        if self.batches.len() < MAX_BATCHES {
            self.batches.push(rows);
        }
        Ok(true)
    }
}

/// Emits up to `limit` rows of each table. `captured` has the tables as a run knows them.
pub async fn sample(
    config: &MysqlConfig,
    tables: &[TableId],
    captured: &[Table],
    limit: usize,
    output: &mut dyn Output,
) -> Result<()> {
    let mut session = Session::connect(&config.login).await?;
    let mut discovery = catalog::discover(&mut session, config).await?;
    discovery.adopt(captured, config);
    let reader = TableReader::without_log(config.clone(), session.server.clone());

    for found in &discovery.tables {
        if !tables.contains(found.id()) || !found.unsupported_columns.is_empty() {
            continue;
        }
        let table = &found.table;
        let mut sample = Sample::default();
        reader.select(&mut session, table, range::select_sample(table, limit), &mut sample).await?;
        for rows in sample.batches {
            let changes = Changes::Read { time: now_micros(), backfill: false };
            output.emit(Event::Changes(ChangeBatch { schema: table.schema.clone(), rows, changes })).await?;
        }
    }
    session.close().await;
    Ok(())
}

/// Visits every row of each table, range by range. `captured` has the tables as a run knows them.
pub async fn scan(
    config: &MysqlConfig,
    tables: &[TableId],
    captured: &[Table],
    visit: Visitor<'_, ChangeBatch>,
) -> Result<()> {
    let mut session = Session::connect(&config.login).await?;
    let mut discovery = catalog::discover(&mut session, config).await?;
    let reader = TableReader::without_log(config.clone(), session.server.clone());
    reader.pool.release(session);

    discovery.adopt(captured, config);
    for found in discovery.tables.iter().filter(|found| tables.contains(found.id())) {
        reader.register(Arc::new(found.table.clone()));
        pipeline_cdc::scan(&reader, &found.table.schema, config.capture.range_rows, visit).await?;
    }
    reader.pool.close_idle_sessions().await;
    Ok(())
}
