//! One of several instances that run one file.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::TableId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    /// Counted from 0.
    pub index: u32,
    pub count: u32,
}

impl Shard {
    pub const MOST: u32 = 256;

    pub fn all(count: u32) -> impl Iterator<Item = Self> {
        (0..count).map(move |index| Self { index, count })
    }

    /// What its state, its slot and its topic are named with. Those are stored, so it never changes.
    pub fn label(self) -> String {
        format!("{}-of-{}", self.index, self.count)
    }

    pub fn from_label(label: &str) -> Option<Self> {
        label.replace("-of-", "/").parse().ok().filter(|shard: &Self| shard.label() == label)
    }

    pub fn has_partition(self, partition: u32) -> bool {
        partition % self.count == self.index
    }
}

impl FromStr for Shard {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |(index, count): (&str, &str)| {
            Some(Self { index: index.trim().parse().ok()?, count: count.trim().parse().ok()? })
        };
        let shard =
            text.split_once('/').and_then(parse).filter(|shard| shard.index < shard.count && shard.count <= Self::MOST);
        shard.ok_or_else(|| {
            format!("write I/N, such as 0/3. I counts from 0 and is less than N, and N is up to {}", Self::MOST)
        })
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

/// What a shard takes of the source. A database is split by its tables, and Kafka by its partitions.
#[derive(Clone)]
pub struct ShardAssignment {
    pub shard: Shard,
    /// The index of the shard that has a database's table.
    pub owner: Arc<dyn Fn(&TableId) -> u32 + Send + Sync>,
    /// The tables that windows read, whose every key must stay in one partition.
    pub windowed: Vec<TableId>,
}

impl ShardAssignment {
    pub fn has_table(&self, id: &TableId) -> bool {
        (self.owner)(id) == self.shard.index
    }
}

impl fmt::Debug for ShardAssignment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shard.fmt(f)
    }
}
