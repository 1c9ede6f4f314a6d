//! **Invariant.** Each table holds exactly the changes up to the checkpoint in its marker.
//!
//! **Crashes.** Before a checkpoint is stored, its files are unused, and the source sends those changes again. After that,
//! the checkpoint names them, and recovery commits them to each table whose marker is still the previous one. A table is
//! created with a marker, and its schema is derived from the plan, so both steps can be repeated.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use pipeline_api::{
    ChangeMode, Claims, Damage, Error, Event, Marker, MemoryBudget, Prepared, Result, Sink, SinkContext, SinkTable,
    TableId, fault,
};
use serde::Deserialize;
use tokio::sync::Mutex;
use uuid::Uuid;

use crate::catalog::Catalog;
use crate::commit::{Committer, Mismatch, STALE_PROPERTY};
use crate::settings::Settings;
use crate::state::TableState;
use crate::upkeep::{Chore, Upkeep};
use crate::writer::TableWriter;
use crate::{changelog, ddl, identity};

/// These two bound the sink's memory, however many tables it has.
const MOST_BUFFERED_BYTES: usize = 16 << 20;
const MOST_OPEN_FILES: usize = 4;

struct Destination {
    state: TableState,
    committer: Arc<Mutex<Committer>>,
    /// `None` while the table is not in the plan.
    planned: Option<SinkTable>,
    /// By origin, each with the index of its share.
    writers: BTreeMap<TableId, (usize, TableWriter)>,
    /// Stops the run if the table is in the plan.
    mismatch: Option<Mismatch>,
    /// The origins whose copy starts from an emptied table, and so has no old rows to remove.
    emptied: HashSet<TableId>,
    /// Of a changelog's last row.
    sequence: i64,
}

pub struct IcebergSink {
    catalog: Arc<dyn Catalog>,
    settings: Arc<Settings>,
    upkeep: Upkeep,
    cache: PathBuf,
    budget: MemoryBudget,
    claims: Claims,
    tables: BTreeMap<TableId, Destination>,
    buffered_bytes: usize,
    /// Table and origin of the writers that have an open file, the one that opened it first in front.
    open_files: VecDeque<(TableId, TableId)>,
}

fn within(id: &TableId) -> impl Fn(Error) -> Error + use<> {
    let place = format!("Iceberg table {id}");
    move |error| error.within(&place)
}

pub fn refusal(id: &TableId, mismatch: &Mismatch) -> Error {
    let cause = mismatch.cause();
    Error::fatal(match mismatch {
        Mismatch::Changed(_) => {
            format!(
                "{cause}. Restore it and the state to one moment, or let `pipeline resnapshot FILE {id}` fill it again"
            )
        }
        Mismatch::Damaged(_) => {
            format!(
                "{cause}. `pipeline resnapshot FILE {id}` fills it again with the source's rows. Rows that only this table \
                 has kept, such as soft deletes, may go with that, so tag its current snapshot first if you need them"
            )
        }
        Mismatch::Undroppable(_) => format!(
            "{cause}. The pipeline never lets a catalog purge files. Drop the table yourself, or leave it, and run again"
        ),
    })
}

fn chore(state: &TableState, committer: &Arc<Mutex<Committer>>, due: Option<SystemTime>) -> Chore {
    let table = state.table.clone();
    let is_merged = !state.others.is_empty();
    Chore { table, uuid: state.uuid, is_merged, due, committer: committer.clone() }
}

impl IcebergSink {
    pub fn new(
        catalog: Arc<dyn Catalog>,
        settings: Arc<Settings>,
        SinkContext { cache, budget, claims }: SinkContext,
    ) -> Self {
        Self {
            catalog,
            upkeep: Upkeep::start(settings.clone()),
            settings,
            cache: cache.to_owned(),
            claims,
            budget,
            tables: BTreeMap::new(),
            buffered_bytes: 0,
            open_files: VecDeque::new(),
        }
    }

    fn destination(&self, state: TableState) -> Destination {
        let mut committer = Committer::new(self.catalog.clone(), self.cache.clone());
        committer.is_recovering = state.next_marker().is_some();
        let committer = Arc::new(Mutex::new(committer));
        Destination {
            state,
            committer,
            planned: None,
            writers: BTreeMap::new(),
            mismatch: None,
            emptied: HashSet::new(),
            sequence: 0,
        }
    }

