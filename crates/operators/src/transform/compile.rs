//! Compiles a rule for a table's columns as they are now: its key, its schema, and what it needs of old rows.

use std::collections::BTreeSet;
use std::sync::Arc;

use pipeline_api::{ChangeMode, Column, Problem, TableSchema, Warning, did_you_mean};
use pipeline_expressions::Compiled;

use super::compiled::{KeyOrigin, Transform};
use super::input::{ColumnMemory, TransformInput};
use super::metadata::ExtraColumn;
use super::projection::{OutputColumn, ProjectionCompiler};
use super::rule::Rule;

impl Transform {
    /// Returns `None` if one of the problems that it adds is an error.
    pub fn compile(rule: &Rule, input: &TransformInput, problems: &mut Vec<Problem>) -> Option<Self> {
        let known_problems = problems.len();
        let transform = compile(rule, input, problems);
        let new_problems = &mut problems[known_problems..];
        for problem in &mut *new_problems {
            problem.table = Some(input.schema.id.clone());
        }
        transform.filter(|_| !rule.is_broken && !new_problems.iter().any(Problem::is_error))
    }
}

fn compile(rule: &Rule, input: &TransformInput, problems: &mut Vec<Problem>) -> Option<Transform> {
    let mut compiler = ProjectionCompiler::new(rule, input, problems);
    let outputs = compiler.compile_projection(problems);
    let filter = match &rule.filter {
        Some(sql) => Some(compiler.compile_filter(sql, problems)?),
        None => None,
    };
    let outputs = outputs?;
    let ProjectionCompiler { scope, extra_columns, memory, withheld, .. } = compiler;

    let table = input.schema;
    let key = match &rule.keys {
        Some(names) => named_key(rule, names, &outputs, problems),
        None => inherited_key(rule, table, &memory, &outputs, problems),
    }?;
    check_partition_keys(rule, &outputs, problems);

    let extra_at = |read: usize| extra_columns.get(read.checked_sub(table.columns.len())?);
    let is_unstable = |expression: &Compiled| {
        expression.is_volatile
            || expression.inputs.iter().any(|&read| extra_at(read).is_some_and(ExtraColumn::is_unstable))
    };
    let reads_key_alone = |expression: &Compiled| {
        expression.inputs.iter().all(|&read| table.key.contains(&read) || extra_at(read).is_some())
    };
    let key_expressions = || key.iter().map(|&index| &outputs[index].expression);

    let has_input_key = table.key.is_empty() == key.is_empty()
        && table.key.iter().all(|&column| key_expressions().any(|expression| expression.as_input() == Some(column)));
    let key_origin = if has_input_key && key.len() == table.key.len() {
        KeyOrigin::SameKey
    } else if key_expressions().all(reads_key_alone) {
        KeyOrigin::DerivedFromKey
    } else {
        KeyOrigin::OtherColumns
    };

    let condition = filter.as_ref().map(|filter| &filter.condition);
    let is_filter_by_key = condition.is_none_or(reads_key_alone);
    let may_repeat_key = rule.is_soft_delete || !has_input_key || condition.is_some_and(is_unstable);
    let reads_row_kind =
        |expression: &Compiled| expression.inputs.iter().any(|&read| extra_at(read) == Some(&ExtraColumn::RowKind));
    let keeps_deleted_rows = rule.is_soft_delete || condition.is_some_and(reads_row_kind);
    let needs_old_rows = if rule.is_soft_delete {
        Some("soft delete")
    } else if key_origin == KeyOrigin::OtherColumns {
        Some("a key from other columns")
    } else {
        (!is_filter_by_key).then_some("a filter on other columns than the key")
    };

    let unstable: Vec<usize> = (0..outputs.len()).filter(|&index| is_unstable(&outputs[index].expression)).collect();
    let identifying = unstable.iter().find(|index| key.is_empty() || key.contains(index));
    if let Some(&index) = identifying.filter(|_| input.change_mode != ChangeMode::Appends) {
        problems.push(unstable_identity(rule, &outputs[index].name));
    }

    Some(Transform {
        input: table.clone(),
        change_mode: if may_repeat_key && !key.is_empty() { ChangeMode::Upserts } else { input.change_mode },
        retracts_by_value: key.is_empty() || input.feeds_operator,
        has_unstable_key: key.iter().any(|index| unstable.contains(index)),
        output: Arc::new(output_schema(table, &outputs, key, key_origin)),
        memory,
        needs_old_rows,
        unstable,
        is_soft_delete: rule.is_soft_delete,
        keeps_deleted_rows,
        has_unstable_filter: condition.is_some_and(is_unstable),
        withheld,
        expression_inputs: scope.arrow(),
        extra_columns,
        clock: scope.clock.clone(),
        columns: outputs.into_iter().map(|output| output.expression).collect(),
        filter,
        is_filter_by_key,
        key_origin,
    })
}

