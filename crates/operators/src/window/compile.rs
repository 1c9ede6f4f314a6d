//! Compiles a window for its input's columns as they are now.

use pipeline_api::{ChangeMode, Column, ColumnType, Problem};
use pipeline_expressions::{Item, Scope, Sql, SqlError, Syntax, Zone};

use super::aggregate::{AggregateCall, Aggregates, Function, Panes, TypedFunction};
use super::grid::Grid;
use super::operator::WindowOperator;
use super::options::{WindowRule, WindowType};
use super::spec::{Emit, Layout, WindowSpec};
use super::trailing::{Frame, Trailing};
use crate::operator::{Argument, ArgumentUse, InputSpec, Payload, RowLayout, TablePayload};
use crate::rule::{CompiledRule, RuleContext};
use crate::runner::BoxedOperator;
use crate::time::{TimeDomain, TimeMark};

/// `time` is the time that the window goes by, if it needs any.
pub fn compile(rule: &WindowRule, time: Option<TimeDomain>, context: &mut RuleContext) -> Option<CompiledRule> {
    if let WindowType::Trailing(frame) = rule.window_type {
        return compile_trailing(rule, frame, time, context);
    }
    let input = context.inputs.first()?;
    let has_updates = input.change_mode != ChangeMode::Appends;
    let retracts = has_updates && (rule.is_global() || time == Some(TimeDomain::Event));
    if has_updates && !retracts {
        let message = "in processing time a window counts each new row as it comes, and takes nothing out for an update or a delete";
        context.problems.push(Problem::note(message).at(context.place));
    }

    let time_type = input.time.filter(|_| time == Some(TimeDomain::Event)).unwrap_or(&ColumnType::TimestampTz);
    let scope = Scope::new(context.zone, &input.schema.columns);
    let key = rule.group_by.compile(&scope, context.problems);
    let mut columns = Vec::new();
    for name in ["window_start", "window_end"].into_iter().filter(|_| !rule.is_global()) {
        columns.push(Column::new(Column::id_by_name(0, name, &columns), name, time_type.clone(), false));
    }
    key.iter().flatten().for_each(|part| columns.push(part.to_column(0, &columns)));
    let key_columns = (0..columns.len()).collect();

    let has_ordered_rows = !retracts || time == Some(TimeDomain::Event);
    let compiler = AggregateCompiler::new(&scope, columns, 0, has_ordered_rows);
    let AggregateCompiler { columns, functions, arguments, .. } =
        compiler.add_all(rule.aggregates.as_ref(), context.problems)?;
    let schema = context.result_schema(columns, key_columns)?;
    let layout = layout(rule, time_type, context.problems)?;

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
            key: key?,
            payload: Payload::Arguments(arguments),
        }],
        schema,
        change_mode: change_mode(rule),
        qualified_names: Vec::new(),
        time_marks: time_marks(layout),
    })
}

fn compile_trailing(
    rule: &WindowRule,
    frame: Frame,
    time: Option<TimeDomain>,
    context: &mut RuleContext,
) -> Option<CompiledRule> {
    let input = context.event_input()?;
    let scope = Scope::new(context.zone, &input.schema.columns);
    let key = rule.group_by.compile(&scope, context.problems)?;
    let layout = RowLayout::new(input.schema, &key);
    let compiler = AggregateCompiler::new(&scope, layout.columns.clone(), Column::FIRST_DERIVED_ID, true);
    let AggregateCompiler { columns, functions, mut arguments, .. } =
        compiler.add_all(rule.aggregates.as_ref(), context.problems)?;

    // Rows leave the frame, so the value of an extreme becomes part of a key.
    let with_argument = functions.iter().filter(|function| **function != Function::CountRows);
    for (argument, _) in
        arguments.iter_mut().zip(with_argument).filter(|(_, function)| matches!(function, Function::Extreme(_)))
    {
        argument.usage = ArgumentUse::Rank;
    }
    let mut aggregates = Aggregates::new(&functions, true, Panes::One);
    aggregates.widen_sums();
    let payload = Payload::Table(TablePayload { arguments, ..TablePayload::default() });
    Some(CompiledRule {
        operator: BoxedOperator::new(Trailing::new(frame, layout, aggregates, rule.emit == Emit::FirstMatch)),
        inputs: vec![InputSpec { retracts: false, time, clock: scope.clock.clone(), key, payload }],
        schema: context.result_schema(columns, Vec::new())?,
        change_mode: ChangeMode::Appends,
        qualified_names: Vec::new(),
        time_marks: input.time_marks.to_vec(),
    })
}