    async fn start_table(&mut self, planned: &SinkTable, lineage: Uuid) -> Result<()> {
        let id = &planned.schema.id;
        let known = self.tables.get(&planned.schema.id);
        if known.and_then(|known| known.planned.as_ref()) == Some(&SinkTable { is_renewed: false, ..planned.clone() }) {
            return Ok(());
        }
        if let Some(mismatch) = known.and_then(|known| known.mismatch.as_ref()).filter(|_| !planned.is_renewed) {
            return Err(refusal(id, mismatch));
        }
        let is_known = known.is_some_and(|known| known.mismatch.is_none());
        let committer = known.map(|known| known.committer.clone());
        let _without_upkeep = if let Some(committer) = &committer { Some(committer.lock().await) } else { None };
        let mut table = ddl::provide(&*self.catalog, planned, &self.settings, lineage).await?;
        self.claims.claim(table.metadata().uuid(), id)?;
        if planned.is_renewed && identity::is_rolled_back(&table)? {
            let is_accepted = identity::accept_rollback(&*self.catalog, &table).await?;
            table = self.catalog.load(id).await?.filter(|_| is_accepted).ok_or_else(ddl::raced)?;
        }
        let marker = table.own_marker(Some(lineage))?;
        if !is_known {
            if marker.checkpoint > 0 && !planned.is_renewed {
                return Err(refusal(
                    id,
                    &Mismatch::Changed(format!(
                        "it holds checkpoint {}, which the state does not know of",
                        marker.checkpoint
                    )),
                ));
            }
            let state =
                TableState::new(id, table.metadata().uuid(), marker.checkpoint, planned.origins.first().unwrap_or(id));
            self.tables.insert(id.clone(), self.destination(state));
        }
        let table = ddl::evolve(&*self.catalog, table, planned, &self.settings).await?;
        let Some(Destination { state, writers, planned: known, sequence, committer, emptied, .. }) =
            self.tables.get_mut(id)
        else {
            return Ok(());
        };
        writers.clear();
        if self.settings.is_changelog {
            *sequence = changelog::last_sequence(&table).await?;
        }
        for origin in &planned.origins {
            let known = state.shares().count();
            let share = state.claim(origin);
            let mut gone = state
                .shares()
                .map(|share| share.origin.as_ref().unwrap_or(id))
                .filter(|other| !planned.origins.contains(other));
            if let Some(gone) = gone.next().filter(|_| share == known) {
                tracing::warn!(
                    "{id} keeps the rows that came from {gone} beside those of {origin}, even where their keys are equal"
                );
            }
            drop(gone);
            state.share_mut(share).has_truncated_rows |= planned.change_mode == ChangeMode::Upserts;
            state.share_mut(share).is_dropped = false;
            let mut writer = TableWriter::new(planned, &table, state.tag(share))?;
            if planned.is_renewed && table.property(STALE_PROPERTY).is_some() {
                writer.effects.empties = true;
                emptied.insert(origin.clone());
            }
            writers.insert(origin.clone(), (share, writer));
        }
        // An earlier run may have left it untidy.
        let _ = self.upkeep.chores.send(chore(state, committer, None));
        *known = Some(SinkTable { is_renewed: false, ..planned.clone() });
        Ok(())
    }

