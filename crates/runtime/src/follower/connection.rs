//! Connects a sink, and finds out what has become of a follower's pending commit.

use std::collections::BTreeSet;
use std::time::Duration;

use pipeline_api::section::expand;
use pipeline_api::{Claims, Code, Error, Marker, Rejections, Result, Sink, SinkContext};
use pipeline_plan::config::{Pipeline, SinkBlock};
use serde_json::Value;
use uuid::Uuid;

use crate::checkpoint::{Checkpoint, Queue, Stand, Store, lost_markers};
use crate::recovery::OnEdit;

/// A session starts without a follower that has not answered for this long.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Connection {
    pub sink: Box<dyn Sink>,
    /// The last marker that a deciding sink has committed.
    pub marker: Option<Marker>,
}

/// The keys of the followers that cannot be reached just now, and that a session can start without.
pub async fn absent(pipeline: &Pipeline, stored: &[Checkpoint]) -> BTreeSet<String> {
    let mut absent = BTreeSet::new();
    let Some(newest) = stored.last().filter(|newest| newest.rewind.is_none()) else { return absent };
    for block in pipeline.sinks.iter().filter(|block| block.is_follower) {
        let has_followed = |checkpoint: &Checkpoint| {
            checkpoint.queues.contains_key(&block.key) && checkpoint.decided_by.as_ref() != Some(&block.key)
        };
        let identity = block.config.as_identifiable().filter(|_| stored.iter().all(has_followed));
        let Some((identity, saved)) = identity.zip(newest.sinks.get(&block.key)) else { continue };
        let cause = match tokio::time::timeout(PATIENCE, identity.recognizes(saved)).await {
            Ok(Err(error)) if error.is_transient() => error.message().to_owned(),
            Ok(_) => continue,
            Err(_) => "it does not answer".to_owned(),
        };
        tracing::warn!("going on without the {} sink, whose changes wait in its queue: {cause}", block.key);
        absent.insert(block.key.clone());
    }
    absent
}

impl Connection {
    pub async fn open(pipeline: &Pipeline, block: &SinkBlock, store: &Store, claims: &Claims) -> Result<Self> {
        let context = SinkContext {
            cache: &store.empty_cache_of(&block.key)?,
            folder: &store.sink_folder()?,
            budget: pipeline.budget,
            claims: claims.for_sink(&block.key),
            rejections: Rejections::new(pipeline.dead_letters.as_ref().map(|table| table.id.clone())),
        };
        let open = async {
            let mut sink = block.config.connect(context).await?;
            let marker = if block.config.properties().decides() { sink.committed_marker().await? } else { None };
            Ok(Self { sink, marker })
        };
        open.await.map_err(|error: Error| error.of_sink(&block.key))
    }

    /// Brings a follower's sink to the commit of its queue that counts, and returns that commit.
    pub async fn recover(&mut self, block: &SinkBlock, queue: Queue, lineage: Uuid, on_edit: OnEdit) -> Result<Stand> {
        let stand = if block.config.properties().decides() {
            self.marked_stand(block, queue, lineage, on_edit)?
        } else {
            queue.pending.unwrap_or(queue.settled)
        };
        self.sink.recover(&whole_state(&stand)?).await.map_err(|error| error.of_sink(&block.key))?;
        Ok(stand)
    }

    fn marked_stand(&self, block: &SinkBlock, queue: Queue, lineage: Uuid, on_edit: OnEdit) -> Result<Stand> {
        let Queue { contents, settled, pending } = queue;
        let holder = format!("the {} sink", block.key);
        let Some(marker) = &self.marker else {
            if settled.marker.is_some() && on_edit == OnEdit::Stop {
                return Err(lost_markers(&holder).into());
            }
            return Ok(Stand { marker: None, ..settled });
        };
        if marker.lineage != lineage {
            return Err(marker.foreign(&holder, Some(lineage)).fix("restore the state that belongs to it").into());
        }

        // A copy of the state that was run elsewhere may have used the same id.
        let is_named =
            |stand: &Stand| stand.marker == Some(marker.checkpoint) && stand.boundary.position == marker.position;
        let is_earlier = settled.marker.is_none() && marker.checkpoint <= contents.head.checkpoint;
        match pending {
            Some(pending) if is_named(&pending) => Ok(pending),
            _ if is_named(&settled) || is_earlier => Ok(settled),
            _ => {
                let message = format!(
                    "{holder} holds checkpoint {} at {}, and the state has it at {}. Going on could lose or repeat changes",
                    marker.checkpoint, marker.position, settled.boundary.position
                );
                let fix = "check the sink's address; or, if the state is old, run with `--from-savepoint`";
                Err(Error::new(Code::StateMismatch, message).with_fix(fix))
            }
        }
    }
}

/// The sink's state, with no reference to a section.
pub(super) fn whole_state(stand: &Stand) -> Result<Value> {
    let mut state = stand.state.clone();
    expand(&mut state, &stand.sections)?;
    Ok(state)
}
