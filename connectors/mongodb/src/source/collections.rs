//! Decides which collections are captured, as they are created, changed, renamed and dropped.
//!
//! **Invariant.** A captured table is the collection that has its name at the stream's position, or at its `since` if
//! that is later. A table that is taken from the catalog has the catalog's time there, and a snapshot for all before.
//!
//! **Crashes.** An event may be applied again after the checkpoint that it has caused. It then changes nothing, because
//! the table that it has made is not older than it.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{Event, HeldBack, Output, Problem, Result, TableId};
use pipeline_cdc::{ExistingRows, Purpose};

use super::event::{ChangeEvent, Operation};
use super::{Capture, history};
use crate::catalog::{self, Catalog, Collection};
use crate::client::{ClusterTime, Connection};
use crate::config::MongodbConfig;
use crate::table::{EarlierNames, Table};

pub struct CollectionTracker {
    pub config: MongodbConfig,
    pub connection: Connection,
    pub earlier_names: EarlierNames,
    /// The latest listing.
    catalog: Catalog,
    /// The time of the last event after which the catalog must be looked at.
    review_after: Option<ClusterTime>,
    has_reviewed: bool,
    held_back: Vec<HeldBack>,
    estimated_rows: BTreeMap<TableId, u64>,
}

impl CollectionTracker {
    pub fn new(config: MongodbConfig, connection: Connection, catalog: Catalog, earlier_names: EarlierNames) -> Self {
        let review_after = Some(catalog.time);
        Self {
            config,
            connection,
            earlier_names,
            catalog,
            review_after,
            has_reviewed: false,
            held_back: Vec::new(),
            estimated_rows: BTreeMap::new(),
        }
    }

    pub fn held_back(&self, capture: &Capture) -> Vec<HeldBack> {
        let waiting = self.held_back.iter().filter(|held| capture.table(&held.table).is_none());
        waiting.cloned().chain(capture.lost_by_rename(&self.config.capture)).collect()
    }

    pub fn needs_review(&self) -> bool {
        self.review_after.is_some()
    }

    fn selects(&self, id: &TableId) -> bool {
        self.config.capture.takes(id) && !catalog::is_internal(id)
    }

    /// Applies an event that is no write.
    pub async fn apply(
        &mut self,
        event: &ChangeEvent<'_>,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<()> {
        let Some(id) = &event.collection else { return Ok(()) };
        let new_name = (event.operation == Operation::Rename).then(|| event.new_name()).transpose()?;
        self.note_name(event, id);
        let is_selected = self.selects(id) || new_name.as_ref().is_some_and(|name| self.selects(name));
        if !is_selected || matches!(event.operation, Operation::Other | Operation::Invalidate) {
            return Ok(());
        }

        capture.flush(output).await?;
        self.review_after = Some(event.time);
        match (event.operation, new_name) {
            (_, Some(new_name)) => self.rename(event, id, new_name, capture, output).await,
            (Operation::Create, _) => self.create(event, id, capture).await,
            (Operation::Modify, _) => self.modify(event, id, capture).await,
            _ => {
                let Some(table) = affected(capture, id, event) else { return Ok(()) };
                capture.retire_table(&table);
                capture.snapshot.absorb(Event::Dropped(table.schema.clone()), output).await
            }
        }
    }

    fn note_name(&mut self, event: &ChangeEvent, id: &TableId) {
        match (event.operation, event.uuid) {
            (Operation::Rename, Some(uuid)) if self.config.declaration(id).is_some() || is_being_moved(id) => {
                self.earlier_names.insert(uuid, id.clone())
            }
            (Operation::Drop, Some(uuid)) => self.earlier_names.remove(&uuid),
            _ => None,
        };
    }

    async fn create(&mut self, event: &ChangeEvent<'_>, id: &TableId, capture: &mut Capture) -> Result<()> {
        if affected(capture, id, event).is_some_and(|table| Some(table.uuid) != event.uuid) {
            return Err(self.replaced(id));
        }
        let collection = Collection::new(id.clone(), event.uuid, event.description()?);
        if !self.may_add(&collection, capture) {
            return Ok(());
        }
        // A transaction may create a collection and write to it at one time.
        let table = self.new_table(&collection, event.time.previous());
        if capture.retired().contains_key(id) {
            self.add(table, capture).await
        } else {
            capture.add_table(table, ExistingRows::Skip)
        }
    }

