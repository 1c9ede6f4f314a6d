//! Connects the sinks, finds the checkpoint that counts, and brings every sink to it.
//!
//! **Invariant.** The deciding sink's marker is read only after its connection has fenced every earlier run.
//!
//! **Crashes.** Every step can be repeated. A first start stores its checkpoint before it creates anything.

use pipeline_api::{Claims, Result, Sink, SinkContext, now_micros};
use pipeline_plan::config::Pipeline;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::edits::OnEdit;
use crate::checkpoint::{Checkpoint, Decider, Store, decide};

pub struct RecoveredSinks {
    /// The checkpoint that the run continues from.
    pub checkpoint: Checkpoint,
    /// One connection for each of the pipeline's sinks. None has been started.
    pub sinks: Vec<Box<dyn Sink>>,
}

/// The lineage of a pipeline that keeps no state, and so owns what any earlier run of its name has written.
pub fn stateless_lineage(pipeline: &Pipeline) -> Option<Uuid> {
    if !pipeline.source.properties().is_stateless() {
        return None;
    }
    Uuid::from_slice(&Sha256::digest(&pipeline.name)[..16]).ok()
}

pub async fn recover_sinks(
    pipeline: &Pipeline,
    store: &Store,
    stored: &[Checkpoint],
    on_edit: OnEdit,
) -> Result<RecoveredSinks> {
    let cache = store.empty_cache()?;
    let folder = store.sink_folder()?;
    let claims = Claims::default();
    let mut sinks = Vec::new();
    let mut decider = None;
    for block in &pipeline.sinks {
        let context = SinkContext {
            cache: &cache,
            folder: &folder,
            budget: pipeline.budget,
            claims: claims.for_sink(&block.key),
        };
        let mut sink = block.config.connect(context).await.map_err(|error| error.of_sink(&block.key))?;
        if block.config.properties().decides() {
            let marker = sink.committed_marker().await.map_err(|error| error.of_sink(&block.key))?;
            decider = Some(Decider { key: &block.key, marker });
        }
        sinks.push(sink);
    }

    if let Some(lineage) = stateless_lineage(pipeline).filter(|_| stored.is_empty()) {
        // With the clock for its ids, this run comes after the markers that earlier ones have left.
        store.skip_to(now_micros() as u64);
        let mut checkpoint = Checkpoint { lineage, ..Checkpoint::first(store.next_id(), &pipeline.name) };
        decide(std::slice::from_ref(&checkpoint), decider.as_ref())?;
        store.store(&mut checkpoint, &[])?;
        return Ok(RecoveredSinks { checkpoint, sinks });
    }
    let Some(checkpoint) = choose(stored, decider.as_ref(), on_edit)? else {
        let mut checkpoint = Checkpoint::first(store.next_id(), &pipeline.name);
        store.store(&mut checkpoint, &[])?;
        return Ok(RecoveredSinks { checkpoint, sinks });
    };

    tracing::debug!("of {} stored checkpoints, checkpoint {} counts", stored.len(), checkpoint.id);
    for (block, sink) in pipeline.sinks.iter().zip(&mut sinks) {
        if checkpoint.plan.sink_keys().any(|key| *key == block.key) || checkpoint.sinks.contains_key(&block.key) {
            let saved = checkpoint.sinks.get(&block.key).unwrap_or(&serde_json::Value::Null);
            sink.recover(saved).await.map_err(|error| error.of_sink(&block.key))?;
        }
    }
    Ok(RecoveredSinks { checkpoint: checkpoint.clone(), sinks })
}

/// The checkpoint that counts, or the oldest if the markers are lost and the user accepts repeats.
fn choose<'a>(stored: &'a [Checkpoint], decider: Option<&Decider>, on_edit: OnEdit) -> Result<Option<&'a Checkpoint>> {
    let has_no_marker = decider.is_some_and(|decider| decider.marker.is_none());
    match decide(stored, decider) {
        // Older checkpoints are removed only after a commit, so going on from the oldest can repeat and cannot lose.
        Err(_) if has_no_marker && on_edit != OnEdit::Stop => {
            tracing::warn!(
                "the markers are lost, so changes that were delivered after the last checkpoint are repeated"
            );
            Ok(stored.first())
        }
        decided => decided,
    }
}
