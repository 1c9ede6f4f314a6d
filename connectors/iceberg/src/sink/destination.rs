//! Applies the events to one table.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use pipeline_api::{
    Backlog, ChangeBatch, ChangeMode, Changes, Code, Damage, Error, Event, Marker, Rebuild, RecopyCause, Result,
    SinkTable, Sweep, TableId, now_micros,
};
use pipeline_tables::{Digest, InsertMode, TableAction};
use tokio::sync::Mutex;

use super::writer::{OriginWriter, WriterOptions};
use crate::commit::{Committer, Effects, Mismatch, SharedCommitter, TableState};
use crate::format::RowIdentity;
use crate::snapshot::listing::{self, Listing};
use crate::table::{Mode, Settings, Table, changelog, properties, soft_delete};
use crate::upkeep::Refill;

/// Parquet is written far more cheaply in large batches, so rows wait for this much even if a file is open.
const LEAST_WRITTEN_BYTES: usize = 256 << 10;

/// A table that the state knows.
pub struct Destination {
    pub state: TableState,
    pub committer: SharedCommitter,
    /// What recovery has found wrong with the table. It stops the run only if the table is in the plan.
    pub mismatch: Option<Mismatch>,
    /// This goes on when the table leaves the plan, so that its readers get its last changes.
    pub refill: Option<Refill>,
    /// The last checkpoint has `state` as it is.
    pub is_stored: bool,
    /// The table as it was last started, but not renewed. This is `None` while the table is not in the plan.
    planned: Option<SinkTable>,
    origins: BTreeMap<TableId, Origin>,
    /// The origins whose re-snapshot starts from an emptied table, and so has no old rows to remove.
    emptied: HashSet<TableId>,
    /// The number of a changelog's last row. Other tables have none.
    last_sequence: Option<i64>,
}

struct Origin {
    /// The origin's index in the state.
    index: usize,
    writer: OriginWriter,
}

pub fn not_planned() -> Error {
    Error::new(Code::Internal, "it is not in the plan")
}

impl Destination {
    pub fn new(state: TableState, committer: Committer) -> Self {
        Self {
            state,
            committer: Arc::new(Mutex::new(committer)),
            mismatch: None,
            refill: None,
            is_stored: false,
            planned: None,
            origins: BTreeMap::new(),
            emptied: HashSet::new(),
            last_sequence: None,
        }
    }

    pub fn is_started_as(&self, planned: &SinkTable) -> bool {
        planned.rebuild != Some(Rebuild::Restarted) && self.planned == Some(planned.once_started())
    }

    /// Makes a writer for each origin. `table` must have been given the planned schema.
    pub async fn start(&mut self, table: &Table, planned: &SinkTable, settings: &Settings, cache: &Path) -> Result<()> {
        self.origins.clear();
        self.state.schema_id = Some(table.metadata().current_schema_id());
        if settings.mode == Mode::Changelog {
            self.last_sequence = Some(last_changelog_sequence(table).await?);
        }

        for id in &planned.origins {
            let index = self.state.index_of(id).unwrap_or_else(|| self.add_origin(id, planned));
            let origin = self.state.origin_mut(index);
            origin.sweep.has_had_upserts |= planned.change_mode == ChangeMode::Upserts;
            origin.is_dropped = false;
            origin.follow_key(table, planned);

            let options =
                WriterOptions { label: self.state.label(index), sort_key: settings.sort_key(&table.id), cache };
            let mut writer = OriginWriter::new(planned, table, options)?;
            if planned.is_renewed && table.has_property(properties::STALE) {
                tracing::debug!("Iceberg table {} is stale, so its re-snapshot starts from no rows", table.id);
                writer.effects.empties_table = true;
                self.emptied.insert(id.clone());
            }
            self.origins.insert(id.clone(), Origin { index, writer });
        }

        self.planned = Some(planned.once_started());
        Ok(())
    }

    /// Returns the new origin's index in the state.
    fn add_origin(&mut self, id: &TableId, planned: &SinkTable) -> usize {
        let state = &self.state;
        let former = state.origins().map(|origin| state.id_of(origin)).find(|other| !planned.origins.contains(other));
        if let Some(former) = former {
            tracing::warn!(
                "{} keeps the rows that came from {former} beside those of {id}, even where their keys are equal",
                state.table
            );
        }
        self.state.add_origin(id)
    }

    pub fn is_planned(&self) -> bool {
        self.planned.is_some()
    }

    /// Takes the table out of the plan. Its state stays, in case it comes back.
    pub fn stop(&mut self) {
        self.planned = None;
        self.origins.clear();
    }

