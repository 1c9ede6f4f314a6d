//! The record by which a sink tells which checkpoint it holds.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Code, Error, Problem, Result};

/// What a sink stores in the same commit as the data, to tell later which checkpoint it holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Marker {
    pub version: u32,
    pub pipeline: String,
    /// Chosen at a pipeline's first start. It tells this state's commits from those of any other with the same name.
    pub lineage: Uuid,
    /// This rises with every commit of the pipeline. A follower's commit has an id of its own.
    pub checkpoint: u64,
    pub position: serde_json::Value,
    /// Absent if more than the position would be needed to go on from here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub basis: Option<MarkerBasis>,
}

/// What lets a run with an older checkpoint go on from a marker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MarkerBasis {
    /// A digest of the plan.
    pub plan: String,
    /// How many tables, of sinks that mark them, get changes in this commit.
    pub tables: usize,
    /// The position's [`crate::Step::offset`]. It is there only if the sinks commit apart, and `tables` then counts this
    /// sink's alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
}

impl Marker {
    pub const VERSION: u32 = 1;

    pub fn encode(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// For a marker that a destination holds although it does not belong to the pipeline's state.
    pub fn foreign(&self, holder: &str, own_lineage: Option<Uuid>) -> Problem {
        let state = if own_lineage.is_some() { "is of another first start" } else { "is missing" };
        let held = format!("checkpoint {} of pipeline {}", self.checkpoint, self.pipeline);
        Problem::error(format!("{holder} holds {held}, but the state in `state.dir` {state}"))
            .with_code(Code::DestinationTaken)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        match serde_json::from_slice::<Self>(bytes) {
            Ok(marker) if marker.version == Self::VERSION => Ok(marker),
            _ => Err(Error::new(Code::StateTooNew, "its marker was written by a newer release or by another program")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_marker_opens_and_a_later_one_is_refused() {
        let stored = r#"{"checkpoint":42,"lineage":"6b1e0c1e-52b0-4bd6-9c0e-3f1d7a9b2c44","pipeline":"orders","position":{"lsn":"0/1A2B3C8"},"version":1}"#;
        let marker = Marker::decode(stored.as_bytes()).unwrap();
        assert_eq!((marker.checkpoint, marker.position["lsn"].as_str()), (42, Some("0/1A2B3C8")));
        assert_eq!(marker.encode(), stored);
        assert!(Marker::decode(stored.replace(r#""version":1"#, r#""version":2"#).as_bytes()).is_err());
    }
}
