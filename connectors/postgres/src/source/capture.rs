//! Fits this source's position, table and row buffer to the contracts of the capture loop.

use std::sync::Arc;

use pipeline_api::{
    ChangeBatch, Code, ColumnBuilder, ConstantDefault, Error, LogicalType, Result, TableId, TableNotes, TableSchema,
};
use pipeline_cdc::{CapturedTable, LogPosition, RowBuffer, RowCounts, SourceTypes};

use super::changes::{BufferedChanges, ChangeBuffer, Transaction};
use crate::catalog::{Attribute, Table};
use crate::snapshot::TableReader;
use crate::state::{PartialTransaction, Position};
use crate::types::decode;

pub type Capture = pipeline_cdc::Capture<Position, ChangeBuffer>;

impl LogPosition for Position {
    type Transaction = Transaction;
    /// The log names a table by its oid.
    type TableKey = u32;

    fn offset(&self) -> u64 {
        self.lsn.0
    }

    fn partial_rows(&self, transaction: &Transaction) -> Option<RowCounts<u32>> {
        let partial = self.partial.as_ref().filter(|partial| partial.commit == transaction.commit)?;
        Some(partial.changes.clone())
    }

    fn set_partial(&mut self, transaction: &Transaction, rows: RowCounts<u32>) {
        self.partial = Some(PartialTransaction { commit: transaction.commit, changes: rows });
    }

    fn has_partial(&self) -> bool {
        self.partial.is_some()
    }

    fn clear_partial(&mut self) {
        self.partial = None;
    }
}

impl CapturedTable for Table {
    fn schema(&self) -> &Arc<TableSchema> {
        &self.schema
    }

    fn logical_types(&self) -> Vec<Option<LogicalType>> {
        Table::logical_types(self)
    }

    fn source_types(&self) -> SourceTypes {
        SourceTypes { names: self.attributes.iter().map(Attribute::type_name).collect(), has_unsized_numeric: true }
    }

    fn identities(&self) -> Vec<u64> {
        Table::identities(self)
    }

    fn notes(&self) -> TableNotes {
        Table::notes(self)
    }

    fn awaits_resnapshot(&self) -> bool {
        self.is_retyped || self.may_have_new_values
    }

    fn renamed_to(&self) -> Option<&TableId> {
        self.renamed_to.as_ref()
    }

    fn take_is_continued(&mut self) -> bool {
        std::mem::take(&mut self.is_continued)
    }
}

impl RowBuffer for ChangeBuffer {
    type TableKey = u32;
    type Table = Table;
    type Database = TableReader;

    fn key_of(table: &Table) -> u32 {
        table.oid
    }

    fn open(table: Arc<Table>, reader: &TableReader) -> Self {
        reader.register(table.clone());
        Self::new(table)
    }

    fn table(&self) -> &Arc<Table> {
        &self.table
    }

    fn is_empty(&self) -> bool {
        ChangeBuffer::is_empty(self)
    }

    fn take_defaults(&mut self) -> Vec<ConstantDefault> {
        if self.table.defaults.is_empty() {
            return Vec::new();
        }
        let table = Arc::make_mut(&mut self.table);
        let texts = std::mem::take(&mut table.defaults);

        let mut defaults = Vec::new();
        for column in &table.schema.columns {
            let Some(text) = texts.get(&column.id) else { continue };
            let mut builder = ColumnBuilder::new(&column.ty);
            let value = decode::push(&mut builder, Some(text.as_bytes())).ok().and_then(|()| builder.finish().ok());
            defaults.push(ConstantDefault { table: table.schema.id.clone(), column: column.id, value });
        }
        defaults
    }

    /// Rows that lack a TOAST value must go through the tracker's flush, which fills it in.
    fn take_batch(&mut self, _: &TableReader) -> Result<ChangeBatch> {
        let BufferedChanges { batch, incomplete } = self.finish()?;
        if !incomplete.is_empty() {
            return Err(Error::new(Code::Internal, format!("rows of {} lack large values", batch.schema.id)));
        }
        Ok(batch)
    }
}
