//! Which tables and operators must start afresh together.

use std::collections::BTreeSet;

use pipeline_api::TableId;
use pipeline_sources::SourceBlock;

use super::edits::Edit;
use super::topology::{Origin, Topology};
use crate::config::Pipeline;

/// What starts afresh.
#[derive(Debug, Clone, Default)]
pub struct Renewal {
    /// The source's tables that get a re-snapshot, and the tables that operators make of them.
    pub tables: BTreeSet<TableId>,
    /// The operators that lose their state, and the named transforms that read their results.
    pub states: BTreeSet<TableId>,
    /// The operators that keep their state, and give their results again as an edit has made them.
    pub restated: BTreeSet<TableId>,
}

impl Renewal {
    /// All that must start afresh with these tables. An operator counts each row once, so it and its inputs go together.
    pub fn of(pipeline: &Pipeline, topology: &Topology, named: impl IntoIterator<Item = TableId>) -> Self {
        Self::of_rereadable(pipeline, topology, named, |source| source.properties.can_copy())
    }

    /// The same where the user has asked for it, so that even a source with no snapshots reads its log again.
    pub fn requested(pipeline: &Pipeline, topology: &Topology, named: impl IntoIterator<Item = TableId>) -> Self {
        Self::of_rereadable(pipeline, topology, named, |source| source.properties.can_copy() || source.can_replay())
    }

    /// The sources of all the tables that steps tie to this one.
    pub fn tied_sources<'a>(pipeline: &'a Pipeline, topology: &Topology, id: &TableId) -> Vec<&'a SourceBlock> {
        let sources = &pipeline.sources;
        if !sources.is_list() {
            return vec![sources.first()];
        }
        let group = Self::closure(pipeline, topology, id.clone(), true);
        let tied = Vec::from_iter(group.resnapshots(topology).map(|id| sources.of(id)));
        if tied.is_empty() { vec![sources.of(id)] } else { tied }
    }

    fn of_rereadable(
        pipeline: &Pipeline,
        topology: &Topology,
        named: impl IntoIterator<Item = TableId>,
        can_reread: fn(&SourceBlock) -> bool,
    ) -> Self {
        let mut renewal = Self::default();
        let mut alone = BTreeSet::new();
        for id in named {
            if renewal.tables.contains(&id) {
                continue;
            }
            let tied = Self::tied_sources(pipeline, topology, &id);
            let is_of_source = topology.streams.get(&id).is_some_and(|stream| stream.origin.is_source());
            let takes_snapshots = |source: &SourceBlock| source.properties.can_copy();
            if is_of_source && takes_snapshots(pipeline.sources.of(&id)) && !tied.iter().copied().all(takes_snapshots) {
                // A log is not read again for the sake of a table that it is joined to. The steps keep their state, and
                // take this copy as they take one that the source has begun by itself.
                alone.insert(id);
            } else {
                renewal.add(Self::closure(pipeline, topology, id, tied.into_iter().all(can_reread)));
            }
        }
        renewal.tables.extend(alone);
        renewal
    }

    fn closure(pipeline: &Pipeline, topology: &Topology, named: TableId, can_reread: bool) -> Self {
        let mut renewal = Self::default();
        let mut waiting = vec![named];
        while let Some(id) = waiting.pop() {
            // A name that the topology lacks may be that of an operator which is gone from the file.
            let Some(stream) = topology.streams.get(&id) else {
                renewal.reset(pipeline, topology, &id);
                continue;
            };
            if matches!(stream.origin, Origin::Results { .. }) {
                renewal.reset(pipeline, topology, &id);
            }
            if !can_reread || !renewal.tables.insert(id.clone()) {
                continue;
            }

            waiting.extend(stream.reading_steps().map(|step| step.name(pipeline).clone()));
            waiting.extend(topology.branch(&id).into_iter().flat_map(|node| node.inputs.clone()));
            if let Some(replay) = pipeline.source.as_replay().filter(|_| stream.origin.is_source()) {
                waiting.extend(replay.companions(&id).into_iter().filter(|other| topology.streams.contains_key(other)));
            }
            if let Some(index) = stream.origin.operator() {
                let operator = &pipeline.operators[index];
                waiting.extend_from_slice(topology.inputs(index));
                waiting.extend(operator.inputs.iter().filter_map(|input| input.late_table.clone()));
                waiting.push(operator.name.clone());
            }
        }
        renewal
    }

    pub fn add(&mut self, other: Self) {
        self.tables.extend(other.tables);
        self.states.extend(other.states);
    }

    /// Resets an operator, and the operators that have counted its results.
    pub fn reset(&mut self, pipeline: &Pipeline, topology: &Topology, name: &TableId) {
        if !self.states.insert(name.clone()) {
            return;
        }
        let Some(stream) = topology.streams.get(name) else { return };
        for step in stream.reading_steps() {
            self.reset(pipeline, topology, step.name(pipeline));
        }
    }

    /// The source's tables that need a re-snapshot.
    pub fn resnapshots<'a>(&'a self, topology: &'a Topology) -> impl Iterator<Item = &'a TableId> {
        self.tables.iter().filter(|id| topology.streams[id].origin.is_source())
    }

    /// Whether what the edit concerns starts afresh anyway.
    pub fn covers(&self, edit: &Edit) -> bool {
        self.tables.contains(&edit.table) || self.states.contains(&edit.table)
    }
}
