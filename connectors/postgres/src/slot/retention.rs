//! The WAL that a pipeline makes the server keep: how much, for savepoints, and no more after a teardown.
//!
//! **Crashes.** A rewind drops the slot and copies a savepoint's in its place. The checkpoint that asks for it is stored
//! first, so it is repeated until it has been done.

use pipeline_api::{Error, LogStatus, Problem, Result, SourceConfig, SourceState, now_micros};
use serde::Deserialize;

use crate::client::Session;
use crate::config::PostgresConfig;
use crate::publication;
use crate::slot;
use crate::state::{Position, State};

#[derive(Deserialize)]
struct Retained {
    name: String,
    bytes: Option<u64>,
}

/// The slots of savepoints have this name, and then a time.
fn kept_prefix(config: &PostgresConfig) -> String {
    format!("{:.30}_{:08x}_sp", config.slot, crc32fast::hash(config.slot.as_bytes()))
}

/// The pipeline's own slot, and those of its savepoints.
async fn slots(session: &Session, config: &PostgresConfig) -> Result<Vec<Retained>> {
    let query = "SELECT slot_name AS name, GREATEST(pg_current_wal_lsn() - restart_lsn, 0)::int8 AS bytes FROM pg_replication_slots
                 WHERE database = current_database() AND (slot_name = $1 OR starts_with(slot_name, $2)) ORDER BY 1";
    session.select(query, &[&config.slot, &kept_prefix(config)]).await
}

pub async fn log_status(config: &PostgresConfig, position: &serde_json::Value) -> Result<LogStatus> {
    let session = Session::connect(&config.server).await?;
    let end = slot::log_end(&session).await?;
    let mut status = LogStatus::default();
    status.lag_bytes = Option::<Position>::deserialize(position)?.map(|position| end.0.saturating_sub(position.lsn.0));
    let slots = slots(&session, config).await?;
    if status.lag_bytes.is_some() && !config.is_bounded() && slots.iter().all(|slot| slot.name != config.slot) {
        status.warnings.push(format!("slot {} is gone, and with it the changes since the checkpoint", config.slot));
    }
    status
        .warnings
        .extend(crate::slot::failover::absent_standby(&session, config).await?.map(|problem| problem.message));
    for Retained { name, bytes } in slots {
        let warning = slot::find(&session, &name).await?.and_then(|slot| slot.danger(&name));
        status.warnings.extend(warning);
        status.retained.insert(format!("slot {name}"), bytes.unwrap_or(0));
    }
    Ok(status)
}

pub async fn copy_slot(session: &Session, from: &str, to: &str) -> Result<()> {
    session.query("SELECT pg_copy_logical_replication_slot($1, $2, false)", &[&from, &to]).await.map(drop)
}

pub async fn keep_log(config: &PostgresConfig) -> Result<String> {
    let name = format!("{}{}", kept_prefix(config), now_micros() / 1000);
    copy_slot(&Session::connect(&config.server).await?, &config.slot, &name).await.map(|()| name)
}

pub async fn rewind(config: &PostgresConfig, saved: &SourceState, kept: Option<&str>, applies: bool) -> Result<()> {
    let Some(state) = State::load(saved)? else { return Ok(()) };
    let session = Session::connect(&config.server).await?;
    let Some(gap) = slot::find_gap(&session, config, &config.slot, &state).await? else { return Ok(()) };
    let Some(kept) = kept else {
        return Err(Problem {
            fix: Some("only a savepoint that was taken with `--keep-log` can be rewound to".to_owned()),
            ..gap
        }
        .into());
    };
    if let Some(gap) = slot::find_gap(&session, config, kept, &state).await? {
        return Err(Error::fatal(gap.message));
    }
    if applies {
        slot::evict_predecessor(&session, config).await?;
        slot::drop(&session, &config.slot).await?;
        copy_slot(&session, kept, &config.slot).await?;
    }
    Ok(())
}

pub async fn tear_down(config: &PostgresConfig, saved: &SourceState, applies: bool) -> Result<Vec<String>> {
    let session = Session::connect(&config.server).await?;
    let state = State::load(saved)?;
    let mut removed = Vec::new();
    let is = slot::origin(&session, config).await?;
    if let Some(was) = state.as_ref().map(|state| &state.details.origin).filter(|was| **was != is) {
        return Err(Error::fatal(format!(
            "the state is of slot {} and publication {} in database {} of system {}. Name those in the file, so that they are what is dropped",
            was.slot, was.publication, was.database, was.system
        )));
    }
    let is_made = state.map_or(!config.slot_is_named, |state| state.details.made_slot);
    let slots = slots(&session, config).await?;
    for Retained { name, .. } in slots.iter().filter(|slot| is_made || slot.name != config.slot) {
        if let Some(pid) = slot::find(&session, name).await?.and_then(|slot| slot.active_pid).filter(|_| !applies) {
            return Err(Error::fatal(format!(
                "slot {name} is in use by server process {pid}. Stop what reads it first"
            )));
        }
        if applies {
            slot::drop(&session, name).await?;
        }
        removed.push(format!("slot {name}"));
    }
    if !is_made && slots.iter().any(|slot| slot.name == config.slot) {
        // Its publication stays with it, since the slot cannot be read without.
        if !applies {
            tracing::warn!(
                "slot {} was not made by this pipeline. It stays, and makes the server keep WAL",
                config.slot
            );
        }
    } else if publication::find(&session, config).await?.is_some_and(|publication| publication.is_ours) {
        if applies {
            publication::drop_if_ours(&session, config).await?;
        }
        removed.push(format!("publication {}", config.publication));
    }
    Ok(removed)
}
