//! Reads from the tables themselves, for the snapshot and for TOASTed values. Each takes only the lock of any SELECT.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arrow_array::RecordBatch;
use async_trait::async_trait;
use pipeline_api::{Change, Error, Result, RowsBuilder, TableId, TableSchema, UnreadableRecord, lock};
use pipeline_cdc::{Database, Key, KeyRange, ReadEnd, RowSink};
use tokio::sync::{Notify, mpsc};

use crate::catalog::Table;
use crate::client::Session;
use crate::client::locks::{self, Holders, ReadGuard};
use crate::client::sql::{self, Visibility};
use crate::client::{self, Connection, Hangup};
use crate::config::Server;
use crate::lsn::Lsn;
use crate::types::decode;
use crate::types::encoding;

const BATCH_BYTES: usize = 1 << 20;
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// A wait that lasts this long is mentioned in the log.
const NOTABLE_WAIT: Duration = Duration::from_secs(2);

pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| Error::fatal(cause.to_string()))?
}

type Pool = Arc<Mutex<Vec<Connection>>>;

pub struct TableReader {
    server: Server,
    session: Arc<Session>,
    idle: Pool,
    tables: Mutex<HashMap<TableId, Arc<Table>>>,
    /// Told when a table turns out to have been altered.
    altered: Arc<Notify>,
}

/// A transaction that holds one table's lock and has its snapshot. Dropping it closes the connection.
pub struct View {
    connection: Connection,
    idle: Pool,
    snapshot: String,
    guard: ReadGuard,
    budget: Option<pipeline_api::MemoryBudget>,
}

/// How an attempt to open a view has ended.
enum Opening {
    Open {
        snapshot: String,
        process: i32,
    },
    Altered,
    Locked,
    /// A logged transaction cannot be seen yet.
    Early(u64),
}

pub enum Selected {
    Rows(RecordBatch),
    UnreadableRecord(UnreadableRecord),
}

enum Progress {
    Selected(Selected),
    End(Box<Connection>),
}

/// Dropping it before its end closes the connection.
pub struct Batches {
    batches: mpsc::Receiver<Result<Progress>>,
    guard: Option<ReadGuard>,
    /// It has ended before its last row, since another session needed its lock.
    pub has_given_way: bool,
    hangup: Option<Hangup>,
    idle: Pool,
}

impl TableReader {
    pub fn new(server: Server, session: Arc<Session>, altered: Arc<Notify>) -> Self {
        Self { server, session, idle: Pool::default(), tables: Mutex::default(), altered }
    }

    pub fn register(&self, table: Arc<Table>) {
        lock(&self.tables).insert(table.schema.id.clone(), table);
    }

    pub async fn mark_log(&self) -> Result<Lsn> {
        self.session.mark_log().await
    }

    pub fn close_idle_connections(&self) {
        lock(&self.idle).clear();
    }

    /// `None` if the table no longer has this schema.
    fn table(&self, schema: &TableSchema) -> Option<Arc<Table>> {
        lock(&self.tables).get(&schema.id).filter(|table| *table.schema == *schema).cloned()
    }

