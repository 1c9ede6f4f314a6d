//! Keeps a renamed table from escaping the rule that masked it.

use pipeline_api::{Declared, Problem, TableId, TableSchema};
use pipeline_expressions::Item;

use super::{Basis, Plan};
use crate::config::Pipeline;
use crate::transform::Rule;

/// Whether the rule could run on this table, and would drop or replace a column of it.
fn would_hide(rule: &Rule, table: &TableSchema) -> bool {
    let source_of = |column: &str| rule.named().filter(|(name, _)| *name == column).last();
    let has_star = rule.items().iter().any(|item| matches!(item, Item::All));
    let is_hidden = |column| source_of(column).map_or(!has_star, |(name, syntax)| syntax.as_column() != Some(name));
    let is_known =
        |name: &String| table.position(name).is_some() || source_of(name).is_some() || name.starts_with("__");
    rule.names().iter().all(is_known) && table.names().any(is_hidden)
}

impl Plan {
    /// An error for each new table that has no rule, and may be one that had its columns masked under another name.
    pub(super) fn unmasked_successors(&self, previous: &Self, pipeline: &Pipeline, basis: &Basis) -> Vec<Problem> {
        let new = self.lanes.iter().filter(|(id, lane)| {
            lane.transform.is_none() && self.captured.contains(id) && !previous.captured.contains(id)
        });
        let problem = |id: &TableId, table: &TableSchema| {
            let elsewhere =
                || (basis.has_run && Self::may_be_masked_elsewhere(pipeline, table)).then_some("another shard's");
            let former =
                self.gone_and_masked(table).map(TableId::to_string).or_else(|| elsewhere().map(str::to_owned))?;
            let message = format!(
                "{id} is new and has no transform. It may be {former} under another name, whose transform hid columns"
            );
            Some(
                Problem::error(message)
                    .fix(r"give it a transform, if only `projection: \*`, or add it to `tables.exclude`"),
            )
        };
        new.filter_map(|(id, lane)| problem(id, &lane.output)).collect()
    }

    fn gone_and_masked(&self, table: &TableSchema) -> Option<&TableId> {
        let mut gone = self.records.iter().filter(|(id, record)| record.hides_columns && !self.captured.contains(id));
        let found = gone.find(|(_, record)| record.memory.read.iter().all(|read| table.position(&read.name).is_some()));
        found.map(|(id, _)| id)
    }

    /// A shard does not hear that another's table has gone, so any rule that fits counts.
    fn may_be_masked_elsewhere(pipeline: &Pipeline, table: &TableSchema) -> bool {
        let Declared::Patterns { tables, .. } = pipeline.source.declared() else { return false };
        let is_named = tables.patterns().iter().any(|pattern| pattern.is_literal() && pattern.matches(&table.id));
        let is_split = pipeline.shard().is_some_and(|shard| shard.count > 1);
        is_split && !is_named && pipeline.transforms.iter().any(|transform| would_hide(&transform.rule, table))
    }
}
