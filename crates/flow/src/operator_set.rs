//! One set of a pipeline's watermarks and operators.
//!
//! **Invariant.** An operator works only while all that read it have nothing to do, so no queue holds more than one step
//! of the source or one piece of work.
//!
//! **Crashes.** A checkpoint holds every watermark and every operator as of one moment, with what is in their queues.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use pipeline_api::{ChangeBatch, Event, Lookup, Recopy, RecopyCause, Result, TableId};
use pipeline_operators::failure::Failure;
use pipeline_operators::operator::ResultBatch;
use pipeline_operators::runner::{EarlierRows, Runner};
use pipeline_operators::time::{BEGINNING, BatchTime};
use pipeline_operators::watermark::{IndexedPartition, Timeline, Watermark, partitions_to_pause, report_stall};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{OperatorNode, Plan, Renewal};
use pipeline_state::{StateConfig, UnsyncedFile};

use crate::stored::StoredSet;

const LATE_REPORT_INTERVAL: Duration = Duration::from_secs(10);

/// What a set is opened with.
pub struct SetSetup<'a> {
    pub pipeline: &'a Pipeline,
    pub plan: &'a Plan,
    pub state: &'a StateConfig,
    pub timeline: Timeline,
    pub saved: &'a StoredSet,
    pub renewal: &'a Renewal,
}

pub struct OperatorSet {
    /// Each comes after those that it reads.
    nodes: Vec<Node>,
    pub watermarks: BTreeMap<TableId, Watermark>,
    /// The tables that have watermarks. Those that an operator reads together are in one group.
    watermark_groups: Vec<BTreeSet<TableId>>,
    /// See [`Self::observe_loads`]. This is `None` until the source has told.
    unloaded: Option<BTreeSet<TableId>>,
    /// Once the source has ended, this is how many operators have been told so.
    ended_nodes: Option<usize>,
    late_rows_reported_at: Instant,
}

/// What one piece of an operator's work has given.
pub struct Worked {
    pub name: TableId,
    pub results: Vec<ResultBatch>,
    /// That of the operator's table, after these results.
    pub watermark: i64,
}

struct Node {
    name: TableId,
    runner: Runner,
    inputs: Vec<TableId>,
    /// For each input, see [`pipeline_plan::plan::Topology::ancestors`].
    ancestors: Vec<BTreeSet<TableId>>,
    /// For each input, the sources' tables that it is made of.
    source_tables: Vec<BTreeSet<TableId>>,
    /// The inputs whose sources have ended while others go on.
    ended_inputs: BTreeSet<usize>,
    /// For each input, how many late rows the log has told of.
    reported_late_rows: Vec<u64>,
    /// A later watermark would be too far ahead of the clock.
    watermark_limit: i64,
    /// The operator has dropped a stored watermark, and may give results again that it has given before.
    is_rewound: bool,
}

impl OperatorSet {
    pub fn open(setup: &SetSetup) -> Result<Self> {
        let now = Instant::now();
        let mut set = Self {
            nodes: Vec::new(),
            watermarks: BTreeMap::new(),
            watermark_groups: Vec::new(),
            unloaded: None,
            ended_nodes: None,
            late_rows_reported_at: now,
        };
        for node in &setup.plan.topology.operators {
            set.add_operator(setup, node, now)?;
        }
        Ok(set)
    }

