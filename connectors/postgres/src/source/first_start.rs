//! Creates the publication and the slot, for a pipeline that has no position or has abandoned its log.
//!
//! **Crashes.** No checkpoint names these objects yet, so the next start finds them again by their names.

use std::collections::HashSet;

use pipeline_api::{Code, Error, Result};

use super::watch::CatalogPoller;
use crate::client::Session;
use crate::config::{PostgresConfig, Startup};
use crate::lsn::Lsn;
use crate::state::{Details, Origin, Position, State};
use crate::{publication, slot};

struct Start {
    lsn: Lsn,
    /// The slot is the pipeline's own, and not one that it has adopted.
    made_slot: bool,
}

/// Prepares the server, and returns a state that captures no table yet. `abandoned` is the state that it replaces.
pub async fn create_state(session: &Session, config: &PostgresConfig, abandoned: Option<State>) -> Result<State> {
    let origin = slot::origin(session, config).await?;
    if let Some(abandoned) = &abandoned {
        drop_abandoned_slot(session, &abandoned.details, &origin).await?;
        if abandoned.details.origin.system != origin.system {
            config.exclusions.clear();
        }
    }

    // The publication comes before the slot, because the server decodes each change with the catalog of its time.
    if publication::find(session, config).await?.is_none() {
        publication::create(session, config).await?;
    }
    let start = find_or_create_slot(session, config).await?;
    pipeline_api::fault::point("slot-created");

    let details = Details {
        origin,
        made_slot: start.made_slot,
        timeline: None,
        finished: false,
        abandoned: false,
        tables: Vec::new(),
        retired: abandoned.map(|state| state.details.retired).unwrap_or_default(),
        copies: Vec::new(),
        inherited_spans: Vec::new(),
        rereads: Default::default(),
        exclusions: config.exclusions.store(),
    };
    Ok(State { position: Position { lsn: start.lsn, ..Position::default() }, details })
}

async fn drop_abandoned_slot(session: &Session, abandoned: &Details, current: &Origin) -> Result<()> {
    let old = &abandoned.origin;
    if old.system == current.system && (abandoned.made_slot || old.slot == current.slot) {
        return slot::drop(session, &old.slot).await;
    }
    tracing::warn!(
        "slot {} of system {} is no longer read, and keeps WAL there until it is dropped",
        old.slot,
        old.system
    );
    Ok(())
}

async fn find_or_create_slot(session: &Session, config: &PostgresConfig) -> Result<Start> {
    let Some(existing) = slot::find(session, &config.slot).await? else {
        // A poll publishes the tables. Without a snapshot, their changes must be published from the slot's first moment.
        CatalogPoller::new(config, HashSet::new()).await?.poll().await?;
        return Ok(Start { lsn: slot::create(session, config).await?, made_slot: true });
    };

    let lsn = if config.startup == Startup::LatestOffset {
        session.mark_log().await?
    } else {
        let unready = || Error::new(Code::Busy, format!("slot {} is still being created", config.slot));
        existing.confirmed.ok_or_else(unready)?
    };
    Ok(Start { lsn, made_slot: !config.slot_is_named })
}
