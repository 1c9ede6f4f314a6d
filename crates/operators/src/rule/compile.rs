//! Compiles a block: its rule, the transform of its results, and a plan for each of its inputs.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{ChangeMode, Column, ColumnType, Place, Problem, TableId, TableSchema, Warning};
use pipeline_expressions::{Compiled, Zone};

use super::block::{InputRule, OperatorBlock};
use super::contract::{InputTable, RuleContext};
use crate::cell;
use crate::operator::{ArgumentUse, InputSpec, Payload, TablePayload};
use crate::runner::{InputPlan, Program};
use crate::time::TimeDomain;
use crate::transform::{ColumnMemory, Transform, TransformInput};

/// What a block is compiled against.
pub struct BlockInputs<'a> {
    /// There is one for each of the block's inputs, in order.
    pub tables: &'a [InputTable<'a>],
    /// The time zone in which expressions read and show times.
    pub zone: Zone,
    /// What the block's projection and filter have read so far.
    pub memory: ColumnMemory,
    /// Another operator reads the results.
    pub feeds_operator: bool,
}

impl OperatorBlock {
    /// Returns `None` if one of the problems that it adds is an error.
    pub fn compile(&self, inputs: BlockInputs, problems: &mut Vec<Problem>) -> Option<Program> {
        let BlockInputs { tables, zone, memory, feeds_operator } = inputs;
        let known_problems = problems.len();
        let title = self.title();
        let mut context = RuleContext {
            name: &self.name,
            title: &title,
            place: self.place,
            zone,
            formulas_read_zone: false,
            inputs: tables,
            problems,
        };
        let compiled = self.rule.as_ref()?.compile(&mut context)?;
        let formulas_read_zone = context.formulas_read_zone;

        let raw_results = TransformInput {
            schema: &Arc::new(compiled.schema),
            change_mode: compiled.change_mode,
            zone,
            qualified_names: &compiled.qualified_names,
            listed_metadata: &[],
            database: None,
            memory,
            catalog_columns: &[],
            is_catalog_current: false,
            feeds_operator,
        };
        let transform = Transform::compile(&self.results, &raw_results, problems)?;

        let mut plans = Vec::new();
        let mut encodings = BTreeMap::new();
        for (index, spec) in compiled.inputs.into_iter().enumerate() {
            let table = &tables[index];
            let plan = plan_input(spec, &self.inputs[index], table, &transform);
            for (part, encoding) in input_encodings(&plan, table) {
                encodings.insert(format!("{part} of input {}", index + 1), encoding);
            }
            check_old_rows(&plan, table, &title, self.inputs[index].place, problems);
            plans.push(plan);
        }
        if problems[known_problems..].iter().any(Problem::is_error) {
            return None;
        }

        let has_time = self.gives_event_time() && plans.first()?.spec.time == Some(TimeDomain::Event);
        Some(Program {
            title,
            inputs: plans,
            time: tables.first()?.time.filter(|_| has_time).cloned(),
            time_marks: if has_time { transform.pass_marks(&compiled.time_marks) } else { Vec::new() },
            transform: Arc::new(transform),
            operator: compiled.operator,
            encodings,
            formulas_read_zone,
        })
    }
}

fn plan_input(spec: InputSpec, rule: &InputRule, table: &InputTable, transform: &Transform) -> InputPlan {
    let schema = table.schema;
    let indexes = 0..schema.columns.len();
    let stored_columns = match &spec.payload {
        Payload::Row { first_result_column, also_stored }
        | Payload::Table(TablePayload { first_result_column, also_stored, .. }) => indexes
            .filter(|index| transform.reads(first_result_column + index) || also_stored.contains(index))
            .collect(),
        Payload::Arguments(_) => Vec::new(),
    };
    let mut plan = InputPlan {
        schema: schema.clone(),
        late_table: rule.late_table.as_ref().map(|id| late_table_schema(id, schema, &spec)),
        spec,
        stored_columns,
        has_unique_key: table.change_mode == ChangeMode::Changes && !schema.key.is_empty(),
        is_unstable: false,
    };
    plan.is_unstable = plan.spec.needs_old_rows() && reads_unstable_value(&plan, table);
    plan
}

