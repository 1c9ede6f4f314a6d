//! Checkpoints: what they hold, where they are kept, and which one a run continues from.

mod decide;
mod requests;
mod store;

use std::collections::BTreeMap;

use pipeline_api::{Error, Marker, Result, SourceState};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::flow::StoredOperators;
use crate::plan::StoredPlan;
pub use decide::{Decider, decide};
pub use requests::{Request, Requests};
pub use store::{Store, newest};

const MAGIC: &str = "pipeline-checkpoint";
const VERSION: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Checkpoint {
    pub id: u64,
    pub pipeline: String,
    pub lineage: Uuid,
    /// The sink whose commit of this checkpoint's marker makes it count. With none, it counts once it is stored.
    pub decided_by: Option<String>,
    pub source: SourceState,
    pub plan: StoredPlan,
    /// By the sink's key.
    pub sinks: BTreeMap<String, serde_json::Value>,
    #[serde(default, skip_serializing_if = "StoredOperators::is_empty")]
    pub operators: StoredOperators,
}

impl Checkpoint {
    /// Stored before anything is created, so that whatever is created has a state that owns it.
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
        }
    }

    pub fn marker(&self) -> Marker {
        let (pipeline, position) = (self.pipeline.clone(), self.source.position.clone());
        Marker { version: Marker::VERSION, pipeline, lineage: self.lineage, checkpoint: self.id, position }
    }

    /// A line with the format's name, its version and the CRC-32 of the rest, which is JSON.
    fn encode(&self) -> Result<Vec<u8>> {
        let body = serde_json::to_vec(self)?;
        Ok([format!("{MAGIC} {VERSION} {:08x}\n", crc32fast::hash(&body)).into_bytes(), body].concat())
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let (header, body) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        let header = String::from_utf8_lossy(header);
        match header.split_whitespace().collect::<Vec<_>>()[..] {
            [MAGIC, version, ..] if version.parse().is_ok_and(|version: u32| version > VERSION) => {
                Err(Error::fatal(format!("it has format version {version}, from a newer release. Run that release")))
            }
            [MAGIC, "1", checksum] if checksum == format!("{:08x}", crc32fast::hash(body)) => {
                Ok(serde_json::from_slice(body)?)
            }
            _ => {
                Err(Error::fatal("it is damaged: its checksum does not match. Restore the state folder from a backup"))
            }
        }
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
            include_str!("../../tests/fixtures/v1/postgres.checkpoint"),
            include_str!("../../tests/fixtures/v1/mysql.checkpoint"),
        ] {
            let mut checkpoint = Checkpoint::decode(stored.as_bytes()).unwrap();
            checkpoint.plan = crate::plan::Plan::restore(&checkpoint.plan).store();
            assert_eq!(checkpoint.encode().unwrap(), stored.as_bytes());
        }
    }

    #[test]
    fn a_later_version_is_named() {
        let error = Checkpoint::decode(b"pipeline-checkpoint 2 x y\n{}").unwrap_err();
        assert!(error.to_string().contains("format version 2, from a newer release"));
    }
}
