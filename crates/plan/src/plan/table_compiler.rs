//! Compiles each table's transform, and each window and join, for the columns that the tables have now.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{ChangeMode, Column, ColumnType, Problem, TableId, TableSchema, Warning, did_you_mean};

use super::topology::{Topology, Origin};
use super::{PlanInputs, Plan};
use crate::config::Pipeline;
use pipeline_operators::failure::dead_letter_schema;
use pipeline_operators::transform::{Input, Memory, Transform, TransformRule};
use pipeline_operators::window::{Feed, Program, WatermarkRule};

/// A table on its way from where it is made to the routes.
#[derive(Debug, Clone)]
pub struct TablePlan {
    pub transform: Option<Arc<Transform>>,
    /// For an operator's results.
    pub program: Option<Arc<Program>>,
    pub output: Arc<TableSchema>,
    pub change_mode: ChangeMode,
    pub partition_keys: Vec<String>,
    /// The column of `output` that has its event time, where a watermark goes by one.
    pub time_column: Option<usize>,
    /// Its rule names a column that is gone, and only a run can tell what it then makes of the rows.
    pub is_provisional: bool,
}

impl TablePlan {
    fn plain(output: Arc<TableSchema>, change_mode: ChangeMode) -> Self {
        Self {
            transform: None,
            program: None,
            output,
            change_mode,
            partition_keys: Vec::new(),
            time_column: None,
            is_provisional: false,
        }
    }

    /// That of its rule, or of its operator's.
    pub fn last_transform(&self) -> Option<&Transform> {
        self.transform.as_deref().or(self.program.as_ref().map(|program| &program.transform))
    }

    /// See [`Transform::unstable`].
    pub fn unstable_columns(&self) -> impl Iterator<Item = String> {
        let unstable = self.last_transform().into_iter().flat_map(|transform| &transform.unstable);
        unstable.map(|&index| self.output.columns[index].name.clone())
    }

    fn feed(&self) -> Feed<'_> {
        let column = self.time_column.map(|index| &self.output.columns[index].ty);
        Feed {
            schema: &self.output,
            change_mode: self.change_mode,
            time: column.or(self.program.as_ref().and_then(|program| program.time.as_ref())),
            sources: self
                .transform
                .iter()
                .flat_map(|transform| &transform.memory.read)
                .chain(self.time_column.map(|index| &self.output.columns[index]).filter(|_| self.transform.is_none()))
                .collect(),
            unstable: self.last_transform().map_or(&[], |transform| &transform.unstable),
        }
    }
}

pub struct LaneBuilder<'a> {
    pub pipeline: &'a Pipeline,
    pub topology: &'a Topology,
    pub previous: &'a Plan,
    pub basis: &'a PlanInputs<'a>,
    pub problems: &'a mut Vec<Problem>,
}

