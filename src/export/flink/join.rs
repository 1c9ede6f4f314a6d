//! An interval join as a view.

use pipeline_api::{Problem, TableSchema};
use pipeline_expressions::Zone;
use pipeline_expressions::flink::FlinkWriter;
use pipeline_operators::join::{JoinKind, JoinRule, JoinType, JoinedTables};

use super::sql::{ROWTIME, column_names, create_view, expression, interval, refusal, view_name, with_names};

/// The view is called `label`, and has the columns of `raw`.
pub fn join_view(
    rule: &JoinRule,
    zone: Zone,
    tables: [&TableSchema; 2],
    label: &str,
    raw: &TableSchema,
) -> Result<String, Problem> {
    let JoinKind::Interval { before, after } = rule.kind else { return Err(refusal("a join with no interval")) };
    if rule.on.is_some() || rule.aliases.iter().any(Option::is_some) {
        return Err(refusal("a join with `on` or `AS`"));
    }
    let [left, right] = tables;
    let left_columns = qualified_names("l", left);
    let right_columns = qualified_names("r", right);
    let joined = JoinedTables::new(rule, tables, zone);
    let [left_scope, right_scope] = &joined.scopes;
    let left_writer = FlinkWriter { scope: left_scope, inputs: &left_columns };
    let right_writer = FlinkWriter { scope: right_scope, inputs: &right_columns };

    let mut conditions = Vec::new();
    for [left_key, right_key] in joined.key_sides() {
        let common_type = match (left_scope.compile(&left_key), right_scope.compile(&right_key)) {
            (Ok(left), Ok(right)) => left.ty.widened(&right.ty),
            _ => None,
        };
        let ty = common_type.ok_or_else(|| refusal("this `key`"))?;
        let left_value = expression(&left_writer, &rule.key, &left_key, &ty)?;
        let right_value = expression(&right_writer, &rule.key, &right_key, &ty)?;
        conditions.push(format!("{left_value} = {right_value}"));
    }
    let before = interval(before)?;
    let after = interval(after)?;
    conditions.push(format!("r.{ROWTIME} BETWEEN l.{ROWTIME} - {before} AND l.{ROWTIME} + {after}"));

    let mut columns = with_names([&left_columns[..], &right_columns].concat(), raw);
    columns.push(format!("l.{ROWTIME}"));
    let join = if rule.join_type == JoinType::Left { "LEFT JOIN" } else { "JOIN" };
    let from = format!("{} l {join} {} r\nON {}", view_name(&left.id), view_name(&right.id), conditions.join(" AND "));
    Ok(create_view(label, &columns, &from))
}

fn qualified_names(alias: &str, table: &TableSchema) -> Vec<String> {
    column_names(table).iter().map(|column| format!("{alias}.{column}")).collect()
}
