//! What the capture loop knows, and lends to a reader: the position, the tables, the open transaction and the snapshot.
//!
//! **Invariant.** Each table describes itself as of the log's position. It changes only when its buffered rows have been
//! emitted, and then a checkpoint comes before its next row.
//!
//! **Crashes.** On either side of that checkpoint, a new run finds a position and a schema that belong together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use pipeline_api::section::Section;
use pipeline_api::{
    Code, ConstantDefault, CopyProgress, Error, Event, HeldBack, Output, Rename, Result, TableId, TableSchema,
    schema_changes,
};

use super::position::LogPosition;
use super::table::{CapturedTable, RowBuffer};
use super::transaction::TransactionTracker;
use crate::options::CaptureOptions;
use crate::snapshot::{Job, KeyOrder, Progress, Purpose, Settings, SinkRows, Snapshot};
use crate::type_mapping::TypeMapping;

/// What becomes of the rows that a table has when it is added.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ExistingRows {
    /// A snapshot reads them.
    Snapshot,
    /// The table has been renamed during a re-snapshot, which a sink that renames its own still needs.
    Resnapshot,
    /// They are not read, so only logged changes are emitted.
    Skip,
}

/// The state that every database source has. A source fills it while it opens, and hands it to [`crate::CaptureLoop`].
pub struct Capture<P: LogPosition, B: RowBuffer> {
    /// The reader moves this past each transaction that has ended.
    pub position: P,
    /// A reader tells this of changed schemas and of re-snapshots, and gives it the events that are not buffered.
    pub snapshot: Snapshot,
    pub(super) type_mapping: TypeMapping,
    database: Arc<B::Database>,
    buffers: BTreeMap<P::TableKey, B>,
    /// The buffers that have been lent since the last checkpoint. No other can have rows, or an amended table.
    lent: BTreeSet<P::TableKey>,
    /// The tables that were captured once. The sinks still hold their rows.
    retired: BTreeMap<TableId, B::Table>,
    /// See [`Self::note_new_values`].
    with_new_values: BTreeSet<TableId>,
    estimated_rows: BTreeMap<TableId, u64>,
    transactions: TransactionTracker<P>,
    /// A schema or the set of tables has changed since the last checkpoint.
    needs_replan: bool,
    lag: Duration,
    /// The captured tables as a checkpoint last stored them, unless one has come or gone since.
    stored_tables: Option<StoredTables<P::TableKey, B::Table>>,
    /// The retired tables as a checkpoint last stored them, unless they have changed since.
    stored_retired: Option<Section>,
}

struct StoredTables<K, T> {
    /// Holding them makes any change of one a new allocation.
    tables: BTreeMap<K, Arc<T>>,
    section: Section,
}

impl<P: LogPosition, B: RowBuffer<TableKey = P::TableKey>> Capture<P, B> {
    /// Starts at `position` with no captured table. `retired` is the field of that name in a checkpoint's details.
    pub fn new(database: Arc<B::Database>, settings: Settings, position: P, retired: Vec<B::Table>) -> Self {
        Self {
            position,
            type_mapping: settings.options.type_mapping.clone(),
            snapshot: Snapshot::new(database.clone(), settings),
            database,
            buffers: BTreeMap::new(),
            lent: BTreeSet::new(),
            retired: retired.into_iter().map(|table| (table.schema().id.clone(), table)).collect(),
            with_new_values: BTreeSet::new(),
            estimated_rows: BTreeMap::new(),
            transactions: TransactionTracker::new(),
            needs_replan: false,
            lag: Duration::ZERO,
            stored_tables: None,
            stored_retired: None,
        }
    }

    // Transactions.

    /// Opens a transaction, which has reached the reader `lag` after its commit.
    pub fn begin_transaction(&mut self, transaction: P::Transaction, lag: Duration) {
        self.transactions.begin(transaction, &self.position);
        self.lag = lag;
    }

    /// Ends the open transaction and returns it. The reader then moves [`Self::position`] past it.
    pub fn end_transaction(&mut self) -> Option<P::Transaction> {
        self.transactions.end(&mut self.position)
    }

