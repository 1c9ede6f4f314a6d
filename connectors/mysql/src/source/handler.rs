//! Applies one event of the binlog after another.
//!
//! **Invariant.** An event that may hold rows of a captured table is decoded or stops the run; none is passed over.
//!
//! **Crashes.** The server sends whole transactions from the checkpoint's GTID set or offset on. Where it has to start
//! earlier than an offset, the transactions before that are skipped here.

use std::time::Duration;

use mysql_async::binlog::events::Event;
use pipeline_api::{Change, Code, Error, Output, Result, TableId, now_micros};
use pipeline_cdc::{Applied, SKIP_LOG};

use super::capture::{Capture, Transaction};
use super::evolve;
use super::review::Reviewer;
use super::rows::Progress;
use super::schemas::SchemaTracker;
use super::statements::StatementContext;
use super::table_maps::TableMaps;
use crate::binlog::ChangeOrigin;
use crate::binlog::event_type::FORMAT_DESCRIPTION;
use crate::binlog::events::{self, Parsed, Start, Statement};
use crate::cascade::{Cascades, Workspace};
use crate::position::{advance, ordinal};
use crate::state::Details;

/// The end of the last event. Unlike the position, it also moves inside a transaction.
#[derive(Default)]
struct Cursor {
    file: String,
    offset: u64,
    /// When the server began the file, once its format description has come.
    file_created: Option<u32>,
}

pub struct EventHandler {
    pub tracker: SchemaTracker,
    pub reviewer: Reviewer,
    /// What a checkpoint stores beside the tables and their snapshots, which the capture loop has.
    pub details: Details,
    cursor: Cursor,
    pub(super) table_maps: TableMaps,
    pub cascades: Cascades,
    pub work: Workspace,
    /// The last [`ChangeOrigin::sequence`] that was given out.
    pub(super) sequence: u64,
    /// How much of a row event's rows has been applied, if that event has paused.
    pub(super) applied_bytes: usize,
    /// How many of an XA transaction's events have been replayed, if its commit has paused.
    pub(super) replayed_events: u64,
    /// The size of the rows that the present event has led to, beside its own.
    pub(super) extra_bytes: usize,
}

impl EventHandler {
    pub fn new(tracker: SchemaTracker, mut details: Details, work: Workspace) -> Self {
        Self {
            cascades: Cascades::restore(std::mem::take(&mut details.cascades)),
            work,
            tracker,
            reviewer: Reviewer::new(),
            details,
            cursor: Cursor::default(),
            table_maps: TableMaps::default(),
            sequence: Change::first_sequence(),
            applied_bytes: 0,
            replayed_events: 0,
            extra_bytes: 0,
        }
    }

    /// The ordinal of the last event's end.
    pub fn cursor(&self) -> u64 {
        ordinal(&self.cursor.file, self.cursor.offset)
    }

    pub fn is_review_due(&self) -> bool {
        self.reviewer.pending().is_some() && self.reviewer.is_due(self.cursor())
    }

