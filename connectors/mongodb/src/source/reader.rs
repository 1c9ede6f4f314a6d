//! Applies the change stream's events, for the capture loop.
//!
//! **Invariant.** All events of one cluster time are one transaction, and always come in the same order. It ends when a
//! later event comes, or the stream is drained.
//!
//! **Crashes.** The stream starts just before the position, at a time that the oplog is known to have. Only then does
//! the time up to which the server has read tell that nothing is left at the position itself.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mongodb::bson::RawDocument;
use pipeline_api::{Change, HeldBack, Output, Result};
use pipeline_cdc::{Applied, LogReader, RunEnd, StoredProgress};

use super::Capture;
use super::buffer::ChangeBuffer;
use super::collections::CollectionTracker;
use super::event::{ChangeEvent, Operation};
use super::stream::{ChangeStream, Item};
use crate::catalog::database_of;
use crate::client::{ClusterTime, bad_reply};
use crate::config::Startup;
use crate::reads::CollectionReader;
use crate::state::{Details, LastChange, Position};

/// An idle stream answers several times in this long.
const MAX_IDLE_SILENCE: Duration = Duration::from_secs(2);

pub struct StreamReader {
    /// `None` if an earlier run has finished.
    stream: Option<ChangeStream>,
    items: VecDeque<Item>,
    received_at: Instant,
    /// The events up to this time were emitted by an earlier run.
    start: ClusterTime,
    has_caught_up: bool,
    collections: CollectionTracker,
    reads: Arc<CollectionReader>,
    sequence: u64,
}

impl StreamReader {
    pub fn new(
        stream: Option<ChangeStream>,
        start: ClusterTime,
        collections: CollectionTracker,
        reads: Arc<CollectionReader>,
    ) -> Self {
        Self {
            has_caught_up: stream.is_none(),
            stream,
            items: VecDeque::new(),
            received_at: Instant::now(),
            start,
            collections,
            reads,
            sequence: Change::first_sequence(),
        }
    }

    fn note_snapshot_entry(&self, capture: &mut Capture) {
        capture.position.snapshot_entry = self.reads.seen_entry().or(capture.position.snapshot_entry);
    }

    /// Returns `false` if the event must be applied again, because it has only ended the transaction before it.
    async fn apply_event(
        &mut self,
        fields: &RawDocument,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<bool> {
        let event = ChangeEvent::parse(fields)?;
        if event.time <= self.start {
            return Ok(true);
        }
        if event.time < capture.position.next {
            return Err(bad_reply(format!("an event at {} has come after a later one", event.time)));
        }
        if capture.transaction().is_some_and(|open| *open != event.time) {
            end_transaction(capture);
            return Ok(false);
        }

        capture.position.advance_to(event.time);
        if event.operation.is_write() {
            self.apply_write(&event, capture, output).await?;
            return Ok(true);
        }
        self.collections.apply(&event, capture, output).await?;
        // A collection that the file names must be back by the next plan.
        if capture.needs_replan() && capture.transaction().is_none() {
            self.collections.review(capture).await?;
        }
        Ok(true)
    }

    async fn apply_write(
        &mut self,
        event: &ChangeEvent<'_>,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<()> {
        if capture.transaction().is_none() {
            let lag = self.collections.connection.now().saturating_sub(event.wall_time);
            capture.begin_transaction(event.time, Duration::from_micros(lag.try_into().unwrap_or(0)));
        }
        let Some(id) = &event.collection else { return Ok(()) };
        let Some(table) = capture.table(id).filter(|table| table.since < event.time) else { return Ok(()) };
        if event.uuid != Some(table.uuid) {
            return Err(self.collections.replaced(id));
        }

        let is_unwanted = table.is_append_only && event.operation != Operation::Insert;
        let is_emitted = capture.rows_to_skip(id) > 0;
        capture.count_rows(id, 1);
        if is_unwanted || is_emitted {
            return Ok(());
        }

        let last_change = &mut capture.position.last_change;
        if last_change.as_ref().is_none_or(|last| last.time != event.time) {
            *last_change = Some(LastChange { time: event.time, database: database_of(id).to_owned() });
        }
        let Some(buffer) = capture.buffer_mut(id) else { return Ok(()) };
        self.sequence += 1;
        let change = Change {
            position: event.time.0,
            transaction: event.time.0,
            time: event.wall_time,
            sequence: self.sequence,
            ..Change::default()
        };
        match buffer.add(event, change)? {
            Some(unreadable) => output.reject(unreadable).await,
            None => Ok(()),
        }
    }
}

fn end_transaction(capture: &mut Capture) {
    if let Some(time) = capture.end_transaction() {
        capture.position.advance_to(time.next());
    }
}

impl LogReader for StreamReader {
    type Position = Position;
    type Buffer = ChangeBuffer;
    type Details = Details;

    const STEP_BYTES: usize = 2 << 20;
    const CURRENT_LAG: Duration = Duration::from_secs(2);

    fn has_record(&self) -> bool {
        !self.items.is_empty()
    }

    fn is_drained(&self) -> bool {
        self.items.is_empty() && self.stream.as_ref().is_none_or(ChangeStream::is_drained)
    }

    async fn receive(&mut self) -> Result<()> {
        let Some(stream) = &mut self.stream else { return std::future::pending().await };
        self.items = stream.receive().await?;
        self.received_at = Instant::now();
        Ok(())
    }

    async fn apply_next(&mut self, capture: &mut Capture, output: &mut dyn Output) -> Result<Applied> {
        self.note_snapshot_entry(capture);
        match self.items.pop_front() {
            Some(Item::Event(event)) if self.apply_event(&event, capture, output).await? => {
                return Ok(Applied::Done { bytes: event.as_bytes().len() });
            }
            Some(event @ Item::Event(_)) => self.items.push_front(event),
            Some(Item::Drained(time)) => {
                end_transaction(capture);
                capture.position.advance_to(time.next());
                capture.note_idle();
            }
            None => {}
        }
        Ok(Applied::Done { bytes: 1 })
    }

    async fn between_transactions(&mut self, capture: &mut Capture, _: &mut dyn Output) -> Result<()> {
        self.note_snapshot_entry(capture);
        let has_passed = |time: ClusterTime| capture.position.next > time;
        if self.stream.is_none() || !has_passed(self.collections.catalog_time()) {
            return Ok(());
        }
        if !self.has_caught_up {
            self.collections.check_captured(capture)?;
            self.has_caught_up = true;
        }
        self.collections.review(capture).await?;
        Ok(())
    }

    fn server_lag(&self, _: &Position) -> Result<Duration> {
        let silence = self.received_at.elapsed();
        let is_silent = self.stream.is_some() && self.is_drained() && silence > MAX_IDLE_SILENCE;
        Ok(if is_silent { silence } else { Duration::ZERO })
    }

    fn has_caught_up(&self) -> bool {
        self.has_caught_up && (self.stream.is_none() || !self.collections.needs_review())
    }

    fn may_finish(&self, _: &Position) -> bool {
        self.collections.config.startup == Startup::Snapshot
    }

    fn has_finished_earlier(&self) -> bool {
        self.stream.is_none()
    }

    fn details(&self, progress: StoredProgress) -> Details {
        Details {
            finished: progress.finished,
            earlier_names: self.collections.earlier_names.clone(),
            copies: progress.copies,
            ..Details::default()
        }
    }

    fn held_back(&self, capture: &Capture) -> Vec<HeldBack> {
        self.collections.held_back(capture)
    }

    async fn close(self, _: RunEnd) -> Result<()> {
        Ok(())
    }
}
