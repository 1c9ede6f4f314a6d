//! The two tables of a join: what its expressions call them, their key, and the columns that they give its results.

use pipeline_api::{Column, LogicalType, Problem, TableSchema};
use pipeline_expressions::{Compiled, Scope, SqlError, Syntax, Zone, operand_type};

use super::pairing::KEY_COLUMN;
use super::rule::{JoinKind, JoinRule};
use super::{LEFT, RIGHT};
use crate::operator::KeyPart;
use crate::transform::QualifiedName;

pub struct JoinedTables<'a> {
    rule: &'a JoinRule,
    pub schemas: [&'a TableSchema; 2],
    /// What the key calls each table. The two may be the same.
    key_names: [&'a str; 2],
    /// The scopes of the key's expressions.
    pub scopes: [Scope; 2],
}

/// The key of one side.
pub(super) struct SideKey {
    /// Equal values have equal cells on both sides.
    pub parts: Vec<KeyPart>,
    /// For each part, the column whose values it has, if it is nothing else.
    pub columns: Vec<Option<usize>>,
}

impl SideKey {
    /// Whether no two rows of the table have the same value of it.
    pub fn is_unique_in(&self, table: &TableSchema) -> bool {
        !table.key.is_empty() && table.key.iter().all(|column| self.columns.contains(&Some(*column)))
    }

    /// Whether it is the table's primary key, and has nothing more.
    pub fn is_key_of(&self, table: &TableSchema) -> bool {
        self.is_unique_in(table) && self.columns.iter().all(|part| part.is_some_and(|at| table.key.contains(&at)))
    }
}

impl<'a> JoinedTables<'a> {
    pub fn new(rule: &'a JoinRule, schemas: [&'a TableSchema; 2], zone: Zone) -> Self {
        let key_names = [LEFT, RIGHT].map(|side| rule.aliases[side].as_deref().unwrap_or(schemas[side].id.name()));
        let scopes = [LEFT, RIGHT].map(|side| {
            let mut scope = Scope::new(zone, &[]);
            schemas[side].columns.iter().for_each(|column| scope.add(Some(key_names[side]), column));
            scope
        });
        Self { rule, schemas, key_names, scopes }
    }

    /// What `on`, the projection and the filter call the two tables.
    pub fn names(&self) -> [&'a str; 2] {
        if self.key_names[LEFT] == self.key_names[RIGHT] { ["left", "right"] } else { self.key_names }
    }

    /// For each part of the key, the left table's expression and the right one's.
    pub fn key_sides(&self) -> impl Iterator<Item = [Syntax; 2]> {
        let [left, right] = self.key_names;
        self.rule.key.value.iter().flat_map(Syntax::equalities).map(move |(first, second)| {
            let is_swapped = left != right && (first.qualifier() == Some(right) || second.qualifier() == Some(left));
            if is_swapped { [second, first] } else { [first, second] }
        })
    }

    pub(super) fn compile_key(&self, problems: &mut Vec<Problem>) -> Option<[SideKey; 2]> {
        let sql = &self.rule.key;
        let mut keys = [LEFT, RIGHT].map(|_| SideKey { parts: Vec::new(), columns: Vec::new() });
        for sides in self.key_sides() {
            let [left, right] = [LEFT, RIGHT].map(|side| sql.report(self.scopes[side].compile(&sides[side]), problems));
            let plain = [left?, right?];
            let Some(common_type) = operand_type(&plain[LEFT].ty, &plain[RIGHT].ty) else {
                let message = format!("{} cannot be compared with {} at", plain[LEFT].ty, plain[RIGHT].ty);
                let fix = "CAST one side. If a migration retypes both, the log has one before the other, so CAST both";
                problems.push(sql.problem(&SqlError::new(message, fix).about(&sides[RIGHT])));
                return None;
            };

            let drops_padding = differ_in_padding(&plain[LEFT], &plain[RIGHT]);
            for side in [LEFT, RIGHT] {
                let compiled = match plain.iter().all(Compiled::is_number_in_text) {
                    true => self.scopes[side].compile_number_key(&sides[side]),
                    false => self.scopes[side].compile_key(&sides[side], &common_type, drops_padding),
                };
                let name = sides[side].as_column().unwrap_or("key").to_owned();
                keys[side].parts.push(KeyPart { name, expression: sql.report(compiled, problems)? });

                // Different values may be equal as doubles, or without their trailing spaces.
                let is_rounded = common_type.is_float() && !plain[side].ty.is_float();
                let is_trimmed = drops_padding && !matches!(plain[side].comparison, Some(LogicalType::Padded(_)));
                keys[side].columns.push(plain[side].as_input().filter(|_| !is_rounded && !is_trimmed));
            }
        }
        Some(keys)
    }

    /// What the results call a column. A name that both tables have gets its table's as a prefix, and so does the key that
    /// an earlier join has made.
    pub(super) fn result_name(&self, side: usize, column: &Column) -> String {
        let is_in_both = self.schemas[1 - side].position(&column.name).is_some();
        let is_made_key = column.name == KEY_COLUMN && matches!(self.rule.kind, JoinKind::Table { .. });
        if is_in_both || is_made_key { format!("{}_{}", self.names()[side], column.name) } else { column.name.clone() }
    }

    /// The left table's columns, and then the right one's.
    pub(super) fn result_columns(&self) -> Vec<Column> {
        let mut columns = Vec::new();
        for side in [LEFT, RIGHT] {
            for column in &self.schemas[side].columns {
                let id = Column::id_by_name(0, &format!("{side} {}", column.id), &columns);
                let nullable = column.nullable || self.rule.join_type.keeps_unmatched(1 - side);
                let result = Column::new(id, &self.result_name(side, column), column.ty.clone(), nullable);
                columns.push(result.with_comparison(column.comparison()));
            }
        }
        columns
    }

    pub(super) fn qualified_names(&self) -> Vec<QualifiedName> {
        let mut names = Vec::new();
        for (side, (name, table)) in self.names().into_iter().zip(self.schemas).enumerate() {
            let own_name = |column: &Column| match &*column.name {
                KEY_COLUMN => self.result_name(side, column),
                name => name.to_owned(),
            };
            let qualified = |column| QualifiedName { table: name.to_owned(), column: own_name(column) };
            names.extend(table.columns.iter().map(qualified));
        }
        names
    }
}

/// Whether two sides of a key can differ in their padding alone.
fn differ_in_padding(left: &Compiled, right: &Compiled) -> bool {
    match (&left.comparison, &right.comparison) {
        (Some(LogicalType::Padded(Some(left))), Some(LogicalType::Padded(Some(right)))) => left != right,
        (Some(LogicalType::Padded(_)), _) | (_, Some(LogicalType::Padded(_))) => true,
        _ => false,
    }
}
