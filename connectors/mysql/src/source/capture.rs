//! The captured tables, and how each follows its changes of schema.
//!
//! **Invariant.** Each [`Table`] describes its table as of the log's position. It changes only when its collected rows have
//! been emitted, and then a checkpoint comes before its next row. A crash on either side of that checkpoint finds a
//! position and a schema that belong together.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use pipeline_api::{Code, Error, Event, HeldBack, Output, Problem, Result, TableId, TableSchema};
use pipeline_cdc::{Purpose, Snapshot};

use crate::binlog::replica;
use crate::binlog::rows::Collector;
use crate::binlog::table_map::{self as layout, BINARY_COLLATION, Layout, Storage};
use crate::catalog::discover::{self as catalog, Found};
use crate::catalog::table::Table;
use crate::client::session::{self as connect, table_name};
use crate::inspect;
use crate::settings::MysqlConfig;
use crate::snapshot::locks;
use crate::snapshot::reads::Reads;
use crate::source::evolve;
use crate::types::charset::{Charset, Charsets};

/// How often one logged layout may cause a copy by differing from the catalog.
const MOST_DISPUTES: u32 = 3;

/// The catalog as it was when the binlog ended at `mark`.
pub struct Survey {
    pub tables: Vec<Found>,
    pub mark: u64,
}

pub struct Capture {
    pub config: MysqlConfig,
    pub reads: Arc<Reads>,
    pub snapshot: Snapshot,
    pub is_mariadb: bool,
    /// The server ignores the case of table names.
    pub folds_case: bool,
    pub tables: BTreeMap<TableId, Collector>,
    pub retired: BTreeMap<TableId, Table>,
    pub estimates: HashMap<TableId, u64>,
    pub charsets: Charsets,
    pub warned: HashSet<String>,
    /// As of the last survey.
    pub held_back: Vec<HeldBack>,
    /// For each table, the last logged layout that no statement explained, and how often that has come.
    pub disputed_layouts: HashMap<TableId, (Vec<u8>, u32)>,
    /// A schema or the set of tables has changed since the last checkpoint.
    pub has_changed: bool,
    /// The log has shown something that the last survey may not have seen.
    pub wants_survey: bool,
}

impl Capture {
    pub fn insert(&mut self, table: Table) {
        let table = Arc::new(table);
        self.reads.register(table.clone());
        self.tables.insert(table.schema.id.clone(), Collector::new(table));
    }

    /// Emits every table's collected rows.
    pub async fn flush(&mut self, output: &mut dyn Output) -> Result<()> {
        for collector in self.tables.values_mut().filter(|collector| !collector.is_empty()) {
            let batch = collector.finish()?;
            self.reads.note(&batch);
            self.snapshot.absorb(Event::Changes(batch), output).await?;
        }
        Ok(())
    }

    /// Replaces a table whose collected rows have been emitted. Its reads under way start again.
    pub fn apply(&mut self, old: &Table, mut table: Table) -> Result<()> {
        self.has_changed |= table.flavors() != old.flavors() || table.identity() != old.identity();
        if table.schema != old.schema {
            self.has_changed = true;
            tracing::info!("the schema of {} has changed", table.schema.id);
        }
        if table.unreviewed.is_some() {
            self.wants_survey = true;
            if table.schema.key_ids() != old.schema.key_ids() {
                table.needs_copy(Purpose::Repair, "its key has changed");
            }
        }
        self.snapshot.reshape(table.schema.clone(), table.has_key_order_of(old))?;
        self.insert(table);
        Ok(())
    }

