//! Implements [`Database`], which is all that the shared snapshot algorithm needs of MySQL.

use std::sync::Arc;
use std::time::Duration;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use pipeline_api::{Change, Code, Error, Result, TableSchema, text};
use pipeline_cdc::{Database, Key, KeyRange, ReadEnd, RowSink};

use super::range;
use super::reader::TableReader;
use super::select::SelectOutcome;
use crate::catalog::Table;
use crate::client::Statement;

/// A read that has come to nothing pauses this long before its range is read again.
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// One query locates at most this many keys.
const KEYS_PER_QUERY: usize = 200;

#[async_trait]
impl Database for TableReader {
    /// There is nothing to wait for. The binlog has every table from the start, and each read waits for the commits
    /// before it.
    async fn await_writers(&self, _: &TableSchema) -> Result<()> {
        Ok(())
    }

    async fn boundary(&self, schema: &TableSchema, range: &KeyRange, rows: u64) -> Result<Option<Key>> {
        let Some(table) = self.readable_table(schema) else { return Ok(None) };
        let keys = only_key_columns(&table);
        let query = range::select_boundary(&keys, range, rows);

        let mut session = self.pool.session().await?;
        let mut last = LastKey { schema: &keys.schema, key: None };
        if self.select(&mut session, &keys, query, &mut last).await? == SelectOutcome::Complete {
            self.pool.release(session);
        }
        Ok(last.key)
    }

    /// An ALTER that the read saw is in the log before the read's end, and makes the snapshot read the range again.
    async fn read(
        &self,
        schema: &TableSchema,
        range: &KeyRange,
        _: &[u64],
        rows: &mut dyn RowSink,
    ) -> Result<Option<ReadEnd>> {
        let end = match self.readable_table(schema) {
            Some(table) => self.read_range(&table, range, rows).await?,
            None => None,
        };
        if end.is_none() {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        Ok(end)
    }

    async fn locate(&self, schema: &TableSchema, boundaries: &[&Key], keys: &[Key]) -> Result<Vec<usize>> {
        let Some(table) = self.table_by_id(&schema.id) else {
            return Err(Error::new(Code::NotFound, format!("table {} is not captured", schema.id)));
        };

        let mut session = self.pool.session().await?;
        let mut counts = Vec::new();
        for keys in keys.chunks(KEYS_PER_QUERY) {
            let answer = session.texts(range::count_boundaries_below(&table, boundaries, keys)).await?.concat();
            counts.extend(answer.iter().filter_map(|count| count.parse::<usize>().ok()));
        }
        self.pool.release(session);
        Ok(counts)
    }

    fn unseen(&self, read: &ReadEnd, changes: &[Change]) -> Result<Vec<bool>> {
        let Ok(view) = read.view.parse::<u64>() else {
            return Err(Error::new(Code::StateDamaged, format!("`{}` is not a position of the binlog", read.view)));
        };
        Ok(changes.iter().map(|change| change.position > view).collect())
    }
}

impl TableReader {
    /// Returns `None` if the read was abandoned.
    async fn read_range(&self, table: &Table, range: &KeyRange, rows: &mut dyn RowSink) -> Result<Option<ReadEnd>> {
        let mut session = self.pool.session().await?;
        let view = self.begin(&mut session, &table.schema).await?;
        match self.select(&mut session, table, range::select_rows(table, range), rows).await? {
            SelectOutcome::Complete => session.execute(Statement::frequent("COMMIT")).await?,
            SelectOutcome::Stopped => session = self.pool.session().await?,
            SelectOutcome::Abandoned => return Ok(None),
        }

        // The statement took its lock after the view had opened, so an ALTER may lie between the two.
        let end = session.head().await?.ordinal();
        self.pool.release(session);
        Ok(Some(ReadEnd { position: end, view: view.to_string() }))
    }
}

/// The table with only the columns of its key, in the order of the key.
fn only_key_columns(table: &Table) -> Table {
    let schema = TableSchema {
        id: table.schema.id.clone(),
        columns: table.schema.key_columns().cloned().collect(),
        key: (0..table.schema.key.len()).collect(),
    };
    Table { schema: Arc::new(schema), attributes: table.key_attributes().cloned().collect(), ..table.clone() }
}

/// A sink that keeps the key of the last row.
struct LastKey<'a> {
    schema: &'a TableSchema,
    key: Option<Key>,
}

impl RowSink for LastKey<'_> {
    fn accept(&mut self, rows: RecordBatch) -> Result<bool> {
        self.key = Some(text::key(self.schema, &rows, rows.num_rows() - 1));
        Ok(true)
    }
}
