//! What happens to each table: its transform, the operators that read it, its routes, and its shape in each sink.

mod edits;
mod fit;
mod table_plans;
mod topology;
mod masks;
mod merge;
mod policy;
mod route;
mod shape;
mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{
    ChangeBatch, ChangeMode, Column, Error, FoundTable, HeldBack, Identities, Problem, Result, RowError, Severity,
    SinkTable, SourceName, TableId, TableSchema,
};

use crate::config::{Pipeline, SinkBlock};
pub use edits::{Edit, Recipes, Renewal};
pub use table_plans::TablePlan;
use table_plans::LaneBuilder;
pub use topology::{Knowledge, Topology, Origin};
pub use masks::Masks;
pub use policy::{Behavior, Kind, Policy, Verdict};
pub use route::Route;
use shape::{Evolution, Shape};
use stored::Record;
pub use stored::StoredPlan;

/// What a plan is made from, beside the file, the tables and the plan before it.
#[derive(Default)]
pub struct PlanInputs<'a> {
    pub renewal: Renewal,
    /// The tables as the source's catalog has them, which may be ahead of its log.
    pub catalog: &'a [Arc<TableSchema>],
    /// It has just been read.
    pub is_catalog_current: bool,
    /// The tables themselves come from the catalog, so their columns cannot be traced to the last plan's.
    pub is_inspection: bool,
    /// From [`Plan::screen`]. The tables that they hold back are not given to the plan.
    pub masks: Masks,
}

#[derive(Debug, Clone, Default)]
pub struct Plan {
    /// Every table that routes have ever led to, as it last was.
    tables: BTreeMap<TableId, Arc<TableSchema>>,
    /// The source's tables.
    pub captured: BTreeSet<TableId>,
    /// By the sink's key.
    shapes: BTreeMap<String, BTreeMap<TableId, Shape>>,
    records: BTreeMap<TableId, Record>,
    /// The tables that have had several origins.
    merged: BTreeSet<TableId>,
    /// See [`Recipes::states`].
    states: BTreeMap<TableId, String>,
    pub masks: Masks,
    /// The tables that are filled anew. This and what follows are not stored.
    renewed: BTreeSet<TableId>,
    source: SourceName,
    pub topology: Topology,
    pub table_plans: BTreeMap<TableId, TablePlan>,
}

impl Plan {
    pub fn knowledge(&self) -> Knowledge {
        if self.tables.is_empty() { Knowledge::Complete } else { Knowledge::Running }
    }

    /// Whether the sinks have ever been given this table of the source's.
    pub fn has_delivered(&self, id: &TableId) -> bool {
        self.records.contains_key(id) || self.tables.contains_key(id)
    }

    /// The tables that the sinks get nothing of, or not every column.
    pub fn held_back(&self) -> Vec<HeldBack> {
        let mut held_back = self.masks.held_back();
        for (table, lane) in &self.table_plans {
            for column in lane.transform.iter().flat_map(|transform| &transform.withheld) {
                held_back.push(HeldBack {
                    table: table.clone(),
                    reason: format!("its column {column} is left out, since it may be a masked one under a new name"),
                    fix: format!(
                        "name `{column}` in the projection, masked or as it is, and run with `--on-edit copy`"
                    ),
                });
            }
        }
        held_back
    }

