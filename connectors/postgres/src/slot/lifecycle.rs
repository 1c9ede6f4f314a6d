//! The replication slot, and whether it can still give the log from a checkpoint's position.

use std::time::Duration;

use pipeline_api::{Error, Problem, Result, Warning};
use pipeline_cdc::SKIP_LOG;
use serde::Deserialize;

use crate::client::Session;
use crate::client::locks;
use crate::client::sql;
use crate::config::PostgresConfig;
use crate::lsn::Lsn;
use crate::state::{Origin, State};

#[derive(Deserialize)]
pub struct Slot {
    plugin: Option<String>,
    database: Option<String>,
    /// `None` while it is being created.
    pub confirmed: Option<Lsn>,
    wal_status: Option<String>,
    pub active_pid: Option<i32>,
    safe_wal_size: Option<i64>,
    retained_wal_size: Option<i64>,
}

pub async fn find(session: &Session, name: &str) -> Result<Option<Slot>> {
    let query = "SELECT plugin, database, confirmed_flush_lsn AS confirmed, wal_status, active_pid, safe_wal_size,
                        (pg_current_wal_lsn() - restart_lsn)::int8 AS retained_wal_size
                 FROM pg_replication_slots WHERE slot_name = $1";
    Ok(session.select(query, &[&name]).await?.pop())
}

/// Returns the position from which it gives the log.
pub async fn create(session: &Session, config: &PostgresConfig) -> Result<Lsn> {
    let name = &config.slot;
    tracing::info!("creating slot {name}");
    // It waits for transactions and holds no table's lock meanwhile, so it needs no timeout.
    let creator = Session::connect(&config.server).await?;
    creator.execute("SET lock_timeout = 0").await?;
    let query = "SELECT lsn::text FROM pg_create_logical_replication_slot($1, 'pgoutput')";
    let mut creation = std::pin::pin!(async { creator.value::<String>(query, &[&name]).await });
    let mut patience = Duration::from_secs(1);
    loop {
        if let Ok(created) = tokio::time::timeout(patience, &mut creation).await {
            return created?.parse();
        }
        tracing::warn!("the creation of slot {name} waits for {}", locks::open_transactions(session).await?);
        patience = Duration::from_secs(30);
    }
}

/// An error if a prepared transaction would keep a new slot waiting. It has no session, so nothing ends it by itself.
pub async fn find_prepared_transaction(session: &Session, name: &str) -> Result<Option<Problem>> {
    let query = "SELECT min(gid) FROM pg_prepared_xacts WHERE prepared < clock_timestamp() - make_interval(secs => $1)";
    if session.value::<Option<String>>(query, &[&0f64]).await?.is_none() {
        return Ok(None);
    }
    // One that is part of a commit under way is gone by then.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let Some(gid) = session.value::<Option<String>>(query, &[&1f64]).await? else { return Ok(None) };
    let gid = sql::literal(&gid);
    let problem = Problem::error(format!("slot {name} cannot be created while prepared transaction {gid} is open"))
        .fix(format!("in its database: COMMIT PREPARED {gid}; or ROLLBACK PREPARED {gid};"));
    Ok(Some(problem.about_writing().with_code(pipeline_api::Code::Busy)))
}

/// Releases the log before `position`. No stream may be reading the slot.
pub async fn advance(session: &Session, name: &str, position: Lsn) -> Result<()> {
    let query = "SELECT pg_replication_slot_advance(slot_name, $2::text::pg_lsn)::text FROM pg_replication_slots
                 WHERE slot_name = $1 AND confirmed_flush_lsn < $2::text::pg_lsn";
    session.query(query, &[&name, &position.to_string()]).await.map(|_| ())
}

/// Waits for the server to let go of it first.
pub async fn drop(session: &Session, name: &str) -> Result<()> {
    for _ in 0..100 {
        match find(session, name).await? {
            Some(Slot { active_pid: Some(_), .. }) => tokio::time::sleep(Duration::from_millis(100)).await,
            Some(_) => return session.query("SELECT pg_drop_replication_slot($1)", &[&name]).await.map(|_| ()),
            None => return Ok(()),
        }
    }
    Err(Error::transient(format!("slot {name} cannot be dropped while it is in use")))
}

