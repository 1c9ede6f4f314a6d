//! Keeps the captured tables in step with the log and the catalog, and emits their rows whole.
//!
//! **Invariant.** A table's buffered rows are flushed here, where their TOAST values are filled in, before the table
//! changes. [`pipeline_cdc::Capture`] says what a crash then finds.

use std::collections::HashMap;
use std::sync::Arc;

use pipeline_api::{Event, Output, Result, TableId};
use pipeline_cdc::{ExistingRows, KeyOrder, Purpose};

use super::capture::Capture;
use super::changes::BufferedChanges;
use crate::catalog::{self, CatalogTable, Excluded, Table};
use crate::client::Session;
use crate::config::{PostgresConfig, Startup};
use crate::evolve::{self, Evolved, PartitionChanges, RowProbe};
use crate::log::pgoutput::Relation;
use crate::lsn::Lsn;
use crate::snapshot::TableReader;
use crate::state::PendingRereads;
use crate::toast::{Lookahead, NewReread, ResolvedBatch, ToastResolver};
use crate::types::Types;

pub struct TableTracker {
    pub config: PostgresConfig,
    pub session: Arc<Session>,
    pub reads: Arc<TableReader>,
    pub rereads: PendingRereads,
    /// The changes that replace the placeholders so far come before this position. Only a run that ends keeps track.
    pub after_placeholders: Lsn,
    /// The oldest transaction that the slot needed at the start. It is `None` once the start's scan has been applied.
    pub stopped_at: Option<u32>,
}

/// The tables that a poll of the catalog has found, and a mark that was written after that poll.
pub struct CatalogScan {
    pub tables: Vec<CatalogTable>,
    pub mark: Lsn,
}

/// What has become of a [`CatalogScan`].
#[derive(Clone, Copy, PartialEq)]
pub enum Review {
    Applied,
    /// It takes another scan. Its tables have been altered again since, or one has been both renamed and altered.
    Incomplete,
}

impl TableTracker {
    /// Emits a table's buffered rows. Without a `lookahead`, more of their TOAST values become placeholders.
    pub async fn flush(
        &mut self,
        oid: u32,
        mut lookahead: Option<Lookahead<'_>>,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<()> {
        let Some(buffer) = capture.buffer_mut(&oid).filter(|buffer| buffer.has_incomplete_rows()) else {
            return capture.flush_table(&oid, output).await;
        };
        let BufferedChanges { batch, incomplete } = buffer.finish()?;
        let table = buffer.table.clone();
        let open_transaction = capture.transaction().map(|transaction| transaction.id);

        let mut resolver = ToastResolver::new(&self.reads, &table, batch, &incomplete, open_transaction);
        while let Some(ResolvedBatch { batch, rereads }) = resolver.next(lookahead.as_mut()).await? {
            for NewReread { key_digest, row } in rereads {
                self.rereads.entry(oid).or_default().add(key_digest, row);
            }
            if self.config.startup == Startup::Snapshot && batch.iter().any(|change| change.unknown_columns != 0) {
                self.after_placeholders = self.session.mark_log().await?;
            }
            capture.snapshot.absorb(Event::Changes(batch), output).await?;
        }
        if resolver.is_stale {
            let reason = "it was altered before some large values could be read";
            capture.snapshot.recopy(table.schema.clone(), Purpose::Repair, reason)?;
        }
        Ok(())
    }

    /// Replaces a table whose buffered rows have been emitted.
    pub fn replace(&mut self, old: &Table, evolved: Evolved, capture: &mut Capture) -> Result<()> {
        let Evolved { table, resnapshot } = evolved;
        let schema = table.schema.clone();
        let key_order = if table.has_key_order_of(old) { KeyOrder::Same } else { KeyOrder::Changed };
        let is_replaced = table.oid != old.oid;
        capture.replace_table(old, table);

        if schema != old.schema || key_order == KeyOrder::Changed {
            capture.snapshot.change_schema(schema.clone(), key_order)?;
        }
        if key_order == KeyOrder::Changed && self.rereads.remove(&old.oid).is_some() {
            let reason = "its key was altered before some large values were read";
            capture.snapshot.recopy(schema.clone(), Purpose::Repair, reason)?;
        }
        let is_append_only = self.config.capture.is_append_only(&schema.id);
        if let Some(cause) = resnapshot.filter(|cause| !(is_append_only && cause.only_changes_values)) {
            if cause.only_changes_values || is_replaced {
                capture.note_new_values(&schema.id);
            }
            capture.snapshot.recopy(schema, cause.purpose, cause.reason)?;
        }
        Ok(())
    }

