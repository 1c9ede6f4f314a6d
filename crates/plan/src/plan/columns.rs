//! Follows single columns of the source to the sinks, with their comments, their types and their defaults.

use std::collections::BTreeMap;

use arrow_array::ArrayRef;
use pipeline_api::{Column, ConstantDefault, NativeType, TableId};

use super::history::History;
use super::program::Plan;
use super::topology::Target;
use crate::config::{Pipeline, SinkBlock};

impl Plan {
    /// The column of a sink that has the values of a source's column unchanged.
    pub(super) fn passed_column(
        &self,
        origin: &TableId,
        id: u32,
        sink: &SinkBlock,
        target: &TableId,
    ) -> Option<&Column> {
        let table = self.table_plans.get(origin)?;
        let input = table.input().columns.iter().position(|column| column.id == id)?;
        let output = table.transform.as_ref().map_or(Some(input), |transform| transform.output_of(input))?;
        self.column_in_sink(&table.output.columns[output].name, sink, target)
    }

    /// The column of a sink that has this name after the transform.
    pub(super) fn column_in_sink(&self, name: &str, sink: &SinkBlock, target: &TableId) -> Option<&Column> {
        let routed = self.history.targets.get(target)?;
        self.sink_schema(sink, target)?.column_filled_by(routed.columns[routed.position(name)?].id)
    }

    /// Lets the sinks give their rows a new column's default. Returns `false` if the table must be read for that.
    pub fn fill(&mut self, pipeline: &Pipeline, previous: &History, default: ConstantDefault) -> bool {
        let ConstantDefault { table: origin, column: id, value } = default;
        // A table that is held back or paused is read when it returns.
        let Some((stream, table)) = self.topology.streams.get(&origin).zip(self.table_plans.get(&origin)) else {
            return true;
        };
        let is_named = table.transform.iter().any(|transform| transform.memory.read.iter().any(|read| read.id == id));
        let Some(value) = value.filter(|_| !is_named && !stream.is_read()) else { return false };

        let can_fill = |sink: &SinkBlock, target: &TableId| {
            let Some(column) = self.passed_column(&origin, id, sink, target) else { return true };
            let mut old_columns = previous.sink_schema(sink, target).into_iter().flat_map(|old| &old.output.columns);
            // The rows of a merged table's other origins do not have this default.
            !self.history.merged.contains(target)
                && old_columns.all(|old| old.id != column.id)
                && *value.data_type() == column.ty.arrow()
                && sink.config.can_fill(&column.ty, &value)
        };
        let is_filled = stream.targets.iter().all(|target| {
            let sinks = self.topology.targets[target].sinks.iter().map(|&index| &pipeline.sinks[index]);
            sinks.filter(|sink| sink.config.properties().keeps_rows()).all(|sink| can_fill(sink, target))
        });
        if is_filled {
            self.defaults.entry(origin).or_default().insert(id, value);
        }
        is_filled
    }

    /// See [`pipeline_api::SinkTable::defaults`].
    pub(super) fn sink_defaults(&self, sink: &SinkBlock, id: &TableId, target: &Target) -> BTreeMap<u32, ArrayRef> {
        let keeps_rows = sink.config.properties().keeps_rows();
        self.by_sink_column(sink, id, target, |origin| self.defaults.get(origin).filter(|_| keeps_rows))
    }

    pub(super) fn sink_comments(&self, sink: &SinkBlock, id: &TableId, target: &Target) -> BTreeMap<u32, String> {
        self.by_sink_column(sink, id, target, |origin| Some(&self.notes.get(origin)?.comments))
    }

    /// See [`pipeline_api::SinkTable::native_types`].
    pub(super) fn sink_native_types(
        &self,
        sink: &SinkBlock,
        id: &TableId,
        target: &Target,
    ) -> BTreeMap<u32, NativeType> {
        if !sink.config.properties().reads_hints {
            return BTreeMap::new();
        }
        let of_origin = |own: &TableId| {
            self.by_sink_column(sink, id, target, |origin| {
                Some(&self.notes.get(origin).filter(|_| origin == own)?.types)
            })
        };
        let mut each = target.origins.iter().map(of_origin);
        let mut common = each.next().unwrap_or_default();
        for types in each {
            common.retain(|column, ty| types.get(column) == Some(ty));
        }
        common
    }

    /// Puts what each origin has by its own column ids under those of a sink. The first origin wins.
    fn by_sink_column<'a, T: Clone + 'a>(
        &self,
        sink: &SinkBlock,
        id: &TableId,
        target: &Target,
        of_origin: impl Fn(&TableId) -> Option<&'a BTreeMap<u32, T>>,
    ) -> BTreeMap<u32, T> {
        let mut items = BTreeMap::new();
        for origin in &target.origins {
            for (column, item) in of_origin(origin).into_iter().flatten() {
                if let Some(column) = self.passed_column(origin, *column, sink, id) {
                    items.entry(column.id).or_insert_with(|| item.clone());
                }
            }
        }
        items
    }
}
