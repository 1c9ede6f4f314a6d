//! What a checkpoint holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::journal::Extent;
use pipeline_api::section::{self, Section};
use pipeline_api::{Marker, RejectedRow, Result, SourceState, TableId};
use pipeline_flow::StoredOperators;
use pipeline_plan::plan::StoredPlan;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::files::Attachment;
use super::queue::Queue;

pub(super) const REMEDY: &str = "Move the state away and run with `--from-savepoint`, or restore it from a backup";
/// This many ids are left free where another instance may have handed out ids that are not known here.
pub const ID_GAP: u64 = 1000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    pub id: u64,
    pub pipeline: String,
    pub lineage: Uuid,
    /// The sink whose commit of this checkpoint's marker makes it count. With none, it counts once it is stored.
    pub decided_by: Option<String>,
    pub source: SourceState,
    pub plan: Arc<StoredPlan>,
    /// Each sink's [`pipeline_api::Prepared::state`], by the sink's key.
    pub sinks: BTreeMap<String, serde_json::Value>,
    #[serde(default, skip_serializing_if = "StoredOperators::is_empty")]
    pub operators: StoredOperators,
    /// The committed checkpoint that this one was built on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follows: Option<u64>,
    /// How many rows have gone to the dead-letter table since the first start.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub dead_letters: u64,
    /// The rows that sinks have left out of their commits. The next checkpoint holds their dead letters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rejected: Vec<RejectedRow>,
    /// Where the spools and state logs are, if not in the state's own folder.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<Attachment>,
    /// The names of the sinks' own files.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sink_files: Vec<String>,
    /// The events of paused tables, in files beside those of the sinks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub spools: Vec<(TableId, Extent)>,
    /// A sink had accepted changes that it could not commit yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_backlogs: bool,
    /// The source and the sinks have yet to be brought back to this checkpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rewind: Option<Rewind>,
    /// The tables that other shards had when this one last started.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub elsewhere: BTreeSet<TableId>,
    /// By a follower's key, what it has yet to commit. Its state in `sinks` is the one from before all that.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub queues: BTreeMap<String, Queue>,
    /// This is a copy of that committed checkpoint, in which only followers have moved on. It counts if that one does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub amends: Option<u64>,
    /// By a sink's key, the offset of the log up to which it holds the changes already, although the source repeats them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub ahead: BTreeMap<String, u64>,
    /// What the states of the source and the sinks refer to. A checkpoint that has been read has no references.
    #[serde(skip)]
    pub sections: Vec<Section>,
    /// The plan as a section, if that has been made already.
    #[serde(skip)]
    pub plan_section: Option<Section>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Rewind {
    /// The name of what has kept the source's log since the savepoint.
    pub kept_log: Option<String>,
}

