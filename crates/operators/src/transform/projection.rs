//! Resolves the names of a rule against a table, and compiles its projection and its filter.
//!
//! **Invariant.** A column that an item has once replaced, or that `EXCEPT` has once named, never passes through a `*`, whatever it is renamed to.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::{Column, Problem, Warning, did_you_mean};
use pipeline_expressions::{Compiled, Item, Scope, Sql, SqlError, Syntax};

use super::compiled::Filter;
use super::input::{ColumnMemory, QualifiedName, TransformInput};
use super::metadata::{self, ExtraColumn};
use super::rule::Rule;

pub struct OutputColumn {
    pub name: String,
    pub expression: Compiled,
    /// This is a column of the table under its own name, and keeps that column's id.
    pub is_passed_on: bool,
}

pub struct ProjectionCompiler<'a> {
    rule: &'a Rule,
    input: &'a TransformInput<'a>,
    pub scope: Scope,
    /// These follow the table's columns in the scope.
    pub extra_columns: Vec<ExtraColumn>,
    /// What the rule's names mean now.
    pub memory: ColumnMemory,
    /// See [`super::Transform::withheld`].
    pub withheld: Vec<String>,
}

impl<'a> ProjectionCompiler<'a> {
    pub fn new(rule: &'a Rule, input: &'a TransformInput<'a>, problems: &mut Vec<Problem>) -> Self {
        let mut compiler = Self {
            rule,
            input,
            scope: table_scope(input),
            extra_columns: Vec::new(),
            memory: ColumnMemory::default(),
            withheld: Vec::new(),
        };
        for name in rule.names() {
            compiler.resolve(name, problems);
        }
        compiler
    }

    /// Puts a name that the rule reads into the scope, if it is a column's former name or that of an extra column.
    fn resolve(&mut self, name: String, problems: &mut Vec<Problem>) {
        let TransformInput { schema, memory, is_catalog_current, .. } = self.input;
        let remembered = memory.read.iter().find(|column| column.name == name);
        let renamed = || schema.columns.iter().position(|column| remembered.is_some_and(|old| old.id == column.id));
        let Some(index) = schema.position(&name).or_else(renamed) else {
            let may_be_ahead_of_log = remembered.is_none() || *is_catalog_current;
            if let Some(extra) = self.extra_column(&name, may_be_ahead_of_log) {
                self.scope.add(None, &extra.column(&name));
                self.extra_columns.push(extra);
            }
            return;
        };

        let column = &schema.columns[index];
        if column.name != name {
            let message = format!("column {name} is now named {}, and is still read", column.name);
            let fix = "leave it, and acknowledge this; with its new name, the rule needs a new copy";
            problems.push(
                Problem::warning(Warning::MissingColumn, message).at(self.rule.block_place).about(&name).fix(fix),
            );
            self.scope.alias(&name, index);
        }
        self.memory.read.push(Column { name, ..column.clone() });
    }

    fn extra_column(&self, name: &str, may_be_ahead_of_log: bool) -> Option<ExtraColumn> {
        let TransformInput { schema, listed_metadata, database, catalog_columns, .. } = self.input;
        if metadata::RESERVED.contains(&name) || listed_metadata.iter().any(|listed| listed == name) {
            return ExtraColumn::named(name, &schema.id, database.as_ref());
        }
        let column = catalog_columns.iter().find(|column| column.name == name && may_be_ahead_of_log)?;
        Some(ExtraColumn::NotYetInLog(column.ty.clone()))
    }

    /// A repeated name replaces the earlier column in its place.
    pub fn compile_projection(&mut self, problems: &mut Vec<Problem>) -> Option<Vec<OutputColumn>> {
        let mut outputs = Vec::<OutputColumn>::new();
        let mut add = |output: OutputColumn| match outputs.iter_mut().find(|earlier| earlier.name == output.name) {
            Some(earlier) => *earlier = output,
            None => outputs.push(output),
        };

        let mut has_failed = !self.check_excepted(problems);
        for item in self.rule.items() {
            let (Item::Named(name, syntax), Some(sql)) = (item, &self.rule.projection) else {
                self.expand_star(problems).into_iter().for_each(&mut add);
                continue;
            };
            let is_passed_on = syntax.as_column() == Some(name);
            let compiled = if !is_passed_on && metadata::RESERVED.contains(&name.as_str()) {
                Err(SqlError::new("a metadata column has the name", "choose another").about(name))
            } else {
                self.scope.compile(syntax).map_err(|error| explain_unlisted_metadata(syntax, &self.scope, error))
            };
            match sql.report(compiled, problems) {
                Some(expression) => add(OutputColumn { name: name.clone(), expression, is_passed_on }),
                None => has_failed = true,
            }
        }
        if outputs.is_empty() && !has_failed {
            let problem = Problem::error(format!("the projection leaves no column of {}", self.input.schema.id));
            problems.push(problem.at(self.rule.block_place).fix("to leave the table out, put it in `tables.exclude`"));
            return None;
        }
        (!has_failed).then_some(outputs)
    }

    /// Returns whether each name in `EXCEPT` is a column's, or once was. A misspelt one would leave its column in clear.
    fn check_excepted(&mut self, problems: &mut Vec<Problem>) -> bool {
        let TransformInput { schema, memory, catalog_columns, .. } = self.input;
        let mut are_known = true;
        for name in self.rule.excepted() {
            // A dropped column stays in the memory, so that its name remains known.
            let mut remembered = memory.masked.iter().filter(|(_, masked)| *masked == name).peekable();
            let is_column = schema.columns.iter().chain(*catalog_columns).any(|column| column.name == *name);
            if !is_column && remembered.peek().is_none() {
                let problem = Problem::error(format!("`EXCEPT` names `{name}`, which is no column of {}", schema.id));
                problems.push(problem.at(self.rule.block_place).about(name).fix(did_you_mean(name, schema.names())));
                are_known = false;
            }
            self.memory.masked.extend(remembered.map(|(id, name)| (*id, name.clone())));
        }
        are_known
    }

