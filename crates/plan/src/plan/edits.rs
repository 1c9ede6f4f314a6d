//! What an edit of the file does to the tables that have been delivered, and to operators' state.
//!
//! `run` compares the file with the stored history, and `validate --against` compares it with another file.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::{Contents, Declared, Place, SourceState, TableId, TableSchema};

use super::digest::digest;
use super::history::History;
use super::topology::{BranchNode, OperatorNode, Origin, Step, Topology};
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
    /// The same for some operators, without the rules of which an edit only makes them give their results again.
    pub restatable: BTreeMap<TableId, String>,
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

/// The digest of a rule's text, which includes the time zone if that text speaks of one. Checkpoints store it, so the test
/// must never change. [`History::former_zones`] covers the other rules that depend on the zone.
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
        for step in &topology.steps {
            let inputs = topology.inputs_of(*step);
            match *step {
                Step::Operator(index) => fingerprints.add_operator(pipeline, topology, index, inputs),
                Step::Branch(index) => fingerprints.add_branch(pipeline, topology, index, inputs),
            }
        }
        fingerprints
    }

    /// A union's inputs come and go with no edit, so only the rules that make them count, and not their names.
    fn add_branch(&mut self, pipeline: &Pipeline, topology: &Topology, index: usize, inputs: &[TableId]) {
        let rule = &pipeline.branches[index];
        let input_rows = inputs.iter().filter_map(|id| self.tables.get(id)).map(|input| input.rows.as_str());
        let input_rows = BTreeSet::from_iter(input_rows.filter(|rows| !rows.is_empty()));
        let rows = zoned_digest(pipeline, format!("{};{}", rule.recipe(), Vec::from_iter(input_rows).join(",")));
        self.add_table(pipeline, topology, &rule.name, rows);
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
    fn add_operator(&mut self, pipeline: &Pipeline, topology: &Topology, index: usize, inputs: &[TableId]) {
        let operator = &pipeline.operators[index];
        let mut read = String::new();
        for (id, input) in inputs.iter().zip(&operator.inputs) {
            let time_column = match topology.streams[id].origin.watermark() {
                Some(rule) if operator.takes_event_time() => pipeline.watermarks[rule].column.to_lowercase(),
                _ => String::new(),
            };
            let input_rows = self.tables.get(id).map(|input| input.rows.clone()).unwrap_or_default();
            read += &format!(";{};{time_column};{input_rows}", id.to_string().to_lowercase());
            if let Some(late_table) = &input.late_table {
                self.add_table(pipeline, topology, late_table, input_rows);
            }
        }

        // A step that reads the results would need the old ones taken back.
        if let Some(recipe) = operator.restatable_recipe().filter(|_| !topology.streams[&operator.name].is_read()) {
            self.restatable.insert(operator.name.clone(), zoned_digest(pipeline, recipe + &read));
        }
        let state = zoned_digest(pipeline, operator.state_recipe() + &read);
        let rows = zoned_digest(pipeline, format!("{state};{}", operator.results_recipe()));
        self.add_table(pipeline, topology, &operator.name, rows);
        self.states.insert(operator.name.clone(), state);
    }

    /// Makes the rules of a table's rows count as changed, and perhaps those of its operator's state.
    pub(super) fn outdate(&mut self, id: &TableId, outdates_state: bool) {
        const OUTDATED: &str = "outdated";
        self.tables.entry(id.clone()).and_modify(|table| table.rows = OUTDATED.to_owned());
        if outdates_state {
            self.restatable.remove(id);
        }
        // The state's digest of an operator that can give its results again covers the rules of those too.
        if outdates_state || self.restatable.contains_key(id) {
            self.states.entry(id.clone()).and_modify(|state| *state = OUTDATED.to_owned());
        }
    }

    /// The operators that keep their state through the edits that lead to the file, and must give their results again.
    pub fn restated(&self, pipeline: &Pipeline, topology: &Topology) -> BTreeSet<TableId> {
        let new = Self::of(pipeline, topology);
        new.states.keys().filter(|name| self.is_restated(&new, name)).cloned().collect()
    }

    fn is_restated(&self, new: &Self, name: &TableId) -> bool {
        let is_kept = self.restatable.get(name).is_some_and(|old| new.restatable.get(name) == Some(old));
        is_kept && self.states.get(name) != new.states.get(name)
    }

    /// The edits that lead from these fingerprints to the file, which has this topology. With `replays`, the user wants
    /// the source's log to be read again for an edit that would otherwise apply from now on.
    pub fn edits(&self, pipeline: &Pipeline, topology: &Topology, saved: &SourceState, replays: bool) -> Vec<Edit> {
        let retracting = pipeline.source.as_replay().map(|replay| replay.retracting_tables(saved));
        let comparison =
            Comparison { pipeline, topology, old: self, new: &Self::of(pipeline, topology), replays, retracting };
        let mut edits: Vec<Edit> =
            topology.operators.iter().filter_map(|node| comparison.operator_edit(node)).collect();

        for name in self.states.keys() {
            if !pipeline.operators.iter().any(|operator| operator.name == *name) {
                let message = format!("the window or join {name} is gone from the file, so its state would be dropped");
                edits.push(Edit { table: name.clone(), place: None, message, resets_state: true });
            }
        }

        let branches = topology.branches.iter().filter(|node| comparison.can_copy(&node.name));
        edits.extend(branches.filter_map(|node| comparison.new_branch(node)));
        for id in comparison.new.tables.keys() {
            // Where the source takes no snapshot, an edit applies from now on, unless a change would then miss its row.
            let edit = match comparison.can_copy(id) {
                true => comparison.new_delivery(id).or_else(|| comparison.changed_rows(id)),
                false => comparison.changed_rows(id).filter(|_| comparison.retracts(id)),
            };
            if edits.iter().all(|edit| edit.table != *id) {
                edits.extend(edit);
            }
        }
        edits
    }
}

