//! Applies one event of the binlog after another.
//!
//! **Invariant.** An event that may hold rows of a captured table is decoded or stops the run; none is passed over.
//!
//! **Crashes.** The server sends whole transactions from the checkpoint's GTID set or offset on. Where it has to start
//! earlier than an offset, the transactions before that are skipped here.

use std::time::Duration;

use mysql_async::binlog::events::Event;
use pipeline_api::{Code, Error, Output, Result, TableId, now_micros};
use pipeline_cdc::{Applied, SKIP_LOG};

use super::capture::{Capture, Transaction};
use super::review::Reviewer;
use super::schemas::SchemaTracker;
use super::statements::StatementContext;
use super::table_maps::TableMaps;
use crate::binlog::ChangeOrigin;
use crate::binlog::event_type::FORMAT_DESCRIPTION;
use crate::binlog::events::{self, Parsed, Rows, Start, Statement};
use crate::position::{BinlogFile, advance, ordinal};
use crate::state::Details;

/// The end of the last event. Unlike the position, it also moves inside a transaction.
#[derive(Default)]
struct Cursor {
    file: String,
    offset: u64,
}

pub struct EventHandler {
    pub tracker: SchemaTracker,
    pub reviewer: Reviewer,
    /// What a checkpoint stores beside the tables and their snapshots, which the capture loop has.
    pub details: Details,
    cursor: Cursor,
    /// The cursor's file, once its format description has come.
    file: Option<BinlogFile>,
    table_maps: TableMaps,
    /// How many rows events this run has buffered.
    row_events: u64,
}

impl EventHandler {
    pub fn new(tracker: SchemaTracker, reviewer: Reviewer, details: Details) -> Self {
        Self {
            tracker,
            reviewer,
            details,
            cursor: Cursor::default(),
            file: None,
            table_maps: TableMaps::default(),
            row_events: 0,
        }
    }

    /// The ordinal of the last event's end.
    pub fn cursor(&self) -> u64 {
        ordinal(&self.cursor.file, self.cursor.offset)
    }

    pub fn is_review_due(&self) -> bool {
        self.reviewer.pending().is_some() && self.reviewer.is_due(self.cursor())
    }

    pub async fn apply(&mut self, event: &Event, capture: &mut Capture, output: &mut dyn Output) -> Result<Applied> {
        let was_in_transaction = capture.transaction().is_some();
        let header = event.header();
        self.cursor.offset = advance(self.cursor.offset, header.log_pos());
        if header.event_type_raw() == FORMAT_DESCRIPTION {
            tracing::debug!("reading binlog file {}", self.cursor.file);
            self.file = Some(BinlogFile { name: self.cursor.file.clone(), created: header.timestamp() });
        }

        let outcome = self.dispatch(event, capture, output).await;
        let applied =
            outcome.map_err(|error| error.within(format_args!("at {}:{}", self.cursor.file, self.cursor.offset)))?;

        // By GTID, the server starts again at the top of a file, and leaves out what the set holds. A position that is
        // only a set therefore gets no offset before a transaction or the log's end: new shards would take it for the
        // same place.
        if capture.transaction().is_none() {
            let stored = capture.position.ordinal();
            if self.cursor() > stored && (stored > 0 || was_in_transaction || self.is_review_due()) {
                self.move_position_to_cursor(capture);
            }
        }
        Ok(applied)
    }

    fn move_position_to_cursor(&mut self, capture: &mut Capture) {
        capture.position.file.clone_from(&self.cursor.file);
        capture.position.offset = self.cursor.offset;
        if self.details.file != self.file {
            self.details.file.clone_from(&self.file);
        }
    }

