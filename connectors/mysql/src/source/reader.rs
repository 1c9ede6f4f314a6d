//! Follows the binlog.
//!
//! **Invariant.** Between two steps, everything before `state.position` has gone through the snapshot to the output, and
//! nothing after it has. An event that may hold rows of a captured table is decoded or stops the run; none is passed over.
//!
//! **Crashes.** The server sends whole transactions from the checkpoint's GTID set or offset on. If the checkpoint fell
//! inside one, as many of its rows are skipped as the checkpoint counted.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ahash::AHashMap;
use async_trait::async_trait;
use mysql_async::binlog::events::Event;
use pipeline_api::{
    Code, CopyProgress, Error, HeldBack, Identities, Output, Resnapshot, Result, Source, SourceState, Step, TableId,
    TableSchema, now_micros,
};
use pipeline_cdc::{LogHead, Purpose, SKIP_LOG};

use crate::binlog::events::{self, Parsed, Rows, Start, Statement};
use crate::binlog::rows::Stamp;
use crate::binlog::stream::{Binlog, FORMAT_DESCRIPTION};
use crate::binlog::table_map as layout;
use crate::position::offset::BinlogFile;
use crate::position::offset::{Partial, advance, ordinal};
use crate::settings::Startup;
use crate::source::capture::{Capture, Survey};
use crate::source::state::State;

/// A step ends at the first commit after this much log, or after twice as much inside a transaction.
const STEP_BYTES: usize = 512 << 10;
/// The rest of a transaction is waited for this long, whatever the step's deadline.
const TRANSACTION_PATIENCE: Duration = Duration::from_millis(200);
const CURRENT_LAG: Duration = Duration::from_secs(2);
/// A survey that the log calls for waits this long for the log's end, where it is most likely to hold.
const SURVEY_PATIENCE: Duration = Duration::from_secs(2);
/// For what was altered with the binlog switched off.
const SURVEY_INTERVAL: Duration = Duration::from_secs(60);

/// An idle server sends two heartbeats a second, so a longer silence is no evidence that it has nothing more.
const IDLE_SILENCE: Duration = Duration::from_millis(1500);

struct Transaction {
    start: Start,
    stamp: Stamp,
    /// It was emitted before a restart, or lies before the startup mode's time.
    is_skipped: bool,
    /// Some of its rows were emitted before a restart.
    is_resumed: bool,
    /// Of an XA transaction.
    xid: Option<String>,
    names_captured_table: bool,
    /// How many rows of each captured table it has shown.
    rows: Vec<(TableId, u64)>,
}

impl Transaction {
    fn name(&self) -> String {
        self.start.gtid.as_ref().map_or_else(|| self.stamp.position.to_string(), ToString::to_string)
    }
}

/// A table map, by which rows events name their table.
struct Map {
    body: Vec<u8>,
    /// `None` if the file does not name the table. The number is where its layout starts in `body`.
    table: Option<(TableId, usize)>,
}

pub struct MysqlSource {
    capture: Capture,
    /// `None` after a snapshot that has finished.
    binlog: Option<Binlog>,
    /// Its tables and copies are in `capture`.
    state: State,
    unread: std::vec::IntoIter<Event>,
    /// An event to take again after a checkpoint.
    held: Option<Event>,
    /// The end of the last event.
    cursor: (String, u64),
    /// The cursor's file.
    file: Option<BinlogFile>,
    /// When the server last sent anything.
    heard: Instant,
    transaction: Option<Transaction>,
    maps: AHashMap<u64, Map>,
    /// It applies when the log gets to its mark.
    review: Option<Survey>,
    surveyed: Instant,
    /// Whether a survey has been applied since the start.
    is_reviewed: bool,
    lag: Duration,
    row_events: u64,
}

impl MysqlSource {
    pub fn new(capture: Capture, binlog: Option<Binlog>, state: State, review: Option<Survey>) -> Self {
        Self {
            capture,
            is_reviewed: binlog.is_none(),
            binlog,
            state,
            unread: Vec::new().into_iter(),
            held: None,
            cursor: (String::new(), 0),
            file: None,
            heard: Instant::now(),
            transaction: None,
            maps: AHashMap::new(),
            review,
            surveyed: Instant::now(),
            lag: Duration::ZERO,
            row_events: 0,
        }
    }

