//! Keeps the source's copies in step with the plan.

use pipeline_api::{Result, Source};

use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::Plan;

/// Stops the copies of the tables that `next` holds back, and starts those that the step from `previous` calls for.
pub fn follow(pipeline: &Pipeline, source: &mut dyn Source, previous: &Plan, next: &Plan) -> Result<()> {
    for held in next.masks.held_back() {
        source.cancel_copy(&held.table);
    }
    for id in next.captured.iter().filter(|id| previous.masks.holds_back(id)) {
        tracing::info!("{id} is no longer held back, and is copied");
        source.copy_anew(id, previous.has_delivered(id))?;
    }
    // A declared table changes only with the file, which is an edit.
    let follows_source = pipeline.source.can_copy() && !pipeline.source.is_stateless();
    for (id, column) in next.replaced_inputs(previous).filter(|_| follows_source) {
        let cause = format!("its transform reads {column}, and another column has taken that name");
        if pipeline.source.starts_whole() {
            tracing::warn!("copying {id} again, because {cause}");
            source.copy_again(id)?;
        } else {
            tracing::warn!(
                "old rows of {id} may differ from the source, because {cause}. `pipeline resnapshot FILE {id}` copies it"
            );
        }
    }
    Ok(())
}