    /// Waits for a view that sees the `logged` transactions. `None` if one of `columns` has been altered since `table`.
    pub async fn open_view(&self, table: &Table, columns: &[usize], logged: &[u64]) -> Result<Option<View>> {
        let is_unaltered = columns.iter().map(|&index| {
            let name = sql::literal(&table.schema.columns[index].name);
            let attribute = &table.attributes[index];
            format!(
                "({}, {name}, {}, {})",
                attribute.number.unwrap_or(-1),
                attribute.type_oid,
                sql::literal(&attribute.cast)
            )
        });
        // The lock comes before the snapshot: to an older snapshot, a table that ALTER has rewritten looks empty.
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; LOCK TABLE {} IN ACCESS SHARE MODE; \
             SELECT pg_current_snapshot()::text, pg_backend_pid(), count(*) = {} FROM pg_attribute \
             WHERE attrelid = {} AND attrelid = to_regclass({}) \
             AND (attnum, attname::text, atttypid::int8, {}) IN (VALUES {})",
            table.sql_name(),
            columns.len(),
            table.oid,
            sql::literal(&sql::table_name(&table.schema.id)),
            sql::CAST,
            sql::list(is_unaltered),
        );
        let server = self.server.clone();
        let pooled = lock(&self.idle).pop();
        let mut connection = blocking(move || pooled.map_or_else(|| Connection::open(&server, false), Ok)).await?;
        let hangup = connection.hangup()?;
        let id = &table.schema.id;
        let mut waiting = Waiting::new();
        loop {
            let begin = begin.clone();
            let logged = logged.to_vec();
            let opening;
            (opening, connection) =
                blocking(move || begin_view(&mut connection, &begin, &logged).map(|opening| (opening, connection)))
                    .await?;
            let pause = match opening {
                Opening::Open { snapshot, process } => {
                    hangup.disarm();
                    let guard = ReadGuard::start(self.session.clone(), process, id.clone());
                    let budget = self.server.budget;
                    return Ok(Some(View { connection, idle: self.idle.clone(), snapshot, guard, budget }));
                }
                Opening::Altered => {
                    hangup.disarm();
                    self.altered.notify_one();
                    return Ok(None);
                }
                Opening::Locked => {
                    let oids: Vec<u32> = table.leaves.keys().copied().chain([table.oid]).collect();
                    let holders = Holders::of(&self.session, &oids, locks::AGAINST_READS).await?.describe();
                    waiting.pause(|| format!("a read of {id} waits for {holders}, which has locked it"))
                }
                Opening::Early(unseen) => {
                    waiting.pause(|| format!("a read of {id} waits for transaction {unseen} to become visible"))
                }
            };
            tokio::time::sleep(pause).await;
        }
    }
}

/// Unless the view is open or the table altered, the transaction has ended.
fn begin_view(connection: &mut Connection, begin: &str, logged: &[u64]) -> Result<Opening> {
    let row = match connection.row(begin) {
        Ok(row) => row,
        Err(failed) if failed.code == locks::TIMED_OUT => return connection.roll_back().map(|()| Opening::Locked),
        // The table or its schema has been dropped or renamed.
        Err(failed) if matches!(failed.code.as_str(), "42P01" | "3F000") => return Ok(Opening::Altered),
        Err(failed) => return Err(failed.error),
    };
    let [snapshot, process, is_unaltered] = &row[..] else { return Ok(Opening::Altered) };
    if is_unaltered != "t" {
        return Ok(Opening::Altered);
    }
    let visibility = Visibility::parse(snapshot)?;
    if let Some(unseen) = logged.iter().find(|&&transaction| !visibility.sees(transaction)) {
        connection.row("ROLLBACK")?;
        return Ok(Opening::Early(*unseen));
    }
    Ok(Opening::Open { snapshot: snapshot.clone(), process: process.parse().unwrap_or(0) })
}

impl View {
    /// Runs the query, ends the transaction and hands the connection back.
    pub fn select(self, query: String, layout: Arc<TableSchema>) -> Result<Batches> {
        let Self { mut connection, idle, guard, budget, .. } = self;
        let is_sql_ascii = connection.is_sql_ascii;
        let (hangup, (sender, batches)) = (connection.hangup()?, mpsc::channel(1));
        tokio::task::spawn_blocking(move || {
            let mut rows = RowsBuilder::new(&layout);
            let mut bytes = 0;
            let send = |selected| {
                sender
                    .blocking_send(Ok(Progress::Selected(selected)))
                    .map_err(|_| Error::transient("the read was given up"))
            };
            let read = connection.query(&format!("{query}; COMMIT"), |body| {
                let mut values = Vec::with_capacity(layout.columns.len());
                for field in client::fields(body) {
                    values.push(field?);
                }
                if is_sql_ascii && let Some(column) = encoding::first_invalid(&values) {
                    return send(Selected::UnreadableRecord(encoding::unreadable(
                        &layout,
                        &values,
                        column,
                        Change::default(),
                    )));
                }
                decode::push_row(&mut rows, &layout, &values)?;
                bytes += body.len();
                if bytes >= BATCH_BYTES {
                    bytes = 0;
                    send(Selected::Rows(rows.finish()?))?;
                }
                Ok(())
            });
            let ended = match (read, connection.excessive_length().zip(budget)) {
                (Err(_), Some((length, budget))) => Err(budget.refuse_row(&layout.id, length)),
                (Err(failed), None) => Err(failed.error),
                (Ok(()), _) if bytes > 0 => rows.finish().and_then(|rows| send(Selected::Rows(rows))),
                (Ok(()), _) => Ok(()),
            };
            let _ = sender.blocking_send(ended.map(|()| Progress::End(Box::new(connection))));
        });
        Ok(Batches { batches, guard: Some(guard), has_given_way: false, hangup: Some(hangup), idle })
    }
}