impl LaneBuilder<'_> {
    /// A table that has an error, or whose columns are not known, has no lane.
    pub fn build(mut self, tables: &[Arc<TableSchema>]) -> BTreeMap<TableId, TablePlan> {
        let mut table_plans: BTreeMap<_, _> =
            tables.iter().filter_map(|table| Some((table.id.clone(), self.source_lane(table)?))).collect();
        table_plans.extend(
            self.pipeline
                .dead_letters
                .iter()
                .map(|(id, _)| (id.clone(), TablePlan::plain(dead_letter_schema(id), ChangeMode::Appends))),
        );
        for (index, inputs) in &self.topology.operators {
            let rule = &self.pipeline.operators[*index];
            let Some(feeds) = inputs.iter().map(|id| table_plans.get(id).map(TablePlan::feed)).collect::<Option<Vec<_>>>() else {
                continue;
            };
            let is_read = !self.topology.streams[&rule.name].readers.is_empty();
            let memory = if self.basis.is_inspection { Memory::default() } else { self.memory(&rule.name) };
            let Some(program) = Program::compile(rule, &feeds, self.pipeline.zone, (memory, is_read), self.problems)
            else {
                continue;
            };
            let late = program.inputs.iter().filter_map(|intake| intake.late.clone());
            table_plans.extend(late.map(|schema| (schema.id.clone(), TablePlan::plain(schema, ChangeMode::Appends))));
            let lane = TablePlan::plain(program.transform.output.clone(), program.transform.change_mode);
            table_plans.insert(
                rule.name.clone(),
                TablePlan { program: Some(program.into()), partition_keys: rule.rule.partition_keys.clone(), ..lane },
            );
        }
        table_plans
    }

    fn memory(&self, id: &TableId) -> Memory {
        self.previous.records.get(id).map(|record| record.memory.clone()).unwrap_or_default()
    }

    fn source_lane(&mut self, table: &Arc<TableSchema>) -> Option<TablePlan> {
        let pipeline = self.pipeline;
        let stream = self.topology.streams.get(&table.id)?;
        let Origin::Source { transform, watermark } = stream.origin else { return None };
        let mut lane = TablePlan::plain(table.clone(), pipeline.source.change_mode(&table.id));
        if let Some(rule) = transform.map(|index| &pipeline.transforms[index]) {
            let gone = if self.basis.is_inspection { self.gone_columns(rule, table) } else { Vec::new() };
            lane.is_provisional = !gone.is_empty();
            let transform = self.transform(rule, table, gone, !stream.readers.is_empty())?;
            (lane.output, lane.change_mode, lane.partition_keys) =
                (transform.output.clone(), transform.change_mode, rule.rule.partition_keys.clone());
            lane.transform = Some(transform);
            if let Some((reader, _)) = stream.readers.first().filter(|_| rule.rule.is_soft_delete) {
                let problem = Problem::error(format!(
                    "{} would count the deletes of {} as rows",
                    pipeline.operators[*reader].title(),
                    table.id
                ));
                self.problems
                    .push(problem.at(rule.place).about("converter-after-transform").fix("remove the soft delete"));
            }
        }
        if let Some(index) = watermark
            .filter(|_| stream.readers.iter().any(|(reader, _)| pipeline.operators[*reader].takes_event_time()))
        {
            lane.time_column = Some(self.time_column(&pipeline.watermarks[index], &lane.output)?);
        }
        Some(lane)
    }

    fn transform(
        &mut self,
        rule: &TransformRule,
        table: &Arc<TableSchema>,
        gone: Vec<Column>,
        feeds_operator: bool,
    ) -> Option<Arc<Transform>> {
        let compiled = self.previous.table_plans.get(&table.id).and_then(|lane| lane.transform.as_ref());
        let compares_alike = |input: &TableSchema| {
            input.columns.iter().map(Column::comparison).eq(table.columns.iter().map(Column::comparison))
        };
        if let Some(transform) =
            compiled.filter(|transform| transform.input == *table && compares_alike(&transform.input))
        {
            return Some(transform.clone());
        }
        let source = &self.pipeline.source;
        let mut memory = self.memory(&table.id);
        let mut spare =
            self.basis.catalog.iter().find(|now| now.id == table.id).map(|now| now.columns.clone()).unwrap_or_default();
        if self.basis.is_inspection {
            (memory, spare) = (Memory::default(), table.columns.iter().cloned().chain(gone).collect());
        }
        let change_mode = source.change_mode(&table.id);
        let database = source.database(&table.id);
        let input = Input {
            schema: table,
            change_mode,
            zone: self.pipeline.zone,
            qualified: &[],
            listed_metadata: source.metadata(),
            database,
            memory,
            spare: &spare,
            is_spare_current: self.basis.is_catalog_current,
            feeds_operator,
        };
        Transform::compile(&rule.rule, &input, self.problems).map(Arc::new)
    }

    /// Those that the rule has read or masked. The run finds out from the log whether they were renamed or dropped.
    fn gone_columns(&mut self, rule: &TransformRule, table: &TableSchema) -> Vec<Column> {
        let (Memory { mut read, masked }, names) = (self.memory(&table.id), rule.rule.names());
        read.retain(|read| names.contains(&read.name));
        let unread =
            masked.values().filter(|name| !names.contains(*name) && rule.rule.named().any(|(item, _)| item == *name));
        read.extend(unread.map(|name| Column::new(0, name, ColumnType::Text, true)));
        read.retain(|column| table.position(&column.name).is_none());
        for Column { name, .. } in &read {
            let problem =
                Problem::warning(Warning::MissingColumn, format!("{} has no column {name} any more", table.id))
                    .at(rule.place)
                    .about(name);
            self.problems.push(problem.fix("if it was renamed, the run follows it; if it was dropped, the run stops there until the rule is edited"));
        }
        read
    }

    fn time_column(&mut self, rule: &WatermarkRule, table: &TableSchema) -> Option<usize> {
        let name = &rule.column;
        let id = &table.id;
        let problem = match table.position(name).map(|index| (index, &table.columns[index].ty)) {
            Some((index, ColumnType::Timestamp | ColumnType::TimestampTz)) => return Some(index),
            Some((_, ty)) => {
                let conversion = if ty.is_number() {
                    format!("TO_TIMESTAMP_LTZ({name}, 3)")
                } else {
                    format!("CAST({name} AS TIMESTAMP)")
                };
                Problem::error(format!("column `{name}` of {id} is {ty}, and an event time is a timestamp"))
                    .fix(format!("compute one in a transform, such as `{conversion} AS event_time`, and name that"))
            }
            None => Problem::error(format!("unknown column `{name}` in the watermark of {id}"))
                .fix(did_you_mean(name, table.names())),
        };
        self.problems.push(problem.at(rule.column_place).about(name));
        None
    }
}
