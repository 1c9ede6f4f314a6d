//! The replication stream as the capture loop reads it.
//!
//! **Invariant.** The slot is confirmed no further than the LSN of a checkpoint that every sink has committed.
//!
//! **Crashes.** A scan of the catalog that has not been applied is lost, and the next start makes one of its own.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use pipeline_api::{Code, Error, HeldBack, Output, Result};
use pipeline_cdc::{Applied, CapturedTable, LogReader, RunEnd, StoredProgress};

use super::capture::Capture;
use super::changes::ChangeBuffer;
use super::handler::{Handled, MessageHandler};
use super::heartbeat::Heartbeat;
use super::tracker::{CatalogScan, Review, compare_with_catalog};
use super::watch::CatalogWatch;
use crate::catalog::CatalogTable;
use crate::client::wire::{self, Frame};
use crate::config::Startup;
use crate::log::Replication;
use crate::log::oversized::{self, OversizedRow};
use crate::log::pgoutput::{self, Message};
use crate::lsn::Lsn;
use crate::slot;
use crate::state::{Details, Position};
use crate::toast::Lookahead;

/// The time between two reconnections that advance the slot, while the stream may not confirm it.
const ADVANCE_INTERVAL: Duration = Duration::from_secs(30);
const IDLE_CONNECTION_LIFE: Duration = Duration::from_secs(5);
/// How long the end of a run tries to confirm its last position.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// The three ways in which the source hears of the server.
pub struct Feeds {
    pub replication: Replication,
    /// The position that `replication` confirms.
    pub confirmed: Arc<AtomicU64>,
    pub watch: CatalogWatch,
    pub heartbeat: Heartbeat,
}

pub struct WalReader {
    handler: MessageHandler,
    feeds: Feeds,
    /// The checkpoint's details. Its tables, snapshots and re-reads are kept elsewhere while the source runs.
    details: Details,
    /// Whole messages that have been received and not yet applied.
    unread: Bytes,
    /// How far the slot has been advanced by SQL.
    advanced_to: Lsn,
    advanced_at: Instant,
    /// When the idle connections of reads were last closed.
    tidied_at: Instant,
    /// The position that the catalog's watch has last been told of.
    watched_to: Lsn,
    /// A scan that differs from the captured tables. It applies once the log has passed its mark.
    pending_scan: Option<CatalogScan>,
    /// The mark of the start. It is `None` once the log has passed it, and the scan of that moment has been applied.
    start_mark: Option<Lsn>,
}

impl WalReader {
    /// `scan` is the one that was made at the start.
    pub fn new(
        handler: MessageHandler,
        feeds: Feeds,
        details: Details,
        scan: CatalogScan,
        capture: &mut Capture,
    ) -> Self {
        let has_differences = !compare_with_catalog(&scan.tables, capture).is_empty();
        Self {
            handler,
            feeds,
            details,
            unread: Bytes::new(),
            advanced_to: Lsn::default(),
            advanced_at: Instant::now(),
            tidied_at: Instant::now(),
            watched_to: Lsn::default(),
            start_mark: Some(scan.mark),
            pending_scan: has_differences.then_some(scan),
        }
    }

    /// The end of the inherited span that is being read, if this message lies past it.
    fn passed_span_end(&self, message: &Message) -> Option<Lsn> {
        let span = self.details.inherited_spans.first()?;
        match *message {
            Message::Keepalive { position } | Message::Begin { commit: position, .. } if span.until <= position => {
                Some(span.until)
            }
            _ => None,
        }
    }

    /// Asks for the log with the next publications, once it has been read to the end of an inherited span.
    async fn leave_ended_span(&mut self, position: &mut Position) -> Result<()> {
        let spans = &mut self.details.inherited_spans;
        if spans.first().is_some_and(|span| span.until <= position.lsn) {
            spans.retain(|span| span.until > position.lsn);
            // Other publications make the server send other transactions.
            position.last_commit = None;
            self.reconnect(position.lsn).await?;
        }
        Ok(())
    }

    async fn reconnect(&mut self, from: Lsn) -> Result<()> {
        self.disconnect().await?;
        let config = &self.handler.tracker.config;
        self.feeds.replication = Replication::start(config, &self.details, from, self.feeds.confirmed.clone()).await?;
        self.unread = Bytes::new();
        Ok(())
    }

    /// Closes the stream, and then advances the slot if the stream may not confirm it.
    async fn disconnect(&mut self) -> Result<()> {
        self.feeds.replication.close().await;
        if let Some(position) = self.feeds.heartbeat.position_to_advance_by_sql() {
            let tracker = &self.handler.tracker;
            slot::advance(&tracker.session, &tracker.config.slot, position).await?;
            self.advanced_to = position;
            self.advanced_at = Instant::now();
        }
        Ok(())
    }

    fn is_advance_due(&self) -> bool {
        self.advanced_at.elapsed() >= ADVANCE_INTERVAL
            && self.feeds.heartbeat.position_to_advance_by_sql() > Some(self.advanced_to)
    }

