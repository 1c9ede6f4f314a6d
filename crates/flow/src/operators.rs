//! All of a pipeline's windows and joins. A shard of a Kafka source has a set of them for each of its partitions, with its
//! own watermarks and state. Its results then do not depend on the number of shards, and a set can move to another.
//!
//! **Crashes.** A state log is removed only when a committed checkpoint no longer names it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use pipeline_api::{ChangeBatch, Error, Event, Partition, Result, TableId};
use serde::{Deserialize, Serialize};

use super::stages::{Stages, StoredStages};
use pipeline_plan::config::Pipeline;
use pipeline_operators::watermark::{Timeline, WatermarkStatus};
use pipeline_plan::plan::{Topology, Plan, Renewal};
use pipeline_plan::config::Sharding;
use pipeline_state::StateConfig;
use pipeline_state::UnsyncedLog;
use pipeline_operators::window::{Produced};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredOperators {
    #[serde(flatten)]
    whole: StoredStages,
    /// By the partition's number.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    partitions: Vec<(u32, StoredStages)>,
}

impl StoredOperators {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The names of its state logs.
    pub fn logs(&self) -> impl Iterator<Item = &str> {
        self.partitions.iter().map(|(_, stages)| stages).chain([&self.whole]).flat_map(StoredStages::logs)
    }

    /// What a shard with this topology takes over from former ones.
    pub fn inherit<'a>(formers: impl Iterator<Item = &'a Self>, sharding: &Sharding, topology: &Topology) -> Result<Self> {
        let mut own = Self::default();
        for former in formers {
            if sharding.is_by_partition && former.whole != StoredStages::default() && !topology.operators.is_empty() {
                return Err(Error::fatal(
                    "the savepoint's windows were not kept by partition, so their state cannot be split\n  \
                     fix: start the shards as a new pipeline. One that may grow later can start with `--shard 0/1`",
                ));
            }
            own.whole.take_from(&former.whole, |id| topology.streams.contains_key(id));
            own.partitions.extend(
                former.partitions.iter().filter(|(number, _)| sharding.assignment.shard.has_partition(*number)).cloned(),
            );
        }
        Ok(own)
    }
}

pub struct Operators {
    /// By the partition's number, or one for all.
    sets: BTreeMap<Option<u32>, Stages>,
    /// For each [`pipeline_api::Change::partition`], its key in `sets`. Empty if there is one set.
    keys: Vec<Option<u32>>,
    logs: PathBuf,
    /// The logs that the latest checkpoint names.
    checkpointed: Vec<String>,
}

pub struct OperatorSetup<'a> {
    pub state: StateConfig,
    pub partitions: Option<&'a [Partition]>,
    pub timeline: Timeline,
    pub saved: &'a StoredOperators,
    pub renewal: &'a Renewal,
}

pub struct OperatorCheckpoint {
    pub stored: StoredOperators,
    pub unsynced_logs: Vec<UnsyncedLog>,
}

pub struct OperatorStatus {
    pub watermarks: BTreeMap<String, WatermarkStatus>,
    pub late_rows: BTreeMap<String, u64>,
}

impl Operators {
    pub fn open(pipeline: &Pipeline, plan: &Plan, setup: OperatorSetup) -> Result<Self> {
        let OperatorSetup { state: room, partitions, timeline, saved, renewal } = setup;
        let has_clock = timeline == Timeline::Live;
        let is_read = |partition: &Partition| {
            plan.topology.streams.get(&partition.table).is_some_and(|stream| !stream.readers.is_empty())
        };
        let key = |partition: &Partition| is_read(partition).then_some(partition.number);
        let keys: Vec<Option<u32>> = partitions.into_iter().flatten().map(key).collect();
        let mut wanted: BTreeMap<_, _> = keys.iter().filter(|key| key.is_some()).map(|key| (*key, None)).collect();
        wanted.extend(partitions.is_none().then_some((None, Some(&saved.whole))));
        for (number, stages) in &saved.partitions {
            wanted.entry(Some(*number)).and_modify(|saved| *saved = Some(stages));
        }
        let room = StateConfig { memory: room.memory / wanted.len().max(1), ..room };
        let none = StoredStages::default();
        let open = |(key, saved): (_, Option<_>)| {
            Ok((key, Stages::open(pipeline, plan, (room.clone(), has_clock), saved.unwrap_or(&none), renewal)?))
        };
        Ok(Self {
            sets: wanted.into_iter().map(open).collect::<Result<_>>()?,
            keys,
            logs: room.logs,
            checkpointed: Vec::new(),
        })
    }

