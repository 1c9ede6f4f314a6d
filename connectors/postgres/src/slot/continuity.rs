//! Tells whether a slot can still give the log from a checkpoint's position.

use pipeline_api::{Code, Problem, Result};
use pipeline_cdc::SKIP_LOG;

use super::failover;
use super::lifecycle::{self, Slot};
use crate::client::Session;
use crate::config::PostgresConfig;
use crate::lsn::Lsn;
use crate::state::{Origin, State};

/// Where the log would come from now, by the file and the server.
pub async fn origin(session: &Session, config: &PostgresConfig) -> Result<Origin> {
    Ok(Origin {
        system: session.value("SELECT system_identifier::text FROM pg_control_system()", &[]).await?,
        database: config.server.database.clone(),
        slot: config.slot.clone(),
        publication: config.publication.clone(),
    })
}

/// Why the slot `name` cannot continue the log from `state`, if it cannot.
pub async fn find_gap(
    session: &Session,
    config: &PostgresConfig,
    name: &str,
    state: &State,
) -> Result<Option<Problem>> {
    let position = state.position.lsn;
    let stored = &state.details.origin;
    let current = origin(session, config).await?;
    let end = session.log_end().await?;
    let slot = lifecycle::find(session, name).await?;

    if stored.system != current.system || stored.database != current.database {
        let cause = format!(
            "the checkpoint is from database {} of system {}, and this is database {} of system {}",
            stored.database, stored.system, current.database, current.system
        );
        return Ok(Some(log_lost(position, &cause)));
    }
    if *stored != current {
        let message = format!("the checkpoint is from slot {} and publication {}", stored.slot, stored.publication);
        let fix = format!("name those in the file; or {SKIP_LOG}");
        return Ok(Some(Problem::error(message).fix(fix).with_code(Code::StateMismatch)));
    }

    if session.is_standby && end < position && slot.is_some() {
        let message = format!("the standby has replayed its log only up to {end}, and the checkpoint is at {position}");
        return Ok(Some(Problem::error(message).fix("let it catch up").with_code(Code::Busy)));
    }

    let cause = match slot {
        _ if end < position => Some(format!("the server's log ends at {end}, as after a restore or a failover")),
        None => Some(format!("slot {name} no longer exists")),
        Some(slot) if slot.is_lost() => Some(slot.describe_loss()),
        // If we asked for an earlier position, the server would start at this one and say nothing.
        Some(Slot { confirmed: Some(confirmed), .. }) if confirmed > position => {
            Some(format!("slot {name} has been advanced or made anew, and starts at {confirmed}"))
        }
        Some(_) => failover::find_divergence(session, config, state).await?,
    };
    Ok(cause.map(|cause| log_lost(position, &cause)))
}

/// A rewind passes over problems with [`Code::LogLost`], since it repairs them. So no other problem may have that code.
pub fn log_lost(position: Lsn, cause: &str) -> Problem {
    Problem::error(format!("the changes after {position} cannot be read: {cause}"))
        .fix(SKIP_LOG)
        .with_code(Code::LogLost)
}
