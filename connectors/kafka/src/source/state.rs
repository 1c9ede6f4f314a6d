//! The source's part of a checkpoint.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{TableId, TableSchema, TypedState};
use serde::{Deserialize, Serialize};

use crate::client::identity::TopicIdentities;

/// For each topic, one offset for each of its partitions.
pub type Offsets = BTreeMap<String, Vec<i64>>;

/// The position holds each partition's next offset.
pub type State = TypedState<Offsets, Details>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Details {
    /// Where a bounded run ends, as that was when it first started.
    pub ends: Offsets,
    /// The user has given up the records that retention took. This holds for the next start only.
    pub skips_gaps: bool,
    /// The topics that the offsets belong to.
    #[serde(default, skip_serializing_if = "TopicIdentities::is_empty")]
    pub topics: TopicIdentities,
    /// For each topic, the table that its change records name, where the file has no `origin` to choose one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub origins: BTreeMap<String, String>,
    /// For each topic that is read by `origin`, the tables that have been given its records.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub readers: BTreeMap<String, Vec<TableId>>,
    /// The tables that follow their records.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub schemas: Vec<Arc<TableSchema>>,
    /// The topics that the next start reads from their beginning.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replayed: Vec<String>,
}

/// A partition that was added after `offsets` were taken has offset 0, since all of its records are new.
pub fn offset_of(offsets: &[i64], partition: usize) -> i64 {
    offsets.get(partition).copied().unwrap_or(0)
}
