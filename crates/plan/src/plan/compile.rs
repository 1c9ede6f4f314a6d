//! Makes a [`Plan`] from the file, the source's tables and the history so far.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{Problem, Result, SourceName, TableId, TableSchema};
use pipeline_sources::SourceBlock;

use super::digest::digest;
use super::edits::Fingerprints;
use super::history::{History, StreamRecord};
use super::inputs::{CurrentTables, PlanInputs};
use super::merge;
use super::pause::Pause;
use super::program::Plan;
use super::screening::ScreenInputs;
use super::sink_schema::{Evolution, HintOrigin, SinkSchema};
use super::table_compiler::TableCompiler;
use super::table_plan::TablePlan;
use super::topology::{Knowledge, Topology};
use crate::config::{Pipeline, SinkBlock};

impl Plan {
    /// The plan for the source's tables as they are now. It can be run only if none of the problems is an error.
    pub fn compile(
        pipeline: &Pipeline,
        previous: &History,
        topology: Topology,
        tables: &[Arc<TableSchema>],
        inputs: &PlanInputs,
        problems: &mut Vec<Problem>,
    ) -> Self {
        Compiler { pipeline, previous, compiled: &BTreeMap::new(), tables, inputs }.compile(topology, problems)
    }

    /// The same as [`Self::compile`] with this plan's history, but a table that has not changed keeps its transform.
    pub fn recompile(
        &self,
        pipeline: &Pipeline,
        topology: Topology,
        tables: &[Arc<TableSchema>],
        inputs: &PlanInputs,
        problems: &mut Vec<Problem>,
    ) -> Self {
        let compiler = Compiler { pipeline, previous: &self.history, compiled: &self.table_plans, tables, inputs };
        compiler.compile(topology, problems)
    }

    /// The tables that operators read.
    pub fn step_inputs(&self) -> Vec<Arc<TableSchema>> {
        let programs = self.table_plans.values().filter_map(|table| table.program.as_ref());
        programs.flat_map(|program| &program.inputs).map(|input| input.schema.clone()).collect()
    }

    /// The plan that follows this one in a run that is under way. Only errors among the problems matter there.
    pub fn advance(&self, pipeline: &Pipeline, current: &CurrentTables, problems: &mut Vec<Problem>) -> Self {
        let CurrentTables { tables, identities, notes, catalog, is_catalog_current } = *current;
        let screen_inputs = ScreenInputs { tables, identities, notes, catalog, has_run: true, is_inspection: false };
        let masks = self.history.screen(pipeline, &screen_inputs);

        let tables = masks.admitted(tables);
        let ids: Vec<TableId> = tables.iter().map(|table| table.id.clone()).collect();
        let paused = self.history.paused.clone();
        let knowledge = if paused.is_empty() { Knowledge::Running } else { Knowledge::Partial };
        let topology = Topology::new(pipeline, &ids, knowledge, problems);

        let inputs =
            PlanInputs { catalog, is_catalog_current, notes: notes.clone(), masks, paused, ..PlanInputs::default() };
        self.recompile(pipeline, topology, &tables, &inputs, problems)
    }
}

struct Compiler<'a> {
    pipeline: &'a Pipeline,
    previous: &'a History,
    /// See [`TableCompiler::compiled`].
    compiled: &'a BTreeMap<TableId, TablePlan>,
    /// The source's tables.
    tables: &'a [Arc<TableSchema>],
    inputs: &'a PlanInputs<'a>,
}