    /// Takes the catalog's latest poll, and applies a scan once the log has passed its mark.
    async fn follow_catalog(&mut self, capture: &mut Capture, output: &mut dyn Output) -> Result<()> {
        let position = capture.position.lsn;
        if std::mem::replace(&mut self.watched_to, position) < position {
            self.feeds.watch.note_log_moved();
        }
        if std::mem::take(&mut self.handler.has_seen_relation) || self.pending_scan.is_some() {
            self.feeds.watch.doubt();
        }
        if self.pending_scan.is_none()
            && let Some(tables) = self.feeds.watch.take()?
            && !compare_with_catalog(&tables, capture).is_empty()
        {
            self.feeds.watch.doubt();
            self.schedule_review(tables).await?;
        }

        if let Some(scan) = self.pending_scan.take_if(|scan| scan.mark <= position)
            && self.handler.tracker.review(&scan, capture, output).await? == Review::Incomplete
        {
            self.handler.altered.notify_one();
            if self.start_mark.is_some() {
                // Catching up includes what was altered before the start, so it waits for a scan that holds.
                let tables = self.feeds.watch.next().await?;
                self.schedule_review(tables).await?;
            }
        }
        // A table that awaits its review may be in a rebuild, and its readers then lack the changes so far.
        let is_reviewed = || self.pending_scan.is_none() && !capture.tables().any(|table| table.awaits_resnapshot());
        if self.start_mark.is_some_and(|mark| mark <= position && is_reviewed()) {
            self.start_mark = None;
            self.handler.tracker.stopped_at = None;
        }
        Ok(())
    }

    async fn schedule_review(&mut self, tables: Vec<CatalogTable>) -> Result<()> {
        let mark = self.handler.tracker.session.mark_log().await?;
        self.pending_scan = Some(CatalogScan { tables, mark });
        Ok(())
    }
}

impl LogReader for WalReader {
    type Position = Position;
    type Buffer = ChangeBuffer;
    type Details = Details;

    const STEP_BYTES: usize = 1 << 20;
    const CURRENT_LAG: Duration = Duration::from_secs(1);

    fn has_record(&self) -> bool {
        !self.unread.is_empty()
    }

    fn is_drained(&self) -> bool {
        self.unread.is_empty() && self.feeds.replication.is_drained()
    }

    async fn receive(&mut self) -> Result<()> {
        tokio::select! {
            biased;
            chunk = self.feeds.replication.next() => self.unread = chunk?,
            () = self.feeds.watch.polled() => {}
        }
        Ok(())
    }

    fn wants_pause(&self) -> bool {
        self.pending_scan.is_none() && self.feeds.watch.has_poll()
    }

    async fn apply_next(&mut self, capture: &mut Capture, output: &mut dyn Output) -> Result<Applied> {
        let Some(Frame { tag, body, rest }) = wire::split_frame(&self.unread) else {
            return Err(Error::new(Code::Internal, "a message of the log has been cut short"));
        };
        let bytes = self.unread.len() - rest.len();

        if tag == wire::COPY_DATA {
            let message = pgoutput::parse(body)?;
            if let Some(end) = self.passed_span_end(&message)
                && capture.transaction().is_none()
            {
                capture.position.lsn = capture.position.lsn.max(end);
                return Ok(Applied::Deferred);
            }
            if self.handler.apply(message, capture, output).await? == Handled::Deferred {
                return Ok(Applied::Deferred);
            }
        } else if tag == oversized::TAG
            && let Some(row) = OversizedRow::parse(body)
        {
            self.handler.check_oversized_row(&row, capture)?;
        }
        self.unread.advance(bytes);
        Ok(Applied::Done { bytes })
    }

    async fn flush_table(&mut self, oid: &u32, capture: &mut Capture, output: &mut dyn Output) -> Result<()> {
        let lookahead = Lookahead {
            unread: self.unread.clone(),
            replication: &mut self.feeds.replication,
            transaction: capture.transaction().map(|transaction| transaction.id),
        };
        self.handler.tracker.flush(*oid, Some(lookahead), capture, output).await
    }

    async fn between_transactions(&mut self, capture: &mut Capture, output: &mut dyn Output) -> Result<()> {
        self.leave_ended_span(&mut capture.position).await?;
        if self.is_advance_due() {
            self.reconnect(capture.position.lsn).await?;
        }
        if self.tidied_at.elapsed() >= IDLE_CONNECTION_LIFE && capture.snapshot.is_done() {
            self.tidied_at = Instant::now();
            self.handler.tracker.reads.close_idle_connections();
        }
        self.handler.tracker.repair_placeholders(capture, output).await?;
        self.follow_catalog(capture, output).await
    }

    fn server_lag(&self, position: &Position) -> Result<Duration> {
        self.feeds.heartbeat.lag(position.lsn)
    }

    fn has_caught_up(&self) -> bool {
        self.start_mark.is_none() && self.handler.tracker.rereads.is_empty()
    }

    fn may_finish(&self, position: &Position) -> bool {
        let tracker = &self.handler.tracker;
        tracker.config.startup == Startup::Snapshot && tracker.after_placeholders <= position.lsn
    }

    fn details(&self, StoredProgress { copies, finished }: StoredProgress) -> Details {
        let rereads = self.handler.tracker.rereads.clone();
        let exclusions = self.handler.tracker.config.exclusions.store();
        Details { copies, finished, rereads, exclusions, ..self.details.clone() }
    }

    fn release(&mut self, position: &Position) {
        self.feeds.heartbeat.confirm(position.lsn);
    }

    fn held_back(&self, capture: &Capture) -> Vec<HeldBack> {
        let mut held_back = self.feeds.watch.held_back();
        held_back.extend(capture.lost_by_rename(&self.handler.tracker.config.capture));
        held_back
    }

    fn obstacle(&self) -> Option<String> {
        self.feeds.heartbeat.obstacle()
    }

    async fn close(mut self, end: RunEnd) -> Result<()> {
        let confirm = async {
            self.feeds.heartbeat.beat().await?;
            self.disconnect().await
        };
        // The next run confirms the slot if this one cannot.
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, confirm).await;
        drop(self.feeds);

        if end == RunEnd::Finished && self.details.made_slot {
            slot::teardown::drop_after_snapshot(&self.handler.tracker.config).await?;
        }
        Ok(())
    }
}