    /// This future is made and moved for each event. What it rarely awaits is boxed, to keep it small.
    pub async fn apply(&mut self, event: &Event, capture: &mut Capture, output: &mut dyn Output) -> Result<Applied> {
        let was_in_transaction = capture.transaction().is_some();
        let header = event.header();
        self.cursor.offset = advance(self.cursor.offset, header.log_pos());
        if header.event_type_raw() == FORMAT_DESCRIPTION {
            tracing::debug!("reading binlog file {}", self.cursor.file);
            self.cursor.file_created = Some(header.timestamp());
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

    fn move_position_to_cursor(&self, capture: &mut Capture) {
        capture.position.file.clone_from(&self.cursor.file);
        capture.position.offset = self.cursor.offset;
        capture.position.file_created = self.cursor.file_created;
    }

    async fn dispatch(&mut self, event: &Event, capture: &mut Capture, output: &mut dyn Output) -> Result<Applied> {
        self.extra_bytes = 0;
        if self.follow_triggers(capture, output).await? == Progress::Paused {
            return Ok(Applied::Deferred);
        }

        let mut progress = Progress::Done;
        match events::parse(event)? {
            Parsed::Rotate { file, offset } => {
                self.cursor = Cursor { file, offset, file_created: None };
                self.table_maps.clear();
            }
            Parsed::Start(start) => self.begin_transaction(start, capture)?,
            Parsed::Commit => progress = self.commit(capture, output).await?,
            Parsed::Prepare => {
                self.prepare(capture);
                end_transaction(capture);
            }
            Parsed::Statement(statement) => progress = self.apply_statement(&statement, capture, output).await?,
            Parsed::TableMap { table, body } => {
                self.table_maps.insert(table, body, &self.tracker.config)?;
                self.keep_if_undecided(event, table, capture)?;
            }
            Parsed::Rows(rows) => {
                if !self.keep_if_undecided(event, rows.table, capture)? {
                    progress = self.apply_rows(&rows, capture, output).await?;
                }
            }
            Parsed::UnreadableRecord { table, cause } => self.refuse_if_wanted(table, cause, capture)?,
            Parsed::Other => {}
        }
        Ok(match progress {
            Progress::Done => Applied::Done { bytes: event.data().len() + self.extra_bytes + 1 },
            Progress::Paused => Applied::Deferred,
        })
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
        let transaction = Transaction { start, origin, is_skipped, xid: None, kept: None, has_rolled_back_rows: false };
        capture.begin_transaction(transaction, lag);
        Ok(())
    }

    /// Only an XA transaction that commits in one phase has kept events here.
    async fn commit(&mut self, capture: &mut Capture, output: &mut dyn Output) -> Result<Progress> {
        if let Some(kept) = capture.transaction().and_then(|transaction| transaction.kept) {
            if Box::pin(self.replay(kept, capture, output)).await? == Progress::Paused {
                return Ok(Progress::Paused);
            }
            self.work.store.discard(kept.space);
        }
        end_transaction(capture);
        Ok(Progress::Done)
    }

    async fn apply_statement(
        &mut self,
        statement: &Statement<'_>,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<Progress> {
        if let Some(xid) = xid_after(b"XA COMMIT ", statement.text)
            && let Some(kept) = self.details.prepared.get(&xid).copied()
            && Box::pin(self.replay(kept, capture, output)).await? == Progress::Paused
        {
            return Ok(Progress::Paused);
        }
        let Some(transaction) = capture.transaction_mut() else {
            let message = "a statement stands outside any transaction. Start at an offset between two of them";
            return Err(Error::new(Code::InvalidFile, message));
        };
        let text = statement.text;
        if text == b"BEGIN" || text.starts_with(b"XA START") {
            transaction.start.has_begun = true;
            transaction.start.is_xa = text != b"BEGIN";
            return Ok(Progress::Done);
        }
        transaction.has_rolled_back_rows |= text.starts_with(b"ROLLBACK");

        let is_last = !transaction.start.has_begun || text == b"COMMIT" || text == b"ROLLBACK";
        if let Some(xid) = xid_after(b"XA END ", text) {
            transaction.xid = Some(xid);
        } else {
            Box::pin(self.apply_to_tables(statement, capture, output)).await?;
        }
        if is_last {
            end_transaction(capture);
        }

        // A scan from before this statement may have missed it.
        if self.tracker.wants_review {
            self.reviewer.discard_pending();
        }
        Ok(Progress::Done)
    }

    async fn apply_to_tables(
        &mut self,
        statement: &Statement<'_>,
        capture: &mut Capture,
        output: &mut dyn Output,
    ) -> Result<()> {
        let Some(&Transaction { origin, is_skipped, .. }) = capture.transaction() else { return Ok(()) };
        let text = statement.text;
        let mut doubt = None;
        if let Some(xid) = xid_after(b"XA ROLLBACK ", text) {
            self.forget_prepared(&xid);
        } else if let Some(xid) = xid_after(b"XA COMMIT ", text) {
            if !self.forget_prepared(&xid) && !is_skipped {
                let mut ids = self.cascades.tracked();
                ids.extend(capture.tables().map(|table| table.schema.id.clone()));
                let reason = "an XA transaction has committed whose rows were logged before it was captured";
                doubt = Some((Vec::from_iter(ids), reason));
            }
        } else if text.starts_with(b"ROLLBACK") {
            // The server logs this only where it could not take the rows before it out of the log.
            doubt = Some((capture.counted_tables(), "logged rows of it were rolled back"));
        }

        let Self { tracker, cascades, work, .. } = self;
        let mut context = StatementContext { tracker, cascades, store: &mut work.store, capture, output, origin };
        match doubt {
            Some((ids, reason)) => context.require_resnapshots(&ids, reason).await,
            None if is_skipped => Ok(()),
            None => context.apply(statement).await,
        }
    }

    /// Fails for an event that cannot be read, unless it is certain that none of its rows would be emitted.
    fn refuse_if_wanted(&mut self, table_number: Option<u64>, cause: &str, capture: &Capture) -> Result<()> {
        let is_skipped = capture.transaction().is_some_and(|transaction| transaction.is_skipped);
        let Some(number) = table_number else { return if is_skipped { Ok(()) } else { Err(unsupported(cause)) } };
        let table = self.table_maps.get(number, capture)?;
        if table.is_wanted(capture, &self.tracker.config) {
            return Err(unsupported_in(&table.id, cause));
        }
        if !is_skipped {
            self.cascades.distrust(&mut self.work.store, &table.id);
        }
        Ok(())
    }

    /// Scans the catalog, for a review once the log has got there.
    pub async fn scan(&mut self, capture: &mut Capture) -> Result<()> {
        self.reviewer.scan(&mut self.tracker, capture).await?;
        let Some(scan) = self.reviewer.pending().filter(|_| self.tracker.dialect.leaves_out_cascades) else {
            self.cascades.scan_nothing();
            return Ok(());
        };

        let tracked = self.cascades.tracked();
        let mut tables = scan.tables.clone();
        for found in &mut tables {
            if let Some(captured) = capture.table(found.id()) {
                found.table.adopt_exclusions(&evolve::with_postponed(captured));
            }
        }
        self.cascades.scan(&mut self.work, &tables, &self.tracker.config).await?;
        if !self.cascades.tracked().is_subset(&tracked) {
            // A prepared XA transaction may hold rows of the new tables.
            self.details.known_xids.clear();
        }
        Ok(())
    }

    /// Does a bounded part of the work that the log does not drive. No transaction is open, and no row is buffered.
    pub async fn catch_up_on_work(&mut self, capture: &mut Capture, output: &mut dyn Output) -> Result<()> {
        for (id, column_id) in self.tracker.reads.take_not_booleans() {
            let columns = capture.table(&id).map_or(&[][..], |table| &table.schema.columns);
            if let Some(column) = columns.iter().position(|column| column.id == column_id) {
                self.tracker.make_integer(&id, column, capture, output).await?;
            }
        }

        self.work.store.sweep()?;
        let cursor = self.cursor();
        self.cascades.advance(&mut self.work, cursor).await?;
        for id in self.cascades.take_missed() {
            if let Some(schema) = capture.table(&id).map(|table| table.schema.clone()) {
                capture
                    .snapshot
                    .repair_unless_unread(schema, "a cascade may have changed its rows before they were indexed")?;
            }
        }
        capture.snapshot.postpone(self.cascades.awaited());
        Ok(())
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

pub(super) fn unsupported_in(table: &TableId, cause: &str) -> Error {
    unsupported(cause).within(format!("table {table}")).of_table(table)
}
