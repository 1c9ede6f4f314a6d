//! Connects the sinks, finds the checkpoint that counts, and brings every sink to it.
//!
//! **Invariant.** The deciding sink's marker is read only after its connection has fenced every earlier run.
//!
//! **Crashes.** Every step can be repeated. A first start stores its checkpoint before it creates anything.

use std::collections::BTreeSet;

use pipeline_api::{Claims, Damage, Result, Sink, now_micros};
use pipeline_plan::config::{Pipeline, SinkBlock};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::edits::OnEdit;
use crate::checkpoint::{Boundary, Checkpoint, Decider, Queue, Store, decide};
use crate::follower::Connection;

pub struct RecoveredSinks {
    /// The checkpoint that the run continues from.
    pub checkpoint: Checkpoint,
    /// One for each of the pipeline's sinks. None has been started.
    pub sinks: Vec<Recovered>,
    pub claims: Claims,
}

pub enum Recovered {
    /// The sink commits each checkpoint itself.
    Direct(Box<dyn Sink>),
    /// The connection is absent if the session starts without the sink.
    Follower(Box<Queue>, Option<Box<dyn Sink>>),
}

impl Recovered {
    pub fn damage(&self) -> Vec<Damage> {
        match self {
            Self::Direct(sink) | Self::Follower(_, Some(sink)) => sink.damage(),
            Self::Follower(_, None) => Vec::new(),
        }
    }
}

/// The lineage of a pipeline that keeps no state, and so owns what any earlier run of its name has written.
pub fn stateless_lineage(pipeline: &Pipeline) -> Option<Uuid> {
    if !pipeline.source.properties().is_stateless() {
        return None;
    }
    Uuid::from_slice(&Sha256::digest(&pipeline.name)[..16]).ok()
}

/// The followers whose keys are `absent` are left to their workers.
pub async fn recover_sinks(
    pipeline: &Pipeline,
    store: &Store,
    stored: &[Checkpoint],
    on_edit: OnEdit,
    absent: &BTreeSet<String>,
) -> Result<RecoveredSinks> {
    store.empty_cache()?;
    let claims = Claims::default();
    let mut connections = Vec::new();
    let mut deciders = Vec::new();
    for block in &pipeline.sinks {
        if absent.contains(&block.key) {
            connections.push(None);
            continue;
        }
        let connection = Connection::open(pipeline, block, store, &claims).await?;
        if block.config.properties().decides() {
            deciders.push(Decider { key: &block.key, marker: connection.marker.clone() });
        }
        connections.push(Some(connection));
    }

    let mut checkpoint = match first_or_chosen(pipeline, store, stored, &deciders, on_edit)? {
        Some(checkpoint) => checkpoint,
        None => store_first(store, Checkpoint::first(store.next_id(), &pipeline.name))?,
    };
    tracing::debug!("of {} stored checkpoints, checkpoint {} counts", stored.len(), checkpoint.id);
    let mut sinks = Vec::new();
    for (block, connection) in pipeline.sinks.iter().zip(connections) {
        sinks.push(recover(block, connection, &mut checkpoint, on_edit).await?);
    }
    Ok(RecoveredSinks { checkpoint, sinks, claims })
}

fn store_first(store: &Store, mut checkpoint: Checkpoint) -> Result<Checkpoint> {
    store.store(&mut checkpoint, &[])?;
    Ok(checkpoint)
}

/// Returns `None` at the first start of a pipeline that keeps a state.
fn first_or_chosen(
    pipeline: &Pipeline,
    store: &Store,
    stored: &[Checkpoint],
    deciders: &[Decider],
    on_edit: OnEdit,
) -> Result<Option<Checkpoint>> {
    let decider = Decider::of(deciders, stored);
    let Some(lineage) = stateless_lineage(pipeline).filter(|_| stored.is_empty()) else {
        return Ok(choose(stored, decider, on_edit)?.cloned());
    };
    // With the clock for its ids, this run comes after the markers that earlier ones have left.
    store.skip_to(now_micros() as u64);
    let checkpoint = Checkpoint { lineage, ..Checkpoint::first(store.next_id(), &pipeline.name) };
    decide(std::slice::from_ref(&checkpoint), decider)?;
    store_first(store, checkpoint).map(Some)
}

/// Brings one sink to the checkpoint. A sink that the file no longer lets follow does so until its queue is empty.
async fn recover(
    block: &SinkBlock,
    connection: Option<Connection>,
    checkpoint: &mut Checkpoint,
    on_edit: OnEdit,
) -> Result<Recovered> {
    let key = &block.key;
    let had_part = checkpoint.plan.sink_keys().any(|known| known == key) || checkpoint.sinks.contains_key(key);
    let mut queue = checkpoint.queue(key).unwrap_or_else(|| {
        let position = checkpoint.source.position.clone();
        let boundary = Boundary { checkpoint: checkpoint.id, position, ..Boundary::default() };
        Queue::new(boundary, checkpoint.sinks.get(key).cloned().unwrap_or_default())
    });
    let Some(mut connection) = connection else { return Ok(Recovered::Follower(queue.into(), None)) };

    if had_part {
        queue.settled = connection.recover(block, queue.clone(), checkpoint.lineage, on_edit).await?;
        queue.pending = None;
    } else if let Some(marker) = connection.marker.as_ref().filter(|marker| marker.lineage != checkpoint.lineage) {
        let foreign = marker.foreign(&format!("the {key} sink"), Some(checkpoint.lineage));
        return Err(foreign.fix("restore the state that belongs to it").into());
    }
    if checkpoint.queues.contains_key(key) {
        checkpoint.set_queue(key, queue.clone());
    }
    if block.is_follower || !queue.is_empty() {
        Ok(Recovered::Follower(queue.into(), Some(connection.sink)))
    } else {
        Ok(Recovered::Direct(connection.sink))
    }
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
