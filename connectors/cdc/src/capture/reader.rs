//! The contract of a database's log.

use std::time::Duration;

use pipeline_api::{HeldBack, Output, Result, TableId};
use serde::Serialize;

use super::position::LogPosition;
use super::state::Capture;
use super::table::RowBuffer;
use crate::snapshot::Progress;

/// The [`Capture`] that goes with a reader.
pub type CaptureOf<L> = Capture<<L as LogReader>::Position, <L as LogReader>::Buffer>;

/// Reads one database's log for a [`crate::CaptureLoop`].
///
/// **Opening.** A source makes a [`Capture`] at its checkpoint's position, calls [`Capture::restore_table`] for each
/// stored table and [`Capture::add_table`] for each new one, and asks the server for whole transactions, in the order of
/// their commits, from that position on. It must fail if the log no longer reaches back that far.
///
/// **A step.** The loop calls one method at a time, in this order:
///
/// 1. [`Self::apply_next`] for each record, and [`Self::receive`] whenever there is none, until the step's bounds or its
///    deadline are reached, a record is deferred, or a replan is needed.
/// 2. [`Self::flush_table`] for each table with buffered rows.
/// 3. [`Self::between_transactions`], unless a transaction is open or a replan is needed.
/// 4. The methods that tell how the source stands.
///
/// [`Self::details`], [`Self::confirm`] and [`Self::release`] come between steps, also inside a transaction. After any error the reader is
/// dropped, and the source is opened again from a checkpoint.
///
/// Implement the methods that return futures as `async fn`. No future is boxed, so a call for each row costs nothing.
pub trait LogReader: Send + Sized + 'static {
    type Position: LogPosition;
    type Buffer: RowBuffer<TableKey = <Self::Position as LogPosition>::TableKey>;
    /// Its JSON is [`pipeline_api::SourceState::details`].
    type Details: Serialize;

    /// A step ends at the first commit after this much log, or after twice as much inside a transaction. Twice this
    /// must stay well below 8 MiB, which is how much of a keyless table's backlog the snapshot emits in one step.
    const STEP_BYTES: usize;

    /// With less lag than this, the snapshot reads several ranges at once. It must exceed the error of the reader's lag.
    const CURRENT_LAG: Duration;

    /// Whether a record has been received and not yet applied.
    fn has_record(&self) -> bool;

    /// Whether there is no such record, and [`Self::receive`] would have to wait for the server.
    fn is_drained(&self) -> bool;

    /// Waits for more records, and may return early. It is called only while there is none. The loop cancels it,
    /// which must lose nothing.
    fn receive(&mut self) -> impl Future<Output = Result<()>> + Send;

    /// Applies the next record, of which there is one.
    ///
    /// | The record is | The reader |
    /// |---|---|
    /// | the start of a transaction | calls [`Capture::begin_transaction`] |
    /// | rows | skips [`Capture::rows_to_skip`] of them, adds the rest to [`Capture::buffer_mut`], and passes the number of both to [`Capture::count_rows`] |
    /// | a truncation | counts it as one row, flushes the table, and gives the event to [`crate::Snapshot::absorb`] |
    /// | a new schema | flushes the table, and calls [`Capture::replace_table`] and [`crate::Snapshot::change_schema`] |
    /// | rows that themselves show a new schema | does the same, and returns [`Applied::Deferred`] |
    /// | a commit | calls [`Capture::end_transaction`], and moves [`Capture::position`] past it |
    /// | a heartbeat between transactions | moves the position, and calls [`Capture::note_idle`] |
    ///
    /// A table's rows of one transaction must come in the same order each time the log is read. A record that may hold
    /// rows of a captured table is decoded, rejected or an error; it is never passed over.
    fn apply_next(
        &mut self,
        capture: &mut CaptureOf<Self>,
        output: &mut dyn Output,
    ) -> impl Future<Output = Result<Applied>> + Send;

    /// Emits a table's buffered rows at the end of a step. A reader whose rows must first be completed from the
    /// database does that here, and gives the batches to [`crate::Snapshot::absorb`] itself.
    fn flush_table(
        &mut self,
        table: &<Self::Position as LogPosition>::TableKey,
        capture: &mut CaptureOf<Self>,
        output: &mut dyn Output,
    ) -> impl Future<Output = Result<()>> + Send {
        capture.flush_table(table, output)
    }

    /// Whether [`Self::between_transactions`] must run before the next transaction. It is asked after each one.
    fn wants_pause(&self) -> bool {
        false
    }

    /// Does the work that needs an exact point of the log, such as comparing the tables with the server's catalog. No
    /// transaction is open, and no row is buffered. The snapshot advances next, unless this causes a replan.
    fn between_transactions(
        &mut self,
        capture: &mut CaptureOf<Self>,
        output: &mut dyn Output,
    ) -> impl Future<Output = Result<()>> + Send;

    /// An offset before which every commit has been applied. A snapshot's read is emitted once this has reached its
    /// [`crate::ReadEnd::position`], which must happen also while nobody writes.
    fn applied_offset(&self, position: &Self::Position) -> u64 {
        position.offset()
    }

    /// The lag that the transactions themselves cannot show, such as the length of a silence. The step reports the
    /// larger of the two. An error ends the run.
    fn server_lag(&self, position: &Self::Position) -> Result<Duration>;

    /// Whether everything that the log held when the source was opened has been applied. The loop adds the snapshot.
    fn has_caught_up(&self) -> bool;

    /// Whether the run is to end if it has caught up. Only a bounded source ever says so.
    fn may_finish(&self, position: &Self::Position) -> bool;

    /// Whether an earlier run has finished, so that no log is open. The loop then reads nothing, reports that it has
    /// finished, and refuses a re-snapshot.
    fn has_finished_earlier(&self) -> bool {
        false
    }

    /// Whether [`Self::between_transactions`] has work that does not depend on the log, so that a step must not wait.
    fn is_busy(&self) -> bool {
        false
    }

    /// Makes the reader's own files durable. [`Self::details`] follows at once.
    fn prepare_checkpoint(&mut self) -> Result<()> {
        Ok(())
    }

    /// What a checkpoint stores beside the position. It must hold all of `progress`, and no secret. The loop sets its
    /// fields `tables` and `retired`, to the tables that are captured and to those that once were, in the order of their ids.
    fn details(&self, progress: StoredProgress) -> Self::Details;

    /// See [`pipeline_api::Source::confirm`].
    fn confirm(&mut self) {}

    /// Every sink has committed the checkpoint at `position`, so the server may drop the log before it.
    fn release(&mut self, _position: &Self::Position) {}

    /// The tables that the file selects and that cannot be captured just now. See [`Capture::lost_by_rename`].
    fn held_back(&self, capture: &CaptureOf<Self>) -> Vec<HeldBack>;

    /// What keeps the server from sending its log, if that is known.
    fn obstacle(&self) -> Option<String> {
        None
    }

    /// Ends a run whose last checkpoint has been confirmed.
    fn close(self, end: RunEnd) -> impl Future<Output = Result<()>> + Send;
}

/// What became of a record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Applied {
    /// The record is done with. Its size, at least 1, counts towards [`LogReader::STEP_BYTES`].
    Done { bytes: usize },
    /// The step must end here. The reader keeps the record, uncounted, and applies it again in the next step.
    Deferred,
}

/// Why a run ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunEnd {
    /// A bounded source has emitted everything, so what it has made on the server may go.
    Finished,
    /// A later run will continue.
    Stopped,
}

/// The loop's part of a checkpoint's details.
pub struct StoredProgress {
    /// The progress of each snapshot that has not ended.
    pub copies: Vec<(TableId, Progress)>,
    /// A bounded source has emitted everything.
    pub finished: bool,
}
