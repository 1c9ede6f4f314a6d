//! Ends a read when another session has waited half a second for its lock, so that no read holds up an application.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use pipeline_api::{Result, TableId};
use tokio_util::task::AbortOnDropHandle;

use crate::client::{Session, Statement};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Finds a server process that has waited half a second for the process `$1`.
const FIND_WAITER: &str = "
    SELECT min(pid) FROM pg_locks WHERE CASE WHEN NOT granted AND waitstart < clock_timestamp() - interval '0.5 s'
    THEN $1 = ANY (pg_blocking_pids(pid)) END";

/// Watches over one read, until it is finished or dropped.
pub struct LockGuard {
    /// Whichever comes first sets this: the end of the read, or the guard's decision to terminate it.
    is_decided: Arc<AtomicBool>,
    _task: AbortOnDropHandle<Result<()>>,
}

impl LockGuard {
    /// `reader_pid` is the server process that runs the read.
    pub fn start(session: Arc<Session>, reader_pid: i32, table: TableId) -> Self {
        let is_decided = Arc::new(AtomicBool::new(false));
        let task = tokio::spawn(terminate_when_blocking(session, reader_pid, table, is_decided.clone()));
        Self { is_decided, _task: AbortOnDropHandle::new(task) }
    }

    /// Returns whether the guard has decided to terminate the read. If so, the read's connection cannot be used again.
    pub fn finish(self) -> bool {
        self.is_decided.swap(true, Ordering::AcqRel)
    }
}

async fn terminate_when_blocking(
    session: Arc<Session>,
    reader_pid: i32,
    table: TableId,
    is_decided: Arc<AtomicBool>,
) -> Result<()> {
    let waiter = loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let waiter: Option<i32> = session.value(Statement::frequent(FIND_WAITER), &[&reader_pid]).await?;
        if let Some(waiter) = waiter {
            break waiter;
        }
    };

    let has_read_ended = is_decided.swap(true, Ordering::AcqRel);
    if !has_read_ended {
        tracing::warn!("a read of {table} gives way to server process {waiter}, and will start again");
        // A cancel request would not reach a process that is blocked in sending its rows.
        session.query("SELECT pg_terminate_backend($1)", &[&reader_pid]).await?;
    }
    Ok(())
}