pub async fn origin(session: &Session, config: &PostgresConfig) -> Result<Origin> {
    Ok(Origin {
        system: session.value("SELECT system_identifier::text FROM pg_control_system()", &[]).await?,
        database: config.server.database.clone(),
        slot: config.slot.clone(),
        publication: config.publication.clone(),
    })
}

pub async fn log_end(session: &Session) -> Result<Lsn> {
    session.value::<String>("SELECT pg_current_wal_insert_lsn()::text", &[]).await?.parse()
}

/// Ends a connection of this pipeline's that still holds the slot, as one that is half open or frozen does. The caller owns the state.
pub async fn evict_predecessor(session: &Session, config: &PostgresConfig) -> Result<()> {
    let query = "SELECT pg_terminate_backend(pid, 5000) FROM pg_replication_slots JOIN pg_stat_activity ON pid = active_pid
                 WHERE slot_name = $1 AND application_name = current_setting('application_name') AND usename = session_user";
    session.query(query, &[&config.slot]).await.map(|_| ())
}

/// Why the slot `name` cannot continue the log from `state`, if it cannot.
pub async fn find_gap(
    session: &Session,
    config: &PostgresConfig,
    name: &str,
    state: &State,
) -> Result<Option<Problem>> {
    let position = state.position.lsn;
    let was = &state.details.origin;
    let is = origin(session, config).await?;
    let end = log_end(session).await?;
    let cause = match find(session, name).await? {
        _ if (&was.system, &was.database) != (&is.system, &is.database) => format!(
            "the checkpoint is from database {} of system {}, and this is database {} of system {}",
            was.database, was.system, is.database, is.system
        ),
        _ if *was != is => {
            let problem = format!("the checkpoint is from slot {} and publication {}", was.slot, was.publication);
            return Ok(Some(Problem::error(problem).fix(format!("name those in the file; or {SKIP_LOG}"))));
        }
        _ if end < position => format!("the server's log ends at {end}, as after a restore or a failover"),
        None => format!("slot {name} no longer exists"),
        Some(slot) if slot.is_lost() => format!("slot {name} has lost its WAL to `max_slot_wal_keep_size`"),
        // Asked for an earlier position, the server would start at this one and say nothing.
        Some(Slot { confirmed: Some(confirmed), .. }) if confirmed > position => {
            format!("slot {name} has been advanced or made anew, and starts at {confirmed}")
        }
        Some(_) => match crate::slot::failover::divergence(session, config, state).await? {
            Some(cause) => cause,
            None => return Ok(None),
        },
    };
    Ok(Some(gap(position, &cause)))
}

pub fn gap(position: Lsn, cause: &str) -> Problem {
    Problem::error(format!("the changes after {position} cannot be read: {cause}")).fix(SKIP_LOG)
}

impl Slot {
    fn is_lost(&self) -> bool {
        self.wal_status.as_deref() == Some("lost")
    }

    /// Why a pipeline with no position cannot start from this slot, if it cannot.
    pub fn refusal(&self, config: &PostgresConfig) -> Option<Problem> {
        let name = &config.slot;
        let cause = if self.database.as_ref() != Some(&config.server.database) {
            "belongs to another database"
        } else if self.plugin.as_deref() != Some("pgoutput") {
            "does not use pgoutput"
        } else if self.is_lost() {
            "has lost its WAL"
        } else {
            return None;
        };
        let fix =
            format!("choose another `slot.name`, or if nothing needs it: SELECT pg_drop_replication_slot('{name}');");
        Some(Problem::error(format!("slot {name} {cause}")).fix(fix))
    }

    /// For `status`.
    pub fn danger(&self, name: &str) -> Option<String> {
        let lost = self.is_lost().then(|| format!("slot {name} has lost its WAL to `max_slot_wal_keep_size`"));
        lost.or_else(|| self.nearly_lost(name).map(|warning| warning.message))
    }

    /// A warning, once it keeps more than half of the WAL that it may.
    pub fn nearly_lost(&self, name: &str) -> Option<Problem> {
        let safe = self.safe_wal_size.filter(|&safe| Some(safe) < self.retained_wal_size)?;
        let warning = format!("slot {name} will be lost after {} MB more of WAL", safe.max(0) >> 20);
        Some(
            Problem::warning(Warning::SlotNearlyLost, warning)
                .fix("raise `max_slot_wal_keep_size`, or let the pipeline catch up"),
        )
    }
}
