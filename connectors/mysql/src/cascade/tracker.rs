//! Knows the children, and which of their indexes can be trusted.
//!
//! **Invariant.** An index is exact at the log's position, or there is none. A trigger that finds none is *missed*: the
//! child and its descendants lose their indexes, and each gets a re-snapshot once it has one again. A child with no index
//! is not read by the snapshot unless its builds keep failing, so the first snapshot usually misses nothing.
//!
//! **Crashes.** A checkpoint holds the indexes, the tables that await a re-snapshot, and the triggers that are being
//! followed. It may therefore fall in the middle of a cascade.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use pipeline_api::{HeldBack, Result, TableId};
use serde::{Deserialize, Serialize};

use super::apply::RowDecoder;
use super::build::{Build, BuildStatus};
use super::graph::Graph;
use super::index::{Index, Layout, Trigger, Workspace};
use crate::catalog::{Action, CatalogTable, ForeignKey, Table};
use crate::client::sql;
use crate::config::MysqlConfig;
use crate::ddl::{Alteration, RowEffect};
use crate::store::{Space, Store};

/// After this many builds in a row, a table's snapshot no longer waits for its index.
const MAX_AWAITED_BUILDS: u32 = 10;
/// Each scan asks about the keys of the children. Only one in this many asks about those of every table.
const SCANS_PER_FULL_SCAN: u64 = 10;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Child {
    pub keys: Vec<ForeignKey>,
    pub index: Option<Index>,
}

/// What a checkpoint stores.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SavedCascades {
    children: Vec<(TableId, Child)>,
    missed: BTreeSet<TableId>,
    triggers: Vec<(TableId, Trigger)>,
    has_scanned: bool,
}

impl SavedCascades {
    pub fn is_empty(&self) -> bool {
        !self.has_scanned && self.children.is_empty() && self.missed.is_empty()
    }

    /// Whether a re-snapshot is due that has not been started.
    pub fn has_missed(&self) -> bool {
        !self.missed.is_empty()
    }

    pub fn spaces(&self) -> impl Iterator<Item = Space> {
        self.children.iter().filter_map(|(_, child)| Some(child.index.as_ref()?.space))
    }
}

#[derive(Default)]
pub struct Cascades {
    pub(super) children: BTreeMap<TableId, Child>,
    /// For each parent, its children with the number of their key.
    pub(super) children_of: HashMap<TableId, Vec<(TableId, usize)>>,
    /// The tables whose rows in the sinks may lack the effect of a trigger.
    missed: BTreeSet<TableId>,
    /// The triggers that are being followed, each with its child. The last comes first.
    pub(super) triggers: Vec<(TableId, Trigger)>,
    pub(super) build: Option<Build>,
    /// These depend on the children and their indexes, and are dropped whenever those change.
    pub(super) decoders: HashMap<TableId, RowDecoder>,
    /// The keys that the catalog has shown for tables that no statement has touched since.
    known_keys: HashMap<TableId, Vec<ForeignKey>>,
    /// The last scan, until its review.
    scanned: Option<(Graph, BTreeMap<TableId, Table>)>,
    /// What an index is built from. `None` until the first review, and from a statement that matters to the next.
    reviewed: Option<BTreeMap<TableId, Table>>,
    /// The parents whose keys cannot be seen. The checks of a start warn of those that the first scan finds.
    hidden: BTreeSet<TableId>,
    /// This run or an earlier one has looked for children, so one that is new may have missed a trigger.
    has_scanned: bool,
    scans: u64,
    /// How many builds of each table have been started since it last had an index.
    attempts: HashMap<TableId, u32>,
}

impl Cascades {
    pub fn restore(saved: SavedCascades) -> Self {
        let SavedCascades { children, missed, triggers, has_scanned } = saved;
        let mut cascades =
            Self { children: children.into_iter().collect(), missed, triggers, has_scanned, ..Self::default() };
        cascades.link();
        cascades
    }

    pub fn save(&self) -> SavedCascades {
        SavedCascades {
            children: self.children.clone().into_iter().collect(),
            missed: self.missed.clone(),
            triggers: self.triggers.clone(),
            has_scanned: self.has_scanned,
        }
    }

    /// Whether the table's logged rows matter here.
    pub fn tracks(&self, id: &TableId) -> bool {
        !self.children.is_empty() && (self.children.contains_key(id) || self.children_of.contains_key(id))
    }

