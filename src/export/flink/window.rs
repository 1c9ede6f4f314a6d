//! A window as a query of its input's view.

use pipeline_api::{Problem, TableSchema};
use pipeline_expressions::Zone;
use pipeline_expressions::flink::cast;
use pipeline_operators::time::TimeDomain;
use pipeline_operators::window::{Emit, Frame, GridShape, WindowRule, WindowType};

use super::input_view::{InputView, Over, named_items};
use super::sql::{ROWTIME, RawQuery, interval, partition_by};

/// `raw` has the columns that the query must give.
pub fn window_query(rule: &WindowRule, view: &mut InputView, raw: &TableSchema) -> Result<RawQuery, Problem> {
    if let Some(what) = unsupported_option(rule) {
        return Err(view.refusal(what));
    }
    let mut groups = view.add_groups(&rule.group_by)?;
    if let WindowType::Trailing(frame) = rule.window_type {
        let extent = match frame {
            Frame::Time(size) => format!("RANGE BETWEEN {}", interval(size)?),
            Frame::Rows { count, .. } => format!("ROWS BETWEEN {}", count - 1),
        };
        let frame =
            format!("({}ORDER BY {} {extent} PRECEDING AND CURRENT ROW)", partition_by(&groups), view.event_time()?);
        let mut values = view.add_row(&groups);
        add_aggregates(rule, view, raw, Over::Frame(&frame), &mut values)?;
        return Ok(RawQuery { values, time: Some(ROWTIME.to_owned()), from: view.label() });
    }

    // The raw columns are the window's two bounds, then the groups, and then the aggregates.
    let bounds = &raw.columns[..if rule.is_global() { 0 } else { 2 }];
    let mut values: Vec<String> = bounds.iter().map(|bound| cast(&bound.name, &bound.ty)).collect();
    values.extend(groups.iter().cloned());
    add_aggregates(rule, view, raw, Over::Group, &mut values)?;

    let mut from = window_function(rule, &view.label(), &groups)?;
    if !rule.is_global() {
        view.event_time()?;
        groups.push("window_start, window_end, window_time".to_owned());
    }
    if !groups.is_empty() {
        from += &format!("\nGROUP BY {}", groups.join(", "));
    }
    Ok(RawQuery { values, time: (!rule.is_global()).then(|| "window_time".to_owned()), from })
}

/// The aggregates are the raw columns that follow those of `values`.
fn add_aggregates(
    rule: &WindowRule,
    view: &mut InputView,
    raw: &TableSchema,
    over: Over,
    values: &mut Vec<String>,
) -> Result<(), Problem> {
    let Some(sql) = &rule.aggregates else { return Ok(()) };
    for (syntax, column) in named_items(sql).zip(&raw.columns[values.len()..]) {
        values.push(view.aggregate(sql, syntax, column, over)?);
    }
    Ok(())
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
        WindowType::Global { ttl: Some(_) } | WindowType::Trailing(Frame::Rows { ttl: Some(_), .. }) => Some("`ttl`"),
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
        WindowType::Global { .. } | WindowType::Trailing(_) => input.to_owned(),
    })
}
