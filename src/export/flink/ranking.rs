//! `top` and `deduplicate` as queries of their input's view. Flink knows both by a condition on ROW_NUMBER().

use pipeline_api::{ChangeMode, Problem};
use pipeline_operators::deduplicate::{DeduplicateRule, Keep};
use pipeline_operators::top::TopRule;

use super::input_view::InputView;
use super::sql::{ROWTIME, RawQuery, partition_by};

const RANK: &str = "`$rank`";

/// The rows of `from` that are among the first `limit` of their groups.
pub fn first_rows(from: &str, groups: &[String], order: &str, limit: usize) -> String {
    let number = format!("ROW_NUMBER() OVER ({}ORDER BY {order})", partition_by(groups));
    let comparison = if limit == 1 { "=" } else { "<=" };
    format!("(SELECT *, {number} AS {RANK} FROM {from})\nWHERE {RANK} {comparison} {limit}")
}

/// `change_mode` is that of the results. They are only inserted if the groups are those of windows that have closed.
pub fn top_query(rule: &TopRule, view: &mut InputView, change_mode: ChangeMode) -> Result<RawQuery, Problem> {
    let mut groups = view.add_groups(&rule.groups)?;
    let mut values = view.add_row(&groups);
    values.push(RANK.to_owned());
    let mut terms = Vec::new();
    for term in &rule.order.value {
        let direction = if term.is_descending { "DESC" } else { "ASC" };
        let nulls = if term.has_nulls_first { "FIRST" } else { "LAST" };
        terms.push(format!("{} {direction} NULLS {nulls}", view.add(&rule.order, &term.value)?.name));
    }

    let mut from = view.label();
    let mut time = None;
    if change_mode == ChangeMode::Appends {
        // The results of one window have one time, and so fill one window of a millisecond.
        from = format!("TABLE(TUMBLE(TABLE {from}, DESCRIPTOR({}), INTERVAL '0.001' SECOND))", view.event_time()?);
        groups.push("window_start, window_end".to_owned());
        time = Some("window_time".to_owned());
    }
    Ok(RawQuery { values, time, from: first_rows(&from, &groups, &terms.join(", "), rule.limit) })
}

pub fn deduplicate_query(rule: &DeduplicateRule, view: &mut InputView, is_by_event: bool) -> Result<RawQuery, Problem> {
    if rule.ttl.is_some() {
        return Err(view.refusal("`ttl`"));
    }
    let groups = view.add_groups(&rule.key)?;
    let values = view.add_row(&groups);
    let arrival = if is_by_event { view.event_time()?.to_owned() } else { view.add_value("PROCTIME()".to_owned()) };
    let order = format!("{arrival} {}", if rule.keep == Keep::First { "ASC" } else { "DESC" });
    let time = (is_by_event && rule.keep == Keep::First).then(|| ROWTIME.to_owned());
    Ok(RawQuery { values, time, from: first_rows(&view.label(), &groups, &order, 1) })
}