    pub fn tracked(&self) -> BTreeSet<TableId> {
        self.children.keys().chain(self.children_of.keys()).cloned().collect()
    }

    /// The children whose snapshot must wait for their index.
    pub fn awaited(&self) -> BTreeSet<TableId> {
        let is_hopeful = |id: &&TableId| self.attempts.get(id).is_none_or(|attempts| *attempts < MAX_AWAITED_BUILDS);
        self.unindexed().filter(is_hopeful).cloned().collect()
    }

    /// The children whose index has been tried too often. Their cascades do not reach the sinks until it is filled.
    pub fn held_back(&self) -> Vec<HeldBack> {
        let awaited = self.awaited();
        let held_back = |id: &TableId| HeldBack {
            table: id.clone(),
            reason: "writes or locks keep the index of its cascades from being filled".to_owned(),
            fix: "pause the writes to it and to its parents for a moment, or set `scan.cascades.enabled: false`"
                .to_owned(),
        };
        self.unindexed().filter(|id| !awaited.contains(id)).map(held_back).collect()
    }

    /// The children that have no index.
    fn unindexed(&self) -> impl Iterator<Item = &TableId> {
        self.children.iter().filter(|(_, child)| child.index.is_none()).map(|(id, _)| id)
    }

    /// Whether every child has its index, and no re-snapshot is still to be started.
    pub fn is_settled(&self) -> bool {
        self.missed.is_empty() && self.unindexed().next().is_none()
    }

    pub fn is_building(&self) -> bool {
        self.build.is_some()
    }

    fn link(&mut self) {
        self.decoders.clear();
        self.children_of.clear();
        for (id, child) in &self.children {
            for (number, key) in child.keys.iter().enumerate() {
                self.children_of.entry(key.parent.clone()).or_default().push((id.clone(), number));
            }
        }
    }

    // Indexes that can no longer be trusted.

    pub(super) fn drop_index(&mut self, store: &mut Store, id: &TableId) {
        let finished = self.children.get_mut(id).and_then(|child| child.index.take());
        let unfinished = self.build.take_if(|build| build.id == *id).map(|build| build.index);
        for index in finished.into_iter().chain(unfinished) {
            store.discard(index.space);
            self.decoders.remove(id);
        }
    }

    /// Notes that rows of this table may have changed unseen.
    pub(super) fn miss(&mut self, store: &mut Store, id: &TableId) {
        self.missed.insert(id.clone());
        self.distrust(store, id);
    }

    /// Notes that the sinks will not get what a trigger does. The caller sees to the child's own index.
    pub(super) fn miss_trigger(&mut self, store: &mut Store, id: &TableId, trigger: &Trigger) {
        self.missed.insert(id.clone());
        let columns = trigger.new.is_some().then(|| self.children[id].keys[trigger.key].columns.clone());
        self.miss_descendants(store, id, columns);
    }

    /// With `updated`, the table's rows have changed only in those columns, and none has been deleted. That keeps a
    /// `SET NULL` in a cycle of keys from costing the other tables their indexes.
    fn miss_descendants(&mut self, store: &mut Store, id: &TableId, updated: Option<Vec<String>>) {
        let mut seen = BTreeSet::new();
        let mut waiting = vec![(id.clone(), updated)];
        while let Some((parent, updated)) = waiting.pop() {
            for (child, number) in self.children_of.get(&parent).cloned().unwrap_or_default() {
                let key = &self.children[&child].keys[number];
                let is_updated = |columns: &Vec<String>| key.referenced.iter().any(|name| columns.contains(name));
                if updated.as_ref().is_some_and(|columns| key.on_update.is_none() || !is_updated(columns)) {
                    continue;
                }
                let may_delete = updated.is_none() && key.on_delete == Some(Action::Cascade);
                let change = (child.clone(), (!may_delete).then(|| key.columns.clone()));
                if seen.insert(change.clone()) {
                    waiting.push(change);
                }
                if child != *id {
                    self.drop_index(store, &child);
                    self.missed.insert(child);
                }
            }
        }
    }

    /// Notes that the log has changed rows of this table, and does not tell how.
    pub fn distrust(&mut self, store: &mut Store, id: &TableId) {
        self.drop_index(store, id);
        self.miss_descendants(store, id, None);
    }

