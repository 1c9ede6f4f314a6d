//! Keeps the captured tables in step with the table maps of the binlog.
//!
//! **Invariant.** A table that the binlog has altered is *unreviewed* until the catalog has confirmed it. Its changes
//! are emitted meanwhile, but the snapshot does not read it.
//!
//! **Crashes.** A checkpoint stores that with the table, and every start reviews all tables.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use pipeline_api::{Code, Error, Output, Result, TableId};
use pipeline_cdc::{ExistingRows, KeyOrder, Purpose, SKIP_LOG};

use super::capture::Capture;
use super::evolve;
use crate::binlog::table_map::{self, LoggedTable};
use crate::catalog::{self, CatalogTable, Table};
use crate::client::Product;
use crate::config::MysqlConfig;
use crate::snapshot::TableReader;
use crate::types::{BINARY_COLLATION, Charset, CharsetCache, CollationFacts, Storage};

/// How often one table map may cause a re-snapshot by differing from the catalog.
const MAX_MISMATCHES: u32 = 3;

/// A table map that no statement has explained, and how often it has come.
#[derive(Default)]
struct Mismatch {
    columns: Vec<u8>,
    count: u32,
}

/// The settings of the server that decide how its binlog is read.
pub struct Dialect {
    pub product: Product,
    pub ignores_case_of_tables: bool,
    /// The binlog lacks the rows that foreign keys change, and the file wants them.
    pub leaves_out_cascades: bool,
}

pub struct SchemaTracker {
    pub config: MysqlConfig,
    pub reads: Arc<TableReader>,
    pub dialect: Dialect,
    /// The log has shown something that the last scan of the catalog may not have seen.
    pub wants_review: bool,
    /// The file vouches that a logged statement which names no captured table changes none.
    pub accepts_statements: bool,
    charsets: CharsetCache,
    warned: HashSet<String>,
    /// The last mismatch of each table.
    mismatches: HashMap<TableId, Mismatch>,
}

impl SchemaTracker {
    pub fn new(config: MysqlConfig, reads: Arc<TableReader>, dialect: Dialect) -> Self {
        Self {
            config,
            reads,
            dialect,
            wants_review: false,
            accepts_statements: false,
            charsets: CharsetCache::default(),
            warned: HashSet::new(),
            mismatches: HashMap::new(),
        }
    }

    pub fn warn_once(&mut self, warning: String) {
        if self.warned.insert(warning.clone()) {
            tracing::warn!("{warning}");
        }
    }

    /// Replaces a table whose buffered rows have been emitted. Its reads under way start again.
    pub fn replace_table(&mut self, old: &Table, mut table: Table, capture: &mut Capture) -> Result<()> {
        table.apply_exclusions(&self.config.capture);
        if table.unreviewed.is_some() {
            self.wants_review = true;
            if table.schema.key_ids() != old.schema.key_ids() {
                table.require_resnapshot(Purpose::Repair, "its key has changed");
            }
        }
        let schema = table.schema.clone();
        let key_order = if table.has_key_order_of(old) { KeyOrder::Same } else { KeyOrder::Changed };
        capture.replace_table(old, table);
        capture.snapshot.change_schema(schema, key_order)
    }

