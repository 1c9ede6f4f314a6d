//! Creates the publication and the slot, for a pipeline that has no position or has abandoned its log. It also
//! creates the publication of inserts once an edit calls for that.
//!
//! **Crashes.** No checkpoint names these objects yet, so the next start finds them again by their names.

use std::collections::HashSet;

use pipeline_api::{Code, Error, Result};

use super::poller::CatalogPoller;
use crate::client::Session;
use crate::config::{PostgresConfig, PublicationKind, Startup};
use crate::lsn::Lsn;
use crate::snapshot::await_open_transactions;
use crate::state::{Details, InheritedSpan, Origin, Position, State};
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
    publication::create_missing(session, config).await?;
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
        reads_inserts: config.capture.has_append_only_tables(),
        rereads: Default::default(),
        exclusions: config.exclusions.store(),
    };
    Ok(State { position: Position { lsn: start.lsn, ..Position::default() }, details })
}

/// Follows an edit that has brought the first pattern of `append-only-tables`, or taken the last away.
///
/// The server decodes each change with the catalog of its time, and fails if that lacks a publication which the stream
/// names. So the new one is named only after every transaction that is older than it has ended.
pub async fn follow_append_only_edit(session: &Session, config: &PostgresConfig, state: &mut State) -> Result<()> {
    let reads_inserts = config.capture.has_append_only_tables();
    if state.details.reads_inserts == reads_inserts {
        return Ok(());
    }
    state.details.reads_inserts = reads_inserts;
    // Other publications make the server send other transactions.
    state.position.last_commit = None;

    if reads_inserts {
        publication::create_missing(session, config).await?;
        let waiter = format!("publication {}", config.publication_name(PublicationKind::Inserts));
        await_open_transactions(session, &waiter).await?;
        let span = InheritedSpan { until: session.mark_log().await?, publications: vec![config.publication.clone()] };
        state.details.inherited_spans.push(span);
    }
    Ok(())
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