    pub fn transaction(&self) -> Option<&P::Transaction> {
        self.transactions.open.as_ref()
    }

    pub fn transaction_mut(&mut self) -> Option<&mut P::Transaction> {
        self.transactions.open.as_mut()
    }

    /// How many of this table's next rows the reader must skip, because they were emitted before a restart.
    pub fn rows_to_skip(&self, table: &P::TableKey) -> u64 {
        self.transactions.rows_to_skip(table)
    }

    /// Counts rows of the open transaction that the reader has buffered, or skipped for [`Self::rows_to_skip`].
    pub fn count_rows(&mut self, table: &P::TableKey, rows: u64) {
        self.transactions.count_rows(table, rows);
    }

    /// The tables for which the open transaction has called [`Self::count_rows`], in order.
    pub fn counted_tables(&self) -> Vec<P::TableKey> {
        self.transactions.counted_tables()
    }

    /// Sets the lag to zero, on evidence that the server has nothing more to send.
    pub fn note_idle(&mut self) {
        self.lag = Duration::ZERO;
    }

    pub(super) fn lag(&self) -> Duration {
        self.lag
    }

    // Buffered rows.

    /// `None` if the table is not captured.
    pub fn buffer(&self, table: &P::TableKey) -> Option<&B> {
        self.buffers.get(table)
    }

    pub fn buffer_mut(&mut self, table: &P::TableKey) -> Option<&mut B> {
        if !self.lent.contains(table) {
            self.lent.insert(table.clone());
        }
        self.buffers.get_mut(table)
    }

    pub(super) fn tables_with_rows(&self) -> Vec<P::TableKey> {
        self.lent.iter().filter(|key| self.buffer(key).is_some_and(|buffer| !buffer.is_empty())).cloned().collect()
    }

    /// Passes a table's buffered rows through the snapshot to the output.
    pub async fn flush_table(&mut self, table: &P::TableKey, output: &mut dyn Output) -> Result<()> {
        let Some(buffer) = self.buffers.get_mut(table) else { return Ok(()) };
        if buffer.is_empty() {
            return Ok(());
        }
        let batch = buffer.take_batch(&self.database)?;
        tracing::trace!("a batch of {} logged changes of {}", batch.len(), batch.schema.id);
        self.snapshot.absorb(Event::Changes(batch), output).await
    }

    /// Flushes every table.
    pub async fn flush(&mut self, output: &mut dyn Output) -> Result<()> {
        for table in self.tables_with_rows() {
            self.flush_table(&table, output).await?;
        }
        Ok(())
    }

    // Tables.

    /// `None` if the table is not captured.
    pub fn table(&self, key: &P::TableKey) -> Option<&Arc<B::Table>> {
        self.buffers.get(key).map(B::table)
    }

    /// The captured tables, in the order of their keys.
    pub fn tables(&self) -> impl Iterator<Item = &Arc<B::Table>> {
        self.buffers.values().map(B::table)
    }

    pub fn tables_by_id(&self) -> BTreeMap<TableId, Arc<B::Table>> {
        self.tables().map(|table| (table.schema().id.clone(), table.clone())).collect()
    }

    pub(super) fn schema(&self, id: &TableId) -> Result<Arc<TableSchema>> {
        let schema = self.tables().map(|table| table.schema()).find(|schema| schema.id == *id);
        schema.cloned().ok_or_else(|| Error::new(Code::NotFound, format!("table {id} is not captured")).of_table(id))
    }

    pub(super) fn take_defaults(&mut self) -> Vec<ConstantDefault> {
        self.lent.extend(self.buffers.keys().cloned());
        self.buffers.values_mut().flat_map(B::take_defaults).collect()
    }

    /// Notes that a table's re-snapshot begins because DDL has given it other rows or values. No checkpoint stores this,
    /// so a crash before the replan makes that re-snapshot run in place.
    pub fn note_new_values(&mut self, id: &TableId) {
        self.with_new_values.insert(id.clone());
    }

