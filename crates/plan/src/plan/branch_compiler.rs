//! Compiles a named transform for each of its inputs, and unites their columns.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{ChangeMode, ColumnType, Problem, TableId, TableSchema};
use pipeline_operators::transform::{BranchInput, BranchRule, TransformInput};

use super::merge;
use super::table_compiler::TableCompiler;
use super::table_plan::TablePlan;

impl TableCompiler<'_> {
    pub(super) fn compile_branch(
        &mut self,
        rule: &BranchRule,
        inputs: &[TableId],
        plans: &BTreeMap<TableId, TablePlan>,
    ) -> Option<TablePlan> {
        let stream = &self.topology.streams[&rule.name];
        let tables: Vec<&TablePlan> = inputs.iter().map(|id| plans.get(id)).collect::<Option<_>>()?;
        let mut branch = Vec::new();
        for table in &tables {
            branch.push(Arc::new(self.compile_input(rule, table, stream.is_read())?));
        }

        let has_mode = |mode| branch.iter().any(|input| input.transform.change_mode == mode);
        let change_mode = [ChangeMode::Upserts, ChangeMode::Changes].into_iter().find(|mode| has_mode(*mode));
        let mut plan = TablePlan::unchanged(self.unite(rule, &branch)?, change_mode.unwrap_or(ChangeMode::Appends));
        let has_only_inserts = tables.iter().all(|table| table.change_mode == ChangeMode::Appends);
        plan.repeats_keys = tables.iter().any(|table| table.repeats_keys);
        plan.follow_key(
            &branch[0].transform,
            if has_only_inserts { ChangeMode::Appends } else { ChangeMode::Changes },
            stream,
        );
        plan.is_append_only = tables.iter().any(|table| table.is_append_only);
        plan.is_provisional = tables.iter().any(|table| table.is_provisional);
        plan.partition_keys = rule.rule.partition_keys.clone();
        plan.change_time = tables[0].change_time.clone().filter(|_| !rule.is_union());
        if plan.change_time.is_some() {
            plan.time_marks = branch[0].transform.pass_marks(&tables[0].time_marks);
        }
        plan.branch = branch;

        self.add_time_column(&mut plan, stream)?;
        self.check_time_types(rule, &plan)?;
        Some(plan)
    }

    fn compile_input(&mut self, rule: &BranchRule, table: &TablePlan, is_read: bool) -> Option<BranchInput> {
        let id = &table.output.id;
        let record = self.previous.records.get(&rule.name).filter(|_| !self.inputs.is_inspection);
        let memory = record.and_then(|record| record.input_memories.iter().find(|(input, _)| input == id));
        // The catalog may be ahead of the log, but it knows nothing of a table that a transform has changed.
        let in_catalog = self.inputs.catalog.iter().find(|other| other.id == *id && table.transform.is_none());
        let properties = self.pipeline.source.table_properties(id);
        let input = TransformInput {
            schema: &table.output,
            change_mode: table.change_mode,
            zone: self.pipeline.zone,
            qualified_names: &[],
            listed_metadata: &properties.metadata,
            database: properties.database,
            memory: memory.map(|(_, memory)| memory.clone()).unwrap_or_default(),
            catalog_columns: in_catalog.map_or(&[], |table| &table.columns),
            is_catalog_current: self.inputs.is_catalog_current,
            feeds_operator: is_read,
        };
        let known_problems = self.problems.len();
        let compiled = rule.compile(input, self.problems);
        for problem in self.problems[known_problems..].iter_mut().filter(|_| rule.is_union()) {
            problem.message += &format!(", for its input {id}");
        }
        compiled
    }

    /// A union has its inputs' columns by name, as a merged table does.
    fn unite(&mut self, rule: &BranchRule, branch: &[Arc<BranchInput>]) -> Option<Arc<TableSchema>> {
        if !rule.is_union() {
            return Some(Arc::new(TableSchema {
                id: rule.name.clone(),
                ..(*branch.first()?.transform.output).clone()
            }));
        }
        let part = |input: &Arc<BranchInput>| TablePlan::unchanged(input.transform.output.clone(), ChangeMode::Changes);
        let parts: Vec<TablePlan> = branch.iter().map(part).collect();
        match merge::merge(&rule.name, None, &Vec::from_iter(&parts)) {
            Ok(schema) => Some(Arc::new(schema)),
            Err(problem) => {
                self.problems.push(problem.at(rule.place));
                None
            }
        }
    }

    /// A watermark goes by each input's own times, before their types are united.
    fn check_time_types(&mut self, rule: &BranchRule, plan: &TablePlan) -> Option<()> {
        let Some(column) = plan.time_column.map(|index| &plan.output.columns[index]) else { return Some(()) };
        for schema in plan.branch.iter().map(|input| &input.transform.output) {
            let ty = schema.position(&column.name).map(|index| &schema.columns[index].ty);
            if !matches!(ty, Some(ColumnType::Timestamp | ColumnType::TimestampTz)) {
                let problem =
                    Problem::error(format!("{} has no timestamp {} for the watermark", schema.id, column.name));
                self.problems.push(problem.at(rule.place).fix("compute it in the projection"));
                return None;
            }
        }
        Some(())
    }
}
