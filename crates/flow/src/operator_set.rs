//! One set of a pipeline's watermarks, windows and joins.
//!
//! **Invariant.** An operator works only while all that read it have nothing to do, so no queue holds more than one step of
//! the source or one piece of work.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use pipeline_api::{ChangeBatch, Error, Event, Partition, Result, TableId};
use serde::{Deserialize, Serialize};

use pipeline_operators::failure::Failure;
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{Origin, Plan, Renewal};
use pipeline_state::StateConfig;
use pipeline_state::UnsyncedLog;
use pipeline_operators::watermark::{StoredWatermark, Watermark, hold_back};
use pipeline_operators::window::{Operator, Produced, StoredOperator, Timing};

const LATE_REPORT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredStages {
    watermarks: Vec<(TableId, StoredWatermark)>,
    operators: Vec<(TableId, StoredOperator)>,
}

struct Stage {
    name: TableId,
    operator: Operator,
    inputs: Vec<TableId>,
    /// For each input, how many late rows the log has told of.
    reported: Vec<u64>,
    /// A later watermark would be too far ahead of the clock.
    limit: i64,
    /// It has dropped a stored watermark, and may give results again that it has given before.
    is_rewound: bool,
}

pub struct Stages {
    /// Each after those that it reads.
    stages: Vec<Stage>,
    pub watermarks: BTreeMap<TableId, Watermark>,
    /// The tables with watermarks, those that are joined together.
    groups: Vec<BTreeSet<TableId>>,
    /// How many stages have been told that the source has ended, once it has.
    finished: Option<usize>,
    reported_at: Instant,
}

impl StoredStages {
    pub fn logs(&self) -> impl Iterator<Item = &str> {
        self.operators.iter().filter_map(|(_, stored)| Some(stored.log.as_ref()?.file.as_str()))
    }

    pub fn take_from(&mut self, other: &Self, takes: impl Fn(&TableId) -> bool) {
        self.watermarks.extend(other.watermarks.iter().filter(|(id, _)| takes(id)).cloned());
        self.operators.extend(other.operators.iter().filter(|(id, _)| takes(id)).cloned());
    }
}

fn find<'a, T>(stored: &'a [(TableId, T)], id: &TableId) -> Option<&'a T> {
    stored.iter().find(|(other, _)| other == id).map(|(_, found)| found)
}

impl Stages {
    pub fn open(
        pipeline: &Pipeline,
        plan: &Plan,
        (room, has_clock): (StateConfig, bool),
        saved: &StoredStages,
        renewal: &Renewal,
    ) -> Result<Self> {
        let room = StateConfig { memory: room.memory / plan.topology.operators.len().max(1), ..room };
        let mut stages = Vec::<Stage>::new();
        let mut watermarks = BTreeMap::new();
        let mut groups = Vec::<BTreeSet<_>>::new();
        let now = Instant::now();
        for pipeline_plan::plan::OperatorNode { index, inputs } in &plan.topology.operators {
            let name = &pipeline.operators[*index].name;
            let Some(program) = plan.table_plans.get(name).and_then(|lane| lane.program.as_ref()) else { continue };
            let mut operator = Operator::open(
                program,
                room.clone(),
                find(&saved.operators, name).filter(|_| !renewal.states.contains(name)),
                !renewal.tables.contains(name) && (renewal.states.contains(name) || !pipeline.source.properties().starts_whole()),
            )?;
            let mut group = BTreeSet::new();
            for id in inputs.iter().filter(|id| plan.table_plans[id].time_column.is_some()) {
                if let Origin::Source { watermark: Some(rule), .. } = plan.topology.streams[id].origin {
                    let saved = find(&saved.watermarks, id).filter(|_| !renewal.tables.contains(id));
                    let watermark = || Watermark::new(id, &pipeline.watermarks[rule], saved, has_clock, now);
                    watermarks.entry(id.clone()).or_insert_with(watermark);
                    group.extend(groups.extract_if(.., |other| other.contains(id)).flatten().chain([id.clone()]));
                }
            }
            groups.push(group);
            let reported = (0..inputs.len()).map(|side| operator.late_rows(side)).collect();
            let limit_of = |id: &TableId| {
                let upstream = || stages.iter().find(|stage| stage.name == *id).map(|stage| stage.limit);
                watermarks.get(id).map(Watermark::limit).or_else(upstream)
            };
            let limit = inputs.iter().filter_map(limit_of).max().unwrap_or(i64::MAX);
            let is_rewound = operator.drop_watermarks_after(limit)?;
            stages.push(Stage { name: name.clone(), operator, inputs: inputs.clone(), reported, limit, is_rewound });
        }
        Ok(Self { stages, watermarks, groups, finished: None, reported_at: now })
    }

    pub fn replan(&mut self, plan: &Plan) -> Result<()> {
        let mut stages =
            self.stages.iter_mut().filter_map(|stage| Some((plan.table_plans.get(&stage.name)?.program.as_ref()?, stage)));
        stages.try_for_each(|(program, stage)| stage.operator.replan(program))
    }

    fn readers(&mut self, table: &TableId) -> impl Iterator<Item = (&mut Operator, usize)> {
        self.stages
            .iter_mut()
            .filter_map(move |stage| Some((&mut stage.operator, stage.inputs.iter().position(|input| input == table)?)))
    }

    pub fn enqueue(&mut self, batch: &ChangeBatch, timing: &Timing, failures: &mut Vec<Failure>) -> Result<()> {
        self.readers(&batch.schema.id).try_for_each(|(operator, side)| {
            operator.enqueue(side, batch, timing).map(|failed| failures.extend(failed))
        })
    }

