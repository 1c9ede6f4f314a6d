//! The running sink.
//!
//! **Invariant.** No snapshot names a file before the checkpoint that lists it is stored.
//!
//! **Crashes.** Files that no checkpoint lists stay unseen until Paimon's `remove_orphan_files` takes them. `recover`
//! finishes the commits of the checkpoint that counts.
//!
//! - `open` creates or alters a table, and `table` takes its events.
//! - `buffer` holds rows until `layout` sorts them into files.
//! - `sweep` finds the rows that a re-snapshot has not written again.

mod buffer;
mod layout;
mod open;
mod sweep;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Instant;

use async_trait::async_trait;
use pipeline_api::{
    Claims, Code, Damage, Error, Event, Marker, MemoryBudget, Prepared, Rejections, Result, Sink, SinkContext,
    SinkTable, TableId, fault,
};
use pipeline_storage::blocking;
use tokio::task::JoinHandle;
use uuid::Uuid;

use self::table::{Scratch, TableWriter};
use crate::commit::Committer;
use crate::config::PaimonConfig;
use crate::format::manifest::NewFile;
use crate::parallel;
use crate::state::{self, State, TableState};

/// As much again may be on its way into files.
const BUFFER_BYTES: usize = 16 << 20;
const SWEEP_BYTES: usize = 32 << 20;

type WrittenFiles = Vec<(TableId, Vec<NewFile>)>;

pub struct PaimonSink {
    config: PaimonConfig,
    budget: MemoryBudget,
    cache: PathBuf,
    claims: Claims,
    rejections: Rejections,
    lineage: Uuid,
    tables: BTreeMap<TableId, TableWriter>,
    /// The states of the tables that are not in the plan, or not yet started.
    idle: BTreeMap<TableId, TableState>,
    /// What recovery has found wrong with some of those.
    damage: BTreeMap<TableId, Error>,
    /// The idle tables that take no commit as they are. They may be paused, and must then not stop the others.
    refusing: BTreeSet<TableId>,
    buffered_bytes: usize,
    /// Full buffers are written beside the next events.
    flush: Option<JoinHandle<Result<WrittenFiles>>>,
    /// When recovery made its commits. Any later one waits for its settle time by itself.
    recovered_at: Instant,
}

pub fn of_table(error: Error, id: &TableId) -> Error {
    error.within(format!("Paimon table {id}")).of_table(id)
}

impl PaimonSink {
    pub fn new(config: &PaimonConfig, context: SinkContext<'_>) -> Self {
        Self {
            config: config.clone(),
            budget: context.budget,
            cache: context.cache.to_owned(),
            claims: context.claims,
            rejections: context.rejections,
            lineage: Uuid::nil(),
            tables: BTreeMap::new(),
            idle: BTreeMap::new(),
            damage: BTreeMap::new(),
            refusing: BTreeSet::new(),
            buffered_bytes: 0,
            flush: None,
            recovered_at: Instant::now(),
        }
    }

    fn committer(&self, state: &TableState) -> Committer {
        Committer::new(self.config.folder(&state.id), state.table_id, self.lineage)
    }

    async fn finish_flush(&mut self) -> Result<()> {
        let Some(flush) = self.flush.take() else { return Ok(()) };
        for (id, files) in flush.await.map_err(Error::task_failed)?? {
            if let Some(table) = self.tables.get_mut(&id) {
                table.add_files(files);
            }
        }
        Ok(())
    }

    /// Starts to write the largest buffers, until the others have at most `kept_bytes`.
    async fn start_flush(&mut self, kept_bytes: usize) -> Result<()> {
        self.finish_flush().await?;
        let mut tables: Vec<_> = self.tables.iter_mut().filter(|(_, table)| table.buffered_bytes() > 0).collect();
        tables.sort_by_key(|(_, table)| table.buffered_bytes());
        self.buffered_bytes = tables.iter().map(|(_, table)| table.buffered_bytes()).sum();

        let mut buffers = Vec::new();
        while self.buffered_bytes > kept_bytes
            && let Some((id, table)) = tables.pop()
        {
            self.buffered_bytes -= table.buffered_bytes();
            buffers.push((id.clone(), table.take_buffer()));
        }
        self.flush = Some(tokio::task::spawn_blocking(move || {
            parallel::map(buffers, |(id, (layout, buffer))| match layout.write_files(&buffer) {
                Ok(files) => Ok((id, files)),
                Err(error) => Err(of_table(error, &id)),
            })
        }));
        Ok(())
    }

