//! Opens the transactions in which tables are read.
//!
//! **Invariant.** A transaction is handed out only if the table still has the columns that the log's position gives it,
//! and if it sees every transaction that the caller has seen in the log.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use pipeline_api::{Result, TableId, TableSchema, lock};
use tokio::sync::Notify;

use super::backoff::Backoff;
use super::lock_guard::LockGuard;
use super::transaction::{Pool, ReadTransaction};
use super::visibility::Visibility;
use crate::catalog::Table;
use crate::client::locks::{self, LockHolders};
use crate::client::{Connection, Mode, Server, Session, Statement, blocking, sql, sqlstate};
use crate::lsn::Lsn;

/// Reads tables over a pool of connections. Several tasks may use it at once.
pub struct TableReader {
    server: Server,
    pub(super) session: Arc<Session>,
    pool: Pool,
    /// The captured tables as of the log's position.
    tables: Mutex<HashMap<TableId, Arc<Table>>>,
    /// This is notified when a table turns out to have been altered.
    altered: Arc<Notify>,
    /// Whether a table will be registered again once its partitions have changed.
    follows_partitions: bool,
}

/// How an attempt to begin a read has ended. Unless the read is open or the table altered, the transaction has ended.
enum Attempt {
    Open {
        mvcc_snapshot: String,
        pid: i32,
    },
    Altered,
    Locked,
    /// This transaction is in the log, but readers cannot see it yet.
    NotYetVisible(u64),
}

impl TableReader {
    /// A reader beside the log has `altered`. Notifying that must lead to the table being registered as it is now.
    pub fn new(server: Server, session: Arc<Session>, altered: Option<Arc<Notify>>) -> Self {
        let follows_partitions = altered.is_some();
        let altered = altered.unwrap_or_default();
        Self { server, session, pool: Pool::default(), tables: Mutex::default(), altered, follows_partitions }
    }

    /// Adds a table, or replaces the one with its id.
    pub fn register(&self, table: Arc<Table>) {
        lock(&self.tables).insert(table.schema.id.clone(), table);
    }

    pub(super) fn table_by_id(&self, id: &TableId) -> Option<Arc<Table>> {
        lock(&self.tables).get(id).cloned()
    }

    /// Returns `None` if the registered table no longer has this schema.
    pub(super) fn table_with_schema(&self, schema: &TableSchema) -> Option<Arc<Table>> {
        self.table_by_id(&schema.id).filter(|table| *table.schema == *schema)
    }

    /// See [`Session::mark_log`].
    pub async fn mark_log(&self) -> Result<Lsn> {
        self.session.mark_log().await
    }

    pub fn close_idle_connections(&self) {
        lock(&self.pool).clear();
    }

    /// Waits for a transaction that has the table's lock and sees the `logged` transactions. Returns `None` if the catalog
    /// no longer has the table, or one of these columns, as `table` describes it.
    pub async fn begin(&self, table: &Table, columns: &[usize], logged: &[u64]) -> Result<Option<ReadTransaction>> {
        self.begin_with(table, begin_sql(table, columns, "true"), logged).await
    }

    /// Does as [`Self::begin`] for all columns, and also returns `None` if a partition has lost its rows. The sinks must
    /// hear of that before a read finds the rows gone, since they may be set to keep them.
    pub(super) async fn begin_range(&self, table: &Table, logged: &[u64]) -> Result<Option<ReadTransaction>> {
        let check =
            if self.follows_partitions && table.is_partitioned { has_leaves_sql(table) } else { "true".to_owned() };
        self.begin_with(table, begin_sql(table, &table.all_columns(), &check), logged).await
    }

    async fn begin_with(&self, table: &Table, begin_sql: String, logged: &[u64]) -> Result<Option<ReadTransaction>> {
        let id = &table.schema.id;
        let mut connection = self.take_connection().await?;
        // If this call is cancelled, the guard ends the thread that is waiting for the server.
        let disconnect = connection.disconnect_guard()?;

        let mut backoff = Backoff::start();
        loop {
            let statement = Statement::frequent(&begin_sql);
            let logged = logged.to_vec();
            let attempt;
            (attempt, connection) = blocking(move || {
                let attempt = try_begin(&mut connection, statement, &logged)?;
                Ok((attempt, connection))
            })
            .await?;

            let warning = match attempt {
                Attempt::Open { mvcc_snapshot, pid } => {
                    disconnect.disarm();
                    return Ok(Some(ReadTransaction {
                        connection,
                        pool: self.pool.clone(),
                        mvcc_snapshot,
                        lock_guard: LockGuard::start(self.session.clone(), pid, id.clone()),
                        budget: self.server.budget,
                    }));
                }
                Attempt::Altered => {
                    tracing::debug!("{id} cannot be read yet, because it was altered after the log's position");
                    disconnect.disarm();
                    self.altered.notify_one();
                    return Ok(None);
                }
                Attempt::Locked => {
                    let oids = table.lockable_oids();
                    let holders = LockHolders::find(&self.session, &oids, locks::BLOCKING_READS).await?;
                    format!("a read of {id} waits for {holders}, which has locked it")
                }
                Attempt::NotYetVisible(transaction) => {
                    format!("a read of {id} waits for transaction {transaction} to become visible")
                }
            };
            backoff.pause(&warning).await;
        }
    }

