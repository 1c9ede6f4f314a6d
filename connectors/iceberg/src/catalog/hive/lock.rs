//! The metastore's exclusive lock on a table, which Iceberg's other writers take too. Hive 3.1 has no conditional
//! change, so the lock is all that keeps two commits apart there.
//!
//! **Invariant.** A change is sent within [`SEND_WINDOW`] of a sign of life that the metastore has noted for the lock.
//! The lock is then kept until the change has been answered, or until it is [`ABANDONED_AFTER_MS`] old.
//!
//! **Crashes.** A lock outlives its holder, and many metastores never time one out. So a pipeline that waits releases
//! any pipeline's lock whose last sign of life is that old, by the metastore's own clock. Other programs' locks are
//! left alone.
//!
//! **What remains.** A change that is held up for the rest of that time, in a frozen process, on its way or in the
//! metastore, lands without the lock. A metastore that has the conditional change refuses it. In another it may replace a
//! later commit. The table's marker shows that only if the commit was a pipeline's.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_api::{Code, Error, Result};

use super::client::{HiveClient, Reply, incomplete_reply};
use super::thrift::{Struct, Value};
use crate::catalog::metastore::Name;

/// The user that owns the pipeline's locks and tables.
pub const USER: &str = "pipeline";
/// This marks the locks whose holders keep the invariant.
const AGENT: &str = "pipeline-iceberg-commit";

const SEND_WINDOW: Duration = Duration::from_secs(10);
const ABANDONED_AFTER_MS: i64 = 30_000;
const MOST_SILENCE: Duration = Duration::from_secs(25);
const MOST_WAIT: Duration = Duration::from_secs(45);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Hive's `LockType.EXCLUSIVE`, `LockLevel.TABLE`, `DataOperationType.NO_TXN` and `LockState.ACQUIRED`.
const EXCLUSIVE: i32 = 3;
const TABLE_LEVEL: i32 = 2;
const NO_TRANSACTION: i32 = 6;
const ACQUIRED: i64 = 1;

/// A lock that is dropped is released in the background, unless a change under it may still land.
pub struct TableLock {
    client: Arc<HiveClient>,
    id: i64,
    /// The metastore has noted a sign of life for the lock since this moment.
    confirmed_at: Instant,
    releases_on_drop: bool,
}

/// A lock as the metastore lists it.
struct ListedLock {
    id: i64,
    last_sign_of_life_ms: i64,
    is_pipelines: bool,
    holder: String,
}

impl ListedLock {
    /// Reads Hive's `ShowLocksResponseElement`.
    fn read(value: &Value) -> Option<Self> {
        let fields = value.as_struct()?;
        Some(Self {
            id: fields.integer(1)?,
            last_sign_of_life_ms: fields.integer(8)?,
            is_pipelines: fields.text(13) == Some(AGENT),
            holder: format!("{:.80} on {:.80}", fields.text(10).unwrap_or("?"), fields.text(11).unwrap_or("?")),
        })
    }
}

impl TableLock {
    /// Waits in line for the lock.
    pub async fn acquire(client: &Arc<HiveClient>, name: &Name) -> Result<Self> {
        let started = Instant::now();
        let mut response = client.call("lock", lock_request(name)).await?.returned()?;
        let id = response.integer(1).ok_or_else(|| incomplete_reply("lock"))?;
        let mut lock = Self { client: client.clone(), id, confirmed_at: started, releases_on_drop: true };

        let mut pause = FIRST_PAUSE;
        while response.integer(2) != Some(ACQUIRED) {
            let holder = lock.release_abandoned(name).await?;
            if started.elapsed() > MOST_WAIT {
                let holder = holder.unwrap_or_else(|| "a lock on its database".to_owned());
                let error = Error::new(Code::Busy, format!("{name} is locked in the Hive metastore, by {holder}"));
                return Err(error.with_fix("if that program has ended, release its lock in the metastore"));
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);

            // A check counts as a sign of life.
            let asked_at = Instant::now();
            response = client.call("check_lock", naming_lock(id)).await?.returned().map_err(lost)?;
            lock.confirm(asked_at)?;
        }
        Ok(lock)
    }

