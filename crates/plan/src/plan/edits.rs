//! What an edit of the file does to tables that have been delivered, and to state. `validate --against` and `run` share it.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::{Place, TableId};
use sha2::{Digest, Sha256};

use super::topology::{Topology, Origin};
use crate::config::Pipeline;

/// How one table is made and where it goes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Recipe {
    /// A digest, because an expression may hold a secret. It is empty for a table that passes as it is.
    pub rows: String,
    /// Sinks' keys, each with a routed id.
    pub deliveries: BTreeSet<(String, TableId)>,
}

#[derive(Debug, Clone, Default)]
pub struct Recipes {
    pub tables: BTreeMap<TableId, Recipe>,
    /// A digest for each operator.
    pub states: BTreeMap<TableId, String>,
}

/// An edit that cannot simply apply from now on.
#[derive(Debug, Clone)]
pub struct Edit {
    pub table: TableId,
    pub place: Option<Place>,
    pub message: String,
    /// `table` is an operator, which has no state that it could go on with.
    pub is_of_state: bool,
}

/// What starts afresh.
#[derive(Debug, Clone, Default)]
pub struct Renewal {
    /// The source's tables that are copied again, and the tables that operators make of them.
    pub tables: BTreeSet<TableId>,
    /// The operators that lose their state.
    pub states: BTreeSet<TableId>,
}

pub(super) fn digest(text: &str) -> String {
    if text.is_empty() { String::new() } else { hex::encode(&Sha256::digest(text)[..8]) }
}

impl Recipes {
    pub fn of(pipeline: &Pipeline, topology: &Topology) -> Self {
        let zoned = |text: String| {
            let may_read_zone = ["DATE", "TIME", "CAST", "NOW"].iter().any(|word| text.contains(word))
                || text
                    .split('\'')
                    .any(|literal| pipeline_api::calendar::parse_timestamp(literal.as_bytes()).is_some());
            digest(&if may_read_zone { format!("{text};{}", pipeline.zone) } else { text })
        };
        let mut rows = BTreeMap::new();
        let mut states = BTreeMap::new();
        for (id, stream) in &topology.streams {
            if let Origin::Source { transform, .. } = stream.origin {
                rows.insert(
                    id,
                    transform.map(|index| zoned(pipeline.transforms[index].rule.recipe())).unwrap_or_default(),
                );
            }
        }
        for (index, inputs) in &topology.operators {
            let operator = &pipeline.operators[*index];
            let mut state = operator.state_recipe();
            for (id, input) in inputs.iter().zip(&operator.inputs) {
                let time = match topology.streams[id].origin {
                    Origin::Source { watermark: Some(rule), .. } if operator.takes_event_time() => {
                        &pipeline.watermarks[rule].column
                    }
                    _ => "",
                };
                let recipe = rows.get(id).cloned().unwrap_or_default();
                state += &format!(";{};{};{recipe}", id.to_string().to_lowercase(), time.to_lowercase());
                rows.extend(input.late_table.as_ref().map(|late| (late, recipe)));
            }
            let state = zoned(state);
            rows.insert(&operator.name, zoned(format!("{state};{}", operator.results_recipe())));
            states.insert(operator.name.clone(), state);
        }
        let recipe = |(id, rows): (&TableId, String)| {
            let sinks = |target: &TableId| {
                topology.targets[target]
                    .sinks
                    .iter()
                    .map(|&sink| (pipeline.sinks[sink].key.clone(), target.clone()))
                    .collect::<Vec<_>>()
            };
            (id.clone(), Recipe { rows, deliveries: topology.streams[id].targets.iter().flat_map(sinks).collect() })
        };
        Self { tables: rows.into_iter().map(recipe).collect(), states }
    }

