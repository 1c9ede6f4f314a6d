//! Transforms, windows and joins as Flink's views.

use pipeline_api::calendar::{MICROS_PER_DAY, MICROS_PER_SECOND};
use pipeline_api::{ChangeMode, Column, ColumnType, Problem, TableId, TableSchema, text};
use pipeline_expressions::flink::{FlinkWriter, cast, name};
use pipeline_expressions::{Item, Scope, Sql, Syntax, Zone};

use super::flink::{Written, column_names, refusal, view};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::{TablePlan, Plan};
use pipeline_operators::transform::Rule;
use pipeline_operators::window::{Emit, Form, JoinRule, Kind, OperatorRule, Time, WindowRule};

/// The event time, in milliseconds as Flink needs it.
pub const ROWTIME: &str = "`$rowtime`";

pub fn interval(micros: i64) -> Written {
    let units = [
        ("DAY", MICROS_PER_DAY),
        ("HOUR", 3600 * MICROS_PER_SECOND),
        ("MINUTE", 60 * MICROS_PER_SECOND),
        ("SECOND", MICROS_PER_SECOND),
    ];
    if let Some((unit, length)) = units.into_iter().find(|(_, length)| micros % length == 0 && micros / length < 100) {
        return Ok(format!("INTERVAL '{}' {unit}", micros / length));
    }
    let days = micros / MICROS_PER_DAY;
    let mut clock = Vec::new();
    text::time(micros % MICROS_PER_DAY, &mut clock);
    let is_fit = days < 1000 && micros % 1000 == 0;
    is_fit
        .then(|| format!("INTERVAL '{days} {}' DAY(3) TO SECOND", String::from_utf8_lossy(&clock)))
        .ok_or_else(|| refusal("a length of 1000 days or more"))
}

pub fn create_view(label: &str, columns: &[String], from: &str) -> String {
    format!("CREATE TEMPORARY VIEW {label} AS\nSELECT\n  {}\nFROM {from}", columns.join(",\n  "))
}

/// Gives each value its column's name.
pub fn named(values: Vec<String>, schema: &TableSchema, has_time: bool) -> Vec<String> {
    let item = |(value, name): (String, String)| if value == name { name } else { format!("{value} AS {name}") };
    values.into_iter().zip(column_names(schema)).map(item).chain(has_time.then(|| ROWTIME.to_owned())).collect()
}

fn write<T>(writer: &FlinkWriter, sql: &Sql<T>, syntax: &Syntax, ty: &ColumnType) -> Written {
    writer.write(syntax, ty).map_err(|mistake| sql.problem(&mistake))
}

/// The value of each output column, and the WHERE clause. For a join, each input column comes with its table and its name there.
pub fn select_list(
    rule: &Rule,
    zone: Zone,
    (input, qualified): (&TableSchema, &[(&str, &Column)]),
    output: &TableSchema,
) -> Result<(Vec<String>, String), Problem> {
    let mut scope = Scope::new(zone, if qualified.is_empty() { &input.columns } else { &[] });
    let inputs = column_names(input);
    for (index, ((table, own), column)) in qualified.iter().zip(&input.columns).enumerate() {
        scope.add(Some(table), &Column { nullable: column.nullable, ..(*own).clone() });
        if own.name != column.name {
            scope.alias(&column.name, index);
        }
    }
    let value = |column: &Column| match rule
        .projection
        .as_ref()
        .zip(rule.named().filter(|(name, _)| **name == column.name).last())
    {
        Some((sql, (_, syntax))) => write(&FlinkWriter { scope: &scope, inputs: &inputs }, sql, syntax, &column.ty),
        None => Ok(name(&column.name)),
    };
    let values = output.columns.iter().map(value).collect::<Result<_, _>>()?;
    rule.named().for_each(|(name, syntax)| scope.define(name, syntax));
    let writer = FlinkWriter { scope: &scope, inputs: &inputs };
    let filter = rule.filter.iter().map(|sql| {
        write(&writer, sql, &sql.value, &ColumnType::Boolean).map(|condition| format!("\nWHERE {condition}"))
    });
    Ok((values, filter.collect::<Written>()?))
}

