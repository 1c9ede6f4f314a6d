//! Finds, creates, copies, advances and drops replication slots.

use std::time::{Duration, Instant};

use pipeline_api::{Code, Error, Problem, Result, Warning};
use serde::Deserialize;

use crate::client::{Session, Statement, locks, sql};
use crate::config::PostgresConfig;
use crate::lsn::Lsn;

/// How long the creation of a slot may take before the first warning, and between later ones.
const FIRST_WARNING_AFTER: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

/// How often a drop looks whether the server has released the slot, and how long it pauses in between.
const DROP_ATTEMPTS: usize = 100;
const DROP_PAUSE: Duration = Duration::from_millis(100);

/// A row of `pg_replication_slots`.
#[derive(Deserialize)]
pub struct Slot {
    name: String,
    plugin: Option<String>,
    database: Option<String>,
    /// The position from which the slot gives the log. It is `None` while the slot is being created.
    pub confirmed: Option<Lsn>,
    wal_status: Option<String>,
    /// Why the slot is lost. Servers before version 17 do not say.
    invalidation_reason: Option<String>,
    /// The server process that is reading the slot.
    pub active_pid: Option<i32>,
    /// How many more bytes of WAL may be written before the slot is lost.
    safe_wal_size: Option<i64>,
    retained_wal_size: Option<i64>,
}

impl Slot {
    pub fn is_lost(&self) -> bool {
        self.wal_status.as_deref() == Some("lost")
    }

    /// Says what has happened to a slot that is lost.
    pub fn describe_loss(&self) -> String {
        let name = &self.name;
        match self.invalidation_reason.as_deref() {
            None | Some("wal_removed") => format!("slot {name} has lost its WAL to `max_slot_wal_keep_size`"),
            Some("idle_timeout") => format!("slot {name} was unused for longer than `idle_replication_slot_timeout`"),
            Some(reason) => format!("the server has invalidated slot {name}, for the reason {reason}"),
        }
    }

    /// Why a pipeline with no position cannot start from this slot, if it cannot.
    pub fn adoption_problem(&self, config: &PostgresConfig) -> Option<Problem> {
        let cause = if self.database.as_ref() != Some(&config.server.database) {
            "belongs to another database"
        } else if self.plugin.as_deref() != Some("pgoutput") {
            "does not use pgoutput"
        } else if self.is_lost() {
            "has lost its WAL"
        } else {
            return None;
        };
        let name = &self.name;
        let fix =
            format!("choose another `slot.name`, or if nothing needs it: SELECT pg_drop_replication_slot('{name}');");
        Some(Problem::error(format!("slot {name} {cause}")).fix(fix))
    }

    /// What `status` says of a slot that is lost, or soon will be.
    pub fn status_warning(&self) -> Option<String> {
        if self.is_lost() {
            return Some(self.describe_loss());
        }
        self.nearly_lost().map(|warning| warning.message)
    }

    /// A warning, once the slot keeps more than half of the WAL that it may.
    pub fn nearly_lost(&self) -> Option<Problem> {
        let safe_bytes = self.safe_wal_size?;
        if safe_bytes >= self.retained_wal_size? {
            return None;
        }
        let message = format!("slot {} will be lost after {} MB more of WAL", self.name, safe_bytes.max(0) >> 20);
        let fix = "raise `max_slot_wal_keep_size`, or let the pipeline catch up";
        Some(Problem::warning(Warning::SlotNearlyLost, message).fix(fix))
    }
}

