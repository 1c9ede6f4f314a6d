//! What a pipeline has delivered, and how that was made. Nothing in here is compiled.
//!
//! **Invariant.** A history describes the rows that the sinks hold at its checkpoint. The next plan is made from it and
//! from the file, so a difference between the two is an edit.
//!
//! **Crashes.** A history counts only once its checkpoint does. After a crash the plan is made again from the last one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{Code, Column, Error, Result, TableId, TableSchema};
use pipeline_operators::transform::ColumnMemory;
use serde::{Deserialize, Serialize};

use super::awaited::Awaited;
use super::edits::{Delivery, Fingerprint, Fingerprints};
use super::masks::Masks;
use super::pause::Pause;
use super::sink_schema::SinkSchema;
use super::topology::{Knowledge, Topology};
use crate::config::{Pipeline, SinkBlock};

#[derive(Debug, Clone, Default)]
pub struct History {
    /// The source's tables.
    pub captured: BTreeSet<TableId>,
    pub masks: Masks,
    pub paused: Vec<Pause>,
    /// Every table that the routes have ever led to, as it last was.
    pub(super) targets: BTreeMap<TableId, Arc<TableSchema>>,
    /// The targets that have had several origins.
    pub(super) merged: BTreeSet<TableId>,
    /// By a sink's key, the targets as that sink has them.
    pub(super) sink_schemas: BTreeMap<String, BTreeMap<TableId, SinkSchema>>,
    pub(super) records: BTreeMap<TableId, StreamRecord>,
    /// See [`Fingerprints::states`].
    pub(super) states: BTreeMap<TableId, String>,
    /// See [`Fingerprints::restatable`].
    pub(super) restatable: BTreeMap<TableId, String>,
    /// The targets that are being rebuilt. Each has the time up to which its readers have the source's log, in
    /// microseconds since 1970.
    pub rebuilds: BTreeMap<TableId, i64>,
}

/// How a table was made and routed. A table of the source that passes unchanged, under its own id, has no record.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StreamRecord {
    /// See [`Fingerprint::rows`].
    pub rows: String,
    /// The time zone, if the rows may depend on it. That follows from the columns' types, which `rows` knows nothing of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// The state of the table's operator may depend on that zone too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_zoned_state: bool,
    /// For a table of the source, a digest of each computed column's expression.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub columns: BTreeMap<String, String>,
    pub memory: ColumnMemory,
    /// A named transform has a memory for each of its inputs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub input_memories: Vec<(TableId, ColumnMemory)>,
    /// The columns that a step reads as NULL until the log brings them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub awaited: Awaited,
    /// The inputs of a step whose watermark's column the log has yet to bring.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub awaited_times: Vec<TableId>,
    pub targets: Vec<TableId>,
    /// The pipeline makes the table, and the source does not have it.
    #[serde(rename = "is_made")]
    pub is_derived: bool,
    pub hides_columns: bool,
}

/// What a shard takes over from the former shards.
pub struct Inherited {
    pub history: History,
    /// The shard's tables after the routes, as far as the former shards have delivered them.
    pub targets: BTreeSet<TableId>,
}

/// A column that a table's transform reads by name, and whose name another column has taken.
pub struct ReplacedInput<'a> {
    pub table: &'a TableId,
    pub column: &'a str,
}

impl History {
    /// How the next topology treats a rule that matches no table.
    pub fn knowledge(&self) -> Knowledge {
        if self.targets.is_empty() { Knowledge::Complete } else { Knowledge::Running }
    }

    /// Whether the sinks have ever been given this table of the source.
    pub fn has_delivered(&self, id: &TableId) -> bool {
        self.records.contains_key(id) || self.targets.contains_key(id)
    }

    /// The tables for which [`Self::has_delivered`] holds.
    pub fn delivered(&self) -> impl Iterator<Item = &TableId> {
        self.records.keys().chain(self.targets.keys())
    }

    pub fn sink_schema(&self, sink: &SinkBlock, target: &TableId) -> Option<&SinkSchema> {
        self.sink_schemas.get(&sink.key)?.get(target)
    }

    /// Each table that is delivered or read, paired with its ids after the routes.
    pub fn streams(&self) -> impl Iterator<Item = (&TableId, &[TableId])> {
        let derived = self.records.iter().filter(|(_, record)| record.is_derived).map(|(id, _)| id);
        self.captured.iter().chain(derived).map(|id| self.stream(id))
    }

