//! Compares the captured tables with the server's catalog, for what the binlog does not tell.
//!
//! The catalog shows only the present. So it is scanned at a known end of the binlog, and the scan is applied when the log
//! has got there. That is a *review*.

use std::time::{Duration, Instant};

use pipeline_api::{Error, HeldBack, Problem, Result, TableId};
use pipeline_cdc::Purpose;

use super::capture::Capture;
use super::evolve;
use super::schemas::{self, SchemaTracker};
use crate::catalog::{self, CatalogTable, Resnapshot, Table, Unreviewed};
use crate::client::{Session, errors, sql};
use crate::{binlog, inspect};

/// The catalog as it was when the binlog ended at `position`.
pub struct CatalogScan {
    pub tables: Vec<CatalogTable>,
    pub position: u64,
}

pub struct Reviewer {
    /// The scan that is applied when the log gets to its position.
    pending: Option<CatalogScan>,
    scanned_at: Instant,
    /// Whether a scan has been applied since the start.
    has_reviewed: bool,
    /// The tables that the last scan has refused.
    held_back: Vec<HeldBack>,
}

impl Reviewer {
    pub fn new() -> Self {
        Self { pending: None, scanned_at: Instant::now(), has_reviewed: false, held_back: Vec::new() }
    }

    pub fn pending(&self) -> Option<&CatalogScan> {
        self.pending.as_ref()
    }

    pub fn discard_pending(&mut self) {
        self.pending = None;
    }

    /// Whether the log, now at `position`, has reached the pending scan.
    pub fn is_due(&self, position: u64) -> bool {
        self.pending.as_ref().is_some_and(|scan| scan.position <= position)
    }

    pub fn time_since_scan(&self) -> Duration {
        self.scanned_at.elapsed()
    }

    pub fn has_reviewed(&self) -> bool {
        self.has_reviewed
    }

    pub fn held_back(&self) -> &[HeldBack] {
        &self.held_back
    }

    /// Scans the catalog, and keeps the result as the pending scan.
    pub async fn scan(&mut self, tracker: &mut SchemaTracker, capture: &mut Capture) -> Result<()> {
        tracker.wants_review = false;
        let altered: Vec<TableId> =
            capture.tables().filter(|table| table.unreviewed.is_some()).map(|table| table.schema.id.clone()).collect();

        let mut session = tracker.reads.pool.session().await?;
        for id in &altered {
            await_alter(&mut session, id).await?;
        }
        if let Some(problem) = binlog::find_unlogged_replication(&mut session).await? {
            return Err(problem.into());
        }
        let scan = scan_until_stable(&mut session, tracker).await?;
        tracker.reads.pool.release(session);
        tracing::debug!("the catalog has {} selected tables at offset {}", scan.tables.len(), scan.position);

        let estimates = scan.tables.iter().map(|found| (found.id().clone(), found.estimated_rows)).collect();
        capture.set_estimated_rows(estimates);
        let tables = self.hold_back_unsupported(scan.tables, tracker, capture)?;
        self.pending = Some(CatalogScan { tables, position: scan.position });
        self.scanned_at = Instant::now();
        Ok(())
    }

    /// Returns the tables that can be captured. It fails if one that cannot is captured already.
    fn hold_back_unsupported(
        &mut self,
        tables: Vec<CatalogTable>,
        tracker: &mut SchemaTracker,
        capture: &Capture,
    ) -> Result<Vec<CatalogTable>> {
        self.held_back.clear();
        let mut supported = Vec::new();
        for found in tables {
            let mut problems = inspect::definition_problems(&found);
            let mapping = &tracker.config.capture.type_mapping;
            problems.extend(mapping.problems(&found.table.schema, &found.table.source_types()));
            match problems.into_iter().find(Problem::is_error) {
                None => supported.push(found),
                Some(refusal) if capture.table(found.id()).is_some() => {
                    return Err(refusal.of_table(found.id()).into());
                }
                Some(refusal) => {
                    let held_back = HeldBack::because_of(found.id(), refusal);
                    tracker.warn_once(Error::from(held_back.warning()).to_string());
                    self.held_back.push(held_back);
                }
            }
        }
        Ok(supported)
    }

    /// Applies the pending scan, which must be due.
    pub fn review(&mut self, tracker: &mut SchemaTracker, capture: &mut Capture) -> Result<()> {
        let Some(scan) = self.pending.take() else { return Ok(()) };
        let mut unmatched = capture.tables_by_id();
        for found in &scan.tables {
            if let Some(old) = unmatched.remove(found.id()) {
                review_table(&old, found, tracker, capture)?;
            } else {
                tracing::info!("capturing new table {}", found.id());
                schemas::add_table(found, tracker.config.startup.takes_snapshot().then_some(scan.position), capture)?;
            }
        }
        for gone in unmatched.values() {
            capture.retire_table(gone);
        }

        self.has_reviewed = true;
        tracker.wants_review = false;
        Ok(())
    }
}

/// An ALTER is in the binlog before it is in the catalog, and locks its table until then. A wait that times out is for a
/// later ALTER, and must not hold up the log.
async fn await_alter(session: &mut Session, id: &TableId) -> Result<()> {
    match session.query(format!("SELECT 1 FROM {} LIMIT 0", sql::table_name(id))).await {
        Err(error) if !errors::is_table_altered_or_locked(&error) => Err(session.error(error)),
        _ => Ok(()),
    }
}

/// Reads the catalog before and after the binlog's end, until both readings agree.
async fn scan_until_stable(session: &mut Session, tracker: &SchemaTracker) -> Result<CatalogScan> {
    let mut before = catalog::discover(session, &tracker.config).await?.tables;
    loop {
        let position = session.head().await?.ordinal();
        // Only a run that takes snapshots depends on this wait.
        if let Err(error) = tracker.reads.await_commits(session).await
            && tracker.config.startup.takes_snapshot()
        {
            return Err(error);
        }
        let after = catalog::discover(session, &tracker.config).await?.tables;
        if after.iter().map(|found| &found.table).eq(before.iter().map(|found| &found.table)) {
            return Ok(CatalogScan { tables: after, position });
        }
        before = after;
    }
}

fn review_table(old: &Table, found: &CatalogTable, tracker: &mut SchemaTracker, capture: &mut Capture) -> Result<()> {
    let mut table = evolve::from_catalog(old, &found.table);
    let Unreviewed { mut resnapshot, mut changed_partitions, new_rows, is_replaced, .. } =
        table.unreviewed.take().unwrap_or_default();
    table.is_append_only = found.table.is_append_only;
    if table.is_append_only && !is_replaced {
        // The sinks keep such rows as they were inserted.
        resnapshot = None;
        changed_partitions = new_rows;
    } else if table.schema.key_ids() != old.schema.key_ids() {
        resnapshot = Some(Resnapshot { purpose: Purpose::Repair, reason: "its key has changed".to_owned() });
    }

    let schema = table.schema.clone();
    if table != *old {
        tracker.replace_table(old, table, capture)?;
    }
    if let Some(Resnapshot { purpose, reason }) = &resnapshot {
        capture.snapshot.recopy(schema.clone(), *purpose, reason)?;
    }
    if !changed_partitions.is_empty() && resnapshot.is_none_or(|whole| whole.purpose < Purpose::Repair) {
        capture.snapshot.recopy_rows(schema, &changed_partitions, "a partition was dropped, truncated or exchanged")?;
    }
    Ok(())
}