pub async fn find(session: &Session, name: &str) -> Result<Option<Slot>> {
    let end = sql::log_end("pg_current_wal_lsn()");
    let query = format!("
        SELECT slot_name AS name, plugin, database, confirmed_flush_lsn AS confirmed, wal_status, active_pid, safe_wal_size,
               ({end} - restart_lsn)::int8 AS retained_wal_size,
               to_jsonb(slots) ->> 'invalidation_reason' AS invalidation_reason
        FROM pg_replication_slots slots WHERE slot_name = $1");
    Ok(session.select(Statement::frequent(query), &[&name]).await?.pop())
}

/// A transaction that is no later than any which the slot has yet to give.
pub async fn oldest_transaction(session: &Session, name: &str) -> Result<Option<u32>> {
    let query = "SELECT max(catalog_xmin::text::int8) FROM pg_replication_slots WHERE slot_name = $1";
    Ok(session.value::<Option<i64>>(query, &[&name]).await?.map(|id| id as u32))
}

/// Creates the pipeline's slot, and returns the position from which it gives the log.
pub async fn create(session: &Session, config: &PostgresConfig) -> Result<Lsn> {
    let name = &config.slot;
    tracing::info!("creating slot {name}");
    let started = Instant::now();

    // The creation waits for open transactions. It holds no table's lock meanwhile, so it needs no timeout.
    let creator = Session::connect(&config.server).await?;
    creator.execute("SET lock_timeout = 0").await?;
    let query = "SELECT lsn::text FROM pg_create_logical_replication_slot($1, 'pgoutput')";
    let mut creation = std::pin::pin!(async { creator.value::<String>(query, &[&name]).await });

    let mut until_warning = FIRST_WARNING_AFTER;
    loop {
        if let Ok(created) = tokio::time::timeout(until_warning, &mut creation).await {
            let start: Lsn = created?.parse()?;
            tracing::debug!("created slot {name} at {start} in {:?}", started.elapsed());
            return Ok(start);
        }
        let awaited = match session.is_standby {
            true => {
                "the primary to log its open transactions. If it is idle, run there: SELECT pg_log_standby_snapshot();"
                    .to_owned()
            }
            false => locks::open_transactions(session).await?,
        };
        tracing::warn!("the creation of slot {name} waits for {awaited}");
        until_warning = WARNING_INTERVAL;
    }
}

/// An error if a prepared transaction would keep a new slot waiting. Such a transaction has no session, so it never ends
/// by itself.
pub async fn find_prepared_transaction(session: &Session, name: &str) -> Result<Option<Problem>> {
    if prepared_transaction_older_than(session, Duration::ZERO).await?.is_none() {
        return Ok(None);
    }

    // A transaction that is only in the middle of its two-phase commit is gone after a moment.
    let grace = Duration::from_secs(1);
    tokio::time::sleep(grace).await;
    let Some(gid) = prepared_transaction_older_than(session, grace).await? else { return Ok(None) };

    let gid = sql::literal(&gid);
    let problem = Problem::error(format!("slot {name} cannot be created while prepared transaction {gid} is open"))
        .fix(format!("in its database: COMMIT PREPARED {gid}; or ROLLBACK PREPARED {gid};"));
    Ok(Some(problem.about_writing().with_code(Code::Busy)))
}

async fn prepared_transaction_older_than(session: &Session, age: Duration) -> Result<Option<String>> {
    let query = "SELECT min(gid) FROM pg_prepared_xacts WHERE prepared < clock_timestamp() - make_interval(secs => $1)";
    session.value(query, &[&age.as_secs_f64()]).await
}

/// Makes a new slot that gives the log from the same position as an existing one.
pub async fn copy(session: &Session, from: &str, to: &str) -> Result<()> {
    tracing::debug!("copying slot {from} to {to}");
    session.query("SELECT pg_copy_logical_replication_slot($1, $2, false)", &[&from, &to]).await?;
    Ok(())
}

/// Releases the log before `position`. No stream may be reading the slot.
pub async fn advance(session: &Session, name: &str, position: Lsn) -> Result<()> {
    tracing::debug!("advancing slot {name} to {position}");
    let query = "SELECT pg_replication_slot_advance(slot_name, $2::text::pg_lsn)::text FROM pg_replication_slots
                 WHERE slot_name = $1 AND confirmed_flush_lsn < $2::text::pg_lsn";
    session.query(query, &[&name, &position.to_string()]).await?;
    Ok(())
}

/// Drops the slot if it exists. If it is being read, this first waits for the server to release it.
pub async fn drop(session: &Session, name: &str) -> Result<()> {
    for _ in 0..DROP_ATTEMPTS {
        let Some(slot) = find(session, name).await? else { return Ok(()) };
        if slot.active_pid.is_none() {
            tracing::debug!("dropping slot {name}");
            session.query("SELECT pg_drop_replication_slot($1)", &[&name]).await?;
            return Ok(());
        }
        tokio::time::sleep(DROP_PAUSE).await;
    }
    Err(Error::new(Code::Busy, format!("slot {name} cannot be dropped while it is in use")))
}

/// Ends a connection of this pipeline's that still has the slot, as a half-open or frozen one does. The caller must own
/// the pipeline's state.
pub async fn evict_predecessor(session: &Session, config: &PostgresConfig) -> Result<()> {
    let query = "SELECT pg_terminate_backend(pid, 5000) FROM pg_replication_slots JOIN pg_stat_activity ON pid = active_pid
                 WHERE slot_name = $1 AND application_name = current_setting('application_name') AND usename = session_user";
    session.query(query, &[&config.slot]).await?;
    Ok(())
}
