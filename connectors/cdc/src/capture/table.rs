//! The contracts of a source's own types for a table and for its buffered rows.

use std::sync::Arc;

use pipeline_api::{ChangeBatch, ConstantDefault, LogicalType, Result, TableId, TableNotes, TableSchema};
use serde::Serialize;

use crate::database::Database;
use crate::type_mapping::{SourceTypes, TypeMapping};

/// What a source knows of one table as of the log's position. Checkpoints store it.
pub trait CapturedTable: Clone + Serialize + Send + Sync + 'static {
    /// The schema that the table's batches have.
    fn schema(&self) -> &Arc<TableSchema>;

    /// The logical type of each column, in the schema's order. A change of these causes a replan.
    fn logical_types(&self) -> Vec<Option<LogicalType>>;

    /// What `type-mapping` goes by. A change of the names causes a replan.
    fn source_types(&self) -> SourceTypes {
        SourceTypes::default()
    }

    /// The schema that the engine is told of.
    fn declared_schema(&self, mapping: &TypeMapping) -> Arc<TableSchema> {
        mapping.apply(self.schema().with_logical_types(self.logical_types()), &self.source_types())
    }

    /// The table's entry in [`pipeline_api::Identities`]. A change of it causes a replan.
    fn identities(&self) -> Vec<u64>;

    /// A change of these causes a replan.
    fn notes(&self) -> TableNotes {
        TableNotes::default()
    }

    /// Whether the log has shown a change that will probably call for a re-snapshot, once the catalog has been read.
    fn awaits_resnapshot(&self) -> bool;

    /// The new name of a table that was retired because it has been renamed.
    fn renamed_to(&self) -> Option<&TableId>;

    /// Whether that name is due for [`pipeline_api::Resnapshot::take_renames`]. It returns `true` only once.
    fn take_is_continued(&mut self) -> bool {
        false
    }
}

/// Gathers one table's logged rows into a batch. The reader adds rows by the type's own methods, and the loop decides
/// when the batch is emitted.
pub trait RowBuffer: Send + 'static {
    /// The same type as [`crate::LogPosition::TableKey`].
    type TableKey;
    type Table: CapturedTable;
    type Database: Database;

    /// How the log names this table.
    fn key_of(table: &Self::Table) -> Self::TableKey;

    /// Makes an empty buffer, whenever a table is added or replaced. If the database's reads need more of a table than
    /// its schema, this is the place to hand it to them.
    fn open(table: Arc<Self::Table>, database: &Self::Database) -> Self;

    fn table(&self) -> &Arc<Self::Table>;

    fn is_empty(&self) -> bool;

    /// Takes the table's part of [`pipeline_api::Resnapshot::take_defaults`], which checkpoints store until then.
    fn take_defaults(&mut self) -> Vec<ConstantDefault> {
        Vec::new()
    }

    /// Takes all rows, as [`pipeline_api::Changes::Logged`] in the log's order. An update that changes the key must be a
    /// delete and an insert. It is never called on an empty buffer, and the batch goes to the snapshot next.
    fn take_batch(&mut self, database: &Self::Database) -> Result<ChangeBatch>;
}