    fn position(&self) -> u64 {
        ordinal(&self.cursor.0, self.cursor.1)
    }

    fn is_drained(&self) -> bool {
        self.held.is_none() && self.unread.len() == 0 && self.binlog.as_ref().is_none_or(Binlog::is_drained)
    }

    fn is_review_due(&self) -> bool {
        self.review.as_ref().is_some_and(|survey| survey.mark <= self.position())
    }

    async fn read_log(&mut self, output: &mut dyn Output, deadline: Instant) -> Result<()> {
        let mut bytes = 0;
        while bytes < 2 * STEP_BYTES && !self.capture.has_changed {
            let is_between = self.transaction.is_none();
            if is_between
                && (self.is_review_due()
                    || bytes > 0 && (self.is_drained() || bytes >= STEP_BYTES || Instant::now() >= deadline))
            {
                break;
            }
            let Some(event) = self.held.take().or_else(|| self.unread.next()) else {
                let Some(binlog) = &mut self.binlog else { break };
                let deadline = if is_between { deadline } else { Instant::now() + TRANSACTION_PATIENCE };
                tokio::select! {
                    biased;
                    chunk = binlog.next() => {
                        self.unread = chunk?.into_iter();
                        self.heard = Instant::now();
                    }
                    () = self.capture.snapshot.wakeup(), if is_between => break,
                    () = tokio::time::sleep_until(deadline.into()) => break,
                }
                continue;
            };
            bytes += event.data().len() + 1;
            self.cursor.1 = advance(self.cursor.1, event.header().log_pos());
            if event.header().event_type_raw() == FORMAT_DESCRIPTION {
                self.file = Some(BinlogFile { name: self.cursor.0.clone(), created: event.header().timestamp() });
            }
            let taken = self.take(&event, output).await;
            if !taken.map_err(|error| error.within(format_args!("at {}:{}", self.cursor.0, self.cursor.1)))? {
                self.held = Some(event);
            } else if self.transaction.is_none() {
                self.keep_offset(!is_between);
            }
        }
        self.capture.flush(output).await
    }

    /// By GTID, the server starts again at the top of a file, and leaves out what the set holds. A position that is only a
    /// set therefore gets no offset before a transaction or the log's end: new shards would take it for the same place.
    fn keep_offset(&mut self, has_ended_transaction: bool) {
        let known = self.state.position.ordinal();
        if self.position() > known && (known > 0 || has_ended_transaction || self.is_review_due()) {
            self.state.position.file.clone_from(&self.cursor.0);
            self.state.position.offset = self.cursor.1;
            if self.state.details.file != self.file {
                self.state.details.file.clone_from(&self.file);
            }
        }
    }

    /// Returns `false` if the event must be given again after a checkpoint.
    async fn take(&mut self, event: &Event, output: &mut dyn Output) -> Result<bool> {
        match events::parse(event)? {
            Parsed::Rotate { file, offset } => {
                self.cursor = (file, offset);
                self.maps.clear();
            }
            Parsed::Start(start) => self.begin(start)?,
            Parsed::Commit => self.end(),
            Parsed::Prepare => {
                let harmless = self
                    .transaction
                    .as_mut()
                    .filter(|open| !open.names_captured_table)
                    .and_then(|open| open.xid.take());
                self.state.details.harmless_xids.extend(harmless);
                self.end();
            }
            Parsed::Statement(statement) => self.take_statement(&statement, output).await?,
            Parsed::TableMap { table, body } => self.take_map(table, body)?,
            Parsed::Rows(rows) => return self.take_rows(&rows, output).await,
            Parsed::UnreadableRecord { table: None, cause }
                if !self.transaction.as_ref().is_some_and(|open| open.is_skipped) =>
            {
                return Err(stop(cause));
            }
            Parsed::UnreadableRecord { table: Some(table), cause } => {
                if let Some((id, _)) = self.wanted(table)? {
                    return Err(stop(cause).within(format!("table {id}")));
                }
            }
            Parsed::UnreadableRecord { .. } | Parsed::Other => {}
        }
        Ok(true)
    }

