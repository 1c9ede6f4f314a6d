//! What a checkpoint holds.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::journal::Extent;
use pipeline_api::{Marker, Result, SourceState, TableId};
use pipeline_flow::StoredOperators;
use pipeline_plan::plan::StoredPlan;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::files::Attachment;
use super::sealed;

const KIND: &str = "checkpoint";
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
    pub plan: StoredPlan,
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
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Rewind {
    /// The name of what has kept the source's log since the savepoint.
    pub kept_log: Option<String>,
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
            plan: StoredPlan::default(),
            sinks: BTreeMap::new(),
            operators: StoredOperators::default(),
            follows: None,
            dead_letters: 0,
            files: Vec::new(),
            sink_files: Vec::new(),
            spools: Vec::new(),
            has_backlogs: false,
            rewind: None,
            elsewhere: BTreeSet::new(),
        }
    }

    /// A sink that is given no new key is forgotten.
    pub fn rename_sinks(&mut self, keys: &BTreeMap<String, String>) {
        let sinks = std::mem::take(&mut self.sinks).into_iter();
        self.sinks = sinks.filter_map(|(key, state)| Some((keys.get(&key)?.clone(), state))).collect();
        self.plan.rename_sinks(keys);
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
        let json = serde_json::to_vec(&(&self.plan, &self.source.details))?;
        Ok(format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&json)))
    }

    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        sealed::encode(KIND, self)
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        sealed::decode(KIND, bytes, "Move the state away and run with `--from-savepoint`, or restore it from a backup")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
            checkpoint.plan = pipeline_plan::plan::History::restore(&checkpoint.plan).store();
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
