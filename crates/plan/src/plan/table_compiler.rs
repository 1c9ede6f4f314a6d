//! Compiles each table's transform, and each window and join, for the columns that the tables have now.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{ChangeMode, Column, ColumnType, Problem, TableId, TableSchema, Warning, did_you_mean};
use pipeline_operators::failure::dead_letter_schema;
use pipeline_operators::rule::{BlockInputs, InputTable, OperatorBlock};
use pipeline_operators::runner::Program;
use pipeline_operators::transform::{ColumnMemory, Transform, TransformInput, TransformRule};
use pipeline_operators::watermark::WatermarkRule;

use super::awaited::{self, Awaited};
use super::history::History;
use super::inputs::PlanInputs;
use super::table_plan::{KeptRows, TablePlan};
use super::topology::{OperatorNode, Origin, Step, Stream, Topology};
use crate::config::Pipeline;

pub struct TableCompiler<'a> {
    pub pipeline: &'a Pipeline,
    pub topology: &'a Topology,
    pub previous: &'a History,
    /// The plans that this run has used so far. A table that has not changed keeps its transform.
    pub compiled: &'a BTreeMap<TableId, TablePlan>,
    pub inputs: &'a PlanInputs<'a>,
    pub problems: &'a mut Vec<Problem>,
}