    /// Takes a logged statement, and returns whether the catalog must be scanned for it. `ignores_case` tells how the
    /// server compares the names of tables.
    pub fn note_statement(&mut self, store: &mut Store, effect: &RowEffect, ignores_case: bool) -> bool {
        let mut named: Vec<TableId> = match effect {
            RowEffect::Create(id)
            | RowEffect::Alter(id, _)
            | RowEffect::Truncate(id)
            | RowEffect::Drop(id)
            | RowEffect::Write(id) => vec![id.clone()],
            RowEffect::Rename(pairs) => pairs.iter().flat_map(|(from, to)| [from.clone(), to.clone()]).collect(),
            RowEffect::DropDatabase(database) => {
                self.known_keys.keys().filter(|id| id.parts()[0] == *database).cloned().collect()
            }
        };

        if ignores_case {
            named = named.into_iter().map(|id| self.stored_spelling(id)).collect();
        }
        if let RowEffect::Write(_) = effect {
            named.iter().for_each(|id| self.distrust(store, id));
            return false;
        }

        let mut matters = false;
        for id in &named {
            matters |= self.tracks(id);
            self.known_keys.remove(id);
            match effect {
                RowEffect::Alter(_, alterations) => self.note_alter(store, id, alterations),
                RowEffect::Rename(_) if self.tracks(id) => {
                    self.drop_index(store, id);
                    self.unlink_children(store, id);
                }
                _ => self.drop_index(store, id),
            }
        }
        if matters {
            self.reviewed = None;
        }
        matters
    }

    fn stored_spelling(&self, id: TableId) -> TableId {
        let name = id.to_string().to_lowercase();
        let mut stored = self.children.keys().chain(self.children_of.keys()).chain(self.known_keys.keys());
        stored.find(|stored| stored.to_string().to_lowercase() == name).cloned().unwrap_or(id)
    }

    fn note_alter(&mut self, store: &mut Store, id: &TableId, alterations: &[Alteration]) {
        for alteration in alterations {
            match alteration {
                Alteration::AddUniqueKey => {}
                // The key may have acted before a scan finds it, and may even be gone by then.
                Alteration::AddCascade => {
                    self.miss(store, id);
                    self.reviewed = None;
                }
                Alteration::Rename { from, .. } if self.is_referenced(id, from) => {
                    self.drop_index(store, id);
                    self.unlink_children(store, id);
                }
                _ => self.drop_index(store, id),
            }
        }
    }

    fn is_referenced(&self, id: &TableId, column: &str) -> bool {
        let mut keys = self.children.values().flat_map(|child| &child.keys);
        keys.any(|key| key.parent == *id && key.referenced.contains(&column.to_lowercase()))
    }

    /// The children's keys now have other names for their parent, so its triggers go unseen until the next scan.
    fn unlink_children(&mut self, store: &mut Store, parent: &TableId) {
        self.known_keys.retain(|_, keys| keys.iter().all(|key| key.parent != *parent));
        self.miss_descendants(store, parent, None);
    }

    // The catalog.

    /// Finds the children of the captured tables. A new one has no index yet, and so its triggers are missed from now on.
    pub async fn scan(&mut self, work: &mut Workspace, captured: &[CatalogTable], config: &MysqlConfig) -> Result<()> {
        // A key may have been dropped or added with the binlog switched off.
        self.scans += 1;
        self.known_keys.retain(|_, keys| keys.is_empty() && !self.scans.is_multiple_of(SCANS_PER_FULL_SCAN));

        let mut session = work.reads.pool.session().await?;
        let graph = Graph::read(&mut session, captured, config, &mut self.known_keys).await?;
        if let Some(problem) = graph.exclusion_problems(captured, config, &sql::identifier(&config.login.user)).pop() {
            return Err(problem.into());
        }
        let tables = graph.indexed_tables(&mut session, captured, config).await?;
        work.reads.pool.release(session);

        let new: Vec<_> = graph.keys.iter().filter(|(id, _)| !self.children.contains_key(id)).collect();
        for (id, keys) in &new {
            self.children.insert((*id).clone(), Child { keys: (*keys).clone(), index: None });
        }
        self.link();
        if self.has_scanned {
            new.into_iter().for_each(|(id, _)| self.miss(&mut work.store, id));
        }

        for (parent, child) in graph.hidden.iter().filter(|(parent, _)| self.hidden.insert((*parent).clone())) {
            if self.scans > 1 {
                tracing::warn!(
                    "cascades into {parent} would not reach {child}, since SELECT on {parent} is not granted"
                );
            }
        }
        self.has_scanned = true;
        self.scanned = Some((graph, tables));
        Ok(())
    }

