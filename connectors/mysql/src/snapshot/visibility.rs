//! A commit is in the binlog before readers see it. This waits until they see all that the binlog has now.

use std::time::Duration;

use pipeline_api::{Code, Error, Result};

use crate::client::errors::{self, DATABASE_ACCESS_DENIED, NO_SUCH_TABLE, TABLE_ACCESS_DENIED};
use crate::client::{Session, Statement};
use crate::position::{GtidSet, ordinal};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSE: Duration = Duration::from_millis(200);

/// Finds the locks of commits. It also finds this query's own lock, which shows that the instrument is on.
const COMMIT_LOCKS: &str = "SELECT OBJECT_TYPE, CONCAT_WS(':', OWNER_THREAD_ID, OWNER_EVENT_ID, OBJECT_INSTANCE_BEGIN) \
    FROM performance_schema.metadata_locks WHERE LOCK_STATUS = 'GRANTED' \
    AND (OBJECT_TYPE = 'COMMIT' AND LOCK_TYPE = 'INTENTION_EXCLUSIVE' OR OBJECT_NAME = 'metadata_locks')";

/// Returns an ordinal before which every commit is visible. On MySQL without the grant on the performance schema, this
/// waits only for the commits in `logged`, and returns `None`.
pub async fn await_commits(session: &mut Session, logged: Option<&GtidSet>) -> Result<Option<u64>> {
    let head = session.head().await?.ordinal();
    let mut backoff = Backoff { pause: FIRST_PAUSE };

    if session.is_mariadb() {
        while view_position(session).await? < head {
            backoff.pause().await;
        }
        return Ok(Some(head));
    }

    // Later polls only strike committers off, so that new ones cannot prolong the wait.
    if let Some(mut awaited) = committers(session).await? {
        while !awaited.is_empty() {
            backoff.pause().await;
            let current = committers(session).await?.unwrap_or_default();
            awaited.retain(|committer| current.contains(committer));
        }
        return Ok(Some(head));
    }

    let Some(logged) = logged else {
        let message = "a snapshot needs GTIDs, or SELECT on performance_schema.metadata_locks";
        return Err(Error::new(Code::PermissionDenied, message));
    };
    session.execute(Statement::frequent(format!("DO WAIT_FOR_EXECUTED_GTID_SET('{logged}')"))).await?;
    Ok(None)
}

/// On MariaDB, the ordinal of the session's view. Outside a transaction, it is that of the last visible commit.
pub async fn view_position(session: &mut Session) -> Result<u64> {
    let status: Vec<(String, String)> =
        session.rows(Statement::frequent("SHOW STATUS LIKE 'binlog_snapshot_%'")).await?;
    let value = |suffix| status.iter().find(|(name, _)| name.ends_with(suffix)).map_or("", |(_, value)| value);
    Ok(ordinal(value("file"), value("position").parse().unwrap_or(0)))
}

/// Whether MySQL tells this user which sessions are committing.
pub async fn can_see_committers(session: &mut Session) -> Result<bool> {
    Ok(committers(session).await?.is_some())
}

/// The sessions that are between their binlog write and the end of their commit, or `None` if the server does not tell.
async fn committers(session: &mut Session) -> Result<Option<Vec<String>>> {
    let rows = match session.query_without_deadline(Statement::frequent(COMMIT_LOCKS)).await {
        Ok(rows) => rows,
        Err(error) if errors::is_any(&error, &[DATABASE_ACCESS_DENIED, TABLE_ACCESS_DENIED, NO_SUCH_TABLE]) => {
            return Ok(None);
        }
        Err(error) => return Err(session.error(error)),
    };

    let mut committers = Vec::new();
    let mut is_instrument_on = false;
    for (object_type, owner) in session.parse_rows::<(String, String)>(rows)? {
        if object_type == "COMMIT" {
            committers.push(owner);
        } else {
            is_instrument_on = true;
        }
    }
    Ok(is_instrument_on.then_some(committers))
}

/// Paces the polls of one wait, with pauses that double.
struct Backoff {
    pause: Duration,
}

impl Backoff {
    async fn pause(&mut self) {
        tokio::time::sleep(self.pause).await;
        self.pause = MAX_PAUSE.min(2 * self.pause);
    }
}
