//! `validate --against`: what each edit would do to a pipeline that has been running on the old file.

use std::collections::BTreeSet;

use pipeline_api::{Declared, Entry, Node, Place, Problem, TableId, Value, Warning};
use serde::Serialize;

use super::Known;
use crate::config::{Pipeline, SinkBlock};
use crate::plan::{Knowledge, Topology, Recipes, Renewal};

/// The blocks whose edits the recipes show.
const RULES: [&str; 5] = ["transform", "route", "watermark", "window", "join"];

#[derive(Serialize)]
pub struct Finding {
    pub edit: String,
    pub safe: bool,
    /// The source's tables that must be copied again.
    pub copies: Vec<String>,
    /// The windows and joins that lose their state.
    pub resets: Vec<String>,
    #[serde(flatten)]
    place: Option<Place>,
    #[serde(skip)]
    fix: Option<String>,
}

impl Finding {
    fn safe(edit: String, place: Option<Place>) -> Self {
        Self { edit, safe: true, copies: Vec::new(), resets: Vec::new(), place, fix: None }
    }

    fn costly(edit: String, place: Option<Place>, (renewal, topology): (&Renewal, &Topology), fix: &str) -> Self {
        let copies = renewal.copies(topology).map(TableId::to_string).collect();
        let resets = renewal.states.iter().map(TableId::to_string).collect();
        Self { edit, safe: false, copies, resets, place, fix: Some(fix.to_owned()) }
    }

    pub fn problem(&self) -> Problem {
        let list = |what: &str, names: &[String]| {
            if names.is_empty() { String::new() } else { format!(". {what} {}", names.join(", ")) }
        };
        let problem = match self.safe {
            true => Problem::note(format!("safe: {}", self.edit)),
            false => Problem::warning(
                Warning::NeedsCopy,
                format!(
                    "{}{}{}",
                    self.edit,
                    list("It needs a new copy of", &self.copies),
                    list("It resets the state of", &self.resets)
                ),
            ),
        };
        Problem { place: self.place, fix: self.fix.clone(), ..problem }
    }
}

/// A file, as it was written and as it has been read.
pub type Version<'a> = (&'a Node, &'a Pipeline, &'a Known);

pub fn compare((old_root, old, old_known): Version, (new_root, new, new_known): Version) -> Vec<Finding> {
    let ids = |pipeline: &Pipeline, own: &Known, other: &Known| {
        let takes = |id: &&TableId| matches!(pipeline.source.declared(), Declared::Patterns { tables, excluded, .. } if tables.matches(id) && !excluded.matches(id));
        let is_new = |id: &&TableId| !own.ids.iter().any(|own| own.to_string().eq_ignore_ascii_case(&id.to_string()));
        own.ids.iter().chain(other.ids.iter().filter(takes).filter(is_new)).cloned().collect::<Vec<_>>()
    };
    let old_ids = ids(old, old_known, new_known);
    let new_ids = ids(new, new_known, old_known);
    let [old_layout, topology] = [(old, &old_ids), (new, &new_ids)]
        .map(|(pipeline, ids)| Topology::new(pipeline, ids, Knowledge::Doubtful, &mut Vec::new()));
    let everything = Renewal::of(new, &topology, topology.streams.keys().cloned());
    let changed = changed_keys(old_root, new_root);
    let place_of = |block: &str| changed.iter().find(|(other, ..)| other == block).map(|(.., place)| *place);
    if new.source.is_stateless() {
        return changed
            .into_iter()
            .map(|(block, key, place)| {
                Finding::safe(format!("`{block}{key}` has changed, and every run starts over"), Some(place))
            })
            .collect();
    }
    if old.name != new.name
        || old.state.to_string() != new.state.to_string()
        || old.source.identity() != new.source.identity()
    {
        let (block, what) = if old.source.identity() == new.source.identity() {
            ("pipeline", "name or `state.dir`")
        } else {
            ("source", "source")
        };
        let fix = "undo it; or treat this as a new pipeline, with empty state and destinations";
        return vec![Finding::costly(
            format!("with another {what}, the old state is not this pipeline's"),
            place_of(block),
            (&everything, &topology),
            fix,
        )];
    }

    let mut recipes = Recipes::of(old, &old_layout);
    // A sink is known by where it writes, wherever it stands in the file.
    let mut keys = std::collections::BTreeMap::new();
    for sink in &new.sinks {
        let mut alike: Vec<_> =
            old.sinks.iter().filter(|old| old.config.destination() == sink.config.destination()).collect();
        alike.retain(|old| !keys.contains_key(&old.key));
        let patterns = |sink: &SinkBlock| {
            sink.tables
                .iter()
                .flat_map(|tables| tables.patterns())
                .map(|pattern| pattern.text.clone())
                .collect::<Vec<_>>()
        };
        let found = alike.iter().find(|old| patterns(old) == patterns(sink)).or(alike.first());
        keys.extend(found.map(|old| (old.key.clone(), sink.key.clone())));
    }
    let has_moved = |key: &String| !keys.values().any(|kept| kept == key);
    for recipe in recipes.tables.values_mut() {
        let deliveries = std::mem::take(&mut recipe.deliveries).into_iter();
        recipe.deliveries = deliveries.filter_map(|(key, target)| Some((keys.get(&key)?.clone(), target))).collect();
    }
    let has_new_warehouse = |sink: &SinkBlock| {
        let is_replaced = |old: &SinkBlock| old.key == sink.key && !keys.contains_key(&old.key);
        sink.config.marks_tables() && has_moved(&sink.key) && old.sinks.iter().any(is_replaced)
    };
    let fix = match new.sinks.iter().any(has_new_warehouse) {
        true => "name them in `pipeline resnapshot FILE TABLE...` before the next run",
        false => {
            "deploy it with `pipeline run FILE --on-edit copy`; or with `--on-edit continue`, which copies nothing"
        }
    };
    let costly = |edit: crate::plan::Edit| {
        Finding::costly(edit.message, edit.place, (&Renewal::of(new, &topology, [edit.table]), &topology), fix)
    };
    let mut findings: Vec<Finding> = recipes.edits(new, &topology).into_iter().map(costly).collect();
    let is_costly = !findings.is_empty();
    for (block, key, place) in changed {
        let bears_on_rows = RULES.contains(&block.as_str())
            || key.is_empty()
            || [".tables", ".local-time-zone", ".route-mode"].contains(&key.as_str()) && block != "source";
        let name = format!("`{block}{key}`");
        if bears_on_rows && new_known.knowledge == Knowledge::Literals && new.source.can_copy() {
            let edit =
                format!("{name} has changed, and only the database knows which tables the source's wildcards match");
            findings.push(Finding::costly(
                edit,
                Some(place),
                (&Renewal::default(), &topology),
                "commit the file that `pipeline schema FILE` writes, and each is named",
            ));
        } else if block == "source" && [".text-columns", ".treat-tinyint1-as-boolean.enabled"].contains(&key.as_str()) {
            let typed = topology
                .targets
                .values()
                .filter(|target| target.sinks.iter().any(|&sink| new.sinks[sink].config.keeps_rows()));
            let renewal = Renewal::of(new, &topology, typed.flat_map(|target| target.origins.clone()));
            findings.push(match renewal.tables.is_empty() {
                true => Finding::safe(format!("{name} has changed, and applies from the next run on"), Some(place)),
                false => Finding::costly(
                    format!("{name} changes the types of columns, which Iceberg must then fill anew"),
                    Some(place),
                    (&renewal, &topology),
                    "use `pipeline resnapshot FILE TABLE` for the tables that have those columns",
                ),
            });
        } else if block == "source" && key.starts_with(".scan.startup.") {
            findings.push(Finding::safe(
                format!("{name} has changed; tables that have been read go on from where they are"),
                Some(place),
            ));
        } else if block == "source" && key == ".tables" {
            let names = |ids: &[TableId], others: &[TableId]| {
                ids.iter().filter(|id| !others.contains(id)).map(TableId::to_string).collect::<Vec<_>>().join(", ")
            };
            let parts = [
                (names(&new_ids, &old_ids), "read from now on, with no copy of the others"),
                (names(&old_ids, &new_ids), "no longer read, and what was delivered stays"),
            ];
            let parts: String = parts
                .iter()
                .filter(|(names, _)| !names.is_empty())
                .map(|(names, fate)| format!("; {names}: {fate}"))
                .collect();
            findings.push(Finding::safe(format!("{name} has changed{parts}"), Some(place)));
        } else if !(is_costly
            && (bears_on_rows || (block == "sink" && new.sinks.iter().any(|sink| has_moved(&sink.key)))))
        {
            findings.push(Finding::safe(format!("{name} has changed, and applies from the next run on"), Some(place)));
        }
    }
    findings
}

