//! Which tables a sink builds out of its readers' sight.
//!
//! A re-snapshot that only replaces rows by their keys can run in place. One that gives a column new values would
//! show it half filled, and one of a table with no key would show the table grow. Those are rebuilds: readers keep the
//! old table until the new one is whole.
//!
//! **Invariant.** A target stays in [`History::rebuilds`] until no origin of it has an unfinished re-snapshot.
//!
//! **Crashes.** The source's snapshots and the history are in one checkpoint, so a new run comes to the same decision.

use std::collections::BTreeSet;

use pipeline_api::{ChangeMode, Column, TableId, TableSchema};

use super::history::History;
use super::program::Plan;
use crate::config::{Pipeline, SchemaChangeAction, SchemaChangeKind, SinkBlock};

/// A target as one sink has had it, and as that sink is to have it.
struct Evolved<'a> {
    sink: &'a SinkBlock,
    old: &'a TableSchema,
    new: &'a TableSchema,
}

impl Evolved<'_> {
    fn has_impossible_type_change(&self) -> bool {
        self.new.columns.iter().any(|new| {
            let old = self.old.columns.iter().find(|old| old.id == new.id);
            old.is_some_and(|old| old.ty != new.ty && !self.sink.config.can_retype(&old.ty, &new.ty))
        })
    }

    fn would_show_half_filled(&self) -> bool {
        let is_unchanged = |new: &Column| self.old.columns.iter().any(|old| old.id == new.id && old.ty == new.ty);
        self.new.key.is_empty()
            || self.new.key_ids() != self.old.key_ids()
            || !self.new.columns.iter().all(is_unchanged)
    }
}

impl Plan {
    /// Lets the sinks start afresh on the targets with a change of type that they cannot make. Returns the source's
    /// tables that must be read again for that, from their first row.
    pub fn restart_retyped(&mut self, pipeline: &Pipeline, previous: &History) -> BTreeSet<TableId> {
        let mut restarted = BTreeSet::new();
        let mut origins = BTreeSet::new();
        for (id, target) in &self.topology.targets {
            let mut retyped = self.evolved(pipeline, previous, id);
            retyped.retain(Evolved::has_impossible_type_change);
            let keeps_truncated_rows = retyped
                .iter()
                .any(|evolved| evolved.sink.policy.action(SchemaChangeKind::TruncateTable) == SchemaChangeAction::Skip);

            if !retyped.is_empty() && !keeps_truncated_rows && self.source_has_every_row(pipeline, id) {
                restarted.insert(id.clone());
                origins.extend(target.origins.iter().cloned());
            }
        }
        self.restarted = restarted;
        origins
    }

    /// Begins and ends rebuilds. `unfinished` are the source's tables whose re-snapshot is due or under way, and `altered`
    /// those among them whose old rows DDL has changed. The sinks have the log up to `delivered_until`, in microseconds since 1970.
    pub fn follow_rebuilds(
        &mut self,
        pipeline: &Pipeline,
        previous: &History,
        unfinished: &BTreeSet<TableId>,
        altered: &BTreeSet<TableId>,
        delivered_until: i64,
    ) {
        // A target that has left the plan keeps its entry. If it comes back, its rebuild is still not whole.
        let mut rebuilds = previous.rebuilds.clone();
        rebuilds.extend(self.renamed_rebuilds(previous));
        let recounted = self.results_of(pipeline, unfinished);
        for (id, target) in &self.topology.targets {
            let is_recounted = target.origins.iter().any(|origin| recounted.contains(origin));
            if !is_recounted && !target.origins.iter().any(|origin| unfinished.contains(origin)) {
                rebuilds.remove(id);
                continue;
            }
            let is_altered = target.origins.iter().any(|origin| altered.contains(origin));
            // What a new mask hides must leave the readers' sight as soon as it can.
            let is_needed = !self.has_new_mask(previous, &target.origins)
                && self
                    .evolved(pipeline, previous, id)
                    .iter()
                    .any(|evolved| is_recounted || is_altered || evolved.would_show_half_filled());
            let is_keyless = self.history.targets.get(id).is_some_and(|schema| schema.key.is_empty());
            if is_needed || (is_keyless && self.is_renamed_and_read(id)) {
                rebuilds.entry(id.clone()).or_insert(delivered_until);
            }
        }
        self.history.rebuilds = rebuilds;
    }

    /// The tables of results that depend on any of these tables.
    fn results_of(&self, pipeline: &Pipeline, tables: &BTreeSet<TableId>) -> BTreeSet<TableId> {
        let mut results = BTreeSet::new();
        for &step in &self.topology.steps {
            if self.topology.inputs_of(step).iter().any(|input| tables.contains(input) || results.contains(input)) {
                results.insert(step.name(pipeline).clone());
            }
        }
        results
    }

    /// Up to when the readers of a table's targets have the source's log, if one of those is being rebuilt.
    pub fn rebuilt_since(&self, id: &TableId) -> Option<i64> {
        self.topology
            .streams
            .get(id)?
            .targets
            .iter()
            .filter_map(|target| self.history.rebuilds.get(target))
            .min()
            .copied()
    }

    /// The target in each sink that can rebuild it, and that holds it already.
    fn evolved<'a>(&'a self, pipeline: &'a Pipeline, previous: &'a History, id: &TableId) -> Vec<Evolved<'a>> {
        let sinks = self.topology.targets[id].sinks.iter().map(|&index| &pipeline.sinks[index]);
        let evolved = |sink| {
            Some(Evolved {
                sink,
                old: &previous.sink_schema(sink, id)?.output,
                new: &self.sink_schema(sink, id)?.output,
            })
        };
        sinks.filter(|sink| sink.config.properties().can_rebuild).filter_map(evolved).collect()
    }

    /// Whether a snapshot gives all that the target should hold. It does not give the rows of a merged table's former
    /// origins, or those that a transform keeps after their delete.
    fn source_has_every_row(&self, pipeline: &Pipeline, id: &TableId) -> bool {
        let [origin] = &self.topology.targets[id].origins[..] else { return false };
        let Some(table) = self.table_plans.get(origin) else { return false };
        let transform = table.transform.as_ref();
        let source = pipeline.sources.of(origin).properties;
        source.starts_whole()
            && !source.is_stateless()
            && !self.history.merged.contains(id)
            && self.topology.streams[origin].origin.is_source()
            && table.change_mode != ChangeMode::Upserts
            && !table.keeps_deleted_rows()
            && !transform.is_some_and(|transform| transform.has_unstable_filter)
    }

    fn has_new_mask(&self, previous: &History, origins: &[TableId]) -> bool {
        origins.iter().any(|origin| {
            let Some(record) = self.history.records.get(origin).filter(|record| record.hides_columns) else {
                return false;
            };
            previous.records.get(origin).is_none_or(|old| old.rows != record.rows)
        })
    }
}
