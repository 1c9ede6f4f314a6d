//! The sink's part of a checkpoint. Every later release must be able to read it, so the stored names never change.

use pipeline_api::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::destinations::Destination;
use super::repair::StoredOrigin;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// The checkpoint that the state was made for. A run from a savepoint may go on from a later one with it.
    pub checkpoint: Option<u64>,
    pub destinations: Vec<Destination>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub origins: Vec<StoredOrigin>,
}

impl State {
    /// Earlier formats have nothing, or the destinations alone.
    pub fn read(saved: &Value) -> Result<Self> {
        Ok(match saved {
            Value::Null => Self::default(),
            Value::Array(_) => Self { destinations: Vec::deserialize(saved)?, ..Self::default() },
            _ => Self::deserialize(saved)?,
        })
    }

    pub fn has_repairs(&self) -> bool {
        self.origins.iter().any(|origin| origin.queue.is_some())
    }
}
