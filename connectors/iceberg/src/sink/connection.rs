//! One connection of the sink, with all its tables.
//!
//! **Invariant.** Each table holds exactly the changes up to the checkpoint in its marker.
//!
//! **Crashes.** Before a checkpoint is stored, its files are unused, and the source sends those changes again. After
//! that, the checkpoint names them, and recovery commits them to each table whose marker is still the previous one.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use futures::TryStreamExt;
use pipeline_api::section::Section;
use pipeline_api::{
    Backlog, Damage, Event, Marker, MemoryBudget, Prepared, Result, Sink, SinkContext, SinkTable, TableId,
};
use uuid::Uuid;

use super::commits::{Commits, TableCommit};
use super::destination::{Destination, not_planned};
use super::starter::Starter;
use super::writer::OriginWriter;
use crate::catalog::Catalog;
use crate::commit::TableState;
use crate::concurrency::{CONCURRENT_TABLES, concurrently};
use crate::error::in_table;
use crate::table::{Mode, Settings};
use crate::upkeep::Upkeep;

/// These two bound the sink's memory, however many tables it has.
const MOST_BUFFERED_BYTES: usize = 16 << 20;
const MOST_OPEN_FILES: usize = 4;
/// A checkpoint writes the states of this many tables together, if one of them has changed.
const TABLES_PER_SECTION: usize = 64;

pub struct IcebergSink {
    starter: Starter,
    upkeep: Upkeep,
    budget: MemoryBudget,
    tables: BTreeMap<TableId, Destination>,
    /// The tables' states as the last checkpoint has them, in their order. This is emptied when a table comes or goes.
    sections: Vec<Section>,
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

impl IcebergSink {
    pub fn new(catalog: Arc<dyn Catalog>, settings: Arc<Settings>, context: SinkContext) -> Self {
        let upkeep = Upkeep::start(settings.clone());
        let SinkContext { cache, budget, claims, .. } = context;
        Self {
            starter: Starter { catalog, settings, cache: cache.to_owned(), claims, upkeep: upkeep.notifier().clone() },
            upkeep,
            budget,
            tables: BTreeMap::new(),
            sections: Vec::new(),
            refilled: Vec::new(),
            renamed: HashSet::new(),
            buffered_bytes: 0,
            open_files: VecDeque::new(),
        }
    }

    /// Creates or alters each table that has not been started as it is planned.
    async fn start_tables(&mut self, tables: &[SinkTable], lineage: Uuid) -> Result<()> {
        let starter = &self.starter;
        let mut starts = Vec::new();
        for planned in tables.iter().map(|table| starter.settings.apply_to(table)) {
            let id = planned.schema.id.clone();
            if !self.tables.get(&id).is_some_and(|known| known.is_started_as(&planned)) {
                let known = self.tables.remove(&id);
                starts.push(async move {
                    starter.start(known, &planned, lineage).await.map_err(|error| in_table(error, &id))
                });
            }
        }

        // The first table goes alone, since it may have to create the namespace of the others.
        let others = starts.split_off(starts.len().min(1));
        for starts in [starts, others] {
            let mut started = concurrently(starts, CONCURRENT_TABLES);
            while let Some(destination) = started.try_next().await? {
                self.tables.insert(destination.state.table.clone(), destination);
            }
        }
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
            writer.relieve().await.map_err(|error| in_table(error, &fullest.table))?;
            self.buffered_bytes -= bytes - writer.buffered_bytes();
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

    /// Moves only one table's marker, since that is enough to tell that no table lacks anything up to there.
    async fn prepare_idle(&mut self, marker: &Marker) -> Result<()> {
        for (id, destination) in &mut self.tables {
            if destination.prepare_idle(marker).await.map_err(|error| in_table(error, id))? {
                break;
            }
        }
        Ok(())
    }

    async fn prepare_tables(&mut self, marker: &Marker) -> Result<()> {
        let changed = self.tables.iter_mut().filter(|(_, destination)| !destination.is_idle());
        let (costly, cheap): (Vec<_>, Vec<_>) =
            changed.partition(|(_, destination)| destination.writers().any(|(_, writer)| writer.is_costly()));
        for (tables, most) in [(cheap, CONCURRENT_TABLES), (costly, 1)] {
            let prepared = tables.into_iter().map(|(id, destination)| async move {
                destination.prepare(marker).await.map_err(|error| in_table(error, id))
            });
            concurrently(prepared, most).try_collect::<()>().await?;
        }
        self.buffered_bytes = 0;
        self.open_files.clear();
        Ok(())
    }

    fn pending_commits(&self) -> Commits {
        let pending = self.tables.values().filter(|destination| destination.state.next_marker().is_some());
        let commit =
            |table: &Destination| TableCommit { state: table.state.clone(), committer: table.committer.clone() };
        Commits {
            catalog: self.starter.catalog.clone(),
            tables: pending.map(commit).collect(),
            upkeep: self.starter.upkeep.clone(),
            upkeep_interval: self.starter.settings.upkeep_interval,
            prepared_at: SystemTime::now(),
            budget: self.budget,
        }
    }

    /// Returns the tables' states for a checkpoint, and moves them on to how they are after its commit.
    fn take_states(&mut self) -> Result<Vec<Section>> {
        let tables: Vec<&Destination> = self.tables.values().collect();
        let mut sections = Vec::new();
        for (index, chunk) in tables.chunks(TABLES_PER_SECTION).enumerate() {
            let is_stored = chunk.iter().all(|table| table.is_stored && table.state.next_marker().is_none());
            sections.push(match self.sections.get(index).filter(|_| is_stored) {
                Some(unchanged) => unchanged.clone(),
                None => Section::new(&Vec::from_iter(chunk.iter().map(|table| &table.state)))?,
            });
        }

        let count = self.tables.len();
        self.tables.retain(|_, table| {
            table.is_stored = !table.state.can_advance();
            table.state.advance()
        });
        self.sections = if self.tables.len() == count { sections.clone() } else { Vec::new() };
        Ok(sections)
    }
}

#[async_trait]
impl Sink for IcebergSink {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        Ok(None)
    }

