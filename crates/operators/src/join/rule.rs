//! Reads and compiles an interval join.

use pipeline_api::{ChangeMode, Column, LogicalType, Options, Problem, TableSchema};
use pipeline_expressions::{Compiled, Dialect, Item, Scope, Sql, SqlError, Syntax, Zone, parse_list};

use super::operator::{IntervalJoin, LEFT, RIGHT};
use crate::help;
use crate::operator::{InputSpec, KeyPart, Payload};
use crate::rule::{CompiledRule, EventTimeUse, InputRule, OperatorRule, OperatorType, OwnOptions, RuleContext};
use crate::runner::BoxedOperator;
use crate::time::{TimeDomain, read_length_or_zero};
use crate::transform::{QualifiedName, Rule};

pub const TYPE: OperatorType = OperatorType { key: "join", filter_key: "filter", read };

pub struct JoinRule {
    pub join_type: JoinType,
    pub key: Sql<Vec<Syntax>>,
    /// How long before a left row a right row may be, in microseconds.
    pub before: i64,
    /// How long after a left row a right row may be.
    pub after: i64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum JoinType {
    Inner,
    Left,
}

fn read(options: &mut Options, dialect: &Dialect) -> OwnOptions {
    options.explain(help::JOIN);
    let left = InputRule::read(options, "left", "left-late-table");
    let right = InputRule::read(options, "right", "right-late-table");
    let join_type = options.choice("type", &[("inner", JoinType::Inner), ("left", JoinType::Left)]);
    let key = dialect.read(options.require("key", "id = order_id"), "key", parse_list);
    if !options.has("before") {
        options.require("after", "15m");
    }
    let before = read_length_or_zero(options, "before").unwrap_or(0);
    let after = read_length_or_zero(options, "after").unwrap_or(0);

    let rule = key.map(|key| JoinRule { join_type: join_type.unwrap_or(JoinType::Inner), key, before, after });
    OwnOptions { inputs: vec![left, right], rule: rule.map(|rule| Box::new(rule) as _) }
}

impl OperatorRule for JoinRule {
    fn event_time_use(&self) -> EventTimeUse {
        EventTimeUse::Required
    }

    fn gives_event_time(&self) -> bool {
        true
    }

    fn groups(&self) -> &[Item] {
        &[]
    }

    /// The results count too, since they decide which columns are stored.
    fn state_recipe(&self, results: &Rule) -> String {
        let is_left = self.join_type == JoinType::Left;
        let key: Vec<String> = self.key.value.iter().map(Syntax::canonical).collect();
        format!("join {is_left} {} {};{};{}", self.before, self.after, key.join(","), results.recipe())
    }

    fn results_recipe(&self, _: &Rule) -> String {
        String::new()
    }

    fn compile(&self, context: &mut RuleContext) -> Option<CompiledRule> {
        let [left, right] = context.inputs else { return None };
        if left.time.is_none() || right.time.is_none() {
            return None;
        }
        let tables = [&**left.schema, &**right.schema];
        let scopes = Self::scopes(context.zone, tables);
        let keys = self.compile_key(tables, &scopes, context.problems)?;

        let mut inputs = Vec::new();
        let mut first_result_column = 0;
        for (side, key) in keys.into_iter().enumerate() {
            inputs.push(InputSpec {
                retracts: context.inputs[side].change_mode != ChangeMode::Appends,
                time: Some(TimeDomain::Event),
                clock: scopes[side].clock.clone(),
                key,
                payload: Payload::Row { first_result_column },
            });
            first_result_column += tables[side].columns.len();
        }

        let operator = IntervalJoin {
            keeps_unmatched_left: self.join_type == JoinType::Left,
            before: self.before,
            after: self.after,
            schemas: [left.schema.clone(), right.schema.clone()],
            cleared_until: Default::default(),
        };
        let retracts = inputs.iter().any(|input| input.retracts);
        Some(CompiledRule {
            operator: BoxedOperator::new(operator),
            inputs,
            schema: TableSchema { id: context.name.clone(), columns: self.result_columns(tables), key: Vec::new() },
            change_mode: if retracts { ChangeMode::Changes } else { ChangeMode::Appends },
            qualified_names: qualified_names(tables),
        })
    }
}

impl JoinRule {
    /// The scopes of the key's expressions, for the left table and the right one.
    pub fn scopes(zone: Zone, tables: [&TableSchema; 2]) -> [Scope; 2] {
        tables.map(|table| {
            let mut scope = Scope::new(zone, &[]);
            for column in &table.columns {
                scope.add(Some(table.id.name()), column);
            }
            scope
        })
    }

