//! What a checkpoint holds of the watermarks and the operators. The field names are part of its format.

use pipeline_api::{Code, Error, Result, TableId};
use pipeline_operators::runner::StoredOperator;
use pipeline_operators::watermark::StoredWatermark;
use pipeline_plan::config::Sharding;
use pipeline_plan::plan::Topology;
use serde::{Deserialize, Serialize};

use crate::kept_rows::StoredRows;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredOperators {
    /// The set of a pipeline that has one for all partitions.
    #[serde(flatten)]
    pub(crate) whole: StoredSet,
    /// Each partition's number, with its own set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) partitions: Vec<(u32, StoredSet)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) kept_rows: Vec<StoredRows>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredSet {
    pub watermarks: Vec<(TableId, StoredWatermark)>,
    pub operators: Vec<(TableId, StoredOperator)>,
}

impl StoredOperators {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether a run that goes on without it would give wrong results.
    pub fn is_needed(&self) -> bool {
        self.whole != StoredSet::default()
            || !self.partitions.is_empty()
            || self.kept_rows.iter().any(|rows| rows.is_needed)
    }

    /// The names of the states' files.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        let sets = self.partitions.iter().map(|(_, set)| set).chain([&self.whole]);
        let states = sets.flat_map(|set| &set.operators).map(|(_, operator)| &operator.state);
        states.chain(self.kept_rows.iter().map(|rows| &rows.state)).flat_map(|state| state.files())
    }

    /// What a shard with this topology takes over from the former shards.
    pub fn inherit<'a>(
        formers: impl Iterator<Item = &'a Self>,
        sharding: &Sharding,
        topology: &Topology,
    ) -> Result<Self> {
        let is_own_table = |id: &TableId| topology.streams.contains_key(id);
        let is_own_partition = |number: u32| sharding.assignment.shard.has_partition(number);

        let mut own = Self::default();
        for Self { whole, partitions, kept_rows } in formers {
            if sharding.is_by_partition && *whole != StoredSet::default() && !topology.operators.is_empty() {
                let message = "the savepoint's windows were not kept by partition, so their state cannot be split";
                let fix = "start the shards as a new pipeline. One that may grow later can start with `--shard 0/1`";
                return Err(Error::new(Code::StateMismatch, message).with_fix(fix));
            }
            let is_unsplittable = |rows: &&StoredRows| sharding.is_by_partition && rows.partition.is_none();
            if let Some(rows) = kept_rows.iter().filter(is_unsplittable).find(|rows| rows.is_needed) {
                let message = format!("the rows that a transform needs of {} cannot be split by partition", rows.table);
                return Err(Error::new(Code::StateMismatch, message).with_fix("start the shards as a new pipeline"));
            }
            own.whole.watermarks.extend(whole.watermarks.iter().filter(|(id, _)| is_own_table(id)).cloned());
            own.whole.operators.extend(whole.operators.iter().filter(|(id, _)| is_own_table(id)).cloned());
            own.partitions.extend(partitions.iter().filter(|(number, _)| is_own_partition(*number)).cloned());
            // Rows that are not kept by partition cannot be split by it, and are left behind.
            let is_own = |rows: &&StoredRows| match rows.partition {
                Some(number) => is_own_partition(number),
                None => !sharding.is_by_partition && is_own_table(&rows.table),
            };
            own.kept_rows.extend(kept_rows.iter().filter(is_own).cloned());
        }
        Ok(own)
    }

    pub(crate) fn partition(&self, number: u32) -> Option<&StoredSet> {
        self.partitions.iter().rfind(|(other, _)| *other == number).map(|(_, set)| set)
    }
}

impl StoredSet {
    pub fn watermark(&self, table: &TableId) -> Option<&StoredWatermark> {
        self.watermarks.iter().find(|(id, _)| id == table).map(|(_, watermark)| watermark)
    }

    pub fn operator(&self, name: &TableId) -> Option<&StoredOperator> {
        self.operators.iter().find(|(id, _)| id == name).map(|(_, operator)| operator)
    }
}