    /// The table's columns. One that an item replaces is replaced here already, whichever of the two comes first.
    fn expand_star(&mut self, problems: &mut Vec<Problem>) -> Vec<OutputColumn> {
        let TransformInput { schema, memory, catalog_columns, is_catalog_current, .. } = self.input;
        let items: BTreeMap<&String, &Syntax> = self.rule.named().collect();
        let is_mask = |name: &String| items.get(name).is_some_and(|syntax| syntax.as_column() != Some(name));
        let excepted: BTreeSet<&String> = self.rule.excepted().collect();
        let has_masks = !excepted.is_empty()
            || memory.masked.values().any(is_mask)
            || schema.columns.iter().chain(*catalog_columns).any(|column| is_mask(&column.name));
        let is_not_yet_in_log = |column: &Column| {
            // An old reading of the catalog still has a column that the log has dropped or renamed since.
            let may_be_ahead_of_log = *is_catalog_current || !memory.masked.values().any(|name| *name == column.name);
            may_be_ahead_of_log && excepted.contains(&column.name) && schema.position(&column.name).is_none()
        };
        let is_log_behind_file = catalog_columns.iter().any(is_not_yet_in_log)
            || self.extra_columns.iter().any(|extra| matches!(extra, ExtraColumn::NotYetInLog(_)));

        let mut outputs = Vec::new();
        for (index, column) in schema.columns.iter().enumerate() {
            let former_name = memory.masked.get(&column.id).filter(|name| items.contains_key(name));
            if let Some((&name, syntax)) = items.get_key_value(former_name.unwrap_or(&column.name)) {
                self.memory.masked.insert(column.id, name.clone());
                // An item that does not compile is reported in its own turn.
                if let Ok(expression) = self.scope.compile(syntax) {
                    outputs.push(OutputColumn {
                        name: name.clone(),
                        expression,
                        is_passed_on: syntax.as_column() == Some(name),
                    });
                }
                continue;
            }
            let mut names = memory.masked.get(&column.id).into_iter().chain([&column.name]);
            if let Some(name) = names.find(|name| excepted.contains(name)) {
                self.memory.masked.insert(column.id, name.clone());
                continue;
            }
            if column.is_untraced && has_masks {
                self.withheld.push(column.name.clone());
                continue;
            }
            // A column that the catalog no longer has may be one that the file masks by its new name.
            if is_log_behind_file && !catalog_columns.iter().any(|current| current.name == column.name) {
                continue;
            }
            problems.extend(self.check_letter_case(column, &items));
            outputs.push(OutputColumn {
                name: column.name.clone(),
                expression: self.scope.input(index),
                is_passed_on: true,
            });
        }
        outputs
    }

    /// Warns of an item that would replace this column, but for its letter case.
    fn check_letter_case(&self, column: &Column, items: &BTreeMap<&String, &Syntax>) -> Option<Problem> {
        let (name, syntax) = items.iter().find(|(name, _)| name.to_lowercase() == column.name.to_lowercase())?;
        let message = format!("`{name}` does not replace column `{}`, which passes on as it is", column.name);
        let fix = "write it in the column's letter case; or, to deliver both, acknowledge `unmasked-column`";
        let problem =
            Problem::warning(Warning::UnmaskedColumn, message).at(self.rule.block_place).about(*name).fix(fix);
        Some(Problem { must_be_acknowledged: syntax.as_column() != Some(&column.name), ..problem })
    }

    /// The filter reads projected names first. It runs before the projection, and so can keep a bad row from it.
    pub fn compile_filter(&self, sql: &Sql<Syntax>, problems: &mut Vec<Problem>) -> Option<Filter> {
        let mut scope = self.scope.clone();
        for (name, syntax) in self.rule.named() {
            // An item that does not compile has been reported, and any type will do for it here.
            let definition = if self.scope.compile(syntax).is_ok() { syntax.clone() } else { Syntax::null() };
            scope.define(name, &definition);
        }
        let compiled =
            scope.compile_condition(&sql.value).map_err(|error| explain_unlisted_metadata(&sql.value, &scope, error));
        Some(Filter { option: sql.key, condition: sql.report(compiled, problems)? })
    }
}

fn table_scope(input: &TransformInput) -> Scope {
    let mut scope = Scope::new(input.zone, &[]);
    for (index, column) in input.schema.columns.iter().enumerate() {
        let Some(QualifiedName { table, column: own_name }) = input.qualified_names.get(index) else {
            scope.add(None, column);
            continue;
        };
        scope.add(Some(table), &Column { name: own_name.clone(), ..column.clone() });
        if *own_name != column.name {
            scope.alias(&column.name, index);
        }
    }
    scope
}

/// Replaces the error of an expression that reads a metadata column which the source does not list.
fn explain_unlisted_metadata(syntax: &Syntax, scope: &Scope, error: SqlError) -> SqlError {
    let is_known = |name: &String| scope.inputs().iter().any(|column| column.name == *name);
    match syntax.names().into_iter().find(|name| metadata::LISTED.contains(&name.as_str()) && !is_known(name)) {
        Some(name) => {
            SqlError::new("unknown column", format!("add `metadata.list: {name}` to a database source")).about(name)
        }
        None => error,
    }
}
