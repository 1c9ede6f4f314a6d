//! All of a pipeline's operators. A shard of a Kafka source has a set of them for each of its partitions, with its own
//! watermarks and state. Its results then do not depend on the number of shards, and a set can move to another shard.
//!
//! **Crashes.** A state's file is removed only when a committed checkpoint no longer names it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Instant;

use pipeline_api::{ChangeBatch, Event, Lookup, Partition, Result, TableId};
use pipeline_operators::watermark::{IndexedPartition, Timeline, WatermarkStatus};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{History, Plan, Renewal};
use pipeline_state::{StateConfig, UnsyncedFile};

use crate::kept_tables::KeptTables;
use crate::operator_set::{OperatorSet, SetSetup, Worked};
use crate::stored::{StoredOperators, StoredSet};

pub struct OperatorSetup<'a> {
    pub state: StateConfig,
    /// The source's partitions, if each is to have a set of its own.
    pub partitions: Option<&'a [Partition]>,
    pub timeline: Timeline,
    pub saved: &'a StoredOperators,
    pub renewal: &'a Renewal,
    /// The history that `saved` belongs to.
    pub previous: &'a History,
}

pub struct OperatorCheckpoint {
    pub stored: StoredOperators,
    /// These must reach the disk before the checkpoint is committed.
    pub unsynced: Vec<UnsyncedFile>,
}

#[derive(Default)]
pub struct OperatorStatus {
    /// The key is the table's name.
    pub watermarks: BTreeMap<String, WatermarkStatus>,
    /// The key is the operator's name.
    pub late_rows: BTreeMap<String, u64>,
    /// The key is the operator's name.
    pub state_bytes: BTreeMap<String, u64>,
}

/// Which rows a set takes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SetKey {
    Whole,
    /// The set takes the partition with this number, of every table.
    Partition(u32),
}

pub struct Operators {
    sets: BTreeMap<SetKey, OperatorSet>,
    /// For each [`pipeline_api::Change::partition`], its set if an operator reads it. This is empty if there is one set.
    partition_sets: Vec<Option<SetKey>>,
    pub kept: KeptTables,
    folder: PathBuf,
    /// The files that the latest checkpoint names.
    checkpointed_files: Vec<String>,
}

impl Operators {
    pub fn open(pipeline: &Pipeline, plan: &Plan, setup: OperatorSetup) -> Result<Self> {
        let OperatorSetup { state, partitions, timeline, saved, renewal, previous } = setup;
        let keeps_rows = plan.table_plans.values().any(|table| table.kept_rows.is_some());
        let state = state.divided_by(usize::from(keeps_rows) + usize::from(!plan.topology.operators.is_empty()));
        let is_continued = |id: &TableId| !renewal.tables.contains(id) && !renewal.states.contains(id);
        let saved_rows = saved.kept_rows.iter().filter(|rows| is_continued(&rows.table)).cloned().collect();
        let delivered = plan.topology.streams.keys().filter(|id| previous.has_delivered(id) && is_continued(id));
        let kept = KeptTables::open(
            plan,
            state.clone(),
            partitions.unwrap_or_default(),
            saved_rows,
            delivered.cloned().collect(),
        )?;

        let set_of = |partition: &Partition| {
            let is_read = plan.topology.streams.get(&partition.table).is_some_and(|stream| !stream.readers.is_empty());
            is_read.then_some(SetKey::Partition(partition.number))
        };
        let partition_sets: Vec<Option<SetKey>> = partitions.unwrap_or_default().iter().map(set_of).collect();
        let keys: BTreeSet<SetKey> = match partitions {
            Some(_) => partition_sets.iter().flatten().copied().collect(),
            None => [SetKey::Whole].into(),
        };

        let state = state.divided_by(keys.len());
        let nothing_saved = StoredSet::default();
        let mut sets = BTreeMap::new();
        for key in keys {
            let saved = match key {
                SetKey::Whole => &saved.whole,
                SetKey::Partition(number) => saved.partition(number).unwrap_or(&nothing_saved),
            };
            sets.insert(key, OperatorSet::open(&SetSetup { pipeline, plan, state: &state, timeline, saved, renewal })?);
        }
        Ok(Self { sets, partition_sets, kept, folder: state.folder, checkpointed_files: Vec::new() })
    }

    /// The set that takes a batch. Where there are several, the source gives a batch the changes of one partition.
    pub fn set_for(&mut self, batch: &ChangeBatch) -> Option<&mut OperatorSet> {
        let partition = batch.iter().next().map_or(0, |change| change.partition);
        let key = self.partition_sets.get(partition as usize).copied().flatten();
        self.sets.get_mut(&key.unwrap_or(SetKey::Whole))
    }