/// The output columns that `primary-keys` names.
fn named_key(
    rule: &Rule,
    names: &[String],
    outputs: &[OutputColumn],
    problems: &mut Vec<Problem>,
) -> Option<Vec<usize>> {
    let mut key = Vec::new();
    for name in names {
        let index = position(outputs, name);
        if index.is_none() {
            problems.push(unknown_column(name, "primary-keys", outputs).at(rule.keys_place));
        }
        key.push(index);
    }
    without_repeats(key)
}

/// The output columns that stand for the table's own key, by their names or by what they pass on.
fn inherited_key(
    rule: &Rule,
    table: &TableSchema,
    memory: &ColumnMemory,
    outputs: &[OutputColumn],
    problems: &mut Vec<Problem>,
) -> Option<Vec<usize>> {
    let mut key = Vec::new();
    for &input in &table.key {
        let column = &table.columns[input];
        let name = memory.masked.get(&column.id).unwrap_or(&column.name);
        let renamed = || outputs.iter().position(|output| output.expression.as_input() == Some(input));
        let index = position(outputs, name).or_else(renamed);
        if index.is_none() {
            let problem = Problem::error(format!("the projection leaves out key column `{name}`"));
            problems.push(problem.at(rule.block_place).fix("add it, or name another key with `primary-keys`"));
        }
        key.push(index);
    }
    without_repeats(key)
}

/// Returns `None` if a column of the key has not been found.
fn without_repeats(key: Vec<Option<usize>>) -> Option<Vec<usize>> {
    let mut key: Vec<usize> = key.into_iter().collect::<Option<_>>()?;
    let mut seen = BTreeSet::new();
    key.retain(|&index| seen.insert(index));
    Some(key)
}

/// A term is a column, or a function of one, such as `day(placed_at)`.
fn check_partition_keys(rule: &Rule, outputs: &[OutputColumn], problems: &mut Vec<Problem>) {
    for term in rule.partition_keys.iter().filter(|term| position(outputs, term).is_none()) {
        let call = term.strip_suffix(')').and_then(|call| call.split_once('('));
        let name = call.map_or(term.as_str(), |(_, column)| column.trim());
        if position(outputs, name).is_none() {
            problems.push(unknown_column(name, "partition-keys", outputs).at(rule.partition_keys_place));
        }
    }
}

fn output_schema(table: &TableSchema, outputs: &[OutputColumn], key: Vec<usize>, key_origin: KeyOrigin) -> TableSchema {
    let mut columns = Vec::<Column>::new();
    for (index, OutputColumn { name, expression, is_passed_on }) in outputs.iter().enumerate() {
        let passed_on = expression.as_input().filter(|_| *is_passed_on).and_then(|input| table.columns.get(input));
        let own_id = passed_on.map(|column| column.id).filter(|id| columns.iter().all(|earlier| earlier.id != *id));
        let id = own_id.unwrap_or_else(|| Column::id_by_name(Column::FIRST_DERIVED_ID, name, &columns));
        // A row with a NULL in a key that the rule has made fails, and is not delivered.
        let nullable = expression.nullable && (key_origin == KeyOrigin::SameKey || !key.contains(&index));
        columns.push(
            Column::new(id, name, expression.ty.clone(), nullable).with_comparison(expression.comparison.as_ref()),
        );
    }
    TableSchema { id: table.id.clone(), columns, key }
}

fn position(outputs: &[OutputColumn], name: &str) -> Option<usize> {
    outputs.iter().position(|output| output.name == name)
}

fn unknown_column(name: &str, option: &str, outputs: &[OutputColumn]) -> Problem {
    let fix = did_you_mean(name, outputs.iter().map(|output| &output.name));
    Problem::error(format!("`{name}` in `{option}` is not a column of the projection")).about(name).fix(fix)
}

fn unstable_identity(rule: &Rule, name: &str) -> Problem {
    let message = format!(
        "column {name} identifies a row, and differs in each change, so an update or a delete cannot find its row"
    );
    let fix = "set `primary-keys` to columns that stay, or acknowledge this if rows are only inserted";
    Problem::warning(Warning::UnstableRows, message).about(name).at(rule.block_place).fix(fix)
}