    async fn recover(&mut self, saved: &serde_json::Value) -> Result<()> {
        let starter = &self.starter;
        let states = TableState::read_all(saved)?.into_iter();
        let (costly, cheap): (Vec<_>, Vec<_>) = states.partition(TableState::is_costly);
        for (states, most) in [(cheap, CONCURRENT_TABLES), (costly, 1)] {
            let recoveries = states.into_iter().map(|state| async move {
                let id = state.table.clone();
                starter.recover(state).await.map_err(|error| in_table(error, &id))
            });
            let mut recovered = concurrently(recoveries, most);
            while let Some(destination) = recovered.try_next().await? {
                self.tables.extend(destination.map(|destination| (destination.state.table.clone(), destination)));
            }
        }
        Ok(())
    }

    fn damage(&self) -> Vec<Damage> {
        // A re-snapshot would add rows to a changelog that no change stands for, and cannot bring deleted rows back.
        if self.starter.settings.mode != Mode::Upsert {
            return Vec::new();
        }
        self.tables.values().filter_map(Destination::damage).collect()
    }

    async fn start(&mut self, tables: &[SinkTable], lineage: Uuid) -> Result<()> {
        self.renamed.clear();
        self.sections.clear();
        for table in tables {
            if let Some(from) = &table.renamed_from
                && self.starter.rename(&mut self.tables, from, table).await.map_err(|error| in_table(error, from))?
            {
                self.renamed.insert(table.schema.id.clone());
            }
        }

        let planned: HashSet<&TableId> = tables.iter().map(|table| &table.schema.id).collect();
        self.starter.claims.release_all();
        // The known tables are claimed first, so that a new one which is really one of them alters nothing.
        for (id, destination) in &mut self.tables {
            if planned.contains(id) {
                self.starter.claims.claim(destination.state.uuid, id).map_err(|error| in_table(error, id))?;
            } else {
                self.starter.stop(destination).await.map_err(|error| in_table(error, id))?;
            }
        }

        self.start_tables(tables, lineage).await?;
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
        // A savepoint that still knew of a finished rebuild could not be rewound to.
        self.work().await?;
        if mark_idle && self.tables.values().all(Destination::is_idle) {
            self.prepare_idle(marker).await?;
        }
        self.prepare_tables(marker).await?;

        let commits = self.pending_commits();
        let sections = self.take_states()?;
        let state = sections.iter().map(Section::reference).collect();
        Ok(Prepared { sections, ..Prepared::new(state, Box::pin(commits.run())) })
    }

    async fn finish(self: Box<Self>) {
        // Upkeep ends once nothing can notify it.
        drop(self.starter);
        self.upkeep.finish().await;
    }
}