impl History {
    /// An edit for each declared table with no key that has gained a column. Its changes find their rows by all values.
    pub fn widened_tables(&self, pipeline: &Pipeline, topology: &Topology, saved: &SourceState) -> Vec<Edit> {
        let (Some(replay), Declared::Tables(tables)) = (pipeline.source.as_replay(), pipeline.source.declared()) else {
            return Vec::new();
        };
        let edit = |table: &TableSchema| {
            let id = &table.id;
            let rule = topology.streams.get(id)?.origin.transform().map(|index| &pipeline.transforms[index].rule);
            let old = self.targets.get(self.stream(id).1.first()?).filter(|old| old.key.is_empty())?;
            let mut passed = table.names().filter(|name| rule.is_none_or(|rule| rule.has_star_for(name)));
            let added = passed.find(|name| old.names().all(|old| old.to_lowercase() != name.to_lowercase()))?;
            let message = format!("{id} has no key and a new column {added}, so a change would miss its earlier row");
            Some(Edit { table: id.clone(), place: None, message, resets_state: false })
        };
        let retracting = replay.retracting_tables(saved);
        let keyless = tables.iter().filter(|table| table.key.is_empty() && retracting.contains(&table.id));
        keyless.filter_map(|table| edit(table)).collect()
    }
}

struct Comparison<'a> {
    pipeline: &'a Pipeline,
    topology: &'a Topology,
    old: &'a Fingerprints,
    new: &'a Fingerprints,
    replays: bool,
    /// See [`pipeline_api::SourceReplay::retracting_tables`]. This is `None` if the log cannot be read again.
    retracting: Option<BTreeSet<TableId>>,
}