    pub(super) fn take_altered(&mut self) -> BTreeSet<TableId> {
        let mut altered = std::mem::take(&mut self.with_new_values);
        altered.extend(self.tables().filter(|table| table.awaits_resnapshot()).map(|table| table.schema().id.clone()));
        altered
    }

    pub(super) fn take_renames(&mut self) -> Vec<Rename> {
        let rename = |(id, table): (&TableId, &mut B::Table)| {
            let is_continued = table.take_is_continued();
            Some(Rename { from: id.clone(), to: table.renamed_to().filter(|_| is_continued)?.clone() })
        };
        self.retired_mut().iter_mut().filter_map(rename).collect()
    }

    /// Whether the sinks have had a whole snapshot of this table, and no row of another table named `to`.
    pub fn can_continue(&self, from: &TableId, to: &TableId) -> bool {
        let is_free = self.retired.get(to).is_none_or(|former| former.renamed_to() == Some(from));
        is_free && self.schema(to).is_err() && !self.snapshot.is_first(from)
    }

    /// A table's schema under a new name. If it has had that name before, the rules for that name have not followed the
    /// columns that it has gained since.
    pub fn renamed_schema(&self, schema: &TableSchema, to: &TableId) -> Arc<TableSchema> {
        let renamed = TableSchema { id: to.clone(), ..schema.clone() };
        match self.retired.get(to) {
            Some(former) => renamed.with_untraced_additions(former.schema()),
            None => Arc::new(renamed),
        }
    }

    /// Whether a re-snapshot of this table is under way or waits.
    pub fn is_read_again(&self, id: &TableId) -> bool {
        self.snapshot.resnapshots().any(|own| own == id)
    }

    /// Takes a table from a checkpoint, with the progress of its snapshot if that has not ended. `stored` is the schema
    /// that the checkpoint had, from which an edit of the file may have made the table's own differ.
    pub fn restore_table(
        &mut self,
        table: B::Table,
        stored: &Arc<TableSchema>,
        progress: Option<Progress>,
    ) -> Result<()> {
        if let Some(progress) = progress {
            self.snapshot.resume(stored.clone(), progress)?;
        }
        if table.schema() != stored {
            self.snapshot.change_schema(table.schema().clone(), KeyOrder::Same)?;
        }
        self.insert_table(table);
        Ok(())
    }

    /// Starts to capture a table. If a retired table has its id, its snapshot is a re-snapshot.
    pub fn add_table(&mut self, table: B::Table, existing_rows: ExistingRows) -> Result<()> {
        self.needs_replan = true;
        let retired = self.retired_mut().remove(&table.schema().id);
        if retired.as_ref().is_some_and(|retired| retired.identities().first() != table.identities().first()) {
            self.note_new_values(&table.schema().id);
        }
        let sink_rows = match retired {
            Some(_) => SinkRows::Present,
            None => SinkRows::Absent,
        };
        let schema = table.schema().clone();
        match existing_rows {
            ExistingRows::Snapshot => self.snapshot.start(schema, sink_rows)?,
            ExistingRows::Resnapshot => self.snapshot.copy_again(schema, Job::whole(Purpose::Request))?,
            ExistingRows::Skip => {}
        }
        self.insert_table(table);
        Ok(())
    }

    /// Replaces a table whose rows have been flushed, and asks for a replan if the engine can tell the two apart. The
    /// reader must also call [`Snapshot::change_schema`] if reads under way no longer fit.
    pub fn replace_table(&mut self, old: &B::Table, table: B::Table) {
        if table.logical_types() != old.logical_types()
            || table.identities() != old.identities()
            || table.notes() != old.notes()
        {
            self.needs_replan = true;
        }
        if table.source_types().names != old.source_types().names {
            self.needs_replan = true;
        }
        if old.awaits_resnapshot() != table.awaits_resnapshot() {
            self.needs_replan = true;
        }
        if table.schema() != old.schema() {
            self.needs_replan = true;
            tracing::info!(
                "the schema of {} has changed: {}",
                table.schema().id,
                schema_changes(old.schema(), table.schema())
            );
        }
        self.insert_table(table);
    }

