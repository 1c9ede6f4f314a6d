//! One connection of the sink, with all its tables.
//!
//! **Invariant.** Each table holds exactly the changes up to the checkpoint in its marker.
//!
//! **Crashes.** Before a checkpoint is stored, its files are unused, and the source sends those changes again. After
//! that, the checkpoint names them, and recovery commits them to each table whose marker is still the previous one. A
//! table is created with a marker, and its schema is derived from the plan, so both steps can be repeated.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use pipeline_api::{
    Backlog, Claims, Code, Damage, Error, Event, Marker, MemoryBudget, Prepared, Result, Sink, SinkContext, SinkTable,
    TableId, fault,
};
use uuid::Uuid;

use super::destination::{Destination, not_planned};
use super::rebuild;
use super::writer::OriginWriter;
use crate::catalog::{Catalog, ddl};
use crate::commit::{Committer, Mismatch, Outcome, PreparedIn, SharedCommitter, TableState};
use crate::error::in_table;
use crate::table::{Mode, Settings, Table, history};
use crate::upkeep::{Notifier, Refill, Target, Upkeep};

/// These two bound the sink's memory, however many tables it has.
const MOST_BUFFERED_BYTES: usize = 16 << 20;
const MOST_OPEN_FILES: usize = 4;

pub struct IcebergSink {
    catalog: Arc<dyn Catalog>,
    settings: Arc<Settings>,
    upkeep: Upkeep,
    cache: PathBuf,
    budget: MemoryBudget,
    claims: Claims,
    tables: BTreeMap<TableId, Destination>,
    /// The tables that had a refill under way after the last start.
    refilled: Vec<TableId>,
    /// The new ids of the tables that the last start has renamed.
    renamed: HashSet<TableId>,
    /// What all writers have buffered.
    buffered_bytes: usize,
    /// The writers that may have an open file. The one that has gone longest without being flushed here is in front.
    open_files: VecDeque<WriterId>,
}

#[derive(PartialEq)]
struct WriterId {
    table: TableId,
    origin: TableId,
}

/// One table's part of a checkpoint's commit.
struct TableCommit {
    state: TableState,
    committer: SharedCommitter,
    upkeep: Notifier,
    upkeep_interval: usize,
    prepared_at: SystemTime,
}

impl IcebergSink {
    pub fn new(catalog: Arc<dyn Catalog>, settings: Arc<Settings>, context: SinkContext) -> Self {
        Self {
            catalog,
            upkeep: Upkeep::start(settings.clone()),
            settings,
            cache: context.cache.to_owned(),
            budget: context.budget,
            claims: context.claims,
            tables: BTreeMap::new(),
            refilled: Vec::new(),
            renamed: HashSet::new(),
            buffered_bytes: 0,
            open_files: VecDeque::new(),
        }
    }

    fn new_committer(&self) -> Committer {
        Committer::new(self.catalog.clone(), self.cache.clone())
    }

    async fn recover_table(&mut self, mut state: TableState) -> Result<()> {
        let mut committer = self.new_committer();
        let outcome = committer.commit(&state, PreparedIn::EarlierSession).await;
        let mismatch = match outcome.map_err(|error| in_table(error, &state.table))? {
            Outcome::Refused(mismatch) => Some(mismatch),
            Outcome::Committed if committer.is_stale() => Some(Mismatch::stale()),
            Outcome::Committed => None,
        };
        match &mismatch {
            Some(Mismatch::Undroppable(cause)) => {
                tracing::warn!("Iceberg table {} stays: {cause}", state.table)
            }
            Some(other) => tracing::debug!("Iceberg table {} does not fit the state: {}", state.table, other.cause()),
            None => {}
        }

        if state.advance() {
            let mut destination = Destination::new(state, committer);
            destination.mismatch = mismatch;
            self.tables.insert(destination.state.table.clone(), destination);
        }
        Ok(())
    }

