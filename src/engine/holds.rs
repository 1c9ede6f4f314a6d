//! Keeps the source's copies in step with the tables that the plan holds back.

use pipeline_api::{Result, Source};

use crate::plan::Plan;

/// Stops the copies of the tables that `next` holds back, and copies those that it lets through after `previous` held them.
pub fn apply(source: &mut dyn Source, previous: &Plan, next: &Plan) -> Result<()> {
    for held in next.masks.held_back() {
        source.cancel_copy(&held.table);
    }
    for id in next.captured.iter().filter(|id| previous.masks.holds_back(id)) {
        tracing::info!("{id} is no longer held back, and is copied");
        source.copy_anew(id, previous.has_delivered(id))?;
    }
    Ok(())
}
