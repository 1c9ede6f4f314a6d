//! Implements [`Database`], which is all that the shared snapshot algorithm needs of PostgreSQL.

use std::sync::Arc;

use async_trait::async_trait;
use pipeline_api::{Change, Code, Error, Result, TableSchema, text};
use pipeline_cdc::{Database, Key, KeyRange, ReadEnd, RowSink};
use tokio_postgres::types::ToSql;

use super::backoff::{Backoff, MAX_PAUSE};
use super::reader::TableReader;
use super::transaction::ReadItem;
use super::visibility::Visibility;
use super::{range, standby};
use crate::client::Statement;
use crate::lsn::Lsn;

/// Finds the transactions that are writing to the relations in `$1`. Unless `$2` is NULL, only those that it lists count.
///
/// TRUNCATE and ALTER take stronger locks than this looks for. The read itself waits for those.
const FIND_WRITERS: &str = "
    SELECT virtualtransaction, COALESCE('process ' || pid, 'a prepared transaction') FROM pg_locks
    WHERE locktype = 'relation' AND relation = ANY ($1) AND mode = 'RowExclusiveLock' AND granted
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND ($2::text[] IS NULL OR virtualtransaction = ANY ($2))";

#[async_trait]
impl Database for TableReader {
    async fn await_writers(&self, schema: &TableSchema) -> Result<()> {
        let Some(table) = self.table_by_id(&schema.id) else { return Ok(()) };
        if self.session.is_standby {
            standby::await_replay(&self.session, &schema.id, table.since).await?;
            // Any open transaction may have written to the table.
            return standby::await_open_transactions(&self.session, &format!("the copy of {}", schema.id)).await;
        }
        let oids = table.lockable_oids();

        // The first poll finds the writers. Later polls ask only for those, so that new writers cannot prolong the wait.
        let mut awaited: Option<Vec<String>> = None;
        let mut backoff = Backoff::start();
        loop {
            let writers = self.session.query(Statement::frequent(FIND_WRITERS), &[&oids, &awaited]).await?;
            let Some(first) = writers.first() else { return Ok(()) };
            awaited = Some(writers.iter().filter_map(|writer| writer.try_get(0).ok()).collect());

            let name: &str = first.try_get(1).unwrap_or_default();
            backoff.pause(&format!("the copy of {} waits for {name}, which is writing to it", schema.id)).await;
        }
    }

    async fn boundary(&self, schema: &TableSchema, range: &KeyRange, rows: u64) -> Result<Option<Key>> {
        let Some(table) = self.table_with_schema(schema) else { return Ok(None) };
        let Some(transaction) = self.begin(&table, &schema.key, &[]).await? else { return Ok(None) };

        let key_schema = Arc::new(TableSchema {
            id: schema.id.clone(),
            columns: schema.key_columns().cloned().collect(),
            key: (0..schema.key.len()).collect(),
        });
        let mut stream = transaction.select(range::select_boundary(&table, range, rows), key_schema.clone())?;
        let mut boundary = None;
        while let Some(item) = stream.next().await? {
            if let ReadItem::Rows(rows) = item {
                boundary = Some(text::key(&key_schema, &rows, 0));
            }
        }
        Ok(boundary)
    }

    async fn read(
        &self,
        schema: &TableSchema,
        range: &KeyRange,
        logged: &[u64],
        rows: &mut dyn RowSink,
    ) -> Result<Option<ReadEnd>> {
        let Some(table) = self.table_with_schema(schema) else { return Ok(None) };
        let needs_place = self.session.is_standby && schema.key.is_empty();
        let replayed = if needs_place { Some(standby::replayed(&self.session).await?) } else { None };
        let Some(transaction) = self.begin_range(&table, logged).await? else {
            tokio::time::sleep(MAX_PAUSE).await;
            return Ok(None);
        };

        let mut view = transaction.mvcc_snapshot.clone();
        if let Some(replayed) = replayed {
            let Some(exact) = standby::exact_view(&self.session, view, replayed).await? else {
                tracing::debug!("the standby has replayed while a view of {} was opened, so another is", schema.id);
                drop(transaction);
                tokio::time::sleep(standby::RETRY_PAUSE).await;
                return Ok(None);
            };
            view = exact;
        }
        let mut stream = transaction.select(range::select_rows(&table, range), table.schema.clone())?;
        // The mark only has to follow the MVCC snapshot. Written now, it passes through the log while the rows are read.
        let mark = self.mark_log().await?;

        while let Some(item) = stream.next().await? {
            match item {
                ReadItem::Unreadable(row) => rows.reject(row)?,
                ReadItem::Rows(batch) => {
                    let wants_more = rows.accept(batch)?;
                    if !wants_more {
                        break;
                    }
                }
            }
        }
        if stream.is_cut_short() {
            return Ok(None);
        }
        Ok(Some(ReadEnd { position: mark.0, view }))
    }

    async fn locate(&self, schema: &TableSchema, boundaries: &[&Key], keys: &[Key]) -> Result<Vec<usize>> {
        let Some(table) = self.table_with_schema(schema) else {
            return Err(Error::new(Code::Internal, format!("table {} is not captured", schema.id)));
        };

        let values_of_part = |part: usize| keys.iter().map(|key| key[part].as_str()).collect();
        let arrays: Vec<Vec<&str>> = (0..schema.key.len()).map(values_of_part).collect();
        let parameters: Vec<&(dyn ToSql + Sync)> = arrays.iter().map(|array| array as _).collect();

        let query = range::count_boundaries_below(&table, boundaries);
        let counts: Option<Vec<i32>> = self.session.value(query, &parameters).await?;
        Ok(counts.into_iter().flatten().map(|count| count as usize).collect())
    }

    fn unseen(&self, read: &ReadEnd, changes: &[Change]) -> Result<Vec<bool>> {
        if let Ok(replayed) = read.view.parse::<Lsn>() {
            return Ok(changes.iter().map(|change| change.position >= replayed.0).collect());
        }
        let visibility = Visibility::parse(&read.view)?;
        let is_unseen = |change: &Change| change.position > read.position || !visibility.sees(change.transaction);
        Ok(changes.iter().map(is_unseen).collect())
    }
}