/// The views that make a window's or a join's table.
pub fn operator(
    pipeline: &Pipeline,
    plan: &Plan,
    operator: &OperatorRule,
    inputs: &[TableId],
) -> Result<Vec<String>, Problem> {
    let (Some(lane), Some(feeds)) =
        (plan.table_plans.get(&operator.name), inputs.iter().map(|id| plan.table_plans.get(id)).collect::<Option<Vec<_>>>())
    else {
        return Ok(Vec::new());
    };
    let (Some(transform), title) = (lane.last_transform(), operator.title()) else { return Ok(Vec::new()) };
    if operator.inputs.iter().any(|input| input.late_table.is_some()) {
        return Err(refusal(format!("the late table of {title}")));
    }
    let raw = name(&format!("{}$raw", operator.name));
    let has_time = operator.gives_event_time();
    if has_time && feeds.iter().any(|feed| feed.change_mode != ChangeMode::Appends) {
        return Err(refusal(format!("{title}, which reads updates")));
    }
    let mut qualified = Vec::new();
    let mut views = match (&operator.kind, &feeds[..]) {
        (Some(Kind::Window(rule)), [feed]) => window(rule, operator, pipeline.zone, feed, (&raw, &transform.input))?,
        (Some(Kind::Join(rule)), [left, right]) => {
            let names = [&left.output, &right.output].map(|table| table.id.name());
            let names = if names[0] == names[1] { ["left", "right"] } else { names };
            qualified.extend(
                names
                    .into_iter()
                    .zip(&feeds)
                    .flat_map(|(table, feed)| feed.output.columns.iter().map(move |column| (table, column))),
            );
            vec![join(rule, pipeline.zone, [&left.output, &right.output], (&raw, &transform.input))?]
        }
        _ => Vec::new(),
    };
    let (values, filter) = select_list(&operator.rule, pipeline.zone, (&transform.input, &qualified), &lane.output)?;
    views.push(create_view(&view(&operator.name), &named(values, &lane.output, has_time), &format!("{raw}{filter}")));
    Ok(views)
}