fn entries(node: Option<&Node>) -> &[Entry] {
    if let Some(Value::Map(entries)) = node.map(|node| &node.value) { entries } else { &[] }
}

fn is_same(a: Option<&Node>, b: Option<&Node>) -> bool {
    match (a.map(|node| &node.value), b.map(|node| &node.value)) {
        (None | Some(Value::Empty), None | Some(Value::Empty)) => true,
        (Some(Value::Text { text: a, .. }), Some(Value::Text { text: b, .. })) => a == b,
        (Some(Value::List(a)), Some(Value::List(b))) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(Some(a), Some(b)))
        }
        (Some(Value::Map(_)), Some(Value::Map(_))) => differences(a, b).is_empty(),
        _ => false,
    }
}

/// The keys of two maps whose values differ, each with both values.
fn differences<'a>(old: Option<&'a Node>, new: Option<&'a Node>) -> Vec<(&'a str, Option<&'a Node>, Option<&'a Node>)> {
    let keys: BTreeSet<&str> = entries(old).iter().chain(entries(new)).map(|entry| entry.key.as_str()).collect();
    let get = |map, key: &str| entries(map).iter().find(|entry| entry.key == key).map(|entry| &entry.node);
    keys.into_iter()
        .map(|key| (key, get(old, key), get(new, key)))
        .filter(|(_, old, new)| !is_same(*old, *new))
        .collect()
}

/// A block, a dot and a key of it or else nothing, and their place in the new file.
fn changed_keys(old_root: &Node, new_root: &Node) -> Vec<(String, String, Place)> {
    let mut changed = Vec::new();
    for (block, old, new) in differences(Some(old_root), Some(new_root)) {
        let ([old_items, new_items], place) =
            ([old, new].map(|node| node.map_or(&[][..], Node::items)), new.unwrap_or(new_root).place);
        if RULES.contains(&block) || (block != "pipeline" && old_items.len() != new_items.len()) {
            changed.push((block.to_owned(), String::new(), place));
            continue;
        }
        for index in 0..old_items.len().max(new_items.len()) {
            let keys = differences(old_items.get(index), new_items.get(index));
            changed.extend(
                keys.into_iter()
                    .map(|(key, _, new)| (block.to_owned(), format!(".{key}"), new.map_or(place, |node| node.place))),
            );
        }
    }
    changed
}
