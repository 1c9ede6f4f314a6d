//! Reads tables outside a run: a few rows for a dry run, or all for `verify`.

use arrow_array::RecordBatch;
use pipeline_api::{ChangeBatch, Changes, Event, Output, Result, TableId, Visitor, now_micros};
use pipeline_cdc::RowSink;

use crate::catalog::discover as catalog;
use crate::client::session::Session;
use crate::config::MysqlConfig;
use crate::snapshot::reader::TableReader;

const MOST_BATCHES: usize = 16;

struct Sample(Vec<RecordBatch>);

impl RowSink for Sample {
    fn accept(&mut self, rows: RecordBatch) -> Result<bool> {
        self.0.extend((self.0.len() < MOST_BATCHES).then_some(rows));
        Ok(true)
    }
}

pub async fn sample(config: &MysqlConfig, tables: &[TableId], rows: usize, output: &mut dyn Output) -> Result<()> {
    let mut session = Session::connect(&config.login).await?;
    let found = catalog::discover(&mut session, config).await?.1;
    let reads = TableReader::alone(config.clone(), session.server.clone());
    for found in found.iter().filter(|found| tables.contains(found.id()) && found.unreadable.is_empty()) {
        let mut sample = Sample(Vec::new());
        reads.select(&mut session, &found.table, &format!("true LIMIT {rows}"), &mut sample).await?;
        for rows in sample.0 {
            let changes = Changes::Read { time: now_micros(), backfill: false };
            output.emit(Event::Changes(ChangeBatch { schema: found.table.schema.clone(), rows, changes })).await?;
        }
    }
    session.close().await;
    Ok(())
}

pub async fn scan(config: &MysqlConfig, tables: &[TableId], visit: Visitor<'_, ChangeBatch>) -> Result<()> {
    let mut session = Session::connect(&config.login).await?;
    let found = catalog::discover(&mut session, config).await?.1;
    let reads = TableReader::alone(config.clone(), session.server.clone());
    reads.pool.release(session);
    for table in found.iter().filter(|found| tables.contains(found.id())).map(|found| &found.table) {
        reads.register(table.clone().into());
        pipeline_cdc::scan(&reads, &table.schema, config.capture.range_rows, visit).await?;
    }
    reads.pool.close_idle_sessions().await;
    Ok(())
}