    fn add_operator(&mut self, setup: &SetSetup, node: &OperatorNode, now: Instant) -> Result<()> {
        let SetSetup { pipeline, plan, renewal, .. } = setup;
        let name = &pipeline.operators[node.index].name;
        let Some(program) = plan.table_plans.get(name).and_then(|table| table.program.as_ref()) else { return Ok(()) };

        let starts_afresh = renewal.states.contains(name);
        let starts_whole =
            plan.topology.sources_of(pipeline, name).iter().all(|source| source.properties.starts_whole());
        let gets_all_rows = renewal.tables.contains(name) || (!starts_afresh && starts_whole);
        let mut runner = Runner::open(
            program,
            setup.state.divided_by(plan.topology.operators.len()),
            setup.saved.operator(name).filter(|_| !starts_afresh),
            if gets_all_rows { EarlierRows::None } else { EarlierRows::Missed },
        )?;

        if renewal.restated.contains(name) && !starts_afresh {
            runner.restate();
        }

        self.add_watermarks(setup, &node.inputs, now);
        let limit_of = |id| self.watermark_limit(id).or_else(|| self.watermark_limit(plan.topology.followed(id)));
        let watermark_limit = node.inputs.iter().filter_map(limit_of).max().unwrap_or(i64::MAX);
        self.nodes.push(Node {
            name: name.clone(),
            inputs: node.inputs.clone(),
            ancestors: node.inputs.iter().map(|id| plan.topology.ancestors(pipeline, id)).collect(),
            source_tables: node.inputs.iter().map(|id| plan.topology.source_tables(pipeline, id)).collect(),
            ended_inputs: BTreeSet::new(),
            reported_late_rows: (0..node.inputs.len()).map(|input| runner.late_rows(input)).collect(),
            watermark_limit,
            is_rewound: runner.drop_watermarks_after(watermark_limit),
            runner,
        });
        Ok(())
    }

    /// Opens the watermarks of one operator's inputs, and joins their groups.
    fn add_watermarks(&mut self, setup: &SetSetup, inputs: &[TableId], now: Instant) {
        let SetSetup { pipeline, plan, renewal, .. } = setup;
        let mut group = BTreeSet::new();
        for id in inputs.iter().filter(|id| plan.table_plans[id].time_column.is_some()) {
            let Some(rule) = plan.topology.streams[id].origin.watermark() else { continue };
            let saved = setup.saved.watermark(id).filter(|_| !renewal.tables.contains(id));
            let open = || Watermark::new(id, &pipeline.watermarks[rule], saved, setup.timeline, now);
            self.watermarks.entry(id.clone()).or_insert_with(open).sources = Vec::from_iter(plan.topology.roots(id));

            group.insert(id.clone());
            group.extend(self.watermark_groups.extract_if(.., |other| other.contains(id)).flatten());
        }
        self.watermark_groups.push(group);
    }

    fn watermark_limit(&self, table: &TableId) -> Option<i64> {
        match self.watermarks.get(table) {
            Some(watermark) => Some(watermark.limit()),
            None => self.nodes.iter().find(|node| node.name == *table).map(|node| node.watermark_limit),
        }
    }

    pub fn replan(&mut self, plan: &Plan) -> Result<()> {
        for node in &mut self.nodes {
            if let Some(program) = plan.table_plans.get(&node.name).and_then(|table| table.program.as_ref()) {
                node.runner.replan(program)?;
            }
        }
        for (id, watermark) in &mut self.watermarks {
            watermark.sources = Vec::from_iter(plan.topology.roots(id));
        }
        Ok(())
    }

    /// Calls `visit` for each operator that reads the table, with the index that the table has among its inputs.
    fn for_each_reader(
        &mut self,
        table: &TableId,
        mut visit: impl FnMut(&mut Runner, usize) -> Result<()>,
    ) -> Result<()> {
        for Node { inputs, runner, .. } in &mut self.nodes {
            (0..inputs.len()).filter(|&input| inputs[input] == *table).try_for_each(|input| visit(runner, input))?;
        }
        Ok(())
    }

    /// Queues a batch for each operator that reads its table.
    pub fn enqueue(&mut self, batch: &ChangeBatch, time: &BatchTime, failures: &mut Vec<Failure>) -> Result<()> {
        self.for_each_reader(&batch.schema.id, |runner, input| {
            failures.extend(runner.enqueue(input, batch, time)?);
            Ok(())
        })
    }

    /// Takes any event but changes.
    pub fn accept_notice(&mut self, event: &Event) -> Result<()> {
        self.for_each_reader(&event.schema().id, |runner, input| {
            match event {
                Event::RecopyStarted(Recopy { cause: RecopyCause::Backfill, .. }) => {}
                Event::RecopyStarted(_) | Event::Reset(_) => runner.start_recount(input)?,
                Event::RecopyEnded(_) => runner.end_recount(input),
                Event::Truncate { .. } => runner.clear(input),
                _ => {}
            }
            Ok(())
        })
    }

