//! Which tables and operators must start afresh together.

use std::collections::BTreeSet;

use pipeline_api::TableId;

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
        Self::closure(pipeline, topology, named, pipeline.source.properties().can_copy())
    }

    /// The same where the user has asked for it, so that even a source with no snapshots reads its log again.
    pub fn requested(pipeline: &Pipeline, topology: &Topology, named: impl IntoIterator<Item = TableId>) -> Self {
        let source = &pipeline.source;
        Self::closure(pipeline, topology, named, source.properties().can_copy() || source.as_replay().is_some())
    }

    fn closure(
        pipeline: &Pipeline,
        topology: &Topology,
        named: impl IntoIterator<Item = TableId>,
        can_reread: bool,
    ) -> Self {
        let mut renewal = Self::default();
        let mut waiting = Vec::from_iter(named);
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
