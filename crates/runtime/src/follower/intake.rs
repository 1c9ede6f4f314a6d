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
use super::tables::Tables;
use super::worker::{Order, Restart};
use crate::checkpoint::{Boundary, Purpose, Segment};
use crate::engine::reply_of;

/// A segment is removed whole, so this is about how much of the queue outlasts its delivery.
const SEGMENT_BYTES: u64 = 16 << 20;
const NOTABLE_WAIT: Duration = Duration::from_secs(30);

pub struct Intake {
    follower: Arc<Follower>,
    folder: PathBuf,
    orders: mpsc::UnboundedSender<Order>,
    /// The tables and their file. There are none before the sink's first start as a follower.
    tables: Arc<Tables>,
    tables_file: Option<Extent>,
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
        tables: Arc<Tables>,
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
            tables_file: queue.contents.tables,
            filled: Vec::new(),
            current: None,
            has_events_since_boundary: false,
        }
    }

    /// If the tables have changed, this waits until the sink has committed its queue and has taken the new ones. Returns
    /// the tables that it was to rename, and has not.
    pub async fn start(&mut self, tables: Vec<SinkTable>) -> Result<Vec<TableId>> {
        if self.tables_file.is_some() && self.tables.are(&tables) {
            let _ = self.orders.send(Order::Continue);
            return Ok(Vec::new());
        }
        self.tables = Arc::new(Tables::of(&tables));
        let (reply, restarted) = oneshot::channel();
        let _ = self.orders.send(Order::Restart(Restart { tables, once_started: self.tables.clone(), reply }));
        let mut restarted = std::pin::pin!(reply_of(restarted));
        let refused_renames = match tokio::time::timeout(NOTABLE_WAIT, &mut restarted).await {
            Ok(refused) => refused,
            Err(_) => {
                tracing::warn!(
                    "every sink waits until the {} sink has taken a change of its tables",
                    self.follower.key
                );
                restarted.await
            }
        };

        let replaced = self.tables_file.replace(blocking(|| self.tables.write(&self.folder))?);
        self.follower.standing.send_modify(|standing| standing.spent_files.extend(replaced.map(|extent| extent.file)));
        Ok(refused_renames)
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
        let mut written = std::mem::take(&mut self.filled);
        if let Some((start, journal)) = &mut self.current {
            written.push(Segment { start: *start, extent: blocking(|| journal.seal())? });
        }

        self.follower.standing.send_modify(|standing| {
            let mut contents = standing.queue.contents.clone();
            contents.segments.retain(|known| written.iter().all(|segment| segment.start != known.start));
            contents.segments.extend(written);
            contents.end = self.end;
            contents.head = boundary;
            contents.tables.clone_from(&self.tables_file);
            standing.sealed = Some(contents);
        });
        Ok(())
    }

    fn append(&mut self, frame: Frame) -> Result<()> {
        if let Some((start, mut full)) = self.current.take_if(|(_, journal)| journal.bytes() >= SEGMENT_BYTES) {
            self.filled.push(Segment { start, extent: blocking(|| full.seal())? });
        }
        let current = match self.current.take() {
            Some(current) => current,
            None => (self.end, blocking(|| Journal::create(&self.folder))?),
        };
        let (start, journal) = self.current.insert(current);
        journal.append(&frame.encode(&self.tables)?)?;
        self.end = *start + journal.bytes();
        Ok(())
    }
}
