//! Turns the differences that have been found into the rows to read again.

use std::collections::BTreeMap;

use pipeline_api::{Condition, RowSet, TableId, ValueSet};
use pipeline_plan::config::Pipeline;
use pipeline_plan::plan::Plan;

use super::comparison::Comparison;
use crate::checkpoint::Request;

/// The request that delivers every row which differs in a sink. A table that a step makes is computed afresh.
pub fn request_for(pipeline: &Pipeline, plan: &Plan, comparisons: &[Comparison]) -> Request {
    let mut request = Request::default();
    let mut repairs = BTreeMap::<TableId, RowSet>::new();
    for comparison in comparisons.iter().filter(|comparison| comparison.verdict.different > 0) {
        for origin in &comparison.table.origins {
            if !plan.topology.streams[origin].origin.is_source() {
                request.tables.insert(origin.clone());
                continue;
            }
            let rows = named_rows(pipeline, plan, comparison, origin).unwrap_or_else(RowSet::all);
            repairs.entry(origin.clone()).or_default().add(&rows);
        }
    }
    Request { repairs: repairs.into_iter().collect(), ..request }
}

/// The rows that differ, if the verdict names them all and their key starts with an integer column of the source.
fn named_rows(pipeline: &Pipeline, plan: &Plan, comparison: &Comparison, origin: &TableId) -> Option<RowSet> {
    let Comparison { verdict, table, .. } = comparison;
    if verdict.different > verdict.differences.len() as u64 {
        return None;
    }
    let in_sink = table.schema.key_columns().next()?;
    let first_number = |key: &str| {
        let values = key.strip_prefix(&in_sink.name)?.strip_prefix('=')?;
        values.split(',').next()?.parse().ok()
    };
    let numbers: Option<Vec<i64>> =
        verdict.differences.iter().map(|difference| first_number(&difference.key)).collect();

    let source_table = plan.table_plans.get(origin)?;
    let input = source_table.transform.as_ref().map_or(&source_table.output, |transform| &transform.input);
    let condition = Condition { column: input.key_columns().next()?.id, values: ValueSet::integers(numbers?) };
    let rows = RowSet::meeting(vec![condition]);

    let delivered = plan.rows_in_sink(origin, &rows, &pipeline.sinks[comparison.sink], &table.schema.id)?;
    delivered.conditions().all(|condition| condition.column == in_sink.id).then_some(rows)
}
