//! The views that make a step's table, and that apply a rule's projection and filter.

use std::collections::BTreeSet;

use pipeline_api::{ChangeMode, ColumnType, Problem, TableId, TableSchema};
use pipeline_expressions::Scope;
use pipeline_expressions::flink::{FlinkWriter, name};
use pipeline_operators::deduplicate::DeduplicateRule;
use pipeline_operators::join::{JoinKind, JoinRule, JoinedTables};
use pipeline_operators::pattern::PatternRule;
use pipeline_operators::rule::OperatorBlock;
use pipeline_operators::top::TopRule;
use pipeline_operators::transform::Rule;
use pipeline_operators::window::WindowRule;
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::Plan;

use super::input_view::InputView;
use super::join::JoinExport;
use super::pattern::pattern_query;
use super::ranking::{deduplicate_query, top_query};
use super::sql::{ROWTIME, RawQuery, column_names, create_view, expression, refusal, view_name, with_names};
use super::window::window_query;

/// A rule's projection and filter.
pub struct Select {
    /// The value of each output column.
    pub values: Vec<String>,
    /// This is empty, or starts with a line break.
    pub where_clause: String,
}

impl Select {
    /// The inputs of `scope` are the columns of `input`.
    pub fn of(rule: &Rule, mut scope: Scope, input: &TableSchema, output: &TableSchema) -> Result<Self, Problem> {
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

/// Flink takes updates only into the steps that do not go by time.
fn takes_updates(operator: &OperatorBlock) -> bool {
    operator.rule_as::<TopRule>().is_some()
        || operator.rule_as::<WindowRule>().is_some_and(WindowRule::is_global)
        || operator.rule_as::<JoinRule>().is_some_and(|rule| matches!(rule.kind, JoinKind::Table { .. }))
}

/// The views that make a step's table. There are none if the columns of its inputs are not known. `timed` has the tables
/// whose views have an event time, and gains this one if it has.
pub fn operator_views(
    pipeline: &Pipeline,
    plan: &Plan,
    operator: &OperatorBlock,
    input_ids: &[TableId],
    timed: &mut BTreeSet<TableId>,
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
    if !takes_updates(operator) && inputs.iter().any(|input| input.change_mode != ChangeMode::Appends) {
        return Err(refusal(format!("{title}, which reads updates")));
    }

    let zone = pipeline.zone;
    let raw = &*transform.input;
    let has_times = input_ids.iter().all(|id| timed.contains(id));
    let mut views = Vec::new();
    let mut scope = Scope::new(zone, &raw.columns);
    let RawQuery { values, time, from } = match &inputs[..] {
        [left, right] if let Some(rule) = operator.rule_as::<JoinRule>() => {
            let tables = JoinedTables::new(rule, [&left.output, &right.output], zone);
            let join = JoinExport { operator, rule, tables, has_times, raw, zone };
            scope = join.scope();
            join.query(&mut views)?
        }
        [input] => {
            let mut view = InputView::new(operator, zone, &input.output, has_times);
            let query = if let Some(rule) = operator.rule_as::<WindowRule>() {
                window_query(rule, &mut view, raw)
            } else if let Some(rule) = operator.rule_as::<TopRule>() {
                top_query(rule, &mut view, results.change_mode)
            } else if let Some(rule) = operator.rule_as::<DeduplicateRule>() {
                let is_by_event = results.program.iter().any(|program| program.inputs[0].spec.time.is_some());
                deduplicate_query(rule, &mut view, is_by_event)
            } else if let Some(rule) = operator.rule_as::<PatternRule>() {
                pattern_query(rule, &mut view, zone, raw)
            } else {
                Err(refusal(title))
            };
            views.push(view.create());
            query?
        }
        _ => return Err(refusal(title)),
    };

    let select = Select::of(&operator.results, scope, raw, &results.output)?;
    let mut raw_columns = with_names(values, raw);
    let mut columns = with_names(select.values, &results.output);
    if let Some(time) = time {
        raw_columns.push(format!("{time} AS {ROWTIME}"));
        columns.push(ROWTIME.to_owned());
        timed.insert(operator.name.clone());
    }
    let raw_label = name(&format!("{}$raw", operator.name));
    views.push(create_view(&raw_label, &raw_columns, &from));
    views.push(create_view(&view_name(&operator.name), &columns, &format!("{raw_label}{}", select.where_clause)));
    Ok(views)
}
