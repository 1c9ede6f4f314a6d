//! Builds a new shard's state from the states of the shards that it takes tables from.
//!
//! The new shard's slot is a copy of the former slot that is furthest behind, and each table skips what its former shard
//! has delivered. The server decodes each change with the catalog of that change's time. So until the position at which
//! the new publication began, the log is read through the former publications.
//!
//! **Crashes.** No state names the new slot yet, so a repeated call drops it and makes it again.

use pipeline_api::{Error, Result, SourceState};
use pipeline_cdc::unsettled;

use super::first_start;
use crate::catalog::{self, CatalogTable, Exclusions, Table};
use crate::client::Session;
use crate::config::PostgresConfig;
use crate::slot;
use crate::state::{InheritedSpan, Position, State};

/// Fails if [`inherit`] would. It changes nothing.
pub async fn check(config: &PostgresConfig, saved: &[SourceState]) -> Result<()> {
    let formers = load_formers(config, saved)?;
    let session = Session::connect(&config.server).await?;
    ensure_former_slots(&session, config, &formers).await
}

pub async fn inherit(config: &PostgresConfig, saved: &[SourceState]) -> Result<SourceState> {
    let formers = load_formers(config, saved)?;
    let session = Session::connect(&config.server).await?;
    ensure_former_slots(&session, config, &formers).await?;
    let excluded = formers.iter().flat_map(|former| former.details.exclusions.clone()).collect();
    let config = &PostgresConfig { exclusions: Exclusions::restore(&excluded, &config.capture), ..config.clone() };

    // This first slot only gives a position from which the new publication can be read: making a slot waits for every
    // transaction that began before the publication had its tables.
    slot::drop(&session, &config.slot).await?;
    let mut state = first_start::create_state(&session, config, None).await?;
    let own_start = state.position.lsn;
    slot::drop(&session, &config.slot).await?;

    let furthest_behind = &formers[0];
    slot::copy(&session, &furthest_behind.details.origin.slot, &config.slot).await?;
    state.position = Position { lsn: furthest_behind.position.lsn, ..Position::default() };
    state.details.timeline = furthest_behind.details.timeline;
    state.details.made_slot = true;

    let mut publications = Vec::new();
    for (index, former) in formers.iter().enumerate() {
        publications.extend(former.details.publications(&former_config(config, former)));
        let until = formers.get(index + 1).map_or(own_start, |next| next.position.lsn);
        state.details.inherited_spans.push(InheritedSpan { until, publications: publications.clone() });
        state.details.tables.extend(inherit_tables(&session, config, former).await?);
    }
    state.store()
}

/// The former shards' states in the order of their positions, each with only the tables that this shard takes. There is
/// at least one.
fn load_formers(config: &PostgresConfig, saved: &[SourceState]) -> Result<Vec<State>> {
    let mut formers = Vec::new();
    for saved in saved {
        let mut former = State::load(saved)?.filter(can_be_inherited).ok_or_else(unsettled)?;
        former.details.tables.retain(|table| config.capture.takes(&table.schema.id));
        // A shard that gives no table counts too, or this shard might seem to start for the first time.
        formers.push(former);
    }
    if formers.is_empty() {
        return Err(unsettled());
    }
    formers.sort_by_key(|former| former.position.lsn);
    Ok(formers)
}

/// Whether the shard was simply following its own log, between two transactions.
fn can_be_inherited(State { position, details }: &State) -> bool {
    position.partial.is_none()
        && details.copies.is_empty()
        && details.inherited_spans.is_empty()
        && details.rereads.is_empty()
        && !details.abandoned
        && !details.finished
}

/// This shard's configuration, with a former shard's slot and publication.
fn former_config(config: &PostgresConfig, former: &State) -> PostgresConfig {
    let origin = &former.details.origin;
    PostgresConfig { slot: origin.slot.clone(), publication: origin.publication.clone(), ..config.clone() }
}

/// Fails unless each former shard's slot still gives the log from that shard's position.
async fn ensure_former_slots(session: &Session, config: &PostgresConfig, formers: &[State]) -> Result<()> {
    for former in formers {
        let config = former_config(config, former);
        if let Some(gap) = slot::find_gap(session, &config, &config.slot, former).await? {
            let message =
                format!("{}. The former shards are torn down only once all new ones have started", gap.message);
            return Err(Error::new(gap.code, message));
        }
    }
    Ok(())
}

/// A former shard's tables, as members of this shard's publication.
async fn inherit_tables(session: &Session, config: &PostgresConfig, former: &State) -> Result<Vec<Table>> {
    let mut tables = former.details.tables.clone();
    let oids: Vec<u32> = tables.iter().map(|table| table.oid).collect();
    let in_former_publication = catalog::describe(session, &former_config(config, former), &oids).await?;
    let in_own_publication = catalog::describe(session, config, &oids).await?;

    for table in &mut tables {
        // A table that has been out of its former publication keeps its stale membership, which causes a re-snapshot.
        if membership_of(&in_former_publication, table.oid) == table.membership {
            table.membership = membership_of(&in_own_publication, table.oid);
        }
        table.membership_versions = None;
        table.since = table.since.max(former.position.lsn);
    }
    Ok(tables)
}

fn membership_of(tables: &[CatalogTable], oid: u32) -> Option<u32> {
    tables.iter().find(|found| found.table.oid == oid)?.table.membership
}
