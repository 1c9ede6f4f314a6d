//! Decides which collections are captured, as they are created, changed, renamed and dropped.
//!
//! **Invariant.** A captured table is the collection that has its name at the stream's position, or at its `since` if
//! that is later. A table that is taken from the catalog has the catalog's time there, and a snapshot for all before.
//!
//! **Crashes.** An event may be applied again after the checkpoint that it has caused. It then changes nothing, because
//! the table that it has made is not older than it.

use std::collections::BTreeMap;
use std::sync::Arc;

use pipeline_api::{Event, HeldBack, Output, Result, TableId};
use pipeline_cdc::{ExistingRows, Purpose};
use uuid::Uuid;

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
            (Operation::Rename, Some(uuid)) => self.note_earlier_name(uuid, id),
            (Operation::Drop, Some(uuid)) => drop(self.earlier_names.remove(&uuid)),
            _ => {}
        }
    }

    fn note_earlier_name(&mut self, uuid: Uuid, name: &TableId) {
        if self.config.declaration(name).is_some() || catalog::is_being_moved(name) {
            self.earlier_names.insert(uuid, name.clone());
        }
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

        if !is_current && takes_snapshots {
            self.note_coming_renames(capture).await?;
        }

        let mut held_back = Vec::new();
        let mut tables = Vec::new();
        for collection in self.catalog.collections.values() {
            held_back.extend(
                collection
                    .obstacle(&self.config, &self.earlier_names)
                    .map(|problem| HeldBack::because_of(&collection.id, problem)),
            );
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
            // The checks at the start have told of those that the first listing has.
            for held in held_back.iter().filter(|held| self.has_reviewed && !self.held_back.contains(held)) {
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
        let is_back = capture.retired().get(&collection.id).is_some_and(is_same);
        (is_back || self.config.capture.names_outright(&collection.id)) && !capture.tables().any(|table| is_same(table))
    }

    /// A collection that is taken from the catalog early may have got its name in a rename that the stream has yet to show.
    async fn note_coming_renames(&mut self, capture: &Capture) -> Result<()> {
        let may_show_too_much = |collection: &&Collection| {
            let has_new_uuid =
                capture.retired().get(&collection.id).is_some_and(|old| Some(old.uuid) != collection.uuid);
            has_new_uuid
                && self.config.lacks_declaration(&collection.id)
                && self.may_add(collection, capture)
                && self.is_expected(collection, capture)
        };
        let uuids: Vec<_> =
            self.catalog.collections.values().filter(may_show_too_much).map(|found| found.uuid).collect();
        if uuids.is_empty() {
            return Ok(());
        }
        let times = capture.position.next.previous()..=self.catalog.time;
        for (uuid, name) in history::renames(&self.connection, &self.config, times).await? {
            if uuids.contains(&Some(uuid)) {
                self.note_earlier_name(uuid, &name);
            }
        }
        Ok(())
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
        let is_capturable =
            collection.uuid.is_some() && collection.obstacle(&self.config, &self.earlier_names).is_none();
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

/// The table of this name, if the event concerns it.
fn affected(capture: &Capture, id: &TableId, event: &ChangeEvent) -> Option<Arc<Table>> {
    capture.table(id).filter(|table| table.since < event.time).cloned()
}
