//! Makes the state of a new shard from the savepoints of the former ones.

use pipeline_api::{Result, SourceState};
use pipeline_cdc::unsettled;

use crate::config::MysqlConfig;
use crate::state::{Details, State};

/// The new shard starts at the earliest of the former positions, and each table skips what its former shard has delivered.
pub fn inherit(config: &MysqlConfig, former_shards: &[SourceState]) -> Result<SourceState> {
    let mut formers = Vec::new();
    for saved in former_shards {
        let mut state = State::load(saved)?.filter(can_be_inherited).ok_or_else(unsettled)?;
        state.details.tables.retain(|table| config.captures(&table.schema.id));
        for table in &mut state.details.tables {
            table.since = table.since.max(state.position.ordinal());
        }
        // A shard that gives no table counts too, since a table may have been created after its position.
        formers.push(state);
    }

    let earliest = formers.iter().min_by_key(|state| state.position.ordinal()).ok_or_else(unsettled)?;
    if formers.iter().any(|state| state.details.server != earliest.details.server) {
        return Err(unsettled());
    }
    let details = Details {
        server: earliest.details.server.clone(),
        skip_before: earliest.details.skip_before,
        tables: formers.iter().flat_map(|state| state.details.tables.clone()).collect(),
        ..Details::default()
    };
    State { position: earliest.position.clone(), details }.store()
}

/// Whether an offset alone tells what the shard has delivered.
fn can_be_inherited(state: &State) -> bool {
    state.position.partial.is_none()
        && state.position.ordinal() > 0
        && state.details.copies.is_empty()
        && !state.details.cascades.has_missed()
        && !state.details.abandoned
        && !state.details.finished
}
