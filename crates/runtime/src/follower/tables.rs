//! The tables that a queue's events are of. The state keeps them, since the file and the source may have changed by the
//! time that those events are delivered.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use pipeline_api::journal::{Extent, Journal};
use pipeline_api::{
    ChangeMode, Condition, LogicalType, Rebuild, Result, Retention, SinkTable, SourceName, TableId, TableSchema,
};
use serde::{Deserialize, Serialize};

use crate::stored_event::damaged;

/// Each table is as it is [once started](SinkTable::once_started).
#[derive(Default)]
pub struct Tables(BTreeMap<TableId, SinkTable>);

/// Every later release must be able to read this. [`SinkTable`] documents the fields.
#[derive(Serialize, Deserialize)]
struct StoredTable {
    schema: Arc<TableSchema>,
    /// The columns' hints, which a schema does not store.
    logical_types: Vec<Option<LogicalType>>,
    origins: Vec<TableId>,
    origin_rows: Vec<(TableId, Vec<Condition>)>,
    database: Option<String>,
    change_mode: ChangeMode,
    keeps_deleted_rows: bool,
    retention: Retention,
    partition_keys: Vec<String>,
    unstable_columns: Vec<String>,
    comments: BTreeMap<u32, String>,
    masks: String,
    is_rebuilt: bool,
}

impl Tables {
    pub fn of(tables: &[SinkTable]) -> Self {
        Self(tables.iter().map(|table| (table.schema.id.clone(), table.once_started())).collect())
    }

    pub fn read(folder: &Path, file: &Extent, product: &'static str) -> Result<Self> {
        let bytes = Journal::read_from(folder, file, 0)?.peek()?.ok_or_else(damaged)?;
        let stored: Vec<StoredTable> = serde_json::from_slice(&bytes)?;
        Ok(Self(stored.into_iter().map(|table| (table.schema.id.clone(), table.restore(product))).collect()))
    }

    /// Makes a durable file.
    pub fn write(&self, folder: &Path) -> Result<Extent> {
        let mut journal = Journal::create(folder)?;
        journal.append(&serde_json::to_vec(&Vec::from_iter(self.iter().map(StoredTable::of)))?)?;
        journal.seal()
    }

    /// Whether a start with `tables` would change nothing.
    pub fn are(&self, tables: &[SinkTable]) -> bool {
        let is_same = |table: &SinkTable| {
            let own = self.get(&table.schema.id);
            own.is_some_and(|own| own == table && logical_types(&own.schema) == logical_types(&table.schema))
        };
        tables.len() == self.0.len() && tables.iter().all(is_same)
    }

    pub fn iter(&self) -> impl Iterator<Item = &SinkTable> {
        self.0.values()
    }

    pub fn get(&self, id: &TableId) -> Option<&SinkTable> {
        self.0.get(id)
    }

    pub fn schema(&self, id: &TableId) -> Option<&Arc<TableSchema>> {
        self.get(id).map(|table| &table.schema)
    }
}

fn logical_types(schema: &TableSchema) -> Vec<Option<LogicalType>> {
    schema.columns.iter().map(|column| column.hint.0.as_deref().cloned()).collect()
}

impl StoredTable {
    fn of(table: &SinkTable) -> Self {
        let table = table.clone();
        Self {
            logical_types: logical_types(&table.schema),
            schema: table.schema,
            origins: table.origins,
            origin_rows: table.origin_rows.into_iter().collect(),
            database: table.source.database,
            change_mode: table.change_mode,
            keeps_deleted_rows: table.keeps_deleted_rows,
            retention: table.retention,
            partition_keys: table.partition_keys,
            unstable_columns: table.unstable_columns,
            comments: table.comments,
            masks: table.masks,
            is_rebuilt: table.rebuild.is_some(),
        }
    }

    fn restore(self, product: &'static str) -> SinkTable {
        SinkTable {
            schema: self.schema.with_logical_types(self.logical_types),
            origins: self.origins,
            origin_rows: self.origin_rows.into_iter().collect(),
            source: SourceName { product, database: self.database },
            change_mode: self.change_mode,
            keeps_deleted_rows: self.keeps_deleted_rows,
            retention: self.retention,
            partition_keys: self.partition_keys,
            unstable_columns: self.unstable_columns,
            comments: self.comments,
            defaults: BTreeMap::new(),
            renamed_from: None,
            masks: self.masks,
            is_renewed: false,
            rebuild: self.is_rebuilt.then_some(Rebuild::Continued),
        }
    }
}