    async fn modify(&mut self, event: &ChangeEvent<'_>, id: &TableId, capture: &mut Capture) -> Result<()> {
        let Some(has_images) = catalog::images_setting(event.description()?) else { return Ok(()) };
        if let Some(table) = affected(capture, id, event).filter(|table| !has_images && !table.is_append_only) {
            capture.retire_table(&table);
        }
        let collection = Collection { has_images, ..Collection::new(id.clone(), event.uuid, event.earlier_options()?) };
        if self.may_add(&collection, capture) {
            self.add(self.new_table(&collection, event.time), capture).await?;
        }
        Ok(())
    }

    async fn rename(
        &mut self,
        event: &ChangeEvent<'_>,
        id: &TableId,
        new_name: TableId,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<()> {
        if let Some(replaced) = affected(capture, &new_name, event) {
            capture.retire_table(&replaced);
        }
        let Some(old) = affected(capture, id, event) else { return self.add_renamed(event, &new_name, capture).await };

        let collection = old.collection(&new_name);
        let is_added = self.may_add(&collection, capture);
        let table = self.new_table(&collection, event.time);
        let is_alike = table.schema.columns == old.schema.columns && table.form == old.form;
        let is_continued = is_added && is_alike && capture.can_continue(id, &new_name);
        let is_read_again = is_continued && capture.is_read_again(id);

        capture.retire_table(&Table { renamed_to: Some(new_name.clone()), is_continued, ..(*old).clone() });
        if is_read_again {
            capture.add_table(table, ExistingRows::Resnapshot)?;
        } else if is_added {
            self.add(table, capture).await?;
        }
        if self.selects(&new_name) && (self.config.takes_snapshots() || is_read_again) {
            capture.snapshot.absorb(Event::Renamed { schema: old.schema.clone(), to: new_name }, output).await?;
        }
        Ok(())
    }

    /// Takes a collection that was not captured under its old name. Only the catalog tells what it is like.
    async fn add_renamed(&mut self, event: &ChangeEvent<'_>, name: &TableId, capture: &mut Capture) -> Result<()> {
        self.list_after(event.time).await?;
        let listed = self.catalog.collections.get(name).filter(|found| found.uuid == event.uuid);
        let Some(collection) = listed.filter(|found| self.may_add(found, capture)) else { return Ok(()) };
        // The collection may have had no images at first. Without a snapshot, though, every change counts.
        let since = if self.config.takes_snapshots() { self.catalog.time } else { event.time };
        self.add(self.new_table(collection, since), capture).await
    }

    async fn list_after(&mut self, time: ClusterTime) -> Result<()> {
        if self.catalog.time < time {
            self.catalog = Catalog::read(&self.connection, &self.config).await?;
        }
        Ok(())
    }

    /// Adds the collections that the catalog has and that the stream has not told enough of, and finds those that
    /// cannot be captured.
    pub async fn review(&mut self, capture: &mut Capture) -> Result<()> {
        self.review_with(self.config.takes_snapshots(), capture).await
    }

    pub async fn review_with(&mut self, takes_snapshots: bool, capture: &mut Capture) -> Result<()> {
        let Some(review_after) = self.review_after else { return Ok(()) };
        self.list_after(review_after).await?;
        let is_current = capture.position.next > self.catalog.time;
        if is_current {
            self.review_after = None;
        }

        let mut held_back = Vec::new();
        let mut tables = Vec::new();
        for collection in self.catalog.collections.values() {
            held_back.extend(self.obstacle(collection).map(|problem| HeldBack::because_of(&collection.id, problem)));
            if self.may_add(collection, capture)
                && (is_current || (takes_snapshots && self.is_expected(collection, capture)))
            {
                tables.push(self.new_table(collection, self.catalog.time));
            }
        }
        for table in tables {
            self.add_with(takes_snapshots, table, capture).await?;
        }
        if held_back != self.held_back {
            // The checks at the start have told of the obstacles that the first listing shows by itself.
            let is_told = |held: &HeldBack| {
                let listed = self.catalog.collections.get(&held.table).filter(|_| !self.has_reviewed);
                listed.is_some_and(|collection| collection.obstacle(&self.config).is_some())
            };
            for held in held_back.iter().filter(|held| !is_told(held) && !self.held_back.contains(held)) {
                tracing::warn!("{held}\n  fix: {}", held.fix);
            }
            self.held_back = held_back;
            capture.request_replan();
        }
        self.has_reviewed = true;
        Ok(())
    }

    /// Whether a collection may be added while the catalog is ahead of the stream. Any other may turn out to be a renamed
    /// one, whose masks and declared columns must go with it.
    fn is_expected(&self, collection: &Collection, capture: &Capture) -> bool {
        let is_same = |table: &Table| Some(table.uuid) == collection.uuid;
        let retired = capture.retired().get(&collection.id);
        let may_be_rotated = retired.is_some() && self.lacks_declaration(&collection.id);
        let is_named = self.config.capture.names_outright(&collection.id) && !may_be_rotated;
        (retired.is_some_and(is_same) || is_named) && !capture.tables().any(|table| is_same(table))
    }

    /// Whether it would show whole documents, in a file that gives other collections columns.
    fn lacks_declaration(&self, id: &TableId) -> bool {
        !self.config.declarations.is_empty() && self.config.declaration(id).is_none()
    }

    fn obstacle(&self, collection: &Collection) -> Option<Problem> {
        let id = &collection.id;
        let earlier_name = collection.uuid.and_then(|uuid| self.earlier_names.get(&uuid));
        if earlier_name.is_some_and(is_being_moved) && self.lacks_declaration(id) {
            let message = format!("{id} has come from another database, where its `columns` may have left fields out");
            return Some(Problem::error(message).fix(format!("give it a block in `tables`, with `name: {id}`")));
        }
        collection.obstacle(&self.config)
    }

    /// Fails if a table has left the catalog although the stream has not shown that. The position must be past the
    /// catalog's time.
    pub fn check_captured(&self, capture: &Capture) -> Result<()> {
        let is_listed = |table: &Table| {
            self.catalog.collections.get(table.id()).is_some_and(|found| found.uuid == Some(table.uuid))
        };
        match capture.tables().find(|table| table.since < self.catalog.time && !is_listed(table)) {
            Some(table) => Err(self.replaced(table.id())),
            None => Ok(()),
        }
    }

    pub fn catalog_time(&self) -> ClusterTime {
        self.catalog.time
    }

    pub fn replaced(&self, id: &TableId) -> pipeline_api::Error {
        history::replaced(&self.connection, &format!("{id} is no longer the collection that was captured"))
    }

    fn may_add(&self, collection: &Collection, capture: &Capture) -> bool {
        let is_capturable = collection.uuid.is_some() && self.obstacle(collection).is_none();
        is_capturable && self.selects(&collection.id) && capture.table(&collection.id).is_none()
    }

    pub fn new_table(&self, collection: &Collection, since: ClusterTime) -> Table {
        Table::new(&self.config, collection, since, &self.earlier_names)
    }

    async fn add(&mut self, table: Table, capture: &mut Capture) -> Result<()> {
        self.add_with(self.config.takes_snapshots(), table, capture).await
    }

    async fn add_with(&mut self, takes_snapshot: bool, table: Table, capture: &mut Capture) -> Result<()> {
        if takes_snapshot {
            self.estimate(table.id(), capture).await?;
            return capture.add_table(table, ExistingRows::Snapshot);
        }
        let schema = table.schema.clone();
        let has_gap = capture.retired().contains_key(table.id());
        capture.add_table(table, ExistingRows::Skip)?;
        if has_gap {
            capture.snapshot.recopy(schema, Purpose::Repair, "it was not captured for a time")
        } else {
            Ok(())
        }
    }

    /// Lets `status` show how far the table's snapshot has come.
    pub async fn estimate(&mut self, id: &TableId, capture: &mut Capture) -> Result<()> {
        self.estimated_rows.insert(id.clone(), catalog::estimated_rows(&self.connection, id).await?);
        capture.set_estimated_rows(self.estimated_rows.clone());
        Ok(())
    }
}

/// MongoDB renames into another database by a copy under such a name. The stream does not tell what it is a copy of.
fn is_being_moved(id: &TableId) -> bool {
    id.name().starts_with("tmp") && id.name().ends_with(".renameCollection")
}

/// The table of this name, if the event concerns it.
fn affected(capture: &Capture, id: &TableId, event: &ChangeEvent) -> Option<Arc<Table>> {
    capture.table(id).filter(|table| table.since < event.time).cloned()
}
