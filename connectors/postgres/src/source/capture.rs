//! The captured tables, and how each follows its changes of schema.
//!
//! **Invariant.** Each [`Table`] describes its table as of the log's position. It changes only when its collected rows have
//! been emitted, and then a checkpoint comes before its next row. A crash on either side of that checkpoint finds a
//! position and a schema that belong together.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ahash::AHashMap;
use pipeline_api::{Code, Error, Event, Output, Result, TableId, TableSchema};
use pipeline_cdc::{Purpose, Snapshot};

use super::changes::{BufferedChanges, ChangeBuffer};
use crate::catalog::{self, CatalogTable, Table};
use crate::client::Session;
use crate::config::{PostgresConfig, Startup};
use crate::evolve::{self, Evolved, unlogged};
use crate::log::pgoutput::{Relation, RelationColumn};
use crate::lsn::Lsn;
use crate::snapshot::TableReader;
use crate::state::PendingRereads;
use crate::toast::{Lookahead, NewReread, ResolvedBatch, ToastResolver};
use crate::types::Types;

pub struct Capture {
    pub config: PostgresConfig,
    pub session: Arc<Session>,
    pub reads: Arc<TableReader>,
    pub snapshot: Snapshot,
    /// By oid.
    pub tables: AHashMap<u32, ChangeBuffer>,
    pub retired: BTreeMap<TableId, Table>,
    pub estimates: HashMap<TableId, u64>,
    /// A schema or the set of tables has changed since the last checkpoint.
    pub has_changed: bool,
    pub rereads: PendingRereads,
    /// The changes that replace the placeholders so far come before this position. Only a run that ends keeps track.
    pub after_placeholders: Lsn,
    /// The transaction that the log is in.
    pub open_transaction: Option<u32>,
}

impl Capture {
    pub fn insert(&mut self, table: Table) {
        let table = Arc::new(table);
        self.reads.register(table.clone());
        self.tables.insert(table.oid, ChangeBuffer::new(table));
    }

    /// In order of their ids.
    pub fn sorted(&self) -> BTreeMap<TableId, Arc<Table>> {
        self.tables.values().map(|collector| (collector.table.schema.id.clone(), collector.table.clone())).collect()
    }

    pub fn schema(&self, id: &TableId) -> Result<Arc<TableSchema>> {
        let mut schemas = self.tables.values().map(|collector| &collector.table.schema);
        schemas
            .find(|schema| schema.id == *id)
            .cloned()
            .ok_or_else(|| Error::new(Code::NotFound, format!("table {id} is not captured")).of_table(id))
    }

    /// Whether a partition is new to the table `root`, which may have taken it from one with rules of its own.
    pub fn has_moved_partition(&self, root: u32, partition: u32) -> bool {
        let has_it = |table: &Table| table.leaves.contains_key(&partition) || table.new_leaves.contains(&partition);
        let is_new = self.tables.get(&root).is_some_and(|collector| !has_it(&collector.table));
        let mut others = self.tables.values().map(|collector| &*collector.table).chain(self.retired.values());
        is_new && others.any(has_it)
    }

    /// Changes what is known of a table beside its schema. Its collected rows stay.
    pub fn amend(&mut self, oid: u32, change: impl FnOnce(&mut Table)) {
        if let Some(collector) = self.tables.get_mut(&oid) {
            change(Arc::make_mut(&mut collector.table));
        }
    }

    /// Emits a table's collected rows.
    pub async fn flush(&mut self, oid: u32, output: &mut dyn Output) -> Result<()> {
        self.flush_looking_ahead(oid, None, output).await
    }

    pub async fn flush_looking_ahead(
        &mut self,
        oid: u32,
        mut lookahead: Option<Lookahead<'_>>,
        output: &mut dyn Output,
    ) -> Result<()> {
        let Some(collector) = self.tables.get_mut(&oid).filter(|collector| !collector.is_empty()) else {
            return Ok(());
        };
        let BufferedChanges { batch, incomplete } = collector.finish()?;
        let table = collector.table.clone();
        if incomplete.is_empty() {
            return self.snapshot.absorb(Event::Changes(batch), output).await;
        }
        let mut filler = ToastResolver::new(&self.reads, &table, batch, &incomplete, self.open_transaction);
        while let Some(ResolvedBatch { batch, rereads }) = filler.next(lookahead.as_mut()).await? {
            for NewReread { key_digest, row } in rereads {
                self.rereads.entry(oid).or_default().add(key_digest, row);
            }
            if self.config.startup == Startup::Snapshot && batch.iter().any(|change| change.unknown_columns != 0) {
                self.after_placeholders = self.session.mark_log().await?;
            }
            self.snapshot.absorb(Event::Changes(batch), output).await?;
        }
        if filler.is_stale {
            self.snapshot.recopy(
                table.schema.clone(),
                Purpose::Repair,
                "it was altered before some large values could be read",
            )?;
        }
        Ok(())
    }