impl TableCompiler<'_> {
    /// A table that has an error, or whose columns are not known, gets no plan.
    pub fn compile(mut self, tables: &[Arc<TableSchema>]) -> BTreeMap<TableId, TablePlan> {
        let mut plans = BTreeMap::new();
        for table in tables {
            if let Some(plan) = self.compile_source_table(table) {
                plans.insert(table.id.clone(), plan);
            }
        }
        if let Some(table) = &self.pipeline.dead_letters {
            plans.insert(table.id.clone(), TablePlan::unchanged(dead_letter_schema(&table.id), ChangeMode::Appends));
        }
        for step in &self.topology.steps {
            let inputs = self.topology.inputs_of(*step);
            match *step {
                Step::Operator(index) => {
                    let node = OperatorNode { index, inputs: inputs.to_vec() };
                    if let Some((program, awaited)) = self.compile_operator(&node, &plans) {
                        self.add_operator_tables(&node, program, awaited, &mut plans);
                    }
                }
                Step::Branch(index) => {
                    let rule = &self.pipeline.branches[index];
                    let known_problems = self.problems.len();
                    let plan = self.compile_branch(rule, inputs, &plans);
                    self.problems[known_problems..]
                        .iter_mut()
                        .for_each(|problem| problem.table = Some(rule.name.clone()));
                    plans.extend(plan.map(|plan| (rule.name.clone(), plan)));
                }
            }
        }
        plans
    }

    fn compile_operator(
        &mut self,
        node: &OperatorNode,
        plans: &BTreeMap<TableId, TablePlan>,
    ) -> Option<(Program, Awaited)> {
        let block = &self.pipeline.operators[node.index];
        let mut tables = Vec::new();
        for id in &node.inputs {
            tables.push(plans.get(id)?.as_operator_input());
        }
        // The topology has reported an input that cannot have an event time, whatever its columns.
        for ((id, table), input) in node.inputs.iter().zip(&tables).zip(&block.inputs) {
            if block.needs_event_time() && table.time.is_none() && self.topology.may_have_result_time(self.pipeline, id)
            {
                let problem = Problem::error(format!("{} goes by event time, and {id} has none", block.title()));
                let fix = format!("pass {id} through a named transform, and give that a `watermark`");
                self.problems.push(problem.at(input.place).fix(fix).of_table(&block.name));
            }
        }
        let awaited = self.awaited_columns(block, &tables);
        let mut problems = Vec::new();
        let program = self.compile_block(block, &tables, &awaited, &mut problems);
        self.problems.extend(problems.into_iter().map(|problem| problem.of_table(&block.name)));
        Some((program?, awaited))
    }

    fn compile_block(
        &self,
        block: &OperatorBlock,
        tables: &[InputTable],
        awaited: &[(TableId, Column)],
        problems: &mut Vec<Problem>,
    ) -> Option<Program> {
        let schemas = Vec::from_iter(tables.iter().map(|table| awaited::extended(table.schema, awaited)));
        let tables =
            Vec::from_iter(tables.iter().zip(&schemas).map(|(table, schema)| InputTable { schema, ..table.clone() }));
        let inputs = BlockInputs {
            tables: &tables,
            zone: self.pipeline.zone,
            memory: self.usable_memory(&block.name),
            feeds_operator: self.topology.streams[&block.name].is_read(),
        };
        block.compile(inputs, problems)
    }

    /// What the step has waited for and still lacks, or the fewest columns with which it can start afresh.
    fn awaited_columns(&self, block: &OperatorBlock, tables: &[InputTable]) -> Awaited {
        let input = |id: &TableId| tables.iter().map(|table| table.schema).find(|table| table.id == *id);
        if self.inputs.is_inspection {
            return Vec::new();
        }
        if !self.inputs.renewal.tables.contains(&block.name) {
            let earlier = self.previous.records.get(&block.name).into_iter().flat_map(|record| &record.awaited);
            let is_missing = |id, name| input(id).is_some_and(|table| table.position(name).is_none());
            return earlier.filter(|(id, column)| is_missing(id, &column.name)).cloned().collect();
        }

        let missing = |coming: &Arc<TableSchema>| Some(awaited::missing_from(input(&coming.id)?, coming));
        let mut awaited: Awaited = self.inputs.coming.iter().filter_map(missing).flatten().collect();
        for index in (0..awaited.len()).rev() {
            let column = awaited.remove(index);
            if self.compile_block(block, tables, &awaited, &mut Vec::new()).is_none() {
                awaited.insert(index, column);
            }
        }
        awaited
    }

    /// Adds the plans of an operator's results and of its tables of late rows.
    fn add_operator_tables(
        &self,
        node: &OperatorNode,
        program: Program,
        awaited: Awaited,
        plans: &mut BTreeMap<TableId, TablePlan>,
    ) {
        for late_table in program.inputs.iter().filter_map(|input| input.late_table.clone()) {
            plans.insert(late_table.id.clone(), TablePlan::unchanged(late_table, ChangeMode::Appends));
        }

        let block = &self.pipeline.operators[node.index];
        let mut results = TablePlan::unchanged(program.transform.output.clone(), program.transform.change_mode);
        results.partition_keys = block.results.partition_keys.clone();
        results.change_time = program.time.clone();
        results.time_marks = program.time_marks.clone();
        results.awaited = awaited;
        let awaits_time = |id: &&TableId| plans.get(id).is_some_and(|input| input.awaits_time_column);
        results.awaited_times = node.inputs.iter().filter(awaits_time).cloned().collect();
        results.program = Some(Arc::new(program));
        plans.insert(block.name.clone(), results);
    }

    /// Which columns a table's rule has read and masked so far.
    fn stored_memory(&self, id: &TableId) -> ColumnMemory {
        self.previous.records.get(id).map(|record| record.memory.clone()).unwrap_or_default()
    }

    /// The stored memory goes by column ids, which mean nothing in an inspection.
    fn usable_memory(&self, id: &TableId) -> ColumnMemory {
        if self.inputs.is_inspection { ColumnMemory::default() } else { self.stored_memory(id) }
    }

    fn compile_source_table(&mut self, table: &Arc<TableSchema>) -> Option<TablePlan> {
        let pipeline = self.pipeline;
        let stream = self.topology.streams.get(&table.id)?;
        let Origin::Source { transform, .. } = stream.origin else { return None };
        let properties = pipeline.source.table_properties(&table.id);
        let mut plan = TablePlan::unchanged(table.clone(), properties.change_mode);
        plan.is_append_only = properties.is_append_only;
        if properties.change_mode == ChangeMode::Upserts {
            plan.kept_rows = Some(KeptRows::BeforeTransform);
            plan.repeats_keys = false;
        }
        plan.is_provisional = self.inputs.is_inspection && self.may_show_masked(table);

        if let Some(index) = transform {
            let rule = &pipeline.transforms[index];
            let missing = if self.inputs.is_inspection { self.missing_columns(rule, table) } else { Vec::new() };
            plan.is_provisional |= !missing.is_empty();

            let transform = match self.reusable_transform(table) {
                Some(transform) => transform,
                None => self.compile_transform(rule, table, stream, missing)?,
            };
            plan.output = transform.output.clone();
            plan.change_mode = transform.change_mode;
            plan.partition_keys = rule.rule.partition_keys.clone();
            plan.follow_key(&transform, properties.change_mode, stream);
            self.check_kept_rows(rule, &transform, stream);
            plan.transform = Some(transform);
        }

        self.add_time_column(&mut plan, stream)?;
        Some(plan)
    }

    /// Returns `None` if the table's watermark has an error.
    pub(super) fn add_time_column(&mut self, plan: &mut TablePlan, stream: &Stream) -> Option<()> {
        let pipeline = self.pipeline;
        if let Some(index) = stream.origin.watermark()
            && stream.readers.iter().any(|reader| pipeline.operators[reader.operator].takes_event_time())
        {
            let rule = &pipeline.watermarks[index];
            let stand_in = plan.output.columns.iter().position(|column| is_timestamp(&column.ty));
            plan.awaits_time_column = stand_in.is_some() && self.awaits_time_column(rule, &plan.output, stream);
            plan.time_column =
                if plan.awaits_time_column { stand_in } else { Some(self.find_time_column(rule, &plan.output)?) };
        }
        Some(())
    }

    /// Whether the log has yet to bring the watermark's column. Any timestamp can stand in for it meanwhile, because the
    /// steps start afresh and count only the rows that are read after that.
    fn awaits_time_column(&self, rule: &WatermarkRule, table: &TableSchema, stream: &Stream) -> bool {
        if self.inputs.is_inspection || table.position(&rule.column).is_some() {
            return false;
        }
        let is_coming =
            self.inputs.coming.iter().any(|coming| coming.id == table.id && coming.position(&rule.column).is_some());
        let may_wait = |step: &OperatorBlock| match self.previous.records.get(&step.name) {
            _ if self.inputs.renewal.tables.contains(&step.name) => is_coming,
            record => record.is_some_and(|record| record.awaited_times.contains(&table.id)),
        };
        let steps = stream.readers.iter().map(|reader| &self.pipeline.operators[reader.operator]);
        steps.filter(|step| step.takes_event_time()).all(may_wait)
    }

    /// Whether a `*` would pass a new name, which only the log can tell from a masked or excluded column that has been renamed.
    fn may_show_masked(&mut self, table: &TableSchema) -> bool {
        let masked = self.previous.masks.masked_tables.iter().find(|masked| masked.id == table.id);
        let has_mask = !self.stored_memory(&table.id).masked.is_empty()
            && self.topology.streams[&table.id].origin.transform().is_some();
        let may_show = masked.is_some_and(|masked| {
            (has_mask || !masked.excluded_names.is_empty()) && !masked.has_had_all_columns(table)
        });
        if may_show {
            let message =
                format!("{} has a mask and a new column, so only a run can tell what its rows show", table.id);
            self.problems.push(Problem::note(message));
        }
        may_show
    }

    /// The transform that this run has compiled already, if the table is still the same.
    fn reusable_transform(&self, table: &Arc<TableSchema>) -> Option<Arc<Transform>> {
        let transform = self.compiled.get(&table.id)?.transform.as_ref()?;
        let old_comparisons = transform.input.columns.iter().map(Column::comparison);
        let is_same = transform.input == *table && old_comparisons.eq(table.columns.iter().map(Column::comparison));
        is_same.then(|| transform.clone())
    }

    fn compile_transform(
        &mut self,
        rule: &TransformRule,
        table: &Arc<TableSchema>,
        stream: &Stream,
        missing: Vec<Column>,
    ) -> Option<Arc<Transform>> {
        let catalog_columns = if self.inputs.is_inspection {
            table.columns.iter().cloned().chain(missing).collect()
        } else {
            let in_catalog = self.inputs.catalog.iter().find(|other| other.id == table.id);
            in_catalog.map(|table| table.columns.clone()).unwrap_or_default()
        };
        let properties = self.pipeline.source.table_properties(&table.id);
        let input = TransformInput {
            schema: table,
            change_mode: properties.change_mode,
            zone: self.pipeline.zone,
            qualified_names: &[],
            listed_metadata: &properties.metadata,
            database: properties.database,
            memory: self.usable_memory(&table.id),
            catalog_columns: &catalog_columns,
            is_catalog_current: self.inputs.is_catalog_current,
            feeds_operator: stream.is_read(),
        };
        tracing::trace!("compiling the transform of {}", table.id);
        Transform::compile(&rule.rule, &input, self.problems).map(Arc::new)
    }

    fn check_kept_rows(&mut self, rule: &TransformRule, transform: &Transform, stream: &Stream) {
        let id = &transform.input.id;
        let problem = match (stream.reading_steps().next(), stream.branches.first()) {
            (Some(step), _) if rule.rule.is_soft_delete => {
                Problem::error(format!("{} would count the deletes of {id} as rows", step.title(self.pipeline)))
                    .about("converter-after-transform")
                    .fix("remove the soft delete")
            }
            (_, Some(&branch)) if transform.keeps_deleted_rows => {
                let title = self.pipeline.branches[branch].title();
                Problem::error(format!(
                    "{title} would lose the deleted rows that this filter keeps, in a new copy of {id}"
                ))
                .fix("move the filter into that transform")
            }
            _ => return,
        };
        self.problems.push(problem.at(rule.place));
    }

    /// The columns that the rule has read or masked, and that the table no longer has. Each gets a warning, since only the
    /// run finds out from the log whether it was renamed or dropped.
    fn missing_columns(&mut self, rule: &TransformRule, table: &TableSchema) -> Vec<Column> {
        let memory = self.stored_memory(&table.id);
        let read_names = rule.rule.names();
        let is_excepted = |name: &String| rule.rule.excepted().any(|excepted| excepted == name);
        let mut columns = memory.read;
        columns.retain(|column| read_names.contains(&column.name));
        for name in memory.masked.values() {
            let is_replaced = rule.rule.named().any(|(item, _)| item == name);
            let is_listed = columns.iter().any(|column| column.name == *name);
            if (is_replaced || is_excepted(name)) && !read_names.contains(name) && !is_listed {
                columns.push(Column::new(0, name, ColumnType::Text, true));
            }
        }
        columns.retain(|column| table.position(&column.name).is_none());

        for Column { name, .. } in &columns {
            let message = format!("{} has no column {name} any more", table.id);
            let fix = if is_excepted(name) && !read_names.contains(name) {
                "if it was renamed, the run still leaves it out; if it was dropped, you can take it out of `EXCEPT`"
            } else {
                "if it was renamed, the run follows it; if it was dropped, the run stops there until the rule is edited"
            };
            self.problems.push(Problem::warning(Warning::MissingColumn, message).at(rule.place).about(name).fix(fix));
        }
        columns
    }

    fn find_time_column(&mut self, rule: &WatermarkRule, table: &TableSchema) -> Option<usize> {
        let name = &rule.column;
        let id = &table.id;
        let problem = match table.position(name) {
            Some(index) => match &table.columns[index].ty {
                ty if is_timestamp(ty) => return Some(index),
                ty => not_a_timestamp(id, name, ty),
            },
            None => Problem::error(format!("unknown column `{name}` in the watermark of {id}"))
                .fix(did_you_mean(name, table.names())),
        };
        self.problems.push(problem.at(rule.column_place).about(name).of_table(id));
        None
    }
}

fn is_timestamp(ty: &ColumnType) -> bool {
    matches!(ty, ColumnType::Timestamp | ColumnType::TimestampTz)
}

fn not_a_timestamp(table: &TableId, column: &str, ty: &ColumnType) -> Problem {
    let conversion =
        if ty.is_number() { format!("TO_TIMESTAMP_LTZ({column}, 3)") } else { format!("CAST({column} AS TIMESTAMP)") };
    Problem::error(format!("column `{column}` of {table} is {ty}, and an event time is a timestamp"))
        .fix(format!("compute one in a transform, such as `{conversion} AS event_time`, and name that"))
}