    fn begin(&mut self, start: Start) -> Result<()> {
        // That is all there is to see of a compressed transaction that could not be inflated.
        if self.transaction.is_some() {
            return Err(stop("the transaction before this has no end, so its rows could not be read"));
        }
        let stamp = Stamp { position: self.position(), time: start.time, sequence: 0 };
        let position = &self.state.position;
        self.state.details.skip_before.take_if(|time| *time <= start.time);
        let is_skipped = self.state.details.skip_before.is_some()
            || (position.gtids.is_none() && stamp.position <= position.ordinal());
        self.lag = Duration::from_micros(now_micros().saturating_sub(start.time).max(0) as u64);
        let mut transaction = Transaction {
            start,
            stamp,
            is_skipped,
            is_resumed: false,
            xid: None,
            names_captured_table: false,
            rows: Vec::new(),
        };
        transaction.is_resumed =
            position.partial.as_ref().is_some_and(|partial| partial.transaction == transaction.name());
        self.transaction = Some(transaction);
        Ok(())
    }

    fn end(&mut self) {
        let Some(Transaction { start, is_resumed, .. }) = self.transaction.take() else { return };
        let position = &mut self.state.position;
        position.partial.take_if(|_| is_resumed);
        match (start.gtid, &mut position.gtids) {
            (Some(gtid), Some(gtids)) => gtids.add(gtid),
            // GTIDs have been switched off, so from here on only the offset tells.
            (None, gtids) => *gtids = None,
            (Some(_), None) => {}
        }
    }

    async fn take_statement(&mut self, statement: &Statement<'_>, output: &mut dyn Output) -> Result<()> {
        let outside = || {
            Error::new(
                Code::InvalidFile,
                "a statement stands outside any transaction. Start at an offset between two of them",
            )
        };
        let open = self.transaction.as_mut().ok_or_else(outside)?;
        let text = statement.text;
        if text == b"BEGIN" || text.starts_with(b"XA START") {
            (open.start.has_begun, open.start.is_xa) = (true, text != b"BEGIN");
            return Ok(());
        }
        let stamp = open.stamp;
        let is_last = !open.start.has_begun || text == b"COMMIT" || text == b"ROLLBACK";
        let xid_after = |verb: &[u8]| text.strip_prefix(verb).map(|xid| String::from_utf8_lossy(xid).into_owned());
        if let Some(xid) = xid_after(b"XA END ") {
            open.xid = Some(xid);
        } else if let Some(xid) = xid_after(b"XA ROLLBACK ") {
            self.state.details.harmless_xids.remove(&xid);
        } else if let Some(xid) = xid_after(b"XA COMMIT ") {
            if !self.state.details.harmless_xids.remove(&xid) && !open.is_skipped {
                let ids: Vec<TableId> = self.capture.tables.keys().cloned().collect();
                self.capture.flush(output).await?;
                self.capture.distrust(
                    &ids,
                    stamp,
                    "an XA transaction has committed whose rows were logged before it was captured",
                )?;
            }
        } else if text.starts_with(b"ROLLBACK") {
            // The server logs this only where it could not take the rows before it out of the log.
            let ids: Vec<TableId> = open.rows.iter().map(|(id, _)| id.clone()).collect();
            self.capture.flush(output).await?;
            self.capture.distrust(&ids, stamp, "logged rows of it were rolled back")?;
        } else if !open.is_skipped {
            self.capture.take_statement(statement, stamp, output).await?;
        }
        if is_last {
            self.end();
        }
        // A survey from before this statement may have missed it.
        self.review.take_if(|_| self.capture.wants_survey);
        Ok(())
    }

    fn take_map(&mut self, number: u64, body: &[u8]) -> Result<()> {
        if self.maps.get(&number).is_none_or(|map| map.body != body) {
            let (id, layout) =
                layout::table_of(body).ok_or_else(|| Error::new(Code::BadReply, "a table map is damaged"))?;
            let table = self.capture.config.captures(&id).then_some((id, body.len() - layout.len()));
            self.maps.insert(number, Map { body: body.to_vec(), table });
        }
        if let Some(open) = self.transaction.as_mut().filter(|open| open.start.is_xa) {
            open.names_captured_table |= self.maps.get(&number).is_some_and(|map| map.table.is_some());
        }
        Ok(())
    }