    /// Makes a table ready for rows of this table map. Returns `false` if that changed its schema.
    pub async fn map(&mut self, id: &TableId, body: &[u8], output: &mut dyn Output) -> Result<bool> {
        let unreadable = |cause| {
            Error::new(Code::UnsupportedChange, format!("table {id}: {cause}; then {}", pipeline_cdc::SKIP_LOG))
        };
        let layout = layout::parse(body, self.is_mariadb).map_err(unreadable)?;
        let known = self.tables.get(id).map(|collector| collector.table.clone());
        let old = match &known {
            Some(known) => known.clone(),
            None => Arc::new(self.newcomer(id).await?),
        };
        let table = evolve::from_layout(&old, &layout, &self.config);
        if old.unreviewed.is_none() && table.unreviewed.is_some() {
            self.count_dispute(id, body)?;
        }
        if known.is_none() || table != *old {
            self.flush(output).await?;
            self.has_changed |= known.is_none();
            self.apply(&known.unwrap_or_else(|| Arc::new(table.clone())), table)?;
        }
        let charsets = self.charsets(&layout).await.map_err(|error| error.within(format!("table {id}")))?;
        self.tables.entry(id.clone()).and_modify(|collector| collector.map(body, layout, charsets));
        Ok(!self.has_changed)
    }

    /// Fails if the catalog keeps undoing what the log shows, since each write would then copy the table again.
    fn count_dispute(&mut self, id: &TableId, layout: &[u8]) -> Result<()> {
        let (last, count) = self.disputed_layouts.entry(id.clone()).or_default();
        *count = if last == layout { *count + 1 } else { 1 };
        *last = layout.to_vec();
        if *count < MOST_DISPUTES {
            return Ok(());
        }
        Err(Error::new(
            Code::UnsupportedTable,
            format!(
                "the binlog keeps showing other columns or another key for {id} than the catalog does\n  \
             fix: grant SELECT on all of its columns and give it a visible primary key, or add it to `tables.exclude`"
            ),
        ))
    }

    /// A table that is captured from its first row, before the log has given it columns.
    async fn newcomer(&mut self, id: &TableId) -> Result<Table> {
        let mut session = self.reads.pool.session().await?;
        let found = catalog::discover(&mut session, &self.config).await?.1.into_iter().find(|found| found.id() == id);
        self.reads.pool.release(session);
        let table = self.retired.remove(id).unwrap_or_else(|| Table::unknown(id));
        Ok(Table {
            declared: found.map(|found| found.table.declared).unwrap_or_default(),
            unreviewed: Some(Default::default()),
            ..table
        })
    }

    pub fn warn_once(&mut self, warning: String) {
        if self.warned.insert(warning.clone()) {
            tracing::warn!("{warning}");
        }
    }

    async fn charsets(&mut self, layout: &Layout) -> Result<Vec<Arc<Charset>>> {
        let mut session = self.reads.pool.session().await?;
        let mut charsets = Vec::new();
        for column in &layout.columns {
            let collation = match column.storage {
                Storage::String { collation, .. }
                | Storage::Enum { collation, .. }
                | Storage::Set { collation, .. } => collation,
                _ => BINARY_COLLATION,
            };
            charsets.push(self.charsets.of_collation(&mut session, collation).await?);
        }
        self.reads.pool.release(session);
        Ok(charsets)
    }

    /// Starts to capture a table. Its copy holds whatever changed before `since`.
    pub fn add(&mut self, found: &Found, since: Option<u64>) -> Result<()> {
        self.has_changed = true;
        let retired = self.retired.remove(found.id());
        let mut table =
            retired.as_ref().map_or_else(|| found.table.clone(), |old| evolve::from_catalog(old, &found.table).0);
        if let Some(old) = retired.as_ref().filter(|old| old.renamed_to.is_some()) {
            table.schema = table.schema.with_untraced_additions(&old.schema);
        }
        if retired.as_ref().is_some_and(|old| !old.schema.names().eq(table.schema.names())) {
            table.successor = Table::new_identity(found.id(), since.unwrap_or(0));
        }
        if since.is_some() {
            self.snapshot.begin(table.schema.clone(), retired.is_some())?;
        }
        self.insert(Table { since: since.unwrap_or(0), migration: None, renamed_to: None, ..table });
        Ok(())
    }

