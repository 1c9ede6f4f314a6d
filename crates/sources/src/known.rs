//! What a checkpoint holds of a source's tables, so that a run can make its plan while that source is down.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{
    ExcludedColumn, FoundTable, Identities, Inspection, LogicalType, NativeType, Notes, Source, TableId, TableNotes,
    TableSchema,
};
use serde::{Deserialize, Serialize};

/// The tables as the last plan had them, by their inner ids. Every later release must be able to read this.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Known {
    tables: Vec<KnownTable>,
    /// See [`pipeline_api::SourceState::paused`].
    pub paused: BTreeSet<TableId>,
    /// See [`pipeline_api::Resnapshot::unfinished`].
    pub unfinished: BTreeSet<TableId>,
}

#[derive(Clone, Serialize, Deserialize)]
struct KnownTable {
    schema: Arc<TableSchema>,
    /// The columns' hints, which a schema does not store.
    logical_types: Vec<Option<LogicalType>>,
    identities: Option<Vec<u64>>,
    excluded: Vec<ExcludedColumn>,
    comments: BTreeMap<u32, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    types: BTreeMap<u32, NativeType>,
}

impl Known {
    pub fn of(source: &mut dyn Source, paused: BTreeSet<TableId>) -> Self {
        let mut identities = source.identities();
        let mut notes = source.notes();
        let mut tables = Vec::new();
        for schema in source.tables() {
            let TableNotes { excluded, comments, types } = notes.remove(&schema.id).unwrap_or_default();
            let logical_types = schema.columns.iter().map(|column| column.hint.0.as_deref().cloned()).collect();
            tables.push(KnownTable {
                identities: identities.remove(&schema.id),
                schema,
                logical_types,
                excluded,
                comments,
                types,
            });
        }
        let unfinished = source.as_resnapshot().map(|snapshots| snapshots.unfinished()).unwrap_or_default();
        Self { tables, paused, unfinished }
    }

    pub fn ids(&self) -> impl Iterator<Item = &TableId> {
        self.tables.iter().map(|table| &table.schema.id)
    }

    pub fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.tables.iter().map(|table| table.schema.with_logical_types(table.logical_types.clone())).collect()
    }

    pub fn identities(&self) -> Identities {
        self.tables.iter().filter_map(|table| Some((table.schema.id.clone(), table.identities.clone()?))).collect()
    }

    pub fn notes(&self) -> Notes {
        let notes = |table: &KnownTable| TableNotes {
            excluded: table.excluded.clone(),
            comments: table.comments.clone(),
            types: table.types.clone(),
        };
        self.tables.iter().map(|table| (table.schema.id.clone(), notes(table))).collect()
    }

    /// What stands for a look at the server.
    pub fn inspection(&self) -> Inspection {
        let found = |schema| FoundTable { schema, estimated_rows: None, old_rows_fix: None };
        Inspection {
            tables: self.tables().into_iter().map(found).collect(),
            identities: self.identities(),
            notes: self.notes(),
            ..Inspection::default()
        }
    }
}