    /// The set that takes a batch. Where there are several, the source gives a batch the changes of one partition.
    pub fn of(&mut self, batch: &ChangeBatch) -> Option<&mut Stages> {
        let partition = batch.iter().next().map_or(0, |change| change.partition);
        self.sets.get_mut(self.keys.get(partition as usize).unwrap_or(&None))
    }

    pub fn replan(&mut self, plan: &Plan) -> Result<()> {
        self.sets.values_mut().try_for_each(|stages| stages.replan(plan))
    }

    /// Takes any event but changes.
    pub fn notice(&mut self, event: &Event) -> Result<()> {
        self.sets.values_mut().try_for_each(|stages| stages.notice(event))
    }

    /// Whether an operator has dropped a stored watermark, and may give results again.
    pub fn is_rewound(&self, name: &TableId) -> bool {
        self.sets.values().any(|stages| stages.is_rewound(name))
    }

    pub fn is_empty(&self) -> bool {
        self.sets.values().all(Stages::is_empty)
    }

    /// Takes in how the source stands between two steps, and returns the partitions to pause.
    pub fn look(&mut self, partitions: &[Partition], is_copying: impl Fn(&TableId) -> bool, now: Instant) -> Vec<u32> {
        let look = |(key, stages): (&Option<u32>, &mut Stages)| {
            let own =
                (0..).zip(partitions).filter(|(_, partition)| key.is_none_or(|number| number == partition.number));
            stages.look(&own.collect::<Vec<_>>(), &is_copying, now)
        };
        self.sets.iter_mut().flat_map(look).collect()
    }

    /// Each table's least watermark, and each operator's late rows.
    pub fn figures(&self) -> (BTreeMap<String, WatermarkStatus>, BTreeMap<String, u64>) {
        let (mut watermarks, mut late_rows) = (BTreeMap::<_, WatermarkStatus>::new(), BTreeMap::new());
        for stages in self.sets.values() {
            for (id, own) in stages.watermarks.iter().map(|(id, watermark)| (id.to_string(), watermark.figures())) {
                let all = watermarks.entry(id).or_insert(WatermarkStatus { time: own.time, partitions: Vec::new() });
                all.time = all.time.zip(own.time).map(|(a, b)| a.min(b));
                all.partitions.extend(own.partitions);
            }
            stages.late_rows().for_each(|(name, rows)| *late_rows.entry(name.to_string()).or_default() += rows);
        }
        (watermarks, late_rows)
    }

    pub fn report_late_rows(&mut self) {
        self.sets.values_mut().for_each(Stages::report_late_rows);
    }

    /// The source has ended, so every window closes.
    pub fn finish(&mut self) {
        self.sets.values_mut().for_each(Stages::finish);
    }

    pub fn is_busy(&self) -> bool {
        self.sets.values().any(Stages::is_busy)
    }

    /// Does one piece of work.
    pub fn work(&mut self) -> Result<Vec<Produced>> {
        self.sets.values_mut().find(|stages| stages.is_busy()).map_or(Ok(Vec::new()), Stages::work)
    }

    pub fn checkpoint(&mut self) -> Result<(StoredOperators, Vec<UnsyncedLog>)> {
        let mut stored = StoredOperators::default();
        let mut unsynced = Vec::new();
        for (key, stages) in &mut self.sets {
            match (key, stages.checkpoint(&mut unsynced)?) {
                (Some(number), stages) => stored.partitions.push((*number, stages)),
                (None, stages) => stored.whole = stages,
            }
        }
        self.checkpointed = stored.logs().map(str::to_owned).collect();
        Ok((stored, unsynced))
    }

    /// The latest checkpoint has been committed. A log that cannot be removed now is tried again after the next.
    pub fn confirm(&self) {
        let open = self.sets.values().flat_map(Stages::logs);
        let needed: Vec<&str> = open.chain(self.checkpointed.iter().map(String::as_str)).collect();
        for entry in std::fs::read_dir(&self.logs).into_iter().flatten().flatten() {
            if !needed.iter().any(|name| entry.file_name() == *name) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }
}
