//! Removes the slots and the publication that a pipeline has made.
//!
//! **Crashes.** Each object is looked up before it is dropped, so a teardown can be repeated.

use pipeline_api::{Code, Error, Result, SourceState};

use super::{continuity, lifecycle, retention};
use crate::client::Session;
use crate::config::PostgresConfig;
use crate::publication;
use crate::state::State;

struct Slots {
    /// The names of the slots that the pipeline has made.
    owned: Vec<String>,
    /// The pipeline reads a slot that someone else has made. That slot stays, and so does its publication, without which
    /// it could not be read.
    has_adopted: bool,
}

/// Names what [`tear_down`] would remove, or fails if a slot is in use. It changes nothing.
pub async fn owned_objects(config: &PostgresConfig, saved: &SourceState) -> Result<Vec<String>> {
    let session = Session::connect(&config.server).await?;
    let slots = find_slots(&session, config, saved).await?;

    let mut objects = Vec::new();
    for name in &slots.owned {
        if let Some(pid) = lifecycle::find(&session, name).await?.and_then(|slot| slot.active_pid) {
            let message = format!("slot {name} is in use by server process {pid}. Stop what reads it first");
            return Err(Error::new(Code::InvalidRequest, message));
        }
        objects.push(format!("slot {name}"));
    }

    if slots.has_adopted {
        tracing::warn!("slot {} was not made by this pipeline. It stays, and makes the server keep WAL", config.slot);
    } else {
        objects.extend(publication::owned(&session, config).await?.iter().map(|name| format!("publication {name}")));
    }
    Ok(objects)
}

pub async fn tear_down(config: &PostgresConfig, saved: &SourceState) -> Result<()> {
    let session = Session::connect(&config.server).await?;
    let slots = find_slots(&session, config, saved).await?;
    for name in &slots.owned {
        lifecycle::drop(&session, name).await?;
    }
    if !slots.has_adopted {
        publication::drop_owned(&session, config).await?;
    }
    Ok(())
}

/// Drops the slot and the publication of a run that only took a snapshot. The slot would keep WAL for ever.
pub async fn drop_after_snapshot(config: &PostgresConfig) -> Result<()> {
    let session = Session::connect(&config.server).await?;
    lifecycle::drop(&session, &config.slot).await?;
    publication::drop_owned(&session, config).await
}

/// Fails if the file names another server, slot or publication than the state does.
async fn find_slots(session: &Session, config: &PostgresConfig, saved: &SourceState) -> Result<Slots> {
    let details = State::load(saved)?.map(|state| state.details);
    let current = continuity::origin(session, config).await?;
    if let Some(details) = &details
        && details.origin != current
    {
        let stored = &details.origin;
        let message = format!(
            "the state is of slot {} and publication {} in database {} of system {}. \
             Name those in the file, so that they are what is dropped",
            stored.slot, stored.publication, stored.database, stored.system
        );
        return Err(Error::new(Code::StateMismatch, message));
    }

    let made_slot = details.map_or(!config.slot_is_named, |details| details.made_slot);
    let mut slots = Slots { owned: Vec::new(), has_adopted: false };
    for retained in retention::list_slots(session, config).await? {
        if retained.slot == config.slot && !made_slot {
            slots.has_adopted = true;
        } else {
            slots.owned.push(retained.slot);
        }
    }
    Ok(slots)
}
