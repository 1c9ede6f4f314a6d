//! Keeps the latest row of each key of one table, and so turns upserts, repeats and partial old rows into a valid history.
//!
//! **Invariant.** The store has each key's row as it was last passed on. If it is *whole*, it has seen every change that
//! the table has delivered, so a key that it lacks has no row. Otherwise a change of such a key passes as it came.
//!
//! **Crashes.** A checkpoint holds the store together with the source's position. A table that has delivered rows and has
//! no store, as after an upgrade, gets one that is not whole.

use std::sync::Arc;

use pipeline_api::{
    Change, ChangeBatch, Changes, Column, ColumnBuilder, ColumnType, Op, Result, RowError, RowsBuilder, TableId,
    TableSchema, cast,
};
use pipeline_operators::cell::{self, CellUse, CellWriter, RowWriter, put_row_cells};
use pipeline_operators::failure::Failure;
use pipeline_state::bytes::{Cursor, digest};
use pipeline_state::{SealedState, StateConfig, StateStore, StoredState, UnsyncedFile};
use serde::{Deserialize, Serialize};

/// Each key starts with this byte, and each row too, since the store takes an empty value for none.
const TAG: u8 = 1;
/// A longer key is replaced by its digest.
const MAX_KEY_BYTES: usize = 64;

/// The store as a checkpoint holds it. The field names are part of the stored format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredRows {
    pub table: TableId,
    /// The number of the one partition whose rows it has, in a shard that keeps its windows by partition.
    pub partition: Option<u32>,
    pub state: StoredState,
    is_whole: bool,
    /// Results would be wrong without it. Otherwise it only adds to what the sinks are told.
    pub is_needed: bool,
    layout: Layout,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Layout {
    /// The id and the class of each column of the key.
    key: Vec<(u32, String)>,
    /// A column that gets a type with other cells gets a new slot. Older rows have their values in its earlier ones.
    slots: Vec<Slot>,
    next_slot: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Slot {
    id: u32,
    column: u32,
    #[serde(rename = "type")]
    ty: ColumnType,
}

pub struct KeptRows {
    schema: Arc<TableSchema>,
    partition: Option<u32>,
    store: StateStore,
    is_whole: bool,
    /// A rule needs a valid history with whole old rows.
    is_needed: bool,
    layout: Layout,
    /// The table's columns with the ids of their latest slots, and then their earlier slots.
    slots: Vec<Column>,
    /// For each of those earlier slots, the index of its column.
    former_columns: Vec<usize>,
}

/// What a store is opened for.
pub struct KeptTable<'a> {
    pub schema: &'a Arc<TableSchema>,
    pub partition: Option<u32>,
    pub is_needed: bool,
    /// The table has delivered rows that a new store would lack.
    pub has_delivered: bool,
}

fn key_of(schema: &TableSchema) -> Vec<(u32, String)> {
    schema.key_columns().map(|column| (column.id, cell::class(&column.ty))).collect()
}

impl KeptRows {
    pub fn open(table: KeptTable, config: StateConfig, saved: Option<&StoredRows>) -> Result<Self> {
        let key = key_of(table.schema);
        let saved = saved.filter(|saved| saved.layout.key == key);
        let is_whole = saved.map_or(!table.has_delivered, |saved| saved.is_whole);
        if table.is_needed && !is_whole {
            let id = &table.schema.id;
            tracing::warn!(
                "the earlier rows of {id} are not known, so a record that replaces one counts as a further row. \
                 `pipeline resnapshot FILE {id}` reads them again"
            );
        }
        let mut rows = Self {
            schema: table.schema.clone(),
            partition: table.partition,
            store: StateStore::open(config, Some(TAG), saved.map(|saved| &saved.state))?,
            is_whole,
            is_needed: table.is_needed,
            layout: saved.map_or(Layout { key, ..Layout::default() }, |saved| saved.layout.clone()),
            slots: Vec::new(),
            former_columns: Vec::new(),
        };
        rows.set_schema(table.schema);
        Ok(rows)
    }

