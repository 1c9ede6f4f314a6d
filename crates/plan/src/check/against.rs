//! `validate --against`: what each edit would do to a pipeline that has been running on the old file.

use std::collections::BTreeMap;

use pipeline_api::{Node, Selector, SourceState, TableId};
use pipeline_sources::SourceBlock;

use super::changed_keys::{ChangedKey, changed_keys};
use super::finding::Finding;
use super::known_tables::KnownTables;
use crate::config::{Pipeline, SinkBlock};
use crate::plan::{Delivery, Fingerprints, Knowledge, Renewal, Topology};

const COPY: &str = "deploy it with `pipeline run FILE --on-edit copy`";

/// One version of a file.
#[derive(Clone, Copy)]
pub struct Version<'a> {
    /// The file as it was written.
    pub root: &'a Node,
    pub pipeline: &'a Pipeline,
    pub known: &'a KnownTables,
}

impl Version<'_> {
    /// The tables that this version reads. Its patterns may also match tables that only the `other` version knows.
    fn table_ids(&self, other: &Version) -> Vec<TableId> {
        let mut ids = self.known.ids.clone();
        for id in &other.known.ids {
            let is_known = self.known.ids.iter().any(|own| own.to_string().eq_ignore_ascii_case(&id.to_string()));
            if !is_known && self.pipeline.sources.selects(id) {
                ids.push(id.clone());
            }
        }
        ids
    }
}

pub fn compare(old: Version, new: Version) -> Vec<Finding> {
    let changed = changed_keys(old.root, new.root);
    if new.pipeline.source.properties().is_stateless() {
        let starts_over =
            |key: &ChangedKey| Finding::safe(format!("{key} has changed, and every run starts over"), key.place);
        return changed.iter().map(starts_over).collect();
    }

    let comparison = Comparison::new(old, new);
    if let Some(finding) = comparison.other_pipeline(&changed) {
        return vec![finding];
    }

    let mut findings = comparison.costly_edits();
    let has_costly_edits = !findings.is_empty();
    for key in &changed {
        if let Some(finding) = comparison.special_finding(key) {
            findings.push(finding);
        } else if !(has_costly_edits && comparison.may_be_costly(key)) {
            findings.push(applies_from_next_run(key));
        }
    }
    findings
}

struct Comparison<'a> {
    old: &'a Pipeline,
    new: &'a Pipeline,
    old_ids: Vec<TableId>,
    new_ids: Vec<TableId>,
    /// How much the new version knows of its tables.
    knowledge: Knowledge,
    /// The new version's topology.
    topology: Topology,
    /// By its old key, the new key of each sink that still writes to the same place.
    sink_keys: BTreeMap<String, String>,
}

impl<'a> Comparison<'a> {
    fn new(old: Version<'a>, new: Version<'a>) -> Self {
        let new_ids = new.table_ids(&old);
        Self {
            old: old.pipeline,
            new: new.pipeline,
            old_ids: old.table_ids(&new),
            knowledge: new.known.knowledge,
            topology: Topology::new(new.pipeline, &new_ids, Knowledge::Doubtful, &mut Vec::new()),
            new_ids,
            sink_keys: match_sinks(&old.pipeline.sinks, &new.pipeline.sinks),
        }
    }

    fn renewal(&self, tables: impl IntoIterator<Item = TableId>) -> Renewal {
        Renewal::requested(self.new, &self.topology, tables)
    }

    /// The old version's source whose state this one goes on from.
    fn earlier(&self, source: &SourceBlock) -> Option<&SourceBlock> {
        match self.old.sources.is_list() {
            true => self.old.sources.named(&source.name),
            false => (source.name == self.new.sources.first().name).then(|| self.old.sources.first()),
        }
    }

    /// The findings for the sources that are gone, and for the tables that come from another source or under another id.
    fn moves(&self) -> Vec<Finding> {
        let Self { old, new, topology, .. } = self;
        let mut findings = Vec::new();
        for gone in
            old.sources.blocks().iter().filter(|old| !old.name.is_empty() && new.sources.named(&old.name).is_none())
        {
            let edit = format!("source {} is gone from the file, so its position would be dropped", gone.name);
            let fix = "deploy it with `pipeline run FILE --on-edit continue`";
            findings.push(Finding::costly(edit, None, &Renewal::default(), topology, fix));
        }
        for source in new.sources.blocks() {
            if self.earlier(source).is_some_and(|earlier| earlier.prefix != source.prefix) {
                let edit =
                    format!("source {} has another `table-id.prefix`, so its tables have other ids", source.name);
                let renewal = self.renewal(self.new_ids.iter().filter(|id| source.selects(id)).cloned());
                findings.push(Finding::costly(edit, Some(source.place), &renewal, topology, COPY));
            }
        }
        for id in &self.new_ids {
            let source = new.sources.of(id);
            let has_moved = match self.earlier(source) {
                Some(earlier) if earlier.prefix != source.prefix => false,
                earlier => {
                    self.old_ids.contains(id) && earlier.is_none_or(|earlier| earlier.name != old.sources.of(id).name)
                }
            };
            if has_moved {
                let edit = format!("{id} comes from another source");
                findings.push(Finding::costly(edit, Some(source.place), &self.renewal([id.clone()]), topology, COPY));
            }
        }
        findings
    }