impl Compiler<'_> {
    fn compile(&self, topology: Topology, problems: &mut Vec<Problem>) -> Plan {
        let Self { pipeline, previous, compiled, tables, inputs } = *self;
        let table_plans =
            TableCompiler { pipeline, topology: &topology, previous, compiled, inputs, problems }.compile(tables);
        let history = History {
            captured: tables.iter().map(|table| table.id.clone()).collect(),
            masks: inputs.masks.clone(),
            paused: inputs.paused.clone(),
            targets: previous.targets.clone(),
            merged: previous.merged.clone(),
            ..History::default()
        };
        let renewed = self.renewed_targets(&topology);
        let mut plan = Plan {
            history,
            sources: self.source_names(&topology),
            topology,
            table_plans,
            renewed,
            notes: inputs.notes.clone(),
            ..Plan::default()
        };

        self.record_streams(&mut plan);
        for held_back in plan.held_back() {
            problems.push(held_back.warning());
        }

        let target_ids: Vec<TableId> = plan.topology.targets.keys().cloned().collect();
        for id in &target_ids {
            self.add_target(&mut plan, id, problems);
        }

        for (index, sink) in pipeline.sinks.iter().enumerate() {
            if let Err(error) = self.add_sink_schemas(&mut plan, index) {
                problems.push(error.into());
            }
            if sink.config.properties().reads_hints {
                self.add_hints(&mut plan, sink);
            }
            problems.extend(sink.config.check(&plan.sink_tables(sink)));
        }

        self.refuse_overtaking(&plan, problems);
        self.pipeline.require_acknowledgements(problems);
        tracing::debug!(
            tables = tables.len(),
            operators = plan.topology.operators.len(),
            targets = target_ids.len(),
            "compiled a plan"
        );
        plan
    }

    /// A target's records name the first source that its rows come from, with the database of that source's first table.
    fn source_names(&self, topology: &Topology) -> BTreeMap<TableId, SourceName> {
        let sources = &self.pipeline.sources;
        let name_of = |block: &SourceBlock| {
            block.name_for_records(
                self.tables.iter().map(|table| &table.id).find(|id| sources.of(id).name == block.name),
            )
        };
        let names = Vec::from_iter(sources.blocks().iter().map(name_of));

        let mut by_target = BTreeMap::new();
        for (id, target) in &topology.targets {
            let origins = target.origins.iter().filter(|_| sources.is_list());
            let own = Vec::from_iter(origins.flat_map(|origin| topology.sources_of(self.pipeline, origin)));
            let first = sources.blocks().iter().position(|block| own.iter().any(|own| own.name == block.name));
            by_target.insert(id.clone(), names[first.unwrap_or(0)].clone());
        }
        by_target
    }

    /// The targets that are filled afresh, because every origin that has delivered rows delivers them again.
    fn renewed_targets(&self, topology: &Topology) -> BTreeSet<TableId> {
        let is_renewed = |origin: &TableId| self.inputs.renewal.tables.contains(origin);
        let is_new =
            |origin: &TableId| !self.previous.captured.contains(origin) && !self.previous.records.contains_key(origin);

        let mut renewed = BTreeSet::new();
        for (id, target) in &topology.targets {
            let origins = &target.origins;
            if origins.iter().any(is_renewed) && origins.iter().all(|origin| is_renewed(origin) || is_new(origin)) {
                renewed.insert(id.clone());
            }
        }
        renewed
    }

    /// Records how each table is made and routed.
    fn record_streams(&self, plan: &mut Plan) {
        // A table that the source has dropped keeps its record, because it may come back.
        for (id, record) in &self.previous.records {
            if !record.is_derived && !plan.topology.streams.contains_key(id) {
                plan.history.records.insert(id.clone(), record.clone());
            }
        }

        let fingerprints = Fingerprints::of(self.pipeline, &plan.topology);
        let zone_readers = plan.table_plans.iter().filter(|(_, table)| table.may_read_zone()).map(|(id, _)| id.clone());
        let zone_readers = BTreeSet::from_iter(zone_readers);
        for (id, fingerprint) in fingerprints.tables {
            let table_plan = plan.table_plans.get(&id);
            let ancestors = plan.topology.ancestors(self.pipeline, &id);
            let has_zoned_input = ancestors.iter().any(|ancestor| *ancestor != id && zone_readers.contains(ancestor));
            let program = table_plan.and_then(|table| table.program.as_ref());
            let rule = plan.topology.streams[&id].origin.transform().map(|index| &self.pipeline.transforms[index].rule);
            let column_recipes = rule.into_iter().flat_map(|rule| rule.column_recipes());
            let last_transform = table_plan.and_then(TablePlan::last_transform);
            let branch = table_plan.into_iter().flat_map(|table| &table.branch);
            let record = StreamRecord {
                rows: fingerprint.rows,
                zone: (has_zoned_input || zone_readers.contains(&id)).then(|| self.pipeline.zone.to_string()),
                has_zoned_state: program.is_some_and(|program| has_zoned_input || program.state_may_read_zone()),
                columns: column_recipes.map(|(name, recipe)| (name.clone(), digest(&recipe))).collect(),
                memory: last_transform.map(|transform| transform.memory.clone()).unwrap_or_default(),
                input_memories: branch
                    .map(|input| (input.transform.input.id.clone(), input.transform.memory.clone()))
                    .collect(),
                awaited: table_plan.map(|table| table.awaited.clone()).unwrap_or_default(),
                awaited_times: table_plan.map(|table| table.awaited_times.clone()).unwrap_or_default(),
                targets: plan.topology.streams[&id].targets.clone(),
                is_derived: !plan.history.captured.contains(&id),
                hides_columns: table_plan.is_some_and(TablePlan::hides_columns),
            };
            if let Some(table) = table_plan.filter(|_| record.hides_columns) {
                let shown = rule.map_or_else(|| record.rows.clone(), |rule| digest(&rule.projection_recipe()));
                plan.mask_digests.insert(id.clone(), shown);
                plan.edited_columns.insert(id.clone(), self.edited_columns(&id, table, &record));
            }
            let passes_unchanged = !record.is_derived && record.rows.is_empty() && record.targets == [id.clone()];
            if !passes_unchanged {
                plan.history.records.insert(id, record);
            }
        }
        plan.history.states = fingerprints.states;
        plan.history.restatable = fingerprints.restatable;
    }

    /// See [`pipeline_api::SinkTable::edited_columns`]. Any column of a table that a step makes may follow an edit before it.
    fn edited_columns(&self, id: &TableId, table: &TablePlan, record: &StreamRecord) -> Vec<String> {
        let old = self.previous.records.get(id);
        // A source with no state starts over, so the sinks keep none of its rows.
        if self.pipeline.source.properties().is_stateless() || old.is_some_and(|old| old.rows == record.rows) {
            return Vec::new();
        }
        let is_edited =
            |name: &&str| record.is_derived || old.and_then(|old| old.columns.get(*name)) != record.columns.get(*name);
        table.output.names().filter(is_edited).map(str::to_owned).collect()
    }

    /// Works out the schema of a table after the routes.
    fn add_target(&self, plan: &mut Plan, id: &TableId, problems: &mut Vec<Problem>) {
        let target = &plan.topology.targets[id];
        let origins = plan.origin_plans(target);
        let Some(first) = origins.first().map(|origin| &origin.output) else { return };

        // A merged table may hold rows of an origin that is gone, so its columns outlast even a re-snapshot.
        let earlier = if self.inputs.is_inspection { None } else { self.previous.targets.get(id) };
        let was_merged = self.previous.merged.contains(id);
        let has_other_rows = earlier.is_some() && (was_merged || self.is_newly_routed(&first.id, id));
        if origins.len() == 1 && !has_other_rows {
            let schema = with_id(first, id);
            plan.history.merged.remove(id);
            plan.history.targets.insert(id.clone(), schema);
            return;
        }

        let schema = match merge::merge(id, earlier.map(AsRef::as_ref), &origins) {
            Ok(schema) => schema,
            Err(problem) => {
                problems.push(Problem { place: target.overlapping_route, ..problem.of_table(id) });
                return;
            }
        };
        if let Some(route) = target.overlapping_route
            && let Some(warning) = merge::colliding_keys(id, &origins, route)
        {
            // In most sinks one row of a key replaces the other, and a delete takes both.
            let loses_rows = |&sink: &usize| !self.pipeline.sinks[sink].config.properties().keeps_origins_apart;
            problems
                .push(Problem { must_be_acknowledged: target.sinks.iter().any(loses_rows) && !was_merged, ..warning });
        }
        plan.history.targets.insert(id.clone(), Arc::new(schema));
        plan.history.merged.insert(id.clone());
    }

    fn is_newly_routed(&self, origin: &TableId, target: &TableId) -> bool {
        origin != target && self.previous.records.get(origin).is_none_or(|record| !record.targets.contains(target))
    }

    /// Takes each of a sink's tables from its last schema to the present one, as the sink's policy allows.
    fn add_sink_schemas(&self, plan: &mut Plan, sink_index: usize) -> Result<()> {
        let sink = &self.pipeline.sinks[sink_index];
        let evolution = Evolution { policy: &sink.policy, can_retype: &|from, to| sink.config.can_retype(from, to) };

        // A table that is gone keeps its schema, because it may come back.
        let mut schemas = self.previous.sink_schemas.get(&sink.key).cloned().unwrap_or_default();
        schemas.retain(|id, _| !plan.topology.targets.contains_key(id));

        for (id, target) in &plan.topology.targets {
            if !target.sinks.contains(&sink_index) {
                continue;
            }
            let Some(table) = plan.history.targets.get(id) else { continue };
            let starts_afresh = self.inputs.is_inspection || plan.renewed.contains(id);
            let mut schema = match (self.previous.sink_schema(sink, id), self.previous.targets.get(id)) {
                (Some(schema), Some(old)) if !starts_afresh && old == table => schema.clone(),
                (Some(schema), Some(old)) if !starts_afresh => schema.evolve(old, table, &evolution)?,
                _ => SinkSchema::same_as(table),
            };
            if sink.config.properties().reads_old_records
                && let Some(earlier) = self.previous.sink_schema(sink, id)
            {
                schema.stay_nullable(&earlier.output);
            }
            schemas.insert(id.clone(), schema);
        }
        plan.history.sink_schemas.insert(sink.key.clone(), schemas);
        Ok(())
    }

    /// Gives a sink's columns the type hints of the source's columns that they come from.
    fn add_hints(&self, plan: &mut Plan, sink: &SinkBlock) {
        let Some(schemas) = plan.history.sink_schemas.get_mut(&sink.key) else { return };
        let sources: BTreeMap<&TableId, &TableSchema> = self.tables.iter().map(|table| (&table.id, &**table)).collect();
        for (id, schema) in schemas {
            let Some(target) = plan.topology.targets.get(id) else { continue };
            let Some(table) = plan.history.targets.get(id) else { continue };
            let mut origins = Vec::new();
            for origin in &target.origins {
                if let Some(table_plan) = plan.table_plans.get(origin) {
                    origins.push(HintOrigin { transformed: &table_plan.output, source: sources.get(origin).copied() });
                }
            }
            schema.take_hints(table, &origins);
        }
    }

    /// Adds an error if a table's changes would reach a target before the older ones that wait in a spool.
    fn refuse_overtaking(&self, plan: &Plan, problems: &mut Vec<Problem>) {
        for id in &Pause::spooled(&self.inputs.paused) {
            let (_, targets) = self.previous.stream(id);
            if let Some(target) = targets.iter().find(|target| plan.topology.targets.contains_key(target)) {
                let message =
                    format!("{id} is paused, and another table's changes would reach {target} before its own");
                problems
                    .push(Problem::error(message).fix("remove the cause of the pause, and start the pipeline again"));
            }
        }
    }
}

fn with_id(schema: &Arc<TableSchema>, id: &TableId) -> Arc<TableSchema> {
    if schema.id == *id { schema.clone() } else { Arc::new(TableSchema { id: id.clone(), ..(**schema).clone() }) }
}
