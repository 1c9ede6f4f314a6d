//! A window as two views. The first computes the groups and the aggregates' arguments, and the second aggregates them.

use pipeline_api::{Column, ColumnType, Problem, TableSchema};
use pipeline_expressions::flink::{FlinkWriter, cast, name};
use pipeline_expressions::{Item, Scope, Sql, Syntax, Zone};
use pipeline_operators::rule::OperatorBlock;
use pipeline_operators::time::TimeDomain;
use pipeline_operators::window::{Emit, GridShape, WindowRule, WindowType};

use super::sql::{ROWTIME, column_names, create_view, expression, interval, refusal, view_name, with_names};

/// The second view is called `label`, and has the columns of `raw`.
pub fn window_views(
    rule: &WindowRule,
    operator: &OperatorBlock,
    zone: Zone,
    input: &TableSchema,
    label: &str,
    raw: &TableSchema,
) -> Result<[String; 2], Problem> {
    if let Some(what) = unsupported_option(rule) {
        return Err(refusal(format!("{what} in {}", operator.title())));
    }
    let is_global = rule.is_global();
    let scope = Scope::new(zone, &input.columns);
    let writer = FlinkWriter { scope: &scope, inputs: &column_names(input) };
    let mut first_view = InputView { operator, writer, columns: Vec::new() };

    // The raw columns are the window's two bounds, then the groups, and then the aggregates.
    let (bounds, rest) = raw.columns.split_at(if is_global { 0 } else { 2 });
    let mut values: Vec<String> = bounds.iter().map(|bound| cast(&bound.name, &bound.ty)).collect();
    let mut raw_columns = rest.iter();
    let mut groups = Vec::new();
    if let Some(sql) = &rule.group_by.0 {
        for (item, column) in sql.value.iter().zip(&mut raw_columns) {
            let Item::Named(_, syntax) = item else { continue };
            groups.push(first_view.add(sql, syntax, &column.ty)?);
        }
    }
    values.extend(groups.iter().cloned());
    for (item, column) in rule.aggregates.value.iter().zip(raw_columns) {
        let Item::Named(_, syntax) = item else { continue };
        values.push(first_view.aggregate(&rule.aggregates, syntax, column)?);
    }

    let input_label = name(&format!("{}$input", operator.name));
    let mut from = window_function(rule, &input_label, &groups)?;
    let mut input_columns = first_view.columns;
    let mut columns = with_names(values, raw);
    if is_global {
        // A view needs at least one column.
        input_columns.push("1 AS `$one`".to_owned());
    } else {
        input_columns.push(ROWTIME.to_owned());
        columns.push(format!("window_time AS {ROWTIME}"));
        groups.push("window_start, window_end, window_time".to_owned());
    }
    if !groups.is_empty() {
        from += &format!("\nGROUP BY {}", groups.join(", "));
    }
    Ok([create_view(&input_label, &input_columns, &view_name(&input.id)), create_view(label, &columns, &from)])
}

fn unsupported_option(rule: &WindowRule) -> Option<&'static str> {
    let is_global = rule.is_global();
    let flinks_emit = if is_global { Emit::OnChange } else { Emit::OnClose };
    if rule.emit != flinks_emit {
        return Some("this `emit`");
    }
    if rule.lateness > 0 {
        return Some("`allowed-lateness`");
    }
    if rule.time == Some(TimeDomain::Processing) && !is_global {
        return Some("`time: processing`");
    }
    if rule.zone.is_some_and(|calendar| calendar.zone != Zone::UTC) {
        return Some("`time-zone`");
    }
    match rule.window_type {
        WindowType::Global { ttl: Some(_) } => Some("`ttl`"),
        WindowType::Grid(shape) if shape.offset != 0 || shape.counts_months => Some("an `offset`, weeks or months"),
        WindowType::Grid(GridShape { size, step, .. }) if size % step != 0 => {
            Some("a `slide` that does not divide `size`")
        }
        _ => None,
    }
}

/// The table-valued function that puts the rows of `input` into windows.
fn window_function(rule: &WindowRule, input: &str, groups: &[String]) -> Result<String, Problem> {
    let time = format!("DESCRIPTOR({ROWTIME})");
    Ok(match rule.window_type {
        WindowType::Grid(GridShape { size, step, .. }) if size == step => {
            format!("TABLE(TUMBLE(TABLE {input}, {time}, {}))", interval(size)?)
        }
        WindowType::Grid(GridShape { size, step, cumulates, .. }) => {
            let function = if cumulates { "CUMULATE" } else { "HOP" };
            format!("TABLE({function}(TABLE {input}, {time}, {}, {}))", interval(step)?, interval(size)?)
        }
        WindowType::Session { gap } if groups.is_empty() => {
            format!("TABLE(SESSION(TABLE {input}, {time}, {}))", interval(gap)?)
        }
        WindowType::Session { gap } => {
            format!("TABLE(SESSION(TABLE {input} PARTITION BY ({}), {time}, {}))", groups.join(", "), interval(gap)?)
        }
        WindowType::Global { .. } => input.to_owned(),
        WindowType::Trailing(_) => return Err(refusal("a trailing window")),
    })
}

/// The first of the two views.
struct InputView<'a> {
    operator: &'a OperatorBlock,
    writer: FlinkWriter<'a>,
    columns: Vec<String>,
}

impl InputView<'_> {
    /// Adds a column with this value, and returns its name.
    fn add<T>(&mut self, sql: &Sql<T>, syntax: &Syntax, ty: &ColumnType) -> Result<String, Problem> {
        let name = format!("`${}`", self.columns.len());
        self.columns.push(format!("{} AS {name}", expression(&self.writer, sql, syntax, ty)?));
        Ok(name)
    }

    /// Adds the columns that an aggregate reads, and returns the value of its `result` column in the second view.
    fn aggregate<T>(&mut self, sql: &Sql<T>, syntax: &Syntax, result: &Column) -> Result<String, Problem> {
        let Some(call) = syntax.as_aggregate() else { return Err(refusal(self.operator.title())) };
        let function = call.function.as_str();
        if !["COUNT", "SUM", "AVG", "MIN", "MAX"].contains(&function) {
            return Err(refusal(format!("{function} in {}", self.operator.title())));
        }

        let mut argument_name = "*".to_owned();
        if let Some(argument) = &call.argument {
            let own_type = self.writer.scope.compile(argument).map_err(|error| sql.problem(&error))?.ty;
            let ty = match function {
                "AVG" if let Some((_, scale)) = own_type.digits() => ColumnType::Decimal { precision: 38, scale },
                "SUM" | "AVG" => result.ty.clone(),
                _ => own_type,
            };
            argument_name = self.add(sql, argument, &ty)?;
        }

        let distinct = if call.is_distinct { "DISTINCT " } else { "" };
        let mut value = format!("{function}({distinct}{argument_name})");
        if let Some(filter) = &call.filter {
            value += &format!(" FILTER (WHERE {})", self.add(sql, filter, &ColumnType::Boolean)?);
        }
        Ok(cast(&value, &result.ty))
    }
}