    /// Replaces a table whose collected rows have been emitted.
    pub fn apply(&mut self, old: &Table, Evolved { table, resnapshot }: Evolved) -> Result<()> {
        let schema = table.schema.clone();
        self.has_changed |= table.logical_types() != old.logical_types() || table.identities() != old.identities();
        if schema != old.schema {
            self.has_changed = true;
            tracing::info!("the schema of {} has changed", schema.id);
        }
        if schema != old.schema || !table.has_key_order_of(old) {
            self.snapshot.reshape(schema.clone(), table.has_key_order_of(old))?;
        }
        if !table.has_key_order_of(old) && self.rereads.remove(&old.oid).is_some() {
            self.snapshot.recopy(
                schema.clone(),
                Purpose::Repair,
                "its key was altered before some large values were read",
            )?;
        }
        if let Some(cause) = resnapshot {
            self.snapshot.recopy(schema, cause.purpose, cause.reason)?;
        }
        self.insert(table);
        Ok(())
    }

    /// Gives a table the layout that the log shows.
    pub async fn follow(&mut self, old: &Table, relation: &Relation) -> Result<()> {
        let now = catalog::describe(&self.session, &self.config, &[old.oid]).await?.pop();
        let types = Types::load(&self.session, relation.columns.iter().map(|column| column.type_oid)).await?;
        let resolve = |column: &RelationColumn| types.resolve(column.type_oid, column.typmod);
        let types = relation
            .columns
            .iter()
            .map(|column| self.config.capture.column_type(&old.schema.id, &column.name, &resolve(column)));
        self.apply(old, evolve::from_relation(old, relation, now.as_ref(), types.collect()))
    }

    /// Starts to capture a table. Its copy holds whatever changed before `since`.
    pub fn add(&mut self, found: &CatalogTable, since: Option<Lsn>) -> Result<()> {
        self.has_changed = true;
        let retired = self.retired.remove(found.id());
        let mut table =
            retired.as_ref().map_or_else(|| found.table.clone(), |old| evolve::from_catalog(old, found, None).table);
        if let Some(old) = retired.as_ref().filter(|old| old.oid == table.oid) {
            table.schema = table.schema.with_untraced_additions(&old.schema);
        }
        table.since = since.unwrap_or_default();
        if since.is_some() {
            self.snapshot.begin(table.schema.clone(), retired.is_some())?;
        }
        self.insert(table);
        Ok(())
    }

    pub fn retire(&mut self, table: &Table) {
        tracing::warn!("{} is no longer captured. What the sinks hold of it stays", table.schema.id);
        self.has_changed = true;
        self.snapshot.forget(&table.schema.id);
        self.tables.remove(&table.oid);
        self.retired.insert(table.schema.id.clone(), table.clone());
    }

    /// The tables that a survey shows to be new, gone or different.
    pub fn differences(&mut self, survey: &[CatalogTable]) -> Vec<TableId> {
        self.estimates = survey.iter().map(|found| (found.id().clone(), found.estimated_rows())).collect();
        let mut known = self.sorted();
        let is_different = |found: &&CatalogTable| {
            known.remove(found.id()).is_none_or(|old| evolve::from_catalog(&old, found, None).table != *old)
        };
        let different: Vec<_> = survey.iter().filter(is_different).map(|found| found.id().clone()).collect();
        different.into_iter().chain(known.into_keys()).collect()
    }

    /// Takes over what a survey found, now that the log has passed `mark`, which was written after it.
    /// Returns `false`, and changes nothing, if those tables have been altered since.
    pub async fn review(&mut self, survey: &[CatalogTable], mark: Lsn, output: &mut dyn Output) -> Result<bool> {
        let different = self.differences(survey);
        let known = self.sorted();
        let current = catalog::discover(&self.session, &self.config).await?.tables;
        let find =
            |tables: &[CatalogTable], id| tables.iter().find(|found| found.id() == id).map(|found| found.table.clone());
        // A table that the survey lacks may be in the catalog all the same, and held back.
        if different.iter().any(|id| find(survey, id).is_some_and(|surveyed| Some(surveyed) != find(&current, id))) {
            return Ok(false);
        }
        let mut logged = HashMap::new();
        // All go before any comes back, because two tables may have swapped their names.
        for old in different.iter().filter_map(|id| known.get(id)) {
            match find(survey, &old.schema.id) {
                Some(_) => logged.extend(
                    self.tables.remove(&old.oid).map(|collector| (old.oid, collector.transactions_since_new_leaf)),
                ),
                None => {
                    let now = catalog::describe(&self.session, &self.config, &[old.oid]).await?.pop();
                    let renamed_to = now.as_ref().map(CatalogTable::id).filter(|id| **id != old.schema.id).cloned();
                    self.retire(&Table { renamed_to: renamed_to.clone(), ..(**old).clone() });
                    if now.is_none() {
                        output.emit(Event::Dropped(old.schema.clone())).await?;
                    } else if let Some(to) = renamed_to.filter(|to| self.config.capture.selects(to)) {
                        output.emit(Event::Renamed { schema: old.schema.clone(), to }).await?;
                    }
                }
            }
        }
        for found in survey.iter().filter(|found| different.contains(found.id())) {
            let Some(old) = known.get(found.id()) else {
                tracing::info!("capturing new table {}", found.id());
                self.add(found, Some(mark))?;
                continue;
            };
            let logged = logged.remove(&old.oid).unwrap_or_default();
            let unlogged = unlogged::find_changes(&self.session, old, found, &logged).await;
            self.apply(old, evolve::from_catalog(old, found, unlogged))?;
        }
        Ok(true)
    }
}
