//! The views that apply a rule's projection and filter.

use pipeline_api::{ChangeMode, Column, ColumnType, Problem, TableId, TableSchema};
use pipeline_expressions::flink::{FlinkWriter, name};
use pipeline_expressions::{Scope, Zone};
use pipeline_operators::join::JoinRule;
use pipeline_operators::rule::OperatorBlock;
use pipeline_operators::transform::Rule;
use pipeline_operators::window::WindowRule;
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::Plan;

use super::join::join_view;
use super::sql::{ROWTIME, column_names, create_view, expression, refusal, view_name, with_names};
use super::window::window_views;

/// A rule's projection and filter.
pub struct Select {
    /// The value of each output column.
    pub values: Vec<String>,
    /// This is empty, or starts with a line break.
    pub where_clause: String,
}

/// A column of a join's input, as the join's rule names it.
pub struct JoinedColumn<'a> {
    table: &'a str,
    column: &'a Column,
}

impl Select {
    /// For a join, `joined` has an entry for each column of `input`. Otherwise it is empty.
    pub fn of(
        rule: &Rule,
        zone: Zone,
        input: &TableSchema,
        joined: &[JoinedColumn],
        output: &TableSchema,
    ) -> Result<Self, Problem> {
        let mut scope = input_scope(zone, input, joined);
        let inputs = column_names(input);

        let mut values = Vec::new();
        for column in &output.columns {
            let definition = rule.named().filter(|(name, _)| **name == column.name).last();
            values.push(match rule.projection.as_ref().zip(definition) {
                Some((sql, (_, syntax))) => {
                    expression(&FlinkWriter { scope: &scope, inputs: &inputs }, sql, syntax, &column.ty)?
                }
                None => name(&column.name),
            });
        }

        // The filter may use the names that the projection gives.
        for (name, syntax) in rule.named() {
            scope.define(name, syntax);
        }
        let mut where_clause = String::new();
        if let Some(filter) = &rule.filter {
            let writer = FlinkWriter { scope: &scope, inputs: &inputs };
            where_clause = format!("\nWHERE {}", expression(&writer, filter, &filter.value, &ColumnType::Boolean)?);
        }
        Ok(Self { values, where_clause })
    }
}

fn input_scope(zone: Zone, input: &TableSchema, joined: &[JoinedColumn]) -> Scope {
    if joined.is_empty() {
        return Scope::new(zone, &input.columns);
    }
    let mut scope = Scope::new(zone, &[]);
    for (index, (own, column)) in joined.iter().zip(&input.columns).enumerate() {
        scope.add(Some(own.table), &Column { nullable: column.nullable, ..own.column.clone() });
        if own.column.name != column.name {
            scope.alias(&column.name, index);
        }
    }
    scope
}

fn joined_columns(tables: [&TableSchema; 2]) -> Vec<JoinedColumn<'_>> {
    let names = tables.map(|table| table.id.name());
    let names = if names[0] == names[1] { ["left", "right"] } else { names };
    let mut joined = Vec::new();
    for (table, schema) in names.into_iter().zip(tables) {
        joined.extend(schema.columns.iter().map(|column| JoinedColumn { table, column }));
    }
    joined
}

/// The views that make a window's or a join's table. There are none if the columns of its inputs are not known.
pub fn operator_views(
    pipeline: &Pipeline,
    plan: &Plan,
    operator: &OperatorBlock,
    input_ids: &[TableId],
) -> Result<Vec<String>, Problem> {
    let Some(results) = plan.table_plans.get(&operator.name) else { return Ok(Vec::new()) };
    let Some(transform) = results.last_transform() else { return Ok(Vec::new()) };
    let Some(inputs) = input_ids.iter().map(|id| plan.table_plans.get(id)).collect::<Option<Vec<_>>>() else {
        return Ok(Vec::new());
    };

    let title = operator.title();
    if operator.inputs.iter().any(|input| input.late_table.is_some()) {
        return Err(refusal(format!("the late table of {title}")));
    }
    if operator.gives_event_time() && inputs.iter().any(|input| input.change_mode != ChangeMode::Appends) {
        return Err(refusal(format!("{title}, which reads updates")));
    }

    // The raw view has the operator's rows before its projection and its filter.
    let raw_label = name(&format!("{}$raw", operator.name));
    let raw = &transform.input;
    let mut views = Vec::new();
    let mut joined = Vec::new();
    match &inputs[..] {
        [input] if let Some(rule) = operator.rule_as::<WindowRule>() => {
            views.extend(window_views(rule, operator, pipeline.zone, &input.output, &raw_label, raw)?);
        }
        [left, right] if let Some(rule) = operator.rule_as::<JoinRule>() => {
            let tables = [&*left.output, &*right.output];
            joined = joined_columns(tables);
            views.push(join_view(rule, pipeline.zone, tables, &raw_label, raw)?);
        }
        _ => return Err(refusal(title)),
    }

    let select = Select::of(&operator.results, pipeline.zone, raw, &joined, &results.output)?;
    let mut columns = with_names(select.values, &results.output);
    if operator.gives_event_time() {
        columns.push(ROWTIME.to_owned());
    }
    views.push(create_view(&view_name(&operator.name), &columns, &format!("{raw_label}{}", select.where_clause)));
    Ok(views)
}
