//! A plan as a checkpoint holds it: what has been delivered, and how it was made. Nothing compiled is in it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{Error, Result, TableId, TableSchema};
use serde::{Deserialize, Serialize};

use super::edits::{Recipe, Recipes};
use super::shape::Shape;
use super::{Topology, Masks, Plan};
use pipeline_operators::transform::Memory;

/// Of a table before its routes. One of the source's that passes as it is, under its own id, has none.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// See [`Recipe::rows`].
    pub rows: String,
    pub memory: Memory,
    pub targets: Vec<TableId>,
    /// An operator makes it.
    pub is_made: bool,
    pub hides_columns: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StoredPlan {
    tables: Vec<Arc<TableSchema>>,
    captured: BTreeSet<TableId>,
    /// A shape that is the same as its table is left out.
    sinks: BTreeMap<String, Vec<(TableId, Option<Shape>)>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    records: Vec<(TableId, Record)>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    merged: BTreeSet<TableId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    states: Vec<(TableId, String)>,
    #[serde(default, skip_serializing_if = "Masks::is_empty")]
    masks: Masks,
}

impl StoredPlan {
    pub fn sink_keys(&self) -> impl Iterator<Item = &String> {
        self.sinks.keys()
    }

    pub fn tables_of_sink(&self, key: &str) -> impl Iterator<Item = &TableId> + use<'_> {
        self.sinks.get(key).into_iter().flatten().map(|(id, _)| id)
    }

    /// A sink that is given no new key is forgotten.
    pub fn rename_sinks(&mut self, keys: &BTreeMap<String, String>) {
        let sinks = std::mem::take(&mut self.sinks).into_iter();
        self.sinks = sinks.filter_map(|(key, shapes)| Some((keys.get(&key)?.clone(), shapes))).collect();
    }
}

impl Plan {
    pub fn restore(stored: &StoredPlan) -> Self {
        let tables: BTreeMap<_, _> = stored.tables.iter().map(|table| (table.id.clone(), table.clone())).collect();
        let shape = |(id, shape): &(TableId, Option<Shape>)| {
            Some((id.clone(), shape.clone().or_else(|| tables.get(id).map(Shape::same_as))?))
        };
        let shapes =
            stored.sinks.iter().map(|(key, shapes)| (key.clone(), shapes.iter().filter_map(shape).collect())).collect();
        let StoredPlan { captured, records, merged, states, masks, .. } = stored.clone();
        Self {
            masks,
            tables,
            captured,
            shapes,
            records: records.into_iter().collect(),
            merged,
            states: states.into_iter().collect(),
            ..Self::default()
        }
    }

    pub fn store(&self) -> StoredPlan {
        let shape = |(id, shape): (&TableId, &Shape)| {
            (id.clone(), (self.tables.get(id) != Some(&shape.output)).then(|| shape.clone()))
        };
        StoredPlan {
            tables: self.tables.values().cloned().collect(),
            captured: self.captured.clone(),
            sinks: self.shapes.iter().map(|(key, shapes)| (key.clone(), shapes.iter().map(shape).collect())).collect(),
            records: self.records.clone().into_iter().collect(),
            merged: self.merged.clone(),
            masks: self.masks.clone(),
            states: self.states.clone().into_iter().collect(),
        }
    }

    /// What a shard with this topology takes over from the former ones' plans, and the tables that those were routed to.
    pub fn inherit(formers: &[Self], topology: &Topology) -> Result<(Self, BTreeSet<TableId>)> {
        let mut plan = Self::default();
        let is_own = |id: &TableId| topology.streams.contains_key(id);
        let own = formers.iter().flat_map(Self::streams).filter(|(id, _)| is_own(id));
        // One that the routes no longer lead to here may be another shard's.
        let targets = own.flat_map(|(_, targets)| targets).filter(|id| topology.targets.contains_key(id));
        let targets: BTreeSet<TableId> = targets.cloned().collect();
        for former in formers {
            let of_targets = |(id, _): &(TableId, _)| targets.contains(id);
            plan.tables.extend(former.tables.clone().into_iter().filter(of_targets));
            plan.merged.extend(former.merged.intersection(&targets).cloned());
            plan.captured.extend(former.captured.iter().filter(|id| is_own(id)).cloned());
            plan.masks.inherit(&former.masks, is_own);
            let is_kept = |(id, record): &(TableId, Record)| {
                is_own(id) || (record.hides_columns && !former.captured.contains(id))
            };
            plan.records.extend(former.records.clone().into_iter().filter(is_kept));
            for (key, shapes) in former.shapes.clone() {
                plan.shapes.entry(key).or_default().extend(shapes.into_iter().filter(|(id, _)| targets.contains(id)));
            }
            for (name, state) in former.states.iter().filter(|(name, _)| is_own(name)) {
                if plan.states.insert(name.clone(), state.clone()).is_some_and(|other| other != *state) {
                    return Err(Error::fatal(format!(
                        "the shards ran different versions of {name}. Run them all with one file first"
                    )));
                }
            }
        }
        Ok((plan, targets))
    }

    /// Each table that it delivers or reads, with its ids after the routes.
    pub fn streams(&self) -> impl Iterator<Item = (&TableId, &[TableId])> {
        let made = self.records.iter().filter(|(_, record)| record.is_made).map(|(id, _)| id);
        self.captured
            .iter()
            .chain(made)
            .map(|id| (id, self.records.get(id).map_or(std::slice::from_ref(id), |record| &record.targets)))
    }

    pub fn recipes(&self) -> Recipes {
        let recipe = |(id, targets): (&TableId, &[TableId])| {
            let deliveries = self.shapes.iter().flat_map(|(key, shapes)| {
                targets.iter().filter(|target| shapes.contains_key(target)).map(|target| (key.clone(), target.clone()))
            });
            let rows = self.records.get(id).map(|record| record.rows.clone()).unwrap_or_default();
            (id.clone(), Recipe { rows, deliveries: deliveries.collect() })
        };
        Recipes { tables: self.streams().map(recipe).collect(), states: self.states.clone() }
    }
}
