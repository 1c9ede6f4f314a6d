//! Keeps the events of paused tables that no snapshot could make up for, and replays them when the pause ends.
//!
//! **Invariant.** Each event of such a table has either reached the flow, or waits in its spool behind all earlier ones.
//! The source takes no step while a spool is being replayed, and the plan has that table as its next event does.
//!
//! **Crashes.** A checkpoint holds each spool's extent together with the source's position and the sinks' commits. What
//! was appended later is cut off, and what was replayed later is replayed again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use pipeline_api::journal::{Extent, Journal};
use pipeline_api::{
    Code, Column, Error, Event, ExcludedColumn, Identities, Result, Source, TableId, TableSchema, cast,
};
use pipeline_plan::config::Pipeline;

use super::spooled_event::Spooled;

pub struct Spools {
    folder: PathBuf,
    most_bytes: u64,
    paused: BTreeSet<TableId>,
    journals: BTreeMap<TableId, Journal>,
    /// The schemas with which the tables that are being replayed are in the plan.
    planned: BTreeMap<TableId, Arc<TableSchema>>,
    /// A plan has been made since the last event was replayed. Every sink commits at the checkpoint before a plan.
    is_checkpointed: bool,
    spent_files: Vec<String>,
}

/// What a replay needs next.
pub enum Replay {
    Item(Spooled),
    /// A checkpoint, and a new plan.
    Replan,
}

/// The spools' part of a checkpoint.
pub struct Sealed {
    pub extents: Vec<(TableId, Extent)>,
    /// These can be removed once the checkpoint is committed.
    pub spent_files: Vec<String>,
}

impl Spools {
    pub fn open(
        pipeline: &Pipeline,
        folder: PathBuf,
        stored: &[(TableId, Extent)],
        paused: BTreeSet<TableId>,
    ) -> Result<Self> {
        let mut journals = BTreeMap::new();
        let mut spent_files = Vec::new();
        for (id, extent) in stored {
            if pipeline.sources.selects(id) {
                journals.insert(id.clone(), Journal::open(&folder, extent)?);
            } else {
                tracing::warn!("{id} has been taken out of the file, so the changes that waited for it are dropped");
                spent_files.push(extent.file.clone());
            }
        }
        let most_bytes = pipeline.most_spooled_bytes;
        Ok(Self { folder, most_bytes, paused, journals, planned: BTreeMap::new(), is_checkpointed: true, spent_files })
    }

    /// Whether this table's events must be [appended](Self::append).
    #[inline]
    pub fn takes(&self, id: &TableId) -> bool {
        self.paused.contains(id)
    }

    pub fn append(&mut self, id: &TableId, item: Spooled) -> Result<()> {
        let frame = item.encode()?;
        if self.journals.values().map(Journal::bytes).sum::<u64>() + frame.len() as u64 > self.most_bytes {
            let message = format!("{id} is paused, and the changes that wait have filled `pipeline.pause.max-size`");
            return Err(
                Error::new(Code::TooLarge, message).with_fix("remove the cause of the pause, or raise that size")
            );
        }
        match self.journals.get_mut(id) {
            Some(journal) => journal.append(&frame),
            None => self.journals.entry(id.clone()).or_insert(Journal::create(&self.folder)?).append(&frame),
        }
    }

    /// The tables that the plan must have in place of the source's own, with their identities.
    pub fn plan(&mut self, source: &dyn Source) -> Result<(Vec<Arc<TableSchema>>, Identities)> {
        source.check_tables()?;
        let mut tables = source.tables();
        let mut identities = source.identities();
        tables.retain(|table| !self.paused.contains(&table.id));
        self.planned.clear();
        self.is_checkpointed = true;
        for (id, journal) in self.journals.iter().filter(|(id, _)| !self.paused.contains(id)) {
            let Some(Spooled::Event(event)) = journal.peek()?.as_deref().map(Spooled::decode).transpose()? else {
                continue;
            };
            let declared = tables.iter().position(|table| table.id == *id).map(|index| tables.remove(index));
            let excluded = source.notes().remove(id).unwrap_or_default().excluded;
            tables.push(as_declared(event.schema(), declared.as_deref(), &excluded));
            // Another table may have taken the name at any point, so the masks must take each schema for a new table's.
            let stand_in = xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(event.schema())?);
            identities.entry(id.clone()).or_default().insert(0, stand_in);
            self.planned.insert(id.clone(), event.schema().clone());
        }
        tables.sort_by(|left, right| left.id.cmp(&right.id));
        Ok((tables, identities))
    }

    /// The table whose spool is being replayed, if there is one.
    pub fn replayed(&self) -> Option<&TableId> {
        self.unfinished().next()
    }

    /// The tables whose spools are to be replayed. A re-snapshot that the source has ended may still be in them.
    pub fn unfinished(&self) -> impl Iterator<Item = &TableId> {
        self.journals.keys().filter(|id| !self.paused.contains(id))
    }

    /// Whether the source's snapshots of this table reach the sinks only later, under another plan.
    pub fn delays(&self, id: &TableId) -> bool {
        self.paused.contains(id) || self.journals.contains_key(id)
    }

    /// Takes the next item of the [replayed](Self::replayed) spool.
    pub fn replay(&mut self, id: &TableId) -> Result<Replay> {
        let Some(journal) = self.journals.get_mut(id) else { return Ok(Replay::Replan) };
        let Some(frame) = journal.peek()? else {
            tracing::info!("{id} has caught up with the changes that waited for it");
            self.spent_files.extend(self.journals.remove(id).map(|used| used.name().to_owned()));
            return Ok(Replay::Replan);
        };

        let item = Spooled::decode(&frame)?;
        if let Spooled::Event(event) = &item {
            // A source lets no change of the table come between a checkpoint and the start of a re-snapshot.
            let needs_checkpoint = !matches!(event, Event::Changes(_)) && !self.is_checkpointed;
            if needs_checkpoint || self.planned.get(id) != Some(event.schema()) {
                return Ok(Replay::Replan);
            }
        }
        journal.pass(&frame);
        self.is_checkpointed = false;
        Ok(Replay::Item(item))
    }

    /// Makes the spools durable.
    pub fn seal(&mut self) -> Result<Sealed> {
        let extents = self.journals.iter_mut().map(|(id, journal)| Ok((id.clone(), journal.seal()?)));
        Ok(Sealed { extents: extents.collect::<Result<_>>()?, spent_files: std::mem::take(&mut self.spent_files) })
    }
}

/// A spooled schema without the excluded columns, and with the types that the source declares now where the rows can be
/// converted to those. An edit that has cured the pause then applies to the rows that have waited.
fn as_declared(spooled: &TableSchema, declared: Option<&TableSchema>, excluded: &[ExcludedColumn]) -> Arc<TableSchema> {
    let is_excluded =
        |column: &Column| excluded.iter().any(|own| own.name == column.name || own.matched_as.name() == column.name);
    let mut schema = spooled.clone();
    schema.columns.retain(|column| !is_excluded(column));
    schema.key = spooled.key_columns().filter_map(|key| schema.position(&key.name)).collect();
    for column in &mut schema.columns {
        let is_same = |now: &&Column| now.id == column.id && cast::is_convertible(&column.ty, &now.ty);
        if let Some(now) = declared.and_then(|declared| declared.columns.iter().find(is_same)) {
            column.ty = now.ty.clone();
            column.hint = now.hint.clone();
        }
    }
    Arc::new(schema)
}