    pub fn replan(&mut self, plan: &Plan) -> Result<()> {
        self.kept.replan(plan)?;
        self.sets.values_mut().try_for_each(|set| set.replan(plan))
    }

    /// Takes any event but changes.
    pub fn accept_notice(&mut self, event: &Event) -> Result<()> {
        self.kept.accept_notice(event)?;
        self.sets.values_mut().try_for_each(|set| set.accept_notice(event))
    }

    pub fn lacks_column_of(&self, table: &TableId) -> bool {
        self.sets.values().any(|set| set.lacks_column_of(table))
    }

    /// Whether an operator has dropped a stored watermark, and may give results again.
    pub fn is_rewound(&self, name: &TableId) -> bool {
        self.sets.values().any(|set| set.is_rewound(name))
    }

    pub fn is_empty(&self) -> bool {
        self.sets.values().all(OperatorSet::is_empty)
    }

    pub fn observe_source(
        &mut self,
        partitions: &[Partition],
        is_in_snapshot: impl Fn(&TableId) -> bool,
        now: Instant,
    ) -> Vec<u32> {
        let mut paused = Vec::new();
        for (&key, set) in &mut self.sets {
            let is_own = |partition: &Partition| key == SetKey::Whole || key == SetKey::Partition(partition.number);
            let indexed = (0..).zip(partitions).map(|(index, partition)| IndexedPartition { index, partition });
            let own: Vec<_> = indexed.filter(|indexed| is_own(indexed.partition)).collect();
            paused.extend(set.observe_source(&own, &is_in_snapshot, now));
        }
        paused
    }

    pub fn awaits_loads(&self) -> bool {
        self.sets.values().any(OperatorSet::awaits_loads)
    }

    pub fn observe_loads(&mut self, unloaded: &BTreeSet<TableId>) {
        self.sets.values_mut().for_each(|set| set.observe_loads(unloaded));
    }

    /// This is called when an operator's results have reached all their readers.
    pub fn end_loads(&mut self) {
        self.sets.values_mut().for_each(OperatorSet::end_loads);
    }

    pub fn status(&self) -> OperatorStatus {
        let mut status = OperatorStatus::default();
        for set in self.sets.values() {
            for (id, watermark) in &set.watermarks {
                let entry = status.watermarks.entry(id.to_string());
                entry.and_modify(|all| all.merge(watermark.status())).or_insert_with(|| watermark.status());
            }
            for (name, rows) in set.late_rows() {
                *status.late_rows.entry(name.to_string()).or_default() += rows;
            }
            for (name, bytes) in set.state_bytes() {
                *status.state_bytes.entry(name.to_string()).or_default() += bytes;
            }
        }
        status
    }

    pub fn report_late_rows(&mut self) {
        self.sets.values_mut().for_each(OperatorSet::report_late_rows);
    }

    pub fn end_input(&mut self) {
        self.sets.values_mut().for_each(OperatorSet::end_input);
    }

    pub fn end_sources(&mut self, has_ended: impl Fn(&TableId) -> bool) {
        self.sets.values_mut().for_each(|set| set.end_sources(&has_ended));
    }

    pub fn lookups(&self) -> Vec<Lookup> {
        self.sets.values().flat_map(OperatorSet::lookups).collect()
    }

    pub fn is_busy(&self) -> bool {
        self.sets.values().any(OperatorSet::is_busy)
    }

    /// Does one piece of work.
    pub fn work(&mut self) -> Result<Option<Worked>> {
        self.sets.values_mut().find(|set| set.is_busy()).map_or(Ok(None), OperatorSet::work)
    }

    /// Tells the readers of a named transform's table how far the results that it reads have come. Only a pipeline with
    /// one set has such readers.
    pub fn advance(&mut self, table: &TableId, watermark: i64) {
        self.sets.values_mut().for_each(|set| set.advance_readers(table, watermark));
    }

    pub fn checkpoint(&mut self) -> Result<OperatorCheckpoint> {
        let mut stored = StoredOperators::default();
        let mut unsynced = Vec::new();
        for (key, set) in &mut self.sets {
            let stored_set = set.checkpoint(&mut unsynced)?;
            match *key {
                SetKey::Whole => stored.whole = stored_set,
                SetKey::Partition(number) => stored.partitions.push((number, stored_set)),
            }
        }
        stored.kept_rows = self.kept.checkpoint(&mut unsynced)?;
        self.checkpointed_files = stored.files().map(str::to_owned).collect();
        Ok(OperatorCheckpoint { stored, unsynced })
    }

    pub fn remove_unused_files(&self) {
        let in_use = self.sets.values().flat_map(OperatorSet::files).chain(self.kept.files());
        let needed: Vec<&str> = in_use.chain(self.checkpointed_files.iter().map(String::as_str)).collect();
        pipeline_state::remove_unused_files(&self.folder, &needed);
    }
}
