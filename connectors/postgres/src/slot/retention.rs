//! The WAL that a pipeline makes the server keep: how much it is, and the extra slots that keep it for savepoints.
//!
//! **Crashes.** A rewind drops the slot, and copies a savepoint's slot in its place. The checkpoint that asks for the
//! rewind is stored first, so the rewind is repeated until it has been done.

use pipeline_api::{Error, LogStatus, Result, SourceState, now_micros};
use serde::Deserialize;

use super::{continuity, failover, lifecycle};
use crate::client::{Session, sql};
use crate::config::{PostgresConfig, Startup};
use crate::state::{Position, State};

#[derive(Deserialize)]
pub struct RetainedWal {
    pub slot: String,
    bytes: Option<u64>,
}

/// The name of a savepoint's slot is this prefix, followed by a time.
fn savepoint_slot_prefix(config: &PostgresConfig) -> String {
    format!("{:.30}_{:08x}_sp", config.slot, crc32fast::hash(config.slot.as_bytes()))
}

/// Lists the pipeline's own slot, and those of its savepoints.
pub async fn list_slots(session: &Session, config: &PostgresConfig) -> Result<Vec<RetainedWal>> {
    let end = sql::log_end("pg_current_wal_lsn()");
    let query = format!(
        "
        SELECT slot_name AS slot, GREATEST({end} - restart_lsn, 0)::int8 AS bytes FROM pg_replication_slots
        WHERE database = current_database() AND (slot_name = $1 OR starts_with(slot_name, $2)) ORDER BY 1"
    );
    session.select(query, &[&config.slot, &savepoint_slot_prefix(config)]).await
}

pub async fn log_status(config: &PostgresConfig, position: &serde_json::Value) -> Result<LogStatus> {
    let session = Session::connect(&config.server).await?;
    let end = session.log_end().await?;
    let position = Option::<Position>::deserialize(position)?;
    let lag_bytes = position.map(|position| end.0.saturating_sub(position.lsn.0));
    let mut status = LogStatus { lag_bytes, ..LogStatus::default() };

    let slots = list_slots(&session, config).await?;
    let needs_slot = lag_bytes.is_some() && config.startup != Startup::Snapshot;
    if needs_slot && slots.iter().all(|retained| retained.slot != config.slot) {
        status.warnings.push(format!("slot {} is gone, and with it the changes since the checkpoint", config.slot));
    }
    if let Some(problem) = failover::absent_standby(&session, config).await? {
        status.warnings.push(problem.message);
    }

    for retained in slots {
        let slot = lifecycle::find(&session, &retained.slot).await?;
        if let Some(warning) = slot.and_then(|slot| slot.status_warning()) {
            status.warnings.push(warning);
        }
        status.retained.insert(format!("slot {}", retained.slot), retained.bytes.unwrap_or(0));
    }
    Ok(status)
}

/// Copies the pipeline's slot for a savepoint, and returns the name of the copy.
pub async fn keep_log(config: &PostgresConfig) -> Result<String> {
    let name = format!("{}{}", savepoint_slot_prefix(config), now_micros() / 1000);
    let session = Session::connect(&config.server).await?;
    lifecycle::copy(&session, &config.slot, &name).await?;
    Ok(name)
}

/// Fails if [`rewind`] would. It changes nothing.
pub async fn check_rewind(config: &PostgresConfig, saved: &SourceState, kept_slot: Option<&str>) -> Result<()> {
    let Some(state) = State::load(saved)? else { return Ok(()) };
    let session = Session::connect(&config.server).await?;
    slot_to_restore(&session, config, &state, kept_slot).await?;
    Ok(())
}

/// Makes the pipeline's slot give the log from `saved` again.
pub async fn rewind(config: &PostgresConfig, saved: &SourceState, kept_slot: Option<&str>) -> Result<()> {
    let Some(state) = State::load(saved)? else { return Ok(()) };
    let session = Session::connect(&config.server).await?;
    let Some(kept_slot) = slot_to_restore(&session, config, &state, kept_slot).await? else { return Ok(()) };

    lifecycle::evict_predecessor(&session, config).await?;
    lifecycle::drop(&session, &config.slot).await?;
    lifecycle::copy(&session, kept_slot, &config.slot).await
}

/// The slot that must replace the pipeline's own, or `None` if that still reaches back to `state`. It fails if neither does.
async fn slot_to_restore<'a>(
    session: &Session,
    config: &PostgresConfig,
    state: &State,
    kept_slot: Option<&'a str>,
) -> Result<Option<&'a str>> {
    let Some(gap) = continuity::find_gap(session, config, &config.slot, state).await? else { return Ok(None) };
    let Some(kept_slot) = kept_slot else {
        return Err(gap.fix("only a savepoint that was taken with `--keep-log` can be rewound to").into());
    };
    match continuity::find_gap(session, config, kept_slot, state).await? {
        Some(gap) => Err(Error::new(gap.code, gap.message)),
        None => Ok(Some(kept_slot)),
    }
}
