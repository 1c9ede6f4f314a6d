//! Opens views of the tables, and runs queries in them.
//!
//! **Invariant.** In a run, a view sees every commit that the source had taken from the log when the view was opened. The
//! view of a table with no key sees exactly that table's changes up to a known position.
//!
//! **Crashes.** Nothing here is stored. A range whose read did not end is read again.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use pipeline_api::{MemoryBudget, Result, TableId, TableSchema, lock};
use pipeline_cdc::RowSink;

use super::lock_guard::{self, LockGuard};
use super::pool::SessionPool;
use super::progress::LogProgress;
use super::select::{self, SelectError, SelectOutcome};
use super::visibility;
use crate::catalog::{self, Table};
use crate::client::{Session, Statement, errors};
use crate::config::MysqlConfig;
use crate::position::GtidSet;

/// Reads that give way are warned of at most this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
/// A table with no key is warned of once this many of its views have been disturbed.
const ATTEMPTS_BEFORE_WARNING: u64 = 1000;

pub struct TableReader {
    config: MysqlConfig,
    pub pool: SessionPool,
    pub log: LogProgress,
    /// This limits the size of a row. Only a run has a budget.
    pub budget: Option<MemoryBudget>,
    /// The reads belong to a run, and so must fit a place in its log.
    follows_log: bool,
    tables: Mutex<HashMap<TableId, Arc<Table>>>,
    /// The boolean columns in which reads have met another number, each with its table.
    not_booleans: Mutex<BTreeSet<(TableId, u32)>>,
    /// When a warning last told of a read that had to give way.
    warned_at: Mutex<Option<Instant>>,
}

impl TableReader {
    /// A reader for a run on `server`, whose log starts after `gtids`.
    pub fn new(config: MysqlConfig, server: String, gtids: Option<GtidSet>, budget: MemoryBudget) -> Self {
        Self {
            log: LogProgress::new(gtids),
            budget: Some(budget),
            follows_log: true,
            ..Self::without_log(config, server)
        }
    }

    /// A reader outside a run, whose reads need fit no place in the log.
    pub(super) fn without_log(config: MysqlConfig, server: String) -> Self {
        Self {
            pool: SessionPool::new(config.login.clone(), server),
            config,
            log: LogProgress::new(None),
            budget: None,
            follows_log: false,
            tables: Mutex::default(),
            not_booleans: Mutex::default(),
            warned_at: Mutex::default(),
        }
    }

    /// Makes the table known to reads, in place of an earlier one with its id.
    pub fn register(&self, table: Arc<Table>) {
        lock(&self.tables).insert(table.schema.id.clone(), table);
    }

    /// Takes the tables and the column ids of the booleans that must become integers before they can be read.
    pub fn take_not_booleans(&self) -> BTreeSet<(TableId, u32)> {
        std::mem::take(&mut lock(&self.not_booleans))
    }

    pub(super) fn table_by_id(&self, id: &TableId) -> Option<Arc<Table>> {
        lock(&self.tables).get(id).cloned()
    }

    /// Returns `None` if the table has another schema by now, or awaits its review. It also does while the log skips the
    /// table's changes, since a read waits only for the commits that the log has reached.
    pub(super) fn readable_table(&self, schema: &TableSchema) -> Option<Arc<Table>> {
        let position = self.log.position();
        let table = self.table_by_id(&schema.id)?;
        let is_readable = *table.schema == *schema && table.unreviewed.is_none() && table.since <= position;
        is_readable.then_some(table)
    }

    /// Waits until every commit that the source has taken from the log is visible. If the server can tell, this returns an
    /// ordinal before which all commits are.
    pub async fn await_commits(&self, session: &mut Session) -> Result<Option<u64>> {
        visibility::await_commits(session, self.log.gtids().as_ref()).await
    }

    /// Begins a transaction in which to read the table, and returns an ordinal after every commit that it sees.
    pub(super) async fn begin(&self, session: &mut Session, schema: &TableSchema) -> Result<u64> {
        if !self.follows_log {
            return open_view(session).await;
        }
        if schema.key.is_empty() {
            return self.open_exact_view(session, &schema.id).await;
        }
        self.await_commits(session).await?;
        open_view(session).await
    }

