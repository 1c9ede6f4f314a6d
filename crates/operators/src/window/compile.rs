//! Compiles a window or a join for its inputs' columns as they are now.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{ChangeMode, Column, ColumnType, LogicalType, Problem, TableId, TableSchema, Warning, did_you_mean};
use pipeline_expressions::{Compiled, Item, SqlError, Scope, Sql, Syntax, Zone};

use super::aggregate::{Aggregates, Function, Panes};
use super::cell;
use super::grid::Grid;
use super::intake::{Argument, Intake};
use super::join::Join;
use super::rule::{Emit, Form, JoinRule, Kind, OperatorRule, Time, WindowRule};
use super::windows::{Topology, Windows};
use crate::transform::{Input, Memory, Transform};

const FUNCTIONS: [&str; 7] = ["COUNT", "SUM", "AVG", "MIN", "MAX", "FIRST_VALUE", "LAST_VALUE"];
const MEAN_SCALE: u8 = 6;

/// A table that an operator reads.
pub struct Feed<'a> {
    pub schema: &'a Arc<TableSchema>,
    pub change_mode: ChangeMode,
    /// The type of its event time, if it has one.
    pub time: Option<&'a ColumnType>,
    /// The source's columns that its time and its computed columns come from.
    pub sources: Vec<&'a Column>,
    /// See [`Transform::unstable`].
    pub unstable: &'a [usize],
}

#[derive(Debug, Clone)]
pub(super) enum Logic {
    Windows(Box<Windows>),
    Join(Join),
}

#[derive(Debug)]
pub struct Program {
    pub title: String,
    pub inputs: Vec<Intake>,
    pub(super) logic: Logic,
    /// Turns its raw results into its table.
    pub transform: Transform,
    /// The type of its results' event time, if they have one.
    pub time: Option<ColumnType>,
    /// What each part of its state is stored as. State whose parts were stored as something else cannot be used.
    pub(super) parts: BTreeMap<String, String>,
}

struct Compiler<'a> {
    rule: &'a OperatorRule,
    zone: Zone,
    problems: &'a mut Vec<Problem>,
    parts: BTreeMap<String, String>,
}

/// An operator before its projection and filter.
struct Raw {
    logic: Logic,
    inputs: Vec<Intake>,
    schema: TableSchema,
    change_mode: ChangeMode,
    qualified: Vec<(String, String)>,
}

/// The function's name, and its argument with its FILTER.
pub(super) fn read_aggregate(syntax: &Syntax) -> Result<(String, Option<Syntax>), SqlError> {
    let fix = "write one call for each item, such as SUM(amount) AS total; `projection` can compute with the results";
    let call = syntax.as_aggregate().ok_or_else(|| SqlError::new("there is no aggregate call in", fix).about(syntax))?;
    if !FUNCTIONS.contains(&call.function.as_str()) {
        return Err(SqlError::new("unknown aggregate", did_you_mean(&call.function, FUNCTIONS)).about(&call.function));
    }
    if (call.function != "COUNT" && (call.is_distinct || call.argument.is_none()))
        || (call.is_distinct && call.argument.is_none())
    {
        return Err(
            SqlError::new("only COUNT takes `*` or DISTINCT, and not both:", "give it a plain argument").about(syntax)
        );
    }
    let argument = match call.filter {
        Some(filter) => Some(call.argument.unwrap_or_else(Syntax::truth).only_if(filter)),
        None => call.argument,
    };
    Ok((if call.is_distinct { "DISTINCT".to_owned() } else { call.function }, argument))
}