impl Batches {
    pub async fn next(&mut self) -> Result<Option<Selected>> {
        let end = match self.batches.recv().await {
            Some(Ok(Progress::Selected(selected))) => return Ok(Some(selected)),
            Some(Ok(Progress::End(connection))) => Ok(connection),
            Some(Err(error)) => Err(error),
            None if self.guard.is_none() => return Ok(None),
            None => Err(Error::fatal("a read ended before its last row")),
        };
        match (end, self.guard.take().is_some_and(ReadGuard::finish)) {
            (Ok(connection), false) => {
                self.hangup.take().into_iter().for_each(Hangup::disarm);
                lock(&self.idle).push(*connection);
                Ok(None)
            }
            (Err(error), false) => Err(error),
            (end, true) => {
                self.has_given_way = end.is_err();
                Ok(None)
            }
        }
    }
}

/// Pauses that grow, for a condition that is polled.
struct Waiting {
    since: Instant,
    is_mentioned: bool,
}

impl Waiting {
    fn new() -> Self {
        Self { since: Instant::now(), is_mentioned: false }
    }

    fn pause(&mut self, describe: impl FnOnce() -> String) -> Duration {
        if self.since.elapsed() > NOTABLE_WAIT && !std::mem::replace(&mut self.is_mentioned, true) {
            tracing::warn!("{}", describe());
        }
        self.since.elapsed().clamp(Duration::from_millis(1), LONGEST_PAUSE)
    }
}

/// The range as a condition. With `is_open`, its last key is left out.
fn within(table: &Table, range: &KeyRange, is_open: bool) -> String {
    let key = &table.schema.key;
    let compare = |parts: std::ops::Range<usize>, operator: &str, bound: &Key| {
        let columns = &key[parts.clone()];
        format!(
            "({}) {operator} ({})",
            table.column_names(columns),
            table.literals(columns, bound.get(parts).unwrap_or_default())
        )
    };
    // An index scan stops on the first column of a row comparison alone, so equal leading columns are said apart.
    let mut conditions = vec!["true".to_owned()];
    let mut shared = 0;
    if let (Some(after), Some(through)) = (&range.after, &range.through) {
        shared = after.iter().zip(through).take(key.len() - 1).take_while(|(a, b)| a == b).count();
        conditions.extend((shared > 0).then(|| compare(0..shared, "=", after)));
    }
    conditions.extend(range.after.iter().map(|after| compare(shared..key.len(), ">", after)));
    conditions.extend(
        range.through.iter().map(|through| compare(shared..key.len(), if is_open { "<" } else { "<=" }, through)),
    );
    conditions.join(" AND ")
}

/// Sorting is switched off so that the key's index is used even where the table has no statistics yet.
fn select_in_key_order(table: &Table, columns: &[usize], condition: &str) -> String {
    let select = format!("SELECT {} FROM {} WHERE {condition}", table.column_names(columns), table.sql_name());
    match &table.schema.key[..] {
        [] => select,
        key => format!("SET LOCAL enable_sort = off; {select} ORDER BY {}", table.column_names(key)),
    }
}

#[async_trait]
impl Database for TableReader {
    async fn await_writers(&self, schema: &TableSchema) -> Result<()> {
        let Some(table) = lock(&self.tables).get(&schema.id).cloned() else { return Ok(()) };
        // A writer may lock only the partition. TRUNCATE and ALTER take stronger locks, for which the read itself waits.
        let oids: Vec<u32> = table.leaves.keys().copied().chain([table.oid]).collect();
        let query = "SELECT virtualtransaction, COALESCE('process ' || pid, 'a prepared transaction') FROM pg_locks
                     WHERE locktype = 'relation' AND relation = ANY ($1) AND mode = 'RowExclusiveLock' AND granted
                     AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
                     AND ($2::text[] IS NULL OR virtualtransaction = ANY ($2))";
        let mut writers = None::<Vec<String>>;
        let mut waiting = Waiting::new();
        loop {
            let rows = self.session.query(query, &[&oids, &writers]).await?;
            let Some(first) = rows.first() else { return Ok(()) };
            writers = Some(rows.iter().filter_map(|row| row.try_get(0).ok()).collect());
            let writer: &str = first.try_get(1).unwrap_or_default();
            tokio::time::sleep(
                waiting.pause(|| format!("the copy of {} waits for {writer}, which is writing to it", schema.id)),
            )
            .await;
        }
    }

