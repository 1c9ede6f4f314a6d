//! The tables that a queue's events are of. The state keeps them, since the file and the source may have changed by the
//! time that those events are delivered.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use arrow_array::RecordBatch;
use pipeline_api::journal::{Extent, Journal};
use pipeline_api::{
    ChangeMode, Condition, LogicalType, NativeType, Rebuild, Result, Retention, SinkTable, SourceName, TableId,
    TableSchema,
};
use pipeline_sources::Sources;
use serde::{Deserialize, Serialize};

use crate::stored_event::{damaged, read_rows, write_rows};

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
    #[serde(default)]
    product: Option<String>,
    database: Option<String>,
    change_mode: ChangeMode,
    keeps_deleted_rows: bool,
    #[serde(default)]
    is_append_only: bool,
    retention: Retention,
    partition_keys: Vec<String>,
    unstable_columns: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    edited_columns: Vec<String>,
    comments: BTreeMap<u32, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    native_types: BTreeMap<u32, NativeType>,
    masks: String,
    /// The ids of the columns with a default. Each value is a further frame of the file.
    defaults: Vec<u32>,
    is_renewed: bool,
    rebuild: Option<Rebuild>,
}

impl Tables {
    pub fn of(tables: &[SinkTable]) -> Self {
        Self(tables.iter().map(|table| (table.schema.id.clone(), table.once_started())).collect())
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

/// Makes a durable file of what a start is given. It holds no rename, since the engine must hear the outcome of that.
pub fn write(tables: &[SinkTable], folder: &Path) -> Result<Extent> {
    let mut journal = Journal::create(folder)?;
    journal.append(&serde_json::to_vec(&Vec::from_iter(tables.iter().map(StoredTable::of)))?)?;
    for value in tables.iter().flat_map(|table| table.defaults.values()) {
        let mut bytes = Vec::new();
        write_rows(&mut bytes, Some(RecordBatch::try_from_iter([("default", value.clone())])?))?;
        journal.append(&bytes)?;
    }
    journal.seal()
}

/// There are no tables without a file.
pub fn read(file: Option<&Extent>, folder: &Path, sources: &Sources) -> Result<Vec<SinkTable>> {
    let Some(file) = file else { return Ok(Vec::new()) };
    let mut journal = Journal::read_from(folder, file, 0)?;
    let mut next_frame = || -> Result<Vec<u8>> {
        let frame = journal.peek()?.ok_or_else(damaged)?;
        journal.pass(&frame);
        Ok(frame)
    };

    let mut tables = Vec::new();
    for stored in serde_json::from_slice::<Vec<StoredTable>>(&next_frame()?)? {
        let mut defaults = BTreeMap::new();
        for column in &stored.defaults {
            defaults.insert(*column, read_rows(&next_frame()?)?.columns().first().ok_or_else(damaged)?.clone());
        }
        tables.push(SinkTable { defaults, ..stored.restore(sources) });
    }
    Ok(tables)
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
            product: Some(table.source.product.to_owned()),
            database: table.source.database,
            change_mode: table.change_mode,
            keeps_deleted_rows: table.keeps_deleted_rows,
            is_append_only: table.is_append_only,
            retention: table.retention,
            partition_keys: table.partition_keys,
            unstable_columns: table.unstable_columns,
            edited_columns: table.edited_columns,
            comments: table.comments,
            native_types: table.native_types,
            masks: table.masks,
            defaults: table.defaults.into_keys().collect(),
            is_renewed: table.is_renewed,
            rebuild: table.rebuild,
        }
    }

    fn restore(self, sources: &Sources) -> SinkTable {
        let mut products = sources.blocks().iter().map(|source| source.properties.product);
        let product =
            products.find(|product| self.product.as_deref().is_none_or(|own| own == *product)).unwrap_or_default();
        SinkTable {
            schema: self.schema.with_logical_types(self.logical_types),
            origins: self.origins,
            origin_rows: self.origin_rows.into_iter().collect(),
            source: SourceName { product, database: self.database },
            change_mode: self.change_mode,
            keeps_deleted_rows: self.keeps_deleted_rows,
            is_append_only: self.is_append_only,
            retention: self.retention,
            partition_keys: self.partition_keys,
            unstable_columns: self.unstable_columns,
            edited_columns: self.edited_columns,
            comments: self.comments,
            native_types: self.native_types,
            defaults: BTreeMap::new(),
            renamed_from: None,
            masks: self.masks,
            is_renewed: self.is_renewed,
            rebuild: self.rebuild,
        }
    }
}