    /// Gives the table `from` the planned name, and returns whether it has that name then.
    async fn rename_table(&mut self, from: &TableId, planned: &SinkTable) -> Result<bool> {
        let to = &planned.schema.id;
        let Some((known, origin)) = self.tables.get(from).zip(planned.origins.first()) else { return Ok(false) };
        let (state, committer, fits_state) = (known.state.clone(), known.committer.clone(), known.mismatch.is_none());
        if self.tables.contains_key(to) || state.is_merged() || state.rebuild.is_some() {
            return Ok(false);
        }

        let is_current = |table: &Table| table.marker().is_ok_and(|marker| state.has_rows_of(marker.checkpoint));
        let lock = committer.lock().await;
        if fits_state
            && self.catalog.load(to).await?.is_none()
            && let Some(table) = self.catalog.load_same(from, state.uuid).await?.filter(is_current)
            && self.catalog.rename(&table, to).await?
        {
            fault::point("table-renamed");
        }
        drop(lock);
        // An earlier run may have renamed it, and a proxy may have sent the request twice.
        if self.catalog.load_same(to, state.uuid).await?.filter(is_current).is_none() {
            return Ok(false);
        }

        tracing::info!("renamed Iceberg table {from} to {to}");
        let mut destination = self.tables.remove(from).ok_or_else(not_planned)?;
        destination.state.rename(to, origin);
        destination.mismatch = None;
        self.tables.insert(to.clone(), destination);
        Ok(true)
    }

    async fn start_table(&mut self, planned: &SinkTable, lineage: Uuid) -> Result<()> {
        let id = &planned.schema.id;
        let mut fits_state = false;
        let mut committer = None;
        if let Some(known) = self.tables.get(id) {
            if known.is_started_as(planned) {
                return Ok(());
            }
            match &known.mismatch {
                Some(mismatch) if !planned.is_renewed => return Err(mismatch.refusal(id)),
                Some(_) => {}
                None => fits_state = true,
            }
            committer = Some(known.committer.clone());
        }
        // Upkeep must not commit while the table is altered.
        let _lock = match &committer {
            Some(committer) => Some(committer.lock().await),
            None => None,
        };
        if let Some(known) = self.tables.get_mut(id) {
            known.refill = None;
        }

        let mut table = ddl::load_or_create(&*self.catalog, planned, &self.settings, lineage).await?;
        self.claims.claim(table.uuid(), id)?;
        // An instance that has been replaced must not begin, end or give up its successor's rebuild.
        let concerns_rebuild = table.rebuild().is_some() || planned.rebuild.is_some();
        if concerns_rebuild && fits_state && !self.tables[id].state.has_rows_of(table.marker()?.checkpoint) {
            return Err(Error::new(Code::Conflict, "another writer has committed to it"));
        }
        if !fits_state || self.tables[id].state.rebuild.is_none() {
            table = rebuild::abandon_unknown(&*self.catalog, table).await?;
        }
        if planned.is_renewed && history::is_rolled_back(&table)? {
            table = ddl::accept_rollback(&*self.catalog, &table).await?;
        }
        let marker = table.own_marker(Some(lineage))?;
        if !fits_state {
            self.add_table(planned, table.uuid(), &marker)?;
        }

        let destination = self.tables.get_mut(id).ok_or_else(not_planned)?;
        let table = rebuild::follow_plan(&*self.catalog, table, planned, &mut destination.state).await?;
        let table = ddl::alter(&*self.catalog, table, planned, &self.settings).await?;
        destination.start(&table, planned, &self.settings).await?;
        // A re-snapshot replaces rows, so fewer are left to convert once it has ended.
        if planned.rebuild.is_none() {
            destination.refill = Refill::start(Target::new(&destination.state, &destination.committer), &table);
        }
        // An earlier run may have left small files in the table.
        self.upkeep.notifier().touch(Target::new(&destination.state, &destination.committer));
        Ok(())
    }