    async fn boundary(&self, schema: &TableSchema, range: &KeyRange, rows: u64) -> Result<Option<Key>> {
        let Some(table) = self.table(schema) else { return Ok(None) };
        let Some(view) = self.open_view(&table, &schema.key, &[]).await? else { return Ok(None) };
        let query = format!(
            "{} OFFSET {} LIMIT 1",
            select_in_key_order(&table, &schema.key, &within(&table, range, true)),
            rows - 1
        );
        let columns = schema.key_columns().cloned().collect();
        let layout = Arc::new(TableSchema { id: schema.id.clone(), columns, key: (0..schema.key.len()).collect() });
        let mut batches = view.select(query, layout.clone())?;
        let mut key = None;
        while let Some(selected) = batches.next().await? {
            if let Selected::Rows(rows) = selected {
                key = Some(pipeline_api::text::key(&layout, &rows, 0));
            }
        }
        Ok(key)
    }

    async fn read(
        &self,
        schema: &TableSchema,
        range: &KeyRange,
        logged: &[u64],
        rows: &mut dyn RowSink,
    ) -> Result<Option<ReadEnd>> {
        let columns: Vec<usize> = (0..schema.columns.len()).collect();
        let Some(table) = self.table(schema) else { return Ok(None) };
        let Some(view) = self.open_view(&table, &columns, logged).await? else {
            tokio::time::sleep(LONGEST_PAUSE).await;
            return Ok(None);
        };
        let snapshot = view.snapshot.clone();
        // The mark may come as soon as the snapshot is taken, so the log passes it while the rows are being read.
        let mut batches =
            view.select(select_in_key_order(&table, &columns, &within(&table, range, false)), table.schema.clone())?;
        let Lsn(position) = self.session.mark_log().await?;
        while let Some(selected) = batches.next().await? {
            match selected {
                Selected::UnreadableRecord(row) => rows.reject(row)?,
                Selected::Rows(batch) => {
                    if !rows.accept(batch)? {
                        break;
                    }
                }
            }
        }
        Ok((!batches.has_given_way).then_some(ReadEnd { position, view: snapshot }))
    }

    async fn locate(&self, schema: &TableSchema, boundaries: &[&Key], keys: &[Key]) -> Result<Vec<usize>> {
        let table = self.table(schema).ok_or_else(|| Error::fatal(format!("table {} is not captured", schema.id)))?;
        let parts = 1..=schema.key.len();
        let key = sql::list(
            parts.clone().zip(&schema.key).map(|(part, &index)| format!("k{part}{}", table.attributes[index].cast)),
        );
        let is_past =
            boundaries.iter().map(|boundary| format!("(({key}) > ({}))::int", table.literals(&schema.key, boundary)));
        let query = format!(
            "SELECT array_agg({} ORDER BY n) FROM unnest({}) WITH ORDINALITY AS keys({}, n)",
            is_past.collect::<Vec<_>>().join(" + "),
            sql::list(parts.clone().map(|part| format!("${part}::text[]"))),
            sql::list(parts.clone().map(|part| format!("k{part}"))),
        );
        let columns: Vec<Vec<&str>> =
            parts.map(|part| keys.iter().map(|key| key[part - 1].as_str()).collect()).collect();
        let parameters: Vec<_> = columns.iter().map(|column| column as _).collect();
        let places: Option<Vec<i32>> = self.session.value(&query, &parameters).await?;
        Ok(places.into_iter().flatten().map(|place| place as usize).collect())
    }

    fn unseen(&self, read: &ReadEnd, changes: &[Change]) -> Result<Vec<bool>> {
        let visibility = Visibility::parse(&read.view)?;
        Ok(changes
            .iter()
            .map(|change| change.position > read.position || !visibility.sees(change.transaction))
            .collect())
    }
}