    pub fn retire(&mut self, table: &Table) {
        tracing::warn!("{} is no longer captured. What the sinks hold of it stays", table.schema.id);
        self.has_changed = true;
        self.snapshot.forget(&table.schema.id);
        self.tables.remove(&table.schema.id);
        self.retired.insert(table.schema.id.clone(), table.clone());
    }

    pub fn schema(&self, id: &TableId) -> Result<Arc<TableSchema>> {
        let collector =
            self.tables.get(id).ok_or_else(|| Error::new(Code::NotFound, format!("table {id} is not captured")))?;
        Ok(collector.table.schema.clone())
    }

    pub fn schemas(&self) -> Vec<Arc<TableSchema>> {
        self.tables
            .values()
            .map(|collector| collector.table.schema.with_logical_types(collector.table.flavors()))
            .collect()
    }

    /// Reads the catalog before and after a mark, until both agree.
    pub async fn survey(&mut self) -> Result<Survey> {
        self.wants_survey = false;
        let mut session = self.reads.pool.session().await?;
        // An ALTER is in the binlog before it is in the catalog, and holds its table until then. A longer wait is
        // for a later ALTER, and must not hold up the log.

        for id in self.tables.iter().filter(|(_, collector)| collector.table.unreviewed.is_some()).map(|(id, _)| id) {
            match session.query(&format!("SELECT 1 FROM {} LIMIT 0", table_name(id))).await {
                Err(error) if !connect::is_altered(&error) && connect::code(&error) != Some(locks::WAIT_TIMED_OUT) => {
                    return Err(connect::failed(&session.login, error));
                }
                _ => {}
            }
        }
        if let Some(problem) = replica::find_unlogged_replication(&mut session).await? {
            return Err(problem.into());
        }
        let mut before = catalog::discover(&mut session, &self.config).await?.1;
        let mut survey = loop {
            let mark = session.head().await?.ordinal();
            self.reads
                .await_commits(&mut session)
                .await
                .or_else(|error| if self.config.startup.copies() { Err(error) } else { Ok(None) })?;
            let tables = catalog::discover(&mut session, &self.config).await?.1;
            if tables.iter().map(|found| &found.table).eq(before.iter().map(|found| &found.table)) {
                break Survey { tables, mark };
            }
            before = tables;
        };
        self.reads.pool.release(session);
        self.estimates = survey.tables.iter().map(|found| (found.id().clone(), found.estimated_rows)).collect();
        self.held_back.clear();
        for found in std::mem::take(&mut survey.tables) {
            match inspect::table_problems(&found).into_iter().find(Problem::is_error) {
                Some(refusal) if self.tables.contains_key(found.id()) => return Err(refusal.into()),
                Some(refusal) => {
                    let held = HeldBack::because_of(found.id(), refusal);
                    self.warn_once(Error::from(held.warning()).to_string());
                    self.held_back.push(held);
                }
                None => survey.tables.push(found),
            }
        }
        Ok(survey)
    }

    /// Takes over what a survey found, now that the log is at its mark.
    pub fn review(&mut self, survey: &Survey) -> Result<()> {
        let mut known: BTreeMap<_, _> =
            self.tables.iter().map(|(id, collector)| (id.clone(), collector.table.clone())).collect();
        for found in &survey.tables {
            let Some(old) = known.remove(found.id()) else {
                tracing::info!("capturing new table {}", found.id());
                self.add(found, self.config.startup.copies().then_some(survey.mark))?;
                continue;
            };
            let (table, copy) = evolve::from_catalog(&old, &found.table);
            let schema = table.schema.clone();
            let copy = if schema.key_ids() == old.schema.key_ids() {
                copy
            } else {
                Some((Purpose::Repair, "its key has changed".to_owned()))
            };
            if table != *old {
                self.apply(&old, table)?;
            }
            if let Some((purpose, reason)) = copy {
                self.snapshot.recopy(schema, purpose, &reason)?;
            }
        }
        known.values().for_each(|gone| self.retire(gone));
        Ok(())
    }
}