/// With the type of its result.
fn function(name: &str, argument: Option<&ColumnType>) -> Result<(Function, ColumnType), SqlError> {
    let Some(ty) = argument else { return Ok((Function::Rows, ColumnType::Int64)) };
    let decimal = |scale| ColumnType::Decimal { precision: 38, scale };
    Ok(match (name, ty.digits()) {
        ("COUNT", _) => (Function::Count, ColumnType::Int64),
        ("DISTINCT", _) => (Function::CountDistinct, ColumnType::Int64),
        ("SUM", _) if ty.is_integer() => (Function::Sum { is_integer: true }, ColumnType::Int64),
        ("SUM", Some((_, scale))) => (Function::Sum { is_integer: false }, decimal(scale)),
        ("AVG", Some((_, scale))) => {
            (Function::Mean { more_digits: MEAN_SCALE.saturating_sub(scale) }, decimal(scale.max(MEAN_SCALE)))
        }
        ("SUM" | "AVG", _) if ty.is_float() => (Function::FloatSum { is_mean: name == "AVG" }, ColumnType::Float64),
        ("SUM" | "AVG", _) => {
            return Err(SqlError::new(format!("{name} needs a number, and is given {ty} by"), "CAST its argument"));
        }
        _ => (
            Function::Extreme {
                is_by_time: name.ends_with("_VALUE"),
                is_greatest: matches!(name, "MAX" | "LAST_VALUE"),
            },
            ty.clone(),
        ),
    })
}

fn named(sql: Option<&Sql<Vec<Item>>>) -> impl Iterator<Item = (&Sql<Vec<Item>>, &String, &Syntax)> {
    let items = sql.into_iter().flat_map(|sql| sql.value.iter().map(move |item| (sql, item)));
    items.filter_map(
        |(sql, item)| if let Item::Named(name, syntax) = item { Some((sql, name, &**syntax)) } else { None },
    )
}

fn next_column(columns: &[Column], name: &str, ty: ColumnType, nullable: bool) -> Column {
    Column::new(Column::id_by_name(0, name, columns), name, ty, nullable)
}

/// An expression that rows are told apart by. Values that are all padded to one length need not lose their padding.
fn compile_group(scope: &Scope, syntax: &Syntax) -> Result<Compiled, SqlError> {
    let Compiled { ty, comparison, .. } = scope.compile(syntax)?;
    scope.compile_key(syntax, &ty, comparison == Some(LogicalType::Padded(None)))
}

/// See [`Program::parts`].
fn stored_as(compiled: &Compiled) -> String {
    cell::class(&compiled.ty) + if compiled.drops_padding { " without padding" } else { "" }
}

fn reads_unstable_value(intake: &Intake, feed: &Feed) -> bool {
    let identifying = intake.held.iter().flatten().filter(|_| !intake.has_unique_key);
    let mut read = intake.expressions().flat_map(|compiled| &compiled.inputs).chain(identifying);
    intake.expressions().any(|compiled| compiled.is_volatile) || read.any(|index| feed.unstable.contains(index))
}

/// Whether two sides of a join's key can differ in their padding alone.
fn differ_in_padding(left: &Compiled, right: &Compiled) -> bool {
    match (&left.comparison, &right.comparison) {
        (Some(LogicalType::Padded(Some(left))), Some(LogicalType::Padded(Some(right)))) => left != right,
        (Some(LogicalType::Padded(_)), _) | (_, Some(LogicalType::Padded(_))) => true,
        _ => false,
    }
}

impl Program {
    /// `None` if one of the problems that it adds is an error.
    pub fn compile(
        rule: &OperatorRule,
        feeds: &[Feed],
        zone: Zone,
        (memory, is_read): (Memory, bool),
        problems: &mut Vec<Problem>,
    ) -> Option<Self> {
        let known = problems.len();
        let mut compiler = Compiler { rule, zone, problems, parts: BTreeMap::new() };
        let Raw { logic, mut inputs, schema, change_mode, qualified } = match (rule.kind.as_ref()?, feeds) {
            (Kind::Window(window), [feed]) => compiler.window(window, feed),
            (Kind::Join(join), [left, right]) => compiler.join(join, [left, right]),
            _ => None,
        }?;
        let schema = &Arc::new(schema);
        let input = Input {
            schema,
            change_mode,
            zone,
            qualified: &qualified,
            listed_metadata: &[],
            database: None,
            memory,
            spare: &[],
            is_spare_current: false,
            feeds_operator: is_read,
        };
        let transform = Transform::compile(&rule.rule, &input, compiler.problems)?;
        let mut first = 0;
        for ((intake, feed), side) in inputs.iter_mut().zip(feeds).zip(0..) {
            if let Some(held) = &mut intake.held {
                held.extend((0..feed.schema.columns.len()).filter(|index| transform.reads(first + index)));
                first += feed.schema.columns.len();
            }
            intake.is_unstable = intake.retracts && reads_unstable_value(intake, feed);
            compiler.check(intake, feed, side);
        }
        let time = feeds[0].time.filter(|_| rule.gives_event_time()).cloned();
        let program = Self { title: rule.title(), inputs, logic, transform, time, parts: compiler.parts };
        Some(program).filter(|_| !problems[known..].iter().any(Problem::is_error))
    }
}