/// The type of a call such as `SUM(amount)`.
pub fn aggregate_type(call: &Syntax, scope: &Scope) -> Result<ColumnType, SqlError> {
    Ok(AggregateCall::read(call)?.compile(scope)?.result_type)
}

/// The raw results start with the bounds of their window. A start tells the end only if no other window has it.
fn time_marks(layout: Layout) -> Vec<TimeMark> {
    let end = TimeMark { column: 1, lead: Some(0) };
    match layout {
        Layout::Grid(grid) if !grid.cumulates() => vec![TimeMark { column: 0, lead: grid.fixed_size() }, end],
        Layout::Grid(_) | Layout::Sessions { .. } => vec![end],
        Layout::Global { .. } => Vec::new(),
    }
}

/// Adds a column of the raw results for each aggregate, and collects what the operator must read for them.
struct AggregateCompiler<'a> {
    scope: &'a Scope,
    /// The new columns have ids from this one on.
    first_id: u32,
    /// FIRST_VALUE and LAST_VALUE have an order to go by.
    has_ordered_rows: bool,
    columns: Vec<Column>,
    functions: Vec<Function>,
    arguments: Vec<Argument>,
}

impl<'a> AggregateCompiler<'a> {
    fn new(scope: &'a Scope, columns: Vec<Column>, first_id: u32, has_ordered_rows: bool) -> Self {
        Self { scope, first_id, has_ordered_rows, columns, functions: Vec::new(), arguments: Vec::new() }
    }

    /// Returns `None` after an error.
    fn add_all(mut self, sql: Option<&Sql<Vec<Item>>>, problems: &mut Vec<Problem>) -> Option<Self> {
        let Some(sql) = sql else { return Some(self) };
        let mut has_failed = false;
        for item in &sql.value {
            let Item::Named(name, syntax) = item else { continue };
            if let Err(error) = self.add(sql, name, syntax, problems) {
                problems.push(sql.problem(&error.about(syntax)));
                has_failed = true;
            }
        }
        (!has_failed).then_some(self)
    }

    fn add(
        &mut self,
        sql: &Sql<Vec<Item>>,
        name: &str,
        syntax: &Syntax,
        problems: &mut Vec<Problem>,
    ) -> Result<(), SqlError> {
        let call = AggregateCall::read(syntax)?;
        let TypedFunction { function, result_type, argument } = call.compile(self.scope)?;
        if call.is_by_time() && !self.has_ordered_rows {
            let message = "rows that can be updated have no order without an event time:";
            return Err(SqlError::new(message, "give the table a `watermark`"));
        }

        let comparison = argument.as_ref().and_then(|argument| argument.comparison.as_ref());
        let id = Column::id_by_name(self.first_id, name, &self.columns);
        self.columns.push(Column::new(id, name, result_type, !function.is_count()).with_comparison(comparison));
        self.functions.push(function);
        // A compiled expression may carry warnings, which are reported here.
        if let Some(expression) = argument.and_then(|argument| sql.report(Ok(argument), problems)) {
            self.arguments.push(Argument { name: name.to_owned(), expression, usage: function.argument_use() });
        }
        Ok(())
    }
}

/// This also adds a note if the `time-zone` does not do what it seems to.
fn layout(rule: &WindowRule, time_type: &ColumnType, problems: &mut Vec<Problem>) -> Option<Layout> {
    let calendar = rule.zone.filter(|calendar| calendar.zone != Zone::UTC);
    let layout = match rule.window_type {
        WindowType::Grid(shape) => Layout::Grid(Grid::new(shape, calendar.map(|calendar| calendar.zone))),
        WindowType::Session { gap } => Layout::Sessions { gap },
        WindowType::Global { ttl } => Layout::Global { ttl },
        WindowType::Trailing(_) => return None,
    };

    let Some(calendar) = calendar else { return Some(layout) };
    if !matches!(layout, Layout::Grid(grid) if grid.has_calendar()) {
        let note = "`time-zone` has no effect here: only windows of whole days follow a calendar";
        problems.push(Problem::note(note).at(calendar.place));
    } else if *time_type != ColumnType::TimestampTz {
        let note = "the event time is a TIMESTAMP with no zone, and is taken to be in UTC";
        problems.push(Problem::note(note).at(calendar.place));
    }
    Some(layout)
}

fn change_mode(rule: &WindowRule) -> ChangeMode {
    match rule.window_type {
        // A group that has expired or closed can start again, and its result then comes as a second insert.
        WindowType::Global { ttl } if ttl.is_some() || rule.emit == Emit::OnClose => ChangeMode::Upserts,
        _ if rule.revises() => ChangeMode::Changes,
        _ => ChangeMode::Appends,
    }
}