    /// Each table whose transform no longer reads the column that it read in `previous`, with that column's name. The rows
    /// that the sinks hold were computed from the old one.
    pub fn replaced_inputs<'a>(&'a self, previous: &'a Self) -> impl Iterator<Item = (&'a TableId, &'a str)> {
        self.captured.iter().filter_map(|id| {
            let old = previous.records.get(id)?;
            let new = self.records.get(id)?;
            let is_replaced =
                |read: &&Column| !new.memory.read.iter().any(|now| now.name == read.name && now.id == read.id);
            let replaced = old.memory.read.iter().find(is_replaced)?;
            (old.rows == new.rows && previous.captured.contains(id)).then_some((id, replaced.name.as_str()))
        })
    }

    /// The plan for the source's tables as they are now. It can be run only if no problem is an error.
    pub fn next(
        &self,
        pipeline: &Pipeline,
        topology: Topology,
        tables: &[Arc<TableSchema>],
        basis: &PlanInputs,
        problems: &mut Vec<Problem>,
    ) -> Self {
        let table_plans = LaneBuilder { pipeline, topology: &topology, previous: self, basis, problems }.build(tables);
        let captured = tables.iter().map(|table| table.id.clone()).collect();
        let mut next = Self {
            tables: self.tables.clone(),
            merged: self.merged.clone(),
            masks: basis.masks.clone(),
            captured,
            source: SourceName {
                product: pipeline.source.product(),
                database: tables.first().and_then(|table| pipeline.source.database(&table.id)),
            },
            topology,
            table_plans,
            ..Self::default()
        };
        next.record(pipeline, self);
        problems.extend(next.held_back().iter().map(HeldBack::warning));
        // An origin that is new has nothing to deliver again.
        let is_fresh = |origin: &TableId| {
            basis.renewal.tables.contains(origin)
                || !(self.captured.contains(origin) || self.records.contains_key(origin))
        };
        let renewed = next.topology.targets.iter().filter(|(_, target)| {
            target.origins.iter().any(|origin| basis.renewal.tables.contains(origin))
                && target.origins.iter().all(is_fresh)
        });
        next.renewed = renewed.map(|(id, _)| id.clone()).collect();
        for id in next.topology.targets.keys().cloned().collect::<Vec<_>>() {
            problems.extend(next.add_target(pipeline, &id, self, basis));
        }
        for (index, sink) in pipeline.sinks.iter().enumerate() {
            problems.extend(next.add_shapes(index, sink, self, basis).err().map(Problem::from));
            if sink.config.reads_hints() {
                next.add_hints(sink, tables);
            }
            problems.extend(sink.config.check(&next.sink_tables(sink)));
        }
        for problem in problems.iter_mut().filter(|problem| problem.must_be_acknowledged) {
            if problem.id.is_some_and(|id| !pipeline.acknowledged.contains(&id)) {
                problem.severity = Severity::Error;
            }
        }
        next
    }

    /// The same for a run that is under way, which only an error concerns.
    pub fn advance(
        &self,
        pipeline: &Pipeline,
        tables: &[Arc<TableSchema>],
        identities: &Identities,
        (catalog, is_catalog_current): (&[Arc<TableSchema>], bool),
        problems: &mut Vec<Problem>,
    ) -> Self {
        let masks = self.screen(pipeline, tables, identities, catalog, true, false);
        let tables = masks.admitted(tables);
        let ids: Vec<TableId> = tables.iter().map(|table| table.id.clone()).collect();
        let topology = Topology::new(pipeline, &ids, Knowledge::Running, problems);
        self.next(
            pipeline,
            topology,
            &tables,
            &PlanInputs { catalog, is_catalog_current, masks, ..PlanInputs::default() },
            problems,
        )
    }

    fn record(&mut self, pipeline: &Pipeline, previous: &Self) {
        let Recipes { tables, states } = Recipes::of(pipeline, &self.topology);
        // A table that the source has dropped may come back.
        let absent =
            previous.records.iter().filter(|(id, record)| !record.is_made && !self.topology.streams.contains_key(id));
        self.records = absent.map(|(id, record)| (id.clone(), record.clone())).collect();
        for (id, recipe) in tables {
            let memory = self
                .table_plans
                .get(&id)
                .and_then(TablePlan::last_transform)
                .map(|transform| transform.memory.clone())
                .unwrap_or_default();
            let record = Record {
                rows: recipe.rows,
                memory,
                targets: self.topology.streams[&id].targets.clone(),
                is_made: !self.captured.contains(&id),
                hides_columns: self
                    .table_plans
                    .get(&id)
                    .and_then(|lane| lane.transform.as_ref())
                    .is_some_and(|transform| transform.hides_columns()),
            };
            if record.is_made || !record.rows.is_empty() || record.targets != [id.clone()] {
                self.records.insert(id, record);
            }
        }
        self.states = states;
    }

    fn origins(&self, target: &TableId) -> Vec<&TablePlan> {
        self.topology.targets[target].origins.iter().filter_map(|origin| self.table_plans.get(origin)).collect()
    }

    fn add_target(&mut self, pipeline: &Pipeline, id: &TableId, previous: &Self, basis: &PlanInputs) -> Option<Problem> {
        let table_plans = self.origins(id);
        let route = self.topology.targets[id].unvouched_route;
        // A merged table may hold rows of an origin that is gone, so its columns outlast even a new copy.
        let so_far = previous.tables.get(id).filter(|_| !basis.is_inspection);
        let is_newcomer = |origin: &TableId| {
            origin != id && previous.records.get(origin).is_none_or(|record| !record.targets.contains(id))
        };
        let first = &table_plans.first()?.output;
        let is_merged =
            table_plans.len() > 1 || (so_far.is_some() && (previous.merged.contains(id) || is_newcomer(&first.id)));
        if !is_merged {
            let schema = if first.id == *id {
                first.clone()
            } else {
                Arc::new(TableSchema { id: id.clone(), ..(**first).clone() })
            };
            self.merged.remove(id);
            self.tables.insert(id.clone(), schema);
            return None;
        }
        // A table keeps both rows of one key. In a topic one replaces the other, and a delete takes both.
        let has_topic = self.topology.targets[id].sinks.iter().any(|sink| pipeline.sinks[*sink].config.decides());
        let must_be_acknowledged = has_topic && !previous.merged.contains(id);
        let warning = route.and_then(|route| merge::colliding_keys(id, &table_plans, route));
        let warning = warning.map(|warning| Problem { must_be_acknowledged, ..warning });
        match merge::merge(id, so_far.map(AsRef::as_ref), &table_plans) {
            Ok(schema) => self.tables.insert(id.clone(), schema.into()),
            Err(problem) => return Some(Problem { place: route, ..problem }),
        };
        self.merged.insert(id.clone());
        warning
    }

    fn add_shapes(&mut self, index: usize, sink: &SinkBlock, previous: &Self, basis: &PlanInputs) -> Result<()> {
        let mut shapes = previous.shapes.get(&sink.key).cloned().unwrap_or_default();
        shapes.retain(|id, _| !self.topology.targets.contains_key(id));
        let evolution = Evolution { policy: &sink.policy, can_retype: &|from, to| sink.config.can_retype(from, to) };
        let taken = self.topology.targets.iter().filter(|(_, target)| target.sinks.contains(&index));
        for (id, table) in taken.filter_map(|(id, _)| self.tables.get_key_value(id)) {
            let old = previous.shape(sink, id).zip(previous.tables.get(id));
            let shape = match old.filter(|_| !basis.is_inspection && !self.renewed.contains(id)) {
                Some((shape, old)) if old == table => shape.clone(),
                Some((shape, old)) => shape.evolve(old, table, &evolution)?,
                None => Shape::same_as(table),
            };
            shapes.insert(id.clone(), shape);
        }
        self.shapes.insert(sink.key.clone(), shapes);
        Ok(())
    }

    fn add_hints(&mut self, sink: &SinkBlock, sources: &[Arc<TableSchema>]) {
        let sources: BTreeMap<_, _> = sources.iter().map(|table| (&table.id, &**table)).collect();
        for (id, shape) in self.shapes.get_mut(&sink.key).into_iter().flatten() {
            let (Some(target), Some(table)) = (self.topology.targets.get(id), self.tables.get(id)) else { continue };
            let origin = |origin| Some((&*self.table_plans.get(origin)?.output, sources.get(origin).copied()));
            shape.take_hints(table, &target.origins.iter().filter_map(origin).collect::<Vec<_>>());
        }
    }

    pub fn shape(&self, sink: &SinkBlock, table: &TableId) -> Option<&Shape> {
        self.shapes.get(&sink.key)?.get(table)
    }

    pub fn sink_tables(&self, sink: &SinkBlock) -> Vec<SinkTable> {
        let table = |(id, target): (&TableId, &topology::Target)| {
            let schema = self.shape(sink, id)?.output.clone();
            let table_plans = self.origins(id);
            let change_mode = [ChangeMode::Upserts, ChangeMode::Changes]
                .into_iter()
                .find(|change_mode| table_plans.iter().any(|lane| lane.change_mode == *change_mode));
            let partition_keys = table_plans
                .iter()
                .map(|lane| &lane.partition_keys)
                .find(|keys| !keys.is_empty())
                .cloned()
                .unwrap_or_default();
            let origins = target.origins.clone();
            let is_renewed = self.renewed.contains(id);
            let mut unstable_columns: Vec<String> = table_plans.iter().flat_map(|lane| lane.unstable_columns()).collect();
            if schema.names().all(|name| unstable_columns.iter().any(|unstable| unstable == name)) {
                unstable_columns.clear();
            }
            Some(SinkTable {
                unstable_columns,
                schema,
                origins,
                source: self.source.clone(),
                change_mode: change_mode.unwrap_or(ChangeMode::Appends),
                partition_keys,
                masks: self.masks_digest(&target.origins),
                is_renewed,
            })
        };
        self.topology.targets.iter().filter_map(table).collect()
    }

    fn masks_digest(&self, origins: &[TableId]) -> String {
        let records = origins.iter().filter_map(|origin| self.records.get(origin));
        let digests: BTreeSet<&str> =
            records.filter(|record| record.hides_columns).map(|record| &*record.rows).collect();
        Vec::from_iter(digests).join(",")
    }

    /// The targets of `old` to which the routes also lead a table named `new`.
    pub fn shared_targets(&self, pipeline: &Pipeline, old: &TableId, new: &TableId) -> Vec<TableId> {
        let routed = pipeline.routes.iter().filter_map(|route| route.apply(new)?.ok());
        let mut targets: Vec<TableId> = routed.take(if pipeline.takes_first_route { 1 } else { usize::MAX }).collect();
        if targets.is_empty() {
            targets.push(new.clone());
        }
        targets.retain(|target| self.topology.streams[old].targets.contains(target));
        targets
    }

    /// Whether some sink gets the changes of several tables as those of one.
    pub fn merges(&self) -> bool {
        self.topology.targets.values().any(|target| target.origins.len() > 1)
    }

    /// A lane's batch as that of one of its targets, and the rows that do not fit there.
    pub fn route(&self, batch: &ChangeBatch, target: &TableId) -> Result<(ChangeBatch, Vec<RowError>)> {
        let schema =
            self.tables.get(target).ok_or_else(|| Error::fatal(format!("table {target} is not in the plan")))?;
        if self.merged.contains(target) {
            return fit::fit(batch, schema, schema.names().map(|name| batch.schema.position(name)), true);
        }
        Ok((ChangeBatch { schema: schema.clone(), ..batch.clone() }, Vec::new()))
    }

    /// An error for each table whose rule needs old rows that it does not send.
    pub fn check_old_rows(&self, pipeline: &Pipeline, found: &[FoundTable]) -> Vec<Problem> {
        let check = |table: &FoundTable| {
            let id = &table.schema.id;
            let fix = table.old_rows_fix.as_ref()?;
            let stream = self.topology.streams.get(id)?;
            let transform = match stream.origin {
                Origin::Source { transform: Some(index), .. } => self
                    .table_plans
                    .get(id)?
                    .transform
                    .as_ref()?
                    .needs_old_rows
                    .map(|reason| (reason.to_owned(), pipeline.transforms[index].place)),
                _ => None,
            };
            let reader = |(index, side): &(usize, usize)| {
                let operator = &pipeline.operators[*index];
                self.table_plans.get(&operator.name)?.program.as_ref()?.inputs[*side]
                    .retracts
                    .then(|| (operator.title(), operator.inputs[*side].place))
            };
            let (reason, place) = transform.or_else(|| stream.readers.iter().find_map(reader))?;
            Some(
                Problem::error(format!("{reason} needs whole old rows, and {id} does not send them"))
                    .at(place)
                    .fix(fix),
            )
        };
        found.iter().filter_map(check).collect()
    }
}