    /// Makes a table ready for rows with these columns of a table map. If that changes its schema, a replan is needed.
    pub async fn apply_table_map(
        &mut self,
        id: &TableId,
        columns: &[u8],
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<()> {
        let logged_table = self.parse_table_map(id, columns)?;
        let captured = capture.table(id).cloned();
        let old = match &captured {
            Some(captured) => captured.clone(),
            None => Arc::new(self.new_table(id, capture).await?),
        };

        let collations = self.collations_of(id, &logged_table).await?;
        let table = evolve::from_table_map(&old, &logged_table, &collations, &self.config)?;
        if old.unreviewed.is_none() && table.unreviewed.is_some() {
            self.count_mismatch(id, columns)?;
        }
        if captured.is_none() {
            tracing::debug!("capturing {id} from its first logged row, with no snapshot");
            capture.flush(output).await?;
            capture.request_replan();
            self.replace_table(&table, table.clone(), capture)?;
        } else if table != *old {
            capture.flush(output).await?;
            self.replace_table(&old, table, capture)?;
        }

        let charsets = collations.into_iter().map(|collation| collation.charset).collect();
        if let Some(buffer) = capture.buffer_mut(id) {
            buffer.set_table_map(columns, logged_table, charsets);
        }
        Ok(())
    }

    pub fn parse_table_map(&self, id: &TableId, columns: &[u8]) -> Result<LoggedTable> {
        table_map::parse(columns, self.dialect.product).map_err(|cause| {
            Error::new(Code::UnsupportedChange, format!("table {id}: {cause}; then {SKIP_LOG}")).of_table(id)
        })
    }

    /// Makes an integer of a boolean column that has met another number than 0 or 1. A replan is then needed.
    pub async fn make_integer(
        &mut self,
        id: &TableId,
        column: usize,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<()> {
        let Some(old) = capture.table(id).cloned() else { return Ok(()) };
        let mut table = (*old).clone();
        if !table.integers.insert(old.schema.columns[column].id) {
            return Ok(());
        }
        table.apply_integers();
        let reason =
            format!("{} holds a number other than 0 or 1, and becomes an integer", old.schema.columns[column].name);
        table.require_resnapshot(Purpose::Repair, &reason);
        capture.flush(output).await?;
        capture.request_replan();
        self.replace_table(&old, table, capture)
    }

    /// Fails if the catalog keeps undoing what the log shows, since each write would then cause a re-snapshot.
    fn count_mismatch(&mut self, id: &TableId, columns: &[u8]) -> Result<()> {
        let mismatch = self.mismatches.entry(id.clone()).or_default();
        if mismatch.columns != columns {
            *mismatch = Mismatch { columns: columns.to_vec(), count: 0 };
        }
        mismatch.count += 1;
        if mismatch.count < MAX_MISMATCHES {
            return Ok(());
        }
        let message = format!("the binlog keeps showing other columns or another key for {id} than the catalog does");
        let fix = "grant SELECT on all of its columns and give it a visible primary key, or add it to `tables.exclude`";
        Err(Error::new(Code::UnsupportedTable, message).with_fix(fix).of_table(id))
    }

    /// A table that is captured from its first row, as it is before the log has given it columns.
    async fn new_table(&mut self, id: &TableId, capture: &mut Capture) -> Result<Table> {
        let mut session = self.reads.pool.session().await?;
        let found =
            catalog::discover(&mut session, &self.config).await?.tables.into_iter().find(|found| found.id() == id);
        self.reads.pool.release(session);

        let retired = capture.take_retired(id);
        let mut table = retired.as_ref().map_or_else(|| Table::unknown(id), evolve::with_postponed);
        table.declared = found.map(|found| found.table.declared).unwrap_or_default();
        table.unreviewed = Some(Default::default());
        Ok(table)
    }

    pub async fn charsets_of(&mut self, id: &TableId, logged_table: &LoggedTable) -> Result<Vec<Arc<Charset>>> {
        Ok(self.collations_of(id, logged_table).await?.into_iter().map(|collation| collation.charset).collect())
    }

    async fn collations_of(&mut self, id: &TableId, logged_table: &LoggedTable) -> Result<Vec<CollationFacts>> {
        let mut session = self.reads.pool.session().await?;
        let mut collations = Vec::new();
        for column in &logged_table.columns {
            let collation = match column.storage {
                Storage::String { collation, .. }
                | Storage::Enum { collation, .. }
                | Storage::Set { collation, .. } => collation,
                _ => BINARY_COLLATION,
            };
            let facts = self.charsets.of_collation(&mut session, collation).await;
            collations.push(facts.map_err(|error| error.within(format!("table {id}")))?);
        }
        self.reads.pool.release(session);
        Ok(collations)
    }
}

/// Starts to capture a table of the catalog. With `snapshot_since`, a snapshot holds whatever changed before that
/// position. Without it, there is no snapshot.
pub fn add_table(found: &CatalogTable, snapshot_since: Option<u64>, capture: &mut Capture) -> Result<()> {
    let since = snapshot_since.unwrap_or(0);
    let mut table = match capture.retired().get(found.id()) {
        Some(retired) => evolve::from_retired(retired, &found.table, since),
        None => found.table.clone(),
    };
    table.since = since;
    table.migration = None;
    table.renamed_to = None;
    table.is_append_only = found.table.is_append_only;

    let existing_rows = if snapshot_since.is_some() { ExistingRows::Snapshot } else { ExistingRows::Skip };
    capture.add_table(table, existing_rows)
}
