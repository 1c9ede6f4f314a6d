//! Compiles a window for its input's columns as they are now.

use pipeline_api::{ChangeMode, Column, ColumnType, LogicalType, Problem, TableSchema};
use pipeline_expressions::{Compiled, Item, Scope, Sql, SqlError, Syntax, Zone};

use super::aggregate::{AggregateCall, Aggregates, Function, Panes, TypedFunction};
use super::grid::Grid;
use super::operator::WindowOperator;
use super::options::{WindowRule, WindowType};
use super::spec::{Emit, Layout, WindowSpec};
use crate::operator::{Argument, InputSpec, KeyPart, Payload};
use crate::rule::{CompiledRule, RuleContext};
use crate::runner::BoxedOperator;
use crate::time::TimeDomain;

/// `time` is the time that the window goes by, if it needs any.
pub fn compile(rule: &WindowRule, time: Option<TimeDomain>, context: &mut RuleContext) -> Option<CompiledRule> {
    let input = context.inputs.first()?;
    let has_updates = input.change_mode != ChangeMode::Appends;
    let retracts = has_updates && (rule.is_global() || time == Some(TimeDomain::Event));
    if has_updates && !retracts {
        let message = "in processing time a window counts each new row as it comes, and takes nothing out for an update or a delete";
        context.problems.push(Problem::note(message).at(context.place));
    }

    let time_type = input.time.filter(|_| time == Some(TimeDomain::Event)).unwrap_or(&ColumnType::TimestampTz);
    let mut compiler = ColumnCompiler {
        scope: Scope::new(context.zone, &input.schema.columns),
        has_ordered_rows: !retracts || time == Some(TimeDomain::Event),
        problems: context.problems,
        columns: Vec::new(),
        key: Vec::new(),
        functions: Vec::new(),
        arguments: Vec::new(),
        has_failed: false,
    };
    if !rule.is_global() {
        compiler.add_column("window_start", time_type.clone(), false, None);
        compiler.add_column("window_end", time_type.clone(), false, None);
    }
    if let Some(group_by) = &rule.group_by {
        compiler.add_groups(group_by);
    }
    let key_columns = (0..compiler.columns.len()).collect();
    compiler.add_aggregates(&rule.aggregates);

    let ColumnCompiler { scope, columns, key, functions, arguments, has_failed, .. } = compiler;
    if let Some(name) = repeated_name(&columns) {
        let problem = Problem::error(format!("{} has two columns named {name}", context.title));
        context.problems.push(problem.at(context.place).about(name).fix("give one another name with AS"));
        return None;
    }
    let layout = layout(rule, time_type, context.problems);
    if has_failed {
        return None;
    }

    let panes = match layout {
        Layout::Sessions { .. } => Panes::None,
        Layout::Grid(grid) if !grid.is_tumbling() => Panes::Several,
        Layout::Grid(_) | Layout::Global { .. } => Panes::One,
    };
    let aggregates = Aggregates::new(&functions, retracts, panes);
    let spec = WindowSpec { layout, aggregates, emit: rule.emit, lateness: rule.lateness };
    Some(CompiledRule {
        operator: BoxedOperator::new(WindowOperator::new(spec)),
        inputs: vec![InputSpec {
            retracts,
            time,
            clock: scope.clock.clone(),
            key,
            payload: Payload::Arguments(arguments),
        }],
        schema: TableSchema { id: context.name.clone(), columns, key: key_columns },
        change_mode: change_mode(rule),
        qualified_names: Vec::new(),
    })
}

/// Collects the columns of the raw results, and what the operator must read for them.
struct ColumnCompiler<'a> {
    scope: Scope,
    /// FIRST_VALUE and LAST_VALUE have an order to go by.
    has_ordered_rows: bool,
    problems: &'a mut Vec<Problem>,
    columns: Vec<Column>,
    key: Vec<KeyPart>,
    functions: Vec<Function>,
    arguments: Vec<Argument>,
    has_failed: bool,
}