    /// The table that an event names and its layout, if the event's rows are to be emitted.
    fn wanted(&self, number: u64) -> Result<Option<(&TableId, &[u8])>> {
        let (open, map) = self.transaction.as_ref().zip(self.maps.get(&number)).ok_or_else(|| {
            Error::new(
                Code::InvalidFile,
                "rows come without their transaction or their table map. Start at an offset between two transactions",
            )
        })?;
        let is_captured = |(id, _): &&(TableId, usize)| match self.capture.tables.get(id) {
            Some(collector) => collector.table.since < open.stamp.position,
            // With no copy to hold its rows, a new table is captured from its first one.
            None => !self.capture.config.startup.copies(),
        };
        Ok(map
            .table
            .as_ref()
            .filter(is_captured)
            .filter(|_| !open.is_skipped)
            .map(|(id, start)| (id, &map.body[*start..])))
    }

    async fn take_rows(&mut self, rows: &Rows<'_>, output: &mut dyn Output) -> Result<bool> {
        let Some((id, layout)) = self.wanted(rows.table)? else { return Ok(true) };
        if let Some(budget) = self.capture.reads.budget.filter(|budget| rows.images.len() > budget.largest_row()) {
            return Err(budget.refuse_row(id, rows.images.len()));
        }
        if !rows.is_complete {
            return Err(stop("rows were logged with columns left out. Set binlog_row_image = FULL in every session")
                .within(format!("table {id}")));
        }
        if self.transaction.as_ref().is_some_and(|open| open.start.is_xa) {
            return Err(stop("an XA transaction logs its rows before it is decided, which is not supported")
                .within(format!("table {id}")));
        }
        let (id, is_mapped) =
            (id.clone(), self.capture.tables.get(id).is_some_and(|collector| collector.mapped == layout));
        let layout = (!is_mapped).then(|| layout.to_vec());
        let Some(open) = &mut self.transaction else { return Ok(true) };
        let index = open.rows.iter().position(|(counted, _)| *counted == id).unwrap_or_else(|| {
            open.rows.push((id.clone(), 0));
            open.rows.len() - 1
        });
        let partial = self.state.position.partial.as_ref().filter(|_| open.is_resumed);
        let emitted = partial
            .and_then(|partial| partial.rows.iter().find(|(counted, _)| *counted == id))
            .map_or(0, |(_, rows)| *rows);
        if let Some(layout) = layout
            && !self.capture.map(&id, &layout, output).await?
        {
            return Ok(false);
        }
        if let Some(collector) = self.capture.tables.get_mut(&id) {
            self.row_events += 1;
            let stamp = Stamp { sequence: self.row_events, ..open.stamp };
            open.rows[index].1 += collector.push(rows, emitted.saturating_sub(open.rows[index].1), stamp)?;
        }
        Ok(true)
    }

    /// It runs between transactions, with no rows collected.
    async fn follow_catalog(&mut self) -> Result<()> {
        let patience = if !self.capture.wants_survey {
            SURVEY_INTERVAL
        } else if self.is_drained() {
            Duration::ZERO
        } else {
            SURVEY_PATIENCE
        };
        if self.review.is_none() && self.binlog.is_some() && self.surveyed.elapsed() >= patience {
            (self.review, self.surveyed) = (Some(self.capture.survey().await?), Instant::now());
        }
        if self.is_review_due()
            && let Some(survey) = self.review.take()
        {
            self.capture.review(&survey)?;
            (self.is_reviewed, self.capture.wants_survey) = (true, false);
            if self.capture.snapshot.is_done() {
                self.capture.reads.pool.close_idle_sessions().await;
            }
        }
        Ok(())
    }

    fn is_finished(&self) -> bool {
        self.binlog.is_none()
            || (self.capture.config.startup == Startup::Snapshot && self.is_reviewed && self.capture.snapshot.is_done())
    }
}

fn stop(cause: &str) -> Error {
    Error::new(Code::UnsupportedChange, format!("{cause}; then {SKIP_LOG}"))
}

#[async_trait]
impl Source for MysqlSource {
    fn tables(&self) -> Vec<Arc<TableSchema>> {
        self.capture.schemas()
    }

