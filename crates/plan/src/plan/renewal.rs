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
    /// The operators that lose their state.
    pub states: BTreeSet<TableId>,
}

impl Renewal {
    /// All that must start afresh with these tables. An operator counts each row once, so it and its inputs go together.
    pub fn of(pipeline: &Pipeline, topology: &Topology, named: impl IntoIterator<Item = TableId>) -> Self {
        let can_reread = pipeline.source.properties().can_copy();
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
            if !can_reread || !renewal.tables.insert(id) {
                continue;
            }

            for reader in &stream.readers {
                waiting.push(pipeline.operators[reader.operator].name.clone());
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

    /// Resets an operator, and the operators that have counted its results.
    pub fn reset(&mut self, pipeline: &Pipeline, topology: &Topology, name: &TableId) {
        if !self.states.insert(name.clone()) {
            return;
        }
        let Some(stream) = topology.streams.get(name) else { return };
        for reader in &stream.readers {
            self.reset(pipeline, topology, &pipeline.operators[reader.operator].name);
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
