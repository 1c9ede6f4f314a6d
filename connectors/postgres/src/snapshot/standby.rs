//! What a read needs on a standby, which shows neither the locks of writers nor which transactions are open.

use std::time::Duration;

use pipeline_api::{Result, TableId};

use super::backoff::Backoff;
use crate::client::{Session, Statement};
use crate::lsn::Lsn;

pub const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// A snapshot's `xmax` follows the last transaction that has ended, and its age tells how many have begun since.
const NEXT_TRANSACTION: &str =
    "SELECT xmax::text::int8 + age(xmax::xid) FROM pg_snapshot_xmax(pg_current_snapshot()) xmax";
const HAVE_ENDED_BEFORE: &str = "SELECT pg_snapshot_xmin(pg_current_snapshot())::text::int8 >= $1";

/// Waits until the commits before `position` are visible. The log skips those of a new table, and leaves them to its read.
pub async fn await_replay(session: &Session, table: &TableId, position: Lsn) -> Result<()> {
    let mut backoff = Backoff::start();
    while replayed(session).await? < position {
        backoff.pause(&format!("the copy of {table} waits for the standby to replay what it has received")).await;
    }
    Ok(())
}

/// Waits until every transaction that is open on the primary now has ended. `waiter` names who waits, for the log.
pub async fn await_open_transactions(session: &Session, waiter: &str) -> Result<()> {
    let next: i64 = session.value(Statement::frequent(NEXT_TRANSACTION), &[]).await?;
    let mut backoff = Backoff::start();
    while !session.value::<bool>(Statement::frequent(HAVE_ENDED_BEFORE), &[&next]).await? {
        backoff.pause(&format!("{waiter} waits for the transactions that are open on the primary")).await;
    }
    Ok(())
}

/// Every commit before this position is visible.
pub async fn replayed(session: &Session) -> Result<Lsn> {
    session.value::<String>(Statement::frequent("SELECT pg_last_wal_replay_lsn()::text"), &[]).await?.parse()
}

/// A view that tells exactly which transactions an MVCC snapshot sees, if there is one. The snapshot must have been
/// taken after the standby had `replayed` its log.
///
/// The text of a standby's snapshot lists no open transactions, so it is exact only if there is none. Otherwise the view
/// is a position, provided that nothing has arrived since that.
pub async fn exact_view(session: &Session, mvcc_snapshot: String, replayed: Lsn) -> Result<Option<String>> {
    let mut bounds = mvcc_snapshot.split(':');
    if bounds.next() == bounds.next() {
        return Ok(Some(mvcc_snapshot));
    }
    Ok((session.mark_log().await? == replayed).then(|| replayed.to_string()))
}
