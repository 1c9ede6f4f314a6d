//! A commit is in the binlog before readers see it. This waits until they see all that the binlog holds now.

use std::time::Duration;

use mysql_async::prelude::Queryable;
use pipeline_api::{Code, Error, Result};

use crate::client::session::{self as connect, Session};
use crate::position::gtid::GtidSet;
use crate::position::offset::ordinal;

const PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// The query's own lock shows that the instrument is on.
const COMMIT_LOCKS: &str = "SELECT OBJECT_TYPE, CONCAT_WS(':', OWNER_THREAD_ID, OWNER_EVENT_ID, OBJECT_INSTANCE_BEGIN) \
    FROM performance_schema.metadata_locks WHERE LOCK_STATUS = 'GRANTED' \
    AND (OBJECT_TYPE = 'COMMIT' AND LOCK_TYPE = 'INTENTION_EXCLUSIVE' OR OBJECT_NAME = 'metadata_locks')";

/// The sessions that are between their binlog write and the end of their commit. `None` if the server does not tell.
pub async fn committers(session: &mut Session) -> Result<Option<Vec<String>>> {
    match session.conn.query::<(String, String), _>(COMMIT_LOCKS).await {
        Ok(locks) if locks.iter().all(|(kind, _)| kind == "COMMIT") => Ok(None),
        Ok(locks) => Ok(Some(locks.into_iter().filter(|(kind, _)| kind == "COMMIT").map(|(_, owner)| owner).collect())),
        Err(denied) if matches!(connect::code(&denied), Some(1044 | 1142 | 1146)) => Ok(None),
        Err(error) => Err(connect::failed(&session.login, error)),
    }
}

/// On MariaDB, where in the binlog the session's view is, or outside a transaction the last visible commit.
pub async fn view_position(session: &mut Session) -> Result<u64> {
    let status = session.rows::<(String, String)>("SHOW STATUS LIKE 'binlog_snapshot_%'").await?;
    let value = |end| status.iter().find(|(name, _)| name.ends_with(end)).map_or("", |(_, value)| value);
    Ok(ordinal(value("file"), value("position").parse().unwrap_or(0)))
}

/// Returns a position of the binlog before which every commit is visible. Without the grant on the performance schema,
/// only those in `logged` are waited for, and it returns `None`.
pub async fn await_commits(session: &mut Session, logged: Option<&GtidSet>) -> Result<Option<u64>> {
    let head = session.head().await?.ordinal();
    let mut pause = PAUSE;
    let mut wait = async || {
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    };
    if session.is_mariadb {
        while view_position(session).await? < head {
            wait().await;
        }
        return Ok(Some(head));
    }
    if let Some(mut waited_for) = committers(session).await? {
        while !waited_for.is_empty() {
            wait().await;
            let still = committers(session).await?.unwrap_or_default();
            waited_for.retain(|owner| still.contains(owner));
        }
        return Ok(Some(head));
    }
    let logged = logged.ok_or_else(|| {
        Error::new(Code::PermissionDenied, "a snapshot needs GTIDs, or SELECT on performance_schema.metadata_locks")
    })?;
    session.execute(&format!("DO WAIT_FOR_EXECUTED_GTID_SET('{logged}')")).await.map(|()| None)
}
