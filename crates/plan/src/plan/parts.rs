//! Follows a set of a table's rows through its transform and its routes, to the columns that a sink has.

use std::collections::BTreeMap;

use pipeline_api::{Condition, RowSet, TableId, ValueSet};

use super::program::Plan;
use super::topology::{Origin, Target};
use crate::config::{Pipeline, SinkBlock};

impl Plan {
    /// The same rows as a sink tells them. Returns `None` if a column of the set does not reach the sink unchanged.
    pub fn rows_in_sink(&self, origin: &TableId, rows: &RowSet, sink: &SinkBlock, target: &TableId) -> Option<RowSet> {
        self.table_plans.get(origin)?;
        rows.with_columns(|condition| {
            let column = self.passed_column(origin, condition.column, sink, target)?;
            condition.values.fits(&column.ty).then_some(column.id)
        })
    }

    /// Whether everything that gets a table's rows can take a re-snapshot of only these.
    pub fn can_take_part(&self, pipeline: &Pipeline, origin: &TableId, rows: &RowSet) -> bool {
        let Some(stream) = self.topology.streams.get(origin) else { return true };
        let Some(table) = self.table_plans.get(origin) else { return true };
        let input = table.input();
        // With a key of other columns, a row of the part may have taken the place of one outside it.
        let keeps_key = table.transform.as_ref().is_none_or(|transform| transform.keeps_key());

        let fits_sink = |sink: &SinkBlock, target| {
            let can_reset = !input.key.is_empty() || sink.config.properties().can_reset_part;
            can_reset && self.rows_in_sink(origin, rows, sink, target).is_some()
        };
        let fits_target =
            |target| self.topology.targets[target].sinks.iter().all(|&sink| fits_sink(&pipeline.sinks[sink], target));
        keeps_key && !stream.is_read() && stream.targets.iter().all(fits_target)
    }

    /// See [`pipeline_api::SinkTable::origin_rows`].
    pub(super) fn origin_rows(
        &self,
        sink: &SinkBlock,
        id: &TableId,
        target: &Target,
    ) -> BTreeMap<TableId, Vec<Condition>> {
        let constants: Vec<Vec<Condition>> =
            target.origins.iter().map(|origin| self.constants(origin, sink, id)).collect();
        let is_merged = self.history.merged.contains(id);

        let mut origin_rows = BTreeMap::new();
        for (index, (origin, own)) in target.origins.iter().zip(&constants).enumerate() {
            let mut others = constants.iter().enumerate().filter(|(other, _)| *other != index);
            let is_told_apart = !own.is_empty() && others.all(|(_, other)| exclude_each_other(own, other));
            if self.topology.streams[origin].origin != Origin::DeadLetters && (!is_merged || is_told_apart) {
                origin_rows.insert(origin.clone(), own.clone());
            }
        }
        origin_rows
    }

    /// The constant texts that identify an origin's rows, such as its name.
    fn constants(&self, origin: &TableId, sink: &SinkBlock, target: &TableId) -> Vec<Condition> {
        let Some(transform) = self.table_plans.get(origin).and_then(|table| table.transform.as_ref()) else {
            return Vec::new();
        };
        let mut conditions = Vec::new();
        for (column, text) in transform.identifying_constants() {
            let values = match text.parse() {
                Ok(number) if column.ty.is_integer() => ValueSet::integers(vec![number]),
                _ => ValueSet::Texts(vec![text]),
            };
            if let Some(column) = self.column_in_sink(&column.name, sink, target).filter(|own| values.fits(&own.ty)) {
                conditions.push(Condition { column: column.id, values });
            }
        }
        conditions
    }
}

fn exclude_each_other(left: &[Condition], right: &[Condition]) -> bool {
    left.iter().any(|left| right.iter().any(|right| left.column == right.column && left.values != right.values))
}