    /// Takes the place of a scan where cascades need not be worked out.
    pub fn scan_nothing(&mut self) {
        self.has_scanned = false;
        self.scanned = Some(Default::default());
    }

    /// Applies the last scan, now that the log has reached its position.
    pub fn review(&mut self, store: &mut Store) {
        let Some((graph, tables)) = self.scanned.take() else { return };
        let ids: Vec<TableId> = self.children.keys().cloned().collect();
        for id in &ids {
            let child = &self.children[id];
            let keys = graph.keys.get(id).cloned().unwrap_or_default();
            let layout = tables.get(id).and_then(|table| Layout::new(table, &keys));
            let index = self.index_in_any_state(id);

            // The statement that has dropped a key may lie after the scan's position, with triggers before it.
            let has_lost_key_unseen = self.has_scanned && keys != child.keys && child.index.is_some();
            if has_lost_key_unseen || keys.iter().any(|key| !child.keys.contains(key)) {
                self.miss(store, id);
            } else if keys != child.keys || index.is_some_and(|index| Some(&index.layout) != layout.as_ref()) {
                self.drop_index(store, id);
            }
            match self.children.get_mut(id) {
                Some(child) if layout.is_some() => child.keys = keys,
                _ => drop(self.children.remove(id)),
            }
        }
        self.link();
        self.reviewed = Some(tables);
    }

    // Builds.

    /// Does a bounded amount of work on the missing indexes. No transaction may be open, and the log is at `cursor`.
    pub async fn advance(&mut self, work: &mut Workspace, cursor: u64) -> Result<()> {
        if let Some(build) = &mut self.build
            && let Some(child) = self.children.get_mut(&build.id)
        {
            let id = build.id.clone();
            match build.advance(work, &child.keys, cursor).await? {
                BuildStatus::Running => return Ok(()),
                BuildStatus::Exact => {
                    child.index = self.build.take().map(|build| build.index);
                    self.attempts.remove(&id);
                }
                BuildStatus::Failed => self.drop_index(&mut work.store, &id),
            }
        }

        if let Some((table, layout)) = self.next_to_build() {
            let id = &table.schema.id;
            let attempts = self.attempts.entry(id.clone()).or_default();
            *attempts += 1;
            match *attempts {
                1 => tracing::info!("reading {id} for the index of its cascades"),
                MAX_AWAITED_BUILDS => tracing::warn!(
                    "writes or locks keep the index of {id} from being filled. Until it is, the sinks lack what cascades do to that table"
                ),
                _ => tracing::debug!("reading {id} for the index of its cascades again"),
            }
            self.decoders.remove(id);
            self.build = Some(Build::start(work, &self.children[id].keys, table.clone(), layout));
        }
        Ok(())
    }

    /// Parents come first, since a trigger that they miss would undo the work. In a cycle of keys, any table does.
    fn next_to_build(&self) -> Option<(Table, Layout)> {
        let tables = self.reviewed.as_ref()?;
        let lacks_index = |id: &TableId| self.children.get(id).is_some_and(|child| child.index.is_none());
        let waits_for_parent =
            |id: &TableId| self.children[id].keys.iter().any(|key| key.parent != *id && lacks_index(&key.parent));
        let candidates = || self.unindexed().filter(|id| tables.contains_key(id));
        let id = candidates().find(|id| !waits_for_parent(id)).or_else(|| candidates().next())?;
        Some((tables[id].clone(), Layout::new(&tables[id], &self.children[id].keys)?))
    }

    /// Takes the tables that have missed a trigger, and would miss no further one.
    pub fn take_missed(&mut self) -> Vec<TableId> {
        if self.reviewed.is_none() {
            return Vec::new();
        }
        let is_ready = |id: &TableId| self.children.get(id).is_none_or(|child| child.index.is_some());
        let ready: Vec<TableId> = self.missed.iter().filter(|id| is_ready(id)).cloned().collect();
        self.missed.retain(|id| !ready.contains(id));
        ready
    }
}
