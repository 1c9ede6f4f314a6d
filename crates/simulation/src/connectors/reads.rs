//! The reads from which the snapshot is made.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use pipeline_api::{Change, Result, TableSchema, lock};
use pipeline_cdc::{Database, Key, KeyRange, ReadEnd, RowSink};
use tokio::time::{sleep, sleep_until};

use super::rows::{parse_id, to_batch};
use crate::link::Link;
use crate::schedule::Defect;
use crate::servers::{Definition, Row, Table};

const BATCH_ROWS: usize = 2;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub struct Reads {
    link: Link,
    /// The tables as of the log's position, by their names.
    definitions: Mutex<BTreeMap<String, Definition>>,
}

impl Reads {
    pub fn new(link: Link) -> Self {
        Self { link, definitions: Mutex::default() }
    }

    pub fn register(&self, definition: &Definition) {
        lock(&self.definitions).insert(definition.name.clone(), definition.clone());
    }

    fn definition(&self, table: &TableSchema) -> Definition {
        lock(&self.definitions)[table.id.name()].clone()
    }

    async fn await_visible(&self, transaction: u64) {
        if self.link.world().defect != Some(Defect::StaleReads) {
            let visible_at = self.link.world().database.visible_at(transaction);
            sleep_until(visible_at).await;
        }
    }

    /// What a reader sees of a table now. The table is absent if readers cannot see it yet.
    async fn view(&self, action: &'static str, name: &str) -> Result<(Option<Table>, ReadEnd)> {
        let view = self.link.request(action, |world| {
            let database = &world.database;
            let visible = database.visible_head();
            let end = ReadEnd { position: database.head(), view: visible.to_string() };
            Ok((database.tables_at(visible).get(name).cloned(), end))
        });
        view.await
    }
}

/// The rows of a range, in the order that `definition` gives its keys.
fn rows_in_range(table: &Table, definition: &Definition, range: &KeyRange) -> Vec<Row> {
    let rank = |key: &Key| definition.rank(parse_id(&key[0]));
    let after = range.after.as_ref().map_or(i64::MIN, rank);
    let through = range.through.as_ref().map_or(i64::MAX, rank);
    let mut rows: Vec<Row> = table.rows.values().copied().collect();
    rows.retain(|row| after < definition.rank(row.id) && definition.rank(row.id) <= through);
    rows.sort_by_key(|row| definition.rank(row.id));
    rows
}

#[async_trait]
impl Database for Reads {
    async fn await_writers(&self, _: &TableSchema) -> Result<()> {
        let head = self.link.request("find the writers", |world| Ok(world.database.head())).await?;
        self.await_visible(head).await;
        Ok(())
    }

    async fn boundary(&self, schema: &TableSchema, range: &KeyRange, rows: u64) -> Result<Option<Key>> {
        let definition = self.definition(schema);
        let (table, _) = self.view("find a boundary", &definition.name).await?;
        let in_range = table.map(|table| rows_in_range(&table, &definition, range)).unwrap_or_default();
        let boundary = in_range.get(rows as usize - 1).map(|row| vec![row.id.to_string()]);
        Ok(boundary.filter(|boundary| Some(boundary) != range.through.as_ref()))
    }

    async fn read(
        &self,
        schema: &TableSchema,
        range: &KeyRange,
        logged: &[u64],
        sink: &mut dyn RowSink,
    ) -> Result<Option<ReadEnd>> {
        let definition = self.definition(schema);
        if let Some(&last) = logged.iter().max() {
            self.await_visible(last).await;
        }
        let (table, end) = self.view("read a range", &definition.name).await?;
        let Some(table) = table.filter(|table| table.definition == definition && *definition.schema() == *schema)
        else {
            sleep(RETRY_PAUSE).await;
            return Ok(None);
        };

        for rows in rows_in_range(&table, &definition, range).chunks(BATCH_ROWS) {
            let delay = self.link.world().random_delay(..150);
            sleep(delay).await;
            if !sink.accept(to_batch(&definition, schema, rows)?)? {
                break;
            }
        }
        Ok(Some(end))
    }

    async fn locate(&self, schema: &TableSchema, boundaries: &[&Key], keys: &[Key]) -> Result<Vec<usize>> {
        let definition = self.definition(schema);
        let rank = |key: &Key| definition.rank(parse_id(&key[0]));
        let count_below = |key: &Key| boundaries.iter().filter(|boundary| rank(boundary) < rank(key)).count();
        self.link.request("locate keys", |_| Ok(keys.iter().map(count_below).collect())).await
    }

    fn unseen(&self, read: &ReadEnd, changes: &[Change]) -> Result<Vec<bool>> {
        let last_seen = parse_id(&read.view) as u64;
        Ok(changes.iter().map(|change| change.transaction > last_seen).collect())
    }
}
