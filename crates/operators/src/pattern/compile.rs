//! Compiles a pattern for its input's columns as they are now.

use pipeline_api::{ChangeMode, Column, Problem};
use pipeline_expressions::{AGGREGATES, Compiled, Item, RowChoice, RowReference, Scope, Sql, SqlError, Syntax, Zone};

use super::operator::{Condition, Pattern};
use super::references::{Reading, Reference, References};
use super::rule::PatternRule;
use crate::operator::{Argument, ArgumentUse, Formulas, InputSpec, Payload};
use crate::rule::{CompiledRule, RuleContext};
use crate::runner::BoxedOperator;
use crate::time::TimeDomain;
use crate::window::aggregate::{AggregateCall, Aggregates, Panes, TypedFunction};

pub fn compile(rule: &PatternRule, context: &mut RuleContext) -> Option<CompiledRule> {
    let input = context.event_input()?;
    let scope = Scope::new(context.zone, &input.schema.columns);
    let key = rule.groups.compile(&scope, context.problems)?;
    let variables = Vec::from_iter(rule.elements.iter().map(|element| element.name.as_str()));
    let mut compiler = Compiler {
        scope: &scope,
        zone: context.zone,
        variables: &variables,
        arguments: Vec::new(),
        problems: context.problems,
    };

    let mut conditions = Vec::new();
    for (index, sql) in rule.conditions.iter().enumerate() {
        conditions.push(sql.as_ref().map_or(Some(Condition::Always), |sql| compiler.condition(index, sql))?);
    }
    let named = |item: &'_ Item| {
        if let Item::Named(name, syntax) = item { Some((name.clone(), (**syntax).clone())) } else { None }
    };
    let (names, syntaxes): (Vec<String>, Vec<Syntax>) = rule.measures.value.iter().filter_map(named).unzip();
    let measures = compiler.references(&rule.measures, &syntaxes, Scope::compile)?;
    let arguments = compiler.arguments;
    let reads_zone =
        |condition: &Condition| matches!(condition, Condition::OfMatch(read) if read.formulas.may_read_zone());
    context.formulas_read_zone = measures.formulas.may_read_zone() || conditions.iter().any(reads_zone);

    let mut columns = Vec::new();
    key.iter().for_each(|part| columns.push(part.to_column(0, &columns)));
    for (name, Compiled { ty, comparison, .. }) in names.iter().zip(&measures.formulas.expressions) {
        let id = Column::id_by_name(0, name, &columns);
        columns.push(Column::new(id, name, ty.clone(), true).with_comparison(comparison.as_ref()));
    }
    let time = Some(if input.time.is_some() { TimeDomain::Event } else { TimeDomain::Processing });
    Some(CompiledRule {
        operator: BoxedOperator::new(Pattern::new(rule, conditions, measures, names)),
        inputs: vec![InputSpec {
            retracts: false,
            time,
            clock: scope.clock.clone(),
            key,
            payload: Payload::Arguments(arguments),
        }],
        schema: context.result_schema(columns, Vec::new())?,
        change_mode: ChangeMode::Appends,
        qualified_names: Vec::new(),
        time_marks: Vec::new(),
    })
}

/// Collects what the operator must read of each row.
struct Compiler<'a> {
    /// That of one row.
    scope: &'a Scope,
    zone: Zone,
    variables: &'a [&'a str],
    arguments: Vec<Argument>,
    problems: &'a mut Vec<Problem>,
}

impl Compiler<'_> {
    /// A condition that reads only its own row is evaluated for whole batches, before the operator gets them.
    fn condition(&mut self, variable: usize, sql: &Sql<Syntax>) -> Option<Condition> {
        let (_, references) = self.report(sql, sql.value.split_references(self.variables, &AGGREGATES))?;
        let is_own_row = |reference: &RowReference| {
            reference.choice == RowChoice::Last(0) && reference.variable.is_none_or(|other| other == variable)
        };
        let mut plain = sql.value.clone();
        plain.remove_variables(self.variables);
        // LAST(x) reads only its own row too, but is no function of one row.
        if references.iter().all(is_own_row)
            && let Ok(compiled) = self.scope.compile_condition(&plain)
        {
            let expression = sql.report(Ok(compiled), self.problems)?;
            return Some(Condition::OfRow(self.add_argument(self.variables[variable], expression, ArgumentUse::Value)));
        }
        self.references(sql, std::slice::from_ref(&sql.value), Scope::compile_condition).map(Condition::OfMatch)
    }

    fn references<T>(
        &mut self,
        sql: &Sql<T>,
        syntaxes: &[Syntax],
        compile: impl Fn(&Scope, &Syntax) -> Result<Compiled, SqlError>,
    ) -> Option<References> {
        let mut scope = Scope::new(self.zone, &[]);
        let mut references = Vec::new();
        let mut expressions = Vec::new();
        for syntax in syntaxes {
            let (outer, parts) = self.report(sql, syntax.split_references(self.variables, &AGGREGATES))?;
            for part in parts {
                if scope.inputs().iter().all(|known| known.name != part.name) {
                    let (reference, column) = self.reference(sql, &part)?;
                    scope.add(None, &column);
                    references.push(reference);
                }
            }
            expressions.push(outer);
        }
        let expressions = expressions.iter().map(|outer| sql.report(compile(&scope, outer), self.problems));
        Some(References { references, formulas: Formulas::new(&scope, expressions.collect::<Option<_>>()?) })
    }

    /// Returns the column that stands for the reference too.
    fn reference<T>(&mut self, sql: &Sql<T>, written: &RowReference) -> Option<(Reference, Column)> {
        let RowReference { name, variable, choice, value } = written;
        let (reading, column) = if *choice == RowChoice::All {
            let typed = AggregateCall::read(value).and_then(|call| call.compile(self.scope));
            let TypedFunction { function, result_type, argument } =
                self.report(sql, typed.map_err(|error| error.about(name)))?;
            let argument = argument.map(|expression| self.add_argument(name, expression, function.argument_use()));
            let aggregates = Aggregates::new(&[function], false, Panes::One);
            (Reading::All { aggregates, argument }, Column::new(0, name, result_type, true))
        } else {
            let expression = sql.report(self.scope.compile(value), self.problems)?;
            let column =
                Column::new(0, name, expression.ty.clone(), true).with_comparison(expression.comparison.as_ref());
            (
                Reading::One { choice: *choice, argument: self.add_argument(name, expression, ArgumentUse::Value) },
                column,
            )
        };
        Some((Reference { variable: *variable, reading }, column))
    }

    /// Returns the argument's index.
    fn add_argument(&mut self, name: &str, expression: Compiled, usage: ArgumentUse) -> usize {
        self.arguments.push(Argument { name: name.to_owned(), expression, usage });
        self.arguments.len() - 1
    }

    fn report<T, U>(&mut self, sql: &Sql<T>, outcome: Result<U, SqlError>) -> Option<U> {
        outcome.map_err(|error| self.problems.push(sql.problem(&error))).ok()
    }
}
