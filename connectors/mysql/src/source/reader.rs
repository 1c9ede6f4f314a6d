//! The binlog as the capture loop reads it.

use std::time::{Duration, Instant};

use mysql_async::binlog::events::Event;
use pipeline_api::{HeldBack, Output, Result};
use pipeline_cdc::{Applied, LogReader, RunEnd, StoredProgress};

use super::capture::Capture;
use super::handler::EventHandler;
use crate::binlog::{Binlog, ChangeBuffer};
use crate::config::Startup;
use crate::position::Position;
use crate::state::Details;

/// A scan of the catalog that the log calls for waits this long for the log's end, where it is most likely to hold.
const SCAN_DELAY: Duration = Duration::from_secs(2);
/// The catalog is scanned this often in any case, for what was altered with the binlog switched off.
const SCAN_INTERVAL: Duration = Duration::from_secs(60);

/// An idle server sends two heartbeats a second, so a longer silence is no evidence that it has nothing more.
const MAX_IDLE_SILENCE: Duration = Duration::from_millis(1500);

pub struct BinlogReader {
    handler: EventHandler,
    /// `None` if an earlier run has finished the snapshot.
    binlog: Option<Binlog>,
    received: std::vec::IntoIter<Event>,
    /// An event to apply again after a checkpoint. It comes before those in `received`.
    deferred: Option<Event>,
    /// When the server last sent anything.
    received_at: Instant,
}

impl BinlogReader {
    pub fn new(handler: EventHandler, binlog: Option<Binlog>) -> Self {
        Self { handler, binlog, received: Vec::new().into_iter(), deferred: None, received_at: Instant::now() }
    }

    fn is_scan_due(&self) -> bool {
        let interval = if !self.handler.tracker.wants_review {
            SCAN_INTERVAL
        } else if self.is_drained() {
            Duration::ZERO
        } else {
            SCAN_DELAY
        };
        let reviewer = &self.handler.reviewer;
        self.binlog.is_some() && reviewer.pending().is_none() && reviewer.time_since_scan() >= interval
    }
}

impl LogReader for BinlogReader {
    type Position = Position;
    type Buffer = ChangeBuffer;
    type Details = Details;

    const STEP_BYTES: usize = 512 << 10;
    /// MariaDB logs whole seconds, so its lag can seem a second longer than it is.
    const CURRENT_LAG: Duration = Duration::from_secs(2);

    fn has_record(&self) -> bool {
        self.deferred.is_some() || !self.received.as_slice().is_empty()
    }

    fn is_drained(&self) -> bool {
        !self.has_record() && self.binlog.as_ref().is_none_or(Binlog::is_drained)
    }

    async fn receive(&mut self) -> Result<()> {
        let Some(binlog) = &mut self.binlog else { return std::future::pending().await };
        self.received = binlog.next().await?.into_iter();
        self.received_at = Instant::now();
        Ok(())
    }

    async fn apply_next(&mut self, capture: &mut Capture, output: &mut dyn Output) -> Result<Applied> {
        let Some(event) = self.deferred.take().or_else(|| self.received.next()) else { return Ok(Applied::Deferred) };
        let applied = self.handler.apply(&event, capture, output).await?;
        if applied == Applied::Deferred {
            self.deferred = Some(event);
        }
        Ok(applied)
    }

    /// A review must be applied exactly at its position, since a later statement may contradict it.
    fn wants_pause(&self) -> bool {
        self.handler.is_review_due()
    }

    async fn between_transactions(&mut self, capture: &mut Capture, output: &mut dyn Output) -> Result<()> {
        if self.is_drained() {
            capture.note_idle();
        }
        let cursor = self.handler.cursor();
        self.handler.tracker.reads.log.advance(cursor, capture.position.gtids.clone());
        if self.is_scan_due() {
            self.handler.scan(capture).await?;
        }

        let EventHandler { tracker, reviewer, cascades, work, .. } = &mut self.handler;
        if reviewer.is_due(cursor) {
            reviewer.review(tracker, capture)?;
            cascades.review(&mut work.store);
            if capture.snapshot.is_done() {
                tracker.reads.pool.close_idle_sessions().await;
            }
        }
        self.handler.catch_up_on_work(capture, output).await
    }

    fn is_busy(&self) -> bool {
        self.handler.cascades.is_building() || self.handler.work.store.has_discarded_keys()
    }

    /// The position may have no offset yet, while the cursor always has one.
    fn applied_offset(&self, _: &Position) -> u64 {
        self.handler.cursor()
    }

    fn server_lag(&self, _: &Position) -> Result<Duration> {
        let silence = self.received_at.elapsed();
        Ok(if silence > MAX_IDLE_SILENCE { silence } else { Duration::ZERO })
    }

    /// The first review is at the position where the binlog ended when the source was opened, or later.
    fn has_caught_up(&self) -> bool {
        self.has_finished_earlier() || (self.handler.reviewer.has_reviewed() && self.handler.cascades.is_settled())
    }

    fn may_finish(&self, _: &Position) -> bool {
        self.handler.tracker.config.startup == Startup::Snapshot
    }

    fn has_finished_earlier(&self) -> bool {
        self.binlog.is_none()
    }

    fn prepare_checkpoint(&mut self) -> Result<()> {
        self.handler.details.store = self.handler.work.store.checkpoint()?;
        Ok(())
    }

    fn details(&self, StoredProgress { copies, finished }: StoredProgress) -> Details {
        Details { copies, finished, cascades: self.handler.cascades.save(), ..self.handler.details.clone() }
    }

    fn confirm(&mut self) {
        self.handler.work.store.confirm();
    }

    fn held_back(&self, capture: &Capture) -> Vec<HeldBack> {
        let mut held_back = self.handler.reviewer.held_back().to_vec();
        held_back.extend(self.handler.cascades.held_back());
        held_back.extend(capture.lost_by_rename(&self.handler.tracker.config.capture));
        held_back
    }

    async fn close(self, _: RunEnd) -> Result<()> {
        self.handler.tracker.reads.pool.close_idle_sessions().await;
        Ok(())
    }
}