    async fn step(&mut self, output: &mut dyn Output, deadline: Instant) -> Result<Step> {
        self.capture.snapshot.announce(output).await?;
        self.read_log(output, deadline).await?;
        let position = self.position();
        if self.transaction.is_none() && !self.capture.has_changed {
            self.lag = if self.is_drained() { Duration::ZERO } else { self.lag };
            self.capture
                .reads
                .followed
                .send_modify(|log| (log.position, log.gtids) = (position, self.state.position.gtids.clone()));
            self.follow_catalog().await?;
            if !self.capture.has_changed {
                self.capture.snapshot.advance(LogHead { position, is_current: self.lag < CURRENT_LAG }, output).await?;
            }
        }
        let snapshot = &self.capture.snapshot;
        Ok(Step {
            inside_transaction: self.transaction.is_some(),
            offset: self.state.position.ordinal(),
            lag: self.lag.max(Some(self.heard.elapsed()).filter(|silence| *silence > IDLE_SILENCE).unwrap_or_default()),
            copying: !snapshot.is_done(),
            caught_up: self.is_reviewed && snapshot.is_done(),
            finished: self.is_finished(),
            replan: self.capture.has_changed || snapshot.needs_checkpoint(),
        })
    }

    fn checkpoint(&mut self) -> Result<SourceState> {
        let mut state = self.state.clone();
        if let Some(open) = self.transaction.as_ref().filter(|open| open.rows.iter().any(|(_, rows)| *rows > 0)) {
            let earlier = state
                .position
                .partial
                .take()
                .filter(|_| open.is_resumed)
                .map(|partial| partial.rows)
                .unwrap_or_default();
            let mut rows: BTreeMap<TableId, u64> = earlier.into_iter().collect();
            for (id, count) in &open.rows {
                rows.entry(id.clone()).and_modify(|emitted| *emitted = (*emitted).max(*count)).or_insert(*count);
            }
            state.position.partial = Some(Partial { transaction: open.name(), rows: rows.into_iter().collect() });
        }
        state.details.finished = self.is_finished();
        state.details.tables = self.capture.tables.values().map(|collector| (*collector.table).clone()).collect();
        state.details.retired = self.capture.retired.values().cloned().collect();
        state.details.copies = self.capture.snapshot.checkpoint()?.into_iter().collect();
        self.capture.has_changed = false;
        state.store()
    }

    fn confirm(&mut self) -> Result<()> {
        self.capture.snapshot.confirm()
    }

    fn as_resnapshot(&mut self) -> Option<&mut dyn Resnapshot> {
        Some(self)
    }

    fn identities(&self) -> Identities {
        self.capture.tables.iter().map(|(id, collector)| (id.clone(), vec![collector.table.identity()])).collect()
    }

    fn held_back(&self) -> Vec<HeldBack> {
        let options = &self.capture.config.capture;
        let lost = |(id, table): (&TableId, &crate::catalog::table::Table)| {
            options.lost_by_rename(id, table.renamed_to.as_ref()?)
        };
        self.capture.held_back.iter().cloned().chain(self.capture.retired.iter().filter_map(lost)).collect()
    }

    fn copies(&self) -> Vec<CopyProgress> {
        self.capture.snapshot.copies(|id| self.capture.estimates.get(id).copied().unwrap_or(0))
    }

    async fn close(self: Box<Self>) -> Result<()> {
        self.capture.reads.pool.close_idle_sessions().await;
        Ok(())
    }
}

impl Resnapshot for MysqlSource {
    fn copy_again(&mut self, id: &TableId) -> Result<()> {
        if self.binlog.is_none() {
            return Err(Error::new(
                Code::InvalidRequest,
                "the snapshot has finished; `pipeline resnapshot FILE --skip-log` takes it again",
            ));
        }
        self.capture.snapshot.copy_again(self.capture.schema(id)?, Purpose::Repair)
    }

    fn copy_anew(&mut self, id: &TableId, is_known: bool) -> Result<()> {
        self.capture.snapshot.begin(self.capture.schema(id)?, is_known)
    }

    fn cancel_copy(&mut self, id: &TableId) {
        self.capture.snapshot.forget(id);
    }
}