    /// The finding for a file that no longer goes with the old state at all.
    fn other_pipeline(&self, changed: &[ChangedKey]) -> Option<Finding> {
        let Self { old, new, topology, .. } = self;
        let is_replaced = |source: &SourceBlock| {
            self.earlier(source).is_some_and(|earlier| earlier.config.identity() != source.config.identity())
        };
        let has_other_defaults = |source: &&SourceBlock| {
            is_replaced(source) && self.earlier(source).is_some_and(|earlier| earlier.label != source.label)
        };
        if let Some(source) = new.sources.blocks().iter().find(has_other_defaults).filter(|_| old.name == new.name) {
            let edit = format!("source {} has another place in the list, and so another default slot", source.name);
            let fix = "write the name that its slot has had into its block, as `slot.name`";
            return Some(Finding::costly(edit, Some(source.place), &Renewal::default(), topology, fix));
        }
        let leaves_list = old.sources.is_list() && !new.sources.is_list();
        let (block, what) = if leaves_list || new.sources.blocks().iter().any(is_replaced) {
            ("source", "source")
        } else if old.name != new.name || old.state.to_string() != new.state.to_string() {
            ("pipeline", "name or `state.dir`")
        } else {
            return None;
        };

        let edit = format!("with another {what}, the old state is not this pipeline's");
        let place = changed.iter().find(|key| key.block == block).map(|key| key.place);
        let everything = self.renewal(topology.streams.keys().cloned());
        let fix = "undo it; or treat this as a new pipeline, with empty state and destinations";
        Some(Finding::costly(edit, place, &everything, topology, fix))
    }

    /// The edits that a run would stop at.
    fn costly_edits(&self) -> Vec<Finding> {
        let fix = if self.new.sinks.iter().any(|sink| self.has_new_warehouse(sink)) {
            "name them in `pipeline resnapshot FILE TABLE...` before the next run"
        } else {
            "deploy it with `pipeline run FILE --on-edit copy`; or with `--on-edit continue`, which copies nothing"
        };

        let mut findings = self.moves();
        for edit in self.old_fingerprints().edits(self.new, &self.topology, &SourceState::default(), false) {
            let renewal = self.renewal([edit.table]);
            findings.push(Finding::costly(edit.message, edit.place, &renewal, &self.topology, fix));
        }
        findings
    }

    /// The fingerprints of the old version, with its sinks under their new keys.
    fn old_fingerprints(&self) -> Fingerprints {
        let topology = Topology::new(self.old, &self.old_ids, Knowledge::Doubtful, &mut Vec::new());
        let mut fingerprints = Fingerprints::of(self.old, &topology);
        for fingerprint in fingerprints.tables.values_mut() {
            for delivery in std::mem::take(&mut fingerprint.deliveries) {
                if let Some(sink) = self.sink_keys.get(&delivery.sink) {
                    fingerprint.deliveries.insert(Delivery { sink: sink.clone(), ..delivery });
                }
            }
        }
        fingerprints
    }

    /// Whether a sink of the new version writes to a place that no old sink wrote to.
    fn writes_elsewhere(&self, sink: &SinkBlock) -> bool {
        !self.sink_keys.values().any(|key| *key == sink.key)
    }

    /// Whether a sink of tables has the key, and so the state, of an old sink that wrote to another place.
    fn has_new_warehouse(&self, sink: &SinkBlock) -> bool {
        let is_replaced = |old: &SinkBlock| old.key == sink.key && !self.sink_keys.contains_key(&old.key);
        sink.config.properties().marks_tables() && self.writes_elsewhere(sink) && self.old.sinks.iter().any(is_replaced)
    }

