//! Appends the engine's events to a follower's queue.
//!
//! **Invariant.** What a checkpoint names of the queue is durable before that checkpoint is stored, and ends in a boundary.
//!
//! **Crashes.** No session appends to an earlier one's segment, so whatever lies past a checkpoint's extent is never read.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pipeline_api::journal::{Extent, Journal};
use pipeline_api::{Event, Result, SinkTable, TableId};
use pipeline_storage::blocking;
use tokio::sync::{mpsc, oneshot};

use super::frame::Frame;
use super::standing::Follower;
use super::tables::{self, Tables};
use super::worker::{Order, Restart};
use crate::checkpoint::{Boundary, Purpose, Segment};
use crate::engine::reply_of;

/// A segment is removed whole, so this is about how much of the queue outlasts its delivery.
const SEGMENT_BYTES: u64 = 16 << 20;
const NOTABLE_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub enum Phase {
    /// The session's first plan is still to come. It is stored only if the sink takes it, so that an edit can be undone.
    Starting,
    StartingWithoutSink,
    Running,
}

pub struct Intake {
    follower: Arc<Follower>,
    folder: PathBuf,
    orders: mpsc::UnboundedSender<Order>,
    /// The tables of the latest plan. There are none before the sink's first start as a follower.
    tables: Option<Tables>,
    /// The files of tables that have been written since the last checkpoint.
    new_tables: Vec<Extent>,
    phase: Phase,
    /// The segments that have been filled since the last checkpoint.
    filled: Vec<Segment>,
    /// The segment that is being written, with the place of its first frame.
    current: Option<(u64, Journal)>,
    end: u64,
    has_events_since_boundary: bool,
    has_events_since_barrier: bool,
}

impl Intake {
    pub(super) fn new(
        follower: Arc<Follower>,
        folder: PathBuf,
        tables: Option<Tables>,
        phase: Phase,
        orders: mpsc::UnboundedSender<Order>,
    ) -> Self {
        let queue = follower.standing.borrow().queue.clone();
        Self {
            follower,
            folder,
            orders,
            tables,
            end: queue.contents.end,
            has_events_since_barrier: queue.bytes() > 0,
            new_tables: Vec::new(),
            phase,
            filled: Vec::new(),
            current: None,
            has_events_since_boundary: false,
        }
    }

    /// Returns the tables that the sink was to rename, and has not.
    ///
    /// A change of the tables goes into the queue, unless the engine must wait until the sink has taken it.
    pub async fn start(&mut self, tables: Vec<SinkTable>) -> Result<Vec<TableId>> {
        let is_changed = !self.tables.as_ref().is_some_and(|known| known.are(&tables));
        let must_wait = is_changed && self.must_wait_for(&tables);
        self.phase = Phase::Running;
        if !must_wait {
            let _ = self.orders.send(Order::Continue);
        }
        if !is_changed {
            return Ok(Vec::new());
        }
        let file = blocking(|| tables::write(&tables, &self.folder))?;
        self.new_tables.push(file.clone());
        self.tables = Some(Tables::of(&tables));
        if !must_wait {
            return self.append_tables(file).map(|()| Vec::new());
        }

        let (reply, restarted) = oneshot::channel();
        let _ = self.orders.send(Order::Restart(Restart { tables, file, reply }));
        let mut restarted = std::pin::pin!(reply_of(restarted));
        if let Ok(refused_renames) = tokio::time::timeout(NOTABLE_WAIT, &mut restarted).await {
            return Ok(refused_renames);
        }
        tracing::warn!("every sink waits until the {} sink has taken a change of its tables", self.follower.key);
        Ok(restarted.await)
    }

    fn must_wait_for(&self, tables: &[SinkTable]) -> bool {
        let Some(known) = &self.tables else { return true };
        // An edit or a request that renews or removes a table may cure what the sink refuses of its queue.
        let next = Tables::of(tables);
        let may_cure = tables.iter().any(|table| table.is_renewed)
            || known.iter().any(|table| next.get(&table.schema.id).is_none());
        // The engine copies a renamed table unless every sink says that it has renamed its own.
        tables.iter().any(|table| table.renamed_from.is_some())
            || match self.phase {
                Phase::Starting => true,
                Phase::StartingWithoutSink => may_cure,
                Phase::Running => false,
            }
    }

    fn append_tables(&mut self, file: Extent) -> Result<()> {
        if std::mem::take(&mut self.has_events_since_barrier) {
            let head = self.follower.standing.borrow().queue.contents.head.clone();
            self.append(Frame::Boundary(Boundary { purpose: Purpose::Barrier, ..head }))?;
        }
        self.has_events_since_boundary = true;
        self.append(Frame::Tables(file))
    }

    pub fn write(&mut self, event: Event, origin: TableId) -> Result<()> {
        self.has_events_since_boundary = true;
        self.has_events_since_barrier = true;
        self.append(Frame::Event { event, origin })
    }

    pub fn align(&mut self) -> Result<()> {
        if self.has_events_since_boundary { self.append(Frame::Align) } else { Ok(()) }
    }

    /// Makes the queue durable, for the checkpoint that `boundary` stands for.
    pub fn seal(&mut self, boundary: Boundary) -> Result<()> {
        let is_barrier = boundary.purpose == Purpose::Barrier && std::mem::take(&mut self.has_events_since_barrier);
        if std::mem::take(&mut self.has_events_since_boundary) || is_barrier {
            self.append(Frame::Boundary(boundary.clone()))?;
        }
        // Only a closed segment is removed, and a queue that has gone quiet should keep no rows.
        let is_open = boundary.purpose == Purpose::Changes;
        let mut written = std::mem::take(&mut self.filled);
        if let Some((start, journal)) = &mut self.current {
            written.push(Segment { start: *start, extent: blocking(|| journal.seal())?, is_open });
        }
        self.current.take_if(|_| !is_open);

        self.follower.standing.send_modify(|standing| {
            let mut contents = standing.queue.contents.clone();
            contents.segments.retain(|known| written.iter().all(|segment| segment.start != known.start));
            contents.segments.extend(written);
            contents.end = self.end;
            contents.head = boundary;
            contents.tables.append(&mut self.new_tables);
            standing.sealed = Some(contents);
        });
        Ok(())
    }

    fn append(&mut self, frame: Frame) -> Result<()> {
        if let Some((start, mut full)) = self.current.take_if(|(_, journal)| journal.bytes() >= SEGMENT_BYTES) {
            self.filled.push(Segment { start, extent: blocking(|| full.seal())?, is_open: false });
        }
        let current = match self.current.take() {
            Some(current) => current,
            None => (self.end, blocking(|| Journal::create(&self.folder))?),
        };
        let (start, journal) = self.current.insert(current);
        journal.append(&frame.encode(self.tables.get_or_insert_default())?)?;
        self.end = *start + journal.bytes();
        Ok(())
    }
}