    async fn write_event(&mut self, event: &Event, origin: &TableId) -> Result<()> {
        let unplanned = || Error::fatal("it is not in the plan");
        let Destination { state, writers, planned, sequence, emptied, .. } =
            self.tables.get_mut(&event.schema().id).ok_or_else(unplanned)?;
        let appended;
        let event = if self.settings.is_changelog {
            let Some(rows) = changelog::rows(event, &planned.as_ref().ok_or_else(unplanned)?.schema, sequence)? else {
                return Ok(());
            };
            appended = Event::Changes(rows);
            &appended
        } else {
            event
        };
        let (index, writer) = writers.get_mut(origin).ok_or_else(unplanned)?;
        let is_merged = !state.others.is_empty();
        let share = state.share_mut(*index);
        self.buffered_bytes -= writer.buffered_bytes();
        // A first copy announces nothing, and neither does a copy that a TRUNCATE ends.
        let is_read =
            matches!(event, Event::Changes(batch) if matches!(batch.changes, pipeline_api::Changes::Read { .. }));
        if is_read || matches!(event, Event::Truncate { .. } | Event::TruncateSkipped(_) | Event::RecopyEnded(_)) {
            emptied.remove(origin);
        }
        match event {
            Event::Changes(batch) => writer.write(batch, share.is_recopied || share.has_truncated_rows).await?,
            Event::RecopyStarted(_) if emptied.remove(origin) => share.is_recopied = true,
            Event::Reset(_) if emptied.remove(origin) => {}
            Event::RecopyStarted(_) | Event::BackfillStarted(_) => {
                share.is_recopied = true;
                share.recopied_keys = (!is_merged).then(Vec::new);
                writer.effects.starts_recopy = true;
            }
            Event::RecopyEnded(_) => writer.effects.ends_recopy |= std::mem::take(&mut share.is_recopied),
            // A copy that is under way ends here, and must not take the rows that it has not reached.
            Event::TruncateSkipped(_) => (share.is_recopied, share.has_truncated_rows) = (false, true),
            Event::Truncate { .. } | Event::Reset(_) | Event::Renamed { .. } | Event::Dropped(_) => {
                writer.discard().await?;
                share.is_dropped = matches!(event, Event::Dropped(_));
                (writer.effects.truncates, writer.effects.drops) =
                    (true, matches!(event, Event::Dropped(_)) && !is_merged);
            }
        }
        // Parquet is written far more cheaply in large batches.
        if writer.has_open_file() && writer.buffered_bytes() >= 256 << 10 {
            writer.drain().await?;
        }
        self.buffered_bytes += writer.buffered_bytes();
        Ok(())
    }

    /// Gives the writer with the most buffered rows a file.
    async fn relieve(&mut self) -> Result<()> {
        let writers = self
            .tables
            .iter()
            .flat_map(|(id, table)| table.writers.iter().map(move |(origin, (_, writer))| (id, origin, writer)));
        let Some((id, origin, writer)) = writers.max_by_key(|(.., writer)| writer.buffered_bytes()) else {
            return Ok(());
        };
        let fullest = (id.clone(), origin.clone());
        self.buffered_bytes -= writer.buffered_bytes();
        self.open_files.retain(|open| *open != fullest);
        if self.open_files.len() >= self.budget.part(MOST_OPEN_FILES)
            && let Some(oldest) = self.open_files.pop_front()
            && let Some(writer) = self.writer(&oldest)
        {
            writer.close_file().await.map_err(within(&oldest.0))?;
        }
        if let Some(writer) = self.writer(&fullest) {
            writer.drain().await.map_err(within(&fullest.0))?;
        }
        self.open_files.push_back(fullest);
        Ok(())
    }

    fn writer(&mut self, (id, origin): &(TableId, TableId)) -> Option<&mut TableWriter> {
        self.tables.get_mut(id)?.writers.get_mut(origin).map(|(_, writer)| writer)
    }
}