    /// Whether a changed key may be the cause of a costly edit, and so must not be called safe beside one.
    fn may_be_costly(&self, key: &ChangedKey) -> bool {
        affects_rows(key)
            || (key.block == "source" && matches!(key.key, Some("name" | "table-id.prefix")))
            || (key.block == "sink" && self.new.sinks.iter().any(|sink| self.writes_elsewhere(sink)))
    }

    /// The finding for a key whose effect the fingerprints do not show.
    fn special_finding(&self, key: &ChangedKey) -> Option<Finding> {
        if affects_rows(key) && self.knowledge == Knowledge::Literals && self.new.sources.have_patterns() {
            let edit =
                format!("{key} has changed, and only the database knows which tables the source's wildcards match");
            let fix = "commit the file that `pipeline schema FILE` writes, and each is named";
            return Some(Finding::costly(edit, Some(key.place), &Renewal::default(), &self.topology, fix));
        }
        let has_rules = !self.new.transforms.is_empty() || !self.topology.steps.is_empty();
        if key.key == Some("local-time-zone") && self.old.zone != self.new.zone && has_rules {
            let edit = format!("{key} has changed, which edits each rule that computes with a timestamp with a zone");
            return Some(Finding::costly(edit, Some(key.place), &Renewal::default(), &self.topology, COPY));
        }
        if key.block != "source" {
            return None;
        }
        match key.key? {
            "text-columns" | "treat-tinyint1-as-boolean.enabled" => Some(self.changed_column_types(key)),
            "tables" => Some(self.changed_tables(key)),
            name if name.starts_with("scan.startup.") => {
                let edit = format!("{key} has changed; tables that have been read go on from where they are");
                Some(Finding::safe(edit, key.place))
            }
            _ => None,
        }
    }

    fn changed_column_types(&self, key: &ChangedKey) -> Finding {
        let keeps_rows = |&sink: &usize| self.new.sinks[sink].config.properties().keeps_rows();
        let affected = self.topology.targets.values().filter(|target| target.sinks.iter().any(keeps_rows));
        let renewal = self.renewal(affected.flat_map(|target| target.origins.clone()));
        if renewal.tables.is_empty() {
            return applies_from_next_run(key);
        }
        let edit = format!("{key} changes the types of columns, which Iceberg must then fill anew");
        let fix = "use `pipeline resnapshot FILE TABLE` for the tables that have those columns";
        Finding::costly(edit, Some(key.place), &renewal, &self.topology, fix)
    }

    fn changed_tables(&self, key: &ChangedKey) -> Finding {
        let added = names_not_in(&self.new_ids, &self.old_ids);
        let removed = names_not_in(&self.old_ids, &self.new_ids);
        let mut edit = format!("{key} has changed");
        if !added.is_empty() {
            edit += &format!("; {added}: read from now on, with no copy of the others");
        }
        if !removed.is_empty() {
            edit += &format!("; {removed}: no longer read, and what was delivered stays");
        }
        Finding::safe(edit, key.place)
    }
}

/// Gives each old sink's key the key of the new sink that writes to the same place, wherever that stands in the file.
fn match_sinks(old_sinks: &[SinkBlock], new_sinks: &[SinkBlock]) -> BTreeMap<String, String> {
    let mut keys = BTreeMap::new();
    for new in new_sinks {
        let is_candidate =
            |old: &&SinkBlock| !keys.contains_key(&old.key) && old.config.destination() == new.config.destination();
        let candidates: Vec<&SinkBlock> = old_sinks.iter().filter(is_candidate).collect();
        let with_same_tables = candidates.iter().find(|old| table_patterns(old) == table_patterns(new));
        if let Some(old) = with_same_tables.or(candidates.first()) {
            keys.insert(old.key.clone(), new.key.clone());
        }
    }
    keys
}

fn table_patterns(sink: &SinkBlock) -> Vec<&str> {
    sink.tables.iter().flat_map(Selector::patterns).map(|pattern| pattern.text.as_str()).collect()
}

/// Whether the key has a say in how rows are made or where they go.
fn affects_rows(key: &ChangedKey) -> bool {
    match key.key {
        None => true,
        Some("tables" | "local-time-zone" | "route-mode") => key.block != "source",
        Some(_) => false,
    }
}

fn applies_from_next_run(key: &ChangedKey) -> Finding {
    Finding::safe(format!("{key} has changed, and applies from the next run on"), key.place)
}

fn names_not_in(ids: &[TableId], others: &[TableId]) -> String {
    let names: Vec<String> = ids.iter().filter(|id| !others.contains(id)).map(TableId::to_string).collect();
    names.join(", ")
}