fn window(
    rule: &WindowRule,
    operator: &OperatorRule,
    zone: Zone,
    feed: &TablePlan,
    (label, raw): (&str, &TableSchema),
) -> Result<Vec<String>, Problem> {
    let is_global = matches!(rule.form, Form::Global { .. });
    let obstacles = [
        (rule.emit != if is_global { Emit::OnChange } else { Emit::OnClose }, "this `emit`"),
        (rule.lateness > 0, "`allowed-lateness`"),
        (rule.time == Some(Time::Processing) && !is_global, "`time: processing`"),
        (rule.zone.is_some_and(|(zone, _)| zone != Zone::UTC), "`time-zone`"),
        (matches!(rule.form, Form::Global { ttl: Some(_) }), "`ttl`"),
        (
            matches!(rule.form, Form::Grid { size, step, .. } if size % step != 0),
            "a `slide` that does not divide `size`",
        ),
    ];
    if let Some((_, what)) = obstacles.into_iter().find(|(holds, _)| *holds) {
        return Err(refusal(format!("{what} in {}", operator.title())));
    }
    let scope = Scope::new(zone, &feed.output.columns);
    let inputs = column_names(&feed.output);
    let writer = FlinkWriter { scope: &scope, inputs: &inputs };
    let mut computed = Vec::new();
    let mut compute = |sql: String| {
        computed.push(format!("{sql} AS `${}`", computed.len()));
        format!("`${}`", computed.len() - 1)
    };
    let (bounds, rest) = raw.columns.split_at(if is_global { 0 } else { 2 });
    let (mut values, mut groups): (Vec<_>, _) =
        (bounds.iter().map(|bound| cast(&bound.name, &bound.ty)).collect(), Vec::new());
    let lists = [(&rule.group_by, true), (&rule.aggregates, false)]
        .into_iter()
        .filter_map(|(sql, is_group)| Some((sql.as_ref()?, is_group)));
    for ((sql, item, is_group), column) in
        lists.flat_map(|(sql, is_group)| sql.value.iter().map(move |item| (sql, item, is_group))).zip(rest)
    {
        let Item::Named(_, syntax) = item else { continue };
        let Some(call) = syntax.as_aggregate().filter(|_| !is_group) else {
            groups.push(compute(write(&writer, sql, syntax, &column.ty)?));
            values.extend(groups.last().cloned());
            continue;
        };
        let argument = call.argument.iter().map(|argument| {
            let ty =
                match (call.function.as_str(), scope.compile(argument).map_err(|mistake| sql.problem(&mistake))?.ty) {
                    ("FIRST_VALUE" | "LAST_VALUE", _) => {
                        return Err(refusal(format!("{} in {}", call.function, operator.title())));
                    }
                    ("AVG", ty) if let Some((_, scale)) = ty.digits() => ColumnType::Decimal { precision: 38, scale },
                    ("SUM" | "AVG", _) => column.ty.clone(),
                    (_, ty) => ty,
                };
            write(&writer, sql, argument, &ty).map(&mut compute)
        });
        let argument = argument.last().unwrap_or(Ok("*".to_owned()))?;
        let filter = call.filter.iter().map(|filter| {
            write(&writer, sql, filter, &ColumnType::Boolean).map(|sql| format!(" FILTER (WHERE {})", compute(sql)))
        });
        let distinct = if call.is_distinct { "DISTINCT " } else { "" };
        values.push(cast(
            &format!("{}({distinct}{argument}){}", call.function, filter.collect::<Written>()?),
            &column.ty,
        ));
    }
    let input = name(&format!("{}$input", operator.name));
    let time = format!("DESCRIPTOR({ROWTIME})");
    let from = match rule.form {
        Form::Grid { size, step, .. } if size == step => {
            format!("TABLE(TUMBLE(TABLE {input}, {time}, {}))", interval(size)?)
        }
        Form::Grid { size, step, cumulates } => {
            format!(
                "TABLE({}(TABLE {input}, {time}, {}, {}))",
                if cumulates { "CUMULATE" } else { "HOP" },
                interval(step)?,
                interval(size)?
            )
        }
        Form::Session { gap } if groups.is_empty() => {
            format!("TABLE(SESSION(TABLE {input}, {time}, {}))", interval(gap)?)
        }
        Form::Session { gap } => {
            format!("TABLE(SESSION(TABLE {input} PARTITION BY ({}), {time}, {}))", groups.join(", "), interval(gap)?)
        }
        Form::Global { .. } => input.clone(),
    };
    computed.push(if is_global { "1 AS `$one`" } else { ROWTIME }.to_owned());
    let mut columns = named(values, raw, false);
    if !is_global {
        columns.push(format!("window_time AS {ROWTIME}"));
        groups.push("window_start, window_end, window_time".to_owned());
    }
    let grouping = if groups.is_empty() { String::new() } else { format!("\nGROUP BY {}", groups.join(", ")) };
    Ok(vec![
        create_view(&input, &computed, &view(&feed.output.id)),
        create_view(label, &columns, &format!("{from}{grouping}")),
    ])
}

fn join(rule: &JoinRule, zone: Zone, tables: [&TableSchema; 2], (label, raw): (&str, &TableSchema)) -> Written {
    let inputs = [0, 1].map(|side| {
        column_names(tables[side]).iter().map(|column| format!("{}.{column}", ["l", "r"][side])).collect::<Vec<_>>()
    });
    let mut conditions = Vec::new();
    let scopes = JoinRule::scopes(zone, tables);
    for sides in rule.key_sides(tables) {
        let types = [0, 1].map(|side| scopes[side].compile(&sides[side]).map(|compiled| compiled.ty).ok());
        let ty = types[0]
            .as_ref()
            .zip(types[1].as_ref())
            .and_then(|(left, right)| left.widened(right))
            .ok_or_else(|| refusal("this `key`"))?;
        let [left, right] = [0, 1].map(|side| {
            write(&FlinkWriter { scope: &scopes[side], inputs: &inputs[side] }, &rule.key, &sides[side], &ty)
        });
        conditions.push(format!("{} = {}", left?, right?));
    }
    conditions.push(format!(
        "r.{ROWTIME} BETWEEN l.{ROWTIME} - {} AND l.{ROWTIME} + {}",
        interval(rule.before)?,
        interval(rule.after)?
    ));
    let mut columns = named(inputs.concat(), raw, false);
    let kind = if rule.is_left { "LEFT JOIN" } else { "JOIN" };
    columns.push(format!("l.{ROWTIME}"));
    Ok(create_view(
        label,
        &columns,
        &format!("{} l {kind} {} r\nON {}", view(&tables[0].id), view(&tables[1].id), conditions.join(" AND ")),
    ))
}
