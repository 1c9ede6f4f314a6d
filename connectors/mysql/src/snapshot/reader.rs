//! Reads from the tables themselves, each in a short transaction with no lock but that of any SELECT.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use mysql_async::Value;
use mysql_async::prelude::Queryable;
use pipeline_api::{Change, ChangeBatch, Code, Error, MemoryBudget, Result, TableId, TableSchema, lock, text};
use pipeline_cdc::{Database, Key, KeyRange, ReadEnd, RowSink};
use tokio::sync::watch;

use crate::catalog::discover as catalog;
use crate::catalog::table::Table;
use crate::client::session::{self as connect, Session, identifier, table_name};
use crate::config::MysqlConfig;
use crate::position::gtid::GtidSet;
use crate::snapshot::literal;
use crate::snapshot::lock_guard;
use crate::snapshot::pool::SessionPool;
use crate::snapshot::visibility;
use crate::types::declared::DeclaredType;
use crate::types::decode;

const BATCH_BYTES: usize = 1 << 20;
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
const STALE_PAUSE: Duration = Duration::from_millis(100);

/// What the source has taken from the log, as of its last step.
#[derive(Default)]
pub struct Followed {
    pub position: u64,
    pub gtids: Option<GtidSet>,
    /// Where the latest transaction with rows starts. It may still be open.
    pub latest: u64,
    /// For each table with no key whose view is being opened, where its transactions since then start.
    pub changes: HashMap<TableId, Vec<u64>>,
}

pub struct TableReader {
    follows_log: bool,
    config: MysqlConfig,
    pub pool: SessionPool,
    tables: Mutex<HashMap<TableId, Arc<Table>>>,
    pub followed: watch::Sender<Followed>,
    /// Limits the size of a row. Only a run has one.
    pub budget: Option<MemoryBudget>,
    /// When the log last told of a read that had to wait or to give way.
    warned: Mutex<Option<Instant>>,
}

impl TableReader {
    pub fn new(config: MysqlConfig, server: String, gtids: Option<GtidSet>, budget: Option<MemoryBudget>) -> Self {
        let followed = watch::Sender::new(Followed { gtids, ..Followed::default() });
        Self {
            pool: SessionPool { login: config.login.clone(), server, idle: Mutex::default() },
            config,
            tables: Mutex::default(),
            followed,
            follows_log: true,
            budget,
            warned: Mutex::default(),
        }
    }

    /// For reads that need fit no place in the log.
    pub fn alone(config: MysqlConfig, server: String) -> Self {
        Self { follows_log: false, ..Self::new(config, server, None, None) }
    }

    pub fn register(&self, table: Arc<Table>) {
        lock(&self.tables).insert(table.schema.id.clone(), table);
    }

    /// Called with each logged batch, before the log's position passes it.
    pub fn note(&self, batch: &ChangeBatch) {
        self.followed.send_if_modified(|log| {
            log.latest = batch.iter().map(|change| change.position).fold(log.latest, u64::max);
            if let Some(starts) = log.changes.get_mut(&batch.schema.id) {
                starts.extend(batch.iter().map(|change| change.position));
                starts.dedup();
            }
            false
        });
    }

    /// Waits until every commit that the source has taken from the log is visible.
    pub async fn await_commits(&self, session: &mut Session) -> Result<Option<u64>> {
        let logged = self.followed.borrow().gtids.clone();
        visibility::await_commits(session, logged.as_ref()).await
    }

    /// `None` if the table has another schema by now, or awaits its review. Also while the log skips its changes, since a
    /// read waits only for the commits that the log has reached.
    fn table(&self, schema: &TableSchema) -> Option<Arc<Table>> {
        let position = self.followed.borrow().position;
        lock(&self.tables)
            .get(&schema.id)
            .filter(|table| *table.schema == *schema && table.unreviewed.is_none() && table.since <= position)
            .cloned()
    }

    /// Begins a transaction, and returns a position of the binlog after every commit that it sees.
    async fn open_view(&self, session: &mut Session) -> Result<u64> {
        session.execute("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY").await?;
        if session.is_mariadb { visibility::view_position(session).await } else { Ok(session.head().await?.ordinal()) }
    }

    /// A view that sees exactly the table's changes before the position that it returns. MariaDB's always do. On MySQL
    /// that is known only if the table logged nothing while the view opened, so views are opened until one is such.
    async fn open_exact_view(&self, session: &mut Session, id: &TableId) -> Result<u64> {
        let mut attempts = 0u64;
        loop {
            let mut followed = 0;
            self.followed.send_modify(|log| {
                log.changes.insert(id.clone(), vec![log.latest]);
                followed = log.position;
            });
            let visible = self.await_commits(session).await?.unwrap_or(followed);
            let end = self.open_view(session).await?;
            let is_disturbed = |log: &Followed| {
                log.changes.get(id).is_none_or(|starts| starts.iter().any(|start| (visible + 1..=end).contains(start)))
            };
            let is_disturbed =
                self.followed.subscribe().wait_for(|log| log.position >= end).await.is_ok_and(|log| is_disturbed(&log));
            if session.is_mariadb || !is_disturbed {
                self.followed.send_modify(|log| drop(log.changes.remove(id)));
                return Ok(end);
            }
            session.execute("ROLLBACK").await?;
            attempts += 1;
            if attempts == 1000 {
                tracing::warn!("{id} has no key, so its copy waits for a moment in which nothing writes to it");
            }
        }
    }