    async fn dispatch(&mut self, event: &Event, capture: &mut Capture, output: &mut dyn Output) -> Result<Applied> {
        match events::parse(event)? {
            Parsed::Rotate { file, offset } => {
                self.cursor = Cursor { file, offset };
                self.table_maps.clear();
            }
            Parsed::Start(start) => self.begin_transaction(start, capture)?,
            Parsed::Commit => end_transaction(capture),
            Parsed::Prepare => self.prepare_xa_transaction(capture),
            Parsed::Statement(statement) => self.apply_statement(&statement, capture, output).await?,
            Parsed::TableMap { table, body } => self.note_table_map(table, body, capture)?,
            Parsed::Rows(rows) => {
                if !self.buffer_rows(&rows, capture, output).await? {
                    return Ok(Applied::Deferred);
                }
            }
            Parsed::UnreadableRecord { table, cause } => self.refuse_if_wanted(table, cause, capture)?,
            Parsed::Other => {}
        }
        Ok(Applied::Done { bytes: event.data().len() + 1 })
    }

    fn begin_transaction(&mut self, start: Start, capture: &mut Capture) -> Result<()> {
        // That is all there is to see of a compressed transaction that could not be inflated.
        if capture.transaction().is_some() {
            return Err(unsupported("the transaction before this has no end, so its rows could not be read"));
        }
        let origin = ChangeOrigin { position: self.cursor(), time: start.time, sequence: 0 };
        self.details.skip_before.take_if(|time| *time <= start.time);
        let is_too_early = self.details.skip_before.is_some();
        let is_repeated = capture.position.gtids.is_none() && origin.position <= capture.position.ordinal();
        let is_skipped = is_too_early || is_repeated;

        let lag = Duration::from_micros(now_micros().saturating_sub(start.time).max(0) as u64);
        let transaction = Transaction { start, origin, is_skipped, xid: None, names_captured_table: false };
        capture.begin_transaction(transaction, lag);
        Ok(())
    }

    fn prepare_xa_transaction(&mut self, capture: &mut Capture) {
        if let Some(transaction) = capture.transaction_mut()
            && !transaction.names_captured_table
            && let Some(xid) = transaction.xid.take()
        {
            self.details.harmless_xids.insert(xid);
        }
        end_transaction(capture);
    }

    async fn apply_statement(
        &mut self,
        statement: &Statement<'_>,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<()> {
        let Some(transaction) = capture.transaction_mut() else {
            let message = "a statement stands outside any transaction. Start at an offset between two of them";
            return Err(Error::new(Code::InvalidFile, message));
        };
        let text = statement.text;
        if text == b"BEGIN" || text.starts_with(b"XA START") {
            transaction.start.has_begun = true;
            transaction.start.is_xa = text != b"BEGIN";
            return Ok(());
        }

        let is_last = !transaction.start.has_begun || text == b"COMMIT" || text == b"ROLLBACK";
        if let Some(xid) = xid_after(b"XA END ", text) {
            transaction.xid = Some(xid);
        } else {
            self.apply_to_tables(statement, capture, output).await?;
        }
        if is_last {
            end_transaction(capture);
        }

        // A scan from before this statement may have missed it.
        if self.tracker.wants_review {
            self.reviewer.discard_pending();
        }
        Ok(())
    }

    async fn apply_to_tables(
        &mut self,
        statement: &Statement<'_>,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<()> {
        let Some(&Transaction { origin, is_skipped, .. }) = capture.transaction() else { return Ok(()) };
        let mut context = StatementContext { tracker: &mut self.tracker, capture, output, origin };
        let text = statement.text;

        if let Some(xid) = xid_after(b"XA ROLLBACK ", text) {
            self.details.harmless_xids.remove(&xid);
        } else if let Some(xid) = xid_after(b"XA COMMIT ", text) {
            let is_harmless = self.details.harmless_xids.remove(&xid);
            if !is_harmless && !is_skipped {
                let ids = context.captured_ids();
                let reason = "an XA transaction has committed whose rows were logged before it was captured";
                context.require_resnapshots(&ids, reason).await?;
            }
        } else if text.starts_with(b"ROLLBACK") {
            // The server logs this only where it could not take the rows before it out of the log.
            let ids = context.capture.counted_tables();
            context.require_resnapshots(&ids, "logged rows of it were rolled back").await?;
        } else if !is_skipped {
            context.apply(statement).await?;
        }
        Ok(())
    }