    async fn take_connection(&self) -> Result<Connection> {
        if let Some(pooled) = lock(&self.pool).pop() {
            return Ok(pooled);
        }
        let server = self.server.clone();
        blocking(move || Connection::open(&server, Mode::Sql)).await
    }
}

/// A condition that every known partition is still attached, and has the same file.
fn has_leaves_sql(table: &Table) -> String {
    format!(
        "(SELECT count(*) = {count} FROM unnest('{{{oids}}}'::oid[], '{{{files}}}'::oid[]) known(oid, file) \
         JOIN pg_class c ON (c.oid, relfilenode) = (known.oid, file) \
         WHERE {root} IN (SELECT relid::oid FROM pg_partition_ancestors(c.oid)))",
        count = table.leaves.len(),
        oids = sql::list(table.leaves.keys()),
        files = sql::list(table.leaves.values().map(|storage| storage.file)),
        root = table.oid,
    )
}

/// Begins a transaction and locks the table. It selects the MVCC snapshot, the server process, and whether the catalog
/// still has these columns as `table` describes them and meets the condition `check`.
fn begin_sql(table: &Table, columns: &[usize], check: &str) -> String {
    let expected_columns = columns.iter().map(|&index| {
        let attribute = &table.attributes[index];
        let number = attribute.number.unwrap_or(-1);
        let name = sql::literal(&table.schema.columns[index].name);
        format!("({number}, {name}, {}, {})", attribute.type_oid, sql::literal(&attribute.cast))
    });

    // The lock comes before the MVCC snapshot. To an older one, a table that ALTER has rewritten looks empty.
    // LOCK TABLE needs a grant on the whole table. A query locks it only afterwards, so what came between is looked for.
    let (lock, is_as_in_snapshot) = if table.excluded.is_empty() {
        (format!("LOCK TABLE {} IN ACCESS SHARE MODE", table.sql_name()), "true".to_owned())
    } else {
        (format!("SELECT FROM {} LIMIT 0", table.sql_name()), is_as_in_snapshot_sql(table))
    };
    format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {lock}; \
         SELECT pg_current_snapshot()::text, pg_backend_pid(), count(*) = {count} AND {check} FROM pg_attribute \
         WHERE attrelid = {oid} AND attrelid = to_regclass({name}) AND {is_as_in_snapshot} \
         AND (attnum, attname::text, atttypid::int8, {cast}) IN (VALUES {expected_columns})",
        count = columns.len(),
        oid = table.oid,
        name = sql::literal(&sql::table_name(&table.schema.id)),
        cast = sql::CAST,
        expected_columns = sql::list(expected_columns),
    )
}

/// A condition on a row of `pg_attribute`: the column's name and the table's files are those that the MVCC snapshot shows.
/// The two functions go by the present catalog.
fn is_as_in_snapshot_sql(table: &Table) -> String {
    format!(
        "(pg_identify_object_as_address('pg_class'::regclass, attrelid, attnum)).object_names[3] = attname::text \
         AND NOT EXISTS (SELECT FROM pg_class c WHERE c.oid IN ({}) AND pg_relation_filenode(c.oid) <> relfilenode)",
        sql::list(table.lockable_oids())
    )
}

fn try_begin(connection: &mut Connection, begin: Statement, logged: &[u64]) -> Result<Attempt> {
    let row = match connection.row(begin) {
        Ok(row) => row,
        Err(failure) => match failure.sqlstate.as_deref() {
            Some(sqlstate::LOCK_NOT_AVAILABLE) => {
                connection.roll_back()?;
                return Ok(Attempt::Locked);
            }
            // The table or its schema has been dropped or renamed.
            Some(sqlstate::UNDEFINED_TABLE | sqlstate::INVALID_SCHEMA_NAME) => return Ok(Attempt::Altered),
            _ => return Err(failure.error),
        },
    };
    let [mvcc_snapshot, pid, is_unaltered] = &row[..] else { return Ok(Attempt::Altered) };
    if is_unaltered != "t" {
        return Ok(Attempt::Altered);
    }

    let visibility = Visibility::parse(mvcc_snapshot)?;
    if let Some(unseen) = logged.iter().find(|&&transaction| !visibility.sees(transaction)) {
        connection.row("ROLLBACK")?;
        return Ok(Attempt::NotYetVisible(*unseen));
    }
    Ok(Attempt::Open { mvcc_snapshot: mvcc_snapshot.clone(), pid: pid.parse().unwrap_or(0) })
}