impl ColumnCompiler<'_> {
    fn add_column(&mut self, name: &str, ty: ColumnType, nullable: bool, comparison: Option<&LogicalType>) {
        let id = Column::id_by_name(0, name, &self.columns);
        self.columns.push(Column::new(id, name, ty, nullable).with_comparison(comparison));
    }

    fn add_groups(&mut self, sql: &Sql<Vec<Item>>) {
        for item in &sql.value {
            let Item::Named(name, syntax) = item else { continue };
            let Some(expression) = sql.report(compile_for_equality(&self.scope, syntax), self.problems) else {
                self.has_failed = true;
                continue;
            };
            // The groups have had their warning about letter case, so only their padding is passed on.
            let padding = expression.comparison.as_ref().filter(|own| matches!(own, LogicalType::Padded(_)));
            self.add_column(name, expression.ty.clone(), expression.nullable, padding);
            self.key.push(KeyPart { name: name.clone(), expression });
        }
    }

    fn add_aggregates(&mut self, sql: &Sql<Vec<Item>>) {
        for item in &sql.value {
            let Item::Named(name, syntax) = item else { continue };
            if let Err(error) = self.add_aggregate(sql, name, syntax) {
                self.problems.push(sql.problem(&error.about(syntax)));
                self.has_failed = true;
            }
        }
    }

    fn add_aggregate(&mut self, sql: &Sql<Vec<Item>>, name: &str, syntax: &Syntax) -> Result<(), SqlError> {
        let call = AggregateCall::read(syntax)?;
        let argument = match &call.argument {
            Some(argument) if call.takes_doubles() && self.scope.compile(argument)?.ty.is_number() => {
                Some(self.scope.compile_key(argument, &ColumnType::Float64, false)?)
            }
            Some(argument) if call.is_distinct => Some(compile_for_equality(&self.scope, argument)?),
            Some(argument) => Some(self.scope.compile(argument)?),
            None => None,
        };
        let TypedFunction { function, result_type } = call.resolve(argument.as_ref().map(|argument| &argument.ty))?;
        if call.is_by_time() && !self.has_ordered_rows {
            let message = "rows that can be updated have no order without an event time:";
            return Err(SqlError::new(message, "give the table a `watermark`"));
        }

        let comparison = argument.as_ref().and_then(|argument| argument.comparison.as_ref());
        self.add_column(name, result_type, !function.is_count(), comparison);
        self.functions.push(function);
        // A compiled expression may carry warnings, which are reported here.
        if let Some(expression) = argument.and_then(|argument| sql.report(Ok(argument), self.problems)) {
            self.arguments.push(Argument { name: name.to_owned(), expression, usage: function.argument_use() });
        }
        Ok(())
    }
}

/// Compiles an expression that rows are told apart by. Values that are all padded to one length keep their padding.
fn compile_for_equality(scope: &Scope, syntax: &Syntax) -> Result<Compiled, SqlError> {
    let Compiled { ty, comparison, .. } = scope.compile(syntax)?;
    scope.compile_key(syntax, &ty, comparison == Some(LogicalType::Padded(None)))
}

fn repeated_name(columns: &[Column]) -> Option<&String> {
    let is_repeated = |index: &usize| columns[..*index].iter().any(|earlier| earlier.name == columns[*index].name);
    (0..columns.len()).find(is_repeated).map(|index| &columns[index].name)
}

/// This also adds a note if the `time-zone` does not do what it seems to.
fn layout(rule: &WindowRule, time_type: &ColumnType, problems: &mut Vec<Problem>) -> Layout {
    let calendar = rule.zone.filter(|calendar| calendar.zone != Zone::UTC);
    let layout = match rule.window_type {
        WindowType::Grid(shape) => Layout::Grid(Grid::new(shape, calendar.map(|calendar| calendar.zone))),
        WindowType::Session { gap } => Layout::Sessions { gap },
        WindowType::Global { ttl } => Layout::Global { ttl },
    };

    let Some(calendar) = calendar else { return layout };
    if !matches!(layout, Layout::Grid(grid) if grid.has_calendar()) {
        let note = "`time-zone` has no effect here: only windows of whole days follow a calendar";
        problems.push(Problem::note(note).at(calendar.place));
    } else if *time_type != ColumnType::TimestampTz {
        let note = "the event time is a TIMESTAMP with no zone, and is taken to be in UTC";
        problems.push(Problem::note(note).at(calendar.place));
    }
    layout
}

fn change_mode(rule: &WindowRule) -> ChangeMode {
    match rule.window_type {
        // A group that has expired or closed can start again, and its result then comes as a second insert.
        WindowType::Global { ttl } if ttl.is_some() || rule.emit == Emit::OnClose => ChangeMode::Upserts,
        _ if rule.revises() => ChangeMode::Changes,
        _ => ChangeMode::Appends,
    }
}