    /// Returns whether every row was taken. `None` if the table has been altered, or the read has given way to a statement
    /// that needs its lock; the session must then be dropped.
    pub async fn select(
        &self,
        session: &mut Session,
        table: &Table,
        clauses: &str,
        sink: &mut dyn RowSink,
    ) -> Result<Option<bool>> {
        let id = &table.schema.id;
        let reader = session.conn.id();
        let mut guard =
            lock_guard::ReadGuard { login: &self.config.login, server: &self.pool.server, connection: Some(reader) };
        tokio::select! {
            outcome = self.select_unguarded(session, table, clauses, sink) => {
                guard.connection.take_if(|_| matches!(outcome, Ok(Some(true))));
                outcome
            }
            other = lock_guard::await_contention(&self.pool, id) => {
                let mut other = other?;
                lock_guard::kill(&mut other, reader).await;
                guard.connection = None;
                self.pool.release(other);
                let mut warned = lock(&self.warned);
                if warned.is_none_or(|warned| warned.elapsed() >= WARNING_INTERVAL) {
                    *warned = Some(Instant::now());
                    tracing::warn!("a read of {id} waits for a session that has locked the table or needs to, and will start again");
                }
                Ok(None)
            }
        }
    }

    async fn select_unguarded(
        &self,
        session: &mut Session,
        table: &Table,
        clauses: &str,
        sink: &mut dyn RowSink,
    ) -> Result<Option<bool>> {
        let declared: Vec<_> = (0..table.attributes.len()).map(|column| table.declared(column)).collect();
        let expression = |(column, declared): (&pipeline_api::Column, &Option<DeclaredType>)| match declared {
            // The log holds these as bytes, so both phases spell them with the same code.
            Some(DeclaredType::Uuid | DeclaredType::Inet6) => {
                format!("CAST({} AS BINARY(16))", identifier(&column.name))
            }
            Some(DeclaredType::Inet4) => format!("CAST({} AS BINARY(4))", identifier(&column.name)),
            _ => identifier(&column.name),
        };
        let columns: Vec<String> = table.schema.columns.iter().zip(&declared).map(expression).collect();
        let order = if table.schema.key.is_empty() {
            String::new()
        } else {
            format!("ORDER BY {}", literal::key_columns(table).join(", "))
        };
        let query = format!(
            "SELECT {} FROM {} WHERE {}",
            columns.join(", "),
            table_name(&table.schema.id),
            clauses.replace("/* order */", &order)
        );

        let mut builder = table.builder();
        let mut bytes = 0;
        let mut unfit = None;
        // A prepared statement's answer is exact. In a plain one, a FLOAT has only six digits.
        let read = async {
            let statement = session.conn.prep(query).await?;
            let mut rows = session.conn.exec_iter(&statement, ()).await?;
            while let Some(row) = rows.next().await? {
                let values = row.unwrap();
                let size =
                    values.iter().map(|value| if let Value::Bytes(bytes) = value { bytes.len() } else { 0 }).sum();
                if let Some(budget) = self.budget.filter(|budget| size > budget.largest_row()) {
                    return Ok(Err(budget.refuse_row(&table.schema.id, size)));
                }
                for (index, (column, value)) in builder.columns.iter_mut().zip(&values).enumerate() {
                    bytes += if let Value::Bytes(bytes) = value { bytes.len() + 4 } else { 8 };
                    if *value == Value::NULL {
                        column.push_null();
                    } else if let Err(cause) = column.push(|out| decode::push_selected(out, declared[index], value)) {
                        let key = table.schema.key.iter().map(|&part| values[part].as_sql(true)).collect();
                        unfit = Some(format!(
                            "{}, column {}: {cause}",
                            text::describe_row(&table.schema, key),
                            table.schema.columns[index].name
                        ));
                        return Ok(Ok(false));
                    }
                }
                if bytes >= BATCH_BYTES {
                    bytes = 0;
                    // A server that keeps ahead of us would otherwise never let the guard of this read run.
                    tokio::task::yield_now().await;
                    match table.finish(&mut builder).and_then(|batch| sink.accept(batch)) {
                        Ok(true) => {}
                        stopped => return Ok(stopped),
                    }
                }
            }
            session.conn.close(statement).await?;
            Ok(if bytes > 0 {
                table.finish(&mut builder).and_then(|batch| sink.accept(batch)).map(|_| true)
            } else {
                Ok(true)
            })
        };
        let outcome: mysql_async::Result<Result<bool>> = read.await;
        match (outcome, unfit) {
            (Err(error), _) if connect::is_altered(&error) => Ok(None),
            (Err(error), _) if connect::code(&error) == Some(lock_guard::WAIT_TIMED_OUT) => Ok(None),
            (Err(error), _) => Err(connect::failed(&session.login, error)),
            (Ok(_), Some(_)) if self.is_altered(table).await? => Ok(None),
            (Ok(_), Some(message)) => Err(Error::new(Code::BadValue, message)),
            (Ok(complete), None) => complete.map(Some),
        }
    }