    /// Makes sure that the last commits have stayed, so that the state can forget them.
    async fn confirm_commits(&mut self) -> Result<()> {
        let states = self.tables.values().map(|table| &table.state).chain(self.idle.values());
        let pending: Vec<_> = states
            .filter(|state| state.commit.is_some() && !self.refusing.contains(&state.id))
            .map(|state| (self.committer(state), state.clone()))
            .collect();
        let Some(settle_time) = pending.iter().map(|(committer, _)| committer.settle_time()).max() else {
            return Ok(());
        };
        let settled_at = self.recovered_at + settle_time;
        tokio::time::sleep_until(settled_at.into()).await;

        let confirm = |(committer, mut state): (Committer, TableState)| {
            if let Some(commit) = state.commit.take() {
                state.last = committer.confirm(&commit).map_err(|error| of_table(error, &state.id))?;
            }
            Ok(state)
        };
        for confirmed in blocking(|| parallel::map(pending, confirm))? {
            let state =
                self.tables.get_mut(&confirmed.id).map(|table| &mut table.state).or(self.idle.get_mut(&confirmed.id));
            if let Some(state) = state {
                *state = confirmed;
            }
        }
        Ok(())
    }
}

/// Finishes a table's last commit, and checks that the table still has all the earlier ones.
fn recover_table(committer: &Committer, state: &TableState) -> Result<()> {
    committer.schema()?;
    match &state.commit {
        Some(commit) => committer.apply(commit, true)?,
        None => committer.latest_after(state.last.as_ref(), state.checkpoint)?,
    };
    let mut marked = state.origins.iter().filter(|origin| origin.awaits_sweep());
    marked.try_for_each(|origin| committer.check_not_renumbered(origin.mark_checked_to.as_ref()))
}

#[async_trait]
impl Sink for PaimonSink {
    async fn committed_marker(&mut self) -> Result<Option<Marker>> {
        Ok(None)
    }

    async fn recover(&mut self, saved: &serde_json::Value) -> Result<()> {
        let state = State::read(saved)?;
        let is_rewound = state.is_rewound;
        self.lineage = state.lineage;
        self.idle = state.into_tables();

        let needs_look = |state: &&TableState| state.is_planned || state.commit.is_some();
        let look = |state: &TableState| Ok((state.id.clone(), recover_table(&self.committer(state), state)));
        for (id, outcome) in blocking(|| parallel::map(self.idle.values().filter(needs_look), look))? {
            let Err(error) = outcome else { continue };
            match error.code() {
                Code::DestinationChanged | Code::DestinationRolledBack => drop(self.damage.insert(id, error)),
                Code::StateMismatch if is_rewound => drop(self.damage.insert(id, error)),
                Code::UnsupportedTable | Code::DestinationDamaged => drop(self.refusing.insert(id)),
                _ => return Err(of_table(error, &id)),
            }
        }
        self.recovered_at = Instant::now();
        Ok(())
    }

    fn damage(&self) -> Vec<Damage> {
        let damage = |(id, error): (&TableId, &Error)| {
            let state = self.idle.get(id).filter(|state| state.can_be_copied_again())?;
            let origins = state.origins.iter().map(|origin| origin.id.clone()).collect();
            Some(Damage { origins, cause: format!("Paimon table {id}: {}", error.message()) })
        };
        self.damage.iter().filter_map(damage).collect()
    }