/// A late table has the input's columns. If old rows can be late too, a last column tells them from new ones.
fn late_table_schema(id: &TableId, input: &TableSchema, spec: &InputSpec) -> Arc<TableSchema> {
    let mut columns: Vec<Column> =
        input.columns.iter().map(|column| Column { nullable: true, ..column.clone() }).collect();
    if spec.retracts {
        let mut name = "row_kind".to_owned();
        while input.position(&name).is_some() {
            name.insert(0, '_');
        }
        let column_id = Column::id_by_name(Column::FIRST_DERIVED_ID, &name, &columns);
        columns.push(Column::new(column_id, &name, ColumnType::Text, false));
    }
    Arc::new(TableSchema { id: id.clone(), columns, key: Vec::new() })
}

fn reads_unstable_value(plan: &InputPlan, table: &InputTable) -> bool {
    let is_unstable = |column: &usize| table.unstable.contains(column);
    let has_unstable_expression =
        plan.spec.expressions().any(|expression| expression.is_volatile || expression.inputs.iter().any(is_unstable));
    // Without a unique key, the stored columns are what identifies a row.
    has_unstable_expression || (!plan.has_unique_key && plan.stored_columns.iter().any(is_unstable))
}

/// What each part of an input is stored as. Checkpoints hold these texts, so they must never change.
fn input_encodings(plan: &InputPlan, table: &InputTable) -> BTreeMap<String, String> {
    let spec = &plan.spec;
    let columns = &table.schema.columns;
    let mut encodings = BTreeMap::new();
    for (number, part) in (1..).zip(&spec.key) {
        encodings.insert(format!("key {number}"), encoding_of(&part.expression));
    }
    for (number, argument) in (1..).zip(spec.arguments()) {
        if argument.usage != ArgumentUse::Presence {
            encodings.insert(format!("argument {number}"), encoding_of(&argument.expression));
        }
    }
    for &index in &plan.stored_columns {
        encodings.insert(format!("column {}", columns[index].id), cell::class(&columns[index].ty));
    }

    if let Payload::Table(payload) = &spec.payload {
        let key = table.schema.key_columns().filter(|_| payload.is_keyed);
        let key = key.map(|column| format!("column number {} as {}", column.id, cell::class(&column.ty)));
        encodings.insert("the primary key".to_owned(), format!("({})", Vec::from_iter(key).join(", ")));
    }
    if spec.retracts {
        // A column that is dropped and added again has lost its values, with no change in the log. Only its id tells.
        let read = spec.expressions().flat_map(|expression| &expression.inputs).map(|&index| &columns[index]);
        let read_from_source = read.filter(|column| column.id < Column::FIRST_DERIVED_ID);
        for column in table.sources.iter().copied().chain(read_from_source) {
            encodings.insert(format!("`{}`", column.name), format!("column number {}", column.id));
        }
    }
    let rows = if spec.retracts { "a table with updates" } else { "a table of inserts" };
    encodings.insert("rows".to_owned(), rows.to_owned());
    encodings
}

fn encoding_of(expression: &Compiled) -> String {
    cell::class(&expression.ty) + if expression.drops_padding { " without padding" } else { "" }
}

/// Warns where an input's old rows will not match the rows that the operator has counted.
fn check_old_rows(plan: &InputPlan, table: &InputTable, title: &str, place: Place, problems: &mut Vec<Problem>) {
    let id = &table.schema.id;
    if table.repeats_keys && plan.spec.needs_old_rows() {
        let message = format!("an insert into {id} counts as a further row here, even if its key has come before");
        problems.push(Problem::note(message).at(place));
    }
    if plan.is_unstable {
        let message = format!(
            "{title} reads a value that differs in each change, so an update or a delete of {id} cannot take its row out"
        );
        let fix = "read only what the row holds, or acknowledge this if rows are only inserted";
        problems.push(Problem::warning(Warning::UnstableRows, message).at(place).fix(fix));
    }
}