    /// Whether an operator waits for the first rows of an input.
    pub fn awaits_loads(&self) -> bool {
        self.nodes.iter().any(Node::awaits_loads)
    }

    /// Takes in which of the source's tables have not given their first rows yet.
    pub fn observe_loads(&mut self, unloaded: &BTreeSet<TableId>) {
        self.unloaded = Some(unloaded.clone());
        self.end_loads();
    }

    /// An input is loaded once the source has given all that it is made of, and the operators on the way have passed that on.
    pub fn end_loads(&mut self) {
        let Some(mut unloaded) = self.unloaded.clone().filter(|_| self.awaits_loads()) else { return };
        for node in &mut self.nodes {
            for (input, ancestors) in node.ancestors.iter().enumerate() {
                if ancestors.is_disjoint(&unloaded) {
                    node.runner.end_load(input);
                }
            }
            if node.runner.is_busy() {
                unloaded.insert(node.name.clone());
            }
        }
    }

    /// Whether an operator holds rows of this table that lack a column which it now stores.
    pub fn lacks_column_of(&self, table: &TableId) -> bool {
        let lacks = |node: &Node| {
            (0..node.inputs.len()).any(|input| node.inputs[input] == *table && node.runner.has_gained_column(input))
        };
        self.nodes.iter().any(lacks)
    }

    pub fn is_rewound(&self, name: &TableId) -> bool {
        self.nodes.iter().any(|node| node.name == *name && node.is_rewound)
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// Moves the watermarks, and returns the partitions to pause.
    pub fn observe_source(
        &mut self,
        partitions: &[IndexedPartition],
        is_in_snapshot: impl Fn(&TableId) -> bool,
        now: Instant,
    ) -> Vec<u32> {
        for watermark in self.watermarks.values_mut() {
            watermark.observe_source(partitions, watermark.sources.iter().any(&is_in_snapshot), now);
        }
        for node in &mut self.nodes {
            node.advance(&self.watermarks);
        }
        if now >= self.late_rows_reported_at + LATE_REPORT_INTERVAL {
            self.report_late_rows();
        }

        let mut paused = Vec::new();
        for group in &self.watermark_groups {
            let members = self.watermarks.iter_mut().filter(|(id, _)| group.contains(id));
            let mut watermarks: Vec<_> = members.map(|(_, watermark)| watermark).collect();
            report_stall(&mut watermarks, now);
            paused.extend(partitions_to_pause(&mut watermarks));
        }
        // Several named transforms may read one partition, and the slowest of them must get its rows.
        paused.retain(|&partition| !self.watermarks.values().any(|watermark| watermark.waits_for(partition)));
        paused
    }

    /// Each operator's name, with the late rows of all its inputs.
    pub fn late_rows(&self) -> impl Iterator<Item = (&TableId, u64)> {
        self.nodes
            .iter()
            .map(|node| (&node.name, (0..node.inputs.len()).map(|input| node.runner.late_rows(input)).sum()))
    }

    /// Each operator's name, with the size of its state.
    pub fn state_bytes(&self) -> impl Iterator<Item = (&TableId, u64)> {
        self.nodes.iter().map(|node| (&node.name, node.runner.state_bytes()))
    }

    pub fn report_late_rows(&mut self) {
        self.late_rows_reported_at = Instant::now();
        self.nodes.iter_mut().for_each(Node::report_late_rows);
    }

    /// The source has ended, so every window closes.
    pub fn end_input(&mut self) {
        self.ended_nodes.get_or_insert(0);
    }

    /// Ends an input whose sources have all ended. It takes one at a time, since an operator must have given all its
    /// results before its readers learn of the end.
    pub fn end_sources(&mut self, has_ended: impl Fn(&TableId) -> bool) {
        if self.is_busy() {
            return;
        }
        for node in &mut self.nodes {
            for (input, tables) in node.source_tables.iter().enumerate() {
                if !tables.is_empty() && tables.iter().all(&has_ended) && node.ended_inputs.insert(input) {
                    return node.runner.end_one_input(input);
                }
            }
        }
    }

    pub fn lookups(&self) -> Vec<Lookup> {
        let mut lookups = Vec::new();
        for node in self.nodes.iter().filter(|node| node.runner.looks_up()) {
            let [tables, looked_up] = &node.source_tables[..] else { continue };
            for table in tables {
                lookups.extend(looked_up.iter().map(|other| Lookup { table: table.clone(), looked_up: other.clone() }));
            }
        }
        lookups
    }

    pub fn is_busy(&self) -> bool {
        self.ended_nodes.is_some_and(|count| count < self.nodes.len())
            || self.nodes.iter().any(|node| node.runner.is_busy())
    }

    /// Does one piece of work, and queues its results for their readers.
    pub fn work(&mut self) -> Result<Option<Worked>> {
        let Some(node) = self.nodes.iter_mut().rfind(|node| node.runner.is_busy()) else {
            self.end_next_input();
            return Ok(None);
        };
        let mut results = node.runner.work()?;
        let name = node.name.clone();
        let watermark = node.runner.result_watermark();

        for ResultBatch { batch, times, failures } in &mut results {
            self.enqueue(batch, &BatchTime::of_changes(times), failures)?;
        }
        self.advance_readers(&name, watermark);
        Ok(Some(Worked { name, results, watermark }))
    }

    pub fn advance_readers(&mut self, table: &TableId, watermark: i64) {
        for Node { inputs, runner, .. } in &mut self.nodes {
            for input in (0..inputs.len()).filter(|&input| inputs[input] == *table) {
                runner.advance(input, watermark);
            }
        }
    }

    /// An operator learns of the source's end only once those before it have given all their results.
    fn end_next_input(&mut self) {
        if let Some(count) = &mut self.ended_nodes
            && let Some(node) = self.nodes.get_mut(*count)
        {
            node.runner.end_input();
            *count += 1;
        }
    }

    pub fn checkpoint(&mut self, unsynced: &mut Vec<UnsyncedFile>) -> Result<StoredSet> {
        let mut operators = Vec::new();
        for node in &mut self.nodes {
            let checkpoint = node.runner.checkpoint()?;
            operators.push((node.name.clone(), checkpoint.stored));
            unsynced.extend(checkpoint.unsynced);
        }
        let watermarks = self.watermarks.iter().map(|(id, watermark)| (id.clone(), watermark.checkpoint())).collect();
        Ok(StoredSet { watermarks, operators })
    }

    /// The names of the states' files that are in use.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().flat_map(|node| node.runner.files())
    }
}