    /// Starts a new state for a table. One that has had commits is accepted only if a re-snapshot is to fill it again.
    fn add_table(&mut self, planned: &SinkTable, uuid: Uuid, marker: &Marker) -> Result<()> {
        let id = &planned.schema.id;
        if marker.checkpoint > 0 && !planned.is_renewed {
            let cause = format!("it holds checkpoint {}, which the state does not know of", marker.checkpoint);
            return Err(Mismatch::Changed(cause).refusal(id));
        }

        let state = TableState::new(id, uuid, marker.checkpoint, planned.origins.first().unwrap_or(id));
        self.tables.insert(id.clone(), Destination::new(state, self.new_committer()));
        Ok(())
    }

    async fn write_event(&mut self, event: &Event, origin: &TableId) -> Result<()> {
        let destination = self.tables.get_mut(&event.schema().id).ok_or_else(not_planned)?;
        self.buffered_bytes -= destination.buffered_bytes(origin);
        destination.write(event, origin).await?;
        self.buffered_bytes += destination.buffered_bytes(origin);
        Ok(())
    }

    /// Flushes the writer that has buffered the most. If too many files would then be open, it closes the oldest first.
    async fn flush_fullest(&mut self) -> Result<()> {
        let Some(fullest) = self.fullest_writer() else {
            return Ok(());
        };
        self.open_files.retain(|open| *open != fullest);
        if self.open_files.len() >= self.budget.part(MOST_OPEN_FILES)
            && let Some(oldest) = self.open_files.pop_front()
            && let Some(writer) = self.writer_mut(&oldest)
        {
            writer.close_file().await.map_err(|error| in_table(error, &oldest.table))?;
        }

        if let Some(writer) = self.writer_mut(&fullest) {
            let bytes = writer.buffered_bytes();
            tracing::trace!("flushing {bytes} buffered bytes of Iceberg table {}", fullest.table);
            writer.flush().await.map_err(|error| in_table(error, &fullest.table))?;
            self.buffered_bytes -= bytes;
        }
        self.open_files.push_back(fullest);
        Ok(())
    }

    fn fullest_writer(&self) -> Option<WriterId> {
        let mut fullest = None;
        let mut most_bytes = 0;
        for (table, destination) in &self.tables {
            for (origin, writer) in destination.writers() {
                if writer.buffered_bytes() >= most_bytes {
                    most_bytes = writer.buffered_bytes();
                    fullest = Some((table, origin));
                }
            }
        }
        fullest.map(|(table, origin)| WriterId { table: table.clone(), origin: origin.clone() })
    }

    fn writer_mut(&mut self, id: &WriterId) -> Option<&mut OriginWriter> {
        self.tables.get_mut(&id.table)?.writer_mut(&id.origin)
    }

    fn is_idle(&self) -> bool {
        self.tables.values().flat_map(Destination::writers).all(|(_, writer)| writer.is_idle())
    }

    /// Moves only one table's marker, since that is enough to tell that no table lacks anything up to there.
    async fn prepare_idle(&mut self, marker: &Marker) -> Result<()> {
        for (id, destination) in &mut self.tables {
            if destination.prepare_idle(marker).await.map_err(|error| in_table(error, id))? {
                break;
            }
        }
        Ok(())
    }

    fn pending_commits(&self) -> Vec<TableCommit> {
        let prepared_at = SystemTime::now();
        let mut commits = Vec::new();
        for destination in self.tables.values() {
            if destination.state.next_marker().is_some() {
                commits.push(TableCommit {
                    state: destination.state.clone(),
                    committer: destination.committer.clone(),
                    upkeep: self.upkeep.notifier().clone(),
                    upkeep_interval: self.settings.upkeep_interval,
                    prepared_at,
                });
            }
        }
        commits
    }
}