    /// Opens a view that sees exactly the table's changes before the ordinal that is returned. MariaDB's views always do.
    /// On MySQL that is known only if the table logged nothing while the view opened, so views are opened until
    /// one is such.
    async fn open_exact_view(&self, session: &mut Session, id: &TableId) -> Result<u64> {
        let mut attempts = 0;
        loop {
            let watched_from = self.log.watch(id);
            let visible = self.await_commits(session).await?.unwrap_or(watched_from);
            let end = open_view(session).await?;
            let is_disturbed = self.log.may_have_changed(id, visible + 1..=end).await;
            if session.is_mariadb() || !is_disturbed {
                self.log.unwatch(id);
                return Ok(end);
            }

            tracing::trace!("{id} may have changed while its view was opened, so another view is opened");
            session.execute(Statement::frequent("ROLLBACK")).await?;
            attempts += 1;
            if attempts == ATTEMPTS_BEFORE_WARNING {
                tracing::warn!("{id} has no key, so its copy waits for a moment in which nothing writes to it");
            }
        }
    }

    /// Runs a query for all the columns of `table`, and gives the rows to `sink`. The read gives way as soon as another
    /// session needs the table's lock.
    pub(super) async fn select(
        &self,
        session: &mut Session,
        table: &Table,
        query: Statement,
        sink: &mut dyn RowSink,
    ) -> Result<SelectOutcome> {
        let connection = session.connection_id();
        self.guarded(&table.schema.id, connection, self.select_unguarded(session, table, query, sink)).await
    }

    /// Runs a read of the table on this connection, until it ends or another session needs the table's lock.
    pub(super) async fn guarded(
        &self,
        id: &TableId,
        connection: u32,
        read: impl Future<Output = Result<SelectOutcome>>,
    ) -> Result<SelectOutcome> {
        let mut guard = LockGuard::new(&self.pool, connection);
        tokio::select! {
            outcome = read => {
                if matches!(outcome, Ok(SelectOutcome::Complete)) {
                    guard.disarm();
                }
                outcome
            }
            prober = lock_guard::await_contention(&self.pool, id) => {
                let mut prober = prober?;
                guard.end_read(&mut prober).await;
                self.pool.release(prober);
                self.warn_of_contention(id);
                Ok(SelectOutcome::Abandoned)
            }
        }
    }

    async fn select_unguarded(
        &self,
        session: &mut Session,
        table: &Table,
        query: Statement,
        sink: &mut dyn RowSink,
    ) -> Result<SelectOutcome> {
        let id = &table.schema.id;
        match select::stream_rows(session, table, query, self.budget, sink).await {
            Ok(outcome) => Ok(outcome),
            Err(SelectError::Driver(error)) if errors::is_table_altered_or_locked(&error) => {
                tracing::debug!("a read of {id} is abandoned, because the table has been altered or is locked");
                Ok(SelectOutcome::Abandoned)
            }
            Err(SelectError::Driver(error)) => Err(session.error(error)),
            Err(SelectError::NotBoolean(column, _)) if self.follows_log => {
                lock(&self.not_booleans).insert((id.clone(), table.schema.columns[column].id));
                Ok(SelectOutcome::Abandoned)
            }
            // A value may fail to decode only because its column has a new type.
            Err(SelectError::BadValue(_)) if self.is_altered(table).await? => {
                tracing::debug!("a read of {id} is abandoned, because its columns have changed");
                Ok(SelectOutcome::Abandoned)
            }
            Err(SelectError::BadValue(error) | SelectError::NotBoolean(_, error) | SelectError::Other(error)) => {
                Err(error)
            }
        }
    }

    /// Whether the catalog now has other columns for the table, or lacks it.
    async fn is_altered(&self, table: &Table) -> Result<bool> {
        let mut session = self.pool.session().await?;
        let discovery = catalog::discover(&mut session, &self.config).await?;
        self.pool.release(session);
        let Some(mut now) = discovery.tables.into_iter().find(|found| *found.id() == table.schema.id) else {
            return Ok(true);
        };
        now.table.adopt(table);
        Ok(!has_same_columns(&now.table, table))
    }

    fn warn_of_contention(&self, id: &TableId) {
        let mut warned_at = lock(&self.warned_at);
        if warned_at.is_none_or(|warned_at| warned_at.elapsed() >= WARNING_INTERVAL) {
            *warned_at = Some(Instant::now());
            tracing::warn!(
                "a read of {id} waits for a session that has locked the table or needs to, and will start again"
            );
        }
    }
}

/// Begins a transaction, and returns an ordinal after every commit that it sees.
pub(super) async fn open_view(session: &mut Session) -> Result<u64> {
    session.execute(Statement::frequent("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")).await?;
    if session.is_mariadb() { visibility::view_position(session).await } else { Ok(session.head().await?.ordinal()) }
}

/// Compares by name and type, since the catalog numbers its columns afresh.
fn has_same_columns(left: &Table, right: &Table) -> bool {
    let mut pairs = left.schema.columns.iter().zip(&right.schema.columns);
    left.attributes == right.attributes && pairs.all(|(left, right)| left.name == right.name && left.ty == right.ty)
}