    /// For each part of the key, the left table's expression and the right one's.
    pub fn key_sides(&self, tables: [&TableSchema; 2]) -> impl Iterator<Item = [Syntax; 2]> {
        let [left, right] = tables.map(|table| table.id.name());
        self.key.value.iter().flat_map(Syntax::equalities).map(move |(first, second)| {
            let is_swapped = left != right && (first.qualifier() == Some(right) || second.qualifier() == Some(left));
            if is_swapped { [second, first] } else { [first, second] }
        })
    }

    /// Compiles the key of each side, so that equal values have equal cells on both.
    fn compile_key(
        &self,
        tables: [&TableSchema; 2],
        scopes: &[Scope; 2],
        problems: &mut Vec<Problem>,
    ) -> Option<[Vec<KeyPart>; 2]> {
        let mut keys = [Vec::new(), Vec::new()];
        for sides in self.key_sides(tables) {
            let left = self.key.report(scopes[LEFT].compile(&sides[LEFT]), problems);
            let right = self.key.report(scopes[RIGHT].compile(&sides[RIGHT]), problems);
            let (left, right) = left.zip(right)?;
            let Some(common_type) = left.ty.widened(&right.ty) else {
                let message = format!("{} cannot be compared with {} at", left.ty, right.ty);
                problems.push(self.key.problem(&SqlError::new(message, "CAST one side").about(&sides[RIGHT])));
                return None;
            };

            for side in [LEFT, RIGHT] {
                let compiled = scopes[side].compile_key(&sides[side], &common_type, differ_in_padding(&left, &right));
                let name = sides[side].as_column().unwrap_or("key").to_owned();
                keys[side].push(KeyPart { name, expression: self.key.report(compiled, problems)? });
            }
        }
        Some(keys)
    }

    /// The left table's columns, and then the right one's. A name that both tables have gets its table's as a prefix.
    fn result_columns(&self, tables: [&TableSchema; 2]) -> Vec<Column> {
        let aliases = table_aliases(tables);
        let mut columns = Vec::new();
        for side in [LEFT, RIGHT] {
            for column in &tables[side].columns {
                let is_in_both = tables[1 - side].position(&column.name).is_some();
                let name = if is_in_both { format!("{}_{}", aliases[side], column.name) } else { column.name.clone() };
                let id = Column::id_by_name(0, &format!("{side} {}", column.id), &columns);
                let nullable = column.nullable || (side == RIGHT && self.join_type == JoinType::Left);
                columns.push(Column::new(id, &name, column.ty.clone(), nullable).with_comparison(column.comparison()));
            }
        }
        columns
    }
}

/// What the projection and the filter call the two tables.
fn table_aliases(tables: [&TableSchema; 2]) -> [&str; 2] {
    let names = tables.map(|table| table.id.name());
    if names[LEFT] == names[RIGHT] { ["left", "right"] } else { names }
}

fn qualified_names(tables: [&TableSchema; 2]) -> Vec<QualifiedName> {
    let mut names = Vec::new();
    for (alias, table) in table_aliases(tables).into_iter().zip(tables) {
        for column in &table.columns {
            names.push(QualifiedName { table: alias.to_owned(), column: column.name.clone() });
        }
    }
    names
}

/// Whether two sides of a key can differ in their padding alone.
fn differ_in_padding(left: &Compiled, right: &Compiled) -> bool {
    match (&left.comparison, &right.comparison) {
        (Some(LogicalType::Padded(Some(left))), Some(LogicalType::Padded(Some(right)))) => left != right,
        (Some(LogicalType::Padded(_)), _) | (_, Some(LogicalType::Padded(_))) => true,
        _ => false,
    }
}
