//! Keeps a long read from holding up the application.
//!
//! A read holds its table's metadata lock. An ALTER waits for that, and every later statement on the table waits behind
//! the ALTER. Seeing those waits takes privileges, but a SELECT of our own waits like any other, and so tells of them.

use std::time::Duration;

use pipeline_api::{Login, Result, TableId};

use crate::client::session::{self as connect, Session, table_name};
use crate::snapshot::pool::SessionPool;

pub const WAIT_TIMED_OUT: u16 = 1205;
/// MySQL's and MariaDB's codes for a statement that has run out of time.
const STATEMENT_TIMED_OUT: [u16; 2] = [3024, 1969];
const PROBE_INTERVAL: Duration = Duration::from_millis(300);

/// Returns, with a session of its own, once statements on the table have to wait.
pub async fn await_contention(pool: &SessionPool, id: &TableId) -> Result<Session> {
    // Most reads have ended by then, and need no second session.
    tokio::time::sleep(PROBE_INTERVAL).await;
    let mut session = pool.session().await?;
    let probe = if session.is_mariadb {
        format!("SET STATEMENT max_statement_time = 0.4 FOR SELECT 1 FROM {} LIMIT 0", table_name(id))
    } else {
        format!("SELECT /*+ MAX_EXECUTION_TIME(400) */ 1 FROM {} LIMIT 0", table_name(id))
    };
    loop {
        match session.query(&probe).await {
            Err(error) if is_timeout(&error) => return Ok(session),
            Err(error) if !connect::is_altered(&error) => return Err(connect::failed(&session.login, error)),
            _ => tokio::time::sleep(PROBE_INTERVAL).await,
        }
    }
}

fn is_timeout(error: &mysql_async::Error) -> bool {
    connect::code(error).is_some_and(|code| code == WAIT_TIMED_OUT || STATEMENT_TIMED_OUT.contains(&code))
}

/// Ends a read's connection when it is dropped, unless the read has ended. The driver would instead take in the rest of the
/// rows in the background, and the server would hold the table's lock meanwhile.
pub struct ReadGuard<'a> {
    pub login: &'a Login,
    pub server: &'a str,
    /// `None` once the read has ended.
    pub connection: Option<u32>,
}

impl Drop for ReadGuard<'_> {
    fn drop(&mut self) {
        // With no runtime the process is ending, which closes the connection.
        let (Some(connection), Ok(runtime)) = (self.connection, tokio::runtime::Handle::try_current()) else { return };
        let login = self.login.clone();
        let server = self.server.to_owned();
        runtime.spawn(async move {
            if let Ok(mut session) = Session::connect_to(&login, &server).await {
                kill(&mut session, connection).await;
                session.close().await;
            }
        });
    }
}

/// Ends one of our own connections, which takes no privilege. It may have ended already.
pub async fn kill(session: &mut Session, connection: u32) {
    let _ = session.query(&format!("KILL CONNECTION {connection}")).await;
}
