//! The source's part of a checkpoint. Times are in milliseconds since 1970.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::{TableId, TypedState};
use serde::{Deserialize, Serialize};

/// For each stream, the sequence number of each shard's last emitted record.
pub type Position = BTreeMap<String, BTreeMap<String, String>>;

pub type State = TypedState<Position, Details>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Details {
    pub streams: BTreeMap<String, StreamState>,
    /// How many pages have been read. This rises also while nobody writes, so that `read_until` gets stored.
    pub pages: u64,
    /// The user has given up the records that retention took. This holds for the next start only.
    pub skips_gaps: bool,
    /// The streams that the next start reads from their oldest record.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub replayed: BTreeSet<String>,
    /// For each stream, the table that its change records name, where the file has no `origin` to choose one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub origins: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StreamState {
    /// These two tell the stream from another of the same name.
    pub arn: String,
    pub created: i64,
    pub retention_hours: u32,
    /// The records that arrived before this are not wanted.
    pub start: Option<i64>,
    /// The tables that have been given its records.
    pub readers: Vec<TableId>,
    /// The shards that are being read, wait for their parents, or have ended and not yet expired.
    pub shards: BTreeMap<String, ShardState>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ShardState {
    /// Every record that arrived before this has been emitted, is not wanted, or had expired at the first start.
    pub read_until: i64,
    /// No page of the shard has had a record or reached the present. `read_until` is then no earlier than the first
    /// start, since records expire all the time and those that do so just then are not taken for lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_new: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_ended: bool,
}
