//! The repairs of all of a sink's tables, and what it remembers of each origin from one repair to the next.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pipeline_api::{Backlog, Event, KeptRows, Result, Retention, RowSet, SinkFiles, SinkTable, TableId, lock};
use serde::{Deserialize, Serialize};

use super::baseline::{Offsets, Workshop};
use super::item::{Item, Kind};
use super::queue::{Outgoing, Queue, StoredQueue};
use super::run::Committed;
use crate::client::identity::TopicIdentity;
use crate::sink::destinations::Destinations;

/// The rows that one table of the source gives to one of the sink's.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stream {
    pub table: TableId,
    pub origin: TableId,
}

/// A checkpoint has this for each origin of which there is anything to remember.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StoredOrigin {
    #[serde(flatten)]
    pub stream: Stream,
    #[serde(flatten)]
    pub kept: KeptRows,
    emptied: Option<Emptied>,
    pub queue: Option<StoredQueue>,
}

/// The topic has no row of the origin before these offsets, so a repair need not read there.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Emptied {
    topic: TopicIdentity,
    /// Each partition with its offset.
    offsets: Vec<(i32, i64)>,
}

#[derive(Default)]
struct Origin {
    kept: KeptRows,
    retention: Retention,
    emptied: Option<Emptied>,
}

pub struct Repairs {
    pub workshop: Arc<Workshop>,
    origins: BTreeMap<Stream, Origin>,
    /// The origins of which there may be something to remember. A checkpoint looks at no other.
    noted: BTreeSet<Stream>,
    queues: BTreeMap<Stream, Queue>,
    /// The queues of the checkpoint, until the sink has been started.
    stored_queues: Vec<(Stream, StoredQueue)>,
    /// Rows may have been kept in runs that the state does not tell of.
    pub has_unknown_past: bool,
}

impl Repairs {
    pub fn new(workshop: Workshop) -> Self {
        Self {
            workshop: Arc::new(workshop),
            origins: BTreeMap::new(),
            noted: BTreeSet::new(),
            queues: BTreeMap::new(),
            stored_queues: Vec::new(),
            has_unknown_past: false,
        }
    }

    pub fn recover(&mut self, stored: Vec<StoredOrigin>) {
        for StoredOrigin { stream, kept, emptied, queue } in stored {
            self.stored_queues.extend(queue.map(|queue| (stream.clone(), queue)));
            self.noted.insert(stream.clone());
            self.origins.insert(stream, Origin { kept, emptied, ..Origin::default() });
        }
    }

    pub fn start(&mut self, tables: &[SinkTable]) -> Result<()> {
        let origins = tables.iter().flat_map(|table| table.origins.iter().map(|id| (id.clone(), table.source.clone())));
        lock(&self.workshop.sources).extend(origins);
        for (stream, stored) in std::mem::take(&mut self.stored_queues) {
            let queue = Queue::restore(self.workshop.clone(), &stream.origin, stored)?;
            self.queues.insert(stream, queue);
        }

        let mut unplanned: Vec<Stream> = self.queues.keys().cloned().collect();
        for table in tables {
            for origin in &table.origins {
                let stream = Stream { table: table.schema.id.clone(), origin: origin.clone() };
                self.noted.insert(stream.clone());
                let origin = self.origins.entry(stream).or_default();
                origin.retention = table.retention;
                origin.kept.truncated |= self.has_unknown_past && table.retention.truncated_rows;
            }
        }
        self.has_unknown_past = false;

        // The end of a repair never comes for a table that has left the plan.
        unplanned.retain(|stream| {
            !tables.iter().any(|table| table.schema.id == stream.table && table.origins.contains(&stream.origin))
        });
        unplanned.iter().try_for_each(|stream| self.push(stream, Item::notice(Kind::Cancel)).map(drop))
    }

    /// Takes any event but changes, for what it tells of the rows that are kept.
    pub fn note(&mut self, stream: &Stream, event: &Event) {
        if let Some(origin) = self.origins.get_mut(stream) {
            origin.kept.note(event);
            self.noted.insert(stream.clone());
        }
    }

    /// The queue through which an origin's records must go, if there is one.
    pub fn queue(&self, table: &TableId, origin: &TableId) -> Option<&Queue> {
        let is_its = |stream: &Stream| stream.table == *table && stream.origin == *origin;
        self.queues.iter().find(|(stream, queue)| is_its(stream) && !queue.is_empty()).map(|(_, queue)| queue)
    }

    pub fn push(&mut self, stream: &Stream, item: Item) -> Result<Option<Outgoing>> {
        let new_queue = || Queue::new(self.workshop.clone(), &stream.origin);
        self.queues.entry(stream.clone()).or_insert_with(new_queue).push(item)
    }

    /// The streams that have something waiting.
    pub fn waiting(&self) -> Vec<Stream> {
        self.queues.iter().filter(|(_, queue)| queue.is_waiting()).map(|(stream, _)| stream.clone()).collect()
    }

    /// Returns the next thing to send for a stream, or `None` if nothing can be sent now.
    pub fn advance(&mut self, stream: &Stream, destinations: &Destinations) -> Result<Option<Outgoing>> {
        let Some(queue) = self.queues.get_mut(stream) else { return Ok(None) };
        let kept = self.origins.get(stream).map_or_else(RowSet::default, |origin| origin.kept.rows(origin.retention));
        let outgoing = queue.advance(&kept)?;
        if let (Some(offsets), Some(topic)) = (queue.emptied_at.take(), destinations.identity(&stream.table)) {
            let emptied = Emptied { topic, offsets: offsets.into_iter().collect() };
            self.origins.entry(stream.clone()).or_default().emptied = Some(emptied);
            self.noted.insert(stream.clone());
        }
        Ok(outgoing)
    }

    pub fn backlogs(&self) -> Vec<Backlog> {
        self.queues.values().filter_map(Queue::report).collect()
    }

    /// Returns what a checkpoint stores, and adds its files to `files`.
    pub fn checkpoint(
        &mut self,
        committed: &Committed,
        destinations: &Destinations,
        files: &mut SinkFiles,
    ) -> Result<Vec<StoredOrigin>> {
        let mut queues = BTreeMap::new();
        for (stream, queue) in &mut self.queues {
            let origin = self.origins.entry(stream.clone()).or_default();
            let topic = destinations.identity(&stream.table);
            let emptied = origin.emptied.as_ref().filter(|emptied| emptied.topic.mismatch(topic.as_ref()).is_none());
            let starts: Offsets = emptied.into_iter().flat_map(|emptied| emptied.offsets.clone()).collect();
            if let Some(stored) = queue.checkpoint(committed, &starts, files)? {
                queues.insert(stream.clone(), stored);
                self.noted.insert(stream.clone());
            }
        }
        self.queues.retain(|stream, _| queues.contains_key(stream));

        let mut stored = Vec::new();
        for stream in std::mem::take(&mut self.noted) {
            let Some(Origin { kept, emptied, .. }) = self.origins.get(&stream) else { continue };
            let queue = queues.remove(&stream);
            if queue.is_some() || emptied.is_some() || !kept.is_empty() {
                self.noted.insert(stream.clone());
                stored.push(StoredOrigin { stream, kept: kept.clone(), emptied: emptied.clone(), queue });
            }
        }
        Ok(stored)
    }
}