    fn note_table_map(&mut self, number: u64, body: &[u8], capture: &mut Capture) -> Result<()> {
        self.table_maps.insert(number, body, &self.tracker.config)?;
        if let Some(transaction) = capture.transaction_mut()
            && transaction.start.is_xa
            && self.table_maps.is_selected(number)
        {
            transaction.names_captured_table = true;
        }
        Ok(())
    }

    /// Returns `false` if the rows have changed their table's schema, and so must wait for a checkpoint.
    async fn buffer_rows(&mut self, rows: &Rows<'_>, capture: &mut Capture, output: &mut dyn Output) -> Result<bool> {
        let Some(table) = self.table_maps.wanted(rows.table, capture, &self.tracker.config)? else { return Ok(true) };
        let Some(transaction) = capture.transaction() else { return Ok(true) };
        self.check_rows(rows, table.id, transaction)?;
        let mut origin = transaction.origin;

        if capture.buffer(table.id).is_none_or(|buffer| !buffer.has_table_map(table.columns)) {
            // A checkpoint lists every table that the transaction has reached, even with no row yet.
            capture.count_rows(table.id, 0);
            self.tracker.apply_table_map(table.id, table.columns, capture, output).await?;
            if capture.needs_replan() {
                return Ok(false);
            }
        }

        let skip = capture.rows_to_skip(table.id);
        if let Some(buffer) = capture.buffer_mut(table.id) {
            self.row_events += 1;
            origin.sequence = self.row_events;
            let count = buffer.push(rows, skip, origin)?;
            capture.count_rows(table.id, count);
        }
        Ok(true)
    }

    fn check_rows(&self, rows: &Rows<'_>, id: &TableId, transaction: &Transaction) -> Result<()> {
        if let Some(budget) = self.tracker.reads.budget
            && rows.images.len() > budget.largest_row()
        {
            return Err(budget.refuse_row(id, rows.images.len()));
        }
        if !rows.is_complete {
            let cause = "rows were logged with columns left out. Set binlog_row_image = FULL in every session";
            return Err(unsupported_in(id, cause));
        }
        if transaction.start.is_xa {
            let cause = "an XA transaction logs its rows before it is decided, which is not supported";
            return Err(unsupported_in(id, cause));
        }
        Ok(())
    }

    /// Fails for an event that cannot be read, unless it is certain that none of its rows would be emitted.
    fn refuse_if_wanted(&self, table_number: Option<u64>, cause: &str, capture: &Capture) -> Result<()> {
        match table_number {
            Some(number) => match self.table_maps.wanted(number, capture, &self.tracker.config)? {
                Some(table) => Err(unsupported_in(table.id, cause)),
                None => Ok(()),
            },
            None if capture.transaction().is_some_and(|transaction| transaction.is_skipped) => Ok(()),
            None => Err(unsupported(cause)),
        }
    }
}

/// Ends the open transaction, and adds its GTID to the position.
fn end_transaction(capture: &mut Capture) {
    let Some(transaction) = capture.end_transaction() else { return };
    match (transaction.start.gtid, &mut capture.position.gtids) {
        (Some(gtid), Some(gtids)) => gtids.add(gtid),
        // GTIDs have been switched off, so from here on only the offset tells.
        (None, gtids) => *gtids = None,
        (Some(_), None) => {}
    }
}

fn xid_after(verb: &[u8], statement: &[u8]) -> Option<String> {
    statement.strip_prefix(verb).map(|xid| String::from_utf8_lossy(xid).into_owned())
}

fn unsupported(cause: &str) -> Error {
    Error::new(Code::UnsupportedChange, format!("{cause}; then {SKIP_LOG}"))
}

fn unsupported_in(table: &TableId, cause: &str) -> Error {
    unsupported(cause).within(format!("table {table}")).of_table(table)
}
