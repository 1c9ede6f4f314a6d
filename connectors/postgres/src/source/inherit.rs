//! A new shard's state, from those of the shards that it takes tables from.
//!
//! Its slot is a copy of the one that is furthest behind, and each table skips what its former shard has delivered. The
//! server decodes with the catalog of each change's time, so until the new publication has begun, the log is read through
//! the former ones.
//!
//! **Crashes.** No state names the slot yet, so it is made anew.

use pipeline_api::{Error, Result, SourceState};
use pipeline_cdc::unsettled;

use crate::catalog;
use crate::client::Session;
use crate::config::PostgresConfig;
use crate::slot;
use crate::slot::retention;
use crate::source::open;
use crate::state::{Details, InheritedSpan, Position, State};

/// As that shard had it.
fn former_config(config: &PostgresConfig, state: &State) -> PostgresConfig {
    let origin = &state.details.origin;
    PostgresConfig { slot: origin.slot.clone(), publication: origin.publication.clone(), ..config.clone() }
}

pub async fn inherit(config: &PostgresConfig, saved: &[SourceState], applies: bool) -> Result<SourceState> {
    let mut formers = Vec::new();
    for saved in saved {
        let is_settled = |State { position, details }: &State| {
            position.partial.is_none()
                && details.copies.is_empty()
                && details.inherited_spans.is_empty()
                && details.rereads.is_empty()
                && !details.abandoned
                && !details.finished
        };
        let mut state = State::load(saved)?.filter(is_settled).ok_or_else(unsettled)?;
        state.details.tables.retain(|table| config.capture.takes(&table.schema.id));
        // One that gives no table counts too, or this shard might seem to start for the first time.
        formers.push(state);
    }
    formers.sort_by_key(|state| state.position.lsn);
    let first = formers.first().ok_or_else(unsettled)?;
    let session = Session::connect(&config.server).await?;
    let source_slot = &first.details.origin.slot;
    for state in &formers {
        let former = former_config(config, state);
        if let Some(gap) = slot::find_gap(&session, &former, &former.slot, state).await? {
            return Err(Error::fatal(format!(
                "{}. The former shards are torn down only once all new ones have started",
                gap.message
            )));
        }
    }
    if !applies {
        return Ok(SourceState::default());
    }
    // Making a slot waits for every transaction that began before the publication held its tables.
    slot::drop(&session, &config.slot).await?;
    let State { position: own_start, mut details } = open::start_afresh(&session, config, None).await?;
    slot::drop(&session, &config.slot).await?;
    retention::copy_slot(&session, source_slot, &config.slot).await?;

    let ends = formers.iter().skip(1).map(|state| state.position.lsn).chain([own_start.lsn]);
    let mut publications = Vec::new();
    for (state, until) in formers.iter().zip(ends) {
        publications.push(state.details.origin.publication.clone());
        details.inherited_spans.push(InheritedSpan { until, publications: publications.clone() });
        let oids: Vec<u32> = state.details.tables.iter().map(|table| table.oid).collect();
        let then = catalog::describe(&session, &former_config(config, state), &oids).await?;
        let now = catalog::describe(&session, config, &oids).await?;
        for mut table in state.details.tables.iter().cloned() {
            let membership = |found: &[catalog::CatalogTable]| {
                found.iter().find(|found| found.table.oid == table.oid)?.table.membership
            };
            // One that has been out of its former publication keeps that, and is then copied again.
            if membership(&then) == table.membership {
                table.membership = membership(&now);
            }
            table.membership_versions = None;
            table.since = table.since.max(state.position.lsn);
            details.tables.push(table);
        }
    }
    let position = Position { lsn: first.position.lsn, ..Position::default() };
    let timeline = first.details.timeline;
    State { position, details: Details { timeline, made_slot: true, ..details } }.store()
}