impl TableCommit {
    async fn run(&self) -> Result<()> {
        let mut committer = self.committer.lock().await;
        if let Outcome::Refused(mismatch) = committer.commit(&self.state, PreparedIn::ThisSession).await? {
            return Err(mismatch.refusal(&self.state.table));
        }
        fault::point("table-committed");
        if committer.is_stale() {
            // This error is retried, so that the next session finds the table stale too, and asks for a re-snapshot.
            return Err(Error::new(Code::Conflict, Mismatch::stale().cause()));
        }

        let target = Target::new(&self.state, &self.committer);
        if committer.take_upkeep_turn(self.upkeep_interval) {
            self.upkeep.request_round(target, self.prepared_at);
        } else {
            self.upkeep.touch(target);
        }
        Ok(())
    }
}

#[async_trait]
impl Sink for IcebergSink {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        Ok(None)
    }

    async fn recover(&mut self, saved: &serde_json::Value) -> Result<()> {
        for state in TableState::read_all(saved)? {
            self.recover_table(state).await?;
        }
        Ok(())
    }

    fn damage(&self) -> Vec<Damage> {
        // A re-snapshot would add rows to a changelog that no change stands for, and cannot bring deleted rows back.
        if self.settings.mode != Mode::Upsert {
            return Vec::new();
        }
        self.tables.values().filter_map(Destination::damage).collect()
    }

    async fn start(&mut self, tables: &[SinkTable], lineage: Uuid) -> Result<()> {
        self.renamed.clear();
        for table in tables {
            if let Some(from) = &table.renamed_from
                && self.rename_table(from, table).await.map_err(|error| in_table(error, from))?
            {
                self.renamed.insert(table.schema.id.clone());
            }
        }

        let planned: HashSet<&TableId> = tables.iter().map(|table| &table.schema.id).collect();
        self.claims.release_all();
        // The known tables are claimed first, so that a new one which is really one of them alters nothing.
        for (id, destination) in &mut self.tables {
            if planned.contains(id) {
                self.claims.claim(destination.state.uuid, id).map_err(|error| in_table(error, id))?;
            } else {
                destination.stop();
            }
        }

        for table in tables {
            let table = self.settings.apply_to(table);
            self.start_table(&table, lineage).await.map_err(|error| in_table(error, &table.schema.id))?;
        }
        self.refilled =
            self.tables.iter().filter(|(_, table)| table.refill.is_some()).map(|(id, _)| id.clone()).collect();
        Ok(())
    }

    async fn write(&mut self, event: &Event, origin: &TableId) -> Result<()> {
        self.write_event(event, origin).await.map_err(|error| error.within("Iceberg"))?;
        while self.buffered_bytes > self.budget.part(MOST_BUFFERED_BYTES) {
            self.flush_fullest().await?;
        }
        Ok(())
    }

    fn has_renamed(&self, table: &TableId) -> bool {
        self.renamed.contains(table)
    }

    fn backlogs(&self) -> Vec<Backlog> {
        self.refilled.iter().filter_map(|id| self.tables.get(id)).flat_map(Destination::backlogs).collect()
    }

    async fn work(&mut self) -> Result<()> {
        for id in &self.refilled {
            if let Some(destination) = self.tables.get_mut(id) {
                destination.end_refill().await.map_err(|error| in_table(error, id))?;
            }
        }
        Ok(())
    }

    async fn prepare(&mut self, marker: &Marker, mark_idle: bool) -> Result<Prepared> {
        if mark_idle && self.is_idle() {
            self.prepare_idle(marker).await?;
        }
        for (id, destination) in &mut self.tables {
            destination.prepare(marker).await.map_err(|error| in_table(error, id))?;
        }
        self.buffered_bytes = 0;
        self.open_files.clear();

        let commits = self.pending_commits();
        let states: Vec<&TableState> = self.tables.values().map(|destination| &destination.state).collect();
        let state = serde_json::to_value(states)?;
        self.tables.retain(|_, destination| destination.state.advance());

        let commit = async move {
            for commit in commits {
                commit.run().await.map_err(|error| in_table(error, &commit.state.table))?;
            }
            Ok(())
        };
        Ok(Prepared::new(state, Box::pin(commit)))
    }

    async fn finish(self: Box<Self>) {
        self.upkeep.finish().await;
    }
}