    /// Gives a table a new, empty buffer, and does nothing else. Its rows must have been flushed.
    pub fn insert_table(&mut self, table: B::Table) {
        let key = B::key_of(&table);
        self.stored_tables = None;
        self.buffers.insert(key, B::open(Arc::new(table), &self.database));
    }

    /// Takes a table's buffer out, and does nothing else. It is for a table that comes back at once under another key.
    pub fn remove_buffer(&mut self, table: &P::TableKey) -> Option<B> {
        self.stored_tables = None;
        self.buffers.remove(table)
    }

    /// Stops capturing a table whose rows have been flushed.
    pub fn retire_table(&mut self, table: &B::Table) {
        let id = &table.schema().id;
        match table.renamed_to() {
            Some(to) => tracing::warn!("{id} is no longer captured under that name, since it has been renamed to {to}"),
            None => tracing::warn!("{id} is no longer captured. What the sinks hold of it stays"),
        }
        self.needs_replan = true;
        self.snapshot.cancel(id);
        self.remove_buffer(&B::key_of(table));
        self.retired_mut().insert(id.clone(), table.clone());
    }

    /// The tables that were captured once. The sinks still hold their rows.
    pub fn retired(&self) -> &BTreeMap<TableId, B::Table> {
        &self.retired
    }

    fn retired_mut(&mut self) -> &mut BTreeMap<TableId, B::Table> {
        self.stored_retired = None;
        &mut self.retired
    }

    pub fn take_retired(&mut self, id: &TableId) -> Option<B::Table> {
        self.retired_mut().remove(id)
    }

    /// The tables that the file asks for by name, and that have gone on under a name which it does not select.
    pub fn lost_by_rename(&self, options: &CaptureOptions) -> Vec<HeldBack> {
        self.retired.iter().filter_map(|(id, table)| options.lost_by_rename(id, table.renamed_to()?)).collect()
    }

    /// Replaces the estimates from which the progress of snapshots is shown.
    pub fn set_estimated_rows(&mut self, estimates: BTreeMap<TableId, u64>) {
        self.estimated_rows = estimates;
    }

    pub(super) fn copies(&self) -> Vec<CopyProgress> {
        self.snapshot.copies(|id| self.estimated_rows.get(id).copied().unwrap_or(0))
    }

    // Checkpoints.

    /// Whether no record may be applied before the next checkpoint.
    pub fn needs_replan(&self) -> bool {
        self.needs_replan
    }

    /// Ends the step after this record, and makes the engine take a checkpoint and look at the tables again.
    pub fn request_replan(&mut self) {
        self.needs_replan = true;
    }

    /// The captured tables and the retired ones, as a checkpoint stores them.
    pub(super) fn sections(&mut self) -> Result<[Section; 2]> {
        let tables = match self.stored_tables.take() {
            Some(stored) if !self.has_amended_table(&stored) => stored,
            _ => StoredTables {
                tables: self.buffers.iter().map(|(key, buffer)| (key.clone(), buffer.table().clone())).collect(),
                section: Section::new(&Vec::from_iter(self.tables_by_id().values()))?,
            },
        };
        self.lent = self.tables_with_rows().into_iter().collect();
        let retired = match self.stored_retired.take() {
            Some(stored) => stored,
            None => Section::new(&Vec::from_iter(self.retired.values()))?,
        };
        Ok([self.stored_tables.insert(tables).section.clone(), self.stored_retired.insert(retired).clone()])
    }

    fn has_amended_table(&self, stored: &StoredTables<P::TableKey, B::Table>) -> bool {
        self.lent.iter().any(|key| self.table(key).map(Arc::as_ptr) != stored.tables.get(key).map(Arc::as_ptr))
    }

    /// Returns the position that a checkpoint stores. That checkpoint also answers a request for a replan.
    pub(super) fn checkpoint(&mut self) -> P {
        self.needs_replan = false;
        let mut position = self.position.clone();
        self.transactions.record_partial(&mut position);
        position
    }
}