    pub fn backlogs(&self) -> Vec<Backlog> {
        let Some(Refill { since, .. }) = self.refill else { return Vec::new() };
        let backlog = |origin| Backlog {
            origin: self.state.id_of(origin).clone(),
            since,
            is_full: false,
            needs_checkpoint: false,
        };
        self.state.origins().map(backlog).collect()
    }

    /// Takes the outcome of the refill, if that has ended.
    pub async fn end_refill(&mut self) -> Result<()> {
        let Some(refill) = self.refill.take_if(|refill| refill.has_ended()) else { return Ok(()) };
        self.is_stored = false;
        match refill.outcome().await {
            Ok(schema_id) => {
                self.state.rebuild = None;
                self.state.schema_id = schema_id.or(self.state.schema_id);
            }
            Err(error) if self.planned.is_some() => return Err(error),
            Err(error) => tracing::warn!("the rebuild of Iceberg table {} has not ended: {error}", self.state.table),
        }
        Ok(())
    }

    pub fn writers(&self) -> impl Iterator<Item = (&TableId, &OriginWriter)> {
        self.origins.iter().map(|(id, origin)| (id, &origin.writer))
    }

    pub fn writer_mut(&mut self, origin: &TableId) -> Option<&mut OriginWriter> {
        Some(&mut self.origins.get_mut(origin)?.writer)
    }

    pub fn buffered_bytes(&self, origin: &TableId) -> usize {
        self.origins.get(origin).map_or(0, |origin| origin.writer.buffered_bytes())
    }

    pub fn is_idle(&self) -> bool {
        self.writers().all(|(_, writer)| writer.is_idle())
    }

    pub async fn write(&mut self, event: &Event, origin: &TableId) -> Result<()> {
        self.is_stored = false;
        let Some(last_sequence) = &mut self.last_sequence else {
            return self.apply(event, origin).await;
        };
        let planned = self.planned.as_ref().ok_or_else(not_planned)?;
        match changelog::rows(event, &planned.schema, last_sequence)? {
            Some(rows) => self.apply(&Event::Changes(rows), origin).await,
            None => Ok(()),
        }
    }

    async fn apply(&mut self, event: &Event, id: &TableId) -> Result<()> {
        let Origin { index, writer } = self.origins.get_mut(id).ok_or_else(not_planned)?;
        let is_merged = self.state.is_merged();
        let has_had_no_row = self.state.has_rows_of(0) && writer.is_idle();
        let origin = self.state.origin_mut(*index);
        let was_emptied = begins_or_ends_snapshot(event) && self.emptied.remove(id);

        let mut retention = self.planned.as_ref().ok_or_else(not_planned)?.retention;
        retention.deleted_rows &= !(has_had_no_row && matches!(event, Event::Reset(_)));
        if origin.has_former_keys {
            check_is_no_read(event)?;
        }
        if self.last_sequence.is_none() {
            origin.sweep.check_adds_no_kept_row(event, retention)?;
        }

        let marks_deletes = writer.marks_deletes();
        // An insert must take the place of a marked row with its key.
        origin.sweep.has_had_upserts |=
            marks_deletes && !matches!(event, Event::Changes(batch) if !soft_delete::has_delete(batch));

        if matches!(event, Event::RecopyStarted(_) | Event::RecopyEnded(_) | Event::Dropped(_)) {
            origin.reset_at = None;
        }

        match origin.sweep.apply(event, retention) {
            TableAction::Write { batch, mode } => {
                tracing::trace!("writing {} changes to Iceberg table {}", batch.len(), batch.schema.id);
                // An old row with an equal key may be another one.
                let mode = if origin.has_former_keys { InsertMode::Append } else { mode };
                writer.write(batch, mode, origin.reset_at).await?;
            }
            TableAction::MarkOldRows if was_emptied => {}
            TableAction::MarkOldRows => {
                origin.resnapshot_keys = if is_merged { None } else { Some(Vec::new()) };
                writer.effects.marks_old_rows = true;
            }
            TableAction::SweepOldRows(_) if writer.effects.truncates => writer.effects.sweeps_old_rows = true,
            TableAction::SweepOldRows(sweep) => {
                writer.effects.sweeps_old_rows = true;
                writer.effects.part = unless_all(sweep);
            }
            TableAction::Truncate(_) if was_emptied && matches!(event, Event::Reset(_)) => {}
            TableAction::Truncate(sweep) | TableAction::Remove(sweep) if marks_deletes => {
                let is_read_again = matches!(event, Event::Reset(recopy) if recopy.cause != RecopyCause::Restart);
                // A re-snapshot that starts again must still find the rows that it has marked the first time.
                origin.reset_at = is_read_again.then(|| origin.reset_at.unwrap_or_else(now_micros));
                // Rows that are about to come again as changes, or under another name, have not been deleted.
                let marks = is_read_again || matches!(event, Event::Truncate { .. });
                origin.is_dropped = false;
                writer.cut(sweep, marks, origin.reset_at).await?;
            }
            TableAction::Drop if marks_deletes => {
                origin.is_dropped = true;
                writer.cut(Sweep::all(), true, None).await?;
            }
            TableAction::Truncate(sweep) => {
                writer.discard().await?;
                origin.is_dropped = false;
                writer.effects =
                    Effects { truncates: true, part: unless_all(sweep), drops_table: false, ..writer.effects.clone() };
            }
            TableAction::Remove(sweep) => {
                writer.effects.truncates = true;
                writer.effects.part = Some(sweep);
            }
            TableAction::Drop => {
                writer.discard().await?;
                origin.is_dropped = true;
                writer.effects =
                    Effects { truncates: true, part: None, drops_table: !is_merged, ..writer.effects.clone() };
            }
            TableAction::Nothing => {}
        }

        if writer.has_open_file() && writer.buffered_bytes() >= LEAST_WRITTEN_BYTES {
            writer.flush().await?;
        }
        Ok(())
    }

