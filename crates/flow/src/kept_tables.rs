//! The [`KeptRows`] of all tables that need them.
//!
//! **Crashes.** The store of a paused table is not opened, and goes from checkpoint to checkpoint as it is.

use std::collections::{BTreeMap, BTreeSet};

use pipeline_api::{ChangeBatch, Event, Partition, Recopy, RecopyCause, Result, TableId};
use pipeline_operators::failure::Failure;
use pipeline_plan::plan::{KeptRows as Place, Plan};
use pipeline_state::{StateConfig, UnsyncedFile};

use crate::kept_rows::{KeptRows, KeptTable, StoredRows};

pub struct KeptTables {
    /// By the table, and by [`StoredRows::partition`].
    open: BTreeMap<(TableId, Option<u32>), KeptRows>,
    saved: Vec<StoredRows>,
    /// The source's partitions, if each has operators of its own.
    partitions: Vec<Partition>,
    /// The tables of which a new store would lack rows.
    delivered: BTreeSet<TableId>,
    config: StateConfig,
}

impl KeptTables {
    pub fn open(
        plan: &Plan,
        config: StateConfig,
        partitions: &[Partition],
        saved: Vec<StoredRows>,
        delivered: BTreeSet<TableId>,
    ) -> Result<Self> {
        let mut tables = Self { open: BTreeMap::new(), saved, partitions: partitions.to_vec(), delivered, config };
        tables.replan(plan)?;
        Ok(tables)
    }

    pub fn replan(&mut self, plan: &Plan) -> Result<()> {
        let mut wanted = Vec::new();
        for (id, table) in &plan.table_plans {
            let Some(place) = table.kept_rows else { continue };
            let stream = &plan.topology.streams[id];
            let schema = if place == Place::BeforeTransform { table.input() } else { &table.output };
            let is_needed =
                stream.is_read() || table.transform.as_ref().is_some_and(|transform| transform.needs_whole_deletes());
            let own = self.partitions.iter().filter(|partition| partition.table == *id && !stream.readers.is_empty());
            let numbers = BTreeSet::from_iter(own.map(|partition| Some(partition.number)));
            for partition in if numbers.is_empty() { [None].into() } else { numbers } {
                wanted.push(KeptTable { schema, partition, is_needed, has_delivered: self.delivered.contains(id) });
            }
        }

        let config = self.config.divided_by(wanted.len());
        let mut earlier = std::mem::take(&mut self.open);
        for table in wanted {
            let key = (table.schema.id.clone(), table.partition);
            let rows = match earlier.remove(&key).filter(|rows| rows.has_key_of(table.schema)) {
                Some(mut rows) => {
                    rows.set_schema(table.schema);
                    rows
                }
                None => {
                    let saved =
                        self.saved.extract_if(.., |saved| saved.table == key.0 && saved.partition == key.1).last();
                    KeptRows::open(table, config.clone(), saved.as_ref())?
                }
            };
            self.open.insert(key, rows);
        }
        self.delivered.extend(self.open.keys().map(|(id, _)| id.clone()));
        self.saved.retain(|saved| plan.history.paused.iter().any(|pause| pause.has(&saved.table)));
        Ok(())
    }

    /// Forgets a table's rows whenever the operators that read it do.
    pub fn accept_notice(&mut self, event: &Event) -> Result<()> {
        match event {
            Event::RecopyStarted(Recopy { cause: RecopyCause::Backfill, .. }) => return Ok(()),
            Event::RecopyStarted(_) | Event::Reset(_) | Event::Truncate { .. } => {}
            _ => return Ok(()),
        }
        let config = self.config.divided_by(self.open.len());
        for (_, rows) in self.open.iter_mut().filter(|((id, _), _)| *id == event.schema().id) {
            *rows = rows.emptied(config.clone())?;
        }
        Ok(())
    }

    /// See [`KeptRows::apply`].
    pub fn apply(&mut self, batch: &ChangeBatch, failures: &mut Vec<Failure>) -> Result<ChangeBatch> {
        let id = batch.schema.id.clone();
        let partition = batch.iter().next().and_then(|change| self.partitions.get(change.partition as usize));
        let mut key = (id, partition.map(|partition| partition.number));
        if !self.open.contains_key(&key) {
            key.1 = None;
        }
        self.open.get_mut(&key).map_or_else(|| Ok(batch.clone()), |rows| rows.apply(batch, failures))
    }

    pub fn checkpoint(&mut self, unsynced: &mut Vec<UnsyncedFile>) -> Result<Vec<StoredRows>> {
        let open = self.open.values_mut().map(|rows| rows.checkpoint(unsynced));
        open.chain(self.saved.iter().cloned().map(Ok)).collect()
    }

    /// The names of the open stores' files.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.open.values().flat_map(KeptRows::files)
    }
}