impl Compiler<'_> {
    fn intake(&self, side: usize, feed: &Feed, scope: &Scope, time: Option<Time>, retracts: bool) -> Intake {
        let late = |id: &TableId| {
            let mut columns: Vec<Column> =
                feed.schema.columns.iter().map(|column| Column { nullable: true, ..column.clone() }).collect();
            if retracts {
                let name = std::iter::successors(Some("row_kind".to_owned()), |name| Some(format!("_{name}")))
                    .find(|name| feed.schema.position(name).is_none());
                let name = name.unwrap_or_default();
                columns.push(Column::new(
                    Column::id_by_name(Column::FIRST_DERIVED_ID, &name, &columns),
                    &name,
                    ColumnType::Text,
                    false,
                ));
            }
            Arc::new(TableSchema { id: id.clone(), columns, key: Vec::new() })
        };
        Intake {
            schema: feed.schema.clone(),
            late: self.rule.inputs[side].late_table.as_ref().map(late),
            retracts,
            time,
            clock: scope.clock.clone(),
            keys: Vec::new(),
            arguments: Vec::new(),
            held: None,
            has_unique_key: feed.change_mode == ChangeMode::Changes && !feed.schema.key.is_empty(),
            is_unstable: false,
        }
    }

    fn window(&mut self, window: &WindowRule, feed: &Feed) -> Option<Raw> {
        let is_global = matches!(window.form, Form::Global { .. });
        let time = match feed.time {
            Some(_) if self.rule.takes_event_time() => Some(Time::Event),
            _ if self.rule.needs_event_time() => return None,
            _ => (self.rule.takes_event_time() || window.time.is_some()).then_some(Time::Processing),
        };
        let retracts = feed.change_mode != ChangeMode::Appends && (is_global || time == Some(Time::Event));
        if feed.change_mode != ChangeMode::Appends && !retracts {
            let message = "in processing time a window counts each new row as it comes, and takes nothing out for an update or a delete";
            self.problems.push(Problem::note(message).at(self.rule.place));
        }
        let scope = Scope::new(self.zone, &feed.schema.columns);
        let mut intake = self.intake(0, feed, &scope, time, retracts);
        let mut columns = Vec::new();
        let mut functions = Vec::new();
        let time_type = feed.time.filter(|_| time == Some(Time::Event)).unwrap_or(&ColumnType::TimestampTz);
        for name in ["window_start", "window_end"].into_iter().filter(|_| !is_global) {
            columns.push(next_column(&columns, name, time_type.clone(), false));
        }
        let mut is_whole = true;
        for (sql, name, syntax) in named(window.group_by.as_ref()) {
            let Some(compiled) = sql.report(compile_group(&scope, syntax), self.problems) else {
                is_whole = false;
                continue;
            };
            let column = next_column(&columns, name, compiled.ty.clone(), compiled.nullable);
            // The groups have had their warning about letter case.
            columns.push(
                column
                    .with_comparison(compiled.comparison.as_ref().filter(|own| matches!(own, LogicalType::Padded(_)))),
            );
            intake.keys.push((name.clone(), compiled));
        }
        let key = (0..columns.len()).collect();
        for (sql, name, syntax) in named(window.aggregates.as_ref()) {
            match self.aggregate(&scope, syntax, &intake) {
                Ok((function, ty, argument)) => {
                    let is_count = matches!(function, Function::Rows | Function::Count | Function::CountDistinct);
                    let comparison = argument.as_ref().and_then(|compiled| compiled.comparison.as_ref());
                    columns.push(next_column(&columns, name, ty, !is_count).with_comparison(comparison));
                    functions.push(function);
                    let argument = argument.and_then(|compiled| sql.report(Ok(compiled), self.problems));
                    intake.arguments.extend(argument.map(|compiled| Argument {
                        name: name.clone(),
                        compiled,
                        function,
                    }));
                }
                Err(mistake) => {
                    self.problems.push(sql.problem(&mistake.about(syntax)));
                    is_whole = false;
                }
            }
        }
        if let Some((_, twin)) = columns
            .iter()
            .enumerate()
            .find(|(index, column)| columns[..*index].iter().any(|other| other.name == column.name))
        {
            let problem = Problem::error(format!("{} has two columns named {}", self.rule.title(), twin.name));
            self.problems.push(problem.at(self.rule.place).about(&twin.name).fix("give one another name with AS"));
            return None;
        }
        let layout = self.layout(window, time_type);
        let panes = match layout {
            Topology::Sessions { .. } => Panes::Rows,
            Topology::Grid(grid) if !grid.is_tumbling() => Panes::Several,
            _ => Panes::One,
        };
        let change_mode = match window.form {
            Form::Global { ttl } if ttl.is_some() || window.emit == Emit::OnClose => ChangeMode::Upserts,
            _ if window.revises() => ChangeMode::Changes,
            _ => ChangeMode::Appends,
        };
        let windows =
            Windows::new(layout, Aggregates::new(&functions, retracts, panes), window.emit, window.lateness, retracts);
        let schema = TableSchema { id: self.rule.name.clone(), columns, key };
        is_whole.then(|| Raw {
            logic: Logic::Windows(windows.into()),
            inputs: vec![intake],
            schema,
            change_mode,
            qualified: Vec::new(),
        })
    }

    fn aggregate(
        &self,
        scope: &Scope,
        syntax: &Syntax,
        intake: &Intake,
    ) -> Result<(Function, ColumnType, Option<Compiled>), SqlError> {
        let (name, argument) = read_aggregate(syntax)?;
        let compile = if name == "DISTINCT" { compile_group } else { Scope::compile };
        let argument = argument.map(|argument| compile(scope, &argument)).transpose()?;
        let (function, ty) = function(&name, argument.as_ref().map(|compiled| &compiled.ty))?;
        if matches!(function, Function::Extreme { is_by_time: true, .. })
            && intake.retracts
            && intake.time != Some(Time::Event)
        {
            return Err(SqlError::new(
                "rows that can be updated have no order without an event time:",
                "give the table a `watermark`",
            ));
        }
        Ok((function, ty, argument))
    }

    fn layout(&mut self, window: &WindowRule, time_type: &ColumnType) -> Topology {
        let zone = window.zone.map(|(zone, _)| zone).filter(|zone| *zone != Zone::UTC);
        let layout = match window.form {
            Form::Grid { size, step, cumulates } => Topology::Grid(Grid::new(size, step, cumulates, zone)),
            Form::Session { gap } => Topology::Sessions { gap },
            Form::Global { ttl } => Topology::Global { ttl },
        };
        let note = match layout {
            Topology::Grid(grid) if grid.has_calendar() && *time_type == ColumnType::TimestampTz => return layout,
            Topology::Grid(grid) if grid.has_calendar() => {
                "the event time is a TIMESTAMP with no zone, and is taken to be in UTC"
            }
            _ => "`time-zone` has no effect here: only windows of whole days follow a calendar",
        };
        self.problems.extend(window.zone.filter(|_| zone.is_some()).map(|(_, place)| Problem::note(note).at(place)));
        layout
    }

    fn join(&mut self, join: &JoinRule, feeds: [&Feed; 2]) -> Option<Raw> {
        feeds.iter().try_for_each(|feed| feed.time.map(drop))?;
        let names = feeds.map(|feed| feed.schema.id.name());
        let tables = feeds.map(|feed| &**feed.schema);
        let scopes = JoinRule::scopes(self.zone, tables);
        let mut inputs = [0, 1].map(|side| {
            let intake = self.intake(
                side,
                feeds[side],
                &scopes[side],
                Some(Time::Event),
                feeds[side].change_mode != ChangeMode::Appends,
            );
            Intake { held: Some(Vec::new()), ..intake }
        });
        for sides in join.key_sides(tables) {
            let [left, right] = [0, 1].map(|side| join.key.report(scopes[side].compile(&sides[side]), self.problems));
            let (left, right) = left.zip(right)?;
            let differ = || {
                SqlError::new(format!("{} cannot be compared with {} at", left.ty, right.ty), "CAST one side")
                    .about(&sides[1])
            };
            for side in [0, 1] {
                let compiled = left
                    .ty
                    .widened(&right.ty)
                    .ok_or_else(differ)
                    .and_then(|ty| scopes[side].compile_key(&sides[side], &ty, differ_in_padding(&left, &right)));
                let name = sides[side].as_column().unwrap_or("key").to_owned();
                inputs[side].keys.push((name, join.key.report(compiled, self.problems)?));
            }
        }
        let mut columns = Vec::<Column>::new();
        let mut qualified = Vec::new();
        for (side, column) in
            [0, 1].into_iter().flat_map(|side| feeds[side].schema.columns.iter().map(move |column| (side, column)))
        {
            let table = if names[0] == names[1] { ["left", "right"][side] } else { names[side] };
            let name = if feeds[1 - side].schema.position(&column.name).is_some() {
                format!("{table}_{}", column.name)
            } else {
                column.name.clone()
            };
            let id = Column::id_by_name(0, &format!("{side} {}", column.id), &columns);
            let nullable = column.nullable || (side == 1 && join.is_left);
            columns.push(Column::new(id, &name, column.ty.clone(), nullable).with_comparison(column.comparison()));
            qualified.push((table.to_owned(), column.name.clone()));
        }
        let change_mode =
            if inputs.iter().any(|intake| intake.retracts) { ChangeMode::Changes } else { ChangeMode::Appends };
        let logic = Join::new(join.is_left, join.before, join.after, feeds.map(|feed| feed.schema.clone()));
        let schema = TableSchema { id: self.rule.name.clone(), columns, key: Vec::new() };
        Some(Raw { logic: Logic::Join(logic), inputs: inputs.into(), schema, change_mode, qualified })
    }

    /// Records how an input is stored, and warns where its old rows will not match.
    fn check(&mut self, intake: &Intake, feed: &Feed, side: usize) {
        let id = &feed.schema.id;
        let keys =
            intake.keys.iter().zip(1..).map(|((_, compiled), number)| (format!("key {number}"), stored_as(compiled)));
        let stored = intake.arguments.iter().zip(1..).filter(|(argument, _)| argument.function != Function::Count);
        let arguments = stored.map(|(argument, number)| (format!("argument {number}"), stored_as(&argument.compiled)));
        let held = intake.held.iter().flatten().map(|&index| &feed.schema.columns[index]);
        let held = held.map(|column| (format!("column {}", column.id), cell::class(&column.ty)));
        let kind = if intake.retracts { "a table with updates" } else { "a table of inserts" };
        // A column that is dropped and added again has lost its values, with no change in the log.
        let read = intake.expressions().flat_map(|compiled| &compiled.inputs).map(|&index| &feed.schema.columns[index]);
        let read = feed
            .sources
            .iter()
            .copied()
            .chain(read.filter(|column| column.id < Column::FIRST_DERIVED_ID))
            .filter(|_| intake.retracts);
        let read = read.map(|column| (format!("`{}`", column.name), format!("column number {}", column.id)));
        let parts = keys.chain(arguments).chain(held).chain(read).chain([("rows".to_owned(), kind.to_owned())]);
        self.parts.extend(parts.map(|(part, class)| (format!("{part} of input {}", side + 1), class)));

        let place = self.rule.inputs[side].place;
        if feed.change_mode == ChangeMode::Upserts && intake.retracts {
            self.problems.push(
                Problem::note(format!(
                    "an insert into {id} counts as a further row here, even if its key has come before"
                ))
                .at(place),
            );
        }
        if intake.is_unstable {
            let message = format!(
                "{} reads a value that differs in each change, so an update or a delete of {id} cannot take its row out",
                self.rule.title()
            );
            self.problems.push(
                Problem::warning(Warning::UnstableRows, message)
                    .at(place)
                    .fix("read only what the row holds, or acknowledge this if rows are only inserted"),
            );
        }
    }
}
