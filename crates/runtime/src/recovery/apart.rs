//! Finds where a run that has only a savepoint must go on, if the sinks have passed it and stand at different markers.
//!
//! The queues of that time are lost with the state. The source still has their changes, since it keeps its log up to the
//! slowest marker. So the run starts there, and each other sink skips what it holds.

use std::collections::BTreeMap;

use pipeline_api::{Marker, Result};
use pipeline_plan::config::{Pipeline, SinkBlock};
use serde_json::Value;

use super::markers::MarkedTables;
use crate::checkpoint::{Boundary, Checkpoint, Decider};

pub const NO_BASIS: &str = "a snapshot was under way at that point, or it had windows or joins";
pub const OTHER_PLAN: &str = "a snapshot has ended, or tables or rules have changed, since the savepoint";
pub const PART_OF_COMMIT: &str = "that checkpoint has reached only some of them";

/// The markers of all sinks that have any, by their keys.
pub struct SinkMarkers<'a>(BTreeMap<&'a str, &'a [Marker]>);

/// How far one sink has the log.
struct Reach<'a> {
    key: &'a str,
    position: &'a Value,
    offset: u64,
}

impl<'a> SinkMarkers<'a> {
    pub fn new(deciders: &'a [Decider], tables: &'a MarkedTables) -> Self {
        let decided = deciders.iter().map(|decider| (decider.key, decider.marker.as_slice()));
        Self(decided.chain(tables.markers.iter().map(|(key, markers)| (key.as_str(), &markers[..]))).collect())
    }

    fn last_of(&self, key: &str) -> Option<&'a Marker> {
        self.0.get(key)?.iter().max_by_key(|marker| marker.checkpoint)
    }

    /// The latest of the markers that `base` does not know of.
    pub fn last_after(&self, base: &Checkpoint) -> Option<&'a Marker> {
        // A follower's commit is stored a while after it has got its id, and checkpoints may come in between.
        let known =
            |key: &str| base.queues.get(key).and_then(|queue| queue.stands().filter_map(|stand| stand.marker).max());
        let unknown = |key: &&str| self.last_of(key).filter(|last| last.checkpoint > known(key).unwrap_or(base.id));
        self.0.keys().filter_map(unknown).max_by_key(|marker| marker.checkpoint)
    }

    /// Whether the sinks have committed apart at the savepoint, or since.
    pub fn are_apart(&self, base: &Checkpoint) -> bool {
        let mut bases = self
            .0
            .values()
            .copied()
            .flatten()
            .filter(|marker| marker.checkpoint > base.id)
            .flat_map(|marker| &marker.basis);
        !base.queues.is_empty() || bases.any(|basis| basis.offset.is_some())
    }

    /// `adopted`, at the slowest sink's position. The inner error says why a run cannot go on from there.
    pub fn continued(
        &self,
        pipeline: &Pipeline,
        base: &Checkpoint,
        adopted: &Checkpoint,
    ) -> Result<Result<Checkpoint, &'static str>> {
        let digest = base.digest()?;
        let reaches = pipeline.sinks.iter().filter_map(|sink| self.reach(sink, base, &digest).transpose());
        let reaches: Vec<Reach> = match reaches.collect() {
            Ok(reaches) => reaches,
            Err(obstacle) => return Ok(Err(obstacle)),
        };
        let Some(slowest) = reaches.iter().min_by_key(|reach| reach.offset) else { return Ok(Err(NO_BASIS)) };
        let others = reaches.iter().filter(|reach| reach.position != slowest.position);
        let ahead: BTreeMap<String, u64> = others.map(|reach| (reach.key.to_owned(), reach.offset)).collect();
        if !ahead.is_empty() && !pipeline.source.properties().has_one_log {
            return Ok(Err(
                "they stand at different positions, and this source cannot repeat its changes to only some",
            ));
        }

        let mut checkpoint = Checkpoint { ahead, queues: BTreeMap::new(), decided_by: None, ..adopted.clone() };
        checkpoint.source.position = slowest.position.clone();
        Ok(Ok(checkpoint))
    }

    /// Returns `None` for a sink that may get changes twice, and that is not behind any other.
    fn reach<'b>(
        &self,
        sink: &'b SinkBlock,
        base: &'b Checkpoint,
        digest: &str,
    ) -> Result<Option<Reach<'b>>, &'static str>
    where
        'a: 'b,
    {
        let key = sink.key.as_str();
        let properties = sink.config.properties();
        let queue = base.queues.get(key);
        let last =
            self.last_of(key).filter(|last| properties.decides() || queue.is_some() || last.checkpoint > base.id);
        let Some(last) = last else {
            if let Some(queue) = queue {
                let Boundary { position, offset, digest: own, .. } = &queue.settled.boundary;
                return if own.as_deref() == Some(digest) {
                    Ok(Some(Reach { key, position, offset: *offset }))
                } else {
                    Err(OTHER_PLAN)
                };
            }
            if !properties.marks_tables() && !sink.is_follower {
                return Ok(None);
            }
            let offset = match base.queues.values().next().map(|queue| &queue.contents.head) {
                Some(head) => head.digest.as_ref().map(|_| head.offset).ok_or(NO_BASIS)?,
                // With no queue at the savepoint, no sink is behind it.
                None => 0,
            };
            return Ok(Some(Reach { key, position: &base.source.position, offset }));
        };

        let basis = last.basis.as_ref().ok_or(NO_BASIS)?;
        if basis.plan != digest {
            return Err(OTHER_PLAN);
        }
        let at_last = self.0[key].iter().filter(|marker| marker.checkpoint == last.checkpoint).count();
        if properties.marks_tables() && at_last < basis.tables {
            return Err(PART_OF_COMMIT);
        }
        // A marker with no offset is from before the sinks moved apart.
        Ok(Some(Reach { key, position: &last.position, offset: basis.offset.unwrap_or(0) }))
    }
}
