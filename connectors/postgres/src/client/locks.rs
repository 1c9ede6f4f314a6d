//! Finds out whom our statements are waiting for.
//!
//! Every connection has a short `lock_timeout`. So we never stay long in a lock's queue, where everyone behind us would
//! have to wait too.

use std::fmt;

use pipeline_api::Result;
use serde::Deserialize;

use super::session::Session;
use super::sql;

/// The lock modes that keep a SELECT waiting.
pub const BLOCKING_READS: &[&str] = &["AccessExclusiveLock"];
/// The lock modes that keep a table from being added to a publication, or dropped from one.
pub const BLOCKING_PUBLISHING: &[&str] =
    &["ShareUpdateExclusiveLock", "ShareLock", "ShareRowExclusiveLock", "ExclusiveLock", "AccessExclusiveLock"];

/// The sessions that have a lock. It displays as a list for people.
pub struct LockHolders(Vec<LockHolder>);

#[derive(Deserialize)]
struct LockHolder {
    /// A prepared transaction has no process.
    pid: Option<i32>,
    is_autovacuum: bool,
}

impl LockHolders {
    /// Finds those who have locked any of these relations in one of these modes.
    pub async fn find(session: &Session, oids: &[u32], modes: &[&str]) -> Result<Self> {
        let query = "
            SELECT DISTINCT pid, pid IS NOT NULL AND usesysid IS NULL AS is_autovacuum
            FROM pg_locks LEFT JOIN pg_stat_activity USING (pid)
            WHERE locktype = 'relation' AND relation = ANY ($1) AND mode = ANY ($2) AND granted
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) ORDER BY pid";
        Ok(Self(session.select(query, &[&oids, &modes]).await?))
    }

    pub fn are_autovacuum(&self) -> bool {
        !self.0.is_empty() && self.0.iter().all(|holder| holder.is_autovacuum)
    }
}

impl fmt::Display for LockHolders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("another session");
        }
        let names = self.0.iter().map(|holder| match holder.pid {
            Some(pid) => format!("server process {pid}"),
            None => "a prepared transaction".to_owned(),
        });
        f.write_str(&sql::list(names))
    }
}

/// Lists for people the open transactions that have written something. A new slot waits for them all.
pub async fn open_transactions(session: &Session) -> Result<String> {
    let query = "
        SELECT COALESCE(string_agg(name, ', '), 'transactions that are open') FROM (
            SELECT 'prepared transaction ' || quote_literal(gid) AS name FROM pg_prepared_xacts
            UNION ALL SELECT 'the transaction of server process ' || pid FROM pg_stat_activity WHERE backend_xid IS NOT NULL
            LIMIT 10) open";
    session.value(query, &[]).await
}
