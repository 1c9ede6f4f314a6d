//! Keeps a long read from blocking the application.
//!
//! A read holds its table's metadata lock. An ALTER waits for that, and every later statement on the table waits behind
//! the ALTER. Seeing those waits takes privileges, but a SELECT of our own waits like any other, and so tells of them.

use std::time::Duration;

use pipeline_api::{Result, TableId};

use super::pool::SessionPool;
use crate::client::errors::{self, LOCK_WAIT_TIMEOUT, MARIADB_STATEMENT_TIMEOUT, MYSQL_STATEMENT_TIMEOUT};
use crate::client::{Session, Statement, sql};

const PROBE_INTERVAL: Duration = Duration::from_millis(300);
/// A probe that fails with one of these has had to wait.
const TIMEOUTS: &[u16] = &[LOCK_WAIT_TIMEOUT, MYSQL_STATEMENT_TIMEOUT, MARIADB_STATEMENT_TIMEOUT];

/// Returns once statements on the table have to wait. It hands over the session that has found that out.
pub async fn await_contention(pool: &SessionPool, id: &TableId) -> Result<Session> {
    // Most reads have ended by then, and need no second session.
    tokio::time::sleep(PROBE_INTERVAL).await;
    let mut session = pool.session().await?;

    let table = sql::table_name(id);
    let probe = if session.is_mariadb() {
        format!("SET STATEMENT max_statement_time = 0.4 FOR SELECT 1 FROM {table} LIMIT 0")
    } else {
        format!("SELECT /*+ MAX_EXECUTION_TIME(400) */ 1 FROM {table} LIMIT 0")
    };
    loop {
        match session.query(Statement::frequent(&probe)).await {
            Err(error) if errors::is_any(&error, TIMEOUTS) => return Ok(session),
            Err(error) if !errors::is_table_altered(&error) => return Err(session.error(error)),
            _ => tokio::time::sleep(PROBE_INTERVAL).await,
        }
    }
}

/// Ends a read's connection when it is dropped, unless the read has ended. The driver would instead take in the rest of
/// the rows in the background, and the server would hold the table's lock meanwhile.
pub struct LockGuard<'a> {
    pool: &'a SessionPool,
    /// The id of the read's connection. This is `None` once the read has ended.
    connection: Option<u32>,
}

impl<'a> LockGuard<'a> {
    pub fn new(pool: &'a SessionPool, connection: u32) -> Self {
        Self { pool, connection: Some(connection) }
    }

    /// Leaves the connection open, for a read that has taken all its rows.
    pub fn disarm(&mut self) {
        self.connection = None;
    }

    /// Ends the read's connection now, from another session.
    pub async fn end_read(&mut self, other: &mut Session) {
        if let Some(connection) = self.connection {
            kill(other, connection).await;
        }
        self.disarm();
    }
}

impl Drop for LockGuard<'_> {
    fn drop(&mut self) {
        let Some(connection) = self.connection else { return };
        // With no runtime the process is ending, which closes the connection.
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };

        let login = self.pool.login.clone();
        let server = self.pool.server.clone();
        runtime.spawn(async move {
            if let Ok(mut session) = Session::connect_to(&login, &server).await {
                kill(&mut session, connection).await;
                session.close().await;
            }
        });
    }
}

/// Ends one of our own connections, which takes no privilege. An error is ignored, since it may have ended already.
async fn kill(session: &mut Session, connection: u32) {
    let _ = session.query(format!("KILL CONNECTION {connection}")).await;
}
