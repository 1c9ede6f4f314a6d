//! Fits this source's position, table and row buffer to the contracts of the capture loop.

use std::sync::Arc;

use pipeline_api::{ChangeBatch, ConstantDefault, LogicalType, Result, TableId, TableNotes, TableSchema};
use pipeline_cdc::{CapturedTable, LogPosition, RowBuffer, RowCounts, SourceTypes};

use crate::binlog::events::Start;
use crate::binlog::{ChangeBuffer, ChangeOrigin};
use crate::catalog::Table;
use crate::position::{PartialTransaction, Position};
use crate::snapshot::TableReader;
use crate::store::KeptEvents;

pub type Capture = pipeline_cdc::Capture<Position, ChangeBuffer>;

/// The transaction that the binlog is in.
pub struct Transaction {
    pub start: Start,
    pub origin: ChangeOrigin,
    /// It was emitted before a restart, or lies before the startup mode's time.
    pub is_skipped: bool,
    /// The id of an XA transaction, once its `XA END` has come.
    pub xid: Option<String>,
    /// The events of an XA transaction so far.
    pub kept: Option<KeptEvents>,
    /// Some of its logged rows do not count, and the log does not tell which.
    pub has_rolled_back_rows: bool,
}

impl Transaction {
    /// The name under which a position stores it: its GTID, or else its ordinal.
    fn name(&self) -> String {
        match &self.start.gtid {
            Some(gtid) => gtid.to_string(),
            None => self.origin.position.to_string(),
        }
    }
}

impl LogPosition for Position {
    type Transaction = Transaction;
    type TableKey = TableId;

    fn offset(&self) -> u64 {
        self.ordinal()
    }

    fn partial_rows(&self, transaction: &Transaction) -> Option<RowCounts<TableId>> {
        let partial = self.partial.as_ref().filter(|partial| partial.transaction == transaction.name())?;
        Some(partial.rows.iter().cloned().collect())
    }

    fn set_partial(&mut self, transaction: &Transaction, rows: RowCounts<TableId>) {
        self.partial = Some(PartialTransaction { transaction: transaction.name(), rows: rows.into_iter().collect() });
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
        self.logical_types()
    }

    fn source_types(&self) -> SourceTypes {
        self.source_types()
    }

    fn identities(&self) -> Vec<u64> {
        vec![self.identity()]
    }

    fn notes(&self) -> TableNotes {
        self.notes()
    }

    fn awaits_resnapshot(&self) -> bool {
        self.unreviewed.as_ref().is_some_and(|unreviewed| unreviewed.resnapshot.is_some())
    }

    fn renamed_to(&self) -> Option<&TableId> {
        self.renamed_to.as_ref()
    }

    fn take_is_continued(&mut self) -> bool {
        std::mem::take(&mut self.is_continued)
    }
}

impl RowBuffer for ChangeBuffer {
    type TableKey = TableId;
    type Table = Table;
    type Database = TableReader;

    fn key_of(table: &Table) -> TableId {
        table.schema.id.clone()
    }

    fn open(table: Arc<Table>, reads: &TableReader) -> Self {
        reads.register(table.clone());
        Self::new(table)
    }

    fn table(&self) -> &Arc<Table> {
        &self.table
    }

    fn is_empty(&self) -> bool {
        ChangeBuffer::is_empty(self)
    }

    fn take_defaults(&mut self) -> Vec<ConstantDefault> {
        if self.table.defaults.is_empty() { Vec::new() } else { Arc::make_mut(&mut self.table).take_defaults() }
    }

    fn take_batch(&mut self, reads: &TableReader) -> Result<ChangeBatch> {
        let batch = self.finish()?;
        reads.log.note_batch(&batch);
        Ok(batch)
    }
}