    /// An empty and whole store in place of this one, for a table whose rows all come again.
    pub fn emptied(&self, config: StateConfig) -> Result<Self> {
        let Self { partition, is_needed, .. } = *self;
        Self::open(KeptTable { schema: &self.schema, partition, is_needed, has_delivered: false }, config, None)
    }

    /// Whether it can go on with these columns.
    pub fn has_key_of(&self, schema: &TableSchema) -> bool {
        self.layout.key == key_of(schema)
    }

    pub fn set_schema(&mut self, schema: &Arc<TableSchema>) {
        let Layout { slots, next_slot, .. } = &mut self.layout;
        slots.retain(|slot| schema.columns.iter().any(|column| column.id == slot.column));
        self.slots.clear();
        for column in &schema.columns {
            match slots.iter_mut().rfind(|slot| slot.column == column.id) {
                Some(slot) if cell::class(&slot.ty) == cell::class(&column.ty) => slot.ty = column.ty.clone(),
                _ => {
                    slots.push(Slot { id: *next_slot, column: column.id, ty: column.ty.clone() });
                    *next_slot += 1;
                }
            }
            self.slots.extend(slots.iter().rfind(|slot| slot.column == column.id).map(Slot::to_column));
        }

        let formers = Vec::from_iter(slots.iter().filter(|slot| self.slots.iter().all(|latest| latest.id != slot.id)));
        let column_of = |slot: &&Slot| schema.columns.iter().position(|column| column.id == slot.column);
        self.former_columns = formers.iter().filter_map(column_of).collect();
        self.slots.extend(formers.into_iter().map(Slot::to_column));
        self.schema = schema.clone();
    }

    /// Gives each change the row that it replaces. A batch of inserts gives a change for each of them, in order.
    pub fn apply(&mut self, batch: &ChangeBatch, failures: &mut Vec<Failure>) -> Result<ChangeBatch> {
        let schema = self.schema.clone();
        let arrays = batch.rows.columns();
        let writer = RowWriter::new(&self.slots, arrays, 0..schema.columns.len());
        let key_cells = |&index: &usize| CellWriter::new(&schema.columns[index].ty, &arrays[index], CellUse::Key);
        let key_writers: Vec<CellWriter> = schema.key.iter().map(key_cells).collect();
        let stored_row = |row: u32| {
            let mut stored = vec![TAG];
            writer.write(row as usize, &mut stored);
            stored
        };

        let mut output = RowsBuilder::new(&schema);
        let mut changes = Vec::with_capacity(batch.len());
        let mut key = Vec::new();
        for change in batch.iter() {
            write_key(&key_writers, change.key_row(), &mut key);
            let mut new = change.new.map(stored_row);
            if change.unknown_columns != 0 {
                new = self.fill(new, &key, change.unknown_columns)?;
                if new.is_none() {
                    failures.push(Failure::new(batch, change, unknown_value(&schema, change)));
                    continue;
                }
            }
            let old =
                self.store.update(&key, |value| std::mem::replace(value, new.as_deref().unwrap_or_default().into()))?;

            let (change, old) = if old.is_empty() {
                let Some(change) = self.of_unknown_key(change) else { continue };
                (change, change.old.map(stored_row))
            } else {
                let op = if new.is_some() { Op::Update } else { Op::Delete };
                (Change { op, is_partial: false, may_replace: false, unknown_columns: 0, ..change }, Some(old.to_vec()))
            };
            let old = old.map(|row| self.push_row(&row, &mut output));
            changes.push(Change { old, new: new.map(|row| self.push_row(&row, &mut output)), ..change });
        }
        Ok(ChangeBatch { schema, rows: output.finish()?, changes: Changes::Logged(changes) })
    }

    /// What becomes of a change whose key has no row here.
    fn of_unknown_key(&self, change: Change) -> Option<Change> {
        match change.op {
            // A tombstone that follows a delete of its key says nothing new.
            Op::Delete if change.may_replace => None,
            _ if !self.is_whole => Some(change),
            // A sink may have the row from whoever wrote to it before.
            Op::Delete => Some(Change { precedes_read: self.is_needed, ..change }),
            Op::Update if self.is_needed => Some(Change { op: Op::Insert, old: None, ..change }),
            _ => Some(Change { may_replace: false, ..change }),
        }
    }