    /// Takes any event but changes.
    pub fn notice(&mut self, event: &Event) -> Result<()> {
        let id = &event.schema().id;
        for (operator, side) in self.readers(id) {
            match event {
                Event::Truncate { .. } | Event::Reset(_) => operator.clear(side),
                Event::RecopyStarted(_) if operator.has_rows(side) => {
                    return Err(Error::fatal(format!(
                        "{id} must be copied again, and {} would count its rows twice\n  fix: `pipeline resnapshot FILE {id}` resets that state, and computes the results afresh",
                        operator.program().title
                    )));
                }
                Event::BackfillStarted(_) if operator.has_gained_column(side) => {
                    return Err(Error::fatal(format!(
                        "{id} has a new column with a default, which the rows that {} holds do not have\n  fix: `pipeline resnapshot FILE {id}` resets that state, and computes the results afresh",
                        operator.program().title
                    )));
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub fn is_rewound(&self, name: &TableId) -> bool {
        self.stages.iter().any(|stage| stage.name == *name && stage.is_rewound)
    }

    pub fn is_empty(&self) -> bool {
        self.stages.is_empty()
    }

    /// Returns the partitions to pause.
    pub fn look(
        &mut self,
        partitions: &[(u32, &Partition)],
        is_copying: impl Fn(&TableId) -> bool,
        now: Instant,
    ) -> Vec<u32> {
        self.watermarks
            .values_mut()
            .for_each(|watermark| watermark.look(partitions, is_copying(&watermark.table), now));
        for Stage { operator, inputs, .. } in &mut self.stages {
            for (side, id) in inputs.iter().enumerate() {
                operator.advance(
                    side,
                    self.watermarks.get(id).map_or(pipeline_operators::window::BEGINNING, |watermark| watermark.value),
                );
            }
            // An idle side of a join follows the other. The table's own watermark stays, for its other readers.
            if let [_, _] = inputs[..] {
                for side in [0, 1] {
                    if self.watermarks.get(&inputs[side]).is_some_and(Watermark::is_idle) {
                        operator.advance(side, operator.reached(1 - side));
                    }
                }
            }
        }
        if now >= self.reported_at + LATE_REPORT_INTERVAL {
            self.report_late_rows();
        }
        let hold = |group: &BTreeSet<TableId>| {
            hold_back(
                &mut self
                    .watermarks
                    .values_mut()
                    .filter(|watermark| group.contains(&watermark.table))
                    .collect::<Vec<_>>(),
                now,
            )
        };
        self.groups.iter().flat_map(hold).collect()
    }

    pub fn late_rows(&self) -> impl Iterator<Item = (&TableId, u64)> {
        self.stages
            .iter()
            .map(|stage| (&stage.name, (0..stage.inputs.len()).map(|side| stage.operator.late_rows(side)).sum()))
    }

    pub fn report_late_rows(&mut self) {
        self.reported_at = Instant::now();
        for Stage { operator, inputs, reported, .. } in &mut self.stages {
            for (side, (id, reported)) in inputs.iter().zip(reported).enumerate() {
                let count = operator.late_rows(side);
                let program = operator.program();
                let fate = program.inputs[side]
                    .late
                    .as_ref()
                    .map_or("are left out; a late table would keep them".to_owned(), |late| {
                        format!("go to {}", late.id)
                    });
                if count > std::mem::replace(reported, count) {
                    tracing::warn!("late rows of {id} in {}: {count} so far. They {fate}", program.title);
                }
            }
        }
    }

    /// The source has ended, so every window closes.
    pub fn finish(&mut self) {
        self.finished.get_or_insert(0);
    }

    pub fn is_busy(&self) -> bool {
        self.finished.is_some_and(|count| count < self.stages.len())
            || self.stages.iter().any(|stage| stage.operator.is_busy())
    }

    /// Does one piece of work, and queues what that produced for its readers.
    pub fn work(&mut self) -> Result<Vec<Produced>> {
        let Some(stage) = self.stages.iter_mut().rfind(|stage| stage.operator.is_busy()) else {
            if let Some((count, stage)) = self
                .finished
                .as_mut()
                .and_then(|count| Some((self.stages.get_mut(*count)?, count)))
                .map(|(stage, count)| (count, stage))
            {
                stage.operator.finish();
                *count += 1;
            }
            return Ok(Vec::new());
        };
        let mut produced = stage.operator.work()?;
        let name = stage.name.clone();
        let watermark = stage.operator.watermark();
        for Produced { batch, stamps, failures } in &mut produced {
            let after = stamps.last().map_or(pipeline_operators::window::BEGINNING, |stamp| stamp.watermark);
            self.enqueue(batch, &Timing { stamps, after, ..Timing::NONE }, failures)?;
        }
        self.readers(&name).for_each(|(reader, side)| reader.advance(side, watermark));
        Ok(produced)
    }

    pub fn checkpoint(&mut self, unsynced: &mut Vec<UnsyncedLog>) -> Result<StoredStages> {
        let mut operators = Vec::new();
        for Stage { name, operator, .. } in &mut self.stages {
            let (stored, log) = operator.checkpoint()?;
            operators.push((name.clone(), stored));
            unsynced.extend(log);
        }
        let watermarks = self.watermarks.iter().map(|(id, watermark)| (id.clone(), watermark.store())).collect();
        Ok(StoredStages { watermarks, operators })
    }

    /// The names of those that are being written.
    pub fn logs(&self) -> impl Iterator<Item = &str> {
        self.stages.iter().filter_map(|stage| stage.operator.log_name())
    }
}