impl Node {
    fn awaits_loads(&self) -> bool {
        (0..self.inputs.len()).any(|input| self.runner.awaits_load(input))
    }

    /// Gives the operator its inputs' watermarks.
    fn advance(&mut self, watermarks: &BTreeMap<TableId, Watermark>) {
        let open_inputs = || self.inputs.iter().enumerate().filter(|(input, _)| !self.ended_inputs.contains(input));
        for (input, id) in open_inputs() {
            self.runner.advance(input, watermarks.get(id).map_or(BEGINNING, Watermark::value));
        }
        // An idle input follows the slowest of the others. The table's own watermark stays, for its other readers.
        for (input, id) in open_inputs() {
            let others = (0..self.inputs.len()).filter(|&other| other != input);
            if watermarks.get(id).is_some_and(Watermark::is_idle)
                && let Some(slowest) = others.map(|other| self.runner.input_watermark(other)).min()
            {
                self.runner.advance(input, slowest);
            }
        }
    }

    fn report_late_rows(&mut self) {
        let program = self.runner.program();
        for (input, id) in self.inputs.iter().enumerate() {
            let count = self.runner.late_rows(input);
            if count <= self.reported_late_rows[input] {
                continue;
            }
            self.reported_late_rows[input] = count;
            let fate = match &program.inputs[input].late_table {
                Some(late_table) => format!("go to {}", late_table.id),
                None => "are left out; a late table would keep them".to_owned(),
            };
            tracing::warn!("late rows of {id} in {}: {count} so far. They {fate}", program.title);
        }
    }
}