fn rename_keys<T>(by_sink: &mut BTreeMap<String, T>, keys: &BTreeMap<String, String>) {
    let renamed = std::mem::take(by_sink).into_iter().filter_map(|(key, value)| Some((keys.get(&key)?.clone(), value)));
    by_sink.extend(renamed);
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl Checkpoint {
    /// A pipeline's first checkpoint is stored before anything is created, so that whatever is created has a state that owns it.
    pub fn first(id: u64, pipeline: &str) -> Self {
        Self {
            id,
            pipeline: pipeline.to_owned(),
            lineage: Uuid::new_v4(),
            decided_by: None,
            source: SourceState::default(),
            plan: Arc::default(),
            sinks: BTreeMap::new(),
            operators: StoredOperators::default(),
            follows: None,
            dead_letters: 0,
            rejected: Vec::new(),
            files: Vec::new(),
            sink_files: Vec::new(),
            spools: Vec::new(),
            has_backlogs: false,
            rewind: None,
            elsewhere: BTreeSet::new(),
            queues: BTreeMap::new(),
            amends: None,
            ahead: BTreeMap::new(),
            sections: Vec::new(),
            plan_section: None,
        }
    }

    /// A sink that is given no new key is forgotten.
    pub fn rename_sinks(&mut self, keys: &BTreeMap<String, String>) {
        rename_keys(&mut self.sinks, keys);
        rename_keys(&mut self.queues, keys);
        rename_keys(&mut self.ahead, keys);
        Arc::make_mut(&mut self.plan).rename_sinks(keys);
        if let Some(decider) = &mut self.decided_by {
            *decider = keys.get(decider).unwrap_or(decider).clone();
        }
    }

    pub fn has_run(&self) -> bool {
        !self.source.position.is_null()
    }

    pub fn marker(&self) -> Marker {
        let pipeline = self.pipeline.clone();
        let position = self.source.position.clone();
        Marker { version: Marker::VERSION, pipeline, lineage: self.lineage, checkpoint: self.id, position, basis: None }
    }

    /// Two checkpoints with one digest and no operator differ only in their position, and in what the sinks hold.
    pub fn digest(&self) -> Result<String> {
        let mut details = self.source.details.clone();
        section::expand(&mut details, &self.source.sections)?;
        let json = serde_json::to_vec(&(&self.plan, &details))?;
        Ok(format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&json)))
    }

    /// The names of all that it needs in the sinks' folder.
    pub fn files_of_sinks(&self) -> impl Iterator<Item = &String> {
        self.sink_files.iter().chain(self.queues.values().flat_map(Queue::files))
    }

    /// A follower's queue, with its settled state.
    pub fn queue(&self, key: &str) -> Option<Queue> {
        let mut queue = self.queues.get(key)?.clone();
        queue.settled.state = self.sinks.get(key).cloned().unwrap_or_default();
        Some(queue)
    }

    pub fn set_queue(&mut self, key: &str, mut queue: Queue) {
        match std::mem::take(&mut queue.settled.state) {
            serde_json::Value::Null => self.sinks.remove(key),
            state => self.sinks.insert(key.to_owned(), state),
        };
        self.queues.insert(key.to_owned(), queue);
    }

    /// Its JSON, with the sections that this may refer to.
    pub(super) fn to_json(&self) -> Result<(serde_json::Value, Vec<Section>)> {
        let of_followers = self.queues.values().flat_map(Queue::stands).flat_map(|stand| &stand.sections);
        let sections = self.sections.iter().chain(&self.source.sections).chain(of_followers);
        let sections = sections.chain(&self.plan_section).cloned().collect();
        let Some(plan) = &self.plan_section else { return Ok((serde_json::to_value(self)?, sections)) };

        let mut json = serde_json::to_value(Self { plan: Arc::default(), ..self.clone() })?;
        json["plan"] = plan.reference();
        Ok((json, sections))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::sealed;

    impl Checkpoint {
        fn encode(&self) -> Result<Vec<u8>> {
            sealed::encode("checkpoint", self)
        }

        fn decode(bytes: &[u8]) -> Result<Self> {
            sealed::decode("checkpoint", bytes, REMEDY)
        }
    }

    #[test]
    fn any_altered_or_missing_byte_is_noticed() {
        let bytes = Checkpoint::first(7, "orders").encode().unwrap();
        assert_eq!(Checkpoint::decode(&bytes).unwrap().id, 7);
        for index in 0..bytes.len() {
            let mut altered = bytes.clone();
            altered[index] ^= 0x10;
            assert!(Checkpoint::decode(&altered).is_err(), "byte {index}");
            assert!(Checkpoint::decode(&bytes[..index]).is_err(), "cut at {index}");
        }
    }

    #[test]
    fn a_version_1_checkpoint_opens_whole() {
        for stored in [
            include_str!("../../../../tests/fixtures/v1/postgres.checkpoint"),
            include_str!("../../../../tests/fixtures/v1/mysql.checkpoint"),
        ] {
            let mut checkpoint = Checkpoint::decode(stored.as_bytes()).unwrap();
            checkpoint.plan = pipeline_plan::plan::History::restore(&checkpoint.plan).store().into();
            let upgraded = stored.replacen("pipeline-checkpoint 1", "pipeline-checkpoint 2", 1);
            assert_eq!(String::from_utf8(checkpoint.encode().unwrap()).unwrap(), upgraded);
        }
    }

    #[test]
    fn a_later_version_is_named() {
        let error = Checkpoint::decode(b"pipeline-checkpoint 3 x y\n{}").unwrap_err();
        assert!(error.to_string().contains("format version 3, from a newer release"));
    }
}