#[async_trait]
impl Sink for IcebergSink {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        Ok(None)
    }

    async fn recover(&mut self, saved: &serde_json::Value) -> Result<()> {
        for state in Vec::<TableState>::deserialize(saved)? {
            let mut destination = self.destination(state);
            let mut committer = destination.committer.lock().await;
            let outcome = committer.commit(&destination.state).await.map_err(within(&destination.state.table))?;
            committer.is_recovering = false;
            let mismatch = outcome.err().or(committer.is_stale.then(Mismatch::stale));
            drop(committer);
            if let Some(undroppable @ Mismatch::Undroppable(_)) = &mismatch {
                tracing::warn!("Iceberg table {} stays: {}", destination.state.table, undroppable.cause());
            }
            destination.mismatch = mismatch;
            if destination.state.settle() {
                self.tables.insert(destination.state.table.clone(), destination);
            }
        }
        Ok(())
    }

    fn damage(&self) -> Vec<Damage> {
        let damage = |Destination { state, mismatch, .. }: &Destination| {
            let Some(Mismatch::Damaged(cause)) = mismatch else { return None };
            // A copy would take the rows that are kept on purpose, or add rows to a changelog that no change stands for.
            if self.settings.is_changelog || state.shares().any(|share| share.has_truncated_rows) {
                return None;
            }
            let origins = state.shares().filter(|share| !share.is_dropped);
            Some(Damage {
                origins: origins.map(|share| share.origin.as_ref().unwrap_or(&state.table).clone()).collect(),
                cause: format!("Iceberg table {}: {cause}", state.table),
            })
        };
        self.tables.values().filter_map(damage).collect()
    }

    async fn start(&mut self, tables: &[SinkTable], lineage: Uuid) -> Result<()> {
        let planned: HashSet<&TableId> = tables.iter().map(|table| &table.schema.id).collect();
        for (_, destination) in self.tables.iter_mut().filter(|(id, _)| !planned.contains(id)) {
            (destination.planned, destination.writers) = (None, BTreeMap::new());
        }
        self.claims.release_all();
        // The known tables come first, so that a new one which is really one of them alters nothing.
        for (id, destination) in self.tables.iter().filter(|(id, _)| planned.contains(id)) {
            self.claims.claim(destination.state.uuid, id).map_err(within(id))?;
        }
        for table in tables {
            self.start_table(&self.settings.shape(table), lineage).await.map_err(within(&table.schema.id))?;
        }
        Ok(())
    }

    async fn write(&mut self, event: &Event, origin: &TableId) -> Result<()> {
        self.write_event(event, origin).await.map_err(|error| error.within("Iceberg"))?;
        while self.buffered_bytes > self.budget.part(MOST_BUFFERED_BYTES) {
            self.relieve().await?;
        }
        Ok(())
    }

    async fn prepare(&mut self, marker: &Marker, mark_idle: bool) -> Result<Prepared> {
        let mut commits = Vec::new();
        // One table's marker is enough to tell that none lacks anything up to there.
        let mut mark_idle = mark_idle
            && self.tables.values().flat_map(|table| table.writers.values()).all(|(_, writer)| writer.is_idle());
        for (id, Destination { state, committer, writers, .. }) in &mut self.tables {
            for (share, writer) in writers.values_mut() {
                if !writer.is_idle() || std::mem::take(&mut mark_idle) {
                    let pending = writer.prepare(marker).await.map_err(within(id))?;
                    let share = state.share_mut(*share);
                    if let Some(recopied_keys) = &mut share.recopied_keys {
                        recopied_keys.extend(pending.removals.clone());
                    }
                    share.pending = Some(pending);
                }
            }
            commits.extend(state.next_marker().map(|_| (committer.clone(), state.clone())));
        }
        let state =
            serde_json::to_value(self.tables.values().map(|destination| &destination.state).collect::<Vec<_>>())?;
        self.tables.retain(|_, destination| destination.state.settle());
        self.buffered_bytes = 0;
        self.open_files.clear();
        let chores = self.upkeep.chores.clone();
        let interval = self.settings.upkeep_interval as i64;
        let prepared_at = SystemTime::now();
        let commit = async move {
            for (committer, state) in commits {
                let mut held = committer.lock().await;
                let outcome = held.commit(&state).await;
                let outcome = outcome.and_then(|outcome| outcome.map_err(|mismatch| refusal(&state.table, &mismatch)));
                outcome.map_err(within(&state.table))?;
                fault::point("table-committed");
                if held.is_stale {
                    // The next session finds this too, and has the table copied again.
                    return Err(within(&state.table)(Error::transient(Mismatch::stale().cause())));
                }
                let is_due = held.sequence >= held.tended_at + interval;
                held.tended_at = if is_due { held.sequence } else { held.tended_at };
                let _ = chores.send(chore(&state, &committer, is_due.then_some(prepared_at)));
            }
            Ok(())
        };
        Ok(Prepared { state, commit: Box::pin(commit) })
    }

    async fn finish(self: Box<Self>) {
        self.upkeep.finish().await;
    }
}