impl Comparison<'_> {
    /// Whether the sinks or the steps have had earlier rows of the table which they can be given again.
    fn can_copy(&self, id: &TableId) -> bool {
        let sources = self.topology.sources_of(self.pipeline, id);
        sources.iter().any(|source| source.properties.can_copy() || (self.replays && source.can_replay()))
    }

    fn is_replayed(&self, id: &TableId) -> bool {
        self.replays && self.topology.sources_of(self.pipeline, id).iter().any(|source| source.can_replay())
    }

    fn operator_edit(&self, node: &OperatorNode) -> Option<Edit> {
        let operator = &self.pipeline.operators[node.index];
        let title = operator.title();
        let message = match self.old.states.get(&operator.name) {
            Some(old) if *old == self.new.states[&operator.name] => return None,
            Some(_) if self.old.is_restated(self.new, &operator.name) => return None,
            Some(_) => format!("{title} or what it reads has changed, so its state would be reset"),
            None if !self.can_copy(&operator.name) => return None,
            None => {
                let input = node.inputs.iter().find(|id| self.old.tables.contains_key(id) && self.can_copy(id))?;
                format!("{title} is new, and would miss the earlier rows of {input}")
            }
        };
        Some(Edit { table: operator.name.clone(), place: Some(operator.place), message, resets_state: true })
    }

    fn new_branch(&self, node: &BranchNode) -> Option<Edit> {
        let rule = &self.pipeline.branches[node.index];
        let is_new = !self.old.tables.contains_key(&node.name);
        let input = node.inputs.iter().find(|id| is_new && self.old.tables.contains_key(id))?;
        let message = format!("{} is new, and would miss the earlier rows of {input}", rule.title());
        Some(Edit { table: node.name.clone(), place: Some(rule.name_place), message, resets_state: false })
    }

    /// Whether an edit of only an operator's results needs no earlier row again.
    fn keeps_results(&self, id: &TableId) -> bool {
        let Origin::Results { operator } = self.topology.streams[id].origin else { return false };
        let is_restated = self.old.is_restated(self.new, id);
        let keeps_state = is_restated || self.old.states.get(id) == self.new.states.get(id);
        (self.is_replayed(id) && keeps_state) || (is_restated && self.pipeline.operators[operator].is_recomputable())
    }

    /// Whether a transform that makes the table is given rows to take back, from a log that can be read again.
    fn retracts(&self, id: &TableId) -> bool {
        let Some(retracting) = &self.retracting else { return false };
        let is_result = |input: &TableId| matches!(self.topology.streams[input].origin, Origin::Results { .. });
        match self.topology.branch(id) {
            Some(node) => node.inputs.iter().any(|input| is_result(input) || self.retracts(input)),
            None => retracting.contains(id),
        }
    }

    fn new_delivery(&self, id: &TableId) -> Option<Edit> {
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
        None
    }

    fn changed_rows(&self, id: &TableId) -> Option<Edit> {
        let old = self.old.tables.get(id)?;
        let new = &self.new.tables[id];
        if old.rows == new.rows || self.keeps_results(id) {
            return None;
        }
        let sink = new.deliveries.iter().find_map(|delivery| self.lasting_sink(delivery))?;
        let place = match self.topology.streams[id].origin {
            Origin::Source { transform: Some(index), .. } => self.pipeline.transforms[index].place,
            Origin::Results { operator } | Origin::Late { operator, .. } => self.pipeline.operators[operator].place,
            Origin::Branch { branch, .. } => self.pipeline.branches[branch].place,
            Origin::Source { transform: None, .. } | Origin::DeadLetters => sink.place,
        };
        let message = format!("the rows of {id} are made in another way than those that the {} sink holds", sink.key);
        Some(Edit { table: id.clone(), place: Some(place), message, resets_state: false })
    }

    /// The sink of a delivery, unless it keeps nothing that an edit could leave inconsistent.
    fn lasting_sink(&self, delivery: &Delivery) -> Option<&SinkBlock> {
        let sink = self.pipeline.sinks.iter().find(|sink| sink.key == delivery.sink)?;
        (sink.config.properties().contents != Contents::Nothing).then_some(sink)
    }
}