    /// A lock that has been silent for too long is given up, since a waiter may be about to release it.
    fn confirm(&mut self, asked_at: Instant) -> Result<()> {
        if self.confirmed_at.elapsed() > MOST_SILENCE {
            return Err(Error::new(Code::Busy, "the Hive metastore was too slow to keep a lock"));
        }
        self.confirmed_at = asked_at;
        Ok(())
    }

    /// Releases the locks that pipelines have abandoned on the table. Returns who else is first in line, in words.
    async fn release_abandoned(&self, name: &Name) -> Result<Option<String>> {
        let request = Struct::of([(1, Value::text(&name.database)), (2, Value::text(&name.table))]);
        let response = self.client.call("show_locks", Struct::of([(1, Value::Struct(request))])).await?.returned()?;
        let mut locks: Vec<ListedLock> = response.items(1).iter().filter_map(ListedLock::read).collect();
        locks.sort_by_key(|listed| listed.id);

        // Our own last sign of life tells the time on the metastore's clock.
        let now_ms = locks.iter().find(|listed| listed.id == self.id).map_or(0, |own| own.last_sign_of_life_ms);
        let mut first = None;
        for listed in locks {
            if listed.is_pipelines && now_ms.saturating_sub(listed.last_sign_of_life_ms) > ABANDONED_AFTER_MS {
                tracing::info!("releasing lock {} on {name} in the Hive metastore, which a run has left", listed.id);
                unlock(&self.client, listed.id).await;
            } else if listed.id != self.id && first.is_none() {
                first = Some(format!("lock {} of {}", listed.id, listed.holder));
            }
        }
        Ok(first)
    }

    /// Makes a call that changes the table.
    pub async fn change(&mut self, method: &'static str, arguments: Struct) -> Result<Reply> {
        if self.confirmed_at.elapsed() > SEND_WINDOW / 2 {
            let asked_at = Instant::now();
            self.client.call("heartbeat", naming_lock(self.id)).await?.checked().map_err(lost)?;
            self.confirm(asked_at)?;
        }

        self.releases_on_drop = false;
        let reply = self.client.call_before(Some(self.confirmed_at + SEND_WINDOW), method, arguments).await?;
        self.releases_on_drop = true;
        Ok(reply)
    }

    /// The caller must know that no change under the lock can still land.
    pub async fn release(mut self) {
        unlock(&self.client, self.id).await;
        self.releases_on_drop = false;
    }
}

impl Drop for TableLock {
    fn drop(&mut self) {
        if self.releases_on_drop
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let client = self.client.clone();
            let id = self.id;
            runtime.spawn(async move { unlock(&client, id).await });
        }
    }
}

/// A failure is only logged, since the lock then counts as abandoned in time.
async fn unlock(client: &HiveClient, id: i64) {
    if let Err(error) = client.call("unlock", naming_lock(id)).await.and_then(Reply::checked) {
        tracing::warn!("cannot release lock {id} in the Hive metastore: {}", error.message());
    }
}

/// The metastore no longer knows the lock, because someone has taken it for abandoned.
fn lost(error: Error) -> Error {
    Error::new(Code::Conflict, error.message())
}

/// The arguments of the calls whose request starts with a lock's id.
fn naming_lock(id: i64) -> Struct {
    Struct::of([(1, Value::Struct(Struct::of([(1, Value::long(id))])))])
}

/// The arguments of `lock`: Hive's `LockRequest`, with one `LockComponent`.
fn lock_request(name: &Name) -> Struct {
    let component = Struct::of([
        (1, Value::int(EXCLUSIVE)),
        (2, Value::int(TABLE_LEVEL)),
        (3, Value::text(&name.database)),
        (4, Value::text(&name.table)),
        (6, Value::int(NO_TRANSACTION)),
    ]);
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "unknown".to_owned());
    let request = Struct::of([
        (1, Value::structs(vec![component])),
        (3, Value::text(USER)),
        (4, Value::text(&host)),
        (5, Value::text(AGENT)),
    ]);
    Struct::of([(1, Value::Struct(request))])
}