    /// Gives a table the columns that a Relation message shows.
    pub async fn follow_relation(&mut self, old: &Table, relation: &Relation, capture: &mut Capture) -> Result<()> {
        let in_catalog = catalog::describe(&self.session, &self.config, &[old.oid]).await?.pop();
        let types = Types::load(&self.session, relation.columns.iter().map(|column| column.type_oid)).await?;
        self.replace(old, evolve::from_relation(old, relation, in_catalog.as_ref(), &types, &self.config)?, capture)
    }

    /// Takes over what a scan has found, now that the log has passed its mark.
    pub async fn review(
        &mut self,
        scan: &CatalogScan,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<Review> {
        let different = compare_with_catalog(&scan.tables, capture);
        let known = capture.tables_by_id();
        let current = catalog::discover(&self.session, &self.config).await?.tables;
        // A table that the scan lacks may be in the catalog all the same, and held back.
        let is_altered_again = |id| find(&scan.tables, id).is_some_and(|scanned| Some(scanned) != find(&current, id));
        if different.iter().any(is_altered_again) {
            return Ok(Review::Incomplete);
        }

        // All go before any comes back, because two tables may have swapped their names.
        let mut logged_transactions = HashMap::new();
        let mut continued = HashMap::new();
        for old in different.iter().filter_map(|id| known.get(id)) {
            if find(&scan.tables, &old.schema.id).is_none() {
                let renamed = scan.tables.iter().find_map(|found| renamed(old, found, capture));
                let renamed = renamed.filter(|table| !known.contains_key(&table.schema.id));
                let renamed = renamed.filter(|table| capture.can_continue(&old.schema.id, &table.schema.id));
                let is_read_again = capture.is_read_again(&old.schema.id);
                let existing_rows = if is_read_again { ExistingRows::Resnapshot } else { ExistingRows::Snapshot };
                self.retire(old, renamed.as_ref(), capture, output).await?;
                continued.extend(renamed.map(|table| (table.schema.id.clone(), (table, existing_rows))));
            } else if let Some(buffer) = capture.remove_buffer(&old.oid) {
                logged_transactions.insert(old.oid, buffer.transactions_since_new_leaf);
            }
        }

        let mut review = Review::Applied;
        for found in scan.tables.iter().filter(|found| different.contains(found.id())) {
            if let Some((table, existing_rows)) = continued.remove(found.id()) {
                tracing::info!("capturing renamed table {}", found.id());
                if evolve::from_catalog(&table, found, None).table != table {
                    review = Review::Incomplete;
                }
                capture.add_table(table, existing_rows)?;
                continue;
            }
            let Some(old) = known.get(found.id()) else {
                tracing::info!("capturing new table {}", found.id());
                add_table(found, Some(scan.mark), capture)?;
                continue;
            };
            let logged = logged_transactions.remove(&old.oid).unwrap_or_default();
            self.follow_catalog(old, found, &logged, capture, output).await?;
        }
        Ok(review)
    }

    /// Makes a table what the catalog shows. See [`RowProbe`] for `logged`.
    async fn follow_catalog(
        &mut self,
        old: &Table,
        found: &CatalogTable,
        logged: &[u32],
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<()> {
        let probe = RowProbe { session: &self.session, logged, stopped_at: self.stopped_at };
        let mut evolved = evolve::from_catalog(old, found, probe.find_changes(old, found).await);
        let partitions = if self.config.capture.is_append_only(found.id()) {
            evolved.resnapshot.take_if(|cause| cause.only_changes_values);
            PartitionChanges::find_added(&probe, old, found, &evolved.table).await
        } else {
            PartitionChanges::find(&probe, old, found, &evolved.table).await
        };
        if !partitions.dropped.is_empty() {
            output.emit(Event::PartitionsDropped { schema: old.schema.clone(), rows: partitions.dropped }).await?;
        }

        let schema = evolved.table.schema.clone();
        let is_read_whole = evolved.resnapshot.as_ref().is_some_and(|cause| cause.purpose == Purpose::Repair);
        self.replace(old, evolved, capture)?;
        match partitions.reason {
            Some(reason) if !is_read_whole => capture.snapshot.recopy_rows(schema, &partitions.to_read, reason),
            _ => Ok(()),
        }
    }

    /// Stops capturing a table that is no longer there under its name, and tells the engine where it has gone.
    /// `continued` is the table under its new name, if it goes on as it is.
    async fn retire(
        &self,
        old: &Table,
        continued: Option<&Table>,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<()> {
        let in_catalog = catalog::describe(&self.session, &self.config, &[old.oid]).await?.pop();
        let renamed_to = in_catalog.as_ref().map(CatalogTable::id).filter(|id| **id != old.schema.id).cloned();
        let is_continued = continued.is_some_and(|table| renamed_to.as_ref() == Some(&table.schema.id));
        capture.retire_table(&Table { renamed_to: renamed_to.clone(), is_continued, ..old.clone() });

        if in_catalog.is_none() {
            capture.snapshot.absorb(Event::Dropped(old.schema.clone()), output).await?;
        } else if let Some(to) = renamed_to.filter(|to| self.config.capture.selects(to)) {
            capture.snapshot.absorb(Event::Renamed { schema: old.schema.clone(), to }, output).await?;
        }
        Ok(())
    }
}

/// `old` under the name of `found`, if that is the same table. Its other changes follow as if they had come later, so the
/// new name must exclude no further column.
fn renamed(old: &Table, found: &CatalogTable, capture: &Capture) -> Option<Table> {
    let is_same_table = found.table.oid == old.oid;
    let was_excluded = |now: &Excluded| old.excluded.iter().any(|before| before.column.name == now.column.name);
    if !is_same_table || !found.table.excluded.iter().all(was_excluded) {
        return None;
    }
    Some(Table { schema: capture.renamed_schema(&old.schema, found.id()), ..old.clone() })
}

fn find<'a>(tables: &'a [CatalogTable], id: &TableId) -> Option<&'a Table> {
    tables.iter().find(|found| found.id() == id).map(|found| &found.table)
}

/// Starts to capture a table. With a `snapshot_mark`, its snapshot holds whatever changed before that mark.
pub fn add_table(found: &CatalogTable, snapshot_mark: Option<Lsn>, capture: &mut Capture) -> Result<()> {
    let mut table = found.table.clone();
    if let Some(retired) = capture.retired().get(found.id()) {
        table = evolve::from_catalog(retired, found, None).table;
        if retired.oid == table.oid {
            table.schema = table.schema.with_untraced_additions(&retired.schema);
        }
    }
    table.since = snapshot_mark.unwrap_or_default();
    capture.add_table(table, if snapshot_mark.is_some() { ExistingRows::Snapshot } else { ExistingRows::Skip })
}

/// Returns the tables that the catalog shows to be new, gone or different, and takes over its estimates of their rows.
pub fn compare_with_catalog(found_tables: &[CatalogTable], capture: &mut Capture) -> Vec<TableId> {
    capture.set_estimated_rows(found_tables.iter().map(|found| (found.id().clone(), found.estimated_rows())).collect());

    let mut known = capture.tables_by_id();
    let mut different = Vec::new();
    for found in found_tables {
        let is_same = known.remove(found.id()).is_some_and(|old| evolve::from_catalog(&old, found, None).table == *old);
        if !is_same {
            different.push(found.id().clone());
        }
    }
    different.extend(known.into_keys());
    different
}
