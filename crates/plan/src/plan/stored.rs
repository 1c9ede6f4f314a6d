//! A [`History`] in the form that checkpoints store. Every later release must be able to read it.
//!
//! A table's id is not a string, so it cannot be the key of a JSON object. Maps by id are stored as lists of pairs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{TableId, TableSchema};
use serde::{Deserialize, Serialize};

use super::history::{History, StreamRecord};
use super::masks::Masks;
use super::pause::Pause;
use super::sink_schema::SinkSchema;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StoredPlan {
    tables: Vec<Arc<TableSchema>>,
    captured: BTreeSet<TableId>,
    /// By a sink's key, its tables. A schema that is the same as the one in `tables` is left out.
    sinks: BTreeMap<String, Vec<(TableId, Option<SinkSchema>)>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    records: Vec<(TableId, StreamRecord)>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    merged: BTreeSet<TableId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    states: Vec<(TableId, String)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    restatable: Vec<(TableId, String)>,
    #[serde(default, skip_serializing_if = "Masks::is_empty")]
    masks: Masks,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    rebuilds: Vec<(TableId, i64)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    paused: Vec<Pause>,
}

impl StoredPlan {
    pub fn paused(&self) -> &[Pause] {
        &self.paused
    }

    pub fn sink_keys(&self) -> impl Iterator<Item = &String> {
        self.sinks.keys()
    }

    pub fn tables_of_sink(&self, key: &str) -> impl Iterator<Item = &TableId> + use<'_> {
        self.sinks.get(key).into_iter().flatten().map(|(id, _)| id)
    }

    /// Gives each sink the key that `keys` has for its present one. A sink that `keys` lacks is forgotten.
    pub fn rename_sinks(&mut self, keys: &BTreeMap<String, String>) {
        for (old_key, schemas) in std::mem::take(&mut self.sinks) {
            if let Some(new_key) = keys.get(&old_key) {
                self.sinks.insert(new_key.clone(), schemas);
            }
        }
    }
}

impl History {
    pub fn restore(stored: &StoredPlan) -> Self {
        let targets: BTreeMap<_, _> = stored.tables.iter().map(|table| (table.id.clone(), table.clone())).collect();

        let mut sink_schemas = BTreeMap::new();
        for (sink, stored_schemas) in &stored.sinks {
            let mut schemas = BTreeMap::new();
            for (id, stored_schema) in stored_schemas {
                if let Some(schema) = stored_schema.clone().or_else(|| targets.get(id).map(SinkSchema::same_as)) {
                    schemas.insert(id.clone(), schema);
                }
            }
            sink_schemas.insert(sink.clone(), schemas);
        }

        Self {
            captured: stored.captured.clone(),
            masks: stored.masks.clone(),
            paused: stored.paused.clone(),
            targets,
            merged: stored.merged.clone(),
            sink_schemas,
            records: stored.records.iter().cloned().collect(),
            states: stored.states.iter().cloned().collect(),
            restatable: stored.restatable.iter().cloned().collect(),
            rebuilds: stored.rebuilds.iter().cloned().collect(),
        }
    }

    pub fn store(&self) -> StoredPlan {
        let mut sinks = BTreeMap::new();
        for (sink, schemas) in &self.sink_schemas {
            let mut stored_schemas = Vec::new();
            for (id, schema) in schemas {
                let differs = self.targets.get(id) != Some(&schema.output);
                stored_schemas.push((id.clone(), differs.then(|| schema.clone())));
            }
            sinks.insert(sink.clone(), stored_schemas);
        }

        StoredPlan {
            tables: self.targets.values().cloned().collect(),
            captured: self.captured.clone(),
            sinks,
            records: self.records.clone().into_iter().collect(),
            merged: self.merged.clone(),
            states: self.states.clone().into_iter().collect(),
            restatable: self.restatable.clone().into_iter().collect(),
            masks: self.masks.clone(),
            paused: self.paused.clone(),
            rebuilds: self.rebuilds.clone().into_iter().collect(),
        }
    }
}