    async fn is_altered(&self, table: &Table) -> Result<bool> {
        let mut session = self.pool.session().await?;
        let found = catalog::discover(&mut session, &self.config).await?.1;
        self.pool.release(session);
        let types = |table: &Table| {
            table.schema.columns.iter().map(|column| (column.name.clone(), column.ty.clone())).collect::<Vec<_>>()
        };
        let is_same = |now: &Table| now.attributes == table.attributes && types(now) == types(table);
        Ok(!found.iter().any(|found| found.id() == &table.schema.id && is_same(&found.table)))
    }
}

/// Keeps the key of the last row.
struct LastKey<'a>(&'a TableSchema, Option<Key>);

impl RowSink for LastKey<'_> {
    fn accept(&mut self, rows: arrow_array::RecordBatch) -> Result<bool> {
        self.1 = Some(text::key(self.0, &rows, rows.num_rows() - 1));
        Ok(true)
    }
}

#[async_trait]
impl Database for TableReader {
    /// The binlog holds every table from the start, and each read waits for the commits before it.
    async fn await_writers(&self, _: &TableSchema) -> Result<()> {
        Ok(())
    }

    async fn boundary(&self, schema: &TableSchema, range: &KeyRange, rows: u64) -> Result<Option<Key>> {
        let Some(table) = self.table(schema) else { return Ok(None) };
        let key = TableSchema {
            id: schema.id.clone(),
            columns: schema.key_columns().cloned().collect(),
            key: (0..schema.key.len()).collect(),
        };
        let attributes = schema.key.iter().map(|&index| table.attributes[index].clone()).collect();
        let keys = Table { schema: Arc::new(key), attributes, ..(*table).clone() };
        let clauses = format!("{} /* order */ LIMIT 1 OFFSET {}", literal::within(&table, range, "<"), rows - 1);
        let mut session = self.pool.session().await?;
        let mut last = LastKey(&keys.schema, None);
        if self.select(&mut session, &keys, &clauses, &mut last).await?.is_some() {
            self.pool.release(session);
        }
        Ok(last.1)
    }

    /// An ALTER that the read saw is in the log before the read's end, and makes the snapshot read the range again.
    async fn read(
        &self,
        schema: &TableSchema,
        range: &KeyRange,
        _: &[u64],
        rows: &mut dyn RowSink,
    ) -> Result<Option<ReadEnd>> {
        if let Some(table) = self.table(schema) {
            let mut session = self.pool.session().await?;
            let position = if !self.follows_log {
                self.open_view(&mut session).await?
            } else if schema.key.is_empty() {
                self.open_exact_view(&mut session, &schema.id).await?
            } else {
                self.await_commits(&mut session).await?;
                self.open_view(&mut session).await?
            };
            let clauses = format!("{} /* order */", literal::within(&table, range, "<="));
            if let Some(is_complete) = self.select(&mut session, &table, &clauses, rows).await? {
                if is_complete {
                    session.execute("COMMIT").await?;
                } else {
                    session = self.pool.session().await?;
                }
                // The statement took its lock after the view had opened, so an ALTER may lie between the two.
                let end = session.head().await?.ordinal();
                self.pool.release(session);
                return Ok(Some(ReadEnd { position: end, view: position.to_string() }));
            }
        }
        tokio::time::sleep(STALE_PAUSE).await;
        Ok(None)
    }

    async fn locate(&self, schema: &TableSchema, boundaries: &[&Key], keys: &[Key]) -> Result<Vec<usize>> {
        let table = lock(&self.tables)
            .get(&schema.id)
            .cloned()
            .ok_or_else(|| Error::new(Code::NotFound, format!("table {} is not captured", schema.id)))?;
        let boundaries: Vec<_> = boundaries.iter().map(|boundary| literal::literals(&table, boundary)).collect();
        let place = |key| {
            let key = literal::literals(&table, key);
            boundaries.iter().map(|boundary| literal::compare(&key, ">", boundary)).collect::<Vec<_>>().join(" + ")
        };
        let mut session = self.pool.session().await?;
        let mut places = Vec::new();
        for part in keys.chunks(200) {
            let query = format!("SELECT {}", part.iter().map(place).collect::<Vec<_>>().join(", "));
            places.extend(session.texts(&query).await?.concat().iter().filter_map(|place| place.parse::<usize>().ok()));
        }
        self.pool.release(session);
        Ok(places)
    }

    fn unseen(&self, read: &ReadEnd, changes: &[Change]) -> Result<Vec<bool>> {
        let cut: u64 = read
            .view
            .parse()
            .map_err(|_| Error::new(Code::StateDamaged, format!("`{}` is not a position of the binlog", read.view)))?;
        Ok(changes.iter().map(|change| change.position > cut).collect())
    }
}
