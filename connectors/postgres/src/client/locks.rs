//! What our statements wait for, and who waits for them.
//!
//! Every session has a short `lock_timeout` (see [`crate::client::SETTINGS`]), so we never stand long in a lock's queue,
//! where everyone behind us would wait too. A read that has its lock is ended when someone else needs it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pipeline_api::{Result, TableId};
use serde::Deserialize;
use tokio_util::task::AbortOnDropHandle;

use crate::client::Session;
use crate::client::sql;

/// The SQLSTATE of a lock timeout.
pub const TIMED_OUT: &str = "55P03";
/// The modes that keep a SELECT waiting.
pub const AGAINST_READS: &[&str] = &["AccessExclusiveLock"];
/// The modes that keep a table from being added to a publication, or dropped from it.
pub const AGAINST_PUBLISHING: &[&str] =
    &["ShareUpdateExclusiveLock", "ShareLock", "ShareRowExclusiveLock", "ExclusiveLock", "AccessExclusiveLock"];
const GUARD_INTERVAL: Duration = Duration::from_millis(250);

/// Those who hold a lock.
pub struct Holders(Vec<Holder>);

#[derive(Deserialize)]
struct Holder {
    /// `None` for a prepared transaction.
    pid: Option<i32>,
    is_autovacuum: bool,
}

impl Holders {
    pub async fn of(session: &Session, oids: &[u32], modes: &[&str]) -> Result<Self> {
        let query = "
            SELECT DISTINCT pid, pid IS NOT NULL AND usesysid IS NULL AS is_autovacuum
            FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
            WHERE locktype = 'relation' AND relation = ANY ($1) AND mode = ANY ($2) AND granted
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) ORDER BY pid";
        session.select(query, &[&oids, &modes]).await.map(Self)
    }

    pub fn are_autovacuum(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|holder| holder.is_autovacuum)
    }

    pub fn describe(&self) -> String {
        let describe = |holder: &Holder| match holder.pid {
            Some(pid) => format!("server process {pid}"),
            None => "a prepared transaction".to_owned(),
        };
        if self.0.is_empty() { "another session".to_owned() } else { sql::list(self.0.iter().map(describe)) }
    }
}

/// The open transactions that have written something. A new slot waits for them all.
pub async fn open_transactions(session: &Session) -> Result<String> {
    let query = "
        SELECT COALESCE(string_agg(name, ', '), 'transactions that are open') FROM (
            SELECT 'prepared transaction ' || quote_literal(gid) AS name FROM pg_prepared_xacts
            UNION ALL SELECT 'the transaction of server process ' || pid FROM pg_stat_activity WHERE backend_xid IS NOT NULL
            LIMIT 10) open";
    session.value(query, &[]).await
}

/// Ends a read's server process when another session has waited half a second for it.
pub struct ReadGuard {
    /// Set by whichever comes first: the read's end, or the guard's decision to end it.
    is_over: Arc<AtomicBool>,
    _task: AbortOnDropHandle<Result<()>>,
}

impl ReadGuard {
    pub fn start(session: Arc<Session>, reader: i32, table: TableId) -> Self {
        let is_over = Arc::new(AtomicBool::new(false));
        let task = tokio::spawn(guard(session, reader, table, is_over.clone()));
        Self { is_over, _task: AbortOnDropHandle::new(task) }
    }

    /// Returns whether the read has had to give way, so that its connection is lost.
    pub fn finish(self) -> bool {
        self.is_over.swap(true, Ordering::AcqRel)
    }
}

async fn guard(session: Arc<Session>, reader: i32, table: TableId, is_over: Arc<AtomicBool>) -> Result<()> {
    let query =
        "SELECT min(pid) FROM pg_locks WHERE CASE WHEN NOT granted AND waitstart < clock_timestamp() - interval '0.5 s'
                 THEN $1 = ANY (pg_blocking_pids(pid)) END";
    let waiter = loop {
        tokio::time::sleep(GUARD_INTERVAL).await;
        if let Some(waiter) = session.value::<Option<i32>>(query, &[&reader]).await? {
            break waiter;
        }
    };
    if !is_over.swap(true, Ordering::AcqRel) {
        tracing::warn!("a read of {table} gives way to server process {waiter}, and will start again");
        // A cancel would not reach a process that is blocked in sending its rows.
        session.query("SELECT pg_terminate_backend($1)", &[&reader]).await?;
    }
    Ok(())
}