    /// Puts a pending commit in the state for each origin that has changes.
    pub async fn prepare(&mut self, marker: &Marker) -> Result<()> {
        for origin in self.origins.values_mut() {
            if !origin.writer.is_idle() {
                origin.prepare(&mut self.state, marker).await?;
            }
        }
        Ok(())
    }

    /// Puts a commit in the state that only moves the marker. Returns `false` if the table has no writer to make one.
    pub async fn prepare_idle(&mut self, marker: &Marker) -> Result<bool> {
        let Some(origin) = self.origins.values_mut().next() else {
            return Ok(false);
        };
        origin.prepare(&mut self.state, marker).await?;
        Ok(true)
    }

    /// The damage that recovery has found, if a re-snapshot would put it right with no loss.
    pub fn damage(&self) -> Option<Damage> {
        let Some(Mismatch::Damaged(cause)) = &self.mismatch else {
            return None;
        };
        let state = &self.state;
        // A re-snapshot would take the rows that are kept on purpose.
        if state.origins().any(|origin| origin.sweep.has_kept_rows()) {
            return None;
        }

        let origins = state.origins().filter(|origin| !origin.is_dropped).map(|origin| state.id_of(origin).clone());
        Some(Damage { origins: origins.collect(), cause: format!("Iceberg table {}: {cause}", state.table) })
    }
}

impl Origin {
    async fn prepare(&mut self, state: &mut TableState, marker: &Marker) -> Result<()> {
        let pending = self.writer.prepare(marker).await?;
        let origin = state.origin_mut(self.index);
        if let (Some(keys), Some(removals)) = (&mut origin.resnapshot_keys, &pending.removals) {
            keys.push(removals.clone());
        }
        origin.pending = Some(pending);
        Ok(())
    }
}

fn unless_all(sweep: Sweep) -> Option<Sweep> {
    (!sweep.takes_all()).then_some(sweep)
}

fn check_is_no_read(event: &Event) -> Result<()> {
    let Event::Changes(ChangeBatch { changes: Changes::Read { .. }, schema, .. }) = event else { return Ok(()) };
    let message = "it keeps rows from before its key changed, so a new copy would double them";
    let fix = "route it to another name, and run with `--on-edit copy`. The old table keeps its rows";
    Err(Error::new(Code::SchemaChange, message).with_fix(fix).of_table(&schema.id))
}

/// Whether the re-snapshot that an emptied table waits for has begun or is over. It need not announce itself: an
/// initial snapshot does not, and neither does one that a TRUNCATE ends.
fn begins_or_ends_snapshot(event: &Event) -> bool {
    match event {
        Event::Changes(ChangeBatch { changes, .. }) => matches!(changes, Changes::Read { .. }),
        Event::RecopyStarted(_) | Event::Reset(_) => true,
        Event::RecopyEnded(_) | Event::Truncate { .. } | Event::TruncateSkipped(_) => true,
        Event::PartitionsDropped { .. } | Event::Renamed { .. } | Event::Dropped(_) => false,
    }
}

/// The highest `_sequence` in a changelog. The bounds of its files tell it, if the column is taken for a key.
async fn last_changelog_sequence(table: &Table) -> Result<i64> {
    let field = table.metadata().current_schema().field_id_by_name(changelog::SEQUENCE_COLUMN);
    let mut listing = Listing::default();
    listing.use_identity(&RowIdentity { fields: Vec::from_iter(field), is_key: true, seed: 0 });
    let files = listing.live_files(table, &listing::current_manifests(table).await?).await?;

    let bounds = files.iter().map(|file| file.orders.greatest).filter(|order| *order != u64::MAX);
    Ok(bounds.max().map_or(0, Digest::integer_of_order))
}
