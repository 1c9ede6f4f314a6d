//! What a source stores in each checkpoint.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::section::Section;
use crate::{Result, TableId};

/// A source's part of a checkpoint. Both values are null until it has been opened.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SourceState {
    /// Where the log continues. Markers carry this too, so it is small.
    pub position: serde_json::Value,
    /// Schemas, snapshot progress and the like.
    pub details: serde_json::Value,
    /// The sections that `details` refers to. A source with many tables keeps those that have not changed.
    #[serde(skip)]
    pub sections: Vec<Section>,
    /// The source must treat these tables as if the file excluded them. The engine sets this each time.
    #[serde(skip)]
    pub paused: BTreeSet<TableId>,
}

/// A [`SourceState`] in a source's own types.
#[derive(Debug, Clone)]
pub struct TypedState<Position, Details> {
    pub position: Position,
    pub details: Details,
}

impl<Position: Serialize + DeserializeOwned, Details: Serialize + DeserializeOwned> TypedState<Position, Details> {
    /// `None` if the source has never been opened.
    pub fn load(saved: &SourceState) -> Result<Option<Self>> {
        if saved.position.is_null() {
            return Ok(None);
        }
        Ok(Some(Self {
            position: Position::deserialize(&saved.position)?,
            details: Details::deserialize(&saved.details)?,
        }))
    }

    pub fn store(&self) -> Result<SourceState> {
        Ok(SourceState {
            position: serde_json::to_value(&self.position)?,
            details: serde_json::to_value(&self.details)?,
            ..SourceState::default()
        })
    }
}