    pub(super) fn stream<'a>(&'a self, id: &'a TableId) -> (&'a TableId, &'a [TableId]) {
        (id, self.records.get(id).map_or(std::slice::from_ref(id), |record| &record.targets))
    }

    pub fn fingerprints(&self) -> Fingerprints {
        let mut tables = BTreeMap::new();
        // No re-snapshot follows a pause with a spool, so an edit during it counts as it would have before.
        let spooled = Pause::spooled(&self.paused);
        let spooled = spooled.iter().filter(|id| self.has_delivered(id)).map(|id| self.stream(id));
        for (id, targets) in self.streams().chain(spooled) {
            let mut deliveries = BTreeSet::new();
            for (sink, schemas) in &self.sink_schemas {
                for target in targets.iter().filter(|target| schemas.contains_key(target)) {
                    deliveries.insert(Delivery { sink: sink.clone(), target: target.clone() });
                }
            }
            let rows = self.records.get(id).map(|record| record.rows.clone()).unwrap_or_default();
            tables.insert(id.clone(), Fingerprint { rows, deliveries });
        }
        Fingerprints { tables, states: self.states.clone(), restatable: self.restatable.clone() }
    }

    /// The tables whose rows depend on a time zone that the pipeline no longer has, each with that zone.
    pub fn former_zones(&self, pipeline: &Pipeline) -> BTreeMap<&TableId, &str> {
        let current = pipeline.zone.to_string();
        let zones = self.records.iter().filter_map(|(id, record)| Some((id, record.zone.as_deref()?)));
        zones.filter(|(_, zone)| *zone != current).collect()
    }

    /// The fingerprints, in which the rules of [`Self::former_zones`] count as changed.
    pub fn fingerprints_for(&self, pipeline: &Pipeline) -> Fingerprints {
        let mut fingerprints = self.fingerprints();
        for id in self.former_zones(pipeline).into_keys() {
            fingerprints.outdate(id, self.records[id].has_zoned_state);
        }
        fingerprints
    }

    /// The tables whose transforms no longer read the columns that they read in `previous`. The rows that the sinks hold
    /// were computed from the old columns.
    pub fn replaced_inputs<'a>(&'a self, previous: &'a Self) -> impl Iterator<Item = ReplacedInput<'a>> {
        self.captured.intersection(&previous.captured).filter_map(|table| {
            let old = previous.records.get(table)?;
            let new = self.records.get(table)?;
            if old.rows != new.rows {
                return None;
            }
            let is_still_read =
                |column: &Column| new.memory.read.iter().any(|now| now.name == column.name && now.id == column.id);
            let replaced = old.memory.read.iter().find(|column| !is_still_read(column))?;
            Some(ReplacedInput { table, column: &replaced.name })
        })
    }

    /// The tables of the source whose key is spelt otherwise than in `previous`, in a sink that goes by that spelling.
    pub fn respelt_keys(&self, pipeline: &Pipeline, previous: &Self) -> Vec<&TableId> {
        let is_respelt_in = |sink: &SinkBlock, target: &TableId| {
            let Some((old, new)) = previous.sink_schema(sink, target).zip(self.sink_schema(sink, target)) else {
                return false;
            };
            let is_same = |(old, new): (&Column, &Column)| {
                old.name == new.name && (old.ty == new.ty || (old.ty.is_integer() && new.ty.is_integer()))
            };
            old.output.key_ids() == new.output.key_ids()
                && !old.output.key_columns().zip(new.output.key_columns()).all(is_same)
        };
        let sinks = || pipeline.sinks.iter().filter(|sink| sink.config.properties().keys_by_name);

        let captured = self.streams().filter(|(id, _)| previous.captured.contains(id));
        let respelt =
            captured.filter(|(_, targets)| targets.iter().any(|id| sinks().any(|sink| is_respelt_in(sink, id))));
        respelt.map(|(id, _)| id).collect()
    }

    /// What a shard with this topology takes over from the histories of the former shards.
    pub fn inherit(formers: &[Self], topology: &Topology) -> Result<Inherited> {
        let own_streams = formers.iter().flat_map(Self::streams).filter(|(id, _)| topology.streams.contains_key(id));
        // A target that the routes no longer lead to here may be another shard's.
        let targets: BTreeSet<TableId> = own_streams
            .flat_map(|(_, targets)| targets)
            .filter(|id| topology.targets.contains_key(id))
            .cloned()
            .collect();

        let mut history = Self::default();
        for former in formers {
            history.inherit_targets(former, &targets);
            history.inherit_streams(former, topology)?;
        }
        Ok(Inherited { history, targets })
    }

    fn inherit_targets(&mut self, former: &Self, targets: &BTreeSet<TableId>) {
        self.targets.extend(former.targets.clone().into_iter().filter(|(id, _)| targets.contains(id)));
        self.rebuilds.extend(former.rebuilds.clone().into_iter().filter(|(id, _)| targets.contains(id)));
        self.merged.extend(former.merged.intersection(targets).cloned());
        for (sink, schemas) in former.sink_schemas.clone() {
            let own = schemas.into_iter().filter(|(id, _)| targets.contains(id));
            self.sink_schemas.entry(sink).or_default().extend(own);
        }
    }

    fn inherit_streams(&mut self, former: &Self, topology: &Topology) -> Result<()> {
        let is_own = |id: &TableId| topology.streams.contains_key(id);
        self.captured.extend(former.captured.iter().filter(|id| is_own(id)).cloned());
        self.masks.inherit(&former.masks, is_own);

        for (id, record) in &former.records {
            // A masked table that the source has dropped may come back in any shard.
            if is_own(id) || (record.hides_columns && !former.captured.contains(id)) {
                self.records.insert(id.clone(), record.clone());
            }
        }

        self.restatable.extend(former.restatable.clone().into_iter().filter(|(name, _)| is_own(name)));
        for (name, state) in former.states.iter().filter(|(name, _)| is_own(name)) {
            let other_shard = self.states.insert(name.clone(), state.clone());
            if other_shard.is_some_and(|other| other != *state) {
                let message = format!("the shards ran different versions of {name}. Run them all with one file first");
                return Err(Error::new(Code::StateMismatch, message));
            }
        }
        Ok(())
    }
}
