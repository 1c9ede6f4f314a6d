//! A join as a query of its inputs' views.

use pipeline_api::{Column, ColumnType, Problem, TableSchema};
use pipeline_expressions::flink::{FlinkWriter, name};
use pipeline_expressions::{Scope, Zone};
use pipeline_operators::join::{JoinKind, JoinRule, JoinType, JoinedTables};
use pipeline_operators::rule::OperatorBlock;

use super::ranking::first_rows;
use super::sql::{ROWTIME, RawQuery, column_names, create_view, expression, interval, refusal, view_name};

pub struct JoinExport<'a> {
    pub operator: &'a OperatorBlock,
    pub rule: &'a JoinRule,
    pub tables: JoinedTables<'a>,
    /// Both inputs' views have the column [`ROWTIME`].
    pub has_times: bool,
    /// The columns that the query must give.
    pub raw: &'a TableSchema,
    pub zone: Zone,
}

impl JoinExport<'_> {
    /// The scope of `on`, the projection and the filter. Its inputs are the raw columns.
    pub fn scope(&self) -> Scope {
        let sides = self.tables.names().into_iter().zip(self.tables.schemas);
        let own_columns = sides.flat_map(|(table, schema)| schema.columns.iter().map(move |own| (table, own)));
        let mut scope = Scope::new(self.zone, &[]);
        for (index, ((table, own), column)) in own_columns.zip(&self.raw.columns).enumerate() {
            scope.add(Some(table), &Column { nullable: column.nullable, ..own.clone() });
            if own.name != column.name {
                scope.alias(&column.name, index);
            }
        }
        scope
    }

    /// A view that the query needs is added to `views`.
    pub fn query(&self, views: &mut Vec<String>) -> Result<RawQuery, Problem> {
        let [left, right] = self.tables.schemas;
        let values = [qualified_names("l", left), qualified_names("r", right)].concat();
        let refused = |what: &str| Err(refusal(format!("{what} in {}", self.operator.title())));
        let mut conditions = self.key_conditions()?;
        if let Some(on) = &self.rule.on {
            let writer = FlinkWriter { scope: &self.scope(), inputs: &values };
            conditions.push(format!("({})", expression(&writer, on, &on.value, &ColumnType::Boolean)?));
        }

        let mut right_view = view_name(&right.id);
        let mut time = Some(format!("l.{ROWTIME}"));
        match self.rule.kind {
            JoinKind::Table { ttl: Some(_) } => return refused("`ttl`"),
            JoinKind::Table { .. } if self.raw.columns.len() > values.len() => return refused("the column `_key`"),
            JoinKind::Table { .. } => time = None,
            JoinKind::AsOfArrival => return refused("`as-of: arrival`"),
            _ if !self.has_times => return refused("an input that has no event time there"),
            JoinKind::Interval { before, after } => {
                let before = interval(before)?;
                let after = interval(after)?;
                conditions.push(format!("r.{ROWTIME} BETWEEN l.{ROWTIME} - {before} AND l.{ROWTIME} + {after}"));
            }
            JoinKind::AsOfEvent => {
                let key = self.tables.key_sides().map(|[_, own]| Some(name(own.as_column()?)));
                let Some(key) = key.collect::<Option<Vec<_>>>() else { return refused("a `key` that is computed") };
                let label = name(&format!("{}$versions", self.operator.name));
                let columns = [column_names(right), vec![ROWTIME.to_owned()]].concat();
                views.push(create_view(
                    &label,
                    &columns,
                    &first_rows(&right_view, &key, &format!("{ROWTIME} DESC"), 1),
                ));
                right_view = format!("{label} FOR SYSTEM_TIME AS OF l.{ROWTIME}");
            }
        }

        let join = match self.rule.join_type {
            JoinType::Inner => "JOIN",
            JoinType::Left => "LEFT JOIN",
            JoinType::Full => "FULL JOIN",
        };
        let from = format!("{} l {join} {right_view} r\nON {}", view_name(&left.id), conditions.join(" AND "));
        Ok(RawQuery { values, time, from })
    }

    fn key_conditions(&self) -> Result<Vec<String>, Problem> {
        let [left, right] = self.tables.schemas;
        let [left_scope, right_scope] = &self.tables.scopes;
        let left_writer = FlinkWriter { scope: left_scope, inputs: &qualified_names("l", left) };
        let right_writer = FlinkWriter { scope: right_scope, inputs: &qualified_names("r", right) };

        let mut conditions = Vec::new();
        for [left_key, right_key] in self.tables.key_sides() {
            let common_type = match (left_scope.compile(&left_key), right_scope.compile(&right_key)) {
                (Ok(left), Ok(right)) => pipeline_expressions::operand_type(&left.ty, &right.ty),
                _ => None,
            };
            let ty = common_type.ok_or_else(|| refusal("this `key`"))?;
            let left_value = expression(&left_writer, &self.rule.key, &left_key, &ty)?;
            let right_value = expression(&right_writer, &self.rule.key, &right_key, &ty)?;
            conditions.push(format!("{left_value} = {right_value}"));
        }
        Ok(conditions)
    }
}

fn qualified_names(alias: &str, table: &TableSchema) -> Vec<String> {
    column_names(table).iter().map(|column| format!("{alias}.{column}")).collect()
}