    async fn start(&mut self, tables: &[SinkTable], lineage: Uuid) -> Result<()> {
        for (id, error) in std::mem::take(&mut self.damage) {
            if let Some(planned) = tables.iter().find(|table| table.schema.id == id && !table.is_renewed) {
                return Err(of_table(error.with_fix(open::fix_for_damage(planned)), &id));
            }
            if let Some(state) = self.idle.get_mut(&id) {
                state.commit = None;
                state.is_planned = false;
                state.damage = Some(error.message().to_owned());
            }
        }
        self.refusing.retain(|id| tables.iter().all(|table| table.schema.id != *id));
        // A table may be emptied here, and a commit that was repeated after that would bring rows back.
        self.confirm_commits().await?;
        self.lineage = lineage;

        let mut unchanged = BTreeMap::new();
        for (id, table) in std::mem::take(&mut self.tables) {
            if tables.contains(&table.planned) && !table.planned.is_renewed {
                unchanged.insert(id, table);
            } else {
                self.idle.insert(id, table.state);
            }
        }
        let changed = tables.iter().filter(|planned| !unchanged.contains_key(&planned.schema.id));
        let changed: Vec<_> = changed.map(|planned| (planned, self.idle.remove(&planned.schema.id))).collect();
        self.idle.values_mut().for_each(|state| state.is_planned = false);

        let open = |(planned, stored): (&SinkTable, _)| {
            open::open(&self.config, planned, stored, lineage).map_err(|error| of_table(error, &planned.schema.id))
        };
        let opened = blocking(|| parallel::map(changed, open))?;
        self.tables = unchanged;
        self.tables.extend(opened.into_iter().map(|table| (table.state.id.clone(), table)));
        self.claims.release_all();
        self.tables.iter().try_for_each(|(id, table)| self.claims.claim(table.state.table_id, id))
    }

    async fn write(&mut self, event: &Event, origin: &TableId) -> Result<()> {
        if !matches!(event, Event::Changes(_)) {
            self.finish_flush().await?;
        }
        let id = &event.schema().id;
        let unplanned = || Error::new(Code::Internal, format!("{id} is not in the plan"));
        let table = self.tables.get_mut(id).ok_or_else(unplanned)?;
        let scratch = Scratch { folder: &self.cache, bytes: self.budget.part(SWEEP_BYTES) };
        let earlier_bytes = table.buffered_bytes();
        table.take_event(event, origin, scratch, &mut self.rejections).map_err(|error| of_table(error, id))?;
        self.buffered_bytes = (self.buffered_bytes + table.buffered_bytes()).saturating_sub(earlier_bytes);

        let most_bytes = self.budget.part(BUFFER_BYTES) + self.budget.surplus() / 8;
        if self.buffered_bytes > most_bytes {
            self.start_flush(most_bytes / 2).await?;
        }
        Ok(())
    }

    async fn prepare(&mut self, marker: &Marker, _mark_idle: bool) -> Result<Prepared> {
        self.start_flush(0).await?;
        self.finish_flush().await?;
        self.confirm_commits().await?;

        let changed = self.tables.iter_mut().filter(|(_, table)| table.has_changes());
        let seal = |(id, table): (&TableId, &mut TableWriter)| {
            Ok((id.clone(), table.committer.clone(), table.seal(marker).map_err(|error| of_table(error, id))?))
        };
        let commits = blocking(|| parallel::map(changed, seal))?;

        let tables = self.tables.values().map(|table| &table.state).chain(self.idle.values()).cloned().collect();
        let state = State { version: state::VERSION, lineage: self.lineage, is_rewound: false, tables };
        let commit = move || {
            parallel::map(&commits, |(id, committer, commit)| {
                committer.apply(commit, false).map_err(|error| of_table(error, id))?;
                fault::point("paimon-table");
                Ok(())
            })?;
            // An idle source causes no further checkpoint, whose confirmation would bring a replaced snapshot back.
            std::thread::sleep(commits.first().map(|(_, committer, _)| committer.settle_time()).unwrap_or_default());
            parallel::map(&commits, |(id, committer, commit)| {
                committer.confirm(commit).map_err(|error| of_table(error, id))
            })
            .map(drop)
        };
        let commit = async { tokio::task::spawn_blocking(commit).await.map_err(Error::task_failed)? };
        Ok(Prepared {
            rejected: self.rejections.take(),
            ..Prepared::new(serde_json::to_value(state)?, Box::pin(commit))
        })
    }

    async fn finish(mut self: Box<Self>) {
        if let Err(error) = self.confirm_commits().await {
            tracing::warn!("the next run will check the last commit again: {error}");
        }
    }
}
