//! The source's position, table and row buffer, as the capture loop needs them.

use std::sync::Arc;

use pipeline_api::{Change, ChangeBatch, Changes, LogicalType, Op, Result, TableId, TableSchema};
use pipeline_cdc::{CapturedTable, LogPosition, Progress, RowBuffer, RowCounts};
use serde::{Deserialize, Serialize};

use super::reads::Reads;
use super::rows::to_batch;
use crate::servers::{Definition, Row};

pub type Capture = pipeline_cdc::Capture<Position, ChangeBuffer>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Position {
    pub offset: u64,
    /// How many records of the next transaction have been emitted, for each table.
    pub partial: Option<RowCounts<String>>,
}

#[derive(Serialize, Deserialize)]
pub struct Details {
    pub tables: Vec<SourceTable>,
    pub copies: Vec<(TableId, Progress)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(from = "Definition", into = "Definition")]
pub struct SourceTable {
    pub definition: Definition,
    pub schema: Arc<TableSchema>,
}

pub struct ChangeBuffer {
    table: Arc<SourceTable>,
    rows: Vec<Row>,
    changes: Vec<Change>,
}

impl LogPosition for Position {
    /// A transaction is known by its number.
    type Transaction = u64;
    type TableKey = String;

    fn offset(&self) -> u64 {
        self.offset
    }

    fn partial_rows(&self, _: &u64) -> Option<RowCounts<String>> {
        self.partial.clone()
    }

    fn set_partial(&mut self, _: &u64, rows: RowCounts<String>) {
        self.partial = Some(rows);
    }

    fn has_partial(&self) -> bool {
        self.partial.is_some()
    }

    fn clear_partial(&mut self) {
        self.partial = None;
    }
}

impl From<Definition> for SourceTable {
    fn from(definition: Definition) -> Self {
        Self { schema: definition.schema(), definition }
    }
}

impl From<SourceTable> for Definition {
    fn from(table: SourceTable) -> Self {
        table.definition
    }
}

impl CapturedTable for SourceTable {
    fn schema(&self) -> &Arc<TableSchema> {
        &self.schema
    }

    fn logical_types(&self) -> Vec<Option<LogicalType>> {
        vec![None; self.schema.columns.len()]
    }

    fn identities(&self) -> Vec<u64> {
        Vec::new()
    }

    fn awaits_resnapshot(&self) -> bool {
        false
    }

    fn renamed_to(&self) -> Option<&TableId> {
        None
    }
}

impl ChangeBuffer {
    /// The record's serial number becomes the change's time, by which the checks know it.
    pub fn push(&mut self, transaction: u64, serial: i64, old: Option<Row>, new: Option<Row>) {
        let op = match (old, new) {
            (None, _) => Op::Insert,
            (_, None) => Op::Delete,
            _ => Op::Update,
        };
        let old = old.map(|row| self.push_row(row));
        let new = new.map(|row| self.push_row(row));
        self.changes.push(Change {
            op,
            old,
            new,
            position: transaction - 1,
            transaction,
            time: serial,
            ..Change::default()
        });
    }

    fn push_row(&mut self, row: Row) -> u32 {
        self.rows.push(row);
        self.rows.len() as u32 - 1
    }
}

impl RowBuffer for ChangeBuffer {
    type TableKey = String;
    type Table = SourceTable;
    type Database = Reads;

    fn key_of(table: &SourceTable) -> String {
        table.definition.name.clone()
    }

    fn open(table: Arc<SourceTable>, reads: &Reads) -> Self {
        reads.register(&table.definition);
        Self { table, rows: Vec::new(), changes: Vec::new() }
    }

    fn table(&self) -> &Arc<SourceTable> {
        &self.table
    }

    fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    fn take_batch(&mut self, _: &Reads) -> Result<ChangeBatch> {
        let SourceTable { definition, schema } = &*self.table;
        let rows = to_batch(definition, schema, &std::mem::take(&mut self.rows))?;
        Ok(ChangeBatch { schema: schema.clone(), rows, changes: Changes::Logged(std::mem::take(&mut self.changes)) })
    }
}
