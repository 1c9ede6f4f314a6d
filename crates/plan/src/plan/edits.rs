//! What an edit of the file does to the tables that have been delivered, and to operators' state.
//!
//! `run` compares the file with the stored history, and `validate --against` compares it with another file.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::{Contents, Place, TableId};

use super::digest::digest;
use super::topology::{OperatorNode, Origin, Topology};
use crate::config::{Pipeline, SinkBlock};

/// How one table is made and where it goes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Fingerprint {
    /// A digest of the rules that make the table's rows. It is empty for a table that passes unchanged.
    pub rows: String,
    pub deliveries: BTreeSet<Delivery>,
}

/// A sink that gets a table.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Delivery {
    /// The sink's key.
    pub sink: String,
    /// The table's id after the routes.
    pub target: TableId,
}

/// All that must stay the same for a pipeline to go on where it stopped.
#[derive(Debug, Clone, Default)]
pub struct Fingerprints {
    pub tables: BTreeMap<TableId, Fingerprint>,
    /// For each operator, a digest of the rules that its state depends on.
    pub states: BTreeMap<TableId, String>,
}

/// An edit that cannot simply apply from now on.
#[derive(Debug, Clone)]
pub struct Edit {
    pub table: TableId,
    pub place: Option<Place>,
    pub message: String,
    /// `table` names an operator, which has no state that it could go on with.
    pub resets_state: bool,
}

/// The digest of a rule's text, which includes the time zone if the rule may depend on it.
fn zoned_digest(pipeline: &Pipeline, text: String) -> String {
    let may_read_zone = ["DATE", "TIME", "CAST", "NOW"].iter().any(|word| text.contains(word))
        || text.split('\'').any(|literal| pipeline_api::calendar::parse_timestamp(literal.as_bytes()).is_some());
    digest(&if may_read_zone { format!("{text};{}", pipeline.zone) } else { text })
}

impl Fingerprints {
    pub fn of(pipeline: &Pipeline, topology: &Topology) -> Self {
        let mut fingerprints = Self::default();
        for (id, stream) in &topology.streams {
            if let Origin::Source { transform, .. } = stream.origin {
                let rows = transform.map(|index| zoned_digest(pipeline, pipeline.transforms[index].rule.recipe()));
                fingerprints.add_table(pipeline, topology, id, rows.unwrap_or_default());
            }
        }
        for node in &topology.operators {
            fingerprints.add_operator(pipeline, topology, node);
        }
        fingerprints
    }

    fn add_table(&mut self, pipeline: &Pipeline, topology: &Topology, id: &TableId, rows: String) {
        let mut deliveries = BTreeSet::new();
        for target in &topology.streams[id].targets {
            for &sink in &topology.targets[target].sinks {
                deliveries.insert(Delivery { sink: pipeline.sinks[sink].key.clone(), target: target.clone() });
            }
        }
        self.tables.insert(id.clone(), Fingerprint { rows, deliveries });
    }

    /// Adds an operator's state and the tables that it makes. Its inputs must have been added.
    fn add_operator(&mut self, pipeline: &Pipeline, topology: &Topology, node: &OperatorNode) {
        let operator = &pipeline.operators[node.index];
        let mut state = operator.state_recipe();
        for (id, input) in node.inputs.iter().zip(&operator.inputs) {
            let time_column = match topology.streams[id].origin.watermark() {
                Some(rule) if operator.takes_event_time() => pipeline.watermarks[rule].column.to_lowercase(),
                _ => String::new(),
            };
            let input_rows = self.tables.get(id).map(|input| input.rows.clone()).unwrap_or_default();
            state += &format!(";{};{time_column};{input_rows}", id.to_string().to_lowercase());
            if let Some(late_table) = &input.late_table {
                self.add_table(pipeline, topology, late_table, input_rows);
            }
        }

        let state = zoned_digest(pipeline, state);
        let rows = zoned_digest(pipeline, format!("{state};{}", operator.results_recipe()));
        self.add_table(pipeline, topology, &operator.name, rows);
        self.states.insert(operator.name.clone(), state);
    }

    /// The edits that lead from these fingerprints to the file, which has this topology.
    pub fn edits(&self, pipeline: &Pipeline, topology: &Topology) -> Vec<Edit> {
        let comparison = Comparison { pipeline, topology, old: self, new: &Self::of(pipeline, topology) };
        let mut edits: Vec<Edit> =
            topology.operators.iter().filter_map(|node| comparison.operator_edit(node)).collect();

        for name in self.states.keys() {
            if !pipeline.operators.iter().any(|operator| operator.name == *name) {
                let message = format!("the window or join {name} is gone from the file, so its state would be dropped");
                edits.push(Edit { table: name.clone(), place: None, message, resets_state: true });
            }
        }

        // Where the source cannot give its rows again, an edit of a table applies from now on.
        if pipeline.source.properties().can_copy() {
            for id in comparison.new.tables.keys() {
                if !edits.iter().any(|edit| edit.table == *id)
                    && let Some(edit) = comparison.table_edit(id)
                {
                    edits.push(edit);
                }
            }
        }
        edits
    }
}

struct Comparison<'a> {
    pipeline: &'a Pipeline,
    topology: &'a Topology,
    old: &'a Fingerprints,
    new: &'a Fingerprints,
}

impl Comparison<'_> {
    fn operator_edit(&self, node: &OperatorNode) -> Option<Edit> {
        let operator = &self.pipeline.operators[node.index];
        let title = operator.title();
        let message = match self.old.states.get(&operator.name) {
            Some(old) if *old == self.new.states[&operator.name] => return None,
            Some(_) => format!("{title} or what it reads has changed, so its state would be reset"),
            None if !self.pipeline.source.properties().can_copy() => return None,
            None => {
                let input = node.inputs.iter().find(|id| self.old.tables.contains_key(id))?;
                format!("{title} is new, and would miss the earlier rows of {input}")
            }
        };
        Some(Edit { table: operator.name.clone(), place: Some(operator.place), message, resets_state: true })
    }

    fn table_edit(&self, id: &TableId) -> Option<Edit> {
        let old = self.old.tables.get(id)?;
        let new = &self.new.tables[id];
        let edit = |place, message| Edit { table: id.clone(), place: Some(place), message, resets_state: false };

        for delivery in new.deliveries.difference(&old.deliveries) {
            if let Some(sink) = self.lasting_sink(delivery) {
                let mut message =
                    format!("the {} sink would get the changes of {id} without its earlier rows", sink.key);
                if delivery.target != *id {
                    message += &format!(", as {}", delivery.target);
                }
                return Some(edit(sink.place, message));
            }
        }

        if old.rows == new.rows {
            return None;
        }
        let sink = new.deliveries.iter().find_map(|delivery| self.lasting_sink(delivery))?;
        let place = match self.topology.streams[id].origin {
            Origin::Source { transform: Some(index), .. } => self.pipeline.transforms[index].place,
            Origin::Results { operator } | Origin::Late { operator, .. } => self.pipeline.operators[operator].place,
            Origin::Source { transform: None, .. } | Origin::DeadLetters => sink.place,
        };
        Some(edit(
            place,
            format!("the rows of {id} are made in another way than those that the {} sink holds", sink.key),
        ))
    }

    /// The sink of a delivery, unless it keeps nothing that an edit could leave inconsistent.
    fn lasting_sink(&self, delivery: &Delivery) -> Option<&SinkBlock> {
        let sink = self.pipeline.sinks.iter().find(|sink| sink.key == delivery.sink)?;
        (sink.config.properties().contents != Contents::Nothing).then_some(sink)
    }
}