    /// The edits that lead from these recipes to the file, which has this topology.
    pub fn edits(&self, pipeline: &Pipeline, topology: &Topology) -> Vec<Edit> {
        let (new, mut edits, can_copy) = (Self::of(pipeline, topology), Vec::new(), pipeline.source.can_copy());
        for (index, inputs) in &topology.operators {
            let operator = &pipeline.operators[*index];
            let title = operator.title();
            let old = self.states.get(&operator.name);
            let message = match (old, inputs.iter().find(|id| can_copy && self.tables.contains_key(id))) {
                (Some(old), _) if *old != new.states[&operator.name] => {
                    format!("{title} or what it reads has changed, so its state would be reset")
                }
                (None, Some(input)) => format!("{title} is new, and would miss the earlier rows of {input}"),
                _ => continue,
            };
            edits.push(Edit { table: operator.name.clone(), place: Some(operator.place), message, is_of_state: true });
        }
        for name in self.states.keys().filter(|name| !pipeline.operators.iter().any(|operator| operator.name == **name))
        {
            let message = format!("the window or join {name} is gone from the file, so its state would be dropped");
            edits.push(Edit { table: name.clone(), place: None, message, is_of_state: true });
        }
        for (id, old, new) in
            new.tables.iter().filter_map(|(id, new)| Some((id, self.tables.get(id).filter(|_| can_copy)?, new)))
        {
            let sink = |key: &str| pipeline.sinks.iter().find(|sink| sink.key == key && sink.config.keeps_history());
            let mut kept = new.deliveries.iter().filter_map(|delivery| Some((sink(&delivery.0)?, delivery)));
            let (place, message) =
                match (kept.clone().find(|(_, delivery)| !old.deliveries.contains(delivery)), kept.next()) {
                    _ if edits.iter().any(|edit| edit.table == *id) => continue,
                    (Some((sink, (key, target))), _) => {
                        let renamed = if target == id { String::new() } else { format!(", as {target}") };
                        (
                            sink.place,
                            format!("the {key} sink would get the changes of {id} without its earlier rows{renamed}"),
                        )
                    }
                    (None, Some((sink, (key, _)))) if old.rows != new.rows => {
                        let place = match topology.streams[id].origin {
                            Origin::Source { transform: Some(index), .. } => pipeline.transforms[index].place,
                            Origin::Results(index) | Origin::Late(index, _) => pipeline.operators[index].place,
                            _ => sink.place,
                        };
                        (
                            place,
                            format!("the rows of {id} are made in another way than those that the {key} sink holds"),
                        )
                    }
                    _ => continue,
                };
            edits.push(Edit { table: id.clone(), place: Some(place), message, is_of_state: false });
        }
        edits
    }
}

impl Renewal {
    /// All that must start afresh with these tables. An operator counts each row once, so it and its inputs go together.
    pub fn of(pipeline: &Pipeline, topology: &Topology, named: impl IntoIterator<Item = TableId>) -> Self {
        let mut renewal = Self::default();
        let mut waiting = Vec::from_iter(named);
        while let Some(id) = waiting.pop() {
            let stream = topology.streams.get(&id);
            if stream.is_none_or(|stream| matches!(stream.origin, Origin::Results(_))) {
                renewal.reset(pipeline, topology, &id);
            }
            let Some(stream) = stream.filter(|_| pipeline.source.can_copy() && renewal.tables.insert(id)) else {
                continue;
            };
            waiting.extend(stream.readers.iter().map(|(reader, _)| pipeline.operators[*reader].name.clone()));
            if let Origin::Results(index) | Origin::Late(index, _) = stream.origin {
                let operator = &pipeline.operators[index];
                let late = operator.inputs.iter().filter_map(|input| input.late_table.as_ref());
                waiting.extend(topology.inputs(index).iter().chain(late).chain([&operator.name]).cloned());
            }
        }
        renewal
    }

    /// Resets an operator, and those that have counted its results.
    pub fn reset(&mut self, pipeline: &Pipeline, topology: &Topology, name: &TableId) {
        if self.states.insert(name.clone()) {
            for (reader, _) in topology.streams.get(name).iter().flat_map(|stream| &stream.readers) {
                self.reset(pipeline, topology, &pipeline.operators[*reader].name);
            }
        }
    }

    /// Those of its tables that the source has.
    pub fn copies<'a>(&'a self, topology: &'a Topology) -> impl Iterator<Item = &'a TableId> {
        self.tables.iter().filter(|id| matches!(topology.streams[id].origin, Origin::Source { .. }))
    }

    pub fn covers(&self, edit: &Edit) -> bool {
        self.tables.contains(&edit.table) || self.states.contains(&edit.table)
    }
}
