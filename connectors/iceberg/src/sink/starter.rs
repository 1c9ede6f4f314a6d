//! Brings one table to where the sink can write to it. Several tables go through this at once.
//!
//! **Crashes.** A table is created with a marker, and its schema is derived from the plan, so every step can be repeated.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use pipeline_api::{Claims, Code, Error, Marker, Result, SinkTable, TableId, fault};
use uuid::Uuid;

use super::destination::{Destination, not_planned};
use super::rebuild;
use crate::catalog::{Catalog, ddl};
use crate::commit::{Committer, Mismatch, Outcome, PreparedIn, TableState};
use crate::table::{Settings, Table, history};
use crate::upkeep::{Notifier, Refill, Target};

pub struct Starter {
    pub catalog: Arc<dyn Catalog>,
    pub settings: Arc<Settings>,
    pub cache: PathBuf,
    pub claims: Claims,
    pub upkeep: Notifier,
}

impl Starter {
    fn new_committer(&self) -> Committer {
        Committer::new(self.catalog.clone(), self.cache.clone())
    }

    /// Finishes a checkpoint's commit. Returns `None` if that drops the table.
    pub async fn recover(&self, mut state: TableState) -> Result<Option<Destination>> {
        let mut committer = self.new_committer();
        let mismatch = match committer.commit(&state, PreparedIn::EarlierSession).await? {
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

        if !state.advance() {
            return Ok(None);
        }
        let mut destination = Destination::new(state, committer);
        destination.mismatch = mismatch;
        Ok(Some(destination))
    }

    /// Gives the table `from` the planned name, and returns whether it has that name then.
    pub async fn rename(
        &self,
        tables: &mut BTreeMap<TableId, Destination>,
        from: &TableId,
        planned: &SinkTable,
    ) -> Result<bool> {
        let to = &planned.schema.id;
        let Some((known, origin)) = tables.get(from).zip(planned.origins.first()) else { return Ok(false) };
        let (state, committer, fits_state) = (known.state.clone(), known.committer.clone(), known.mismatch.is_none());
        if tables.contains_key(to) || state.is_merged() {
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
        let mut destination = tables.remove(from).ok_or_else(not_planned)?;
        destination.state.rename(to, origin);
        destination.mismatch = None;
        tables.insert(to.clone(), destination);
        Ok(true)
    }

    /// Creates or alters a table. `known` is the table as the state has it.
    pub async fn start(
        &self,
        mut known: Option<Destination>,
        planned: &SinkTable,
        lineage: Uuid,
    ) -> Result<Destination> {
        let id = &planned.schema.id;
        if let Some(mismatch) = known.as_ref().and_then(|known| known.mismatch.as_ref()).filter(|_| !planned.is_renewed)
        {
            return Err(mismatch.refusal(id));
        }
        // Upkeep must not commit while the table is altered.
        let _lock = match &known {
            Some(known) => Some(known.committer.clone().lock_owned().await),
            None => None,
        };
        known.iter_mut().for_each(|known| known.refill = None);
        let fitting = known.filter(|known| known.mismatch.is_none());

        let catalog = &*self.catalog;
        let mut table = ddl::load_or_create(catalog, planned, &self.settings, lineage).await?;
        self.claims.claim(table.uuid(), id)?;
        // An instance that has been replaced must not begin, end or give up its successor's rebuild.
        if let Some(known) = fitting.as_ref().filter(|_| table.rebuild().is_some() || planned.rebuild.is_some())
            && !known.state.has_rows_of(table.marker()?.checkpoint)
        {
            return Err(Error::new(Code::Conflict, "another writer has committed to it"));
        }
        if fitting.as_ref().is_none_or(|known| known.state.rebuild.is_none()) {
            table = rebuild::abandon_unknown(catalog, table).await?;
        }
        if planned.is_renewed && history::is_rolled_back(&table)? {
            table = ddl::accept_rollback(catalog, &table).await?;
        }
        let marker = table.own_marker(Some(lineage))?;
        let mut destination = match fitting {
            Some(known) => known,
            None => self.new_destination(planned, &table, &marker)?,
        };

        let target = Target::new(&destination.state, &destination.committer);
        let table = rebuild::follow_plan(catalog, table, planned, &mut destination.state, &target, &self.cache).await?;
        let table = ddl::alter(catalog, table, planned, &self.settings).await?;
        destination.start(&table, planned, &self.settings, &self.cache).await?;
        // A re-snapshot replaces rows, so fewer are left to convert once it has ended.
        if planned.rebuild.is_none() {
            destination.refill = Refill::start(Target::new(&destination.state, &destination.committer), &table)?;
        }
        // An earlier run may have left small files in the table.
        self.upkeep.touch(target);
        Ok(destination)
    }

    /// Takes a table out of the plan. Its rebuild, if it has one, gets no more rows.
    pub async fn stop(&self, destination: &mut Destination) -> Result<()> {
        let was_planned = destination.is_planned();
        destination.stop();
        let state = &destination.state;
        if state.rebuild.is_none() || destination.refill.is_some() || destination.mismatch.is_some() {
            return Ok(());
        }
        let Some(table) = self.catalog.load_same(&state.table, state.uuid).await? else { return Ok(()) };

        // A re-snapshot of a dropped table would find no row, so the branch is whole once it has had the drop.
        if state.origins().all(|origin| origin.is_dropped) {
            destination.refill = Refill::start(Target::new(state, &destination.committer), &table)?;
        } else if let Some(snapshot) = table.metadata().current_snapshot_id().filter(|_| was_planned) {
            tracing::warn!(
                "the rebuild of Iceberg table {} gets no more rows, so its readers keep the last whole table. Its later \
                 changes stay in Iceberg snapshot {snapshot}",
                table.id
            );
        }
        Ok(())
    }

    /// Starts a new state for a table. One that has had commits is accepted only if a re-snapshot is to fill it again.
    fn new_destination(&self, planned: &SinkTable, table: &Table, marker: &Marker) -> Result<Destination> {
        let id = &planned.schema.id;
        if marker.checkpoint > 0 && !planned.is_renewed {
            let cause = format!("it holds checkpoint {}, which the state does not know of", marker.checkpoint);
            return Err(Mismatch::Changed(cause).refusal(id));
        }

        let state = TableState::new(id, table.uuid(), marker.checkpoint, planned.origins.first().unwrap_or(id));
        Ok(Destination::new(state, self.new_committer()))
    }
}