    /// Takes the unknown columns of a new row from the key's last one. Returns `None` if there is none.
    fn fill(&self, new: Option<Vec<u8>>, key: &[u8], unknown: u64) -> Result<Option<Vec<u8>>> {
        let old = self.store.get(key)?;
        let Some(mut filled) = new.filter(|_| !old.is_empty()) else { return Ok(None) };
        let old_cells = self.cells(&old);
        let mut old_cells = Cursor::new(&old_cells);
        for (index, slot) in self.slots[..self.schema.columns.len()].iter().enumerate() {
            let cell = cell::next(&mut old_cells);
            if unknown & Change::column_bit(index) != 0 {
                cell::put_stored_cell(slot.id, cell, &mut filled);
            }
        }
        Ok(Some(filled))
    }

    /// A cell for each of the table's columns, in its present type.
    fn cells(&self, row: &[u8]) -> Vec<u8> {
        let mut all = Vec::with_capacity(row.len());
        put_row_cells(&row[1..], &self.slots, &mut all);
        if self.former_columns.is_empty() {
            return all;
        }
        let mut cursor = Cursor::new(&all);
        let mut cells: Vec<Vec<u8>> = self.slots.iter().map(|_| cell::next(&mut cursor).to_vec()).collect();
        let formers = cells.split_off(self.schema.columns.len());
        for ((cell, slot), &column) in formers.iter().zip(&self.slots[cells.len()..]).zip(&self.former_columns) {
            if let Some(converted) = convert(cell, &slot.ty, &self.slots[column].ty) {
                cells[column] = converted;
            }
        }
        cells.concat()
    }

    /// Returns the row's number. An old value that does not fit its column's new type is NULL.
    fn push_row(&self, row: &[u8], output: &mut RowsBuilder) -> u32 {
        let cells = self.cells(row);
        let mut cells = Cursor::new(&cells);
        for (builder, column) in output.columns.iter_mut().zip(&self.schema.columns) {
            let _ = cell::push(builder, &column.ty, cell::next(&mut cells));
        }
        output.rows() as u32 - 1
    }

    pub fn checkpoint(&mut self, unsynced: &mut Vec<UnsyncedFile>) -> Result<StoredRows> {
        let SealedState { stored: state, unsynced: files } = self.store.checkpoint()?;
        unsynced.extend(files);
        let Self { partition, is_whole, is_needed, .. } = *self;
        Ok(StoredRows {
            table: self.schema.id.clone(),
            partition,
            state,
            is_whole,
            is_needed,
            layout: self.layout.clone(),
        })
    }

    /// The names of the store's files that are in use.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.store.files()
    }
}

impl Slot {
    fn to_column(&self) -> Column {
        Column::new(self.id, "", self.ty.clone(), true)
    }
}

fn write_key(columns: &[CellWriter], row: usize, key: &mut Vec<u8>) {
    key.clear();
    key.push(TAG);
    columns.iter().for_each(|column| column.write(row, key));
    if key.len() > MAX_KEY_BYTES {
        let digest = digest(key);
        key.truncate(1);
        // No cell starts with a zero.
        key.push(0);
        key.extend_from_slice(&digest);
    }
}

/// Returns `None` for NULL, and for a value that does not fit.
fn convert(cell: &[u8], from: &ColumnType, to: &ColumnType) -> Option<Vec<u8>> {
    if cell == [cell::NULL] {
        return None;
    }
    let mut builder = ColumnBuilder::new(from);
    cell::push(&mut builder, from, cell).ok()?;
    let values = cast::convert(&builder.finish().ok()?, from, to)?;
    let mut converted = Vec::new();
    CellWriter::new(to, &values, CellUse::Value).write(0, &mut converted);
    Some(converted)
}

fn unknown_value(schema: &TableSchema, change: Change) -> RowError {
    let name = &schema.columns[change.unknown_columns.trailing_zeros() as usize].name;
    let fix = "read the topic from a record that has the whole row, or give the source's table REPLICA IDENTITY FULL";
    RowError::new(change.key_row(), name, "the record has a placeholder for its value, and no earlier one has told it")
        .fix(fix)
}
